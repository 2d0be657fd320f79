"""The report and the explorer of any run folder, with the figures of the study that wrote it."""

import os
from pathlib import Path

import xarray as xr

from jaxprobe.errors import InputError
from jaxprobe.model.model import Model, Params
from jaxprobe.reports import report
from jaxprobe.reports.explorer import Explorer, explore_result
from jaxprobe.reports.figures import StudyPage
from jaxprobe.runs.viewing import HEADS_SHOWN
from jaxprobe.sweeps.pending import Prompts
from jaxprobe.util.storage import open_storage


def write_report(path: str | os.PathLike[str]) -> Path | str:
    """Draws a finished run's `report.html`, and each figure as PNG and SVG. It needs no model and no data.

    Args:
        path: The run folder, on a disk or at a `gs://` URL.

    Returns:
        The report's path, or its URL.

    Example:
        ```python
        with jp.Study(model, params, processor, "examples.jsonl", "runs/lens") as study:
            effects = study.map("direct effects", lambda case: jp.direct_effects(model, params, case.prompt))
            study.finish(study.summarise(effects))
        print(jp.write_report("runs/lens"))
        ```
    """
    return report.write_report(path, _figures)


def explore(
    result: xr.DataArray | xr.Dataset | str | os.PathLike[str],
    model: Model | None = None,
    params: Params | None = None,
    prompt: Prompts | None = None,
    *,
    heads: int = HEADS_SHOWN,
) -> Explorer:
    """Makes the report's explorer for a result. A notebook shows it inline, with no server.

    Choosing a cell shows its value and its interval. Given the model and the prompt, it also shows where each of the
    strongest heads attends and which tokens it writes, in an unedited pass. Given only `prompt`, the lens and sweeps by
    position or by cell get a slider that moves through the layers, over the picture.

    Args:
        result: What a sweep, the lens or `Study.summarise` returns, or the path of a finished run folder, which needs
            no other argument. The results of a list of prompts are averaged.
        model: The model, from `jp.load`.
        params: Its weights.
        prompt: The prompt to look at, or a list, of which the first three can be chosen.
        heads: How many of the strongest heads to look into. With more, fewer tokens can be chosen to look from.

    Returns:
        The page. Outside a notebook, its `save` writes it to a file.

    Example:
        ```python
        effects = jp.sweep_heads(model, params, prompt, at="last")
        jp.explore(effects, model, params, prompt).save("heads.html")
        jp.explore(jp.logit_lens(model, params, prompt), prompt=prompt).save("lens.html")
        ```
    """
    if not isinstance(result, str | os.PathLike):
        return explore_result(result, model, params, prompt, heads)
    if any(own is not None for own in (model, params, prompt)) or heads != HEADS_SHOWN:
        raise InputError("A run folder holds its own views. To look at other prompts or heads, pass jp.open_run(path).")
    return Explorer(report.page_of_run(open_storage(result), _figures).html(inline=True))


def _figures(command: str, dataset: xr.Dataset) -> StudyPage:
    match command.split():
        case ["sketch", *_] | ["ground"]:
            from jaxprobe.studies.sketch.figures import page
        case ["relations", *_]:
            from jaxprobe.studies.relations.figures import page
        case _:
            return StudyPage()
    return page(command, dataset)
