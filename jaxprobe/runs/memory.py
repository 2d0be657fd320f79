"""How many variants run together, and how many are held at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np
import psutil

from jaxprobe.core.config import DecoderConfig
from jaxprobe.core.errors import InputError
from jaxprobe.nn.attention import QUERY_BLOCK

_CPU_BUDGET = 2**30  # more buys no speed on a CPU
Result = TypeVar("Result")


@dataclass(frozen=True)
class Plan:
    tile: int  # variants in one compiled step
    chunk: int  # tiles that pass each layer together


def free_bytes() -> int:
    """What a sweep may use beyond the weights."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return int(0.7 * (stats["bytes_limit"] - stats["bytes_in_use"]))
    return min(_CPU_BUDGET, psutil.virtual_memory().available // 2)


def working_bytes(config: DecoderConfig, count: int, length: int) -> int:
    """One variant's temporaries in a layer, for `count` tokens of a prompt of `length`."""
    scores = 3 * config.heads * min(count, QUERY_BLOCK) * length
    return 4 * (count * (3 * config.mlp_width + 8 * config.width) + scores)


def plan_tiles(
    config: DecoderConfig, entries: Sequence[int], count: int, length: int, held_bytes: int, budget: int, halvings: int
) -> Plan:
    """`entries` are the variants' first layers, sorted; each variant holds `held_bytes` between layers.

    A tile runs from its first variant's layer, so large tiles waste work; small ones read the weights more often.
    """
    # What a step costs before its first token, and the tokens past which matmuls get no faster.
    overhead, plenty = (48, 1024) if jax.default_backend() == "cpu" else (400, 16384)
    each = working_bytes(config, count, length) + held_bytes
    largest = max(1, min(len(entries), plenty // count, budget // 2 // each))
    depths = config.layers - np.asarray(entries)
    best = min(range(1, largest + 1), key=lambda tile: depths[::tile].sum() * (tile * count + overhead))
    tile = max(1, best >> halvings)
    return Plan(tile, max(1, budget // 2 // (best * held_bytes) >> halvings))


def halving_on_exhaustion(attempt: Callable[[int], Result], most_halvings: int = 12) -> Result:
    """`attempt(halvings)`, tried again with one more each time that the device runs out of memory."""
    for halvings in range(most_halvings + 1):
        try:
            return attempt(halvings)
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # eager allocations raise the latter
            if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
                raise
    raise InputError("The device is out of memory even one at a time. Use bfloat16, or lower max-image-tokens.")
