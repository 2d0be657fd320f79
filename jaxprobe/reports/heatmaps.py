"""A two-dimensional quantity as a heatmap: in the page, and as a PNG file."""

import io
import math
import textwrap
import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from jaxprobe.reports.colours import Scale, data_uri
from jaxprobe.reports.quantities import Quantity, is_text, labels, printable, shorten

_STRONGEST = 10
_LABEL_PITCH = 14  # pixels that one line of small text needs
_ANNOTATION_LENGTH = 9


def heatmap(quantity: Quantity, scale: Scale) -> dict[str, Any]:
    """What the template needs. The cells are one stretched image, which keeps very wide maps light."""
    array = quantity.values
    rows, columns = (labels(array, dim) for dim in array.dims)
    text = quantity.companions.get("text")
    width = 60 if text is not None else int(np.clip(600 // len(columns), _LABEL_PITCH, 56))
    height = int(np.clip(520 // len(rows), 16, 34))
    colours = scale.paint(array.values)
    dark = colours[..., :3] @ [0.299, 0.587, 0.114] < 140
    marked = np.argwhere(quantity.companions["significant"].values if "significant" in quantity.companions else [[]])
    written = np.ndenumerate(text.values) if text is not None else ()
    row_name, column_name = map(printable, array.dims)
    return {
        "kind": "heatmap",
        "row_name": row_name,
        "column_name": column_name,
        "rows": [shorten(label, 28) for label in rows],
        "columns": [shorten(label, 18) for label in columns],
        "upright": max(map(len, columns)) * 6.5 <= width,
        "cell_width": width,
        "cell_height": height,
        "image": data_uri(Image.fromarray(colours)),
        "marks": [(row, column, dark[row, column]) for row, column in marked],
        "texts": [(*cell, dark[cell], shorten(printable(word), _ANNOTATION_LENGTH)) for cell, word in written],
        "scale": scale,
        "hover": {
            "rows": [f"{row_name} {label}" for label in rows],
            "columns": [f"{column_name} {label}" for label in columns],
            "fields": quantity.fields(),
        },
    }


def strongest_cells(quantity: Quantity) -> dict[str, Any]:
    """The cells furthest from zero, or the highest ones on a sequential scale."""
    array = quantity.values
    values = array.values.astype(float).ravel()
    order = np.argsort(-(np.abs(values) if quantity.signed else values), kind="stable")[:_STRONGEST]
    rows, columns = (labels(array, dim) for dim in array.dims)
    fields = quantity.fields()
    return {
        "columns": [*map(printable, array.dims), *fields],
        "rows": [
            [rows[cell // len(columns)], columns[cell % len(columns)], *(field[cell] for field in fields.values())]
            for cell in order
            if not np.isnan(values[cell])
        ],
    }


def heatmap_png(quantity: Quantity, scale: Scale, title: str) -> bytes:
    array = quantity.values
    height, width = array.shape
    size = (np.clip(3 + 0.22 * width, 6, 18), np.clip(2 + 0.16 * height, 3, 10))
    buffer = io.BytesIO()
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # tokens come in every script; the page shows them all
        figure = Figure(figsize=size, layout="constrained")
        axes = figure.add_subplot()
        style: dict[str, Any] = {"cmap": scale.colormap, "vmin": scale.low, "vmax": scale.high}
        image = axes.imshow(array.values.astype(float), aspect="auto", interpolation="nearest", **style)
        figure.colorbar(image, label=shorten(quantity.name, 40), pad=0.02)
        for axis, dim, inches in zip((axes.yaxis, axes.xaxis), array.dims, size[::-1], strict=True):
            names = [shorten(label, 18) for label in labels(array, dim)]
            step = 1 if is_text(array[dim]) and len(names) < 60 else math.ceil(len(names) / (4 * inches))
            axis.set_ticks(range(0, len(names), step), names[::step])
            axis.set_label_text(printable(dim))
            if axis is axes.xaxis and max(map(len, names)) > 4:
                axis.set_tick_params(labelrotation=90)
        if "significant" in quantity.companions:
            rows, columns = np.nonzero(quantity.companions["significant"].values)
            axes.scatter(columns, rows, s=14, color="black", edgecolors="white", linewidths=0.6)
        axes.set_title(textwrap.fill(shorten(title, 200), int(9 * size[0])))
        figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
