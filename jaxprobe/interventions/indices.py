"""Layer, head and neuron indices. JAX clamps or wraps a bad index silently, so we check them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Bool, Int

from jaxprobe.errors import InputError
from jaxprobe.util.arrays import AnyArray, as_array, is_known, is_traced, namespace

Indices = Any  # an integer, a sequence or array of them, a slice, or None for all


class Sliced(struct.PyTreeNode):
    """A slice of indices, until it meets a model."""

    bounds: tuple[int | None, ...] = struct.field(pytree_node=False)
    rank: int = struct.field(pytree_node=False)

    def __repr__(self) -> str:
        return repr(slice(*self.bounds))


def as_indices(value: Indices, what: str, rank: int = 1) -> Int[AnyArray, "..."] | Sliced | None:
    if value is None:
        return None
    if isinstance(value, slice):
        bounds = value.start, value.stop, value.step
        if value.step == 0 or not all(isinstance(bound, int | np.integer | None) for bound in bounds):
            raise InputError(f"A slice of `{what}` takes plain integers, and a step other than 0, not {value!r}.")
        return Sliced(bounds, rank)
    array = as_array(value)
    if array.size == 0 or array.ndim > rank or not np.issubdtype(array.dtype, np.integer):
        raise InputError(f"`{what}` takes an integer or a non-empty list of integers, not {value!r}.")
    return array.astype(np.int32).reshape((1,) * (rank - array.ndim) + array.shape)


def counted(indices: Any, count: int, what: str) -> Any:
    """`as_indices` as numbers from 0: a slice is spelt out, and a negative layer counts from the top."""
    if isinstance(indices, Sliced):
        chosen = np.arange(count, dtype=np.int32)[slice(*indices.bounds)]
        if not len(chosen):
            raise InputError(f"The {slice(*indices.bounds)} holds no {what}: there are {count}, numbered from 0.")
        return chosen.reshape((1,) * (indices.rank - 1) + chosen.shape)
    if indices is None or what != "layer":
        return indices
    return namespace(indices).where((indices < 0) & (indices >= -count), indices + count, indices)


def check_range(indices: Int[AnyArray, "..."] | None, count: int, what: str) -> None:
    if indices is None or is_traced(indices):
        return
    values = np.asarray(indices)
    outside = values[(values < 0) | (values >= count)]
    if outside.size:
        raise InputError(f"There is no {what} {outside[0]}: this model has {count}, numbered 0 to {count - 1}.")


def in_range(indices: Int[AnyArray, "..."] | None, count: int) -> Bool[AnyArray, ""]:
    return jnp.array(True) if indices is None else jnp.all((indices >= 0) & (indices < count))


def listed_indices(indices: Any) -> Any:
    """For a repr: as lists, unless they are traced or are no array."""
    return np.squeeze(indices).tolist() if is_known(indices) else indices
