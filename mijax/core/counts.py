"""Validate stacks of count tables, and evaluate formulas on them.

A *formula* takes floating-point counts with any leading axes, uses :func:`get_array_namespace` for its array
functions, and returns an array or a NamedTuple of arrays with one value per table. To accept sharded stacks
it must not flatten the leading axes. An invalid table raises in an eager call, and gives NaN when traced.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mijax.core.arrays import AnyArray, get_array_namespace, is_sparse, is_traced, merge_trailing_axes
from mijax.core.batching import (
    BLOCK_CELLS,
    CPU_CHUNK_CELLS,
    MIN_VECTORIZED_LENGTH,
    arrange_table_axes,
    map_blocks,
    may_be_sharded,
    replicate_trailing_axes,
    spans_devices,
    stream_stack,
)
from mijax.core.errors import InputError
from mijax.core.execution import jit_kernel, make_slices

if TYPE_CHECKING:
    from scipy import sparse

type Formula = Callable[..., Any]

#: The largest dense table that is built from labels or from a sparse table.
MAX_DENSE_CELLS = 1 << 28
BINNING_REMEDY = "To count measurements, bin them with mijax.discretize, then use mijax.crosstab."
PLUGIN_REMEDY = f'For weights or probabilities, pass estimator="plugin". {BINNING_REMEDY}'

_SHAPE_NAMES = {
    1: "(..., categories)",
    2: "(..., rows, columns)",
    3: "(..., strata, rows, columns), or (..., x, y, z)",
}
# NumPy finishes a small stack, or a few large tables, in less time than XLA needs to compile.
_MAX_HOST_CELLS = 1 << 15
_MAX_SHORT_STACK_TABLES = 8
_MAX_SHORT_STACK_CELLS = 1 << 22
# Three times as fast as device_put, but compiled for each shape.
_put_scalars = jax.jit(lambda scalars: scalars)


class _Evaluation(NamedTuple):
    """A formula with its options and its requirements on the counts; the key of the compilation cache."""

    formula: Formula
    options: tuple[tuple[str, Hashable], ...]
    axes: int
    integers: bool
    pad: bool
    accepts_sparse: bool = False
    fraction_remedy: str = BINNING_REMEDY

    def apply(self, counts: AnyArray) -> Any:
        return self.formula(counts, **dict(self.options))

    def check_values(self, counts: "np.ndarray | sparse.coo_array") -> None:
        _check_values(counts, self.integers, self.fraction_remedy)


def evaluate(
    formula: Formula,
    counts: ArrayLike,
    *,
    axes: int,
    integers: bool,
    pad: bool = True,
    accepts_sparse: bool = False,
    fraction_remedy: str = BINNING_REMEDY,
    **options: Hashable,
) -> Any:
    """Apply a formula to tables of ``axes`` trailing axes; return JAX arrays in the caller's precision.

    Parameters
    ----------
    integers
        Whether the formula requires integer counts.
    pad
        Whether the formula ignores zero padding.
    accepts_sparse
        Whether the formula accepts one large table as a float64 COO array without empty rows or columns.
    fraction_remedy
        The remedy in the error for a fractional count.
    options
        Keyword arguments of the formula.
    """
    evaluation = _Evaluation(
        formula, (*options.items(),), axes, integers, pad, accepts_sparse, fraction_remedy
    )
    if is_traced(counts):
        stack = convert_to_jax_counts(counts, axes=axes)
        # Within the caller's jit, XLA splits the loops of a large block over the cores.
        block_cells = CPU_CHUNK_CELLS if stack.shape[-1] >= MIN_VECTORIZED_LENGTH else BLOCK_CELLS
        return _evaluate_traced(evaluation, stack, None if may_be_sharded(stack) else block_cells)
    if _should_evaluate_on_device(counts):
        return _evaluate_on_device(evaluation, convert_to_jax_counts(counts, axes=axes))
    result = _evaluate_from_host(evaluation, counts, jax.dtypes.canonicalize_dtype(float))
    return jax.device_put(result) if jax.tree.leaves(result)[0].ndim else _put_scalars(result)


def evaluate_float64(
    formula: Formula, counts: ArrayLike, *, axes: int, integers: bool, pad: bool = True, **options: Hashable
) -> Any:
    """Apply a formula to concrete counts as :func:`evaluate` does, in float64; return NumPy arrays."""
    evaluation = _Evaluation(formula, (*options.items(),), axes, integers, pad)
    if _should_evaluate_on_device(counts):
        with jax.enable_x64(True):
            return jax.device_get(_evaluate_on_device(evaluation, convert_to_jax_counts(counts, axes=axes)))
    return _evaluate_from_host(evaluation, counts, np.dtype(float))


def validate_counts(
    counts: ArrayLike, *, axes: int, integers: bool, fraction_remedy: str = BINNING_REMEDY
) -> np.ndarray:
    """Convert concrete counts to a dense NumPy array; the error gives the index of an invalid count."""
    stack = _convert_to_numpy(counts, axes)
    _check_values(stack, integers, fraction_remedy)
    return stack


def convert_to_jax_counts(counts: ArrayLike, *, axes: int) -> jax.Array:
    """Convert counts to one JAX array, checking only its shape and dtype."""
    stack = jnp.asarray(counts)
    _check_layout(stack, axes)
    return replicate_trailing_axes(stack, axes)


def prepare_counts(
    counts: ArrayLike, *, axes: int, integers: bool, fraction_remedy: str = BINNING_REMEDY
) -> AnyArray:
    """Validate counts as far as possible. Traced and sharded counts stay JAX arrays; others become NumPy."""
    if is_traced(counts):
        return convert_to_jax_counts(counts, axes=axes)
    if spans_devices(counts):
        stack = convert_to_jax_counts(counts, axes=axes)
        _check_device_values(stack, integers, fraction_remedy)
        return stack
    return validate_counts(counts, axes=axes, integers=integers, fraction_remedy=fraction_remedy)


def put_counts_on_device(counts: np.ndarray) -> jax.Array:
    """Convert integer counts to a JAX array, or raise if they would overflow its integer dtype."""
    limit = np.iinfo(jax.dtypes.canonicalize_dtype(int)).max
    if counts.max(initial=0) > limit:
        raise InputError(f"Counts above {limit} need 64 bits. Call this inside `with jax.enable_x64(True):`.")
    return jax.device_put(counts.astype(int))


def mark_valid_tables(counts: AnyArray, *, axes: int, integers: bool) -> AnyArray:
    """Mark the non-empty tables whose counts are finite, non-negative and, if required, integer."""
    return _has_positive_total(_set_invalid_to_nan(counts, integers), axes)


def _set_invalid_to_nan(counts: AnyArray, integers: bool) -> AnyArray:
    xp = get_array_namespace(counts)
    is_valid = counts >= 0
    if integers:
        is_valid &= counts == xp.floor(counts)
    return xp.where(is_valid, counts, xp.nan)


@functools.partial(jax.jit, static_argnames="integers")
def _has_invalid_count(counts: jax.Array, integers: bool) -> jax.Array:
    return ~jnp.isfinite(_set_invalid_to_nan(counts.astype(float), integers)).all()


def _check_device_values(counts: jax.Array, integers: bool, fraction_remedy: str) -> None:
    """Check counts on their devices; they are copied to the host only to locate an invalid one."""
    has_invalid_count = _has_invalid_count(counts, integers)
    if not is_traced(has_invalid_count) and has_invalid_count:
        _check_values(np.asarray(counts), integers, fraction_remedy)


def _has_positive_total(counts: AnyArray, axes: int) -> AnyArray:
    counts, end = arrange_table_axes(counts, axes)
    table_axes = range(axes) if end == 0 else range(-1, -axes - 1, -1)
    # These are the same operations as in attach_margins, so XLA computes them once.
    for axis in table_axes:
        counts = counts.sum(axis, keepdims=True)
    return ((counts > 0) & (counts < np.inf)).squeeze(tuple(table_axes))


def _convert_to_numpy(counts: Any, axes: int) -> np.ndarray:
    if is_sparse(counts):
        if math.prod(counts.shape) > MAX_DENSE_CELLS:
            raise InputError(
                f"This call needs a dense table, and shape {counts.shape} exceeds the limit of "
                f"{MAX_DENSE_CELLS:,} cells. Remove empty rows and columns, or merge categories."
            )
        counts = counts.toarray()
    try:
        stack = np.asarray(counts)
        if stack.dtype == object:
            stack = stack.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(
            "Counts must be a rectangular array of numbers. Pad smaller tables with zeros, "
            "or tabulate labels with mijax.crosstab."
        ) from error
    _check_layout(stack, axes)
    return stack


def _check_layout(counts: AnyArray, axes: int) -> None:
    if counts.dtype.kind in "USMmc":
        raise InputError(f"Counts must be real numbers, not {counts.dtype}. Tabulate with mijax.crosstab.")
    if counts.ndim < axes or 0 in counts.shape[-axes:]:
        expected = _SHAPE_NAMES.get(axes, f"(..., {axes} non-empty table axes)")
        raise InputError(f"Counts must have shape {expected}, not {counts.shape}. {BINNING_REMEDY}")


def _check_values(counts: Any, integers: bool, fraction_remedy: str) -> None:
    values = counts.data if is_sparse(counts) else counts

    def raise_if_any(is_invalid: np.ndarray, requirement: str) -> None:
        if is_invalid.any():
            index = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
            location = [axis[index] for axis in counts.coords] if is_sparse(counts) else index
            raise InputError(
                f"Found {values[index]} at {tuple(map(int, location))}, but counts must be {requirement}"
            )

    if values.dtype.kind == "f":
        raise_if_any(~np.isfinite(values), "finite. Put 0 in empty cells.")
    raise_if_any(values < 0, f"non-negative. {BINNING_REMEDY}")
    if integers and values.dtype.kind == "f":
        raise_if_any(values != np.floor(values), f"integers here. {fraction_remedy}")


def _evaluate_traced(evaluation: _Evaluation, counts: jax.Array, block_cells: int | None) -> Any:
    """Evaluate with NaN for invalid tables, in blocks unless ``block_cells`` is None."""
    axes, check_integers = evaluation.axes, evaluation.integers and jnp.issubdtype(counts.dtype, jnp.floating)

    def evaluate_block(block: jax.Array) -> Any:
        # Most formulas need the total anyway, so propagating NaN through it costs almost nothing.
        if block_cells and axes > 1 and block.shape[-1] >= MIN_VECTORIZED_LENGTH:
            cells = _set_invalid_to_nan(merge_trailing_axes(block, axes).astype(float), check_integers)
            block = jax.lax.optimization_barrier(cells).reshape(block.shape)
        else:
            block = _set_invalid_to_nan(block.astype(float), check_integers)
        is_valid = _has_positive_total(block, axes)
        return jax.tree.map(lambda field: jnp.where(is_valid, field, jnp.nan), evaluation.apply(block))

    @jax.custom_jvp
    def evaluate_stack(stack: jax.Array) -> Any:
        return map_blocks(evaluate_block, stack, axes, block_cells) if block_cells else evaluate_block(stack)

    @evaluate_stack.defjvp
    def differentiate_stack(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Any, Any]:
        # There are no blocks here: reverse mode would accumulate a gradient of the whole stack for each one.
        result, derivative = jax.jvp(evaluate_block, primals, tangents)
        total_tangent = tangents[0].astype(float).sum(range(-axes, 0))

        def propagate_nan(field: jax.Array, tangent: jax.Array) -> jax.Array:
            # The jnp.where that selects a NaN value would give it a zero gradient.
            return tangent + jnp.where(jnp.isnan(field), jnp.nan, 0) * total_tangent

        return result, jax.tree.map(propagate_nan, result, derivative)

    return evaluate_stack(counts)


def _should_evaluate_on_device(counts: ArrayLike) -> bool:
    return spans_devices(counts) or (
        isinstance(counts, jax.Array)
        and counts.size > _MAX_HOST_CELLS
        and any(device.platform != "cpu" for device in counts.devices())
    )


def _evaluate_on_device(evaluation: _Evaluation, counts: jax.Array) -> Any:
    result = _compile_evaluation(evaluation, counts.shape, None)(counts)
    if not is_traced(*jax.tree.leaves(result)) and jnp.isnan(jax.tree.leaves(result)[0]).any():
        _check_device_values(counts, evaluation.integers, evaluation.fraction_remedy)
    return result


def _evaluate_from_host(evaluation: _Evaluation, counts: Any, dtype: np.dtype) -> Any:
    if is_sparse(counts) and math.prod(counts.shape) > _MAX_HOST_CELLS:
        if evaluation.accepts_sparse and counts.ndim == evaluation.axes:
            table = _remove_empty_categories(_validate_sparse(evaluation, counts))
            return _evaluate_in_numpy(evaluation, table, table.nnz > 0, dtype)
        if evaluation.pad and evaluation.axes == 1:
            return _evaluate_sparse_vectors(evaluation, _validate_sparse(evaluation, counts), dtype)

    stack, axes = _convert_to_numpy(counts, evaluation.axes), evaluation.axes
    is_short = math.prod(stack.shape[:-axes]) <= _MAX_SHORT_STACK_TABLES
    if stack.size <= (_MAX_SHORT_STACK_CELLS if is_short else _MAX_HOST_CELLS):
        evaluation.check_values(stack)
        return _evaluate_in_numpy(evaluation, stack.astype(float), stack.any(tuple(range(-axes, 0))), dtype)

    def evaluate_chunk(chunk: np.ndarray) -> Any:
        return _compile_evaluation(evaluation, chunk.shape, BLOCK_CELLS)(chunk)

    result = stream_stack(evaluate_chunk, stack, axes, dtype, evaluation.pad)
    if np.isnan(jax.tree.leaves(result)[0]).any():
        evaluation.check_values(stack)
    return result


def _evaluate_in_numpy(evaluation: _Evaluation, counts: AnyArray, is_occupied: Any, dtype: np.dtype) -> Any:
    with np.errstate(all="ignore"):
        result = evaluation.apply(counts)
        return jax.tree.map(lambda field: np.where(is_occupied, field, np.nan).astype(dtype), result)


def _validate_sparse(evaluation: _Evaluation, counts: "sparse.sparray") -> "sparse.coo_array":
    """Return a checked float64 copy without duplicate entries or stored zeros, in row-major order."""
    from scipy import sparse

    _check_layout(counts, evaluation.axes)
    table = sparse.coo_array(counts, dtype=float, copy=True)
    table.sum_duplicates()
    table.eliminate_zeros()
    evaluation.check_values(table)
    return table


def _remove_empty_categories(table: "sparse.coo_array") -> "sparse.coo_array":
    indices = tuple(np.unique(axis, return_inverse=True)[1] for axis in table.coords)
    return type(table)((table.data, indices), shape=[axis.max(initial=0) + 1 for axis in indices])


def _evaluate_sparse_vectors(evaluation: _Evaluation, counts: "sparse.coo_array", dtype: np.dtype) -> Any:
    """Evaluate a formula that ignores empty categories on the stored counts of each vector."""
    rows = counts.reshape(-1, counts.shape[-1]).tocsr()
    lengths = np.diff(rows.indptr)
    # Vectors with similar numbers of stored counts share a block, which bounds the zero padding.
    exponents = np.ceil(np.log2(np.maximum(lengths, 1))).astype(int)
    indices, results = [], []
    for exponent in np.unique(exponents):
        members, width = np.flatnonzero(exponents == exponent), 1 << int(exponent)
        for part in make_slices(len(members), max(CPU_CHUNK_CELLS // width, 1)):
            selected = members[part]
            block = np.zeros((len(selected), width))
            block[np.arange(width) < lengths[selected, None]] = rows[selected].data
            indices.append(selected)
            results.append(_evaluate_in_numpy(evaluation, block, lengths[selected] > 0, dtype))
    order = np.concatenate(indices).argsort()
    return jax.tree.map(lambda *parts: np.concatenate(parts)[order].reshape(counts.shape[:-1]), *results)


@functools.lru_cache(maxsize=128)
def _compile_evaluation(evaluation: _Evaluation, shape: tuple[int, ...], block_cells: int | None) -> Formula:
    """Return one jitted function per ``shape``, so that the cache size also bounds the compiled programs."""

    def evaluate_stack(counts: jax.Array) -> Any:
        result = _evaluate_traced(evaluation, counts, block_cells)
        return jax.tree.map(lambda field: field.astype(float), result)

    return jit_kernel(evaluate_stack)
