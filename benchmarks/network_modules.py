"""Accuracy and time of ``find_modules`` on planted modules and on PBMC."""

from collections.abc import Sequence

import numpy as np
from sklearn.metrics import adjusted_rand_score, roc_auc_score

import mijax
from benchmarks.harness import SHARED, best_time, report

MARKERS = {
    "monocytes": ["LYZ", "S100A8", "CST3"],
    "B cells": ["MS4A1", "CD79A"],
    "NK cells": ["GNLY", "NKG7"],
}


def make_planted_modules(
    sizes: Sequence[int], unrelated_count: int, sample_count: int, *, seed: int = 0, correlation: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return samples × genes and each gene's module, with loadings of 0.5 to 0.9 of which 30% are negative.

    ``correlation`` is that between the factors of any two modules.
    """
    generator = np.random.default_rng(seed)
    labels = generator.permutation(np.repeat([*range(len(sizes)), -1], [*sizes, unrelated_count]))
    factors = np.sqrt(1 - correlation) * generator.normal(size=(sample_count, len(sizes)))
    factors += np.sqrt(correlation) * generator.normal(size=(sample_count, 1))
    loadings = generator.uniform(0.5, 0.9, len(labels)) * generator.choice([-1, 1], len(labels), p=[0.3, 0.7])
    loadings[labels < 0] = 0
    noise = generator.normal(size=(sample_count, len(labels)))
    return factors[:, labels] * loadings + np.sqrt(1 - loadings**2) * noise, labels


def measure_recovery() -> None:
    for sample_count, correlation in ((60, 0.0), (100, 0.0), (300, 0.0), (100, 0.4), (300, 0.4)):
        data, labels = make_planted_modules(
            [400, 150, 60, 30, 15], 1345, sample_count, correlation=correlation
        )
        index = adjusted_rand_score(labels, mijax.find_modules(data).labels)
        report(
            f"adjusted Rand index, {sample_count} samples, factors correlated {correlation}",
            index,
            at_least=0.9,
        )


def measure_cell_types() -> None:
    """A cell has a type if it has 2 or more counts of each marker; single counts are often ambient RNA."""
    matrix = mijax.read_matrix(SHARED / "data/single_cell/pbmc4k_half.h5ad")
    modules = mijax.find_modules(matrix, top_variable=1000)
    for cell_type, markers in MARKERS.items():
        is_type = (matrix.values[:, matrix.variables.get_indexer(markers)].toarray() > 1).all(1)
        module = modules.labels[markers[0]]
        area = roc_auc_score(is_type, modules.scores[module])
        report(f"area under the ROC curve, {cell_type}: module {module}", area)


def measure_time() -> None:
    data, _ = make_planted_modules([2000, 1000, 500, 500, *[100] * 20, *[25] * 40], 13_000, 128)
    scan_time = best_time(lambda: mijax.scan(data, top_per_gene=30), 2)
    module_time = best_time(lambda: mijax.find_modules(data), 1)
    report("scan of 20,000 genes × 128 samples with top_per_gene=30", scan_time, "s")
    report("time of find_modules over that scan's", module_time / scan_time, at_most=2)


def main() -> None:
    measure_recovery()
    measure_cell_types()
    measure_time()


if __name__ == "__main__":
    main()
