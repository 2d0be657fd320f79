"""`jaxprobe sweep heads`, whose top heads are scored on examples that did not choose them, and `jaxprobe demo`."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import xarray as xr

from jaxprobe.cli.flags import HeadsFlags, MethodFlags, ModelFlags, SweepFlags
from jaxprobe.cli.given_edits import GivenHeads
from jaxprobe.cli.job import moved
from jaxprobe.cli.output import printable
from jaxprobe.cli.run_sweeps import SweepJob, check_groups, method_settings
from jaxprobe.errors import InputError, unknown
from jaxprobe.interventions.sites import SITES, SiteName, in_tower
from jaxprobe.model.generate import generate
from jaxprobe.prompts.scene import QUESTION, draw_scene
from jaxprobe.prompts.selectors import Selector
from jaxprobe.runs.cases import Case
from jaxprobe.runs.statistics import caveats
from jaxprobe.runs.study import Study
from jaxprobe.runs.summaries import noted
from jaxprobe.sweeps.ablation import ABLATIONS, AblationSource
from jaxprobe.sweeps.artifacts import RANKINGS, HeadSet, check_destination, head_names
from jaxprobe.sweeps.heads import PARTS, check_layer_method, sweep_head_set, sweep_heads, sweep_layers
from jaxprobe.sweeps.means import mean_activations

DEFAULT_TOP = 10
DEMO_MODEL = ModelFlags(model="HuggingFaceTB/SmolVLM-256M-Instruct", max_image_tokens=64)


def run(model: ModelFlags, flags: HeadsFlags, estimating: MethodFlags) -> None:
    _check_flags(flags)
    ablation, part, top, heads, save = flags.ablation, flags.part, flags.top, flags.heads, flags.save
    exact_only = "--heads" if heads else None
    site = in_tower("z", flags.tower)
    method = method_settings(estimating, site, flags.metric, exact_only)
    if part != "head":
        check_layer_method(estimating.method)
    check_destination(save, "heads", flags.out)
    given = None if heads is None else GivenHeads(heads)
    at = flags.at or (given.at if given else "all")
    settings = {
        "at": at,
        "ablation": ablation,
        "part": part,
        "top": top,
        "heads": given and given.identity,
        "draws": flags.draws,
        **method,
        **({"rank": flags.rank} if flags.rank else {}),
        **({"choose_on": "all"} if flags.choose_on == "all" else {}),
    }
    job = SweepJob("heads", model, flags, settings, ablation == "resample" and flags.data is None, site)
    if given is not None:
        given.check(job.config)
        given.note_other_tokens(flags.at)
    swept = int(SITES["z"].exists(job.config)[job.layers or slice(None)].sum())
    if (top or 0) > swept:
        raise InputError(f"--top is {top}, and only {swept} heads are swept.")

    with job.study(lambda case: check_groups(case.prompt, at, site=site)) as study:
        sites = [in_tower(own, flags.tower) for own in PARTS.get(part, ["z"])]
        source_of = ablation_sources(study, ablation, sites, at, job.is_dataset)

        def arguments(case: Case) -> dict[str, Any]:
            own = {"prompt": case.prompt, "at": at, "ablation": ablation, "reference": source_of(case)}
            return {"model": study.model, "params": study.params, **own, **job.options(study, case)}

        def score(chosen: HeadSet, indices: np.ndarray | None) -> xr.Dataset:
            sizes = _curve_sizes(len(chosen.heads)) if job.is_dataset else None
            settings: dict[str, Any] = {"heads": chosen, "sizes": sizes, "draws": flags.draws, "seed": study.seed}
            curves = study.sweep("head sets", lambda case: sweep_head_set(**settings, **arguments(case)), indices)
            result = job.combine(study, _with_advantage(curves))
            result["heads"] = "rank", head_names(chosen.heads)
            return noted(result, _compare_with_controls(result))

        swept_part: dict[str, Any] = {"layers": job.layers, "tower": flags.tower}
        if part != "head":
            parts: dict[str, Any] = {"part": part, "method": estimating.method, **swept_part}
            effects = study.sweep("layers", lambda case: sweep_layers(**parts, **arguments(case)))
            return job.finish(study, job.combine(study, effects))
        if given is not None:
            chosen = given.load(study.model, flags.allow_other_model)
            result = score(chosen, None)
        else:
            effects = job.sweep(study, "heads", lambda case: sweep_heads(**swept_part, **method, **arguments(case)))
            result, (selection, held_out) = job.combine(study, effects), _halves(study, flags.choose_on)
            if "effect" not in effects or effects.effect.ndim != 3 or flags.tower == "vision":
                if top or save:
                    raise InputError(
                        "Ranking heads needs a metric that returns one number. Leave out --top and --save."
                    )
                return job.finish(study, result)
            if not moved(result):
                unranked = "No head ranks above another, so none were chosen or saved."
                return job.finish(study, noted(result, *[unranked] * bool(top or save)))
            means = effects.effect[selection].mean("example", keep_attrs=True).assign_attrs(at=at)
            chosen = HeadSet.top(study.model, means, min(top or DEFAULT_TOP, swept), cast(Any, flags.rank))
            if top or (top is None and held_out is not None):
                result = _with_set(result, score(chosen, held_out), held_out is not None)
        if save is not None:
            replace(chosen, at=at, name=save.stem).save(save)
            result = noted(
                result, f"Saved as {save.name}, which zeroes them when applied: {', '.join(head_names(chosen.heads))}."
            )
        return job.finish(study, result)


def demo(out: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        image = Path(folder) / "scene.png"
        draw_scene().save(image)
        job = SweepJob(
            "heads",
            DEMO_MODEL,
            SweepFlags(prompt=QUESTION, image=image, out=out, answer="Left", versus="Right"),
            {"at": "text"},
        )
        print(f"A red circle, left of a blue square.\nQuestion: {QUESTION}")
        with job.study(lambda case: None) as study:
            model, params = study.model, study.params
            reply = generate(model, params, study.cache.encode(model, params, study.case(0).prompt), max_new_tokens=8)
            print(f"Answer: {printable(reply.text)}\n\nZeroing each head in turn, on the text after the image.")
            effects = study.map(
                "heads", lambda case: sweep_heads(model, params, case.prompt, at="text", **case.options)
            )
            job.finish(study, job.combine(study, effects))


def _check_flags(flags: HeadsFlags) -> None:
    check_ablation(flags.ablation, flags)
    if flags.part not in ("head", *PARTS):
        raise unknown("part", flags.part, ("head", *PARTS))
    if flags.rank not in (None, *RANKINGS):
        raise unknown("ranking", flags.rank, RANKINGS)
    if flags.choose_on not in ("half", "all"):
        raise unknown("set to choose on", flags.choose_on, ("half", "all"))
    if flags.part != "head" and (flags.top or flags.heads or flags.save):
        raise InputError("--top, --heads and --save are about heads. Leave out --part.")
    if flags.heads and (flags.top or flags.layers):
        raise InputError("--heads names the heads, so --top and --layers have nothing to choose. Leave them out.")
    if flags.tower == "vision" and (flags.top or flags.heads or flags.save):
        raise InputError("--top, --heads and --save are about the decoder's heads. Leave them out, or --tower.")


def check_ablation(ablation: str, flags: SweepFlags) -> None:
    if ablation not in ABLATIONS:
        raise unknown("ablation", ablation, ABLATIONS)
    if ablation == "zero" and (flags.corrupt_image or flags.corrupt_prompt):
        raise InputError("Zero ablation reads no corrupt prompt. Add --ablation resample, or use `sweep patch`.")


def _halves(study: Study, choose_on: str) -> tuple[Any, np.ndarray | None]:
    return study.split() if choose_on == "half" and len(set(study.groups)) > 1 else (slice(None), None)


def _with_set(result: xr.Dataset, scored: xr.Dataset, is_held_out: bool) -> xr.Dataset:
    """The sweep's result, with the top heads' curves beside it."""
    notes = ["These heads were chosen on the examples that they are scored on, which flatters them."]
    if is_held_out:
        notes = [
            f"The top heads were chosen on half of the groups and scored on the other {int(scored.examples)} examples."
        ]
        notes += caveats(int(scored.groups), "The held-out examples")
    notes = [*result.attrs.get("notes", []), *notes, scored.attrs["notes"][-1]]
    scored = scored.drop_vars(
        [name for name in scored.data_vars if str(name).startswith(("baseline", "split_baseline"))]
    )
    if "example" in scored.dims:
        scored = scored.drop_vars([name for name, own in scored.coords.items() if own.dims == ("example",) != (name,)])
        renamed = {name: f"held_out_{name}" for name in ("example", "examples", "groups")}
        renamed |= {f"split_{name}": f"split_{new}" for name, new in renamed.items() if f"split_{name}" in scored}
        scored = scored.rename(renamed)
    # A split that has no held-out example has no curves.
    return result.merge(scored, join="left", compat="no_conflicts").assign_attrs(notes=notes)


def ablation_sources(
    study: Study, ablation: str, sites: Iterable[SiteName], at: Selector, is_dataset: bool
) -> Callable[[Case], AblationSource]:
    """What replaces an activation: the dataset's means; or the corrupt prompt, or else an example of another group."""
    if ablation == "mean" and is_dataset:

        def own_mean(site: SiteName, case: Case) -> np.ndarray:
            return mean_activations(study.model, study.params, case.prompt, site, at, cache=study.cache)

        means: dict[str, np.ndarray] = {site: study.mean(f"mean of {site}", partial(own_mean, site)) for site in sites}
        return lambda case: means
    if ablation == "resample" and not all(each.corrupt_image or each.corrupt_prompt for each in study.examples):
        donors = study.remember("donors", partial(_draw_donors, study)).donor.values
        return lambda case: case.corrupt or study.case(int(donors[case.index])).prompt
    return lambda case: None if ablation == "zero" else case.corrupt


def _draw_donors(study: Study) -> xr.Dataset:
    groups, random = np.array(study.groups), np.random.default_rng(study.seed)
    if not groups.any():
        raise InputError("Resample ablation needs a corrupt image or prompt, or examples of several groups.")
    members, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)
    # A place among the other groups' members, stepping over the example's own group.
    places = random.integers(len(groups) - sizes[groups])
    places += sizes[groups] * (places >= (np.cumsum(sizes) - sizes)[groups])
    return xr.Dataset({"donor": ("example", members[places])})


def _with_advantage(curves: xr.Dataset) -> xr.Dataset:
    """Adds the chosen heads' effect less that of each kind of control, paired by example."""
    advantage = curves.curve.sel(set="chosen", drop=True) - curves.controls.mean("draw")
    order = [dim for dim in ("example", "control", "k") if dim in advantage.dims]
    return curves.assign(advantage=advantage.transpose(*order).assign_attrs(long_name="chosen heads less controls"))


def _compare_with_controls(result: xr.Dataset) -> str:
    """One sentence on the whole set, from a result of `sweep_head_set` or its mean over examples."""
    chosen, controls = float(result.curve.sel(set="chosen")[-1]), result.controls.isel(k=-1)
    counts = (np.abs(controls) >= abs(chosen)).sum("draw").values
    heads = f"the {int(result.k[-1])} heads together" if result.k[-1] > 1 else "the head"
    return (
        f"Ablating {heads} has an effect of {chosen:.3g}. Of {controls.sizes['draw']} "
        f"random sets, {counts[0]} have one as large; of as many same-layer sets, {counts[1]}."
    )


def _curve_sizes(count: int) -> Sequence[int]:
    """1, 2, 5, 10, 20, ... and `count`."""
    steps = [digit * 10**power for power in range(4) for digit in (1, 2, 5)]
    return [size for size in steps if size < count] + [count]
