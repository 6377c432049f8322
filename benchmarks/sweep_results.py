"""The manual's simulation results: size and power of six tests, and bias of four entropy estimators."""

import numpy as np
import pandas as pd
from matplotlib import pyplot
from scipy import stats

import mijax
from benchmarks.harness import IMAGES, report
from mijax.estimators.definitions import ESTIMATORS

REPORTED_SIZES = [100, 600, 1500, 3800, 9500, 15_000]
CATEGORIES = np.array([0.4, 0.3, 0.15, 0.1, 0.05])


def print_rates(title: str, rates: pd.DataFrame, value: str) -> None:
    table = rates[rates["n"].isin(REPORTED_SIZES)].pivot(index="test", columns="n", values=value)
    print(f"{title}\n{table.round(3)}", flush=True)


def report_size_and_power() -> None:
    rates = mijax.thesis_study(calibrated_sizes=12)
    figure, axes = pyplot.subplots(2, figsize=(7, 7), layout="constrained")
    for ax, name in zip(axes, ("size", "power"), strict=True):
        part = rates[rates["distribution"] == name]
        print_rates(name, part, "rejection_rate")
        mijax.plot.plot_sweep(part, reference=0.05, ax=ax).set(ylabel=name)
    axes[1].get_legend().remove()
    figure.savefig(IMAGES / "simulation-tests.png", dpi=100)
    sizes = rates.query("distribution == 'size' and test == 'calibrated'")["rejection_rate"]
    report("smallest size of the calibrated test", sizes.min(), at_least=0.04)
    report("largest size of the calibrated test", sizes.max(), at_most=0.055)


def report_adjusted_power() -> None:
    triangle = mijax.thesis_distributions()["power"]
    adjusted = mijax.sweep(triangle, REPORTED_SIZES, replicates=50_000, size_adjusted=True)
    print_rates("size-adjusted power", adjusted, "adjusted_power")


def compute_exact_bias(estimator: str, n: int) -> float:
    """Each estimator is a sum over categories, and each category's count is binomial."""
    counts = np.arange(n + 1.0)
    phi = ESTIMATORS[estimator].phi(counts)
    mean = (phi[-1] - (stats.binom.pmf(counts, n, CATEGORIES[:, None]) @ phi).sum()) / n
    return mean - stats.entropy(CATEGORIES)


def report_entropy_bias() -> None:
    sizes = np.arange(10, 321)
    errors = mijax.sweep_estimators(
        CATEGORIES, [10, 20, 40, 80, 160, 320], quantity="entropy", replicates=1_000_000, level=None
    )
    errors["exact"] = [compute_exact_bias(row.estimator, row.n) for row in errors.itertuples()]
    print(errors.pivot(index="estimator", columns="n", values="exact").to_string(float_format="%.1e"))
    max_error = ((errors["bias"] - errors["exact"]).abs() / errors["standard_error"]).max()
    report("simulated bias, largest difference from the exact one", max_error, "s.e.", at_most=3.5)

    figure, ax = pyplot.subplots(figsize=(6.4, 4), layout="constrained")
    for name, rows in errors.groupby("estimator", sort=False):
        (line,) = ax.loglog(sizes, [abs(compute_exact_bias(name, n)) for n in sizes], label=name)
        resolved = rows[rows["exact"].abs() > 3 * rows["standard_error"]]
        ax.plot(resolved["n"], resolved["bias"].abs(), "o", color=line.get_color())
    ax.set(xlabel="sample size", ylabel="absolute bias (nats)", ylim=(1e-8, 1))
    ax.legend(frameon=False)
    figure.savefig(IMAGES / "simulation-bias.png", dpi=100)


def main() -> None:
    report_entropy_bias()
    report_size_and_power()
    report_adjusted_power()


if __name__ == "__main__":
    main()
