"""Matplotlib figures as notebooks, files and pages take them, and those that a study adds to its report."""

import io
import textwrap
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxprobe.errors import InputError
from jaxprobe.util.text import printable, shorten

NARROW = 3.6  # inches, at which ten-point text has 11 pixels on a screen of 320
_NARROW_LINE, _NARROW_TICK = 36, 16  # characters
_NARROW_GAP = 0.06  # of the height, between all panels, so that a title does not read as the label above it
_SVG: Any = {"svg.fonttype": "none", "svg.hashsalt": "jaxprobe"}  # text stays text, so every script has its glyphs


class Plot(Figure):
    """A figure that a notebook shows by itself. It stays out of pyplot, which would keep it alive and show it twice."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__((width, height), layout="constrained")

    def _repr_png_(self) -> bytes:
        return as_png(self, dpi=110)


@dataclass(frozen=True)
class Picture:
    title: str
    figure: Figure
    hint: str = ""


@dataclass(frozen=True)
class StudyPage:
    pictures: Sequence[Picture] = ()
    replaces: Collection[str] = ()  # variables that need no plot of their own
    sentences: Sequence[str] = ()  # what was done, what is measured, and what was found
    result: xr.Dataset | None = None  # as the page's tables should show it


Figures = Callable[[str, xr.Dataset], StudyPage]  # from a run's command and its result


def plain(text: object, length: int = 200, line: int | None = None) -> str:
    """For matplotlib, which would read the text between two dollar signs as a formula."""
    cut = shorten(printable(text), length)
    return (textwrap.fill(cut, line) if line else cut).replace("$", r"\$")


def panels(count: int, columns: int, width: float, height: float, ax: Axes | None) -> tuple[Figure, list[Axes]]:
    """New axes, each of this many inches, or the user's own."""
    if ax is not None:
        if count > 1:
            raise InputError(f"This takes {count} panels, and `ax` is one. Select one with .sel(...), or leave it out.")
        return ax.figure.figure, [ax]  # type: ignore[return-value]
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Plot(columns * width + 0.9, rows * height + 0.3)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def as_png(figure: Figure, dpi: int = 150) -> bytes:
    return _saved(figure, format="png", dpi=dpi, metadata={"Software": None})


def as_svg(figure: Figure) -> bytes:
    with matplotlib.rc_context(_SVG):
        return _saved(figure, format="svg", dpi=150, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def _saved(figure: Figure, **options: Any) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # tokens come in every script
        figure.savefig(buffer, **options)
    return buffer.getvalue()


def make_narrow(figure: Figure) -> None:
    """Lays the figure out again for a phone: one panel under another, with text wrapped and legends below."""
    stacked = [axes for axes in figure.axes if axes.get_subplotspec() is not None]
    rows = max(axes.get_subplotspec().get_geometry()[0] for axes in stacked)  # type: ignore[union-attr]
    height, grid = figure.get_figheight() / rows, figure.add_gridspec(len(stacked), 1, hspace=_NARROW_GAP)
    legends = [*figure.legends, *filter(None, (axes.get_legend() for axes in stacked))]
    entries = {
        _wrapped(text.get_text(), _NARROW_LINE): handle
        for legend in legends
        for handle, text in zip(legend.legend_handles, legend.get_texts(), strict=True)
        if handle is not None
    }
    for legend in legends:
        legend.set(visible=False, in_layout=False)  # in a copied figure, `remove` would act on the original
    figure.legends.clear()  # a figure's own would keep its margin even so
    for row, axes in enumerate(stacked):
        axes.set_subplotspec(grid[row])
        axes.tick_params(labelleft=True, labelbottom=True)
        for text in (axes.title, axes.xaxis.label, axes.yaxis.label):
            text.set_text(_wrapped(text.get_text(), _NARROW_LINE - 8))
        names = [own.get_text() for own in axes.get_yticklabels()]
        if any(len(line) > _NARROW_TICK for own in names for line in own.splitlines()):
            names = [textwrap.fill(own, _NARROW_TICK) for own in names]
            axes.set_yticks(axes.get_yticks(), names)
            # The rows are evenly spaced, so the tallest name decides.
            height = max(height, 1.1 + 0.17 * len(names) * (max(own.count("\n") for own in names) + 1.3))
    columns = 2 if max(map(len, entries), default=0) <= _NARROW_TICK else 1
    if entries:
        figure.legend(list(entries.values()), list(entries), loc="outside lower center", ncols=columns, frameon=False)
    lines = sum(name.count("\n") + 1 for name in entries)
    figure.set_size_inches(NARROW, len(stacked) * height + 0.22 * -(-lines // columns))


def _wrapped(text: str, line: int) -> str:
    return textwrap.fill(text, line, break_on_hyphens=False)
