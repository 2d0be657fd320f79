"""Gradient, integrated and screened sweeps, against PyTorch's differences and the exact sweep."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from bs4 import BeautifulSoup
from hypothesis import given, settings, strategies as st

import jaxprobe as jp
from jaxprobe.engine import gradients
from jaxprobe.sweeps.selfcheck import screen
from tests.support.checkpoints import noise_image
from tests.support.commands import jaxprobe
from tests.support.data import write_data
from tests.support.hooks import QUESTION, answer_ids, assert_close, rows_of
from tests.support.shapes import abstract_7b, plain_prompt


@pytest.fixture(scope="module")
def corrupt(vlm):
    return vlm[2](QUESTION, noise_image(seed=1), answers=["Left", "Right"])


def slope_in_pytorch(hooks, inputs, prompt, site, layer, rows, columns, target):
    """Autograd's derivative of the margin as some activations move towards `target`."""
    share = torch.zeros((), requires_grad=True)

    def change(x):
        moved = x.clone()
        moved[0, rows, columns] = x[0, rows, columns] + share * (target - x[0, rows, columns])
        return moved

    with hooks.reference.hooked((site, layer, change)):
        logits = hooks.reference.model(**inputs).logits[0, -1]
    (first,), (second,) = answer_ids(prompt)
    return float(torch.autograd.grad(logits[first] - logits[second], share)[0])


@pytest.mark.parametrize("at", [pytest.param("all", marks=pytest.mark.full), "text"])
def test_head_gradients_are_autograd_s(vlm, prompt, hooks, inputs, at):
    effects = jp.sweep_heads(*vlm[:2], prompt, at=at, method="gradient", layers=[2, 0])
    cells = [(rows_of(at, prompt), hooks.columns(head)) for head in range(6)]
    expected = [[slope_in_pytorch(hooks, inputs, prompt, "z", layer, *cell, 0) for cell in cells] for layer in (2, 0)]
    assert_close(effects, expected)
    assert_close(effects.baseline, hooks.margin(inputs, answer_ids(prompt)))
    assert not effects.exact.any()


@pytest.mark.full
@pytest.mark.parametrize("by", ["group", "position", "cell", "head"])
def test_patching_gradients_are_autograd_s(vlm, prompt, corrupt, hooks, inputs, by):
    found = jp.sweep_patch(*vlm[:2], prompt, corrupt, by=by, direction="noise", method="gradient", layers=1).effect
    site, every = "z" if by == "head" else "resid_post", slice(None)
    source = hooks.read(hooks.inputs(QUESTION, noise_image(seed=1)), site)[1]
    cells = {
        "group": [(rows_of(name, prompt), every) for name in ("image", "text", "last")],
        "position": [(int(position), every) for position in prompt.text.positions],
        "cell": [(int(position), every) for position in prompt.image.positions],
        "head": [(every, hooks.columns(head)) for head in range(6)],
    }[by]
    expected = [slope_in_pytorch(hooks, inputs, prompt, site, 1, *cell, source[cell]) for cell in cells]
    assert_close(found.sel(layer=1), expected)


@pytest.mark.full
def test_integrated_cells_add_up_to_their_layer_s_exact_effect(vlm, prompt, corrupt):
    shares = jp.sweep_heads(*vlm[:2], prompt, method="integrated", steps=48).sum("head")
    together = jp.sweep(*vlm[:2], prompt, [jp.replace("z", 0, layers=layer) for layer in range(3)])
    assert_close(shares, together, 5e-3)
    assert np.abs(jp.sweep_heads(*vlm[:2], prompt, method="gradient").sum("head") - together.values).max() > 0.05
    pair = *vlm[:2], prompt, corrupt, jp.kl
    assert_close(jp.sweep_patch(*pair, method="integrated", steps=24).effect, jp.sweep_patch(*pair).effect, 5e-3)


@pytest.mark.full
def test_screened_cells_are_exact_where_marked_and_estimates_elsewhere(vlm, prompt):
    options = {"ablation": "mean", "fixed": lambda prompt: jp.steer(np.ones(36), 0, 0.1, at=prompt.text)}
    exact, estimated = (jp.sweep_heads(*vlm[:2], prompt, method=name, **options) for name in ("exact", "gradient"))
    screened = jp.sweep_heads(*vlm[:2], prompt, method="screened", candidates=5, **options)
    assert screened.exact.sum() == 5 and screened.exact.values.ravel()[np.abs(estimated.values).argmax()]
    assert_close(screened, np.where(screened.exact, exact, estimated))
    assert_close(screened.baseline, exact.baseline)
    assert np.abs(exact - estimated.values).values[screened.exact].min() > 1e-4


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(1, 40))
def test_screening_takes_the_largest_estimate_and_no_cell_twice(seed, count):
    random = np.random.default_rng(seed)
    shares = random.standard_cauchy((30, 4)) * (np.arange(30) % 7 > 0)[:, None]
    chosen = screen(shares, random.integers(1, 9, 30), count)
    assert len(set(chosen)) == min(count, 30) and np.abs(shares.sum(1)).argmax() in chosen


def test_screening_doubts_shares_that_cancel():
    shares = np.array([[9, 0], [0.2, 0], [8, -8], [0.1, 0]])
    assert set(screen(shares, np.ones(4), 2)) == {0, 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "fast"}, "screened"),
        ({"steps": 2}, "goes with the method integrated"),
        ({"method": "screened", "candidates": 0}, "1 or more"),
        ({"method": "gradient", "metric": jp.kl}, "no slope"),
        ({"method": "integrated", "metric": jp.flip}, "no gradient"),
        ({"method": "gradient", "metric": jp.PerPrompt(lambda _: jp.flip)}, "no gradient"),
        ({"method": "gradient", "metric": lambda _, edited: edited.logprobs}, "one number"),
    ],
)
def test_refusals(vlm, prompt, options, message):
    with pytest.raises(jp.InputError, match=message):
        jp.sweep_heads(*vlm[:2], prompt, **options)


@pytest.mark.full
@pytest.mark.parametrize(
    ("method", "distance"),
    [
        ("screened", lambda before, after: jp.kl(before, after)),
        ("gradient", lambda before, after: (jp.margin(before) - jp.margin(after)) ** 2),
    ],
)
def test_a_distance_from_the_baseline_is_found_to_have_no_slope(vlm, prompt, method, distance):
    with pytest.raises(jp.InputError, match="no slope"):
        jp.sweep_heads(*vlm[:2], prompt, distance, method=method)


@pytest.mark.full
def test_a_faint_slope_is_not_taken_for_none(vlm, prompt):
    faint = jp.sweep_heads(*vlm[:2], prompt, lambda _, edited: 1e-8 * jp.margin(edited), method="gradient")
    assert_close(1e8 * faint, jp.sweep_heads(*vlm[:2], prompt, method="gradient"))


@pytest.mark.full
def test_a_gradient_at_7b_needs_under_2_gib_like_the_forward_sweep():
    (model, params), prompt = abstract_7b(jnp.bfloat16), plain_prompt(600)
    arrays = params, prompt.inputs, (jp.mask_heads(np.ones((32, 32)), prompt.all),), (), (), None, None
    compiled = gradients._differentiate.lower(model.network, jp.margin.function, "scale", *arrays).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 2**30
    assert jax.tree.leaves(compiled.out_info)[1].shape == (32, 32, 1, 1)


@pytest.mark.full
def test_the_commands_mark_exact_cells(vlm_folder, tmp_path):
    noise_image().save(tmp_path / "a.png")
    common = {"model": vlm_folder, "max_image_tokens": 4, "method": "screened", "candidates": 4}
    one = common | {"image": tmp_path / "a.png", "prompt": QUESTION, "answer": "Left", "versus": "Right"}
    exact = np.array(jaxprobe("sweep", "heads", **one, out=tmp_path / "one", json=True).json["exact"])
    assert exact.sum() == 4
    assert "exact" in jaxprobe("sweep", "heads", **one, out=tmp_path / "one").out
    page = BeautifulSoup((tmp_path / "one" / "report.html").read_text(encoding="utf-8"), "html.parser")
    rows = [[cell.text for cell in own.parent("td")] for own in page.select("td[data-name=measured]")]
    assert {words for *_, words in rows} == {"exactly", "no, estimated"}
    assert all((words == "exactly") == exact[int(layer), int(head)] for layer, head, _, words in rows)
    data = write_data(tmp_path, 3, corrupt_image=lambda _: "b.png")
    noise_image(seed=5).save(tmp_path / "b.png")
    many = jaxprobe("sweep", "patch", **common, data=data, out=tmp_path / "many", json=True).json
    assert np.sum(list(many["exact"].values())) == pytest.approx(4)
    assert "many cells in a layer" in jaxprobe("sweep", "heads", **one, part="mlp").err
    assert "always exact" in jaxprobe("sweep", "heads", **one, heads="1.2").err
