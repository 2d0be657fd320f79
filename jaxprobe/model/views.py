"""A layer's weights without a copy, where they lie in the host's memory."""

import jax
import numpy as np

from jaxprobe.core.arrays import in_host_memory
from jaxprobe.model.model import Params
from jaxprobe.nn.ops import Weights, take_layer

copy_layer = jax.jit(take_layer)


def layer_weights(params: Params, layer: int) -> Weights:
    stack = params["params"]["decoder"]["layers"]
    if has_views(params):
        return jax.device_put({name: np.asarray(weights)[layer] for name, weights in stack.items()}, may_alias=True)
    return copy_layer(stack, layer)


def has_views(params: Params) -> bool:
    return all(map(in_host_memory, params["params"]["decoder"]["layers"].values()))
