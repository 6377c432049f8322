"""Contingency tables: cross-tabulation of labels, and pooling of rare categories."""

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Real

from mijax.core.arrays import AnyArray, get_array_namespace, is_traced
from mijax.core.counts import MAX_DENSE_CELLS, mark_valid_tables, prepare_counts, put_counts_on_device
from mijax.core.errors import InputError, check_integer
from mijax.core.keys import Seed, as_key
from mijax.core.labels import MISSING_CODE, convert_to_pandas, encode_labels

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["crosstab", "pool_table"]

type _Levels = int | tuple[int, ...] | None

_BINNING_REMEDY = "Bin measurements with mijax.discretize first."


@overload
def crosstab(
    *labels: Any,
    levels: _Levels = ...,
    missing: Hashable = ...,
    weights: ArrayLike | None = ...,
    as_frame: Literal[False] = ...,
) -> Array: ...
@overload
def crosstab(
    *labels: Any,
    levels: _Levels = ...,
    missing: Hashable = ...,
    weights: ArrayLike | None = ...,
    as_frame: Literal[True],
) -> "pd.Series | pd.DataFrame": ...
def crosstab(
    *labels: Any,
    levels: int | tuple[int, ...] | None = None,
    missing: Hashable = None,
    weights: ArrayLike | None = None,
    as_frame: bool = False,
) -> "Array | pd.Series | pd.DataFrame":
    """Count the combinations of labels, with one table axis for each argument.

    ``crosstab(x)`` is the input of :func:`entropy`, ``crosstab(x, y)`` of :func:`mutual_information`, and
    ``crosstab(z, x, y)`` of :func:`conditional_mutual_information` given ``z``.

    Parameters
    ----------
    *labels
        Integers, booleans, strings or categoricals, from NumPy, JAX, pandas or polars, with samples along
        the first axis. Two pandas objects are matched by index, anything else by position. Further axes
        broadcast and become the leading axes of the result, so a samples × variables matrix against one
        vector gives a table per variable. Each table axis follows its argument's sorted distinct labels, or
        a categorical's categories. NaN and None are missing: the sample is excluded from that table.
    levels
        The lengths of the table axes, when labels are already the integers ``0 ... levels - 1``. Required
        under jit and vmap, where a label out of range fills its table with -1, for which estimators give NaN.
    missing
        An additional label that marks a missing value, such as -1 or -9 in a table of genotypes.
    weights
        A finite, non-negative weight per sample, matched and broadcast like the labels. Under jit, any other
        weight fills its table with -1. Tests and bias corrections treat integer weights as frequencies;
        fractional weights need ``estimator="plugin"``.
    as_frame
        Whether to return a pandas object indexed by the labels and their names. The last argument is in the
        columns, and all other axes in the rows; a single vector gives a Series.

    Returns
    -------
    jax.Array or pandas object
        Shape ``(..., *levels)``: integers, or floats if ``weights`` are floats.

    Examples
    --------
    >>> crosstab(["a", "a", "b", "b"], [-1, 1, 1, 1]).tolist()
    [[1, 1], [0, 2]]
    >>> crosstab(["a", "b", "b"], weights=[2, 3, 4], as_frame=True).to_dict()
    {'a': 2, 'b': 7}
    """
    if not labels:
        raise InputError("crosstab needs at least one array of labels.")
    if is_traced(*labels, weights) and as_frame:
        raise InputError("as_frame=True does not work under jit or vmap. Omit as_frame.")
    *variables, weights = _align_by_index([*map(convert_to_pandas, (*labels, weights))])
    categories: list[Sequence[Any]]
    if levels is not None:
        categories = [range(size) for size in _resolve_table_shape(levels, len(variables))]
        codes = [
            _validate_codes(values, len(axis), missing)
            for values, axis in zip(variables, categories, strict=True)
        ]
    elif is_traced(*variables):
        raise InputError("Under jit or vmap the table's shape must be static: pass levels= to crosstab.")
    else:
        encoded = [
            encode_labels(values, f"Argument {index + 1}", missing=missing, keep_unused=True)
            for index, values in enumerate(variables)
        ]
        codes = [variable.codes for variable in encoded]
        categories = [variable.categories if len(variable.categories) else [None] for variable in encoded]
    counts = _count_combinations(codes, tuple(map(len, categories)), _validate_weights(weights))
    if as_frame:
        return _label_counts(counts, variables, categories)
    return (
        jax.device_put(counts)
        if is_traced(counts) or counts.dtype.kind == "f"
        else put_counts_on_device(counts)
    )


def pool_table(
    counts: ArrayLike, *, minimum: int = 5, key: Seed | None = None
) -> Real[Array, "*batch rows columns"]:
    """Add the rows with totals under ``minimum`` to the smallest other row, and likewise the columns.

    Parameters
    ----------
    counts
        Integer counts of shape ``(..., rows, columns)``.
    minimum
        The smallest total with which a row or column is retained.
    key
        A JAX random key, an integer or a NumPy generator, to choose at random among equally small targets
        as Zhang (2019) does. Without one, the first is chosen.

    Returns
    -------
    jax.Array
        Counts of the same shape. Merged rows and columns become zeros, which estimators and tests ignore.
        A table in which no row, or no column, has a total of ``minimum`` becomes empty, so that any test of
        it is NaN; so does an invalid table under jit.

    References
    ----------
    Zhang, J. (2019). *Non-parametric estimation of information-theoretic quantities in entropic
    perspective*. Doctoral thesis, University of North Carolina at Charlotte. Chapter 4.

    Examples
    --------
    >>> pool_table([[9, 3], [1, 1], [2, 4]]).tolist()
    [[9, 3], [0, 0], [3, 5]]
    """
    check_integer("minimum", minimum)
    tables = prepare_counts(counts, axes=2, integers=True)
    uniforms = None if key is None else jax.random.uniform(as_key(key), (2, *tables.shape[:-2]))
    if isinstance(tables, jax.Array) or is_traced(uniforms):
        return _pool_tables_compiled(tables, minimum, uniforms)
    return put_counts_on_device(
        _pool_tables(tables, minimum, None if uniforms is None else np.asarray(uniforms))
    )


def _align_by_index(arguments: list[Any]) -> list[Any]:
    """Reorder pandas arguments to the index of the first one."""
    labelled = [argument for argument in arguments if hasattr(argument, "iloc")]
    if len(labelled) < 2:
        return arguments
    from mijax.core.alignment import align_rows

    names = [*(f"Argument {index}" for index in range(1, len(arguments))), "weights"]
    return [
        align_rows(argument, labelled[0], name, reference_name="the first pandas argument")
        for argument, name in zip(arguments, names, strict=True)
    ]


def _resolve_table_shape(levels: int | tuple[int, ...], argument_count: int) -> tuple[int, ...]:
    shape = tuple(levels) if isinstance(levels, tuple | list) else (levels,) * argument_count
    if len(shape) != argument_count:
        raise InputError(
            f"levels has {len(shape)} entries for {argument_count} arrays of labels. Pass one each."
        )
    for size in shape:
        check_integer("levels", size)
    return shape


def _validate_codes(labels: ArrayLike, size: int, missing: Hashable) -> AnyArray:
    """Return the labels as integers: ``MISSING_CODE`` where missing, and ``size`` where out of range."""
    values = jnp.asarray(labels) if is_traced(labels) else np.asarray(labels)
    if values.dtype.kind not in "biuf":
        raise InputError("With levels=, labels must be integers from 0. Omit levels to tabulate strings.")
    xp = get_array_namespace(values)
    is_missing = xp.isnan(values) | (values.astype(float) == float(MISSING_CODE))
    if isinstance(labels, np.ma.MaskedArray):
        is_missing |= np.ma.getmaskarray(labels)
    if missing is not None:
        is_missing |= values == missing
    is_valid = (values >= 0) & (values < size) & (values == xp.floor(values))
    if xp is np and not (is_valid | is_missing).all():
        raise InputError(
            f"With levels={size}, labels must be integers from 0 to {size - 1}, not "
            f"{values[~(is_valid | is_missing)][0]}. Omit levels, or pass a missing label as missing=. "
            + _BINNING_REMEDY
        )
    return xp.where(
        is_missing, MISSING_CODE, xp.where(is_valid, xp.where(is_valid, values, 0).astype(int), size)
    )


def _validate_weights(weights: ArrayLike | None) -> AnyArray | None:
    if weights is None:
        return None
    values = jnp.asarray(weights) if is_traced(weights) else np.asarray(weights)
    if values.dtype.kind not in "biuf":
        raise InputError(f"weights must be real numbers without missing values, not {values.dtype}.")
    if not is_traced(values) and (is_invalid := ~((values >= 0) & (values < np.inf))).any():
        raise InputError(
            f"weights must be finite and non-negative, but {values[is_invalid][0]} is at "
            f"{tuple(np.argwhere(is_invalid)[0].tolist())}. Use weight 0 to exclude a sample."
        )
    if (
        not is_traced(values)
        and values.dtype.kind != "f"
        and np.atleast_1d(values).sum(0, float).max(initial=0) > 2**53
    ):
        raise InputError("Integer weights must sum to at most 2**53. Convert weights to floats.")
    return values.astype(float if values.dtype.kind == "f" else int)


def _move_samples_last(arrays: list[AnyArray]) -> list[AnyArray]:
    """Move the sample axis to the end, and broadcast the other axes."""
    xp, shapes = get_array_namespace(*arrays), [array.shape for array in arrays]
    if () in shapes or len({shape[0] for shape in shapes}) > 1:
        raise InputError(
            f"Labels and weights need the same number of samples along their first axis; got {shapes}."
        )
    try:
        batch_shape = np.broadcast_shapes(*(shape[1:] for shape in shapes))
    except ValueError as error:
        raise InputError(f"The axes after the first must broadcast together; got {shapes}.") from error
    return [xp.broadcast_to(xp.moveaxis(array, 0, -1), (*batch_shape, len(array))) for array in arrays]


def _count_combinations(
    codes: list[AnyArray], table_shape: tuple[int, ...], weights: AnyArray | None
) -> AnyArray:
    arrays = _move_samples_last(codes if weights is None else [*codes, weights])
    xp, batch_shape = get_array_namespace(*arrays), arrays[0].shape[:-1]
    shape = batch_shape + table_shape
    if math.prod(shape) > MAX_DENSE_CELLS:
        raise InputError(
            f"Tables of shape {shape} would exceed the limit of {MAX_DENSE_CELLS:,} cells. "
            f"Tabulate fewer variables at a time. {_BINNING_REMEDY}"
        )
    indices: AnyArray = 0
    is_missing: AnyArray = False
    is_invalid: AnyArray = False
    for array, size in zip(arrays, table_shape, strict=False):
        indices = indices * size + array
        is_missing, is_invalid = is_missing | (array == MISSING_CODE), is_invalid | (array == size)
    weights = None if weights is None else arrays[-1]
    if xp is np:
        # Missing samples are counted in one extra cell, which is then dropped.
        offsets = math.prod(table_shape) * np.arange(math.prod(batch_shape)).reshape(*batch_shape, 1)
        indices = np.where(is_missing, math.prod(shape), offsets + indices).ravel()
        totals = np.bincount(indices, None if weights is None else weights.ravel(), math.prod(shape) + 1)
        return totals[:-1].reshape(shape).astype(int if weights is None else weights.dtype, copy=False)

    weights = jnp.ones_like(indices) if weights is None else weights
    is_invalid |= ~((weights >= 0) & (weights < np.inf))
    count_cells = jnp.vectorize(
        lambda cells, increments: jnp.bincount(cells, increments, length=math.prod(table_shape)),
        signature="(n),(n)->(k)",
    )
    totals = count_cells(jnp.where(is_missing, 0, indices), jnp.where(is_missing, 0, weights))
    return jnp.where(jnp.any(is_invalid, -1, keepdims=True), -1, totals).reshape(shape)


def _label_counts(
    counts: np.ndarray, variables: list[Any], categories: list[Sequence[Any]]
) -> "pd.Series | pd.DataFrame":
    import pandas as pd

    axes = [pd.RangeIndex(size) for size in counts.shape[: -len(variables)]]
    for variable in variables:
        if isinstance(variable, pd.DataFrame) and variable.shape[1] == len(axes[-1]):
            axes[-1] = variable.columns
            break
    for variable, labels in zip(variables, categories, strict=True):
        name = variable.name if isinstance(variable, pd.Series | pd.Index) else None
        axes.append(pd.Index(labels, name=name, tupleize_cols=False))
    if len(axes) == 1:
        return pd.Series(counts, axes[0], name="count")
    index = (
        axes[0]
        if len(axes) == 2
        else pd.MultiIndex.from_product([axis.to_flat_index() for axis in axes[:-1]])
    )
    return pd.DataFrame(counts.reshape(len(index), -1), index, axes[-1])


def _pool_tables(tables: AnyArray, minimum: int, uniforms: AnyArray | None) -> AnyArray:
    xp = get_array_namespace(tables, uniforms)
    tables = xp.where(mark_valid_tables(tables, axes=2, integers=True)[..., None, None], tables, 0)
    for axis in range(2):
        tables = _pool_rows(tables, minimum, None if uniforms is None else uniforms[axis]).swapaxes(-2, -1)
    return tables


_pool_tables_compiled = jax.jit(_pool_tables, static_argnums=1)


def _pool_rows(tables: AnyArray, minimum: int, uniforms: AnyArray | None) -> AnyArray:
    """Pool the rows. ``uniforms`` has one number in [0, 1) per table, which selects among tied targets."""
    xp, totals = get_array_namespace(tables, uniforms), tables.sum(-1)
    is_retained = totals >= minimum
    smallest_total = xp.where(is_retained, totals, totals.max(-1, keepdims=True)).min(-1, keepdims=True)
    is_candidate = is_retained & (totals == smallest_total)
    choice = 0 if uniforms is None else xp.floor(uniforms[..., None] * is_candidate.sum(-1, keepdims=True))
    is_target = is_candidate & (xp.cumsum(is_candidate, -1) == choice + 1)
    retained = xp.where(is_retained[..., None], tables, 0)
    return retained + is_target[..., None] * (tables - retained).sum(-2, keepdims=True)
