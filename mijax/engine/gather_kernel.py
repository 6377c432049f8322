"""The counting kernel for CPUs: sum the column genes' indicators over the samples in each bin of a row gene.

An indicator takes four bits, so a byte serves two column genes, and up to 15 samples (a *run*) can be
added before the sums are unpacked. The work is proportional to the samples outside each row gene's bin 0.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mijax.core.arrays import add_all, materialize, pad_to, round_up, round_up_to_bucket, take
from mijax.core.execution import count_usable_cores, jit_kernel, map_chunks
from mijax.engine.table_sums import Reduction, reduce_tables

_MAX_RUN_LENGTH = 15
_MAX_RUNS_PER_STEP = 8
_MICROTILE_BYTES = 1 << 18


class _Schedule(NamedTuple):
    """How a microtile iterates over its runs. Few large steps are fastest, unless they are mostly padding."""

    batches_bins: bool
    runs_per_step: int
    is_single_step: bool


def _choose_schedule(run_counts: np.ndarray) -> _Schedule:
    max_runs = run_counts.max(1)
    if max_runs.sum() * run_counts.shape[1] > 1.3 * run_counts.sum():
        return _Schedule(False, 1, False)
    runs_per_step = _choose_step_size(max(int(np.median(max_runs)), 1), _MAX_RUNS_PER_STEP)
    return _Schedule(True, runs_per_step, bool(max_runs.max() <= runs_per_step))


def _choose_step_size(total: int, max_step_size: int) -> int:
    """Return the smallest step size that covers ``total`` in as few steps as ``max_step_size`` does."""
    return -(-total // -(-total // max_step_size))


class GatherKernel:
    """Counts blocks of the genes whose bin indices ``get_codes`` returns."""

    def __init__(
        self, get_codes: Callable[[np.ndarray | slice], np.ndarray], margins: np.ndarray, sample_count: int
    ) -> None:
        self.get_codes, self.margins = get_codes, margins
        self.sample_count, self.counted_bins = sample_count, margins.shape[1] - 1
        bin_sizes = margins[:, 1:].astype(int)
        typical_size = max(int(np.quantile(bin_sizes.max(1), 0.9)), 1)
        self.run_length = _choose_step_size(typical_size, _MAX_RUN_LENGTH)
        self.run_counts = (-(-bin_sizes // self.run_length)).astype(np.int32)
        # Run 0 holds only the padding sample, and pads the genes that have fewer runs than their neighbours.
        self.first_runs = (
            1 + self.run_counts.cumsum(dtype=np.int32).reshape(bin_sizes.shape) - self.run_counts
        )
        self.schedule = _choose_schedule(self.run_counts)
        self.runs = jnp.asarray(self._build_runs())
        self.get_packed_columns = functools.lru_cache(count_usable_cores() + 1)(self._pack_columns)

    def reduce_block(
        self, rows: np.ndarray, columns: np.ndarray, reduction: Reduction, upper_only: bool
    ) -> jax.Array:
        """Reduce each pair's table. Rows and columns are the last two axes.

        With ``upper_only``, trailing microtiles in which every row gene follows every column gene are 0.
        """
        # These shapes keep the sums in cache and each row of indicators a few vectors long.
        counted_bins = self.counted_bins
        height, width = (64, 256) if counted_bins <= 4 else (32, 128) if counted_bins <= 16 else (8, 128)
        width = math.gcd(width, round_up(len(columns), 64))
        if self.schedule.batches_bins:
            row_bytes = counted_bins**2 * (self.schedule.runs_per_step // 2 + 1) * width
            height = min(max(round_up_to_bucket(_MICROTILE_BYTES // row_bytes) // 2, 2), 64)
        row_groups = np.resize(rows, round_up(len(rows), height)).reshape(-1, height)
        by_bin = [
            part[row_groups].swapaxes(1, 2) for part in (self.first_runs, self.run_counts, self.margins)
        ]
        packed = self.get_packed_columns(tuple(columns.tolist()), width)
        last_columns = np.resize(columns, round_up(len(columns), width)).reshape(-1, width).max(1)
        remaining_minima = np.minimum.accumulate(row_groups.min(1)[::-1])
        group_counts = ((remaining_minima <= last_columns[:, None]) | (not upper_only)).sum(1, dtype=np.int32)
        return reduce_gather_block(
            self.runs, by_bin, (group_counts, *packed), reduction, self.schedule, (len(rows), len(columns))
        )

    def _build_runs(self) -> np.ndarray:
        """List each gene's samples, bin by bin, in rows of ``run_length`` filled with the padding sample."""
        run_count = round_up_to_bucket(1 + int(self.run_counts.sum()), 4)
        index_type = np.min_scalar_type(round_up_to_bucket(self.sample_count + 1) - 1)
        runs = np.full((run_count, self.run_length), self.sample_count, index_type)
        prefix_masks = np.arange(self.run_length) < np.arange(self.run_length + 1)[:, None]

        def fill_runs(genes: slice) -> None:
            codes = self.get_codes(genes).ravel()
            indices, sample_count = np.flatnonzero(codes != 0), np.uint32(self.sample_count)
            keys = indices.astype(np.uint32)
            keys += (keys // sample_count * np.uint32(self.counted_bins) + codes.take(indices)) * sample_count
            keys.sort()  # By gene, bin and sample.
            keys -= keys // sample_count * sample_count
            sizes, counts = self.margins[genes, 1:].ravel(), self.run_counts[genes].ravel()
            lengths = np.full(counts.sum(), self.run_length, np.uint8)
            lengths[counts.cumsum()[counts > 0] - 1] = (sizes[counts > 0] - 1) % self.run_length + 1
            runs[self.first_runs[genes.start, 0] :][: len(lengths)][prefix_masks.take(lengths, 0)] = keys

        map_chunks(fill_runs, len(self.margins), max((1 << 17) // self.sample_count, 1))
        return runs

    def _pack_columns(self, columns: tuple[int, ...], width: int) -> tuple[jax.Array, jax.Array]:
        genes = np.resize(columns, round_up(len(columns), width))
        halves = self.get_codes(genes).reshape(-1, 2, width // 2, self.sample_count).swapaxes(2, 3)
        halves = pad_to(np.ascontiguousarray(halves), round_up_to_bucket(self.sample_count + 1, 4), axis=2)
        margins = self.margins[genes, 1:].reshape(-1, 2, 1, width // 2, self.counted_bins).swapaxes(3, 4)
        words = np.empty((len(halves), halves.shape[2], self.counted_bins, width // 2), np.uint8)
        for index in range(self.counted_bins):
            indicators = (halves == index + 1).view(np.uint8)
            words[:, :, index] = indicators[:, 0] + 16 * indicators[:, 1]
        return jax.device_put((words.reshape(*words.shape[:2], -1), margins))


@functools.partial(jit_kernel, static_argnums=(4, 5))
def reduce_gather_block(
    runs: jax.Array,
    rows: list[jax.Array],
    columns: tuple[jax.Array, ...],
    reduction: Reduction,
    schedule: _Schedule,
    shape: tuple[int, int],
) -> jax.Array:
    @jax.jit  # Traced once, for both its shape and its values.
    def reduce_microtile(row: list[jax.Array], words: jax.Array, column_margins: jax.Array) -> jax.Array:
        *by_bin, row_margins = row

        def count_bins(bins: list[jax.Array]) -> jax.Array:
            return _count_runs(runs, bins[0], bins[1], words, schedule, row_margins.dtype)

        counts = count_bins(by_bin) if schedule.batches_bins else lax.map(count_bins, by_bin)
        counts = counts.reshape(*counts.shape[:-1], *column_margins.shape[2:])
        return reduce_tables(counts, row_margins, column_margins, reduction)

    def reduce_column_group(column: tuple[jax.Array, ...]) -> jax.Array:
        def reduce_row_group(index: jax.Array | int) -> jax.Array:
            return reduce_microtile([part[index] for part in rows], *column[1:])

        microtile = jax.eval_shape(reduce_row_group, 0)
        return lax.fori_loop(
            jnp.int32(0),
            column[0],
            lambda index, results: lax.dynamic_update_index_in_dim(
                results, reduce_row_group(index), index, 0
            ),
            jnp.zeros((len(rows[0]), *microtile.shape), microtile.dtype),
        )

    # (column group, row group, ..., half, row, column) -> (..., rows, columns)
    results = jnp.moveaxis(lax.map(reduce_column_group, columns), (1, -2, 0, -3), (-5, -4, -3, -2))
    block = results.reshape(*results.shape[:-5], results.shape[-5] * results.shape[-4], -1)
    return block[..., : shape[0], : shape[1]]


def _count_runs(
    runs: jax.Array,
    first_runs: jax.Array,
    run_counts: jax.Array,
    words: jax.Array,
    schedule: _Schedule,
    dtype: np.dtype,
) -> jax.Array:
    """Return counts ``(..., half, height, words)`` for the runs of some bins, ``(..., height)``."""
    is_low_half = (jnp.arange(2) == 0).reshape(*[1] * (first_runs.ndim - 1), 2, 1, 1)

    def sum_runs(samples: jax.Array) -> jax.Array:
        return add_all(take(words, samples[..., index]) for index in range(samples.shape[-1]))

    def count_step(step: jax.Array | int) -> jax.Array:
        run = step * schedule.runs_per_step + jnp.arange(schedule.runs_per_step, dtype=jnp.int32)
        run = run.reshape(-1, *[1] * first_runs.ndim)
        samples = take(runs, jnp.where(run < run_counts[None], first_runs[None] + run, 0)).astype(jnp.int32)
        sums = materialize(sum_runs(materialize(samples)))[..., None, :, :]
        return add_all(jnp.where(is_low_half, part & 15, part >> 4).astype(dtype) for part in sums)

    if schedule.is_single_step:
        return count_step(0)
    step_count = -(-run_counts.max() // schedule.runs_per_step)
    zeros = jnp.zeros_like(jax.eval_shape(count_step, 0))
    return lax.fori_loop(jnp.int32(0), step_count, lambda step, total: total + count_step(step), zeros)
