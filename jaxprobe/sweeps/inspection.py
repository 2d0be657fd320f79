"""Where a few heads attend in an unedited pass, and which tokens they write, for the explorer."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, Int

from jaxprobe.devices.mesh import replicate
from jaxprobe.engine.prefix import PrefixCache
from jaxprobe.engine.unedited import observe
from jaxprobe.interventions.captures import Capture
from jaxprobe.model.model import Model, Params
from jaxprobe.model.passes import Layers, bind_decoder, ends_of
from jaxprobe.nn.config import DecoderConfig
from jaxprobe.nn.layer import heads_write
from jaxprobe.nn.ops import Weights, contract
from jaxprobe.nn.weights import gain_of
from jaxprobe.prompts.prompt import Prompt

_MOST_QUERIES = 64
_WRITTEN = 5  # tokens of each sign


def inspect_heads(
    model: Model,
    params: Params,
    prompt: Prompt,
    heads: Sequence[tuple[int, int]],
    most_weights: int,
    cache: PrefixCache | None = None,
) -> xr.Dataset:
    """From each of the prompt's last words, as many as `most_weights` attention weights allow.

    `attention` is NaN for a recurrent head. `written_logit` is the head's direct effect on the logit of
    `written_token`, as in `direct_effects`, less its mean effect on all logits.
    """
    config, length = model.config, len(prompt.asked_pieces)
    words = (prompt.text | prompt.last).positions
    count = int(np.clip(most_weights // (len(heads) * length), 1, _MOST_QUERIES))
    queries = prompt.position(words[(words >= 0) & (words < length)][-count:])
    layers = sorted({layer for layer, _ in heads})
    attending = [layer for layer in layers if layer in config.attention_layers]
    capture = Capture(z=queries, layers=layers) | Capture(resid_post=queries, layers=-1)
    seen = observe(
        model, params, prompt, capture | Capture(pattern=queries, layers=attending) if attending else capture, cache
    )

    attention = np.full((len(heads), len(queries.positions), length), np.nan, np.float32)
    weights, written = Layers(config, params), []
    for row, (layer, head) in enumerate(heads):
        if layer in attending:
            attention[row] = seen.pattern[attending.index(layer), head, :, :length]
        z = seen.z[layers.index(layer)]
        written.append(_written(config, ends_of(params), weights[layer].weights, z, head, seen.resid_post[0]))
    logits, ids = map(np.stack, zip(*jax.device_get(written), strict=True))
    tokens = np.array(prompt.notes.chat.tokenizer.batch_decode(ids.reshape(-1, 1).tolist()), object)
    dims = ("inspected", "query", "sign", "rank")
    return xr.Dataset(
        {
            "heads": (("inspected", "index"), np.array(heads)),
            "attention": (("inspected", "query", "key"), attention),
            "written_token": (dims, tokens.reshape(ids.shape)),
            "written_logit": (dims, logits),
        },
        {"query": queries.positions},
    )


@partial(jax.jit, static_argnums=0)
def _written(
    config: DecoderConfig,
    ends: Params,
    weights: Weights,
    z: Float[Array, "head query size"],
    head: Int[Array, ""],
    top: Float[Array, "query width"],
) -> tuple[Float[Array, "query 2 rank"], Int[Array, "query 2 rank"]]:
    """The logits that the head raises most and lowers most, and their tokens."""
    decoder = bind_decoder(config, ends)
    scale = gain_of(config, decoder.ends["norm"]) * jax.lax.rsqrt(jnp.mean(top**2, -1, keepdims=True) + config.norm_eps)
    logits = contract("tw,vw->tv", heads_write(config, weights, z)[0][head] * scale, decoder.head)
    signs = jnp.array([[1.0], [-1.0]])
    largest, ids = jax.lax.top_k((logits - logits.mean(-1, keepdims=True))[:, None] * signs, _WRITTEN)
    return replicate(config.runtime.mesh, (largest * signs, ids))
