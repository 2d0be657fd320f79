"""The figures of the sketch study's reports, and the picture that `jaxprobe ground` marks."""

import warnings
from collections.abc import Callable, Iterator

import matplotlib
import numpy as np
import scipy.ndimage
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from jaxprobe.grounding.heatmaps import Grounding
from jaxprobe.reports.figures import Picture, StudyPage
from jaxprobe.reports.scales import Scale
from jaxprobe.studies.sketch.grounding_scores import CONTROLS, HEADS
from jaxprobe.util.text import printable, shorten

_COLOURS = ("#1f5fbf", "#d9730d", "#6b7280", "#2f9e44", "#9c36b5")
_INTERVALS = "Bars are 95% intervals."
_COUPLING = ("pearson", "pearson_p", "pearson_random_heads", "spearman", "spearman_p", "categories")
_DRAWN = (
    *("score", "advantage", "advantage_p", "by_category", "by_count", "category_questions", "count_questions"),
    *("auroc", "presence", "presence_random_heads", "presence_name", "presence_picture", "present"),
    *("ladder", "ladder_controls", "ladder_change", "ladder_change_p", "ladder_entropy", "ladder_peak_layer"),
    *("per_example", "picture", "cropped", "fold"),
    *("margin_change", "margin_change_p", "accuracy_change", "accuracy_change_p"),
    *("selections", "without_prior", "with_prior", "prior_gain", "prior_gain_p", "lcs", "macc"),
    *("depth", "shallowest", "deepest", "pointing", "grounds", "overlap", "overlap_by_chance"),
    *("frequency_correlation", "depth_shift", "lineage_runs", "lineage_depth", "spread_within"),
    *_COUPLING,
)

_METRICS = {"edit": "Edit", "lcs": "LCS", "pair": "Pair"}
_READOUT_COLOURS = {"reply": "#2563a8", "likelihood": "#d9730d"}
_GREY = "#6b7280"
_WIDTH = 10  # inches

_OVER_CATEGORIES = "Bars are 95% intervals over categories."
_ORDER_HINTS = {
    "scores": f"Agreement with the consensus order. {_OVER_CATEGORIES} The dashed line is a random order's.",
    "differences": (
        f"{_OVER_CATEGORIES} The p-values are of paired t-tests, not corrected for their number. "
        "Off-consensus gain is how far a sketch drawn in another order pulls the answer towards that order."
    ),
    "categories": (
        "One point for each category. Crosses are chance, which depends on the number of parts "
        "and so can correlate with human agreement too."
    ),
    "copies": "The dashed line is how often an order that ignored the shuffle would happen to repeat it.",
    "consensus": "Among sketches with just the commonest order's parts, the share drawn in that order.",
}


def page(command: str, dataset: xr.Dataset) -> StudyPage:
    if command in ("sketch consensus", "sketch order"):
        return _order_page(dataset)
    figures = {"sketch band": _band, "sketch ablate": _ablation}.get(command, _grounding)
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return StudyPage(list(figures(dataset)), (*_DRAWN, "entropy") if command == "sketch band" else _DRAWN)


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


def _picture(
    title: str, hint: str, panels: int, height: float, draw: Callable[[Axes, int], None], share: bool = True
) -> Picture:
    figure = Figure(figsize=(min(10, 3 + 3 * panels), height), layout="constrained")
    for index, axes in enumerate(figure.subplots(1, panels, sharey=share, squeeze=False)[0]):
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes, index)
    handles, names = figure.axes[0].get_legend_handles_labels()
    if len(names) > 1:
        figure.legend(handles, names, loc="outside upper center", ncols=min(len(names), 4), frameon=False)
    return Picture(title, figure, hint)


def _label(value: object) -> str:
    return shorten(printable(value).replace("_", " ").replace("macc", "mAcc").strip(), 48)


def _dots(
    title: str, hint: str, data: xr.Dataset, series: dict[str, tuple[str, dict]], line: float | None = None
) -> Picture:
    """Variables of `[row, panel]`, by their legend and with what to select, as dots with their intervals."""
    name, cell = next(iter(series.values()))
    sample = data[name].sel(cell)
    rows, panels = sample[sample.dims[0]].values, sample[sample.dims[1]].values if sample.ndim > 1 else [""]

    def draw(axes: Axes, panel: int) -> None:
        for index, (legend, (name, cell)) in enumerate(series.items()):
            mean, low, high = (
                data.get(name + part, data[name]).sel(cell).values.reshape(len(rows), -1)[:, panel]
                for part in ("", "_low", "_high")
            )
            places, colour = np.arange(len(rows)) + 0.18 * (index - (len(series) - 1) / 2), _COLOURS[index]
            axes.hlines(places, low, high, colors=colour)
            axes.plot(mean, places, "o", color=colour, markersize=4.5, label=legend)
            if len(series) == 1:
                for x, y in zip(mean[np.isfinite(mean)], places[np.isfinite(mean)], strict=True):
                    axes.annotate(f"{x:z.2f}", (x, y), (0, 5), textcoords="offset points", ha="center", fontsize=8)
        axes.set_yticks(range(len(rows)), map(_label, rows))
        own = panels[panel]
        axes.set(ylim=(len(rows) - 0.5, -0.7), title=f"scale {own:g}" if isinstance(own, float) else _label(own))
        axes.grid(color="#eceef1")
        axes.locator_params(axis="x", nbins=4 if line == 0 else 6)
        if line is not None:
            axes.axvline(line, color="black", linewidth=0.8)
        if line != 0:
            axes.set_xlim(-0.08, 1.08)

    row_height = 0.45 if len(series) > 1 else 0.36 if len(rows) < 12 else 0.24
    return _picture(title, hint, len(panels), 1 + len(rows) * row_height + 0.3 * (len(series) > 1), draw)


def _table(title: str, hint: str, data: xr.Dataset, names: tuple[str, ...]) -> Picture:
    rows = data[data[names[0]].dims[0]].values

    def text(value: object) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        return ("-" if np.isnan(value) else f"{value:.3g}") if isinstance(value, float) else _label(value)

    def draw(axes: Axes, _: int) -> None:
        cells = [
            [_label(row), *(text(data[name].values[index].item()) for name in names)] for index, row in enumerate(rows)
        ]
        axes.set_axis_off()
        axes.figure.set_figwidth(10)  # type: ignore[union-attr]
        table = axes.table(
            cells, colLabels=["", *map(_label, names)], cellLoc="left", colLoc="left", loc="center left", edges="B"
        )
        table.auto_set_font_size(False)
        table.auto_set_column_width(range(len(names) + 1))
        for cell in table.get_celld().values():
            cell.set(height=1 / (len(rows) + 1), edgecolor="#d1d5db")

    return _picture(title, hint, 1, 0.3 * (len(rows) + 1), draw)


def _grounding(data: xr.Dataset) -> Iterator[Picture]:
    yield _dots("Scores and controls", f"{_INTERVALS} Pictures are the clusters.", data, {"": ("score", {})})
    hint = "Paired by question. The heads beat a rival where the whole bar lies above zero and p is at most 0.05."
    yield _dots("The heads less each rival", hint, data, {"": ("advantage", {})}, line=0)
    for dim, title in (("count", "By number of parts or objects"), ("category", "By category")):
        sizes = zip(data[dim].values, data[f"{dim}_questions"].values, strict=True)
        counted = data.assign_coords({dim: [f"{shorten(str(label), 30)} ({size})" for label, size in sizes]})
        series = {_label(method): (f"by_{dim}", {"source": method}) for method in (HEADS, *CONTROLS)}
        yield _dots(title, "In brackets, the number of questions. An interval needs 10 pictures.", counted, series)
    if "auroc" in data:
        hint = f"Chance is 0.5. 'Same name' compares each name only with itself. {_INTERVALS}"
        yield _dots("AUROC of the presence score", hint, data, {"": ("auroc", {})}, line=0.5)
    if "ladder" in data:
        series = {HEADS: ("ladder", {})} | {_label(own): ("ladder_controls", {"control": own}) for own in CONTROLS}
        yield _dots("The ladder", f"Heads are chosen anew on each rung. {_INTERVALS}", data, series)
        yield _dots("Each rung less the original", "Paired by question.", data, {"": ("ladder_change", {})}, line=0)
        yield _table("Peak layer and entropy on each rung", "", data, ("ladder_peak_layer", "ladder_entropy"))


def _ablation(data: xr.Dataset) -> Iterator[Picture]:
    for name, title in (
        ("margin_change", "Change in the margin towards the true side"),
        ("advantage", "The chosen heads less each control"),
        ("accuracy_change", "Change in the accuracy"),
    ):
        yield _dots(title, f"Scale 0 zeroes the heads. {_INTERVALS}", data, {"": (name, {})}, line=0)


def _band(data: xr.Dataset) -> Iterator[Picture]:
    def draw_depths(axes: Axes, _: int) -> None:
        for row, run in enumerate(data.run.values):
            own = data.sel(run=run)
            shares = own.selections.dropna("layer").values
            places = np.arange(len(shares)) / len(shares)
            heights = -0.75 * shares / (shares.max(initial=0) or 1)
            axes.bar(places, heights, 0.8 / max(len(shares), 1), row + 0.3, color="#b6c7e3")
            axes.plot([own.shallowest, own.deepest], [row + 0.3] * 2, "|-", color=_COLOURS[0], linewidth=2.5)
            axes.plot(own.depth, row + 0.3, "o", color=_COLOURS[0])
        axes.set_yticks(range(data.sizes["run"]), map(_label, data.run.values))
        axes.set(xlim=(-0.02, 1), ylim=(data.sizes["run"] - 0.5, -0.6), xlabel="layer / number of layers")

    def draw_coupling(axes: Axes, index: int) -> None:
        own = data.isel(coupling=index)
        axes.plot(own.lcs, own.macc, "o", color=_COLOURS[0])
        axes.set(xlabel="LCS of the order", ylabel="mAcc@0.1" if index == 0 else "")
        axes.set_title(_label(own.coupling.item()), fontsize=8)

    hint = "Bars: how often each layer's heads were shortlisted. Line: the chosen heads' depths, and their mean."
    yield _picture("Where the chosen heads are", hint, 1, 1 + 0.55 * data.sizes["run"], draw_depths)
    hint = "'Grounds' says whether pointing beats all three controls."
    yield _table("Runs", hint, data, ("depth", "shallowest", "deepest", "entropy", "pointing", "grounds"))
    if "overlap" in data:
        hint = "Overlap is the number of shared heads among the 10 most frequent."
        yield _table(
            "Between datasets", hint, data, ("overlap", "overlap_by_chance", "frequency_correlation", "depth_shift")
        )
    hint = "The spread is the standard deviation of the runs' mean depths."
    yield _table("Lineages", hint, data, ("lineage_runs", "lineage_depth", "spread_within"))
    if data.prior_gain.notnull().any():
        tried = data.sel(run=data.prior != "")
        hint = f"The score with heads from the band, less that with any heads. {_INTERVALS}"
        yield _dots("The band as a prior", hint, tried, {"": ("prior_gain", {})}, line=0)
    if "pearson" in data:
        yield _picture(
            "Order against grounding", "One dot a category.", min(4, data.sizes["coupling"]), 3, draw_coupling
        )
        hint = "Where random heads correlate as well, the coupling owes nothing to the chosen ones."
        yield _table("Coupling", hint, data, _COUPLING)


def _order_page(dataset: xr.Dataset) -> StudyPage:
    def picture(title: str, name: str, draw: Callable[[Figure, xr.Dataset], None], height: float) -> Picture:
        with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
            figure = Figure((_WIDTH, height), layout="constrained")
            draw(figure, dataset)
        return Picture(title, figure, _ORDER_HINTS[name])

    pictures = [picture("Human consensus", "consensus", _consensus, 0.8 + 0.24 * dataset.sizes["category"])]
    if "score" in dataset:
        pictures[:0] = [
            picture("Scores by picture", "scores", _order_scores, 2.8),
            picture("Paired differences", "differences", _order_differences, 3.4),
            picture("Copies and failures", "copies", _order_copies, 2.6),
            picture("Scores against human agreement", "categories", _order_categories, 3.8),
        ]
    drawn = [str(name) for name, array in dataset.data_vars.items() if array.ndim and array.dims != ("example",)]
    return StudyPage(pictures, [*drawn, "copy_chance"])


def _consensus(figure: Figure, run: xr.Dataset) -> None:
    axes, run = figure.add_subplot(), run.sortby("agreement")
    bars = axes.barh([shorten(printable(name), 24) for name in run.category.values], run.agreement, color="#9db8d9")
    pairs = zip(run.agreement.values, run["order"].values, strict=True)
    axes.bar_label(bars, [f"{share:.0%}   {shorten(printable(order), 90)}" for share, order in pairs], padding=4)
    axes.set(xlim=(0, 1.9), xticks=np.linspace(0, 1, 5), xlabel="strict agreement")
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)


def _order_scores(figure: Figure, run: xr.Dataset) -> None:
    for axes, metric in zip(figure.subplots(1, 3, sharey=True), _METRICS, strict=True):
        own = run.sel(metric=metric)
        _readout_rows(axes, {_worded(name): (own.sel(condition=name), "score") for name in run.condition.values})
        axes.axvline(float(own.chance), color=_GREY, linestyle="--", linewidth=1)
        axes.set(title=_METRICS[metric], xlim=(-0.03, 1.03))
    _readout_legend(figure)


def _order_differences(figure: Figure, run: xr.Dataset) -> None:
    for axes, metric in zip(figure.subplots(1, 3, sharey=True), _METRICS, strict=True):
        own = run.sel(metric=metric)
        rows = {"real - copying the list": (own, "over_copying")}
        for name in run.control.values if "difference" in run else ():
            rows[f"real - {_worded(name)}"] = own.sel(control=name), "difference"
        if "off_consensus_gain" in run:
            rows["off-consensus gain"] = own, "off_consensus_gain"
        _readout_rows(axes, rows)
        axes.axvline(0, color=_GREY, linestyle="--", linewidth=1)
        axes.set_title(_METRICS[metric])
    _readout_legend(figure)


def _order_copies(figure: Figure, run: xr.Dataset) -> None:
    titles = {"copy_rate": "Repeats the shuffled list", "failure_rate": "Leaves out a part", "empty_rate": "Names none"}
    for axes, name in zip(figure.subplots(1, 3, sharey=True), titles, strict=True):
        _readout_rows(
            axes, {_worded(condition): (run.sel(condition=condition), name) for condition in run.condition.values}
        )
        axes.set(title=titles[name], xlim=(-0.03, 1.03))
    figure.axes[0].axvline(float(run.copy_chance), color=_GREY, linestyle="--", linewidth=1)
    _readout_legend(figure)


def _order_categories(figure: Figure, run: xr.Dataset) -> None:
    for axes, metric in zip(figure.subplots(1, 3, sharey=True), _METRICS, strict=True):
        own = run.sel(metric=metric, condition="real")
        for readout in run.readout.values:
            one = own.sel(readout=readout)
            label = readout + _stated(": r", one.correlation) + _stated(", p", one.correlation_p)
            axes.scatter(run.agreement, one.by_category, 26, _READOUT_COLOURS[readout], label=label, alpha=0.7)
        label = "chance" + _stated(": r", own.correlation_of_chance)
        axes.scatter(run.agreement, own.chance_by_category, 20, _GREY, marker="x", label=label, linewidths=1)
        axes.set(title=_METRICS[metric], xlabel="human agreement", xlim=(0, 1.03), ylim=(-0.03, 1.03))
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), frameon=False)


def _readout_rows(axes: Axes, rows: dict[str, tuple[xr.Dataset, str]]) -> None:
    """In each row, a point for each readout, with the interval and the p-value that the variable has."""
    for row, (run, name) in enumerate(rows.values()):
        for index, readout in enumerate(run.readout.values):
            own, colour = run.sel(readout=readout), _READOUT_COLOURS[readout]
            y = row + 0.34 * (index - (run.sizes["readout"] - 1) / 2)
            axes.plot(float(own[name]), y, "o", color=colour, markersize=5, label=readout if row == 0 else None)
            if f"{name}_low" in own:
                axes.plot([float(own[f"{name}_low"]), float(own[f"{name}_high"])], [y, y], color=colour)
            if f"{name}_p" in own:
                text = _stated("p", own[f"{name}_p"])
                axes.text(1.02, y, text, color=colour, va="center", size=8, transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.5, -0.5)


def _readout_legend(figure: Figure) -> None:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)


def _stated(name: str, value: xr.DataArray) -> str:
    return "" if np.isnan(value) else f"{name} = {float(value):.2g}"


def _worded(condition: str) -> str:
    return condition.replace("_", " ")
