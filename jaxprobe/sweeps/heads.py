"""Ablation of heads, sets of heads, MLPs and layers.

Ablation removes one component's output, and takes the change in a metric as that component's importance.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal, Unpack

import numpy as np
import xarray as xr
from jaxtyping import Float, Int

from jaxprobe.engine.context import Context
from jaxprobe.engine.variants import numbered, vary
from jaxprobe.errors import InputError, check_draws, unknown
from jaxprobe.interventions.edits import replace
from jaxprobe.interventions.indices import Indices
from jaxprobe.interventions.metrics import MetricLike, margin
from jaxprobe.interventions.sites import SITES, SiteName, TowerName, in_tower
from jaxprobe.model.binding import sizes_at
from jaxprobe.model.model import Model, Params
from jaxprobe.prompts.selectors import Selector, select
from jaxprobe.sweeps.ablation import Ablation, AblationSource, Ablator, Replacements
from jaxprobe.sweeps.artifacts import Heads, HeadSet, as_cells
from jaxprobe.sweeps.descriptions import described
from jaxprobe.sweeps.effects import marked, tokens_name, without_missing_heads
from jaxprobe.sweeps.estimates import Estimate
from jaxprobe.sweeps.methods import Method, SweepMethod, sweep_by
from jaxprobe.sweeps.pending import Options, Pending, Prompts, then
from jaxprobe.sweeps.sweep import chosen_layers, existing, grid, pending, single_valued

Part = Literal["mlp", "attention", "layer"]
PARTS: dict[str, tuple[SiteName, ...]] = {
    "mlp": ("mlp_out",),
    "attention": ("attn_out",),
    "layer": ("attn_out", "mlp_out"),
}


def sweep_heads(
    model: Model,
    params: Params,
    prompt: Prompts,
    metric: MetricLike = margin,
    *,
    at: Selector = "all",
    ablation: Ablation = "zero",
    reference: AblationSource = None,
    layers: Indices = None,
    method: Method = "exact",
    steps: int | None = None,
    candidates: int | None = None,
    tower: TowerName = "decoder",
    **options: Unpack[Options],
) -> xr.DataArray:
    """Ablates each attention head in turn, and measures the change in a metric.

    Args:
        model: The model, from `jp.load`.
        params: Its weights.
        prompt: One prompt, or a list of them, which gives the result a leading dimension `example`.
        metric: What to measure. One that returns several numbers gives a `Dataset`, as in `jp.sweep`.
        at: The tokens at which a head's output is ablated: a name such as `text` or `last`, a token group, or a
            function that makes one from a prompt.
        ablation: What replaces the output: zeros (`zero`), its mean (`mean`) or its value on another prompt
            (`resample`).
        reference: For `mean`, the prompts whose tokens `at` are averaged, or a dict such as
            `{"z": jp.mean_activations(...)}`. Without one, the mean is over all positions of the swept prompt. For
            `resample`, the other prompt, or one for each prompt of a list. If its group has another size, each token
            takes the one at the same relative place. References are read without the `fixed` edits.
        layers: The layers to sweep. By default, all of them.
        method: `exact` measures every head. `frozen` estimates each by running only the tokens outside the picture,
            and checks itself on a few. `screened` goes on to measure the heads that may be among the ten largest.
            `gradient` is attribution patching, a rougher estimate from one backward pass. `integrated` averages that
            gradient along the way to the replacement, with all of a layer's heads moving together. Only `exact` and
            `integrated` take `jp.kl`, and only `exact` takes `jp.flip`.
        steps: For `integrated`, the number of gradients for each layer. The default is 4.
        candidates: For `screened`, the number of heads to measure. By default it measures until no other could
            plausibly be among the ten largest, or a sixth of them where the gradient ranks them.
        tower: With `vision`, the heads are the vision tower's, and `at` selects patches. Each variant restarts the
            tower at its own layer. The prompt must not be encoded.
        **options: `fixed`, `cache`, `progress` and `noise_floor`, as described in `jp.sweep`.

    Returns:
        The effects, labelled `[layer, head]`, with the unablated metric in the coordinate `baseline` and the
        tokens' name in the attribute `at`. Every method but `exact` adds the coordinate `exact`, which marks the cells
        that were measured. `frozen` and `screened` also add each cell's expected error as `doubt`, the
        `estimate_error` relative to the effects, and the `top_ten_share` that is expected to be right. Where
        layers differ in their number of heads, those that a layer lacks are NaN, and False in the coordinate `exists`.

    Example:
        ```python
        effects = jp.sweep_heads(model, params, prompt, at="text")
        print(effects.sel(layer=2).values, float(effects.baseline))
        ```
    """
    how, site = SweepMethod(method, steps, candidates), in_tower("z", tower)
    how.check(site, metric)
    heads = range(SITES[site].head_count(sizes_at(model.network, site)))
    over: dict[str, Sequence[int]] = {"layer": chosen_layers(model, layers, site), "head": heads}
    cells = grid(over)

    def start(context: Context, replacements: Replacements) -> Any:
        values, group = replacements(site), select(context.prompt, at, site)
        template = replace(site, values[0, 0], layers=0, heads=0, at=group)
        where = {"layers": cells["layer"], "units": cells["head"], **existing(model, site, *cells.values())}
        edits = vary(template, value=values[cells["layer"], cells["head"]], **where)

        def by_cell(estimate: Estimate) -> Float[np.ndarray, "layer head token"]:
            return estimate(replace(site, values, at=group))

        def finish(result: Any) -> Any:
            name = tokens_name(context.prompt, at, site)
            result = described(marked(result, site), "heads", at=name, ablation=ablation, tower=tower)
            return without_missing_heads(result.assign_attrs(at=name), model.config)

        return then(sweep_by(how, context, [numbered(edits)], metric, over, by_cell), finish)

    return Ablator(ablation, [site], at, reference).sweep(model, params, start, options, prompt, how)


def sweep_layers(
    model: Model,
    params: Params,
    prompt: Prompts,
    metric: MetricLike = margin,
    *,
    part: Part = "layer",
    at: Selector = "all",
    ablation: Ablation = "zero",
    reference: AblationSource = None,
    layers: Indices = None,
    method: Method = "exact",
    tower: TowerName = "decoder",
    **options: Unpack[Options],
) -> xr.DataArray:
    """Ablates each layer's MLP, its attention or both in turn, and measures the change in a metric.

    Args:
        model: The model, from `jp.load`.
        params: Its weights.
        prompt: One prompt, or a list of them, which gives the result a leading dimension `example`.
        metric: What to measure. One that returns several numbers gives a `Dataset`, as in `jp.sweep`.
        part: What to ablate: the site `mlp_out` (`mlp`), the site `attn_out` (`attention`) or both (`layer`).
        at: The tokens at which it is ablated.
        ablation: What replaces the output, as in `jp.sweep_heads`.
        reference: Where the replacement comes from, as in `jp.sweep_heads`. A dict of means needs an entry for each
            ablated site.
        layers: The layers to sweep. By default, all of them.
        method: `exact`, or an estimate as in `jp.sweep_heads`: `frozen` or `gradient`.
        tower: Whether the layers are the `decoder`'s or the `vision` tower's.
        **options: `fixed`, `cache`, `progress` and `noise_floor`, as described in `jp.sweep`.

    Returns:
        The effects, labelled `[layer]`, with the unablated metric in the coordinate `baseline`.

    Example:
        ```python
        print(jp.sweep_layers(model, params, prompt, part="mlp", at="text").values)
        ```
    """
    if part not in PARTS:
        raise unknown("part", part, PARTS)
    sites = [in_tower(site, tower) for site in PARTS[part]]
    how, chosen = SweepMethod(method), chosen_layers(model, layers, sites[0])
    how.check(sites[0], metric)
    check_layer_method(method)

    def start(context: Context, replacements: Replacements) -> Any:
        group, values = select(context.prompt, at, sites[0]), {site: replacements(site) for site in sites}
        edits = [
            vary(replace(site, own[0], layers=0, at=group), layers=chosen, value=own[chosen])
            for site, own in values.items()
        ]

        def by_cell(estimate: Estimate) -> Float[np.ndarray, "layer 1 token"]:
            return np.sum([estimate(replace(site, own, at=group)) for site, own in values.items()], 0)

        swept = sweep_by(how, context, [numbered(*edits)], metric, {"layer": chosen}, by_cell)
        what = {"at": tokens_name(context.prompt, at, sites[0]), "ablation": ablation, "part": part, "tower": tower}
        return then(swept, lambda result: described(marked(result, sites[0]), "heads", **what))

    return Ablator(ablation, sites, at, reference).sweep(model, params, start, options, prompt)


def check_layer_method(method: str) -> None:
    if method in ("screened", "integrated"):
        raise InputError(f"The method {method} is for many cells in a layer. For whole layers, use frozen or gradient.")


def sweep_head_set(
    model: Model,
    params: Params,
    prompt: Prompts,
    heads: Heads,
    metric: MetricLike = margin,
    *,
    sizes: Iterable[int] | None = None,
    draws: int = 20,
    seed: int = 0,
    at: Selector | None = None,
    ablation: Ablation = "zero",
    reference: AblationSource = None,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Ablates the first k heads of a list together, for growing k, beside control sets of as many other heads.

    The `random` controls are drawn from anywhere in the model, and the `same_layer` controls from the chosen heads'
    own layers. A control includes chosen heads only where too few others are left.

    Args:
        model: The model, from `jp.load`.
        params: Its weights.
        prompt: One prompt, or a list of them, which gives the result a leading dimension `example`.
        heads: `(layer, head)` pairs in order of rank, or a `jp.HeadSet`, whose `scale` is ignored.
        metric: What to measure. It must return one number.
        sizes: The values of k. By default, every number from 1 to that of the heads.
        draws: How many control sets of each kind to draw.
        seed: The seed of those draws.
        at: The tokens at which the heads are ablated. By default, a `jp.HeadSet`'s own `at`, or else all tokens.
        ablation: What replaces the heads' outputs, as in `jp.sweep_heads`.
        reference: Where the replacement comes from, as in `jp.sweep_heads`.
        **options: `fixed`, `cache`, `progress` and `noise_floor`, as described in `jp.sweep`.

    Returns:
        A dataset of `curve[set, k]`, `controls[control, draw, k]` and `baseline`. The curve has the effects of the
        sets `chosen`, `random` and `same_layer`. The last two are the means of `controls` over the draws.

    Example:
        ```python
        result = jp.sweep_head_set(model, params, prompt, [(2, 1), (0, 4)], at="text", draws=3)
        print(result.curve.to_pandas())
        ```
    """
    cells = as_cells(model.config, heads)
    at = at or (heads.at if isinstance(heads, HeadSet) else "all")
    ks = list(range(1, len(cells) + 1) if sizes is None else sizes)
    check_draws(draws, 1)
    if not all(1 <= k <= len(cells) for k in ks):
        raise InputError(f"Sizes lie between 1 and the set's {len(cells)} heads.")
    over: dict[str, Sequence[int]] = {"set": range(1 + 2 * draws), "k": ks}
    swept = grid(over)
    sets = np.concatenate([cells[None], *control_sets(model, cells, draws, seed)])[swept["set"]]
    layers, set_heads, active = sets[..., 0], sets[..., 1], np.arange(len(cells)) < swept["k"][:, None]

    def start(context: Context, replacements: Replacements) -> Pending:
        values, group = replacements("z")[layers, set_heads], select(context.prompt, at)
        template = replace("z", values[0, :, None], layers=cells[:, 0], heads=cells[:, 1:], at=group)
        edits = vary(template.replace(active=active[0]), layers=layers, units=set_heads, value=values, active=active)
        curves = pending(context, [numbered(edits)], metric, over).then(partial(_curves, draws, ks))
        return curves.then(partial(described, sweep="head set", at=tokens_name(context.prompt, at), ablation=ablation))

    return Ablator(ablation, ["z"], at, reference).sweep(model, params, start, options, prompt)


def _curves(draws: int, ks: list[int], result: xr.DataArray | xr.Dataset) -> xr.Dataset:
    effects = single_valued(result, "A head set")
    drawn = effects.values[1:].reshape(2, draws, *effects.shape[1:])

    def captioned(what: str) -> dict[str, str]:
        return effects.attrs | {"long_name": f"{effects.long_name}, ablating {what}"}

    return xr.Dataset(
        {
            "baseline": effects.baseline.variable,
            "curve": (
                effects.dims,
                np.stack([effects.values[0], *drawn.mean(1)]),
                captioned("the first k heads together"),
            ),
            "controls": (("control", "draw", *effects.dims[1:]), drawn, captioned("each control set")),
        },
        {"set": ["chosen", "random", "same_layer"], "control": ["random", "same_layer"], "k": ks},
    ).assign_coords({name: effects[name].variable for name in ["noise_floor"] if name in effects.coords})


def control_sets(
    model: Model, cells: Int[np.ndarray, "head 2"], draws: int, seed: int
) -> Int[np.ndarray, "2 draw head 2"]:
    """Random and same-layer sets. They include chosen heads only where too few others are left."""
    random, config = np.random.default_rng(seed), model.config
    chosen = np.where(SITES["z"].exists(config), 0, np.inf)  # the lower, the sooner it is drawn
    chosen[*cells.T] = 1
    place_in_layer = [np.sum(cells[:index, 0] == layer) for index, layer in enumerate(cells[:, 0])]
    sets = np.zeros((2, draws, *cells.shape), int)
    for draw in range(draws):
        anywhere, by_layer = chosen + random.random((2, *chosen.shape))
        sets[0, draw] = np.transpose(np.unravel_index(np.argsort(anywhere, None)[: len(cells)], chosen.shape))
        sets[1, draw] = np.stack([cells[:, 0], np.argsort(by_layer)[cells[:, 0], place_in_layer]], 1)
    return sets
