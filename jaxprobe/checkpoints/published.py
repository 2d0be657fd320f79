"""The tensors of a published checkpoint, read one at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxprobe.checkpoints.pickled import as_array, unpickle
from jaxprobe.core.errors import InputError
from jaxprobe.families.settings import read_json
from jaxprobe.families.tensors import Shape

SAFETENSORS, PICKLES = "model*.safetensors", "pytorch_model*.bin"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in order of preference; each may be an index of shards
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
        for name, tensor in tensors_in(path).items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise InputError(f"The tensor {name} is stored twice in {folder}. Remove the stale file.")
    return tensors


def holds_weights(folder: Path) -> bool:
    return any(folder.glob(SAFETENSORS)) or any(folder.glob(PICKLES))


def tensors_in(path: Path) -> dict[str, Tensor]:
    return _safetensors_in(path) if path.suffix == ".safetensors" else _pickled_in(path)


def _pickled_in(path: Path) -> dict[str, Tensor]:
    codes = {f"torch.{name}": code for code, name in _DTYPES.items()}
    return {
        name: Tensor(tuple(own.shape), _dtype(codes.get(str(own.dtype), str(own.dtype))), partial(as_array, own))
        for name, own in unpickle(path).items()
    }


def _safetensors_in(path: Path) -> dict[str, Tensor]:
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
    # A download of one format also brings the other's index, which is a small file.
    only_pickles = any(folder.glob(PICKLES)) and not any(folder.glob(SAFETENSORS))
    for single in _WEIGHTS[only_pickles:]:
        if (folder / single).exists():
            return [folder / single]
        if (index := folder / f"{single}.index.json").exists():
            return [folder / Path(name).name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
    raise InputError(
        f"{folder} has no model.safetensors or index of shards, and no pytorch_model.bin. "
        "Give a whole checkpoint folder."
    )


def _dtype(name: str) -> np.dtype | str:
    return jnp.dtype(_DTYPES[name]) if name in _DTYPES else name


def _read(path: Path, name: str) -> np.ndarray:
    with safe_open(path, "np") as file:
        return file.get_tensor(name)
