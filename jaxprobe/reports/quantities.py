"""The naming conventions that tie a variable to its interval, its test, its controls and its words."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import xarray as xr
from jaxtyping import Float, Int

from jaxprobe.errors import InputError
from jaxprobe.prompts.labelled import is_renumbered
from jaxprobe.runs.summaries import SPLIT, has, one_split
from jaxprobe.sweeps.effects import OF_ESTIMATES
from jaxprobe.sweeps.sweep import as_dataset
from jaxprobe.util.text import printable, share_in_words, visible

CONTROLS = ("random", "orthogonal")
_STATISTICS = ("low", "high", "p", "p_adjusted", "significant")
_ENDS = ("clean", "corrupt", "patched")
_LEAST_GAP = 1e-4  # between the clean and the corrupt metric, below which a share of it would be rounding
# For the names that results give no `long_name`, or one that is no label for their values.
_WORDS = {
    "answer": "reply",
    "edited_answer": "edited reply",
    "cell": "image token",
    "kv_head": "key-value head",
    "controls": "effect of each control",
    "heads": "chosen head",
    "top_probability": "probability of the likeliest next token",
    "top_token": "likeliest next token",
}


@dataclass(frozen=True)
class Quantity:
    """A variable, with companions of its shape by their role.

    The roles are low, high, p, p_adjusted, significant, exact and text; for steering, random and orthogonal; and for
    patching, clean, corrupt, patched and, where the two prompts clearly differ, share.
    """

    values: xr.DataArray
    companions: dict[str, xr.DataArray]
    draws: xr.DataArray | None = None  # of a head set's curve, the effect of each control set

    @property
    def name(self) -> str:
        return printable(self.values.name)

    @property
    def caption(self) -> str:
        return caption(self.values)

    @property
    def label(self) -> str:
        """For an axis or a column: the caption without its qualifications."""
        return self.caption.partition(", ")[0]

    @property
    def signed(self) -> bool:
        return bool(self.values.attrs.get("signed", True))

    @property
    def has_interval(self) -> bool:
        return {"low", "high"} <= self.companions.keys() and bool(self.companions["low"].notnull().any())

    def isel(self, **indices: Any) -> Self:
        own = {role: array.isel(indices) for role, array in self.companions.items()}
        return replace(self, values=self.values.isel(indices), companions=own)

    def panel(self, index: int) -> Self:
        return self.isel(**{str(self.values.dims[0]): index})

    def transposed(self) -> Self:
        return replace(self, values=self.values.T, companions={role: own.T for role, own in self.companions.items()})

    def flat(self, role: str) -> np.ndarray:
        return self.companions[role].values.ravel()

    def ranked(self) -> Int[np.ndarray, " cell"]:
        """The cells that have a value: the furthest from zero first, or on an unsigned scale the highest."""
        values = self.values.values.astype(float).ravel()
        order = np.argsort(-(np.abs(values) if self.signed else values), kind="stable")
        return order[~np.isnan(values[order])]

    def place(self, cell: int) -> str:
        """As in "layer 20, head 3"."""
        indices = zip(self.values.dims, np.unravel_index(cell, self.values.shape), strict=True)
        return ", ".join(
            f"{dim_name(self.values, dim)} {labels(self.values, dim, quoted=True)[index]}" for dim, index in indices
        )

    def fields(self) -> dict[str, list[str]]:
        """What there is to say about each cell, in row-major order; empty where there is nothing."""
        flat = {role: self.flat(role) for role in self.companions}
        fields = {self.label: [show(value) for value in self.values.values.ravel()]}
        if "text" in flat:
            fields[caption(self.companions["text"])] = [visible(text) for text in flat["text"]]
        if self.has_interval:
            fields["95% interval"] = [
                "" if np.isnan(low) else f"{show(low)} to {show(high)}"
                for low, high in zip(flat["low"], flat["high"], strict=True)
            ]
        for role, name in (("p", "p"), ("p_adjusted", "corrected p")):
            if role in flat and not np.isnan(flat[role]).all():
                fields[name] = ["" if np.isnan(p) else show(p) for p in flat[role]]
        if "significant" in flat and flat["significant"].any():
            fields["significant"] = ["yes" if flag == 1 else "" for flag in flat["significant"]]
        if "share" in flat:
            fields[caption(self.companions["share"])] = [
                "" if np.isnan(own) else share_in_words(own) for own in flat["share"]
            ]
        for role in (own for own in CONTROLS if own in flat):
            fields[f"{role} directions"] = [show(value) for value in flat[role]]
        if "exact" in flat and not flat["exact"].all():
            fields["measured"] = [
                "exactly" if own == 1 else "in part" if own else "no, estimated" for own in flat["exact"]
            ]
        return fields


def as_result(result: xr.DataArray | xr.Dataset) -> xr.Dataset:
    """A sweep's result as a run stores one. That of a list of prompts is averaged, with a note."""
    dataset = as_dataset(result).drop_vars(OF_ESTIMATES, errors="ignore")
    # A selection leaves the pooled variables as they are, and they must not pass for the selected part's.
    if has(dataset, SPLIT) and (names := [name for name in dataset if str(name).startswith(f"{SPLIT}_")]):
        split = dataset[SPLIT].item()
        dataset = one_split(dataset[names].expand_dims(SPLIT), split).assign_coords({SPLIT: split})
        return dataset.assign_attrs(result.attrs)
    if has(dataset, "example") and count_of(dataset, "examples") is not None:
        raise InputError("This still holds the means over all examples. Select the example from `per_example`.")
    by_example = [name for name, own in dataset.items() if "example" in own.dims and not is_text(own)]
    if not by_example or "examples" in dataset or "manifest" in dataset.attrs:
        return dataset
    means = dataset[by_example].astype(float).mean("example", keep_attrs=True)
    return dataset.drop_dims("example").merge(means, compat="no_conflicts").assign(examples=dataset.sizes["example"])


def has_numbers(dataset: xr.Dataset, name: Hashable, *dims: Hashable) -> bool:
    return has(dataset, name, *dims) and not is_text(dataset[name])


def count_of(dataset: xr.Dataset, name: str) -> int | None:
    """Of the `examples` or the `groups` behind a summary."""
    return int(dataset[name]) if has(dataset, name) and dataset[name].dtype.kind in "iu" else None


def selection(result: xr.DataArray | xr.Dataset) -> str:
    """What `.sel` has chosen, as in "layer 20"."""
    chosen = (own for own in result.coords.values() if own.ndim == 0 and own.dtype != bool)
    return ", ".join(
        f"{caption(own)} {visible(own.item()) if own.name == 'token' else show(own.item())}" for own in chosen
    )


def quantities(dataset: xr.Dataset) -> list[Quantity]:
    """Every variable that is no companion of another, in the dataset's order."""
    found, taken = [], set()
    for name, values in dataset.data_vars.items():
        names = _companion_names(dataset, str(name))
        companions = {
            role: dataset[other].transpose(*values.dims)
            for role, other in names.items()
            if (has if role == "text" else has_numbers)(dataset, other, *values.dims) and not is_text(values)
        }
        taken |= {own.name for own in companions.values()}
        prefix = str(name).removesuffix("effect")
        if "patched" in companions:
            companions |= _patching(dataset, prefix, values)
        draws = None
        if str(name) in ("curve", "advantage") and "k" in values.dims and {"set", "control"} <= set(dataset.dims):
            values = values.assign_coords(k=dataset.k.assign_attrs(long_name="heads ablated together"))
            if name == "curve" and has_numbers(dataset, "controls", "control", "draw", "k"):
                draws = dataset.controls
        found.append(Quantity(values, companions, draws))
        taken |= set() if draws is None else {"controls"}
    # A companion's own interval is not drawn either.
    taken |= {f"{name}_{role}" for name in taken for role in _STATISTICS}
    return [quantity for quantity in found if quantity.values.name not in taken]


def _companion_names(dataset: xr.Dataset, name: str) -> dict[str, Hashable]:
    names: dict[str, Hashable] = {role: role if name == "effect" else f"{name}_{role}" for role in _STATISTICS}
    names["text"] = next(iter(dataset.filter_by_attrs(annotates=name).data_vars), None)
    if name in ("effect", f"{SPLIT}_effect"):
        names |= {role: name.removesuffix("effect") + role for role in ("exact", "patched", *CONTROLS)}
    return names


def _patching(dataset: xr.Dataset, prefix: str, effect: xr.DataArray) -> dict[str, xr.DataArray]:
    """Nothing, unless each effect is the patched value less one of the two ends. A sum over layers is not."""
    ends = [dataset[prefix + name] for name in _ENDS if prefix + name in dataset]
    if len(ends) < len(_ENDS) or any(is_text(own) or not set(own.dims) <= set(effect.dims) for own in ends):
        return {}
    clean, corrupt, patched = (own.broadcast_like(effect).transpose(*effect.dims) for own in ends)
    to_corrupt, to_clean = (np.abs(patched.astype(float) - effect - own).max() for own in (corrupt, clean))
    if not min(to_corrupt, to_clean) <= _LEAST_GAP * max(1, np.abs(patched).max()):
        return {}
    restores = bool(to_corrupt <= to_clean)
    gap = clean - corrupt if restores else corrupt - clean
    least = _LEAST_GAP
    by_example = all(has_numbers(dataset, f"{name}_per_example", "example") for name in ("clean", "corrupt"))
    if by_example and dataset.sizes["example"] > 1:
        gaps = (dataset.clean_per_example - dataset.corrupt_per_example).values
        least = max(least, 2 * gaps.std(ddof=1) / np.sqrt(len(gaps)))  # or the mean gap may as well be zero
    share = effect / gap.where(np.abs(gap) > least)
    share = share.drop_attrs().assign_attrs(long_name="share restored" if restores else "share lost")
    return {"clean": clean, "corrupt": corrupt} | ({"share": share} if share.notnull().any() else {})


def is_by_example(array: xr.DataArray) -> bool:
    return any(str(dim).endswith("example") for dim in array.dims)  # held-out ones too


def is_text(array: xr.DataArray) -> bool:
    return array.dtype.kind in "UOT"


def caption(array: xr.DataArray) -> str:
    name = str(array.name).removesuffix("_per_example")
    given = None if name == "top_probability" else array.attrs.get("long_name")
    return printable(given or _WORDS.get(name) or name.replace("_", " "))


def dim_name(array: xr.DataArray, dim: Hashable) -> str:
    return "place in the group" if is_renumbered(array, dim) else caption(array[dim])


def labels(array: xr.DataArray, dim: Hashable, quoted: bool = False) -> list[str]:
    """The name of each step along a dimension: its coordinate, then any text coordinate such as the token."""
    names = [show(own) for own in array[dim].values]
    if dim in ("set", "control"):
        names = [own.replace("_", " ") for own in names]
    for name, other in array.coords.items():
        if name != dim and other.dims == (dim,) and is_text(other):
            texts = map(visible if name == "token" else show, other.values)
            names = [f"{own} “{text}”" if quoted else f"{own} {text}" for own, text in zip(names, texts, strict=True)]
    return names


def show(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float | np.floating):
        if np.isnan(value):
            return "no value"
        return f"{value:.0f}" if 1e4 <= abs(float(value)) < 1e9 else f"{value + 0:.4g}"  # adding 0 turns -0 into 0
    return printable(value)


def pooled(values: Float[np.ndarray, "row column"], most: int) -> Float[np.ndarray, "row fewer"]:
    """At most so many columns, each the largest in size of those that it stands for, so that no peak is dropped."""
    if values.shape[1] <= most:
        return values
    starts = np.linspace(0, values.shape[1], most, endpoint=False).astype(int)
    low, high = np.fmin.reduceat(values, starts, 1), np.fmax.reduceat(values, starts, 1)
    return np.where(-low > high, low, high)
