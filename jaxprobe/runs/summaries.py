"""From each example's labelled result to means with intervals, for a whole dataset and for its splits."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import xarray as xr

from jaxprobe.errors import InputError
from jaxprobe.prompts.labelled import is_renumbered
from jaxprobe.runs.columns import find_column
from jaxprobe.runs.examples import Example
from jaxprobe.runs.formats import FROM_DATA
from jaxprobe.runs.layouts import as_text
from jaxprobe.runs.statistics import CHANGE_OF_RATE, MIN_GROUPS, RATE, UNBOUNDED, Limits, caveats, summarise, with_error
from jaxprobe.sweeps.effects import OF_ESTIMATES, OF_SELF_CHECK
from jaxprobe.sweeps.selfcheck import top_share
from jaxprobe.util.notes import gathering

SPLIT = "split"  # the dimension, and the first word of each variable that has it
MOST_SPLITS = 100
_OF_THE_EFFECT = ("low", "high", "p_adjusted", "significant")  # these go without a prefix
_TESTED = ("effect", "advantage")  # the variables that are tested against zero
_LIMITS = {"flip": RATE, "kl": (0, np.inf), "accuracy": CHANGE_OF_RATE}  # of each metric's effect
_OWN_FIELDS = ("answer", "versus", "group", "prompt")
# Names that the commands look for in a result, or add to it later. A column of the data must not pass for one.
_RESERVED = (
    *("id", SPLIT, "effect", "baseline", "corrupt", "exact", "noise_floor", "top_token", "heads", "rank", "curve"),
    *("controls", "control", "draw", "set", "k", "advantage", "change", "random_change", "rates", "choice"),
    *(*OF_SELF_CHECK, "estimate", "neuron", "predictor"),
    *("accuracy", "precision", "recall", "f1", "chair_s", "chair_i"),
)
_CORRECTED = (
    "The estimates' means are corrected by cells that were measured at random, and their intervals allow for the "
    "estimates' error."
)
_RENUMBERED = (
    "The tokens lie at different positions in different examples. They are lined up, and numbered from 0, by their "
    "place in the group."
)
_CANCELLING = 0.25  # the most that is left of the weaker side in the pooled mean


class Collector:
    """Stacks results along `example` as they come, holding only their numbers."""

    def __init__(self, ids: Sequence[str]) -> None:
        self._ids = ids
        self._first: xr.Dataset | None = None
        self._rows: dict[str, np.ndarray] = {}

    def add(self, row: int, result: xr.Dataset) -> None:
        if self._first is None:
            self._first = result
            for name, variable in result.data_vars.items():
                dtype = variable.dtype if variable.dtype.kind in "fiub" else object
                self._rows[str(name)] = np.empty((len(self._ids), *variable.shape), dtype)
        # The first release stored screened sweeps without a self-check, and stored results come first.
        first, result = self._first, result.drop_vars(set(OF_SELF_CHECK) - set(self._rows), errors="ignore")
        if dict(result.sizes) != dict(first.sizes):
            raise InputError(f"This result has shape {dict(result.sizes)}, and the first had {dict(first.sizes)}.")
        if set(result.data_vars) != set(first.data_vars):
            raise InputError(f"This result holds {list(result.data_vars)}, and the first held {list(first.data_vars)}.")
        # Labels that differ between examples, such as positions, give way to the place along the axis.
        differing = [name for name in first.coords if not np.array_equal(first[name], result.coords.get(name, ()))]
        self._first = first.drop_vars(differing) if differing else first
        for name, rows in self._rows.items():
            values = result[name].values
            if rows.dtype != object and not np.can_cast(values.dtype, rows.dtype, "same_kind"):  # a 0 came first
                rows = self._rows[name] = rows.astype(
                    np.result_type(rows, values) if values.dtype.kind in "fiub" else object
                )
            rows[row] = values

    def dataset(self) -> xr.Dataset:
        if self._first is None:
            raise InputError("There are no examples to run.")
        first = self._first
        variables = {
            name: (
                ("example", *first[name].dims),
                rows.astype(str) if rows.dtype == object else rows,
                first[name].attrs,
            )
            for name, rows in self._rows.items()
        }
        return xr.Dataset(variables, {**first.coords, "example": list(self._ids)})


def summary(per_example: xr.Dataset, groups: Sequence[int], seed: int) -> xr.Dataset:
    """Each variable's mean under its own name, with its interval and each example's values beside it."""
    result, count = xr.Dataset(coords=per_example.coords), len(set(groups))
    notes = caveats(count)
    notes += [_RENUMBERED] * any(is_renumbered(own, dim) for own in per_example.values() for dim in own.dims)
    correction = error = None
    if "correction" in per_example and count >= MIN_GROUPS:  # without an interval, its noise would only mislead
        is_estimated = ~per_example.exact.values.all(0)
        correction = per_example.correction.values * is_estimated
        error = np.sqrt(per_example.correction_variance.values.sum(0, dtype=float)) / len(groups) * is_estimated
        notes += [_CORRECTED] * bool(is_estimated.any())
    for name, values in per_example.drop_vars([*OF_ESTIMATES, "top_ten_share"], errors="ignore").data_vars.items():
        prefix = "" if name == "effect" else f"{name}_"
        result[f"{prefix}per_example"] = values
        if values.dtype.kind not in "fiub":
            continue
        is_estimate = correction is not None and name in ("effect", "patched")
        with gathering() as doubts:
            corrected = values.values + correction if is_estimate else values.values
            dims, statistics = values.dims[1:], summarise(corrected, groups, seed, limits=_limits(values))
        if is_estimate and error is not None:
            statistics = with_error(statistics, error)
        result[name] = dims, statistics.mean, values.attrs
        parts = ["low", "high"]
        if name in _TESTED or f"{name}_baseline" in per_example:
            parts += ["p_adjusted", "significant"]
            notes += [sentence if name == "effect" else f"For `{name}`: {sentence}" for sentence in doubts.values()]
        for part in parts:
            result[prefix + part] = dims, getattr(statistics, part)
    if error is not None:
        share = top_share(result.effect.values.ravel(), error.ravel())
        result["top_ten_share"] = (), round(share, 2), per_example.top_ten_share.attrs
    result["examples"], result["groups"] = len(groups), count
    return result.assign_attrs(notes=notes)


def _limits(values: xr.DataArray) -> Limits | None:
    if values.name in ("advantage", "patched"):
        return UNBOUNDED
    return values.attrs.get("limits") or _LIMITS.get(values.attrs.get("metric", ""))


def has(dataset: xr.Dataset, name: Hashable, *dims: Hashable) -> bool:
    """Whether it holds values of this name along just these dimensions. A user's own may share only the name."""
    return name in dataset.variables and set(dataset[name].dims) == set(dims) and dataset[name].size > 0


def notes_of(result: xr.Dataset) -> list[str]:
    notes = result.attrs.get("notes", [])
    return [notes] if isinstance(notes, str) else list(notes)


def noted(result: xr.Dataset, *notes: str) -> xr.Dataset:
    """The result with these sentences added to its notes."""
    return result.assign_attrs(notes=list(dict.fromkeys([*notes_of(result), *notes])))


def with_columns(result: xr.Dataset, examples: Sequence[Example]) -> xr.Dataset:
    """With the question, the truth and the file's own columns as coordinates along `example`."""
    by_id = {example.id: example for example in examples}
    chosen = [by_id[name] for name in result.example.values]
    columns: dict[str, list[str | None]] = {
        "question": [own.prompt for own in chosen],
        "truth": [own.answer or own.response for own in chosen],
    }
    if "prompt" in result:
        del columns["question"]
    taken = {*result.variables, *result.dims}
    columns = {name: own for name, own in columns.items() if name not in taken}
    for name in dict.fromkeys(name for own in chosen for name in own.extra):
        values = [as_text(own.extra.get(name)) for own in chosen]
        if values != columns.get(name):
            is_taken = name in {*columns, *taken, *_RESERVED}
            columns[f"column_{name}" if is_taken else name] = values
    return result.assign_coords(
        {name: ("example", _labels(own), {FROM_DATA: 1}) for name, own in columns.items() if any(own)}
    )


def _labels(texts: list[str | None]) -> np.ndarray:
    """JSON can hold half of a Unicode character, and pandas cannot."""
    return np.array([(text or "").encode(errors="replace").decode() for text in texts], object)


def split_values(examples: Sequence[Example], column: str, purpose: str = "split by") -> dict[str, str]:
    """Each example's value in a column, by its id."""
    columns = list(dict.fromkeys(name for example in examples for name in example.extra))
    if (found := find_column(column, [*columns, *_OWN_FIELDS])) is None:
        raise InputError(f"There is no column {column!r} to {purpose}. Choose from: {', '.join([*columns, 'answer'])}.")
    spellings: dict[str, str] = {}
    values = {}
    for example in examples:
        text = (as_text(example.extra.get(found) if found in columns else getattr(example, found)) or "").strip()
        values[example.id] = spellings.setdefault(text.casefold(), text)
    if len(spellings) > MOST_SPLITS:
        raise InputError(
            f"The column {found} has {len(spellings):,} values. {purpose.capitalize()} one with at most {MOST_SPLITS}."
        )
    return values


def by_split(
    per_example: xr.Dataset, values: Mapping[str, str], summarised: Callable[[xr.Dataset], xr.Dataset]
) -> xr.Dataset:
    """`summarised` of each value's examples, along `split`. `effect` becomes `split_effect`, and so on."""
    labels = np.array([values[name] for name in per_example.example.values])
    names = sorted(set(labels.tolist()))
    parts = [summarised(per_example.isel(example=labels == name)) for name in names]
    sizes = dict(zip(names, (int(part.groups) for part in parts), strict=True))
    fewest = min(sizes, key=sizes.__getitem__)
    joined = xr.concat(
        [part.drop_dims("example", errors="ignore") for part in parts],
        SPLIT,
        data_vars="all",
        coords="minimal",
        compat="override",
    )
    joined = joined.rename({name: split_name(str(name)) for name in joined.data_vars})
    for variable in joined.data_vars.values():
        if "long_name" in variable.attrs:
            variable.attrs = variable.attrs | {"long_name": f"{variable.attrs['long_name']}, by split"}
    notes = caveats(sizes[fewest], f"The examples of the split {fewest!r}")
    return joined.assign_coords({SPLIT: names}).drop_attrs(deep=False).assign_attrs(notes=notes)


def split_name(name: str) -> str:
    return f"{SPLIT}_effect_{name}" if name in _OF_THE_EFFECT else f"{SPLIT}_{name}"


def one_split(result: xr.Dataset, value: str) -> xr.Dataset:
    """A split's variables under the names that the pooled ones have."""
    own = result[[name for name, variable in result.data_vars.items() if SPLIT in variable.dims]].sel(
        {SPLIT: value}, drop=True
    )
    back = {split_name(name): name for name in _OF_THE_EFFECT}
    return own.rename(
        {name: back.get(str(name), str(name).removeprefix(f"{SPLIT}_")) for name in own.data_vars}
    ).drop_attrs(deep=False)


def cancelling(effect: xr.DataArray, values: Mapping[str, str], column: str) -> list[str]:
    """A note on the strongest cell whose splits have opposite effects, if it rivals the strongest pooled one."""
    labels = np.array([values[name] for name in effect.example.values])
    names, table = sorted(set(labels.tolist())), effect.values.reshape(len(labels), -1)
    if len(names) < 2 or effect.ndim < 2:
        return []
    parts = [table[labels == name] for name in names]
    means = np.stack([own.mean(0) for own in parts])
    # A side counts only as far as it stands out from its own scatter.
    errors = np.stack(
        [own.std(0, ddof=1) / np.sqrt(len(own)) if len(own) > 1 else np.full(own.shape[1], np.inf) for own in parts]
    )
    sure = np.where(np.abs(means) > 3 * errors, means, 0)
    weaker, pooled = np.minimum(sure.max(0), -sure.min(0)), table.mean(0)
    hidden = (weaker > _CANCELLING * np.nanmax(np.abs(pooled))) & (np.abs(pooled) < _CANCELLING * weaker)
    if not hidden.any():
        return []
    cell = int(np.where(hidden, weaker, 0).argmax())
    place = zip(effect.dims[1:], np.unravel_index(cell, effect.shape[1:]), strict=True)
    where = ", ".join(f"{dim} {effect[dim].values[index]}" for dim, index in place)
    low, high = (
        f"{sure[side, cell]:+.3g} where {column} is {names[side]!r}"
        for side in (sure[:, cell].argmin(), sure[:, cell].argmax())
    )
    return [
        f"The splits cancel in {hidden.sum()} of the cells. At {where}, the effect is {low} and {high}, so its mean of "
        f"{pooled[cell]:+.2g} hides it. --split-by {column} shows each split."
    ]
