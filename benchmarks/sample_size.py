"""The sample sizes at which a scan's default test has 80% power, for docs/sample-size.md."""

import dataclasses

import numpy as np

from mijax.pair_tests.registry import PAIR_TESTS
from mijax.scanning.inputs import prepare_scan_inputs

POWER, PAIR_COUNT = 0.8, 1000
SAMPLE_COUNTS = np.unique(np.geomspace(6, 2000, 28).round().astype(int))
CORRELATIONS = (0.9, 0.7, 0.5, 0.3, 0.2)
THRESHOLDS = np.array([0.05, 5e-4, 2.5e-6, 2.5e-10])
RELATIONS = {"Linear": lambda x: x, "U-shaped": lambda x: (x**2 - 1) / np.sqrt(2)}


def compute_log_pvalue_quantile(first: np.ndarray, second: np.ndarray) -> float:
    """Return the ``POWER`` quantile of the log p-values of the pairs of corresponding columns."""
    data = prepare_scan_inputs(np.hstack([first, second]), depth="none").data
    scorer = PAIR_TESTS["adaptive"].build_scorer(dataclasses.replace(data, is_small=True))
    positions = np.argsort(data.genes).reshape(2, -1)
    return float(np.quantile(scorer.score_pairs(*positions)["log_pvalue"], POWER))


def find_sample_counts(relation: str, correlation: float, rng: np.random.Generator) -> np.ndarray:
    """Return the sample count that attains ``POWER`` at each threshold, or NaN beyond the grid."""
    quantiles = []
    for sample_count in SAMPLE_COUNTS:
        x, noise = rng.normal(size=(2, sample_count, PAIR_COUNT))
        y = correlation * RELATIONS[relation](x) + np.sqrt(1 - correlation**2) * noise
        quantiles.append(-compute_log_pvalue_quantile(x, y))
        if quantiles[-1] > -np.log(THRESHOLDS.min()):
            break
    sample_counts = SAMPLE_COUNTS[: len(quantiles)]
    return np.interp(-np.log(THRESHOLDS), np.maximum.accumulate(quantiles), sample_counts, right=np.nan)


def main() -> None:
    rng = np.random.default_rng(0)
    print(f"{'':<16}", *(f"{threshold:>8g}" for threshold in THRESHOLDS))
    for relation, correlations in (("Linear", CORRELATIONS), ("U-shaped", CORRELATIONS[:-1])):
        for correlation in correlations:
            counts = find_sample_counts(relation, correlation, rng)
            print(f"{f'{relation}, {correlation}':<16}", *(f"{count:>8.0f}" for count in counts), flush=True)


if __name__ == "__main__":
    main()
