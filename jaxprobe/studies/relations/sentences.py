"""The sentences that open the reports of `jaxprobe relations`: what was done, what is measured, and what was found."""

import math
from collections.abc import Iterator

import xarray as xr

from jaxprobe.studies.relations.tables import worded
from jaxprobe.studies.wording import as_code, estimate
from jaxprobe.util.text import counted, listed

_SHOWN = {
    "image": "a picture",
    "text": "a description beside a blank picture",
    "llm": "a description alone",
}
_MARGIN = "The margin is `log p(right word) - log p(its opposite)`, in nats."
_CONSISTENCY = (
    "Reversal consistency is the share of questions that are right both as asked and with the two objects' roles "
    "reversed. Swap consistency is the share that are right both before and after the objects trade places."
)
_BEST_LAYERS = "The intervals do not allow for choosing the best layer."
_SHARE, _POINTS, _NUMBER = "z.1%", "+z.1%", "z.3g"


def of_bench(result: xr.Dataset) -> Iterator[str]:
    yield f"{_asked(result)} Nothing was edited."
    yield f"The accuracy is the share of right answers. {_CONSISTENCY}"
    for name, count, noun, chance in (
        ("accuracy", "questions", "question", 0.5),
        ("reversal_consistency", "reversal_pairs", "pair", 0.25),
        ("swap_consistency", "swap_pairs", "pair", 0.25),
    ):
        if not result[count]:
            yield f"These scenes give no {worded(name)}."
            continue
        relation = _compared(result, name, chance)
        yield (
            f"The {worded(name)} is {estimate(result, name, _SHARE)} over {counted(int(result[count]), noun)}, "
            f"{relation} the {chance:.0%} of tossing a coin."
        )


def of_patch(result: xr.Dataset) -> Iterator[str]:
    yield (
        f"{_asked(result)} Each clean question has two corrupt twins with the opposite answer: in the swap the objects "
        "trade places, and in the reversal they trade roles. A patch writes the clean residual stream of one group of "
        "tokens, after one layer, into the corrupt run."
    )
    yield (
        f"{_MARGIN} The restore score is `(patched - corrupt) / (clean - corrupt)` of that margin, and the recovery "
        "rate is the share of pairs in which the patch brings back the clean answer."
    )
    if not result.pairs.any():
        yield "Too few pairs could be patched, so this run shows nothing about where the evidence is."
        return
    if result.pairs.sel(corruption="swap"):
        best = _at_best(result.sel(corruption="swap", group="mentions"), "restore")
        yield (
            f"Under swap, patching the objects' mentions restores at most {estimate(best, 'restore')}, "
            f"{_after(best.layer)}."
        )
        yield _of_the_stages(result)
        flips = [
            f"{estimate(result.sel(source=own), 'flip_rate', _SHARE)} for the {worded(own)}"
            for own in result.source.values
        ]
        yield f"Patched the other way, the share of answers that flip, over all patched layers, is {listed(flips)}."
    if result.pairs.sel(corruption="reversal"):
        yield _of_the_reversal(result.sel(corruption="reversal"))
    yield "No control patch was run."


def _of_the_reversal(result: xr.Dataset) -> str:
    """The prompts differ only in the mentions, so all the evidence starts there. What is measured is when it leaves."""
    leads = result.restore.sel(group="last") > result.restore.sel(group="mentions")
    if not leads.any():
        return "Under reversal, the last token restores no more than the mentions at any patched layer."
    first = result.sel(group="last").isel(layer=leads.values.argmax())
    return (
        f"Under reversal, the last token first restores more than the mentions {_after(first.layer)}, with "
        f"{estimate(first, 'restore')}."
    )


def _of_the_stages(result: xr.Dataset) -> str:
    if result.staged != 1:
        return (
            "Under swap, the group that restores most does not pass from the scene to the mentions to the last token."
        )
    source, query, answer = (
        _after(result.layer[result.leading == stage][0]) for stage in ("source", "query", "answer")
    )
    return (
        f"Under swap, the group that restores most passes from the scene ({source}) to the mentions ({query}) to the "
        f"last token ({answer})."
    )


def of_locate(result: xr.Dataset) -> Iterator[str]:
    strength = result.attrs["manifest"]["identity"]["settings"]["strength"]
    yield (
        f"{_asked(result)} A location's ID is the mean state of the objects there, over "
        f"{counted(int(result.train_scenes), 'training scene')}. A belief swap adds the other object's ID less its "
        f"own to each object's mention, at strength {strength:g}, in the residual stream after one layer."
    )
    yield (
        "The location accuracy is how often an object's nearest ID is that of its location, read in the scene (the "
        "source) or at its mention (the query). The sign accuracy is how often the target less the reference points "
        "the right way along the IDs' axis. The belief-swap rate is how often the edit turns a right answer wrong."
    )
    for site in result.site.values:
        subject = f"From the {site}, the location accuracy"
        yield _against_controls(result.sel(site=site), "recovery", "labels", subject, "shuffled labels")
    yield _against_controls(result, "relation_sign", "axes", "The sign accuracy", "orthogonal axes")
    if result.steered:
        controls = "random, shuffled and orthogonal directions"
        yield _against_controls(result, "belief_swap", "direction", "The belief-swap rate", controls)
    else:
        yield "No question was answered rightly, so there is no belief-swap rate."
    yield _BEST_LAYERS


def of_roles(result: xr.Dataset) -> Iterator[str]:
    yield (
        f"{_asked(result)} {_role_direction(result)} To disrupt it, it was taken from the target's mention and added "
        "to the reference's, in the residual stream after one layer. Orthogonal directions as long are the control."
    )
    yield (
        "The cosine compares each held-out object's own difference with the direction. "
        f"{_MARGIN} The disruption is its change under the edit, less that under the control."
    )
    stable, harmed = _at_best(result, "cosine"), result.disruption.idxmin()
    disruption = estimate(result.sel(steered_layer=harmed), "disruption")
    yield f"The cosine reaches {estimate(stable, 'cosine')}, {_after(stable.layer)}."
    yield f"At strength 1, the lowest disruption is {disruption}, {_after(harmed)}. {_BEST_LAYERS}"
    own = result.sel(strength=1, method="nearest")
    curve = estimate(own, "strength_curve")
    yield f"Over the most disrupted layers, the disruption at strength {float(own.strength):g} is {curve}."
    if own.strength_curve_high.isnull():
        yield "Without an interval, that is not tested against the control."
    else:
        verb = "does" if own.strength_curve_high < 0 else "is not shown to do"
        yield f"So the edit {verb} more harm than its control."


def of_steer(result: xr.Dataset) -> Iterator[str]:
    yield (
        f"{_asked(result)} {_role_direction(result)} Steering adds it to the target's mention and takes it from the "
        "reference's, in the residual stream after one layer."
    )
    yield f"The accuracy is the share of right answers, of which tossing a coin gets 50%. {_CONSISTENCY}"
    for subset in result.subset.values:
        own = result.sel(subset=subset, measure="accuracy")
        name = as_code(subset)
        if not result.strength:
            yield f"On {name}, the unsteered accuracy is {estimate(own, 'before', _SHARE)}."
            continue
        yield (
            f"On {name}, the accuracy goes from {float(own.before):.1%} to {float(own.after):.1%}. That is a change "
            f"of {estimate(own, 'change', _POINTS)}, {_compared(own, 'change', 0)} zero."
        )
    if result.strength:
        yield "No control direction was run."


def of_subspace(result: xr.Dataset) -> Iterator[str]:
    yield (
        f"{_asked(result)} A subspace of the residual stream with {counted(result.sizes['dimension'], 'dimension')} "
        f"was learned for each layer, on {counted(int(result.train_scenes), 'training scene')}. At both objects' "
        "mentions, it was swapped in from a question that gives them the opposite roles."
    )
    yield (
        "The shift is the swap's change to `log p(that question's answer) - log p(this one's)`, in nats. The control "
        "swaps random subspaces, and the full swap takes the whole stream."
    )
    rivals = result.sel(swap=["learned", "random"])
    yield _against_controls(rivals, "shift", "swap", "The learned subspace's shift", "random subspaces", _NUMBER)
    full = result.sel(swap="full", layer=result["shift"].sel(swap="learned").idxmax())
    yield (
        f"There the full swap gives {estimate(full, 'shift')}, and asking the other question gives "
        f"{estimate(result, 'gap')}."
    )
    if result.sizes["layer"] > 1:
        yield _BEST_LAYERS


def _asked(result: xr.Dataset) -> str:
    scenes = counted(int(result.scenes), "held-out scene" if "train_scenes" in result else "scene")
    shown = _SHOWN[result.attrs["condition"]]
    return f"For {scenes}, it was asked where a target object is relative to a reference, given {shown}."


def _role_direction(result: xr.Dataset) -> str:
    return (
        "The role direction is the state of an object's mention as the target, less that as the reference, averaged "
        f"over {counted(int(result.train_scenes), 'training scene')}."
    )


def _against_controls(result: xr.Dataset, name: str, dim: str, subject: str, controls: str, form: str = _SHARE) -> str:
    """The first along `dim` is the method, and the rest are its controls. Each gets the benefit of its best layer."""
    best, others = _at_best(result.isel({dim: 0}), name), result.isel({dim: slice(1, None)})
    if best[f"{name}_low"].isnull():
        verdict = "Without intervals, that is not tested"
    elif best[f"{name}_low"] > others[f"{name}_high"].max():
        verdict = "It beats that, since its interval lies above all of theirs"
    else:
        verdict = "It is not shown to beat that"
    return (
        f"{subject} reaches {estimate(best, name, form)} {_after(best[result[name].dims[-1]])}, against at most "
        f"{float(others[name].max()):{form}} for {controls}. {verdict}."
    )


def _compared(result: xr.Dataset, name: str, level: float) -> str:
    low, high = float(result[f"{name}_low"]), float(result[f"{name}_high"])
    if math.isnan(low):
        return "and has no interval by which to compare it with"
    return f"which is {'above' if low > level else 'below' if high < level else 'not shown to differ from'}"


def _at_best(result: xr.Dataset, name: str) -> xr.Dataset:
    """The layer at which this variable is highest."""
    return result.sel({result[name].dims[0]: result[name].idxmax()})


def _after(layer: xr.DataArray) -> str:
    return "after the embedding" if layer < 0 else f"after layer {int(layer)}"
