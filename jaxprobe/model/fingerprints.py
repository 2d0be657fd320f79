"""Digests that tell one model, or one preprocessing, from another."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from jaxprobe.prompts.layout import Preprocessing


def weights_fingerprint(params: Any) -> str:
    """A checksum of every weight, taken on the device. It reads bfloat16 roundings, so the dtype does not matter."""
    return hashlib.sha256(np.asarray(_checksums(params)).tobytes()).hexdigest()[:16]


def processor_fingerprint(files: Mapping[str, Path], options: Preprocessing) -> str:
    digest = hashlib.sha256(
        repr({name: value for name, value in asdict(options).items() if value is not None}).encode()
    )
    for name, path in sorted(files.items()):
        digest.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


@jax.jit
def _checksums(params: Any) -> UInt32[Array, " leaf"]:
    return jnp.stack([_checksum(leaf) for leaf in jax.tree.leaves(params)])


def _checksum(weights: Array) -> UInt32[Array, ""]:
    # Integer sums do not depend on their order, so every device gives the same.
    rows = weights.reshape(-1, weights.shape[-1]) if weights.ndim else weights.reshape(1, 1)
    block = min(len(rows), max(1, 2**20 // rows.shape[1]))

    def add_block(index: Array, total: Array) -> Array:
        held, index = jax.lax.optimization_barrier((rows, index))  # or a CPU converts the whole array ahead of the loop
        first = jnp.minimum(index * block, len(rows) - block)
        bits = jax.lax.dynamic_slice_in_dim(
            jax.lax.bitcast_convert_type(held.astype(jnp.bfloat16), jnp.uint16), first, block
        )
        places = (first * rows.shape[1]).astype(jnp.uint32) + jnp.arange(bits.size, dtype=jnp.uint32)
        return total + jnp.sum(bits.ravel() * (places * jnp.uint32(2654435761) | 1), dtype=jnp.uint32)

    return jax.lax.fori_loop(0, -(-len(rows) // block), add_block, jnp.uint32(0))
