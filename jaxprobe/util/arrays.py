"""Arrays that may live on the host, on a device or inside a trace, and the types that weights run in."""

from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxprobe.errors import unknown

if TYPE_CHECKING:
    AnyArray = Any
else:
    AnyArray = jax.Array | np.ndarray


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_known(leaf: object) -> bool:
    """Whether a pytree's leaf has values to show. JAX also fills pytrees with tracers, shapes and placeholders."""
    return isinstance(leaf, np.ndarray | np.generic | jax.Array) and not is_traced(leaf)


def namespace(*trees: Any) -> ModuleType:
    """NumPy for host values, so that building thousands of edits dispatches nothing to a device."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def as_array(value: Any, dtype: Any = None) -> AnyArray:
    if type(value).__module__.partition(".")[0] == "torch":  # NumPy takes no bfloat16 tensor, nor one with a gradient
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    return namespace(value).asarray(value, dtype)


def pad_to(array: AnyArray, length: int, axis: int = 0, fill: Any = 0) -> AnyArray:
    """The array padded at the end, or cut, to `length` along `axis`."""
    axis %= array.ndim
    if array.shape[axis] >= length:
        return array[(slice(None),) * axis + (slice(length),)]
    widths = [(0, length - size if index == axis else 0) for index, size in enumerate(array.shape)]
    return namespace(array).pad(array, widths, constant_values=fill)


def as_row(tree: Any) -> Any:
    """Every leaf with a leading axis of size 1."""
    return jax.tree.map(lambda leaf: as_array(leaf)[None], tree)


def stack_rows(trees: Sequence[Any]) -> Any:
    """Trees of one shape as one tree, whose leaves have a leading axis."""
    return as_row(trees[0]) if len(trees) == 1 else jax.tree.map(lambda *own: namespace(own).stack(own), *trees)


def signature(tree: Any) -> Hashable:
    """Equal for trees that can be stacked."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(map(np.shape, leaves))


def in_host_memory(array: object) -> bool:
    """Whether NumPy can view the array without a copy."""
    return isinstance(array, jax.Array) and jax.default_backend() == "cpu" and len(array.devices()) == 1


DtypeName = Literal["float32", "bfloat16"]
DTYPES: tuple[str, ...] = get_args(DtypeName)


def as_dtype(dtype: Any) -> np.dtype:
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in DTYPES:
        raise unknown("dtype", name, DTYPES)
    return jnp.dtype(name)
