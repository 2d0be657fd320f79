"""The sentences that open the sketch study's reports: what was done, what is measured, and what was found.

A result's notes stand below them, and hold most of the verdicts. These give the intervals that the notes lack.
"""

import math
from collections.abc import Iterator

import numpy as np
import xarray as xr

from jaxprobe.runs.statistics import ALPHA
from jaxprobe.studies.sketch.grounding_scores import CONTROLS, HEADS
from jaxprobe.studies.sketch.grounding_summary import is_beyond_zero
from jaxprobe.studies.sketch.tables import parts_of, worded
from jaxprobe.studies.wording import as_code, estimate
from jaxprobe.sweeps.descriptions import tokens_in_words
from jaxprobe.util.text import counted, listed

_IN_PLACE_OF_THE_SKETCH = {
    "blank": "a blank canvas",
    "no_image": "no picture",
    "mismatched": "a sketch of another category",
}
_SCORE, _CHANGE = "z.2f", "+z.2f"
_MOST_NAMED = 4  # of a band's runs, pairs or couplings; its tables have them all


def of_consensus(result: xr.Dataset) -> Iterator[str]:
    yield (
        f"The parts of {_counted_sketches(int(result.sketches.sum()), result.sizes['category'])} were put in the order "
        "of their first strokes. No model was run."
    )
    yield (
        "A category's consensus is its commonest order. The agreement is that order's share among the sketches with "
        "just those parts."
    )
    chance = np.mean([1 / math.factorial(len(parts_of(order))) for order in result["order"].values])
    yield f"The mean agreement is {float(result.agreement.mean()):.0%}, where a random order matches {chance:.0%}."
    if np.ptp(result.agreement.values):
        lowest, highest = (
            f"{float(own.agreement):.0%} for {as_code(own.category.item())}"
            for own in (result.sortby("agreement").isel(category=end) for end in (0, -1))
        )
        yield f"It runs from {lowest} to {highest}."
    yield "These are counts, with no interval and no test."


def of_order(result: xr.Dataset) -> Iterator[str]:
    controls = [_IN_PLACE_OF_THE_SKETCH[own] for own in result.condition.values if own != "real"]
    yield (
        f"For {_counted_sketches(int(result.sketches), int(result.categories))}, it was given the shuffled parts and "
        "asked in which order a person would draw them. Nothing in the model was edited. "
        + (f"The controls show {listed(controls)}." if controls else "No control picture was shown.")
    )
    yield (
        "Each score compares the model's order with the one in which most people draw, from 0 to 1. Pair is the share "
        "of pairs of parts that are in that order, LCS is the longest common subsequence, and Edit is the Levenshtein "
        "similarity."
    )
    is_tested = bool(result.score_low.notnull().all())
    for readout in result.readout.values:
        own = result.sel(readout=readout, metric="pair", condition="real")
        yield (
            f"The {worded(readout)} has a Pair of {estimate(own, 'score', _SCORE)}. Its lead over copying the "
            f"shuffled list is {estimate(own, 'over_copying', _CHANGE)}"
            f"{', so it beats chance' * bool(own.over_copying_low > 0)}."
        )
        if "difference" in own and is_tested:
            yield _of_the_control_pictures(own)
        if "off_consensus_gain" in own:
            gain = estimate(own, "off_consensus_gain", _CHANGE)
            yield f"A sketch drawn in another order changes the Pair with that order by {gain}."
        if own.correlation.notnull():
            yield f"The categories' Pair correlates with human agreement at {_correlation(own, 'correlation')}."
    if controls and not is_tested:
        yield "There are too few categories for an interval, so nothing is shown to beat the controls."


def _of_the_control_pictures(result: xr.Dataset) -> str:
    beats = (result.difference_low > 0) & (result.difference_p_adjusted <= ALPHA)
    if beats.all():
        return "It beats every control, so the sketch itself helps."
    unbeaten = [_IN_PLACE_OF_THE_SKETCH[own] for own in result.control.values[~beats.values]]
    return f"It is not shown to do better than with {' or '.join(unbeaten)}."


def of_grounding(result: xr.Dataset) -> Iterator[str]:
    is_rescored = result.attrs["manifest"]["command"] == "sketch rescore"
    source = " An earlier run stored that attention, so no model ran here." if is_rescored else ""
    yield (
        f"It was asked where things are, and {counted(int(result.questions), 'question')} about "
        f"{counted(int(result.pictures), 'picture')} were scored. Nothing was edited: a few heads' attention on the "
        f"picture gives a heatmap and a mask.{source}"
    )
    yield (
        "Pointing is the share of questions whose heatmap peaks inside the true mask, and mAcc@t is the share whose "
        "mask has an intersection over union of at least t with it. The controls are random heads, the picture's "
        "centre, and the same heads under another query."
    )
    own = result.sel(measure="pointing", source=HEADS)
    yield f"Pointing is {estimate(own, 'score', _SCORE)}."
    closest = own.sel(rival=own.advantage.sel(rival=list(CONTROLS)).idxmin().item())
    lead = estimate(closest, "advantage", _CHANGE)
    yield f"The heads' lead over the strongest control, {worded(closest.rival.item())}, is {lead}."
    for name in (rival for rival in own.rival.values if rival not in CONTROLS):
        rival = own.sel(rival=name)
        lead = estimate(rival, "advantage", _CHANGE)
        yield f"Their lead over the baseline {as_code(name)} is {lead}, {_verdict(rival, 'advantage')}."
    for rung in own.rung.values[1:] if "ladder" in own else ():
        change = estimate(own.sel(rung=rung), "ladder_change", _CHANGE)
        yield f"On the rung {as_code(rung)}, pointing changes by {change}."


def of_one_picture(result: xr.Dataset) -> Iterator[str]:
    token = "prompt" if result.attrs["manifest"]["identity"]["settings"]["query_token"] == "last" else "thing's name"
    yield (
        f"Nothing was edited. The heatmap combines the attention of {_heads(result.heads.item().split(', '))}, from "
        f"the last token of the {token}."
    )
    yield "The mask is the heatmap's strongest part, and the point is its peak. Places are pixels from the top left."
    if "none" in (result.point.item(), result.box.item()):
        yield "The heatmap singles out no place, so there is no point and no box."
    else:
        x, y, left, top, right, bottom = (
            f"{float(value):.0f}" for name in ("point", "box") for value in result[name].item().split(", ")
        )
        yield f"The point is ({x}, {y}), and the box runs from ({left}, {top}) to ({right}, {bottom})."
    yield "There is no true mask to score this against, and no control was run."


def of_ablation(result: xr.Dataset) -> Iterator[str]:
    settings = result.attrs["manifest"]["identity"]["settings"]
    yield (
        f"It was asked whether a thing is on the left or the right. The output of {_heads(list(result.heads.values))} "
        f"was multiplied {listed([f'by {scale:g}' for scale in result.scale.values])} at "
        f"{tokens_in_words(settings['at'])}. The controls do the same to as many random heads, and to other heads in "
        f"the same layers, in {counted(settings['draws'], 'draw')} for each target."
    )
    yield (
        "The margin is `log p(true side) - log p(other side)`, in nats, and the accuracy is the share of questions "
        "where it is positive. A constant answer has an accuracy of 0.5."
    )
    yield f"The unedited margin is {estimate(result, 'margin', 'z.3f')}."
    chosen = result.sel(set="chosen")
    own = chosen.sel(scale=abs(chosen.margin_change).idxmax())
    random, same_layer = (estimate(own.sel(control=name), "advantage", "+z.3f") for name in own.control.values)
    yield (
        f"At scale {float(own.scale):g}{', where it changes most' * (result.scale.size > 1)}, its change differs by "
        f"{random} from that for random heads, and by {same_layer} from that for others in the same layers. The "
        f"accuracy changes by {estimate(own, 'accuracy_change', _CHANGE)}."
    )


def of_band(result: xr.Dataset) -> Iterator[str]:
    runs = result.sizes["run"]
    yield f"This sums up the grounding heads that {counted(runs, 'finished run')} chose. No model was run."
    yield (
        "A head's depth is its layer, counted from 0, over the number of layers. A lineage is the language model "
        "from which a model was made."
    )
    ends = dict.fromkeys(f"{float(depth):.2f}" for depth in (result.shallowest.min(), result.deepest.max()))
    yield f"The chosen heads lie at a depth of {' to '.join(ends)}."
    yield f"Pointing beats its controls in {int(result.grounds.sum())} of {counted(runs, 'run')}."
    if result.gap_between.notnull():
        yield f"The lineages' mean depths span {float(result.gap_between):.2f}, which has no interval and no test."
    for own in _first_few(result, "overlap"):
        yield (
            f"The runs {as_code(own.pair.item())} share {int(own.overlap)} of their most frequent heads, where chance "
            f"gives {float(own.overlap_by_chance):.2g}."
        )
    for own in _first_few(result.sel(measure="pointing"), "prior_gain"):
        yield (
            f"In {as_code(own.run.item())}, choosing heads within the band changes pointing by "
            f"{estimate(own, 'prior_gain', _CHANGE)}, {_verdict(own, 'prior_gain')}."
        )
    for own in _first_few(result, "pearson"):
        control = float(own.pearson_random_heads)
        against = "" if math.isnan(control) else f", against {control:z.2f} for random heads"
        yield (
            f"In {as_code(own.coupling.item())}, the categories' order and grounding scores have a correlation of "
            f"{_correlation(own, 'pearson')}{against}."
        )


def _first_few(result: xr.Dataset, name: str) -> Iterator[xr.Dataset]:
    """The first rows in which this variable has a value."""
    if name in result:
        (dim,) = result[name].dims
        yield from (result.isel({dim: row}) for row in np.flatnonzero(result[name].notnull())[:_MOST_NAMED])


def _verdict(result: xr.Dataset, name: str) -> str:
    if result[f"{name}_low"].isnull():
        return "with too few pictures for a test"
    if is_beyond_zero(result, name, -1):
        return "which is significantly below zero"
    return f"which is {'significantly' if is_beyond_zero(result, name) else 'not shown to be'} above zero"


def _correlation(result: xr.Dataset, name: str) -> str:
    return f"{float(result[name]):z.2f} (p = {float(result[f'{name}_p']):.2g})"


def _counted_sketches(sketches: int, categories: int) -> str:
    return f"{sketches:,} sketch{'es' * (sketches != 1)} of {categories} categor{'y' if categories == 1 else 'ies'}"


def _heads(names: list[str]) -> str:
    return f"the head{'s' * (len(names) > 1)} {listed(names)}"
