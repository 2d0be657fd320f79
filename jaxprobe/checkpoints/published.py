"""The tensors of a published checkpoint, read one at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxprobe.core.errors import InputError
from jaxprobe.families.settings import read_json
from jaxprobe.families.tensors import Shape

WEIGHT_FILES = ("model*.safetensors",)
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    dtype: np.dtype | str  # the file's own name for a type that cannot hold weights
    read: Callable[[], np.ndarray]


def list_tensors(folder: Path) -> dict[str, Tensor]:
    """Names, shapes and types, from the headers alone."""
    tensors: dict[str, Tensor] = {}
    for path in _weight_files(folder):
        for name, tensor in safetensors_in(path).items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise InputError(f"The tensor {name} is stored twice in {folder}. Remove the stale file.")
    return tensors


def safetensors_in(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, "np") as file:
            headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            return {
                name: Tensor(tuple(header.get_shape()), _dtype(header.get_dtype()), partial(_read, path, name))
                for name, header in headers.items()
            }
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is missing, truncated or damaged ({error}). Download it again.") from error


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").exists():
        return [single]
    if not (index := folder / "model.safetensors.index.json").exists():
        raise InputError(f"{folder} has no model.safetensors or index of shards. Give a whole checkpoint folder.")
    return [folder / Path(name).name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]


def _dtype(name: str) -> np.dtype | str:
    return jnp.dtype(_DTYPES[name]) if name in _DTYPES else name


def _read(path: Path, name: str) -> np.ndarray:
    with safe_open(path, "np") as file:
        return file.get_tensor(name)
