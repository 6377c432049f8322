"""Binning of measurements. Below :func:`discretize`, variables are in rows.

Checkpoints depend on the bins that this module assigns: a change needs a new checkpoint format.
"""

from __future__ import annotations

import bisect
from typing import TYPE_CHECKING, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mijax.core.arrays import AnyArray, get_array_namespace, is_traced
from mijax.core.errors import InputError, check_choice, check_integer
from mijax.core.labels import MISSING_CODE, convert_to_pandas

if TYPE_CHECKING:
    import pandas as pd

if TYPE_CHECKING:  # Slow to import, and the scan command needs this module.
    from jaxtyping import Array, Int

__all__ = ["default_bins", "discretize"]

BinningMethod = Literal["frequency", "width"]

_MAX_BINS = 4096
# The sample sizes from which 3, 4, 5 and 6 bins are used; benchmarks/default_bins.py measures their power.
_SAMPLE_SIZE_THRESHOLDS = (9, 25, 50, 500)


def default_bins(samples: int) -> int:
    """Return the default number of equal-frequency bins for a sample size.

    The defaults give the calibrated G test nearly its best power over varied relations. More bins resolve
    more of a strong relation's mutual information, but detect fewer weak relations at any sample size.

    Parameters
    ----------
    samples
        The sample size.

    Returns
    -------
    int
        2 below 9 samples, then 3; 4 from 25 samples, 5 from 50 and 6 from 500.

    Examples
    --------
    >>> [default_bins(samples) for samples in (20, 40, 200, 10_000)]
    [3, 4, 5, 6]
    """
    check_integer("samples", samples, 0)
    return 2 + bisect.bisect_right(_SAMPLE_SIZE_THRESHOLDS, samples)


@overload
def discretize(
    data: ArrayLike, *, bins: int | None = ..., method: BinningMethod = ..., as_frame: Literal[False] = ...
) -> Array: ...
@overload
def discretize(
    data: ArrayLike, *, bins: int | None = ..., method: BinningMethod = ..., as_frame: Literal[True]
) -> "pd.Series | pd.DataFrame": ...
def discretize(
    data: ArrayLike, *, bins: int | None = None, method: BinningMethod = "frequency", as_frame: bool = False
) -> 'Int[Array, "samples *variables"] | pd.Series | pd.DataFrame':
    """Assign each value the index of its bin, from 0 in order of value; works under jit and vmap.

    Parameters
    ----------
    data
        Numbers, with samples along the first axis. Each variable is binned separately.
    bins
        The maximum number of bins per variable, up to 4,096; by default :func:`default_bins`.
    method
        ``"frequency"`` makes the bin counts as equal as ties allow. Equal values share a bin, a value with
        more than a bin's share of the samples gets its own bin, and a variable with at most ``bins`` distinct
        values gets one bin for each. ``"width"`` divides the range of the finite values into equal intervals.
    as_frame
        Whether to return a pandas Series or DataFrame with the names and index of pandas or polars ``data``.

    Returns
    -------
    jax.Array or pandas object
        int32 in the shape of ``data``. NaN becomes ``-2**31``, which :func:`crosstab` reads as missing, or
        ``pandas.NA`` with ``as_frame``.

    Examples
    --------
    >>> discretize([0, 0, 0, 0, 1, 1, 1, 1, 2, 3], bins=3).tolist()
    [0, 0, 0, 0, 1, 1, 1, 1, 2, 2]
    """
    check_choice("method", method, ("frequency", "width"))
    source = convert_to_pandas(data)
    values = jnp.asarray(source) if is_traced(source) else _convert_to_numbers(source)
    if values.ndim == 0 or values.size == 0:
        raise InputError(f"Binning needs samples along the first axis, but the shape is {values.shape}.")
    bins = default_bins(len(values)) if bins is None else bins
    check_integer("bins", bins, 1, _MAX_BINS)

    xp = get_array_namespace(values)
    variables = values.reshape(len(values), -1).T
    edges = (compute_frequency_edges if method == "frequency" else _compute_width_edges)(variables, bins)
    codes = xp.where(xp.isnan(variables), MISSING_CODE, assign_bins(variables, edges).astype(np.int32))
    codes = codes.T.reshape(values.shape)
    return _label_codes(codes, source) if as_frame else jax.device_put(codes)


def assign_bins(variables: AnyArray, edges: AnyArray) -> AnyArray:
    """Count, for each value, the upper edges of its variable that it exceeds."""
    xp = get_array_namespace(variables, edges)
    codes = xp.zeros(variables.shape, np.uint8 if edges.shape[1] < 255 else np.uint16)
    for edge in edges.T:
        codes += (variables > edge[:, None]).view(np.uint8)
    return codes


def compute_frequency_edges(variables: AnyArray, bins: int) -> AnyArray:
    """Compute the largest value in each bin but the last; unused bins repeat the variable's maximum."""
    xp = get_array_namespace(variables)
    ordered = xp.sort(variables, axis=1)
    if xp is not np:
        ends = xp.where(_mark_run_ends(ordered), xp.arange(1, ordered.shape[1] + 1)[None], 0)
        return compute_run_edges(ordered, ends, bins)

    # Most variables can be cut at the ranks of an untied variable, which avoids the search.
    sample_counts, has_missing = np.full((len(ordered), 1), ordered.shape[1]), np.isnan(ordered[:, -1])
    sample_counts[has_missing, 0] -= np.isnan(ordered[has_missing]).sum(1)
    cuts = _compute_untied_cuts(sample_counts, bins)
    edges, next_values = (
        np.take_along_axis(ordered, ranks, 1) for ranks in (cuts - 1, np.minimum(cuts, sample_counts - 1))
    )
    is_tied = ~(edges < next_values).all(1) | (ordered[:, 0] == 0)
    if is_tied.any():
        edges[is_tied] = compute_run_edges(*find_distinct_values(ordered[is_tied]), bins)
    return edges


def compute_run_edges(values: AnyArray, ends: AnyArray, bins: int) -> AnyArray:
    """Compute edges from sorted values, where ``ends`` counts the samples up to and including each value.

    Entries whose ``ends`` is 0 are skipped, so a run of equal values may appear once or be padded.
    """
    xp = get_array_namespace(values, ends)
    total = ends.max(1, keepdims=True)
    cumulative = xp.maximum.accumulate(ends, axis=1)
    starts = xp.concatenate([xp.zeros_like(total), cumulative[:, :-1]], axis=1)
    sizes = cumulative - starts
    has_own_bin = _mark_own_bins(values, sizes, starts, total, bins)
    forced_cuts = _find_forced_cuts(
        xp.where(has_own_bin, starts, 0), xp.where(has_own_bin, ends, 0), total, bins
    )
    shared_sizes = xp.where(has_own_bin, 0, sizes)

    edges, last_cut = [values[:, :0]], xp.zeros_like(total)
    for remaining_cuts in range(bins - 1, 0, -1):
        # The free cuts are distributed over the segments between forced cuts, in proportion to their sizes.
        is_pending = (forced_cuts > last_cut) & (forced_cuts < total)
        segment_size = xp.where(is_pending, forced_cuts, total).min(1, keepdims=True) - last_cut
        remaining_size = xp.where(ends > last_cut, shared_sizes, 0).sum(1, keepdims=True)
        fraction = xp.minimum(segment_size / xp.maximum(remaining_size, 1), 1)
        segment_bins = 1 + xp.round((remaining_cuts - is_pending.sum(1, keepdims=True)) * fraction)
        is_candidate = ((ends > last_cut) & (ends <= last_cut + segment_size)) | (ends == total)
        distance = abs(ends - last_cut - segment_size / segment_bins)
        indices = xp.where(is_candidate, distance, xp.inf).argmin(1)[:, None]
        edges.append(xp.take_along_axis(values, indices, 1))
        last_cut = xp.take_along_axis(ends, indices, 1)
    return xp.concatenate(edges, axis=1)


def find_distinct_values(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each sorted row's distinct values and their ``ends``, padded with zeros."""
    rows, columns = np.divmod(np.flatnonzero(_mark_run_ends(ordered)), ordered.shape[1])
    lengths = np.bincount(rows, minlength=len(ordered))
    return pad_rows(ordered[rows, columns], lengths), pad_rows(columns + 1, lengths)


def pad_rows(concatenated: np.ndarray, lengths: np.ndarray, fill: float = 0) -> np.ndarray:
    """Convert concatenated rows of different ``lengths`` to a matrix."""
    padded = np.full((len(lengths), max(lengths.max(), 1)), fill, concatenated.dtype)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = concatenated
    return padded


def _mark_own_bins(
    values: AnyArray, sizes: AnyArray, starts: AnyArray, total: AnyArray, bins: int
) -> AnyArray:
    has_few_values = (sizes > 0).sum(1, keepdims=True) <= bins
    exceeds_bin_size = sizes > (total + bins - 1) // bins
    # "Not detected" is qualitatively different from a low value, unless it is too rare to justify a bin.
    is_undetected = (values == 0) & (starts == 0) & (sizes > 1) & (sizes >= total / (4 * bins))
    return (sizes > 0) & (has_few_values | exceeds_bin_size | is_undetected)


def _find_forced_cuts(starts: AnyArray, ends: AnyArray, total: AnyArray, bins: int) -> AnyArray:
    """Find the cuts around values with their own bin; the most central ones if there are too many."""
    xp = get_array_namespace(starts)
    cuts = xp.sort(xp.concatenate([starts, ends], axis=1), axis=1)[:, -2 * bins - 1 :]
    is_duplicate = xp.concatenate([xp.zeros_like(total, bool), cuts[:, 1:] == cuts[:, :-1]], axis=1)
    cuts = xp.where(is_duplicate, 0, cuts)
    order = xp.argsort(-xp.minimum(cuts, total - cuts), axis=1, stable=True)
    return xp.take_along_axis(cuts, order[:, : max(bins - 1, 1)], 1)


def _compute_untied_cuts(sample_counts: np.ndarray, bins: int) -> np.ndarray:
    """Compute the ranks at which :func:`compute_run_edges` cuts distinct values, for a column of sizes."""
    cuts = [np.zeros_like(sample_counts)]
    for remaining_bins in range(bins, 1, -1):
        bin_size = (2 * (sample_counts - cuts[-1]) + remaining_bins - 1) // (2 * remaining_bins)
        cuts.append(np.minimum(cuts[-1] + np.maximum(bin_size, 1), sample_counts))
    return np.hstack(cuts)[:, 1:]


def _mark_run_ends(ordered: AnyArray) -> AnyArray:
    xp = get_array_namespace(ordered)
    last_column = xp.ones_like(ordered[:, :1], bool)
    return xp.concatenate([ordered[:, :-1] != ordered[:, 1:], last_column], axis=1) & ~xp.isnan(ordered)


def _compute_width_edges(variables: AnyArray, bins: int) -> AnyArray:
    xp = get_array_namespace(variables)
    values = variables.astype(float)
    is_finite = xp.isfinite(values)
    low = xp.where(is_finite, values, xp.inf).min(1, keepdims=True)
    high = xp.where(is_finite, values, -xp.inf).max(1, keepdims=True)
    with np.errstate(invalid="ignore"):
        edges = low + (high / bins - low / bins) * xp.arange(1, bins)[None]
    # As in numpy.histogram, a value on an edge belongs to the bin above.
    return xp.where(high > low, xp.nextafter(edges, -xp.inf), xp.inf)


def _convert_to_numbers(data: AnyArray) -> np.ndarray:
    if isinstance(data, np.ma.MaskedArray) and data.dtype.kind in "biuf":
        data = np.ma.filled(data.astype(float), np.nan)
    values = np.asarray(data)
    if values.dtype.kind in "biuf":
        return values
    try:
        return data.to_numpy(float, na_value=np.nan) if hasattr(data, "to_numpy") else values.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"Only numbers can be binned ({error}). Pass labels to mijax.crosstab.") from error


def _label_codes(codes: AnyArray, source: object) -> "pd.Series | pd.DataFrame":
    import pandas as pd

    if is_traced(codes) or codes.ndim > 2:
        raise InputError("as_frame=True needs concrete data with one or two axes. Omit as_frame.")
    index = source.index if isinstance(source, pd.Series | pd.DataFrame) else None
    if codes.ndim == 1:
        labelled = pd.Series(codes, index, "Int32", getattr(source, "name", None))
    else:
        labelled = pd.DataFrame(codes, index, getattr(source, "columns", None), "Int32")
    return labelled.mask(codes == MISSING_CODE)
