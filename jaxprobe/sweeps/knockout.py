"""Attention knockout from one token group to another."""

from typing import Any, Unpack

import numpy as np

from jaxprobe.core.config import DecoderConfig
from jaxprobe.core.edits import Edit, block
from jaxprobe.core.errors import InputError, unknown
from jaxprobe.core.groups import Group
from jaxprobe.core.indices import Indices
from jaxprobe.core.metrics import MetricLike, margin
from jaxprobe.model.model import Model, Params
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.prompts.selectors import Selector, select
from jaxprobe.sweeps.sweep import Options, check_single, chosen_layers, sweep


def sweep_knockout(
    model: Model,
    params: Params,
    prompt: Prompt,
    metric: MetricLike = margin,
    *,
    at: Selector = "text",
    keys: Selector = "image",
    by: str = "layer",
    window: int = 1,
    layers: Indices = None,
    **options: Unpack[Options],
) -> Any:
    """Stop the tokens `at` from attending to `keys`, in all heads (`by="layer"`) or in each (`by="head"`).

    The block holds in the `window` layers centred on each layer (an even window has one more above), as far as they
    exist.
    """
    check_single(prompt)
    config = model.config
    queries, sources = check_knockout(config, prompt, at, keys, by, window)
    over = {"layer": chosen_layers(model, layers)} | ({"head": list(range(config.heads))} if by == "head" else {})

    def knock_out(layer: int, head: int | None = None) -> Edit:
        around = layer - (window - 1) // 2 + np.arange(window)
        inside = np.clip(around, 0, config.layers - 1)
        return block(queries, sources, layers=inside, heads=head).replace(active=inside == around)

    return sweep(model, params, prompt, knock_out, metric, over=over, **options)


def check_knockout(
    config: DecoderConfig, prompt: Prompt, at: Selector, keys: Selector, by: str, window: int
) -> tuple[Group, Group]:
    """The queries and the keys. It needs no weights, so it can check a dataset."""
    if by not in ("layer", "head"):
        raise unknown("thing to knock out by", by, ("layer", "head"))
    if not 1 <= window <= config.layers:
        raise InputError(f"The window is {window} layers; it must lie between 1 and {config.layers}.")
    queries, sources = select(prompt, at), select(prompt, keys)
    if len(queries.positions) and len(sources.positions) and sources.positions[0] > queries.positions[-1]:
        raise InputError("Every key follows every query, so there is no attention to block. Exchange the two groups.")
    return queries, sources
