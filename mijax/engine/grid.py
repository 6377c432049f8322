"""Split the pairs of a scan into blocks of a few fixed shapes, and group the blocks into tiles of work.

Checkpoints store tiles by index, so a change to the gene order or the tiling needs a new checkpoint format.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mijax.core.arrays import round_up_to_bucket
from mijax.core.execution import count_usable_cores, make_slices
from mijax.preprocessing.binned import BinnedMatrix

MAX_BLOCK_SIZE = 4096
_CPU_BLOCK_SIZES = (64, 128, 256, 384, 512)
_GPU_BLOCK_SIZES = (64, 128, 256, 512, 1024, 2048, MAX_BLOCK_SIZE)
_CPU_BLOCK_BYTES = 1 << 27
_DISPATCH_NANOSECONDS = 250_000
_PAIRS_PER_TILE = 1 << 21


class IndexRange(NamedTuple):
    """Consecutive gene positions along one axis of a block, which is padded to ``size``."""

    start: int
    stop: int
    size: int

    def get_genes(self) -> np.ndarray:
        """Return the positions, with the last one repeated as padding."""
        return np.minimum(np.arange(self.start, self.start + self.size), self.stop - 1)

    def get_positions(self, padding: int) -> np.ndarray:
        """Return the positions as int32, padded with ``padding``."""
        positions = np.arange(self.start, self.start + self.size, dtype=np.int32)
        positions[self.stop - self.start :] = padding
        return positions


class Tile(NamedTuple):
    """The unit of work that is scheduled and saved: some blocks that share their columns."""

    rows: list[IndexRange]
    columns: IndexRange


@dataclass(frozen=True)
class PairSet:
    """The pairs of positions ``i < j`` with ``i < source_count`` and ``first_target <= j < gene_count``."""

    gene_count: int
    source_count: int
    first_target: int = 0

    @property
    def count(self) -> int:
        overlap = self.source_count - self.first_target
        return self.source_count * (self.gene_count - self.first_target) - overlap * (overlap + 1) // 2

    def get_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sources and targets of all pairs."""
        target_count = self.gene_count - self.first_target
        sources, targets = np.triu_indices(self.source_count, 1 - self.first_target, target_count)
        return sources, targets + self.first_target

    def sample(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the same ``size`` random pairs every time, or all pairs if there are no more than that."""
        rng = np.random.default_rng(0)
        if self.count <= 20 * size:  # Independent draws would often repeat a pair.
            sources, targets = self.get_indices()
            chosen = rng.permutation(self.count)[:size]
        else:
            sources = rng.integers(self.source_count, size=3 * size)
            targets = rng.integers(self.first_target, self.gene_count, 3 * size)
            chosen = np.flatnonzero(sources < targets)[:size]
        return sources[chosen], targets[chosen]


def order_genes(binned: BinnedMatrix, genes: np.ndarray) -> np.ndarray:
    """Order genes by their cost of counting, with those that have missing values last."""
    counted_samples = binned.sample_count - binned.margins[genes].max(1)
    cost = np.round(2 * np.log2((counted_samples + 1) / (np.median(counted_samples) + 1)))
    occupied_bin_counts = (binned.margins[genes] > 0).sum(1)
    return genes[np.lexsort((cost, occupied_bin_counts, ~binned.is_complete[genes]))]


def make_tiles(binned: BinnedMatrix, pairs: PairSet, block_size: int) -> list[Tile]:
    """Cover the pairs with tiles."""
    strips = make_strips(binned, pairs, block_size)
    block_count = sum(len(strip.rows) for strip in strips)
    tiles = []
    for rows, columns in strips:
        blocks_per_tile = max(min(block_count // 16, _PAIRS_PER_TILE // (rows[0].size * columns.size)), 1)
        tiles += [Tile(rows[part], columns) for part in make_slices(len(rows), blocks_per_tile)]
    return tiles


def make_strips(binned: BinnedMatrix, pairs: PairSet, block_size: int) -> list[Tile]:
    """Return one tile for each range of columns, without the blocks that lie wholly below the diagonal."""
    row_ranges = _make_ranges(binned, 0, pairs.source_count, block_size)
    strips = (
        Tile([rows for rows in row_ranges if rows.start < columns.stop], columns)
        for columns in _make_ranges(binned, pairs.first_target, pairs.gene_count, block_size)
    )
    return [strip for strip in strips if strip.rows]


def _make_ranges(binned: BinnedMatrix, start: int, stop: int, block_size: int) -> list[IndexRange]:
    """Return ranges that never mix complete genes with the slower ones that have missing values."""
    boundaries = start + 1 + np.flatnonzero(np.diff(binned.is_complete[start:stop]))
    ranges = []
    for low, high in itertools.pairwise([start, *boundaries.tolist(), stop]):
        size = min(block_size, round_up_to_bucket(max(high - low, 64)))
        ranges += [IndexRange(first, min(first + size, high), size) for first in range(low, high, size)]
    return ranges


def choose_block_size(binned: BinnedMatrix, pairs: PairSet, gpu_memory: int) -> int:
    """Balance the cost of each dispatch against the padding, within the memory for a block's counts.

    ``gpu_memory`` is that of the GPU that will count, or 0 for a CPU.
    """
    pair_nanoseconds = binned.bin_count**2 / 12 + binned.sample_count * (binned.bin_count - 1) / 300
    block_sizes: tuple[int, ...] = _CPU_BLOCK_SIZES
    memory_limit, indicator_bytes = _CPU_BLOCK_BYTES, 0
    if gpu_memory:
        pair_nanoseconds /= 100
        block_sizes, memory_limit = _GPU_BLOCK_SIZES, int(gpu_memory / (1.5 * count_usable_cores()))
        indicator_bytes = 2 * binned.bin_count * binned.sample_count

    def estimate_cost(block_size: int) -> float:
        if block_size * (4 * (binned.bin_count + 1) ** 2 * block_size + indicator_bytes) > memory_limit:
            return math.inf
        row_count = -(-pairs.source_count // block_size)
        column_count = -(-(pairs.gene_count - pairs.first_target) // block_size)
        skipped_count = row_count * (row_count - 1) // 2 if pairs.first_target == 0 else 0
        area = block_size * min(block_size, round_up_to_bucket(max(pairs.source_count, 64)))
        return (row_count * column_count - skipped_count) * (area * pair_nanoseconds + _DISPATCH_NANOSECONDS)

    return min(block_sizes, key=estimate_cost)
