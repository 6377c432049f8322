"""Group stacks of margins by their null distribution or by their shape."""

import functools
from collections.abc import Iterator

import numpy as np

from mijax.core.arrays import AnyArray, get_array_namespace
from mijax.core.batching import CPU_CHUNK_CELLS
from mijax.core.execution import map_chunks

_HASH_BATCH_SIZE = 1 << 14


def sum_margins(tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the int64 row and column totals of tables ``(..., rows, columns)``."""
    *batch_shape, row_count, column_count = tables.shape
    stack = tables.reshape(-1, row_count, column_count)
    rows, columns = (np.empty((len(stack), size), np.int64) for size in (row_count, column_count))

    def sum_chunk(chunk: slice) -> None:
        np.einsum("trc->tr", stack[chunk], out=rows[chunk], dtype=np.int64, casting="unsafe")
        np.einsum("trc->tc", stack[chunk], out=columns[chunk], dtype=np.int64, casting="unsafe")

    map_chunks(sum_chunk, len(stack), max(CPU_CHUNK_CELLS // (row_count * column_count), 1))
    return rows.reshape(*batch_shape, row_count), columns.reshape(*batch_shape, column_count)


def canonicalize_margins(rows: AnyArray, columns: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return margins ``(tables, levels)`` as ascending integers, zero-padded to one width.

    The lexicographically smaller margin of each pair is returned as the rows, so permuting, padding or
    transposing a table does not change its p-value.
    """
    xp, width = get_array_namespace(rows, columns), max(rows.shape[-1], columns.shape[-1])
    rows, columns = (
        xp.hstack([xp.zeros((len(margin), width - margin.shape[-1]), int), xp.sort(margin.astype(int))])
        for margin in (rows, columns)
    )
    first_difference = (rows != columns).argmax(-1, keepdims=True)
    is_swapped = xp.take_along_axis(rows > columns, first_difference, -1)
    return xp.where(is_swapped, columns, rows), xp.where(is_swapped, rows, columns)


def count_dof(rows: np.ndarray, columns: np.ndarray) -> int:
    """Return the degrees of freedom of margins ``(..., levels)`` without zeros."""
    return (rows.shape[-1] - 1) * (columns.shape[-1] - 1)


def find_distinct_vectors(*parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of one instance of each distinct integer vector, and each vector's group.

    Vector ``i`` is the concatenation of row ``i`` of every part. Vectors are compared by a 64-bit hash.
    """
    return _find_distinct_hashes(_hash_vectors(*parts))


def find_distinct_margins(
    rows: np.ndarray, columns: np.ndarray, indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Apply :func:`find_distinct_vectors` to the margins at ``indices``, ignoring the order of levels."""
    hashes = np.empty(len(indices), np.int64)

    def hash_chunk(chunk: slice) -> None:
        hashes[chunk] = _hash_vectors(
            *(np.sort(margin.take(indices[chunk], 0)) for margin in (rows, columns))
        )

    map_chunks(hash_chunk, len(indices), _HASH_BATCH_SIZE)
    return _find_distinct_hashes(hashes)


def split_by_group(groups: np.ndarray) -> list[np.ndarray]:
    """Return the indices of the items of group 0, 1, ..."""
    return np.split(np.argsort(groups), np.cumsum(np.bincount(groups)))[:-1]


def _hash_vectors(*parts: np.ndarray) -> AnyArray:
    return sum(
        part.astype(np.int64, copy=False) @ get_hash_multipliers(seed, part.shape[-1])
        for seed, part in enumerate(parts)
    )


def _find_distinct_hashes(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, groups = np.unique(hashes, return_inverse=True)
    representatives = np.empty(len(distinct), np.intp)
    representatives[groups] = np.arange(len(groups))
    return representatives, groups


@functools.lru_cache(maxsize=64)
def get_hash_multipliers(seed: int, size: int) -> np.ndarray:
    """Return the odd int64 coefficients of a linear hash of ``size`` integers."""
    return np.random.default_rng(seed).integers(2**63, size=size) | 1


def batch_by_shape(
    rows: np.ndarray, columns: np.ndarray, max_cells: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the indices, rows and columns of canonical margins, in batches of one shape without zeros.

    Margins with no degrees of freedom are skipped.
    """
    shapes = np.stack([np.count_nonzero(rows, axis=-1), np.count_nonzero(columns, axis=-1)], axis=-1)
    representatives, groups = find_distinct_vectors(shapes)
    for group, (row_count, column_count) in enumerate(shapes[representatives]):
        if row_count < 2:
            continue
        members = np.flatnonzero(groups == group)
        # Tables with equal totals share more hypergeometric cell distributions.
        members = members[np.argsort(rows[members].sum(-1))]
        batch_size = max(max_cells // (row_count * column_count), 1)
        for start in range(0, len(members), batch_size):
            batch = members[start : start + batch_size]
            yield batch, rows[batch, -row_count:], columns[batch, -column_count:]


def expand_ragged_range(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each item's segment and its index in that segment, where segment ``i`` has ``lengths[i]``."""
    segments = np.repeat(np.arange(len(lengths)), lengths)
    return segments, np.arange(len(segments)) - (np.cumsum(lengths) - lengths)[segments]
