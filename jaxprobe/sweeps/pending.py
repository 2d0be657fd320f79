"""Sweeps that are ready for the engine, and running them over one prompt or many."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypedDict, TypeVar

import numpy as np
import xarray as xr

from jaxprobe.engine.context import Context
from jaxprobe.engine.prefix import PrefixCache
from jaxprobe.engine.run import Engine, run_alone
from jaxprobe.engine.schedule import Job
from jaxprobe.engine.tower import TowerJob
from jaxprobe.engine.variants import Measured
from jaxprobe.errors import InputError, located
from jaxprobe.interventions.edits import Edit, Edits, as_edits
from jaxprobe.model.model import Model, Params
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.sweeps.descriptions import with_attributes
from jaxprobe.sweeps.doubts import has_answers
from jaxprobe.util.notes import Gathered, Tally, gathering, note_all
from jaxprobe.util.progress import duration, progress_bar

Fixed = Edits | Callable[[Prompt], Edits]
Prompts = Prompt | Sequence[Prompt]
Name = TypeVar("Name")
ESTIMATE_ONLY = "none"
_LONG = 60  # seconds, from which an exact sweep tells of the screened one


class Options(TypedDict, total=False):
    """The keywords that every sweep takes. `jp.sweep` describes them."""

    fixed: Fixed
    cache: PrefixCache | None
    progress: bool | None
    noise_floor: bool
    _deferred: bool  # return the sweep pending, for a study to run beside other examples'
    _cells: Any  # of a screened sweep of many examples: first `ESTIMATE_ONLY`, and then the only cells to measure


@dataclass(frozen=True)
class Pending:
    """One prompt's sweep: the engine's job, and the function that turns its numbers into a result."""

    job: Job | TowerJob
    finish: Callable[[Measured], Any]
    screened_share: Callable[[], float] | None = None  # of its time, that the method screened would take

    def advice(self, seconds: float) -> str | None:
        """For work on such sweeps that is expected to take so long."""
        if self.screened_share is None or seconds < _LONG or (share := self.screened_share()) > 0.5:
            return None
        exact, screened = duration(seconds), duration(share * seconds)
        return f"This exact sweep takes about {exact}. The method screened would take about {screened}."

    def then(self, function: Callable[[Any], Any]) -> "Pending":
        return replace(self, finish=lambda measured: function(self.finish(measured)))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"This sweep has not run yet, so it has no {name}. Return it as it is, or use study.map.")


def then(sweep: Any, function: Callable[[Any], Any]) -> Any:
    """`function` of a sweep's result: now, or when it has run."""
    return sweep.then(function) if isinstance(sweep, Pending) else function(sweep)


def over_prompts(
    model: Model, params: Params, start: Callable[..., Any], options: Options, prompts: Prompts, *others: Any
) -> Any:
    """A sweep's result for one prompt, or along `example` for a list of them.

    `start(context, *others)` returns one prompt's result, which may be pending. Beside a list of prompts, each of
    `others` is a list of the same length, or one value for all.
    """
    if unexpected := set(options) - set(Options.__annotations__):
        raise TypeError(f"Unexpected keyword argument {unexpected.pop()!r}.")

    def begin(prompt: Prompt, options: Options, *others: Any) -> Any:
        context = Context(
            model,
            params,
            prompt,
            fixed_edits(options.get("fixed"), prompt),
            options.get("cache"),
            progress=options.get("progress"),
            noise_floor=options.get("noise_floor", False),
            cells=options.get("_cells"),
            checks_answers=has_answers(prompt),
        )
        found = start(context, *others)
        return then(found, partial(with_attributes, fixed_edits=len(context.fixed))) if context.fixed else found

    if not isinstance(prompts, list | tuple):
        prompt = check_single(prompts)
        if any(isinstance(own, list | tuple) and len(own) > 0 and isinstance(own[0], Prompt) for own in others):
            raise InputError("A list of other prompts needs a list of prompts to sweep, with one for each.")
        found = begin(prompt, options, *others)
        if not isinstance(found, Pending) or options.get("_deferred"):
            return found
        return run_now(found, options.get("progress"))

    columns = [own if isinstance(own, list | tuple) else [own] * len(prompts) for own in (prompts, *others)]
    if not prompts or any(len(own) != len(prompts) for own in columns):
        sizes = " and ".join(str(len(own)) for own in columns)
        raise InputError(f"The lists of prompts have {sizes} entries. Give one or more, and equally many in each.")
    for prompt in prompts:
        check_single(prompt)
    cache = options.get("cache") or PrefixCache()

    noted: dict[int, Gathered] = {}
    tally = Tally("prompts")

    def started() -> Iterator[tuple[int, Any]]:
        rows = zip(itertools.count(), *columns)
        for index, prompt, *rest in cache.prefetch(model, params, rows, _prompts_among):
            own = Options(cache=cache, progress=False, noise_floor=options.get("noise_floor", False) and index == 0)
            with located(f"Prompt {index}: "), gathering() as noted[index]:
                found = begin(prompt, options | own, *rest)
            yield index, found

    results: dict[int, Any] = {}
    with progress_bar("Sweeping", options.get("progress"), adviser := Adviser()) as advance:
        for index, result in resolve(adviser.watching(started()), len(prompts)):
            with located(f"Prompt {index}: "), gathering() as at_the_end:
                results[index] = result()
                if _form(results[index]) != _form(results[first := next(iter(results))]):
                    raise InputError(f"its result differs in form from prompt {first}'s. Sweep them apart.")
            tally.add(index, f"prompt {index}", noted.pop(index) | at_the_end)
            advance(len(results), len(prompts))
    note_all(tally.sentences())
    return _along_examples([results[index] for index in range(len(prompts))])


def run_now(sweep: Pending, progress: bool | None) -> Any:
    with progress_bar("Sweeping", progress, sweep.advice) as advance:
        return sweep.finish(run_alone(sweep.job, advance))


class Adviser:
    """Passes named sweeps on, and gives the advice of the latest."""

    _latest: Pending | None = None

    def watching(self, sweeps: Iterable[tuple[Name, Any]]) -> Iterator[tuple[Name, Any]]:
        for name, sweep in sweeps:
            self._latest = sweep if isinstance(sweep, Pending) else None
            yield name, sweep

    def __call__(self, seconds: float) -> str | None:
        return None if self._latest is None else self._latest.advice(seconds)


def resolve(sweeps: Iterable[tuple[Name, Any]], examples: int) -> Iterator[tuple[Name, Callable[[], Any]]]:
    """Each name with a function that gives its result, in the order in which they become known."""
    engine = Engine[tuple[Name, Pending]](examples)

    def finishing(done: Iterable[tuple[tuple[Name, Pending], Measured]]) -> Iterator[tuple[Name, Callable[[], Any]]]:
        return ((name, partial(pending.finish, measured)) for (name, pending), measured in done)

    for name, sweep in sweeps:
        if isinstance(sweep, Pending):
            yield from finishing(engine.submit((name, sweep), sweep.job))
        else:
            yield name, lambda known=sweep: known  # type: ignore[misc]
    yield from finishing(engine.finish())


def fixed_edits(fixed: Fixed, prompt: Prompt) -> tuple[Edit, ...]:
    return as_edits(fixed(prompt) if callable(fixed) else fixed)


def check_single(prompt: object) -> Prompt:
    if not isinstance(prompt, Prompt):
        raise InputError(f"Expected a prompt made by the processor, or a list of them, not {type(prompt).__name__}.")
    if prompt.is_batch:
        raise InputError("This takes one prompt, not a jp.batch. A sweep also takes a plain list of prompts.")
    return prompt


def _prompts_among(values: Iterable[Any]) -> list[Prompt]:
    return [value for value in values if isinstance(value, Prompt)]


def _form(result: Any) -> Any:
    """Equal for results that can be joined. A dimension that has labels may differ in size."""
    sizes = {dim: None if dim in result.coords else size for dim, size in result.sizes.items()}
    return sizes, set(getattr(result, "data_vars", ()))


def _along_examples(results: list[Any]) -> Any:
    """The results joined along `example`. Where examples have different labels, the cells that one lacks are NaN."""
    first, noise = results[0], {}
    if "noise_floor" in first.coords:
        noise, results[0] = {"noise_floor": first.noise_floor.variable}, first.drop_vars("noise_floor")
    varying = [name for name in results[0].coords if name not in first.dims]
    positions = {tuple(own.position.values) for own in results if "position" in own.indexes}
    if len(positions) > 1 and len(set(map(len, positions))) == 1:
        results = [own.drop_vars("position") for own in results]  # numbered by their place in the group
    blanks = {"token": "", "top_token": "", "exact": False}
    joined = xr.concat(results, "example", coords=varying, compat="equals", join="outer", fill_value=blanks)
    if "group" in first.indexes:  # joining sorts labels that differ
        joined = joined.sel(group=list(dict.fromkeys(name for own in results for name in own.group.values)))
    return joined.assign_coords(example=np.arange(len(results)), **noise)
