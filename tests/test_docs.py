"""Every Python block and every `jaxprobe` command in the manual is run, each page from its top."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from PIL import Image

import jaxprobe as jp
from experiments import readme_picture
from jaxprobe.prompts.scene import draw_scene
from tests.support.commands import in_a_process, jaxprobe
from tests.support.data import write_data

ROOT = Path(__file__).parents[1]
PAGES = sorted(page.relative_to(ROOT).as_posix() for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")))
ON_REAL_WEIGHTS = ("README.md", "docs/tutorial.md", "docs/pytorch.md")  # the others use a small random model
NO_JAX = "import sys; sys.modules['jax'] = sys.modules['jaxprobe'] = None\n"


def blocks(page):
    found = re.findall(r"^```([a-z ]*)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    return [(kind, code) for kind, code in found if kind.startswith("python") or re.search("^jaxprobe ", code, re.M)]


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.real] * (page in ON_REAL_WEIGHTS)) for page in PAGES if blocks(page)]
)
def test_a_page_runs(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw_scene().save("photo.jpg")
    draw_scene(mirrored=True).save("mirrored.jpg")
    write_data(tmp_path, 4).rename("examples.jsonl")
    names = {}
    for kind, code in blocks(page):
        if page not in ON_REAL_WEIGHTS:
            code = code.replace("HuggingFaceTB/SmolVLM-256M-Instruct", str(request.getfixturevalue("vlm_folder")))
            code = re.sub(r"(max.image.tokens.)64", r"\g<1>4", code)
        if kind == "python":
            exec(compile(code, page, "exec"), names)
        elif kind == "python torch":
            done = in_a_process([sys.executable, "-c", NO_JAX + code])
            assert done.code == 0, done.err
        else:
            for line in re.findall("^jaxprobe (.*)", code.replace("\\\n", " "), re.MULTILINE):
                done = jaxprobe(*shlex.split(line, comments=True))
                assert done.code == 0, done.err


def test_every_public_name_exists_and_is_in_the_manual():
    manual = "".join((ROOT / page).read_text() for page in PAGES)
    names = [(space, name) for space in (jp, jp.sketch, jp.relations, jp.overlays) for name in space.__all__]
    missing = [name for space, name in names if not (getattr(space, name) and re.search(rf"[.`]{name}\b", manual))]
    assert missing == []
    assert all(dir(space) == space.__all__ for space, _ in names)


@pytest.mark.parametrize("page", [*PAGES, "weights/README.md"])
def test_links_lead_somewhere(page):
    def leads(target, anchor):
        path = (ROOT / page).parent / target if target else ROOT / page
        if not (anchor and path.exists()):
            return path.exists()
        titles = re.findall("^#+ (.*)", path.read_text(), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", (ROOT / page).read_text())
    assert [link for link in links if not leads(*link)] == []


def test_the_readme_s_picture_can_be_drawn_again(vlm_folder, tmp_path):
    out = tmp_path / "picture.png"
    readme_picture.main(["--model", str(vlm_folder), "--max-image-tokens", "4", "--heads", "1.0", "--out", str(out)])
    assert Image.open(out).size == Image.open(ROOT / "docs" / "picture.png").size
