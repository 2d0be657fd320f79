"""The pages and figures of `jaxprobe relations`, after those of "Who Is Left of Whom?"."""

from collections.abc import Iterator, Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxprobe.reports.figures import Picture, Plot, StudyPage, plain
from jaxprobe.studies.relations import sentences, tables
from jaxprobe.studies.relations.tables import worded
from jaxprobe.studies.wording import remove

_BANDS = "Bands are 95% intervals over families of scenes."
_CONTROLS = ("shuffled", "orthogonal", "random", "control")
_GREY = "#8a919e"


def page(command: str, dataset: xr.Dataset) -> StudyPage:
    dataset = dataset.copy()  # which is reworded for the tables
    undrawn: Sequence[str] = ()
    match command.removeprefix("relations "):
        case "bench":
            said, pictures = list(sentences.of_bench(dataset)), list(_bench(dataset))
            tables.list_questions(dataset)
        case "patch":
            said, pictures = list(sentences.of_patch(dataset)), list(_patch(dataset))
            if not dataset.pairs.sel(corruption="swap"):
                remove(dataset, "leading")
            remove(dataset, "staged", "candidates", "passed", "aligned", "pairs")  # the opening gives these
            undrawn = ["leading"]
        case "locate":
            said, pictures = list(sentences.of_locate(dataset)), list(_locate(dataset))
        case "roles":
            said, pictures = list(sentences.of_roles(dataset)), list(_roles(dataset))
        case "steer":
            said, pictures = list(sentences.of_steer(dataset)), list(_steer(dataset))
            tables.list_questions(dataset)
            remove(dataset, "direction")
            undrawn = ["before", "after", "change", "count"]
            for name in undrawn:
                dataset[name].attrs["tabled"] = True
        case "subspace":  # the report's own plot serves
            said, pictures, undrawn = list(sentences.of_subspace(dataset)), [], ["shift"]
            remove(dataset, "basis")
        case _:  # a study in Python can have any name
            return StudyPage()
    tables.put_in_words(dataset)
    return StudyPage(
        pictures, [str(name) for name, own in dataset.items() if own.ndim and name not in undrawn], said, dataset
    )


def _bench(result: xr.Dataset) -> Iterator[Picture]:
    hint = "A constant answer scores 50% in accuracy on balanced data, and 0% in both consistencies."
    yield Picture("Accuracy and consistency", _bars(result, ["by_subset"]), f"{hint} Lines are 95% intervals.")


def _patch(result: xr.Dataset) -> Iterator[Picture]:
    drawn = [result.sel(corruption=name) for name in result.corruption.values[result.pairs.values > 0]]
    if not drawn:
        return
    hint = f"Clean states written into the corrupt run; layer -1 is the embedding. {_BANDS}"
    for name, title in (("recovery", "Recovery rate"), ("restore", "Restore score")):
        figure, panels = _panels([f"{own.corruption.item()}, {int(own.pairs)} pairs" for own in drawn])
        for axes, own in zip(panels, drawn, strict=True):
            _lines(axes, own, name, "group", title.lower(), is_share=name == "recovery")
            if name == "restore":
                axes.axhline(1, color="black", linestyle="--", linewidth=0.8, label="clean run")
                axes.axhline(0, color="black", linestyle=":", linewidth=0.8, label="corrupt run")
        yield Picture(title, _with_legend(figure), hint)
    if result.pairs.sel(corruption="swap"):
        figure, (shift, share, flips) = _panels([""] * 3)
        _lines(shift, result, "shift_by_layer", "source", "shift at the mentions")
        _lines(share, result, "shift_share", "source", "shift as a share of\nthe runs' difference")
        _lines(flips, result, "flip_rate_by_layer", "source", "flips to the corrupt answer", is_share=True)
        hint = "Corrupt states in the clean run. The shift is how far they move the locations that the mentions hold."
        yield Picture("From source to query", _with_legend(figure), f"{hint} {_BANDS}")


def _locate(result: xr.Dataset) -> Iterator[Picture]:
    names = ["ids", "control"]
    named = result.assign_coords(labels=names, axes=names)
    figure, panels = _panels(
        [*(f"location, from the {site}" for site in result.site.values), "relation, from the query"]
    )
    for axes, site in zip(panels, result.site.values, strict=False):
        _lines(axes, named.sel(site=site), "recovery", "labels", "location accuracy", is_share=True)
    _lines(panels[2], named, "relation_sign", "axes", "sign accuracy", is_share=True)
    hint = f"The control has shuffled labels for the location, and orthogonal axes for the relation. {_BANDS}"
    yield Picture("Location IDs on held-out scenes", _with_legend(figure), hint)

    if result.sizes["along"] > 1:
        layers = {site: int(result.recovery.sel(site=site, labels="true").idxmax()) for site in result.site.values}
        figure, panels = _panels([f"{site}, layer {layer}" for site, layer in layers.items()])
        for axes, (site, layer) in zip(panels, layers.items(), strict=True):
            points = result.prototypes.sel(site=site, layer=layer).transpose("location", "along")
            for number, (name, (x, y, *_)) in enumerate(zip(points.location.values, points.values, strict=True)):
                axes.scatter(x, y, label=name, marker="osD^v<>P*"[number])
            x_axis, y_axis, *_ = points.along.values
            axes.set(xlabel=f"{x_axis} axis", ylabel=f"{y_axis} axis", aspect="equal", adjustable="datalim")
        hint = "At the layer that recovers best. The ends of an axis lie 2 apart by construction; the rest is measured."
        yield Picture("Location prototypes", _with_legend(figure), hint)
    if result.steered:
        figure, (axes,) = _panels([""])
        _lines(axes, result, "belief_swap", "direction", "belief-swap rate", is_share=True)
        yield Picture("Belief swap", _with_legend(figure), f"The dashed lines are the controls. {_BANDS}")


def _roles(result: xr.Dataset) -> Iterator[Picture]:
    figure, (axes,) = _panels([""])
    for name in ("cosine", "norm_ratio"):
        _line(axes, result, name, worded(name))
    axes.set(ylim=(min(0, float(result.cosine.min())), 1.02), ylabel="on held-out scenes")
    hint = f"The norm ratio is the norm of the objects' mean difference, over their mean norm. {_BANDS}"
    yield Picture("Stability of the role direction", _with_legend(figure), hint)

    figure, panels = _panels(["at strength 1", plain(f"at layers {', '.join(map(str, result.band.values))}", 48)])
    _line(panels[0], result, "disruption", "disruption")
    _line(panels[0], result, "orthogonal", "control")
    _line(panels[1], result, "strength_curve", "")
    for axes in panels:
        axes.axhline(0, color=_GREY, linewidth=0.8)
        axes.set_ylabel("change in the margin")
    hint = f"Below zero, the role direction does more harm than the control. {_BANDS}"
    yield Picture("Disrupting the roles", _with_legend(figure), hint)


def _steer(result: xr.Dataset) -> Iterator[Picture]:
    hint = "Lines are 95% intervals. The table by subset and measure has the paired interval of each change."
    yield Picture("Before and after steering", _with_legend(_bars(result, ["before", "after"])), hint)

    figure, panels = _panels([""] * 2)
    choices = ("validation_gain", "layer", "gain in the margin"), ("validation_accuracy", "strength", "accuracy")
    for axes, (name, chosen, label) in zip(panels, choices, strict=True):
        _line(axes, result, name, "")
        axes.axvline(float(result[chosen]), color="black", linestyle=":")
        axes.set_ylabel(label)
    hint = f"The layer is chosen at strength 1. The dotted lines are the frozen values. {_BANDS}"
    yield Picture("The choice on validation scenes", figure, hint)


def _panels(titles: Sequence[str], height: float = 3.2, share_rows: bool = False) -> tuple[Plot, list[Axes]]:
    figure = Plot(10 if len(titles) > 1 else 6.5, height)
    panels = list(figure.subplots(1, len(titles), sharey=share_rows, squeeze=False)[0])
    for axes, title in zip(panels, titles, strict=True):
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(title, fontsize="medium")
    return figure, panels


def _with_legend(figure: Plot) -> Plot:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure


def _lines(axes: Axes, result: xr.Dataset, name: str, series: str, label: str, is_share: bool = False) -> None:
    for each in result[series].values:
        _line(axes, result.sel({series: each}), name, worded(each))
    axes.set_ylabel(label)
    if is_share:
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _line(axes: Axes, result: xr.Dataset, name: str, label: str) -> None:
    (dim,) = result[name].dims
    x, style = result[dim].values, "--" if label in _CONTROLS else "-"
    (line,) = axes.plot(x, result[name].values, style, marker="o", markersize=3, label=label)
    if f"{name}_low" in result:
        low, high = (result[f"{name}_{end}"].values for end in ("low", "high"))
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set_xlabel(str(dim).split("_")[-1])
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=x.dtype.kind in "iu", min_n_ticks=1))


def _bars(result: xr.Dataset, names: Sequence[str]) -> Plot:
    """A panel for each measure, and a bar for each subset and name."""
    places, height = np.arange(result.sizes["subset"]), 0.7 / len(names)
    figure, panels = _panels([""] * result.sizes["measure"], 0.8 + 0.55 * len(places), share_rows=True)
    for axes, measure in zip(panels, result.measure.values, strict=True):
        own = result.sel(measure=measure)
        for number, name in enumerate(names):
            rows = places + height * (number - (len(names) - 1) / 2)
            axes.barh(rows, own[name].values, height, label=name, alpha=0.75)
            axes.hlines(rows, own[f"{name}_low"].values, own[f"{name}_high"].values, color="black", linewidth=1)
            for row, value in zip(rows, own[name].values, strict=True):
                axes.text(1.03, row, "none" if np.isnan(value) else f"{value:.1%}", va="center")
        axes.set(xlabel=worded(measure), xlim=(0, 1.45), xticks=[0, 0.5, 1], ylim=(len(places) - 0.5, -0.5))
        axes.spines["bottom"].set_bounds(0, 1)
        axes.set_yticks(places, [plain(subset, 32) for subset in result.subset.values])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure
