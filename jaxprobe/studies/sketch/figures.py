"""The pages and figures of the sketch study's reports, and the picture that `jaxprobe ground` marks."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import scipy.ndimage
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from PIL import Image, ImageDraw

from jaxprobe.grounding.heatmaps import Grounding
from jaxprobe.reports.figures import Picture, Plot, StudyPage, plain
from jaxprobe.reports.scales import Scale
from jaxprobe.studies.sketch import sentences, tables
from jaxprobe.studies.sketch.grounding_scores import CONTROLS, HEADS
from jaxprobe.studies.sketch.tables import worded
from jaxprobe.studies.wording import remove
from jaxprobe.util.text import shorten

_GREY = "#6b7280"
_COLOURS = ("#1f5fbf", "#d9730d", _GREY, "#2f9e44")
_PALE = "#b6c7e3"
_NAME, _TITLE = 40, 24  # characters of a name, and of a line of a panel's title
_MARGINS = 1.1  # inches above and below the rows
_COLUMNS = 4  # of panels
_OVER_LINES = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
_INTERVALS = "Bars are 95% intervals."
_OVER_CATEGORIES = "Bars are 95% intervals over categories."
_WITH_GENERAL_PLOTS = ("frequency", "mass", "attention")
_TABLED = (
    *("order", "agreement", "matching", "comparable", "sketches", "ladder_peak_layer", "ladder_entropy"),
    *("depth", "shallowest", "deepest", "entropy", "pointing", "grounds"),
    *("overlap", "overlap_by_chance", "frequency_correlation", "depth_shift"),
    *("lineage_runs", "lineage_depth", "spread_within"),
    *("pearson", "pearson_p", "pearson_random_heads", "spearman", "spearman_p", "categories"),
)


def page(command: str, dataset: xr.Dataset) -> StudyPage:
    dataset = dataset.copy()  # which is reworded for the tables
    match command:
        case "ground":
            said, pictures = list(sentences.of_one_picture(dataset)), []
            remove(dataset, "heads", "point", "box")
        case "sketch consensus":
            said, pictures = list(sentences.of_consensus(dataset)), [_consensus(dataset)]
        case "sketch order":
            said, pictures = list(sentences.of_order(dataset)), [*_order(dataset), _consensus(dataset)]
            tables.list_trials(dataset)
        case "sketch ground" | "sketch rescore":
            said, pictures = list(sentences.of_grounding(dataset)), list(_grounding(dataset))
            tables.list_targets(dataset)
        case "sketch ablate":
            said, pictures = list(sentences.of_ablation(dataset)), list(_ablation(dataset))
            tables.list_sides(dataset)
        case "sketch band":
            said, pictures = list(sentences.of_band(dataset)), list(_band(dataset))
        case _:  # a study in Python can have any name
            return StudyPage()
    tables.put_in_words(dataset)
    for name in set(_TABLED) & set(dataset.data_vars):
        dataset[name].attrs["tabled"] = True
    numbers = [str(name) for name, own in dataset.items() if own.ndim and own.dtype.kind in "fiub"]
    drawn = [name for name in numbers if name not in (*_TABLED, *_WITH_GENERAL_PLOTS)]
    return StudyPage(pictures, [*drawn, "copy_chance"], said, dataset)


def marked(picture: Image.Image, found: Grounding) -> Image.Image:
    """The picture under its heatmap, with the mask's outline, the box and the point."""
    heatmap, mask, width = found.heatmap, found.mask, max(1, round(max(picture.size) / 300))
    colours = Image.fromarray(Scale.covering(heatmap, signed=False).paint(heatmap)).convert("RGB")
    image = Image.blend(picture, colours, 0.5)
    image.paste("white", mask=Image.fromarray(mask & ~scipy.ndimage.binary_erosion(mask, iterations=width)))
    if found.box is not None and found.point is not None:
        pen, (left, top, right, bottom) = ImageDraw.Draw(image), found.box
        pen.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline="red", width=width)
        pen.circle(found.point, 4 * width, fill="red", outline="white", width=width)
    return image


def _panels(count: int, height: float) -> tuple[Plot, list[Axes]]:
    columns, rows = min(count, _COLUMNS), -(-count // _COLUMNS)
    figure = Plot(min(11, 5.5 + 1.5 * columns), rows * height)
    for index, axes in enumerate(figure.subplots(rows, columns, sharey=True, squeeze=False).flat):
        axes.spines[["top", "right"]].set_visible(False)
        if index >= count:
            axes.remove()
    return figure, figure.axes


def _add_legend(figure: Plot) -> None:
    handles, names = figure.axes[0].get_legend_handles_labels()
    if names:
        figure.legend(handles, names, loc="outside upper center", ncols=len(names), frameon=False)


def _names(labels: Sequence[object] | np.ndarray) -> list[str]:
    return [plain(label, _NAME) for label in labels]


def _with_ends(data: xr.Dataset, name: str) -> xr.DataArray:
    """A variable and the two ends of its interval, along a first dimension."""
    return xr.concat([data.get(name + part, data[name]) for part in ("", "_low", "_high")], "end")


def _dots(series: Mapping[str, xr.DataArray], label: str, line: float | Sequence[float] = np.nan) -> Plot:
    """Each series, by its legend, as dots with their intervals. They are `[end, row]` or `[end, row, panel]`.

    `line` is the level to compare with, in all panels or in each. Around zero the values are changes, and else shares.
    """
    first, is_change = next(iter(series.values())), line == 0
    rows = _names([worded(str(own)) for own in first[first.dims[1]].values])
    titles = first[first.dims[2]].values if first.ndim > 2 else [""]
    has_values = len(series) == 1 and len(rows) < 12
    figure, panels = _panels(len(titles), _MARGINS + len(rows) * (0.45 if has_values else 0.15 + 0.1 * len(series)))
    for panel, (axes, level) in enumerate(zip(panels, np.broadcast_to(line, len(panels)), strict=True)):
        for index, (legend, values) in enumerate(series.items()):
            mean, low, high = values.values.reshape(3, len(rows), -1)[..., panel]
            places, colour = np.arange(len(rows)) + 0.2 * (index - (len(series) - 1) / 2), _COLOURS[index]
            axes.hlines(places, low, high, colors=colour)
            axes.plot(mean, places, "o", color=colour, markersize=4.5, label=legend)
            for x, y in zip(mean, places, strict=True) if has_values else ():
                axes.annotate(f"{x:z.2f}", (x, y), (0, 6), textcoords="offset points", ha="center", bbox=_OVER_LINES)
        axes.axvline(level, color=_GREY, linestyle="--", linewidth=1)
        axes.set_yticks(range(len(rows)), rows)
        axes.set(ylim=(len(rows) - 0.5, -0.7), xlabel=label, xmargin=0.15)
        axes.set_title(worded(titles[panel]), fontsize="medium")
        axes.grid(color="#eceef1")
        if is_change:
            axes.locator_params(axis="x", nbins=3)
        else:
            axes.set(xlim=(-0.12, 1.12), xticks=[0, 0.5, 1])
    _add_legend(figure)
    return figure


def _grounding(data: xr.Dataset) -> Iterator[Picture]:
    figure = _dots({"": _with_ends(data, "score")}, "score")
    yield Picture("Scores and controls", figure, f"{_INTERVALS} Pictures are the clusters.")
    hint = "Paired by question. The heads beat a rival where the whole bar lies above zero and p is at most 0.05."
    yield Picture("The heads less each rival", _dots({"": _with_ends(data, "advantage")}, "the heads' lead", 0), hint)
    for dim, title in (("count", "By number of parts or objects"), ("category", "By category")):
        sizes = zip(data[dim].values, data[f"{dim}_questions"].values, strict=True)
        names = [f"{shorten(str(label), 30)} ({size})" for label, size in sizes]
        scores = _with_ends(data, f"by_{dim}").assign_coords({dim: names})
        figure = _dots({worded(own): scores.sel(source=own) for own in (HEADS, *CONTROLS)}, "score")
        yield Picture(title, figure, "In brackets, the number of questions. An interval needs 10 pictures.")
    if "auroc" in data:
        hint = f"Chance is 0.5. 'Same name' compares each name only with itself. {_INTERVALS}"
        yield Picture("AUROC of the presence score", _dots({"": _with_ends(data, "auroc")}, "AUROC", 0.5), hint)
    if "ladder" in data:
        series = {worded(HEADS): _with_ends(data, "ladder")}
        series |= {worded(own): _with_ends(data, "ladder_controls").sel(control=own) for own in CONTROLS}
        yield Picture("The ladder", _dots(series, "score"), f"Heads are chosen anew on each rung. {_INTERVALS}")
        figure = _dots({"": _with_ends(data, "ladder_change")}, "change in the score", 0)
        yield Picture("Each rung less the original", figure, "Paired by question.")


def _ablation(data: xr.Dataset) -> Iterator[Picture]:
    named = data.assign_coords(scale=[f"scale {scale:g}" for scale in data.scale.values])
    for name, title, label in (
        ("margin_change", "Change in the margin towards the true side", "change in the margin"),
        ("advantage", "The chosen heads less each control", "difference in that change"),
        ("accuracy_change", "Change in the accuracy", "change in the accuracy"),
    ):
        yield Picture(title, _dots({"": _with_ends(named, name)}, label, 0), f"Scale 0 zeroes the heads. {_INTERVALS}")


def _band(data: xr.Dataset) -> Iterator[Picture]:
    names = _names(data.run.values)
    figure, (axes,) = _panels(1, _MARGINS + 0.55 * len(names))
    for row, run in enumerate(data.run.values):
        own = data.sel(run=run)
        shares = own.selections.dropna("layer").values
        places = np.arange(len(shares)) / len(shares)
        heights = -0.75 * shares / (shares.max(initial=0) or 1)
        axes.bar(places, heights, 0.8 / max(len(shares), 1), row + 0.3, color=_PALE)
        axes.plot([own.shallowest, own.deepest], [row + 0.3] * 2, "|-", color=_COLOURS[0], linewidth=2.5)
        axes.plot(own.depth, row + 0.3, "o", color=_COLOURS[0])
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(-0.02, 1), ylim=(len(names) - 0.5, -0.6), xlabel="depth")
    hint = "Bars: how often each layer's heads were shortlisted. Line: the chosen heads' depths, and their mean."
    yield Picture("Where the chosen heads are", figure, hint)

    if data.prior_gain.notnull().any():
        figure = _dots({"": _with_ends(data.sel(run=data.prior != ""), "prior_gain")}, "gain in the score", 0)
        hint = f"The score with heads from the band, less that with any heads. {_INTERVALS}"
        yield Picture("The band as a prior", figure, hint)
    if "pearson" in data:
        figure, panels = _panels(min(_COLUMNS, data.sizes["coupling"]), 3)
        for axes, name, lcs, macc in zip(panels, data.coupling.values, data.lcs, data.macc, strict=False):
            axes.plot(lcs, macc, "o", color=_COLOURS[0])
            axes.set(xlabel="LCS of the order", ylabel="mAcc@0.1")
            axes.locator_params(axis="x", nbins=4)
            axes.set_title(plain(name, 2 * _NAME, _TITLE), fontsize="medium")
        hint = "One dot a category. Where random heads correlate as well, the coupling owes nothing to the chosen ones."
        yield Picture("Order against grounding", figure, hint)


def _consensus(data: xr.Dataset) -> Picture:
    agreement = data.agreement.sortby(data.agreement)
    names = _names(agreement.category.values)
    figure, (axes,) = _panels(1, _MARGINS + 0.24 * len(names))
    axes.bar_label(axes.barh(range(len(names)), agreement, color=_PALE), fmt="{:.0%}", padding=4)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(0, 1.25), xticks=[0, 0.5, 1], ylim=(-0.6, len(names) - 0.4), xlabel="human agreement")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    hint = (
        "Among sketches with just the commonest order's parts, the share drawn in that order. A table has the orders."
    )
    return Picture("Human consensus", figure, hint)


def _order(data: xr.Dataset) -> Iterator[Picture]:
    def by_readout(values: xr.DataArray) -> dict[str, xr.DataArray]:
        return {worded(own): values.sel(readout=own) for own in data.readout.values}

    def joined(parts: Mapping[str, xr.DataArray]) -> xr.DataArray:
        return xr.concat(list(parts.values()), "part").assign_coords(part=list(parts))

    figure = _dots(by_readout(_with_ends(data, "score")), "score", data.chance.values.tolist())
    hint = f"Agreement with the consensus order. {_OVER_CATEGORIES} The dashed line is a random order's."
    yield Picture("Scores by picture", figure, hint)

    leads = {"over copying the list": _with_ends(data, "over_copying")}
    for name in data.control.values if "difference" in data else ():
        leads[f"over {worded(name)}"] = _with_ends(data, "difference").sel(control=name, drop=True)
    if "off_consensus_gain" in data:
        leads["off-consensus gain"] = _with_ends(data, "off_consensus_gain")
    figure = _dots(by_readout(joined(leads).transpose("end", "part", ...)), "lead of the real sketch", 0)
    hint = "Off-consensus gain is how far a sketch drawn in another order pulls the answer towards that order."
    yield Picture("Paired differences", figure, f"{_OVER_CATEGORIES} {hint}")

    titles = {"copy_rate": "repeats the shuffled list", "failure_rate": "leaves out a part", "empty_rate": "names none"}
    rates = joined({title: _with_ends(data, name) for name, title in titles.items()}).transpose(..., "part")
    figure = _dots(by_readout(rates), "share of the sketches", [float(data.copy_chance), np.nan, np.nan])
    hint = "The dashed line is how often an order that ignored the shuffle would happen to repeat it."
    yield Picture("Copies and failures", figure, hint)

    figure, panels = _panels(data.sizes["metric"], 3.2)
    for axes, metric in zip(panels, data.metric.values, strict=True):
        own = data.sel(metric=metric, condition="real")
        for colour, (name, scores) in zip(_COLOURS, by_readout(own.by_category).items(), strict=False):
            axes.scatter(data.agreement, scores, 26, colour, label=name, alpha=0.7)
        axes.scatter(data.agreement, own.chance_by_category, 20, _GREY, marker="x", label="chance", linewidths=1)
        axes.set(xlabel="human agreement", ylabel=worded(metric), xlim=(0, 1.03), ylim=(-0.03, 1.03))
    _add_legend(figure)
    hint = (
        "One point for each category. Crosses are chance, which depends on the number of parts "
        "and so can correlate with human agreement too."
    )
    yield Picture("Scores against human agreement", figure, hint)
