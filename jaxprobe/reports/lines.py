"""A quantity along one axis, for one or a few series, as an SVG plot with interval bands."""

import io
import math
import warnings
from typing import Any

import matplotlib
import numpy as np
from jaxtyping import Float
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxprobe.reports.quantities import Quantity, is_text, labels, printable, shorten

_STYLE: Any = {
    "svg.fonttype": "none",  # the browser draws the text, so every script has its glyphs
    "svg.hashsalt": "jaxprobe",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a919e",
}
_MOST_TICKS = 24
_MOST_MARKERS = 60


def line_plot(quantity: Quantity) -> dict[str, Any]:
    """What the template needs for a quantity [x] or [series, x]."""
    array = quantity.values
    dim = array.dims[-1]
    steps = labels(array, dim)
    named = is_text(array[dim])
    x = np.arange(len(steps), dtype=float) if named else array[dim].values.astype(float)
    series = [quantity] if array.ndim == 1 else [quantity.panel(index) for index in range(len(array))]
    names = labels(array, array.dims[0]) if array.ndim == 2 else [""]
    buffer = io.StringIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(7.5, 3.3), layout="constrained")
        axes = figure.add_subplot()
        axes.patch.set_gid("plot-area")
        axes.grid(axis="y", color="#e6e8ec")
        axes.set_axisbelow(True)
        axes.set(xlabel=printable(dim), ylabel=shorten(quantity.name, 40))
        lines = [_draw(axes, one, x, f"C{index}", joined=not named) for index, one in enumerate(series)]
        if array.ndim == 2:
            legend = [shorten(name, 24) for name in names]
            figure.legend(lines, legend, title=printable(array.dims[0]), loc="outside right upper", frameon=False)
        if named or any(other.dims == (dim,) and is_text(other) for other in array.coords.values()):
            stride = math.ceil(len(x) / _MOST_TICKS)
            ticks = [shorten(step, 18) for step in steps[::stride]]
            axes.set_xticks(x[::stride], ticks, rotation=90 if len(ticks) * max(map(len, ticks)) > 80 else 0)
            axes.set_xlim(x.min() - 0.5, x.max() + 0.5)
        elif array[dim].dtype.kind in "iu":
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if axes.get_ylim()[0] < 0 < axes.get_ylim()[1]:
            axes.axhline(0, color="#8a919e", linewidth=0.8, zorder=1)
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    left, right = axes.get_xlim()
    svg = buffer.getvalue()
    return {
        "kind": "lines",
        "svg": Markup(svg[svg.index("<svg") :]),  # matplotlib has escaped the text in it
        "hover": {
            "columns": [f"{printable(dim)} {step}" for step in steps],
            "x": np.nan_to_num((x - left) / (right - left)).round(5).tolist(),
            "fields": {
                f"{name}: {field}" if name else field: texts
                for name, one in zip(names, series, strict=True)
                for field, texts in one.fields().items()
            },
        },
    }


def _draw(axes: Axes, series: Quantity, x: Float[np.ndarray, " steps"], colour: str, joined: bool) -> Any:
    order = np.argsort(x)
    x, y = x[order], series.values.values[order].astype(float)
    marker = "o" if len(x) <= _MOST_MARKERS or not joined else ""
    (line,) = axes.plot(x, y, color=colour, marker=marker, markersize=3.5, linestyle="-" if joined else "")
    if series.has_interval:
        low, high = (series.companions[role].values[order] for role in ("low", "high"))
        if joined and len(x) > 1:
            axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0, gid="interval")
        else:
            axes.vlines(x, low, high, color=colour, gid="interval")
    if "significant" in series.companions:
        marked = series.companions["significant"].values[order].astype(bool)
        axes.plot(x[marked], y[marked], "o", markersize=8, markerfacecolor="none", markeredgecolor="black")
    return line
