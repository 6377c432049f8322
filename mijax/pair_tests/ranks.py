"""Correlations of rank scores: exact for explicit pairs, and bounded for blocks.

A gene has two scores. The *linear* one is its standardised rank, and the *quadratic* one is the square of
that, made orthogonal to it and standardised. Ranks are over all of a gene's observed samples, and a pair
correlates the scores on the samples that both genes have.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mijax.core.arrays import (
    AnyArray,
    add_all,
    get_array_namespace,
    materialize,
    pad_to,
    safe_divide,
    sum_rows,
    take,
)
from mijax.core.execution import jit_kernel
from mijax.engine.counting import pad_sample_count
from mijax.engine.operands import BlockCache, Columns, GeneArrays, cache_result
from mijax.nulls.correlation import ScoreShape, compute_correlation_log_pvalue
from mijax.preprocessing.binned import Values, rank_genes

# A score whose sum of squares is below this share of its scale is constant.
_MIN_VARIANCE = 1e-9
# The int8 screen is used while its error bound is at most this many null standard deviations.
_MAX_QUANTIZATION_Z = 1.2
_MAX_INT8_SAMPLES = 1 << 17  # An int32 sum of products cannot overflow.
_MAX_INT32_SAMPLES = 256  # The cubes of the ranks sum to at most n**4 / 4.
_MIN_COMPILED_VALUES = 1 << 24


class RankScores(NamedTuple):
    """Ranks ``x`` as :class:`Ranks` has them, and per-gene coefficients.

    The linear score is ``a = scale * x``. The quadratic one is
    ``quadratic_scale * (a**2 - linear.cube_sum * a - 1 / n)``, and 0 for a gene with two distinct values.
    """

    ranks: AnyArray
    n: AnyArray
    scale: AnyArray
    quadratic_scale: AnyArray
    linear: ScoreShape
    quadratic: ScoreShape


class RankTests(NamedTuple):
    """A pair's linear correlation, and the log p-values of the monotone and the quadratic test."""

    correlation: AnyArray
    monotone: AnyArray
    quadratic: AnyArray


def compute_rank_scores(values: Values, genes: np.ndarray, width: int) -> RankScores:
    """Rank some columns, padded to ``width`` samples with missing values."""
    by_sample, distinct, counts = rank_genes(values, genes)
    return _standardize_ranks(
        pad_to(by_sample, width, axis=1, value=np.iinfo(by_sample.dtype).min), distinct, counts
    )


def compute_bin_scores(margins: np.ndarray) -> RankScores:
    """Return the ranks by bin, not by sample, of complete genes whose bins each hold one value."""
    ranks = (2 * margins.cumsum(1) - margins - margins.sum(1, keepdims=True)).astype(np.float64)
    return _standardize_ranks(ranks, ranks, margins)


def _standardize_ranks(ranks: np.ndarray, distinct: np.ndarray, counts: np.ndarray) -> RankScores:
    n = counts.sum(1, dtype=float)
    scale, linear, linear_shape = _standardize_runs(distinct.astype(float), counts, 0)
    quadratic = linear * (linear - linear_shape.cube_sum[:, None]) - 1 / np.maximum(n, 1)[:, None]
    quadratic_scale, _, quadratic_shape = _standardize_runs(
        quadratic, counts, _MIN_VARIANCE / np.maximum(n, 1)
    )
    coefficients = jax.tree.map(
        lambda array: np.broadcast_to(array, len(ranks)),
        (n, scale, quadratic_scale, linear_shape, quadratic_shape),
    )
    return RankScores(ranks, *coefficients)


def _standardize_runs(
    scores: np.ndarray, counts: np.ndarray, min_square_sum: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray, ScoreShape]:
    square_sum = np.vecdot(scores * counts, scores)
    scale = safe_divide(1.0, np.sqrt(square_sum) * (square_sum > min_square_sum))
    scores = scores * scale[:, None]
    cubes = scores * scores * scores * counts
    gap = (abs(np.diff(scores)) * (counts[:, 1:] > 0)).max(1, initial=0)
    return scale, scores, ScoreShape(cubes.sum(1), np.vecdot(cubes, scores), gap)


def compute_complete_tests(
    source: RankScores, target: RankScores, tables: AnyArray | None = None
) -> RankTests:
    """Test pairs of genes without missing values. With their ``tables``, the ranks are by bin."""
    correlation, by_source, by_target = correlate_scores(source, target, tables)
    return _compute_rank_tests(
        source.n,
        (correlation, source.linear, target.linear),
        (by_source, source.quadratic, target.linear),
        (by_target, target.quadratic, source.linear),
    )


def correlate_scores(source: RankScores, target: RankScores, tables: AnyArray | None) -> tuple[AnyArray, ...]:
    """Return the linear correlation, and that of each gene's quadratic score with the other's linear one."""
    xy, xxy, xyy = (
        _sum_rank_products(source, target) if tables is None else _sum_bin_products(source, target, tables)
    )
    scale = source.scale * target.scale
    by_source, by_target = (
        gene.quadratic_scale * scale * (total * gene.scale - gene.linear.cube_sum * xy)
        for gene, total in ((source, xxy), (target, xyy))
    )
    return xy * scale, by_source, by_target


def _sum_bin_products(source: RankScores, target: RankScores, tables: AnyArray) -> tuple[AnyArray, ...]:
    xp = get_array_namespace(tables)
    x, y = xp.moveaxis(source.ranks, -1, 0), xp.moveaxis(target.ranks, -1, 0)
    by_y, by_yy = materialize([add_all((tables * weights[None]).swapaxes(0, 1)) for weights in (y, y * y)])
    return add_all(by_y * x), add_all(by_y * x * x), add_all(by_yy * x)


def _sum_rank_products(source: RankScores, target: RankScores) -> tuple[AnyArray, ...]:
    # Integer sums vectorise and are exact, and those of 16-bit ranks cannot overflow.
    integer_type = "int32" if source.ranks.shape[-1] <= _MAX_INT32_SAMPLES else "int64"
    dtype = integer_type if source.ranks.dtype == np.int16 else "float64"
    x, y = (_fill_missing(gene.ranks).astype(dtype) for gene in (source, target))
    product = x * y
    return sum_rows(product, product * x, product * y)


def compute_incomplete_tests(source: RankScores, target: RankScores) -> RankTests:
    """Test pairs on the samples that both genes have, where each pair has its own moments."""
    xp = get_array_namespace(source.ranks)
    is_shared = _is_observed(source.ranks) & _is_observed(target.ranks)
    scores = [each * is_shared for gene in (source, target) for each in expand_scores(gene)]
    n, *totals = sum_rows(is_shared.astype(np.float64), *scores)
    a, p, b, q = centred = [
        (each - safe_divide(total, n)[:, None]) * is_shared
        for each, total in zip(scores, totals, strict=True)
    ]
    powers = [power for x in centred for power in (x * x, x * x * x, (x * x) * (x * x))]
    ab, pb, qa, *power_sums = sum_rows(a * b, p * b, q * a, *powers)
    scales = [safe_divide(1.0, xp.sqrt(total) * (total > _MIN_VARIANCE)) for total in power_sums[::3]]
    gaps = source.linear.gap, source.quadratic.gap, target.linear.gap, target.quadratic.gap
    shapes = [
        ScoreShape(cube_sum * scale**3, fourth_power_sum * scale**4, gap * scale)
        for cube_sum, fourth_power_sum, gap, scale in zip(
            power_sums[1::3], power_sums[2::3], gaps, scales, strict=True
        )
    ]
    terms = (
        (total * scales[i] * scales[j], shapes[i], shapes[j])
        for total, i, j in ((ab, 0, 2), (pb, 1, 2), (qa, 3, 0))
    )
    return _compute_rank_tests(n, *terms)


type _Correlation = tuple[AnyArray, ScoreShape, ScoreShape]


def _compute_rank_tests(
    n: AnyArray, linear: _Correlation, first: _Correlation, second: _Correlation
) -> RankTests:
    """The quadratic test takes the larger of its two correlations, with Bonferroni's factor of 2."""
    xp = get_array_namespace(n)
    # The margin makes every device break a tie alike.
    is_first = abs(first[0]) >= abs(second[0]) * (1 - 1e-9)
    larger = jax.tree.map(functools.partial(xp.where, is_first), first, second)
    monotone, quadratic = (
        materialize(compute_correlation_log_pvalue(r, n, *shapes))
        for r, *shapes in materialize((linear, larger))
    )
    return RankTests(xp.clip(linear[0], -1, 1), monotone, quadratic + math.log(2))


def expand_scores(genes: RankScores) -> tuple[AnyArray, AnyArray]:
    """Return the linear and the quadratic scores ``(genes, samples)``, with 0 for missing values."""
    linear = _fill_missing(genes.ranks) * genes.scale[:, None]
    quadratic = linear * (linear - genes.linear.cube_sum[:, None]) - safe_divide(1.0, genes.n)[:, None]
    return linear, quadratic * genes.quadratic_scale[:, None] * _is_observed(genes.ranks)


def _is_observed(ranks: AnyArray) -> AnyArray:
    return ranks != np.iinfo(ranks.dtype).min


def _fill_missing(ranks: AnyArray) -> AnyArray:
    return get_array_namespace(ranks).where(_is_observed(ranks), ranks, 0)


class BlockOperand(NamedTuple):
    """The scores of a block's genes: ``(genes, samples)`` for rows, transposed for columns.

    Each is within the distance ``errors`` of ``scales * values``. ``mask`` marks the observed values.
    """

    values: tuple[jax.Array, ...]
    scales: tuple[jax.Array, ...]
    errors: tuple[jax.Array, ...]
    mask: jax.Array | None = None

    def correlate(self, i: int, columns: "BlockOperand", j: int) -> tuple[jax.Array, jax.Array]:
        """Return the products of score ``i`` with the columns' score ``j``, and bounds on their errors."""
        estimate = (
            multiply_blocks(self.values[i], columns.values[j])
            * self.scales[i][:, None]
            * columns.scales[j][None]
        )
        return estimate, self.errors[i][:, None] + columns.errors[j][None] * (1 + self.errors[i][:, None])


def make_block_operand(scores: tuple[jax.Array, ...], *, is_column: bool, is_quantized: bool) -> BlockOperand:
    """Round unit-length scores ``(genes, samples)`` to int8 or float32. Call it inside a jitted function."""
    parts = []
    for exact in (each.astype(jnp.float32) for each in scores):
        values, scale = exact, jnp.ones(len(exact), jnp.float32)
        error = jnp.full(len(exact), _bound_float32_error(exact.shape[1]), jnp.float32)
        if is_quantized:
            scale = jnp.maximum(abs(exact).max(1), 1e-20) / 127
            rounded = jnp.rint(exact / scale[:, None])
            error += jnp.linalg.norm(exact - rounded * scale[:, None], axis=1)
            values = rounded.astype(jnp.int8)
        parts.append((values.T if is_column else values, scale, error))
    return BlockOperand(*zip(*parts, strict=True))  # type: ignore[arg-type]


def bound_block_correlations(
    rows: BlockOperand, columns: BlockOperand
) -> tuple[jax.Array, jax.Array, AnyArray]:
    """Bound the absolute linear correlation, and the larger quadratic one. Call it inside a jitted function.

    The third result is each pair's sample count, or None without missing values.
    """
    if rows.mask is not None and columns.mask is not None:
        return _bound_on_shared_samples(rows.values, rows.mask, columns.values, columns.mask)

    def bound_term(i: int, j: int) -> jax.Array:
        estimate, error = rows.correlate(i, columns, j)
        return abs(estimate) + error

    return bound_term(0, 0), jnp.maximum(bound_term(1, 0), bound_term(0, 1)), None


def _bound_on_shared_samples(
    rows: tuple[jax.Array, ...], row_mask: jax.Array, columns: tuple[jax.Array, ...], column_mask: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    n, error = multiply_blocks(row_mask, column_mask), 4 * _bound_float32_error(row_mask.shape[1])
    inverse_n = 1 / jnp.maximum(n, 1)

    def summarize(total: jax.Array, square_sum: jax.Array) -> tuple[jax.Array, jax.Array]:
        return total, jnp.maximum(square_sum * (1 - error) - total * total * inverse_n, 1e-15)

    left = [summarize(multiply_blocks(x, column_mask), multiply_blocks(x * x, column_mask)) for x in rows]
    right = [summarize(multiply_blocks(row_mask, y), multiply_blocks(row_mask, y * y)) for y in columns]

    def bound_term(i: int, j: int) -> jax.Array:
        covariance = multiply_blocks(rows[i], columns[j]) - left[i][0] * right[j][0] * inverse_n
        # A gene with two distinct values has no quadratic score.
        has_scores = rows[i].any(1)[:, None] & columns[j].any(0)[None]
        return (abs(covariance) + error * has_scores) * lax.rsqrt(left[i][1] * right[j][1])

    return bound_term(0, 0), jnp.maximum(bound_term(1, 0), bound_term(0, 1)), n


def multiply_blocks(rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Return the float32 product of int8 or float32 matrices."""
    result_type = jnp.int32 if rows.dtype == jnp.int8 else jnp.float32
    return lax.dot(rows, columns, precision="highest", preferred_element_type=result_type).astype(jnp.float32)


def _bound_float32_error(sample_count: int) -> float:
    return 1e-6 + 2e-7 * math.sqrt(sample_count)


@functools.partial(jit_kernel, static_argnums=(1, 2, 3))
def build_rank_operand(
    genes: RankScores, is_column: bool, is_quantized: bool, has_mask: bool
) -> BlockOperand:
    operand = make_block_operand(expand_scores(genes), is_column=is_column, is_quantized=is_quantized)
    mask = _is_observed(genes.ranks).astype(jnp.float32)
    return operand._replace(mask=mask.T if is_column else mask) if has_mask else operand


@dataclass(frozen=True, eq=False)
class RankedGenes:
    """The rank scores of the columns ``genes`` of ``values``, by position, computed when first needed."""

    values: Values
    genes: np.ndarray
    is_complete: np.ndarray

    @property
    def bytes_per_gene(self) -> int:
        return pad_sample_count(self.values.shape[0]) * (2 if self.values.shape[0] < 1 << 15 else 4)

    @cache_result
    def get_scores(self) -> GeneArrays:
        width = pad_sample_count(self.values.shape[0])
        return GeneArrays(
            lambda positions: compute_rank_scores(self.values, self.genes[positions], width),
            len(self.genes),
            self.bytes_per_gene,
        )

    def get_block_operands(self, rows: np.ndarray, columns: np.ndarray) -> tuple[BlockOperand, BlockOperand]:
        has_mask = not (self.is_complete[rows].all() and self.is_complete[columns].all())
        cache = self._get_block_cache()
        return cache.get(rows, False, has_mask), cache.get(columns, True, has_mask)

    def compute_spearman(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return Spearman's correlation, with both genes ranked again on the samples that they share."""
        spearman, is_complete = np.empty(len(sources)), self.is_complete[sources] & self.is_complete[targets]
        for mask, arrays, formula in (
            (is_complete, self.get_scores(), _correlate_complete),
            (~is_complete, self._get_orders(), _correlate_incomplete),
        ):
            if pair_count := np.count_nonzero(mask):
                jit = pair_count * self.values.shape[0] >= _MIN_COMPILED_VALUES
                spearman[mask] = arrays.map_pairs(formula, None, sources[mask], targets[mask], jit=jit)[
                    "spearman"
                ]
        return np.clip(spearman, -1, 1)

    @cache_result
    def _get_block_cache(self) -> BlockCache:
        scores, sample_count = self.get_scores(), self.values.shape[0]
        probe = scores.take(np.unique(np.linspace(0, len(self.genes) - 1, 32).astype(int)))
        # Rounding errors are at most about half of the step, which is 1/127 of the largest score.
        error = np.median(abs(expand_scores(probe)[0]).max(1)) / 127 * math.sqrt(sample_count / 12)
        is_quantized = (
            sample_count <= _MAX_INT8_SAMPLES and 2 * error * sample_count**0.5 <= _MAX_QUANTIZATION_Z
        )

        def build_operand(genes: np.ndarray, is_column: bool, has_mask: bool) -> BlockOperand:
            return build_rank_operand(
                scores.take(genes), is_column, bool(is_quantized) and not has_mask, has_mask
            )

        return BlockCache(
            build_operand, sample_count * (2 if is_quantized and self.is_complete.all() else 12)
        )

    @cache_result
    def _get_orders(self) -> GeneArrays:
        def compute_orders(positions: np.ndarray) -> _Orders:
            ranks = self.get_scores().build(positions).ranks
            order = np.argsort(ranks, axis=1, kind="stable")
            bounds = [
                [gene[by_rank].searchsorted(gene, side) for gene, by_rank in zip(ranks, order, strict=True)]
                for side in ("left", "right")
            ]
            return _Orders(_is_observed(ranks), order.astype(np.int32), *np.array(bounds, np.int32))

        return GeneArrays(compute_orders, len(self.genes), 7 * self.bytes_per_gene)


class _Orders(NamedTuple):
    """Each gene's samples by rank, and for each sample the range of that order which ties with it."""

    is_observed: AnyArray
    order: AnyArray
    starts: AnyArray
    stops: AnyArray


def _correlate_complete(_: None, source: RankScores, target: RankScores) -> Columns:
    return {"spearman": _sum_rank_products(source, target)[0] * (source.scale * target.scale)}


def _correlate_incomplete(_: None, source: _Orders, target: _Orders) -> Columns:
    xp, is_shared = get_array_namespace(source.order), source.is_observed & target.is_observed

    def rank_shared(gene: _Orders) -> AnyArray:
        below = _count_preceding(_take_in_rows(is_shared, gene.order))
        doubled = _take_in_rows(below, gene.starts) + _take_in_rows(below, gene.stops)
        return (materialize(doubled - below[:, -1:]) * is_shared).astype(np.float64)

    x, y = rank_shared(source), rank_shared(target)
    xy, xx, yy = sum_rows(x * y, x * x, y * y)
    return {"spearman": xy / xp.sqrt(xx * yy)}


def _take_in_rows(values: AnyArray, indices: AnyArray) -> AnyArray:
    offsets = np.arange(len(values), dtype=np.int32)[:, None] * np.int32(values.shape[1])
    return take(materialize(values).ravel(), indices + offsets)


def _count_preceding(mask: AnyArray) -> AnyArray:
    """Return the cumulative counts along each row, starting with 0."""
    xp = get_array_namespace(mask)
    return xp.pad(mask.cumsum(1, dtype=np.int32), ((0, 0), (1, 0)))
