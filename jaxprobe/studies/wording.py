"""What the studies share in putting a result into words for its report."""

import math
from collections.abc import Callable, Collection, Mapping

import xarray as xr

from jaxprobe.util.text import shorten

_STATISTICS = {"_low": "95% interval from", "_high": "to", "_p": "p", "_p_adjusted": "corrected p"}


def estimate(result: xr.Dataset, name: str, form: str = "z.3g") -> str:
    """A scalar, with its interval if it has one."""
    mean, low, high = (float(result[name + part]) for part in ("", "_low", "_high"))
    return f"{mean:{form}}" + ("" if math.isnan(low) else f" (95% interval {low:{form}} to {high:{form}})")


def as_code(name: str) -> str:
    """A user's name for something, within a sentence. A backtick in it would end the code early."""
    return "`{}`".format(shorten(name, 60).replace("`", "'"))


def reword(
    result: xr.Dataset, captions: Mapping[str, str], labelled: Collection[str], worded: Callable[[str], str]
) -> None:
    """Captions the variables, rewords the labels of some dimensions, and removes the variables that have no value."""
    for dim in set(labelled) & set(result.coords):
        result.coords[dim] = list(map(worded, result[dim].values))
    for name, variable in list(result.variables.items()):
        statistic = next((words for ending, words in _STATISTICS.items() if str(name).endswith(ending)), None)
        if caption := statistic or captions.get(str(name)):
            variable.attrs["long_name"] = caption
        if variable.isnull().all():
            del result[name]


def remove(result: xr.Dataset, *names: str) -> None:
    for name in set(names) & set(result.variables):
        del result[name]
