"""Permutation p-values and bootstrap intervals for tables, drawn on the device in the caller's precision.

A table's draws are seeded by the key and by that table alone. Its result is therefore the same in an eager
call, under jit or vmap, on any number of devices, and in any stack.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mijax.core.arrays import (
    AnyArray,
    get_array_namespace,
    is_traced,
    pad_to,
    round_up_to_bucket,
    safe_divide,
)
from mijax.core.counts import mark_valid_tables
from mijax.core.errors import InputError
from mijax.core.execution import make_slices, map_threaded
from mijax.estimators.definitions import ESTIMATORS, AnyEstimator
from mijax.estimators.shannon import compute_estimate, count_occupied_dof
from mijax.estimators.statistics import TableStatistic
from mijax.inference.results import Interval
from mijax.nulls.margins import find_distinct_vectors, get_hash_multipliers, split_by_group
from mijax.nulls.monte_carlo import compute_pvalue_from_count, compute_tie_threshold, count_exceedances
from mijax.nulls.tails import map_shards
from mijax.random.samplers import MAX_TRIALS, multinomial
from mijax.random.tables import draw_tables

_MAX_PERMUTATION_LANES = 2048
_MAX_PERMUTATION_CELLS = 1 << 21
_BOOTSTRAP_BATCH_CELLS = 1 << 17
_MAX_BOOTSTRAP_CELLS = 1 << 20


class _PermutationPlan(NamedTuple):
    """A table's permutations are drawn in chunks; ``batch_size`` tables are processed together."""

    statistic: TableStatistic
    permutation_count: int
    chunk_size: int
    batch_size: int

    @property
    def chunk_count(self) -> int:
        return -(-self.permutation_count // self.chunk_size)


def compute_permutation_pvalues(
    key: jax.Array, tables: AnyArray, observed: AnyArray, statistic: TableStatistic, permutation_count: int
) -> AnyArray:
    """Return the permutation p-values of statistics summed over strata, for ``(..., strata, rows, columns)``.

    ``tables`` and ``observed`` are validated NumPy arrays, or else JAX arrays. A NaN statistic gives NaN.
    """
    table_shape, xp = tables.shape[-3:], get_array_namespace(tables)
    lane_count = min(
        _MAX_PERMUTATION_LANES // table_shape[0], _MAX_PERMUTATION_CELLS // math.prod(table_shape)
    )
    lane_count = round_up_to_bucket(lane_count)
    chunk_size = min(lane_count, round_up_to_bucket(permutation_count))
    plan = _PermutationPlan(statistic, permutation_count, chunk_size, lane_count // chunk_size)

    totals = tables.sum((-2, -1), dtype=float)
    is_too_large = totals.max(-1) >= MAX_TRIALS + 1.0
    if xp is np and is_too_large.any():
        raise InputError(f'Permutation needs totals of at most {MAX_TRIALS}. Use method="calibrated".')
    observed = xp.where(is_too_large, np.nan, observed)
    # The rounding error of a cell's term is proportional to its deviation from the expected count.
    dtype = jax.dtypes.canonicalize_dtype(float)
    rounding_error = 2 * np.finfo(dtype).eps * xp.sqrt(totals.sum(-1) * math.prod(table_shape))
    lower_bounds = (observed - rounding_error).astype(dtype)
    if xp is np:
        counts = _count_by_margins(key, tables.reshape(-1, *table_shape), np.ravel(lower_bounds), plan)
        return compute_pvalue_from_count(observed, counts.reshape(observed.shape), permutation_count)
    tables = jnp.where(jnp.isnan(observed)[..., None, None, None], 0, tables)
    counts = _map_tables(
        functools.partial(_count_on_device, plan=plan), key, plan.batch_size, 3, tables, lower_bounds
    )
    return compute_pvalue_from_count(observed, counts, permutation_count)


def _count_on_device(
    key: jax.Array, table: jax.Array, observed: jax.Array, plan: _PermutationPlan
) -> jax.Array:
    """Count the permutations of one table whose statistic is at least ``observed``."""
    rows, columns = _sum_sorted_margins(table)

    def count_chunk(chunk_index: jax.Array) -> jax.Array:
        return count_exceedances(observed, _draw_statistics(key, rows, columns, chunk_index, plan))

    return jax.lax.map(count_chunk, jnp.arange(plan.chunk_count)).sum()


def _count_by_margins(
    key: jax.Array, tables: np.ndarray, observed: np.ndarray, plan: _PermutationPlan
) -> np.ndarray:
    """Return :func:`_count_on_device` of each table, drawing once for all tables with equal margins."""
    rows, columns = _sum_sorted_margins(tables)
    representatives, groups = find_distinct_vectors(
        *(m.reshape(len(m), math.prod(m.shape[1:])) for m in (rows, columns))
    )
    members, thresholds = split_by_group(groups), compute_tie_threshold(observed)
    batch_size = min(plan.batch_size, round_up_to_bucket(len(members)))

    def draw_chunk(task: tuple[slice, int]) -> tuple[slice, np.ndarray]:
        batch, chunk_index = task
        margins = (pad_to(margin[representatives[batch]], batch_size) for margin in (rows, columns))
        return batch, np.sort(np.asarray(_draw_batch_statistics(key, *margins, chunk_index, plan)))

    tasks = [(batch, i) for batch in make_slices(len(members), batch_size) for i in range(plan.chunk_count)]
    counts = np.zeros(len(tables), int)
    for batch, statistics in _map_tasks(draw_chunk, tasks):
        for indices, resampled in zip(members[batch], statistics, strict=False):
            counts[indices] += len(resampled) - resampled.searchsorted(thresholds[indices])
    return counts


def _sum_sorted_margins(tables: AnyArray) -> tuple[AnyArray, AnyArray]:
    xp, tables = get_array_namespace(tables), tables.astype(np.int32)
    return xp.sort(tables.sum(-1, dtype=np.int32)), xp.sort(tables.sum(-2, dtype=np.int32))


def _draw_statistics(
    key: jax.Array, rows: jax.Array, columns: jax.Array, chunk_index: jax.Array, plan: _PermutationPlan
) -> jax.Array:
    """Return one chunk of null statistics for margins ``(strata, levels)``, padded with ``-inf``."""
    key = jax.random.fold_in(_fold_in_counts(key, jnp.hstack([rows, columns])), chunk_index)
    tables = draw_tables(key, jnp.tile(rows, (plan.chunk_size, 1)), jnp.tile(columns, (plan.chunk_size, 1)))
    tables = tables.reshape(plan.chunk_size, *rows.shape, -1).astype(float)
    values = plan.statistic.compute_independence(tables, count_occupied_dof(tables[:1])).sum(-1)
    is_requested = chunk_index * plan.chunk_size + jnp.arange(plan.chunk_size) < plan.permutation_count
    return jnp.where(is_requested, values, -np.inf)


@functools.partial(jax.jit, static_argnames="plan")
def _draw_batch_statistics(
    key: jax.Array, rows: jax.Array, columns: jax.Array, chunk_index: jax.Array, plan: _PermutationPlan
) -> jax.Array:
    draw = functools.partial(_draw_statistics, key, chunk_index=chunk_index, plan=plan)
    return _map_items(draw, len(rows), rows, columns)


class _BootstrapPlan(NamedTuple):
    """The options of a bootstrap; ``batch_size`` tables are processed together."""

    axes: int
    estimator: AnyEstimator
    level: float
    resample_count: int
    unit: float
    batch_size: int


def compute_bootstrap_interval(
    key: jax.Array,
    tables: AnyArray,
    axes: int,
    estimator: AnyEstimator,
    level: float,
    resample_count: int,
    unit: float,
) -> Interval:
    """Return the bias-corrected percentile interval of tables with ``axes`` trailing axes."""
    batch_shape, table_shape = tables.shape[:-axes], tables.shape[-axes:]
    batch_size = round_up_to_bucket(_BOOTSTRAP_BATCH_CELLS // (resample_count * math.prod(table_shape)))
    plan = _BootstrapPlan(axes, estimator, level, resample_count, unit, batch_size)
    if isinstance(tables, jax.Array):
        return _bootstrap_stack(key, tables, plan)
    stack = tables.reshape(-1, *table_shape).astype(float)
    if stack.sum(tuple(range(-axes, 0))).max(initial=0) > MAX_TRIALS:
        raise InputError(f'The bootstrap needs totals of at most {MAX_TRIALS}. Use method="score".')
    if is_traced(key):
        return _bootstrap_stack(key, stack.reshape(tables.shape), plan)
    # Batches of one shape share a compilation between stacks of different lengths.
    batch_size = min(batch_size, round_up_to_bucket(len(stack)))

    def bootstrap_batch(batch: slice) -> np.ndarray:
        return np.array(_bootstrap_stack(key, pad_to(stack[batch], batch_size), plan))

    fields = np.hstack(list(_map_tasks(bootstrap_batch, make_slices(max(len(stack), 1), batch_size))))
    return Interval(*(jax.device_put(field[: len(stack)].reshape(batch_shape)) for field in fields))


@functools.partial(jax.jit, static_argnames="plan")
def _bootstrap_stack(key: jax.Array, tables: jax.Array, plan: _BootstrapPlan) -> Interval:
    bootstrap = functools.partial(_bootstrap_table, plan=plan)
    return _map_tables(bootstrap, key, plan.batch_size, plan.axes, tables.astype(float))


def _bootstrap_table(key: jax.Array, table: jax.Array, plan: _BootstrapPlan) -> Interval:
    axes, estimator, resample_count, total = plan.axes, plan.estimator, plan.resample_count, table.sum()
    # A large table is resampled in chunks, so that memory does not grow with cells times resamples.
    chunk_count = min(-(-resample_count * table.size // _MAX_BOOTSTRAP_CELLS), resample_count)
    chunk_size = -(-resample_count // chunk_count)

    def resample_chunk(key: jax.Array) -> jax.Array:
        resampled = multinomial(key, total, safe_divide(table.ravel(), total), shape=(chunk_size,))
        return compute_estimate(resampled.reshape(-1, *table.shape).astype(float), axes, estimator)

    keys = jax.random.split(_fold_in_counts(key, table), chunk_count)
    values = jax.lax.map(resample_chunk, keys).ravel()[:resample_count]
    estimate = compute_estimate(table, axes, estimator)
    # The true value of the resamples is the plug-in estimate, so their mean shows the estimator's bias.
    shift = estimate + compute_estimate(table, axes, ESTIMATORS["plugin"]) - 2 * values.mean()
    low, high = jnp.quantile(values, jnp.array([1 - plan.level, 1 + plan.level]) / 2) + shift
    is_valid = mark_valid_tables(table, axes=axes, integers=True) & (total < MAX_TRIALS + 1.0)
    fields = (estimate, values.std(ddof=1), low, high)
    return Interval(*(jnp.where(is_valid, field / plan.unit, np.nan) for field in fields))


def _fold_in_counts(key: jax.Array, counts: jax.Array) -> jax.Array:
    multipliers = get_hash_multipliers(0, counts.size).astype(np.uint32)
    return jax.random.fold_in(key, (counts.ravel().astype(np.uint32) * multipliers).sum(dtype=np.uint32))


def _map_tables(
    function: Callable[..., Any],
    key: jax.Array,
    batch_size: int,
    axes: int,
    tables: jax.Array,
    *others: jax.Array,
) -> Any:
    """Apply ``function(key, table, *others)`` to each traced table, on the device that holds it."""
    batch_shape, implementation = tables.shape[:-axes], jax.random.key_impl(key)
    key_data = jax.random.key_data(key)

    def apply_to_item(table: jax.Array, key_data: jax.Array, *items: jax.Array) -> Any:
        return function(jax.random.wrap_key_data(key_data, impl=implementation), table, *items)

    keys = jnp.broadcast_to(key_data, batch_shape + key_data.shape)
    apply_to_shard = functools.partial(_map_items, apply_to_item, batch_size)
    return map_shards(apply_to_shard, tables, keys, *others, batch_ndim=len(batch_shape))


def _map_items(function: Callable[..., Any], batch_size: int, *arrays: jax.Array) -> Any:
    """Map ``function`` over the first axis, ``batch_size`` items at a time, compiling it once."""
    item_count = len(arrays[0])
    batch_size = min(batch_size, item_count)
    if batch_size == 1:
        # Under vmap the samplers would run both branches of each condition.
        return jax.lax.map(lambda items: function(*items), arrays)
    batch_count = -(-item_count // batch_size)
    batches = [
        pad_to(array, batch_count * batch_size).reshape(batch_count, batch_size, *array.shape[1:])
        for array in arrays
    ]
    result = jax.lax.map(lambda items: jax.vmap(function)(*items), batches)
    return jax.tree.map(lambda field: field.reshape(-1, *field.shape[2:])[:item_count], result)


def _map_tasks[Task, Result](function: Callable[[Task], Result], tasks: Sequence[Task]) -> Iterator[Result]:
    """Run jitted tasks on threads, in the caller's precision and outside any trace that it has open."""
    is_x64 = jax.dtypes.canonicalize_dtype(float) == np.float64

    def run_task(task: Task) -> Result:
        with jax.enable_x64(is_x64):
            return function(task)

    # The first task runs alone, so that the kernel is compiled once.
    yield from map_threaded(run_task, tasks[:1])
    yield from map_threaded(run_task, tasks[1:])
