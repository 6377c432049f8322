"""Time the estimators for samples beside loops over statsmodels, SciPy and scikit-learn; measure memory."""

import functools
from collections.abc import Callable

import numpy as np
import statsmodels.api as sm
from scipy import special, stats
from sklearn.feature_selection import mutual_info_classif, mutual_info_regression

import mijax
from benchmarks.continuous_models import draw_correlated
from benchmarks.harness import best_time, report, run_python

SAMPLES = VARIABLES = 1000
LAGS, PERMUTATIONS = 50, 200
GRID = 64
LINKS = {
    "logit": sm.families.links.Logit,
    "probit": sm.families.links.Probit,
    "cloglog": sm.families.links.CLogLog,
}
LARGE_SAMPLE = """
import jax, mijax, numpy as np
from benchmarks.continuous_models import make_normal_model, draw_correlated
x, y = draw_correlated(np.random.default_rng(0), 0.6, 100_000)
for estimate, response in [(mijax.gaussian_mi, y), (mijax.kde_mi, y), (mijax.knn_mi, y),
                           (mijax.bernoulli_mi, y > 0)]:
    jax.block_until_ready([estimate(x, response), jax.jit(estimate)(x, response)])
mijax.knn_mi(x.round(1), y > 0, discrete_y=True)
mijax.fit_model(make_normal_model(), x, y, start=np.zeros(5))
mijax.lagged_mi(x, lags=3, permutations=99)
"""


def compute_scipy_kde_mi(x: np.ndarray, y: np.ndarray) -> float:
    """Equation (3.21) from ``gaussian_kde``, on as many nodes as :func:`mijax.kde_mi` uses."""
    nodes = np.meshgrid(*(np.linspace(v.min() - v.std(), v.max() + v.std(), GRID) for v in (x, y)))
    density = stats.gaussian_kde([x, y])(np.reshape(nodes, (2, -1))).reshape(GRID, GRID)
    p = density / density.sum()
    return sum(special.entr(p.sum(axis)).sum() for axis in (0, 1)) - special.entr(p).sum()


def time_per_column(function: Callable[[np.ndarray], object], columns: np.ndarray) -> float:
    """Return the seconds per column of a loop over ``function``."""
    return best_time(lambda: [function(column) for column in columns.T], 2) / columns.shape[1]


def report_speedup(label: str, call: Callable[[], object], peer_seconds: float, target: float) -> None:
    ours = best_time(call, 3 if peer_seconds < 100 else 1)
    report(f"{label} ({ours * 1e3:,.1f} ms)", peer_seconds / ours, "x", at_least=target)


def main() -> None:
    """The slow loops are timed on 100 or 10 variables, and scaled up."""
    generator = np.random.default_rng(0)
    y = generator.normal(size=SAMPLES)
    x, labels = 0.5 * y[:, None] + generator.normal(size=(SAMPLES, VARIABLES)), y > 0.5

    column_seconds = time_per_column(lambda v: sm.OLS(y, sm.add_constant(v)).fit().rsquared, x[:, :100])
    report_speedup(
        "1,000 Gaussian estimates, against OLS",
        lambda: mijax.gaussian_mi(x, y),
        column_seconds * VARIABLES,
        10,
    )
    for name, link in LINKS.items():
        model = functools.partial(sm.GLM, labels, family=sm.families.Binomial(link()))
        column_seconds = time_per_column(
            lambda v, model=model: model(sm.add_constant(v)).fit().deviance, x[:, :100]
        )
        fit = functools.partial(mijax.bernoulli_mi, x, labels, link=name)
        report_speedup(f"1,000 {name} models, against GLM", fit, column_seconds * VARIABLES, 10)

    column_seconds = time_per_column(lambda v: compute_scipy_kde_mi(v, y), x[:, :10])
    report_speedup(
        "1,000 kernel estimates, against gaussian_kde",
        lambda: mijax.kde_mi(x, y),
        column_seconds * VARIABLES,
        10,
    )
    lagged = functools.partial(mijax.lagged_mi, y, lags=LAGS, permutations=PERMUTATIONS, estimator="kde")
    report_speedup(
        "50 lags × 200 permutations, against gaussian_kde",
        lagged,
        column_seconds * LAGS * (PERMUTATIONS + 1),
        10,
    )

    for peer, response in ((mutual_info_regression, y), (mutual_info_classif, labels)):
        for columns in (x[:, :1], x[:, :100]):
            ours = functools.partial(mijax.knn_mi, columns, response, discrete_y=response is labels)
            theirs = best_time(functools.partial(peer, columns, response))
            report_speedup(
                f"neighbours, {columns.shape[1]} variables, against {peer.__name__}", ours, theirs, 2
            )

    large = draw_correlated(generator, 0.6, 100_000)
    cost = best_time(lambda: mijax.sample_mi_interval(*large), 1) / best_time(lambda: mijax.knn_mi(*large))
    # Half-sample resampling throughout would cost 122 estimates.
    report("sample_mi_interval at n = 100,000, in calls of knn_mi", cost, at_most=24)

    usage = run_python(["-c", LARGE_SAMPLE])
    report("every estimator at n = 100,000, eager and under jit", usage.gigabytes, "GB", at_most=2)


if __name__ == "__main__":
    main()
