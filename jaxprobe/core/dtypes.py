"""The types that weights are run in."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxprobe.core.errors import unknown

DTYPES = ("float32", "bfloat16")


def as_dtype(dtype: Any) -> np.dtype:
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in DTYPES:
        raise unknown("dtype", name, DTYPES)
    return jnp.dtype(name)
