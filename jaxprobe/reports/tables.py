"""The page's tables: the examples, the splits, other variables, and the run's settings."""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr
from jinja2.utils import htmlsafe_json_dumps

from jaxprobe.reports.charts import MOST_ROWS
from jaxprobe.reports.quantities import Quantity, caption, show
from jaxprobe.runs.formats import long_form, variables_by_dims
from jaxprobe.runs.outcomes import OUTCOMES, failures_first, likeliest_answers, outcomes
from jaxprobe.runs.summaries import SPLIT, has
from jaxprobe.runs.views import Thumbnails
from jaxprobe.util.text import listed, printable, printable_lines, shorten

MOST_EXAMPLES = 20_000
_EXAMPLE_BYTES = 2_500_000
_TEXT_LENGTHS = (4000, 1000, 400, 200, 100, 50, 25, 12)  # the longest is taken at which the examples fit
_MOST_COLUMNS = 24
_MOST_SETTINGS = 30  # entries of one list or dict in the manifest


def described_examples(manifest: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The rows of the data, as a study's identity has them. Other runs have none."""
    rows = manifest.get("identity", {}).get("examples")
    return [own for own in rows if isinstance(own, dict) and "prompt" in own] if isinstance(rows, list) else []


def examples_table(
    dataset: xr.Dataset, manifest: Mapping[str, Any], thumbnails: Thumbnails, effect: Quantity | None
) -> dict[str, Any] | None:
    """The data from which the page's script draws, sorts and filters the examples. The failures come first."""
    if not dataset.sizes.get("example"):
        return None
    ids = dataset.example.values.tolist()
    by_id = {own.get("id", ""): own for own in described_examples(manifest)}
    rows = [by_id.get(name, {}) for name in ids]
    own = {str(name): dataset[name] for name in dataset.variables if dataset[name].dims == ("example",)}
    found = outcomes(dataset)

    def taken(*names: str) -> Any:
        return next((own.pop(name).values for name in names if name in own), None)

    stand_ins = likeliest_answers(dataset, rows) if all(rows) else None
    columns: dict[str, Any] = {
        "example": taken("example"),
        "question": [row.get("prompt", "") for row in rows],
        "truth": [row.get("answer") or row.get("response", "") for row in rows],
        "reply": stand_ins,
        "edited reply": None,
        "outcome": found,
    }
    stored = {"question": taken("question", "prompt"), "truth": taken("truth"), "reply": taken("answer")}
    columns |= {
        name: values
        for name, values in (stored | {"edited reply": taken("edited_answer")}).items()
        if values is not None
    }
    if (
        effect is not None
        and has(dataset, "per_example", "example", *effect.values.dims)
        and len(ranked := effect.ranked())
    ):
        cell = dict(zip(effect.values.dims, np.unravel_index(ranked[0], effect.values.shape), strict=True))
        columns[f"{effect.label} at {effect.place(ranked[0])}"] = dataset.per_example.isel(cell).values
    for name, values in own.items():
        columns[name if caption(values) in columns else caption(values)] = values.values
    columns = {
        name: values for name, values in columns.items() if values is not None and any(own != "" for own in values)
    }
    order = failures_first(dataset)[:MOST_EXAMPLES]
    cells = [[_example_cell(values[row]) for row in order] for values in list(columns.values())[:_MOST_COLUMNS]]
    for length in _TEXT_LENGTHS:
        cut = [[shorten(cell, length) if isinstance(cell, str) else cell for cell in column] for column in cells]
        if len(_as_in_the_page(cut)) <= _EXAMPLE_BYTES:
            break
    pictures = [thumbnails.examples.get(ids[row], -1) for row in order]
    hints = {
        "The failures come first.": any(found),
        "Nothing was generated: the reply is the answer that the unedited model finds likeliest.": stand_ins,
        f"Texts are cut at {length:,} characters, and the CSV files have them whole.": cut != cells,
        f"These are the first {len(order):,} of {len(ids):,}.": len(order) < len(ids),
        f"Only the first {_MOST_COLUMNS} columns are shown.": len(columns) > _MOST_COLUMNS,
        f"Only the first {len(thumbnails.jpegs)} pictures are kept.": None in pictures,
    }
    return {
        "hint": " ".join(hint for hint, holds in hints.items() if holds),
        "outcomes": [(own, found.count(own)) for own in OUTCOMES if own and own in found],
        "data": {
            "names": list(map(printable, columns))[:_MOST_COLUMNS],
            "columns": cut,
            "outcomes": OUTCOMES,
            "pictures": pictures,
            "jpegs": thumbnails.jpegs,
        },
    }


def _example_cell(value: Any) -> str | float | None:
    """Numbers stay numbers, so that they sort as such."""
    if isinstance(value, float | np.floating):
        return float(f"{value:.4g}") if np.isfinite(value) else None if np.isnan(value) else show(value)
    return int(value) if isinstance(value, np.integer) else _cell(value)


def _as_in_the_page(value: Any) -> bytes:
    """Jinja's `tojson` spells out the characters that mean something in HTML."""
    return bytes(htmlsafe_json_dumps(value, ensure_ascii=False, separators=(",", ":")), "utf-8")


def tables(dataset: xr.Dataset) -> Iterator[dict[str, Any]]:
    """One for each set of dimensions."""
    for dims, names in variables_by_dims(dataset).items():
        columns = long_form(dataset[names], dims)
        rows = itertools.islice(zip(*columns.values(), strict=True), MOST_ROWS)
        yield {
            "caption": f"By {listed([caption(dataset[dim]) for dim in dims])}" if dims else "Overall",
            "columns": [caption(dataset[name]) for name in columns],
            "rows": [[shorten(_cell(value), _TEXT_LENGTHS[1]) for value in row] for row in rows],
            "row_count": dataset[names[0]].size,
        }


def split_table(figures: list[Quantity]) -> Iterator[dict[str, Any]]:
    """A row for each key figure, and a column for each split."""
    rows = []
    for figure in figures:
        cells = zip(*figure.fields().values(), strict=True)
        name = figure.caption.removesuffix(", by split").removeprefix("split ")
        rows.append([name, *("\n".join(filter(None, own)) for own in cells)])
    if rows:
        columns = ["With 95% intervals", *map(printable, figures[0].values[SPLIT].values)]
        yield {"caption": "By split", "columns": columns, "rows": rows, "row_count": len(rows)}


def _cell(value: Any) -> str:
    return printable_lines(value) if isinstance(value, str) else show(value)


def settings(value: Any, where: str = "") -> Iterator[tuple[str, str]]:
    """A nested record as flat rows. Long collections, such as image digests, are only counted."""
    if isinstance(value, dict | list) and where and (len(value) > _MOST_SETTINGS or where == "examples"):
        yield printable(where), f"{len(value):,}, listed in manifest.json"
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from settings(inner, f"{where}.{key}" if where else key)
    elif value is not None:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        yield printable(where), shorten(printable(text), 600)
