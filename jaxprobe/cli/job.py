"""One run of a command: all checks first, then the model, the work, the report and the printed result."""

import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import xarray as xr

from jaxprobe.cli import output, parsing
from jaxprobe.cli.checkpoint import find_checkpoint
from jaxprobe.cli.flags import InputFlags, ModelFlags, RunFlags
from jaxprobe.errors import InputWarning
from jaxprobe.model.load import load_processor, load_weights
from jaxprobe.model.placing import given_mesh
from jaxprobe.nn.decoder import Decoder, Network
from jaxprobe.reports.figures import Figures
from jaxprobe.reports.report import write_report
from jaxprobe.runs.cases import Case, check_cases
from jaxprobe.runs.examples import Example
from jaxprobe.runs.folder import RunFolder
from jaxprobe.runs.study import Study, early_identity
from jaxprobe.runs.summaries import split_values
from jaxprobe.runs.views import View
from jaxprobe.sweeps.doubts import UNMOVED, has_moved, nothing_moved
from jaxprobe.util.arrays import as_dtype
from jaxprobe.util.files import default_folder
from jaxprobe.util.notes import Gathered, gathered, gathering, note_all

_METHODS = {"sweep": "exact", "ask": "generation"}  # a study's is its own command


class Job:
    """Making one checks all that can be known without the weights, such as whether the run folder is free.

    A command then does its work inside `study`, and hands the result to `finish`, or to `store` if it prints its own.
    """

    def __init__(
        self,
        command: str,
        model: ModelFlags,
        flags: InputFlags | RunFlags,
        examples: Sequence[Example],
        settings: Mapping[str, Any],
        always_stored: bool = True,
        figures: Figures | None = None,
    ) -> None:
        self.command, self.flags, self.examples, self.settings = command, flags, examples, settings
        self._of_the_check: Gathered = {}
        self._figures = figures
        self.is_dataset = isinstance(flags, RunFlags) or flags.data is not None
        self._seed = getattr(flags, "seed", 0)
        self._split_by = getattr(flags, "split_by", None)
        if self._split_by is not None and command != "eval":  # which has its rows' answers elsewhere
            split_values(examples, self._split_by)
        self._dtype = None if model.dtype is None else as_dtype(model.dtype)
        self._mesh, self._longest = given_mesh(model.mesh), 0
        options = parsing.preprocessing(model)
        identity = early_identity(examples, settings, self._seed)
        self.out = flags.out
        if self.out is None and always_stored:
            anywhere = {name: value for name, value in vars(model).items() if name not in ("mesh", "accept_settings")}
            self.out = default_folder(command.split()[-1], json.dumps([identity, anywhere], sort_keys=True))
        self._resumes = self.out is not None and RunFolder.check(self.out, command, identity)
        method = settings.get("method") or _METHODS.get(command.split()[0], command.split()[-1])
        output.describe_run(method=method, **({} if self.out is None else {"out": str(self.out)}))
        self._checkpoint = find_checkpoint(model, options)
        self.config = self._checkpoint.family.decoder
        self.network = Network(Decoder(self.config), self._checkpoint.family.vision)
        self._processor = load_processor(self._checkpoint, options)

    @contextmanager
    def study(self, check: Callable[[Case], object]) -> Iterator[Study]:
        """Check every example, and only then load the weights."""
        # A run's first start has checked them, but the choice of a mesh needs their lengths again.
        if not self._resumes or jax.device_count() > 1:
            self._check(check)
        model, params = load_weights(self._checkpoint, self._dtype, self._mesh, self._longest or None)
        common: dict[str, Any] = {"name": self.command, "settings": self.settings, "seed": self._seed, "progress": True}
        with (
            Study(model, params, self._processor, self.examples, self.out, **common) as study,
            warnings.catch_warnings(action="ignore", category=InputWarning),  # the check has counted these
        ):
            if self._of_the_check or self._resumes:
                found = {"notes": list(self._of_the_check.values()), "kinds": list(self._of_the_check)}
                stored = study.remember("notes", lambda: xr.Dataset(attrs=found)).attrs
                note_all(dict(zip(stored.get("kinds", ["cropped"]), stored["notes"], strict=False)))
            so_far = gathered()
            with gathering() as later:  # from here on they are printed with the result
                later |= so_far
                yield study
            so_far |= later

    def _check(self, check: Callable[[Case], object]) -> None:
        lengths = []

        def measured(case: Case) -> object:
            lengths.append(case.prompt.tokens.length)
            return check(case)

        with gathering() as self._of_the_check:
            check_cases(self._processor, self.examples, measured, progress=self.is_dataset)
        note_all(self._of_the_check)
        self._longest = max(lengths)

    def combine(self, study: Study, per_example: xr.Dataset) -> xr.Dataset:
        if self.is_dataset:
            return study.summarise(per_example, split_by=self._split_by)
        return per_example.isel(example=0, drop=True)

    def store(
        self, study: Study, result: xr.Dataset, views: Sequence[View] | None = None
    ) -> tuple[xr.Dataset, Path | str | None]:
        effect = result.get("effect")
        if effect is not None and not moved(result):
            gathered()[UNMOVED] = nothing_moved(effect)
            result = result.assign(effect=effect.assign_attrs(ranked=False))
        if self.out is None:
            return study.finish(result), None
        result = study.finish(result, study.views(result) if views is None else views)
        report = write_report(self.out, self._figures)
        output.describe_run(report=str(report))
        return result, report

    def finish(
        self,
        study: Study,
        result: xr.Dataset,
        show: Callable[[xr.Dataset], None] = output.print_result,
        views: Sequence[View] | None = None,
    ) -> None:
        result, report = self.store(study, result, views)
        if self.flags.json:
            output.print_json(output.as_json(result))
        else:
            show(result)
            print(f"Report: {report}")


def moved(result: xr.Dataset) -> bool:
    """Whether a sweep's effects are more than rounding, in all examples together or in some split."""
    baseline = next((float(abs(result[name]).max()) for name in ("baseline", "corrupt") if name in result), 0)
    return any(has_moved(result[name], baseline) for name in ("effect", "split_effect") if name in result)
