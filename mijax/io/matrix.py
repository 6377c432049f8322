"""Convert a file or an in-memory object to a :class:`Matrix`. ``FILE_FORMATS`` registers the readers."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mijax.core.errors import InputError
from mijax.core.labels import convert_to_pandas, encode_labels
from mijax.core.matrix import Matrix, make_matrix
from mijax.io import single_cell, tabular
from mijax.io.base import DecimalMark, Orientation, PathLike, ReadOptions, format_option, report_read_errors
from mijax.io.cells import parse_column
from mijax.io.sheet import EXCEL_SUFFIXES

__all__ = ["as_matrix", "read_matrix"]


class FileFormat(NamedTuple):
    """A reader, the paths that it reads, and which of the format-specific options it accepts."""

    read: Callable[[Path, ReadOptions], Matrix]
    suffixes: tuple[str, ...]
    options: tuple[str, ...] = ()
    #: Glob patterns, one of which matches inside a directory of this format.
    directory_patterns: tuple[str, ...] = ()


_TABLE_OPTIONS = ("value_columns", "decimal", "header_row")
#: The first format that matches a path reads it.
FILE_FORMATS = (
    FileFormat(single_cell.read_h5ad, (".h5ad",), ("layer",)),
    FileFormat(single_cell.read_zarr, (".zarr",), ("layer",), ("zarr.json", ".zgroup")),
    FileFormat(single_cell.read_loom, (".loom",), ("layer",)),
    FileFormat(single_cell.read_10x_h5, (".h5", ".hdf5")),
    FileFormat(single_cell.read_10x_directory, (".mtx", ".mtx.gz"), (), ("*.mtx", "*.mtx.gz")),
    FileFormat(
        tabular.read_parquet, (".parquet", ".pq"), _TABLE_OPTIONS[:2], ("*.parquet", "*=*/**/*.parquet")
    ),
    FileFormat(tabular.read_table, EXCEL_SUFFIXES, (*_TABLE_OPTIONS, "layer")),
)
_TEXT_FORMAT = FileFormat(tabular.read_table, (), (*_TABLE_OPTIONS, "separator"))


def read_matrix(
    path: PathLike,
    *,
    genes_in: Orientation | None = None,
    layer: str | None = None,
    categorical: bool = False,
    name_column: str | int | None = None,
    value_columns: str | Sequence[str] | None = None,
    header_row: int | None = None,
    separator: str | None = None,
    decimal: DecimalMark | None = None,
    rename_duplicates: bool = False,
) -> Matrix:
    """Read a file of measurements as samples × variables.

    Parameters
    ----------
    path
        Delimited text (including GCT, GEO series matrices and featureCounts output, optionally compressed),
        .xlsx, a Parquet file or directory, .h5ad, an AnnData Zarr store, .loom, or Cell Ranger's .h5 file
        or directory.
    genes_in
        Whether genes are in the ``"rows"`` or ``"columns"`` of a table. None means rows, and raises if the
        table looks transposed. Single-cell formats define their own orientation.
    layer
        A layer of an AnnData or loom file, ``"raw"`` for ``raw.X``, or the name of a worksheet.
    categorical
        Whether variables may hold text, such as genotypes. If False, text among the values is an error.
    name_column
        The column of row names in a table, by header or 1-based number; or the gene attribute of a
        single-cell file, such as ``"feature_name"``.
    value_columns
        The table columns that hold values: one or more headers, prefixes or wildcard patterns, such as
        ``"counts.*"``. A quantity that all of them share is removed from the sample names.
    header_row
        The 1-based line number of the header, or 0 if there is none.
    separator
        One character, or ``"tab"``, ``"comma"``, ``"semicolon"`` or ``"space"``.
    decimal
        The decimal mark. The other of ``"."`` and ``","`` may then separate thousands.
    rename_duplicates
        Whether to append -1, -2, ... to repeated gene names in a table that has no column of unique ids.
        If False, they are an error.

    Returns
    -------
    Matrix
        Its ``notes`` state what was inferred, renamed or excluded.

    Raises
    ------
    InputError
        If the file is damaged, ambiguous or too large for memory.

    Examples
    --------
    >>> path = getfixture("tmp_path") / "expression.csv"
    >>> _ = path.write_text("gene;a;b\\nTP53;0,5;2\\nMYC;NA;1\\n")
    >>> read_matrix(path).values.tolist()
    [[0.5, nan], [2.0, 1.0]]
    """
    options = ReadOptions(
        genes_in,
        layer,
        categorical,
        name_column,
        value_columns,
        header_row,
        separator,
        decimal,
        rename_duplicates,
    )
    with report_read_errors(path) as file:
        file_format = _find_format(file)
        for name in ("layer", *_TEXT_FORMAT.options):
            if getattr(options, name) is not None and name not in file_format.options:
                raise InputError(f"{format_option(name)} does not apply to this file format. Omit it.")
        return file_format.read(file, options)


def _find_format(path: Path) -> FileFormat:
    for file_format in FILE_FORMATS:
        if path.name.lower().endswith(file_format.suffixes):
            return file_format
    if not path.is_dir():
        return _TEXT_FORMAT
    for file_format in FILE_FORMATS:
        if any(any(path.glob(pattern)) for pattern in file_format.directory_patterns):
            return file_format
    raise InputError(
        "This directory holds no matrix.mtx, Zarr store or Parquet dataset. "
        "Name the directory that does, such as filtered_feature_bc_matrix, or a file."
    )


def as_matrix(data: Any, *, layer: str | None = None, name_column: str | None = None) -> Matrix:
    """Convert samples × variables to a :class:`Matrix`. Sparse data stays sparse; the input is not modified.

    Parameters
    ----------
    data
        A NumPy or JAX array, a SciPy sparse matrix, a pandas or polars DataFrame or Series, an AnnData,
        a ``Matrix`` or a path. Text, Boolean and categorical columns become categorical variables.
    layer
        The AnnData layer to use in place of ``X``; ``"raw"`` selects ``raw.X``.
    name_column
        The column of an AnnData's ``var`` to use as gene names, such as ``"feature_name"``.

    Returns
    -------
    Matrix
        Repeated gene names of an AnnData are made unique, and features that are not genes are excluded.

    Examples
    --------
    >>> matrix = as_matrix(pd.DataFrame({"TP53": [0.5, 2.0], "sex": ["m", "f"]}))
    >>> matrix.values.tolist(), matrix.categories
    ([[0.5, 1.0], [2.0, 0.0]], {'sex': ('f', 'm')})
    """
    if isinstance(data, str | os.PathLike):
        return read_matrix(data, layer=layer, name_column=name_column)
    data = convert_to_pandas(data)
    if not isinstance(data, pd.DataFrame | pd.Series) and hasattr(data, "var_names"):
        if not hasattr(data, "layers"):  # An AnnData's raw.
            data = single_cell.Source(data.X, pd.DataFrame(index=data.obs_names), data.var)
        return single_cell.convert_anndata(data, ReadOptions(layer=layer, name_column=name_column))
    for name, value in (("layer", layer), ("name_column", name_column)):
        if value is not None:
            raise InputError(f"{name}={value!r} needs an AnnData or a path, not a {type(data).__name__}.")
    if isinstance(data, pd.DataFrame | pd.Series):
        return _convert_frame(data.to_frame() if isinstance(data, pd.Series) else data)
    return data if isinstance(data, Matrix) else make_matrix(data)


def _convert_frame(frame: pd.DataFrame) -> Matrix:
    dtypes = frame.dtypes.to_numpy()
    distinct = set(dtypes)
    if distinct and all(isinstance(dtype, pd.SparseDtype) and dtype.fill_value == 0 for dtype in distinct):
        return make_matrix(frame.sparse.to_coo(), frame.columns, frame.index)
    numeric = {dtype for dtype in distinct if isinstance(dtype, np.dtype) and dtype.kind in "iuf"}
    if numeric == distinct:
        return make_matrix(frame.to_numpy(), frame.columns, frame.index)
    is_numeric = np.array([dtype in numeric for dtype in dtypes])
    values, categorical, categories = np.empty(frame.shape, order="F"), np.zeros(len(dtypes), bool), {}
    values[:, is_numeric] = frame.iloc[:, is_numeric]
    for index in np.flatnonzero(~is_numeric):
        values[:, index], labels = _encode_with_labels(frame.iloc[:, index])
        if labels is not None:
            categorical[index], categories[frame.columns[index]] = True, labels
    return make_matrix(values, frame.columns, frame.index, categorical=categorical, categories=categories)


def encode_column(column: pd.Series) -> tuple[np.ndarray, bool]:
    """Return a column as floats, and whether those are category codes."""
    values, labels = _encode_with_labels(column)
    return values, labels is not None


def _encode_with_labels(column: pd.Series) -> tuple[np.ndarray, tuple[Any, ...] | None]:
    if column.dtype.kind in "mMc":
        raise InputError(
            f"Column {column.name!r} holds {column.dtype}. Drop it or convert it to real numbers."
        )
    if column.dtype.kind == "O" and not isinstance(column.dtype, pd.CategoricalDtype):
        column = parse_column(column, lambda row: f"Row {column.index[row]!r}, column {column.name!r}")
    if column.dtype.kind in "iuf":
        return column.to_numpy(float, na_value=np.nan), None
    column = column.astype("category") if column.dtype.kind == "b" else column
    encoded = encode_labels(column, f"Column {column.name!r}", allow_fractions=True)
    return encoded.to_float(), tuple(np.asarray(encoded.categories).tolist())
