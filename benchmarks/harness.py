"""Timing, memory and reporting for every benchmark."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

SHARED = Path(os.environ.get("MIJAX_SHARED", Path(__file__).resolve().parents[2] / "shared"))
IMAGES = Path(__file__).resolve().parents[1] / "docs" / "images"


class Usage(NamedTuple):
    seconds: float
    gigabytes: float


def seconds(call: Callable[[], object]) -> float:
    """Wall time of one call, including any JAX work that it leaves running."""
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def best_time(call: Callable[[], object], repeats: int = 3) -> float:
    """The fastest of several calls, which leaves out compilation."""
    return min(seconds(call) for _ in range(repeats))


def run_python(arguments: Sequence[object]) -> Usage:
    """Wall time and peak resident memory of a new Python process."""
    # Linux starts a child's peak at its parent's size, so a small go-between does the measuring.
    go_between = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run([sys.executable, *sys.argv[1:]], check=True, stdout=sys.stderr);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", go_between, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    elapsed, peak = map(float, done.stdout.split())
    return Usage(elapsed, peak / 1e9 if sys.platform == "darwin" else peak * 1024 / 1e9)


def report(
    what: str, value: float, unit: str = "", *, at_least: float | None = None, at_most: float | None = None
) -> None:
    """Print a figure beside its target."""
    verdict = ""
    if at_least is not None:
        verdict += f"  target >= {at_least:g}: {'met' if value >= at_least else 'MISSED'}"
    if at_most is not None:
        verdict += f"  target <= {at_most:g}: {'met' if value <= at_most else 'MISSED'}"
    print(f"{what:<76}{value:>10.3g} {unit:<10}{verdict}".rstrip(), flush=True)
