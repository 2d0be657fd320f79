"""The work of the sketch commands, and what they print."""

import io
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from PIL import Image

from jaxprobe.cli import output, parsing
from jaxprobe.cli.flags import HostedFlags, ModelFlags, RunFlags, hosted_model
from jaxprobe.cli.job import Job
from jaxprobe.errors import InputError
from jaxprobe.grounding.heads import check_query_token, chosen_in, find_heads, read_heads
from jaxprobe.grounding.heatmaps import check_preset
from jaxprobe.grounding.locate import locate, phrase_of
from jaxprobe.hosted import HostedModel
from jaxprobe.model.generate import check_room
from jaxprobe.prompts.images import load_image
from jaxprobe.reports.report import write_report
from jaxprobe.runs.cases import Case
from jaxprobe.runs.examples import Example
from jaxprobe.runs.first_host import FirstHostStorage
from jaxprobe.runs.folder import open_run
from jaxprobe.runs.formats import long_form, variables_by_dims
from jaxprobe.runs.views import View
from jaxprobe.studies.sketch import bands, grounding_study, order_study
from jaxprobe.studies.sketch.figures import marked, page
from jaxprobe.studies.sketch.flags import (
    AblateFlags,
    BandFlags,
    ConsensusFlags,
    GroundFlags,
    LocateFlags,
    OrderFlags,
    RecipeFlags,
    RescoreFlags,
    TargetFlags,
)
from jaxprobe.studies.sketch.grounding_scores import CONTROLS, HEADS, MEASURES, check_baselines
from jaxprobe.studies.sketch.left_right import AblatePlan
from jaxprobe.studies.sketch.order_trials import PROMPT, Design, design
from jaxprobe.studies.sketch.orders import consensus, written
from jaxprobe.studies.sketch.readers import read_sketches
from jaxprobe.studies.sketch.stored_attention import check_question, open_grounding
from jaxprobe.studies.sketch.targets import LabelledPicture, read_targets
from jaxprobe.sweeps.artifacts import check_destination
from jaxprobe.util.display import image_bytes
from jaxprobe.util.files import default_folder

_LOCATE_NOTE = "The heads point somewhere even if the thing is not in the picture."


def run_consensus(flags: ConsensusFlags) -> None:
    found = consensus(read_sketches(flags.data, flags.names, flags.tidy), flags.out)
    report = None if flags.out is None else write_report(flags.out, page)
    if flags.json:
        return output.print_json({category: each._asdict() for category, each in found.items()}, as_it_is=True)
    rows = [
        (category, f"{each.agreement:.0%}", f"{each.matching} of {each.comparable}", written(each.order))
        for category, each in found.items()
    ]
    output.print_table(("category", "agreement", "sketches", "order"), rows)
    if report is not None:
        print(f"Report: {report}")


def run_order(flags: OrderFlags, model: ModelFlags, hosted: HostedFlags, run: RunFlags) -> None:
    remote = hosted_model(model, hosted)
    planned = design(
        read_sketches(flags.data, flags.names, flags.tidy),
        per_category=flags.per_category,
        limit=run.limit,
        off_consensus=flags.off_consensus,
        controls=[name for name in _listed(flags.controls) if name != "none"],
        prompt=PROMPT if flags.prompt is None else flags.prompt,
        seed=run.seed,
    )
    readouts = None if flags.readouts is None or flags.readouts == "both" else _listed(flags.readouts)
    if remote is None:
        _order_local(flags, model, run, planned, readouts or order_study.READOUTS)
    elif readouts in (None, ["reply"]):
        _order_hosted(flags, remote, run, planned)
    else:
        raise InputError("A hosted model does not score given text, so its one readout is the reply. Drop --readouts.")


def _listed(text: str) -> list[str]:
    return [name.strip().lower().replace("-", "_") for name in text.split(",")]


def _order_local(flags: OrderFlags, model: ModelFlags, run: RunFlags, planned: Design, readouts: Sequence[str]) -> None:
    if flags.runs is not None:
        raise InputError("--runs is for hosted models: a local one gives the same reply each time. Leave it out.")
    settings = order_study.local_settings(readouts, flags.max_new_tokens or order_study.LOCAL_TOKENS)
    job = Job(order_study.COMMAND, model, run, planned.questions()[0], settings, figures=page)

    def check(case: Case) -> None:
        check_room(job.config, case.prompt, settings["max_new_tokens"])

    with job.study(check) as study:
        result, report = job.store(study, order_study.ask_local(study, planned, **settings))
    _print_order(result, planned, report, run)


def _order_hosted(flags: OrderFlags, model: HostedModel, run: RunFlags, planned: Design) -> None:
    settings = flags.runs or order_study.RUNS, flags.max_new_tokens or order_study.HOSTED_TOKENS
    identity = json.dumps(order_study.hosted_identity(model, planned, *settings), sort_keys=True)
    out = run.out or default_folder("order", identity)
    result = order_study.ask_hosted(model, planned, out, *settings, progress=True)
    _print_order(result, planned, write_report(out, page), run)


def _print_order(result: xr.Dataset, planned: Design, report: object, flags: RunFlags) -> None:
    if flags.json:
        orders = {name: each.order for name, each in planned.consensus.items() if name in result.category}
        return output.print_json(output.as_json(result) | {"order": orders})
    metrics = result.metric.values.tolist()

    def figures(array: xr.DataArray) -> list[str]:
        return ["-" if math.isnan(value) else f"{value:.2f}" for value in array.values]

    def tested(own: xr.Dataset, name: str) -> list[str]:
        pairs = zip(own[name].values, own[f"{name}_p"].values, strict=True)
        return [_with_p(value, p) for value, p in pairs]

    print(f"{int(result.sketches)} sketches of {int(result.categories)} categories")
    for readout in result.readout.values:
        own = result.sel(readout=readout)
        scores: list[Any] = [
            (name, *figures(row.score), f"{float(row.copy_rate):.0%}", f"{float(row.failure_rate):.0%}")
            for name, row in ((name, own.sel(condition=name)) for name in own.condition.values)
        ]
        scores.append(("chance", *figures(own.chance), f"{float(own.copy_chance):.0%}", ""))
        tests = [("real - copying the list", *tested(own, "over_copying"))]
        if "difference" in own:
            tests += [(f"real - {name}", *tested(own.sel(control=name), "difference")) for name in own.control.values]
        if "off_consensus_gain" in own:
            tests.append(("off-consensus gain", *tested(own, "off_consensus_gain")))
        tests.append(("r with human agreement", *tested(own, "correlation")))
        tests.append(("r of the chance line", *figures(own.correlation_of_chance)))
        print()
        output.print_table((readout, *metrics, "copied", "failed"), scores)
        print()
        output.print_table(("", *metrics), tests)
    print("", *map(output.printable, result.attrs["notes"]), f"Report: {report}", sep="\n")


def _with_p(value: float, p: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:+.2f}" if math.isnan(p) else f"{value:+.2f} (p = {p:.2g})"


def run_ground(flags: GroundFlags, model: ModelFlags, targets: TargetFlags, run: RunFlags, recipe: RecipeFlags) -> None:
    check_destination(flags.save, "heads", run.out)
    rungs = {name: folder or None for name, folder in _named(flags.ladder, "--ladder", needs_folder=False).items()}
    pictures, saved = _read(targets, run.limit, run.seed), _named(flags.baseline, "--baseline")
    plan = grounding_study.GroundPlan(model.model, pictures, saved, flags.presence, rungs, run.seed, **vars(recipe))
    job = Job(plan.command, model, run, plan.examples, plan.settings, figures=page)
    plan.check(job.config)
    with job.study(check_question) as study:
        result = plan.run(study, is_stored=True, allow_other_model=flags.allow_other_model, progress=True)
        if flags.save is not None:
            chosen_in(result).save(flags.save, study.model)
    _finish(result, job.out, run.json, _ground_json, _print_ground)


def run_rescore(flags: RescoreFlags, recipe: RecipeFlags) -> None:
    saved, out = _named(flags.baseline, "--baseline"), flags.out
    if out is None:
        contents = check_baselines(saved, open_grounding(flags.run).example.values.tolist())
        out = _folder_of_runs("rescore", [flags.run], recipe, contents, flags.seed)
    options: dict[str, Any] = vars(recipe) | {"allow_other_model": flags.allow_other_model, "seed": flags.seed}
    result = grounding_study.rescore(flags.run, out, baselines=saved, progress=True, **options)
    _finish(result, out, flags.json, _ground_json, _print_ground)


def run_band(flags: BandFlags) -> None:
    out = flags.out or _folder_of_runs("band", flags.runs, flags.band, flags.seed)
    result = bands.band(flags.runs, out, prior=flags.band, seed=flags.seed, progress=True)
    tables = result.drop_vars(["selections", "lcs", "macc", "category"], errors="ignore")
    _finish(tables, out, flags.json, _band_json, _print_tables)


def run_ablate(flags: AblateFlags, model: ModelFlags, targets: TargetFlags, run: RunFlags) -> None:
    scales = parsing.numbers(flags.scales, "--scales")
    plan = AblatePlan(_read(targets, None, run.seed), flags.heads, scales, flags.at, flags.draws, run.limit, run.seed)
    job = Job(plan.command, model, run, plan.examples, plan.settings, figures=page)
    plan.check(job.config)
    with job.study(plan.check_question) as study:
        result = plan.run(study, flags.allow_other_model)
    _finish(result, job.out, run.json, output.as_json, _print_ablation)


def run_locate(flags: LocateFlags, model: ModelFlags) -> None:
    check_preset(flags.preset)
    phrase, given = phrase_of(flags.query), None if flags.heads is None else read_heads(flags.heads)
    token = check_query_token(flags.query_token or (given.query_token if given else "phrase"))
    settings = {"heads": given.names if given else "shipped", "query_token": token, "preset": flags.preset}
    job = Job(
        "ground", model, RunFlags(out=flags.out, json=flags.json), [Example("", f"{phrase}?", flags.image)], settings
    )
    out, names = str(job.out), find_heads(job.config, flags.heads).names
    with job.study(lambda case: case.prompt.geometry().size) as study:
        picture = load_image(flags.image)
        options: dict[str, Any] = settings | {"heads": flags.heads, "allow_other_model": flags.allow_other_model}
        found = locate(study.model, study.params, study.processor, picture, flags.query, **options)
        heatmap, mask = found.heatmap, found.mask
        facts = {"question": f"{phrase}?", "heads": names, "point": found.point, "box": found.box}
        result = xr.Dataset(
            {name: ", ".join(map(str, facts[name] or ["none"])) for name in ("heads", "point", "box")}
            | {"attention": (("row", "column"), found.grid, {"signed": 0})},
            attrs={"notes": [_LOCATE_NOTE]},
        )
        overlays = {"attention of the chosen heads": heatmap, "mask": mask.astype(np.float32)}
        study.finish(result, [View(f"{phrase}?", images=[picture], overlays=overlays)])
        array, storage = io.BytesIO(), FirstHostStorage(out)
        np.save(array, heatmap)
        storage.write("heatmap.npy", array.getvalue())
        storage.write("mask.png", image_bytes(Image.fromarray(mask)))
        storage.write("overlay.png", image_bytes(marked(picture, found)))
    files = {Path(name).stem: f"{storage.root}/{name}" for name in ("heatmap.npy", "mask.png", "overlay.png")}
    files["report"] = str(write_report(out, page))
    if flags.json:
        return output.print_json(facts | files)
    for name in ("point", "box"):
        print(f"{name.capitalize()}: {', '.join(f'{value:.0f}' for value in getattr(found, name) or ()) or 'none'}")
    return print(*(f"{name.capitalize()}: {path}" for name, path in files.items()), _LOCATE_NOTE, sep="\n")


def _read(flags: TargetFlags, limit: int | None, seed: int) -> list[LabelledPicture]:
    return read_targets(flags.data, names=flags.names, tidy=flags.tidy, scenes=flags.scenes, limit=limit, seed=seed)


def _named(values: list[str] | None, flag: str, needs_folder: bool = True) -> dict[str, str]:
    named = {name.strip(): folder for name, _, folder in (value.partition("=") for value in values or ())}
    if len(named) < len(values or ()) or (needs_folder and not all(named.values())):
        raise InputError(f"{flag} takes NAME=DIR, with a new name each time.")
    return named


def _folder_of_runs(command: str, runs: Sequence[str], *settings: object) -> str:
    sources = [(run, open_run(run).attrs["manifest"]["identity"]) for run in runs]
    return default_folder(command, repr((sources, settings)))


def _finish(
    result: xr.Dataset,
    out: Any,
    is_json: bool,
    as_json: Callable[[xr.Dataset], Any],
    show: Callable[[xr.Dataset], None],
) -> None:
    report = write_report(out, page)
    if is_json:
        return output.print_json(as_json(result) | {"out": str(out), "report": str(report)})
    show(result)
    return print("", *map(output.printable, result.attrs["notes"]), f"Report: {report}", sep="\n")


def _measures(result: xr.Dataset, name: str, **cell: Any) -> dict[str, Any]:
    """`pointing` and `macc`, and the same under `low`, `high` and, for a difference, `p`."""

    def keyed(variable: str) -> dict[str, Any]:
        pointing, *macc = result[variable].sel(cell).values.tolist()
        return {
            "pointing": pointing,
            "macc": {own.partition("@")[2]: x for own, x in zip(MEASURES[1:], macc, strict=True)},
        }

    return keyed(name) | {part: keyed(f"{name}_{part}") for part in ("low", "high", "p") if f"{name}_{part}" in result}


def _ground_json(result: xr.Dataset) -> dict[str, Any]:
    def rival(name: str) -> dict[str, Any]:
        return _measures(result, "score", source=name) | {"advantage": _measures(result, "advantage", rival=name)}

    def controls(name: str, dim: str, **cell: Any) -> dict[str, Any]:
        return {"controls": {own: _measures(result, name, **cell, **{dim: own}) for own in CONTROLS}}

    def split(dim: str) -> dict[str, Any]:
        return {
            str(label): _measures(result, f"by_{dim}", source=HEADS, **{dim: label})
            | controls(f"by_{dim}", "source", **{dim: label})
            | {"questions": result[f"{dim}_questions"].sel({dim: label}).item()}
            for label in result[dim].values
        }

    value = {"heads": result.heads.values.tolist(), "query_token": result.attrs["query_token"]}
    value |= _measures(result, "score", source=HEADS) | {
        "controls": {name: rival(name) for name in CONTROLS},
        "baselines": {str(name): rival(name) for name in result.rival.values if name not in CONTROLS},
        "by_category": split("category"),
        "by_count": split("count"),
    }
    value |= {name: result[name].item() for name in ("questions", "pictures", "entropy", "peak_layer")}
    if "auroc" in result:
        value["presence"] = output.as_json(result[["auroc", "auroc_low", "auroc_high"]].drop_attrs())
    if "ladder" in result:
        value["ladder"] = {
            str(rung): _measures(result, "ladder", rung=rung)
            | controls("ladder_controls", "control", rung=rung)
            | {"change": _measures(result, "ladder_change", rung=rung)}
            | {name: result[f"ladder_{name}"].sel(rung=rung).item() for name in ("peak_layer", "entropy")}
            for rung in result.rung.values
        }
    return value | {"notes": result.attrs["notes"]}


def _band_json(result: xr.Dataset) -> dict[str, Any]:
    value = output.as_json(result.drop_dims("measure"))
    for name in ("without_prior", "with_prior", "prior_gain"):
        value[name] = {str(run): _measures(result, name, run=run) for run in result.run.values}
    value["heads"] = {run: heads.split(", ") for run, heads in value["heads"].items()}
    value["prior"] = {run: parsing.numbers(own, "--band") if own else None for run, own in value["prior"].items()}
    return value


def _print_intervals(result: xr.Dataset, name: str, title: str, digits: int = 2) -> None:
    """A variable of one or two dimensions, each cell with its interval."""
    rows = result[name].dims[0]
    parts = (result[name + part].values.reshape(result.sizes[rows], -1) for part in ("", "_low", "_high"))

    def text(mean: float, low: float, high: float) -> str:
        interval = f" [{low:z.{digits}f}, {high:z.{digits}f}]" if np.isfinite(low) else ""
        return f"{mean:z.{digits}f}{interval}"

    cells = [[text(*cell) for cell in zip(*row, strict=True)] for row in zip(*parts, strict=True)]
    columns = [
        f"{dim} {label:g}" if dim == "scale" else str(label)
        for dim in result[name].dims[1:]
        for label in result[dim].values
    ]
    print()
    output.print_table(
        [title, *(columns or [name])], ([label, *row] for label, row in zip(result[rows].values, cells, strict=True))
    )


def _print_ground(result: xr.Dataset) -> None:
    print(
        f"Heads: {', '.join(result.heads.values)}. {int(result.questions)} questions, {int(result.pictures)} pictures."
    )
    _print_intervals(result, "score", "score")
    _print_intervals(result, "advantage", "heads less")
    if "auroc" in result:
        _print_intervals(result, "auroc", "presence")
    if "ladder" in result:
        _print_intervals(result, "ladder", "rung")
        _print_tables(result[["ladder_peak_layer", "ladder_entropy"]])


def _print_ablation(result: xr.Dataset) -> None:
    print(f"Heads: {', '.join(result.heads.values)}. {int(result.questions)} questions.")
    print(f"Unedited: margin {float(result.margin):.3f}, accuracy {float(result.accuracy):.2f}.")
    _print_intervals(result, "margin_change", "change in margin", 3)
    _print_intervals(result, "advantage", "chosen less", 3)
    _print_intervals(result, "accuracy_change", "change in accuracy", 3)


def _print_tables(result: xr.Dataset) -> None:
    for dims, names in variables_by_dims(result).items():
        columns = long_form(result[names], dims)
        print()
        output.print_table(list(columns), zip(*(values.tolist() for values in columns.values()), strict=True))
