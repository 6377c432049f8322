"""Time sweeps against a vectorised NumPy/SciPy version of the thesis's study, and check their rates."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

import mijax
from benchmarks.harness import SHARED, best_time, report, run_python, seconds
from mijax.simulation.studies import THESIS_SIZES
from mijax.simulation.sweeps import THESIS_TESTS

REPLICATES = 50_000
BASELINE_SIZES = THESIS_SIZES[4::10]
BASELINE_CHUNK_SIZE = 2000
STUDY_SCRIPT = "import mijax, sys; mijax.thesis_study(tests=sys.argv[2:]).to_csv(sys.argv[1])"


def compute_numpy_rates(
    joint: np.ndarray, n: int, replicates: int, rng: np.random.Generator
) -> dict[str, float]:
    """Run the five tests at level 0.05, with lookup tables, pooling only the tables that need it."""
    k = np.arange(n + 1.0)
    phis = special.xlogy(k, k), k * special.digamma(np.maximum(k, 1))
    critical = np.r_[np.inf, special.chdtri(np.arange(1, joint.size), 0.05)]
    declared = (joint.shape[0] - 1) * (joint.shape[1] - 1)
    rejections = np.zeros(5)
    for first in range(0, replicates, BASELINE_CHUNK_SIZE):
        tables = rng.multinomial(n, joint.ravel(), min(BASELINE_CHUNK_SIZE, replicates - first)).reshape(
            -1, *joint.shape
        )
        rows, columns = tables.sum(2), tables.sum(1)
        g, zhang = plain = _compute_scaled_mi(tables, rows, columns, phis)
        pooled = plain.copy()
        needs_pooling = (rows.min(1) < 5) | (columns.min(1) < 5)
        merged = tables[needs_pooling] = _pool_rows(
            _pool_rows(tables[needs_pooling], rng).swapaxes(1, 2), rng
        ).swapaxes(1, 2)
        rows[needs_pooling], columns[needs_pooling] = merged.sum(2), merged.sum(1)
        pooled[:, needs_pooling] = _compute_scaled_mi(
            merged, rows[needs_pooling], columns[needs_pooling], phis
        )
        dof = ((rows > 0).sum(1) - 1) * ((columns > 0).sum(1) - 1)
        by_row = (tables**2 / np.maximum(columns, 1)[:, None]).sum(2)
        pearson = n * ((by_row / np.maximum(rows, 1)).sum(1) - 1)
        statistics = pearson, g, pooled[0], zhang + declared, pooled[1] + dof
        for index, (test, statistic) in enumerate(zip(THESIS_TESTS, statistics, strict=True)):
            rejections[index] += (statistic >= critical[dof if "pooled" in test else declared]).sum()
    return dict(zip(THESIS_TESTS, rejections / replicates, strict=True))


def _compute_scaled_mi(tables: np.ndarray, rows: np.ndarray, columns: np.ndarray, phis: tuple) -> np.ndarray:
    return 2 * np.array(
        [phi[tables].sum((1, 2)) - phi[rows].sum(1) - phi[columns].sum(1) + phi[-1] for phi in phis]
    )


def _pool_rows(tables: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    totals = tables.sum(2)
    needs_pooling = totals < 5
    target = np.where(needs_pooling, np.inf, totals + rng.random(totals.shape)).argmin(1)
    pooled = np.where(needs_pooling[..., None], 0, tables)
    pooled[np.arange(len(tables)), target] += (tables - pooled).sum(1)
    return pooled


def measure_baseline_time(joints: list[np.ndarray], sizes: list[int], replicates: int) -> float:
    """Return NumPy's time per table."""
    rng = np.random.default_rng(0)
    elapsed = best_time(
        lambda: [compute_numpy_rates(joint, n, replicates, rng) for joint in joints for n in sizes], 2
    )
    return elapsed / (len(joints) * len(sizes) * replicates)


def time_full_study() -> None:
    """Time the study in new processes, with and without the calibrated test, compilation included."""
    with tempfile.TemporaryDirectory() as directory:
        usage = run_python(["-c", STUDY_SCRIPT, Path(directory, "rates.csv"), *THESIS_TESTS])
        rates = pd.read_csv(Path(directory, "rates.csv"))
        calibrated_usage = run_python(
            ["-c", STUDY_SCRIPT, Path(directory, "rates.csv"), *THESIS_TESTS, "calibrated"]
        )
        sizes = pd.read_csv(Path(directory, "rates.csv")).query(
            "distribution == 'size' and test == 'calibrated'"
        )
    report("full study with the calibrated test, whole process", calibrated_usage.seconds, "s")
    report(
        "the same, relative to the five-test study", calibrated_usage.seconds / usage.seconds, "x", at_most=8
    )
    report("smallest size of the calibrated test", sizes["rejection_rate"].min(), at_least=0.04)
    report("largest size of the calibrated test", sizes["rejection_rate"].max(), at_most=0.055)
    joints = list(mijax.thesis_distributions().values())
    tables = len(joints) * len(THESIS_SIZES) * REPLICATES
    baseline = measure_baseline_time(joints, list(BASELINE_SIZES), BASELINE_CHUNK_SIZE)
    report(
        f"NumPy, timed on every tenth size × {BASELINE_CHUNK_SIZE:,} replicates", baseline * 1e6, "µs/table"
    )
    report("full study, whole process", usage.seconds, "s", at_most=60)
    report("full study, against NumPy", baseline * tables / usage.seconds, "x", at_least=10)
    report("full study, peak memory", usage.gigabytes, "GB", at_most=1)

    path = SHARED / "reference/thesis_study_rates.csv"
    if path.exists():
        reference = pd.read_csv(path).rename(columns={"study": "distribution"})
        both = rates.merge(reference.melt(["distribution", "n"], var_name="test"))
        error = np.sqrt(both["value"] * (1 - both["value"]) * (1 / REPLICATES + 1 / 200_000))
        max_error = ((both["rejection_rate"] - both["value"]).abs() / error).max()
        report(f"largest of {len(both)} differences from the reference rates", max_error, "s.e.", at_most=3.5)


def time_single_sizes() -> None:
    joint = mijax.thesis_distributions()["power"]
    report(
        "first call at one size, with compilation",
        seconds(lambda: mijax.sweep(joint, 5000, replicates=REPLICATES)),
        "s",
    )
    for n in (100, 500, 1500, 2000, 15_000, 200_000):
        table_time = best_time(lambda n=n: mijax.sweep(joint, n, replicates=REPLICATES)) / REPLICATES
        ratio = measure_baseline_time([joint], [n], 10_000) / table_time
        report(
            f"n = {n:,} alone, warm ({table_time * 1e6:.2f} µs/table), against NumPy", ratio, "x", at_least=3
        )


def main() -> None:
    time_full_study()
    time_single_sizes()


if __name__ == "__main__":
    main()
