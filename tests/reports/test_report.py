"""The report in Chromium, worked by mouse, by touch and by keyboard, on a narrow screen and on a wide one."""

import io
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import xarray as xr
from PIL import Image

import jaxprobe as jp
from jaxprobe.runs.views import View
from tests.support.browser import HOSTILE, WIDTHS, illegible, settle, too_wide
from tests.support.checkpoints import noise_image
from tests.support.reports import CELL, MARGIN, TOKENS, heads_result, opening, patching_result, planted_view, report

WAYS = [
    pytest.param(
        (device, width), id=f"{device}-{width}", marks=() if (device, width) == ("mouse", 1280) else pytest.mark.full
    )
    for device in ("mouse", "touch", "keyboard")
    for width in WIDTHS
]


class Reader:
    """A page, with the actions of one input device."""

    def __init__(self, page, device):
        self.page, self.device = page, device

    def press(self, control, key="Enter", **position):
        if self.device == "keyboard":
            control.press(key)
        else:
            (control.tap if self.device == "touch" else control.click)(**position)

    def choose(self, within, cell, shape, x=None):
        """A cell of a plot, and the lines that its readout then has. `x` is its place, if the columns are uneven."""
        area = within.locator(".area:visible").first
        if self.device == "keyboard":
            for key in ("Home", *["ArrowDown"] * cell[0], *["ArrowRight"] * cell[1]):
                area.press(key)
        else:
            box = area.bounding_box()
            y, x = (cell[0] + 0.5) / shape[0], (cell[1] + 0.5) / shape[1] if x is None else x
            self.press(area, position={"x": x * box["width"], "y": y * box["height"]})
        return within.locator(".readout").first.locator("> *").all_text_contents()


@pytest.fixture(params=WAYS)
def read(request, visit):
    device, width = request.param
    return lambda path: Reader(visit(path, width, touch=device == "touch"), device)


def lens_result(tokens=TOKENS):
    words = np.array([[f"w{layer}{position}" for position in range(8)] for layer in range(3)], object)
    words[1, 3], words[1, 4], words[2, 7] = " ", "\n", tokens[-3]
    dims = ("layer", "position")
    return xr.Dataset(
        {
            "top_probability": (dims, np.arange(24).reshape(3, 8) / 25, {"signed": 0}),
            "top_token": (dims, words, {"annotates": "top_probability"}),
        },
        {"layer": [0, 10, 20], "position": range(8), "token": ("position", tokens)},
    )


def evaluation(count, question=lambda row: f"Is there a {'dog' if row % 2 else 'cat'}?"):
    wrong = np.isin(np.arange(count), [7, 12])
    return xr.Dataset(
        {
            "answer": ("example", np.where(wrong, "No", "Yes")),
            "score": ("example", 1.0 - wrong),
            "length": ("example", (np.arange(count) - 5) * 3),
        },
        {
            "example": [f"row-{row}" for row in range(count)],
            "question": ("example", [question(row) for row in range(count)]),
            "truth": ("example", ["Yes"] * count),
        },
        {"method": "generation"},
    )


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    Image.new("RGB", (300, 200), "red").save(folder / "red.png")
    wide = np.zeros((40, 700))
    wide[39, 698] = 7
    tokens = {"token": ("position", [f"t{own}" for own in range(700)])}
    names = {"neuron": [f"{layer}.{1000 + layer}" for layer in range(30)]}
    pictures = {"row-7": folder / "red.png"}
    return {
        "heads": report(folder / "heads", heads_result(), [planted_view()]),
        "patching": report(folder / "patching", patching_result()),
        "lens": report(folder / "lens", lens_result(), [planted_view()]),
        "examples": report(folder / "examples", evaluation(60), pictures=pictures),
        "wide": report(folder / "wide", xr.Dataset({"effect": (("layer", "position"), wide)}, tokens)),
        "neurons": report(folder / "neurons", xr.Dataset({"effect": ("neuron", np.arange(30.0), MARGIN)}, names)),
    }


def rows_of(table):
    return [row.locator("td").all_text_contents() for row in table.locator("tbody tr").all()]


def opacities(picture):
    colours = picture.locator(".boxes span").evaluate_all(
        "all => all.map((own) => getComputedStyle(own).backgroundColor)"
    )
    return [float(re.findall(r"[\d.]+", colour)[3]) for colour in colours]


def test_a_heatmap_gives_each_cell_s_value_and_interval(read, reports):
    reader = read(reports["heads"])
    plot = reader.page.locator(".plot").first
    assert reader.choose(plot, (4, 7), (30, 9)) == [
        "layer 4, head 7",
        "change in margin: 0.75",
        "95% interval: 0.5 to 1.25",
        "corrected p: 0.01",
        "significant: yes",
    ]
    assert reader.choose(plot, (0, 0), (30, 9))[:2] == ["layer 0, head 0", "change in margin: no value"]
    reader.press(reader.page.locator("tr[data-cell]").first)
    assert plot.locator(".readout b").inner_text() == "layer 20, head 3"


def test_significant_cells_have_marks_and_a_table_of_their_own(visit, reports):
    page = visit(reports["heads"])
    assert page.locator(".cell-tables h4").all_inner_texts() == [
        "Significant: 2 of 269",
        "Largest, but not significant",
    ]
    significant, others = (rows_of(table) for table in page.locator(".cell-tables table").all())
    assert significant == [["20", "3", "-1.25", "-1.5 to -0.75", "0.01"], ["4", "7", "0.75", "0.5 to 1.25", "0.01"]]
    assert others[0][:3] == ["10", "1", "1"] and len(others) == 10
    cells = page.locator(".cells")
    shot, box = Image.open(io.BytesIO(cells.screenshot())), cells.bounding_box()
    negative, positive = (
        shot.getpixel(((x + 0.2) / 9 * shot.width, (y + 0.5) / 30 * shot.height)) for x, y in ((3, 20), (7, 4))
    )
    assert negative[2] > negative[0] and positive[0] > positive[2]
    marks = [own.bounding_box() for own in page.locator(".significant").all()]
    places = [
        (round((own["y"] - box["y"]) / own["height"]), round((own["x"] - box["x"]) / own["width"])) for own in marks
    ]
    assert places == [(4, 7), (20, 3)]
    cells.hover(position={"x": 1.5 / 9 * box["width"], "y": 10.5 / 30 * box["height"]})
    assert page.inner_text("#tooltip").splitlines()[:2] == ["layer 10, head 1", "change in margin: 1"]


def test_a_chosen_head_shows_where_it_attends_and_what_it_writes(read, reports):
    reader = read(reports["heads"])
    plot, panel = (reader.page.locator(own).first for own in (".plot", ".panel"))
    assert panel.locator("h3").inner_text() == "Layer 20, head 3"  # the strongest is chosen from the start
    assert panel.locator(".share").inner_text() == "From :, 80% of its attention is on the picture."
    assert reader.choose(panel, (1, 0), (2, 2)) == ["image token 2", "attention: 0.700"]
    assert panel.locator(".chips label").all_text_contents() == ["User5.0%", "␣cat15%", "\\n", ":"]
    assert panel.locator(".writes p").all_text_contents() == ["Raises␣cat +1.50", "Lowers␣Right -0.75"]
    assert opacities(panel) == pytest.approx([0.85 / 7, 0, 0.85, 0], abs=0.02)

    radios = panel.get_by_role("radio")
    reader.press(radios.nth(2) if reader.device == "keyboard" else radios.nth(1), "ArrowLeft")
    assert panel.locator(".share").inner_text() == "From ␣cat, 25% of its attention is on the picture."
    assert panel.locator(".writes p").first.text_content() == "Raises␣cat +0.50"
    reader.press(radios.nth(3), "Space")

    reader.choose(plot, (4, 7), (30, 9))
    assert panel.locator(".share").inner_text() == "From :, 0.2% of its attention is on the picture."
    assert 0 < max(opacities(panel)) < 0.07
    reader.choose(plot, (1, 1), (30, 9))
    assert "kept only for the 2 strongest heads" in panel.inner_text() and not panel.locator(".share").is_visible()


def test_lines_are_read_by_their_steps_and_named_in_words(read, reports):
    reader = read(reports["heads"])
    plot = reader.page.locator("[data-kind=lines]")
    assert reader.choose(plot, (0, 1), (1, 3), x=0.2)[:3] == [
        "heads ablated together 2",
        "chosen — change in margin: -1.5, 95% interval: -2 to -1",
        "random — change in margin: 0.1, 95% interval: -0.4 to 0.6",
    ]
    texts = set(plot.locator("svg:visible text").all_text_contents())
    assert {"heads ablated together", "change in margin", "same layer"} <= texts and not texts & {"curve", "k"}

    reader = read(reports["neurons"])
    assert reader.choose(reader.page.locator(".plot"), (3, 0), (30, 1)) == ["neuron 3.1003", "change in margin: 3"]


def test_patching_gives_the_share_restored(read, reports):
    reader = read(reports["patching"])
    assert reader.choose(reader.page.locator(".plot"), (0, 1), (1, 4)) == [
        "layer 1",
        "image — change in margin: 3, share restored: 75%",
        "last — change in margin: 1, share restored: 25%",
    ]
    texts = set(reader.page.locator("svg:visible text").all_text_contents())
    assert {"clean prompt", "corrupt prompt", "share restored", "100%"} <= texts


def test_the_lens_s_slider_moves_its_words_over_the_picture(read, reports):
    reader = read(reports["lens"])
    panel = reader.page.locator(".panel")
    assert panel.locator(".boxes span").all_text_contents() == ["w21", "w22", "w23", "w24"]
    reader.press(panel.get_by_role("slider"), "ArrowLeft")  # a pointer lands on its middle
    assert panel.locator(".slider b").inner_text() == "Layer 10"
    assert panel.locator(".boxes span").all_text_contents() == ["w11", "w12", "␣", "\\n"]
    assert panel.locator(".chips button").all_text_contents() == ["Userw10", "␣catw15", "\\nw16", ":w17"]
    assert reader.choose(panel, (1, 0), (2, 2)) == [
        "layer 10, position 3 <image>",
        "probability of the likeliest next token: 0.44",
        "likeliest next token: ␣",
    ]


def test_examples_begin_with_the_failures_and_can_be_sorted_and_filtered(read, reports):
    reader = read(reports["examples"])
    section = reader.page.locator("#examples")

    def ids():
        return section.locator("[data-name=example]").all_text_contents()

    assert rows_of(section)[0] == ["", "row-7", "Is there a dog?", "Yes", "No", "wrong", "0", "6"]
    assert ids()[:4] == ["row-7", "row-12", "row-0", "row-1"] and len(ids()) == 25
    assert section.locator("tbody tr").first.locator("img").evaluate("own => own.naturalWidth") == 96
    reader.press(section.get_by_role("button", name="Show more"))
    assert len(ids()) == 60
    for expected in (["row-0", "row-1", "row-2"], ["row-59", "row-58", "row-57"]):
        reader.press(section.get_by_role("button", name="length"))
        assert ids()[:3] == expected
    reader.press(section.get_by_role("searchbox"))
    reader.page.keyboard.type("CAT")
    assert ids()[:2] == ["row-58", "row-56"] and section.get_by_role("status").inner_text() == "Showing 25 of 30"
    section.get_by_role("combobox").select_option("wrong")
    assert ids() == ["row-12"]


def test_numbers_that_a_data_file_gave_are_sorted_by_value(visit, tmp_path):
    ascending = ["-inf", "-10", "-3", "-0.5", "1e-05", "0.125", "0.5", "1.75", "1.8", "10", "", "size 2", "size 10"]
    shuffled = np.random.default_rng(0).permutation(ascending)
    page = visit(report(tmp_path, evaluation(len(ascending)).assign_coords(weight=("example", shuffled))))
    page.get_by_role("button", name="weight").click()
    assert page.locator("[data-name=weight]").all_text_contents() == ascending


def test_after_back_the_controls_agree_with_what_is_shown(visit, reports):
    def away_and_back(page):
        page.goto("about:blank")
        page.go_back()
        settle(page)

    page = visit(reports["examples"])
    page.get_by_role("searchbox").press_sequentially("cat")
    page.get_by_role("combobox").select_option("wrong")
    away_and_back(page)
    state = [page.get_by_role(role).input_value() for role in ("searchbox", "combobox")]
    assert (state, page.get_by_role("status").inner_text()) == (["", ""], "Showing 25 of 60")
    page = visit(reports["lens"])
    page.get_by_role("slider").press("Home")
    away_and_back(page)
    assert page.locator(".slider b").inner_text() == f"Layer {10 * int(page.get_by_role('slider').input_value())}"


def test_tokens_that_were_lined_up_by_place_are_not_taken_for_positions(visit, vlm, tmp_path):
    noise_image().save(picture := tmp_path / "picture.png")
    questions = ["Is the cat left?", "Is the cat left or right of the dog?"]
    examples = [jp.Example(str(row), own, picture, "Left", "Right") for row, own in enumerate(questions)]
    with jp.Study(*vlm, examples, tmp_path / "run") as study:
        lens = study.map("lens", lambda case: jp.logit_lens(*vlm[:2], case.prompt, at="image+last"))
        result = study.summarise(lens[["margin"]])
        study.finish(result, study.views(result))
    page = visit(jp.write_report(tmp_path / "run"))
    assert page.locator(".axis-name").inner_text() == "place in the group" and not page.locator(".panel").is_visible()
    assert any("by their place in the group" in note for note in result.attrs["notes"])


def test_a_view_folds_image_tokens_and_maps_attention_to_the_picture(read, reports):
    reader = read(reports["heads"])
    tokens = reader.page.locator(".tokens").first.locator("span").all_text_contents()
    assert tokens == ["User", "<image> × 4", " cat", "\\n", ":"]
    overlay = reader.page.locator(".overlay")
    assert reader.choose(overlay, (1, 0), (2, 3)) == ["attention 20.3: 0.5"]
    assert reader.choose(overlay, (0, 2), (2, 3)) == ["attention 20.3: no value"]


def test_a_clipped_heatmap_shows_that_it_goes_on(read, reports):
    reader = read(reports["wide"])
    plot = reader.page.locator(".plot")
    clip, scroll = plot.locator(".clip"), plot.locator(".scroll")
    assert plot.locator(".readout > *").all_text_contents() == ["layer 39, position 698 t698", "effect: 7"]
    assert "goes on to the side" in plot.inner_text() and "more-left" in clip.get_attribute("class")
    if reader.device == "keyboard":
        plot.locator(".area").press("Home")
    else:
        reader.press(plot.locator(".overview"), position={"x": 1, "y": 9})
    settle(reader.page)
    assert scroll.evaluate("own => own.scrollLeft") == 0 and clip.get_attribute("class") == "clip more-right"
    assert not read(reports["heads"]).page.locator(".more").is_visible()


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", ["heads", "patching", "lens", "examples", "wide", "neurons"])
def test_nothing_scrolls_sideways_and_plots_stay_legible(visit, reports, name, width):
    page = visit(reports[name], width)
    assert (too_wide(page), illegible(page)) == ([], [])


def test_the_page_checks_can_fail(visit, reports):
    page = visit(reports["patching"], 320)
    page.add_style_tag(content=".figure > .narrow { width: 200px } h1 { width: 400px }")
    assert too_wide(page) and "share restored" in illegible(page)


@pytest.mark.parametrize("width", WIDTHS)
def test_text_from_users_and_models_stays_text(visit, tmp_path, width):
    texts = [HOSTILE, "\x00\ud83d" + "long" * 100]
    tokens = [*TOKENS[:5], HOSTILE, *texts]
    dataset = xr.merge([heads_result().drop_dims("k"), evaluation(13, lambda row: HOSTILE)]).assign(
        lens=lens_result(tokens).top_probability.rename(layer="depth").assign_attrs(long_name=HOSTILE),
        lines=xr.DataArray(np.eye(2), {"kind": ["</text><script>", "$\\frac{$"]}, ("kind", "step")),
        named=xr.DataArray([1, 2], {"name": [HOSTILE, "b"]}),
        verdict=HOSTILE,
    )
    identity = {HOSTILE: HOSTILE, "examples": [{"prompt": HOSTILE, "answer": HOSTILE, "versus": texts[1]}]}
    view = planted_view(tokens, HOSTILE)
    views = [view, View(HOSTILE, texts, texts, overlays={HOSTILE: np.eye(2)}), view]
    paths = [
        report(
            tmp_path / "heads", dataset.assign_attrs(notes=[*texts, f"`{HOSTILE}`"]), views, identity, command=HOSTILE
        ),
        report(tmp_path / "lens", lens_result(tokens), [view]),
    ]
    shown = HOSTILE.replace(" ", "␣")
    for path in paths:
        page = visit(path, width)
        assert shown in page.locator(".chips").first.text_content()
        for area in page.locator(".plot .area:visible, .overlay .area").all():
            area.press("End")
            area.hover()
        settle(page)
        assert page.evaluate("window.ran") is None and too_wide(page) == []
        assert (page.locator("script:not([type])").count(), page.locator("img[src=x]").count()) == (1, 0)
    page = visit(paths[0], width)
    assert page.locator(".note").first.inner_text() == page.locator(".note code").inner_text() == HOSTILE
    assert page.locator("[data-name=question]").first.text_content() == page.inner_text("q") == HOSTILE
    assert {"</text><script>", "$\\frac{$"} <= set(page.locator("svg text").all_text_contents())
    figures = [ElementTree.parse(path) for path in tmp_path.glob("*/*.svg")]
    assert len(figures) == 5 and not any(own.findall(".//{*}script") for own in figures)


def test_each_panel_gets_a_png_and_an_svg_file(tmp_path):
    dataset = xr.Dataset({"effect": (("direction", "layer", "k"), np.ones((2, 3, 2)))}, {"direction": ["a", "../b"]})
    report(tmp_path, dataset)
    for name in ("effect-direction_a", "effect-direction_b"):
        assert Image.open(tmp_path / f"{name}.png").format == "PNG"
        assert "layer" in ElementTree.parse(tmp_path / f"{name}.svg").getroot().itertext()


def test_what_a_heatmap_cannot_show_beside_the_effect_gets_files_of_its_own(tmp_path):
    heads = heads_result()
    report(tmp_path / "heads", heads.assign(random=heads.effect / 2, patched=heads.effect + 1))
    report(tmp_path / "lines", patching_result())
    controls = {"controls-control_random", "controls-control_same_layer"}
    assert {own.stem for own in tmp_path.glob("heads/*.png")} == {"effect", "curve", "random", "patched", *controls}
    assert [own.name for own in tmp_path.glob("lines/*.png")] == ["effect.png"]


def test_the_data_s_columns_neither_replace_nor_move_a_result(vlm, tmp_path):
    examples = [jp.Example(str(row), f"Is it {row}?", None, "Left", "Right") for row in range(3)]
    with jp.Study(*vlm, examples, tmp_path) as study:
        result = study.finish(study.summarise(study.map("own", lambda case: {"truth": 2.0 * case.index})))
    assert result.truth.item() == 2
    rows = (tmp_path / "truth_per_example.csv").read_text().splitlines()
    assert rows[:2] == ["example,truth_per_example,question", "0,0.0,Is it 0?"]
    assert jp.write_report(tmp_path).exists()


@pytest.mark.filterwarnings("error")
def test_degenerate_values_are_drawn_without_warnings(visit, tmp_path):
    dataset = xr.Dataset(
        {
            "missing": (CELL, [[np.nan, np.inf]], {"signed": 0}),
            "effect": (CELL, [[np.nan, np.nan]]),
            "flipped": (CELL, [[True, False]]),
            "single": ("layer", [np.nan]),
            "named": ("set", [1, 2]),
            "one_layer": (("set", "layer"), [[1], [2]]),
            "empty": ("none", np.zeros(0)),
        },
        {"set": ["top", "random"]},
    )
    page = visit(report(tmp_path, dataset))
    assert (page.locator("[data-kind=heatmap]").count(), page.locator("[data-kind=lines]").count()) == (3, 3)
    assert "Not drawn: empty" in page.inner_text("main")


@pytest.mark.parametrize("old", ["runs/format-1", "release/stored/finished"])
def test_a_first_release_s_folder_is_redrawn_with_what_it_has(visit, tmp_path, old):
    folder = shutil.copytree(Path(__file__).parents[1] / old, tmp_path / "run")
    first = jp.write_report(folder).read_text(encoding="utf-8")
    path = jp.write_report(folder.rename(tmp_path / "moved"))
    assert path.read_text(encoding="utf-8") == first and (path.parent / "effect.svg").exists()
    page = visit(path, 320)
    assert page.locator(".overlay").count() and not page.locator(".command").count() and too_wide(page) == []
    if old.endswith("finished"):
        assert "replaced by its mean, at the text" in opening(path) and "log p(Left) - log p(Right)" in opening(path)
        assert page.locator("[data-name=question]").first.text_content() == "Is the cat on the left or the right?"


@pytest.mark.full
def test_1024_heads_and_10_000_examples_take_under_10_megabytes(visit, tmp_path, vlm):
    """With long texts, pictures of noise, and the most attention that views keep, on prompts of 3,000 tokens."""
    from jaxprobe.runs import viewing

    random = np.random.default_rng(0)
    effect = random.normal(size=(32, 32))
    statistics = {"effect": (CELL, effect, MARGIN), "low": (CELL, effect - 1), "high": (CELL, effect + 1)}
    statistics |= {"significant": (CELL, effect > 0), "p_adjusted": (CELL, random.random((32, 32)))}
    statistics["per_example"] = ("example", *CELL), random.normal(size=(10_000, 32, 32)).astype(np.float32)
    dataset = evaluation(10_000, lambda row: f"{row} <图> " * 100).assign(statistics)
    for index in range(400):
        noise_image(128, 128, index).save(tmp_path / f"{index}.png")
    pictures = {f"row-{row}": tmp_path / f"{row % 400}.png" for row in range(10_000)}
    queries, corners = viewing._MOST_WEIGHTS // 6 // (12 * 3000), random.random((2950, 2)) * 0.9
    written = ("inspected", "query", "sign", "rank")
    arrays = {
        "position": ("cell", np.arange(2950)),
        "picture": ("cell", np.zeros(2950, int)),
        "in_thumbnail": ("cell", np.arange(2950) < 576),
        "rectangle": (("cell", "edge"), np.hstack([corners, corners + 0.02])),
        "heads": (("inspected", "index"), viewing.strongest_heads(dataset)),
        "attention": (("inspected", "query", "key"), random.dirichlet(np.ones(3000), (12, queries))),
        "written_token": (written, np.full((12, queries, 2, 5), " something")),
        "written_logit": (written, random.normal(size=(12, queries, 2, 5))),
    }
    photo = noise_image(96, 96).resize((768, 768), Image.Resampling.BICUBIC)
    arrays = xr.Dataset(arrays, {"query": range(3000 - queries, 3000)})
    view = View("one", ["<image>"] * 2950 + list(map(str, range(50))), [], [photo], [photo] * 17, arrays=arrays)
    path = report(tmp_path / "run", dataset, [view] * 6, pictures=pictures)
    assert path.stat().st_size < 10_000_000
    page = visit(path)
    assert page.get_by_role("status").inner_text() == "Showing 25 of 10,000" and page.locator(".share").is_visible()
    assert "Texts are cut at" in page.inner_text("#examples") and "first 300 pictures" in page.inner_text("#examples")
