"""The `jaxprobe` command. The work is imported only when a command runs."""

import os
import sys
import warnings
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from jaxprobe import __version__
from jaxprobe.cli import output
from jaxprobe.cli.flags import (
    AcceptSettings,
    Adapter,
    AskFlags,
    BenchFlags,
    CollectFlags,
    EvalFlags,
    FeaturesFlags,
    HeadsFlags,
    Json,
    KnockoutFlags,
    LensFlags,
    MethodFlags,
    ModelArgument,
    ModelFlags,
    NeuronsFlags,
    ParityFlags,
    PatchFlags,
    PlanFlags,
    PreprocessingFlags,
    ProbeFlags,
    SteerFlags,
    with_flag_groups,
)
from jaxprobe.errors import InputError
from jaxprobe.studies.overlays import commands as overlay_commands
from jaxprobe.studies.relations import commands as relation_commands
from jaxprobe.studies.sketch import commands as sketch_commands
from jaxprobe.util.invocation import invoked_with

app = Typer(
    help="Look inside vision-language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
sweep_app = Typer(help="Apply an intervention at every layer, for one prompt or a dataset.", no_args_is_help=True)
app.add_typer(sweep_app, name="sweep")
app.add_typer(sketch_commands.app, name="sketch")
app.add_typer(sketch_commands.ground_app)
app.add_typer(relation_commands.app, name="relations")
app.add_typer(overlay_commands.app)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
@with_flag_groups
def demo(out: Annotated[str, Option(help="The run folder.")] = "runs/demo") -> None:
    """Draw a scene, ask SmolVLM about it, sweep all heads and write the report."""
    from jaxprobe.cli import run_heads

    run_heads.demo(out)


@app.command()
def models(json: Json = False) -> None:
    """List the supported checkpoints, and how each was verified."""
    from jaxprobe.families.registry import records

    listed = records()
    if json:
        return output.print_json(listed)
    columns = ["hub_id", "family", "backbone", "layers", "heads", "verified"]
    return output.print_table(columns, ([record[name] for name in columns] for record in listed))


@app.command()
def convert(
    model: ModelArgument,
    out: Annotated[str | None, Argument(help="A folder or gs:// URL. Default: weights/<name>.")] = None,
    dtype: Annotated[str | None, Option(help="float32 or bfloat16. Default: as published.")] = None,
    adapter: Adapter = None,
    accept_settings: AcceptSettings = None,
    json: Json = False,
) -> None:
    """Write a self-contained Orbax checkpoint that loads offline."""
    from jaxprobe.checkpoints import convert
    from jaxprobe.util.arrays import as_dtype

    chosen = None if dtype is None else as_dtype(dtype)
    folder = convert.convert(
        model, out, dtype=chosen, adapter=adapter, progress=True, accept_settings=accept_settings or ()
    )
    return output.print_json({"out": str(folder)}) if json else print(f"Converted: {folder}")


@app.command()
@with_flag_groups
def parity(flags: ParityFlags, preprocessing: PreprocessingFlags) -> None:
    """Compare our model with transformers, or with a saved reference. Exits 1 if a stage departs."""
    from jaxprobe.cli import run_parity

    run_parity.run(flags, preprocessing)


@app.command()
@with_flag_groups
def ask(model: ModelFlags, flags: AskFlags) -> None:
    """Generate a reply, greedy or sampled; with an edit, beside the unedited answer."""
    from jaxprobe.cli import run_ask

    run_ask.run(model, flags)


@app.command("eval")
@with_flag_groups
def evaluate(model: ModelFlags, flags: EvalFlags) -> None:
    """Measure accuracy on a dataset; with an edit, also its change, beside random edits."""
    from jaxprobe.cli import run_eval

    run_eval.run(model, flags)


@app.command()
@with_flag_groups
def collect(model: ModelFlags, flags: CollectFlags) -> None:
    """Save one site's activations over a dataset, in safetensors files."""
    from jaxprobe.cli import run_collect

    run_collect.run(model, flags)


@app.command()
@with_flag_groups
def probe(model: ModelFlags, flags: ProbeFlags) -> None:
    """Predict a column from each layer's activations, beside shuffled labels and the majority class."""
    from jaxprobe.cli import run_probe

    run_probe.run(model, flags)


@app.command()
@with_flag_groups
def features(model: ModelFlags, flags: FeaturesFlags) -> None:
    """Show how well a sparse dictionary fits a dataset, and its strong features' top patches and words."""
    from jaxprobe.cli import run_features

    run_features.run(model, flags)


@app.command()
@with_flag_groups
def plan(model: ModelFlags, flags: PlanFlags) -> None:
    """Give a head sweep's mesh, memory, chunk size and least time, with no weights and no device."""
    from jaxprobe.cli import run_plan

    run_plan.run(model, flags)


@app.command()
@with_flag_groups
def bench(flags: BenchFlags) -> None:
    """Time and check sweeps and decoding on this machine, with random weights. It exits 1 if a check fails."""
    from jaxprobe.cli import run_bench

    run_bench.run(flags)


@app.command()
def report(run: Annotated[str, Argument(help="A finished run folder.")], json: Json = False) -> None:
    """Draw a run's report again."""
    from jaxprobe.studies.reporting import write_report

    path = write_report(run)
    return output.print_json({"report": str(path)}) if json else print(f"Report: {path}")


@sweep_app.command()
@with_flag_groups
def heads(model: ModelFlags, flags: HeadsFlags, method: MethodFlags) -> None:
    """Ablate each head in turn, and report the change in the answer's margin."""
    from jaxprobe.cli import run_heads

    run_heads.run(model, flags, method)


@sweep_app.command()
@with_flag_groups
def neurons(model: ModelFlags, flags: NeuronsFlags) -> None:
    """Rank all neurons by a gradient, and ablate the strongest in turn."""
    from jaxprobe.cli import run_neurons

    run_neurons.run(model, flags)


@sweep_app.command()
@with_flag_groups
def patch(model: ModelFlags, flags: PatchFlags, method: MethodFlags) -> None:
    """Write the clean prompt's activations into the corrupt prompt's run."""
    from jaxprobe.cli import run_sweeps

    run_sweeps.patch(model, flags, method)


@sweep_app.command()
@with_flag_groups
def steer(model: ModelFlags, flags: SteerFlags) -> None:
    """Add a direction at each layer and strength, beside control directions."""
    from jaxprobe.cli import run_sweeps

    run_sweeps.steer(model, flags)


@sweep_app.command()
@with_flag_groups
def knockout(model: ModelFlags, flags: KnockoutFlags) -> None:
    """Block attention from one token group to another."""
    from jaxprobe.cli import run_sweeps

    run_sweeps.knockout(model, flags)


@sweep_app.command()
@with_flag_groups
def lens(model: ModelFlags, flags: LensFlags) -> None:
    """Read each layer through the model's head, and give each head's direct effect on the logits."""
    from jaxprobe.cli import run_sweeps

    run_sweeps.lens(model, flags)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    warnings.formatwarning = lambda message, *_: f"jaxprobe: warning: {output.printable(str(message))}\n"  # type: ignore[assignment, misc]
    try:
        with output.one_voice(), invoked_with(sys.argv[1:]):
            app()
    except InputError as error:
        output.print_error(str(error))
        sys.exit(2)
