"""How a labelled dataset is stored: as safetensors with a checksum, and as CSV that is safe in a spreadsheet."""

import codecs
import csv
import io
import json
import os
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import safetensors.numpy
import xarray as xr
from safetensors import SafetensorError

from jaxprobe.util.files import digest
from jaxprobe.util.storage import Storage

MAX_ROWS = 1_000_000  # spreadsheets stop at 1,048,576
FROM_DATA = "from_data"  # the attribute of a coordinate that repeats a column of the examples


def encode(dataset: xr.Dataset) -> bytes:
    tensors, variables = {}, {}
    for name, variable in dataset.variables.items():
        values = np.asarray(variable.values, order="C")
        if values.dtype.name == "bfloat16":  # NumPy alone could not read it back; widening is exact
            values = values.astype(np.float32)
        entry = {"dims": variable.dims, "attrs": variable.attrs, "coordinate": name in dataset.coords}
        if values.dtype.kind in "UOT":  # in a tensor, because the header is limited to 100 MB
            entry["text"] = {"dtype": values.dtype.str if values.dtype.kind == "U" else "O", "shape": values.shape}
            values = np.frombuffer(to_json(values.ravel().tolist()).encode(), np.uint8)
        elif values.dtype.kind not in "biuf":
            raise TypeError(f"Variable {name!r} has dtype {values.dtype}; only real numbers and text can be stored.")
        tensors[str(name)], variables[str(name)] = values, entry
    labels = to_json({"variables": variables, "attrs": dataset.attrs})
    return safetensors.numpy.save(tensors, metadata={"labels": labels, "sha256": _checksum(labels, tensors)})


def decode(data: bytes | None) -> xr.Dataset | None:
    """The dataset, or None if the file is missing, cut short or altered."""
    if data is None:
        return None
    try:
        tensors = safetensors.numpy.load(data)
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        if metadata["sha256"] != _checksum(metadata["labels"], tensors):
            return None
    except (SafetensorError, KeyError):
        return None
    labels = json.loads(metadata["labels"])
    coordinates: dict[str, xr.Variable] = {}
    variables: dict[str, xr.Variable] = {}
    for name, entry in labels["variables"].items():
        values = tensors[name]
        if text := entry.get("text"):
            values = np.array(json.loads(values.tobytes()), text["dtype"]).reshape(text["shape"])
        variable = xr.Variable(entry["dims"], values, entry["attrs"], fastpath=True)  # or pandas would recode the text
        (coordinates if entry["coordinate"] else variables)[name] = variable
    return xr.Dataset(variables, coordinates, labels["attrs"])


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON that also takes arrays, array scalars and paths."""
    return json.dumps(value, indent=indent, default=_plain)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"A {type(value).__name__} cannot be stored in a run folder; use numbers, text, lists and dicts.")


def _checksum(labels: str, tensors: Mapping[str, np.ndarray]) -> str:
    parts: list[str | bytes] = [labels]
    for name, values in sorted(tensors.items()):
        parts += [json.dumps([name, values.dtype.str, values.shape]), values.tobytes()]
    return digest(*parts)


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
    """Flat columns with a row for each cell: the dimensions, their other labels, the variables, then the data's own."""
    sizes = {dim: dataset.sizes[dim] for dim in dims}
    names = dict.fromkeys([*dims, *dataset.coords, *dataset.data_vars])
    ordered = sorted(names, key=lambda name: FROM_DATA in dataset[name].attrs)  # so that no result's column moves
    return {str(name): dataset[name].variable.set_dims(sizes).values.ravel() for name in ordered}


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
