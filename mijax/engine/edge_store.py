"""Sort more edges than fit in memory, and give them exact Benjamini-Hochberg q-values.

Edges are stored as sorted runs. A merge cuts every run at the same keys, so its parts are independent and
run in parallel. Sorting is NumPy's, which is vectorised on a CPU where XLA's is not.
"""

import itertools
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np

from mijax.core.execution import make_slices, map_threaded
from mijax.engine.operands import Columns, concatenate_columns, take_rows

RUN_SIZE = 1 << 20
_GENE_BITS = 20
_SAMPLES_PER_RUN = 1 << 12

#: Unique sort keys of some rows. NumPy orders complex numbers by their real, then their imaginary part.
type KeyFunction = Callable[[Columns], np.ndarray]


class _Spool:
    """Keeps arrays in memory up to ``memory_limit`` bytes, and the others in an anonymous temporary file."""

    def __init__(self, memory_limit: int) -> None:
        self._free_bytes, self._lock = memory_limit, threading.Lock()
        self._file: IO[bytes] | None = None

    def put(self, array: np.ndarray) -> Callable[[slice], np.ndarray]:
        """Store an array, and return a function that reads a slice of it."""
        with self._lock:
            if array.nbytes <= self._free_bytes:
                self._free_bytes -= array.nbytes
                return array.__getitem__
            offset, dtype, size = self._append(array), array.dtype, len(array)

        def read(rows: slice) -> np.ndarray:
            start, stop, _ = rows.indices(size)
            values = np.empty(stop - start, dtype)
            with self._lock:
                assert self._file
                self._file.seek(offset + start * dtype.itemsize)
                self._file.readinto(values.view(np.uint8))  # type: ignore[attr-defined]
            return values

        return read

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _append(self, array: np.ndarray) -> int:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            offset = self._file.seek(0, 2)
            self._file.write(np.ascontiguousarray(array).view(np.uint8).data)
            self._file.flush()
        except OSError as error:
            raise OSError(
                f"Cannot store the edges in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a larger disk, lower fdr, or pass top or top_per_gene."
            ) from error
        return offset


class _SortedRun:
    """Columns in ascending order of ``compute_keys``, with a sample of the keys in memory."""

    def __init__(self, columns: Columns, compute_keys: KeyFunction, spool: _Spool) -> None:
        self.size, self.compute_keys = len(columns["log_pvalue"]), compute_keys
        self.stride = max(RUN_SIZE // _SAMPLES_PER_RUN, 1)
        self.sampled_keys = compute_keys(take_rows(columns, slice(None, None, self.stride)))
        self.readers = {name: spool.put(column) for name, column in columns.items()}

    def read(self, rows: slice, names: Iterable[str] | None = None) -> Columns:
        return {name: self.readers[name](rows) for name in names or self.readers}

    def count_below(self, key: complex) -> int:
        start = max(int(self.sampled_keys.searchsorted(key)) - 1, 0) * self.stride
        return start + int(self.compute_keys(self.read(slice(start, start + self.stride))).searchsorted(key))


class _Run(NamedTuple):
    edges: _SortedRun
    #: The edges' ``log_pvalue`` in ascending order, with the ``row`` of each.
    pvalues: _SortedRun | None


class EdgeStore:
    """Holds edges by falling ``strength_column``, then by source and target. Close it after use."""

    def __init__(self, strength_column: str, memory_limit: int) -> None:
        self._strength_column, self._spool = strength_column, _Spool(memory_limit)
        self._runs: list[_Run] = []

    @property
    def count(self) -> int:
        return sum(run.edges.size for run in self._runs)

    def close(self) -> None:
        self._runs.clear()
        self._spool.close()

    def load(self, parts: Iterable[Columns], *, index_pvalues: bool) -> None:
        """Store one or more parts. :meth:`assign_exact_qvalues` needs ``index_pvalues``."""

        def make_run(numbered: tuple[int, list[Columns]]) -> _Run:
            run_index, edges = numbered[0], concatenate_columns(numbered[1])
            edges = take_rows(edges, self._argsort(edges))
            run = _SortedRun(edges, self._compute_keys, self._spool)
            if not index_pvalues:
                return _Run(run, None)
            order = argsort_stable(edges["log_pvalue"])
            pvalues = {"log_pvalue": edges["log_pvalue"].take(order), "row": order.astype(np.int32)}

            def compute_keys(rows: Columns) -> np.ndarray:
                return _make_keys(rows["log_pvalue"], rows["row"] + run_index * 2.0**32)

            return _Run(run, _SortedRun(pvalues, compute_keys, self._spool))

        self._runs = list(map_threaded(make_run, enumerate(_group_into_runs(parts))))

    def assign_exact_qvalues(self, test_count: int) -> None:
        """Add the column ``qvalue``, given that the stored p-values are the smallest of ``test_count``."""
        runs = [run.pvalues for run in self._runs if run.pvalues]

        def compute_part(key_range: tuple[complex, complex]) -> tuple[list[slice], np.ndarray]:
            slices, part = _read_key_range(runs, key_range, ["log_pvalue"])
            order = argsort_stable(part["log_pvalue"])
            ranks = np.arange(1, len(order) + 1) + sum(rows.start for rows in slices)
            qvalues = np.empty(len(order))
            qvalues[order] = compute_qvalues(part["log_pvalue"].take(order), ranks, test_count)
            return slices, qvalues

        pieces, minimum = [], 1.0  # By falling p-value: each part's reader, and where each run's rows begin.
        for slices, qvalues in map_threaded(compute_part, _split_keys(runs)[::-1]):
            minimum = np.minimum(qvalues, minimum, out=qvalues).min(initial=minimum)
            offsets = np.cumsum([0, *(rows.stop - rows.start for rows in slices)])
            pieces.append((self._spool.put(qvalues), offsets))

        def gather_qvalues(index: int, _: _SortedRun) -> np.ndarray:
            qvalues = np.empty(runs[index].size)
            parts = [read(slice(*offsets[index : index + 2])) for read, offsets in reversed(pieces)]
            qvalues[runs[index].readers["row"](slice(None))] = np.concatenate(parts)
            runs[index].readers.clear()
            return qvalues

        self._add_column("qvalue", gather_qvalues)

    def assign_qvalues(self, look_up: Callable[[np.ndarray], np.ndarray]) -> None:
        """Add the column ``qvalue`` as a function of ``log_pvalue``."""
        self._add_column("qvalue", lambda _, run: look_up(run.readers["log_pvalue"](slice(None))))

    def sum_over_runs(self, function: Callable[[Columns], np.ndarray]) -> np.ndarray:
        """Sum a function of the columns ``log_pvalue``, ``qvalue`` and the strength."""
        names = ("log_pvalue", "qvalue", self._strength_column)
        return np.sum(
            list(map_threaded(lambda run: function(run.edges.read(slice(None), names)), self._runs)), 0
        )

    def iterate(self, select: Callable[[Columns], np.ndarray]) -> Generator[Columns]:
        """Yield the edges for which ``select`` is true, in order and in at least one part."""
        runs = [run.edges for run in self._runs]

        def merge_part(key_range: tuple[complex, complex]) -> Columns:
            edges = _read_key_range(runs, key_range)[1]
            if len(runs) == 1:
                return take_rows(edges, select(edges))
            order = self._argsort(edges)
            return take_rows(edges, order[select(edges).take(order)])

        return map_threaded(merge_part, _split_keys(runs))

    def _add_column(self, name: str, compute: Callable[[int, _SortedRun], np.ndarray]) -> None:
        def add_to_run(index: int) -> None:
            run = self._runs[index].edges
            run.readers[name] = self._spool.put(compute(index, run))

        list(map_threaded(add_to_run, range(len(self._runs))))

    def _compute_keys(self, edges: Columns) -> np.ndarray:
        return _make_keys(self._compute_primary_keys(edges), compute_pair_ids(edges))

    def _compute_primary_keys(self, edges: Columns) -> np.ndarray:
        return np.fmin(0.0 - edges[self._strength_column], np.finfo(float).max)  # NaN sorts last.

    def _argsort(self, edges: Columns) -> np.ndarray:
        by_pair = _argsort_packed(compute_pair_ids(edges) << (63 - 2 * _GENE_BITS))
        return by_pair.take(argsort_stable(self._compute_primary_keys(edges).take(by_pair)))


def compute_qvalues(sorted_log_pvalues: np.ndarray, ranks: np.ndarray, test_count: int) -> np.ndarray:
    """Return Benjamini-Hochberg q-values of ascending log p-values that have these ranks among all tests."""
    return np.minimum.accumulate((np.exp(sorted_log_pvalues) * (test_count / ranks))[::-1])[::-1]


def compute_pair_ids(edges: Columns) -> np.ndarray:
    """Return one int64 for each pair, which orders by source and then by target."""
    return edges["source"].astype(np.int64) << _GENE_BITS | edges["target"]


def argsort_stable(values: np.ndarray) -> np.ndarray:
    """Return ``np.argsort(values, kind="stable")`` for float64 values without NaN, several times faster."""
    bits = (values + 0.0).view(np.int64)
    bits ^= (bits >> 63) & np.iinfo(np.int64).max  # Now ordered as the values are.
    order = _argsort_packed(bits)
    # Only values that differ in their last bits are left out of order, which timsort repairs in one pass.
    ordered = values.take(order)
    return order if (ordered[1:] >= ordered[:-1]).all() else order.take(np.argsort(ordered, kind="stable"))


def _argsort_packed(keys: np.ndarray) -> np.ndarray:
    """Sort int64 keys in place after overwriting their low bits with their indices, and return those."""
    index_mask = (1 << len(keys).bit_length()) - 1
    keys &= ~index_mask
    keys |= np.arange(len(keys))
    keys.sort()
    keys &= index_mask
    return keys


def _make_keys(primary: np.ndarray, secondary: np.ndarray) -> np.ndarray:
    keys = np.empty(len(primary), complex)
    keys.real, keys.imag = primary, secondary
    return keys


def _group_into_runs(parts: Iterable[Columns]) -> Iterator[list[Columns]]:
    """Yield lists of parts with fewer than ``2 * RUN_SIZE`` rows in all."""
    group: list[Columns] = []
    row_count = 0
    for part in parts:
        for rows in make_slices(len(part["log_pvalue"]), RUN_SIZE) or [slice(0, 0)]:
            if row_count >= RUN_SIZE:
                yield group
                group, row_count = [], 0
            group.append(take_rows(part, rows))
            row_count += rows.stop - rows.start
    yield group


def _split_keys(runs: list[_SortedRun]) -> list[tuple[complex, complex]]:
    """Return consecutive ranges of keys, each of about half a run's size."""
    sampled_keys = np.sort(np.concatenate([run.sampled_keys for run in runs]), kind="stable")
    step = max(RUN_SIZE // (2 * runs[0].stride), 1)
    return list(itertools.pairwise([complex(-np.inf, -np.inf), *sampled_keys[step::step], complex(np.inf)]))


def _read_key_range(
    runs: list[_SortedRun], key_range: tuple[complex, complex], names: list[str] | None = None
) -> tuple[list[slice], Columns]:
    slices = [slice(*map(run.count_below, key_range)) for run in runs]
    return slices, concatenate_columns(
        [run.read(rows, names) for run, rows in zip(runs, slices, strict=True)]
    )
