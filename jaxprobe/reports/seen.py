"""What the model saw, for the page: each view's tokens and pictures, and the data of the explorer's side panel."""

import base64
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float
from PIL import Image

from jaxprobe.reports.quantities import show
from jaxprobe.reports.scales import Scale, attention_strength, css_colours
from jaxprobe.runs.views import MAX_PICTURE_SIDE, View, shrink
from jaxprobe.util.display import data_uri, folded, shrunk
from jaxprobe.util.text import printable, visible

_OVERLAY_SIDE = 96
_PIXELS = 1_500_000
_FEW = 3  # tiles, beyond which they are shown small
_TILE_SIDE, _SMALL_TILE_SIDE = 320, 120
_OF_THE_MODEL = "attention of the last token"  # these overlays hold attention weights as they are
ATTENTION_TINTS = css_colours(Scale(0, 1, signed=False).tint(), 65)


def shown_view(view: View, picture_count: int) -> dict[str, Any]:
    """`picture_count` is of all the page's views, whose pictures share a fixed number of pixels."""
    # The other maps are masks, or effects in one unit, and share a scale.
    effects = [values.ravel() for title, values in view.overlays.items() if not _is_attention(title)]
    joined = np.concatenate([np.zeros(0), *effects])
    shared = Scale.covering(joined, signed=bool((joined < 0).any()))
    side = MAX_PICTURE_SIDE if view.illustrates else int(np.sqrt(_PIXELS / max(picture_count, 1)))
    tile_side = _TILE_SIDE if len(view.processed) <= _FEW else _SMALL_TILE_SIDE
    return {
        "label": printable(view.label),
        "illustrates": view.illustrates,
        "tokens": list(folded(view.tokens)),
        "token_count": len(view.tokens),
        "answers": [printable(answer) for answer in view.answers],
        "images": [(data_uri(shrunk(image, side), "jpeg"), *image.size) for image in view.images],
        "processed": [(data_uri(shrunk(tile, tile_side), "jpeg"), *tile.size) for tile in view.processed],
        "overlays": [
            _overlay(title, values, Scale.covering(values, signed=False) if _is_attention(title) else shared)
            for title, values in view.overlays.items()
            if values.size
        ],
    }


def explored_view(view: View) -> dict[str, Any]:
    arrays = view.arrays
    is_image = set(arrays.position.values.tolist() if "position" in arrays else ())
    return {
        "label": printable(view.label),
        "words": [
            [position, own] for position, own in enumerate(map(visible, view.tokens)) if position not in is_image
        ],
        "imageTokens": arrays.position.values.tolist() if "position" in arrays else None,
        "sheets": list(_sheets(view)) if "position" in arrays else [],
        "heads": _heads(arrays) if "attention" in arrays else None,
    }


def _sheets(view: View) -> Any:
    """Each picture's tokens, with the tiles apart from the thumbnail, which covers the same pixels."""
    arrays = view.arrays
    for number, image in enumerate(view.images):
        own = (arrays.picture.values == number) & ~np.isnan(arrays.rectangle.values[:, 0])
        parts = {"thumbnail": own & arrays.in_thumbnail.values, "tiles": own & ~arrays.in_thumbnail.values}
        for part, cells in parts.items():
            if cells.any():
                names = [f"picture {number}"] * (len(view.images) > 1) + [part] * bool(parts["thumbnail"].any())
                yield {
                    "title": ", ".join(names),
                    "picture": number,
                    "aspect": round(image.width / image.height, 4),
                    "cells": np.flatnonzero(cells).tolist(),
                    "boxes": arrays.rectangle.values[cells].astype(float).round(4).tolist(),
                }


def _heads(arrays: xr.Dataset) -> dict[str, Any]:
    attention = arrays.attention.values
    shares = attention[..., arrays.position.values if "position" in arrays else []].sum(-1)
    # Sixteen bits of its square root keep a weight of one in ten thousand to within 0.2%.
    packed = np.round(np.sqrt(np.nan_to_num(attention).clip(0, 1)) * 0xFFFF).astype("<u2")
    tokens = np.vectorize(visible, [object])(arrays.written_token.values)
    return {
        "cells": arrays.heads.values.tolist(),
        "attends": (~np.isnan(attention[:, 0, 0])).tolist(),
        "queries": arrays["query"].values.tolist(),
        "keys": attention.shape[-1],
        "attention": base64.b64encode(packed.tobytes()).decode(),
        "strengths": attention_strength(shares).astype(float).round(3).tolist(),
        "tokens": tokens.tolist(),
        "logits": np.nan_to_num(arrays.written_logit.values).astype(float).round(3).tolist(),
    }


def _is_attention(title: str) -> bool:
    return title.casefold().startswith("attention")


def _overlay(title: str, values: Float[np.ndarray, "height width"], scale: Scale) -> dict[str, Any]:
    values = shrink(values, _OVERLAY_SIDE)
    # A map of pixels repeats each token's value many times, and the page needs it once.
    bits = values.view(np.uint32)
    rows, columns = (np.flatnonzero(np.r_[True, (lines[1:] != lines[:-1]).any(axis=1)]) for lines in (bits, bits.T))
    cells = values[np.ix_(rows, columns)]
    tint = scale.tint(float(attention_strength(np.nansum(cells))) if title.startswith(_OF_THE_MODEL) else 1)
    return {
        "title": printable(title),
        "image": data_uri(Image.fromarray(scale.paint(values, tint))),
        "scale": scale,
        "colours": css_colours(tint),
        "data": {
            "ys": [*(rows / values.shape[0]).round(4).tolist(), 1],
            "xs": [*(columns / values.shape[1]).round(4).tolist(), 1],
            "fields": {printable(title): [show(value) for value in cells.ravel()]},
        },
    }
