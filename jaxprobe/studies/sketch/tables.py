"""The words and the rows of the tables in the sketch study's reports.

These functions change the page's own copy of the result. So a run folder's arrays keep their names, and the folders
of earlier versions get the same tables.
"""

import re
from typing import Any

import xarray as xr

from jaxprobe.reports.tables import described_examples
from jaxprobe.studies.sketch.orders import order_scores
from jaxprobe.studies.sketch.targets import ORIGINAL
from jaxprobe.studies.wording import remove, reword

_LABELS = {
    "heads": "chosen heads",
    "chosen": "chosen heads",
    "random": "random heads",
    "random_heads": "random heads",
    "same_layer": "others in their layers",
    "centre": "the centre",
    "other_query": "the other query",
    "same_name": "chosen heads, same name",
    "real": "real sketch",
    "blank": "blank canvas",
    "no_image": "no picture",
    "mismatched": "other category",
    "off_consensus": "other order",
    "likelihood": "likeliest order",
    "edit": "Edit",
    "lcs": "LCS",
    "pair": "Pair",
}
_LABELLED = ("source", "rival", "control", "set", "measure", "presence_test", "condition", "readout", "metric")
_CAPTIONS = {
    "source": "heatmap",
    "set": "scaled heads",
    "count": "number of targets",
    "presence_test": "test",
    "condition": "picture",
    "pair": "pair of runs",
    "coupling": "runs of order and grounding",
    "heads": "chosen heads",
    "fold_heads": "heads chosen on the other folds",
    "held_out_fold": "held-out fold",
    "peak_layer": "layer shortlisted most",
    "question_category": "category",
    "question_count": "targets in the picture",
    "entropy": "entropy of the heatmap",
    "iou": "intersection over union",
    "entropy_per_example": "entropy",
    "category_questions": "questions",
    "count_questions": "questions",
    "ladder_peak_layer": "layer shortlisted most",
    "ladder_entropy": "entropy of the heatmap",
    "ladder_change": "score less the original's",
    "ladder_controls": "control's score",
    "accuracy": "unedited accuracy",
    "margin": "unedited margin",
    "order": "consensus order",
    "agreement": "human agreement",
    "matching": "sketches in that order",
    "comparable": "sketches with those parts",
    "mean_score_sd": "standard deviation over categories",
    "mean_score_if_complete": "score of complete replies",
    "by_category": "score",
    "by_count": "score",
    "chance": "score of a random order",
    "chance_by_category": "score of a random order",
    "copying": "score of copying the list",
    "over_copying": "lead over copying the list",
    "difference": "lead over the control",
    "copy_rate": "repeats the list",
    "failure_rate": "leaves out a part",
    "empty_rate": "names no part",
    "copy_chance": "chance of repeating the list",
    "correlation": "correlation with human agreement",
    "correlation_of_chance": "a random order's correlation with human agreement",
    "off_consensus_gain": "off-consensus gain",
    "off_consensus_own": "score against the other order",
    "off_consensus_canonical": "score of that against the consensus",
    "off_consensus_sketches": "sketches in another order",
    "runs": "times that each was asked",
    "run_lineage": "lineage",
    "depth": "mean depth",
    "grounds": "pointing beats its controls",
    "prior": "band tried",
    "selections": "share of the shortlisted heads",
    "overlap": "shared heads among the top 10",
    "overlap_by_chance": "shared by chance",
    "frequency_correlation": "correlation of the heads' frequencies",
    "depth_shift": "change in depth",
    "lineage_runs": "runs",
    "lineage_depth": "mean depth",
    "spread_within": "standard deviation",
    "gap_between": "range of the lineages' depths",
    "gap_ratio": "that range over the largest spread in a lineage",
    "without_prior": "with any heads",
    "with_prior": "with heads from the band",
    "prior_gain": "gain",
    "pearson": "Pearson's r",
    "spearman": "Spearman's rho",
    "pearson_random_heads": "Pearson's r for random heads",
    "lcs": "LCS",
    "macc": "mAcc@0.1",
}
_TRIAL = re.compile(r"(.*) (real|blank|no_image|mismatched|off_consensus)(?: \d+)?", re.DOTALL)


def worded(label: str) -> str:
    return _LABELS.get(label) or re.sub("^macc@", "mAcc@", label)


def parts_of(order: str) -> list[str]:
    return order.split(" > ") if order else []


def put_in_words(result: xr.Dataset) -> None:
    reword(result, _CAPTIONS, _LABELLED, worded)


def list_trials(result: xr.Dataset) -> None:
    """Names each trial's question, truth, reply and score as an evaluation does, whose failures come first."""
    trials = [_TRIAL.findall(name)[0] for name in result.example.values]
    # Trials that share a question are one example in the manifest, and all of an item's trials have the same words.
    prompts = {_TRIAL.findall(own["id"])[0][0]: own["prompt"] for own in described_examples(result.attrs["manifest"])}
    orders = result["reply_order" if "reply" in result else "likelihood_order"].values
    scores = [order_scores(*map(parts_of, pair)).pair for pair in zip(orders, result.drawn.values, strict=True)]
    columns: dict[str, Any] = {
        "question": ("example", [prompts.get(item, "") for item, _ in trials]),
        "truth": result.drawn,
        "answer": result.get("reply", result.get("likelihood_order")),
        "shown": ("example", [worded(condition) for _, condition in trials]),
        "score": ("example", scores, {"long_name": "Pair"}),
    }
    if "reply" in result:
        captions = {"reply_order": "order in the reply", "likelihood_order": "likeliest order"}
        columns |= {own: result[own].assign_attrs(long_name=captions[own]) for own in captions if own in result}
    remove(result, "picture", "listed", "drawn", "reply", "reply_order", "likelihood_order")
    for part in ("", "_low", "_high", "_sd", "_if_complete"):  # the trials' own scores take the name
        result[f"mean_score{part}"] = result[f"score{part}"]
        del result[f"score{part}"]
    result.update(columns)
    result.attrs["method"] = "generation" if "reply_order" in result else "likelihood"


def list_sides(result: xr.Dataset) -> None:
    """Names each question's margin as a sweep does, which gives the table its replies and outcomes."""
    result["baseline_per_example"] = result.margin_per_example.assign_attrs(long_name="unedited margin")
    for scale in result.scale.values:
        result[f"change in the margin at scale {scale:g}"] = result.per_example.sel(
            set="chosen", scale=scale, drop=True
        )
    remove(result, "margin_per_example", "per_example", "side", "cluster", "heads")


def list_targets(result: xr.Dataset) -> None:
    result["points at the target"] = result.per_example.sel(source="heads", measure="pointing", drop=True) > 0
    presence = [str(name) for name, variable in result.variables.items() if "presence_example" in variable.dims]
    remove(result, "per_example", "picture", "cropped", "fold", *presence)
    # The ids under which the run keeps their questions and pictures.
    result.coords["example"] = [f"{ORIGINAL}/{name}" for name in result.example.values]
