"""Readers of tabular matrices: delimited text, worksheets, GCT, GEO series matrices and Parquet."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from mijax.core.errors import InputError, format_names
from mijax.core.matrix import Matrix, make_matrix
from mijax.io import vocabulary
from mijax.io.base import ReadOptions, check_declared_size, format_option, get_stored_size, make_names_unique
from mijax.io.cells import ParsedValues, is_missing, parse_cells, parse_column, parse_sheet
from mijax.io.layout import (
    Layout,
    check_genes_in_rows,
    check_sample_columns,
    find_layout,
    find_name_column,
    is_header,
    select_columns,
    skip_titles,
    split_header,
)
from mijax.io.sheet import DecimalSetting, Sheet, read_sheet

# Rows that HTSeq, STAR and spreadsheet users append to counts.
_SUMMARY_ROW = re.compile(
    r"__(no_feature|ambiguous|too_low_aQual|not_aligned|alignment_not_unique)"
    r"|N_(unmapped|multimapping|noFeature|ambiguous)|(?i:(grand )?totals?:?)|Sum|sum"
)
_DATE = re.compile(r"\d\d?-(Mar|Sep|Oct|Dec)|\d{4}-\d\d-\d\d 00:00:00")
_GCT_MISSING = re.compile(r"-666([.,]0*)?")


def read_table(path: Path, options: ReadOptions) -> Matrix:
    """Read delimited text or a worksheet. GCT and series matrices are recognised by their first line."""
    sheet = read_sheet(path, options)
    if sheet.lines[0].strip(' \t,;"\n') in ("#1.2", "#1.3"):
        return _read_gct(sheet, options)
    if sheet.lines[0].lstrip('"').lower().startswith(("!series_", "!sample_")):
        return _read_series_matrix(sheet, options)
    table, width = skip_titles(sheet, options.header_row)
    notes = list(sheet.notes)
    if len(table) < len(sheet):
        notes.append(f"The table starts in line {table.line_numbers[0]}.")
    has_header = options.header_row != 0
    if has_header:
        header, body = split_header(table, width)
        rows = body.split_lines(width, sampled=True)
        has_header = options.header_row is not None or is_header(header, rows, table.line_numbers[0])
    if not has_header:
        header, body = [""] * width, table.drop_comments(width)
        rows = body.split_lines(width, sampled=True)
        notes.append("There is no header, so columns are numbered from 0.")
    layout = find_layout(header, rows, options)
    parsed, text = parse_sheet(body, header, layout.values, layout.text_columns, options)
    return _assemble_matrix(parsed, text, header, layout, body.line_numbers, options).with_notes(*notes)


def _read_gct(sheet: Sheet, options: ReadOptions) -> Matrix:
    """Line 2 has the counts of genes, of samples and, in version 1.3, of annotation columns and rows."""
    sizes = list(filter(None, sheet.split_line(1))) if len(sheet) > 2 else []
    if len(sizes) not in (2, 4) or not all(size.isdigit() for size in sizes):
        raise InputError("A GCT file must have its row and column counts in line 2, and then a header.")
    gene_count, sample_count, annotation_columns, annotation_rows = [*map(int, sizes), 1, 0][:4]
    start, header = 1 + annotation_columns, sheet.split_line(2)
    actual = len(sheet) - 3 - annotation_rows, sum(map(bool, header[start:]))
    if actual != (gene_count, sample_count):
        raise InputError(
            f"Line 2 declares {gene_count} rows and {sample_count} samples, but there are {actual[0]} and "
            f"{actual[1]}. If the file was edited and is not truncated, correct that line."
        )
    header = header[: start + sample_count]
    annotations = {
        cells[0]: ["" if _GCT_MISSING.fullmatch(cell) else cell for cell in cells[start:]]
        for cells in sheet[3 : 3 + annotation_rows].split_lines(len(header))
    }
    return _read_declared_table(sheet[3 + annotation_rows :], header, start, annotations, options)


def _read_series_matrix(sheet: Sheet, options: ReadOptions) -> Matrix:
    """The table lies between two marker lines, after the samples' characteristics."""
    markers = [
        row
        for row, line in enumerate(sheet.lines)
        if "!" in line and "!series_matrix_table_" in line[:23].lower()
    ]
    if len(markers) < 2:
        raise InputError("The line !series_matrix_table_end is missing. Download the file again.")
    if markers[1] - markers[0] < 3:
        raise InputError(
            "This series matrix holds no values, as is usual for sequencing. "
            "Take the table of counts from the series' supplementary files."
        )
    table = sheet[markers[0] + 1 : markers[1]]
    header, body = split_header(table, sum(map(bool, table.split_line(0))))
    annotations, notes = _parse_characteristics(sheet[: markers[0]], len(header) - 1)
    return _read_declared_table(body, header, 1, annotations, options).with_notes(*notes)


def _parse_characteristics(preamble: Sheet, sample_count: int) -> tuple[dict[str, list[str]], list[str]]:
    """Collect "key: value" cells. One line may hold different keys for different samples."""
    by_key: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(lambda: [""] * sample_count))
    occurrences = Counter[tuple[str, str, int]]()
    for label, *cells in map(preamble.split_line, range(len(preamble))):
        if match := re.match(r"!sample_characteristics_?(.*)", label.lower()):
            for sample, cell in enumerate(cells[:sample_count]):
                key, colon, value = map(str.strip, cell.partition(":"))
                if colon:
                    occurrences[key, match[1], sample] += 1
                    count = occurrences[key, match[1], sample]
                    by_key[key][f"{key}_{match[1]}" + f"_{count}" * (count > 1)][sample] = value
    annotations, notes = {}, []
    for key, columns in by_key.items():
        # On a two-colour array, one channel is often a constant reference.
        chosen = next((name for name in columns if len(set(columns[name])) > 1), next(iter(columns)))
        annotations[key] = columns[chosen]
        if len(columns) > 1:
            annotations.update(columns)
            notes.append(f"The annotation {key!r} is {chosen!r}, one of {format_names(columns)}.")
    return annotations, notes


def _read_declared_table(
    body: Sheet, header: list[str], start: int, annotations: dict[str, list[str]], options: ReadOptions
) -> Matrix:
    """Read a table whose format declares that the samples are the columns from ``start`` on."""
    if options.genes_in == "columns":
        raise InputError("GCT and series matrix files always have genes in rows. Omit --genes-in.")
    names = 0 if options.name_column is None else find_name_column(header[:start], options.name_column)
    columns = list(range(start, len(header)))
    if options.value_columns is not None:
        columns = select_columns(header, options.value_columns, columns, columns)
    layout = Layout(names, columns, [i for i in range(start) if i != names])
    options = dataclasses.replace(options, genes_in="rows", value_columns="*")
    parsed, text = parse_sheet(body, header, columns, layout.text_columns, options)
    matrix = _assemble_matrix(parsed, text, header, layout, body.line_numbers, options)
    frame = _parse_annotations(annotations, len(header) - start, body.decimal).iloc[np.array(columns) - start]
    return dataclasses.replace(matrix, annotations=frame.set_axis(matrix.samples))


def read_parquet(path: Path, options: ReadOptions) -> Matrix:
    """Read a Parquet file or dataset directory, whose row names are pandas' index or a column."""
    import pyarrow.parquet as pq

    dataset = pq.ParquetDataset(path) if path.is_dir() else None
    metadata = [part.metadata for part in dataset.fragments] if dataset else [pq.read_metadata(path)]
    check_declared_size(sum(8 * part.num_rows * part.num_columns for part in metadata), get_stored_size(path))
    if dataset:
        table = dataset.read()
    else:
        with pq.ParquetFile(path) as file:
            table = file.read()
    if not len(table):
        raise InputError("There are no rows under the header.")
    index_columns = (table.schema.pandas_metadata or {}).get("index_columns", [])
    names = table.column_names
    table = table.select(sorted(range(len(names)), key=lambda column: names[column] not in index_columns))
    header = [re.sub(r"^__(index_level_\d+|null_dask_index)__$", "", name) for name in table.column_names]
    sample = table.take(np.arange(0, len(table), max(len(table) // 20, 1)))
    columns = [
        ["" if cell is None else str(cell) for cell in column.to_pylist()] for column in sample.columns
    ]
    # Hive partition keys follow the stored columns.
    stored_count = len(metadata[0].schema.to_arrow_schema()) if dataset else len(header)
    non_values = {*range(stored_count, len(header)), *range(sum(name in names for name in index_columns))}
    layout = find_layout(header, list(map(list, zip(*columns, strict=True))), options, non_values)
    text = {i: table[i].cast(pa.string()).fill_null("").to_pylist() for i in layout.text_columns}
    parsed = _parse_arrow_table(table.select(layout.values), options)
    return _assemble_matrix(parsed, text, header, layout, range(1, len(table) + 1), options)


def _parse_arrow_table(table: pa.Table, options: ReadOptions) -> ParsedValues:
    if all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in set(table.schema.types)):
        batches = [batch.to_tensor(null_to_nan=True).to_numpy() for batch in table.to_batches() if len(batch)]
        return ParsedValues(np.concatenate(batches), {})

    def locate(row: int, column: int) -> str:
        return f"Row {row + 1}, column {table.column_names[column]!r}"

    cells = pa.concat_arrays([column.cast(pa.large_string()).combine_chunks() for column in table.columns])
    by_row = cells.take(np.arange(len(cells)).reshape(-1, len(table)).T.ravel()).fill_null("")
    decimal = DecimalSetting(options.decimal or ".", bool(options.decimal))
    return parse_cells(by_row, len(table), locate, decimal, options)


def _assemble_matrix(
    parsed: ParsedValues,
    text: dict[int, list[str]],
    header: list[str],
    layout: Layout,
    line_numbers: Sequence[int],
    options: ReadOptions,
) -> Matrix:
    """Name a table's values and orient them as samples × variables."""
    values, has_genes_in_rows = parsed.values, options.genes_in != "columns"
    column_names = [header[column] for column in layout.values] if any(header) else None
    others = {header[column] or f"column {column + 1}": text[column] for column in layout.annotations}
    id_columns = [
        text[i] for i in layout.annotations if not header[i] or vocabulary.is_name_header(header[i])
    ]
    id_columns.sort(key=lambda cells: not vocabulary.are_gene_names(cells))
    row_names = None if layout.names is None else _fill_names(text[layout.names], others, line_numbers)
    if column_names and options.genes_in is None:
        check_genes_in_rows("" if layout.names is None else header[layout.names], row_names, column_names)
    notes = [f"{'Variables' if options.categorical else 'Genes'} are in {options.genes_in or 'rows'}."]
    if others:
        notes.append(f"Columns taken as annotations, not values: {format_names(others, 12)}.")
    if layout.names is None:
        notes.append("The rows have no names, so they are numbered from 0.")
    elif any(header) and not header[layout.names] and all(map(str.isdigit, text[layout.names])):
        notes.append("The rows are named by the integers in the unnamed first column.")
    elif layout.names > 0 or all(map(str.isdigit, text[layout.names])):
        notes.append(f"The row names are in column {header[layout.names] or layout.names + 1!r}.")
    if has_genes_in_rows and column_names and not options.categorical:
        if options.value_columns is None:
            check_sample_columns(column_names, values)
        elif options.value_columns not in ("*", ["*"]):
            patterns, stripped = zip(*map(vocabulary.split_quantity, column_names), strict=True)
            column_names = list(stripped) if len(set(patterns)) == 1 else column_names
    variables, samples = (row_names, column_names) if has_genes_in_rows else (column_names, row_names)
    original_names: dict[str, str] = {}
    is_summary = np.zeros(len(variables or ()), bool)
    if variables is not None:
        if dates := list(filter(_DATE.fullmatch, variables)):
            notes.append(f"A spreadsheet seems to have turned gene names into dates: {format_names(dates)}.")
        if summaries := list(filter(_SUMMARY_ROW.fullmatch, variables[:5] + variables[5:][-5:])):
            is_summary = np.isin(variables, summaries) & has_genes_in_rows
        variables, original_names, renamed = make_names_unique(
            variables, id_columns * has_genes_in_rows, add_numbers=options.rename_duplicates
        )
        notes += renamed
    decimal = DecimalSetting(options.decimal or ".", bool(options.decimal))
    matrix = make_matrix(
        values.T if has_genes_in_rows else values,
        variables,
        samples,
        annotations=None if has_genes_in_rows else _parse_annotations(others, len(values), decimal),
        categorical=np.isin(np.arange(values.shape[not has_genes_in_rows]), list(parsed.categories)),
        notes=notes,
        categories={variables[i] if variables else i: labels for i, labels in parsed.categories.items()},
        original_names=original_names,
    )
    if is_summary.any():
        return matrix.take_variables(~is_summary).with_notes(
            f"Summary rows excluded: {format_names(summaries)}."
        )
    return matrix


def _fill_names(
    names: list[str], annotations: dict[str, list[str]], line_numbers: Sequence[int]
) -> list[str]:
    """Replace empty names, such as the symbols of unannotated genes, by the ids in another column."""
    if "" not in names:
        return names
    for title, ids in annotations.items():
        if vocabulary.is_name_header(title) and not any(map(is_missing, ids)):
            return [name or id_ for name, id_ in zip(names, ids, strict=True)]
    raise InputError(
        f"The row in line {line_numbers[names.index('')]} has no name. Name it, remove it, or choose other "
        f"names with {format_option('name_column')}."
    )


def _parse_annotations(
    columns: dict[str, list[str]], sample_count: int, decimal: DecimalSetting
) -> pd.DataFrame:
    """Parse sample annotations. A column that cannot be parsed stays text, and raises only if it is used."""
    parsed = {}
    for name, cells in columns.items():
        try:
            parsed[name] = parse_column(pd.Series(cells), str, decimal)
        except InputError:
            parsed[name] = pd.Series(cells)
    return pd.DataFrame(parsed, index=pd.RangeIndex(sample_count))
