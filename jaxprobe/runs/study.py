"""Running anything over a dataset: resumable, with pictures shared and prompts prepared ahead."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, Self

import jax
import numpy as np
import xarray as xr
from jaxtyping import Int

from jaxprobe.devices.mesh import MeshShape
from jaxprobe.engine.prefix import PrefixCache
from jaxprobe.errors import InputError
from jaxprobe.model.fingerprints import weights_fingerprint
from jaxprobe.model.model import Model, Params
from jaxprobe.prompts.processor import Processor
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.runs.cases import (
    Case,
    by_picture,
    describe_examples,
    independent_groups,
    make_case,
    name_of,
    naming,
    note_missing_pictures,
    prefetch,
)
from jaxprobe.runs.examples import Example, Pictured
from jaxprobe.runs.folder import RunFolder
from jaxprobe.runs.outcomes import failures_first
from jaxprobe.runs.reading import Data, as_examples
from jaxprobe.runs.statistics import split_groups
from jaxprobe.runs.summaries import Collector, by_split, cancelling, noted, split_values, summary, with_columns
from jaxprobe.runs.viewing import EXAMPLES_SHOWN, inspected_views, mean_attention, strongest_heads, thumbnails_of
from jaxprobe.runs.views import View
from jaxprobe.sweeps.doubts import UNMOVED
from jaxprobe.sweeps.pending import Adviser, Options, resolve
from jaxprobe.sweeps.sweep import as_dataset
from jaxprobe.util.arrays import as_array
from jaxprobe.util.notes import Gathered, Tally, gathered, gathering, note_all, warn
from jaxprobe.util.progress import progress_bar
from jaxprobe.util.text import counted, short_repr

_MEAN_CHUNK = 16  # examples whose activations are summed into one stored chunk
_FEW_ANSWERS = 10  # up to which a result is checked for effects that cancel between answers
_NOTES = "doubts"  # the attribute under which an example's chunk keeps its notes

Indices = Iterable[int] | None


class Study:
    """Runs an experiment over a dataset, and keeps each example's result so that a stopped run resumes.

    With `out`, use it in a `with` block, which makes this process the folder's only writer. The folder is tied to the
    weights, the processor, the examples, `seed` and `settings`, and refuses a run in which any of them differs. It
    cannot see into your functions, so put in `settings` whatever decides their results.

    Args:
        model: The model, from `load`.
        params: Its weights.
        processor: Its processor.
        data: A data file, an iterable of dicts, or a list of `Example`. `jp.read_examples` has more options.
        out: The run folder, on a disk or at a `gs://` URL. Without it, nothing is stored.
        name: What the manifest and the report call this run.
        settings: Your own choices, as JSON values. They become part of the run's identity.
        seed: The seed of `split`, and of the resampling in `summarise`.
        progress: Whether to show progress bars. By default they appear only on a terminal.

    Attributes:
        examples: The examples, in the order of the data.
        cache: The `PrefixCache` through which examples about one picture share its encoding.

    Example:
        ```python
        def knockout(case):
            return jp.sweep_knockout(model, params, case.prompt, **case.options)

        with jp.Study(model, params, processor, "examples.jsonl", "runs/knockout") as study:
            effects = study.sweep("knockouts", knockout)
            result = study.finish(study.summarise(effects))
        print(result.effect.values)
        ```
    """

    def __init__(
        self,
        model: Model,
        params: Params,
        processor: Processor,
        data: Data | Iterable[Example],
        out: str | os.PathLike[str] | None = None,
        *,
        name: str = "study",
        settings: Mapping[str, Any] | None = None,
        seed: int = 0,
        progress: bool | None = None,
    ) -> None:
        self.model, self.params, self.processor, self.seed = model, params, processor, seed
        self.examples = as_examples(data)
        if not self.examples or len({example.id for example in self.examples}) < len(self.examples):
            raise InputError("A study needs examples, each with an id of its own.")
        self.cache = PrefixCache()
        self._out, self._name, self._settings, self.progress = out, name, settings or {}, progress
        self._run: RunFolder | None = None
        self._stack = ExitStack()
        self._noise_floor: xr.Variable | None = None
        with gathering() as self._notes:
            if model.network.vision is not None:
                note_missing_pictures(self.examples)
        note_all(self._notes)

    @cached_property
    def groups(self) -> list[int]:
        # Each example's group. Equal inputs are no independent evidence, whatever their rows say.
        groups = independent_groups(self.examples)
        if (joined := len(set(groups))) < (given := len({example.group for example in self.examples})):
            self._note(
                {"equal inputs": f"Some examples have the same input, so their {given} groups count as {joined}."}
            )
        return groups

    def __enter__(self) -> Self:
        if self._out is not None:
            identity = early_identity(self.examples, self._settings, self.seed) | {
                "processor": self.processor.fingerprint,
                "weights": weights_fingerprint(self.params),
                "dtype": jax.tree.leaves(self.params)[0].dtype.name,
            }
            options = {name: value for name, value in vars(self.processor.options).items() if value is not None}
            info = {"model": self.model.name, "revision": self.model.revision, "device": jax.devices()[0].device_kind}
            info["mesh"] = str(MeshShape.of(self.model.mesh))
            claim = RunFolder.claim(self._out, self._name, {"preprocessing": options} | identity, info)
            self._run = self._stack.enter_context(claim)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._run = None
        self._stack.__exit__(*exception)

    # Not public: the commands and the studies use it to prepare one example.
    def case(self, index: int) -> Case:
        with naming(self.examples[index]), gathering() as doubts:
            case = make_case(self.processor, self.examples, index)
        for sentence in doubts.values():  # only as warnings: a command has counted these over all its rows
            warn(sentence)
        return replace(
            case, options=Options(cache=self.cache, progress=self.progress if len(self.examples) == 1 else False)
        )

    def remember(self, name: str, compute: Callable[[], xr.Dataset]) -> xr.Dataset:
        """Computes a result once, and reads it from the run folder from then on.

        Args:
            name: What the result is stored under. Each step of a study needs a name of its own.
            compute: Returns the result, as real numbers or text. It is called only if nothing is stored yet.

        Returns:
            The result.

        Example:
            ```python
            with jp.Study(model, params, processor, "examples.jsonl", "runs/remember") as study:
                lens = study.remember("lens", lambda: jp.logit_lens(model, params, prompt))
            ```
        """
        return compute() if self._folder is None else self._folder.remember(name, compute)

    def map(self, name: str, function: Callable[[Case], Any], indices: Indices = None) -> xr.Dataset:
        """Calls a function on each example. Each result is stored as soon as it is known.

        Args:
            name: What the results are stored under. Each step of a study needs a name of its own.
            function: Takes a `Case`, and returns labelled arrays, a number, an array, or a dict of those. Their
                shapes must be the same for every example. A value without a name is called `effect`.
            indices: The positions of the examples to use, such as one half of `split`. The default is all of them.

        Returns:
            The results, stacked along the dimension `example`.

        Example:
            ```python
            study = jp.Study(model, params, processor, "examples.jsonl")
            effects = study.map("direct effects", lambda case: jp.direct_effects(model, params, case.prompt))
            ```
        """
        return self._each(name, function, self._chosen(indices), Options())

    def sweep(self, name: str, function: Callable[[Case], Any], indices: Indices = None) -> xr.Dataset:
        """Runs a sweep on each example, with the sweeps of several examples batched together.

        This is faster than `map`, and gives the same results and the same stored chunks.

        Args:
            name: What the results are stored under. Each step of a study needs a name of its own.
            function: Takes a `Case`, passes `**case.options` to a sweep, and returns what the sweep returns. It must
                not look at that value, which has not been computed yet.
            indices: The positions of the examples to use, such as one half of `split`. The default is all of them.

        Returns:
            The results, stacked along the dimension `example`.

        Example:
            ```python
            study = jp.Study(model, params, processor, "examples.jsonl")
            effects = study.sweep("heads", lambda case: jp.sweep_heads(model, params, case.prompt, **case.options))
            ```
        """
        return self._each(name, function, self._chosen(indices), Options(_deferred=len(self.examples) > 1))

    def mean(self, name: str, function: Callable[[Case], np.ndarray], indices: Indices = None) -> np.ndarray:
        """Averages an array over examples, such as activations, without storing each example's.

        Args:
            name: What the partial sums are stored under. Each step of a study needs a name of its own.
            function: Takes a `Case`, and returns an array that has the same shape for every example.
            indices: The positions of the examples to use, such as one half of `split`. The default is all of them.

        Returns:
            The mean, in float32.

        Example:
            ```python
            study = jp.Study(model, params, processor, "examples.jsonl")
            means = study.mean("head outputs", lambda case: jp.mean_activations(model, params, case.prompt, "z"))
            ```
        """

        def add_up(cases: list[Case]) -> xr.Dataset:
            total = np.zeros((), np.float64)
            for case in self.prefetched(cases):
                with naming(case.example):
                    total = total + function(case)
            return xr.DataArray(total.astype(np.float32)).to_dataset(name="sum")

        chosen = self._chosen(indices)
        sums = (chunk["sum"].values.astype(np.float64) for _, chunk in self.chunks(name, add_up, _MEAN_CHUNK, chosen))
        return np.asarray(sum(sums) / len(chosen), np.float32)

    def chunks(
        self, name: str, compute: Callable[[list[Case]], xr.Dataset], size: int, indices: Indices = None
    ) -> Iterator[tuple[list[int], xr.Dataset]]:
        """Calls a function on several examples at a time, for work that is batched, such as generation.

        Args:
            name: What the results are stored under. Each step of a study needs a name of its own.
            compute: Takes a list of `Case`, and returns their result. It is not called for a chunk that is stored.
            size: The most examples in a chunk. Examples about one picture follow each other.
            indices: The positions of the examples to use, such as one half of `split`. The default is all of them.

        Returns:
            An iterator over the positions of each chunk's examples, and its result.

        Example:
            ```python
            import xarray as xr

            def lengths(cases):
                return xr.Dataset({"tokens": ("example", [len(case.prompt.pieces) for case in cases])})

            study = jp.Study(model, params, processor, "examples.jsonl")
            for indices, result in study.chunks("lengths", lengths, 2):
                print(indices, result.tokens.values)
            ```
        """
        order = by_picture(self.examples, self._chosen(indices))
        chunks = [order[first : first + size] for first in range(0, len(order), size)]
        names = [chunk_name(name, chunk) for chunk in chunks]
        missing = [self._folder is None or not self._folder.has(own) for own in names]
        cases = prefetch(
            self.case, (index for chunk, todo in zip(chunks, missing, strict=True) if todo for index in chunk)
        )
        with progress_bar(name.capitalize(), self.progress if len(self.examples) > 1 else False) as advance:
            for done, (chunk, own, todo) in enumerate(zip(chunks, names, missing, strict=True), 1):
                yield chunk, self.remember(own, partial(compute, [next(cases) for _ in chunk if todo]))
                advance(done, len(chunks))

    def split(self) -> tuple[Int[np.ndarray, " selection"], Int[np.ndarray, " held_out"]]:
        """Splits the examples at random, so that what is chosen on one half can be scored on the other.

        Returns:
            The positions of the examples to choose on, and of the held-out ones. No group is in both.

        Example:
            ```python
            selection, held_out = jp.Study(model, params, processor, "examples.jsonl").split()
            ```
        """
        selection, _ = split_groups(self.groups, self.seed)
        drawn = xr.Dataset({"selected": ("example", np.isin(np.arange(len(self.examples)), selection))})
        selected = self.remember("split", lambda: drawn).selected.values
        return np.flatnonzero(selected), np.flatnonzero(~selected)

    def summarise(self, per_example: xr.Dataset, *, split_by: str | None = None) -> xr.Dataset:
        """Averages over examples, with intervals clustered by group and tests corrected for the number of cells.

        Args:
            per_example: A result of `map` or `sweep`.
            split_by: A column of the data. The same figures are then also given for each of its values, as
                `split_effect` and so on, along the dimension `split`.

        Returns:
            Each variable's mean with its 95% interval, which for `effect` is `low` and `high`. With too few groups the
            intervals are NaN, and `attrs["notes"]` says so. The question, the truth and the data's other columns are
            coordinates along `example`.

        Example:
            ```python
            study = jp.Study(model, params, processor, "examples.jsonl")
            effects = study.map("direct effects", lambda case: jp.direct_effects(model, params, case.prompt))
            print(study.summarise(effects).effect.values)
            ```
        """
        group_of = dict(zip((example.id for example in self.examples), self.groups, strict=True))

        def summarised(own: xr.Dataset) -> xr.Dataset:
            return summary(own, [group_of[name] for name in own.example.values], self.seed)

        result = summarised(per_example)
        if split_by is not None:
            parts = by_split(per_example, split_values(self.examples, split_by), summarised)
            result = noted(result.merge(parts), *parts.attrs["notes"])
        if "effect" in per_example and (split_by or len({own.answer for own in self.examples}) <= _FEW_ANSWERS):
            column = split_by or "answer"
            result = noted(result, *cancelling(per_example.effect, split_values(self.examples, column), column))
        return with_columns(result, self.examples)

    def finish(self, result: xr.Dataset, views: Sequence[View] = ()) -> xr.Dataset:
        """Stores the result and marks the run as complete, so that `open_run` and `write_report` can read it.

        Args:
            result: The labelled arrays to keep, usually from `summarise`.
            views: Pictures of examples for the report. Only jaxprobe's own commands pass these.

        Returns:
            The result, with `noise_floor` added if a sweep in bfloat16 measured one.

        Example:
            ```python
            with jp.Study(model, params, processor, "examples.jsonl", "runs/finish") as study:
                effects = study.map("direct effects", lambda case: jp.direct_effects(model, params, case.prompt))
                study.finish(study.summarise(effects))
            ```
        """
        if notes := self._notes | gathered():
            result = noted(result, *notes.values())
        if self._noise_floor is not None:
            note = f"bfloat16 rounding moved a few cells of one example by up to {float(self._noise_floor):.2g}."
            if "effect" in result and np.abs(result.effect).max() <= self._noise_floor:
                note += " No effect is larger than that, so none is shown to be more than rounding."
            result = noted(result.assign(noise_floor=self._noise_floor), note)
        if self._folder is not None:
            heads, config = strongest_heads(result), self.model.config
            fit = all(0 <= layer < config.layers and 0 <= head < config.heads for layer, head in heads)
            if not views and heads and fit and "description" in result.effect.attrs:  # a sweep of this model's heads
                views = self.views(result)
            self._folder.finish(result, views, thumbnails_of(self._pictures(result)))
        return result

    # Not public: the first few examples as the model got them, with what the result's strongest heads do there.
    def views(self, result: xr.Dataset) -> list[View]:
        prompts: dict[str, Prompt] = {}
        overlays = {}
        for case in map(self.case, range(min(EXAMPLES_SHOWN, len(self.examples)))):
            label = f"Example {case.example.id}" if case.example.id else "The prompt"
            prompts |= {label: case.prompt} | ({} if case.corrupt is None else {f"{label}, corrupt": case.corrupt})
            overlays[label] = mean_attention(self.model, self.params, case.prompt, self.cache)
        views = inspected_views(self.model, self.params, prompts, strongest_heads(result), self.cache)
        return [replace(view, overlays=overlays.get(view.label, {})) for view in views]

    def _pictures(self, result: xr.Dataset) -> dict[str, Pictured]:
        """By the example's id, in the order in which they earn a thumbnail."""
        if "example" not in result.dims:
            return {}
        images: dict[str, Pictured] = {example.id: example.image for example in self.examples if example.image}
        ids = result.example.values[failures_first(result)].tolist()
        return {name: images[name] for name in ids if name in images} | images

    def _each(self, name: str, function: Callable[[Case], Any], chosen: list[int], options: Options) -> xr.Dataset:
        rows = {index: row for row, index in enumerate(chosen)}
        collector = Collector([self.examples[index].id for index in chosen])
        order = by_picture(self.examples, chosen)
        missing = [index for index in order if self._folder is None or not self._folder.has(f"{name} {index}")]

        noted_early: dict[int, Gathered] = {}
        tally = Tally("examples")

        def started() -> Iterator[tuple[int, Any]]:
            for case in self.prefetched(prefetch(self.case, missing)):
                own = case.options | options | Options(noise_floor=case.index == chosen[0])
                with naming(case.example), gathering() as noted_early[case.index]:
                    found = function(replace(case, options=own))
                yield case.index, found

        finished = set(order).difference(missing)
        stored = ((index, None) for index in order if index in finished)
        shown, adviser = self.progress if len(self.examples) > 1 else False, Adviser()
        with progress_bar(name.capitalize(), shown, adviser) as advance:
            for done, (index, compute) in enumerate(
                chain(stored, resolve(adviser.watching(started()), len(chosen))), 1
            ):
                result = self._kept(f"{name} {index}", index, compute, noted_early.pop(index, {}))
                if _NOTES in result.attrs:  # the first release stored none
                    tally.add(index, name_of(self.examples[index]), result.attrs[_NOTES])
                if "noise_floor" in result and self._noise_floor is None:
                    self._noise_floor = result.noise_floor.variable
                with naming(self.examples[index]):
                    collector.add(rows[index], result.drop_vars("noise_floor", errors="ignore"))
                advance(done, len(chosen))
        self._note(tally.sentences(only_if_all=UNMOVED))
        return collector.dataset()

    def _note(self, sentences: Gathered) -> None:
        self._notes = sentences | self._notes
        note_all(sentences)

    def _kept(self, name: str, index: int, compute: Callable[[], Any] | None, notes: Gathered) -> xr.Dataset:
        """An example's result: the stored one if there is nothing to `compute`."""
        if compute is None:
            assert self._folder is not None
            return self._folder.load(name)
        with naming(self.examples[index]), gathering() as later:
            result = _labelled(compute())
        return self.remember(name, lambda: result.assign_attrs({_NOTES: notes | later}))

    def has_begun(self, name: str) -> bool:
        # Whether `map` or `sweep` has stored some example's result under this name.
        folder = self._folder
        return folder is not None and any(folder.has(f"{name} {index}") for index in range(len(self.examples)))

    def prefetched(self, cases: Iterable[Case]) -> Iterator[Case]:
        return self.cache.prefetch(self.model, self.params, cases, lambda case: (case.prompt, case.corrupt))

    @property
    def _folder(self) -> RunFolder | None:
        if self._out is not None and self._run is None:
            raise InputError(f"A study that writes to {self._out} works inside `with jp.Study(...) as study:`.")
        return self._run

    def _chosen(self, indices: Indices) -> list[int]:
        chosen = list(range(len(self.examples))) if indices is None else list(dict.fromkeys(map(int, indices)))
        if not chosen or not all(0 <= index < len(self.examples) for index in chosen):
            raise InputError(f"Choose one or more examples by their indices, 0 to {len(self.examples) - 1}.")
        return chosen

    def __repr__(self) -> str:
        out = None if self._out is None else os.fspath(self._out)
        return short_repr(
            self, repr(self._name), counted(len(self.examples), "example"), model=self.model.name, out=out
        )


def chunk_name(name: str, indices: Iterable[int]) -> str:
    return f"{name} {' '.join(map(str, indices))}"


def _labelled(result: Any) -> xr.Dataset:
    if isinstance(result, xr.DataArray | xr.Dataset):
        return as_dataset(result)
    variables = {}
    for name, value in (result if isinstance(result, Mapping) else {"effect": result}).items():
        if isinstance(value, xr.DataArray):
            variables[str(name)] = value.reset_coords(drop=True)
            continue
        try:
            array = np.asarray(as_array(value))
        except (TypeError, ValueError):  # ragged
            array = np.asarray(None)
        if array.dtype.kind not in "biufU" and array.dtype.name != "bfloat16":
            raise InputError(f"The function returned {str(value)[:60]}. Return numbers or text, or a dict of them.")
        array = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
        variables[str(name)] = xr.DataArray(array, dims=[f"{name}_axis_{axis}" for axis in range(array.ndim)])
    return xr.Dataset(variables)


def early_identity(examples: Sequence[Example], settings: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """The part of a run's identity that is known before a model loads."""
    return {"settings": dict(settings), "seed": seed, "examples": describe_examples(examples)}
