"""Long-form CSV tables of a dataset, safe to open in a spreadsheet."""

import codecs
import csv
import io
import re
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import xarray as xr

from jaxprobe.runs.storage import Storage

MAX_ROWS = 1_000_000  # spreadsheets stop at 1,048,576


def write_tables(storage: Storage, dataset: xr.Dataset) -> dict[str, list[str]]:
    """Write one table for each set of dimensions. Returns the files, and the variables too large for one."""
    files: list[str] = []
    too_large: list[str] = []
    for dims, names in variables_by_dims(dataset).items():
        if dataset[names[0]].size > MAX_ROWS:
            too_large += names
            continue
        files.append(file_name(("effect" if "effect" in names else names[0]) if dims else "summary", ".csv", files))
        storage.write(files[-1], _csv(long_form(dataset[names], dims)))
    return {"files": files, "too_large": too_large}


def variables_by_dims(dataset: xr.Dataset) -> dict[tuple[Hashable, ...], list[str]]:
    groups: dict[tuple[Hashable, ...], list[str]] = {}
    for name, variable in dataset.data_vars.items():
        groups.setdefault(variable.dims, []).append(str(name))
    return groups


def long_form(dataset: xr.Dataset, dims: tuple[Hashable, ...]) -> dict[str, np.ndarray]:
    """Flat columns with a row for each cell: the dimensions, their other labels, then the variables."""
    sizes = {dim: dataset.sizes[dim] for dim in dims}
    names = dict.fromkeys([*dims, *dataset.coords, *dataset.data_vars])
    return {str(name): dataset[name].variable.set_dims(sizes).values.ravel() for name in names}


def file_name(variable: str, suffix: str, taken: Iterable[str]) -> str:
    """A name that is safe on every file system, whatever the variable is called."""
    stem = re.sub(r"[^\w-]+", "_", variable)[:60] or "_"
    used = {name.casefold() for name in taken}
    while (stem + suffix).casefold() in used:
        stem += "_"
    return stem + suffix


def _csv(columns: dict[str, np.ndarray]) -> bytes:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_cell, columns))
    writer.writerows(zip(*(map(_cell, values) for values in columns.values()), strict=True))
    text = buffer.getvalue()
    # Excel needs the mark to see UTF-8; plain tables go without, since it trips naive readers.
    return (b"" if text.isascii() else codecs.BOM_UTF8) + text.encode(errors="backslashreplace")


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        could_be_formula = value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if could_be_formula else value
    return "" if value != value else value
