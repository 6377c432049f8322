"""Validation and preparation of sample arrays, and batching over pairs of variables.

Public functions take samples on the first axis. A *formula* receives them on the last axis, as floats with
NaN for missing values. It takes its array namespace from its arguments, so it is pure JAX under a
transformation and float64 NumPy in an eager call, which needs no compilation.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mijax.core.arrays import AnyArray, get_array_namespace, get_special_functions, is_traced
from mijax.core.errors import InputError
from mijax.core.execution import map_chunks
from mijax.core.labels import MISSING_CODE, convert_to_pandas, encode_labels
from mijax.inference.results import TabularResult, is_labelled

# A formula's temporaries for one batch fit in the CPU cache.
_VALUE_BATCH_SIZE = 1 << 16
_PAIR_BATCH_SIZE = 64
_MAX_EXACT_FLOAT32_INTEGER = 1 << 20


class Standardized(NamedTuple):
    """Scores with mean 0 and variance 1 (0 where missing), and the mean and standard deviation removed."""

    scores: AnyArray
    mean: AnyArray
    deviation: AnyArray


def align_inputs(**inputs: Any) -> list[Any]:
    """Reorder the rows of each pandas input to match the first pandas input. Arrays are unchanged."""
    values = list(inputs.values())
    labelled = [name for name, value in inputs.items() if is_labelled(value)]
    if len(labelled) < 2:
        return values
    from mijax.core.alignment import align_rows

    reference = labelled[0]
    return [
        align_rows(value, inputs[reference], name, reference_name=reference) for name, value in inputs.items()
    ]


def attach_variable_names[Result: TabularResult](result: Result, x: Any, y: Any) -> Result:
    """Label ``result`` with the columns of the DataFrame on its batch axis, or with a Series' name."""
    batch_shape = np.shape(jax.tree.leaves(result)[0])
    if batch_shape:
        names = [frame.columns for frame in (x, y) if len(getattr(frame, "columns", ())) == batch_shape[-1]]
    else:
        names = [[x.name]] if not hasattr(x, "columns") and getattr(x, "name", None) not in (None, "") else []
    if not names:
        return result
    import pandas as pd

    return result.with_labels(names[0] if isinstance(names[0], pd.Index) else pd.Index(names[0]))


def check_not_traced(*values: Any, alternative: str) -> None:
    """Raise if any value is traced, naming the ``alternative`` that works under transformations."""
    if is_traced(*values):
        raise InputError(f"This function runs outside jit, vmap and grad. Inside them, use {alternative}.")


def convert_to_floats(values: Any, name: str) -> AnyArray:
    """Convert real numbers to floats, with NaN for missing values; raise for any other type."""
    array: AnyArray = jnp.asarray(values) if is_traced(values) else _convert_to_numpy(values, name)
    if array.dtype.kind == "O" and not any(isinstance(value, str | bytes) for value in array.flat):
        array = _convert_objects(array)
    if array.dtype.kind in "OUSMmc":
        raise InputError(
            f"{name} must contain real numbers, not {array.dtype} values. Convert it, pass labels as y with "
            "discrete_y=True, or use mijax.rank_variables for mixed columns."
        )
    return array.astype(float, copy=False)


def convert_to_codes(labels: Any, name: str) -> AnyArray:
    """Convert labels to integer-valued floats in the same order, with NaN for missing values."""
    if not is_traced(labels):
        # Codes follow the sorted labels, not a categorical's own order.
        encoded = encode_labels(np.asarray(labels) if is_labelled(labels) else labels, name)
        # A binary response that is always 1 keeps the code 1.
        return encoded.to_float() + (list(encoded.categories) == [1])
    array = jnp.asarray(labels)
    if array.dtype.kind != "i" or array.dtype.itemsize < 4:
        return convert_measurements(array, name)
    is_missing = array == MISSING_CODE
    return jnp.where(
        is_missing, jnp.nan, convert_measurements(jnp.where(is_missing, array.max(), array), name)
    )


def convert_measurements(values: Any, name: str) -> AnyArray:
    """Apply :func:`convert_to_floats` for a shift-invariant formula, after :func:`get_integer_offset`."""
    offset = get_integer_offset(values)
    return convert_to_floats(values if offset is None else values - offset, name)


def get_integer_offset(values: Any) -> jax.Array | None:
    """Return the per-variable offset to subtract from traced integers so that float32 keeps them distinct."""
    if not (
        isinstance(values, jax.core.Tracer) and values.dtype.kind in "iu" and values.ndim and values.size
    ):
        return None
    offset = jnp.clip(0, values.min(0, keepdims=True), values.max(0, keepdims=True))
    return jnp.where(abs(offset.astype(float)) > _MAX_EXACT_FLOAT32_INTEGER, offset, 0)


def _convert_to_numpy(values: Any, name: str) -> np.ndarray:
    if np.ma.isMaskedArray(values):
        return np.where(values.mask, np.nan, values.data.astype(object))
    try:
        return np.asarray(convert_to_pandas(values))
    except ValueError as error:
        raise InputError(f"{name} must be rectangular. Pad shorter variables with NaN.") from error


def _convert_objects(array: np.ndarray) -> np.ndarray:
    import pandas as pd

    try:
        return np.where(pd.isna(array), np.nan, array).astype(float)
    except (TypeError, ValueError):
        return array


def move_samples_last(*arrays: AnyArray, min_samples: int) -> list[AnyArray]:
    """Move the sample axis last, after checking that the sample counts are equal and large enough."""
    shapes = [array.shape for array in arrays]
    if () in shapes or len({shape[0] for shape in shapes}) > 1:
        raise InputError(f"Variables need the same number of samples along their first axis; got {shapes}.")
    if shapes[0][0] < min_samples:
        raise InputError(f"The first axis must have at least {min_samples} samples; got {shapes[0][0]}.")
    if any(array.size == 0 for array in arrays):
        raise InputError(f"The input has no variables: the shapes are {shapes}.")
    xp = get_array_namespace(*arrays)
    return [xp.moveaxis(array, 0, -1) for array in arrays]


def prepare_pair(x: ArrayLike, y: ArrayLike, *, min_samples: int, discrete_y: bool = False) -> list[AnyArray]:
    """Align and validate ``x`` and ``y``; return broadcastable arrays of shape ``(*batch, samples)``."""
    arrays = prepare_vectors(x, y, None, vectors=False, min_samples=min_samples, discrete_y=discrete_y)
    return [array[..., 0, :] for array in arrays[:2]]


def prepare_vectors(
    x: ArrayLike,
    y: ArrayLike,
    given: ArrayLike | None,
    *,
    vectors: bool,
    min_samples: int,
    discrete_y: bool = False,
) -> list[AnyArray]:
    """Align and validate the inputs; return three arrays of shape ``(*batch, coordinates, samples)``.

    With ``vectors`` the batch is empty; otherwise ``x`` and ``y`` have one coordinate. ``given`` is shared by
    the whole batch, and has no coordinates if it is None.
    """
    x, y, given = align_inputs(x=x, y=y, given=given)
    has_condition = given is not None and getattr(given, "shape", ())[1:] != (0,)
    first, second, *conditions = move_samples_last(
        convert_measurements(x, "x"),
        (convert_to_codes if discrete_y else convert_measurements)(y, "y"),
        *([convert_measurements(given, "given")] if has_condition else []),
        min_samples=min_samples,
    )
    xp = get_array_namespace(first)
    condition = as_coordinates(conditions[0], "given") if conditions else xp.zeros((0, first.shape[-1]))
    if vectors:
        first, second = as_coordinates(first, "x"), as_coordinates(second, "y")
        if discrete_y and len(second) > 1:
            raise InputError(f"With discrete_y=True, y must be one column of labels, not {len(second)}.")
        return [first, second, condition]
    try:
        batch_ndim = len(np.broadcast_shapes(first.shape[:-1], second.shape[:-1]))
    except ValueError as error:
        raise InputError(
            f"The variable axes of x {first.shape[:-1]} and y {second.shape[:-1]} do not broadcast. "
            "For every pair, pass x[:, :, None] and y[:, None, :]. For two vectors, pass vectors=True to "
            "knn_mi or gaussian_mi."
        ) from error
    arrays = first[..., None, :], second[..., None, :], condition
    return [array[(None,) * (batch_ndim + 2 - array.ndim)] for array in arrays]


def as_coordinates(array: AnyArray, name: str) -> AnyArray:
    """Return an array with samples on its last axis as a coordinates × samples matrix."""
    if array.ndim > 2:
        raise InputError(
            f"{name} must be samples × coordinates, but has {array.ndim} axes. Batch vectors with jax.vmap."
        )
    return array if array.ndim == 2 else array[None]


def map_pairs(formula: Callable[..., Any], *arrays: AnyArray, core_ndim: int = 1, **options: Any) -> Any:
    """Apply ``formula``, which reduces the last ``core_ndim`` axes; for NumPy arrays, in threaded batches."""
    if get_array_namespace(*arrays) is jnp:
        return formula(*arrays, **options)
    batch_shape = np.broadcast_shapes(*(array.shape[:-core_ndim] for array in arrays))
    batch_size = min(max(_VALUE_BATCH_SIZE // arrays[0].shape[-1], 1), _PAIR_BATCH_SIZE)

    def select_pairs(array: np.ndarray, pairs: slice) -> np.ndarray:
        core_shape = array.shape[-core_ndim:]
        if math.prod(array.shape[:-core_ndim]) == 1:
            # A variable that all pairs share stays one row, so the formula prepares it once.
            return array.reshape(1, *core_shape)
        indices = np.unravel_index(range(pairs.start, pairs.stop), batch_shape)
        return np.broadcast_to(array, (*batch_shape, *core_shape))[indices]

    def apply_formula(pairs: slice) -> Any:
        with np.errstate(all="ignore"):
            return formula(*(select_pairs(array, pairs) for array in arrays), **options)

    results = map_chunks(apply_formula, math.prod(batch_shape), batch_size)
    return jax.tree.map(lambda *parts: np.concatenate(parts).reshape(batch_shape), *results)


def map_sequentially(function: Callable[..., Any], *arrays: AnyArray, core_ndim: int = 1) -> Any:
    """Apply an unbatched ``function`` to each pair in turn; its data-dependent loops are slow in vmap."""
    xp = get_array_namespace(*arrays)
    batch_shape = np.broadcast_shapes(*(array.shape[:-core_ndim] for array in arrays))
    rows = [
        xp.broadcast_to(array, batch_shape + array.shape[-core_ndim:]).reshape(
            math.prod(batch_shape), *array.shape[-core_ndim:]
        )
        for array in arrays
    ]
    results = (
        np.array(list(map(function, *rows))) if xp is np else jax.lax.map(lambda row: function(*row), rows)
    )
    return jax.tree.map(lambda values: values.reshape(batch_shape), results)


def convert_to_jax[Result](result: Result) -> Result:
    """Convert every array in ``result`` to a JAX array of the caller's precision."""
    return jax.tree.map(jax.device_put, result)


def mask_incomplete(x: AnyArray, y: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Set a sample to NaN in both variables if it is missing in either; also return the complete count."""
    xp = get_array_namespace(x, y)
    is_missing = xp.isnan(x) | xp.isnan(y)
    if xp is np and not is_missing.any():
        return x, y, np.full(is_missing.shape[:-1], float(is_missing.shape[-1]))
    sample_count = (~is_missing).sum(-1).astype(x.dtype)
    return xp.where(is_missing, xp.nan, x), xp.where(is_missing, xp.nan, y), sample_count


def compute_range(x: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return the minimum and maximum of the non-missing values, keeping the sample axis."""
    xp = get_array_namespace(x)
    if xp is np:
        return np.fmin.reduce(x, -1, keepdims=True), np.fmax.reduce(x, -1, keepdims=True)
    return xp.nanmin(x, -1, keepdims=True), xp.nanmax(x, -1, keepdims=True)


def fill_missing(x: AnyArray) -> AnyArray:
    """Replace NaN by 0."""
    xp = get_array_namespace(x)
    is_missing = xp.isnan(x)
    return x if xp is np and not is_missing.any() else xp.where(is_missing, 0, x)


def standardize(x: AnyArray) -> Standardized:
    """Standardize along the last axis. A constant gets scores of exactly 0, and an infinite value NaN."""
    xp = get_array_namespace(x)
    is_present = ~xp.isnan(x)
    n = xp.maximum(is_present.sum(-1, keepdims=True), 1).astype(x.dtype)
    low, high = map(fill_missing, compute_range(x))
    # Scaling to [0, 1] first prevents overflow in the squares and cancellation from a large offset.
    span = xp.where(high > low, high - low, 1)
    unit = (xp.where(is_present, x, low) - low) * (1 / span)
    mean = unit.sum(-1, keepdims=True) / n
    centred = (unit - mean) * is_present
    unit_deviation = xp.sqrt(xp.where(high > low, xp.vecdot(centred, centred)[..., None] / n, 1))
    deviation = xp.where(high > low, span * unit_deviation, 0)
    return Standardized(centred * (1 / unit_deviation), (low + span * mean)[..., 0], deviation[..., 0])


def multiply_matrices(left: AnyArray, right: AnyArray) -> AnyArray:
    """Return ``left @ right`` in full precision; GPUs otherwise round float32 operands to TF32."""
    if get_array_namespace(left, right) is np:
        return left @ right
    return jnp.matmul(left, right, precision="highest")


def compute_rank_bounds(x: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Count the samples ``<`` and ``<=`` each sample along the last axis. NaN sorts last."""
    xp = get_array_namespace(x)
    n = x.shape[-1]
    order = xp.argsort(x, axis=-1)
    ordered = xp.take_along_axis(x, order, -1)
    is_tied = ordered[..., 1:] == ordered[..., :-1]
    indices = xp.broadcast_to(xp.arange(n), x.shape)
    if xp is np and not is_tied.any():
        ranks = undo_sort(indices, order)
        return ranks, ranks + 1
    padding = xp.zeros((*x.shape[:-1], 1), bool)
    first, from_end = (
        accumulate_maximum(xp.where(xp.concatenate([padding, ties], -1), 0, indices))
        for ties in (is_tied, is_tied[..., ::-1])
    )
    return undo_sort(first, order), undo_sort(n - from_end[..., ::-1], order)


def compute_normal_scores(x: AnyArray) -> AnyArray:
    """Return ``ndtri(rank / (n + 1))``. Tied values share their mean rank, and NaN stays NaN."""
    xp = get_array_namespace(x)
    is_missing = xp.isnan(x)
    start, stop = compute_rank_bounds(x)
    n = (~is_missing).sum(-1, keepdims=True)
    return get_special_functions(x).ndtri(xp.where(is_missing, xp.nan, (start + stop + 1) / (2 * n + 2)))


def accumulate_maximum(values: AnyArray) -> AnyArray:
    """Return the running maximum along the last axis."""
    if get_array_namespace(values) is np:
        return np.maximum.accumulate(values, -1)
    return jax.lax.cummax(values, values.ndim - 1)


def undo_sort(values: AnyArray, order: AnyArray) -> AnyArray:
    """Apply the inverse of the permutation ``order`` along the last axis."""
    if get_array_namespace(values) is jnp:
        return jnp.put_along_axis(jnp.zeros_like(values), order, values, -1, inplace=False)
    result = np.empty(values.shape, values.dtype)
    np.put_along_axis(result, order, values, -1)
    return result
