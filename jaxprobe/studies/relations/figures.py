"""The figures of `jaxprobe relations`, after those of "Who Is Left of Whom?"."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxprobe.reports.figures import Picture, StudyPage
from jaxprobe.util.text import printable

_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,
}
_BANDS = "Bands are 95% intervals over families of scenes."
_CONTROLS = ("shuffled", "orthogonal", "random")
_REDRAWN = {
    "bench": ["by_subset"],
    "patch": ["recovery", "restore", "shift_by_layer", "flip_rate_by_layer", "shift_share"],
    "locate": ["recovery", "relation_sign", "belief_swap", "prototypes"],
    "roles": ["cosine", "norm_ratio", "disruption", "role", "orthogonal", "strength_curve"],
    "steer": ["before", "after", "change", "count", "direction", "validation_gain", "validation_accuracy"],
}


def page(command: str, dataset: xr.Dataset) -> StudyPage:
    name = command.split()[-1]
    if name == "subspace":  # the report's own plots serve
        return StudyPage(replaces=["basis"])
    draw: dict[str, Callable[[xr.Dataset], Iterator[Picture]]] = {
        "bench": _bench,
        "patch": _patch,
        "locate": _locate,
        "roles": _roles,
        "steer": _steer,
    }
    replaced = _REDRAWN[name]
    if name == "patch":  # the counts are in the notes, and the transfer's means in its legend
        replaced = [*replaced, "candidates", "passed", "aligned", "pairs", "shift", "flip_rate"]
        if not dataset.pairs.sel(corruption="swap"):
            replaced += ["leading", "staged"]
    with matplotlib.rc_context(_STYLE):
        return StudyPage(list(draw[name](dataset)), replaced)


def _bench(result: xr.Dataset) -> Iterator[Picture]:
    figure = _bars(result, ["by_subset"])
    hint = "A constant answer scores 50% in accuracy on balanced data, and 0% in both consistencies."
    yield _picture("Accuracy and consistency", figure, hint)


def _patch(result: xr.Dataset) -> Iterator[Picture]:
    drawn = [result.sel(corruption=name) for name in result.corruption.values[result.pairs.values > 0]]
    if not drawn:
        return
    for name, title in (("recovery", "Recovery rate"), ("restore", "Restore score")):
        figure, panels = _panels(len(drawn))
        for axes, own in zip(panels, drawn, strict=True):
            _lines(axes, own, name, "group", share=name == "recovery", legend=axes is panels[-1])
            axes.set_title(f"{own.corruption.item()}, {int(own.pairs)} pairs")
        yield _picture(title, figure, f"Clean states written into the corrupt run; layer -1 is the embedding. {_BANDS}")
    if result.pairs.sel(corruption="swap"):
        figure, (shift, share, flips) = _panels(3)
        _lines(shift, result, "shift_by_layer", "source", label="shift at the mentions", legend=False)
        _lines(share, result, "shift_share", "source", label="as a share of the runs' difference", legend=False)
        _lines(flips, result, "flip_rate_by_layer", "source", share=True)
        rows = zip(*(result[name].values for name in ("source", "shift", "flip_rate")), strict=True)
        means = "; ".join(f"{name}, shift {moved:.4g} and {flipped:.1%} flips" for name, moved, flipped in rows)
        yield _picture("From source to query", figure, f"Corrupt states in the clean run. Over these layers: {means}.")


def _locate(result: xr.Dataset) -> Iterator[Picture]:
    figure, panels = _panels(3)
    for axes, site in zip(panels, result.site.values, strict=False):
        _lines(axes, result.sel(site=site), "recovery", "labels", share=True, inside=True)
        axes.set_title(f"location, from the {site}")
    _lines(panels[2], result, "relation_sign", "axes", share=True, inside=True)
    panels[2].set_title("relation, from the query")
    yield _picture("Location IDs on held-out scenes", figure, _BANDS)

    if result.sizes["along"] > 1:
        figure, panels = _panels(2)
        for axes, site in zip(panels, result.site.values, strict=True):
            layer = int(result.recovery.sel(site=site, labels="true").idxmax())
            points = result.prototypes.sel(site=site, layer=layer).transpose("location", "along")
            for number, (name, (x, y, *_)) in enumerate(zip(points.location.values, points.values, strict=True)):
                axes.scatter(x, y, label=name, marker="osD^v<>P*"[number])
            x_axis, y_axis, *_ = points.along.values
            axes.set(title=f"{site}, layer {layer}", xlabel=f"{x_axis} axis", ylabel=f"{y_axis} axis", aspect="equal")
            axes.set_adjustable("datalim")
        panels[-1].legend(loc="upper left", bbox_to_anchor=(1, 1))
        hint = "At the layer that recovers best. The ends of an axis lie 2 apart by construction; the rest is measured."
        yield _picture("Location prototypes", figure, hint)
    if result.steered:
        figure, (axes,) = _panels(1)
        _lines(axes, result, "belief_swap", "direction", share=True)
        yield _picture("Belief swap", figure, f"Of {int(result.steered)} rightly answered questions. {_BANDS}")


def _roles(result: xr.Dataset) -> Iterator[Picture]:
    figure, (axes,) = _panels(1)
    for name in ("cosine", "norm_ratio"):
        _line(axes, result, name, name.replace("_", " "))
    axes.set(ylim=(min(0, float(result.cosine.min())), 1.02), ylabel="on held-out contrasts")
    axes.legend()
    yield _picture("Stability of the role direction", figure, _BANDS)

    figure, (by_layer, by_strength) = _panels(2)
    for name, label in (("disruption", "role less orthogonal"), ("orthogonal", "orthogonal")):
        _line(by_layer, result, name, label)
    by_layer.set(title="at strength 1", ylabel="change in the margin")
    by_layer.legend()
    _line(by_strength, result, "strength_curve", "")
    by_strength.set_title(f"at layers {', '.join(map(str, result.band.values))}")
    for axes in (by_layer, by_strength):
        axes.axhline(0, color="#8a919e", linewidth=0.8)
    yield _picture("Disrupting the roles", figure, f"Below zero, the role direction does the more harm. {_BANDS}")


def _steer(result: xr.Dataset) -> Iterator[Picture]:
    figure = _bars(result, ["before", "after"])
    yield _picture("Before and after steering", figure, "The paired intervals are those of the change, below.")

    cells = [[_change(result.sel(subset=own, measure=each)) for each in result.measure] for own in result.subset]
    figure = Figure(figsize=(10, 0.5 + 0.3 * len(cells)), layout="constrained")
    axes = figure.add_subplot()
    axes.set_axis_off()
    rows = [[printable(name), *row] for name, row in zip(result.subset.values, cells, strict=True)]
    header = ["", *(name.replace("_", " ") for name in result.measure.values)]
    table = axes.table(rows, colLabels=header, colWidths=[1, 3, 3, 3], cellLoc="left", bbox=(0, 0, 1, 1))  # type: ignore[arg-type]
    table.auto_set_font_size(False)
    yield _picture("Change in points", figure, "Before > after, the change, its paired 95% interval, and the count.")

    figure, (layers, strengths) = _panels(2)
    for axes, name, chosen in ((layers, "validation_gain", "layer"), (strengths, "validation_accuracy", "strength")):
        _line(axes, result, name, "")
        axes.axvline(float(result[chosen]), color="black", linestyle=":")
        axes.set_ylabel(result[name].long_name)
    yield _picture("The choice on validation scenes", figure, f"The dotted lines are the frozen values. {_BANDS}")


def _change(cell: xr.Dataset) -> str:
    if not cell["count"]:
        return "none in this data"
    names = "before", "after", "change", "change_low", "change_high"
    before, after, change, low, high = (100 * float(cell[name]) for name in names)
    interval = "" if np.isnan(low) else f" [{low:+.1f}, {high:+.1f}]"
    return f"{before:.1f} > {after:.1f}   {change:+.1f}{interval}   n={int(cell['count'])}"


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(10 if count > 1 else 6.5, 3.2), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def _lines(
    axes: Axes,
    result: xr.Dataset,
    name: str,
    series: str,
    *,
    label: str | None = None,
    share: bool = False,
    legend: bool = True,
    inside: bool = False,
) -> None:
    for each in result[series].values:
        _line(axes, result.sel({series: each}), name, each)
    axes.set_ylabel(label or result[name].long_name)
    if share:
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if legend:
        axes.legend(loc="best" if inside else "upper left", bbox_to_anchor=None if inside else (1, 1))


def _line(axes: Axes, result: xr.Dataset, name: str, label: str) -> None:
    (dim,) = result[name].dims
    x, style = result[dim].values, "--" if label in _CONTROLS else "-"
    (line,) = axes.plot(x, result[name].values, style, marker="o", markersize=3, label=label)
    if f"{name}_low" in result:
        low, high = (result[f"{name}_{end}"].values for end in ("low", "high"))
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set_xlabel(str(dim).split("_")[-1])
    if x.dtype.kind in "iu":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _bars(result: xr.Dataset, names: Sequence[str]) -> Figure:
    """A panel for each measure, and a bar for each subset and name."""
    places, height = np.arange(result.sizes["subset"]), 0.7 / len(names)
    figure = Figure(figsize=(10, 1 + 0.45 * len(places)), layout="constrained")
    panels = figure.subplots(1, result.sizes["measure"], sharey=True)
    for axes, measure in zip(panels, result.measure.values, strict=True):
        own = result.sel(measure=measure)
        for number, name in enumerate(names):
            rows = places + height * (number - (len(names) - 1) / 2)
            axes.barh(rows, own[name].values, height, label=name, alpha=0.75)
            axes.hlines(rows, own[f"{name}_low"].values, own[f"{name}_high"].values, color="black", linewidth=1)
            for row, value in zip(rows, own[name].values, strict=True):
                axes.text(1.02, row, "none" if np.isnan(value) else f"{100 * value:.1f}", va="center")
        axes.set(title=measure.replace("_", " "), xlim=(0, 1), ylim=(len(places) - 0.5, -0.5))
        axes.set_yticks(places, list(map(printable, result.subset.values)))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    if len(names) > 1:
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    return figure


def _picture(title: str, figure: Figure, hint: str) -> Picture:
    return Picture(title, figure, hint)
