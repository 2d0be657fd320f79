import base64
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from PIL import Image, ImageDraw

from jaxprobe.reports.report import write_report
from jaxprobe.runs.folder import RunFolder
from jaxprobe.runs.views import View

HOSTILE = '</text></script><script>window.ran = 1</script><img src="x"> $\\frac{$ 猫'
CELL = ("layer", "head")


def report(folder, dataset, views=(), identity=None):
    with RunFolder.claim(folder, "sweep heads", identity or {"seed": 0}) as run:
        run.finish(dataset, views)
    return write_report(folder)


def study():
    effect = np.random.default_rng(0).normal(0, 0.1, (30, 9))
    effect[20, 3], effect[4, 7], effect[0, 0] = -1.25, 0.75, np.nan
    curve = np.array([[0, -1, -1.5, -3], [0, -0.1, 0.1, -0.25]])
    return xr.Dataset(
        {
            "effect": (CELL, effect, {"long_name": "Change in margin"}),
            "low": (CELL, effect - 0.25),
            "high": (CELL[::-1], effect.T + 0.5),
            "significant": (CELL, np.abs(effect) > 0.7),
            "per_example": (("example", *CELL), np.zeros((2, 30, 9))),
            "curve": (("set", "k"), curve),
            "curve_low": (("set", "k"), curve - 0.5),
            "curve_high": (("set", "k"), curve + 0.5),
            "baseline": 2.5,
            "baseline_low": 2.25,
            "baseline_high": 2.75,
            "answer": ("example", ["Left", "Two\nlines"]),
            "length": ("example", [1, 17]),
        },
        {"set": ["top", "random"], "k": [0, 1, 2, 10]},
        {"notes": ["Heads were zeroed at the text."]},
    )


def view():
    picture = Image.new("RGB", (400, 300), "skyblue")
    ImageDraw.Draw(picture).ellipse((40, 160, 160, 280), "red")
    overlays = {"attention 20.3": np.kron([[0.125, 0.25, np.nan], [0.5, 0, 0]], np.ones((150, 100)))}
    return View("cat", ["User", *["<image>"] * 64, "a", "a", "\n"], [" Left"], [picture], [picture], overlays)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    from playwright.sync_api import sync_playwright

    flags = ["background-networking", "component-update", "sync", "quic"]
    with sync_playwright() as playwright:
        arguments = ["--no-first-run", *(f"--disable-{flag}" for flag in flags)]
        yield playwright.chromium.launch(executable_path=chromium, args=arguments)


@pytest.fixture
def visit(browser):
    """Opens a report, and fails the test if the page asks for anything else or logs an error."""
    page = browser.new_page(offline=True)
    problems = []
    page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))

    def open_report(path):
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert problems == []


@pytest.fixture(scope="module")
def study_report(tmp_path_factory):
    return report(tmp_path_factory.mktemp("study"), study(), [view()])


def hover(page, selector, x, y):
    area = page.locator(selector).first
    box = area.bounding_box()
    area.hover(position={"x": x * box["width"], "y": y * box["height"]}, force=True)
    return page.inner_text("#tooltip").splitlines()


def test_a_heatmap_shows_values_on_hover_and_ranks_its_cells(visit, study_report):
    page = visit(study_report)
    assert hover(page, ".cells", 3.5 / 9, 20.5 / 30) == [
        "layer 20, head 3",
        "effect: -1.25",
        "95% interval: -1.5 to -0.75",
        "significant: yes",
    ]
    assert hover(page, ".cells", 0.5 / 9, 0.5 / 30) == ["layer 0, head 0", "effect: no value"]
    assert page.locator(".cells circle").count() == 2
    strongest = [row.split("\t")[:3] for row in page.locator(".strongest tbody tr").all_inner_texts()]
    assert strongest[:2] == [["20", "3", "-1.25"], ["4", "7", "0.75"]]
    cells = Image.open(io.BytesIO(base64.b64decode(page.get_attribute(".cells image", "href").split(",")[1])))
    negative, positive = cells.getpixel((3, 20)), cells.getpixel((7, 4))
    assert negative[2] > negative[0] and positive[0] > positive[2]


def test_curves_key_figures_and_tables(visit, study_report):
    page = visit(study_report)
    assert hover(page, "[id=plot-area]", 0.25, 0.5)[:3] == ["k 2", "top: curve: -1.5", "top: 95% interval: -2 to -1"]
    assert page.locator("[id=interval]").count() == 2
    assert page.inner_text(".key-figures").splitlines() == ["baseline", "2.5", "95% interval: 2.25 to 2.75"]
    assert page.locator(".tall tbody tr").last.locator("td").all_inner_texts() == ["1", "Two\nlines", "17"]
    assert "Not drawn: per_example" in page.inner_text("main")


def test_a_view_folds_image_tokens_and_maps_attention_to_the_picture(visit, study_report):
    page = visit(study_report)
    assert page.locator(".tokens").first.locator("span").all_inner_texts() == ["User", "<image> × 64", "a", "a", "\\n"]
    assert hover(page, ".overlay", 0.2, 0.8) == ["attention 20.3: 0.5"]
    assert hover(page, ".overlay", 0.5, 0.2) == ["attention 20.3: 0.25"]
    assert hover(page, ".overlay", 0.9, 0.2) == ["attention 20.3: no value"]


def test_text_from_users_and_models_stays_text(visit, tmp_path):
    texts = [HOSTILE, "\x00\ud83d"]
    dataset = xr.Dataset(
        {
            "lens": (("layer", "position"), [[0.5, 1]], {"long_name": HOSTILE}),
            "top_token": (("layer", "position"), [texts], {"annotates": "lens"}),
            "curve": (("set", "position"), np.eye(2)),
            "answer": ("example", texts),
            "verdict": HOSTILE,
        },
        {"token": ("position", texts), "set": ["</text><script>", "$\\frac{$"]},
        {"notes": texts},
    )
    seen = View(HOSTILE, texts, texts, overlays={HOSTILE: np.eye(2)})
    page = visit(report(tmp_path, dataset, [seen], {HOSTILE: HOSTILE}))
    assert page.evaluate("window.ran") is None
    assert page.locator("script:not([type])").count() == 1
    assert page.locator(".note").first.inner_text() == HOSTILE
    assert {"</text><script>", "$\\frac{$"} <= set(page.locator(".lines text").all_text_contents())
    assert f"top_token: {HOSTILE}" in hover(page, ".cells", 0.25, 0.5)


def test_every_cell_of_a_wide_map_can_be_reached(visit, tmp_path):
    effect = np.zeros((40, 700))
    effect[39, 698] = 7
    tokens = ("position", [f"t{i}" for i in range(700)])
    page = visit(report(tmp_path, xr.Dataset({"effect": (("layer", "position"), effect)}, {"token": tokens})))
    page.click(".overview")
    assert 0.4 < page.locator(".scroll").first.evaluate("map => map.scrollLeft / map.scrollWidth") < 0.5
    assert hover(page, ".cells", 698.5 / 700, 39.5 / 40) == ["layer 39, position 698 t698", "effect: 7"]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_each_panel_gets_a_png_file(tmp_path):
    dataset = xr.Dataset({"effect": (("direction", "layer", "k"), np.ones((2, 3, 2)))}, {"direction": ["a", "../b"]})
    report(tmp_path, dataset)
    assert {path.name: Image.open(path).format for path in tmp_path.glob("*.png")} == {
        "effect-direction_a.png": "PNG",
        "effect-direction_b.png": "PNG",
    }


@pytest.mark.filterwarnings("error")
def test_degenerate_values_are_drawn_without_warnings(tmp_path):
    dataset = xr.Dataset(
        {
            "missing": (CELL, [[np.nan, np.inf]], {"signed": 0}),
            "flipped": (CELL, [[True, False]]),
            "single": ("layer", [np.nan]),
            "named": ("set", [1, 2]),
            "empty": ("none", np.zeros(0)),
        },
        {"set": ["top", "random"]},
    )
    page = report(tmp_path, dataset).read_text(encoding="utf-8")
    assert (page.count('class="heatmap"'), page.count('class="lines"')) == (2, 2)


def test_a_format_1_folder_is_redrawn_the_same_each_time(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "runs/format-1", tmp_path / "run")
    first = write_report(folder).read_text(encoding="utf-8")
    assert "猫" in first
    assert write_report(folder.rename(tmp_path / "moved")).read_text(encoding="utf-8") == first
