"""From a dataset's examples to prompts, prepared ahead of the device."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

import numpy as np
import scipy.sparse.csgraph

from jaxprobe.errors import InputError, located
from jaxprobe.prompts.processor import Processor
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.runs.examples import Drawn, Example, Pictured, picture_of
from jaxprobe.sweeps.pending import Options
from jaxprobe.util.files import file_digest
from jaxprobe.util.notes import Gathered, Tally, gathering, note, note_all
from jaxprobe.util.progress import progress_bar
from jaxprobe.util.text import short_repr

_PROBLEMS_SHOWN = 5
_WORKERS = min(8, max(1, (os.cpu_count() or 1) // 2))

Item = TypeVar("Item")
Made = TypeVar("Made")


@dataclass(frozen=True)
class Case:
    """One example of a `Study`, with its prompts prepared. A study passes one to your function for each example.

    Attributes:
        index: The example's position in `study.examples`.
        example: The row of the data.
        prompt: The clean prompt, with the example's answers or its response.
        corrupt: The prompt with the corrupt image, the corrupt text or both, and the same answers. It is None if the
            example has neither.
        options: Keyword arguments to pass on to a sweep, as `**case.options`. They let examples about one picture share
            its encoding.

    Example:
        ```python
        def knockout(case: jp.Case):
            return jp.sweep_knockout(model, params, case.prompt, **case.options)

        effects = jp.Study(model, params, processor, "examples.jsonl").map("knockouts", knockout)
        ```
    """

    index: int
    example: Example
    prompt: Prompt
    corrupt: Prompt | None
    options: Options = field(default_factory=Options)

    def __repr__(self) -> str:
        return short_repr(
            self, index=self.index, id=self.example.id, prompt=self.example.prompt, has_corrupt=self.corrupt is not None
        )


def make_case(processor: Processor, examples: Sequence[Example], index: int) -> Case:
    example = examples[index]

    def prompt(text: str, image: Pictured) -> Prompt:
        return processor(
            text,
            picture_of(image),
            answers=example.candidates,
            response=example.response,
            spans=example.spans,
            extra=example.extra,
            end_turn=example.end_turn,
            special_tokens=example.special_tokens,
        )

    clean, corrupt = prompt(example.prompt, example.image), None
    if example.corrupt_prompt or example.corrupt_image:
        corrupt = prompt(example.corrupt_prompt or example.prompt, example.corrupt_image or example.image)
    return Case(index, example, clean, corrupt)


def by_picture(examples: Sequence[Example], indices: Iterable[int]) -> list[int]:
    """The indices reordered so that examples about one picture follow each other."""
    about_picture = defaultdict(list)
    for index in indices:
        about_picture[examples[index].image].append(int(index))
    return [index for own in about_picture.values() for index in own]


def prefetch(make: Callable[[Item], Made], items: Iterable[Item]) -> Iterator[Made]:
    """`map`, with a few results made in threads while the caller works on the present one."""
    with ThreadPoolExecutor(_WORKERS) as pool:
        pending: deque[Future[Made]] = deque()
        for item in items:
            pending.append(pool.submit(make, item))
            if len(pending) > _WORKERS + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def name_of(example: Example) -> str:
    return f"line {example.line}" if example.line else f"example {example.id}"


def naming(example: Example) -> AbstractContextManager[None]:
    """Puts the example's line, or else its id, before the message of any `InputError`."""
    if example.line:
        return located(f"Line {example.line}: ")
    return located(f"Example {example.id}: " if example.id else "")


def check_cases(
    processor: Processor, examples: Sequence[Example], check: Callable[[Case], object], progress: bool | None
) -> None:
    """Build and `check` every prompt, without weights. What it returns describes the cells, and must agree."""

    noted: dict[int, Gathered] = {}
    tally = Tally("examples")

    def attempt(index: int) -> object:
        try:
            with naming(examples[index]), gathering() as noted[index]:
                return check(make_case(processor, examples, index))
        except InputError as error:
            return error

    order, problems, first = by_picture(examples, range(len(examples))), {}, None
    with progress_bar("Checking rows", progress) as advance:
        for done, (index, outcome) in enumerate(zip(order, prefetch(attempt, order), strict=True), 1):
            if isinstance(outcome, InputError):
                problems[index] = str(outcome)
            elif first is None:
                first = index, outcome
            elif first[1] != outcome:
                problems[index] = (
                    f"The tokens of {name_of(examples[index])} differ in number or layout from those of "
                    f"{name_of(examples[first[0]])}, so they cannot be averaged. "
                    "Choose tokens that all rows have alike."
                )
            tally.add(index, name_of(examples[index]), noted.pop(index))
            advance(done, len(order))
    if problems:
        shown = [problems[index] for index in sorted(problems)[:_PROBLEMS_SHOWN]]
        if len(problems) > len(shown):
            shown.append(f"{len(problems) - len(shown)} more rows have problems.")
        raise InputError("\n".join(shown))
    note_all(tally.sentences())


def group_numbers(examples: Sequence[Example]) -> list[int]:
    """Groups numbered as they appear, since a default group is a path, which may move."""
    numbers: dict[str, int] = {}
    return [numbers.setdefault(example.group, len(numbers)) for example in examples]


def independent_groups(examples: Sequence[Example]) -> list[int]:
    """`group_numbers`, with groups joined that share an input, or that are only named after copies of one picture."""
    numbers, identity = group_numbers(examples), cache(_picture_identity)
    first_with: dict[Any, int] = {}
    links = []
    for example, number in zip(examples, numbers, strict=True):
        picture = str(identity(example.image))
        corrupt = str(identity(example.corrupt_image)), example.corrupt_prompt
        keys: list[Any] = [(picture, example.prompt, example.response, corrupt)]
        keys += [picture] if example.image is not None and example.group == str(example.image) else []
        links += [(number, first_with.setdefault(key, number)) for key in keys]
    graph = scipy.sparse.coo_array((np.ones(len(links)), np.transpose(links)), (max(numbers) + 1,) * 2)
    joined = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    return joined[numbers].tolist()


def note_missing_pictures(examples: Sequence[Example]) -> None:
    """For a model that sees. A study that draws its own pictures leaves some out on purpose."""
    lacking = [example for example in examples if example.image is None]
    if lacking and not any(isinstance(example.image, Drawn) for example in examples):
        which = f"{len(lacking)} of {len(examples)} examples, such as {name_of(lacking[0])}, have"
        note(
            f"{which if len(examples) > 1 else 'The prompt has'} no picture, so the model reads only the text.",
            "no picture",
        )


def describe_examples(examples: Sequence[Example]) -> list[dict[str, Any]]:
    """What the examples contribute to a run's identity: images count by their contents."""
    described, identity = [], cache(_picture_identity)
    for example, group in zip(examples, group_numbers(examples), strict=True):
        fields = {name: value for name, value in vars(example).items() if value and name not in ("line", "references")}
        images = {name: identity(fields[name]) for name in ("image", "corrupt_image") if name in fields}
        described.append(fields | images | {"group": group})
    return described


def _picture_identity(image: Pictured) -> Any:
    if isinstance(image, tuple):
        return list(map(_picture_identity, image))
    if not isinstance(image, os.PathLike):
        return None if image is None else image.key
    try:
        return "sha256:" + file_digest(image)[:24]
    except OSError as error:
        raise InputError(f"Cannot read the image {image}: {error.strerror}. Give the path of a local file.") from error
