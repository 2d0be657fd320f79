"""A run folder's report, and the files of its figures."""

import os
from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

from jaxprobe.devices import hosts
from jaxprobe.reports import plots
from jaxprobe.reports.figures import Figures, StudyPage, as_png, as_svg
from jaxprobe.reports.page import Contents, Page
from jaxprobe.reports.quantities import CONTROLS, Quantity
from jaxprobe.reports.scales import Scale
from jaxprobe.reports.tables import described_examples
from jaxprobe.runs.folder import read_run
from jaxprobe.runs.formats import file_name
from jaxprobe.runs.views import read_thumbnails, read_views
from jaxprobe.util.storage import Storage, open_storage


def write_report(path: str | os.PathLike[str], figures: Figures | None = None) -> Path | str:
    """Draw `report.html`, and each figure as PNG and SVG, from a finished run folder. Returns the report's path."""
    storage = open_storage(path)
    if not hosts.is_first():
        return storage.root / "report.html"
    page = page_of_run(storage, figures)
    files: dict[str, bytes] = {}
    for title, figure in _figures(page):
        name = file_name(title, ".png", files)
        files |= {name: as_png(figure), name.removesuffix("png") + "svg": as_svg(figure)}
    html = page.html(list(files))
    for name, data in files.items():
        storage.write(name, data)
    storage.write("report.html", html.encode())
    return storage.root / "report.html"


def page_of_run(storage: Storage, figures: Figures | None) -> Page:
    dataset = read_run(storage)
    manifest = dataset.attrs["manifest"]
    study = StudyPage() if figures is None else figures(manifest["command"], dataset)
    return Page(
        dataset if study.result is None else study.result,
        str(manifest["info"].get("model") or ""),
        described_examples(manifest),
        read_views(storage, manifest.get("views", 0)),
        read_thumbnails(storage),
        study,
    )


def _figures(page: Page) -> Iterator[tuple[str, Figure]]:
    yield from ((picture.title, picture.figure) for picture in page.study.pictures)
    plotted = Contents.of(page.dataset, page.study).plotted
    for quantity in (*plotted, *(own for each in plotted for own in _undrawn_companions(each))):
        scale = Scale.covering(quantity.values.values, quantity.signed)
        for title, panel in plots.split_into_panels(quantity).items():
            yield f"{quantity.name}-{title}" if title else quantity.name, plots.draw({title: panel}, scale)


def _undrawn_companions(quantity: Quantity) -> Iterator[Quantity]:
    """The patched values and the controls, which lines show beside the effect and a heatmap cannot."""
    arrays = [quantity.companions.get(role) for role in ("patched", *CONTROLS)] + [quantity.draws]
    for own in (Quantity(array, {}) for array in arrays if array is not None):
        if any(plots.as_lines(panel) is None for panel in plots.split_into_panels(own).values()):
            yield own
