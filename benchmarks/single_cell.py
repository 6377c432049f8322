"""Discoveries, time and memory of default scans of counts.

``python -m benchmarks.single_cell [pbmc | cohort | atlas | large]``. The first three run by default;
``large`` scans all pairs of 100,000 cells × 15,000 genes, which takes minutes.
"""

import resource
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

import mijax
from benchmarks import adjusted_data as data
from benchmarks.harness import report, seconds
from mijax.core.matrix import make_matrix
from mijax.scanning.inputs import prepare_scan_inputs

TOP = 100_000
#: The targets in seconds for a warm scan of 15,000 genes on an H100 or H200, by cell count.
GPU_TARGETS = {100_000: 5, 1_000_000: 30}
_LOOP_GENE_STEP = 4


def measure_pbmc() -> None:
    """Compare the tests on expressed genes, and the stages of a Scanpy workflow on variable genes."""
    counts = mijax.read_matrix(data.PBMC).values
    means, annotations = counts.mean(0), pd.DataFrame({"total_counts": counts.sum(1)})
    expressed = make_matrix(counts[:, means > 0.05], annotations=annotations)
    found = [mijax.scan(expressed, test=test).summary["significant"] for test in ("adaptive", "g")]
    report(f"PBMC, means over 0.05: default's {found[0]:,} edges over G's", found[0] / found[1], at_least=2)

    detected = np.flatnonzero(np.diff(counts.indptr) >= 10)
    logged = data.normalize_and_log(counts)[:, detected]
    normalized = logged.expm1()
    dispersions = pd.Series(np.log((normalized**2).mean(0) / normalized.mean(0) - normalized.mean(0)))
    by_mean = dispersions.groupby(pd.qcut(normalized.mean(0), 20, labels=False))
    genes = np.sort(
        ((dispersions - by_mean.transform("mean")) / by_mean.transform("std")).nlargest(1000).index
    )
    logged = logged[:, genes].toarray()
    stages = counts[:, detected[genes]], logged, ((logged - logged.mean(0)) / logged.std(0)).clip(-10, 10)
    edges = (mijax.scan(make_matrix(stage, annotations=annotations)).edges for stage in stages)
    raw, *others = (set(zip(each.source, each.target, strict=True)) for each in edges)
    for name, pairs, target in zip(("logged", "scaled"), others, (1, 0.8), strict=True):
        share = len(raw & pairs) / len(raw | pairs)
        report(f"PBMC, {name} and raw ({len(raw):,} edges): shared part of the union", share, at_least=target)


def compare_with_loop(name: str, counts: Any, target: float) -> None:
    """Time a scan, with its compilation, against the histogram loop on a sample of the same binned genes."""
    from benchmarks.peers import histogram_loop

    elapsed = seconds(lambda: mijax.scan(counts, top=TOP))
    problem = prepare_scan_inputs(counts).problem
    codes = problem.binned.get_codes(np.argsort(problem.genes)[::_LOOP_GENE_STEP])
    loop = seconds(histogram_loop(codes.T)) * problem.pairs.count / (len(codes) * (len(codes) - 1) / 2)
    report(f"{name}: scan", elapsed, "s")
    report(f"{name}: histogram loop", loop, "s")
    report(f"{name}: scan over loop", elapsed / loop, at_most=target)


def measure_large_atlas() -> None:
    counts = data.make_atlas(100_000, 15_000)
    name = f"100,000 cells x 15,000 genes, {counts.nnz / 1e6:.0f} million non-zeros"
    report(f"{name}: scan", seconds(lambda: mijax.scan(counts, top=TOP)), "s")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    report(f"{name}: peak memory", peak / 1e9, "GB", at_most=8)


def time_atlas_scans(cell_counts: Iterable[int] = GPU_TARGETS, gene_count: int = 15_000) -> None:
    """Time all pairs of generated atlases on the default device: the first call, then a warm one.

    A million cells fit a 24 GB device by calculation. Blocks in flight are limited to two thirds of its
    memory. A batch in preprocessing is 32 genes of about 10 float64 rows each, under 3 GB, and batches in
    flight are limited to half. Bit planes (12 GB) exceed a quarter, so they are built per chunk of pairs.
    """
    for cell_count in cell_counts:
        counts = data.make_atlas(cell_count, gene_count)
        name = f"Atlas of {cell_count:,} cells x {gene_count:,} genes"
        report(f"{name}: first scan", seconds(lambda: mijax.scan(counts, top=TOP)), "s")  # noqa: B023
        warm = seconds(lambda: mijax.scan(counts, top=TOP))  # noqa: B023
        report(f"{name}: warm scan", warm, "s", at_most=GPU_TARGETS.get(cell_count))


BENCHMARKS = {
    "pbmc": measure_pbmc,
    "cohort": lambda: compare_with_loop("Cohort, 600 x 10,000", data.make_cohort(), 1.5),
    "atlas": lambda: compare_with_loop("Atlas, 20,000 x 6,000", data.make_atlas(20_000, 6000), 0.15),
    "large": measure_large_atlas,
}

if __name__ == "__main__":
    for word in sys.argv[1:] or ("pbmc", "cohort", "atlas"):
        BENCHMARKS[word]()
