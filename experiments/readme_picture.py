"""The README's picture: a screenshot of the explorer, on a drawn scene and its mirror image. It needs Chromium."""

import argparse
import shutil
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps
from playwright.sync_api import sync_playwright

import jaxprobe as jp
from experiments import common

QUESTION = "Is the red circle on the left or the right? Answer with one word."
WIDTH, HEIGHT = 1280, 846


def draw_scene() -> Image.Image:
    """A red circle on the left and a blue square on the right, as in `jaxprobe demo`."""
    scene = Image.new("RGB", (1024, 768), "white")
    pen = ImageDraw.Draw(scene)
    pen.ellipse((110, 254, 370, 514), fill="#d62728")
    pen.rectangle((664, 264, 904, 504), fill="#1f5fd6")
    return scene.resize((512, 384), Image.Resampling.LANCZOS)


def main(argv: list[str] | None = None) -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    flags.add_argument("--max-image-tokens", type=int, default=64)
    flags.add_argument("--heads", default="20.12", help="the head to choose in the map, as LAYER.HEAD")
    flags.add_argument("--out", default="docs/picture.png")
    args = flags.parse_args(argv)
    model, params, processor = jp.load(args.model, max_image_tokens=args.max_image_tokens)
    scenes = draw_scene(), ImageOps.mirror(draw_scene())
    clean, corrupt = (processor(QUESTION, scene, answers=["Left", "Right"]) for scene in scenes)
    patched = jp.sweep_patch(model, params, clean, corrupt, by="head", at="last")
    layer, head = map(int, args.heads.split("."))

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        jp.explore(patched, model, params, clean, heads=18).save(path := Path(folder, "explorer.html"))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(offline=True, viewport={"width": WIDTH, "height": HEIGHT})
        page.goto(path.as_uri())
        for key in ("Home", *["ArrowDown"] * layer, *["ArrowRight"] * head):
            page.locator(".area").first.press(key)
        page.locator(f"[title='position {clean.span('circle').positions[-1]}'] input").check()
        page.add_style_tag(content=f":focus-visible {{ outline: 0 !important }} main {{ min-height: {2 * HEIGHT}px }}")
        top = page.evaluate("document.querySelector('section').offsetTop") - 8
        page.screenshot(path=args.out, full_page=True, clip={"x": 0, "y": top, "width": WIDTH, "height": HEIGHT})
    print(f"{args.out}: the clean margin is {float(patched.clean):.2f}")


if __name__ == "__main__":
    common.run(main)
