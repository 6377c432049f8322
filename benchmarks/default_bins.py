"""Power of the calibrated G test by number of bins: the basis of ``mijax.default_bins``.

Each relation gets the noise at which the best number of bins finds it about 80% of the time at level 1e-4.
A number of bins is then judged by its power as a share of the best, on average and at worst.
"""

from collections.abc import Callable

import numpy as np

from benchmarks.harness import report
from mijax.inference.independence import compute_statistic
from mijax.nulls.calibrated import build_null_distribution
from mijax.tables.binning import default_bins

LEVEL = 1e-4
SAMPLE_SIZES = (20, 30, 45, 60, 100, 191, 400, 1000, 3000)
BINS = (2, 3, 4, 5, 6, 7, 8, 10, 12)

#: The signal in y, from normal x, its uniform ranks u, and a random sign.
RELATIONS: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]] = {
    "linear": lambda x, u, sign: x,
    "saturating": lambda x, u, sign: np.tanh(2 * x),
    "top tenth": lambda x, u, sign: 1.0 * (u > 0.88),
    "U": lambda x, u, sign: x**2,
    "peak": lambda x, u, sign: np.exp(-4 * (x - 0.4) ** 2),
    "two waves": lambda x, u, sign: np.sin(4 * np.pi * u + 1),
    "cross": lambda x, u, sign: sign * x,
    "ring": lambda x, u, sign: sign * np.sqrt(u * (1 - u)),
}


def compute_powers(relation: str, samples: int, noise: float, replicates: int) -> np.ndarray:
    """The share of replicates that each number of bins detects."""
    generator = np.random.default_rng(samples)
    x = np.sort(generator.normal(size=(replicates, samples)))
    u = np.broadcast_to((np.arange(samples) + 0.5) / samples, x.shape)
    signal = RELATIONS[relation](x, u, generator.choice([-1, 1], x.shape))
    ranks = (signal / signal.std() + noise * generator.normal(size=x.shape)).argsort()
    found = []
    for bins in BINS:
        codes = np.arange(samples) * bins // samples
        cells = (np.arange(replicates)[:, None] * bins + codes) * bins + codes[ranks]
        tables = np.bincount(cells.ravel(), minlength=replicates * bins**2).reshape(-1, bins, bins)
        null = build_null_distribution(np.bincount(codes), np.bincount(codes))
        found.append(np.mean(null.logsf(compute_statistic(1.0 * tables).statistic) <= np.log(LEVEL)))
    return np.array(found)


def compute_relative_powers(relation: str, samples: int) -> np.ndarray:
    """Powers as a share of the best; NaN if no number of bins finds the relation even without noise."""
    low, high = 0.01, 20.0
    for _ in range(7):
        noise = np.sqrt(low * high)
        low, high = (
            (noise, high) if compute_powers(relation, samples, noise, 100).max() > 0.8 else (low, noise)
        )
    found = compute_powers(relation, samples, low, 600)
    return found / found.max() if found.max() > 0.5 else np.full(len(BINS), np.nan)


def main() -> None:
    print(f"{'bins':<24}", *(f"{bins:>5}" for bins in BINS))
    for samples in SAMPLE_SIZES:
        shares = np.array([compute_relative_powers(relation, samples) for relation in RELATIONS])
        mean = np.nanmean(shares, axis=0)
        for name, row in [*zip(RELATIONS, shares, strict=True), ("mean", mean)]:
            print(f"n = {samples:<6}{name:<14}", *(f"{share:5.2f}" for share in row))
        chosen = default_bins(samples)
        what = f"n = {samples}: mean power with the default {chosen} bins, over that of the best number"
        report(what, mean[BINS.index(chosen)] / mean.max(), at_least=0.9)


if __name__ == "__main__":
    main()
