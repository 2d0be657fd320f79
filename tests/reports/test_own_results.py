"""Results that only share names with ours, and parts of ours. A page must neither fail on them nor misread them."""

import numpy as np
import pytest
import xarray as xr

import jaxprobe as jp
from jaxprobe.reports.figures import StudyPage
from jaxprobe.reports.page import Contents, Page
from jaxprobe.reports.tables import examples_table
from jaxprobe.runs.viewing import strongest_heads
from jaxprobe.runs.views import Thumbnails
from tests.support.data import write_data
from tests.support.reports import CELL, MARGIN, heads_result, opening, patching_result

NAMES = """
effect low high p p_adjusted significant exact random orthogonal patched clean corrupt baseline controls curve advantage
accuracy accuracy_low accuracy_high steered examples groups per_example clean_per_example corrupt_per_example top_token
top_probability margin explained_variance answer edited_answer truncated truth score heads mlps
""".split()  # noqa: SIM905
SHAPES = [
    *((), (), ("layer",), ("example",), ("kind",), CELL, CELL, ("layer", "position"), ("predictor", "layer")),
    *(("set", "k"), ("control", "draw", "k"), ("control", "draw", "layer"), ("example", "layer")),
]


def lookalike(seed):
    random = np.random.default_rng(seed)
    sizes = {dim: int(random.integers(1, 4)) for shape in SHAPES for dim in shape}

    def values(shape):
        numbers = random.normal(size=shape)
        kinds = [numbers, numbers, numbers > 0, (3 * numbers).astype(int), np.full(shape, "x"), numbers * np.nan]
        return kinds[random.integers(len(kinds))] if shape else [1.5, 3, True, "x", np.nan][random.integers(5)]

    usual = SHAPES[random.integers(len(SHAPES))]
    result = xr.Dataset()
    for name in random.choice(NAMES, random.integers(1, len(NAMES)), replace=False).tolist():
        dims = usual if random.random() < 0.5 else SHAPES[random.integers(len(SHAPES))]
        result[name] = dims, values([sizes[dim] for dim in dims]), MARGIN if random.random() < 0.3 else {}
    labels = [lambda size: list("abc")[:size], lambda size: [0.5, 2, np.inf][:size], range]
    return result.assign_coords({dim: labels[random.integers(3)](size) for dim, size in result.sizes.items()})


def test_our_names_with_other_shapes_and_types_are_not_taken_for_ours():
    for seed in (*range(150), 366, 877, 1215):  # the last three have an `edited_answer` of another shape
        result = lookalike(seed)
        contents = Contents.of(result, StudyPage())
        found = {own.name: own for own in (*contents.key_figures, *contents.plotted)}
        text = " ".join(own for part in Page(result, "tiny", [{"prompt": "?"}] * 3)._opening(found) for own in part)
        assert "shuffled labels" not in text and "chosen head" not in text and "of the gap" not in text, seed
        assert all(own.fields() for own in found.values())
        assert all(0 <= layer < 3 and 0 <= head < 3 for layer, head in strongest_heads(result))
        assert ("example" in result.dims) == bool(examples_table(result, {}, Thumbnails(), found.get("effect")))


@pytest.mark.parametrize(
    ("layers", "attributes"),
    [(["early", "late"], {}), ([1, np.inf], {}), ([30, 31], {"description": "Another model."})],
)
def test_a_study_finishes_whatever_its_layers_are_called(vlm, tmp_path, layers, attributes):
    effect = xr.DataArray([[0.0, 1], [2, 0]], {"layer": layers}, CELL, attrs=attributes)
    result = xr.Dataset({"effect": effect, "significant": 4, "size": effect[:, 0]}, attrs={"notes": "One sentence."})
    with jp.Study(*vlm, write_data(tmp_path / "data", 2), tmp_path / "run") as study:
        study.finish(result)
    path = jp.write_report(tmp_path / "run")
    assert f"The largest effect is 2, at layer {layers[1]}, head 0." in opening(path)
    assert "One sentence." in path.read_text()


def page_of(result, tmp_path):
    jp.explore(result).save(tmp_path / "page.html")
    return opening(tmp_path / "page.html"), (tmp_path / "page.html").read_text()


def test_a_part_of_a_result_says_which_it_is(tmp_path):
    part = heads_result().assign_coords(layer=range(30)).sel(layer=20).sel(set=["chosen"])
    text, html = page_of(part, tmp_path)
    assert "at head 3" in text and "chosen heads" not in text and "only a part of the result: layer 20." in html
    assert jp.plot(part).axes[0].get_title("left") == "layer 20"


def test_a_selected_split_shows_its_own_effects_and_not_the_pooled_ones(tmp_path):
    by_split = xr.DataArray([[1.0, 5], [-1, -3]], {"split": ["a", "b"]}, ("split", "layer"), attrs=MARGIN)
    result = xr.Dataset({"effect": by_split.mean("split"), "split_effect": by_split})
    axes = jp.plot(result.sel(split="b")).axes[0]
    assert axes.lines[0].get_ydata().tolist() == [-1, -3] and axes.get_title("left") == "split b"
    assert "The largest effect is -3" in page_of(result.sel(split="b"), tmp_path)[0]
    with pytest.raises(jp.InputError, match="means over all examples"):
        jp.plot(
            result.assign(per_example=(("example", "layer"), by_split.values), examples=2)
            .assign_coords(example=[0, 1])
            .sel(example=0)
        )


def test_summed_patches_have_no_share(tmp_path):
    summed = patching_result().sum("layer")
    assert "gap" not in page_of(summed, tmp_path)[0]
    assert jp.plot(summed).axes[0].lines[0].get_xdata().tolist() == [7, 8]


def test_joined_sweeps_draw_their_effects_and_not_their_baselines():
    sweeps = [xr.DataArray([1.0, scale], {"baseline": scale}, "layer", "effect", MARGIN) for scale in (2.0, 3.0)]
    joined = xr.concat(sweeps, xr.DataArray(["zero", "mean"], dims="ablation"), coords="all")
    assert [own.get_ydata().tolist() for own in jp.plot(joined).axes[0].lines[:2]] == [[1, 2], [1, 3]]


def test_each_of_a_metric_s_numbers_has_its_finding(vlm, prompt, tmp_path):
    def both(baseline, edited):
        return {"a": edited.logprobs[0], "<b>": edited.logprobs[1]}

    result = jp.sweep_heads(*vlm[:2], prompt, both, at="last")
    text = page_of(result, tmp_path)[0]
    assert "The metrics are <b> and a." in text and text.count("One prompt gives no interval") == 1
    for name in ("a", "<b>"):
        assert f"The largest change in {name} is {float(result[name][abs(result[name]).argmax(...)]):.3g}," in text


def test_estimates_are_not_passed_off_as_edits_that_were_run(vlm, prompt, tmp_path):
    for method, words in (("gradient", "estimated, by the method gradient"), ("screened", "first estimated")):
        assert words in page_of(jp.sweep_heads(*vlm[:2], prompt, at="last", method=method), tmp_path)[0]


def test_figures_from_some_of_the_examples_say_so(vlm, tmp_path):
    with jp.Study(*vlm, write_data(tmp_path / "data", 4), tmp_path / "run") as study:
        study.finish(study.summarise(study.map("half", lambda case: 1.0, [0, 1])))
    assert "run on 4 examples, and these figures are from 2 of them." in opening(jp.write_report(tmp_path / "run"))


def test_show_draws_a_map_of_pixels_as_it_is_and_refuses_other_widths(vlm, prompt):
    heatmap = jp.attribution_map(*vlm[:2], prompt)
    np.testing.assert_array_equal(prompt.show(heatmap).axes[0].images[1].get_array().filled(np.nan), heatmap)
    for values, words in ((np.ones((3, 576)), "picture's size"), (prompt.image, "Cannot draw this Group")):
        with pytest.raises(jp.InputError, match=words):
            prompt.show(values)
