"""The square matrix of mutual information."""

from typing import Any

import numpy as np
import pandas as pd

from mijax.core.errors import InputError
from mijax.core.execution import get_result_memory_limit
from mijax.engine.counting import PairCounter
from mijax.engine.grid import PairSet, choose_block_size, make_tiles, order_genes
from mijax.engine.operands import Columns
from mijax.engine.runner import Runner, RunOptions
from mijax.estimators.definitions import ESTIMATORS, Estimator, resolve_estimator
from mijax.io.matrix import as_matrix
from mijax.pair_tests.g import measure_tables, tabulate_information_terms
from mijax.preprocessing.binned import BinnedMatrix, bin_genes
from mijax.scanning.inputs import choose_bin_count

__all__ = ["pairwise"]

# Up to this many cells, NumPy has scored every table before XLA could have compiled a kernel.
_MAX_UNTILED_CELLS = 1 << 16


def pairwise(
    data: Any, *, bins: int | None = None, estimator: str | Estimator = "zhang", layer: str | None = None
) -> np.ndarray | pd.DataFrame:
    """Estimate the mutual information, in nats, of every pair of variables.

    It computes MI only: no p-values, no covariate adjustment and no gene filter. Each pair uses the
    samples that both variables have, and is NaN if there are none.

    Parameters
    ----------
    data, bins, estimator, layer
        As for :func:`scan`.

    Returns
    -------
    numpy.ndarray or pandas.DataFrame
        A symmetric float32 matrix with the variables' entropies on its diagonal, labelled if they have names.

    Raises
    ------
    InputError
        For bad input, or if the matrix would take more than half of the machine's memory.

    Examples
    --------
    >>> pairwise([[0, 5], [0, 6], [1, 5], [1, 6]], estimator="plugin").astype(float).round(3).tolist()
    [[0.693, 0.0], [0.0, 0.693]]
    """
    estimator, matrix = resolve_estimator(estimator), as_matrix(data, layer=layer)
    bins, gene_count = choose_bin_count(matrix, bins), len(matrix.variables)
    if 4 * gene_count**2 > get_result_memory_limit():
        raise InputError(
            f"A matrix for {gene_count:,} variables needs {4 * gene_count**2 / 1e9:.0f} GB of memory. "
            "Check that samples are in rows, or use mijax.scan, which keeps only the significant pairs."
        )
    binned = bin_genes(matrix.values, bins, matrix.categorical)
    square = np.empty((gene_count, gene_count), np.float32)
    is_small = gene_count * (gene_count + 1) // 2 * binned.bin_count**2 <= _MAX_UNTILED_CELLS
    (_fill_by_pairs if is_small else _fill_by_tiles)(square, binned, estimator)
    if isinstance(matrix.variables, pd.RangeIndex):
        return square
    return pd.DataFrame(square, matrix.variables, matrix.variables, copy=False)


def _fill_by_pairs(square: np.ndarray, binned: BinnedMatrix, estimator: Estimator) -> None:
    rows, columns = np.triu_indices(len(square))
    terms = tabulate_information_terms(estimator, binned.sample_count, binned.bin_count)
    with np.errstate(all="ignore"):
        scores = measure_tables(terms, PairCounter(binned).count_pairs(rows, columns).transpose(1, 2, 0))[1]
    square[rows, columns] = square[columns, rows] = np.where(
        scores["n"] < estimator.min_samples, np.nan, scores["mi"]
    )


def _fill_by_tiles(square: np.ndarray, binned: BinnedMatrix, estimator: Estimator) -> None:
    order = order_genes(binned, np.arange(len(square)))
    binned, pairs = binned.take_genes(order), PairSet(len(order), len(order))
    runner = Runner(RunOptions(progress=False))
    counter, tiles = (
        PairCounter(binned),
        make_tiles(binned, pairs, choose_block_size(binned, pairs, runner.get_gpu_memory())),
    )

    def fill_tile(index: int) -> Columns:
        row_ranges, columns = tiles[index]
        blocks = [
            counter.compute_block_information(rows.get_genes(), columns.get_genes(), estimator)
            for rows in row_ranges
        ]
        for rows, information in zip(row_ranges, blocks, strict=True):
            row_slice, column_slice = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
            mi = np.asarray(information)[: rows.stop - rows.start, : columns.stop - columns.start]
            mi = mi / _count_shared_samples(binned, row_slice, column_slice, estimator)
            if estimator is ESTIMATORS["plugin"]:  # Rounding must not take it below zero.
                mi = np.maximum(mi, 0)
            if rows.start == columns.start:
                mi = np.where(np.tri(len(mi), dtype=bool), mi.T, mi)
            square[_make_block_index(order[row_slice], order[column_slice])] = mi
            square[_make_block_index(order[column_slice], order[row_slice])] = mi.T
        return {}

    with runner:
        list(runner.map("pairwise", fill_tile, len(tiles)))


def _count_shared_samples(
    binned: BinnedMatrix, rows: slice, columns: slice, estimator: Estimator
) -> np.ndarray:
    """Return each pair's sample count as float32, or NaN if it is too small for the estimator."""
    if binned.is_complete[rows.start] and binned.is_complete[columns.start]:
        return np.array(binned.sample_count, np.float32)
    left, right = (
        (binned.get_codes(genes) < binned.bin_count).astype(np.float32) for genes in (rows, columns)
    )
    counts = left @ right.T
    counts[counts < max(estimator.min_samples, 1)] = np.nan
    return counts


def _make_block_index(rows: np.ndarray, columns: np.ndarray) -> tuple[slice, slice] | tuple[np.ndarray, ...]:
    """Return slices, which are much faster, if the genes are consecutive."""
    if all((np.diff(genes) == 1).all() for genes in (rows, columns)):
        return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
    return np.ix_(rows, columns)
