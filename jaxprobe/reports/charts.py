"""A quantity as a section of the page: its plots, what their cells say when chosen, and its tables of cells."""

import copy
from typing import Any

import numpy as np
from jaxtyping import Float
from markupsafe import Markup
from matplotlib.figure import Figure
from PIL import Image

from jaxprobe.prompts.labelled import TOKEN_DIMS
from jaxprobe.reports import plots
from jaxprobe.reports.figures import as_svg, make_narrow
from jaxprobe.reports.quantities import Quantity, caption, dim_name, labels, pooled
from jaxprobe.reports.scales import UNDER_WORDS, Scale, css_colours
from jaxprobe.util.display import data_uri
from jaxprobe.util.text import shorten

_LARGEST = 10
MOST_ROWS = 500  # of a table
_MOST_WORDS = 6000  # that are written over a heatmap
_MOST_MARKS = 5000
_LETTER, _LEAST_CELL, _WORD, _PHONE = 7, 15, 64, 220  # widths in pixels
_OVERVIEW = 240  # columns
_SMALLEST_TEXT = 1.1  # pixels for each point


def section(quantity: Quantity) -> dict[str, Any]:
    scale, array = Scale.covering(quantity.values.values, quantity.signed), quantity.values
    charts, panels = [], plots.split_into_panels(quantity)
    for title, panel in panels.items():
        lines = plots.as_lines(panel)
        chart = _heatmap(panel, scale) if lines is None else _lines(lines, scale)
        is_unordered = lines is None or plots.is_unordered(lines)
        has_ranking = is_unordered and panel.values.size > _LARGEST and "text" not in panel.companions
        has_ranking &= bool(array.attrs.get("ranked", True))
        tables = _cell_tables(panel if lines is None else lines, has_ranking, MOST_ROWS // len(panels))
        charts.append(chart | {"title": title, "tables": tables})
    return {
        "caption": quantity.caption,
        "charts": charts,
        "panel_count": len(array) if array.ndim == 3 else 1,
        "has_interval": quantity.has_interval,
        "has_draws": quantity.draws is not None,
    }


def layouts(figure: Figure) -> dict[str, Any]:
    """The figure as it is and laid out for a phone, each with the place of its first axes."""

    def layout(own: Figure) -> dict[str, Any]:
        svg = as_svg(own).decode()
        left, bottom, width, height = own.axes[0].get_position().bounds
        # Matplotlib has escaped the text in it.
        return {
            "svg": Markup(svg[svg.index("<svg") :]),
            "area": np.multiply(100, [left, 1 - bottom - height, width, height]),
        }

    narrow = copy.deepcopy(figure)
    make_narrow(narrow)
    least = round(72 * figure.get_figwidth() * _SMALLEST_TEXT)
    return {"wide": layout(figure), "narrow": layout(narrow), "least_width": least}


def _heatmap(quantity: Quantity, scale: Scale) -> dict[str, Any]:
    """The cells are one stretched image, which keeps very wide maps light."""
    array = quantity.values
    rows, columns = (labels(array, dim) for dim in array.dims)
    row_name, column_name = (dim_name(array, dim) for dim in array.dims)
    text = quantity.companions.get("text")
    has_words = text is not None and array.size <= _MOST_WORDS
    longest = max(map(len, columns))
    upright = _LETTER * longest + 4  # the width at which the columns' names need no turning
    least = _WORD if has_words else upright if upright * len(columns) <= _PHONE else _LEAST_CELL
    step = 2 if longest <= 2 and least < upright else 1
    values = array.values.astype(float)
    significant = np.flatnonzero(quantity.flat("significant") == 1 if "significant" in quantity.companions else ())
    is_in_decoder = "tower" not in array.attrs and array.dims[0] == "layer"
    data = {
        "rows": [f"{row_name} {label}" for label in rows],
        "columns": [f"{column_name} {label}" for label in columns],
        "fields": quantity.fields(),
        "first": next(iter(quantity.ranked().tolist()), 0) if text is None else array.size - 1,
        "significant": significant[:_MOST_MARKS].tolist(),
        "words": None if text is None else caption(text),
        "dark": "".join("01"[own] for own in plots.is_dark(scale, values).ravel().tolist()) if has_words else None,
    }
    # Only their labels say where on the picture tokens lie.
    has_panel = array.dims[1] == "head" or (array.dims[1] in TOKEN_DIMS and array.dims[1] in array.coords)
    if is_in_decoder and has_panel and not plots.is_listed(quantity):
        data["by"], data["labels"] = array.dims[1], [array[dim].values.tolist() for dim in array.dims]
        data["scale"] = {
            "low": scale.low,
            "high": scale.high,
            "tints": css_colours(scale.tint(1 if text is None else UNDER_WORDS), 65),
        }
    return {
        "kind": "heatmap",
        "row_name": row_name,
        "column_name": column_name,
        "rows": [shorten(label, 14) for label in rows],
        "columns": [shorten(label, 18) * (index % step == 0) for index, label in enumerate(columns)],
        "least": least,
        "most": max(least, int(np.clip(560 // len(columns), 0, 44 if longest < 4 else 80))),
        "upright": longest <= 2 or upright <= least,
        "cell_height": int(np.clip(520 // len(rows), 16, 34)),
        "image": _painted(scale, values),
        "overview": _painted(scale, pooled(values, _OVERVIEW)),
        "scale": scale,
        "colours": css_colours(scale.colormap),
        "data": data,
    }


def _painted(scale: Scale, values: Float[np.ndarray, "row column"]) -> str:
    return data_uri(Image.fromarray(scale.paint(values)))


def _lines(lines: Quantity, scale: Scale) -> dict[str, Any]:
    figure = plots.draw({"": lines}, scale)
    dim, steps, down = lines.values.dims[-1], plots.steps_of(lines), plots.is_listed(lines)
    start, end = figure.axes[0].get_ylim()[::-1] if down else figure.axes[0].get_xlim()
    between = np.nan_to_num(((steps[1:] + steps[:-1]) / 2 - start) / (end - start))
    return {
        "kind": "lines",
        "figure": layouts(figure),
        "data": {
            "steps": [f"{dim_name(lines.values, dim)} {step}" for step in labels(lines.values, dim)],
            "edges": [0, *between.round(6).tolist(), 1],
            "down": down,
            "series": [[name, series.fields()] for name, series in plots.series_of(lines).items()],
        },
    }


def _cell_tables(quantity: Quantity, has_ranking: bool, most: int) -> list[dict[str, Any]]:
    array, order, fields = quantity.values, quantity.ranked(), quantity.fields()
    is_significant = np.array(fields.pop("significant", [""] * array.size))[order] == "yes"
    names = [labels(array, dim) for dim in array.dims]

    def table(title: str, hint: str, cells: np.ndarray) -> dict[str, Any]:
        places = zip(*np.unravel_index(cells[:most], array.shape), strict=True)
        rows = [
            [*(own[index] for own, index in zip(names, place, strict=True)), *(own[cell] for own in fields.values())]
            for cell, place in zip(cells, places, strict=False)
        ]
        columns = [*(dim_name(array, dim) for dim in array.dims), *fields]
        return {"title": title, "hint": hint, "columns": columns, "rows": rows, "cells": cells[:most].tolist()}

    tables = []
    if count := int(is_significant.sum()):
        hint = "These pass a test that allows for the number of cells. They are marked in the plot."
        hint += f" The {most} largest are listed." * (count > most)
        tables.append(table(f"Significant: {count:,} of {len(order):,}", hint, order[is_significant]))
    if has_ranking and len(others := order[~is_significant][:_LARGEST]):
        hint = "The intervals do not allow for choosing these among many." * quantity.has_interval
        is_tested = "corrected p" in fields
        tables.append(table("Largest, but not significant" if is_tested else "Largest", hint, others))
    return tables
