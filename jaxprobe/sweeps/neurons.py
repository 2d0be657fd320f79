"""Ablation of single neurons.

A model has too many neurons to measure each: one of 7B parameters has 352,000. One gradient estimates all their
effects, and the largest are then measured.
"""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import xarray as xr
from jaxtyping import Float

from jaxprobe.engine.context import Context
from jaxprobe.engine.variants import numbered, vary
from jaxprobe.interventions.edits import replace
from jaxprobe.interventions.indices import Indices
from jaxprobe.interventions.metrics import MetricLike, margin
from jaxprobe.interventions.sites import TowerName, in_tower
from jaxprobe.model.binding import sizes_at
from jaxprobe.model.model import Model, Params
from jaxprobe.prompts.selectors import Selector, select
from jaxprobe.sweeps.ablation import Ablation, AblationSource, Ablator, Replacements
from jaxprobe.sweeps.descriptions import described
from jaxprobe.sweeps.effects import marked, tokens_name
from jaxprobe.sweeps.estimates import Estimate
from jaxprobe.sweeps.methods import Method, SweepMethod, sweep_by
from jaxprobe.sweeps.pending import Options, Prompts, then
from jaxprobe.sweeps.sweep import chosen_layers, grid

CANDIDATES = 64


def ranked_by_size(method: str, candidates: int | None) -> SweepMethod:
    """For cells that are too many to screen in any other way."""
    count = CANDIDATES if candidates is None and method == "screened" else candidates
    return SweepMethod(method, None, count, by_size=True)


def sweep_neurons(
    model: Model,
    params: Params,
    prompt: Prompts,
    metric: MetricLike = margin,
    *,
    at: Selector = "all",
    ablation: Ablation = "zero",
    reference: AblationSource = None,
    layers: Indices = None,
    method: Method = "screened",
    candidates: int | None = None,
    tower: TowerName = "decoder",
    **options: Unpack[Options],
) -> xr.DataArray:
    """Ranks all neurons by a gradient's estimate of their ablation, and measures the strongest exactly.

    Args:
        model: The model, from `jp.load`.
        params: Its weights.
        prompt: One prompt, or a list of them, which gives the result a leading dimension `example`.
        metric: What to measure. It must return one number.
        at: The tokens at which a neuron is ablated.
        ablation: What replaces its value at the site `mlp_hidden`, as in `jp.sweep_heads`.
        reference: Where the replacement comes from, as in `jp.sweep_heads`.
        layers: The layers to sweep. By default, all of them.
        method: `screened` measures the neurons whose estimates are largest in size, and `gradient` only estimates.
            The other methods of `jp.sweep_heads` run every neuron, so give them few `layers`.
        candidates: For `screened`, the number of neurons to measure. The default is 64.
        tower: Whether the neurons are the `decoder`'s or the `vision` tower's.
        **options: `fixed`, `cache`, `progress` and `noise_floor`, as described in `jp.sweep`.

    Returns:
        The effects, labelled `[layer, neuron]`, with the unablated metric in the coordinate `baseline`. The
        coordinate `exact` marks the cells that were measured.

    Example:
        ```python
        effects = jp.sweep_neurons(model, params, prompt, at="text", candidates=5)
        print(effects.where(effects.exact).to_series().dropna())
        ```
    """
    how = ranked_by_size(method, candidates)
    site = in_tower("mlp_hidden", tower)
    how.check(site, metric)
    neurons = range(sizes_at(model.network, site).mlp_width)
    over: dict[str, Sequence[int]] = {"layer": chosen_layers(model, layers, site), "neuron": neurons}
    cells = grid(over)

    def start(context: Context, replacements: Replacements) -> Any:
        values, group = replacements(site), select(context.prompt, at, site)
        own = np.broadcast_to(values, (*values.shape[:2], len(neurons)))[cells["layer"], :, cells["neuron"]]
        template = replace(site, own[0, :, None], layers=0, neurons=0, at=group)
        edits = vary(template, layers=cells["layer"], units=cells["neuron"], value=own)

        def by_cell(estimate: Estimate) -> Float[np.ndarray, "layer neuron part"]:
            return estimate(replace(site, values, at=group))

        swept = sweep_by(how, context, [numbered(edits)], metric, over, by_cell)
        name = tokens_name(context.prompt, at, site)
        what = {"at": name, "ablation": ablation, "tower": tower}
        return then(swept, lambda result: described(marked(result, site), "neurons", **what).assign_attrs(at=name))

    return Ablator(ablation, [site], at, reference).sweep(model, params, start, options, prompt, how)
