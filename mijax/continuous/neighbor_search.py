"""Exact neighbour searches and range counts under the maximum norm, in memory linear in the point count.

Points have shape ``(coordinates, n)``. NumPy points must be finite: SciPy's k-d tree finds their neighbours,
and bitset intersections count their boxes. JAX points are partitioned into leaves, and each leaf visits the
others in order of distance. A JAX point with a NaN is excluded, and its own result is undefined.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mijax.continuous.samples import undo_sort
from mijax.core.arrays import AnyArray, get_array_namespace, pad_to, round_up
from mijax.core.execution import count_usable_cores, make_slices

_MIN_THREADED_VALUES = 8192
_MIN_BITSET_SIZE = 1024
_BOX_BATCH_SIZE = 4096


class Boxes(NamedTuple):
    """Cubes around points. Along each coordinate a box spans the ranks from ``starts`` to ``stops - 1``."""

    points: AnyArray
    ranks: AnyArray
    radii: AnyArray
    starts: AnyArray
    stops: AnyArray

    def select(self, indices: np.ndarray | slice) -> "Boxes":
        """Return a subset of the boxes, over the same points. JAX arrays accept only ``slice(None)``."""
        return self._replace(
            radii=self.radii[indices], starts=self.starts[:, indices], stops=self.stops[:, indices]
        )

    def count_points(self, coordinates: list[int]) -> AnyArray:
        """Count the points in each box's projection onto ``coordinates``, including its centre."""
        xp, rows = get_array_namespace(self.points), np.array(coordinates)
        if not coordinates:
            return (~xp.isnan(self.points[0])).sum()
        if len(coordinates) == 1:
            return self.stops[coordinates[0]] - self.starts[coordinates[0]]
        if xp is np:
            return _count_with_bitsets(self.ranks[rows], self.starts[rows], self.stops[rows])
        return _count_with_leaves(self.points[rows].T, self.radii)


def make_boxes(points: AnyArray, radii: AnyArray, tolerances: AnyArray) -> tuple[Boxes, Boxes]:
    """Return open and closed boxes, which exclude and include distances tied with the radius."""
    xp = get_array_namespace(points)
    inner, outer = xp.maximum(radii - tolerances, 0), radii + tolerances
    find_bounds = functools.partial(_find_rank_bounds, inner=inner, outer=outer)
    rows = np.array(list(map(find_bounds, points))) if xp is np else jax.lax.map(find_bounds, points)
    ranks, *bounds = rows.swapaxes(0, 1)
    return Boxes(points, ranks, inner, *bounds[:2]), Boxes(points, ranks, outer, *bounds[2:])


def _find_rank_bounds(values: AnyArray, inner: AnyArray, outer: AnyArray) -> AnyArray:
    """Stack each value's rank and the rank bounds of its intervals with radii ``inner`` and ``outer``."""
    xp = get_array_namespace(values)
    # Sorted queries have much better cache locality.
    order = xp.argsort(values)
    ordered, inner, outer = values[order], inner[order], outer[order]
    indices = xp.arange(len(values))

    def search(radii: AnyArray) -> list[AnyArray]:
        return [xp.searchsorted(ordered, ordered - radii), xp.searchsorted(ordered, ordered + radii, "right")]

    start, stop = search(inner)
    outer_bounds = None
    if xp is np:
        # If at most one value lies on each boundary, a comparison replaces the second search.
        padded, steps = np.concatenate([[np.nan] * 2, ordered, [np.nan] * 2]), np.arange(2)[:, None]
        is_lower = padded[start + 1 - steps] >= ordered - outer
        is_upper = padded[stop + 2 + steps] <= ordered + outer
        if not (is_lower[1] | is_upper[1]).any():
            outer_bounds = [start - is_lower[0], stop + is_upper[0]]
    rows = xp.stack([indices, start, stop, *(outer_bounds or search(outer))])
    return rows.take(undo_sort(indices, order), axis=1)


def find_nearest_distances(points: AnyArray, k: int) -> AnyArray:
    """Return the ``(n, k)`` ascending distances to the nearest other points; infinite if there are fewer."""
    if get_array_namespace(points) is np:
        return _query_tree(points, k)

    def merge_nearest(nearest: jax.Array, distances: jax.Array) -> jax.Array:
        return -jax.lax.top_k(-jnp.concatenate([nearest, distances], 1), k + 1)[0]

    initial = jnp.full((points.shape[1], k + 1), jnp.inf, points.dtype)
    nearest = _fold_leaves(points.T, initial, merge_nearest, lambda state: jnp.nextafter(state[:, -1], -1))
    return nearest[:, 1:]


def find_nearest_in_groups(values: AnyArray, groups: AnyArray, k: int) -> AnyArray:
    """Return :func:`find_nearest_distances` of scalar ``values`` within each group, excluding NaN."""
    xp = get_array_namespace(values)
    order = xp.argsort(values)
    order = order[xp.argsort(groups[order], stable=True)]
    values, groups = (xp.pad(array[order], k, constant_values=xp.nan) for array in (values, groups))
    centres = xp.arange(k, len(order) + k)[:, None]
    candidates = centres + np.r_[-k:0, 1 : k + 1][None]
    distances = abs(values[candidates] - values[centres])
    distances = xp.where((groups[candidates] == groups[centres]) & ~xp.isnan(distances), distances, xp.inf)
    return xp.sort(distances, 1)[undo_sort(xp.arange(len(order)), order), :k]


def find_distinct_columns(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of one copy of each distinct column, and each column's index among those copies."""
    order = np.lexsort(matrix)
    ordered = matrix.take(order, axis=1)
    is_first = np.concatenate([[True], (ordered[:, 1:] != ordered[:, :-1]).any(0)])
    return order[is_first], undo_sort(is_first.cumsum() - 1, order)


def _query_tree(points: np.ndarray, k: int) -> np.ndarray:
    from scipy.spatial import KDTree

    tree = KDTree(points.T, leafsize=16, balanced_tree=False)
    if any(np.diff(np.sort(values)).all() for values in points):
        # Queries in the tree's own order have the best cache locality.
        queries, inverse = tree.indices, undo_sort(np.arange(tree.n), tree.indices)
    else:
        # A k-d tree cannot split equal points, so querying every copy would take quadratic time.
        queries, inverse = find_distinct_columns(points)
    workers = count_usable_cores() if points.size >= _MIN_THREADED_VALUES else 1
    return tree.query(tree.data[queries], range(2, k + 2), p=np.inf, workers=workers)[0][inverse]


def _count_with_bitsets(ranks: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Count points in rank boxes, by intersecting one bitset per coordinate.

    Points are processed in blocks along the coordinate with the narrowest boxes, so a box is compared only
    with the blocks that it overlaps, 64 points per operation.
    """
    n = ranks.shape[1]
    block_size = max(_MIN_BITSET_SIZE, round_up(4 * math.isqrt(n), 64))
    mean_widths = (stops - starts).mean(1)
    sweep = mean_widths.argmin()
    inverse: np.ndarray | slice = slice(None)
    if mean_widths[sweep] > 4 * block_size and 4 * len(np.unique(starts[sweep])) < starts.shape[1]:
        distinct, inverse = find_distinct_columns(np.concatenate([starts, stops]))
        starts, stops = starts[:, distinct], stops[:, distinct]
    ranks = ranks.take(undo_sort(np.arange(n), ranks[sweep]), axis=1)
    counts = np.zeros(starts.shape[1], int)
    for block in make_slices(n, block_size):
        overlapping = np.flatnonzero((starts[sweep] < block.stop) & (stops[sweep] > block.start))
        tables = [_make_prefix_bitsets(block_ranks, n) for block_ranks in ranks[:, block]]
        for batch in make_slices(len(overlapping), _BOX_BATCH_SIZE):
            boxes = overlapping[batch]
            members = (
                bitsets.take(rows[stop[boxes]], 0) ^ bitsets.take(rows[start[boxes]], 0)
                for (bitsets, rows), start, stop in zip(tables, starts, stops, strict=True)
            )
            counts[boxes] += np.einsum(
                "ij->i", np.bitwise_count(functools.reduce(np.bitwise_and, members)), dtype=int
            )
    return counts[inverse]


def _make_prefix_bitsets(ranks: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return ``bitsets`` and ``rows``, where ``bitsets[rows[r]]`` is the mask ``ranks < r``."""
    order, size = np.argsort(ranks), len(ranks)
    bitsets = np.zeros((size + 1, -(-size // 64)), np.uint64)
    bitsets[np.arange(1, size + 1), order >> 6] = np.uint64(1) << (order & 63).astype(np.uint64)
    rows = np.repeat(np.arange(size + 1, dtype=np.int32), np.diff(np.concatenate([[-1], ranks[order], [n]])))
    return np.bitwise_or.accumulate(bitsets, 0), rows


def _count_with_leaves(points: jax.Array, radii: jax.Array) -> jax.Array:
    def add_counts(state: jax.Array, distances: jax.Array) -> jax.Array:
        return state.at[:, 1].add((distances <= state[:, :1]).sum(1))

    initial = jnp.stack([radii, jnp.zeros_like(radii)], 1)
    return _fold_leaves(points, initial, add_counts, lambda state: state[:, 0])[:, 1]


def _fold_leaves(
    points: jax.Array,
    state: jax.Array,
    update: Callable[[jax.Array, jax.Array], jax.Array],
    get_radii: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """Fold distances into each row of ``state``, from every leaf within its radius. Points are rows."""
    order = _partition_into_leaves(points)
    leaves = pad_to(points, order.size, value=jnp.nan)[order]
    lows = jnp.nan_to_num(jnp.nanmin(leaves, 1), nan=jnp.inf)
    highs = jnp.nan_to_num(jnp.nanmax(leaves, 1), nan=-jnp.inf)
    # Excluded points are moved to infinity, because top_k on a GPU would select NaN distances.
    targets = jnp.where(jnp.isnan(leaves), jnp.inf, leaves)

    def search_leaf(arguments: tuple[jax.Array, ...]) -> jax.Array:
        leaf, low, high, initial = arguments
        is_present = ~jnp.isnan(leaf).any(1)
        leaf = jnp.where(is_present[:, None], leaf, 0)

        def has_candidates(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
            leaf_state, bounds = carry
            return (is_present & (bounds.min() <= get_radii(leaf_state))).any() & (bounds.min() < jnp.inf)

        def visit_nearest(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            leaf_state, bounds = carry
            nearest = bounds.argmin()
            differences = (abs(leaf[:, None, i] - targets[nearest][None, :, i]) for i in range(leaf.shape[1]))
            return update(leaf_state, functools.reduce(jnp.maximum, differences)), bounds.at[nearest].set(
                jnp.inf
            )

        lower_bounds = jnp.maximum(jnp.maximum(lows - high[None], low[None] - highs).max(1), 0)
        return jax.lax.while_loop(has_candidates, visit_nearest, (initial, lower_bounds))[0]

    results = jax.lax.map(search_leaf, (leaves, lows, highs, pad_to(state, order.size)[order]))
    return state.at[order].set(results, mode="drop")


def _partition_into_leaves(points: jax.Array) -> jax.Array:
    """Return ``(leaves, leaf_size)`` indices: slabs along the first coordinate, split along the last."""
    slab_count = math.ceil(math.sqrt(len(points) / max(len(points) ** 0.36, 24)))
    leaf_size = math.ceil(len(points) / slab_count**2)
    padded = pad_to(jnp.nan_to_num(points, nan=jnp.inf), slab_count**2 * leaf_size, value=jnp.inf)
    slabs = jnp.lexsort((padded[:, -1], padded[:, 0])).reshape(slab_count, -1)
    return jnp.take_along_axis(slabs, jnp.argsort(padded[slabs, -1], axis=1), 1).reshape(-1, leaf_size)
