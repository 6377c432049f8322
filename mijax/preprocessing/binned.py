"""Genes as bin indices or as ranks, from dense or sparse values."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mijax.core.execution import make_slices, map_chunks, map_threaded
from mijax.tables.binning import assign_bins, compute_frequency_edges, compute_run_edges, find_distinct_values

#: Samples × genes.
type Values = np.ndarray | sparse.csc_array

MAX_BINS = 64
_CHUNK_VALUES = 1 << 18
_MISSING_UINT8 = 255


@dataclass(frozen=True, eq=False)
class BinnedMatrix:
    """Each gene's bin in each sample. The index ``bin_count`` stands for a missing value.

    ``stored`` is genes × samples: a uint8 array, or a CSR array whose unstored samples (the zeros of the
    data) are in bin ``background[gene]``. A stored entry may hold the index 0.
    """

    stored: np.ndarray | sparse.csr_array
    background: np.ndarray
    bin_count: int

    @property
    def gene_count(self) -> int:
        return self.stored.shape[0]

    @property
    def sample_count(self) -> int:
        return self.stored.shape[1]

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.stored, np.ndarray)

    @cached_property
    def margins(self) -> np.ndarray:
        """The number of samples in each bin, genes × bins."""
        chunk_size = max(8 * _CHUNK_VALUES // self.sample_count, 1)
        parts = map_chunks(self._count_margins, self.gene_count, chunk_size)
        return np.concatenate([np.zeros((0, self.bin_count), int), *parts])

    @cached_property
    def is_complete(self) -> np.ndarray:
        """Whether each gene has no missing value."""
        return self.margins.sum(1) == self.sample_count

    def are_complete(self, *gene_sets: np.ndarray) -> bool:
        """Return whether none of these genes has a missing value."""
        return all(self.is_complete[genes].all() for genes in gene_sets)

    def get_codes(self, genes: np.ndarray | slice) -> np.ndarray:
        """Return the dense bin indices of a few genes."""
        part = self.stored[genes]
        return part if isinstance(part, np.ndarray) else _densify(part, part.data, self.background[genes])

    def take_genes(self, genes: np.ndarray) -> "BinnedMatrix":
        subset = BinnedMatrix(self.stored[genes], self.background[genes], self.bin_count)
        subset.__dict__["margins"] = self.margins[genes]
        return subset

    def take_samples(self, samples: np.ndarray) -> "BinnedMatrix":
        stored = self.stored
        stored = stored.take(samples, axis=1) if isinstance(stored, np.ndarray) else stored[:, samples]
        return BinnedMatrix(stored, self.background, self.bin_count)

    def _count_margins(self, genes: slice) -> np.ndarray:
        part = self.stored[genes]
        if isinstance(part, np.ndarray):
            return np.stack([_count_per_row(part == index) for index in range(self.bin_count)], axis=1)
        width, gene_count = self.bin_count + 1, part.shape[0]
        cells = _get_row_indices(part) * width + part.data
        margins = np.bincount(cells, minlength=gene_count * width).reshape(gene_count, width)
        margins[np.arange(gene_count), self.background[genes]] += self.sample_count - np.diff(part.indptr)
        return margins[:, :-1]


def bin_genes(values: Values, bin_count: int, categorical: np.ndarray | None = None) -> BinnedMatrix:
    """Assign equal-frequency bins. Categorical variables keep their codes."""
    sample_count, gene_count = values.shape
    categorical = np.zeros(gene_count, bool) if categorical is None else np.asarray(categorical)
    bin_rows = _bin_dense if isinstance(values, np.ndarray) else _bin_sparse
    codes, background = bin_rows(values.T, bin_count, categorical)
    # Adding one wraps the code of a missing value to zero.
    used_count = max(int((codes + np.uint8(1)).max(initial=0)), int(background.max()) + 1, 2)
    np.minimum(codes, used_count, out=codes)
    if not isinstance(values, np.ndarray):
        codes = sparse.csr_array((codes, values.indices, values.indptr), shape=(gene_count, sample_count))
    return BinnedMatrix(codes, background, used_count)


def _bin_dense(genes: np.ndarray, bin_count: int, categorical: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    codes = np.empty(genes.shape, np.uint8)

    def fill_codes(chunk: slice) -> None:
        # Without AVX-512, NumPy's vectorised sort needs at least 32 bits.
        values = np.ascontiguousarray(genes[chunk], np.float32 if genes.itemsize < 4 else None)
        codes[chunk] = _encode(values, compute_frequency_edges(values, bin_count), categorical[chunk])

    map_chunks(fill_codes, len(genes), max(_CHUNK_VALUES // genes.shape[1], 1))
    return codes, np.zeros(len(genes), np.uint8)


def _bin_sparse(
    genes: sparse.csr_array, bin_count: int, categorical: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bin of each stored entry, and the bin of each gene's zeros."""
    codes, background = np.empty(genes.nnz, np.uint8), np.zeros(genes.shape[0], np.uint8)

    def fill_codes(group: np.ndarray) -> None:
        entries, is_stored, offsets, zero_counts = _pad_entries(genes, group)
        values, ends = find_distinct_values(np.sort(entries, axis=1))
        edges = compute_run_edges(values, _add_zero_counts(values, ends, zero_counts), bin_count)
        codes[offsets] = _encode(entries, edges, categorical[group])[is_stored]
        background[group] = np.where(categorical[group] | (zero_counts == 0), 0, (edges < 0).sum(1))

    for _ in map_threaded(fill_codes, _group_by_length(np.diff(genes.indptr))):
        pass
    return codes, background


def _encode(values: np.ndarray, edges: np.ndarray, categorical: np.ndarray) -> np.ndarray:
    codes = assign_bins(values, edges)
    if categorical.any():
        codes[categorical] = np.nan_to_num(values[categorical])
    if values.dtype.kind == "f":
        np.putmask(codes, np.isnan(values), _MISSING_UINT8)
    return codes


def has_one_value_per_bin(values: Values, genes: np.ndarray, binned: BinnedMatrix) -> bool:
    """Return whether these dense, complete columns hold consecutive integers, each in a bin of its own."""
    if not isinstance(values, np.ndarray) or not binned.is_complete.all():
        return False
    is_integer = values.dtype.kind != "f" or all(
        (values[rows] == np.rint(values[rows])).all()
        for rows in make_slices(len(values), max(_CHUNK_VALUES // values.shape[1], 1))
    )
    return is_integer and np.array_equal(
        (values.max(0) * 1.0 - values.min(0))[genes] + 1, (binned.margins > 0).sum(1)
    )


class Ranks(NamedTuple):
    """Average ranks, doubled and centred so that they are integers.

    ``by_sample`` is genes × samples, with the minimum of its dtype for a missing value. ``distinct`` lists
    each gene's ranks in ascending order and ``counts`` their frequencies, both padded with zeros.
    """

    by_sample: np.ndarray
    distinct: np.ndarray
    counts: np.ndarray


def rank_genes(values: Values, genes: np.ndarray) -> Ranks:
    """Rank some columns. For sparse values only the stored entries are sorted."""
    dtype = np.int16 if values.shape[0] < 1 << 15 else np.int32
    if isinstance(values, np.ndarray):
        return _rank_rows(np.ascontiguousarray(values.T[genes]), np.zeros(len(genes), int), dtype)
    rows = values.T[genes]
    entries, is_stored, _, zero_counts = _pad_entries(rows, np.arange(len(genes)))
    ranks = _rank_rows(entries, zero_counts, dtype)
    return ranks._replace(by_sample=_densify(rows, ranks.by_sample[is_stored], ranks.by_sample[:, -1]))


def _rank_rows(rows: np.ndarray, zero_counts: np.ndarray, dtype: type[np.signedinteger]) -> Ranks:
    order = np.argsort(rows, axis=1, kind="stable" if rows.itemsize == 1 else None)
    order += np.arange(0, rows.size, rows.shape[1])[:, None]
    ordered = rows.take(order, mode="clip")
    if (ordered[:, 1:] > ordered[:, :-1]).all() and zero_counts.max() <= 1:  # No ties and no missing values.
        distinct = np.broadcast_to(np.arange(1 - rows.shape[1], rows.shape[1], 2, dtype=dtype), rows.shape)
        by_sample = np.empty(rows.shape, dtype)
        by_sample.ravel()[order] = distinct
        return Ranks(by_sample, distinct[:1], np.ones((1, rows.shape[1]), int))
    values, entry_ends = find_distinct_values(ordered)
    ends = np.maximum.accumulate(_add_zero_counts(values, entry_ends, zero_counts), axis=1)
    counts = np.diff(ends, prepend=0)
    distinct = np.where(counts > 0, 2 * ends - counts - ends[:, -1:], 0).astype(dtype)
    # Missing values sort last, and form one more run.
    run_ranks = np.column_stack([distinct, np.full(len(rows), np.iinfo(dtype).min, dtype)])
    run_lengths = np.diff(np.maximum.accumulate(entry_ends, axis=1), prepend=0, append=rows.shape[1])
    by_sample = np.empty(rows.shape, dtype)
    by_sample.ravel()[order.ravel()] = np.repeat(run_ranks.ravel(), run_lengths.ravel())
    return Ranks(by_sample, distinct, counts)


def _group_by_length(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Yield genes to pad to one length: most have few entries, and should not be padded to the longest."""
    length_classes = np.ceil(2 * np.log2(lengths + 16))
    for length_class in np.unique(length_classes):
        genes = np.flatnonzero(length_classes == length_class)
        group_size = max(int(_CHUNK_VALUES / 2 ** (length_class / 2)), 1)
        yield from (genes[part] for part in make_slices(len(genes), group_size))


def _pad_entries(rows: sparse.csr_array, group: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return some rows' entries padded with NaN, their mask, their offsets in ``data``, and the zero counts.

    The last column holds one entry that stands for all of a row's zeros.
    """
    lengths = rows.indptr[group + 1] - rows.indptr[group]
    columns = np.arange(lengths.max() + 1)
    is_stored = columns < lengths[:, None]
    offsets = (rows.indptr[group, None] + columns)[is_stored]
    entries = np.full(is_stored.shape, np.nan, np.result_type(rows.dtype, np.float32))
    entries[is_stored] = rows.data[offsets]
    zero_counts = rows.shape[1] - lengths
    entries[zero_counts > 0, -1] = 0
    return entries, is_stored, offsets, zero_counts


def _add_zero_counts(values: np.ndarray, ends: np.ndarray, zero_counts: np.ndarray) -> np.ndarray:
    """Give the entry that stands for a row's zeros their full weight in the cumulative counts."""
    return ends + np.where((ends > 0) & (values >= 0), np.maximum(zero_counts - 1, 0)[:, None], 0)


def _densify(rows: sparse.csr_array, data: np.ndarray, background: np.ndarray) -> np.ndarray:
    dense = np.repeat(background[:, None], rows.shape[1], axis=1)
    dense[_get_row_indices(rows), rows.indices] = data
    return dense


def _count_per_row(mask: np.ndarray) -> np.ndarray:
    return np.bitwise_count(np.packbits(mask, axis=1)).sum(1, dtype=int)


def _get_row_indices(rows: sparse.csr_array) -> np.ndarray:
    return np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr))
