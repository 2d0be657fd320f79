"""The reports' sentences, tables and figures, for planted results and for models that answer by a rule."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

import jaxprobe as jp
from jaxprobe.runs.cases import describe_examples
from jaxprobe.runs.folder import RunFolder
from jaxprobe.studies.relations import sentences
from jaxprobe.studies.relations.consistency import Bench
from jaxprobe.studies.relations.role_binding import Steer
from tests.studies.relations.test_experiments import PLANTED, result
from tests.studies.relations.test_scores import Planted
from tests.support.browser import HOSTILE, WIDTHS, illegible, too_wide


def said(write, planted, **changed):
    manifest = {"identity": {"settings": {"strength": 2}}}
    whole = planted.assign(scenes=40, train_scenes=72, **changed).assign_attrs(condition="image", manifest=manifest)
    return " ".join(write(whole))


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (0.79, 0.82, " (95% interval 79.0% to 82.0%) over 11 questions, which is above the 50%"),
        (0.45, 0.82, " (95% interval 45.0% to 82.0%) over 11 questions, which is not shown to differ from the 50%"),
        (np.nan, np.nan, " over 11 questions, and has no interval"),
    ],
)
def test_an_accuracy_is_compared_with_chance_by_its_interval(low, high, verdict):
    text = said(sentences.of_bench, PLANTED["bench"], accuracy_low=low, accuracy_high=high, swap_pairs=0)
    assert f"The accuracy is 80.0%{verdict}" in text
    assert "over 12 pairs, which is above the 25%" in text and "give no swap consistency" in text


def test_patching_names_the_layers_at_which_the_evidence_moves():
    curves = [[1, 0.3, 0], [0, 0.6, 0.2], [0, 0.1, 0.9]]
    planted = result(
        {"corruption": ["swap", "reversal"], "group": ["image", "mentions", "last"], "layer": [-1, 4, 9]}
        | {"source": ["image"]},
        {"restore": (("corruption", "group", "layer"), [curves] * 2), "flip_rate": ("source", [0.7])},
        pairs=("corruption", [40, 40]),
        leading=("layer", ["source", "query", "answer"]),
    )
    text = said(sentences.of_patch, planted, staged=True)
    assert "restores at most 0.6 (95% interval 0.59 to 0.62), after layer 4" in text
    assert "scene (after the embedding) to the mentions (after layer 4) to the last token (after layer 9)" in text
    assert "more than the mentions after layer 9, with 0.9" in text and "70.0% (95% interval 69.0% to 72.0%)" in text
    assert "does not pass from the scene" in said(sentences.of_patch, planted, staged=False)
    assert "shows nothing" in said(sentences.of_patch, planted, pairs=planted.pairs * 0)


def test_location_ids_beat_a_control_only_above_its_best_layer():
    planted = PLANTED["locate"].assign(steered=9)
    text = said(sentences.of_locate, planted, relation_sign_high=planted.relation_sign_high + 0.4)
    assert (
        "70.0% (95% interval 69.0% to 72.0%) after layer 1, against at most 30.0% for shuffled labels. It beats" in text
    )
    assert "against at most 55.0% for orthogonal axes. It is not shown to beat that" in text
    assert "belief-swap rate reaches 65.0% (95% interval 64.0% to 67.0%) after layer 8" in text


@pytest.mark.parametrize(("moved", "verdict"), [(0, "edit does more harm"), (2, "not shown"), (np.nan, "not tested")])
def test_the_role_direction_is_judged_on_the_scenes_that_did_not_choose_its_layers(moved, verdict):
    text = said(sentences.of_roles, PLANTED["roles"], strength_curve_high=PLANTED["roles"].strength_curve_high + moved)
    assert "lowest disruption is -0.7 (95% interval -0.71 to -0.68), after layer 8" in text and verdict in text


def test_steering_gives_its_change_unless_nothing_was_steered():
    change = "from 70.0% to 80.0%. That is a change of +10.0% (95% interval +9.0% to +12.0%), which is above zero"
    assert change in said(sentences.of_steer, PLANTED["steer"])
    assert said(sentences.of_steer, PLANTED["steer"], strength=0).endswith("is 70.0% (95% interval 69.0% to 72.0%).")


def test_a_subspace_is_compared_with_random_ones_and_not_with_the_full_swap():
    planted = result(
        {"swap": ["learned", "random", "full"], "layer": [3, 5]},
        {"shift": (("swap", "layer"), [[0.2, 0.5], [0.1, 0], [0.7, 0.9]]), "gap": 1.5},
        basis=(("layer", "width", "dimension"), np.zeros((2, 4, 2))),
    )
    text = said(sentences.of_subspace, planted)
    assert "0.5 (95% interval 0.49 to 0.52) after layer 5, against at most 0.1 for random subspaces. It beats" in text
    assert "full swap gives 0.9 (" in text and "other question gives 1.5 (" in text


def report(method, answer, out):
    planted = Planted(method, answer).result.assign(scenes=len(method.scenes), train_scenes=2)
    with RunFolder.claim(out, method.command, {"examples": describe_examples(method.examples)}) as folder:
        folder.finish(planted.assign_attrs(condition=method.condition))
    return jp.write_report(out)


def examples(path):
    table = json.loads(re.search(r'id="examples".*?application/json">(.*?)</script>', path.read_text(), re.S)[1])
    return [dict(zip(table["names"], row, strict=True)) for row in zip(*table["columns"], strict=True)]


def test_each_question_has_a_row_with_its_own_truth_and_reply(tmp_path):
    asked = {}

    def answer(question, _):
        asked[question.scene.id, question.text] = question.answer
        return f"{question.opposite if question.listing == 'backward' else question.answer}: {question.text}"

    templates = ("reference-first", "target-first")
    method = Bench(scenes=jp.relations.scenes(3, limit=2), condition="text", scoring="generation", templates=templates)
    rows = examples(report(method, answer, tmp_path))
    assert {(row["example"], row["question"]): row["truth"] for row in rows} == asked and len(rows) == 32
    assert all(row["reply"].endswith(row["question"]) for row in rows)
    assert [row["outcome"] for row in rows] == ["wrong"] * 16 + ["right"] * 16
    assert [row["reply"].startswith(row["truth"]) for row in rows] == [False] * 16 + [True] * 16


def test_a_steering_report_fits_both_widths_with_hostile_names(tmp_path, visit):
    test, train, validation = (jp.relations.scenes(2, split, limit=2) for split in ("test", "train", "validation"))
    splits = {"scenes": [replace(test[0], subset=HOSTILE), replace(test[1], subset="$^$")], "train": train}
    settings = {"condition": "text", "scoring": "generation", "layers": None, "strengths": [1], "questions": 1}
    method = Steer(**splits, validation=validation, **settings)
    path = report(method, lambda question, steering: HOSTILE if steering else question.answer, tmp_path)
    assert {(row["outcome"], row["edited reply"]) for row in examples(path)} == {("broken by the edit", HOSTILE)}
    for width in WIDTHS:
        page = visit(path, width)
        page.click("summary")
        assert (too_wide(page), illegible(page), page.evaluate("window.ran")) == ([], [], None)
        assert page.locator("svg text:visible", has_text="$^$").count() and "By subset and measure" in page.content()
