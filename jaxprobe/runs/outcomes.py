"""How the model fared on each example of a result, so that a report can put the failures first."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from jaxprobe.runs.grading import normalised
from jaxprobe.runs.summaries import has

# From the worst to the best.
OUTCOMES = (
    "broken by the edit",
    "wrong",
    "invents an object",
    "not the truth's words",
    "partly right",
    "mended by the edit",
    "right",
    "",
)
# A sweep generates nothing, but these unedited metrics are positive just where the truth is the likeliest answer.
_LEADS = {
    "baseline_per_example": ("unedited margin", "unedited accuracy"),
    "clean_per_example": ("clean margin", "clean accuracy"),
    "total_per_example": ("logit difference",),
}


def outcomes(result: xr.Dataset) -> list[str]:
    """One of `OUTCOMES` for each example. It is empty where the result does not tell."""
    if result.attrs.get("method") in ("likelihood", "generation") and has(result, "score", "example"):  # an evaluation
        sign = -1 if "invented" in result else 1  # a caption scores 1 if it invents something
        unedited = [_graded(score, "invented" in result) for score in result.score.values]
        return _with_changes(unedited, sign * (result.get("edited_score", result.score) - result.score).values)
    if (leads := _leads(result)) is not None:
        return ["right" if lead > 0 else "wrong" for lead in leads]
    if has(result, "answer", "example") and has(result, "truth", "example"):
        edited = result.edited_answer if has(result, "edited_answer", "example") else result.answer
        before, after = _matches(result.answer, result.truth), _matches(edited, result.truth)
        unedited = np.select([result.truth.values == "", before > 0], ["", "right"], "not the truth's words").tolist()
        return _with_changes(unedited, after - before)
    return [""] * result.sizes.get("example", 0)


def failures_first(result: xr.Dataset) -> list[int]:
    ranks = [OUTCOMES.index(own) for own in outcomes(result)]
    return sorted(range(len(ranks)), key=ranks.__getitem__)


def likeliest_answers(result: xr.Dataset, examples: Sequence[Mapping[str, Any]]) -> list[str] | None:
    """A sweep's stand-in for replies. `examples` are those of the result, as the manifest describes them."""
    if (leads := _leads(result)) is None:
        return None

    def likeliest(example: Mapping[str, Any], lead: float) -> str:
        answer = example.get("answer", "")
        rivals = {example.get("versus", answer), *example.get("choices", ())} - {answer}
        return answer if lead > 0 else rivals.pop() if len(rivals) == 1 else "(another choice)"

    return [likeliest(*pair) for pair in zip(examples, leads, strict=True)]


def _matches(replies: xr.DataArray, truths: xr.DataArray) -> np.ndarray:
    pairs = zip(replies.values.astype(str), truths.values.astype(str), strict=True)
    return np.array([bool(truth) and normalised(reply) == normalised(truth) for reply, truth in pairs], int)


def _with_changes(unedited: list[str], gains: np.ndarray) -> list[str]:
    return np.select([gains < 0, gains > 0], ["broken by the edit", "mended by the edit"], unedited).tolist()


def _leads(result: xr.Dataset) -> np.ndarray | None:
    for name, captions in _LEADS.items():
        if has(result, name, "example") and result[name].attrs.get("long_name") in captions:
            return result[name].values
    return None


def _graded(score: float, is_caption: bool) -> str:
    if is_caption:
        return "invents an object" if score else "right"
    return "right" if score == 1 else "partly right" if score else "wrong"
