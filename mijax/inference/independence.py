"""Tests of independence, and of independence within strata, for stacks of count tables."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mijax.core.arrays import AnyArray, get_array_namespace, is_traced
from mijax.core.batching import CPU_CHUNK_CELLS
from mijax.core.counts import (
    convert_to_jax_counts,
    evaluate,
    evaluate_float64,
    mark_valid_tables,
    put_counts_on_device,
    validate_counts,
)
from mijax.core.errors import InputError, check_choice, check_integer
from mijax.core.execution import map_chunks
from mijax.core.keys import Seed, as_key
from mijax.estimators.shannon import count_occupied_dof
from mijax.estimators.statistics import StatisticName, TableStatistic, resolve_statistic
from mijax.inference.resampling import compute_permutation_pvalues
from mijax.inference.results import Statistic, TestResult, extract_labels, make_result
from mijax.nulls.calibrated import compute_log_pvalues
from mijax.nulls.distribution import ShiftedGamma
from mijax.nulls.margins import canonicalize_margins, sum_margins
from mijax.nulls.moments import MarginStack, detect_repeated_totals, find_gamma_range, fit_conservative_gamma
from mijax.nulls.monte_carlo import check_resample_count
from mijax.nulls.strata import compute_stratified_log_pvalues
from mijax.nulls.tails import call_host, chi2_logsf, compute_per_item, map_shards

__all__ = ["conditional_independence_test", "independence_statistic", "independence_test"]

IndependenceMethod = Literal["calibrated", "asymptotic", "permutation"]

# Above this total, float64 log factorials do not resolve the probability of a table.
_MAX_TOTAL = 10**12
# The host calibrates a smaller traced stack in less time than XLA needs to compile the gamma fit.
_MIN_DEVICE_CELLS = 1 << 15
# In float32 the device keeps a p-value's relative error near 1e-4 up to these limits.
_MAX_FLOAT32_TOTAL = 1 << 16
_MAX_FLOAT32_DOF = 250


def independence_statistic(
    counts: ArrayLike, *, statistic: StatisticName = "g", dof: int | None = None
) -> Statistic:
    """Compute a statistic of independence for each table, without its p-value; works under jit and vmap.

    Parameters
    ----------
    counts
        Integer counts of shape ``(..., rows, columns)``.
    statistic
        ``"g"`` is ``2 n MI`` with the plug-in estimate (Zhang 2019, Proposition 2), ``"zhang"`` is
        ``2 n MI_z + dof`` (Theorem 2), and ``"pearson"`` is ``sum((O - E)**2 / E)``.
    dof
        Degrees of freedom. The default counts the non-empty rows and columns of each table.

    Returns
    -------
    Statistic
        ``statistic`` and ``dof`` as JAX arrays of shape ``(...)``; NaN for an empty table.

    References
    ----------
    Zhang, J. (2019). Non-parametric estimation of information-theoretic quantities in entropic
    perspective. Doctoral thesis, University of North Carolina at Charlotte.

    Examples
    --------
    >>> independence_statistic([[6, 0, 2], [2, 0, 6]], statistic="pearson")
    Statistic(statistic=4, dof=1)
    """
    check_dof(dof)
    counts, labels = extract_labels(counts, 2)
    options: dict[str, Any] = {"statistic": resolve_statistic(statistic), "dof": dof}
    return evaluate(compute_statistic, counts, axes=2, integers=True, **options).with_labels(labels)


def independence_test(
    counts: ArrayLike,
    *,
    statistic: StatisticName = "g",
    method: IndependenceMethod = "calibrated",
    dof: int | None = None,
    key: Seed | None = None,
    permutations: int = 9999,
) -> TestResult:
    """Test each table for independence of its rows and columns; works under jit and vmap.

    Parameters
    ----------
    counts
        Integer counts of shape ``(..., rows, columns)``. Empty rows and columns are ignored.
    statistic
        ``"g"``, ``"zhang"`` or ``"pearson"``, as in :func:`independence_statistic`.
    method
        ``"calibrated"`` computes the permutation p-value ``P(S >= s | margins)`` deterministically.
        ``"asymptotic"`` is the chi-square tail (Zhang 2019, Proposition 2 and Theorem 2), which rejects
        far too often in sparse tables. ``"permutation"`` draws random tables with the observed margins.
    dof
        Degrees of freedom, by default from the non-empty rows and columns. Only the asymptotic p-value
        depends on them.
    key
        A JAX key, an integer or a NumPy generator; required by ``method="permutation"``.
    permutations
        The number of random tables, at most 10,000,000.

    Returns
    -------
    TestResult
        ``statistic``, ``pvalue``, ``log_pvalue`` and ``dof``, each of shape ``(...)``. A table with one
        non-empty row or column has p = 1. An empty table gives NaN, as does an invalid one under jit.

    References
    ----------
    Zhang, J. (2019). Non-parametric estimation of information-theoretic quantities in entropic
    perspective. Doctoral thesis, University of North Carolina at Charlotte.

    Examples
    --------
    >>> round(float(independence_test([[998, 1], [0, 1]]).pvalue), 6)
    0.002
    >>> round(float(independence_test([[998, 1], [0, 1]], method="asymptotic").pvalue), 4)
    0.0003
    """
    return _run_test(counts, 2, resolve_statistic(statistic), method, dof, key, permutations)


def conditional_independence_test(
    counts: ArrayLike,
    *,
    statistic: StatisticName = "g",
    method: IndependenceMethod = "calibrated",
    dof: int | None = None,
    key: Seed | None = None,
    permutations: int = 9999,
) -> TestResult:
    """Test for independence within every stratum; works under jit and vmap.

    The statistic and its degrees of freedom are sums over strata; G is ``2 n I(X; Y | Z)``. The calibrated
    p-value is that of permuting samples within strata.

    Parameters
    ----------
    counts
        Integer counts of shape ``(..., strata, rows, columns)``. A stratum with fewer than two non-empty
        rows or columns contributes nothing.
    statistic, method, dof, key, permutations
        As in :func:`independence_test`.

    Returns
    -------
    TestResult
        ``statistic``, ``pvalue``, ``log_pvalue`` and ``dof``, each of shape ``(...)``.

    Examples
    --------
    >>> batches = [[[81, 9], [9, 1]], [[1, 9], [9, 81]]]
    >>> round(float(conditional_independence_test(batches).pvalue), 6)
    1.0
    """
    return _run_test(counts, 3, resolve_statistic(statistic), method, dof, key, permutations)


def check_dof(dof: int | None) -> None:
    """Raise ``InputError`` unless ``dof`` is None or a positive integer."""
    if dof is not None:
        check_integer("dof", dof)


def compute_statistic(
    counts: AnyArray, statistic: StatisticName | TableStatistic = "g", dof: int | None = None
) -> Statistic:
    """Return the statistic of unchecked floating-point tables."""
    degrees = count_occupied_dof(counts).astype(counts.dtype)
    if dof is not None:
        degrees = get_array_namespace(counts).full_like(degrees, dof)
    return Statistic(resolve_statistic(statistic).compute_independence(counts, degrees), degrees)


def _compute_stratified_statistic(counts: AnyArray, statistic: TableStatistic) -> Statistic:
    return Statistic(*(field.sum(-1) for field in compute_statistic(counts, statistic)))


# The statistic and its calibration for each number of table axes.
_FORMULAS: dict[int, Callable[..., Statistic]] = {2: compute_statistic, 3: _compute_stratified_statistic}
_CALIBRATIONS = {2: compute_log_pvalues, 3: compute_stratified_log_pvalues}


def _run_test(
    counts: Any,
    axes: int,
    statistic: TableStatistic,
    method: IndependenceMethod,
    dof: int | None,
    key: Seed | None,
    permutations: int,
) -> TestResult:
    check_dof(dof)
    check_choice("method", method, get_args(IndependenceMethod))
    check_resample_count("permutations", permutations)
    random_key = as_key(key) if method == "permutation" else None  # type: ignore[arg-type]
    if random_key is None and key is not None:
        raise InputError(f'method="{method}" is deterministic. Omit key=, or pass method="permutation".')

    counts, labels = extract_labels(counts, axes)
    if is_traced(random_key) and not is_traced(counts):
        counts = put_counts_on_device(validate_counts(counts, axes=axes, integers=True))
    is_eager = not is_traced(counts, random_key)
    run_formula = evaluate_float64 if is_eager else evaluate
    values, occupied_dof = run_formula(_FORMULAS[axes], counts, axes=axes, integers=True, statistic=statistic)
    degrees = occupied_dof if dof is None else 0 * occupied_dof + dof
    reported = values + (statistic.get_dof_offset(degrees) - statistic.get_dof_offset(occupied_dof))
    if method == "asymptotic":
        return make_result(reported, chi2_logsf(reported, degrees), degrees).with_labels(labels)

    tables: AnyArray = (
        validate_counts(counts, axes=axes, integers=True)
        if is_eager
        else convert_to_jax_counts(counts, axes=axes)
    )
    if random_key is not None:
        strata = tables if axes == 3 else tables[..., None, :, :]
        pvalues = compute_permutation_pvalues(random_key, strata, values, statistic, permutations)
        result = make_result(reported, get_array_namespace(pvalues).log(pvalues), degrees)
        return result._replace(pvalue=pvalues[()]).with_labels(labels)
    if is_eager:
        log_pvalues: AnyArray = _calibrate(tables, values, axes, statistic)
    else:
        log_pvalues = compute_calibrated_log_pvalue(tables, statistic=statistic, axes=axes)
    return make_result(reported, log_pvalues, degrees).with_labels(labels)


def _calibrate(tables: np.ndarray, values: np.ndarray, axes: int, statistic: TableStatistic) -> np.ndarray:
    message = f'Calibration needs totals of at most {_MAX_TOTAL:,}. Use method="asymptotic".'
    if tables.dtype.itemsize > 2 and float(tables.max(initial=0)) > _MAX_TOTAL:
        raise InputError(message)
    rows, columns = sum_margins(tables)
    if np.einsum("...r->...", rows).max(initial=0) > _MAX_TOTAL:
        raise InputError(message)
    return _CALIBRATIONS[axes](rows, columns, values, statistic)


def compute_calibrated_log_pvalue(
    tables: jax.Array,
    *,
    statistic: StatisticName | TableStatistic = "g",
    min_pvalue: float = 0,
    axes: int = 2,
) -> jax.Array:
    """Return the calibrated log p-values of traced tables; NaN where an eager call would raise.

    The gamma approximation runs on the device, and the tables outside its range go to the host. A p-value
    below ``min_pvalue`` may be replaced by another value below ``min_pvalue``, which avoids the host.
    """
    options: dict[str, Any] = {"axes": axes, "statistic": resolve_statistic(statistic)}
    calibrate_on_host = functools.partial(call_host, functools.partial(_calibrate_selected, **options))

    def calibrate_shard(stack: jax.Array) -> jax.Array:
        if axes == 3 or stack.size < _MIN_DEVICE_CELLS:
            return calibrate_on_host(stack, jnp.ones(len(stack), bool))
        fit = evaluate(_fit_gamma_to_tables, stack, integers=True, **options)
        log_pvalues = fit.gamma.logsf(jnp.where(fit.max_neg_log_pvalue > 0, fit.statistic, np.nan))
        is_final = (log_pvalues >= -fit.max_neg_log_pvalue) | (jnp.exp(-fit.max_neg_log_pvalue) < min_pvalue)
        needs_host = ~is_final & ~jnp.isnan(fit.statistic)

        def complete_on_host() -> jax.Array:
            return jnp.where(needs_host, calibrate_on_host(stack, needs_host), log_pvalues)

        return jax.lax.cond(needs_host.any(), complete_on_host, lambda: log_pvalues)

    return map_shards(calibrate_shard, tables, batch_ndim=tables.ndim - axes)


class _GammaFit(NamedTuple):
    statistic: jax.Array
    gamma: ShiftedGamma
    max_neg_log_pvalue: jax.Array


def _fit_gamma_to_tables(tables: jax.Array, statistic: TableStatistic) -> _GammaFit:
    rows, columns = tables.sum(-1), tables.sum(-2)
    margins = MarginStack.from_totals(rows, columns)
    has_repeated_totals = detect_repeated_totals(canonicalize_margins(rows, columns)[1])
    gamma_range = find_gamma_range(margins, has_repeated_totals, statistic)
    is_supported = (margins.dof > 0) & (margins.total <= float(_MAX_TOTAL))
    if tables.dtype != np.float64:
        is_supported &= (margins.total <= _MAX_FLOAT32_TOTAL) & (margins.dof <= _MAX_FLOAT32_DOF)
    values = statistic.compute_independence(tables, margins.dof)
    gamma = fit_conservative_gamma(margins, gamma_range, statistic)
    is_supported &= jnp.isfinite(gamma.mean)  # Its weights can overflow if one level dominates.
    return _GammaFit(values, gamma, jnp.where(is_supported, gamma_range.max_neg_log_pvalue, 0))


def _calibrate_selected(
    tables: np.ndarray, mask: np.ndarray, axes: int, statistic: TableStatistic
) -> np.ndarray:
    """Calibrate the valid tables in ``mask``, with statistics recomputed in float64; others give NaN."""

    def compute_values(chunk: slice) -> np.ndarray:
        return _FORMULAS[axes](selected[chunk].astype(float), statistic).statistic

    indices = np.flatnonzero(mask)
    indices = indices[mark_valid_tables(tables[indices].astype(float), axes=axes, integers=True)]
    log_pvalues, selected = np.full(len(tables), np.nan), tables[indices]
    if len(indices):
        chunk_size = max(CPU_CHUNK_CELLS // math.prod(tables.shape[1:]), 1)
        values = np.concatenate(map_chunks(compute_values, len(indices), chunk_size))
        calibrate = functools.partial(_calibrate, axes=axes, statistic=statistic)
        log_pvalues[indices] = compute_per_item(calibrate, selected, values)
    return log_pvalues
