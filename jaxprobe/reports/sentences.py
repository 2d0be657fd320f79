"""The sentences that open a page: what was done, what the metric means, and what was found."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from markupsafe import Markup, escape

from jaxprobe.reports.quantities import Quantity, count_of, has_numbers, is_text
from jaxprobe.runs.summaries import SPLIT, has
from jaxprobe.sweeps.descriptions import describe, tokens_in_words
from jaxprobe.util.text import counted, listed, printable, share_in_words, shorten, visible

Examples = Sequence[Mapping[str, Any]]  # as a manifest describes them
_METRICS = {
    "accuracy": "The accuracy is 1 where the right answer is the likeliest of the answers, and otherwise 0.",
    "kl": "The metric kl is `KL(unedited || edited)` of the next token, in nats.",
    "flip": "The metric flip is 1 where the edit changes the likeliest answer, and otherwise 0.",
}
_NAMED_CELLS = 3
_HEAD_SETS = {"chosen", "random", "same_layer"}
_PREDICTORS = ["probe", "shuffled", "majority"]


def prose(sentence: str) -> Markup:
    """With what stands between backticks as code. A sentence that is markup already stays as it is."""
    if isinstance(sentence, Markup):
        return sentence
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(printable(sentence)))))


def _quoted(text: object) -> Markup:
    return Markup("<q>{}</q>").format(shorten(printable(text), 300))


def _code(text: object) -> Markup:
    return Markup("<code>{}</code>").format(printable(text))


def the_model(name: str) -> Iterator[str]:
    if name:
        yield Markup("The model is <b>{}</b>.").format(printable(name))


def what_was_done(dataset: xr.Dataset, model: str, examples: Examples) -> Iterator[str]:
    manifest = dataset.attrs.get("manifest", {})
    subject = Markup("<b>{}</b>").format(printable(model)) if model else Markup("The model")
    scored, groups = count_of(dataset, "examples"), count_of(dataset, "groups")
    if len(examples) == 1:
        shown = " shown a picture and" if examples[0].get("image") else ""
        yield Markup("{} was{} asked {}").format(subject, shown, _quoted(examples[0]["prompt"]))
    elif "manifest" not in dataset.attrs and scored and not groups:
        yield Markup("{} was run on {}, whose results are averaged here.").format(subject, counted(scored, "prompt"))
    elif examples:
        part = f", and these figures are from {scored:,} of them" if scored and scored < len(examples) else ""
        grouped = f" in {counted(groups, 'independent group')}" if scored and groups and groups < scored else ""
        yield Markup("{} was run on {}{}{}.").format(subject, counted(len(examples), "example"), part, grouped)
    else:
        yield from the_model(model)
    settings = manifest.get("identity", {}).get("settings")
    settings = settings if isinstance(settings, dict) else {}
    carried = dict.fromkeys(own.attrs["description"] for own in dataset.values() if "description" in own.attrs)
    yield from _of_the_command(manifest.get("command", ""), settings, bool(carried))
    yield from carried
    if manifest.get("command", "").startswith("sweep ") and isinstance(settings.get("layers"), str):
        yield f"The layers were limited to `{settings['layers']}`."
    method = dataset.effect.attrs.get("method") if "effect" in dataset else None
    if method == "screened":
        yield "Each effect was first estimated, and the edits that seemed strongest were then run."
    elif method in ("frozen", "gradient", "integrated"):
        yield f"The effects of these edits were estimated, by the method `{method}`."
    if "edited_answer" in dataset and not carried:
        yield "It also ran under an edit."
    if settings.get("freeze_attention"):
        yield "Attention patterns were held at their unedited values."
    elif any("fixed_edits" in own.attrs for own in dataset.values()):
        yield "Fixed edits held throughout, also in the run that is called unedited here."


def _of_the_command(command: str, settings: Mapping[str, Any], is_described: bool) -> Iterator[str]:
    """A study in Python can have any name, so its settings may not be these."""
    where = ""
    if "site" in settings and isinstance(settings.get("at"), str):
        where = (
            f"the site `{settings['site']}`, at {tokens_in_words(settings['at'], 'vision' in str(settings['site']))}"
        )
    match command.split():
        case ["sweep", sweep] if "layers" in settings and not is_described:  # by the first release
            yield describe("head set" if settings.get("heads") else sweep, settings)
        case ["eval"] if "method" in settings:
            by_likelihood = settings["method"] == "likelihood"
            yield "Its reply is the likeliest of the choices." if by_likelihood else "Its replies were generated."
        case ["probe"] if where and {"folds", "label"} <= settings.keys():
            yield (
                f"For each layer, a linear classifier was fitted to predict `{settings['label']}` from {where}. It is "
                f"scored on examples that it was not fitted to, in {settings['folds']} folds."
            )
        case ["collect"] if where:
            yield f"The activations of {where}, were saved."
        case ["features"] if "dictionary" in settings and isinstance(settings.get("at"), str):
            yield f"A sparse dictionary encoded and rebuilt its activations at {tokens_in_words(settings['at'])}."


def what_is_measured(dataset: xr.Dataset, examples: Examples) -> Iterator[str]:
    metrics = dict.fromkeys(own.attrs["metric"] for own in dataset.values() if "metric" in own.attrs)
    rivals = [
        [own for own in (row.get("versus"), *row.get("choices", ())) if own not in (None, row.get("answer"))]
        for row in examples
    ]
    answers, others = {row.get("answer") for row in examples}, {own for row in rivals for own in row}
    is_one_pair = len(answers) == 1 and len(others) <= 1 and None not in answers
    first, second = ("right answer", "wrong answer") if examples else ("first answer", "second answer")
    if is_one_pair:
        first, second = next(iter(answers)), next(iter(others), second)  # type: ignore[assignment]
    elif any(len(set(row)) > 1 for row in rivals):
        first, second = next(iter(answers)) if len(answers) == 1 else first, "likeliest other choice"  # type: ignore[assignment]
    difference = _code(f"log p({shorten(first, 80)}) - log p({shorten(second, 80)})")
    users_own = []
    for metric in metrics:
        if metric == "margin":
            yield Markup("The margin is {}, in nats.").format(difference)
        elif metric == "logprob":
            scored = "the response" if any(row.get("response") for row in examples) else shorten(first, 80)
            yield Markup("The metric logprob is {}, in nats.").format(_code(f"log p({scored})"))
        elif metric in _METRICS:
            yield _METRICS[metric]
        elif any(metric.partition(" - ")[0] == span[-1] for row in examples[:1] for span in row.get("spans", ())):
            spans = " less that of those labelled ".join(f"`{own}`" for own in metric.split(" - "))
            yield f"The metric is the mean log-probability of the response's tokens labelled {spans}."
        else:
            users_own.append(metric)
    if users_own == ["metric"]:  # the name of a bare function
        yield "The metric is a function of your own."
    elif users_own:
        names = Markup(listed(list(map(_code, users_own))))
        yield Markup("The metrics are {}." if len(users_own) > 1 else "The metric is {}.").format(names)
    if "top_probability" in dataset and "margin" in dataset:
        yield Markup("The margin is {}, for the first token in which they differ.").format(difference)
    on_average = ", on average" * ("examples" in dataset)
    if _is_scalar(dataset, "clean") and _is_scalar(dataset, "corrupt"):
        ends = f"{_number(dataset.clean)} on the clean prompt and {_number(dataset.corrupt)} on the corrupt one"
        yield f"It is {ends}{on_average}. An effect is a patch's change to it."
    elif metrics and _is_scalar(dataset, "baseline") and not metrics.keys() & {"kl", "flip"}:
        yield f"Unedited, it is {_number(dataset.baseline)}{on_average}. An effect is an edit's change to it."


def what_was_found(dataset: xr.Dataset, found: Mapping[str, Quantity]) -> Iterator[str]:
    if has(dataset, "top_token", "layer", "position") and is_text(dataset.top_token):
        yield _of_the_lens(dataset.top_token.isel(position=-1))
    effects = [
        own
        for name, own in found.items()
        if (name == "effect" or f"{name}_baseline" in dataset) and own.values.ndim and len(own.ranked())
        if own.values.attrs.get("ranked", True) and name != SPLIT
    ]
    for effect in effects:
        yield from _of_the_effect(dataset, effect)
    if effects:
        yield from _of_the_evidence(dataset, effects[0])
    is_head_set = has_numbers(dataset, "curve", "set", "k") and has_numbers(dataset, "controls", "control", "draw", "k")
    if is_head_set and set(dataset["set"].values) >= _HEAD_SETS and dataset.sizes["control"] == 2:
        yield _of_the_head_set(dataset)
    is_probe = has_numbers(dataset, "accuracy", "predictor", "layer") and "accuracy" in found
    if is_probe and dataset.predictor.values.tolist() == _PREDICTORS:
        yield from _of_the_probe(found)
    elif "groups" in dataset:
        names = ("accuracy", "edited_accuracy", "chair_s", "edited_chair_s")
        figures = (found[name] for name in names if _is_scalar(dataset, name))
        yield from (f"The {own.caption.replace('CHAIR: ', '')} is {_with_interval(own, 0)}." for own in figures)
    if has_numbers(dataset, "explained_variance", "kind") and is_text(dataset["kind"]):
        shares = [f"{float(own):z.0%} at {own.kind.item()} tokens" for own in dataset.explained_variance.dropna("kind")]
        yield f"Of the activations' variance, the dictionary explains {listed(shares) or 'an unknown share'}."
    if "truncated" in dataset and has(dataset, "answer", "example") and is_text(dataset.answer):
        yield from _of_the_replies(dataset)


def _of_the_effect(dataset: xr.Dataset, effect: Quantity) -> Iterator[str]:
    order = effect.ranked()
    cell, name = int(order[0]), "direct " * ("mlps" in dataset) + "effect" if effect.name == "effect" else effect.label
    sentence = f"The largest {name} is {_with_interval(effect, cell)}, at {effect.place(cell)}"
    if "exact" in effect.companions and effect.flat("exact")[cell] != 1:
        sentence += ", and is an estimate"
    yield Markup("{}.").format(sentence)
    if "share" in effect.companions:
        verb = "restores" if effect.companions["share"].long_name == "share restored" else "loses"
        yield f"That {verb} {share_in_words(effect.flat('share')[cell])} of the gap between the two prompts."
    if {"p_adjusted", "significant"} <= effect.companions.keys() and not np.isnan(effect.flat("p_adjusted")).all():
        significant = order[effect.flat("significant")[order] == 1]
        start = f"After correcting for many tests, {len(significant) or 'none'} of the {counted(len(order), 'cell')}"
        named = f": {'; '.join(map(effect.place, significant))}" if 0 < len(significant) <= _NAMED_CELLS else ""
        yield Markup("{} {} significant{}.").format(start, "are" if len(significant) > 1 else "is", named)


def _of_the_evidence(dataset: xr.Dataset, effect: Quantity) -> Iterator[str]:
    if "examples" not in dataset and not effect.has_interval and effect.values.attrs.keys() & {"metric", "description"}:
        yield "One prompt gives no interval and no test, so this may not hold for others."
    if has_numbers(dataset, "controls", "control", "draw", *effect.values.dims):
        strongest, size = abs(dataset.controls).max(effect.values.dims).values.ravel(), float(abs(effect.values).max())
        rivals = int((strongest >= size).sum())
        directions = f"{counted(len(strongest), 'random direction')} as long"
        if rivals:
            yield f"It does not beat its controls: of {directions}, {rivals} reached an effect as large in some cell."
        else:
            yield f"It beats its controls: of {directions}, none went past {_number(strongest.max())} in any cell."
    elif "metric" in effect.values.attrs and "curve" not in dataset and "random" not in effect.companions:
        yield "No control edit was run."


def _of_the_head_set(dataset: xr.Dataset) -> str:
    whole = dataset.isel(k=int(dataset.k.values.argmax()))
    chosen, count = float(whole.curve.sel(set="chosen")), int(whole.k)
    names = (
        f" ({listed(dataset.heads.values.tolist())})"
        if "heads" in dataset and count == dataset.heads.size <= 10
        else ""
    )
    start = f"The chosen heads{names}" if count > 1 else f"The chosen head{names}"
    start += " together have" if count > 1 else " has"
    means = [_number(whole.curve.sel(set=name)) for name in ("random", "same_layer")]
    start += f" an effect of {_number(chosen)}, against {means[0]} for random sets"
    start += f" and {means[1]} for others of the same layers."
    if "advantage_p_adjusted" in whole and whole.advantage_p_adjusted.notnull().all():
        beats = bool((whole.advantage_significant & (whole.advantage * chosen > 0)).all())
        return f"{start} That {_verdict(beats)} both controls, by a test over the examples."
    if (np.abs(whole.controls) >= abs(chosen)).any():
        return f"{start} That does not beat its controls, since some control set has an effect as large."
    return f"{start} That beats all {whole.controls.size} control sets, but there are too few examples for a test."


def _of_the_lens(words: xr.DataArray) -> str:
    last, layers = words.values[-1], words["layer"].values
    settled = layers[np.flatnonzero(np.r_[True, words.values != last])[-1]]
    sentence = Markup("At position {}, the likeliest next token is {} at layer {}")
    since = f", as it is from layer {settled} on" * bool(settled != layers[-1])
    place = words.position.item() if "position" in words.coords else "read last"
    return sentence.format(place, _code(visible(last)), layers[-1]) + f"{since}."


def _of_the_probe(found: Mapping[str, Quantity]) -> Iterator[str]:
    accuracy = found["accuracy"] if found["accuracy"].values.dims[0] == "predictor" else found["accuracy"].transposed()
    probe, *controls = (accuracy.panel(row) for row in range(len(accuracy.values)))
    best = int(probe.values.values.argmax())
    rival = max(float(own.values.max()) for own in controls)
    yield (
        f"The best accuracy is {_with_interval(probe, best)}, at {probe.place(best)}. With shuffled labels or the "
        f"majority class, it is at most {_number(rival)} in any layer."
    )
    if probe.has_interval:
        beats = probe.flat("low")[best] > rival
        yield f"Its interval {'lies' if beats else 'does not lie'} above that, so the probe {_verdict(beats)} them."
    if {"steered", "random", "advantage"} <= found.keys():
        cell = int(found["steered"].ranked()[0])
        yield (
            f"When each example is pushed away from its label, the largest change in the margin is "
            f"{_with_interval(found['steered'], cell)}, at {found['steered'].place(cell)}, where random directions "
            f"change it by {_number(found['random'].values[cell])}. Only a clear drop shows that the model uses it."
        )


def _of_the_replies(dataset: xr.Dataset) -> Iterator[str]:
    count = dataset.sizes["example"]
    if dataset.sizes.get("sample", 1) > 1:
        yield f"Of the {dataset.sizes['sample']:,} samples of each reply, the following is about the first."
    if count == 1:
        yield Markup("It replied {}").format(_quoted(dataset.answer.item()))
        if "edited_answer" in dataset:
            yield Markup("Under the edit, it replied {}").format(_quoted(dataset.edited_answer.item()))
    elif "edited_answer" in dataset:
        yield f"The edit changes {int((dataset.answer != dataset.edited_answer).sum()):,} of the {count:,} replies."


def _verdict(beats: object) -> str:
    return "beats" if beats else "is not shown to beat"


def _is_scalar(dataset: xr.Dataset, name: str) -> bool:
    return has(dataset, name) and dataset[name].dtype.kind == "f"


def _number(value: Any) -> str:
    return f"{float(value):z.3g}" if abs(float(value)) < 1000 else f"{float(value):,.0f}"


def _with_interval(quantity: Quantity, cell: int) -> str:
    text = _number(quantity.values.values.flat[cell])
    if quantity.has_interval and not np.isnan(quantity.flat("low")[cell]):
        text += f" (95% interval {_number(quantity.flat('low')[cell])} to {_number(quantity.flat('high')[cell])})"
    return text
