"""Turn a stream of edge columns into a DataFrame, a file or parts of an AnnData."""

import logging
import numbers
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from mijax.core.errors import InputError, check_integer
from mijax.core.execution import get_result_memory_limit, map_threaded, show_progress
from mijax.engine.operands import Columns, concatenate_columns, take_rows
from mijax.io.write import PathLike, check_output, write_table

_ENDS = ("source", "target")
# The two names of an edge, and its other columns. Only the names must be in memory.
_NAME_BYTES, _NUMBER_BYTES = 40, 64

logger = logging.getLogger(__name__)


class EdgeLabels(NamedTuple):
    """What the integer codes in edge columns stand for, and whether edges point from source to target."""

    variables: pd.Index
    categories: Mapping[str, Iterable[object]]
    is_directed: bool
    #: The input's names of the variables that were renamed to be unique.
    original_names: Mapping[str, str] = MappingProxyType({})


class Destination:
    """Where edges go: to a DataFrame or a file, and perhaps an AnnData. It is validated before any work."""

    def __init__(
        self,
        data: Any,
        layer: str | None,
        output: PathLike | None,
        preview: int,
        key_added: str | None,
        progress: bool | None,
    ) -> None:
        check_integer("preview", preview, 0)
        if output is not None:
            check_output(output)
        if key_added is not None:
            if not isinstance(key_added, str) or not key_added or "/" in key_added:
                raise InputError(f"key_added must be a name without '/', not {key_added!r}.")
            if output is not None or not hasattr(data, "varp"):
                raise InputError("key_added stores edges in an AnnData. Pass one as the data, and no output.")
        self.data, self.layer, self.output = data, layer, output
        self.preview_count, self.key, self.progress = preview, key_added, progress

    def deliver(self, parts: Iterable[Columns], labels: EdgeLabels, edge_count: int | None) -> Any:
        """Return the DataFrame of all edges, or write them and return any preview."""
        if self.output is not None:
            logger.info(
                "Writing %srows to %s.", "" if edge_count is None else f"{edge_count:,} ", self.output
            )
            preview = _write_edges(parts, labels, self.output, edge_count, self.preview_count, self.progress)
            return label_edges(preview, labels) if self.preview_count else None
        if edge_count is None:
            collected, edge_count = [], 0
            for part in parts:
                collected.append(part)
                check_memory_limit(edge_count := edge_count + len(part["source"]))
            parts = collected
        return label_edges(_collect_edges(parts, edge_count), labels)

    def store(
        self, edges: pd.DataFrame, summary: Mapping[str, Any], genes: pd.Index | None, column: str
    ) -> None:
        """With ``key_added``, fill ``uns``, and put ``column`` in ``varp`` if both ends are ``genes``."""
        if self.key is None:
            return
        data = self.data
        if genes is not None and "groupby" in summary:
            for group in summary["groups"]:
                key = _escape_key(f"{self.key}_{group}")
                data.varp[key] = self._make_adjacency(edges[edges["group"] == group], genes, column)
        elif genes is not None:
            data.varp[self.key] = self._make_adjacency(edges, genes, column)
        scalars = {name: value for name, value in summary.items() if isinstance(value, str | numbers.Real)}
        labelled = [name for name, dtype in edges.dtypes.items() if dtype.kind == "O"]
        table = edges.assign(**{name: _make_text_categories(edges[name]) for name in labelled})
        data.uns[self.key] = {
            "edges": table.rename(columns=_escape_key),
            "summary": scalars
            | {"adjustment": str(summary["adjustment"]), "notes": "\n".join(summary["notes"])},
            "directed": edges.attrs["directed"],
        }

    def _make_adjacency(self, edges: pd.DataFrame, genes: pd.Index, column: str) -> sparse.csr_matrix:
        gene_count = self.data.n_vars
        # Repeated names were made unique, in their order, unless variables were excluded or come from raw.
        names = genes if len(genes) == gene_count and self.layer != "raw" else self.data.var_names
        indices = pd.Series(np.arange(gene_count), names)[~names.duplicated()]
        ends = np.array([indices.reindex(edges[end]).to_numpy(float) for end in _ENDS])
        is_known = ~np.isnan(ends).any(0)
        weights = edges[column if column in edges else edges.columns[2]].to_numpy(float)[is_known]
        weights = -weights if column == "log10_pvalue" else weights
        matrix = sparse.csr_matrix((weights, ends[:, is_known].astype(int)), (gene_count, gene_count))
        return matrix if edges.attrs["directed"] else matrix + matrix.T


def _escape_key(name: str) -> str:
    return name.replace("/", "%2F")  # HDF5 reads a slash as a path separator.


def _make_text_categories(column: pd.Series) -> pd.Categorical:
    values = pd.Categorical(column)
    return values.rename_categories(pd.Index(map(str, values.categories), dtype=object))


def check_memory_limit(edge_count: int) -> None:
    """Raise if so many edges cannot be returned as a DataFrame."""
    if edge_count * _NAME_BYTES > get_result_memory_limit():
        raise InputError(
            f"{edge_count:,} edges would need about "
            f"{edge_count * (_NAME_BYTES + _NUMBER_BYTES) / 1e9:.1f} GB of memory. "
            "Lower fdr, pass correction='bonferroni', min_mi, top or top_per_gene, or stream them to a file "
            "with output=."
        )


def _collect_edges(parts: Iterable[Columns], edge_count: int) -> Columns:
    """Join one or more parts. Columns that would exceed the memory limit are mapped to temporary files."""
    check_memory_limit(edge_count)
    fits_memory = edge_count * (_NAME_BYTES + _NUMBER_BYTES) <= get_result_memory_limit()

    def allocate(dtype: np.dtype) -> np.ndarray:
        if fits_memory:
            return np.empty(edge_count, dtype)
        with tempfile.TemporaryFile() as file:  # The mapping outlives the file object.
            return np.asarray(np.memmap(file, dtype, "w+", shape=edge_count))

    columns: Columns = {}

    def number_parts() -> Iterator[tuple[int, Columns]]:
        start = 0
        for part in parts:
            if not columns:
                columns.update({name: allocate(column.dtype) for name, column in part.items()})
            yield start, part
            start += len(part["source"])

    def copy_part(numbered: tuple[int, Columns]) -> None:
        start, part = numbered
        for name, column in part.items():
            columns[name][start : start + len(column)] = column

    list(map_threaded(copy_part, number_parts()))
    return columns


def label_edges(columns: Columns, labels: EdgeLabels) -> pd.DataFrame:
    """Return a DataFrame with names in place of codes."""
    names = map_threaded(lambda end: labels.variables.take(columns[end]), _ENDS)
    categories = {
        name: pd.Categorical.from_codes(columns[name], list(values), validate=False)
        for name, values in labels.categories.items()
    }
    frame = pd.DataFrame({**columns, **dict(zip(_ENDS, names, strict=True)), **categories}, copy=False)
    frame.attrs["directed"] = labels.is_directed
    if labels.original_names:
        frame.attrs["original_names"] = dict(labels.original_names)
    return frame


def _write_edges(
    parts: Iterable[Columns],
    labels: EdgeLabels,
    path: PathLike,
    edge_count: int | None,
    preview_count: int,
    progress: bool | None,
) -> Columns:
    """Stream one or more parts to a file, and return the first ``preview_count`` rows."""
    dictionaries = {
        name: pa.array(map(str, values), pa.string()) for name, values in labels.categories.items()
    }
    names = pa.array(map(str, labels.variables), pa.string())
    preview: list[Columns] = []

    def iterate_tables() -> Iterator[pa.Table]:
        remaining = preview_count
        with show_progress("Write", edge_count or 0, progress if edge_count else False) as advance:
            for part in parts:
                if remaining > 0 or not preview:
                    preview.append(take_rows(part, np.arange(min(remaining, len(part["source"])))))
                    remaining -= len(part["source"])
                categories = {
                    name: pa.DictionaryArray.from_arrays(part[name], values)
                    for name, values in dictionaries.items()
                }
                yield pa.table(part | {end: names.take(part[end]) for end in _ENDS} | categories)
                advance(len(part["source"]))

    write_table(iterate_tables(), path)
    return concatenate_columns(preview)
