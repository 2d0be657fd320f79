"""From each example's result to means, intervals and tests."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from jaxprobe.core.errors import InputError
from jaxprobe.sweeps.statistics import MIN_GROUPS, summarise

_FEW_GROUPS = 30
_TESTED = ("effect", "advantage")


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
        first = self._first
        if dict(result.sizes) != dict(first.sizes) or set(result.data_vars) != set(first.data_vars):
            raise InputError(f"This result has shape {dict(result.sizes)}, and the first had {dict(first.sizes)}.")
        # Labels that differ between examples, such as positions, give way to the place along the axis.
        differing = [name for name in first.coords if not np.array_equal(first[name], result.coords.get(name, ()))]
        self._first = first.drop_vars(differing) if differing else first
        for name, rows in self._rows.items():
            rows[row] = result[name].values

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
    result = xr.Dataset(coords=per_example.coords)
    for name, values in per_example.data_vars.items():
        prefix = "" if name == "effect" else f"{name}_"
        result[f"{prefix}per_example"] = values
        if values.dtype.kind not in "fiub":
            continue
        dims, statistics = values.dims[1:], summarise(values.values, groups, seed)
        result[name] = dims, statistics.mean, values.attrs
        tested = name in _TESTED or f"{name}_baseline" in per_example
        for part in ("low", "high", *["p_adjusted", "significant"] * tested):
            result[prefix + part] = dims, getattr(statistics, part)
    count = len(set(groups))
    result["examples"], result["groups"] = len(groups), count
    return result.assign_attrs(notes=caveats(count))


def noted(result: xr.Dataset, *notes: str) -> xr.Dataset:
    return result.assign_attrs(notes=[*result.attrs.get("notes", []), *notes])


def caveats(groups: int, of: str = "The examples") -> list[str]:
    if groups < MIN_GROUPS:
        return [f"{of} fall into {groups} independent groups. An interval needs {MIN_GROUPS}, so none is given."]
    if groups < _FEW_GROUPS:
        return [
            f"{of} fall into {groups} groups. Below {_FEW_GROUPS}, skewed effects get intervals that are too narrow."
        ]
    return []
