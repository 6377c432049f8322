"""What both counting kernels do with counts: complete each table by subtraction, and reduce it row by row.

A kernel counts all but bin 0 of each gene, into ``(bins - 1, parts, height, bins - 1, width)``, where
``parts`` is its split of the column genes. A reduction's ``reduce_row`` gets the cells of some table rows
as a list by column, and its ``reduce_table`` gets those results for row 0 and for the other rows.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mijax.core.arrays import AnyArray, add_all, materialize, pad_to, take
from mijax.core.execution import make_slices
from mijax.engine.operands import PyTree
from mijax.estimators import Estimator

# Minimax fit of log2(1 + x) - x on [0, 1], highest power first, and a bound on its error.
_LOG2_COEFFICIENTS = (-0.0816158, 0.3186791, -0.6749429, 0.4377044, 8.76e-05)
LOG2_ERROR = 1.1e-4
_LOOKUP_SIZE = 1 << 18


class AllCells(NamedTuple):
    """Keep every cell."""

    def reduce_row(self, cells: list[jax.Array]) -> jax.Array:
        return jnp.stack(cells, -4)

    def reduce_table(self, first: jax.Array, others: jax.Array) -> jax.Array:
        return jnp.concatenate([first[None], others])


class LookupSum(NamedTuple):
    """Sum ``phi(count)`` in fixed point: exact in any order, and safe to overflow in between."""

    lookup: jax.Array
    strides: tuple[np.int32, ...]  # One for each further cell that shares an index.

    def reduce_row(self, cells: list[jax.Array]) -> jax.Array:
        def compute_index(group: list[jax.Array]) -> jax.Array:
            first, *others = (cell.astype(jnp.int32) for cell in group)
            return sum(map(jnp.multiply, others, self.strides), first)

        groups = make_slices(len(cells), 1 + len(self.strides))
        return add_all(take(self.lookup, compute_index(cells[group])) for group in groups)

    def reduce_table(self, first: jax.Array, others: jax.Array) -> jax.Array:
        return sum(others, first)


class ApproximateSum(NamedTuple):
    """Sum ``count * log2(count)`` by arithmetic, which vectorises where lookups do not.

    If ``occupancy`` is given, each non-empty cell adds it too.
    """

    occupancy: np.float32 | None = None

    def reduce_row(self, cells: list[jax.Array]) -> list[jax.Array]:
        counts = [cell.astype(jnp.int32).astype(jnp.float32) for cell in cells]
        total = add_all(count * approximate_log2(count) for count in counts)
        return [total] if self.occupancy is None else [total, add_all(jnp.minimum(cell, 1) for cell in cells)]

    def reduce_table(self, first: list[jax.Array], others: list[jax.Array]) -> jax.Array:
        total = sum(others[0], first[0])
        if self.occupancy is None:
            return total
        occupied_count = add_all(row.astype(jnp.int32) for row in (first[1], *others[1]))
        return jnp.stack(materialize([total, total + self.occupancy * occupied_count.astype(jnp.float32)]))


class SharedSampleSum(NamedTuple):
    """``n * MI`` in fixed point over the samples that both genes have. The last bin is "missing".

    Each row gives ``sum(phi(cell)) - phi(total)``, and so, with the opposite sign, do the column totals.
    """

    cell_sum: LookupSum
    total_sum: LookupSum

    def reduce_row(self, cells: list[jax.Array]) -> jax.Array:
        phi = self.total_sum if cells[0].dtype == jnp.int32 else self.cell_sum
        return phi.reduce_row(cells[:-1]) - phi.reduce_row([add_all(cells[:-1])])

    def reduce_table(self, first: jax.Array, others: jax.Array) -> jax.Array:
        return sum(others[:-1], first)


type Reduction = AllCells | LookupSum | ApproximateSum | SharedSampleSum


def approximate_log2(values: jax.Array) -> jax.Array:
    """``log2`` of float32 values to within ``LOG2_ERROR``, and finite at 0, from their bit patterns."""
    bits = lax.bitcast_convert_type(values, jnp.int32)
    fraction = (bits & 0x7FFFFF).astype(jnp.float32)
    polynomial: AnyArray = _LOG2_COEFFICIENTS[0] * 2.0**-92
    for power, coefficient in zip((3, 2, 1), _LOG2_COEFFICIENTS[1:-1], strict=True):
        polynomial = polynomial * fraction + coefficient * 2.0 ** (-23 * power)
    return polynomial * fraction + (bits.astype(jnp.float32) * 2.0**-23 + (_LOG2_COEFFICIENTS[-1] - 127))


def tabulate_fixed_point_phi(
    estimator: Estimator, sample_count: int, bin_count: int, bit_count: int = 30
) -> tuple[np.ndarray, float]:
    """Return ``phi(0 ... sample_count)`` as int64, and the unit that gives ``n * MI`` ``bit_count`` bits."""
    counts = np.arange(sample_count + 1.0)
    term_count = min(bin_count**2, sample_count) + 2 * bin_count + 1
    maximum = sample_count * math.log(bin_count) + term_count * abs(estimator.correction(counts)).max()
    unit = maximum / 2**bit_count
    return np.rint(estimator.phi(counts) / unit).astype(np.int64), unit


def make_lookup_sum(phi: np.ndarray, max_count: int) -> LookupSum:
    """Build the lookup for a kernel's cells. Lookups are slow, so up to four small counts share one."""
    if max_count**2 >= _LOOKUP_SIZE // 2:
        return LookupSum(jnp.asarray(phi), ())
    single = joint = phi[: max_count + 1]
    strides: list[np.int32] = []
    while len(strides) < 3 and len(joint) * len(single) <= _LOOKUP_SIZE:
        strides.append(np.int32(len(joint)))
        joint = np.add.outer(single, joint).ravel()
    return LookupSum(jnp.asarray(pad_to(joint, _LOOKUP_SIZE)), tuple(strides))


def reduce_tables(
    counts: jax.Array, row_margins: jax.Array, column_margins: jax.Array, reduction: Reduction
) -> jax.Array:
    """Reduce each pair's table, from the counts of all bins but 0.

    ``row_margins`` is ``(bins, height)``, and ``column_margins`` is ``(parts, 1, bins - 1, width)``.
    """

    def reduce_rows(counts: jax.Array, totals: jax.Array) -> PyTree:
        cells = [counts[..., index, :] for index in range(counts.shape[-2])]
        first_cell = functools.reduce(jnp.subtract, cells, jnp.expand_dims(totals, (-3, -1)))
        return reduction.reduce_row([first_cell, *cells])

    def complete_and_reduce(counts: jax.Array) -> tuple[jax.Array, PyTree]:
        return functools.reduce(jnp.subtract, counts, column_margins), reduce_rows(counts, row_margins[1:])

    first_row, other_rows = materialize(complete_and_reduce(materialize(counts)))
    total = reduction.reduce_table(reduce_rows(first_row, row_margins[0]), other_rows)
    if isinstance(reduction, SharedSampleSum):
        shared = (column_margins - counts[-1]).astype(jnp.int32)
        total -= reduce_rows(shared, row_margins[:-1].sum(0, dtype=jnp.int32))
    return total
