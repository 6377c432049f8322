"""Memory layout, blocking and sharding of stacks of tables.

On a CPU, sums over a short last axis do not vectorise, and temporaries as large as the stack exceed the
cache. Formulas therefore move the table axes to the front, and long stacks are processed in blocks.
"""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from mijax.core.arrays import (
    AnyArray,
    get_array_namespace,
    is_traced,
    merge_trailing_axes,
    round_up_to_bucket,
    sum_axes,
)
from mijax.core.execution import make_slices, map_threaded

BLOCK_CELLS = 1 << 14
CPU_CHUNK_CELLS = 1 << 18
_ACCELERATOR_CHUNK_CELLS = 1 << 21
#: The length from which a loop over the last table axis is faster than a transposition.
MIN_VECTORIZED_LENGTH = 24


def arrange_table_axes(counts: AnyArray, axes: int) -> tuple[AnyArray, int]:
    """Move the ``axes`` table axes to the faster end of the shape; return the array and that end, 0 or -1.

    At the front, each cell is a vector across tables, which is faster unless the last axis is long.
    """
    batch_rank = counts.ndim - axes
    if counts.shape[-1] >= min(MIN_VECTORIZED_LENGTH, math.prod(counts.shape[:batch_rank])):
        return counts, -1
    moved = counts.transpose(*range(batch_rank, counts.ndim), *range(batch_rank))
    return np.ascontiguousarray(moved) if get_array_namespace(counts) is np else moved, 0


def flatten_cells(stack: jax.Array, axes: int) -> jax.Array:
    """Merge the table axes, so that XLA vectorises one loop per table, not one with a remainder per row."""
    return jax.lax.optimization_barrier(merge_trailing_axes(stack, axes))


class Tables(NamedTuple):
    """Two-way tables in the layout of :func:`arrange_table_axes`, with broadcastable totals."""

    counts: AnyArray
    rows: AnyArray
    columns: AnyArray
    n: AnyArray
    axes: tuple[int, int]

    def compute_expected(self) -> AnyArray:
        """Compute the expected counts under independence."""
        return self.rows * self.columns / get_array_namespace(self.n).where(self.n > 0, self.n, 1)

    def sum_cells(self, cells: AnyArray) -> AnyArray:
        """Sum ``cells`` over each table, keeping the table axes."""
        return cells.sum(self.axes, keepdims=True)

    def count_occupied(self) -> tuple[AnyArray, AnyArray]:
        """Count the non-empty rows and the non-empty columns."""
        return self.sum_cells(self.rows > 0), self.sum_cells(self.columns > 0)


def attach_margins(counts: AnyArray, axes: tuple[int, int] | None = None) -> Tables:
    """Compute the margins of a stack ``(..., rows, columns)``, or of one whose table axes are ``axes``."""
    if axes is None:
        counts, end = arrange_table_axes(counts, 2)
        axes = (0, 1) if end == 0 else (-2, -1)
    row_axis, column_axis = axes
    rows, columns = counts.sum(column_axis, keepdims=True), counts.sum(row_axis, keepdims=True)
    return Tables(counts, rows, columns, rows.sum(row_axis, keepdims=True), axes)


class UnrolledTables(Tables):
    """Tables whose sums are faster on a CPU, but whose last bits depend on the shape of the stack."""

    def sum_cells(self, cells: AnyArray) -> AnyArray:
        return sum_axes(cells, self.axes, keepdims=True)


def attach_unrolled_margins(counts: AnyArray) -> UnrolledTables:
    """Compute the margins of ``(rows, columns, ...)``, in a kernel of fixed shape."""
    rows, columns = (sum_axes(counts, (axis,), keepdims=True) for axis in (1, 0))
    return UnrolledTables(counts, rows, columns, sum_axes(rows, (0,), keepdims=True), (0, 1))


def spans_devices(*values: object) -> bool:
    """Return whether any value is a concrete JAX array on several devices."""
    return any(
        isinstance(value, jax.Array) and not is_traced(value) and len(value.devices()) > 1 for value in values
    )


def stays_on_device(*values: object) -> bool:
    """Return whether any value must not be copied to the host, because it is traced or sharded."""
    return is_traced(*values) or spans_devices(*values)


def may_be_sharded(*arrays: AnyArray) -> bool:
    """Return whether the compiler may partition these traced arrays.

    If so, slicing, padding or flattening their batch axes could gather them on every device. On an explicit
    mesh it is a type error, even with one device.
    """
    meshes = [jax.typeof(array).sharding.mesh for array in arrays] + [jax.sharding.get_abstract_mesh()]
    meshes = [mesh for mesh in meshes if not mesh.empty]
    if not meshes:
        # jit's in_shardings and sharding constraints leave no mark on a tracer's type.
        return jax.device_count() > 1
    return any(
        axis_type == AxisType.Explicit or (axis_type == AxisType.Auto and size > 1)
        for mesh in meshes
        for size, axis_type in zip(mesh.axis_sizes, mesh.axis_types, strict=True)
    )


def replicate_trailing_axes(array: jax.Array, axes: int) -> jax.Array:
    """On an explicit mesh, put each whole table on one device; the batch axes keep their sharding."""
    sharding = jax.typeof(array).sharding
    partitions = tuple(sharding.spec)
    if not any(partitions[-axes:]):
        return array
    mesh = sharding.mesh if is_traced(array) else array.sharding.mesh  # type: ignore[attr-defined]
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec(*partitions[:-axes])))


def broadcast_zeros(*arrays: jax.Array) -> jax.Array:
    """Return int32 zeros with the combined shape, sharding and ``shard_map`` variance of the arrays."""
    return functools.reduce(jnp.add, [jnp.zeros_like(array, jnp.int32) for array in arrays])


def map_blocks(function: Callable[[jax.Array], Any], stack: jax.Array, axes: int, block_cells: int) -> Any:
    """Apply ``function``, which returns one value per table, to blocks of a traced stack on one device."""
    batch_shape, table_shape = stack.shape[:-axes], stack.shape[-axes:]
    table_count, block_size = math.prod(batch_shape), _choose_block_size(table_shape, block_cells)
    if table_count <= 2 * block_size or jax.default_backend() != "cpu":
        return function(stack)
    tables = stack.reshape(table_count, -1)

    def write_block(index: jax.Array, results: Any) -> Any:
        # A slice that would pass the end starts earlier, so the last block overlaps the previous one.
        start = index * block_size
        block = function(jax.lax.dynamic_slice_in_dim(tables, start, block_size).reshape(-1, *table_shape))
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(write, results, block)

    fields = jax.eval_shape(function, tables[:block_size].reshape(-1, *table_shape))
    zeros = jax.tree.map(lambda field: jnp.zeros_like(tables, field.dtype, (table_count,)), fields)
    results = jax.lax.fori_loop(0, -(-table_count // block_size), write_block, zeros)
    return jax.tree.map(lambda field: field.reshape(batch_shape), results)


def stream_stack(
    compiled: Callable[[np.ndarray], Any], stack: np.ndarray, axes: int, dtype: np.dtype, pad: bool
) -> Any:
    """Compute ``compiled(stack)`` as NumPy arrays, in chunks of one shape on all cores.

    With ``pad``, long table axes are padded with zeros, so that similar shapes share a compilation.
    """
    batch_shape, table_shape = stack.shape[:-axes], stack.shape[-axes:]
    tables = stack.reshape(-1, *table_shape)
    padded_shape = tuple(round_up_to_bucket(size, 16) for size in table_shape) if pad else table_shape
    block_size = _choose_block_size(padded_shape, BLOCK_CELLS)
    # Large tables take less time per cell, so they need a larger chunk to amortise the dispatch.
    cpu_cells = CPU_CHUNK_CELLS * (2 if table_shape[-1] >= MIN_VECTORIZED_LENGTH else 1)
    chunk_cells = cpu_cells if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK_CELLS
    chunk_size = block_size * max(chunk_cells // (block_size * math.prod(padded_shape)), 1)

    buffers = threading.local()

    def evaluate_chunk(indices: slice) -> Any:
        # A new buffer for every chunk would cost page faults. Stale tables in the last chunk are discarded.
        if not hasattr(buffers, "chunk"):
            buffers.chunk = _allocate_aligned((chunk_size, *padded_shape), dtype)
        part, chunk = tables[indices], buffers.chunk
        chunk[tuple(map(slice, part.shape))] = part
        with jax.enable_x64(dtype == np.float64):
            return jax.tree.map(lambda field: np.asarray(field)[: len(part)].copy(), compiled(chunk))

    # Worker threads are outside any trace that the caller has open, so their results are concrete.
    results = map_threaded(evaluate_chunk, make_slices(len(tables), chunk_size))
    return jax.tree.map(lambda *parts: np.concatenate(parts).reshape(batch_shape), *results)


def _choose_block_size(table_shape: tuple[int, ...], block_cells: int) -> int:
    return round_up_to_bucket(block_cells // math.prod(table_shape))


def _allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate zeros on a 64-byte boundary, which JAX reads on a CPU without a copy."""
    byte_count = math.prod(shape) * dtype.itemsize
    buffer = np.zeros(byte_count + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + byte_count].view(dtype).reshape(shape)
