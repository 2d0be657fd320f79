"""Timing on a shared machine: rivals take turns, and each keeps its best time."""

import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = function()
    return time.perf_counter() - began, result


def race(rivals: Mapping[str, Callable[[], Any]], repeats: int) -> tuple[dict[str, float], dict[str, Any]]:
    seconds, results = dict.fromkeys(rivals, float("inf")), {}
    for _ in range(repeats):
        for name, function in rivals.items():
            took, results[name] = timed(function)
            seconds[name] = min(seconds[name], took)
    return seconds, results


def run_measured(arguments: Sequence[object], **environment: str) -> tuple[float, float, str]:
    """Seconds, peak resident GiB and output of `python -m ARGUMENTS`, as measured from inside it on Linux."""
    # The parent's rusage would not do: a child inherits the high-water mark of the process that forked it.
    report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr))"
    launch = f"import runpy, sys; {report}; runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    command = [sys.executable, "-c", launch, *map(str, arguments)]
    took, done = timed(lambda: subprocess.run(command, capture_output=True, text=True, env=os.environ | environment))
    if done.returncode:
        sys.exit(done.stderr)
    return took, int(done.stderr.rpartition("VmHWM:")[2].split()[0]) / 2**20, done.stdout


def describe_machine() -> str:
    facts = Path("/proc/cpuinfo")
    names = [line for line in facts.read_text().splitlines() if "model name" in line] if facts.exists() else []
    processor = names[0].partition(": ")[2] if names else platform.processor()
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "torch", "transformers"))
    return f"{processor}, {os.cpu_count()} cores; JAX on {jax.devices()[0].device_kind}; {packages}"
