import base64
import difflib
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import jaxprobe as jp
from tests.support.commands import in_a_process, jaxprobe

EVIL = "</text><script>"
BOX = "<s1><points>'x250y200','x750y200','x750y800','x250y800','x250y200'</points><id>box</id></s1>"
REPLY = f"{BOX}\n<s2><points>'x500y500'</points><text color='red'>'café'</text></s2>\n<final_answer>one</final_answer>"


@pytest.fixture(autouse=True)
def reply_file(in_a_scratch_folder):
    Path("reply.txt").write_text(REPLY)


def render(*more, **flags):
    return jaxprobe("render", "reply.txt", *more, **{"image": "photo.png", "out": "x.svg"} | flags)


def test_the_command_writes_each_kind_of_file_and_leaves_the_picture_untouched():
    before = Path("photo.png").read_bytes()
    printed = render("--out", "x.png", "--out", "all", json=True).json
    assert printed["strokes"][0]["points"] == [[100, 60], [300, 60], [300, 240], [100, 240], [100, 60]]
    assert (printed["answer"], printed["warnings"]) == ("one", [])
    assert printed["files"] == ["x.png", "all/overlay.svg", "all/overlay.png", "all/overlay.html", "x.svg"]
    href = ElementTree.parse("x.svg").find("{*}image").get("href")
    assert base64.b64decode(href.partition(",")[2]) == before == Path("photo.png").read_bytes()

    changed = np.any(np.asarray(Image.open("x.png")) != np.asarray(Image.open("photo.png")), -1)
    assert changed[[59, 59, 240, 240], [99, 300, 99, 300]].all()  # the outer tips of square corners
    assert changed[140:160, 180:220].mean() > 0.3  # the label
    changed[58:242, 98:302] = False
    assert not changed.any()


def test_the_svg_is_deterministic_and_one_stroke_changes_one_line():
    first, again, moved = (
        jp.overlays.render(text, "photo.png").svg() for text in (REPLY, REPLY, REPLY.replace("x500", "x600"))
    )
    assert first == again
    assert [line[0] for line in difflib.unified_diff(first.split("\n"), moved.split("\n"), n=0)][3:] == ["-", "+"]


def test_markup_stays_text():
    reply = f"""<s1><points>'x500y500'</points><text color="{EVIL}">'{EVIL}'</text><id>{EVIL}"</id></s1>
    <s2 type="TEXT" x="9" y="9" color='"onload="x'>{EVIL}</s2><final_answer>{EVIL}</final_answer>"""
    overlay = jp.overlays.render(reply, "photo.png")
    root = ElementTree.fromstring(overlay.svg())
    assert [each.text for each in root.iterfind(".//{*}text")] == [EVIL] * 2
    assert "<script" not in overlay.svg() and "onload" not in overlay.svg() and len(overlay.warnings) == 2
    loaded = jp.overlays.Overlay.load(overlay.save("x.svg"))
    assert (loaded.strokes[0].id, loaded.answer) == (EVIL + '"', EVIL)


def test_a_turned_photo_is_embedded_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open("photo.png").save("turned.jpg", exif=exif)
    overlay = jp.overlays.render(BOX, "turned.jpg")
    assert overlay.strokes[0].points[0] == (75, 80) and "image/png" in overlay.svg()
    assert jp.overlays.Overlay.load(overlay.save("x.svg")).image.tobytes() == overlay.image.tobytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_reply_as_windows_saves_it(encoding):
    expected = render(json=True).json
    Path("reply.txt").write_text(REPLY, encoding, newline="\r\n")
    assert render(json=True).json == expected and expected["strokes"][1]["text"] == "café"


def test_a_reply_without_strokes_is_reported():
    Path("reply.txt").write_text("I cannot draw.")
    done = render(out=None)
    assert done.code == 0 and "no usable stroke" in done.err and "none usable" in done.out
    assert len(list(Path("runs").glob("render-*/overlay.*"))) == 3


def test_mistakes_are_refused_and_nothing_is_lost():
    Path("mine.svg").write_text("<svg/>")
    render("--out", "new.svg", out="mine.svg").refused("did not write")
    assert Path("mine.svg").read_text() == "<svg/>" and not Path("new.svg").exists()
    assert render(out="ours.png").code == render(out="ours.png").code == 0
    render(image="ours.png", out="ours.png").refused("is an input")
    render(out="x.jpg").refused(".svg, .png, .html")
    render(out="photo.png/x.svg").refused("not a writable folder")
    render(frame="units").refused("Did you mean 'unit'")
    render(origin="middle").refused("top-left")
    render(image="reply.txt").refused("not an image")
    jaxprobe("render", "photo.png", image="photo.png").refused("binary data")
    Path("reply.txt").write_text("x" * 900_000)
    render().refused("too large")


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-20],
        lambda text: text.replace("data-jaxprobe", "data-other"),
        lambda text: '<!DOCTYPE svg [<!ENTITY a "b">]>' + text,
        lambda text: text.replace('data-points="100', 'data-points="nan'),
        lambda text: text.replace('class="stroke"', 'class="stroke" transform="rotate(3)"'),
        lambda text: text.replace("base64,iVBOR", "base64,AAAAA"),
    ],
)
def test_a_damaged_overlay_is_refused(damage):
    Path("x.svg").write_text(damage(jp.overlays.render(REPLY, "photo.png").svg()))
    with pytest.raises(jp.InputError, match=r"x\.svg"):
        jp.overlays.Overlay.load("x.svg")


def test_render_reads_standard_input_without_jax():
    code = "import sys; sys.modules['jax'] = None; from jaxprobe.cli.main import main; main()"
    done = in_a_process([sys.executable, "-c", code, "render", "-", "--image", "photo.png", "--json"], input=REPLY)
    assert len(done.json["strokes"]) == 2


@pytest.mark.parametrize("text", ["W" * 30, "WWW", "Émile's jug", "猫" * 30, "i" * 200])
@pytest.mark.parametrize("size", [(400, 300), (900, 24)])
def test_a_label_stays_in_the_png_at_every_edge(text, size):
    corners = [(x, y) for x in (0, size[0] - 1) for y in (0, size[1] - 1)]
    labels = [jp.overlays.Stroke("label", (corner,), text=text, size=40) for corner in corners]
    overlay = jp.overlays.Overlay.on(Image.new("RGB", size, "white"), labels)
    letters = np.asarray(Image.open(overlay.save("x.png")).convert("L")) < 230  # their halo is white
    assert letters.any() and not letters[[0, -1]].any() and not letters[:, [0, -1]].any()
