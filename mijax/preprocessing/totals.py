"""Weighted totals over genes, and the correlation that conditioning on a total induces.

Let the genes follow one factor with independent noise, and let ``T`` be their weighted total, with noise of
variance 1 and total variance ``V``. Given ``T``, two genes have the correlation

    V / (V - 1) * (l[a] - o[a]) * (l[b] - o[b]) - o[a] * o[b],

where ``l`` is a gene's slope on ``T`` and ``o`` its own part of the noise of ``T``, both divided by the
gene's standard deviation. For Poisson counts and their sum, it is the multinomial ``-sqrt(p[a] * p[b])``.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mijax.core.execution import make_slices
from mijax.preprocessing.binned import Values
from mijax.preprocessing.columns import (
    compute_row_quantiles,
    count_nonzeros,
    select_evenly,
    select_probe_genes,
    take_dense,
)
from mijax.preprocessing.design import Group, standardize_columns

_PROBE_SIZE = 1 << 23
_MAX_PROGRAMS = 5
_CHUNK_SIZE = 1 << 22


class Closure(NamedTuple):
    """The null correlation of genes ``a`` and ``b``: ``sum(signs * loadings[a] * loadings[b])``."""

    loadings: np.ndarray
    signs: np.ndarray

    @classmethod
    def make_empty(cls, gene_count: int) -> "Closure":
        return cls(np.zeros((gene_count, 0)), np.zeros(0))

    def expand(self, genes: np.ndarray, gene_count: int, scales: np.ndarray | float = 1.0) -> "Closure":
        """Return the closure of ``gene_count`` genes, of which ``genes`` have the scaled loadings."""
        loadings = np.zeros((gene_count, len(self.signs)))
        loadings[genes] = self.loadings * np.reshape(scales, (-1, 1))
        return Closure(loadings, self.signs)

    def combine(self, other: "Closure") -> "Closure":
        return Closure(np.hstack([self.loadings, other.loadings]), np.r_[self.signs, other.signs])


class Summands:
    """The terms of a total, as samples × genes, and their regressions on it given the covariates.

    All work on ``values`` is by sums and matrix products, so it follows the non-zeros of sparse counts.
    """

    def __init__(self, values: Values, design: Group) -> None:
        self.design = design
        self.sample_count, self.gene_count = values.shape
        self.values = values
        data = values if isinstance(values, np.ndarray) else values.data
        self._has_missing = data.dtype.kind == "f" and not np.isfinite(data).all()
        size = self.sample_count * self.gene_count if self._has_missing else max(data.size, 1)
        self._slices = make_slices(self.gene_count, max(self.gene_count * _CHUNK_SIZE // size, 1))
        moments = [self._compute_moments(self._get_chunk(genes)) for genes in self._slices]
        self.means, self._squares = np.concatenate(moments, axis=1)
        self.variances = self._squares / max(design.residual_dof, 1)

    def compute_total(self, weights: np.ndarray) -> np.ndarray:
        return np.sum([self._get_chunk(genes) @ weights[genes] for genes in self._slices], axis=0)

    def multiply(self, columns: np.ndarray) -> np.ndarray:
        """Return ``values.T @ columns``."""
        return np.concatenate([self._get_chunk(genes).T @ columns for genes in self._slices])

    def regress(self, total: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Return each gene's slope on ``total`` and its residual variance, and the variance of ``total``."""
        centered = self.design.compute_residuals(total[:, None])[:, 0]
        squares = max(centered @ centered, 1e-300)
        slopes = self.multiply(centered) / squares
        dof = max(self.design.residual_dof - 1, 1)
        variances = np.maximum(self._squares - slopes**2 * squares, 1e-6 * self._squares) / dof
        return slopes, np.maximum(variances, 1e-300), squares / (dof + 1)

    def take_columns(self, genes: np.ndarray | slice) -> np.ndarray:
        """Return dense columns, in which a missing value is its gene's mean times its sample's scale."""
        columns = take_dense(self.values, genes)
        if not self._has_missing:
            return columns
        is_observed, scales = np.isfinite(columns), self._sample_scales
        rates = np.where(is_observed, columns, 0).sum(0) / np.maximum(scales @ is_observed, 1e-300)
        return np.where(is_observed, columns, np.outer(scales, rates))

    def _get_chunk(self, genes: slice) -> Values:
        if self._has_missing:
            return self.take_columns(genes)
        if isinstance(self.values, np.ndarray):
            return self.values[:, genes].astype(float, copy=False)
        pointers = self.values.indptr[genes.start : genes.stop + 1]
        stored, shape = slice(pointers[0], pointers[-1]), (self.sample_count, len(pointers) - 1)
        data = self.values.data[stored].astype(float, copy=False)
        return sparse.csc_array((data, self.values.indices[stored], pointers - pointers[0]), shape)

    def _compute_moments(self, chunk: Values) -> np.ndarray:
        squares = (chunk**2).sum(0)
        residual_squares = squares - self.design.sum_fitted_squares(chunk)
        is_varying = residual_squares > 1e-11 * squares
        return np.stack([chunk.sum(0) / self.sample_count, np.where(is_varying, residual_squares, 0)])

    @cached_property
    def _sample_scales(self) -> np.ndarray:
        """Each sample's weighted sum over the genes that it has, relative to the sum of their means."""
        sums = np.zeros((2, self.sample_count))
        for genes in self._slices:
            chunk = take_dense(self.values, genes)
            is_observed = np.isfinite(chunk)
            chunk = np.where(is_observed, abs(chunk), 0)
            means = chunk.sum(0) / np.maximum(is_observed.sum(0), 1)
            weights = 1 / (1 + 0.05 * means)
            sums += [chunk @ weights, is_observed @ (weights * means)]
        return np.where(sums[1] > 0, sums[0] / np.maximum(sums[1], 1e-300), 1)


def weigh_counts(counts: Summands, is_count: np.ndarray, remainder: np.ndarray | float = 0.0) -> np.ndarray:
    """Return weights for a library size: each gene's mean-to-variance ratio given depth, at most 1.

    ``remainder`` is each sample's count in genes outside the matrix.
    """
    is_used = is_count & (counts.variances > 0)
    is_used &= ~_find_correlated_genes(counts, is_used)
    weights = is_used / (1 + 0.05 * abs(counts.means))
    for _ in range(2):
        variances = counts.regress(counts.compute_total(weights) + remainder)[1]
        weights = is_used * np.clip(counts.means / variances, 0, 1)
    return weights * ~_find_program_genes(counts, weights, counts.compute_total(weights) + remainder)


def weigh_scores(scores: Summands) -> np.ndarray:
    """Return weights for the common factor of standardized scores: slope over residual variance."""
    is_used = scores.variances > 0
    is_used &= ~_find_correlated_genes(scores, is_used)
    slopes, variances, total_variance = scores.regress(scores.compute_total(is_used * 1.0))
    if total_variance < 2 * scores.variances @ is_used:
        return is_used * 1.0  # The factor is too weak to estimate slopes.
    # Subtracting a gene's own part of the slope keeps its noise from raising its weight.
    weights = np.maximum(slopes - variances / total_variance, 0) / np.maximum(variances, 0.05)
    weights = is_used * (weights + 0.2 * weights.mean() + 1e-12)
    return weights * ~_find_program_genes(scores, weights, scores.compute_total(weights))


def estimate_size_factors(values: Values) -> np.ndarray | None:
    """Return each sample's weighted geometric mean over stable genes, or None if too few are detected."""
    genes = np.flatnonzero(count_nonzeros(values) >= 0.95 * values.shape[0])
    genes = select_probe_genes(values, genes, int(np.clip(_PROBE_SIZE // values.shape[0], 48, 2000)))
    if len(genes) < 20:
        return None
    columns = take_dense(values, genes)
    logs = np.log(np.where(columns > 0, columns, np.nan))
    logs -= compute_row_quantiles(logs.T, 0.5)
    medians = np.nan_to_num(compute_row_quantiles(logs, 0.5))[:, None]
    logs = np.where(np.isnan(logs), medians, logs)
    logs -= logs.mean(0)
    residuals = logs - (medians - medians.mean())
    variances = np.maximum(residuals.var(0), np.median(residuals.var(0)) / 3 + 1e-12)
    probes = select_evenly(np.arange(len(genes)), 300)
    factors = _find_factors(residuals[:, probes] / np.sqrt(variances[probes]), len(logs) - 1)
    weights = ~_find_deviating_genes(logs.T @ factors, np.ones(len(genes)), variances, probes) / variances
    return np.exp(logs @ weights / weights.sum())


def _take_probes(summands: Summands, is_candidate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count = int(np.clip(_PROBE_SIZE // summands.sample_count, 48, 300))
    probes = select_probe_genes(summands.values, np.flatnonzero(is_candidate), count)
    return probes, summands.take_columns(probes)


def _find_correlated_genes(summands: Summands, is_candidate: np.ndarray) -> np.ndarray:
    """If the typical gene is barely correlated with the others, mark those that are much more so.

    Any program would then dominate the total, and be taken for depth.
    """
    probes, columns = _take_probes(summands, is_candidate)
    residuals = standardize_columns(summands.design.compute_residuals(columns)) / np.sqrt(len(columns))
    dof = max(summands.design.residual_dof, 1)
    means = ((residuals.T @ residuals - np.eye(len(probes))) * np.sqrt(dof)).clip(-3, 3).mean(1)
    if len(probes) < 8 or np.median(means) > 1:
        return np.zeros(summands.gene_count, bool)
    zscores = summands.multiply(residuals) / np.sqrt(np.maximum(summands.variances, 1e-300))[:, None]
    return zscores.clip(-3, 3).mean(1) > np.median(means) + 0.15 + 3 / np.sqrt(len(probes))


def _find_program_genes(summands: Summands, weights: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Mark the genes that follow a factor other than depth.

    A total that includes a program leaves a residual factor on which all genes load. The genes outside the
    program have one ratio of that loading to their slope on the total.
    """
    slopes, variances, _ = summands.regress(total)
    probes, columns = _take_probes(summands, (weights > 0) & (slopes > 0))
    if len(probes) < 8:
        return np.zeros(summands.gene_count, bool)
    scaled = standardize_columns(total[:, None])
    design = summands.design.with_trends(np.hstack([scaled, scaled**2]))
    factors = _find_factors(
        design.compute_residuals(columns) / np.sqrt(variances[probes]), design.residual_dof
    )
    return _find_deviating_genes(summands.multiply(factors), slopes, variances, probes)


def _find_factors(residuals: np.ndarray, dof: int) -> np.ndarray:
    """Return the leading principal components that clearly exceed the Marchenko-Pastur limit of noise."""
    eigenvalues, eigenvectors = np.linalg.eigh(residuals.T @ residuals)
    is_kept = eigenvalues > 1.3 * (np.sqrt(max(dof, 1)) + np.sqrt(len(eigenvalues))) ** 2
    is_kept[:-_MAX_PROGRAMS] = False
    return residuals @ eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])


def _find_deviating_genes(
    loadings: np.ndarray, slopes: np.ndarray, variances: np.ndarray, probes: np.ndarray
) -> np.ndarray:
    """Mark the genes whose ratios of loading to slope differ from the median: at most half of the probes."""
    deviations = loadings - np.outer(slopes, np.median(loadings[probes] / slopes[probes, None], axis=0))
    squares = np.vecdot(deviations, deviations)
    relative = squares / np.maximum(slopes**2, 1e-200)
    return (squares > (9 + 2 * loadings.shape[1]) * variances) & (relative > np.median(relative[probes]))


def compute_closure(
    summands: Summands, weights: np.ndarray, total: np.ndarray, outside_variance: float = 0.0
) -> Closure:
    """Return the correlations given ``total``, whose noise includes ``outside_variance`` from other genes."""
    slopes, residual_variances, total_variance = summands.regress(total)
    retained = np.ones(summands.gene_count)
    for _ in range(6):  # Conditioning removes a part of each gene's variance too, by the same formula.
        deviations = np.sqrt(residual_variances / retained)
        noise = max(float(np.sqrt(((weights * deviations) ** 2).sum() + outside_variance)), 1e-150)
        own = weights * deviations / noise
        ratio = total_variance / noise**2
        # Without a factor the first term vanishes, and its estimate is noise.
        gain = ratio / (ratio - 1) if ratio >= 2 else 2 * max(ratio - 1, 0)
        excess = np.sqrt(gain) * (slopes * noise / deviations - own)
        retained = np.clip(1 + np.minimum(excess**2, 4) - own**2, 0.02, None)
    loadings = np.column_stack([excess, own]) / np.sqrt(retained)[:, None] * (summands.variances > 0)[:, None]
    loadings[:, 0] = loadings[:, 0].clip(-1, 1)
    return Closure(loadings, np.array([1.0, -1.0]))


def estimate_divisor_closure(residuals: np.ndarray, known: Closure, dof: int) -> Closure:
    """Return the negative correlations among the genes that dominated an unknown divisor.

    They have rank one. The estimate is used only if three genes are all clearly negatively correlated and no
    two of those involved are clearly positively correlated, which biology hardly ever gives.
    """
    residuals = standardize_columns(residuals)
    negated = (known.loadings * known.signs) @ known.loadings.T - residuals.T @ residuals / len(residuals)
    np.fill_diagonal(negated, 0)
    noise = 1 / np.sqrt(max(dof, 1))
    is_negative = (negated > 2.5 * noise) * 1.0
    triangle_counts = np.vecdot(is_negative @ is_negative, is_negative)
    is_dominant = (triangle_counts > 0) & (negated > 4.5 * noise).any(1)
    # With rank one, every gene that is involved is negatively correlated with the most dominant one.
    leader = (((negated * is_negative) @ is_dominant) * is_dominant).argmax()
    is_dominant &= (is_negative[leader] > 0) | (np.arange(len(negated)) == leader)
    block = negated[is_dominant][:, is_dominant]
    if len(block) < 3 or block.min() < -3 * noise:
        return Closure.make_empty(len(negated))
    loadings = is_dominant * np.sqrt(block.max())
    for _ in range(30):  # Damped alternating least squares on the entries off the diagonal.
        weights = loadings * is_dominant
        others = np.maximum(weights @ weights - weights**2, 1e-12)
        loadings = (loadings + np.maximum(negated @ weights, 0) / others) / 2
    return Closure(loadings[:, None], np.array([-1.0]))
