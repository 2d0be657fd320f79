"""The logit lens and direct logit attribution.

The logit lens passes each layer's residual stream through the model's final norm and unembedding, to show what the
model would predict if it stopped there. Direct logit attribution splits the final logit into what each head and MLP
wrote straight into it. Neither intervenes, so neither counts what a component does through later layers.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, Int

from jaxprobe.devices.mesh import replicate
from jaxprobe.engine.context import Context
from jaxprobe.engine.prefix import PrefixCache
from jaxprobe.engine.unedited import unedited_outputs
from jaxprobe.errors import InputError
from jaxprobe.interventions.captures import Capture
from jaxprobe.interventions.indices import Indices
from jaxprobe.model.model import Model, Params
from jaxprobe.model.passes import Layers, bind_decoder, ends_of
from jaxprobe.nn.config import DecoderConfig
from jaxprobe.nn.layer import heads_write
from jaxprobe.nn.ops import Weights, contract, in_blocks
from jaxprobe.nn.weights import gain_of
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.prompts.selectors import Selector, select
from jaxprobe.sweeps.descriptions import described
from jaxprobe.sweeps.doubts import note_answers
from jaxprobe.sweeps.effects import tokens_name, without_missing_heads
from jaxprobe.sweeps.pending import Options, Prompts, over_prompts
from jaxprobe.sweeps.sweep import chosen_layers
from jaxprobe.util.arrays import pad_to
from jaxprobe.util.lengths import coarse_bucket
from jaxprobe.util.notes import note

_ROWS_AT_ONCE = 256


def logit_lens(
    model: Model,
    params: Params,
    prompt: Prompts,
    *,
    at: Selector = "all",
    layers: Indices = None,
    cache: PrefixCache | None = None,
) -> xr.Dataset:
    """Applies the logit lens: reads what each layer's output would predict as the next token.

    Args:
        model: The model, from `jp.load`.
        params: Its weights.
        prompt: One prompt, or a list of them, which gives the result a leading dimension `example`.
        at: The tokens to read. Image tokens can be read like any others.
        layers: The layers to read. By default, all of them.
        cache: A `jp.PrefixCache`, to share the work on each picture with other calls.

    Returns:
        A dataset labelled `[layer, position]`, with each position's own text in the coordinate `token`. It has the
        likeliest next token, `top_token`, and its `top_probability`. If the prompt has an answer, `logprob` is the
        log-probability of its deciding token: the first in which it differs from the second answer or, without one,
        the first that is not blank. `margin` is the difference between those two answers' deciding tokens. If other
        tokens precede these, as a space does a digit, `last` is read after them.

    Example:
        ```python
        lens = jp.logit_lens(model, params, prompt, at="last")
        print(lens.top_token.values, lens.margin.values)
        ```
    """
    lens = partial(_lens, at, chosen_layers(model, layers))
    return over_prompts(model, params, lens, Options(cache=cache), prompt)


def _lens(at: Selector, chosen: list[int], context: Context) -> xr.Dataset:
    prompt = context.prompt
    group, (deciding, targets) = select(prompt, at), deciding_tokens(prompt)
    context.checked(Capture(resid_post=group))
    positions, last = group.positions, int(prompt.inputs.scoring.reads[0])
    outputs = unedited_outputs(context, Capture(resid_post=True))  # so that one length bucket compiles once
    if context.checks_answers:
        note_answers(prompt, outputs.token_logprobs, int(outputs.next_logits.argmax()))
    seen = np.asarray(outputs.resid_post)[chosen]
    resid = seen[:, np.where(positions == last, deciding, positions)]
    if deciding != last and last in positions:
        note(
            f"The answers begin with {''.join(prompt.pieces[last + 1 : deciding + 1])!r}, so `last` is read after "
            "that, where they are told apart.",
            "lens after a shared token",
        )
    rows = resid.reshape(-1, resid.shape[-1])
    padded = pad_to(rows, coarse_bucket(len(rows)))
    read = np.asarray(_read(context.config, ends_of(context.params), padded, targets))[: len(rows)]
    _check_finite(read)
    top, best, *scores = read.T.reshape(-1, *resid.shape[:2])
    words = np.reshape(prompt.notes.chat.tokenizer.batch_decode(top.astype(int).reshape(-1, 1).tolist()), top.shape)
    dims, pieces = ("layer", "position"), prompt.pieces
    variables = {
        "top_probability": (
            dims,
            np.exp(best),
            {"long_name": "the likeliest next token", "signed": 0, "limits": [0, 1]},
        ),
        "top_token": (dims, words, {"annotates": "top_probability"}),
    }
    if len(scores) > 1:
        variables["margin"] = dims, scores[0] - scores[1], {"long_name": "margin of the deciding tokens"}
    if scores:
        variables["logprob"] = dims, scores[0], {"long_name": "log-probability of the deciding token", "signed": 0}
    tokens = [pieces[position] for position in group.positions]
    result = xr.Dataset(variables, {"layer": chosen, "position": group.positions, "token": ("position", tokens)})
    return described(result, "lens", at=tokens_name(prompt, at))


def direct_effects(model: Model, params: Params, prompt: Prompts, *, cache: PrefixCache | None = None) -> xr.Dataset:
    """Runs direct logit attribution: splits the answer's logit into what each head and MLP writes straight into it.

    The logit is that of the first answer's deciding token, as in `jp.logit_lens`, at the position that predicts it. If
    there is a second answer, the logit of its deciding token is subtracted. The final norm's scale is held fixed, which
    makes the parts add up. So is that of any norm after a layer's heads, and any cap on the logits is left out.

    Args:
        model: The model, from `jp.load`.
        params: Its weights.
        prompt: One prompt with an answer, or a list of them, which gives the result a leading dimension `example`.
        cache: A `jp.PrefixCache`, to share the work on each picture with other calls.

    Returns:
        A dataset of `effect[layer, head]`, `mlps[layer]` and `rest`, which add up to `total`. The rest is the
        embedding and any attention biases.

    Example:
        ```python
        direct = jp.direct_effects(model, params, prompt)
        print(direct.effect.to_pandas(), float(direct.total))
        ```
    """
    return over_prompts(model, params, _direct, Options(cache=cache), prompt)


def _direct(context: Context) -> xr.Dataset:
    config, params, prompt = context.config, context.params, context.prompt
    position, targets = deciding_tokens(prompt)
    if not len(targets):
        raise InputError("Direct effects need a prompt with an answer.")
    last = prompt.position(position)
    capture = Capture(z=last, mlp_out=last, resid_post=last) | Capture(resid_pre=last, layers=0)
    seen = unedited_outputs(context, capture)
    if context.checks_answers:
        note_answers(prompt, seen.token_logprobs, int(seen.next_logits.argmax()))
    top = seen.resid_post[-1, 0]
    readout = np.asarray(_readout(config, ends_of(params), top, targets))
    by_layer = zip(Layers(config, params), seen.z, strict=True)
    heads, biases = zip(
        *jax.device_get([_read_heads(config, own.weights, z, readout) for own, z in by_layer]), strict=True
    )
    mlps, rest, total = seen.mlp_out[:, 0] @ readout, seen.resid_pre[0, 0] @ readout + sum(biases), top @ readout
    _check_finite(np.asarray(total))
    what = "logit difference" if len(targets) > 1 else "logit"
    what += ", before the cap" * (config.logit_cap is not None)
    result = xr.Dataset(
        {
            "effect": (("layer", "head"), np.stack(heads), {"long_name": f"each head's direct effect on the {what}"}),
            "mlps": ("layer", mlps, {"long_name": f"each MLP's direct effect on the {what}"}),
            "rest": ((), rest, {"long_name": "direct effect of embedding and biases"}),
            "total": ((), total, {"long_name": what}),
        },
        {"layer": np.arange(len(heads)), "head": np.arange(len(heads[0]))},
    )
    return without_missing_heads(described(result, "direct effects"), config)


def deciding_tokens(prompt: Prompt) -> tuple[int, Int[np.ndarray, " answer"]]:
    """The tokens in which the first two answers first differ, and the position that predicts them.

    Many tokenizers write a number as a space and then its digits, and the space says nothing.
    """
    scoring = jax.device_get(prompt.inputs.scoring)
    if not len(scoring.targets):
        return int(scoring.reads[0]), scoring.targets[:, 0]
    step = prompt.deciding_step(2)
    if not scoring.mask[:2, step].all():
        raise InputError("One answer begins the other, so no token tells them apart. Pass end_turn=True (--end-turn).")
    return int(scoring.reads[scoring.rows[0, step]]), scoring.targets[:2, step]


def _check_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise InputError("The residual stream is not finite. Check the weights.")


@partial(jax.jit, static_argnums=0)
def _read(
    config: DecoderConfig, params: Params, resid: Float[Array, "row width"], targets: Int[Array, " answer"]
) -> Float[Array, "row 2+answer"]:
    """The top token's id (exact in float32) and log-probability, then the targets' log-probabilities."""

    def block(rows: Float[Array, "row width"]) -> Float[Array, "row 2+answer"]:
        logprobs = jax.nn.log_softmax(bind_decoder(config, params).unembed(rows))
        return jnp.column_stack([logprobs.argmax(-1), logprobs.max(-1), logprobs[:, targets]])

    return replicate(config.runtime.mesh, in_blocks(block, (resid,), _ROWS_AT_ONCE))


@partial(jax.jit, static_argnums=0)
def _readout(
    config: DecoderConfig, params: Params, top: Float[Array, " width"], targets: Int[Array, " answer"]
) -> Float[Array, " width"]:
    """The direction in the top residual that gives the logit, or the logit difference."""
    decoder = bind_decoder(config, params)
    rows, scale = decoder.head[targets].astype(jnp.float32), jax.lax.rsqrt(jnp.mean(top**2) + config.norm_eps)
    return replicate(config.runtime.mesh, (rows[0] - rows[1:].sum(0)) * gain_of(config, decoder.ends["norm"]) * scale)


@partial(jax.jit, static_argnums=0)
def _read_heads(
    config: DecoderConfig, weights: Weights, z: Float[Array, "head 1 size"], readout: Float[Array, " width"]
) -> tuple[Float[Array, " head"], Float[Array, ""]]:
    """The direct effect of each of a layer's heads, and of its bias."""
    heads, bias = (contract("...tw,w->...", own, readout) for own in heads_write(config, weights, z))
    return replicate(config.runtime.mesh, (heads, bias))
