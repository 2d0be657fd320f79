"""Any batch of edits as a labelled sweep. Every other sweep is a few lines on this one."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict

import jax
import numpy as np
import xarray as xr

from jaxprobe.core.edits import Edit, Edits, as_edits
from jaxprobe.core.errors import InputError
from jaxprobe.core.indices import Indices, as_indices, check_range
from jaxprobe.core.metrics import MetricLike, as_metric, margin
from jaxprobe.core.progress import progress_bar
from jaxprobe.model.model import Model, Params
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.sweeps.clean import PrefixCache
from jaxprobe.sweeps.engine import Variant, prepare
from jaxprobe.sweeps.noise import is_rounded, measure_noise

Fixed = Edits | Callable[[Prompt], Edits]


class Options(TypedDict, total=False):
    """What every sweep passes on to `sweep`."""

    fixed: Fixed
    cache: PrefixCache | None
    progress: bool | None
    noise_floor: bool


def sweep(
    model: Model,
    params: Params,
    prompt: Prompt,
    edits: Callable[..., Edits] | Iterable[Edits] | Edit,
    metric: MetricLike = margin,
    *,
    over: Mapping[str, Iterable[Any]] | None = None,
    fixed: Fixed = None,
    cache: PrefixCache | None = None,
    progress: bool | None = None,
    noise_floor: bool = False,
) -> Any:
    """The change in `metric` under each variant, as a `DataArray` with the unedited value in its `baseline`.

    Args:
        edits: A function that takes one label of each dimension in `over` by name and returns that cell's edits;
            or a list of variants; or an edit with a leading batch axis, as `jax.vmap(jp.mask_heads)(masks)` gives.
        metric: If it returns more than one number, the result is a `Dataset`: `effect` and `baseline` for an array,
            `<name>` and `<name>_baseline` for each leaf of a pytree.
        over: The labels of each dimension. Without it, variants are numbered.
        fixed: Edits that the baseline and every variant have, applied first; or a function that makes them.
        progress: Show a bar. By default, only on a terminal.
        noise_floor: With bfloat16 weights, redo a few cells in float32 arithmetic and give the largest difference as
            the coordinate `noise_floor`.
    """
    check_single(prompt)
    labels = None if over is None else {name: list(values) for name, values in over.items()}
    for name, values in (labels or {}).items():
        if any(np.ndim(value) for value in values):
            raise InputError(f"The labels of {name} must be numbers or strings. Sweep over indices or names instead.")
    variants = _variants(edits, labels)
    labels = {"variant": list(range(len(variants)))} if labels is None else labels
    if not variants or len(variants) != math.prod(map(len, labels.values())):
        sizes = {name: len(values) for name, values in labels.items()}
        raise InputError(f"There are {len(variants)} variants for the labels {sizes}. Give one for each, and some.")
    bound = as_metric(metric, prompt)
    common = fixed_edits(fixed, prompt)
    with progress_bar("Sweeping", progress) as advance:
        prepared = prepare(model, params, prompt, variants, bound, common, cache)
        baseline, effects = prepared.run(advance)

    result: xr.DataArray | xr.Dataset
    if isinstance(effects, np.ndarray):
        effect, unedited = labelled("effect", bound.name, baseline, effects, labels)
        result = (
            effect.assign_coords(baseline=unedited)
            if unedited.ndim == 0
            else xr.Dataset({"effect": effect, "baseline": unedited})
        )
    else:
        result = xr.Dataset()
        for (path, own), values in zip(jax.tree.leaves_with_path(baseline), jax.tree.leaves(effects), strict=True):
            name = jax.tree_util.keystr(path, simple=True, separator="_")
            result[name], result[f"{name}_baseline"] = labelled(name, name, own, values, labels)
    if noise_floor and is_rounded(params):
        about = {"long_name": "bfloat16 noise floor"}
        result = result.assign_coords(noise_floor=((), measure_noise(prepared, variants, effects), about))
    return result


def fixed_edits(fixed: Fixed, prompt: Prompt) -> Variant:
    return as_edits(fixed(prompt) if callable(fixed) else fixed)


def check_single(prompt: Prompt) -> None:
    if not isinstance(prompt, Prompt) or prompt.is_batch:
        raise InputError("A sweep takes one prompt. For several, loop with one jp.PrefixCache, or use jp.Study.")


def chosen_layers(model: Model, layers: Indices) -> list[int]:
    indices = as_indices(layers, "layers")
    check_range(indices, model.config.layers, "layer")
    return list(range(model.config.layers)) if indices is None else list(dict.fromkeys(indices.tolist()))


def as_dataset(result: xr.DataArray | xr.Dataset) -> xr.Dataset:
    """A sweep's result with `baseline`, and any `exact` and `noise_floor`, as variables."""
    dataset = result if isinstance(result, xr.Dataset) else result.to_dataset(name=result.name or "effect")
    return dataset.reset_coords([name for name in ("baseline", "exact", "noise_floor") if name in dataset.coords])


def single_valued(result: xr.DataArray | xr.Dataset, what: str) -> xr.DataArray:
    if isinstance(result, xr.Dataset):
        raise InputError(f"{what} needs a metric that returns one number. For several, use jp.sweep.")
    return result


def _variants(edits: Any, labels: dict[str, list[Any]] | None) -> list[Variant]:
    if callable(edits):
        if labels is None:
            raise InputError("A function of labels needs them: pass over={'layer': range(...), ...}.")
        return [as_edits(edits(**dict(zip(labels, cell, strict=True)))) for cell in itertools.product(*labels.values())]
    listed = [edits] if isinstance(edits, Edit) else list(edits)
    if not listed or not all(isinstance(edit, Edit) and edit.active.ndim == 2 for edit in listed):
        return [as_edits(variant) for variant in listed]
    stacked = jax.device_get(tuple(listed))
    if len({len(edit.active) for edit in stacked}) > 1:
        raise InputError("These batches of edits differ in size. Each holds one edit for each variant.")
    return [jax.tree.map(lambda leaf, row=row: leaf[row, ...], stacked) for row in range(len(stacked[0].active))]


def labelled(
    name: str, metric: str, baseline: np.ndarray, effects: np.ndarray, labels: dict[str, list[Any]]
) -> tuple[xr.DataArray, xr.DataArray]:
    shape = tuple(map(len, labels.values()))
    effects = effects.reshape(shape + effects.shape[1:])
    if not np.isfinite(baseline).all():
        raise InputError(f"The unedited {metric} is not finite. Check the weights and the metric.")
    if not np.isfinite(effects).all():
        cell = np.argwhere(~np.isfinite(effects))[0]
        where = ", ".join(f"{dim} {values[index]}" for (dim, values), index in zip(labels.items(), cell, strict=False))
        raise InputError(f"The {metric} is not finite at {where}. Weaken the edit, or check its values.")
    own_dims = [f"{name}_axis_{axis}" for axis in range(np.ndim(baseline))]
    attrs = {"long_name": f"change in {metric}", "metric": metric}
    return (
        xr.DataArray(effects, labels, [*labels, *own_dims], name, attrs),
        xr.DataArray(baseline, dims=own_dims, attrs={"long_name": f"unedited {metric}"}),
    )
