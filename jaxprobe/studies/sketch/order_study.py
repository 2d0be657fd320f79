"""`sketch order`: asking a local or a hosted model for the order in which parts are drawn."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, Unpack, get_args

import numpy as np
import xarray as xr

from jaxprobe.devices.microbatches import halving_on_exhaustion
from jaxprobe.engine.unedited import observe
from jaxprobe.errors import InputError, unknown
from jaxprobe.hosted import HostedModel, Reply
from jaxprobe.model.generate import Generation, generate
from jaxprobe.model.model import Model, Params
from jaxprobe.prompts.packing import batch
from jaxprobe.prompts.processor import Processor
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.runs.cases import Case
from jaxprobe.runs.examples import picture_of
from jaxprobe.runs.folder import RunFolder
from jaxprobe.runs.study import Study, early_identity
from jaxprobe.runs.summaries import noted
from jaxprobe.runs.viewing import thumbnails_of
from jaxprobe.studies.sketch.order_trials import Design, DesignChoices, Trial, design, joined, summary, trial_table
from jaxprobe.studies.sketch.orders import Order, Sketches, parse_order
from jaxprobe.util.files import File
from jaxprobe.util.progress import progress_bar

COMMAND = "sketch order"
Readout = Literal["reply", "likelihood"]
READOUTS = get_args(Readout)
LOCAL_TOKENS, HOSTED_TOKENS, RUNS = 64, 1024, 3


_EXHAUSTIVE = 5  # parts
_ORDERS_A_PASS = 24
_BATCH = 8


def order(
    model: Model,
    params: Params,
    processor: Processor,
    data: Sketches,
    out: File | None = None,
    *,
    readouts: Sequence[Readout] = READOUTS,
    max_new_tokens: int = LOCAL_TOKENS,
    progress: bool | None = None,
    **choices: Unpack[DesignChoices],
) -> xr.Dataset:
    """Asks a model for the drawing order of an object's shuffled parts, and scores it against the human consensus.

    Each picture goes through the vision tower once, and a question that several sketches share is answered once.

    Args:
        model: The model, from `jp.load`.
        params: Its parameters.
        processor: Its processor.
        data: The path of SPG, or sketches from `read_sketches`.
        out: A run folder in which to keep the work. The same call then resumes it.
        readouts: `reply` parses the greedy reply. `likelihood` takes the order whose text is the likeliest reply.
        max_new_tokens: The length of the longest reply.
        progress: Whether to show a progress bar. By default, one is shown in a terminal.
        **choices: Any of these keywords.

            - `per_category` (100): the number of sketches in the consensus order, for each category.
            - `limit`: the number of them in all, taken from the categories in turn.
            - `off_consensus` (25): the number of sketches in another order, for each category.
            - `controls`: some of `blank`, `no_image` and `mismatched`. By default, all three.
            - `prompt`: your own question, with `{parts}` and `{category}` in it.
            - `seed` (0): the seed for the sample, the shuffles and the bootstrap.

    Returns:
        A dataset with `score[readout, condition, metric]`, its differences from the controls, and each trial's reply.

    Example:
        ```python
        result = jp.sketch.order(model, params, processor, "spg", limit=2, readouts=["reply"], max_new_tokens=4)
        print(result.score.sel(readout="reply").to_pandas())
        ```
    """
    settings, planned = local_settings(readouts, max_new_tokens), design(data, **choices)
    examples, _ = planned.questions()
    with Study(
        model, params, processor, examples, out, name=COMMAND, settings=settings, seed=planned.seed, progress=progress
    ) as study:
        return study.finish(ask_local(study, planned, **settings))


def order_hosted(
    model: HostedModel,
    data: Sketches,
    out: File | None = None,
    *,
    runs: int = RUNS,
    max_new_tokens: int = HOSTED_TOKENS,
    progress: bool | None = None,
    **choices: Unpack[DesignChoices],
) -> xr.Dataset:
    """Runs the part-order study on a hosted model, whose only readout is its reply.

    Args:
        model: The hosted model.
        data: The path of SPG, or sketches from `read_sketches`.
        out: A run folder in which to keep the work. The same call then resumes it.
        runs: How often each question is asked. The scores of its replies are averaged.
        max_new_tokens: The length of the longest reply.
        progress: Whether to show a progress bar. By default, one is shown in a terminal.
        **choices: As for `order`.

    Returns:
        The same dataset as `order` gives.

    Example:
        ```python
        result = jp.sketch.order_hosted(jp.HostedModel("gpt-5-nano"), "spg", limit=2, runs=1)
        print(result.score.sel(readout="reply").to_pandas())
        ```
    """
    return ask_hosted(model, design(data, **choices), out, runs, max_new_tokens, progress)


def local_settings(readouts: Sequence[str], max_new_tokens: int) -> dict[str, Any]:
    readouts = [readouts] if isinstance(readouts, str) else readouts
    for name in readouts or [""]:
        if name not in READOUTS:
            raise unknown("readout", name, READOUTS)
    return {"readouts": [name for name in READOUTS if name in readouts], "max_new_tokens": max_new_tokens}


def ask_local(study: Study, planned: Design, readouts: Sequence[str], max_new_tokens: int) -> xr.Dataset:
    answers = _read_out(study, readouts, max_new_tokens).isel(example=planned.questions()[1])
    replies, likeliest = None, None
    if "reply" in readouts:
        pairs = zip(answers.reply.values.tolist(), answers.truncated.values.tolist(), strict=True)
        replies = [[Reply(text, truncated, 0.0)] for text, truncated in pairs]
    if "likelihood" in readouts:
        likeliest = [
            [tuple(trial.listed[int(place)] for place in places.split())]
            for trial, places in zip(planned.trials, answers.likeliest.values.tolist(), strict=True)
        ]
    return _result(planned, replies, likeliest)


def hosted_identity(model: HostedModel, planned: Design, runs: int, max_new_tokens: int) -> dict[str, Any]:
    settings = {"runs": runs, "max_new_tokens": max_new_tokens, "trials": len(planned.trials)}
    return {"hosted": model.identity} | early_identity(planned.questions()[0], settings, planned.seed)


def ask_hosted(
    model: HostedModel, planned: Design, out: File | None, runs: int, max_new_tokens: int, progress: bool | None = None
) -> xr.Dataset:
    if runs < 1:
        raise InputError(f"Each trial would be asked {runs} times. Give 1 run or more.")

    def ask(trial: Trial) -> list[Reply]:
        picture = picture_of(trial.image)
        # Named by item: where items share a question, a model that samples must still answer each afresh.
        names = (f"{trial.item.id} {trial.condition} {run}" for run in range(runs))
        return [model.chat(trial.prompt, picture, max_new_tokens=max_new_tokens, run=name) for name in names]

    with ExitStack() as stack:
        identity = hosted_identity(model, planned, runs, max_new_tokens)
        folder = (
            None if out is None else stack.enter_context(RunFolder.claim(out, COMMAND, identity, {"model": model.name}))
        )
        replies = []
        with progress_bar("Asking", progress) as advance:
            for own in model.map(ask, planned.trials):
                replies.append(own)
                advance(len(replies), len(planned.trials))
        result = _result(planned, replies, None).assign(runs=runs)
        if any(reply.temperature is None for own in replies for reply in own):
            result = noted(result, f"{model.name} rejected the temperature, so it sampled as it does by default.")
        if folder is not None:
            pictures = [trial.image for trial in planned.trials for _ in range(runs)]
            folder.finish(
                result, thumbnails=thumbnails_of(dict(zip(result.example.values.tolist(), pictures, strict=True)))
            )
    return result


def _result(planned: Design, replies: list[list[Reply]] | None, likeliest: list[list[Order]] | None) -> xr.Dataset:
    orders, notes = {}, []
    columns: dict[str, list[list[Any]]] = {}
    if replies is not None:
        orders["reply"] = [
            [parse_order(reply.text, trial.listed, trial.item.name) for reply in own]
            for trial, own in zip(planned.trials, replies, strict=True)
        ]
        columns = {
            "reply": [[reply.text for reply in own] for own in replies],
            "truncated": [[reply.truncated for reply in own] for own in replies],
        }
        if cut := sum(reply.truncated for own in replies for reply in own):
            notes.append(f"{cut} of {sum(map(len, replies))} replies were cut short by max-new-tokens.")
    if likeliest is not None:
        orders["likelihood"] = likeliest
    return noted(summary(planned, orders).assign(trial_table(planned, orders, **columns)), *notes)


def _read_out(study: Study, readouts: Sequence[str], max_new_tokens: int) -> xr.Dataset:
    """By example: `reply` and `truncated`, and `likeliest` as places in the example's list of parts."""

    def attempt(cases: list[Case], halvings: int) -> xr.Dataset:
        size = max(1, min(_BATCH, len(study.examples)) >> halvings)
        columns: dict[str, list] = {"reply": [], "truncated": [], "likeliest": []}
        for first in range(0, len(cases), size):
            own, encoded = cases[first : first + size], []
            for case in own:  # both readouts use a picture while the cache still holds it
                encoded.append(study.cache.encode(study.model, study.params, case.prompt))
                if "likelihood" in readouts:
                    parts = case.example.extra["parts"]
                    best = likeliest(parts, partial(_logprobs, study, case))
                    columns["likeliest"].append(" ".join(str(parts.index(part)) for part in best))
            if "reply" in readouts:
                replies = _replies(study, encoded, size, max_new_tokens)
                columns["reply"] += [reply.text for reply in replies]
                columns["truncated"] += [reply.truncated for reply in replies]
        return xr.Dataset({name: ("example", column) for name, column in columns.items() if column})

    chunks: list[tuple[list[int], xr.Dataset]] = []
    for name, pictured in (("questions with a picture", True), ("questions without one", False)):
        if own := [index for index, example in enumerate(study.examples) if (example.image is not None) == pictured]:
            chunks += study.chunks(name, lambda cases: halving_on_exhaustion(partial(attempt, cases)), _BATCH, own)
    indices, results = zip(*chunks, strict=True)
    return xr.concat(results, "example").isel(example=np.argsort(np.concatenate(indices)))


def likeliest(parts: Sequence[str], logprobs: Callable[[list[Order]], Sequence[float]]) -> Order:
    """The best of all orders. With many parts, the best that moving one part at a time reaches.

    Only whole orders are compared: they have the same words, so none gains by being short.
    """
    scores: dict[Order, float] = {}
    best = tuple(sorted(parts))  # a start, and a way to break ties, that owes nothing to the shuffle
    while True:
        candidates = itertools.permutations(best) if len(best) <= _EXHAUSTIVE else _one_moved(best)
        new = [order for order in dict.fromkeys(candidates) if order not in scores]
        for first in range(0, len(new), _ORDERS_A_PASS):
            orders = new[first : first + _ORDERS_A_PASS]
            scores |= zip(orders, logprobs(orders), strict=True)
        if not new:
            return best
        best = max(scores, key=scores.__getitem__)


def _one_moved(order: Order) -> list[Order]:
    rests = [(part, tuple(other for other in order if other != part)) for part in order]
    return [(*rest[:place], part, *rest[place:]) for part, rest in rests for place in range(len(order))]


def _logprobs(study: Study, case: Case, orders: list[Order]) -> list[float]:
    pictures = [placed.picture for placed in case.prompt.notes.images]
    prompt = study.processor(case.example.prompt, pictures, answers=[f"{joined(order)}." for order in orders])
    return observe(study.model, study.params, prompt, None, study.cache if pictures else None).logprobs.tolist()


def _replies(study: Study, encoded: list[Prompt], size: int, limit: int) -> list[Generation]:
    padded = batch(encoded + encoded[-1:] * (size - len(encoded)))  # a short batch would compile anew
    return generate(study.model, study.params, padded, max_new_tokens=limit)[: len(encoded)]
