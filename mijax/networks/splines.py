"""B-spline mutual information (Daub et al. 2004) as one integer matrix product. The kernels need x64.

A sample spreads its weight over neighbouring splines, where binning would put it all in one bin.
Weights are small integers, so the tables are exact in any order of summation, on any device.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Int8, UInt8
from scipy import sparse

from mijax.core.arrays import pad_to, round_up_to_bucket
from mijax.core.execution import jit_kernel, make_slices
from mijax.core.labels import get_missing_code

MAX_POSITION = 252
MISSING_POSITION = int(get_missing_code(np.dtype(np.uint8)))
_TRIM_FRACTION = 0.01
_VALUE_BATCH_SIZE = 1 << 21
_CPU_BLOCK_SIZE, _GPU_BLOCK_SIZE = 256, 2048
_MAX_BLOCK_VALUES = 1 << 24
_GROUP_BATCH_SIZE = 64
_FIXED_POINT_SCALE = 1 << 20
_SQRT_HALF = np.float32(0.5**0.5)
# The coefficients of log(1 + x) / x for 1 + x between sqrt(1/2) and sqrt(2), lowest power first.
_LOG_COEFFICIENTS = (
    np.polynomial.Chebyshev.interpolate(lambda x: np.log1p(x) / x, 7, (0.5**0.5 - 1, 2**0.5 - 1))
    .convert(kind=np.polynomial.Polynomial)
    .coef.tolist()
)


@dataclass(frozen=True)
class Positions:
    """Genes × samples: each value's position in its gene's range, from 0 to ``MAX_POSITION``.

    ``stored`` holds the positions XORed with the position of a zero, so that sparse input stays sparse.
    """

    stored: np.ndarray | sparse.csr_array
    zero_positions: UInt8[np.ndarray, " genes"]
    has_missing: bool

    def take_genes(
        self, genes: Int[np.ndarray, " selected"] | slice
    ) -> UInt8[np.ndarray, "selected samples"]:
        """Return the dense positions of ``genes``."""
        return _densify(self.stored[genes]) ^ self.zero_positions[genes, None]


def compute_positions(
    values: np.ndarray | sparse.csc_array,
    columns: Int[np.ndarray, " genes"],
    categorical: Bool[np.ndarray, " genes"],
    spline_count: int,
) -> Positions:
    """Quantise some columns of a samples × variables matrix."""
    is_sparse = sparse.issparse(values)
    parts, zero_parts, has_missing = [], [], False
    for part in make_slices(len(columns), max(_VALUE_BATCH_SIZE // values.shape[0], 1)):
        block = np.array(_densify(values[:, columns[part]]).T, float, order="C")
        if np.isinf(block).any():
            block = _clip_to_finite(block)
        low, high = _compute_trimmed_range(block)
        for gene in np.flatnonzero(categorical[part]):
            block[gene], low[gene], high[gene] = _rank_by_frequency(block[gene]), 0, spline_count - 1
        zero_positions = _quantize(np.zeros_like(low), low, high)
        stored = _quantize(block, low, high) ^ zero_positions
        parts.append(sparse.csr_array(stored) if is_sparse else stored)
        zero_parts.append(zero_positions[:, 0])
        has_missing |= bool(np.isnan(block).any())
    stacked = sparse.vstack(parts, format="csr") if is_sparse else np.concatenate(parts)
    return Positions(stacked, np.concatenate(zero_parts), has_missing)


def _densify(values: np.ndarray | sparse.sparray) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.toarray()


def _clip_to_finite(block: np.ndarray) -> np.ndarray:
    """Move infinite values, such as the logarithms of zeros, to the ends of their gene's finite range."""
    finite = np.isfinite(block)
    low = block.min(1, where=finite, initial=np.finfo(float).max, keepdims=True)
    return np.clip(block, low, np.maximum(block.max(1, where=finite, initial=-np.inf, keepdims=True), low))


def _compute_trimmed_range(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the 1st and 99th percentiles, so that no outlier compresses the other values into one spline."""
    ordered = np.sort(block, axis=1)
    last = np.maximum((~np.isnan(block)).sum(1, keepdims=True) - 1, 0)

    def get_limits(trim: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.take_along_axis(ordered, trim, 1), np.take_along_axis(ordered, last - trim, 1)

    trim = np.rint(_TRIM_FRACTION * last).astype(int)
    low, high = get_limits(trim)
    # The percentiles of a gene that is detected in under 1% of the samples coincide, so it is not trimmed.
    return get_limits(np.where(low < high, trim, 0))


def _rank_by_frequency(codes: np.ndarray) -> np.ndarray:
    """Number categories from the most frequent, so that each gets a spline and only the rarest share one."""
    present = ~np.isnan(codes)
    _, inverse, counts = np.unique(codes[present], return_inverse=True, return_counts=True)
    ranks = np.full(len(codes), np.nan)
    ranks[present] = np.argsort(np.argsort(-counts, kind="stable"))[inverse]
    return ranks


def _quantize(block: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    fraction = np.clip((block - low) / np.where(high > low, high - low, 1), 0, 1)
    return np.where(np.isnan(fraction), MISSING_POSITION, np.rint(fraction * MAX_POSITION)).astype(np.uint8)


class SplineWeights(NamedTuple):
    """The operand of the product for a block of genes. The last spline's weights follow from the others."""

    by_sample: Int8[Array, "splines-1 genes samples"]
    by_stratum: Int[Array, "splines genes strata"]
    sample_weight: Int[Array, ""]


def make_spline_basis(spline_count: int, degree: int, sample_count: int) -> Int8[np.ndarray, "splines 256"]:
    """Return integer weights that have the same sum at every position, and are 0 at ``MISSING_POSITION``."""
    from scipy.interpolate import BSpline

    knots = np.pad(np.linspace(0, MAX_POSITION, spline_count - degree + 1), degree, mode="edge")
    weights = BSpline.design_matrix(np.arange(MAX_POSITION + 1.0), knots, degree).toarray().T
    sample_weight = min(126, math.isqrt(np.iinfo(np.int32).max // sample_count))
    rounded = np.diff(np.rint(sample_weight * weights.cumsum(0)), axis=0, prepend=0)
    return pad_to(rounded.astype(np.int8), MISSING_POSITION + 1, axis=1)


def compute_weights(
    positions: UInt8[Array, "genes samples"],
    basis: Int8[Array, "splines 256"],
    strata: Int[Array, " samples"],
    *,
    stratum_count: int,
    has_missing: bool,
) -> SplineWeights:
    """Return spline weights. A missing value gets its stratum's mean weights, which carry no association.

    Samples in stratum ``stratum_count`` are padding, and must be at ``MISSING_POSITION``.
    """
    is_sample = (strata < stratum_count)[None]

    def sum_strata(values: Array) -> Array:
        if stratum_count == 1:
            return values.sum(-1, dtype=jnp.int32, keepdims=True)
        return jax.ops.segment_sum(values.T.astype(jnp.int32), strata, stratum_count).T

    weights = jnp.stack([spline.at[positions].get(mode="promise_in_bounds") for spline in basis[:-1]])
    if has_missing:
        present = positions != MISSING_POSITION
        count = jnp.maximum(sum_strata(present), 1)[None]
        # Rounding cumulative sums keeps the last spline's remainder within one unit of its mean.
        means = jnp.diff((sum_strata(weights).cumsum(0) + count // 2) // count, axis=0, prepend=0)
        weights = jnp.where((present | ~is_sample)[None], weights, means.astype(jnp.int8)[..., strata])
    sample_weight = basis[:, 0].sum(dtype=jnp.int32)
    sums = sum_strata(weights)
    last = sample_weight * sum_strata(is_sample) - sums.sum(0, dtype=jnp.int32)
    return SplineWeights(weights, jnp.concatenate([sums, last[None]]), sample_weight)


def compute_spline_mi(x: SplineWeights, y: SplineWeights) -> Float[Array, "height width"]:
    """Return ``sum(observed * log(observed / expected)) / n`` in float32 for every pair of two blocks.

    ``expected`` is the sum of the tables that independence predicts in each stratum. With one stratum the
    result is the plug-in MI; with more, it is a lower bound on the conditional MI.
    """
    terms = [
        count.astype(jnp.float32) * _approximate_log(jnp.maximum(count, 1).astype(jnp.float32) * inverse)
        for count, inverse in zip(_count_observed(x, y), _invert_expected(x, y), strict=True)
    ]
    return jnp.maximum(sum(terms) / _sum_table(x), 0)


def _approximate_log(values: Array) -> Array:
    """Return the log of positive normal float32 values to 1e-7, without ``jnp.log``'s slow special cases."""
    bits = lax.bitcast_convert_type(values, jnp.int32)
    exponent = (bits - _SQRT_HALF.view(np.int32)) >> 23
    x = lax.bitcast_convert_type(bits - (exponent << 23), jnp.float32) - 1
    series = functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(_LOG_COEFFICIENTS))
    return series * x + exponent.astype(jnp.float32) * math.log(2)


def _sum_table(x: SplineWeights) -> Array:
    return (x.sample_weight * x.by_stratum[:, 0].sum()).astype(jnp.float32)


def _sum_margins(x: SplineWeights) -> Int[Array, "splines genes"]:
    return x.sample_weight * x.by_stratum.sum(-1, dtype=jnp.int32)


def _count_observed(x: SplineWeights, y: SplineWeights) -> list[Array]:
    """Return one height × width array per cell, row by row; the last row and column by subtraction."""
    size, height, sample_count = x.by_sample.shape
    # Without the barrier XLA widens the operands to int32, and the product is five times slower.
    flat = lax.optimization_barrier([operand.by_sample.reshape(-1, sample_count) for operand in (x, y)])
    product = jnp.einsum("in,jn->ij", *flat, preferred_element_type=jnp.int32).reshape(size, height, size, -1)
    x_margins, y_margins = lax.optimization_barrier((_sum_margins(x), _sum_margins(y)))
    rows = [[product[a, :, b] for b in range(size)] for a in range(size)]
    rows = [[*row, x_margins[a, :, None] - sum(row)] for a, row in enumerate(rows)]
    rows.append([y_margins[b, None] - sum(column) for b, column in enumerate(zip(*rows, strict=True))])
    return [cell for row in rows for cell in row]


def _invert_expected(x: SplineWeights, y: SplineWeights) -> list[Array]:
    def invert(counts: Array) -> Array:
        return 1 / jnp.maximum(counts.astype(jnp.float32), 1e-6)

    spline_count, _, stratum_count = x.by_stratum.shape
    if stratum_count == 1:
        margins = _sum_table(x) * invert(_sum_margins(x)), invert(_sum_margins(y))
        rows, columns = lax.optimization_barrier(margins)
        return [row[:, None] * column[None] for row in rows for column in columns]
    sizes = jnp.maximum(y.by_stratum[:, :1].sum(0, keepdims=True) // y.sample_weight, 1)
    # With the means in fixed point, this float64 product is exact too.
    means = jnp.rint(y.by_stratum.astype(jnp.float64) * _FIXED_POINT_SCALE / sizes) / _FIXED_POINT_SCALE
    expected = jnp.einsum("ahs,bws->ahbw", x.by_stratum.astype(jnp.float64), means)
    return [invert(expected[a, :, b]) for a in range(spline_count) for b in range(spline_count)]


def _compute_group_mi(groups: Array, basis: Array, strata: Array, **options: Any) -> Array:
    def compute_one(positions: Array) -> Array:
        weights = compute_weights(positions, basis, strata, **options)
        return compute_spline_mi(weights, weights)

    return lax.map(compute_one, groups)


@functools.lru_cache(maxsize=64)
def compile_kernel(kernel: Callable, **options: Any) -> Callable:
    """Return ``kernel`` under jit, with ``options`` bound."""
    return jit_kernel(functools.partial(kernel, **options))


@dataclass(frozen=True)
class SplineMatrix:
    """What a worker needs to compute the MI of any pair. The first ``source_count`` genes are regulators.

    With ``subsample``, only those samples count.
    """

    positions: Positions
    basis: Int8[np.ndarray, "splines 256"]
    strata: Int[np.ndarray, " all_samples"]
    source_count: int
    subsample: Int[np.ndarray, " samples"] | None = None

    @property
    def sample_count(self) -> int:
        return len(self.strata if self.subsample is None else self.subsample)

    @property
    def gene_count(self) -> int:
        return len(self.positions.zero_positions)

    def select_samples(self, values: np.ndarray) -> np.ndarray:
        """Restrict the last axis to the subsample."""
        return values if self.subsample is None else values.take(self.subsample, axis=-1)

    def compute_mi(
        self,
        rows: Int[np.ndarray, " height"],
        columns: Int[np.ndarray, " width"],
        *,
        upper_only: bool = False,
    ) -> Float[np.ndarray, "height width"]:
        """Return the MI of every row gene with every column gene, computed in blocks of one fixed shape.

        With ``upper_only``, only the entries whose row gene precedes their column gene are valid.
        """
        height, width = self._choose_block_size(self.source_count), self._choose_block_size(self.gene_count)
        mi = np.zeros((len(rows), len(columns)), np.float32)
        row_operands = [
            (part, self._run_kernel(compute_weights, pad_to(rows[part], height)))
            for part in make_slices(len(rows), height)
        ]
        for column_part in make_slices(len(columns), width):
            y = self._run_kernel(compute_weights, pad_to(columns[column_part], width))
            with jax.enable_x64(True):
                blocks = [
                    (mi[row_part, column_part], compile_kernel(compute_spline_mi)(x, y))
                    for row_part, x in row_operands
                    if not upper_only or rows[row_part].min() < columns[column_part].max()
                ]
            for view, block in blocks:
                view[:] = np.asarray(block)[: view.shape[0], : view.shape[1]]
        return mi

    def compute_group_mi(
        self, groups: Int[np.ndarray, "groups size"]
    ) -> Float[np.ndarray, "groups size size"]:
        """Return the MI of every pair of genes in each group."""
        group_count, size = groups.shape
        padded = pad_to(groups, round_up_to_bucket(size, 2), axis=1)
        group_values = padded.shape[1] * self.sample_count
        batch_size = min(round_up_to_bucket(_MAX_BLOCK_VALUES // group_values), _GROUP_BATCH_SIZE)
        parts = [
            np.asarray(self._run_kernel(_compute_group_mi, pad_to(padded[part], batch_size)))
            for part in make_slices(group_count, batch_size)
        ]
        return np.concatenate(parts)[:group_count, :size, :size]

    def _choose_block_size(self, gene_count: int) -> int:
        return min(
            round_up_to_bucket(max(gene_count, 32)),
            round_up_to_bucket(_MAX_BLOCK_VALUES // self.sample_count),
            _CPU_BLOCK_SIZE if jax.default_backend() == "cpu" else _GPU_BLOCK_SIZE,
        )

    def _pad_samples(self, values: np.ndarray, padding: int) -> np.ndarray:
        """Select the subsample, and pad it so that similar sample counts share a compilation."""
        size = round_up_to_bucket(max(self.sample_count, 64), 8)
        return pad_to(self.select_samples(values), size, axis=-1, value=padding)

    def _run_kernel(self, kernel: Callable, genes: np.ndarray) -> Any:
        positions = self._pad_samples(self.positions.take_genes(genes.ravel()), MISSING_POSITION)
        stratum_count = round_up_to_bucket(int(self.strata.max()) + 1, 4)
        run = compile_kernel(kernel, stratum_count=stratum_count, has_missing=self.positions.has_missing)
        strata = self._pad_samples(self.strata, stratum_count)
        with jax.enable_x64(True):
            return run(positions.reshape(*genes.shape, -1), self.basis, strata)
