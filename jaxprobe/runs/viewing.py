"""Making the views and thumbnails of a run's examples, while the model and the pictures are at hand."""

import base64
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

import numpy as np
import xarray as xr

from jaxprobe.engine.prefix import PrefixCache
from jaxprobe.engine.unedited import observe
from jaxprobe.interventions.captures import Capture
from jaxprobe.model.model import Model, Params
from jaxprobe.prompts.geometry import THUMBNAIL
from jaxprobe.prompts.images import load_image
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.runs.examples import Pictured, picture_of
from jaxprobe.runs.summaries import has
from jaxprobe.runs.views import MAX_OVERLAY_SIDE, MEAN_ATTENTION, Thumbnails, View
from jaxprobe.sweeps.inspection import inspect_heads
from jaxprobe.util.display import image_bytes, shrunk

EXAMPLES_SHOWN = 3
HEADS_SHOWN = 12
_MOST_THUMBNAILS, _THUMBNAIL_SIDE, _THUMBNAIL_QUALITY = 300, 96, 60
_MOST_WEIGHTS = 900_000  # of attention in all views, which take 2.4 MB of a report


def strongest_heads(result: xr.Dataset, count: int = HEADS_SHOWN) -> list[tuple[int, int]]:
    """By the size of their effect. After the first half, significant ones come first. None of the tower's are."""
    effect = result.get("effect")
    if effect is None or set(effect.dims) != {"layer", "head"} or "tower" in effect.attrs:
        return []
    if effect.dtype.kind != "f" or any(effect[dim].dtype.kind not in "iu" for dim in effect.dims):
        return []
    effect = effect.transpose("layer", "head")
    sizes = np.abs(effect.values).ravel()
    is_marked = has(result, "significant", *effect.dims)
    significant = result.significant.transpose(*effect.dims).values.ravel() == 1 if is_marked else sizes < 0
    order = [*np.argsort(-sizes, stable=True)[: count // 2], *np.lexsort((-sizes, ~significant))]
    cells = [cell for cell in dict.fromkeys(order) if np.isfinite(sizes[cell])][:count]
    places = (divmod(cell, effect.sizes["head"]) for cell in cells if effect.attrs.get("ranked", True))
    return [(int(effect["layer"][row]), int(effect["head"][column])) for row, column in places]


def view_of(label: str, prompt: Prompt) -> View:
    notes, scoring = prompt.notes, prompt.inputs.scoring
    return View(
        label=label,
        tokens=prompt.asked_pieces,
        answers=[
            notes.chat.tokenizer.decode(ids[kept].tolist())
            for ids, kept in zip(scoring.targets, scoring.mask, strict=True)
        ],
        images=[placed.picture for placed in notes.images],
        processed=[tile for placed in notes.images for tile in placed.layout.processed()],
        arrays=_places(prompt),
    )


def inspected_views(
    model: Model,
    params: Params,
    prompts: Mapping[str, Prompt],
    heads: list[tuple[int, int]],
    cache: PrefixCache | None,
) -> list[View]:
    """A view for each label's prompt, with what the heads do on it."""
    views = []
    for label, prompt in prompts.items():
        view = view_of(label, prompt)
        if heads:
            found = inspect_heads(model, params, prompt, heads, _MOST_WEIGHTS // len(prompts), cache)
            view = replace(view, arrays=view.arrays.merge(found))
        views.append(view)
    return views


def mean_attention(model: Model, params: Params, prompt: Prompt, cache: PrefixCache) -> dict[str, np.ndarray]:
    """The overlay of the last token's attention, for a prompt with one picture."""
    if len(prompt.notes.images) != 1:
        return {}
    pattern = observe(model, params, prompt, Capture(pattern=prompt.last), cache).pattern
    width, height = prompt.geometry().size
    shrink = MAX_OVERLAY_SIDE / max(width, height)
    size = max(1, round(width * shrink)), max(1, round(height * shrink))
    return {MEAN_ATTENTION: prompt.to_pixels(np.asarray(pattern)[list(model.config.attention_layers)], size=size)}


def thumbnails_of(pictures: Mapping[str, Pictured]) -> Thumbnails:
    """`pictures` are by the example's id, and the first few hundred distinct ones are kept."""
    firsts = {name: own[0] if isinstance(own, tuple) else own for name, own in pictures.items() if own}
    numbers = {own: number for number, own in enumerate(islice(dict.fromkeys(firsts.values()), _MOST_THUMBNAILS))}
    small = (shrunk(load_image(picture_of(own)), _THUMBNAIL_SIDE) for own in numbers)
    jpegs = [base64.b64encode(image_bytes(own, "jpeg", _THUMBNAIL_QUALITY)).decode() for own in small]
    return Thumbnails(jpegs, {name: numbers.get(own) for name, own in firsts.items()})


def _places(prompt: Prompt) -> xr.Dataset:
    parts = []
    for number, placed in enumerate(prompt.notes.images):
        geometry = placed.layout.geometry
        columns = {
            "position": ("cell", placed.positions),
            "picture": ("cell", np.full(len(placed.positions), number)),
            "in_thumbnail": ("cell", geometry.views == THUMBNAIL),
            "rectangle": (("cell", "edge"), geometry.rectangles / (geometry.size * 2)),
        }
        parts.append(xr.Dataset(columns))
    return xr.concat(parts, "cell") if parts else xr.Dataset()
