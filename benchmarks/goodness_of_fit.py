"""The goodness-of-fit test beside the true multinomial p-value, and the power of its three statistics."""

import itertools

import numpy as np
from scipy import special, stats

import mijax
from benchmarks.harness import report

STATISTICS = ("zhang", "g", "pearson")
SAMPLE_COUNT = 200_000


def make_zipf_probabilities(category_count: int, exponent: float = 1) -> np.ndarray:
    return special.softmax(-exponent * np.log(np.arange(1, category_count + 1)))


ENUMERATED_CASES = [
    (10, make_zipf_probabilities(2, 0)),
    (5000, np.array([0.001, 0.999])),
    (100_000, np.array([0.3, 0.7])),
    (60, np.array([1, 2, 3]) / 6),
    (600, make_zipf_probabilities(3, 3)),
    (80, np.array([9, 3, 3, 1]) / 16),
    (30, make_zipf_probabilities(5, 4)),
    (25, make_zipf_probabilities(6, 0)),
    (12, make_zipf_probabilities(9)),
]
SAMPLED_CASES = [
    (100, make_zipf_probabilities(10, 0)),
    (300, np.log10(1 + 1 / np.arange(1, 10))),
    (200, special.softmax(stats.poisson.logpmf(np.arange(15), 3))),
    (30, make_zipf_probabilities(60, 0)),
    (150, make_zipf_probabilities(50)),
    (2000, make_zipf_probabilities(40, 2)),
    (10**9, np.array([1e-9, 3e-9, 0.2, 0.3, 0.5 - 4e-9])),
]


def compute_reference_statistic(counts: np.ndarray, p: np.ndarray, statistic: str) -> np.ndarray:
    n = counts.sum(-1, keepdims=True)
    if statistic == "pearson":
        return ((counts - n * p) ** 2 / (n * p)).sum(-1)
    if statistic == "g":
        return 2 * special.kl_div(counts, n * p).sum(-1)
    log_shares = special.digamma(np.maximum(counts, 1)) - special.digamma(n)
    return 2 * (counts * (log_shares - np.log(p))).sum(-1) + len(p) - 1


def enumerate_samples(n: int, p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return every vector of counts, by stars and bars, with its probability."""
    bars = np.array(list(itertools.combinations(range(n + len(p) - 1), len(p) - 1)))
    counts = np.diff(bars, prepend=-1, append=n + len(p) - 1) - 1
    return counts, stats.multinomial.pmf(counts, n, p)


def compute_ratios(
    counts: np.ndarray, weights: np.ndarray, p: np.ndarray, min_pvalue: float
) -> dict[str, np.ndarray]:
    """Return reported over true p-values, at samples evenly spaced in log p."""
    ratios: dict[str, list] = {"calibrated": [], "asymptotic": []}
    for statistic in STATISTICS:
        values = compute_reference_statistic(counts, p, statistic)
        order = np.argsort(-values)
        tails = np.cumsum(weights[order])
        selected = order[np.searchsorted(tails, np.geomspace(min_pvalue, 0.9, 20))]
        tied = values[selected] - 1e-9 * (1 + abs(values[selected]))
        truth = tails[np.searchsorted(-values[order], -tied) - 1]
        for method, results in ratios.items():
            test = mijax.goodness_of_fit_test(counts[selected], p, statistic=statistic, method=method)
            results.append(test.pvalue / truth)
    return {method: np.array(results) for method, results in ratios.items()}


def report_power(generator: np.random.Generator) -> None:
    cases = {
        "10 equal, tilted": (50, make_zipf_probabilities(10, 0), make_zipf_probabilities(10, 0.5)),
        "60 equal, tilted": (30, make_zipf_probabilities(60, 0), make_zipf_probabilities(60, 0.7)),
        "50 Zipf, steeper": (150, make_zipf_probabilities(50), make_zipf_probabilities(50, 1.35)),
        "50 Zipf, flatter": (150, make_zipf_probabilities(50), make_zipf_probabilities(50, 0.75)),
    }
    for name, (n, null, truth) in cases.items():
        samples = generator.multinomial(n, truth, 4000)
        for statistic in STATISTICS:
            pvalues = mijax.goodness_of_fit_test(samples, null, statistic=statistic).pvalue
            report(f"power at 0.05, n = {n}, {name}: {statistic}", (pvalues <= 0.05).mean())


def main() -> None:
    generator = np.random.default_rng(0)
    ratios = [compute_ratios(*enumerate_samples(n, p), p, 1e-10) for n, p in ENUMERATED_CASES]
    weights = np.full(SAMPLE_COUNT, 1 / SAMPLE_COUNT)
    ratios += [
        compute_ratios(generator.multinomial(n, p, SAMPLE_COUNT), weights, p, 2e-3) for n, p in SAMPLED_CASES
    ]
    calibrated, asymptotic = (np.array([case[method] for case in ratios]) for method in ratios[0])
    report("calibrated over true p-value: smallest", calibrated.min(), at_least=0.8)
    report("calibrated over true p-value: share under 1.6", (calibrated < 1.6).mean(), at_least=0.9)
    report("calibrated over true p-value: largest", calibrated.max())
    report("asymptotic over true p-value: share under 0.8", (asymptotic < 0.8).mean())
    report("asymptotic over true p-value: share over 1.6", (asymptotic > 1.6).mean())
    report_power(generator)


if __name__ == "__main__":
    main()
