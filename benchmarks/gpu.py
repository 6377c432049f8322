"""Check the default device's edges against the CPU's, and time it."""

import argparse
import functools
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import mijax
from benchmarks.harness import best_time, report, seconds
from benchmarks.workloads import REAL_FILES, STANDARD, Workload

_CPU_SCRIPT = """
import pathlib, pickle, sys, mijax
path = pathlib.Path(sys.argv[1])
cases = pickle.loads(path.read_bytes())
path.write_bytes(pickle.dumps([mijax.scan(values, **options).edges for values, options in cases]))
"""


def check_against_cpu() -> None:
    """Run the same scans here and in a process that sees no GPU."""
    rng, planted = np.random.default_rng(0), Workload(2000, 300, 6).values()
    depths = rng.lognormal(0, 0.5, (300, 1))
    cases = {
        "continuous": (planted, {"fdr": 0.5}),
        "missing": (np.where(rng.random(planted.shape) < 0.05, np.nan, planted), {"fdr": 0.5}),
        "counts": (rng.poisson(depths * np.exp(planted - planted.mean(0))), {"fdr": 0.5}),
    }
    if REAL_FILES["ALL"].exists():
        values = mijax.read_matrix(REAL_FILES["ALL"]).values
        cases |= {"ALL, 2,000 probes": (values[:, :2000], {}), "ALL, top": (values, {"top": 10_000})}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "cases.pickle")
        path.write_bytes(pickle.dumps(list(cases.values())))
        with subprocess.Popen(
            [sys.executable, "-c", _CPU_SCRIPT, path], env=os.environ | {"JAX_PLATFORMS": "cpu"}
        ):
            results = [
                mijax.scan(values, progress=False, **options).edges for values, options in cases.values()
            ]
        for name, edges, expected in zip(cases, results, pickle.loads(path.read_bytes()), strict=True):
            pd.testing.assert_frame_equal(edges, expected, rtol=1e-9, atol=1e-14)
            print(f"{name}: the {len(expected):,} edges equal the CPU's, to 1e-9", flush=True)


def time_scan(name: str, data: object, **options: object) -> tuple[str, float]:
    """Return a description, and the seconds of a warm call."""
    call = functools.partial(mijax.scan, data, progress=False, **options)
    first = seconds(call)
    return f"{name}: scan with {options}; first call {first:.2f} s", best_time(call)


def time_scans() -> None:
    if REAL_FILES["ALL"].exists():
        matrix = mijax.read_matrix(REAL_FILES["ALL"])
        for options, target in (({}, 3), ({"top": 10_000}, 0.5), ({"top_per_gene": 10}, None)):
            report(*time_scan("ALL", matrix, **options), "s", at_most=target)
    for name, workload in STANDARD.items():
        large = workload._replace(genes=20_000)
        values = large.values()
        for test in ("g", "adaptive"):
            description, elapsed = time_scan(
                f"{name}, 20,000 genes", values, test=test, bins=large.bins, depth="none"
            )
            report(
                description, large.pairs / elapsed / 1e9, "G pairs/s", at_least=1.5 if name == "B" else None
            )


def time_atlases() -> None:
    from benchmarks.single_cell import time_atlas_scans

    time_atlas_scans()


def time_other_jobs() -> None:
    values = Workload(20_000, 200, 10).values()
    report(
        "network of 20,000 genes, n = 200",
        best_time(lambda: mijax.infer_network(values, progress=False), 2),
        "s",
    )
    study = functools.partial(mijax.thesis_study, seed=0, progress=False)
    report("the thesis's study, once compiled", best_time(study, 2), "s")


def main() -> None:
    parts = {
        "check": check_against_cpu,
        "scans": time_scans,
        "atlases": time_atlases,
        "others": time_other_jobs,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(parts), help="by default all")
    device = jax.devices()[0]
    print(f"JAX {jax.__version__} on {device.device_kind}")
    if device.platform == "cpu":
        print("No GPU was found, so these are CPU figures.", file=sys.stderr)
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
