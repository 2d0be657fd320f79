"""Lines and heatmaps of a result, as matplotlib figures."""

import math
import os
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from jaxprobe.errors import InputError, unknown
from jaxprobe.reports.figures import panels, plain
from jaxprobe.reports.quantities import (
    CONTROLS,
    Quantity,
    as_result,
    caption,
    dim_name,
    is_by_example,
    is_text,
    labels,
    pooled,
    quantities,
    selection,
)
from jaxprobe.reports.scales import Scale
from jaxprobe.sweeps.effects import OF_ONE_SWEEP
from jaxprobe.util.text import visible

MOST_PANELS = 12
_MOST_SERIES = 8
_MOST_TICKS, _MOST_NAMES = 24, 80
_MOST_MARKERS, _MOST_VECTOR_POINTS = 60, 2000
_MOST_COLUMNS, _MOST_WORDS = 400, 1000  # of a heatmap's figure
_UNORDERED = ("head", "kv_head", "neuron", "feature", "cell", "variant")  # a line between these would mean nothing
_CONTROL_STYLES: dict[str, Any] = dict(zip(CONTROLS, ("--", ":"), strict=True))
_GREY = "#6b7280"
_RING: dict[str, Any] = {"marker": "o", "markersize": 7, "markerfacecolor": "none", "markeredgecolor": "black"}


def plot(result: xr.DataArray | xr.Dataset, variable: str | None = None, *, ax: Axes | None = None) -> Figure:
    """Draws a sweep's result, as the report does.

    One dimension gives a line, two give a heatmap or a few lines, and three give panels. Intervals, significant cells
    and controls are drawn where the result has them. Patching gets the clean and corrupt lines and the share restored.

    Args:
        result: What a sweep, the lens, `Study.summarise` or `jp.open_run` returns, or a part of it. The results of a
            list of prompts are averaged.
        variable: The name of the variable to draw. The default is the first that has one to three dimensions
            and is no baseline.
        ax: Matplotlib axes to draw in, for a result that takes one panel. By default, a new figure is made.

    Returns:
        The matplotlib figure. A notebook shows it, and its `savefig` writes PDF, SVG or PNG.

    Example:
        ```python
        figure = jp.plot(jp.sweep_patch(model, params, prompt, corrupt))
        figure.savefig("patching.pdf")
        ```
    """
    dataset = checked_result(result)
    drawable = {str(own.values.name): own for own in quantities(dataset) if can_plot(own.values)}
    if variable is not None and variable not in drawable and variable in dataset and can_plot(dataset[variable]):
        drawable[variable] = Quantity(dataset[variable], {})
    if variable is not None and variable not in dataset:
        raise unknown("variable to plot", variable, drawable)
    if not drawable or variable not in (None, *drawable):
        raise InputError(_why_not(dataset[variable] if variable else max(dataset.values(), key=np.ndim, default=None)))
    quantity = drawable[variable or min(drawable, key=lambda name: name.endswith((*OF_ONE_SWEEP, "clean", "corrupt")))]
    if quantity.values.ndim == 3 and len(quantity.values) > MOST_PANELS:
        dim = quantity.values.dims[0]
        raise InputError(f"This would take {len(quantity.values)} panels. Select up to {MOST_PANELS} along {dim!r}.")
    if "example" in result.dims and "example" not in dataset.dims:
        mean = f"mean {quantity.label} over {int(dataset.examples)} prompts"
        quantity = Quantity(quantity.values.assign_attrs(long_name=mean), quantity.companions, quantity.draws)
    part = selection(quantity.values)
    titled = {", ".join(filter(None, (title, part))): own for title, own in split_into_panels(quantity).items()}
    return draw(titled, Scale.covering(quantity.values.values, quantity.signed), ax)


def _why_not(array: xr.DataArray | None) -> str:
    if array is None or array.size == 0:
        return "There is nothing to draw: this result is empty."
    if is_text(array):
        return f"{array.name} is text. For the lens's words, pass its whole result."
    if is_by_example(array):
        return (
            f"{array.name} has values for each example. Select one example, or pass that variable alone for the mean."
        )
    hint = "Select a part, as with .sel(layer=3)." if array.ndim else "Print it instead."
    return f"A plot takes one to three dimensions of numbers, and {array.name} has {array.ndim}. {hint}"


def checked_result(result: object) -> xr.Dataset:
    if not isinstance(result, xr.DataArray | xr.Dataset):
        hint = "Pass its `scores`." if hasattr(result, "scores") else "For values over a picture, use prompt.show."
        hint = "Open a run folder with jp.open_run." if isinstance(result, str | os.PathLike) else hint
        raise InputError(f"Expected a labelled result, such as a sweep returns, not {type(result).__name__}. {hint}")
    return as_result(result)


def can_plot(array: xr.DataArray) -> bool:
    return 1 <= array.ndim <= 3 and array.size > 0 and not is_text(array) and not is_by_example(array)


def split_into_panels(quantity: Quantity) -> dict[str, Quantity]:
    """By title, each with one or two dimensions."""
    array = quantity.values
    if array.ndim < 3:
        return {"": quantity}
    names = labels(array, array.dims[0])[:MOST_PANELS]
    return {f"{dim_name(array, array.dims[0])} {name}": quantity.panel(index) for index, name in enumerate(names)}


def as_lines(quantity: Quantity) -> Quantity | None:
    """The quantity as [x] or [series, x] with x ascending, if lines suit it better than a heatmap."""
    if quantity.values.ndim == 1:
        dim = str(quantity.values.dims[0])
        return (
            quantity if is_text(quantity.values[dim]) else quantity.isel(**{dim: quantity.values[dim].values.argsort()})
        )
    if "text" in quantity.companions:
        return None
    for turned in (quantity, quantity.transposed()):
        series, x = (turned.values[dim] for dim in turned.values.dims)
        if (is_text(series) or series.name == "strength") and series.size <= _MOST_SERIES and not is_text(x):
            if x.size == 1 and quantity.draws is None:  # the series would hide each other
                return as_lines(turned.isel(**{str(x.name): 0}))
            return turned.isel(**{str(x.name): x.values.argsort()})
    return None


def is_listed(lines: Quantity) -> bool:
    """Whether its steps are names, which are listed down the side."""
    steps = lines.values[lines.values.dims[-1]]
    return steps.dtype.kind not in "fiub" or not np.isfinite(steps.values).all()


def is_unordered(lines: Quantity) -> bool:
    return is_listed(lines) or lines.values.dims[-1] in _UNORDERED


def steps_of(lines: Quantity) -> Float[np.ndarray, " step"]:
    steps = lines.values[lines.values.dims[-1]]
    return np.arange(steps.size, dtype=float) if is_listed(lines) else steps.values.astype(float)


def series_of(lines: Quantity) -> dict[str, Quantity]:
    array = lines.values
    if array.ndim == 1:
        return {"": lines}
    named = "" if is_text(array[array.dims[0]]) else f"{dim_name(array, array.dims[0])} "
    return {named + name: lines.panel(index) for index, name in enumerate(labels(array, array.dims[0]))}


def draw(titled: dict[str, Quantity], scale: Scale, ax: Axes | None = None) -> Figure:
    """A panel for each title. They share the scale of their values."""
    first = next(iter(titled.values()))
    lines = as_lines(first)
    if lines is None:
        rows, columns = first.values.shape
        size = np.clip(1.4 + 0.24 * columns, 3, 9), np.clip(1.2 + 0.11 * rows, 2.2, 7)
        if _has_words(first):
            size = max(2.4, 1 + 0.62 * columns), 1.6 + 0.16 * rows
    else:
        size = 5.2, np.clip(0.7 + 0.2 * lines.values.size, 1.2, 17) if is_listed(lines) else 2.9
    figure, axes = panels(len(titled), max(1, int(11 // size[0])), *size, ax)
    for own, (title, quantity) in zip(axes, titled.items(), strict=True):
        own.set_title(plain(title, 60), loc="left", fontsize="medium")
        if (lines := as_lines(quantity)) is None:
            image = _heatmap(own, quantity, scale)
        else:
            legend = _lines(own, lines)
    if lines is None:
        bar = figure.colorbar(image, ax=axes, label=plain(first.label, 80, max(24, int(11 * size[1]))), pad=0.03)
        if len(titled) == 1 and (gap := _gap(first)):
            bar.set_label(plain(f"{first.label} (and {caption(first.companions['share'])})", 80, int(12 * size[1])))
            bar.formatter = FuncFormatter(lambda value, _: f"{value:g} ({value / gap:z.0%})")
        return figure
    if len(axes) > 1 and not is_listed(lines):
        low, high = np.transpose([own.get_ylim() for own in axes])
        for own in axes:
            own.set_ylim(low.min(), high.max())
    if legend and ax is not None:
        ax.legend(legend.values(), legend, frameon=False)
    elif legend:
        columns = max(1, min(len(legend), int(figure.get_figwidth() // (0.6 + 0.08 * max(map(len, legend))))))
        figure.legend(list(legend.values()), list(legend), loc="outside upper center", ncols=columns, frameon=False)
    return figure


def _gap(quantity: Quantity) -> float | None:
    """What a patch's effect is a share of."""
    if "share" not in quantity.companions or np.isnan(quantity.flat("share")).all():
        return None
    unpatched, source = _patch_ends(quantity)
    return source - unpatched


def _patch_ends(quantity: Quantity) -> tuple[float, float]:
    """The metric of the run that is patched, and of the one whose activations it gets."""
    clean, corrupt = (float(quantity.flat(role)[0]) for role in ("clean", "corrupt"))
    unpatched = np.nanmean(quantity.flat("patched") - quantity.values.values.ravel())
    return (corrupt, clean) if abs(unpatched - corrupt) <= abs(unpatched - clean) else (clean, corrupt)


def _has_words(quantity: Quantity) -> bool:
    return "text" in quantity.companions and quantity.values.size <= _MOST_WORDS and quantity.values.shape[1] <= 30


def _heatmap(axes: Axes, quantity: Quantity, scale: Scale) -> Any:
    array = quantity.values
    values, (rows, columns) = array.values.astype(float), array.shape
    style: dict[str, Any] = {"vmin": scale.low, "vmax": scale.high, "aspect": "auto", "interpolation": "nearest"}
    extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
    image = axes.imshow(pooled(values, _MOST_COLUMNS), scale.colormap, extent=extent, **style)
    for axis, dim in zip((axes.yaxis, axes.xaxis), array.dims, strict=True):
        names = [plain(label, 18) for label in labels(array, dim)]
        are_words = not all(name.isdecimal() for name in names)
        most = 45 if are_words else 16 if max(map(len, names)) < 3 else 8
        step = math.ceil(len(names) / most)
        axis.set_ticks(range(0, len(names), step), names[::step])
        axis.set_label_text(plain(dim_name(array, dim), 40))
        if axis is axes.xaxis and are_words and columns * max(map(len, names)) > 30:
            axis.set_tick_params(labelrotation=90)
    if "significant" in quantity.companions:
        down, across = np.nonzero(quantity.companions["significant"].values == 1)
        axes.scatter(across, down, s=22, color="black", edgecolors="white", linewidths=0.8)
        axes.set_title("• significant" * bool(len(down)), loc="right", fontsize="small")
    if _has_words(quantity):
        dark = is_dark(scale, values)
        for (row, column), word in np.ndenumerate(quantity.companions["text"].values):
            colour = "white" if dark[row, column] else "black"
            axes.text(
                column, row, plain(visible(word), 9), color=colour, ha="center", va="center", size=7, in_layout=False
            )
    return image


def is_dark(scale: Scale, values: Float[np.ndarray, "*cells"]) -> np.ndarray:
    return scale.paint(values)[..., :3] @ [0.299, 0.587, 0.114] < 140


def _lines(axes: Axes, lines: Quantity) -> dict[str, Any]:
    """Returns the legend's entries."""
    array, x, listed = lines.values, steps_of(lines), is_listed(lines)
    dim, is_patch = array.dims[-1], "clean" in lines.companions
    steps, values = (axes.yaxis, axes.xaxis) if listed else (axes.xaxis, axes.yaxis)
    level = axes.axvline if listed else axes.axhline
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    values.grid(color="#e6e8ec")
    # A patch's interval is that of its effect, which is paired by example, around the patched value.
    offset = _patch_ends(lines)[0] if is_patch else 0
    legend = {
        plain(name, 24): _series(axes, series, x, offset, f"C{index}")
        for index, (name, series) in enumerate(series_of(lines).items())
    }
    if "" in legend and (only := legend.pop("")) and "random" in lines.companions:
        legend["the direction"] = only
    legend |= {
        f"{role} directions": Line2D([], [], color=_GREY, linestyle=style)
        for role, style in _CONTROL_STYLES.items()
        if role in lines.companions
    }
    if lines.draws is not None and array.dims == ("set", "k"):
        for control in lines.draws.control.values:
            colour = f"C{array.set.values.tolist().index(control)}" if control in array.set.values else _GREY
            drawn = lines.draws.sel(control=control, k=array.k).transpose("k", "draw")
            axes.plot(x, drawn, color=colour, alpha=0.35, linewidth=0.6, marker="_" * (len(x) == 1), zorder=1)
    if "significant" in lines.companions and (lines.flat("significant") == 1).any():
        legend["significant"] = Line2D([], [], linestyle="", **_RING)
    label = caption(lines.companions["patched"]).partition(", ")[0] if is_patch else lines.label
    values.set_label_text(plain(label, 80, 60 if listed else 32))
    steps.set_label_text(plain(dim_name(array, dim), 40))
    if is_patch:
        for role, style in (("clean", "--"), ("corrupt", ":")):
            legend[f"{role} prompt"] = level(lines.flat(role)[0], color="black", linestyle=style, linewidth=1)
        if gap := _gap(lines):
            functions = (lambda own: (own - offset) / gap, lambda own: own * gap + offset)
            shares = (
                axes.secondary_xaxis("top", functions).xaxis
                if listed
                else axes.secondary_yaxis("right", functions).yaxis
            )
            shares.set_major_formatter(PercentFormatter(1, decimals=0))
            shares.set_label_text(caption(lines.companions["share"]))
    elif lines.signed:
        level(0, color="#8a919e", linewidth=0.8, zorder=1)
    names = labels(array, dim)
    if listed or any(other.dims == (dim,) and is_text(other) for other in array.coords.values()):
        stride = math.ceil(len(x) / (_MOST_NAMES if listed else _MOST_TICKS))
        ticks = [plain(name, 30 if listed else 18) for name in names[::stride]]
        steps.set_ticks(x[::stride], ticks, rotation=0 if listed or sum(map(len, ticks)) < 24 else 90)
    elif array[dim].dtype.kind in "iu":
        steps.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    if listed:
        axes.set_ylim(len(x) - 0.5, -0.5)
    else:  # also where the first or the last steps have no value
        margin = 0.04 * (x[-1] - x[0]) or 0.5
        axes.set_xlim(x[0] - margin, x[-1] + margin)
    return legend


def _series(axes: Axes, series: Quantity, x: Float[np.ndarray, " step"], offset: float, colour: str) -> Any:
    listed, joined = is_listed(series), not is_unordered(series) and len(x) > 1

    def line(y: np.ndarray, at: Any = slice(None), **style: Any) -> Any:
        pair = x[at], y[at].astype(float) + offset
        return axes.plot(*(pair[::-1] if listed else pair), rasterized=len(x) > _MOST_VECTOR_POINTS, **style)[0]

    y, marker = series.values.values, "o" if len(x) <= _MOST_MARKERS or not joined else ""
    drawn = line(y, color=colour, marker=marker, markersize=3 if joined else 4, linestyle="-" if joined else "")
    for role, style in _CONTROL_STYLES.items():
        if role in series.companions:
            line(
                series.flat(role),
                color=colour,
                linestyle=style if joined else "",
                marker="" if joined else "x",
                linewidth=1,
            )
    if series.has_interval:
        low, high = (series.flat(role) + offset for role in ("low", "high"))
        if joined:
            axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0, gid="interval")
        else:
            (axes.hlines if listed else axes.vlines)(x, low, high, color=colour, gid="interval")
    if "significant" in series.companions:
        line(y, series.flat("significant") == 1, linestyle="", **_RING)
    return drawn
