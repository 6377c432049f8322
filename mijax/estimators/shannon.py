"""Shannon entropy of count tables, and the measures that are sums of entropies."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np
from jax.typing import ArrayLike

from mijax.core.arrays import (
    AnyArray,
    deviance,
    get_array_namespace,
    get_nats_per_unit,
    is_sparse,
    merge_trailing_axes,
    safe_divide,
    safe_log,
)
from mijax.core.batching import (
    MIN_VECTORIZED_LENGTH,
    Tables,
    arrange_table_axes,
    attach_margins,
    flatten_cells,
)
from mijax.core.counts import PLUGIN_REMEDY, Formula, evaluate
from mijax.core.errors import InputError, check_choice, check_integer
from mijax.estimators.definitions import (
    ESTIMATORS,
    AnyEstimator,
    Estimator,
    EstimatorName,
    Smoother,
    resolve_any_estimator,
)

if TYPE_CHECKING:  # Slow to import, and the scan command needs this module.
    from jaxtyping import Array, Float

__all__ = [
    "conditional_entropy",
    "conditional_mutual_information",
    "entropy",
    "interaction_information",
    "mutual_information",
    "total_correlation",
]

#: A measure as a sum of entropies: the coefficient of each margin, keyed by the table axes that it keeps.
type EntropyTerms = dict[tuple[int, ...], int]

_MAX_VARIABLES = 32


def entropy(
    counts: ArrayLike, *, estimator: EstimatorName | AnyEstimator = "zhang", base: float | None = None
) -> Float[Array, "*batch"]:
    """Estimate the entropy ``-sum p log p`` of each vector of counts.

    Parameters
    ----------
    counts
        Shape ``(..., categories)``: an array, a data frame or a SciPy sparse array. Zero padding is ignored,
        except that NSB, shrinkage and the priors treat every cell as a possible category.
    estimator
        ``"zhang"``, ``"plugin"``, ``"miller_madow"`` or ``"jackknife"`` (Zhang 2019, chapter 1);
        ``"chao_shen"``, ``"grassberger"``, ``"nsb"`` or ``"shrinkage"``; or a Dirichlet prior:
        ``"jeffreys"``, ``"laplace"``, ``"schurmann_grassberger"``, ``"minimax"`` or
        :func:`~mijax.dirichlet_prior`. Only the plug-in and the priors accept non-integer weights.
    base
        Base of the logarithm; nats by default.

    Returns
    -------
    jax.Array
        Shape ``(...)``. A vector of zeros gives NaN. An invalid count raises :class:`~mijax.InputError` in
        an eager call; under jit or grad it gives its vector a NaN value and a NaN gradient.

    References
    ----------
    Zhang, J. (2019). *Non-parametric estimation of information-theoretic quantities in entropic
    perspective*. Doctoral thesis, University of North Carolina at Charlotte.

    Examples
    --------
    >>> round(float(entropy([1, 3, 0], estimator="plugin")), 4)
    0.5623
    """
    return evaluate_estimator(compute_estimate, counts, 1, estimator, rank=1, unit=get_nats_per_unit(base))


def mutual_information(
    counts: ArrayLike, *, estimator: EstimatorName | AnyEstimator = "zhang", base: float | None = None
) -> Float[Array, "*batch"]:
    """Estimate ``H(X) + H(Y) - H(X, Y)`` for each table.

    Parameters
    ----------
    counts
        Shape ``(..., rows, columns)``. Invalid tables are treated as in :func:`entropy`.
    estimator, base
        As in :func:`entropy`.

    Returns
    -------
    jax.Array
        Shape ``(...)``. The plug-in value is never negative; bias-corrected values are not clipped at 0.

    References
    ----------
    Zhang, J. (2019). *Non-parametric estimation of information-theoretic quantities in entropic
    perspective*. Doctoral thesis, University of North Carolina at Charlotte. Equations 2.0.2 and 2.0.3.

    Examples
    --------
    >>> round(float(mutual_information([[3, 1], [1, 3]], estimator="plugin", base=2)), 4)
    0.1887
    """
    return evaluate_estimator(compute_estimate, counts, 2, estimator, rank=2, unit=get_nats_per_unit(base))


def conditional_mutual_information(
    counts: ArrayLike, *, estimator: EstimatorName | AnyEstimator = "zhang", base: float | None = None
) -> Float[Array, "*batch"]:
    """Estimate ``I(X; Y | Z)``: the mean of the strata's mutual information, weighted by their sizes.

    Parameters
    ----------
    counts
        Shape ``(..., strata, rows, columns)``, as from ``crosstab(z, x, y)``. Empty strata are ignored.
    estimator, base
        As in :func:`entropy`.

    Returns
    -------
    jax.Array
        Shape ``(...)``.

    Examples
    --------
    >>> batches = [[[81, 9], [9, 1]], [[1, 9], [9, 81]]]
    >>> float(conditional_mutual_information(batches, estimator="plugin"))
    0.0
    """
    return evaluate_estimator(compute_estimate, counts, 3, estimator, rank=3, unit=get_nats_per_unit(base))


def conditional_entropy(
    counts: ArrayLike,
    *,
    given: Literal["rows", "columns"] = "rows",
    estimator: EstimatorName | AnyEstimator = "zhang",
    base: float | None = None,
) -> Float[Array, "*batch"]:
    """Estimate ``H(Y | X) = H(X, Y) - H(X)`` for each table.

    Parameters
    ----------
    counts
        Shape ``(..., rows, columns)``, as from ``crosstab(x, y)``.
    given
        The axis of the conditioning variable ``X``.
    estimator, base
        As in :func:`entropy`.

    Returns
    -------
    jax.Array
        Shape ``(...)``.

    Examples
    --------
    >>> float(conditional_entropy([[2, 2], [4, 0]], estimator="plugin", base=2))
    0.5
    """
    check_choice("given", given, ("rows", "columns"))
    options = {"transpose": given == "columns", "unit": get_nats_per_unit(base)}
    return evaluate_estimator(_estimate_conditional_entropy, counts, 2, estimator, **options)


def interaction_information(
    counts: ArrayLike, *, estimator: EstimatorName | AnyEstimator = "zhang", base: float | None = None
) -> Float[Array, "*batch"]:
    """Estimate ``I(X; Y | Z) - I(X; Y)``, which is symmetric in the three variables.

    Parameters
    ----------
    counts
        Shape ``(..., x, y, z)``, as from ``crosstab(x, y, z)``.
    estimator, base
        As in :func:`entropy`.

    Returns
    -------
    jax.Array
        Shape ``(...)``: positive for synergy and negative for redundancy. Co-information is its negative.

    Examples
    --------
    >>> exclusive_or = [[[5, 0], [0, 5]], [[0, 5], [5, 0]]]
    >>> float(interaction_information(exclusive_or, estimator="plugin", base=2))
    1.0
    """
    return evaluate_estimator(_estimate_interaction, counts, 3, estimator, unit=get_nats_per_unit(base))


def total_correlation(
    counts: ArrayLike,
    *,
    variables: int = 3,
    estimator: EstimatorName | AnyEstimator = "zhang",
    base: float | None = None,
) -> Float[Array, "*batch"]:
    """Estimate the sum of the marginal entropies minus the joint entropy; 0 only under mutual independence.

    Parameters
    ----------
    counts
        Counts with one trailing axis per variable, as from ``crosstab(x1, ..., xk)``.
    variables
        The number ``k`` of trailing axes that are variables, from 2 to 32. Leading axes are a batch.
    estimator, base
        As in :func:`entropy`.

    Returns
    -------
    jax.Array
        Shape ``counts.shape[:-variables]``. For two variables it is the mutual information.

    Examples
    --------
    >>> three_copies = [[[5, 0], [0, 0]], [[0, 0], [0, 5]]]
    >>> float(total_correlation(three_copies, estimator="plugin", base=2))
    2.0
    """
    check_integer("variables", variables, 2, _MAX_VARIABLES)
    if getattr(counts, "ndim", variables) < variables:
        raise InputError(f"variables={variables} exceeds the axes of counts, of shape {np.shape(counts)}.")
    options = {"rank": int(variables), "unit": get_nats_per_unit(base)}
    return evaluate_estimator(_estimate_total_correlation, counts, int(variables), estimator, **options)


def compute_estimate(counts: AnyArray, rank: int, estimator: AnyEstimator, unit: float = 1.0) -> AnyArray:
    """Compute entropy, MI or conditional MI of unchecked floating-point tables of ``rank`` 1, 2 or 3."""
    formula, terms = _MEASURES_BY_RANK[rank]
    return _apply_estimator(counts, estimator, formula, terms, unit)


def evaluate_estimator(
    formula: Formula, counts: ArrayLike, axes: int, estimator: str | AnyEstimator, **options: Hashable
) -> Any:
    """Evaluate a formula that takes ``estimator=``, with that estimator's requirements on the counts."""
    resolved = resolve_any_estimator(estimator)
    return evaluate(
        formula,
        counts,
        axes=axes,
        integers=resolved.needs_integers,
        pad=resolved.ignores_padding,
        accepts_sparse=resolved.ignores_padding and axes == 2,
        fraction_remedy=PLUGIN_REMEDY,
        estimator=resolved,
        **options,
    )


def _apply_estimator(
    counts: AnyArray,
    estimator: AnyEstimator,
    additive_formula: Callable[[AnyArray, Estimator, float], AnyArray],
    terms: EntropyTerms,
    unit: float,
) -> AnyArray:
    """Compute the measure ``terms``, by its cancellation-free ``additive_formula`` where that applies."""
    rank = max(map(len, terms))
    if isinstance(estimator, Smoother):
        smoothed = estimator.smooth(merge_trailing_axes(counts, rank)).reshape(counts.shape)
        return additive_formula(smoothed, ESTIMATORS["plugin"], unit)
    if isinstance(estimator, Estimator) and not is_sparse(counts):
        return additive_formula(counts, estimator, unit)

    def compute_term(kept_axes: tuple[int, ...]) -> AnyArray:
        summed_axes = tuple(axis - rank for axis in range(rank) if axis not in kept_axes)
        if is_sparse(counts):
            margin = counts.sum(*summed_axes) if summed_axes else counts.data
        else:
            margin = merge_trailing_axes(counts.sum(summed_axes), len(kept_axes))
        return (
            compute_entropy(margin, estimator)
            if isinstance(estimator, Estimator)
            else estimator.entropy(margin)
        )

    values = [coefficient * compute_term(kept_axes) for kept_axes, coefficient in terms.items()]
    total = sum(values)
    if is_sparse(counts):
        # Rounding must not make the plug-in MI of an independent table negative.
        total = np.where(abs(total) < 1e-14 * sum(map(abs, values)), 0, total)
    return total / unit


def compute_entropy(counts: AnyArray, estimator: Estimator, unit: float = 1.0) -> AnyArray:
    """Compute the entropy of unchecked floating-point counts."""
    return _divide_by_total(*_compute_scaled_entropy_and_total(counts, estimator), estimator, unit)


def compute_mi(counts: AnyArray, estimator: Estimator, unit: float = 1.0) -> AnyArray:
    """Compute the mutual information of unchecked floating-point tables."""
    return _divide_by_total(*_compute_scaled_mi_and_total(counts, estimator), estimator, unit)


def compute_scaled_mi(counts: AnyArray, estimator: Estimator) -> AnyArray:
    """Compute ``n`` times the mutual information; exactly 0 for an empty table or a constant variable."""
    return _compute_scaled_mi_and_total(counts, estimator)[0]


def compute_expected_counts(counts: AnyArray) -> AnyArray:
    """Compute the expected counts under independence from each table's margins."""
    rows, columns = counts.sum(-1, keepdims=True), counts.sum(-2, keepdims=True)
    return safe_divide(rows * columns, rows.sum(-2, keepdims=True))


def count_occupied_dof(counts: AnyArray) -> AnyArray:
    """Compute ``(rows - 1)(columns - 1)`` from the numbers of non-empty rows and columns."""
    row_count, column_count = (counts.sum(-1) > 0).sum(-1), (counts.sum(-2) > 0).sum(-1)
    return get_array_namespace(counts).where(row_count > 0, (row_count - 1) * (column_count - 1), 0)


def _compute_conditional_entropy(counts: AnyArray, estimator: Estimator, unit: float = 1.0) -> AnyArray:
    """Compute the entropy of the columns given the rows, for unchecked floating-point tables."""
    scaled, n = _compute_scaled_entropy_and_total(counts, estimator)
    return _divide_by_total(scaled.sum(-1), n.sum(-1), estimator, unit)


def _compute_conditional_mi(counts: AnyArray, estimator: Estimator, unit: float = 1.0) -> AnyArray:
    """Compute the conditional mutual information of unchecked floating-point tables."""
    scaled, n = _compute_scaled_mi_and_total(counts, estimator)
    return _divide_by_total(scaled.sum(-1), n.sum(-1), estimator, unit)


def _estimate_conditional_entropy(
    counts: AnyArray, estimator: AnyEstimator, transpose: bool, unit: float
) -> AnyArray:
    if transpose:
        counts = counts.T if is_sparse(counts) else counts.swapaxes(-2, -1)
    return _apply_estimator(counts, estimator, _compute_conditional_entropy, {(0, 1): 1, (0,): -1}, unit)


def _estimate_interaction(counts: AnyArray, estimator: AnyEstimator, unit: float) -> AnyArray:
    def subtract_marginal_mi(counts: AnyArray, estimator: Estimator, unit: float) -> AnyArray:
        return _compute_conditional_mi(counts, estimator, unit) - compute_mi(counts.sum(-3), estimator, unit)

    terms: EntropyTerms = {(0, 1): 1, (0, 2): 1, (1, 2): 1, (0,): -1, (1,): -1, (2,): -1, (0, 1, 2): -1}
    return _apply_estimator(counts, estimator, subtract_marginal_mi, terms, unit)


def _estimate_total_correlation(
    counts: AnyArray, estimator: AnyEstimator, rank: int, unit: float
) -> AnyArray:
    def apply_chain_rule(counts: AnyArray, estimator: Estimator, unit: float) -> AnyArray:
        """Sum the MI of each variable with all later ones."""
        total = 0
        for later_count in range(rank - 1, 0, -1):
            total += compute_mi(merge_trailing_axes(counts, later_count), estimator, unit)
            counts = counts.sum(-later_count - 1)
        return total

    terms = {(axis,): 1 for axis in range(rank)} | {tuple(range(rank)): -1}
    return _apply_estimator(counts, estimator, apply_chain_rule, terms, unit)


def _divide_by_total(scaled: AnyArray, n: AnyArray, estimator: Estimator, unit: float) -> AnyArray:
    xp = get_array_namespace(scaled)
    return xp.where(n >= estimator.min_samples, scaled / xp.where(n > 0, n * unit, 1), xp.nan)


def _compute_scaled_entropy_and_total(counts: AnyArray, estimator: Estimator) -> tuple[AnyArray, AnyArray]:
    """Return ``n`` times the entropy, and ``n``."""
    xp = get_array_namespace(counts)
    counts, end = arrange_table_axes(counts, 1)
    n = counts.sum(end, keepdims=True)
    # The term of a dominant category is accurate only if computed from the sum of the other categories.
    minor = xp.where(counts > 0.75 * n, 0, counts)
    terms = minor * safe_log(minor / xp.where(n > 0, n, 1))
    # A final where makes XLA fuse the terms into one loop, not evaluate them one operation at a time.
    cells = xp.where(counts > 0, terms + estimator.correction(counts), 0).sum(end)
    n, minor_total = n.squeeze(end), minor.sum(end)
    major = xp.where(minor_total < 0.5 * n, n - minor_total, 0)
    major_term = major * xp.log1p(minor_total / xp.where(major > 0, major, 1))
    return major_term + estimator.correction(n) - cells, n


def _compute_scaled_mi_and_total(counts: AnyArray, estimator: Estimator) -> tuple[AnyArray, AnyArray]:
    """Return ``n`` times the mutual information, and ``n``."""
    xp, correction = get_array_namespace(counts), estimator.correction
    tables = attach_margins(counts)
    _, rows, columns, n, axes = tables
    margins = xp.concatenate([rows.swapaxes(*axes), columns], axes[1])
    scaled = _sum_cell_terms(tables, estimator) - (tables.sum_cells(correction(margins)) - correction(n))
    # XLA sums floats with vector instructions, but not integers.
    both_vary = (
        xp.minimum(*(tables.sum_cells((totals > 0).astype(n.dtype)) for totals in (rows, columns))) > 1
    )
    return xp.where(both_vary, scaled, 0).squeeze(axes), n.squeeze(axes)


def _sum_cell_terms(tables: Tables, estimator: Estimator) -> AnyArray:
    counts, expected, xp = tables.counts, tables.compute_expected(), get_array_namespace(tables.counts)
    flatten = xp is not np and tables.axes == (-2, -1) and counts.shape[-1] >= MIN_VECTORIZED_LENGTH
    if flatten:
        counts, expected = (
            flatten_cells(jax.lax.optimization_barrier(cells), 2) for cells in (counts, expected)
        )
    # As in the entropy, the final where fuses the terms into one loop.
    terms = xp.where(counts > 0, deviance(counts, expected) + estimator.correction(counts), expected)
    return terms.sum(-1)[..., None, None] if flatten else tables.sum_cells(terms)


_MEASURES_BY_RANK: dict[int, tuple[Formula, EntropyTerms]] = {
    1: (compute_entropy, {(0,): 1}),
    2: (compute_mi, {(0,): 1, (1,): 1, (0, 1): -1}),
    3: (_compute_conditional_mi, {(0, 1): 1, (0, 2): 1, (0, 1, 2): -1, (0,): -1}),
}
