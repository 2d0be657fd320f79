"""The part of the report that shows an example as the model saw it."""

import itertools
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image

from jaxprobe.reports.colours import Scale, data_uri
from jaxprobe.reports.quantities import printable, show
from jaxprobe.runs.views import View, shrink

_SHORTEST_FOLD = 4
_OVERLAY_SIDE = 96


def seen(view: View) -> dict[str, Any]:
    """What the template needs for one view."""
    # Signed maps are effects in one unit and share a scale. Attention maps differ too much in mass for that.
    effects = [values.ravel() for title, values in view.overlays.items() if not _is_attention(title)]
    shared = Scale.covering(np.concatenate([np.zeros(0), *effects]), signed=True)
    width, height = view.images[0].size if view.images else (1, 1)
    return {
        "label": printable(view.label),
        "tokens": _folded(view.tokens),
        "token_count": len(view.tokens),
        "answers": [printable(answer) for answer in view.answers],
        "images": [data_uri(image, "jpeg") for image in view.images],
        "processed": [(data_uri(tile), *tile.size) for tile in view.processed],
        "aspect": width / height,
        "overlays": [
            _overlay(title, values, Scale.covering(values, signed=False) if _is_attention(title) else shared)
            for title, values in view.overlays.items()
            if values.size
        ],
    }


def _is_attention(title: str) -> bool:
    return title.casefold().startswith("attention")


def _folded(tokens: list[str]) -> list[tuple[str, int, int]]:
    """Each piece with its position and its count; only long runs, such as image tokens, count more than one."""
    pieces, position = [], 0
    for token, run in itertools.groupby(tokens):
        length = len(list(run))
        count = length if length >= _SHORTEST_FOLD else 1
        pieces += [(printable(token), start, count) for start in range(position, position + length, count)]
        position += length
    return pieces


def _overlay(title: str, values: Float[np.ndarray, "height width"], scale: Scale) -> dict[str, Any]:
    values = shrink(values, _OVERLAY_SIDE)
    colours = scale.paint(values)
    strength = np.clip(np.abs(values) / scale.high, 0, 1) if scale.high > 0 else np.zeros_like(values)
    colours[..., 3] = np.nan_to_num(255 * (0.35 + 0.5 * strength))
    # A map of pixels repeats each token's value many times; the hover data needs it once.
    bits = values.view(np.uint32)
    rows, columns = (np.flatnonzero(np.r_[True, (lines[1:] != lines[:-1]).any(axis=1)]) for lines in (bits, bits.T))
    return {
        "title": printable(title),
        "image": data_uri(Image.fromarray(colours)),
        "scale": scale,
        "hover": {
            "row_starts": (rows / values.shape[0]).round(4).tolist(),
            "column_starts": (columns / values.shape[1]).round(4).tolist(),
            "fields": {printable(title): [show(value) for value in values[np.ix_(rows, columns)].ravel()]},
        },
    }
