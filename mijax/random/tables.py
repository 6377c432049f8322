"""Random tables with fixed margins, and the hypergeometric distribution of their cells.

Functions of ``(total, row, column)`` describe one cell of a 2 x 2 table given its margins. They require the
smallest corner: ``row`` and ``column`` at most half of ``total``.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from mijax.core.arrays import AnyArray, deviance, get_array_namespace, is_traced, pad_to, round_up_to_bucket
from mijax.core.batching import broadcast_zeros, may_be_sharded, stays_on_device
from mijax.core.counts import prepare_counts
from mijax.core.errors import InputError
from mijax.core.keys import Seed, as_key
from mijax.random.samplers import CPU_LANE_COUNT, MAX_TRIALS, resolve_batch_shape

__all__ = ["random_tables"]

# Inversion takes a dozen steps per standard deviation; above this variance rejection is cheaper.
_MAX_INVERSION_VARIANCE = 150
# Inversion excludes values whose probability relative to the mode is below this.
_MIN_RELATIVE_WEIGHT = 1e-12

type _LoopState = tuple[Any, ...]


class ModalTable(NamedTuple):
    """The most probable table ``[[a, b], [c, d]]``. Every other adds a shift to ``a`` and ``d``."""

    a: AnyArray
    b: AnyArray
    c: AnyArray
    d: AnyArray

    def advance_weights(self, step: AnyArray, up: AnyArray, down: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Compute the weights of the shifts ``step`` and ``-step`` from those one step nearer the mode."""
        a, b, c, d = self
        up_factor, down_factor = (b - step + 1) * (c - step + 1), (a - step + 1) * (d - step + 1)
        return up * up_factor / ((a + step) * (d + step)), down * down_factor / ((b + step) * (c + step))


class _BlockKeys(NamedTuple):
    """One key for each block of ``lane_count`` consecutive tables."""

    keys: Array
    lane_count: int

    def draw_uniform(self, batch_shape: tuple[int, ...], leading_shape: tuple[int, ...] = ()) -> Array:
        values = jax.vmap(
            lambda key: jax.random.uniform(key, (*leading_shape, self.lane_count)), out_axes=-2
        )(self.keys)
        return values.reshape(*leading_shape, -1)[..., : math.prod(batch_shape)].reshape(
            leading_shape + batch_shape
        )

    def split(self, count: int) -> Array:
        return jax.vmap(lambda key: jax.random.split(key, count), out_axes=1)(self.keys)

    def with_keys(self, keys: Array) -> "_BlockKeys":
        return _BlockKeys(keys, self.lane_count)


def random_tables(
    key: Seed, rows: ArrayLike, columns: ArrayLike, *, shape: int | Sequence[int] | None = None
) -> Int[Array, "*batch rows columns"]:
    """Draw tables of two independent variables, given their row and column totals.

    This is the distribution that permuting one variable gives. Each cell is hypergeometric given those before
    it, so time and memory do not grow with ``n``.

    Parameters
    ----------
    key
        A JAX random key, an integer or a NumPy generator.
    rows, columns
        Integer totals of shape ``(..., rows)`` and ``(..., columns)``, with equal sums below ``2**31``.
    shape
        The batch shape, to which the leading axes of the totals are broadcast.

    Returns
    -------
    jax.Array
        int32 counts, sharded like the totals. Invalid totals raise :class:`~mijax.InputError` in an eager
        call. Under jit their table is filled with -1, for which every estimator returns NaN.

    Examples
    --------
    >>> tables = random_tables(jax.random.key(0), [3, 4], [2, 5], shape=100)
    >>> tables.shape, tables[0].sum(1).tolist(), tables[0].sum(0).tolist()
    ((100, 2, 2), [3, 4], [2, 5])
    """
    key = as_key(key)
    margins = [prepare_counts(totals, axes=1, integers=True) for totals in (rows, columns)]
    batch_shape = resolve_batch_shape(
        {"rows": margins[0].shape[:-1], "columns": margins[1].shape[:-1]}, shape
    )
    margins = [totals[(None,) * (len(batch_shape) + 1 - totals.ndim)] for totals in margins]
    xp, is_valid = get_array_namespace(*margins), _are_margins_valid(*margins)
    if not is_traced(is_valid) and not is_valid.all():
        raise InputError(f"rows and columns must have the same sum, of at most {MAX_TRIALS}.")
    is_valid = xp.broadcast_to(is_valid, batch_shape)
    margins = [xp.where(is_valid[..., None], totals, 0).astype("int32") for totals in margins]

    table_count, table_shape = math.prod(batch_shape), tuple(totals.shape[-1] for totals in margins)
    lane_count = min(round_up_to_bucket(table_count), CPU_LANE_COUNT)
    block_count = round_up_to_bucket(-(-table_count // lane_count), 4)
    if stays_on_device(key, *margins) and may_be_sharded(key, *margins):
        tables = _draw_sharded(key, *margins, block_count, lane_count)
    else:
        flattened = (totals.reshape(table_count, totals.shape[-1]) for totals in margins)
        blocks = (pad_to(totals, block_count * lane_count) for totals in flattened)
        tables = _draw_blocks(key, *(totals.reshape(block_count, lane_count, -1) for totals in blocks))
        # Trimming on the host needs no compilation for each new batch shape.
        tables = tables if is_traced(tables) else np.asarray(tables)
        tables = tables.reshape(-1, *table_shape)[:table_count].reshape(batch_shape + table_shape)
    return jnp.where(is_valid[..., None, None], tables, -1) if is_traced(tables) else jax.device_put(tables)


def draw_tables(key: Array, rows: Array, columns: Array) -> Array:
    """Draw tables ``(..., rows, columns)`` from unchecked totals ``(..., rows)`` and ``(..., columns)``."""
    return _draw_cells(_BlockKeys(as_key(key)[None], math.prod(rows.shape[:-1])), rows, columns)


def find_modal_table(total: AnyArray, row: AnyArray, column: AnyArray) -> tuple[AnyArray, ModalTable]:
    """Return the corner's most probable count in the dtype of the totals, and its floating-point table."""
    xp = get_array_namespace(total)
    a = xp.floor((row + 1.0) * (column + 1.0) / (total + 2.0)).astype(total.dtype)
    cells = (a, row - a, column - a, total - row - column + a)
    return a, ModalTable(*(cell.astype(float) for cell in cells))


def compute_hypergeometric_moments(
    total: AnyArray, row: AnyArray, column: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Compute the corner's mean and variance from floating-point totals."""
    n = get_array_namespace(total).maximum(total, 2)
    mean = row * column / n
    return mean, mean * (1 - row / n) * (n - column) / (n - 1)


def _are_margins_valid(rows: AnyArray, columns: AnyArray) -> AnyArray:
    def is_in_range(totals: AnyArray) -> AnyArray:
        return ((totals >= 0) & (totals % 1 == 0)).all(-1) & (totals.astype(float).sum(-1) <= MAX_TRIALS)

    return (
        is_in_range(rows) & is_in_range(columns) & (rows.astype(int).sum(-1) == columns.astype(int).sum(-1))
    )


@jax.jit
def _draw_blocks(key: Array, rows: Array, columns: Array) -> Array:
    return jax.lax.map(lambda block: draw_tables(*block), (jax.random.split(key, len(rows)), rows, columns))


@jax.jit(static_argnums=(3, 4))
def _draw_sharded(key: Array, rows: Array, columns: Array, block_count: int, lane_count: int) -> Array:
    """Make the draws of :func:`_draw_blocks`, reshaping only the random numbers, which are replicated."""
    return _draw_cells(_BlockKeys(jax.random.split(key, block_count), lane_count), rows, columns)


def _draw_cells(keys: _BlockKeys, rows: Array, columns: Array) -> Array:
    def draw_cell(state: _LoopState, column: _LoopState) -> tuple[_LoopState, Array]:
        (total, row_total), (cell_keys, column_total) = state, column
        cell = _draw_hypergeometric(keys.with_keys(cell_keys), total, column_total, row_total)
        return (total - column_total, row_total - cell), cell

    def draw_row(remaining: Array, row: _LoopState) -> tuple[Array, Array]:
        row_keys, row_total = row
        start = remaining.sum(0, dtype=remaining.dtype), row_total
        cell_keys = keys.with_keys(row_keys).split(len(remaining) - 1)
        (_, last_cell), cells = jax.lax.scan(draw_cell, start, (cell_keys, remaining[:-1]))
        cells = jnp.concatenate([cells, last_cell[None]])
        return remaining - cells, cells

    # Loop states must have the sharding and the shard_map variance of all inputs from the start.
    key_word = jax.random.key_data(keys.keys)[0, 0]
    zeros = broadcast_zeros(rows[..., :1], columns[..., :1], key_word)
    rows, columns = (jnp.moveaxis(totals + zeros, -1, 0) for totals in (rows, columns))
    last_row, cells = jax.lax.scan(draw_row, columns, (keys.split(len(rows) - 1), rows[:-1]))
    return jnp.moveaxis(jnp.concatenate([cells, last_row[None]]), (0, 1), (-2, -1))


def _draw_hypergeometric(keys: _BlockKeys, total: Array, marked: Array, drawn: Array) -> Array:
    """Draw how many of ``drawn`` items out of ``total`` are ``marked``, for integer arrays of one shape."""
    # Drawing the smallest cell of the 2 x 2 table keeps its mean accurate in float32.
    row, column = jnp.minimum(marked, total - marked), jnp.minimum(drawn, total - drawn)
    mean, variance = compute_hypergeometric_moments(
        total.astype(float), row.astype(float), column.astype(float)
    )
    modal_count, mode = find_modal_table(total, row, column)
    uses_inversion = variance <= _MAX_INVERSION_VARIANCE
    inversion_keys, rejection_keys = map(keys.with_keys, keys.split(2))
    shift = _draw_shift_by_inversion(inversion_keys, mode, uses_inversion)
    shift += _draw_shift_by_rejection(rejection_keys, mode, mean - mode.a, variance, ~uses_inversion)
    corner = modal_count + shift.astype(total.dtype)
    corner = jnp.where(row == marked, corner, column - corner)
    return jnp.where(column == drawn, corner, marked - corner)


def _draw_shift_by_inversion(keys: _BlockKeys, mode: ModalTable, mask: Array) -> Array:
    """Step outwards from the mode twice: to sum the weights, then to find a random fraction of that sum."""

    def add_weights(state: _LoopState) -> _LoopState:
        step, up, down, total = state
        return step + 1, *mode.advance_weights(step + 1, up, down), total + up + down

    def subtract_weights(state: _LoopState) -> _LoopState:
        step, up, down, remaining, shift = state
        candidate = jnp.where((remaining <= up) | (down == 0), step, -step)
        shift = jnp.where((remaining > 0) & (up + down > 0), candidate, shift)
        return step + 1, *mode.advance_weights(step + 1, up, down), remaining - up - down, shift

    weight = mask.astype(mode.a.dtype)
    first_step = _make_step_counter(mask).astype(weight.dtype) + 1
    start = (first_step, *mode.advance_weights(first_step, weight, weight))
    last_step, _, _, total = jax.lax.while_loop(
        lambda state: (state[1] + state[2]).max() > _MIN_RELATIVE_WEIGHT, add_weights, (*start, weight)
    )
    state = (*start, keys.draw_uniform(mask.shape) * total - 1, jnp.zeros_like(weight))
    return jax.lax.while_loop(
        lambda state: (state[0] < last_step) & (state[3].max() > 0), subtract_weights, state
    )[-1]


def _draw_shift_by_rejection(
    keys: _BlockKeys, mode: ModalTable, mean: Array, variance: Array, mask: Array
) -> Array:
    """Apply Stadlober's ratio-of-uniforms method, which accepts about 7 proposals in 10."""
    width = math.sqrt(8 / math.e) * jnp.sqrt(variance + 0.5) + 3 - math.sqrt(12 / math.e)

    def propose_shift(state: _LoopState) -> _LoopState:
        attempt, is_pending, shift = state
        attempt_keys = keys.with_keys(jax.vmap(jax.random.fold_in, (0, None))(keys.keys, attempt))
        u, v = attempt_keys.draw_uniform(mask.shape, (2,))
        proposal = jnp.floor(mean + 0.5 + width * (v - 0.5) / (1 - u))
        is_in_support = (proposal >= -mode.a) & (proposal <= jnp.minimum(mode.b, mode.c))
        is_accepted = is_pending & is_in_support & (2 * jnp.log1p(-u) <= _compute_log_weight(mode, proposal))
        return attempt + 1, is_pending & ~is_accepted, jnp.where(is_accepted, proposal, shift)

    start = (_make_step_counter(mask), mask, jnp.zeros_like(mean))
    return jax.lax.while_loop(lambda state: state[1].any(), propose_shift, start)[-1]


def _make_step_counter(mask: Array) -> Array:
    """Return 0. On an explicit mesh, JAX cannot vmap a while loop whose state starts from a constant."""
    return 0 * mask.sum(dtype=jnp.int32)


def _compute_log_weight(mode: ModalTable, shift: Array) -> Array:
    """Compute ``log P(shift) - log P(0)`` by Stirling's series about ``count + 1/2``, for large cells."""
    a, b, c, d = (cell + 0.5 for cell in mode)
    cell_pairs = ((a, a + shift), (b, b - shift), (c, c - shift), (d, d + shift))
    curvature = sum(deviance(new, old) + (1 / old - 1 / new) / 24 for old, new in cell_pairs)
    return shift * jnp.log(b * c / (a * d)) - curvature
