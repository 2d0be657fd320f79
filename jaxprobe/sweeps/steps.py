"""The compiled steps of a sweep. Each works on one tile of variants; layers and positions are traced."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxprobe.core.arrays import AnyArray
from jaxprobe.core.captures import Probe
from jaxprobe.core.config import DecoderConfig
from jaxprobe.core.edits import Edit
from jaxprobe.core.inputs import Inputs
from jaxprobe.core.mesh import DATA, MeshShape, constrain, map_rows, whole
from jaxprobe.core.outputs import Outputs
from jaxprobe.model.model import Params
from jaxprobe.nn.attention import KeyValues
from jaxprobe.nn.decoder import as_layer_probes
from jaxprobe.nn.layer import decoder_layer
from jaxprobe.nn.ops import Weights, take_layer
from jaxprobe.nn.taps import Buffers, Taps
from jaxprobe.sweeps.clean import Clean, score

_LOGITS_AT_ONCE = 2**24


class Shared(NamedTuple):
    """What all variants of a sweep have in common."""

    inputs: Inputs
    start: Int[AnyArray, ""]
    cache: KeyValues | None  # None if the suffix is the whole prompt
    fixed: tuple[Edit, ...]
    probes: tuple[Probe, ...]


class State(NamedTuple):
    resid: Float[Array, "*variant token width"]
    buffers: Buffers


@partial(jax.jit, static_argnums=0)
def begin(count: int, start: Int[Array, ""], clean: Clean) -> State:
    """The unedited suffix."""
    return State(jax.lax.dynamic_slice_in_dim(clean.entering, start, count), clean.buffers)


@partial(jax.jit, static_argnums=0)
def enter(
    config: DecoderConfig, layer: Int[Array, ""], unedited: State, shared: Shared, edits: tuple[Edit, ...]
) -> State:
    """A tile that joins at `layer`: the unedited state, with its own edits of the output of the layer below."""
    count = len(unedited.resid)

    def one(edits: tuple[Edit, ...]) -> State:
        taps = Taps(config, shared.inputs.tokens, layer - 1, shared.start, count, edits, (), ())
        edited = taps("resid_post", unedited.resid, shared.start + jnp.arange(count))
        return State(jnp.where(layer > 0, edited, unedited.resid), unedited.buffers)

    return constrain(config.mesh, map_rows(config.mesh, one)(edits), DATA)


@partial(jax.jit, static_argnums=(0, 1))
def advance(
    config: DecoderConfig,
    reads_only: bool,
    weights: Weights,
    layer: Int[Array, ""],
    state: State,
    shared: Shared,
    edits: tuple[Edit, ...],
) -> State:
    """One layer. With `reads_only`, it leaves only the positions that are scored."""
    tokens, count = shared.inputs.tokens, state.resid.shape[1]
    stored = tokens.length - count
    past = None
    if stored and shared.cache is not None:
        past = KeyValues(**{name: part[:, :stored] for name, part in take_layer(shared.cache._asdict(), layer).items()})
    probes = as_layer_probes(config, shared.probes)

    def one(state: State, edits: tuple[Edit, ...]) -> State:
        taps = Taps(config, tokens, layer, shared.start, count, shared.fixed + edits, probes, state.buffers)
        resid, _ = decoder_layer(weights, state.resid, past, taps, _read_rows(shared) if reads_only else None)
        return State(resid, taps.buffers)

    return constrain(config.mesh, map_rows(config.mesh, one)(state, edits), DATA)


@partial(jax.jit, static_argnums=0)
def first_variant(config: DecoderConfig, state: State) -> State:
    return whole(config.mesh, jax.tree.map(lambda array: array[0], state))


@partial(jax.jit, static_argnums=0)
def scored_rows(reads_only: bool, state: State, shared: Shared, clean_top: Float[Array, "read width"]) -> State:
    """The top residual at the scored positions. Those before the suffix keep their unedited values."""
    rows = state.resid if reads_only else state.resid[:, _read_rows(shared)]
    return State(jnp.where(shared.inputs.scoring.reads[:, None] >= shared.start, rows, clean_top), state.buffers)


@partial(jax.jit, static_argnums=(0, 1))
def measure(
    config: DecoderConfig,
    function: Callable[..., Any],
    params: Params,
    inputs: Inputs,
    probes: tuple[Probe, ...],
    args: tuple[Any, ...],
    unedited: State,
    state: State,
) -> Any:
    def outputs(state: State) -> Outputs:
        return score(config, params, inputs, probes, state.resid, state.buffers)

    rows = MeshShape.of(config.mesh).data
    baseline, variants = outputs(unedited), len(state.resid) // rows
    logit_rows = state.resid.shape[1] + (len(baseline.logits) if "logits" in baseline.captured else 0)
    # A divisor, so that every variant takes the same compiled path as the baseline's.
    at_once = max(
        size
        for size in range(1, variants + 1)
        if variants % size == 0 and (size == 1 or size * logit_rows * config.vocabulary <= _LOGITS_AT_ONCE)
    )
    in_turn = partial(jax.lax.map, lambda one: function(baseline, outputs(one), *args), batch_size=at_once)
    if config.mesh is None:
        return in_turn(state)
    values = map_rows(config.mesh, in_turn)(jax.tree.map(lambda a: a.reshape(rows, variants, *a.shape[1:]), state))
    return whole(config.mesh, jax.tree.map(lambda array: array.reshape(rows * variants, *array.shape[2:]), values))


def _read_rows(shared: Shared) -> Int[Array, " read"]:
    return jnp.maximum(shared.inputs.scoring.reads - shared.start, 0)
