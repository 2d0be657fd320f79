"""The page that shows a result: a run's report, or the explorer in a notebook."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jinja2
import xarray as xr

from jaxprobe.reports import charts, sentences, tables
from jaxprobe.reports.figures import StudyPage
from jaxprobe.reports.plots import can_plot
from jaxprobe.reports.quantities import Quantity, is_by_example, is_text, quantities, show
from jaxprobe.reports.seen import ATTENTION_TINTS, explored_view, shown_view
from jaxprobe.runs.summaries import SPLIT, notes_of
from jaxprobe.runs.views import Thumbnails, View
from jaxprobe.util.invocation import shell_word
from jaxprobe.util.text import printable


@dataclass
class Contents:
    """Where each of a result's variables goes."""

    key_figures: list[Quantity] = field(default_factory=list)
    by_split: list[Quantity] = field(default_factory=list)
    plotted: list[Quantity] = field(default_factory=list)
    tabled: list[Any] = field(default_factory=list)  # these three hold names
    replaced: list[Any] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, dataset: xr.Dataset, study: StudyPage) -> "Contents":
        contents = cls()
        for quantity in quantities(dataset):
            array = quantity.values
            names = [array.name, *(own.name for own in quantity.companions.values() if own.name in dataset)]
            if array.dims == ("example",):
                continue  # the examples have a table of their own
            if array.name in study.replaces:
                contents.replaced += names * (array.size > 0 and not is_by_example(array))
            elif array.ndim == 0:
                contents.key_figures.append(quantity)
            elif array.dims == (SPLIT,):
                contents.by_split += [quantity] * bool(array.notnull().any())
            elif array.size and array.ndim <= 3 and (is_text(array) or array.attrs.get("tabled")):
                contents.tabled += names
            elif can_plot(array):
                contents.plotted.append(quantity)
            else:
                contents.left_out.append(quantity.name)
        return contents


@dataclass(frozen=True)
class Page:
    dataset: xr.Dataset
    model: str
    examples: sentences.Examples
    views: Sequence[View] = ()
    thumbnails: Thumbnails = field(default_factory=Thumbnails)
    study: StudyPage = field(default_factory=StudyPage)

    def html(self, files: Sequence[str] = (), inline: bool = False) -> str:
        """`inline` leaves out what a notebook shows elsewhere: the title, the prompts and the settings."""
        dataset, contents = self.dataset, Contents.of(self.dataset, self.study)
        manifest: Mapping[str, Any] = dataset.attrs.get("manifest", {})
        found = {str(own.values.name): own for own in (*contents.key_figures, *contents.plotted)}
        page = _template().render(
            inline=inline,
            command=printable(manifest.get("command", "explorer")),
            paragraphs=[own for own in self._opening(found) if own],
            notes=notes_of(dataset),
            command_line=list(map(shell_word, manifest.get("command_line") or ())),
            key_figures=[_key_figure(own) for own in contents.key_figures if not _is_said(own, found)],
            pictures=[(picture, charts.layouts(picture.figure)) for picture in self.study.pictures],
            behind_pictures=list(tables.tables(dataset[contents.replaced])),
            sections=[charts.section(quantity) for quantity in contents.plotted],
            tables=[*tables.split_table(contents.by_split), *tables.tables(dataset[contents.tabled])],
            examples=tables.examples_table(dataset, manifest, self.thumbnails, found.get("effect")),
            views=[shown_view(view, sum(len(own.images) for own in self.views)) for view in self.views],
            explored={"views": [explored_view(view) for view in self.views], "tints": ATTENTION_TINTS},
            left_out=contents.left_out,
            files=[*manifest.get("tables", {}).get("files", []), *files],
            settings=list(tables.settings(manifest.get("identity", {}))),
            environment=list(tables.settings(manifest.get("info", {}))),
        )
        return page.encode(errors="backslashreplace").decode()

    def _opening(self, found: Mapping[str, Quantity]) -> list[list[str]]:
        if own := list(self.study.sentences):  # a study counts its own questions, and has its own measures
            return [[*sentences.the_model(self.model), *own[:1]], own[1:2], own[2:]]
        return [
            list(sentences.what_was_done(self.dataset, self.model, self.examples)),
            list(sentences.what_is_measured(self.dataset, self.examples)),
            list(sentences.what_was_found(self.dataset, found)),
        ]


def _is_said(figure: Quantity, found: Mapping[str, Quantity]) -> bool:
    """Whether the opening sentences and notes give all that its card would."""
    if figure.name.removeprefix("held_out_") in ("examples", "groups"):
        return True
    has_metric = any("metric" in own.values.attrs for own in found.values())
    return has_metric and figure.name in ("baseline", "clean", "corrupt") and not figure.has_interval


def _key_figure(quantity: Quantity) -> tuple[str, list[tuple[str, str]]]:
    return quantity.caption, [(name, text) for name, (text,) in quantity.fields().items() if text]


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxprobe.reports"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"show": show, "prose": sentences.prose}
    # The default would sort the fields, and spell out every letter beyond ASCII.
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    return environment.get_template("report.html")
