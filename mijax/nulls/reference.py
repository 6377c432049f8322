"""Reference distributions: a few calibrated nulls of G, from which those of other margins are approximated.

The statistic is ``S = G / 2``. A pair's moments turn it into a standard score, and the references with the
most similar features give the tail at that score. Margins are floats with bins on the *first* axis, and
everything that a scan evaluates per pair runs in NumPy or JAX.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from mijax.core.arrays import (
    AnyArray,
    get_array_namespace,
    materialize,
    pad_to,
    round_up_to_bucket,
    safe_log,
    sum_axes,
    take,
)
from mijax.core.execution import map_chunks, map_threaded
from mijax.nulls.calibrated import build_null_distribution
from mijax.nulls.margins import canonicalize_margins, find_distinct_vectors

# Grid points are evenly spaced in score / (1 + |score| / _GRID_END): dense where p matters, yet unbounded.
GRID_SIZE = 2048
_GRID_START, _GRID_END = -4.0, 16.0
_GRID_STEP = (_GRID_END - _GRID_START) / GRID_SIZE
_KNOT_COUNT = 4096
# An envelope bridges concavities that curve more sharply than this, down to this log p.
_ENVELOPE_CURVATURE, _ENVELOPE_LOG_PVALUE = 0.02, -40
# Nulls whose features are this close have tails that differ by a few percent.
_FEATURE_TOLERANCE = 0.1
# A pair reads this many references, except those that are this many times as far away as the nearest.
_NEIGHBOR_COUNT, _MAX_DISTANCE_RATIO = 3, 5
# Set so that 99% of approximated p-values are at least 0.8 of the pair's own: benchmarks/scan_calibration.py.
_SHRINKAGE = 0.3
_POISSON_TABLE_SIZE = 4096
_MIN_VARIANCE = 0.01  # Keeps the standard score finite where the margins leave S almost no freedom.
_CHUNK_CELLS = 1 << 15


class Moments(NamedTuple):
    """The null mean and variance of ``S``, one of each per pair of margins."""

    mean: AnyArray
    variance: AnyArray


class Assignment(NamedTuple):
    """How each pair of margins reads the references. The last axis is the pair."""

    mean: AnyArray
    variance: AnyArray
    #: Curve indices, nearest first: a reference's own curve if the margins are its own, else envelopes.
    curve_indices: AnyArray
    #: The factor, at most 1, that makes an approximated log p conservative.
    shrinkage: AnyArray

    def take(self, indices: AnyArray) -> "Assignment":
        return Assignment(*(take(field.T, indices).T for field in self))


class ReferenceNulls(NamedTuple):
    """A pytree of reference distributions, padded to a few sizes so that scans share compilations."""

    features: AnyArray
    #: Log p on the grid of standard scores: every reference's own curve, then every reference's envelope.
    curves: AnyArray
    #: Each reference's own tail as a piecewise linear function of S, from ``knot_offsets[i]`` on.
    knots: AnyArray
    knot_log_pvalues: AnyArray
    knot_offsets: AnyArray

    def assign(self, moments: Moments, features: AnyArray) -> Assignment:
        """Find the references that are most similar to each column of ``features``."""
        xp = get_array_namespace(features, self.features)
        indices = find_nearest(features, self.features, _NEIGHBOR_COUNT)
        differences = features.T[None] - take(self.features.T, indices)
        distances = xp.sqrt((differences**2).sum(-1))
        is_approximated = distances[0] > 1e-9
        is_near = is_approximated[None] & (distances <= _MAX_DISTANCE_RATIO * distances[:1])
        indices = xp.where(is_near, indices, indices[:1]) + is_approximated[None] * self.features.shape[1]
        # The narrower a statistic's range, the coarser its steps, and the less one null says of another.
        shrinkage = 1 / (1 + is_approximated * _SHRINKAGE * distances[0] * features[-1])
        return Assignment(*moments, indices.astype(np.int32), shrinkage)

    def compute_log_pvalue(self, half_g: AnyArray, assignment: Assignment) -> AnyArray:
        """Return the tail of a pair's own null if it is a reference, else the largest of its neighbours'."""
        xp, reference_count = get_array_namespace(half_g), self.features.shape[1]
        position = materialize(locate_on_grid(compute_standard_score(half_g, Moments(*assignment[:2]))))
        point = position.astype(np.int32)
        candidates = []
        for indices in assignment.curve_indices:
            left, right = (take(self.curves.ravel(), indices * GRID_SIZE + point + step) for step in (0, 1))
            candidates.append(left + (position - point) * (right - left))
        approximated = assignment.shrinkage * functools.reduce(xp.maximum, candidates)
        nearest = assignment.curve_indices[0]
        own = self._interpolate(half_g, nearest % reference_count)
        return xp.where(nearest < reference_count, own, approximated)

    def _interpolate(self, half_g: AnyArray, references: AnyArray) -> AnyArray:
        xp = get_array_namespace(half_g)
        index, last = take(self.knot_offsets, references), take(self.knot_offsets, references + 1) - 2
        for bit in reversed(range((len(self.knots) - 1).bit_length())):  # A binary search.
            probe = xp.minimum(index + (1 << bit), last)
            index = materialize(xp.where(take(self.knots, probe) <= half_g, probe, index))
        (x0, y0), (x1, y1) = (
            (take(self.knots, at), take(self.knot_log_pvalues, at)) for at in (index, index + 1)
        )
        return y0 + (half_g - x0) * (y1 - y0) / (x1 - x0)


def build_references(
    rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, limit: int
) -> ReferenceNulls:
    """Calibrate up to ``limit`` of these pairs of integer margins ``(pairs, bins)``, spread by weight."""
    margins = np.hstack(canonicalize_margins(rows, columns))
    examples, inverse = find_distinct_vectors(margins)
    rows, columns = np.split(margins[examples], 2, axis=1)
    features = describe_many_margins(rows, columns)[1]
    chosen = choose_centres(features, np.bincount(inverse, weights), limit, _FEATURE_TOLERANCE)
    tables = map_threaded(
        lambda index: _tabulate_null(tuple(rows[index].tolist()), tuple(columns[index].tolist())), chosen
    )
    curves, knots, log_pvalues = zip(*tables, strict=True)
    count, offsets = round_up_to_bucket(max(len(chosen), 4)), np.cumsum([0, *map(len, knots)], dtype=np.int32)
    knot_count = round_up_to_bucket(max(int(offsets[-1]), 1 << 15))
    return ReferenceNulls(
        pad_to(features[:, chosen], count, axis=1, value=1e4),
        pad_to(np.stack(curves, axis=1), count, axis=1).reshape(-1, GRID_SIZE),
        pad_to(np.concatenate(knots), knot_count),
        pad_to(np.concatenate(log_pvalues), knot_count),
        pad_to(offsets, count + 1, value=offsets[-1]),
    )


def describe_margins(rows: AnyArray, columns: AnyArray) -> tuple[Moments, AnyArray]:
    """Return the moments, and what shapes the standardised tail, in features of about equal influence."""
    xp, moments = get_array_namespace(rows), compute_null_moments(rows, columns)
    n, margins = xp.maximum(rows.sum(0), 1), xp.stack([rows, columns])
    row_count, column_count = (margins > 0).sum(1)
    max_half_g = -sum_axes(margins * safe_log(margins / n[None, None]), (1,)).max(0)
    # Two genes that are mostly in one bin have a much heavier tail than one such gene and a uniform one.
    dominance = margins.max(1) / n[None]
    features = [
        xp.log(moments.variance),
        xp.log(xp.maximum(row_count - 1, 0) * (column_count - 1) + 0.01) / 2,
        3 * dominance.min(0),
        1.5 * dominance.max(0),
        1.5 / xp.sqrt(xp.where(margins > 0, margins, n[None, None]).min((0, 1))),
        3 / xp.sqrt(max_half_g + 1),  # Coarseness, which must come last.
    ]
    return moments, xp.stack(features)


def describe_many_margins(rows: np.ndarray, columns: np.ndarray) -> tuple[Moments, np.ndarray]:
    """Apply :func:`describe_margins` on all cores to integer margins ``(pairs, bins)``."""

    def describe_chunk(chunk: slice) -> np.ndarray:
        moments, features = describe_margins(
            *(np.ascontiguousarray(m[chunk].T, float) for m in (rows, columns))
        )
        return np.vstack([*moments, features])

    described = np.hstack(map_chunks(describe_chunk, len(rows), max(_CHUNK_CELLS // rows.shape[1] ** 2, 2)))
    return Moments(*described[:2]), described[2:]


def choose_centres(features: np.ndarray, weights: np.ndarray, limit: int, tolerance: float) -> np.ndarray:
    """Return up to ``limit`` columns by weighted farthest-point traversal (Gonzalez 1985).

    All are chosen if the limit allows. Otherwise the traversal stops once all are within ``tolerance``.
    """
    if len(weights) <= limit:
        return np.arange(len(weights))
    chosen = [int(weights.argmax())]
    squared_distances, priority = np.full(len(weights), np.inf), np.sqrt(weights)
    while len(chosen) < limit:
        np.minimum(
            squared_distances, ((features - features[:, chosen[-1:]]) ** 2).sum(0), out=squared_distances
        )
        if squared_distances.max() <= tolerance**2:
            break
        chosen.append(int((squared_distances * priority).argmax()))
    return np.array(chosen)


def find_nearest(features: AnyArray, centres: AnyArray, count: int) -> AnyArray:
    """Return the nearest columns of ``centres`` for each column of ``features``: ``(count, points)``."""
    xp = get_array_namespace(features, centres)
    similarity = features.T @ centres - (centres**2).sum(0)[None] / 2
    nearest = [similarity.argmax(1)]
    for _ in range(count - 1):
        similarity = xp.where(xp.arange(centres.shape[1])[None] == nearest[-1][:, None], -np.inf, similarity)
        nearest.append(similarity.argmax(1))
    return xp.stack(nearest)


def compute_null_moments(rows: AnyArray, columns: AnyArray) -> Moments:
    """Return the mean to 0.5% and the variance to about 7%, for margins ``(bins, pairs)``.

    Each cell is hypergeometric. Its terms are a Poisson cell's, corrected for the smaller dispersion.
    """
    xp, rows, columns = get_array_namespace(rows), rows[:, None], columns[None]
    n = xp.maximum(sum_axes(rows, (0,), keepdims=True), 2)
    p, q = rows / n, columns / n
    expected, complement = rows * q, (1 - p) * (1 - q)
    # The rest of a cell, given one sample in it, is again hypergeometric.
    rest = xp.maximum(rows - 1, 0) * (xp.maximum(columns - 1, 0) / (n - 1))
    deficit = xp.maximum(1 - complement * (n * n / ((n - 1) * xp.maximum(n - 2, 1))), 0)
    damping = 1 / (1 + rest)
    log_ratio = -xp.log((expected + 1e-12) * damping)

    # The offset is not 1/2, so that no ratio of small integers lies on a rounding boundary.
    index = (xp.sqrt(rest * damping) * (_POISSON_TABLE_SIZE - 1) + 0.500_314).astype(np.int32)
    bias, curvature, step, step_bias, residual = materialize(
        [take(table, index) for table in _tabulate_poisson_terms()]
    )
    mean = expected * (log_ratio - (1 - deficit) * (bias + deficit * curvature) * damping)

    # S splits into a part linear in the counts, of which the margins fix the row and column effects...
    slope = log_ratio + step - (1 - deficit * deficit) * step_bias
    slope -= sum_axes(slope * q, (1,), keepdims=True)
    slope -= sum_axes(slope * p, (0,), keepdims=True)
    # ...and the remainder, which is all there is for large counts. Its last factor is empirical.
    remainder = complement * residual * damping * (1 + 2 * deficit * damping * damping)
    variance = expected * (slope * slope * (n / (n - 1)) + remainder)
    return Moments(xp.maximum(sum_axes(mean, (0, 1)), 0), sum_axes(variance, (0, 1)) + _MIN_VARIANCE)


def compute_standard_score(half_g: AnyArray, moments: Moments) -> AnyArray:
    """Return the signed root deviance of ``S`` under a shifted gamma distribution of scale 1.

    The tail of ``S`` falls like ``exp(-S)`` whatever its variance, which a z-score would not respect.
    """
    xp = get_array_namespace(half_g, *moments)
    excess = xp.maximum((half_g - moments.mean) / moments.variance, 1e-6 - 1)
    return xp.sign(excess) * xp.sqrt(2 * moments.variance * xp.maximum(excess - xp.log(1 + excess), 0))


def invert_standard_score(scores: np.ndarray, moments: Moments) -> np.ndarray:
    """Return the ``S`` that has each standard score."""
    deviance, root = scores**2 / (2 * moments.variance), scores / np.sqrt(moments.variance)
    # Newton's method on log(1 + excess), started on the side from which it cannot overshoot.
    log_ratio = np.where(scores > 0, np.log1p(deviance + abs(root)), root - deviance)
    for _ in range(6):
        excess = np.expm1(log_ratio)
        log_ratio -= (excess - log_ratio - deviance) / np.where(excess == 0, 1, excess)
    return moments.mean + moments.variance * np.expm1(log_ratio)


def locate_on_grid(scores: AnyArray) -> AnyArray:
    """Return the fractional grid indices of standard scores, from 0 to just under the last."""
    warped = scores / (1 + abs(scores) / _GRID_END)
    return get_array_namespace(scores).clip((warped - _GRID_START) / _GRID_STEP, 0, GRID_SIZE - 1.001)


@functools.lru_cache(maxsize=512)
def _tabulate_null(rows: tuple[int, ...], columns: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Return a null's own curve stacked on its envelope, and its knots with their log p-values."""
    null = build_null_distribution(rows, columns)
    warped = _GRID_START + _GRID_STEP * np.arange(GRID_SIZE)
    moments = compute_null_moments(*(np.array(margin, float)[:, None] for margin in (rows, columns)))
    half_g = np.maximum(invert_standard_score(warped / (1 - abs(warped) / _GRID_END), moments), 0)
    curve = null.logsf(2 * half_g)
    # The null is piecewise linear between its own values, and smooth below and above them.
    values = np.nan_to_num(null.values, posinf=0) / 2
    below = np.linspace(0, math.sqrt(max(values[0], 0)), _KNOT_COUNT, endpoint=False) ** 2
    above = values[-1] + np.geomspace(1, 2 + sum(rows) * math.log(len(rows)), _KNOT_COUNT)[1:] - 1
    knots = np.unique(np.concatenate([below, values, above]))
    return np.stack([curve, _compute_envelope(half_g, curve)]), knots, null.logsf(2 * knots)


def _compute_envelope(half_g: np.ndarray, log_pvalues: np.ndarray) -> np.ndarray:
    """Bridge the steps of a discrete null, which fall elsewhere for other margins; keep a smooth one."""
    is_used = (log_pvalues > _ENVELOPE_LOG_PVALUE) & (np.diff(half_g, append=np.inf) > 1e-9)
    x = half_g[is_used]
    # With one degree of freedom even a smooth log tail is convex, by the first term.
    offset = np.log1p(np.pi * x) / 2 - _ENVELOPE_CURVATURE * x**2
    y = log_pvalues[is_used] + offset
    vertices = _find_upper_hull(x.tolist(), y.tolist())
    envelope = log_pvalues.copy()
    envelope[is_used] = np.interp(x, x[vertices], y[vertices]) - offset
    return np.minimum(np.maximum.accumulate(envelope[::-1])[::-1], 0)


def _find_upper_hull(x: list[float], y: list[float]) -> list[int]:
    """Return the vertices of the least concave majorant of points in ascending order of ``x``."""
    vertices: list[int] = []
    for k in range(len(x)):
        while len(vertices) > 1:
            i, j = vertices[-2:]
            if (y[j] - y[i]) * (x[k] - x[i]) > (y[k] - y[i]) * (x[j] - x[i]):
                break
            vertices.pop()
        vertices.append(k)
    return vertices


@functools.cache
def _tabulate_poisson_terms() -> np.ndarray:
    """Return five smooth functions of the mean ``m`` of a Poisson count, by ``sqrt(m / (m + 1))``."""
    coarse = np.linspace(1e-4, 0.995, 200)
    m, k = coarse**2 / (1 - coarse**2), np.arange(200.0)[:, None]
    weights = np.exp(k * np.log(m) - m - np.cumsum(safe_log(k), 0))

    def average(values: np.ndarray) -> np.ndarray:
        return (weights * values).sum(0)

    phi = k * safe_log(k)
    bias = np.log1p(m) - average(np.log1p(k))
    curvature = bias + m / 2 * average(np.log((k + 1) * (k + 3) / (k + 2) ** 2))
    step = m * np.log1p(1 / m)
    slope = average((k + 1) * np.log1p(k) - phi)
    residual = average((phi - average(phi) - slope * (k - m)) ** 2) / m
    terms = [bias * (1 + m), curvature * (1 + m), step, np.log1p(m) + step - slope, residual * (1 + m)]
    fine, limits = np.linspace(0, 1, _POISSON_TABLE_SIZE), [0.5, 0, 1, 0, 0.5]
    return np.array(
        [np.interp(fine, [*coarse, 1], [*term, end]) for term, end in zip(terms, limits, strict=True)]
    )
