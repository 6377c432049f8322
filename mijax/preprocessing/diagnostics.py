"""Tests of whether values show sequencing depth: a common factor of one sign, counts, or a divisor."""

import numpy as np
from scipy import special

from mijax.preprocessing.columns import (
    Values,
    compute_ranks,
    count_nonzeros,
    select_probe_genes,
    take_dense,
)
from mijax.preprocessing.design import Group, standardize_columns

_MIN_PANEL_GENES = 5
#: A correlation is clearly negative below minus two standard errors, or below this with few samples.
_NEGATIVE_CORRELATION = -0.3
#: The share of pairs that may be clearly negative beside depth, beyond those expected by chance.
_MAX_NEGATIVE_SHARE = 0.023


def find_common_sign(scores: np.ndarray, design: Group, *, has_zeros: bool = True) -> int:
    """Return 1 or -1 if nearly every gene has correlations of that sign with the others, and otherwise 0.

    Depth gives positive correlations, and normalization to a fixed total negative ones. The median over genes
    ignores a program in up to a third of them, and a biological factor has genes of both signs.
    """
    residuals = _compute_varying_residuals(scores, design)
    gene_count = residuals.shape[1]
    if gene_count < _MIN_PANEL_GENES:
        return 0
    zscores = residuals.T @ residuals * np.sqrt(max(design.residual_dof, 0)) / len(residuals)
    np.fill_diagonal(zscores, 0)
    means = zscores.clip(-3, 3).sum(1) / (gene_count - 1)
    sign = int(np.sign(np.median(means)))
    means *= sign
    is_large = np.median(means) > 0.08 + 5 / gene_count
    # The few genes that dominated a divisor oppose all others, so the most opposed are not counted.
    is_kept = means >= np.sort(means)[min(gene_count // 8, 8)]
    means = means[is_kept]
    is_agreed = (means > 0).mean() >= 0.9 and (means < -3 / np.sqrt(gene_count)).mean() <= 0.02
    if not (is_large and is_agreed):
        return 0
    is_mixed = sign > 0 and not has_zeros and _has_negative_pairs(residuals[:, is_kept], design.residual_dof)
    return 0 if is_mixed else sign


def _has_negative_pairs(residuals: np.ndarray, dof: int) -> bool:
    """Return whether more pairs are negatively correlated than one factor with positive loadings explains.

    Normalized arrays have many such pairs, even where their samples differ in mean intensity. With loadings
    ``a`` and ``b`` on one factor, a correlation is ``a * b + sqrt((1 - a**2) * (1 - b**2)) * e``, where
    ``e`` is a null correlation in ``dof - 1`` dimensions. That gives the expected share at any ``dof``.
    """
    if dof < 3:
        return False
    pairs = np.triu_indices(residuals.shape[1], 1)
    cutoff = max(-2 / np.sqrt(dof), _NEGATIVE_CORRELATION)
    observed = ((residuals.T @ residuals)[pairs] / len(residuals) < cutoff).mean()
    loadings = _correlate_with_others(residuals).clip(0, 1 - 1e-9)
    a, b = loadings[pairs[0]], loadings[pairs[1]]
    limits = ((cutoff - a * b) / np.sqrt((1 - a**2) * (1 - b**2))).clip(-1, 1)
    expected = special.betainc(dof / 2 - 1, dof / 2 - 1, (1 + limits) / 2).mean()
    return bool(observed - expected > max(_MAX_NEGATIVE_SHARE, 3 * np.sqrt(expected / len(limits))))


def follows_total(scores: np.ndarray, design: Group) -> bool:
    """Return whether most genes are correlated with the sum of the others, with either sign."""
    correlations = _correlate_with_others(_compute_varying_residuals(scores, design))
    zscores = correlations * np.sqrt(max(design.residual_dof, 0))
    return bool(zscores.size and np.median(abs(zscores)) > 1.6)


def _correlate_with_others(residuals: np.ndarray) -> np.ndarray:
    """Return each standardized column's correlation with the sum of the other columns."""
    return (residuals * standardize_columns(residuals.sum(1, keepdims=True) - residuals)).mean(0)


def _compute_varying_residuals(scores: np.ndarray, design: Group) -> np.ndarray:
    residuals = standardize_columns(design.compute_residuals(standardize_columns(scores)))
    return residuals[:, residuals.any(0)]


def split_ranks(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return detection, the ranks of the detected values, and detection's share of the variance of ranks."""
    is_zero = columns == 0
    detection = np.where(np.isnan(columns), np.nan, ~is_zero)
    ranks = compute_ranks(np.where(is_zero, np.nan, columns).T).T
    return detection, ranks, compute_detection_share(is_zero.mean(0))


def compute_detection_share(zero_share: np.ndarray) -> np.ndarray:
    return 3 * zero_share / (1 + zero_share + zero_share**2)


def is_divided(values: Values, design: Group) -> bool:
    """Return whether sparse genes have their lowest non-zero values where most genes are detected.

    That is so only if counts were divided by depth: a single count is then smallest in the deepest sample.
    """
    shares = count_nonzeros(values) / values.shape[0]
    count = int(np.clip((1 << 21) // values.shape[0], 48, 200))
    columns = take_dense(values, select_probe_genes(values, np.flatnonzero(shares < 0.9), count))
    if columns.shape[1] < _MIN_PANEL_GENES:
        return False
    detection, ranks, _ = split_ranks(columns)
    sums = [standardize_columns(scores).sum(1) for scores in (detection, np.minimum(ranks, 0.4))]
    correlation = standardize_columns(design.compute_residuals(np.column_stack(sums))).prod(1).mean()
    return bool(correlation < -max(0.15, 3 / np.sqrt(max(design.residual_dof, 1))))


def is_count_like(probe: np.ndarray) -> bool:
    """Return whether most genes are integers or have many zeros, and thin out towards their maximum."""
    is_discrete = ~(probe > np.floor(probe)).any(0) | ((probe == 0).mean(0) > 0.05)
    top_counts = (probe == np.fmax.reduce(probe, axis=0)).sum(0)
    is_unbounded = top_counts <= np.maximum(0.1 * (probe > 0).sum(0), 2)
    is_genotype = np.isin(probe[~np.isnan(probe)], (0, 1, 2)).all()
    is_mostly_discrete = (is_discrete & ~(probe < 0).any(0)).mean() >= 0.8
    return bool(is_mostly_discrete and is_unbounded.mean() >= 0.5 and not is_genotype)
