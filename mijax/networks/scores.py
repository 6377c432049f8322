"""Formulas that turn MI into edge scores, and ARACNe's test for indirect edges."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse, special

from mijax.core.arrays import AnyArray, get_array_namespace
from mijax.core.execution import make_slices, map_chunks, map_threaded
from mijax.networks.splines import MISSING_POSITION, SplineMatrix

#: Two values of MI that differ by less than this are tied, whatever float32 rounding does to them.
MI_TOLERANCE = 1e-6
# A few genes do not determine a background, so a smaller one is padded with MI of 0.
_MIN_BACKGROUND_SIZE = 100
_CONDITIONAL_WEIGHT = 1 / 3
RIDGE_PER_GENE = 0.015
_RANK = 128
_POWER_ITERATIONS = 2
_MIN_EIGENVALUE = 1e-4
_MIN_RELATIVE_SQUARE = 1e-12
_POSITION_COUNT = 256
_VALUE_BATCH_SIZE = 1 << 24
_PRODUCT_BATCH_SIZE = 1 << 17


class Background(NamedTuple):
    """The location and scale of each gene's MI with other genes. Checkpoints store these field names."""

    centre: Float[AnyArray, "*genes"]
    spread: Float[AnyArray, "*genes"]

    @classmethod
    def make_identity(cls, gene_count: int) -> "Background":
        """Return the background with centre 0 and spread 1."""
        return cls(np.zeros(gene_count, np.float32), np.ones(gene_count, np.float32))


def compute_moments(total: np.ndarray, squares: np.ndarray, count: np.ndarray) -> Background:
    """Return means and standard deviations from sums and sums of squares over ``count`` values."""
    count = np.maximum(count, 1)
    mean = total / count
    deviation = np.sqrt(np.maximum(squares / count - mean**2, 0))
    return Background(mean.astype(np.float32), deviation.astype(np.float32))


def compute_medians(
    mi: Float[np.ndarray, "genes panel"], mask: Bool[np.ndarray, "genes panel"]
) -> Background:
    """Return each gene's lower median MI with the panel genes that ``mask`` selects."""
    count = mask.sum(1)
    ordered = np.sort(np.where(mask, mi, np.inf), axis=1)
    middle = (count - 1 - np.maximum(_MIN_BACKGROUND_SIZE - count, 0)) // 2
    median = np.where(middle >= 0, ordered[np.arange(len(mi)), np.maximum(middle, 0)], 0)
    return Background.make_identity(len(mi))._replace(centre=median)


def compute_context_scores(
    excess: Float[np.ndarray, "targets candidates"],
    total: Float[np.ndarray, " targets"],
    squares: Float[np.ndarray, " targets"],
    regulator_counts: Int[np.ndarray, " targets"],
    sample_count: int,
) -> Float[np.ndarray, "targets candidates"]:
    """Standardise MI less the regulator's median, by its moments over all of each target's regulators."""
    mean, deviation = compute_moments(total, squares, np.maximum(regulator_counts, _MIN_BACKGROUND_SIZE))
    # The null MI is of order 1 / n, so this floor keeps the scores of an isolated target small.
    return (excess - mean[:, None]) / np.hypot(deviation, 1 / sample_count)[:, None]


def scale_conditional_mi(
    conditional_mi: Float[np.ndarray, " edges"], source_count: int, gene_count: int
) -> Float[np.ndarray, " edges"]:
    """Return the term that ``"conditional"`` adds to the context score.

    Its unit is the root mean square over all regulator-target pairs, to which those that are not edges
    contribute almost nothing.
    """
    pair_count = max(source_count - 1, _MIN_BACKGROUND_SIZE) * gene_count
    return _CONDITIONAL_WEIGHT * conditional_mi / (np.sqrt(np.square(conditional_mi).sum() / pair_count) or 1)


def compute_direction_weights(
    sources: Int[np.ndarray, " edges"],
    targets: Int[np.ndarray, " edges"],
    scores: Float[np.ndarray, " edges"],
    source_count: int,
) -> Float[np.ndarray, " edges"]:
    """Return weights from 0 to 2 that orient each edge between two regulators; other edges get 1.

    MI is symmetric, but a few regulators control most genes. So the direction from the regulator with the
    stronger outgoing edges is the more probable. The weights of the two directions sum to 2.
    """
    strengths = np.sqrt(np.bincount(sources, np.square(scores), source_count))
    target_strengths = strengths[np.where(targets < source_count, targets, sources)]
    return 2 * strengths[sources] / (strengths[sources] + target_strengths)


def compute_clr_scores(mi: AnyArray, target: Background, regulator: Background) -> AnyArray:
    """Faith et al. (2007): the Euclidean norm of the two genes' z-scores, with negative ones set to 0."""
    xp = get_array_namespace(mi)

    def compute_positive_z(gene: Background) -> AnyArray:
        return xp.maximum(mi - gene.centre, 0) / xp.maximum(gene.spread, MI_TOLERANCE)

    return xp.sqrt(compute_positive_z(target) ** 2 + compute_positive_z(regulator) ** 2)


def compute_mrnet_scores(
    relevance: Float[np.ndarray, "targets candidates"],
    redundancy: Float[np.ndarray, "targets candidates candidates"],
) -> Float[np.ndarray, "targets candidates"]:
    """Meyer et al. (2007): select greedily by MI with the target less mean MI with earlier selections.

    A target stops at its first gain that is not positive, and its remaining candidates score 0.
    """
    targets = np.arange(len(relevance))
    scores, total_redundancy = np.zeros_like(relevance), np.zeros_like(relevance)
    is_active = np.ones(len(relevance), bool)
    for selected_count in range(relevance.shape[1]):
        gain = relevance - total_redundancy / max(selected_count, 1)
        best = gain.argmax(1)
        is_active &= gain[targets, best] > MI_TOLERANCE
        scores[is_active, best[is_active]] = gain[is_active, best[is_active]]
        total_redundancy += redundancy[targets, best]
        total_redundancy[targets, best] = np.inf
    return scores


def find_indirect_edges(
    relevance: Float[np.ndarray, "targets candidates"],
    redundancy: Float[np.ndarray, "targets candidates candidates"],
    tolerance: float,
) -> Bool[np.ndarray, "targets candidates"]:
    """Margolin et al. (2006): mark edges that are the weakest of a triangle, by more than ``tolerance``."""
    strongest_path = np.minimum(relevance[:, :, None], redundancy).max(1)
    return relevance + MI_TOLERANCE < (1 - tolerance) * strongest_path


def compute_conditional_mi(
    matrix: SplineMatrix, sources: Int[np.ndarray, " pairs"], targets: Int[np.ndarray, " pairs"]
) -> Float[np.ndarray, " pairs"]:
    """Return the MI in nats of each pair of distinct genes, given all other genes, by a Gaussian copula.

    With the genes' correlation matrix ``C`` and a ridge penalty ``p``, let ``H = C (C + p I)^-1``. The
    partial correlation of genes i and j is ``H_ij / sqrt((1 - H_ii) (1 - H_jj))``. With the eigenpairs of
    ``C``, ``p H = C - sum(v v' e^2 / (e + p))``. The eigenvalues ``e`` sum to the gene count, and ``p`` is
    proportional to it, so a fixed number of leading eigenpairs approximates the sum for data of any size.
    """
    normal_scores, penalty = _NormalScores(matrix), RIDGE_PER_GENE * matrix.gene_count
    eigenvalues, eigenvectors = _compute_leading_eigenpairs(normal_scores, matrix.gene_count)
    loadings = eigenvectors * (eigenvalues / np.sqrt(eigenvalues + penalty))[None]
    correlations = sum(_multiply_rows(block, sources, targets) for block in normal_scores)
    scales = np.sqrt(penalty - normal_scores.squared_norms + np.square(loadings).sum(1))
    partial = (correlations - _multiply_rows(loadings, sources, targets)) / scales[sources] / scales[targets]
    return -np.log1p(-np.square(partial)) / 2


class _NormalScores:
    """Each gene's normal scores, centred in each stratum and scaled to unit norm, with 0 where missing.

    Iteration yields genes × samples blocks that partition the samples, so sparse data is never dense whole.
    """

    def __init__(self, matrix: SplineMatrix) -> None:
        self._matrix, self._strata = matrix, matrix.select_samples(matrix.strata)
        self._tables = np.empty((matrix.gene_count, _POSITION_COUNT), np.float32)
        self._means = np.empty((matrix.gene_count, self._strata.max() + 1), np.float32)
        self.squared_norms = np.empty(matrix.gene_count)
        batch_size = max(_PRODUCT_BATCH_SIZE // max(matrix.sample_count, _POSITION_COUNT), 1)
        stored, samples = matrix.positions.stored, np.arange(matrix.sample_count)
        self._stored = stored if isinstance(stored, np.ndarray) else stored.tocsc()
        indicators = sparse.csr_array((np.ones(len(samples)), (samples, self._strata)))
        map_chunks(lambda genes: self._fit_genes(genes, indicators), matrix.gene_count, batch_size)

    def _fit_genes(self, genes: slice, indicators: sparse.csr_array) -> None:
        """Tabulate the normal score of each position, and the mean score of each stratum."""
        positions = self._matrix.select_samples(self._matrix.positions.take_genes(genes))
        cells = positions + _POSITION_COUNT * np.arange(len(positions))[:, None]
        counts = np.bincount(cells.ravel(), minlength=len(cells) * _POSITION_COUNT).reshape(len(cells), -1)
        counts[:, MISSING_POSITION] = 0
        midranks = counts.cumsum(1) - (counts - 1) / 2
        tables = np.zeros(counts.shape)
        special.ndtri(midranks / (counts.sum(1, keepdims=True) + 1), out=tables, where=counts > 0)
        sizes = (positions != MISSING_POSITION) @ indicators
        means = tables.take(cells) @ indicators / np.maximum(sizes, 1)
        squares = (counts * tables**2).sum(1) - (sizes * means**2).sum(1)
        is_variable = squares > 1e-9 * positions.shape[1]
        scales = (is_variable / np.sqrt(np.where(is_variable, squares, 1)))[:, None]
        self._tables[genes], self._means[genes] = tables * scales, means * scales
        self.squared_norms[genes] = is_variable

    def __iter__(self) -> Iterator[Float[np.ndarray, "genes samples"]]:
        parts = make_slices(self._matrix.sample_count, max(_VALUE_BATCH_SIZE // self._matrix.gene_count, 1))
        return iter([self._only_block]) if len(parts) == 1 else map_threaded(self._compute_block, parts)

    @functools.cached_property
    def _only_block(self) -> np.ndarray:
        return self._compute_block(slice(None))

    def _compute_block(self, part: slice) -> np.ndarray:
        samples = self._matrix.select_samples(np.arange(len(self._matrix.strata)))[part]
        stored = self._stored[:, samples]
        stored = stored if isinstance(stored, np.ndarray) else stored.toarray(order="C")
        block = np.empty(stored.shape, np.float32)
        for genes in make_slices(len(block), max(_PRODUCT_BATCH_SIZE // len(samples), 1)):
            positions = stored[genes] ^ self._matrix.positions.zero_positions[genes, None]
            scores = np.take_along_axis(self._tables[genes], positions, 1)
            block[genes] = (scores - self._means[genes, self._strata[part]]) * (positions != MISSING_POSITION)
        return block


def _compute_leading_eigenpairs(
    normal_scores: _NormalScores, gene_count: int
) -> tuple[Float[np.ndarray, " rank"], Float[np.ndarray, "genes rank"]]:
    """Return the eigenpairs of a Nyström approximation of ``C``, which is exact if its rank is low enough."""
    product = np.random.default_rng(0).standard_normal((gene_count, min(_RANK, gene_count)), np.float32)
    for _ in range(_POWER_ITERATIONS + 1):
        basis = _orthonormalize(product)[1].astype(np.float32)
        product = functools.reduce(np.add, (block @ (block.T @ basis) for block in normal_scores))
    values, vectors = np.linalg.eigh(basis.T.astype(float) @ product)
    is_positive = values > _MIN_EIGENVALUE
    return _orthonormalize(product @ (vectors[:, is_positive] / np.sqrt(values[is_positive])))


def _orthonormalize(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the non-zero squared singular values and their left vectors, several times faster than QR."""
    columns = columns.astype(float)
    values, vectors = np.linalg.eigh(columns.T @ columns)
    is_positive = values > _MIN_RELATIVE_SQUARE * values.max(initial=0)
    return values[is_positive], columns @ (vectors[:, is_positive] / np.sqrt(values[is_positive]))


def _multiply_rows(rows: np.ndarray, first: np.ndarray, second: np.ndarray) -> Float[np.ndarray, " pairs"]:
    """Return the dot product of ``rows[first[i]]`` and ``rows[second[i]]`` for each i."""
    batch_size = max(_PRODUCT_BATCH_SIZE // max(rows.shape[1], 1), 1)
    parts = make_slices(len(first), batch_size)
    return np.concatenate([np.vecdot(rows[first[part]], rows[second[part]]) for part in parts], dtype=float)
