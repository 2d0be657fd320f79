"""A labelled dataset as one safetensors file, with its labels as JSON and a checksum in the header."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
import xarray as xr
from safetensors import SafetensorError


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
        (coordinates if entry["coordinate"] else variables)[name] = xr.Variable(entry["dims"], values, entry["attrs"])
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
    digest = hashlib.sha256(labels.encode())
    for name, values in sorted(tensors.items()):
        digest.update(json.dumps([name, values.dtype.str, values.shape]).encode())
        digest.update(values.tobytes())
    return digest.hexdigest()
