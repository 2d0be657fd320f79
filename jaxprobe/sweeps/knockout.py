"""Attention knockout from one token group to another.

Attention knockout stops some tokens from attending to others in a few layers, by masking those scores before the
softmax. The layers at which this changes the metric are those where information flows between the two groups, for
example from the picture into the question.
"""

from typing import Literal, Unpack, get_args

import numpy as np
import xarray as xr

from jaxprobe.engine.context import Context
from jaxprobe.engine.variants import numbered, vary
from jaxprobe.errors import InputError, unknown
from jaxprobe.interventions.edits import block
from jaxprobe.interventions.groups import Group
from jaxprobe.interventions.indices import Indices
from jaxprobe.interventions.metrics import MetricLike, margin
from jaxprobe.model.model import Model, Params
from jaxprobe.nn.config import DecoderConfig
from jaxprobe.nn.masks import first_changed
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.prompts.selectors import Selector, select
from jaxprobe.sweeps.descriptions import described
from jaxprobe.sweeps.effects import tokens_name
from jaxprobe.sweeps.pending import Options, Pending, Prompts, over_prompts
from jaxprobe.sweeps.sweep import chosen_layers, grid, pending
from jaxprobe.util.notes import note

KnockoutBy = Literal["layer", "head"]


def sweep_knockout(
    model: Model,
    params: Params,
    prompt: Prompts,
    metric: MetricLike = margin,
    *,
    at: Selector = "text",
    keys: Selector = "image",
    by: KnockoutBy = "layer",
    window: int = 1,
    layers: Indices = None,
    **options: Unpack[Options],
) -> xr.DataArray:
    """Runs attention knockout: stops one token group from attending to another, at each layer in turn.

    The remaining attention weights are renormalised.

    Args:
        model: The model, from `jp.load`.
        params: Its weights.
        prompt: One prompt, or a list of them, which gives the result a leading dimension `example`.
        metric: What to measure. One that returns several numbers gives a `Dataset`, as in `jp.sweep`.
        at: The tokens whose attention is blocked, which are the queries.
        keys: The tokens that they may no longer attend to.
        by: `layer` blocks all heads of a layer together, and `head` blocks each head alone.
        window: How many neighbouring layers are blocked together, centred on the swept layer. An even window has one
            more layer above than below, and a window is cut short at the model's first and last layer.
        layers: The layers to sweep. By default, all that have attention.
        **options: `fixed`, `cache`, `progress` and `noise_floor`, as described in `jp.sweep`.

    Returns:
        The effects, labelled `[layer]` or `[layer, head]`, with the unblocked metric in the coordinate `baseline`.

    Example:
        ```python
        print(jp.sweep_knockout(model, params, prompt, at="text", keys="image", window=3).values)
        ```
    """
    config = model.config
    over = {"layer": chosen_layers(model, layers, "attn_scores")}
    if by == "head":
        over["head"] = list(range(config.heads))
    cells = grid(over)

    def start(context: Context) -> Pending:
        queries, sources = check_knockout(config, context.prompt, at, keys, by, window)
        around = cells["layer"][:, None] - (window - 1) // 2 + np.arange(window)
        inside = np.clip(around, 0, config.layers - 1)
        heads = {"units": cells["head"]} if by == "head" else {}
        template = block(queries, sources, layers=inside[0], heads=0 if heads else None)
        active = np.isin(around, config.attention_layers)
        edits = vary(template.replace(active=np.ones(window, bool)), layers=inside, active=active, **heads)
        names = {"at": tokens_name(context.prompt, at), "keys": tokens_name(context.prompt, keys)}
        swept = pending(context, [numbered(edits)], metric, over)
        return swept.then(lambda result: described(result, "knockout", by=by, window=window, **names))

    return over_prompts(model, params, start, options, prompt)


def check_knockout(
    config: DecoderConfig, prompt: Prompt, at: Selector, keys: Selector, by: str, window: int
) -> tuple[Group, Group]:
    """The queries and the keys. It needs no weights, so it can check a dataset."""
    if by not in get_args(KnockoutBy):
        raise unknown("thing to knock out by", by, get_args(KnockoutBy))
    if not 1 <= window <= config.layers:
        raise InputError(f"The window is {window} layers; it must lie between 1 and {config.layers}.")
    queries, sources = select(prompt, at), select(prompt, keys)
    earliest = first_changed(prompt.tokens, sources.positions[:1])
    if len(queries.positions) and (earliest > queries.positions[-1]).any():
        raise InputError("Every key follows every query, so there is no attention to block. Exchange the two groups.")
    note_if_recurrent(config)
    return queries, sources


def note_if_recurrent(config: DecoderConfig) -> None:
    if config.recurrence:
        note(
            "Recurrent layers have no attention to block, so the keys still reach the queries through them.",
            "recurrent",
        )
