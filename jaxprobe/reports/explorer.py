"""The report's explorer for a result in memory, as an object that a notebook shows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from markupsafe import Markup

from jaxprobe.engine.prefix import PrefixCache
from jaxprobe.errors import InputError
from jaxprobe.model.model import Model, Params
from jaxprobe.prompts.labelled import TOKEN_DIMS, check_is_of_prompt
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.reports.page import Page
from jaxprobe.reports.plots import checked_result
from jaxprobe.reports.quantities import count_of, selection
from jaxprobe.reports.tables import described_examples
from jaxprobe.runs.summaries import noted
from jaxprobe.runs.viewing import EXAMPLES_SHOWN, inspected_views, strongest_heads, view_of
from jaxprobe.sweeps.artifacts import as_cells
from jaxprobe.sweeps.pending import Prompts, check_single
from jaxprobe.util.files import File, as_path, write_whole
from jaxprobe.util.text import short_repr, shorten

# The sandbox keeps the page from the notebook, so the page sends its height.
_FRAME = Markup(
    '<div><iframe sandbox="allow-scripts" title="jaxprobe explorer" style="width: 100%; height: 760px; border: 0" '
    "onload=\"window.addEventListener('message', (event) => event.source === this.contentWindow && "
    "(this.style.height = Number(event.data) + 'px')); this.contentWindow.postMessage('height', '*')\" "
    'srcdoc="{}"></iframe></div>'
)


@dataclass(frozen=True, repr=False)
class Explorer:
    """An interactive page, which a notebook shows inline. `jp.explore` returns one."""

    _html: str

    def save(self, path: File) -> None:
        """Writes the page as one HTML file, which needs no network.

        Args:
            path: The file to write.
        """
        try:
            write_whole(as_path(path), self._html.encode())
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error

    def __repr__(self) -> str:
        return short_repr(self, f"a page of {len(self._html.encode()) // 1000:,} kB, for a notebook or for .save(path)")

    def _repr_html_(self) -> str:
        return str(_FRAME.format(self._html))


def explore_result(
    result: xr.DataArray | xr.Dataset, model: Model | None, params: Params | None, prompt: Prompts | None, heads: int
) -> Explorer:
    dataset = checked_result(result)
    if not isinstance(model, Model | None):
        raise InputError(f"The second argument is the model, not a {type(model).__name__}. Pass a prompt as prompt=...")
    if (model is None) != (params is None) or (model is not None and prompt is None):
        raise InputError("To see what the heads do, give all of the model, its params and the prompt.")
    if not isinstance(heads, int | np.integer) or heads < 0:
        raise InputError(f"`heads` is how many of the strongest heads to look into, not {heads!r}.")
    prompts = (
        [] if prompt is None else list(map(check_single, prompt if isinstance(prompt, list | tuple) else [prompt]))
    )
    shown = {f"Prompt {index}": own for index, own in enumerate(prompts[:EXAMPLES_SHOWN])}
    for values in dataset.values() if prompts else ():
        if set(TOKEN_DIMS) & set(values.dims) and "tower" not in values.attrs:
            check_is_of_prompt(values, np.asarray(prompts[0].tokens.image_slot))
    views = [view_of(label, own) for label, own in shown.items()]
    if model is not None and params is not None and (cells := strongest_heads(dataset, heads)):
        as_cells(model.config, cells)
        views = inspected_views(model, params, shown, cells, PrefixCache())
    manifest = dataset.attrs.get("manifest", {})
    name = manifest.get("info", {}).get("model") or ("" if model is None else model.name)
    examples = described_examples(manifest) or list(map(_as_example, prompts))
    if len(examples) == 1 and count_of(dataset, "examples") not in (None, 1):  # the prompt only illustrates the result
        examples = []
    if part := selection(dataset):
        dataset = noted(dataset, f"This is only a part of the result: {shorten(part, 200)}.")
    return Explorer(Page(dataset, name, examples, views).html(inline=True))


def _as_example(prompt: Prompt) -> dict[str, Any]:
    notes = prompt.notes
    scored = dict(zip(("response",) if notes.is_response else ("answer", "versus"), notes.answers, strict=False))
    return {"prompt": notes.question, "image": bool(notes.images), **scored}
