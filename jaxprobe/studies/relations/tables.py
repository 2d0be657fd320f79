"""The words and the rows of the tables in the reports of `jaxprobe relations`.

These functions change the page's own copy of the result. So a run folder's arrays keep their names, and the folders
of earlier versions get the same tables.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from jaxprobe.reports.tables import described_examples
from jaxprobe.studies.relations.questions import AXES, Scene
from jaxprobe.studies.wording import remove, reword

_LABELS = {
    "image": "whole picture",
    "boxes": "objects' boxes",
    "strips": "strips through the boxes",
    "mentions": "objects' mentions",
    "options": "option words",
    "last": "last token",
    "ids": "location IDs",
    "learned": "learned subspace",
    "full": "full swap",
}
_LABELLED = ("measure", "group", "source", "direction", "swap")
_CAPTIONS = {
    "group": "patched tokens",
    "source": "patched source",
    "steered_layer": "edited layer",
    "tried_strength": "strength",
    "along": "axis",
    "by_subset": "score",
    "change": "change",
    "reversal_pairs": "pairs with reversed roles",
    "swap_pairs": "pairs with swapped places",
    "failures": "replies with no relation word",
    "failures_before": "replies with no relation word, before",
    "failures_after": "replies with no relation word, after",
    "train_scenes": "training scenes",
    "families": "independent families of scenes",
    "steered": "questions in the belief swap",
    "disrupted": "questions disrupted",
}


def worded(label: str) -> str:
    return _LABELS.get(label) or label.replace("_", " ")


def put_in_words(result: xr.Dataset) -> None:
    reword(result, _CAPTIONS, _LABELLED, worded)


def list_questions(result: xr.Dataset) -> None:
    """A row for each question in place of each scene's, named as an evaluation's is, whose failures come first."""
    described = {own.get("id", ""): own for own in described_examples(result.attrs["manifest"])}
    wordings = [wording.split() for wording in result.wording.values]
    scenes = [_scene(name, described[name], wordings[0]) for name in result.example.values]
    if None in scenes:  # it was asked in other words than today's
        return
    asked = [scene.question(*wording) for scene in filter(None, scenes) for wording in wordings]
    questions = [each for question in asked for each in (question, question.reversed())]
    truths, opposites = np.array([(own.answer, own.opposite) for own in questions]).T
    columns: dict[str, Any] = {"question": [own.text for own in questions], "truth": truths}
    runs = {"": result.isel(steering=0, missing_dims="ignore")}
    if result.get("strength"):
        runs["edited_"] = result.sel(steering="after")
    for prefix, run in runs.items():
        correct = run.correct.values.ravel()
        likelier = np.where(correct, truths, opposites)
        columns[f"{prefix}answer"] = run.reply.values.ravel() if "reply" in run else likelier
        columns[f"{prefix}score"] = correct.astype(int)
        if "margin" in run:
            columns[f"{prefix}margin"] = run.margin.values.ravel()
    result.attrs["method"] = "generation" if "reply" in result else "likelihood"
    if "reply" not in result:
        remove(result, "replies", "failures", "failures_before", "failures_after")
    remove(result, "correct", "margin", "reply", "failed", "example", "wording", "roles", "steering")
    # The scene's id repeats, since that is what finds its picture.
    rows = {"example": [own.scene.id for own in questions]}
    result.update(xr.Dataset({name: ("example", values) for name, values in columns.items()}, rows))


def _scene(name: str, example: Mapping[str, Any], wording: Sequence[Any]) -> Scene | None:
    """The manifest lacks a scene's axis, but the text of its first question tells it."""
    objects, pair = (tuple(example["extra"][key]) for key in ("objects", "pair"))
    scenes = (Scene(name, objects, axis, pair, image="", family="") for axis in AXES)
    return next((own for own in scenes if own.question(*wording).text == example["prompt"]), None)
