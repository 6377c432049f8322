"""How many pairs a scan finds among 700 real genes, beside Spearman's test with a simulated null."""

import numpy as np
from scipy import stats

import mijax
from benchmarks.harness import report
from benchmarks.workloads import REAL_FILES

_GENE_COUNT, _SHUFFLE_COUNT = 700, 20


def count_spearman_discoveries(values: np.ndarray, rng: np.random.Generator) -> int:
    """Count pairs at FDR 0.05, with the null from about five million pairs of shuffled genes."""
    ranks, upper = stats.zscore(stats.rankdata(values, axis=0)), np.triu_indices(values.shape[1], 1)

    def correlate(scores: np.ndarray) -> np.ndarray:
        return abs(scores.T @ scores)[upper].round(9)

    null = np.sort(np.concatenate([correlate(rng.permuted(ranks, axis=0)) for _ in range(_SHUFFLE_COUNT)]))
    pvalues = (len(null) - null.searchsorted(correlate(ranks)) + 1) / (len(null) + 1)
    return int((stats.false_discovery_control(pvalues) <= 0.05).sum())


def main() -> None:
    rng, ratios = np.random.default_rng(0), []
    print(f"{'':<24}{'Spearman':>10}{'adaptive':>10}{'g':>10}")
    for name, path in REAL_FILES.items():
        data = mijax.read_matrix(path).values
        for sample_count in (size for size in (24, 32, 48, 64, 128) if size <= len(data)):
            values = rng.choice(
                rng.choice(data, sample_count, replace=False), _GENE_COUNT, replace=False, axis=1
            )
            counts = [count_spearman_discoveries(values, rng)]
            counts += [len(mijax.scan(values, test=test, progress=False).edges) for test in ("adaptive", "g")]
            print(f"{f'{name}, n = {sample_count}':<24}", *(f"{count:>9,}" for count in counts), flush=True)
            ratios.append(counts[1] / counts[0])
    report("adaptive over Spearman, lowest", min(ratios), at_least=0.8)
    report("adaptive over Spearman, mean", float(np.mean(ratios)), at_least=0.95)


if __name__ == "__main__":
    main()
