"""Column operations that treat a dense matrix and a CSC matrix of samples × genes alike."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from mijax.core.execution import map_chunks
from mijax.preprocessing.binned import Values, rank_genes

#: The number of values in a dense chunk of columns.
CHUNK_SIZE = 1 << 20


def take_dense(values: Values, genes: np.ndarray | slice) -> np.ndarray:
    """Return a few columns as a float64 array of samples × genes."""
    columns = values[:, genes]
    return columns.astype(float) if isinstance(columns, np.ndarray) else columns.astype(float).toarray()


def get_nonzeros(values: Values, gene: int) -> np.ndarray:
    """Return a column's non-zero values, including NaN."""
    if isinstance(values, np.ndarray):
        column = values[:, gene]
        return column[column != 0]
    return values.data[values.indptr[gene] : values.indptr[gene + 1]]


def count_nonzeros(values: Values) -> np.ndarray:
    """Return the number of non-zero values in each column."""
    return np.count_nonzero(values, axis=0) if isinstance(values, np.ndarray) else np.diff(values.indptr)


def map_columns[Result](
    function: Callable[[slice], Result], sample_count: int, gene_count: int
) -> list[Result]:
    """Apply ``function`` to slices of genes whose dense form has about ``CHUNK_SIZE`` values."""
    return map_chunks(function, gene_count, max(CHUNK_SIZE // sample_count, 1))


def select_evenly(indices: np.ndarray, count: int) -> np.ndarray:
    """Return at most ``count`` evenly spaced elements of ``indices``."""
    return indices[np.linspace(0, len(indices) - 1, min(count, len(indices))).astype(int)]


def select_probe_genes(values: Values, candidates: np.ndarray, count: int) -> np.ndarray:
    """Return up to ``count`` of the candidates, spread over the most often detected ones.

    Genes are sorted by detection and then by maximum, so their order in the matrix has no effect.
    """
    detected = count_nonzeros(values)
    if isinstance(values, np.ndarray):
        maxima = np.fmax.reduce(values, axis=0, initial=0).astype(float)
    else:
        maxima = np.zeros(len(detected))
        maxima[detected > 0] = np.fmax(np.fmax.reduceat(values.data, values.indptr[:-1][detected > 0]), 0)
    order = candidates[np.lexsort((-maxima[candidates].round(9), -detected[candidates]))]
    order = order[detected[order] > 0]
    informative_count = int((detected[order] >= values.shape[0] / 4).sum())
    return select_evenly(order[: max(informative_count, count)], count)


def replace_columns(values: Values, genes: np.ndarray, replacement: Values) -> Values:
    """Return a copy of ``values`` in the same container, whose columns ``genes`` hold ``replacement``."""
    dtype = np.result_type(np.float64 if values.dtype.itemsize > 4 else np.float32, replacement.dtype)
    if isinstance(values, np.ndarray):
        result = values.astype(dtype, order="F")
        result[:, genes] = replacement if isinstance(replacement, np.ndarray) else replacement.toarray()
        return result
    replacement = sparse.csc_array(replacement)
    if np.array_equal(genes, np.arange(values.shape[1])):
        return replacement
    pieces = [(values, gene) for gene in range(values.shape[1])]
    for column, gene in enumerate(genes):
        pieces[gene] = replacement, column
    slices = [(source, slice(*source.indptr[column : column + 2])) for source, column in pieces]
    data = np.concatenate([source.data[stored] for source, stored in slices], dtype=dtype)
    indices = np.concatenate([source.indices[stored] for source, stored in slices])
    pointers = np.cumsum([0, *(stored.stop - stored.start for _, stored in slices)])
    return sparse.csc_array(
        (data, indices, pointers.astype(indices.dtype) if len(data) < 1 << 31 else pointers), values.shape
    )


def compute_ranks(rows: np.ndarray) -> np.ndarray:
    """Return each row's midranks, scaled to (0, 1) over the values that are not NaN. NaN stays NaN."""
    if not rows.size:
        return np.empty(rows.shape)
    doubled, _, counts = rank_genes(rows.T, np.arange(len(rows)))
    observed_counts = np.maximum(counts.sum(1, keepdims=True, dtype=float), 1)
    ranks = (doubled + observed_counts) / (2 * observed_counts)
    ranks[np.isnan(rows)] = np.nan
    return ranks


def compute_row_quantiles(rows: np.ndarray, probability: float) -> np.ndarray:
    """Return the lower quantile of each row's values that are not NaN, or NaN if there are none."""
    counts = np.count_nonzero(~np.isnan(rows), axis=1)
    indices = (probability * np.maximum(counts - 1, 0)).astype(int)
    return np.sort(rows, axis=1)[np.arange(len(rows)), indices]
