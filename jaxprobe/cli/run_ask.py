"""`jaxprobe ask`: generating for one prompt or for every example of a dataset, with and without an edit."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from jaxprobe.cli import output, parsing
from jaxprobe.cli.flags import AskFlags, ModelFlags
from jaxprobe.cli.given_edits import GivenEdits
from jaxprobe.cli.job import Job
from jaxprobe.errors import InputError, unknown
from jaxprobe.interventions.edits import Edits
from jaxprobe.interventions.groups import Group
from jaxprobe.model.generate import check_room
from jaxprobe.model.samplers import Sampling
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.prompts.selectors import select
from jaxprobe.runs.cases import Case
from jaxprobe.runs.replies import SAMPLE, UNEDITED, Condition, generated_replies
from jaxprobe.runs.summaries import with_columns
from jaxprobe.sweeps.artifacts import Direction
from jaxprobe.sweeps.descriptions import describe_edits

PHASES = ("prompt", "new", "both")


def run(model: ModelFlags, flags: AskFlags) -> None:
    at, during, given = flags.at, flags.during, GivenEdits(flags)
    if during not in PHASES:
        raise unknown("phase", during, PHASES)
    if not given.tokens and during != "both":
        raise InputError("--during adjusts an edit. Give --heads or --direction.")
    sampling = Sampling(flags.temperature, flags.top_k, flags.top_p, flags.seed, flags.samples)
    if sampling.is_greedy and flags.seed:
        raise InputError("--seed is for sampling, and greedy decoding draws nothing. Give a --temperature above 0.")
    method = "greedy" if sampling.is_greedy else "sampling"
    decoding = {"method": method, "max_new_tokens": flags.max_new_tokens, "repetition_penalty": 1.0} | sampling.settings
    settings = {"decoding": decoding, "batch_size": flags.batch_size, "during": during} | given.settings
    names = _role_names(at)
    if given.has_two_signs and at and not names:
        raise InputError(
            f"{flags.direction} has two signs, so --at names two objects: --at 'target=cup,reference=plate'."
        )
    if names and not given.has_two_signs:
        raise InputError("--at 'target=...,reference=...' goes with a --direction from `jaxprobe relations steer`.")
    at = None if names else at
    rows = parsing.examples(flags, need_answer=False, need_corrupt=False)
    unscored: dict[str, Any] = dict.fromkeys(("answer", "versus", "response", "corrupt_image", "corrupt_prompt"))
    examples = [replace(row, spans=(), choices=(), extra={**row.extra, **names}, **unscored) for row in rows]
    job = Job("ask", model, flags, examples, settings, always_stored=flags.data is not None)
    given.check(job.config)

    def tokens(prompt: Prompt, rule: str) -> Group:
        group = select(prompt, at or rule)
        if during == "new" and not np.all(group.generated):
            raise InputError(f"--during new leaves nothing of the tokens {at or rule}. Add --at reply.")
        return group if during == "both" else group & (prompt.reply if during == "new" else ~prompt.reply)

    def check(case: Case) -> None:
        check_room(job.config, case.prompt, flags.max_new_tokens)
        for rule in given.tokens:
            tokens(case.prompt, rule)

    with job.study(check) as study:
        saved = given.load(study.model)

        def edits(prompt: Prompt) -> Edits:
            return [
                each.edit(prompt, tokens(prompt, each.at), tokens(prompt, each.against))
                if isinstance(each, Direction) and each.against
                else each.edit(prompt, tokens(prompt, each.at))
                for each in saved
            ]

        conditions = {**UNEDITED, **({"edited_": Condition(edits)} if saved else {})}
        result = generated_replies(study, conditions, flags.max_new_tokens, flags.batch_size, sampling)
        result["prompt"] = "example", [example.prompt for example in examples]
        result = result[["prompt", *(name for name in result.data_vars if name != "prompt")]]
        if saved:
            phase = {"prompt": " That held only in the prompt.", "new": " That held only at new tokens."}.get(
                during, ""
            )
            result.edited_answer.attrs["description"] = (
                describe_edits([replace(own, at=at or own.at) for own in saved]) + phase
            )
        note = f"{sampling} of at most {flags.max_new_tokens} tokens, without a repetition penalty."
        result, report = job.store(study, with_columns(result, rows).assign_attrs(notes=[note]))
    _print(flags, _records(result), decoding, report)


def _records(result: xr.Dataset) -> list[Any]:
    """One for each example, with a list for each variable that has samples."""
    records = (
        result.drop_dims(SAMPLE, errors="ignore").to_dataframe().rename_axis("id").reset_index().to_dict("records")
    )
    sampled = {name: own.values.tolist() for name, own in result.data_vars.items() if SAMPLE in own.dims}
    return [record | {name: own[row] for name, own in sampled.items()} for row, record in enumerate(records)]


def _role_names(at: str | None) -> dict[str, str]:
    """The objects in `target=cup,reference=cup holder`; none if `at` is a token group."""
    if at is None or not re.match(r"\s*(target|reference)\s*=", at):
        return {}
    _, *parts = re.split(r"(?:^|,)\s*(target|reference)\s*=", at)
    return {role: name.strip() for role, name in zip(parts[::2], parts[1::2], strict=True)}


def _print(flags: AskFlags, records: list[Any], decoding: dict[str, Any], report: Path | str | None) -> None:
    prefixes = [prefix for prefix in ("", "edited_") if f"{prefix}answer" in records[0]]
    if flags.json and flags.data is not None:
        output.print_json({"examples": len(records), "decoding": decoding, "replies": records})
    elif flags.json:
        output.print_json({name: value for name, value in records[0].items() if name != "id"} | {"decoding": decoding})
    elif flags.data is not None:
        rows = (
            [record["id"], *(text[:60] for text in texts)]
            for record in records
            for texts in zip(*(_each_sample(record, prefix, "answer") for prefix in prefixes), strict=True)
        )
        output.print_table(["id", *(f"{prefix}answer" for prefix in prefixes)], rows)
    else:
        for prefix, label in zip(prefixes, ("Unedited: ", "Edited: ") if len(prefixes) > 1 else ("",), strict=True):
            replies = zip(*(_each_sample(records[0], prefix, name) for name in ("answer", "truncated")), strict=True)
            for number, (text, is_cut) in enumerate(replies, 1):
                start = f"{label}{number}. " if flags.samples else label
                print(start + output.printable(text) + (" [cut at --max-new-tokens]" if is_cut else ""))
    if report is not None and not flags.json:
        print(f"Report: {report}")


def _each_sample(record: dict[str, Any], prefix: str, name: str) -> list[Any]:
    return record.get(f"{prefix}{SAMPLE}_{name}", [record[prefix + name]])
