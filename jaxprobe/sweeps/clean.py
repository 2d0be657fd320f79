"""The unedited pass that a sweep starts from, and what prompts about one picture share."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxprobe.core.arrays import pad_to
from jaxprobe.core.buckets import coarse_bucket, length_bucket
from jaxprobe.core.captures import Capture, Probe
from jaxprobe.core.config import DecoderConfig
from jaxprobe.core.edits import Edit, Edits
from jaxprobe.core.errors import InputError
from jaxprobe.core.inputs import Inputs, Tokens
from jaxprobe.core.mesh import MODEL, MeshShape, constrain, whole
from jaxprobe.core.outputs import Outputs
from jaxprobe.model.model import Model, Params, bind_decoder, place, see
from jaxprobe.nn.attention import KeyValues
from jaxprobe.nn.taps import Buffers
from jaxprobe.prompts.packing import pad_tokens
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.sweeps.reach import reach


class Clean(NamedTuple):
    cache: KeyValues  # of every layer and position
    entering: Float[Array, "token width"]  # the residual that enters the first edited layer
    top: Float[Array, "read width"]
    buffers: Buffers


class PrefixCache:
    """Keeps the last few pictures' vision features, and the keys and values up to their last token.

    Pass one as `cache=` to sweeps over several questions about the same pictures.
    """

    def __init__(self, size: int = 4) -> None:
        if size < 1:
            raise InputError(f"A cache's size is {size}. Give room for 1 picture or more.")
        self._size = size
        self._features: OrderedDict[Hashable, Any] = OrderedDict()
        self._prefixes: OrderedDict[Hashable, Any] = OrderedDict()

    def encode(self, model: Model, params: Params, prompt: Prompt) -> Prompt:
        if not prompt.inputs.pixels or prompt.host is None or model.network.vision is None:
            return model.encode(params, prompt)
        features = [
            self._recall(self._features, model, params, key, partial(see, model.network, params, pixels))
            for key, pixels in zip(_picture_keys(prompt), prompt.inputs.pixels, strict=True)
        ]
        return Prompt(prompt.inputs.replace(pixels=(), features=place(features, prompt.tokens.image_slot)), prompt.host)

    def prefix(self, model: Model, params: Params, encoded: Prompt) -> KeyValues:
        end = prefix_length(encoded)

        def compute() -> KeyValues:
            # Cut at the prefix, so that the result does not depend on which question came first.
            tokens = pad_tokens(pad_tokens(encoded.tokens, end), length_bucket(end))
            return _prefix(model.config, params, tokens, encoded.inputs.features)

        key = _picture_keys(encoded), np.asarray(encoded.tokens.ids)[:end].tobytes()
        return self._recall(self._prefixes, model, params, key, compute)

    def _recall(
        self, store: OrderedDict[Hashable, Any], model: Model, params: Params, key: Hashable, compute: Callable[[], Any]
    ) -> Any:
        weights = jax.tree.leaves(params)  # held with the entry, so that their ids stay theirs
        key = model, tuple(map(id, weights)), key
        if key not in store:
            while len(store) >= self._size:
                store.popitem(last=False)
            store[key] = compute(), weights
        store.move_to_end(key)
        return store[key][0]


def encode(model: Model, params: Params, prompt: Prompt, cache: PrefixCache | None) -> Prompt:
    return model.encode(params, prompt) if cache is None else cache.encode(model, params, prompt)


def clean_pass(
    model: Model,
    params: Params,
    encoded: Prompt,
    fixed: tuple[Edit, ...],
    probes: tuple[Probe, ...],
    layer: int,
    position: int,
    cache: PrefixCache | None,
) -> Clean:
    """`entering` is that of `layer`, and holds from `position` on."""
    start = 0 if cache is None else suffix_start(model.config, encoded, fixed, probes, position)
    past = cache.prefix(model, params, encoded) if cache is not None and start else None
    return _clean(model.config, encoded.tokens.length - start, params, encoded.inputs, fixed, probes, layer, past)


def suffix_start(
    config: DecoderConfig, prompt: Prompt, edits: tuple[Edit, ...], probes: tuple[Probe, ...], position: int
) -> int:
    """Where a pass must begin, beside a cached prefix, to cover the edits, the probes and all from `position`."""
    if prompt.host is None:
        return 0
    length, edited = prompt.tokens.length, reach(config, edits)
    needed = [position, prefix_length(prompt), length if edited is None else edited.position]
    needed += [0 if probe.positions is None else int(np.min(probe.positions)) for probe in probes]
    return max(0, length - coarse_bucket(max(1, length - min(needed))))


def run_suffix(
    config: DecoderConfig,
    start: int,
    params: Params,
    past: KeyValues | None,
    inputs: Inputs,
    edits: tuple[Edit, ...],
    probes: tuple[Probe, ...],
) -> Outputs:
    """Inside `jit`: the tokens from `start`, against a cached prefix."""
    decoder, tokens = bind_decoder(config, params), inputs.tokens
    past = jax.tree.map(lambda part: part[..., :start, :], past)
    run = decoder.run(decoder.embed(tokens, inputs.features)[start:], tokens, edits, probes, start, past)
    return score(config, params, inputs, probes, run.resid[inputs.scoring.reads - start], run.buffers)


def observe(
    model: Model,
    params: Params,
    prompt: Prompt,
    capture: Capture | None,
    cache: PrefixCache | None,
    fixed: Edits = None,
) -> Outputs:
    """`model.apply`, sharing what the cache holds. The result is on the host."""
    fixed, probes = model.checked(prompt, fixed, capture)
    encoded = encode(model, params, prompt, cache)
    clean = clean_pass(model, params, encoded, fixed, probes, 0, int(prompt.inputs.scoring.reads[0]), cache)
    return jax.device_get(_score_whole(model.config, params, encoded.inputs, probes, clean.top, clean.buffers))


def score(
    config: DecoderConfig,
    params: Params,
    inputs: Inputs,
    probes: tuple[Probe, ...],
    top: Float[Array, "read width"],
    buffers: Buffers,
) -> Outputs:
    decoder = bind_decoder(config, params)
    return decoder.score(top, inputs.scoring, decoder.read(inputs.tokens, probes, buffers))


@partial(jax.jit, static_argnums=0)
def _score_whole(config: DecoderConfig, *arguments: Any) -> Outputs:
    return whole(config.mesh, score(config, *arguments))


def _picture_keys(prompt: Prompt) -> tuple[Hashable, ...]:
    return tuple(placed.key for placed in prompt.notes.images)


def prefix_length(prompt: Prompt) -> int:
    return int(np.flatnonzero(np.asarray(prompt.tokens.image_slot) >= 0).max(initial=-1)) + 1


@partial(jax.jit, static_argnums=0)
def _prefix(config: DecoderConfig, params: Params, tokens: Tokens, features: Float[Array, "token width"]) -> KeyValues:
    decoder = bind_decoder(config, params)
    return decoder.run(decoder.embed(tokens, pad_to(features, tokens.length)), tokens).cache


@partial(jax.jit, static_argnums=(0, 1))
def _clean(
    config: DecoderConfig,
    count: int,
    params: Params,
    inputs: Inputs,
    fixed: tuple[Edit, ...],
    probes: tuple[Probe, ...],
    layer: Int[Array, ""],
    past: KeyValues | None,
) -> Clean:
    decoder, tokens = bind_decoder(config, params), inputs.tokens
    start = tokens.length - count
    past = jax.tree.map(lambda part: part[..., :start, :], past)
    embedded = decoder.embed(tokens, inputs.features)
    below = Probe("resid_post", layers=jnp.reshape(layer - 1, 1))
    run = decoder.run(embedded[start:], tokens, fixed, (*probes, below), start, past)

    def joined(stored: Array, own: Array) -> Array:  # fixed edits may have given each query head its own copy
        return jnp.concatenate([jnp.repeat(stored, own.shape[1] // stored.shape[1], 1), own], -2)

    cache = run.cache if past is None else jax.tree.map(joined, past, run.cache)
    entering = jnp.where(layer == 0, embedded, run.buffers[-1][0, 0])
    rest = whole(config.mesh, (entering, run.resid[inputs.scoring.reads - start], run.buffers[:-1]))
    return Clean(_by_head(config, cache), *rest)


def _by_head(config: DecoderConfig, cache: KeyValues) -> KeyValues:
    divides = cache.keys.shape[1] % MeshShape.of(config.mesh).model == 0
    return constrain(config.mesh, cache, None, MODEL if divides else None)
