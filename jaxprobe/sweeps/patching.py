"""Activation patching between a clean and a corrupt prompt.

Activation patching, also called causal tracing, runs one prompt with a part of its activations taken from another.
Denoising writes clean activations into the corrupt run, and finds the parts that suffice to restore the answer.
Noising writes corrupt activations into the clean run, and finds the parts that the answer needs.

In this module, the source is the run that is read and the target is the run that is patched.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Unpack, get_args

import jax
import numpy as np
import xarray as xr
from jaxtyping import Float, Int

from jaxprobe.engine.context import Context
from jaxprobe.engine.prefix import PrefixCache
from jaxprobe.engine.unedited import observe, unedited_outputs
from jaxprobe.engine.variants import Variants, numbered, vary
from jaxprobe.errors import InputError, unknown
from jaxprobe.interventions.captures import Capture
from jaxprobe.interventions.edits import Edit, replace
from jaxprobe.interventions.groups import Group
from jaxprobe.interventions.indices import Indices
from jaxprobe.interventions.metrics import MetricLike, as_metric, margin
from jaxprobe.interventions.sites import SITES, SiteName, TowerName, check_units, editable_site, in_tower
from jaxprobe.model.model import Model, Params
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.prompts.selectors import Selector, select
from jaxprobe.sweeps.alignment import Alignment, align
from jaxprobe.sweeps.descriptions import described
from jaxprobe.sweeps.doubts import note_answers, note_order
from jaxprobe.sweeps.effects import marked, tokens_name, without_missing_heads
from jaxprobe.sweeps.estimates import Estimate
from jaxprobe.sweeps.means import activations
from jaxprobe.sweeps.methods import Method, SweepMethod, over_prompts_by, sweep_by
from jaxprobe.sweeps.pending import Fixed, Options, Prompts, check_single, fixed_edits, then
from jaxprobe.sweeps.sweep import Labels, chosen_layers, existing, grid, single_valued
from jaxprobe.util.arrays import pad_to

PatchBy = Literal["group", "position", "head", "cell"]
GRIDS = get_args(PatchBy)
PatchDirection = Literal["denoise", "noise"]
DIRECTIONS = get_args(PatchDirection)
DEFAULT_TOKENS = {"position": "text", "head": "all", "cell": "image"}


def sweep_patch(
    model: Model,
    params: Params,
    clean: Prompts,
    corrupt: Prompts,
    metric: MetricLike = margin,
    *,
    by: PatchBy = "group",
    groups: Sequence[str] | Mapping[str, Selector] | None = None,
    at: Selector | None = None,
    site: SiteName | None = None,
    direction: PatchDirection = "denoise",
    layers: Indices = None,
    method: Method = "exact",
    steps: int | None = None,
    candidates: int | None = None,
    tower: TowerName = "decoder",
    **options: Unpack[Options],
) -> xr.Dataset:
    """Runs activation patching: writes one prompt's activations into the other's run, one layer and part at a time.

    The n-th token of a group in one prompt stands for its n-th token in the other. The prompts may therefore differ
    in length, but each patched group must have the same size in both.

    Args:
        model: The model, from `jp.load`.
        params: Its weights.
        clean: The clean prompt, or a list of them, which gives the result a leading dimension `example`.
        corrupt: The corrupt prompt, which must score the same answers in the same order. Beside a list, give one
            for each clean prompt, or one for all.
        metric: What to measure. It must return one number.
        by: What is patched at a time: each token `group`, each token `position`, each `head`, or each image `cell`.
        groups: For patching by group, a list of the groups' names, or a dict from a label to each group. The
            default is `image`, `text` and `last`.
        at: For the other kinds, the tokens to patch. The default is `text` by position, `all` by head and `image`
            by cell.
        site: The site to patch. The default is `z` by head, and `resid_post` otherwise. `attn_scores` and `pattern`
            need prompts of one length, and the method `exact`.
        direction: `denoise` writes the clean activations into the corrupt run, and `noise` does the reverse.
        layers: The layers to sweep. By default, all of them.
        method: `exact`, `frozen`, `gradient` (attribution patching), `integrated` or `screened`, as in
            `jp.sweep_heads`. By cell, `frozen` runs the patched token exactly, beside the text.
        steps: For `integrated`, the number of gradients for each layer and group. The default is 4.
        candidates: For `screened`, the number of cells to measure, as in `jp.sweep_heads`.
        tower: With `vision`, the site is the vision tower's, and the default tokens are the picture's. A `position` is
            then one of the tower's, and a `cell` is all patches of one image token.
        **options: `fixed`, `cache`, `progress` and `noise_floor`, as described in `jp.sweep`. Fixed edits hold in
            both runs, so those with token groups must be given as a function of the prompt.

    Returns:
        A dataset of the metric's `clean`, `corrupt` and `patched` values, and the `effect`, which is the patched
        value less the unpatched one. The last two are labelled `[group, layer]`, `[layer, position]`, `[layer, cell]`
        or `[layer, head]`. At the sites `k` and `v`, `kv_head` takes the place of `head`.

    Example:
        ```python
        result = jp.sweep_patch(model, params, prompt, corrupt, groups=["image", "last"])
        restored = (result.patched - result.corrupt) / (result.clean - result.corrupt)
        print(restored.to_pandas())
        ```
    """
    patched, how = patched_site(by, site, tower), SweepMethod(method, steps, candidates)
    how.check(patched, metric)
    chosen = chosen_layers(model, layers, patched)

    def start(context: Context, corrupt: Prompt) -> Any:
        parts = patch_parts(*source_and_target(context.prompt, corrupt, direction), by, groups, at, patched)
        source, target = both_runs(context, corrupt, direction, options.get("fixed"))
        values, rows = _source_values(source, target.prompt, patched, parts)
        over: dict[str, Any]
        if by == "group":
            over = {"group": list(parts), "layer": chosen}
        elif by == "head":
            over = {"layer": chosen, "kv_head" if SITES[patched].has_kv_heads else "head": range(values.shape[1])}
        else:
            over = {"layer": chosen, by: list(parts)}
        variants = _patches(model, patched, by, parts, over, values, rows)
        swept = sweep_by(how, target, variants, metric, over, partial(_estimates, patched, by, parts, values))
        complete = patch_result(source, target, metric, direction)

        def finish(result: xr.DataArray | xr.Dataset) -> xr.Dataset:
            effects = marked(single_valued(result, "Patching"), patched)
            if by == "position" and SITES[patched].stack != "vision":
                effects = effects.assign_coords(token=(by, np.array(target.prompt.pieces)[list(parts)].tolist()))
            name = None if at is None else tokens_name(target.prompt, at, patched)
            if by == "head":
                effects = effects.assign_attrs(at="all" if name is None else name)
            what = {"by": by, "at": name, "groups": list(parts) if by == "group" else None, "direction": direction}
            result = described(marked(complete(effects), patched), "patch", site=patched, **what)
            return without_missing_heads(result, model.config) if patched == "z" else result

        return then(swept, finish)

    return over_prompts_by(how, model, params, start, options, clean, corrupt)


def freeze_attention(
    model: Model,
    params: Params,
    prompt: Prompt,
    *,
    at: Selector = "all",
    layers: Indices = None,
    cache: PrefixCache | None = None,
) -> Edit:
    """Makes an edit that freezes the attention patterns at their unedited values.

    Pass it to a sweep as `fixed`. An effect then travels only through the heads' values and the MLPs, and not through
    changes in where the heads attend.

    Args:
        model: The model, from `jp.load`.
        params: Its weights.
        prompt: The prompt whose patterns are recorded. The edit fits only this prompt, so give `jp.sweep_patch` or a
            list of prompts a function: `fixed=functools.partial(jp.freeze_attention, model, params)`.
        at: The query tokens whose rows are frozen.
        layers: The layers to freeze. By default, all of them.
        cache: A `jp.PrefixCache`, to share the work on each picture with other calls.

    Returns:
        An edit that replaces the site `pattern`.

    Example:
        ```python
        frozen = jp.freeze_attention(model, params, prompt)
        print(jp.sweep_layers(model, params, prompt, part="mlp", fixed=frozen).values)
        ```
    """
    check_single(prompt)
    group = select(prompt, at)
    rows = True if np.array_equal(group.mask, group.real) else group
    pattern = observe(model, params, prompt, Capture(pattern=rows, layers=layers), cache).pattern
    return replace("pattern", pattern, layers=layers, at=group)


def patched_site(by: str, site: SiteName | None, tower: str) -> SiteName:
    return in_tower(editable_site(site or ("z" if by == "head" else "resid_post")).name, tower)


def source_and_target(clean: Prompt, corrupt: Prompt, direction: str) -> tuple[Prompt, Prompt]:
    for prompt in (clean, corrupt):
        check_single(prompt)
    if direction not in DIRECTIONS:
        raise unknown("direction", direction, DIRECTIONS)
    if not np.array_equal(clean.inputs.scoring.targets, corrupt.inputs.scoring.targets):
        raise InputError(
            "The clean and corrupt prompts score different answers. Give both the clean prompt's, in order."
        )
    return (clean, corrupt) if direction == "denoise" else (corrupt, clean)


def patch_parts(
    source: Prompt,
    target: Prompt,
    by: str,
    groups: Sequence[str] | Mapping[str, Selector] | None,
    at: Selector | None,
    site: str,
) -> dict[Any, Alignment]:
    """The aligned tokens for each label of the sweep. It needs no weights, so it can check a dataset."""
    stack = editable_site(site).stack
    if by not in GRIDS:
        raise unknown("thing to patch by", by, GRIDS)
    check_units([SITES[site]], heads=by if by == "head" else None, neurons=None)
    if (groups if by != "group" else at) is not None:
        raise InputError("`groups` goes with patching by group, and `at` with patching by position, head or cell.")
    if SITES[site].is_map:
        align(source, target, "all", site=site)  # a map's columns are all the tokens
    if by == "group":
        if groups is None and stack != "decoder":
            groups = ["image"]
        elif groups is None:
            groups = ["image", "text", "last"] if np.any(target.tokens.image_slot >= 0) else ["text", "last"]
        listed = [groups] if isinstance(groups, str) else groups
        if not isinstance(listed, Mapping) and not all(isinstance(name, str) for name in listed):
            raise InputError("`groups` is a list of names, or a dict from a label to each group.")
        named = listed if isinstance(listed, Mapping) else {name: name for name in listed}
        if not named:
            raise InputError("There is nothing to patch: `groups` is empty. Name one or more.")
        return {name: align(source, target, selector, name, site) for name, selector in named.items()}
    default = "image" if by == "position" and stack != "decoder" else DEFAULT_TOKENS[by]
    aligned = align(source, target, default if at is None else at, site=site)
    if by == "head":
        return {"": aligned}
    if stack == "vision":
        return _tower_parts(target, by, aligned)
    slots = np.asarray(target.tokens.image_slot)
    if by == "cell" and slots[aligned.group.positions].max() < 0:
        raise InputError("There is nothing to patch: `at` holds no image cell. Choose a group of image tokens.")
    return {
        int(position if by == "position" else slots[position]): Alignment(target.position(position), np.array([origin]))
        for position, origin in zip(aligned.group.positions, aligned.sources, strict=True)
        if by == "position" or slots[position] >= 0
    }


def _tower_parts(target: Prompt, by: str, aligned: Alignment) -> dict[Any, Alignment]:
    """Each of the aligned patches, or those of each image token."""
    whole = aligned.group
    if by == "position":
        masks = {int(position): np.arange(len(whole.mask)) == position for position in whole.positions}
    else:
        masks = {cell: target.position(own).any_patches().mask for cell, own in enumerate(target.image.positions)}
    return {
        label: Alignment(whole.replace(mask=mask & whole.mask), aligned.sources[mask[whole.positions]])
        for label, mask in masks.items()
        if np.any(mask & whole.mask)
    }


def both_runs(clean: Context, corrupt: Prompt, direction: str, fixed: Fixed = None) -> tuple[Context, Context]:
    """The contexts of the source and the target, which share a cache. `fixed` is the option as the user gave it."""
    if not callable(fixed) and any(isinstance(own, Group) for edit in clean.fixed for own in edit.groups):
        raise InputError(
            "Fixed edits hold in both runs, and a token group belongs to one prompt. "
            "Pass a function that makes the edits from a prompt: fixed=lambda prompt: ..."
        )
    clean = clean.with_cache()
    corrupted = clean.for_prompt(corrupt, fixed_edits(fixed, corrupt))
    source, target = (clean, corrupted) if direction == "denoise" else (corrupted, clean)
    return source, dataclasses.replace(target, source=source.prompt)


def patch_result(
    source: Context, target: Context, metric: MetricLike, direction: str
) -> Callable[[xr.DataArray], xr.Dataset]:
    """A function that puts the clean, corrupt and patched values beside the effects.

    The source run's value is measured now, while the cache holds both pictures. As everywhere in the sweep, the
    metric's baseline is the unpatched target run.
    """
    of_target, of_source = as_metric(metric, target.prompt), as_metric(metric, source.prompt)
    baseline = unedited_outputs(target, of_target.capture)
    outputs = unedited_outputs(source, of_source.capture)
    value = jax.device_get(of_source(baseline, outputs))
    if (
        source.checks_answers and of_source.name != "kl"
    ):  # the target's are checked by its sweep, if it is the clean run
        note_answers(source.prompt, outputs.token_logprobs, int(outputs.next_logits.argmax()))

    def complete(effects: xr.DataArray) -> xr.Dataset:
        name, unpatched, own = effects.attrs["metric"], effects.baseline.variable, np.asarray(value, np.float32)
        if not np.isfinite(own).all():
            raise InputError(f"The unedited {name} is not finite. Check the weights and the metric.")
        effects = effects.drop_vars("baseline")
        clean, corrupt = (own, unpatched.values) if direction == "denoise" else (unpatched.values, own)
        note_order(name, float(clean), float(corrupt))
        return xr.Dataset(
            {
                "clean": (unpatched.dims, clean, {"long_name": f"clean {name}"}),
                "corrupt": (unpatched.dims, corrupt, {"long_name": f"corrupt {name}"}),
                "patched": (effects + unpatched).assign_attrs(long_name=f"patched {name}", metric=name),
                "effect": effects,
            }
        )

    return complete


def _source_values(
    source: Context, target: Prompt, site: str, parts: dict[Any, Alignment]
) -> tuple[Float[np.ndarray, "layer *head row feature"], Int[np.ndarray, " row"]]:
    """The source's activations, and the position of each of their rows."""
    if not SITES[site].is_map:
        values = activations(source, site)
        return values, np.arange(values.shape[-2])
    # Only the rows in use: all of them would be layers x heads x tokens x tokens.
    rows = np.unique(np.concatenate([part.sources for part in parts.values()]))
    wanted: dict[str, Any] = {
        site: (source.prompt.patch if SITES[site].stack == "vision" else source.prompt.position)(rows)
    }
    maps = unedited_outputs(source, Capture(**wanted)).captured[site]
    return pad_to(maps, len(select(target, "all", site).mask), -1), rows


def _patches(
    model: Model,
    site: SiteName,
    by: str,
    parts: dict[Any, Alignment],
    over: Labels,
    values: Float[np.ndarray, "layer *head row feature"],
    rows: Int[np.ndarray, " row"],
) -> list[Variants]:
    """One variant for each cell of `over`. `values` are the source's activations at the positions `rows`."""
    layers = np.array(over["layer"])
    if len(layers) < len(values) or (np.diff(layers) < 0).any():
        values = values[layers]
    masks = np.stack([part.group.mask for part in parts.values()])
    if by == "cell" and SITES[site].stack == "vision":  # several patches each, so the cells share a layer's values
        whole = _joined(parts)
        placed = Alignment(whole.group, np.searchsorted(rows, whole.sources)).place(values)
        templates = (replace(site, own, layers=n, at=whole.group) for n, own in zip(layers, placed, strict=True))
        return [numbered(vary(own, at=masks), first=index * len(masks)) for index, own in enumerate(templates)]
    if by in ("position", "cell"):  # one token each
        sources = np.searchsorted(rows, np.concatenate([part.sources for part in parts.values()]))
        own = np.moveaxis(values[..., sources, :], -2, 1).reshape(-1, *values.shape[1:-2], 1, values.shape[-1])
        template = replace(site, own[0], layers=0, at=next(iter(parts.values())).group)
        return [numbered(vary(template, layers=grid(over)["layer"], value=own, at=np.tile(masks, (len(layers), 1))))]

    variants = []
    for index, part in enumerate(parts.values()):
        by_position = not SITES[site].is_map and len(part.sources) > 1
        own = part.place(values) if by_position else values[..., np.searchsorted(rows, part.sources), :]
        if by == "head":
            cell_layers, heads = grid(over).values()
            template = replace(site, own[0, 0], layers=0, heads=0, at=part.group)
            where = {"layers": cell_layers, "units": heads, **existing(model, site, cell_layers, heads)}
            edits = vary(template, value=own.reshape(-1, *own.shape[2:]), **where)
        else:
            edits = vary(replace(site, own[0], layers=0, at=part.group), layers=layers, value=own)
        variants.append(numbered(edits, first=index * len(layers)))
    return variants


def _estimates(
    site: SiteName, by: str, parts: dict[Any, Alignment], values: np.ndarray, estimate: Estimate
) -> Float[np.ndarray, "*cell token"]:
    """Attribution patching of the same cells as `_patches`, with each token's share of the estimate."""

    def shares(part: Alignment) -> Float[np.ndarray, "layer head token"]:
        return estimate(replace(site, part.place(values), at=part.group))

    if by == "head":
        return shares(parts[""])
    if by == "group":  # groups may overlap, so each has a pass of its own
        return np.stack([shares(part).sum(1) for part in parts.values()])
    by_token = shares(_joined(parts)).sum(1)
    return np.stack([by_token[:, part.group.positions].sum(1) for part in parts.values()], 1)[..., None]


def _joined(parts: dict[Any, Alignment]) -> Alignment:
    """Parts that do not overlap, as one."""
    targets, sources = (
        np.concatenate(own) for own in zip(*((p.group.positions, p.sources) for p in parts.values()), strict=True)
    )
    group = next(iter(parts.values())).group
    return Alignment(group.replace(mask=np.isin(np.arange(len(group.mask)), targets)), sources[np.argsort(targets)])
