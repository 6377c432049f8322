"""Contingency tables of gene pairs, by the block or by explicit pair indices."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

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
    round_up,
    round_up_to_bucket,
)
from mijax.core.execution import jit_kernel
from mijax.engine.gather_kernel import GatherKernel
from mijax.engine.operands import BlockCache, GeneArrays, cache_result
from mijax.engine.table_sums import (
    LOG2_ERROR,
    AllCells,
    ApproximateSum,
    LookupSum,
    Reduction,
    SharedSampleSum,
    make_lookup_sum,
    reduce_tables,
    tabulate_fixed_point_phi,
)
from mijax.estimators import Estimator
from mijax.estimators.definitions import ESTIMATORS
from mijax.preprocessing.binned import BinnedMatrix

type Operand = tuple[jax.Array, jax.Array]

type KernelName = Literal["gather", "product"]

# The gather kernel stores the index of every sample outside a gene's largest bin.
_MAX_GATHER_INDICES = 1 << 29
# Beyond this, counting outweighs the lookups that the approximate logarithm saves, and its error matters.
_MAX_APPROXIMATE_SAMPLES = 2500
_MAX_UNROLLED_WORDS = 4


def pad_sample_count(sample_count: int) -> int:
    """Round up to a multiple that tensor cores accept, and that similar data sets share."""
    return round_up(round_up_to_bucket(sample_count, 8), 32)


class ProductKernel:
    """Counts blocks of the genes whose bin indices ``get_codes`` returns."""

    def __init__(
        self, get_codes: Callable[[np.ndarray | slice], np.ndarray], margins: np.ndarray, sample_count: int
    ) -> None:
        self.get_codes, self.margins = get_codes, margins
        self.padded_sample_count = pad_sample_count(sample_count)  # Bin 0 has no indicator, so it pads.
        self.operands = BlockCache(self._upload_operand, self.padded_sample_count)

    def reduce_block(
        self, rows: np.ndarray, columns: np.ndarray, reduction: Reduction, upper_only: bool
    ) -> jax.Array:
        """Reduce each pair's table. Rows and columns are the last two axes, and no pair is skipped."""
        return reduce_product_block(self.operands.get(rows), self.operands.get(columns), reduction)

    def _upload_operand(self, genes: np.ndarray) -> Operand:
        codes = pad_to(self.get_codes(genes), self.padded_sample_count, axis=1)
        return jax.device_put((codes, self.margins[genes].T))


@jit_kernel
def reduce_product_block(row_operand: Operand, column_operand: Operand, reduction: Reduction) -> jax.Array:
    (rows, row_margins), (columns, column_margins) = row_operand, column_operand
    counted_bins = len(row_margins) - 1

    def make_indicators(codes: jax.Array) -> jax.Array:
        bins = jnp.arange(1, counted_bins + 1, dtype=codes.dtype)[:, None, None]
        return (codes[None] == bins).astype(jnp.int8).reshape(-1, codes.shape[1])

    counts = lax.dot(make_indicators(rows), make_indicators(columns).T, preferred_element_type=jnp.int32)
    counts = counts.reshape(counted_bins, 1, len(rows), counted_bins, len(columns)).astype(row_margins.dtype)
    return reduce_tables(counts, row_margins, column_margins[None, None, 1:], reduction).squeeze(-3)


KERNELS: dict[KernelName, type[GatherKernel | ProductKernel]] = {
    "gather": GatherKernel,
    "product": ProductKernel,
}


class _FixedPointPhi(NamedTuple):
    cell_sum: LookupSum
    shared_sample_sum: SharedSampleSum
    margin_sums: np.ndarray
    total: np.int32
    unit: np.float32


@dataclass(frozen=True, eq=False)
class PairCounter:
    """Counts the pairs of one binned matrix. ``kernel_name`` overrides the choice by device."""

    binned: BinnedMatrix
    kernel_name: KernelName | None = None

    def count_block(self, rows: np.ndarray, columns: np.ndarray, *, upper_only: bool = False) -> jax.Array:
        """Return tables over the samples that both genes have: unsigned ``(bins, bins, rows, columns)``."""
        counts = self._get_ordered_kernel().reduce_block(rows, columns, AllCells(), upper_only)
        bin_count = self.binned.bin_count
        return counts if len(counts) == bin_count else counts[:bin_count, :bin_count]

    def count_pairs(self, sources: np.ndarray, targets: np.ndarray, *, jit: bool = False) -> np.ndarray:
        """Return the tables of explicit pairs on the host: int32 ``(pairs, bins, bins)``."""
        return self._get_bit_planes().map_pairs(_count_pair_tables, None, sources, targets, jit=jit)["tables"]

    def compute_block_information(
        self, rows: np.ndarray, columns: np.ndarray, estimator: Estimator
    ) -> jax.Array:
        """Return ``n * MI`` wherever ``row <= column``, summed in fixed point and rounded once to float32."""
        phi = self._tabulate_phi(estimator)
        if self.binned.are_complete(rows, columns):
            sums = self._get_sorted_kernel().reduce_block(rows, columns, phi.cell_sum, upper_only=True)
            row_sums, column_sums = phi.margin_sums[rows] - phi.total, phi.margin_sums[columns]
        else:
            sums = self._get_ordered_kernel().reduce_block(
                rows, columns, phi.shared_sample_sum, upper_only=True
            )
            row_sums, column_sums = (np.zeros(len(genes), np.int32) for genes in (rows, columns))
        return subtract_margins(sums, row_sums, column_sums, phi.unit)

    def bound_block_information(
        self, rows: np.ndarray, columns: np.ndarray, estimator: Estimator | None = None
    ) -> tuple[jax.Array, jax.Array | None]:
        """Return float32 upper bounds on ``G / 2`` and, given an estimator, on ``n * MI``.

        They hold wherever ``row <= column``. The first is too large by at most about ``n / 3000``.
        """
        sample_count, bin_count = self.binned.sample_count, self.binned.bin_count
        if sample_count > _MAX_APPROXIMATE_SAMPLES or not self.binned.are_complete(rows, columns):
            slack = np.float32(sample_count * (5e-7 + bin_count**2 * 5e-9))
            half_g = self.compute_block_information(rows, columns, ESTIMATORS["plugin"]) + slack
            if estimator is None:
                return half_g, None
            if sample_count <= _MAX_APPROXIMATE_SAMPLES:
                return half_g, self.compute_block_information(rows, columns, estimator) + slack
            return half_g, half_g + self.bound_correction(estimator)[1]
        occupancy = None if estimator is None else self.bound_correction(estimator)[0]
        sums = self._get_sorted_kernel().reduce_block(
            rows, columns, ApproximateSum(occupancy), upper_only=True
        )
        row_sums, column_sums = self._sum_margins_in_bits(estimator)
        bounds = subtract_margins(
            sums, row_sums[..., rows], column_sums[..., columns], np.float32(math.log(2))
        )
        return (bounds, None) if estimator is None else tuple(bounds)

    def pack_bit_planes(self, genes: np.ndarray) -> np.ndarray:
        """Return one bit per sample for each gene and bin: uint64 ``(genes, bins, words)``."""
        codes, bin_count = self.binned.get_codes(genes), self.binned.bin_count
        planes = np.zeros((len(genes), bin_count, self.bit_plane_bytes // bin_count), np.uint8)
        for index in range(bin_count):
            packed = np.packbits(codes == index, axis=1)
            planes[:, index, : packed.shape[1]] = packed
        return planes.view(np.uint64)

    @property
    def bit_plane_bytes(self) -> int:
        """The size of one gene's bit planes."""
        return 8 * self.binned.bin_count * round_up_to_bucket(-(-self.binned.sample_count // 64), 4)

    @cache_result
    def _get_bit_planes(self) -> GeneArrays:
        return GeneArrays(self.pack_bit_planes, self.binned.gene_count, self.bit_plane_bytes)

    def _make_kernel(
        self, get_codes: Callable[[np.ndarray | slice], np.ndarray], margins: np.ndarray
    ) -> GatherKernel | ProductKernel:
        can_gather = jax.default_backend() == "cpu" and margins[:, 1:].sum() <= _MAX_GATHER_INDICES
        kernel = KERNELS[self.kernel_name or ("gather" if can_gather else "product")]
        count_type = np.min_scalar_type(int(margins.max()))  # Narrow counts fill more vector lanes.
        return kernel(get_codes, margins.astype(count_type), self.binned.sample_count)

    @cache_result
    def _get_ordered_kernel(self) -> GatherKernel | ProductKernel:
        """Return a kernel that keeps the order of the bins, and counts missing values as one more bin."""
        return self._make_kernel(self.binned.get_codes, self._get_margins_with_missing())

    @cache_result
    def _get_sorted_kernel(self) -> GatherKernel | ProductKernel:
        """Return a kernel with unequal bins renumbered from the largest, which follows by subtraction."""
        binned, margins = self.binned, self._get_complete_margins()
        if binned.is_complete.all() and np.ptp(margins) <= 1:
            return self._make_kernel(binned.get_codes, margins)
        order = np.argsort(-margins, axis=1, kind="stable")
        new_indices = pad_to(np.argsort(order, axis=1).astype(np.uint8), binned.bin_count + 1, axis=1)
        new_indices[~binned.is_complete] = 0

        def get_codes(genes: np.ndarray | slice) -> np.ndarray:
            old_codes = binned.get_codes(genes)
            codes = np.zeros_like(old_codes)
            for old_index, new_index in enumerate(new_indices[genes].T[:-1]):
                codes += (old_codes == old_index).view(np.uint8) * new_index[:, None]
            return codes

        return self._make_kernel(get_codes, np.take_along_axis(margins, order, 1))

    def _get_margins_with_missing(self) -> np.ndarray:
        margins = self.binned.margins
        missing_counts = self.binned.sample_count - margins.sum(1)
        return np.column_stack([margins, missing_counts]) if missing_counts.any() else margins

    def _get_complete_margins(self) -> np.ndarray:
        """Return the margins, but zero for genes with missing values, which the ordered kernel counts."""
        return np.where(self.binned.is_complete[:, None], self.binned.margins, 0)

    @cache_result
    def _tabulate_phi(self, estimator: Estimator) -> _FixedPointPhi:
        wide_phi, unit = tabulate_fixed_point_phi(estimator, self.binned.sample_count, self.binned.bin_count)
        phi = wide_phi.astype(np.int32)
        padded = pad_to(phi, round_up_to_bucket(len(phi)))
        shared_sample_sum = SharedSampleSum(
            make_lookup_sum(padded, int(self._get_margins_with_missing().max())),
            LookupSum(jnp.asarray(padded), ()),
        )
        cell_sum = make_lookup_sum(padded, int(self._get_complete_margins().max()))
        margin_sums = phi[self.binned.margins].sum(1, dtype=np.int32)
        return _FixedPointPhi(cell_sum, shared_sample_sum, margin_sums, phi[-1], np.float32(unit))

    @cache_result
    def bound_correction(self, estimator: Estimator) -> tuple[np.float32, np.float32]:
        """Bound the estimator's correction: of one non-empty cell in bits, and of a whole table in nats."""
        corrections, bin_count = (
            estimator.correction(np.arange(1.0, self.binned.sample_count + 1)),
            self.binned.bin_count,
        )
        table_bound = (bin_count**2 + 1) * max(corrections.max(), 0) - 2 * bin_count * min(
            corrections.min(), 0
        )
        return np.float32(corrections.max() / math.log(2)), np.float32(table_bound)

    @cache_result
    def _sum_margins_in_bits(self, estimator: Estimator | None) -> tuple[np.ndarray, np.ndarray]:
        """Return what a row gene and a column gene subtract from an ``ApproximateSum``, less its error."""
        sample_count, estimators = (
            self.binned.sample_count,
            [ESTIMATORS["plugin"], *filter(None, [estimator])],
        )
        margins, total = self.binned.margins * 1.0, np.array([[sample_count * 1.0]])
        margin_sums, totals = (
            np.stack([each.phi(counts).sum(1) for each in estimators]) / math.log(2)
            for counts in (margins, total)
        )
        row_sums = margin_sums - totals - sample_count * (LOG2_ERROR + 2e-6 * self.binned.bin_count)
        index = 0 if estimator is None else slice(None)
        return row_sums[index].astype(np.float32), margin_sums[index].astype(np.float32)


def count_tables(source_planes: AnyArray, target_planes: AnyArray) -> AnyArray:
    """Return int32 ``(bins, bins, pairs)`` from the pairs' bit planes, in NumPy or JAX."""
    return materialize(_count_overlaps(source_planes, target_planes))


def _count_overlaps(source_planes: AnyArray, target_planes: AnyArray) -> AnyArray:
    xp = get_array_namespace(source_planes)
    if source_planes.shape[-1] > _MAX_UNROLLED_WORDS:
        overlaps = source_planes[:, :, None] & target_planes[:, None]
        return xp.bitwise_count(overlaps).sum(-1, dtype=np.int32).transpose(1, 2, 0)
    return add_all(
        xp.bitwise_count(source[:, None] & target[None]).astype(np.int32)
        for source, target in zip(source_planes.T, target_planes.T, strict=True)
    )


def _count_pair_tables(_: None, source_planes: AnyArray, target_planes: AnyArray) -> dict[str, AnyArray]:
    return {"tables": count_tables(source_planes, target_planes).transpose(2, 0, 1)}


@jit_kernel
def subtract_margins(sums: jax.Array, rows: jax.Array, columns: jax.Array, unit: jax.Array) -> jax.Array:
    return (sums - rows[..., :, None] - columns[..., None, :]).astype(jnp.float32) * unit
