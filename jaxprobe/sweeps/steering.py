"""Activation steering, beside control directions.

Steering adds a vector to the residual stream, to test whether the model reads something from that direction.
Projecting the direction out, also called directional ablation, tests whether the model needs it. Any long enough
vector disturbs a model, so each effect stands beside those of random directions of the same length.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, Unpack

import numpy as np
import xarray as xr
from jaxtyping import Float

from jaxprobe.engine.context import Context
from jaxprobe.engine.variants import numbered, vary
from jaxprobe.errors import InputError, check_draws
from jaxprobe.interventions.edits import project_out, steer
from jaxprobe.interventions.indices import Indices
from jaxprobe.interventions.metrics import MetricLike, margin
from jaxprobe.model.model import Model, Params
from jaxprobe.prompts.selectors import Selector, select
from jaxprobe.sweeps.artifacts import DirectionSite, SteeringMode, check_steering
from jaxprobe.sweeps.descriptions import described
from jaxprobe.sweeps.effects import tokens_name
from jaxprobe.sweeps.pending import Options, Pending, Prompts, over_prompts
from jaxprobe.sweeps.sweep import chosen_layers, grid, pending, single_valued
from jaxprobe.util.arrays import AnyArray, as_array

CONTROLS = ("random", "orthogonal")
STRENGTHS = (-2.0, -1.0, -0.5, 0.5, 1.0, 2.0)


def sweep_steer(
    model: Model,
    params: Params,
    prompt: Prompts,
    directions: Float[AnyArray, "*layer width"],
    metric: MetricLike = margin,
    *,
    strengths: Iterable[float] = STRENGTHS,
    mode: SteeringMode = "add",
    site: DirectionSite = "resid_post",
    at: Selector = "text",
    layers: Indices = None,
    draws: int = 3,
    seed: int = 0,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Steers along a direction at each layer and strength in turn, beside control directions of the same length.

    Args:
        model: The model, from `jp.load`.
        params: Its weights.
        prompt: One prompt, or a list of them, which gives the result a leading dimension `example`.
        directions: One vector `[width]` for all layers, or one for each layer of the model, as `jp.mean_difference`
            gives them. They are not normalised.
        metric: What to measure. It must return one number.
        strengths: The multiples of the direction to add. They are ignored when it is projected out.
        mode: Whether to `add` the direction or to `project_out` the component along it.
        site: The site to edit.
        at: The tokens to edit.
        layers: The layers to sweep. By default, all of them.
        draws: How many control directions of each kind to draw. With 0, the result has no controls.
        seed: The seed of those draws.
        **options: `fixed`, `cache`, `progress` and `noise_floor`, as described in `jp.sweep`.

    Returns:
        A dataset of `effect[layer, strength]`, `baseline` and the controls. `random` and `orthogonal` are the mean
        effects of random directions, and of random directions orthogonal to yours. `controls[control, draw, ...]` has
        each draw. Projecting out gives no dimension `strength`.

    Example:
        ```python
        directions = jp.mean_difference(model, params, prompt, corrupt)
        result = jp.sweep_steer(model, params, corrupt, directions, strengths=[1, 2], draws=2)
        print((result.effect - result.random).to_pandas())
        ```
    """
    check_steering(site, mode)
    check_draws(draws, 0)
    config, vectors = model.config, np.asarray(as_array(directions, np.float32))
    if vectors.shape not in ((config.width,), (config.layers, config.width)):
        raise InputError(
            f"Directions have shape [{config.width}] or [{config.layers}, {config.width}], not {vectors.shape}."
        )
    vectors = np.broadcast_to(vectors, (config.layers, config.width))
    with_controls = np.concatenate([vectors[None], *control_directions(vectors, draws, seed)])
    over: dict[str, Any] = {"vector": range(len(with_controls)), "layer": chosen_layers(model, layers)}
    if mode == "add":
        over["strength"] = list(dict.fromkeys(map(float, strengths)))
    cells = grid(over)
    values = with_controls[cells["vector"], cells["layer"]]
    if mode == "add":
        values *= cells["strength"][:, None].astype(np.float32)

    def start(context: Context) -> Pending:
        group = select(context.prompt, at)
        if mode == "add":
            template = steer(vectors[0], 0, site=site, at=group)
        else:
            template = project_out(site, vectors[0], layers=0, at=group)
        edits = vary(template, layers=cells["layer"], **dict.fromkeys(template.args, values))
        swept = pending(context, [numbered(edits)], metric, over).then(partial(_beside_controls, draws))
        return swept.then(partial(described, sweep="steer", at=tokens_name(context.prompt, at), mode=mode))

    return over_prompts(model, params, start, options, prompt)


def _beside_controls(draws: int, swept: xr.DataArray | xr.Dataset) -> xr.Dataset:
    """The direction's effects, with the controls' beside them."""
    effects = single_valued(swept, "Steering")
    result = effects.isel(vector=0, drop=True).to_dataset().reset_coords("baseline")
    if draws:
        drawn, dims = effects.values[1:].reshape(2, draws, *effects.shape[1:]), effects.dims[1:]
        for name, own in zip(CONTROLS, drawn, strict=True):
            result[name] = dims, own.mean(0), effects.attrs | {"long_name": f"{effects.long_name}, {name} directions"}
        result["controls"] = xr.DataArray(drawn, {"control": list(CONTROLS)}, ("control", "draw", *dims))
    return result


def control_directions(
    vectors: Float[np.ndarray, "layer width"], draws: int, seed: int
) -> Float[np.ndarray, "2 draw layer width"]:
    """Random directions, and others orthogonal to each layer's own, all as long as it."""
    noise = np.random.default_rng(seed).standard_normal((2, draws, *vectors.shape))
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    units = vectors / np.where(lengths > 0, lengths, 1)
    noise[1] -= units * np.sum(noise[1] * units, -1, keepdims=True)
    return (noise * lengths / np.linalg.norm(noise, axis=-1, keepdims=True)).astype(np.float32)
