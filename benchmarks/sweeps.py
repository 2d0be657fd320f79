"""Head and patching sweeps on SmolVLM-256M beside the hook loop and tuned PyTorch, in one run."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import jax
import numpy as np

import jaxprobe as jp
from benchmarks.peers import Peers, Variant
from benchmarks.timing import describe_machine, race, run_measured, timed
from jaxprobe.checkpoints.locating import locate
from jaxprobe.model.reference import Reference
from jaxprobe.prompts.layout import Preprocessing
from jaxprobe.prompts.scene import draw_scene
from jaxprobe.sweeps.engine import Prepared

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Is the cat on the left or the right? Answer with one word."
TOLERANCE = 1e-3
LOOP_SAMPLE = 4
BATCH_SIZES = {"all": (3, 9, 18), "text": (9, 27, 54), "last": (45, 135, 270), "patch": (15, 30, 60)}


@contextmanager
def engine_seconds() -> Iterator[list[float]]:
    """The time that each sweep spends after its vision tower and clean pass."""
    seconds: list[float] = []
    run = Prepared.run

    def timed_run(prepared: Prepared, *arguments: Any) -> Any:
        jax.block_until_ready(prepared.clean)
        took, result = timed(partial(run, prepared, *arguments))
        seconds.append(took)
        return result

    with mock.patch.object(Prepared, "run", timed_run):
        yield seconds


def compare(name: str, ours: Callable[[], np.ndarray], peers: Peers, variants: Sequence[Variant], repeats: int) -> None:
    cold, _ = timed(ours)
    trials = {size: timed(partial(peers.tuned, variants[:size], size))[0] / size for size in BATCH_SIZES[name] * 2}
    batch_size = min(trials, key=trials.__getitem__)
    sample = np.linspace(0, len(variants) - 1, LOOP_SAMPLE).astype(int)
    rivals = {
        "ours": ours,
        "tuned": partial(peers.tuned, variants, batch_size),
        "loop": partial(peers.hook_loop, [variants[index] for index in sample]),
    }
    with engine_seconds() as engine:
        seconds, margins = race(rivals, repeats)
    error = max(
        np.abs(margins["ours"] - margins["tuned"]).max(), np.abs(margins["ours"][sample] - margins["loop"]).max()
    )
    loop = seconds["loop"] * len(variants) / LOOP_SAMPLE
    cells = [name, len(variants), f"{loop:.0f}", f"{seconds['ours']:.2f}", f"{loop / seconds['ours']:.0f}x"]
    cells += [f"{seconds['tuned']:.2f} ({batch_size})", f"{min(engine):.2f}", f"{seconds['tuned'] / min(engine):.2f}x"]
    print("|", " | ".join(map(str, [*cells, f"{cold - seconds['ours']:.1f}", f"{error:.0e}"])), "|", flush=True)
    if not error < TOLERANCE:
        sys.exit(f"The three disagree by {error}.")


def peak_memory() -> float:
    with tempfile.TemporaryDirectory() as folder:
        draw_scene().save(f"{folder}/scene.png")
        command = ["jaxprobe", "sweep", "heads", "--model", MODEL, "--max-image-tokens", 64, "--prompt", QUESTION]
        command += ["--image", f"{folder}/scene.png", "--answer", "Left", "--versus", "Right", "--out", f"{folder}/run"]
        return run_measured(command)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*BATCH_SIZES, "memory"], default=[*BATCH_SIZES, "memory"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)  # so that compile time is really that

    model, params, processor = jp.load(MODEL, dtype="float32", max_image_tokens=64)
    family, config, pictures = (
        locate(MODEL, prefer_converted=False).family,
        model.config,
        [draw_scene(), draw_scene(True)],
    )
    clean, corrupt = (processor(QUESTION, picture, answers=["Left", "Right"]) for picture in pictures)
    inputs = [family.reference_inputs(QUESTION, [picture], Preprocessing(64)) for picture in pictures]
    reference, answers = Reference(family, attention="sdpa"), clean.inputs.scoring.targets[:, 0].tolist()
    end = len(clean.all.positions)

    print(f"{describe_machine()}\n{end} tokens; best of {arguments.repeats}; loop scaled from {LOOP_SAMPLE} cells\n")
    print(
        "| Sweep | Cells | Hook loop, s | Ours, s | Ratio | Tuned PyTorch, s (batch) | Ours, decoder, s | Ratio ",
        end="",
    )
    print("| Compiling, s | Largest difference |\n" + "|---" * 10 + "|")
    for at in (name for name in ("all", "text", "last") if name in arguments.only):

        def sweep_heads(at: str = at) -> np.ndarray:
            effects = jp.sweep_heads(model, params, clean, at=at, progress=False)
            return (effects + effects.baseline).values.ravel()

        rows, size = slice(int(getattr(clean, at).positions[0]), end), config.head_size
        heads = np.ndindex(config.layers, config.heads)
        variants = [Variant("z", layer, rows, slice(head * size, (head + 1) * size), 0) for layer, head in heads]
        compare(at, sweep_heads, Peers(reference, inputs[0], answers), variants, arguments.repeats)

    if "patch" in arguments.only:
        resid: list[Any] = []
        with reference.hooked(*[("resid_post", layer, resid.append) for layer in range(config.layers)]):
            reference.forward(inputs[0])
        variants = [
            Variant("resid_post", layer, slice(position, position + 1), slice(None), resid[layer][0, position])
            for position in clean.text.positions.tolist()
            for layer in range(config.layers)
        ]

        def sweep_patch() -> np.ndarray:
            return jp.sweep_patch(model, params, clean, corrupt, by="position", progress=False).patched.values.T.ravel()

        compare("patch", sweep_patch, Peers(reference, inputs[1], answers), variants, arguments.repeats)
    if "memory" in arguments.only:
        print(f"\nPeak resident memory of `jaxprobe sweep heads --at all`: {peak_memory():.2f} GiB")


if __name__ == "__main__":
    main()
