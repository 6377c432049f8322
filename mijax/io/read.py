"""Readers of the small inputs: lists of names, sample tables and tables of numbers."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd
import pyarrow as pa

from mijax.core.alignment import describe_near_misses
from mijax.core.errors import InputError, format_names
from mijax.io.base import DecimalMark, PathLike, ReadOptions, format_option, report_read_errors
from mijax.io.cells import format_location, is_text, parse_cells, parse_column
from mijax.io.layout import find_name_column, skip_titles, split_header
from mijax.io.sheet import COMMENT_MARKS, Sheet, read_sheet
from mijax.io.vocabulary import SAMPLE_HEADER, is_name_header, normalize_header

__all__ = ["read_names", "read_sample_table"]

# R writes "x" or "V1" above a vector.
_REGULATOR_HEADER = re.compile(r"(tfs?|regulators?|transcriptionfactors?)(ids?|names?|symbols?)?|x|v1")


def read_names(path: PathLike, *, known: Collection[object] | None = None) -> list[str]:
    """Read distinct names, such as regulators, from one line or one column of a file.

    Parameters
    ----------
    path
        Delimited text or .xlsx. A header or title is skipped.
    known
        Names that select the column of a table (by default the first) and correct letter case.

    Returns
    -------
    list of str
        The names in file order, including those that are not in ``known``.

    Examples
    --------
    >>> path = getfixture("tmp_path") / "regulators.txt"
    >>> _ = path.write_text("TF\\ntp53\\nSOX2\\n")
    >>> read_names(path, known=["TP53", "MYC"])
    ['TP53', 'SOX2']
    """
    exact = set() if known is None else set(map(str, known))
    spellings: dict[str, str | None] = {}  # None if several known names differ only in case.
    for name in exact:
        spellings[name.lower()] = None if name.lower() in spellings else name
    with report_read_errors(path) as file:
        columns = _list_name_columns(read_sheet(file, ReadOptions()))
        names = max(columns, key=lambda column: sum(name.lower() in spellings for name in set(column)))
        names = _drop_heading(names, exact)
        if not names:
            raise InputError("The file contains no names. Write one name per line.")
    return list(
        dict.fromkeys(name if name in exact else spellings.get(name.lower()) or name for name in names)
    )


def _drop_heading(names: list[str], known: set[str]) -> list[str]:
    """Return the names below a header such as "TF", or below a title, which unlike a name has spaces."""
    for row, name in enumerate(names[:5]):
        if name not in known and (
            is_name_header(name) or _REGULATOR_HEADER.fullmatch(normalize_header(name))
        ):
            return names[row + 1 :]
    has_title = bool(names) and " " in names[0] and " " not in names[-1] and names[0] not in known
    return names[1:] if has_title else names


def _list_name_columns(sheet: Sheet) -> list[list[str]]:
    """Return the candidate lists of names, most likely first."""
    rows = [
        sheet.split_line(row) for row, line in enumerate(sheet.lines) if not line.startswith(COMMENT_MARKS)
    ]
    columns = [[cells[i] for cells in rows if i < len(cells)] for i in range(max(map(len, rows), default=1))]
    if len(rows) == 1:
        columns = rows
    elif sheet.separator == " ":
        columns.insert(0, [" ".join(cells) for cells in rows])
    return [names for column in columns if (names := list(filter(None, column)))] or [[]]


def read_sample_table(
    path: PathLike,
    *,
    samples: Collection[object] | None = None,
    columns: Collection[str] = (),
    name_column: str | int | None = None,
    header_row: int | None = None,
    separator: str | None = None,
    decimal: DecimalMark | None = None,
) -> pd.DataFrame:
    """Read a table with a header and one row per sample, such as covariates.

    Parameters
    ----------
    path
        Delimited text or .xlsx.
    samples
        The expected sample names. The column that holds most of them becomes the index. By default the index
        is the column headed "sample" or similar, or else the first.
    columns
        The columns to read; by default, all.
    name_column, header_row, separator, decimal
        As in :func:`read_matrix`.

    Returns
    -------
    DataFrame
        Indexed by sample name. Each column holds floats or categories.

    Examples
    --------
    >>> path = getfixture("tmp_path") / "samples.csv"
    >>> _ = path.write_text("age,sample\\n34,01\\n51,02\\n")
    >>> read_sample_table(path)["age"].to_dict()
    {'01': 34.0, '02': 51.0}
    """
    options = ReadOptions(header_row=header_row, separator=separator, decimal=decimal)
    with report_read_errors(path) as file:
        if header_row == 0:
            raise InputError("A sample table needs a header, so header_row must be at least 1.")
        table, width = skip_titles(read_sheet(file, options), header_row)
        header, body = split_header(table, width)
        cells = pd.DataFrame(body.split_lines(width), index=body.line_numbers)
        if name_column is None:
            names = _find_sample_column(cells, header, set() if samples is None else set(map(str, samples)))
        else:
            names = find_name_column(header, name_column)
        selected = _select_sample_columns(header, names, columns)
        cells = cells[[names, *selected]].drop_duplicates()
        index = pd.Index(cells[names], name=header[names] or None)
        if not index.is_unique:
            repeated = format_names(index[index.duplicated()].unique())
            raise InputError(f"Samples with several rows that differ: {repeated}. Keep one row of each.")

        def parse(column: int) -> pd.Series:
            return parse_column(
                cells[column], lambda row: format_location(cells.index[row], header, column), body.decimal
            )

        return pd.DataFrame({header[column]: parse(column) for column in selected}).set_axis(index)


def _find_sample_column(cells: pd.DataFrame, header: list[str], samples: set[str]) -> int:
    def rank_column(column: int) -> tuple[int, bool, bool]:
        has_sample_header = bool(SAMPLE_HEADER.fullmatch(normalize_header(header[column])))
        return len(samples.intersection(cells[column])), has_sample_header, any(cells[column])

    best = max(range(len(header)), key=rank_column)
    if samples and not rank_column(best)[0]:
        if samples.intersection(header):
            raise InputError("The samples are in the table's columns. Transpose it.")
        order = sorted(cells, key=rank_column, reverse=True)
        hints = (
            describe_near_misses(sorted(samples), cells[column], "the data", "this file") for column in order
        )
        remedy = next(filter(None, hints), f"Add a column that does, or pass {format_option('separator')}.")
        raise InputError(
            f"No column holds the names of the samples ({format_names(sorted(samples), 3)}). {remedy}"
        )
    if header[best] in samples:
        raise InputError(
            f"The file starts with the sample {header[best]!r}. Add a header that names the columns."
        )
    return best


def _select_sample_columns(header: list[str], name_column: int, requested: Collection[str]) -> list[int]:
    available = [name for column, name in enumerate(header) if name and column != name_column]
    if not available:
        raise InputError("The table has only one column. It needs the sample names and at least one more.")
    for name in requested or available:
        if name not in available:
            raise InputError(f"There is no column {name!r}. The columns are: {format_names(available, 30)}.")
        if header.count(name) > 1:
            raise InputError(f"Two columns are named {name!r}. Rename or remove one.")
    return [header.index(name) for name in dict.fromkeys(requested or available)]


def read_number_table(path: PathLike) -> np.ndarray:
    """Read a small table of numbers, such as a joint distribution, without its text labels."""
    with report_read_errors(path) as file:
        table, width = skip_titles(read_sheet(file, ReadOptions()))
        if all(is_text(cell) for cell in table.split_line(0) if cell):
            table = split_header(table, width)[1]
        table = table.drop_comments(width)
        rows = table.split_lines(width)
        start = next((i for i in range(width) if not all(not row[i] or is_text(row[i]) for row in rows)), 0)
        cells = pa.array([cell for row in rows for cell in row[start:]], pa.string())

        def locate(row: int, column: int) -> str:
            return format_location(table.line_numbers[row], [""] * width, start + column)

        values = parse_cells(cells, len(rows), locate, table.decimal, ReadOptions()).values
        if np.isnan(values).any():
            raise InputError(
                f"{locate(*np.argwhere(np.isnan(values))[0])} has no value. Write 0 if that is meant."
            )
        return values
