"""The viewer in Chromium, worked by mouse, by touch and by keyboard, on a narrow screen and on a wide one."""

import io
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import jaxprobe as jp

pytestmark = pytest.mark.full

WIDTH, HEIGHT = 400, 300
EVIL = "</text></svg><script>window.hacked=1</script><img src=x onerror=window.hacked=1>"
STROKES = (
    jp.overlays.Stroke("box", ((50, 50), (150, 120)), "box", "cat", width=8),
    jp.overlays.Stroke("label", ((200, 200),), "label", "dog", size=24),
    jp.overlays.Stroke("arrow", ((300, 50), (350, 100)), "arrow", width=6),
    jp.overlays.Stroke("ellipse", ((60, 250),), "ellipse", radii=(20, 20), width=6),
)
GRIPS = ((50, 85), (200, 200), (315, 65), (40, 250))  # a point on the ink of each stroke
KEY_STEP = 4  # pixels of the picture


class Viewer:
    """The page, with the actions of one input device."""

    def __init__(self, page, device):
        self.page, self.device = page, device
        self.rows = page.locator("#strokes li")
        self.touchscreen = page.context.new_cdp_session(page)
        self.dialogs = []
        page.on("dialog", lambda dialog: (self.dialogs.append(dialog.type), dialog.accept()))

    def open(self, strokes=STROKES, size=(WIDTH, HEIGHT), **others):
        overlay = jp.overlays.Overlay.on(Image.new("RGB", size, "gray"), strokes, **others)
        self.page.goto(overlay.save("viewer.html").absolute().as_uri())
        return overlay

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def checkbox(self, index):
        return self.rows.nth(index).locator("[type=checkbox]")

    def label(self, index):
        return self.rows.nth(index).locator("[type=text]")

    def delete_button(self, index):
        return self.rows.nth(index).locator("button")

    def press(self, control, times=1):
        """A repeated press lands where the first did, whatever is there by then."""
        control.scroll_into_view_if_needed()
        box = control.bounding_box()
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        if self.device == "mouse":
            self.page.mouse.click(x, y, click_count=times)
        elif self.device == "touch":
            for _ in range(times):
                self.page.touchscreen.tap(x, y)
        else:
            control.focus()
            for _ in range(times):
                self.page.keyboard.press("Space")

    def relabel(self, index, text):
        self.press(self.label(index))
        self.page.keyboard.press("Control+a")
        self.page.keyboard.insert_text(text)

    def on_screen(self, x, y):
        picture = self.page.locator("svg image").bounding_box()
        return np.array([picture["x"], picture["y"]]) + np.array([x, y]) * picture["width"] / WIDTH

    def touch(self, kind, *points):
        fingers = [{"x": x, "y": y, "id": index} for index, (x, y) in enumerate(points)]
        self.touchscreen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})

    def swipe(self, start, end):
        self.touch("touchStart", start)
        for point in np.linspace(start, end, 5)[1:]:
            self.touch("touchMove", point)
        self.touch("touchEnd")

    def move(self, index, dx, dy, already=(0, 0)):
        if self.device == "keyboard":
            self.checkbox(index).focus()
            for distance, keys in ((dx, ("Left", "Right")), (dy, ("Up", "Down"))):
                self.page.keyboard.down("Shift")
                for _ in range(abs(distance) // KEY_STEP):
                    self.page.keyboard.down(f"Arrow{keys[distance > 0]}")  # held, so it repeats
                self.page.keyboard.up("Shift")
            return
        self.page.evaluate("scrollTo(0, 0)")
        x, y = np.add(GRIPS[index], already)
        start, end = self.on_screen(x, y), self.on_screen(x + dx, y + dy)
        if self.device == "touch":
            self.swipe(start, end)
        else:
            self.page.mouse.move(*start)
            self.page.mouse.down()
            self.page.mouse.move(*end, steps=2)
            self.page.mouse.up()

    def drawn(self):
        return [stroke.is_visible() for stroke in self.page.locator(".stroke").all()]

    def save(self):
        with self.page.expect_download() as download:
            self.press(self.button("Save SVG"))
        download.value.save_as("saved.svg")
        return jp.overlays.Overlay.load("saved.svg")

    def warns_on_leaving(self):
        return self.page.evaluate("!dispatchEvent(new Event('beforeunload', {cancelable: true}))")

    def ink_of_saved_svg(self):
        """The left, top, right and bottom of what the browser draws for the saved file, were it not cut off."""
        margin = 100
        page = self.page.context.new_page()
        page.set_viewport_size({"width": WIDTH + 2 * margin, "height": HEIGHT + 2 * margin})
        style = f"body {{ margin: {margin}px }} svg {{ overflow: visible }} image {{ display: none }}"
        page.set_content(f"<style>{style}</style>{Path('saved.svg').read_text()}")
        ink = Image.open(io.BytesIO(page.screenshot(omit_background=True))).getchannel("A")
        page.close()
        return np.array(ink.point(lambda alpha: 255 * (alpha > 127)).getbbox()) - margin


@pytest.fixture(params=[320, 1280])
def screen_width(request):
    return request.param


@pytest.fixture(params=["mouse", "touch", "keyboard"])
def device(request):
    return request.param


@pytest.fixture
def viewer(browser, screen_width, device):
    """Fails the test if the page logs anything, or asks for more than a local page."""
    screen = {"width": screen_width, "height": 720}
    context = browser.new_context(viewport=screen, has_touch=device == "touch", offline=True)
    context.set_default_timeout(10_000)
    page, problems, requests = context.new_page(), [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    yield Viewer(page, device)
    context.close()
    assert problems == []
    assert all(url.startswith(("data:", "blob:", Path.cwd().as_uri())) for url in requests)


def only(device):
    return pytest.mark.parametrize("device", [device])


def is_inside(ink):
    left, top, right, bottom = ink
    return 0 <= left < right <= WIDTH and 0 <= top < bottom <= HEIGHT


def test_a_stroke_follows_a_long_drag_and_then_another(viewer):
    overlay = viewer.open()
    viewer.move(0, 120, 100)
    viewer.move(0, -20, 40, already=(120, 100))
    saved = viewer.save()
    assert np.array(saved.strokes[0].points) == pytest.approx(np.array([(150, 190), (250, 260)]), abs=2)
    assert saved.strokes[1:] == STROKES[1:] and saved.image.tobytes() == overlay.image.tobytes()


@only("touch")
def test_a_swipe_beside_the_strokes_scrolls_the_page(viewer):
    viewer.open(answer="line\n" * 80)
    viewer.page.touchscreen.tap(*viewer.on_screen(*GRIPS[0]))  # a tap on a stroke leaves no drag behind
    viewer.swipe(viewer.on_screen(330, 240), viewer.on_screen(330, 130))
    assert viewer.page.evaluate("scrollY") > 0 and not viewer.warns_on_leaving()


@only("touch")
def test_a_finger_takes_a_thin_line_that_it_just_misses(viewer):
    viewer.open([jp.overlays.Stroke("line", ((50, 50), (50, 120)))])
    beside = np.array([8, 0])
    viewer.swipe(viewer.on_screen(50, 85) + beside, viewer.on_screen(250, 185) + beside)
    assert viewer.save().strokes[0].points[0] == pytest.approx((250, 150), abs=2)


@only("touch")
def test_a_second_finger_does_not_disturb_a_drag(viewer):
    viewer.open()
    start, end, other = viewer.on_screen(50, 85), viewer.on_screen(110, 85), viewer.on_screen(210, 85)
    viewer.touch("touchStart", start)
    viewer.touch("touchMove", end)
    viewer.touch("touchStart", end, other)
    viewer.touch("touchMove", end, other + 60)
    viewer.touch("touchEnd")
    assert viewer.save().strokes[0].points[0] == pytest.approx((110, 50), abs=2)


def test_a_double_press_deletes_one_stroke_and_deletions_are_undone_in_turn(viewer):
    viewer.open()
    viewer.relabel(0, "edited")
    viewer.press(viewer.delete_button(0), times=2)
    assert viewer.drawn() == [False, True, True, True] and viewer.page.inner_text("#count") == "3 of 3"
    viewer.press(viewer.delete_button(2))
    assert viewer.save().strokes == (STROKES[1], STROKES[3])
    viewer.press(viewer.button("Previous"))
    viewer.press(viewer.button("Undo delete"))
    assert viewer.drawn() == [False, True, True, False]
    viewer.press(viewer.button("Undo delete"))
    assert [stroke.text for stroke in viewer.save().strokes] == ["edited", "dog", ""]
    assert viewer.button("Undo delete").is_disabled()


def test_only_what_is_shown_is_saved(viewer):
    viewer.open()
    viewer.press(viewer.button("Previous"), times=2)
    viewer.press(viewer.button("Next"))
    viewer.press(viewer.checkbox(1))
    assert viewer.drawn() == [True, False, True, False]
    assert viewer.save().strokes == (STROKES[0], STROKES[2])
    assert "2 of 4" in viewer.page.inner_text("#status")


def test_the_list_and_the_drawing_agree_after_going_back(viewer):
    viewer.open()
    viewer.relabel(0, "edited")
    viewer.press(viewer.checkbox(1))
    viewer.press(viewer.button("Previous"))
    Path("other.html").write_text("<p>Another page")
    viewer.page.goto(Path("other.html").absolute().as_uri())
    viewer.page.go_back()
    viewer.page.wait_for_timeout(100)  # a browser refills the controls after the page has loaded
    reached = int(viewer.page.input_value("#step"))
    assert viewer.drawn() == [viewer.checkbox(index).is_checked() and index < reached for index in range(4)]
    assert [viewer.label(index).input_value() for index in range(4)] == viewer.page.locator("text").all_text_contents()
    assert viewer.page.inner_text("#count") == f"{reached} of 4"


def test_an_edited_label_stays_in_the_picture_at_every_edge(viewer):
    corners = [(0, 0), (WIDTH - 1, 0), (0, HEIGHT - 1), (WIDTH - 1, HEIGHT - 1)]
    labels = [jp.overlays.Stroke("label", (corner,), text="a", size=30) for corner in corners]
    viewer.open([*labels, STROKES[0], STROKES[2]])
    texts = ["ÅW" * 100, "Émile's Wagon", "gjpqy " * 9 + "end", "猫" * 40, "a long caption " * 5 + "ends", "W" * 20]
    for index, text in enumerate(texts):
        viewer.relabel(index, text)
    assert [stroke.text for stroke in viewer.save().strokes] == texts
    assert is_inside(viewer.ink_of_saved_svg())


@only("keyboard")
def test_a_shortened_label_regains_its_size(viewer):
    viewer.open([jp.overlays.Stroke("label", ((200, 200),), text="long " * 30, size=24)])
    viewer.relabel(0, "dog")
    assert viewer.page.get_attribute("text", "font-size") == "24" and viewer.page.get_attribute("text", "x") == "200"


@only("keyboard")
def test_characters_that_xml_forbids_are_replaced(viewer):
    viewer.open()
    forbidden = [*range(1, 9), 11, 12, *range(14, 32), 0xDC00, 0xD800, 0xFFFE, 0xFFFF, 0]
    viewer.label(1).select_text()
    # Built in the page, since a lone surrogate cannot be sent to it.
    paste = "codes => document.execCommand('insertText', false, `a${String.fromCharCode(...codes)}😀`)"
    viewer.page.evaluate(paste, forbidden)
    viewer.page.keyboard.type("z")
    expected = "a" + "\ufffd" * len(forbidden) + "😀z"
    assert viewer.save().strokes[1].text == viewer.label(1).input_value() == expected


@pytest.mark.parametrize(("dx", "dy"), [(-320, -260), (380, 260)])
def test_a_stroke_stops_at_the_edges(viewer, dx, dy):
    viewer.open(STROKES[:3])
    for index in range(3):
        viewer.move(index, dx, dy)
    saved = viewer.save()
    assert is_inside(viewer.ink_of_saved_svg())
    for stroke in saved.strokes:  # a PNG is drawn from these points
        low, high = stroke.outline().min(0), stroke.outline().max(0)
        gap = low if dx < 0 else (WIDTH - 1, HEIGHT - 1) - high
        assert gap.min() >= 0 and gap.max() < 15


@only("mouse")
def test_a_stroke_that_starts_over_an_edge_does_not_jump(viewer):
    viewer.open([jp.overlays.Stroke("box", ((50, -40), (150, 120)), width=8)])
    viewer.move(0, 20, -20)
    assert viewer.save().strokes[0].points[0] == pytest.approx((70, -40), abs=1)


def test_the_arrow_keys_step_after_any_control_but_a_label(viewer):
    viewer.open()
    counts = []
    for control in (viewer.checkbox(0), viewer.delete_button(3), viewer.button("Undo delete"), viewer.label(0)):
        viewer.press(control)
        viewer.page.keyboard.press("ArrowLeft")
        counts.append(viewer.page.inner_text("#count"))
        viewer.page.keyboard.press("ArrowRight")
    viewer.page.focus("#step")
    viewer.page.keyboard.press("ArrowLeft")
    assert [*counts, viewer.page.inner_text("#count")] == ["3 of 4", "2 of 3", "3 of 4", "4 of 4", "3 of 4"]


def test_each_kind_of_edit_is_guarded_until_it_is_saved(viewer):
    viewer.open()
    viewer.press(viewer.button("Previous"))
    viewer.press(viewer.button("Next"))
    assert not viewer.warns_on_leaving()
    for edit in (
        lambda: viewer.move(0, 40, 40),
        lambda: viewer.relabel(1, "edited"),
        lambda: viewer.press(viewer.checkbox(2)),
        lambda: viewer.press(viewer.delete_button(3)),
        lambda: viewer.press(viewer.button("Undo delete")),
    ):
        edit()
        assert viewer.warns_on_leaving() and "unsaved" in viewer.page.inner_text("#status")
        viewer.save()
        assert not viewer.warns_on_leaving()


def test_reloading_asks_about_an_edit_that_stepping_back_kept_out_of_the_file(viewer):
    viewer.open()
    viewer.relabel(3, "edited")
    viewer.press(viewer.button("Previous"))
    viewer.save()
    assert viewer.dialogs == []
    viewer.page.reload()
    assert viewer.dialogs == ["beforeunload"]


def test_markup_stays_text_on_the_page_and_in_the_file(viewer):
    marked = jp.overlays.Stroke("label", ((200, 200),), EVIL + '"', EVIL)
    viewer.open([STROKES[0], marked], prompt=EVIL, answer=EVIL, warnings=(EVIL,))
    viewer.relabel(0, EVIL + "]]>&amp;")
    saved, page = viewer.save(), viewer.page
    assert [page.inner_text(f"#{name}") for name in ("prompt", "answer", "warnings")] == [EVIL] * 3
    assert viewer.label(1).input_value() == EVIL and page.evaluate("window.hacked") is None
    assert page.locator("script").count() == 1 and page.locator("img").count() == 0
    assert (saved.strokes[0].text, saved.strokes[1]) == (EVIL + "]]>&amp;", marked)
    assert saved.prompt == saved.answer == EVIL
    tags = {element.tag.partition("}")[2] for element in ElementTree.parse("saved.svg").iter()}
    assert tags == {"svg", "image", "desc", "g", "title", "rect", "text"}


@only("touch")
@pytest.mark.parametrize("size", [(3000, 200), (200, 3000)])
def test_nothing_scrolls_sideways(viewer, size):
    word = "W" * 200
    viewer.open([jp.overlays.Stroke("dot", ((9, 9),), word, word)] * 120, size, answer=word, warnings=(word,))
    overflows = "elements => elements.map(element => element.scrollWidth - element.clientWidth)"
    assert set(viewer.page.locator("html, aside, nav, #strokes").evaluate_all(overflows)) == {0}
    assert viewer.label(0).bounding_box()["width"] >= 80


@only("keyboard")
def test_tab_reaches_every_control_and_each_names_its_stroke(viewer):
    viewer.open(STROKES[:1])
    names = []
    for _ in range(7):
        viewer.page.keyboard.press("Tab")
        names.append(viewer.page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent"))
    assert names == ["Previous", "Strokes shown", "Next", "Show 1. box", "Label 1. box", "Delete 1. box", "Save SVG"]


@only("mouse")
def test_an_overlay_without_strokes_is_saved(viewer):
    viewer.open(())
    assert viewer.page.inner_text("#count") == "0 of 0" and viewer.save().strokes == ()
