"""What a page says first, against planted results and against the commands' own numbers."""

import itertools
import json
import subprocess

import numpy as np
import pytest
import xarray as xr
from bs4 import BeautifulSoup

import jaxprobe as jp
from jaxprobe.runs.outcomes import failures_first, outcomes
from tests.support.checkpoints import noise_image
from tests.support.commands import jaxprobe, words
from tests.support.data import write_data
from tests.support.reports import MARGIN, heads_result, opening, patching_result


@pytest.fixture
def said(tmp_path):
    def opening_of(result, **others):
        jp.explore(result, **others).save(tmp_path / "page.html")
        return opening(tmp_path / "page.html")

    return opening_of


def data_in(path, selector):
    return json.loads(BeautifulSoup(path.read_text(), "html.parser").select_one(f"{selector} > script").string)


def test_the_strongest_and_the_significant_cells_are_named(said):
    text = said(heads_result())
    assert "The largest effect is -1.25 (95% interval -1.5 to -0.75), at layer 20, head 3." in text
    assert "2 of the 269 cells are significant: layer 20, head 3; layer 4, head 7." in text
    result = heads_result()
    assert "none of the 269 cells is significant." in said(result.assign(significant=result.significant & False))


@pytest.mark.parametrize(
    ("chosen", "tested", "verdict"),
    [
        (-3, None, "That beats all 4 control sets, but there are too few examples for a test."),
        (-0.55, None, "That does not beat its controls"),
        (-3, [True, True], "That beats both controls"),
        (-3, [True, False], "That is not shown to beat both controls"),
        (0.1, [True, True], "That is not shown to beat both controls"),  # it differs from one by being weaker
    ],
)
def test_a_head_set_is_judged_against_its_controls(said, chosen, tested, verdict):
    result = heads_result()
    result.curve[0, -1] = chosen
    if tested:
        result["advantage"] = result.curve[0].drop_vars("set") - result.controls.mean("draw")
        result["advantage_significant"] = xr.DataArray(tested, dims="control").broadcast_like(result.advantage)
        result["advantage_p_adjusted"] = xr.where(result.advantage_significant, 0.01, 0.5)
    assert (
        f"effect of {chosen}, against -0.25 for random sets and 0.5 for others of the same layers. {verdict}"
        in said(result)
    )


@pytest.mark.parametrize(
    ("rival", "verdict"), [(1.5, "none went past 1.5 in any cell"), (-2, "1 reached an effect as large")]
)
def test_steering_is_judged_against_the_best_cell_of_each_control(said, rival, verdict):
    controls = np.zeros((2, 3, 4))
    controls[1, 2, 0] = rival  # in another layer than the effect
    result = xr.Dataset(
        {"effect": ("layer", [0, 0, 2.0, 0], MARGIN), "controls": (("control", "draw", "layer"), controls)}
    )
    assert f"of 6 random directions as long, {verdict}" in said(result)


def test_a_share_is_given_only_of_a_clear_gap(said):
    assert "It is 3 on the clean prompt and -1 on the corrupt one." in said(patching_result())
    assert "That restores 125% of the gap" in said(patching_result())
    assert "That loses 125% of the gap" in said(patching_result("noise"))
    assert "gap" not in said(patching_result().assign(clean=-1.0))
    scattered = {"clean_per_example": ("example", [43.0, -37]), "corrupt_per_example": ("example", [-1.0, -1])}
    assert "gap" not in said(patching_result().assign(**scattered, examples=2, groups=2))


@pytest.mark.parametrize(("low", "verdict"), [(0.7, "so the probe beats them"), (0.55, "is not shown to beat them")])
def test_a_probe_is_judged_against_its_controls(said, low, verdict):
    accuracy = xr.DataArray(
        [[0.5, 0.8], [0.6, 0.4], [0.5, 0.5]], {"predictor": ["probe", "shuffled", "majority"], "layer": [3, 7]}
    )
    text = said(xr.Dataset({"accuracy": accuracy, "accuracy_low": accuracy * 0 + low, "accuracy_high": accuracy + 0.1}))
    assert f"is 0.8 (95% interval {low} to 0.9), at layer 7" in text and "at most 0.6" in text and verdict in text


def test_each_sweep_says_what_it_edited_and_what_its_metric_means(vlm, prompt, said):
    model, params, processor = vlm
    corrupt = processor("Is the dog on the left or the right?", noise_image(seed=7), answers=["Left", "Right"])
    heads = jp.sweep_heads(model, params, prompt, at=prompt.last, ablation="mean")
    text = said(heads, prompt=prompt)
    assert "each attention head in turn was replaced by its mean, at the last token." in text
    assert f"The margin is log p(Left) - log p(Right), in nats. Unedited, it is {float(heads.baseline):.3g}." in text
    assert "no interval and no test" in text and "No control edit was run." in text
    assert "log p(first answer) - log p(second answer)" in said(heads)
    assert "2 prompts, whose results are averaged" in said(jp.sweep_heads(model, params, [prompt, corrupt], at="last"))
    patched = jp.sweep_patch(model, params, prompt, corrupt, groups=["last"], direction="noise")
    assert (
        "The corrupt prompt's residual stream was patched into the clean prompt's run, one layer and token group (last)"
        in said(patched)
    )
    blocked = jp.sweep_knockout(model, params, prompt, jp.logprob, at="span:cat", window=3)
    assert "from the tokens span:cat to the image tokens was blocked, in the 3 layers around" in said(blocked)
    assert "The metric logprob is log p(Left)" in said(blocked, prompt=prompt)


def test_a_baseline_under_fixed_edits_is_not_passed_off_as_the_model_s_own(vlm, prompt, said, tmp_path):
    model, params, _ = vlm
    fixed, sentence = jp.mask_heads(1 - np.eye(3, 6), at="last"), "Fixed edits held throughout"
    assert sentence not in said(jp.sweep_heads(model, params, prompt, at="last"))
    assert sentence in said(jp.sweep_heads(model, params, [prompt, prompt], at="last", fixed=fixed))
    assert sentence in said(jp.sweep_steer(model, params, prompt, np.ones(model.config.width), fixed=fixed).effect)
    with jp.Study(*vlm, write_data(tmp_path / "data", 2), tmp_path / "run") as study:
        effects = study.sweep(
            "heads", lambda case: jp.sweep_heads(model, params, case.prompt, at="last", fixed=fixed, **case.options)
        )
        study.finish(study.summarise(effects))
    assert sentence in opening(jp.write_report(tmp_path / "run"))


def test_a_report_s_command_repeats_its_run(vlm_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = {
        "model": vlm_folder,
        "prompt": 'It\'s $(touch ran) `touch ran`\n"a"\tb \u202e?',
        "answer": "!x; y",
        "out": "a run",
    }
    assert jaxprobe("sweep", "lens", **flags).code == 0
    command = (
        BeautifulSoup((tmp_path / "a run/report.html").read_text(), "html.parser").select_one(".command").get_text()
    )
    heard = subprocess.run(["bash", "-c", f"jaxprobe() {{ printf '%s\\0' \"$@\"; }}; {command}"], capture_output=True)
    assert heard.stdout.decode().split("\0")[:-1] == words("sweep", "lens", **flags) and not (tmp_path / "ran").exists()


def test_a_sweep_s_examples_show_the_likelier_answer_with_the_failures_first(vlm, tmp_path):
    model, params, processor = vlm
    sides = {"answer": lambda row: ("Left", "Right")[row % 2], "versus": lambda row: ("Right", "Left")[row % 2]}
    with jp.Study(*vlm, write_data(tmp_path / "data", 4, **sides), tmp_path / "run") as study:
        effects = study.sweep(
            "heads", lambda case: jp.sweep_heads(model, params, case.prompt, at="last", **case.options)
        )
        study.finish(study.summarise(effects))
    path = jp.write_report(tmp_path / "run")
    assert "log p(right answer) - log p(wrong answer)" in opening(path) and "4 examples in 2 independent" in opening(
        path
    )
    table = data_in(path, "#examples")
    rows = [dict(zip(table["names"], row, strict=True)) for row in zip(*table["columns"], strict=True)]
    by_id = {own.id: own for own in study.examples}
    for row in rows:
        example = by_id[row["example"]]
        logprobs = model.apply(params, processor(example.prompt, example.image, answers=["Left", "Right"])).logprobs
        assert (row["question"], row["truth"]) == (example.prompt, example.answer)
        assert row["reply"] == ("Left", "Right")[int(logprobs.argmax())]
        assert row["outcome"] == ("right" if row["reply"] == row["truth"] else "wrong")
    assert [outcome for outcome, _ in itertools.groupby(row["outcome"] for row in rows)] == ["wrong", "right"]
    assert len(table["jpegs"]) == 2 and set(table["pictures"]) == {0, 1}
    strongest = abs(effects.effect.mean("example")).argmax(...)
    assert data_in(path, "#explored")["views"][0]["heads"]["cells"][0] == [strongest["layer"], strongest["head"]]


def test_outcomes_of_an_evaluation():
    scores = {"score": ("example", [1, 0, 0.3, 1, 0]), "edited_score": ("example", [1, 1, 0.3, 0, 0])}
    result = xr.Dataset(scores, attrs={"method": "generation"})
    assert outcomes(result) == ["right", "mended by the edit", "partly right", "broken by the edit", "wrong"]
    assert failures_first(result) == [3, 4, 2, 1, 0]
    captions = result.isel(example=[0, 1, 3, 4]).assign(invented=lambda own: own.score)
    assert outcomes(captions) == ["invents an object", "broken by the edit", "mended by the edit", "right"]
    assert outcomes(result.drop_attrs()) == [""] * 5  # a study's own `score` may mean anything


def test_outcomes_of_asking():
    replies = {
        "answer": ["Left.", "left", "It is left", "Up"],
        "edited_answer": ["Left", "Right", "It is left", "Down"],
    }
    result = xr.Dataset({name: ("example", own) for name, own in (replies | {"truth": ["Left"] * 3 + [""]}).items()})
    assert outcomes(result) == ["right", "broken by the edit", "not the truth's words", ""]
