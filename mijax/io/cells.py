"""Parse the text of cells as numbers, missing values or category labels."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mijax.core.errors import InputError
from mijax.core.execution import map_chunks
from mijax.io.base import ReadOptions, format_option
from mijax.io.sheet import DecimalSetting, Sheet, split_cells

#: Lower-case spellings of a missing value. "None" is absent, because it is a common treatment label.
MISSING_SPELLINGS = ("", "na", "n/a", "nan", "-nan", "null", "#n/a", "<na>")
#: A variable with more distinct numbers than this is a measurement, so text in it is an error.
MAX_NUMBERED_CATEGORIES = 10

_BATCH_CELL_COUNT = 1 << 17
_MISSING_IN_ANY_CASE = sorted(
    {"".join(cases) for word in MISSING_SPELLINGS for cases in product(*zip(word, word.upper(), strict=True))}
)
_GROUPING_SPACES = " \u00a0\u202f'’"


def _compile_number_pattern(point: str, group: str) -> re.Pattern[str]:
    integer = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group}{_GROUPING_SPACES}]\d{{3}})+)"
    number = rf"(?:{integer}(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][-+]?\d+)?"
    return re.compile(rf"^[-+−]?(?:{number}|(?i:inf|infinity))$", re.ASCII)


_NUMBER = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}
_AMBIGUOUS_NUMBER = r"^[-+−]?[1-9]\d{0,2}[.,]\d{3}$"
_IDENTIFIER = r"[A-Za-z]+[-_]?\d+"


class ParsedValues(NamedTuple):
    """Rows × value columns, and the labels of each categorical variable by its index."""

    values: np.ndarray
    categories: dict[int, tuple[str, ...]]


def is_missing(cell: str) -> bool:
    """Return whether a cell is a missing value."""
    return cell.lower() in MISSING_SPELLINGS


def is_number(cell: str) -> bool:
    """Return whether a cell is a number, with either decimal mark."""
    return bool(_NUMBER["."].match(cell) or _NUMBER[","].match(cell))


def is_text(cell: str) -> bool:
    """Return whether a cell is neither a number nor missing."""
    return not is_missing(cell) and not is_number(cell)


def format_location(line_number: int, header: Sequence[str], column: int) -> str:
    """Return a cell's line and column, for an error message."""
    return f"Line {line_number}, column {column + 1}" + (f" ({header[column]!r})" if header[column] else "")


def parse_sheet(
    sheet: Sheet, header: list[str], value_columns: list[int], text_columns: list[int], options: ReadOptions
) -> tuple[ParsedValues, dict[int, list[str]]]:
    """Parse the value columns, and return the text columns unparsed.

    Arrow gets the values as one long column, because it spends 10 to 30 kB and 20 µs on each column.
    """
    width = len(header)
    sample = [row[column] for row in sheet.split_lines(width, sampled=True) for column in value_columns[:200]]
    if mark := _infer_decimal_mark(pa.array(sample, pa.string()), sheet.decimal):
        values = np.empty((len(sheet), len(value_columns)))

        def parse_batch(rows: slice) -> dict[int, list[str]]:
            stacked, text = _stack_values(sheet[rows], width, value_columns, text_columns)
            values[rows] = _read_column(stacked, pa.float64(), mark).to_numpy().reshape(-1, values.shape[1])
            return text

        with suppress(pa.ArrowInvalid):  # The general path below parses or locates whatever Arrow rejects.
            batches = map_chunks(parse_batch, len(sheet), max(_BATCH_CELL_COUNT // width, 1))
            text = {column: [cell for batch in batches for cell in batch[column]] for column in text_columns}
            return ParsedValues(values, {}), text

    def locate(row: int, column: int) -> str:
        return format_location(sheet.line_numbers[row], header, value_columns[column])

    stacked, text = _stack_values(sheet, width, value_columns, text_columns)
    cells = _read_column(stacked, pa.large_string()).combine_chunks()
    return parse_cells(cells, len(sheet), locate, sheet.decimal, options), text


def _stack_values(
    sheet: Sheet, width: int, value_columns: list[int], text_columns: list[int]
) -> tuple[bytes, dict[int, list[str]]]:
    """Return the value cells, one per line, and the text columns."""
    start, separator = value_columns[0], sheet.separator
    text: dict[int, list[str]] = {column: [] for column in text_columns}
    are_trailing = value_columns == list(range(start, width))
    stacked = []
    for row, line in enumerate(sheet.lines):
        *cells, rest = line.split(separator, start)
        if separator == " " or '"' in line:
            cells = split_cells(line[: len(line) - len(rest)] + ".", separator)[:-1]
        if (
            are_trailing
            and len(cells) == start
            and rest.count(separator) == width - start - 1
            and '"' not in rest
        ):
            values = rest.rstrip("\n").replace(separator, "\n")  # Fast path: no Python step per cell.
        else:
            cells = sheet.split_line(row, width)
            values = "\n".join([cells[column].replace("\n", " ") for column in value_columns])
        stacked.append(f"{values}\n".encode())
        for column, column_cells in text.items():
            column_cells.append(cells[column].strip())
    return b"".join(stacked), text


def _read_column(lines: bytes, data_type: pa.DataType, mark: str = ".") -> pa.ChunkedArray:
    return pyarrow.csv.read_csv(
        pa.BufferReader(lines),
        pyarrow.csv.ReadOptions(column_names=["cells"], use_threads=False),
        pyarrow.csv.ParseOptions(delimiter="\x1f", quote_char=False, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(
            column_types={"cells": data_type}, null_values=_MISSING_IN_ANY_CASE, decimal_point=mark
        ),
    )["cells"]


def parse_cells(
    cells: pa.Array,
    row_count: int,
    locate: Callable[[int, int], str],
    decimal: DecimalSetting,
    options: ReadOptions,
) -> ParsedValues:
    """Parse row-major text into a matrix. Text is an error, except in the variables that are categorical."""
    width = len(cells) // row_count
    values, text_mask = _parse_numbers(cells, lambda index: locate(*divmod(index, width)), decimal)
    categories = {}
    if options.categorical:
        indices = np.arange(len(cells)).reshape(row_count, width)
        for variable, part in enumerate(indices.T if options.genes_in == "columns" else indices):
            if not _holds_measurements(values[part], text_mask[part]):
                present = part[text_mask[part] | ~np.isnan(values[part])]
                labels = pc.utf8_trim_whitespace(cells.take(present)).to_numpy(zero_copy_only=False)
                values[present], distinct = pd.factorize(labels, sort=True)
                text_mask[part], categories[variable] = False, tuple(distinct)
    if text_mask.any():
        index = int(text_mask.argmax())
        raise make_non_numeric_error(locate(*divmod(index, width)), cells[index].as_py())
    return ParsedValues(values.reshape(row_count, width), categories)


def _parse_numbers(
    cells: pa.Array, locate: Callable[[int], str], decimal: DecimalSetting
) -> tuple[np.ndarray, np.ndarray]:
    """Return the value of each cell (NaN unless it is a number), and a mask of the cells that hold text."""
    encoded = cells.dictionary_encode()  # Counts and genotypes have few distinct cells.
    cells, indices = pc.utf8_trim_whitespace(encoded.dictionary), np.asarray(encoded.indices)
    mark = _infer_decimal_mark(cells, decimal)
    if mark is None:
        first = int(_match(cells, _AMBIGUOUS_NUMBER)[indices].argmax())
        raise InputError(
            f"{locate(first)}: the mark in {cells[indices[first]].as_py()!r} could stand for decimals or "
            f"for thousands. Give the decimal mark with {format_option('decimal')}, or save the table with "
            "decimal points and no thousands separators."
        )
    is_numeric = _match(cells, _NUMBER[mark].pattern)
    grouping = f"[{_GROUPING_SPACES}{'.,'.replace(mark, '')}]"
    numbers = pc.replace_substring_regex(cells.filter(is_numeric), grouping, "")
    values = np.full(len(cells), np.nan)
    values[is_numeric] = pc.replace_substring(pc.replace_substring(numbers, ",", "."), "−", "-").cast("f8")
    missing = np.asarray(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING_SPELLINGS, cells.type)))
    return values[indices], (~is_numeric & ~missing)[indices]


def _infer_decimal_mark(cells: pa.Array, decimal: DecimalSetting) -> str | None:
    """Return the mark that more cells require, or None if only ambiguous cells such as 1,234 have one."""
    if decimal.is_explicit:
        return decimal.mark
    points, commas = (_match(cells, _NUMBER[mark].pattern) for mark in ".,")
    if (points != commas).any():
        return "." if points.sum() >= commas.sum() else ","
    ambiguous = cells.filter(_match(cells, _AMBIGUOUS_NUMBER))
    if not len(ambiguous):
        return decimal.mark
    mark = "," if _match(ambiguous, ",").any() else "."
    has_integers = _match(cells, r"^[1-9]\d*$").any()
    if mark != decimal.mark:
        return None if mark == "," or has_integers else mark
    # A writer that formats a decimal number as 25.000 would not write 7 in the same table.
    return None if has_integers and _match(ambiguous, "0$").any() else mark


def _match(cells: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, pattern))


def make_non_numeric_error(location: str, cell: str) -> InputError:
    """Return the error for a cell of text among numbers."""
    if is_number(cell):
        return InputError(f"{location}: {cell!r} has another decimal mark than the rest. Use one throughout.")
    return InputError(
        f"{location}: {cell[:60]!r} is not a number. Correct it, or write NA for a missing value."
    )


def _holds_measurements(values: np.ndarray, text_mask: np.ndarray) -> bool:
    """Return whether a variable is numeric despite any text. Numbered categories are a few integers."""
    if not text_mask.any():
        return True
    numbers = values[~np.isnan(values)]
    is_varied = len(np.unique(numbers)) > min(MAX_NUMBERED_CATEGORIES, len(numbers) / 2)
    return len(numbers) > text_mask.sum() and (is_varied or bool((numbers != numbers.round()).any()))


def holds_identifiers(cells: Sequence[str]) -> bool:
    """Return whether cells are distinct, and some are text like the last of 1005, 1010, LAL4."""
    labels = list(filter(is_text, cells)) if len(set(cells)) == len(cells) else []
    return bool(labels) and all(re.fullmatch(_IDENTIFIER, label) for label in labels)


def parse_column(
    column: pd.Series, locate: Callable[[int], str], decimal: DecimalSetting | None = None
) -> pd.Series:
    """Convert a column of text to floats if it holds measurements, and otherwise to categories."""
    text = column.astype("string").str.strip()
    cells = text.to_numpy(object, na_value="")
    values, text_mask = _parse_numbers(pa.array(cells, pa.string()), locate, decimal or DecimalSetting())
    if not text_mask.any():
        return pd.Series(values, column.index, name=column.name)
    if _holds_measurements(values, text_mask) and not holds_identifiers(cells):
        raise make_non_numeric_error(locate(int(text_mask.argmax())), cells[text_mask.argmax()])
    return text.astype(object).where(text_mask | ~np.isnan(values)).astype("category")
