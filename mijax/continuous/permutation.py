"""Permutation tests of independence and of conditional independence, for any sample estimator."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from mijax.continuous.neighbors import DEFAULT_NEIGHBORS, knn_mi
from mijax.continuous.resampling import (
    EstimatorLike,
    SampleEstimator,
    draw_in_batches,
    draw_permutations,
    drop_incomplete,
    make_sample_estimator,
    map_analysis,
)
from mijax.continuous.samples import (
    attach_variable_names,
    check_not_traced,
    compute_normal_scores,
    prepare_vectors,
    standardize,
)
from mijax.core.errors import check_fraction
from mijax.core.keys import Seed, as_seed
from mijax.estimators.definitions import Estimator
from mijax.estimators.shannon import compute_mi
from mijax.inference.results import TabularResult
from mijax.nulls.monte_carlo import check_resample_count, compute_critical_value, compute_monte_carlo_pvalue

__all__ = ["SampleTest", "sample_mi_test"]

_MAX_BLOCK_SIZE = 5
_MAX_TEST_NEIGHBORS = 30
_MAX_CENTRES = 150
_KERNEL_WIDTH_FACTORS = (0.3, 0.7, 1.6, 4.0)
_RIDGE_PENALTIES = np.logspace(-9, 1, 11)
_MAX_JUMP_SEARCHES = 10
_JUMP_PENALTY = 3
_RESIDUAL_NOISE = 1e-3


class _SampleTestFields(NamedTuple):
    statistic: np.ndarray
    pvalue: np.ndarray
    log_pvalue: np.ndarray
    critical: np.ndarray
    null_mean: np.ndarray


class SampleTest(TabularResult, _SampleTestFields):
    """The result of :func:`sample_mi_test`: NumPy float64, with one value per pair in each field.

    Parameters
    ----------
    statistic
        The estimate of MI, in nats.
    pvalue, log_pvalue
        The permutation p-value and its natural logarithm.
    critical
        The critical value: a larger statistic is significant at ``alpha``.
    null_mean
        The estimator's bias under the null hypothesis.

    Examples
    --------
    >>> sample_mi_test(range(20), range(20), permutations=99).to_frame()[["pvalue"]]
       pvalue
    0    0.01
    """


def sample_mi_test(
    x: ArrayLike,
    y: ArrayLike,
    *,
    given: ArrayLike | None = None,
    vectors: bool = False,
    estimator: EstimatorLike | None = None,
    discrete_y: bool = False,
    bins: int | None = None,
    permutations: int = 999,
    alpha: float = 0.05,
    seed: Seed = 0,
) -> SampleTest:
    """Test independence, or conditional independence, by permuting ``y``.

    For time series, use :func:`lagged_mi` or :func:`transfer_entropy` instead.

    Parameters
    ----------
    x, y, vectors, discrete_y
        As in :func:`knn_mi`. Each pair is permuted among its own complete samples.
    given
        Conditioning variables, as in :func:`knn_mi`. Continuous ``x`` and ``y`` are replaced by their
        residuals from a smooth regression on ``given``, which have the same conditional MI, and ``y`` is
        permuted only among samples with similar values of ``given``.
    estimator
        ``"kde"``, ``"knn"``, ``"gaussian"``, ``"copula"``, a table estimator such as ``"plugin"``, or a
        function of two vectors, such as ``functools.partial(mijax.knn_mi, neighbors=10)``. The default is
        ``"kde"``; with ``given`` or ``vectors``, :func:`knn_mi` with ``n / 10`` neighbours, from 3 to 30.
    bins
        The number of equal-frequency bins, for a table estimator.
    permutations
        Up to 10**7. The p-value is ``(1 + permutations at least as extreme) / (1 + permutations)``.
    alpha
        The significance level of ``critical``.
    seed
        An integer, a JAX key or a NumPy generator. Every pair restarts from it, so a pair's result does not
        depend on the other pairs in the call.

    Returns
    -------
    SampleTest
        NaN for a pair with too few complete samples.

    References
    ----------
    Runge, J. (2018). Conditional independence testing based on a nearest-neighbor estimator of conditional
    mutual information. arXiv:1709.01447.

    Examples
    --------
    >>> z, x_noise, y_noise = np.random.default_rng(0).normal(size=(3, 200))
    >>> x, y = z + x_noise / 3, z**2 + y_noise / 3  # Dependent only through z.
    >>> float(sample_mi_test(x, y, permutations=99).pvalue)
    0.01
    >>> bool(sample_mi_test(x, y, given=z, permutations=99).pvalue > 0.05)
    True
    """
    check_not_traced(x, y, given, alternative="mijax.gaussian_test, or knn_mi or kde_mi for the estimate")
    tester = PermutationTester(seed, permutations, alpha)
    is_scalar = given is None and not vectors
    default_estimator: EstimatorLike = "kde" if is_scalar else "knn"
    sample_estimator = make_sample_estimator(
        default_estimator if estimator is None else estimator, bins, discrete_y
    )
    if not is_scalar:
        sample_estimator.check_vector_support(is_conditional=given is not None)

    def test_pair(*arrays: np.ndarray) -> SampleTest:
        if is_scalar:
            return tester.test_pair(
                *sample_estimator.encode_pair(arrays[0][0], arrays[1][0]), sample_estimator
            )
        first, second, condition = drop_incomplete(*arrays)
        pair_estimator = sample_estimator
        if estimator is None:
            # More neighbours raise the bias, which the permutations share, and lower the variance.
            neighbors = int(np.clip(first.shape[1] // 10, DEFAULT_NEIGHBORS, _MAX_TEST_NEIGHBORS))
            pair_estimator = sample_estimator._replace(
                function=functools.partial(knn_mi, neighbors=neighbors)
            )
        return tester.test_vectors(first, second, condition, pair_estimator.disable_clipping())

    arrays = prepare_vectors(
        x, y, given, vectors=vectors, min_samples=sample_estimator.min_samples, discrete_y=discrete_y
    )
    return attach_variable_names(map_analysis(test_pair, *arrays, core_ndim=2), x, y)


class PermutationTester:
    """Tests pairs one at a time. Each restarts from the same seed, so none depends on the others."""

    def __init__(self, seed: Seed, permutations: int, alpha: float) -> None:
        check_resample_count("permutations", permutations)
        check_fraction("alpha", alpha)
        self._seed, self._permutations, self._alpha = as_seed(seed), permutations, alpha
        # Variables without ties are binned to the same margins, so they share one null distribution.
        self._draw_table_null = functools.lru_cache(maxsize=16)(
            functools.partial(_draw_table_null, self._seed, permutations)
        )

    def test_pair(self, x: np.ndarray, y: np.ndarray, estimator: SampleEstimator) -> SampleTest:
        """Test two complete, encoded variables."""
        observed = estimator.estimate_mi(x, y)
        if np.isnan(observed):
            return _UNDEFINED_TEST
        if estimator.table_estimator:
            null = self._draw_table_null(_count_margin(x), _count_margin(y), estimator.table_estimator)
        else:
            generator = np.random.default_rng(self._seed)
            null = draw_in_batches(
                lambda count: estimator.estimate_mi(x, draw_permutations(generator, y, count)),
                self._permutations,
                len(x),
            )
        return self._make_result(observed, null)

    def test_vectors(
        self, x: np.ndarray, y: np.ndarray, given: np.ndarray, estimator: SampleEstimator
    ) -> SampleTest:
        """Test complete coordinates × samples matrices, permuting ``y`` in blocks of similar ``given``."""
        n, generator = x.shape[1], np.random.default_rng(self._seed)
        if n < estimator.min_samples or any(np.isinf(array).any() for array in (x, y, given)):
            return _UNDEFINED_TEST
        blocks = np.zeros(n, int)
        if len(given):
            values = np.concatenate([x, y])
            is_continuous = np.array([len(np.unique(row)) ** 2 > n for row in values])
            is_continuous[len(x) :] &= not estimator.discrete_y
            if is_continuous.any():
                residuals = _compute_residuals(values[is_continuous], given)
                # Independent noise masks the regression's own error if a variable is a function of given.
                noise = generator.normal(scale=_RESIDUAL_NOISE, size=residuals.shape)
                values[is_continuous] = compute_normal_scores(residuals + noise)
            x, y = np.split(values, [len(x)])
            given = compute_normal_scores(given)
            blocks = _assign_blocks(given)
        x, given = estimator.encode_values(x), estimator.encode_values(given)
        y = estimator.encode_values(y, is_discrete=estimator.discrete_y)
        observed = estimator.estimate_vector_mi(x, y, given)
        if np.isnan(observed):
            return _UNDEFINED_TEST
        order = np.argsort(blocks, kind="stable")
        x, y, given, blocks = (array[..., order] for array in (x, y, given, blocks))

        def draw_null(count: int) -> np.ndarray:
            indices = np.argsort(blocks + generator.random((count, n)) / 2, axis=1)
            return estimator.estimate_vector_mi(x, y[:, indices].swapaxes(0, 1), given)

        return self._make_result(observed, draw_in_batches(draw_null, self._permutations, y.size))

    def _make_result(self, observed: np.ndarray, null: np.ndarray) -> SampleTest:
        pvalue = compute_monte_carlo_pvalue(observed, null)
        return SampleTest(
            observed, pvalue, np.log(pvalue), compute_critical_value(null, self._alpha), null.mean()
        )


_UNDEFINED_TEST = SampleTest(*[np.array(np.nan)] * 5)


def _count_margin(codes: np.ndarray) -> tuple[int, ...]:
    counts = np.sort(np.bincount(codes.astype(int)))
    return tuple(counts[counts > 0].tolist())


def _draw_table_null(
    seed: int, draw_count: int, rows: tuple[int, ...], columns: tuple[int, ...], estimator: Estimator
) -> np.ndarray:
    """Estimate MI on random tables with these margins. SciPy's sampler needs no compilation per shape."""
    from scipy.stats import random_table

    if min(len(rows), len(columns)) == 1:
        return np.zeros(draw_count)
    distribution = random_table(rows, columns, seed=np.random.default_rng(seed))
    # If one variable's values are all distinct, every permutation gives the same estimate.
    distinct_count = 1 if min(max(rows), max(columns)) == 1 else draw_count
    null = draw_in_batches(
        lambda count: compute_mi(distribution.rvs(count).astype(float), estimator),
        distinct_count,
        len(rows) * len(columns),
    )
    return np.broadcast_to(null, draw_count)


def _assign_blocks(given: np.ndarray) -> np.ndarray:
    """Return a block index per sample, by recursive median splits that never separate equal values."""
    blocks, block_count, pending = np.empty(given.shape[1], int), 0, [np.arange(given.shape[1])]
    while pending:
        indices = pending.pop()
        values = given[:, indices]
        values = values[np.ptp(values, axis=1).argmax()]
        is_small_and_untied = len(indices) <= _MAX_BLOCK_SIZE and len(set(values)) == len(values)
        if is_small_and_untied or values.min() == values.max():
            blocks[indices], block_count = block_count, block_count + 1
            continue
        median = np.median(values)
        is_lower = min(values < median, values <= median, key=lambda mask: abs(mask.mean() - 0.5))
        pending += [indices[is_lower], indices[~is_lower]]
    return blocks


class _RidgeFit(NamedTuple):
    """A regression whose hat matrix is ``components.T @ diag(shrinkage) @ components``, after centring."""

    leave_one_out_error: float
    residuals: np.ndarray
    components: np.ndarray
    shrinkage: np.ndarray


def _compute_residuals(values: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Return the residuals of each row from a regression on ``given``, with smooth terms and jumps.

    Subtracting a function of ``given`` leaves the conditional MI unchanged. It removes the steep trend that
    would otherwise remain within a block, and make a local permutation test reject too often. Leave-one-out
    error selects the basis, the penalty, and whether the values or their normal scores are fitted.
    """
    targets = standardize(np.stack([values, compute_normal_scores(values)], 1)).scores
    orders, jumps = np.argsort(given, kind="stable"), np.empty((0, values.shape[1]))
    for _ in range(_MAX_JUMP_SEARCHES):
        fits: list[_RidgeFit | None] = [None] * len(values)
        for features in _generate_features(given, jumps):
            for row, fit in enumerate(_fit_ridge(features, targets)):
                fits[row] = min(fit, fits[row] or fit, key=lambda candidate: candidate.leave_one_out_error)
        new_jumps = [jump for fit in fits if fit and (jump := _find_jump(fit, given, orders)) is not None]
        if not new_jumps:
            break
        jumps = np.unique(np.vstack([jumps, *new_jumps]), axis=0)
    return np.stack([fit.residuals for fit in fits if fit])


def _generate_features(given: np.ndarray, jumps: np.ndarray) -> Iterator[np.ndarray]:
    """Yield centred features × samples matrices: coordinates, jumps, and Gaussian kernels of one width."""
    from scipy.spatial.distance import cdist

    n = given.shape[1]
    centres = np.lexsort(given)[np.linspace(0, n - 1, min(n // 2, _MAX_CENTRES)).round().astype(int)]
    for coordinates in standardize(given).scores, standardize(compute_normal_scores(given)).scores:
        distances = cdist(coordinates[:, centres].T, coordinates.T)
        width = np.quantile(distances[distances > 0], 0.1) if distances.any() else 1.0
        for factor in _KERNEL_WIDTH_FACTORS:
            kernels = np.exp(-np.minimum((distances / (factor * width)) ** 2 / 2, 50))
            # A large scale leaves the jumps almost unpenalised.
            features = np.concatenate([coordinates, kernels, 30 * jumps])
            yield features - features.mean(1, keepdims=True)


def _fit_ridge(features: np.ndarray, targets: np.ndarray) -> Iterator[_RidgeFit]:
    """For each variable in ``targets`` (variables, forms, samples), yield the best form and penalty's fit."""
    n = features.shape[1]
    eigenvalues, eigenvectors = np.linalg.eigh(features @ features.T)
    components = eigenvectors.T @ features
    shrinkages = 1 / (eigenvalues.clip(0) + n * _RIDGE_PENALTIES[:, None])
    residual_leverages = np.maximum(1 - 1 / n - shrinkages @ components**2, 1e-6)
    for forms in targets:
        residuals = forms[:, None] - (shrinkages * (forms @ components.T)[:, None]) @ components
        errors = ((residuals / residual_leverages) ** 2).mean(-1)
        form, penalty = np.unravel_index(errors.argmin(), errors.shape)
        yield _RidgeFit(errors[form, penalty], residuals[form, penalty], components, shrinkages[penalty])


def _find_jump(fit: _RidgeFit, given: np.ndarray, orders: np.ndarray) -> np.ndarray | None:
    """Return the indicator ``given[i] <= t`` that most reduces the residuals, if it is significant."""
    n = given.shape[1]
    sizes, best_jump = np.arange(1, n), None
    best_gain = _JUMP_PENALTY * np.log(given.size) * max((fit.residuals**2).mean(), 1e-12)
    for values, order in zip(given, orders, strict=True):
        explained = fit.shrinkage @ fit.components[:, order[:-1]].cumsum(1) ** 2
        gains = fit.residuals[order[:-1]].cumsum() ** 2 / np.maximum(
            sizes * (1 - sizes / n) - explained, 0.01
        )
        gains[np.diff(values[order]) == 0] = 0
        if gains.max() > best_gain:
            best_gain, best_jump = gains.max(), values <= values[order[gains.argmax()]]
    return best_jump
