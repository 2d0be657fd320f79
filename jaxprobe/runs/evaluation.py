"""A model's accuracy on a dataset, and whether an edit changes it more than random edits of its size do."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import xarray as xr

from jaxprobe.errors import InputError, check_draws
from jaxprobe.interventions.edits import Edit, Edits
from jaxprobe.model.generate import LogitsFunction, check_room, checked_logits
from jaxprobe.model.model import Model, Params
from jaxprobe.model.samplers import GREEDY, Sampling
from jaxprobe.nn.config import DecoderConfig
from jaxprobe.prompts.processor import Processor
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.runs.cases import Case
from jaxprobe.runs.examples import Example
from jaxprobe.runs.grading import Chair, answer_score, named_choice, normalised
from jaxprobe.runs.reading import Data, as_examples
from jaxprobe.runs.replies import UNEDITED, Condition, Conditions, generated_replies, likeliest_replies
from jaxprobe.runs.statistics import ALPHA, CHANGE_OF_RATE, RATE, caveats, statistic_interval, summarise
from jaxprobe.runs.study import Study
from jaxprobe.runs.summaries import by_split, noted, split_values, with_columns
from jaxprobe.sweeps.artifacts import Direction, HeadSet
from jaxprobe.sweeps.descriptions import describe_edits
from jaxprobe.sweeps.doubts import LEAST_PROBABILITY
from jaxprobe.sweeps.heads import control_sets
from jaxprobe.sweeps.steering import control_directions
from jaxprobe.util.files import File, digest
from jaxprobe.util.notes import gathering, note

COMMAND = "eval"
DRAWS = 5
_SHORT_REPLY, _CAPTION = 16, 128  # tokens
_MOST_RATES = 32  # distinct choices
_CAPTIONS = {
    "accuracy": "accuracy",
    "chair_s": "CHAIR: share of captions with an invented object",
    "chair_i": "CHAIR: share of mentions that are invented",
}

Saved = HeadSet | Direction
ForAnyPrompt = Saved | Edit | Callable[[Prompt], Edits]
DatasetEdits = ForAnyPrompt | Sequence[ForAnyPrompt]


def evaluate(
    model: Model,
    params: Params,
    processor: Processor,
    data: Data | Iterable[Example],
    edits: DatasetEdits = (),
    *,
    against: Callable[[Case], Prompt] | tuple[Callable[[Case], Prompt], DatasetEdits] | None = None,
    logits: LogitsFunction | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    choices: Sequence[str] = (),
    split_by: str | None = None,
    draws: int = DRAWS,
    max_new_tokens: int | None = None,
    batch_size: int = 8,
    annotations: File | None = None,
    synonyms: File | None = None,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> xr.Dataset:
    """Measures a model's accuracy on a dataset, and how an edit changes it.

    Where the examples have choices or a `versus`, the model's reply is the likeliest of them. Otherwise it generates,
    and is graded as in VQA. With sampling or `logits` it always generates, and a reply then counts as the choice that
    it begins with.

    `edits`, `against` and `logits` together are the edited condition. Only head sets and directions by themselves have
    random controls, and only they can be stored in `out`, because a run folder cannot tell that a function has changed.

    Args:
        model: The model, from `jp.load`.
        params: Its weights.
        processor: Its processor.
        data: A data file, an iterable of dicts, or examples. `jp.read_examples` has more options for reading.
        edits: A `jp.HeadSet`, a `jp.Direction`, an edit that fits any prompt, or a function from a prompt to its edits.
            A list of them is applied together. When replies are generated, the function is given a batch.
        against: A function from a `jp.Case` to the second prompt of `jp.generate`, or a pair of such a function and
            that prompt's own edits, in any form that `edits` takes.
        logits: A function from the next token's logits to those from which it is chosen, as in `jp.generate`.
        temperature: The temperature at which to sample the replies. The default is greedy decoding.
        top_k: Sample among this many likeliest tokens.
        top_p: Sample among the likeliest tokens that hold this much of the probability.
        choices: The possible replies, for a file or dicts. Of two, the first is the positive one.
        split_by: A column, for each of whose values the figures are also given apart.
        draws: How many random edits of the same size to compare with: as many other heads, or a vector as long.
        max_new_tokens: The longest generated reply. The default is 16, or 128 for captions.
        batch_size: How many examples are generated together.
        annotations: With `synonyms`, a COCO instances file against which the replies are graded as captions, by CHAIR.
        synonyms: A text file with a COCO class and its other names on each line.
        out: A run folder, in which a stopped run resumes.
        seed: The seed of the sampled replies, of the random edits and of the intervals.
        progress: Whether to show a progress bar. By default, it is shown only on a terminal.

    Returns:
        A dataset of `accuracy`, each example's `answer` and, where they apply, each choice's share as `rates`, and
        `precision`, `recall` and `f1`. Captions have `chair_s` and `chair_i` instead. An edit adds the same under
        `edited_`, the paired `change`, the `random_change` of the controls, and the `advantage` over them. Intervals
        are `<name>_low` and `<name>_high`, and the splits are `split_<name>`.

    Example:
        ```python
        result = jp.evaluate(model, params, processor, "examples.jsonl", jp.HeadSet(model, [(2, 1)], "last"), draws=2)
        print(float(result.accuracy), float(result.change), float(result.random_change))
        ```
    """
    listed, sampling = _listed(edits), Sampling(temperature, top_k, top_p, seed)
    checked_logits(model.config, logits, against is not None)
    contrast = None if logits is None else _contrast(against, logits)
    saved = _only_saved(listed, contrast)
    if out is not None and saved is None:
        raise InputError(
            "A run folder cannot tell whether a function or a plain edit has changed, and would resume with stale "
            "replies. Leave out `out`, or give only a jp.HeadSet or a jp.Direction."
        )
    rows = as_examples(data, need_answer=synonyms is None, choices=choices)
    plan = Evaluation(rows, split_by, draws, max_new_tokens, batch_size, annotations, synonyms, sampling, contrast)
    settings = plan.settings | {"edits": list(map(_identity, saved or ()))}
    about: dict[str, Any] = {"name": COMMAND, "settings": settings, "seed": seed, "progress": progress}
    with Study(model, params, processor, plan.examples, out, **about) as study:
        return study.finish(plan.run(study, listed))


@dataclass
class Evaluation:
    """What the function and the command share. Making one checks all that needs no model."""

    rows: Sequence[Example]
    split_by: str | None
    draws: int
    max_new_tokens: int | None
    batch_size: int
    annotations: File | None
    synonyms: File | None
    sampling: Sampling = GREEDY
    contrast: Condition | None = None  # the edited condition's `against` and `logits`

    def __post_init__(self) -> None:
        check_draws(self.draws, 0)
        if self.batch_size < 1 or not self.rows:
            raise InputError("Give some examples, and a batch size of 1 or more.")
        if (self.annotations is None) != (self.synonyms is None):
            raise InputError("CHAIR needs both COCO's instances file as --annotations, and --synonyms.")
        self.chair = None
        if self.annotations is not None and self.synonyms is not None:
            self.chair = Chair(self.annotations, self.synonyms, self.rows)
        elif unanswered := [row.id for row in self.rows if row.answer is None]:
            raise InputError(
                f"Example {unanswered[0]} has no `answer`. For captions, give --annotations and --synonyms."
            )
        with_rivals = [row for row in self.rows if len(row.candidates) > 1 and self.chair is None]
        if 0 < len(with_rivals) < len(self.rows):
            raise InputError(
                f"Only {len(with_rivals)} of {len(self.rows)} examples have choices or a `versus`, so they would be "
                "scored in two ways. Select one kind with --where, or give --choices that fit all."
            )
        self.has_choices = bool(with_rivals)
        is_plain = self.sampling.is_greedy and self.contrast is None
        self.method = "likelihood" if self.has_choices and is_plain else "generation"
        self.length = self.max_new_tokens or (_CAPTION if self.chair else _SHORT_REPLY)
        self.splits = None if self.split_by is None else split_values(self.rows, self.split_by)

    @cached_property
    def examples(self) -> list[Example]:
        unused: dict[str, Any] = {"response": None, "spans": ()}
        if self.contrast is None:  # `against` may return the corrupt prompt
            unused |= {"corrupt_image": None, "corrupt_prompt": None}
        if self.method == "generation":
            unused |= {"answer": None, "versus": None, "choices": ()}
        return [replace(row, **unused) for row in self.rows]

    @property
    def settings(self) -> dict[str, Any]:
        decoding = {"max_new_tokens": self.length, "batch_size": self.batch_size} | self.sampling.settings
        return {"method": self.method, "draws": self.draws} | (decoding if self.method == "generation" else {})

    def check(self, config: DecoderConfig, case: Case) -> None:
        if self.method == "generation":
            check_room(config, case.prompt, self.length)

    def run(self, study: Study, edits: Sequence[ForAnyPrompt]) -> xr.Dataset:
        conditions: Conditions = UNEDITED
        if is_edited := bool(edits or self.contrast):
            conditions = {**conditions, "edited_": replace(self.contrast or Condition(), edits=partial(_edits, edits))}
        drawn = (_random_like(own, self.draws, study.seed) for own in _only_saved(edits, self.contrast) or ())
        controls = {
            f"random_{draw}_": Condition(partial(_edits, own)) for draw, own in enumerate(zip(*drawn, strict=True))
        }
        conditions = {**conditions, **controls}
        if self.method == "likelihood":
            replies = likeliest_replies(study, conditions)
            _note_unlikely(replies)
        else:
            replies = generated_replies(study, conditions, self.length, self.batch_size, self.sampling)
            if self.has_choices:
                self._note_unchosen(replies)
            else:
                self._note_unfit(replies)
        graded = self._graded(replies, list(conditions))
        graded = graded.assign_coords(group=("example", study.groups))
        figures = partial(self._figures, is_edited, list(controls), study.seed)
        result = figures(graded)
        notes = result.attrs["notes"]
        if self.splits is not None:
            parts = by_split(graded, self.splits, figures)
            result, notes = result.merge(parts), [*notes, *parts.attrs["notes"]]
        shown = [prefix + name for prefix in ("", "edited_") for name in ("answer", "score", "mentions", "invented")]
        result = result.assign({name: graded[name].drop_vars("group") for name in shown if name in graded})
        if edits:
            result.edited_answer.attrs["description"] = describe_edits(edits)
        result = with_columns(result, self.rows).assign_attrs(method=self.method, notes=[])
        return noted(result, *notes, *self._how_replied())

    @cached_property
    def _choices(self) -> list[str]:
        """In the order in which they were given, or else with yes first."""
        listed = list(dict.fromkeys(own for row in self.rows for own in row.choices or sorted(row.candidates)))
        if not self.rows[0].choices:
            listed.sort(key=lambda choice: normalised(choice) != "yes")
        return listed if self.has_choices and len(listed) <= _MOST_RATES else []

    def _graded(self, replies: xr.Dataset, prefixes: list[str]) -> xr.Dataset:
        """Each condition's `answer` and `score`; for captions, the score is 1 if it invents something."""
        columns: dict[str, Any] = {"truth": [row.answer or "" for row in self.rows]}
        for prefix in prefixes:
            columns[f"{prefix}answer"] = texts = replies[f"{prefix}answer"].values.tolist()
            pairs = list(zip(texts, self.rows, strict=True))
            if self.chair is not None:
                mentions, invented = np.transpose([self.chair.count(*pair) for pair in pairs])
                columns |= {
                    f"{prefix}mentions": mentions,
                    f"{prefix}invented": invented,
                    f"{prefix}score": 1.0 * (invented > 0),
                }
            elif self.has_choices:
                chosen = columns[f"{prefix}chosen"] = self._chosen(texts)
                columns[f"{prefix}score"] = [
                    float(own == row.answer) for own, row in zip(chosen, self.rows, strict=True)
                ]
            else:
                columns[f"{prefix}score"] = [answer_score(*pair) for pair in pairs]
        return xr.Dataset(
            {name: ("example", own) for name, own in columns.items()}, {"example": replies.example.values}
        )

    def _chosen(self, texts: list[str]) -> list[str]:
        """The choice that each reply makes, or "" if it makes none."""
        if self.method == "likelihood":
            return texts
        return [named_choice(text, row.candidates) for text, row in zip(texts, self.rows, strict=True)]

    def _figures(self, is_edited: bool, controls: list[str], seed: int, graded: xr.Dataset) -> xr.Dataset:
        groups, main = graded.group.values, "accuracy" if self.chair is None else "chair_s"
        result = xr.Dataset({"examples": len(groups), "groups": len(set(groups))})

        def add(name: str, found: Sequence[Any] | np.ndarray, caption: str, dims: tuple[str, ...] = ()) -> None:
            result[name] = dims, found[0], {"long_name": caption} | ({"signed": 0} if dims else {})
            for ending, values in zip(("low", "high", "p"), found[1:], strict=False):
                result[f"{name}_{ending}"] = dims, values

        def of_counts(name: str, caption: str, top: np.ndarray, bottom: np.ndarray) -> None:
            def ratio(rows: np.ndarray) -> list[float]:
                return [top[rows].sum() / total if (total := bottom[rows].sum()) else np.nan]

            add(name, statistic_interval(ratio, groups, seed, RATE)[:, 0], caption)

        with gathering():  # rare events are what `limits` is for
            for prefix in ("", "edited_")[: 1 + is_edited]:
                word = prefix.replace("_", " ")
                add(
                    prefix + main,
                    summarise(graded[f"{prefix}score"].values, groups, seed, limits=RATE)[:3],
                    word + _CAPTIONS[main],
                )
                if self.chair is not None:
                    counts = (graded[prefix + name].values for name in ("invented", "mentions"))
                    of_counts(f"{prefix}chair_i", word + _CAPTIONS["chair_i"], *counts)
                if self._choices:
                    said = graded[f"{prefix}chosen"].values
                    shares = summarise(said[:, None] == np.array(self._choices), groups, seed, limits=RATE)
                    add(f"{prefix}rates", shares[:3], f"{word}share of each choice", ("choice",))
                if len(self._choices) == 2:
                    positive = self._choices[0]
                    claimed, true = 1 * (said == positive), 1 * (graded.truth.values == positive)
                    if true.min() == true.max():  # as in a split by label, where the rates say all that can be said
                        claimed = true = 0 * true
                    of_counts(f"{prefix}precision", f"{word}precision of {positive}", claimed * true, claimed)
                    of_counts(f"{prefix}recall", f"{word}recall of {positive}", claimed * true, true)
                    of_counts(f"{prefix}f1", f"{word}F1 of {positive}", 2 * claimed * true, claimed + true)
            paired: Callable[..., Any] = partial(summarise, groups=groups, seed=seed, limits=CHANGE_OF_RATE)
            if is_edited:
                add("change", paired((graded.edited_score - graded.score).values)[:4], f"change in {main}")
            if controls:
                random = np.mean([graded[f"{prefix}score"].values for prefix in controls], 0)
                add("random_change", paired(random - graded.score.values)[:3], f"change in {main} under random edits")
                add(
                    "advantage",
                    paired(graded.edited_score.values - random)[:4],
                    "the edit's change less the random ones'",
                )
        notes = [_verdict(result, main)] if is_edited else []
        coords = {"choice": self._choices} if self._choices else {}
        return result.assign_coords(coords).assign_attrs(notes=[*notes, *caveats(len(set(groups)))])

    def _note_unfit(self, replies: xr.Dataset) -> None:
        texts, total = replies.answer.values.tolist(), len(self.rows)
        if cut := int(replies.truncated.sum()):
            note(f"{cut} of {total} replies were cut off at {self.length} tokens. --max-new-tokens allows more.")
        wordy = [
            text
            for text, row in zip(texts, self.rows, strict=True)
            if self.chair is None
            and not answer_score(text, row)
            and f" {normalised(row.answer or '')} " in f" {normalised(text)} "
        ]
        if wordy:
            note(
                f"{len(wordy)} of {total} replies hold the answer among other words, as {wordy[0][:60]!r} does, "
                "and count as wrong. Ask for a single word or phrase (--suffix), or give --choices."
            )

    def _how_replied(self) -> Iterator[str]:
        if not self.sampling.is_greedy:
            yield f"{self.sampling} drew one reply to each example."
        if self.has_choices and self.method == "generation":
            yield "The replies were generated, not scored by likelihood. Each counts as the choice that it begins with."

    def _note_unchosen(self, replies: xr.Dataset) -> None:
        for prefix in (own for own in ("", "edited_") if f"{own}answer" in replies):
            texts = replies[f"{prefix}answer"].values.tolist()
            if others := [text for text, choice in zip(texts, self._chosen(texts), strict=True) if not choice]:
                note(
                    f"{len(others)} of {len(texts)} {prefix.replace('_', ' ')}replies begin with no choice, as "
                    f"{others[0][:60]!r} does, and count as wrong. Say how to answer (--suffix)."
                )


def _note_unlikely(replies: xr.Dataset) -> None:
    if len(tokens := replies.top_token.values[replies.held.values < LEAST_PROBABILITY]):
        said = max(sorted(set(tokens)), key=tokens.tolist().count)
        note(
            f"In {len(tokens)} of {replies.sizes['example']} examples, the choices hold almost none of the model's "
            f"probability, and its own likeliest token is most often {str(said)!r}. Write the choices as the "
            "model would, or say how to answer (--suffix)."
        )


def _verdict(result: xr.Dataset, measure: str) -> str:
    start = f"The edit changes {measure} by {float(result.change):+.3f}"
    if "advantage" not in result:
        return f"{start}. No random edit was drawn to compare it with."
    start += f", and random edits of its size by {float(result.random_change):+.3f}."
    if result.change_p.isnull():
        return f"{start} There are too few groups to tell whether that is chance."
    is_beyond = result.change_p <= ALPHA and result.advantage_p <= ALPHA and result.change * result.advantage > 0
    return f"{start} That {'goes' if is_beyond else 'is not shown to go'} beyond both chance and these controls."


def _listed(edits: object) -> list[Any]:
    listed = list(edits) if isinstance(edits, Iterable) else [] if edits is None else [edits]
    if not all(isinstance(own, Saved | Edit) or callable(own) for own in listed):
        raise InputError(
            "An edit for a whole dataset is a jp.HeadSet, a jp.Direction, an edit that fits any prompt, or a function "
            "from a prompt to its edits."
        )
    return listed


def _contrast(against: object, logits: LogitsFunction) -> Condition:
    if against is None:
        return Condition(logits=logits)
    second, edits = against if isinstance(against, tuple | list) and len(against) == 2 else (against, ())
    if not callable(second):
        raise InputError(
            "For a whole dataset, `against` is a function from a jp.Case to its second prompt, as in "
            "lambda case: processor(case.example.prompt), or a pair of such a function and that prompt's edits."
        )
    return Condition(against=second, against_edits=partial(_edits, _listed(edits)), logits=logits)


def _only_saved(edits: Sequence[ForAnyPrompt], contrast: Condition | None) -> list[Saved] | None:
    """The edited condition as head sets and directions, or None if there is more to it."""
    saved = [own for own in edits if isinstance(own, Saved)]
    return saved if len(saved) == len(edits) and contrast is None else None


def _edits(edits: Sequence[ForAnyPrompt], prompt: Prompt) -> Edits:
    return [
        own.edit(prompt) if isinstance(own, Saved) else own if isinstance(own, Edit) else own(prompt) for own in edits
    ]


def _random_like(saved: Saved, draws: int, seed: int) -> list[Saved]:
    if isinstance(saved, HeadSet):
        return [
            replace(saved, heads=own.tolist())
            for own in control_sets(saved.model, np.array(saved.heads), draws, seed)[0]
        ]
    return [replace(saved, vector=own[0]) for own in control_directions(saved.vector[None], draws, seed)[0]]


def _identity(saved: Saved) -> dict[str, Any]:
    fields = {name: value for name, value in vars(saved).items() if name not in ("model", "name")}
    return fields | ({"vector": digest(saved.vector.tobytes())[:16]} if isinstance(saved, Direction) else {})
