"""Find a table's header, the role of each column, and evidence that the table is transposed."""

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from mijax.core.errors import InputError, format_names
from mijax.io import vocabulary
from mijax.io.base import ReadOptions, format_option
from mijax.io.cells import holds_identifiers, is_missing, is_number, is_text
from mijax.io.sheet import COMMENT_MARKS, Sheet, choose_sample_size
from mijax.io.vocabulary import is_gene_property_header, is_name_header, normalize_header

_MALFORMED_NUMBER = re.compile(r"\W*\d[\d., ]*\W*")  # Such as 12% or <0.5.


class Layout(NamedTuple):
    """Column indices by role. Empty columns and row numbers have no role."""

    names: int | None
    values: list[int]
    annotations: list[int]

    @property
    def text_columns(self) -> list[int]:
        """The columns that are not parsed as numbers."""
        return self.annotations if self.names is None else [self.names, *self.annotations]


def skip_titles(sheet: Sheet, header_row: int | None = None) -> tuple[Sheet, int]:
    """Return the sheet from the table's first line on, and the table's width without trailing empty columns.

    With an explicit ``header_row``, the sheet already starts at the table.
    """
    start = next((row for row, line in enumerate(sheet.lines) if not line.startswith(COMMENT_MARKS)), 0)
    if not header_row:
        sheet = sheet[max(start - (header_row is None), 0) :]  # The last comment may be the header.
    rows = [sheet.split_line(row) for row in range(min(len(sheet), choose_sample_size(sheet.lines)))]
    lengths = Counter(map(len, rows))
    modal_length = max(lengths, key=lambda length: (lengths[length] * min(length - 1, 2), length))
    width = max(_get_extent(cells[:modal_length]) for cells in rows)
    span = width - min(next((i for i, cell in enumerate(cells) if cell), width) for cells in rows)
    for row, cells in enumerate(rows if header_row is None else []):
        filled = list(filter(None, cells))
        is_wide = _get_extent(cells) >= width - 1 and len(filled) >= max(span / 2, min(span - 1, 2))
        if all(map(is_number, filled)) or (is_wide and not _is_title(cells, rows[row + 1 :], width, span)):
            return sheet[row:], width
    return sheet, width


def _get_extent(cells: list[str]) -> int:
    """Return the cell count without trailing empty cells."""
    return next((len(cells) - offset for offset, cell in enumerate(reversed(cells)) if cell), 0)


def _is_title(cells: list[str], below: list[list[str]], width: int, span: int) -> bool:
    """Return whether a line that is wide enough to be the header is followed by a more likely header."""
    if len(below) < 2 or _get_extent(below[0]) < width - 1:
        return False
    first, filled_count = width - span, sum(map(bool, cells))
    corner, *names = below[0][first:width] or [""]
    is_unlike_header = filled_count < max(span - 1, 2) or cells[0].startswith(COMMENT_MARKS)
    if not is_name_header(cells[first]) and (not corner or is_name_header(corner)):
        are_names = not any(map(is_number, names)) and len(set(names)) == len(names)  # Not units or groups.
        return is_unlike_header or are_names
    return is_unlike_header and all(map(is_text, names)) and any(map(is_number, below[1][first + 1 :]))


def split_header(sheet: Sheet, width: int) -> tuple[list[str], Sheet]:
    """Return the first line as one name per column, and the lines below it."""
    header, body = sheet.split_line(0), sheet[1:].drop_comments(width)
    if not body:
        raise InputError("There are no rows under the header.")
    if header[0] == "#":  # NumPy's savetxt writes "# " before the header.
        header = header[1:]
    header = header[: _get_extent(header)]
    corner = next(filter(None, header), "")
    if (
        len(header) == width - 1
        and not is_name_header(corner)
        and (any(header[:1]) or not body.split_line(0)[0])
    ):
        header = ["", *header]  # R writes no header for the row names.
    elif len(header) > width:
        raise InputError(
            f"The header in line {sheet.line_numbers[0]} has {len(header)} cells, but the rows have {width}. "
            f"Quote names that contain the separator, or pass {format_option('separator')} or "
            f"{format_option('header_row')}."
        )
    return header + [""] * (width - len(header)), body


def is_header(header: list[str], rows: list[list[str]], line_number: int) -> bool:
    """Return whether a table's first line names the columns, as opposed to being a row of values."""
    corner = next((name for name, cell in zip(header, rows[0], strict=True) if name or cell), "")
    if not corner or is_name_header(corner):
        return True
    numeric = []
    for index, name in enumerate(header):
        if name and any(is_number(row[index]) for row in rows):
            if is_text(name):
                return True
            numeric.append(index)
    if not (names := [header[i] for i in numeric]):
        return True
    if len(set(names)) < len(names) or not all(name.isdigit() for name in names):
        return False
    if not all(row[i].isdigit() or is_missing(row[i]) for row in rows for i in numeric):
        return True
    raise InputError(
        f"Line {line_number} holds only integers, so it could be the header or a row of values. Pass "
        f"--header-row {line_number} if it is the header, or --header-row 0 if not (in Python, header_row=)."
    )


def find_layout(
    header: list[str], rows: list[list[str]], options: ReadOptions, non_values: Collection[int] = ()
) -> Layout:
    """Assign each column its role, from the options, the header and a sample of the rows."""
    columns = list(zip(*rows, strict=True))
    used = [i for i, cells in enumerate(columns) if header[i] or any(cells)]
    if options.name_column is None:
        names = _infer_name_column(header, columns, used, options)
    else:
        names = find_name_column(header, options.name_column)
    candidates = [i for i in used if i != names]

    def is_annotation(index: int) -> bool:
        if names is not None and index < names:
            is_unnamed = index == used[0] and any(header) and not header[index]
            if is_unnamed or _holds_row_numbers(header, columns, index):
                return True
        if index in non_values:
            return True
        if options.genes_in != "columns":
            precedes_names = names is not None and index < names < used[-1]
            if precedes_names or vocabulary.is_gene_annotation_header(header[index]):
                return True
        elif options.categorical:
            return len(rows) > 10 and holds_identifiers(columns[index])
        return not options.categorical and _holds_only_text(columns[index])

    values = [i for i in candidates if not is_annotation(i)]
    if options.value_columns is not None:
        values = select_columns(header, options.value_columns, candidates, values)
    if unnamed := [i for i in values if any(header) and not header[i]]:
        raise InputError(
            f"Column {unnamed[0] + 1} has values but no name in the header. Name it, or pass "
            f"{format_option('header_row')} or {format_option('value_columns')}."
        )
    if not values:
        raise InputError(
            "No column of numbers was found. The table needs a header, a column of names and columns of "
            f"values. If it has them, pass {format_option('separator')} or {format_option('value_columns')}."
        )
    return Layout(names, values, sorted(set(candidates).difference(values)))


def find_name_column(header: Sequence[str], name: str | int) -> int:
    """Return the index of the column with this header or, failing that, this 1-based number."""
    if name in header:
        return header.index(name)
    if str(name).isdigit() and 1 <= int(name) <= len(header):
        return int(name) - 1
    raise InputError(
        f"name_column: there is no column {name!r}. The columns are: {format_names(header, 20)}."
    )


def select_columns(
    header: list[str], selectors: str | Sequence[str], candidates: list[int], numeric: list[int]
) -> list[int]:
    """Return the ``candidates`` that a selector names, or the ``numeric`` ones that it matches."""
    by_name = defaultdict(list)
    for index in candidates:
        by_name[header[index]].append(index)
    selected = set()
    for selector in [selectors] if isinstance(selectors, str) else map(str, selectors):
        matches = by_name.get(selector) or [i for i in numeric if header[i].startswith(selector)]
        matches = matches or [i for i in numeric if fnmatch.fnmatchcase(header[i], selector)]
        if not matches:
            raise InputError(
                f"value_columns: no column of values matches {selector!r}. "
                f"The columns are: {format_names([header[i] for i in candidates], 30)}."
            )
        selected.update(matches)
    return sorted(selected)


def _holds_only_text(cells: tuple[str, ...]) -> bool:
    has_numbers = any(map(_MALFORMED_NUMBER.fullmatch, cells)) or any(map(is_number, cells))
    return not has_numbers and not all(map(is_missing, cells))


def _holds_row_numbers(header: list[str], columns: list[tuple[str, ...]], index: int) -> bool:
    """Return whether a column is the integer index that pandas or R saved with the table."""
    is_unnamed = any(header) and vocabulary.INDEX_HEADER.fullmatch(normalize_header(header[index]))
    return bool(is_unnamed) and all(re.fullmatch(r"0|[1-9]\d*", cell) for cell in columns[index])


def _infer_name_column(
    header: list[str], columns: list[tuple[str, ...]], used: list[int], options: ReadOptions
) -> int | None:
    """Return the column of row names: the first, unless it holds values, row numbers or coordinates."""
    first = used[0]
    title, cells = header[first], columns[first]
    others = [i for i in used[1:20] + used[20:][-5:] if not _holds_row_numbers(header, columns, i)]
    candidates = [i for i in others if is_name_header(header[i])]
    if options.genes_in == "columns":
        candidates = [i for i in candidates if len(set(columns[i])) == len(cells)]
    alternative = next(iter(candidates), None)
    if _holds_row_numbers(header, columns, first) or is_gene_property_header(title):
        if options.genes_in != "columns":
            candidates += [
                i
                for i in others
                if _holds_only_text(columns[i])
                and len(set(columns[i])) > 0.8 * len(cells)
                and not is_gene_property_header(header[i])
            ]
        if candidates:
            return candidates[0]
    if (not title and any(header)) or is_name_header(title):
        return first
    if 2 * sum(map(is_text, cells)) >= len(cells):
        # With samples in rows, a column of repeated labels is a phenotype.
        return first if options.genes_in != "columns" or 2 * len(set(cells)) > len(cells) else alternative
    is_named_like_samples = re.sub(r"\d+", "0", title) == re.sub(r"\d+", "0", header[used[-1]])
    if (
        alternative is None
        and title
        and not is_named_like_samples
        and _are_numeric_ids(cells, columns[used[-1]], options)
    ):
        return first
    return alternative


def _are_numeric_ids(cells: tuple[str, ...], values: tuple[str, ...], options: ReadOptions) -> bool:
    """Return whether a column holds ids. Distinct integers could be counts, so more evidence is required."""
    if len(set(cells)) < len(cells) or not all(cell.isdigit() or is_text(cell) for cell in cells):
        return False
    if options.genes_in == "rows" or any(cell.startswith("0") and len(cell) > 1 for cell in cells):
        return True
    return options.genes_in is None and any(is_number(value) and not value.isdigit() for value in values)


def check_genes_in_rows(corner: str, rows: list[str] | None, columns: list[str]) -> None:
    """Raise if the row names, the column names or the header ``corner`` show that genes are in columns."""
    if vocabulary.are_sample_names(columns) or (rows is not None and vocabulary.are_gene_names(rows)):
        return
    if rows is None:
        reason = "its columns have names, but its rows have none"
    elif vocabulary.are_sample_names(rows):
        reason = f"its rows have the names of samples, such as {rows[0]!r}"
    elif vocabulary.are_gene_names(columns):
        reason = f"its columns have the names of genes, such as {columns[-1]!r}"
    elif vocabulary.SAMPLE_HEADER.fullmatch(normalize_header(corner)):
        reason = f"its first column is headed {corner!r}"
    else:
        return
    raise InputError(
        f"The matrix looks transposed: {reason}. If genes are in its columns, pass --genes-in columns "
        "(in Python, genes_in='columns' to read_matrix); to read genes from its rows, --genes-in rows."
    )


def check_sample_columns(names: list[str], values: np.ndarray) -> None:
    """Raise if the columns hold several quantities, or if one differs from the rest in name and in values."""
    patterns = Counter(vocabulary.split_quantity(name)[0] for name in names)
    if len(patterns) > 1:
        groups = [repr(pattern) for pattern, _ in patterns.most_common() if pattern][:6]
        raise InputError(
            f"The columns hold different quantities: {', '.join(groups)}{' and others' * ('' in patterns)}. "
            f"Select the samples' columns with {format_option('value_columns')} and one of those patterns, "
            "or '*' if every column is a sample."
        )
    is_numbered = np.array(list(map(re.compile(r"\d").search, names)), bool)
    if is_numbered.all() or is_numbered.mean() < 0.7:
        return
    values = values[:: len(values) // 1000 + 1]
    reference = np.sort(values[:, np.flatnonzero(is_numbered)[:200]], axis=None)
    reference = reference[~np.isnan(reference)]
    for index in np.flatnonzero(~is_numbered):
        column = np.sort(values[~np.isnan(values[:, index]), index])
        if not len(column) or not len(reference):
            continue
        # The second term is the critical value at level 0.005.
        if _compute_ks_distance(column, reference) > 0.3 + 1.73 / len(column) ** 0.5:
            raise InputError(
                f"Column {names[index]!r} differs from the others in its name and its values, so it may be "
                f"an annotation. Select the samples' columns with {format_option('value_columns')} and a "
                "prefix or pattern, or '*' if every column is a sample."
            )


def _compute_ks_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Kolmogorov-Smirnov distance of two sorted samples. scipy.stats is slow to import."""
    return max(
        np.abs(
            first.searchsorted(first, side) / len(first) - second.searchsorted(first, side) / len(second)
        ).max()
        for side in ("left", "right")
    )
