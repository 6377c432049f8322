"""A text file or a worksheet as numbered lines of cells, before any cell is interpreted."""

import bisect
import csv
import dataclasses
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from mijax.core.errors import InputError, import_extra
from mijax.core.execution import get_host_memory
from mijax.io.base import ReadOptions, check_declared_size, format_option

EXCEL_SUFFIXES = (".xlsx", ".xlsm")
COMMENT_MARKS = ("#", "!")
MAX_LINE_LENGTH = 1 << 27

# The separator and the layout are inferred from a sample of at most this size.
_MAX_SAMPLE_LINES, _MAX_SAMPLE_CHARACTERS = 100, 300_000
_QUOTED = re.compile(r'"[^"]*"')
_UNCLOSED_QUOTE = re.compile(r'(?:^|[\t,;|])"(?:[^"]|"")*+$')


class DecimalSetting(NamedTuple):
    """The decimal mark that the user gave or, if not ``is_explicit``, the default for the separator."""

    mark: str = "."
    is_explicit: bool = False


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The non-blank lines of a file, each with its 1-based line number."""

    lines: list[str]
    line_numbers: list[int]
    separator: str
    decimal: DecimalSetting
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: slice) -> "Sheet":
        return dataclasses.replace(self, lines=self.lines[rows], line_numbers=self.line_numbers[rows])

    def split_line(self, row: int, width: int | None = None) -> list[str]:
        """Return the cells of one line, which must fill ``width`` columns if that is given."""
        cells = split_cells(self.lines[row], self.separator)
        if width is not None and (len(cells) < width or any(cells[width:])):
            raise InputError(
                f"Line {self.line_numbers[row]} does not have {width} cells but {len(cells)}. Look for a "
                "stray separator or quote, a comment among the rows, or a truncated file. If the table "
                f"was misread, pass {format_option('separator')} or {format_option('header_row')}."
            )
        return cells[:width]

    def split_lines(self, width: int, *, sampled: bool = False) -> list[list[str]]:
        """Return the cells of every line, or of an evenly spaced sample."""
        step = max(len(self) // choose_sample_size(self.lines), 1) if sampled else 1
        return [self.split_line(row, width) for row in range(0, len(self), step)]

    def drop_comments(self, width: int) -> "Sheet":
        """Drop lines that start with a comment mark and, unlike a gene named #N/A, do not fill a row."""
        rows = [
            row
            for row, line in enumerate(self.lines)
            if not line.startswith(COMMENT_MARKS) or sum(map(bool, self.split_line(row))) > max(width // 2, 1)
        ]
        if len(rows) == len(self):
            return self
        lines, numbers = [self.lines[row] for row in rows], [self.line_numbers[row] for row in rows]
        return dataclasses.replace(self, lines=lines, line_numbers=numbers)


def split_cells(line: str, separator: str) -> list[str]:
    """Return a line's cells, without quotes and surrounding whitespace."""
    if '"' not in line and separator != " ":
        return list(map(str.strip, line.split(separator)))
    reader = csv.reader(
        [line.strip() if separator == " " else line], delimiter=separator, skipinitialspace=True
    )
    return list(map(str.strip, next(reader)))


def choose_sample_size(lines: Sequence[str]) -> int:
    """Return the line count from which to infer a layout; fewer if the lines are long."""
    length = len(lines[len(lines) // 2]) if lines else 1
    return min(max(_MAX_SAMPLE_CHARACTERS // length, 6), _MAX_SAMPLE_LINES)


def read_sheet(path: Path, options: ReadOptions) -> Sheet:
    """Read a workbook, or UTF-8 text that may be compressed, from ``options.header_row`` on."""
    notes: tuple[str, ...] = ()
    if path.suffix.lower() in EXCEL_SUFFIXES:
        records, notes = _read_worksheet(path, options.layer)
        options = dataclasses.replace(options, separator="\t")
    else:
        check_declared_size(path.stat().st_size, path.stat().st_size)
        codec = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}.get(path.suffix.lower())
        with path.open("rb") as file:
            stream = pa.CompressedInputStream(file, codec) if codec else file
            with io.TextIOWrapper(stream, encoding="utf-8-sig") as text:
                records = dict(_join_quoted_lines(_read_lines(text)))
    lines, line_numbers = list(records.values()), list(records)
    if not lines:
        raise InputError("The file is empty.")
    if options.header_row:
        if options.header_row not in records:
            raise InputError(f"header_row={options.header_row}, but that line is blank or absent.")
        start = bisect.bisect_left(line_numbers, options.header_row)
        lines, line_numbers = lines[start:], line_numbers[start:]
    separator = options.separator or _infer_separator(lines)
    decimal = DecimalSetting(options.decimal or ("," if separator == ";" else "."), bool(options.decimal))
    return Sheet(lines, line_numbers, separator, decimal, notes)


def _read_lines(text: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    """Yield numbered lines, up to the size limits: a compressed file does not declare its size."""
    remaining = get_host_memory() // 2
    for number, line in enumerate(iter(partial(text.readline, MAX_LINE_LENGTH), ""), start=1):
        remaining -= len(line)
        if number == 1 and "\0" in line:
            raise InputError("The file is not UTF-8 text. Save it as 'CSV UTF-8'.")
        if len(line) == MAX_LINE_LENGTH or remaining < 0:
            raise InputError(
                f"Line {number} exceeds the limit of {MAX_LINE_LENGTH:,} characters per line or of half the "
                "memory for the file. Use a subset, or a sparse format such as .h5ad."
            )
        yield number, line


def _join_quoted_lines(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Yield the non-blank records; a quoted cell may span several lines."""
    for number, line in lines:
        if '"' in line and line.count('"') % 2 and _UNCLOSED_QUOTE.search(line):
            parts = [line]
            for _, continuation in lines:
                parts.append(continuation)
                if continuation.count('"') % 2:
                    break
            else:
                raise InputError(f"Line {number} opens a quote that is never closed. Remove or close it.")
            line = "".join(parts)
        if line.lstrip(' \t,;|"\n\x1a'):
            yield number, line


def _infer_separator(lines: list[str]) -> str:
    """Return the separator that gives the most lines an equal cell count; a space only if no other does."""
    rows = [line for line in lines if not line.startswith(COMMENT_MARKS)] or lines
    rows = [_QUOTED.sub("_", line) for line in rows[: choose_sample_size(rows)]]

    def count_agreeing_lines(separator_counts: Iterable[int]) -> int:
        frequency = Counter(filter(None, separator_counts))
        # R writes a header that is one cell short.
        return max((total + min(frequency[count - 1], 1) for count, total in frequency.items()), default=0)

    scores = {mark: count_agreeing_lines(row.count(mark) for row in rows) for mark in "\t;,|"}
    best = max(scores, key=scores.__getitem__)
    space_score = count_agreeing_lines(len(row.split()) - 1 for row in rows)
    return " " if space_score > len(rows) / 2 and scores[best] < len(rows) / 3 else best


def _read_worksheet(path: Path, name: str | None) -> tuple[dict[int, str], tuple[str, ...]]:
    """Return the named or else the largest worksheet as tab-separated lines by row number, and a note."""
    openpyxl = import_extra("openpyxl", "excel")
    with zipfile.ZipFile(path) as archive:
        check_declared_size(sum(member.file_size for member in archive.infolist()), path.stat().st_size)
    sheets = {}
    # openpyxl warns about styles and extensions, which do not affect values.
    with (
        warnings.catch_warnings(action="ignore"),
        path.open("rb") as file,
        closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
    ):
        titles = [sheet.title for sheet in book.worksheets]
        if name is not None and name not in titles:
            raise InputError(f"There is no sheet {name!r}. The sheets are: {', '.join(titles)}.")
        blank = {None, "", *openpyxl.cell.cell.ERROR_CODES}
        for title in [name] if name else titles:
            book[title].reset_dimensions()  # Writers often declare wrong ones.
            sheets[title] = {
                number: ["" if value in blank else str(value) for value in row]
                for number, row in enumerate(book[title].iter_rows(values_only=True), start=1)
                if not blank.issuperset(row)
            }
    name = max(sheets, key=lambda title: sum(map(len, sheets[title].values())))
    width = max(map(len, sheets[name].values()), default=0)
    check_declared_size(8 * width * len(sheets[name]), path.stat().st_size)
    records = {number: _join_cells(row + [""] * (width - len(row))) for number, row in sheets[name].items()}
    notes = (f"Read the sheet {name!r}, one of {len(titles)}.",) if len(titles) > 1 else ()
    return {number: line for number, line in records.items() if line.strip()}, notes


def _join_cells(cells: list[str]) -> str:
    line = io.StringIO()
    csv.writer(line, delimiter="\t", lineterminator="\n").writerow(cells)
    return line.getvalue()
