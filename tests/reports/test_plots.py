"""`jp.plot`, `prompt.show`, `to_pixels` of labelled results, and `jp.explore` in a page like a notebook's."""

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import jaxprobe as jp
from jaxprobe.reports.figures import as_svg
from tests.support.browser import HOSTILE, WIDTHS, settle, too_wide
from tests.support.checkpoints import noise_image
from tests.support.hooks import QUESTION
from tests.support.reports import heads_result, patching_result


@pytest.fixture(scope="module")
def lens(vlm, prompt):
    return jp.logit_lens(*vlm[:2], prompt)


@pytest.fixture(scope="module")
def corrupt(vlm):
    return vlm[2](QUESTION, noise_image(seed=7), answers=["Left", "Right"])


def at_centres(pixels, prompt, tokens=slice(None)):
    """The map's value in the middle of each image token."""
    return [
        pixels[int(top + bottom) // 2, int(left + right) // 2]
        for left, top, right, bottom in prompt.geometry().rectangles[tokens]
    ]


def test_to_pixels_takes_the_lens_however_it_was_read(vlm, prompt, lens):
    image = prompt.image.positions
    expected = lens.logprob.values[1, image]
    of_image = jp.logit_lens(*vlm[:2], prompt, at="image", layers=1)
    for given in (of_image.logprob, of_image.logprob.T, lens.logprob.sel(layer=1)[::-1], lens.logprob.values[1]):
        np.testing.assert_allclose(at_centres(prompt.to_pixels(given), prompt), expected, rtol=1e-5)
    np.testing.assert_allclose(at_centres(prompt.to_pixels(lens), prompt), lens.top_probability[:, image].mean("layer"))
    some = prompt.to_pixels(lens.logprob.sel(layer=1, position=image[1:3]))
    np.testing.assert_allclose(at_centres(some, prompt), [np.nan, *expected[1:3], np.nan])


def test_to_pixels_takes_patching_by_cell_and_in_the_tower(vlm, prompt, corrupt):
    cells = jp.sweep_patch(*vlm[:2], prompt, corrupt, by="cell", layers=0)
    np.testing.assert_allclose(at_centres(prompt.to_pixels(cells), prompt), cells.effect[0])
    patches = xr.DataArray(np.arange(16.0), {"position": range(16)}, attrs={"tower": "vision"})
    np.testing.assert_array_equal(prompt.to_pixels(patches[::-1]), prompt.to_pixels(np.arange(16.0), tower="vision"))


def test_the_lens_s_values_are_not_added_over_tiles_and_thumbnail(vlm_folder):
    prompt = jp.load(vlm_folder)[2](QUESTION, noise_image(96, 96))
    ones = xr.DataArray(np.ones(len(prompt.pieces)), {"position": range(len(prompt.pieces))})
    assert np.all(prompt.to_pixels(ones.to_dataset(name="top_probability")) == 1)
    assert prompt.show(ones.rename("top_probability")).axes[0].images[1].get_array().max() == 1
    for name in ("effect", "top_probability", "margin"):  # one variable adds up, as in the first release
        np.testing.assert_allclose(prompt.to_pixels(ones.rename(name)), 1 + 1 / 9, rtol=1e-6)


def test_values_that_are_not_of_the_picture_are_refused(vlm, prompt, lens):
    later = vlm[2]([{"role": "user", "content": [{"type": "text", "text": "Look"}, {"type": "image"}]}], noise_image())
    of_image = lens.sel(position=prompt.image.positions)
    for owner, values, cause in [
        (prompt, lens.isel(position=[-1]), "no token of this picture"),
        (prompt, lens.top_token, "is text"),
        (prompt, heads_result(), "no effect or lens by position"),
        (prompt, of_image.drop_vars("position"), "do not say which positions"),
        (prompt, lens.drop_vars("position"), "do not say which positions"),
        (prompt, xr.DataArray(np.ones(4), dims="cell", attrs={"metric": "margin"}), "do not say which positions"),
        (prompt, xr.DataArray(np.ones(9), {"cell": range(9)}), "another prompt"),
        (prompt, xr.concat([lens, lens], "example"), "several prompts"),
        (prompt, np.ones(2), "last axis"),
        (later, lens, "another prompt"),
    ]:
        with pytest.raises(jp.InputError, match=cause):
            owner.show(values)


def test_show_lays_the_lens_s_words_on_their_tokens(prompt, lens):
    words = lens.top_token.copy(data=np.char.add("w", np.arange(lens.top_token.size).astype(str)).reshape(3, -1))
    words[2, prompt.image.positions[:2]] = [" ", "$a$"]
    figure = prompt.show(lens.assign(top_token=words))
    assert [axes.get_title() for axes in figure.axes[:3]] == ["layer 0", "layer 1", "layer 2"]
    texts, rectangles = figure.axes[2].texts, prompt.geometry().rectangles
    assert [own.get_text() for own in texts] == ["␣", r"\$a\$", *words.values[2, prompt.image.positions[2:]]]
    np.testing.assert_allclose([own.get_position() for own in texts], (rectangles[:, :2] + rectangles[:, 2:]) / 2)
    assert b">$a$<" in as_svg(figure)


@pytest.mark.parametrize(("share", "title", "opacity"), [(0.8, "80%", 0.85), (0.002, "0.2%", 0.054)])
def test_attention_that_hardly_falls_on_the_picture_is_faint(prompt, share, title, opacity):
    row = np.zeros(prompt.tokens.length)
    row[0], row[prompt.image.positions[1]] = 1 - share, share
    axes = Figure().add_subplot()
    assert prompt.show(row, ax=axes) is axes.figure and axes.get_title() == f"{title} is on the picture"
    image = axes.images[1]
    assert image.to_rgba(image.get_array())[..., 3].max() == pytest.approx(opacity, abs=0.002)


@pytest.mark.parametrize(("direction", "ends", "name"), [("denoise", [-1, 3], "restored"), ("noise", [3, -1], "lost")])
def test_a_patching_plot_has_the_clean_and_corrupt_lines_and_the_share(direction, ends, name):
    result = patching_result(direction)
    figure = jp.plot(result)
    figure.draw_without_rendering()
    (axes,), (shares,) = figure.axes, figure.axes[0].child_axes
    assert [list(line.get_ydata()) for line in axes.lines] == [*result.patched.values.tolist(), [3, 3], [-1, -1]]
    heights = shares.transData.transform([(0, 0), (0, 1)])[:, 1]
    np.testing.assert_allclose(heights, axes.transData.transform([(0, own) for own in ends])[:, 1])
    assert (axes.get_ylabel(), shares.get_ylabel()) == ("patched margin", f"share {name}")


def test_a_heatmap_keeps_the_peak_among_thousands_of_columns():
    effects = xr.DataArray(np.full((3, 11_008), 0.01), dims=("layer", "neuron"))
    effects[1, 7777] = -5
    drawn = jp.plot(effects).axes[0].images[0].get_array()
    row, column = np.unravel_index(drawn.argmin(), drawn.shape)
    assert (drawn.min(), row) == (-5, 1) and abs(column / drawn.shape[1] - 7777 / 11_008) < 0.003


def test_prompts_are_averaged_and_a_variable_can_be_chosen():
    effects = xr.DataArray([[1.0, 2], [3, 6]], {"example": [0, 1], "layer": [5, 4]}, name="effect")
    axes = jp.plot(effects).axes[0]
    assert axes.lines[0].get_xydata().tolist() == [[4, 4], [5, 2]] and axes.get_ylabel() == "mean effect over 2 prompts"
    assert jp.plot(heads_result(), "curve").axes[0].lines[0].get_ydata().tolist() == [-1, -1.5, -3]
    for arguments, cause in [
        ((np.ones(3),), "not ndarray"),
        ((heads_result(), "curves"), "curve"),
        ((effects[0, 0],), "one to three dimensions"),
        ((xr.DataArray(np.ones((13, 2, 2))),), "13 panels"),
    ]:
        with pytest.raises(jp.InputError, match=cause):
            jp.plot(*arguments)


@pytest.mark.full
@pytest.mark.filterwarnings("error::UserWarning:matplotlib", "error::RuntimeWarning")
def test_every_sweep_can_be_plotted_and_explored(vlm, prompt, corrupt, lens, visit, tmp_path):
    model, params, _ = vlm
    given, pair, vector = (model, params, prompt), (model, params, prompt, corrupt), np.ones(model.config.width)
    several = jp.sweep_steer(model, params, [prompt, corrupt], vector, draws=1)
    results = {
        "layer": [
            jp.sweep_layers(*given),
            jp.sweep_knockout(*given),
            jp.sweep_patch(*pair),
            jp.sweep_patch(model, params, [prompt, corrupt], [corrupt, prompt]),
            jp.sweep_steer(*given, vector, mode="project_out", draws=1),
            several,
            several.sel(strength=1),
        ],
        "head": [
            jp.sweep_heads(*given, method="gradient"),
            jp.sweep_heads(*given, tower="vision"),
            jp.sweep_heads(*given, lambda _, edited: {"left": edited.logprobs[0], "right": edited.logprobs[1]}),
            jp.sweep_paths(*pair, [(2, 0)]),
            jp.direct_effects(*given),
        ],
        "key-value head": [jp.sweep_patch(*pair, by="head", site="v")],
        "neuron": [jp.sweep_neurons(*given, candidates=3)],
        "position": [
            lens,
            jp.logit_lens(model, params, [prompt, corrupt], at="last"),
            jp.sweep_patch(*pair, by="position"),
        ],
        "image token": [jp.sweep_patch(*pair, by="cell")],
        "heads ablated together": [jp.sweep_head_set(*given, [(2, 1)], draws=2)],
        "variant": [jp.sweep(*given, [jp.affine("z", 0, layers=layer) for layer in range(3)])],
    }
    for label, alike in results.items():
        for result in alike:
            figure = jp.plot(result)
            assert figure.axes[0].get_xlabel() == label and figure._repr_png_().startswith(b"\x89PNG")
            jp.explore(result, *given).save(tmp_path / "page.html")
            page = visit(tmp_path / "page.html", 320)
            assert page.locator(".chart").count() and too_wide(page) == []


@pytest.mark.parametrize("width", WIDTHS)
def test_the_explorer_works_inline_and_cannot_reach_the_notebook(vlm, visit, tmp_path, width):
    model, params, processor = vlm
    prompt = processor(HOSTILE[:45], noise_image(), answers=["Left", '"></iframe>'])
    effects = jp.sweep_heads(model, params, prompt, at="last")
    explorer = jp.explore(effects, model, params, prompt, heads=18)
    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8"><main>{explorer._repr_html_()}</main>')
    page = visit(tmp_path / "notebook.html", width)
    (frame,) = page.main_frame.child_frames
    for key in ("Home", "ArrowDown", "ArrowRight"):
        frame.locator(".area").first.press(key)
    assert f"change in margin: {effects.values[1, 1]:.4g}" in frame.locator(".readout").first.inner_text()
    pattern = model.apply(params, prompt, capture=jp.Capture(pattern=prompt.last)).pattern
    shown = float(frame.inner_text(".share b").removesuffix("%")) / 100
    assert shown == pytest.approx(float(pattern[1, 1, 0, prompt.image.positions].sum()), abs=0.0051)
    settle(frame)
    height = frame.evaluate("Math.ceil(document.documentElement.getBoundingClientRect().height)")
    page.wait_for_function(f"document.querySelector('iframe').clientHeight == {height}")
    assert frame.evaluate("[origin, window.ran]") == ["null", None] and too_wide(frame) == []


def test_the_explorer_refuses_what_does_not_go_together(vlm, prompt, lens, tmp_path):
    model, params, processor = vlm
    for arguments, cause in [
        ({"result": lens, "model": prompt}, "prompt=\\.\\.\\."),
        ({"result": lens, "model": model}, "all of the model"),
        ({"result": lens, "prompt": processor("Hi")}, "another prompt"),
        ({"result": heads_result(), "model": model, "params": params, "prompt": prompt}, "no layer"),
        ({"result": lens, "heads": [(1, 2)]}, "how many"),
        ({"result": tmp_path}, "no run at"),
        ({"result": tmp_path, "prompt": prompt}, "its own views"),
    ]:
        with pytest.raises(jp.InputError, match=cause):
            jp.explore(**arguments)
