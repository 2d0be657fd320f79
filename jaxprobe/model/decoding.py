"""Greedy decoding. New tokens follow each row's own prompt, so positions equal a teacher-forced replay's."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxprobe.core.arrays import AnyArray, pad_to
from jaxprobe.core.captures import Probe
from jaxprobe.core.config import DecoderConfig
from jaxprobe.core.edits import Edit
from jaxprobe.core.inputs import Inputs, Tokens
from jaxprobe.core.mesh import map_rows, whole
from jaxprobe.model.extending import extend_edit, extend_probe, extend_tokens
from jaxprobe.model.model import Params, batch_axes, bind_decoder
from jaxprobe.model.views import layer_weights
from jaxprobe.nn.attention import KeyValues
from jaxprobe.nn.decoder import Run, as_layer_probes
from jaxprobe.nn.layer import decoder_layer
from jaxprobe.nn.ops import Weights
from jaxprobe.nn.taps import Buffers, Taps

Step = Int[AnyArray, ""] | int


class Decoded(NamedTuple):
    ids: Int[Array, "batch step"]
    logprobs: Float[Array, "batch step"]
    length: Int[Array, " batch"]
    stopped: Bool[Array, " batch"]


class Row(NamedTuple):
    """One prompt of a request, extended."""

    inputs: Inputs
    end: Int[Array, ""]
    tokens: Tokens
    edits: tuple[Edit, ...]
    probes: tuple[Probe, ...]


class Request(struct.PyTreeNode):
    """A batch of prompts to continue. A probe gets `room` more slots, for the new tokens."""

    config: DecoderConfig = struct.field(pytree_node=False)
    room: int = struct.field(pytree_node=False)
    inputs: Inputs
    edits: tuple[Edit, ...]
    probes: tuple[Probe, ...]
    stop_ids: Int[AnyArray, " stop"]

    def each_row(self, function: Callable[..., Any], *batched: Any) -> Any:
        """`function(row, *its share of batched)`."""
        old = self.inputs.tokens.length

        def one(inputs: Inputs, edits: tuple[Edit, ...], probes: tuple[Probe, ...], *own: Any) -> Any:
            end = inputs.scoring.reads[0] + 1
            edits = tuple(extend_edit(edit, end, old, old + self.room) for edit in edits)
            probes = tuple(extend_probe(probe, end, self.room) for probe in probes)
            return function(Row(inputs, end, extend_tokens(inputs.tokens, end, old + self.room), edits, probes), *own)

        axes = 0, *batch_axes(self.edits, self.probes), *[0] * len(batched)
        return map_rows(self.config.mesh, one, axes)(self.inputs, self.edits, self.probes, *batched)


@jax.jit
def decode(request: Request, params: Params, limit: Step) -> tuple[Decoded, dict[str, Array]]:
    """Up to `limit` tokens for each row, in one compiled loop."""

    def advance(state: tuple[Array, Decoded, KeyValues, Buffers]) -> tuple[Array, Decoded, KeyValues, Buffers]:
        step, decoded, *stored = state

        def feed(row: Row, token: Int[Array, ""], cache: KeyValues, buffers: Buffers) -> Run:
            decoder, position = bind_decoder(request.config, params), row.end + step
            run = decoder.run(decoder.look_up(token[None]), row.tokens, row.edits, row.probes, position, cache, buffers)
            return run._replace(cache=_appended(cache, run.cache, position))

        run = request.each_row(feed, decoded.ids[:, step], *stored)
        return step + 1, _choose(request, params, decoded, run.resid, step + 1), run.cache, run.buffers

    _, decoded, _, buffers = jax.lax.while_loop(
        lambda state: (state[0] + 1 < limit) & ~state[1].stopped.all(),
        advance,
        (jnp.int32(0), *_prefill(request, params)),
    )
    return whole(request.config.mesh, (decoded, _read(request, params, buffers)))


def decode_by_layer(request: Request, params: Params, limit: int) -> tuple[Decoded, dict[str, Array]]:
    """The same, a compiled layer at a time, on views of the weights. On a CPU the compiled loop copies each layer
    out of its stack, which takes twice as long as multiplying one token by it.
    """
    request = jax.device_put(request)  # once, and not at every layer
    decoded, stacked, buffers = _prefill(request, params)
    weights = [layer_weights(params, layer) for layer in range(request.config.layers)]
    caches = _by_layer(stacked)
    del stacked
    for step in range(limit - 1):
        if np.all(np.asarray(decoded.stopped)):
            break
        x = _embed(request, params, decoded, step)
        for layer, own in enumerate(weights):
            x, caches[layer], buffers = _feed_layer(request, own, layer, step, x, caches[layer], buffers)
        decoded = _choose(request, params, decoded, x, step + 1)
    return decoded, _read(request, params, buffers)


@jax.jit
def _prefill(request: Request, params: Params) -> tuple[Decoded, KeyValues, Buffers]:
    def one(row: Row) -> Run:
        decoder = bind_decoder(request.config, params)
        run = decoder.run(decoder.embed(row.inputs.tokens, row.inputs.features), row.tokens, row.edits, row.probes)
        cache = KeyValues(*(pad_to(part, row.tokens.length, axis=-2) for part in run.cache))
        return Run(run.resid[row.end - 1][None], cache, run.buffers)

    run = request.each_row(one)
    blank = jnp.zeros((len(run.resid), request.room), jnp.int32)
    nothing = Decoded(blank, blank.astype(jnp.float32), blank[:, 0], blank[:, 0] > 0)
    return _choose(request, params, nothing, run.resid, 0), run.cache, run.buffers


@jax.jit
def _by_layer(cache: KeyValues) -> list[KeyValues]:
    return [KeyValues(*parts) for parts in zip(*(jnp.unstack(part, axis=1) for part in cache), strict=True)]


@jax.jit
def _embed(request: Request, params: Params, decoded: Decoded, step: Step) -> Float[Array, "batch 1 width"]:
    return bind_decoder(request.config, params).look_up(decoded.ids[:, step, None])


@partial(jax.jit, donate_argnames=("cache", "buffers"))
def _feed_layer(
    request: Request,
    weights: Weights,
    layer: Int[Array, ""],
    step: Step,
    x: Float[Array, "batch 1 width"],
    cache: KeyValues,
    buffers: Buffers,
) -> Run:
    config = replace(request.config, halved=len(x) == 1 and weights["q"].dtype == jnp.float32)

    def one(row: Row, x: Float[Array, "1 width"], cache: KeyValues, buffers: Buffers) -> Run:
        probes, position = as_layer_probes(config, row.probes), row.end + step
        taps = Taps(config, row.tokens, layer, position, 1, row.edits, probes, buffers)
        x, own = decoder_layer(weights, x, cache, taps)
        return Run(x, _appended(cache, own, position), taps.buffers)

    return request.each_row(one, x, cache, buffers)


@jax.jit
def _choose(
    request: Request, params: Params, decoded: Decoded, top: Float[Array, "batch 1 width"], step: Step
) -> Decoded:
    logits = map_rows(request.config.mesh, bind_decoder(request.config, params).unembed)(top[:, 0])
    token = jnp.argmax(logits, -1)
    return Decoded(
        ids=decoded.ids.at[:, step].set(token),
        logprobs=decoded.logprobs.at[:, step].set(jnp.max(jax.nn.log_softmax(logits), -1)),
        length=decoded.length + ~decoded.stopped,
        stopped=decoded.stopped | jnp.isin(token, request.stop_ids),
    )


@jax.jit
def _read(request: Request, params: Params, buffers: Buffers) -> dict[str, Array]:
    decoder = bind_decoder(request.config, params)
    return request.each_row(lambda row, own: decoder.read(row.tokens, row.probes, own), buffers)


def _appended(cache: KeyValues, new: KeyValues, position: Int[Array, ""]) -> KeyValues:
    return jax.tree.map(lambda old, own: jax.lax.dynamic_update_slice_in_dim(old, own, position, -2), cache, new)
