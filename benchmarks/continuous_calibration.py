"""Sizes of the tests, coverage of the intervals and bias of the estimators for samples, by simulation."""

import functools

import numpy as np

import mijax
from benchmarks.continuous_models import (
    CONFOUNDERS,
    draw_autoregressive,
    draw_correlated,
    draw_coupled_series,
    make_normal_model,
    make_shared_parameter_model,
)
from benchmarks.harness import report

ALPHA = 0.05
CORRELATIONS = (0.0, 0.6, 0.9)


def report_size(label: str, pvalues: object, *, valid: bool = True) -> None:
    """Report the rejection rate; a valid test may exceed ``ALPHA`` by three Monte Carlo standard errors."""
    rejected = np.asarray(pvalues) <= ALPHA
    limit = round(ALPHA + 3 * np.sqrt(ALPHA * (1 - ALPHA) / rejected.size), 3)
    report(f"size: {label} ({rejected.size:,})", rejected.mean(), at_most=limit if valid else None)


def report_formula_sizes(generator: np.random.Generator) -> None:
    x, y = generator.normal(size=(2, 10, 20_000))
    vectors = [(generator.normal(size=(25, 3)), generator.normal(size=(25, 4))) for _ in range(4000)]
    for method in ("calibrated", "asymptotic"):
        test, valid = functools.partial(mijax.gaussian_test, method=method), method == "calibrated"
        report_size(f"Gaussian, {method}, n = 10", test(x, y).pvalue, valid=valid)
        pvalues = [test(*pair, vectors=True).pvalue for pair in vectors]
        report_size(f"Gaussian, {method}, 3 and 4 coordinates, n = 25", pvalues, valid=valid)
    x, y = generator.standard_cauchy(size=(2, 30, 20_000))
    report_size("copula, Cauchy samples, n = 30", mijax.gaussian_test(x, y, copula=True).pvalue)
    for n, rate in ((200, 0.3), (100, 0.05)):
        x, y = generator.normal(size=(n, 10_000)), generator.random((n, 10_000)) < rate
        for link in ("logit", "probit", "cloglog"):
            pvalues = mijax.bernoulli_test(x, y, link=link).pvalue
            report_size(f"{link}, n = {n}, success rate {rate}", pvalues, valid=n * rate >= 10)


def report_model_calibration(generator: np.random.Generator, replicates: int) -> None:
    normal = make_normal_model()
    for name, model, start in (
        ("normal", normal, np.zeros(5)),
        ("weight 1/2", make_shared_parameter_model(), 0.1),
    ):
        fits = [
            mijax.fit_model(model, *draw_correlated(generator, 0, 200), start=start)
            for _ in range(replicates)
        ]
        report_size(f"Theorem 3.1, {name}, n = 200", [fit.test.pvalue for fit in fits])
        report_size(f"Theorem 3.2, {name}, n = 200", [fit.likelihood_ratio_test.pvalue for fit in fits])
    fits = [
        mijax.fit_model(normal, *draw_correlated(generator, 0.6, 200), start=np.zeros(5))
        for _ in range(replicates)
    ]
    covered = [fit.low <= -np.log(0.8) <= fit.high for fit in fits]
    report("coverage: Theorem 3.1, rho = 0.6, n = 200", np.mean(covered))


def report_permutation_sizes(generator: np.random.Generator, replicates: int) -> None:
    for estimator in ("kde", "knn"):
        for discrete_y in (False, True):
            x, y = generator.normal(size=(2, replicates, 60)).round(1)
            test = functools.partial(
                mijax.sample_mi_test, estimator=estimator, discrete_y=discrete_y, permutations=19
            )
            pairs = enumerate(zip(x, y > 0.5 if discrete_y else y, strict=True))
            pvalues = [test(*pair, seed=seed).pvalue for seed, pair in pairs]
            report_size(f"permutations, {estimator}, discrete_y={discrete_y}, tied, n = 60", pvalues)
    ranking = mijax.rank_variables(generator.poisson(2, (200, 2 * replicates)), generator.normal(size=200))
    report_size("rank_variables, counts, n = 200", ranking["pvalue"])


def report_lag_sizes(generator: np.random.Generator, replicates: int) -> None:
    cases = [(0.0, None), (0.9, "shuffle"), (0.9, "shift"), *((phi, "segments") for phi in (0.5, 0.9, 0.98))]
    for phi, method in cases:
        results = [
            mijax.lagged_mi(
                *(draw_autoregressive(generator, phi, 300) for _ in range(2 if method else 1)),
                lags=3,
                method=method,
                permutations=39,
                seed=seed,
            )
            for seed in range(replicates)
        ]
        name = f"two AR(1), phi = {phi}, {method}" if method else "white noise"
        valid = method != "shuffle"
        report_size(f"{name}, one lag", [result.pvalue[2] for result in results], valid=valid)
        report_size(f"{name}, any lag", [result.simultaneous_pvalue.min() for result in results], valid=valid)


def report_conditional_sizes(generator: np.random.Generator, replicates: int) -> None:
    for name, confound in CONFOUNDERS.items():
        samples = enumerate(generator.normal(size=(replicates, 3, 200)))
        pvalues = [
            mijax.sample_mi_test(*confound(*draws), given=draws[0], permutations=19, seed=seed).pvalue
            for seed, draws in samples
        ]
        report_size(f"conditional test, {name}, n = 200", pvalues)


def report_transfer_entropy(generator: np.random.Generator, replicates: int) -> None:
    for name, coupling, direction in (("uncoupled", 0, 1), ("coupled", 0.5, 1), ("reverse", 0.5, -1)):
        series = (draw_coupled_series(generator, coupling, 300, 0.8)[::direction] for _ in range(replicates))
        pvalues = [mijax.transfer_entropy(*pair, permutations=19, seed=generator).pvalue for pair in series]
        if name == "coupled":
            report("power: transfer entropy, coupling 0.5, n = 300", np.mean(np.array(pvalues) <= ALPHA))
        else:
            report_size(f"transfer entropy, {name}, n = 300", pvalues)


def report_default_coverage(generator: np.random.Generator, replicates: int) -> None:
    """The margins are log-normal, but any monotone transform gives the same intervals."""
    for rho, n in [*((rho, 200) for rho in CORRELATIONS), (0.8, 300)]:
        interval = mijax.sample_mi_interval(
            *np.exp(draw_correlated(generator, rho, (n, replicates))), resamples=40
        )
        expected = -np.log1p(-(rho**2)) / 2
        covered = (interval.low <= expected) & (expected <= interval.high)
        label = f"knn, rho = {rho}, n = {n} (bias {interval.estimate.mean() - expected:.3f})"
        report(f"coverage: {label}", covered.mean())


def report_accuracy(generator: np.random.Generator, replicates: int) -> None:
    for rho in CORRELATIONS:
        expected = -np.log1p(-(rho**2)) / 2
        for n in (200, 2000):
            x, y = draw_correlated(generator, rho, (n, replicates // 5))
            for estimator in (mijax.gaussian_mi, mijax.kde_mi, mijax.knn_mi):
                values = np.asarray(estimator(x, y))
                label = f"{estimator.__name__}, rho = {rho}, n = {n} (deviation {values.std():.3f})"
                report(f"bias: {label}", values.mean() - expected, "nats")
        intervals = {
            "Gaussian": mijax.gaussian_interval(*draw_correlated(generator, rho, (200, 10 * replicates)))
        }
        x, y = draw_correlated(generator, rho, (200, replicates // 5))
        for method in ("jackknife", "bootstrap"):
            intervals[f"kde {method}"] = mijax.sample_mi_interval(
                x, y, estimator="kde", method=method, resamples=40
            )
        for name, interval in intervals.items():
            ratio = interval.standard_error.mean() / interval.estimate.std()
            covered = (interval.low <= expected) & (expected <= interval.high)
            report(f"coverage: {name}, rho = {rho}, n = 200 (error / spread {ratio:.2f})", covered.mean())


def main(replicates: int = 1000) -> None:
    report_formula_sizes(np.random.default_rng(0))
    report_model_calibration(np.random.default_rng(1), replicates)
    report_permutation_sizes(np.random.default_rng(2), replicates)
    report_lag_sizes(np.random.default_rng(3), replicates)
    report_accuracy(np.random.default_rng(4), replicates)
    report_conditional_sizes(np.random.default_rng(5), replicates * 3 // 10)
    report_transfer_entropy(np.random.default_rng(6), replicates * 3 // 10)
    report_default_coverage(np.random.default_rng(7), replicates // 5)


if __name__ == "__main__":
    main()
