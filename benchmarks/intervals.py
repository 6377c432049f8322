"""Coverage and width of the intervals, from independence to strong dependence and from full to sparse."""

import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np
import pandas as pd
from scipy import special

import mijax
from benchmarks.harness import report

SHAPES = [(2, 2), (2, 5), (3, 3), (5, 5), (10, 10)]
STRENGTHS = (0.1, 0.3, 0.6, 1, 2, 3.5, 6)
METHODS = ("score", "normal", "jackknife")
REPLICATES = 4000
BOOTSTRAP_REPLICATES = 1000


def generate_distributions() -> Iterator[tuple[str, np.ndarray]]:
    """Yield log-linear tables: a trend, a diagonal, one raised cell or noise, on even or uneven margins."""
    generator = np.random.default_rng(0)
    for shape, unevenness in itertools.product(SHAPES, (0, 1.5)):
        x, y = (np.linspace(-1, 1, size) for size in shape)
        base = unevenness * np.add.outer(x, y) / 2
        yield f"{shape} {unevenness} independent", special.softmax(base)
        patterns = {
            "trend": np.outer(x, y) / 2,
            "diagonal": np.eye(*shape),
            "cell": np.outer(x == -1, y == -1),
            "noise": generator.normal(size=shape) / 3,
        }
        for (name, pattern), strength in itertools.product(patterns.items(), STRENGTHS):
            yield f"{shape} {unevenness} {name} {strength}", special.softmax(base + strength * pattern)


def choose_sample_sizes(p: np.ndarray) -> dict[str, float]:
    """Return sample sizes for minimum expected counts, under the true distribution and under independence."""
    product = np.outer(p.sum(1), p.sum(0))
    return {
        "every cell expects 5": 5 / p.min(),
        "every cell expects 25": 25 / p.min(),
        "5 under independence": 5 / product.min(),
        "2 samples a cell": 2 * p.size,
        "half a sample a cell": max(p.size / 2, 6),
    }


def compute_true_entropy(p: np.ndarray) -> float:
    return special.entr(p).sum()


def compute_true_mi(p: np.ndarray) -> float:
    return special.rel_entr(p, np.outer(p.sum(1), p.sum(0))).sum().clip(0)


def draw_tables(p: np.ndarray, n: float, generator: np.random.Generator) -> np.ndarray:
    return generator.multinomial(np.ceil(n - 1e-9), p.ravel(), REPLICATES).reshape(-1, *p.shape)


def compute_coverage(interval: mijax.Interval, truth: float) -> float:
    return np.mean((np.asarray(interval.low) <= truth + 1e-9) & (truth - 1e-9 <= np.asarray(interval.high)))


def evaluate_intervals(function: Callable, samples: np.ndarray, truth: float) -> dict[str, float]:
    intervals = {method: jax.device_get(function(samples, method=method)) for method in METHODS}
    width = {method: result.high - result.low for method, result in intervals.items()}
    score = intervals["score"]
    return {method: compute_coverage(result, truth) for method, result in intervals.items()} | {
        "width": np.median(width["score"]) / max(np.median(width["normal"]), 1e-12),
        "min_width": width["score"].min(),
        "error": np.median(score.standard_error) / max(score.estimate.std(), 1e-12),
        "distance": truth / max(score.estimate.std(), 1e-12),
    }


def run_study() -> pd.DataFrame:
    generator, rows = np.random.default_rng(1), []
    for index, (name, p) in enumerate(generate_distributions()):
        for regime, n in choose_sample_sizes(p).items():
            samples, case = draw_tables(p, n, generator), {"name": name, "regime": regime, "n": n}
            rows.append(
                case | {"of": "MI"} | evaluate_intervals(mijax.mi_interval, samples, compute_true_mi(p))
            )
            if index % 3 == 0:
                vectors = samples.reshape(REPLICATES, -1)
                rows.append(
                    case
                    | {"of": "entropy"}
                    | evaluate_intervals(mijax.entropy_interval, vectors, compute_true_entropy(p))
                )
    return pd.DataFrame(rows)


def report_study(results: pd.DataFrame) -> None:
    for (quantity, regime), cases in results.groupby(["of", "regime"], sort=False):
        name, full = f"{quantity}, {regime}", regime.startswith("every")
        has_target = full or (quantity == "MI" and "independence" in regime)
        report(f"{name}: lowest of {len(cases)}", cases.score.min(), at_least=0.92 if has_target else None)
        report(f"{name}: median", cases.score.median())
        for method in METHODS[1:]:
            report(f"{name}: {method}, lowest", cases[method].min())
            report(f"{name}: {method}, median", cases[method].median())
        widths = cases.width[cases.distance > 2]
        report(f"{name}: width over normal, median", widths.median())
        report(
            f"{name}: width over normal, maximum",
            widths.max(),
            at_most=1.3 if full and quantity == "MI" else None,
        )
        report(f"{name}: standard error over standard deviation, median", cases.error.median())
    report("minimum width of the default interval", results.min_width.min(), "nats")


def report_bootstrap(generator: np.random.Generator) -> None:
    for name, p in generate_distributions():
        if name.startswith("(3, 3) 0") and name.endswith(("independent", "trend 0.3", "trend 2")):
            samples = draw_tables(p, 5 / p.min(), generator)[:BOOTSTRAP_REPLICATES]
            interval = mijax.mi_interval(samples, method="bootstrap", key=jax.random.key(0))
            report(
                f"bootstrap of MI, every cell expects 5, {name}",
                compute_coverage(interval, compute_true_mi(p)),
            )


def report_diversity(generator: np.random.Generator) -> None:
    for exponent, n in itertools.product((0, 1), (100, 1000)):
        p = special.softmax(-exponent * np.log(np.arange(1, 21)))
        for order in (0.5, 2):
            interval = mijax.diversity_interval(draw_tables(p, n, generator), order)
            truth = (p**order).sum() ** (1 / (1 - order))
            report(
                f"Hill number of order {order}, 20 of Zipf({exponent}), n = {n}",
                compute_coverage(interval, truth),
            )


def main() -> None:
    """Print the coverage of 95% intervals. Widths are compared two standard deviations or more from 0."""
    report_study(run_study())
    report_bootstrap(np.random.default_rng(2))
    report_diversity(np.random.default_rng(3))


if __name__ == "__main__":
    main()
