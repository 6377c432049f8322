import bz2
import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest

from mijax import InputError, read_matrix

CLEAN = "gene,a,b,c\nTP53,1.5,0,-2.25\nNA,1234.5,NA,3\n007,4,5e-3,6\n"
VALUES = [[1.5, 0, -2.25], [1234.5, np.nan, 3], [4, 0.005, 6]]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, name="matrix.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_matrix(tmp_path / name, **options)

    return read


def assert_clean(matrix):
    assert list(matrix.variables) == ["TP53", "NA", "007"]
    assert list(matrix.samples) == ["a", "b", "c"]
    np.testing.assert_array_equal(matrix.values.T, VALUES)


def format_lines(template, text=CLEAN):
    return "".join(template.format(line) + "\n" for line in text.splitlines())


SAME_TABLE = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": format_lines("  {}").replace(",", "   "),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "semicolons and decimal commas": SEMICOLONS,
    "tabs and decimal commas": SEMICOLONS.replace(";", "\t"),
    "quoted decimal commas": format_lines('"{}"', SEMICOLONS).replace(";", '","'),
    "thousands points": SEMICOLONS.replace("1234", "1.234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "bare carriage returns": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "blank rows": "\n" + format_lines("{}\n\n,,,"),
    "title": "Liver, second run\n\n" + CLEAN,
    "title as wide as the table": "Liver, second run, 2024, normalised\n" + CLEAN,
    "padded title": "Liver,,,\nExported:,2024-01-05,,\n,,,\n" + CLEAN,
    "row of groups": ",control,,treated\n" + CLEAN,
    "separator hint": "sep=;\n" + SEMICOLONS,
    "comments": "# made by, a, pipeline\n" * 150 + CLEAN + "# the end\n",
    "header as a comment": "# version 2\n#" + CLEAN,
    "all quoted": format_lines('"{}"').replace(",", '","'),
    "trailing separators": format_lines("{},,"),
    "trailing separators under the header": "gene,a,b,c\n" + format_lines("{},", CLEAN.partition("\n")[2]),
    "empty first column": format_lines(",{}"),
    "spaces after separators": CLEAN.replace(",", ", "),
    "R's short header": CLEAN.removeprefix("gene,"),
    "pandas' empty corner": CLEAN.removeprefix("gene"),
    "row numbers": "".join(f"{row or ''},{line}\n" for row, line in enumerate(CLEAN.splitlines())),
    "names last": "".join("{2},{0}\n".format(*line.partition(",")) for line in CLEAN.splitlines()),
    "missing as empty": CLEAN.replace(",NA,", ",,"),
    "missing in another case": CLEAN.replace(",NA,", ",n/A,"),
    "typographic minus": CLEAN.replace("-2", "−2"),
    "summary rows": CLEAN + "__no_feature,9,9,9\nTotal,1,2,3\n",
    "annotations": 'ID,Description,LENGTH,a,b,c\nTP53,"a, ""b""\nc",9,1.5,0,-2.25\nNA,,8,1234.5,NA,3\n'
    "007,5' end,7,4,5e-3,6\n",
    "remarks": format_lines("{},checked"),
}


@pytest.mark.parametrize("text", SAME_TABLE.values(), ids=SAME_TABLE)
def test_read_matrix_gives_same_result_for_common_dialects(read, text):
    assert_clean(read(text))


@pytest.mark.parametrize(("name", "compress"), [("m.csv.gz", gzip.compress), ("M.CSV.BZ2", bz2.compress)])
def test_read_matrix_decompresses_and_detects_truncation(read, name, compress):
    assert_clean(read(compress(CLEAN.encode()), name))
    with pytest.raises(InputError, match="damaged"):
        read(compress(CLEAN.encode())[:-12], name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "Title\n\n" + CLEAN.replace(",6", ",six"),
            r"matrix.csv: Line 6, column 4 \('c'\): 'six' is not a number",
        ),
        ("gene,a,b\nA,1,5%\nB,2,7%\n", r"Line 2, column 3 \('b'\): '5%'"),
        ("gene\ta\tb\nA\t1,234\t5\nB\t2\t7\n", "Line 2, column 2 .* decimals or for thousands"),
        ("gene\ta\tb\nA\t25.000\t5\nB\t1.234\t7\n", "decimals or for thousands"),
        ("gene;a;b\nA;1,5;2,5\nB;0.5;7\n", "Line 3, column 2 .* another decimal mark"),
        (CLEAN + "MYC,1,2\n", "Line 5 does not have 4 cells but 3"),
        (CLEAN + "MYC,1,2,3,4\n", "Line 5 does not have 4 cells but 5"),
        (CLEAN + '"MYC,1,2,3\n', "Line 5 opens a quote"),
        (CLEAN + ",1,2,3\n", "line 5 has no name"),
        (CLEAN.replace("a,b,c", "a,,c"), "Column 3 has values but no name"),
        ("x,1,2,3\nA,4,5,6\nB,7,8,9\n", "could be the header or a row of values"),
        (",a,b\n,TPM,TPM\nA,1,2\nB,3,4\n", "Line 2, column 2 .* 'TPM' is not a number"),
        ("gene,a,b\n", "no rows"),
        ("\n\n", "empty"),
        ("TP53\nMYC\nSOX2\n", "No column of numbers"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("TP53", "Né").encode("latin-1"), "not UTF-8"),
    ],
)
def test_read_matrix_error_names_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize("fault", ["G777,1,oops", "G777,1", "G777,1,2,3", '"G,777",1'])
def test_read_matrix_locates_one_invalid_line(read, fault):
    lines = ["gene,a,b", *(f"G{row},1,2" for row in range(2, 3000))]
    lines[776] = fault
    with pytest.raises(InputError, match="Line 777"):
        read("\n".join(lines))


def test_read_matrix_rejects_duplicate_genes(read):
    with pytest.raises(InputError, match="Duplicate variable names: 'A'"):
        read("gene,x,y\nA,1,2\nB,3,4\nA,5,6\n")


@pytest.mark.parametrize("corner", ["ID_REF", "Entrez Gene ID", ""])
def test_read_matrix_keeps_numeric_names_and_leading_zeros(read, corner):
    matrix = read(f"{corner},01005,1010\n7892501,1,2\n0042,3,4\n")
    assert (list(matrix.variables), list(matrix.samples)) == (["7892501", "0042"], ["01005", "1010"])


def test_read_matrix_reads_table_without_names(read):
    matrix = read("0.5 1.5 2\n3 4 5.5\n")
    assert matrix.values.T.tolist() == [[0.5, 1.5, 2], [3, 4, 5.5]]
    assert any("no header" in note for note in matrix.notes)


@pytest.mark.parametrize(
    "text",
    [
        "sample,A,B\nx,1,2\ny,3,4\n",
        ",A,B\nGSM1,1,2\nGSM2,3,4\n",
        ",A,B\nAAACCCAAGGAGAGTA-1,1,2\nAAACGCTTCAGCCCAG-1,3,4\n",
        ",Actb,Gapdh\nx,1,2\ny,3,4\n",
        "A,B\n1,2\n3,4\n",
    ],
)
def test_read_matrix_rejects_transposed_table(read, text):
    with pytest.raises(InputError, match=r"looks transposed.*--genes-in columns"):
        read(text)
    assert read(text, genes_in="columns").values.tolist() == [[1, 2], [3, 4]]
    assert read(text, genes_in="rows").values[-1].tolist() == [2, 4]


def test_read_matrix_prefers_sample_names_to_corner_header(read):
    assert list(read("sample\tTCGA-01\tTCGA-02\nA\t1\t2\nB\t3\t4\n").variables) == ["A", "B"]


def test_read_matrix_encodes_text_if_categorical(read):
    text = "snp,a,b,c\nrs1,AG,AA,AG\nrs2,0,NA,2\nrs3,TT,,CC\n"
    with pytest.raises(InputError, match="Line 2, column 2"):
        read(text)
    matrix = read(text, categorical=True)
    np.testing.assert_array_equal(matrix.values.T, [[1, 0, 1], [0, np.nan, 2], [1, np.nan, 0]])
    assert matrix.categorical.tolist() == [True, False, True]


def test_read_matrix_takes_text_columns_as_sample_annotations(read):
    text = "sample,sex,A\nx,m,1.5\ny,f,2\n"
    matrix = read(text, genes_in="columns")
    assert (list(matrix.variables), matrix.annotations["sex"].to_dict()) == (["A"], {"x": "m", "y": "f"})
    assert read(text, genes_in="columns", categorical=True).values.tolist() == [[1, 1.5], [0, 2]]


@pytest.mark.parametrize("corner", ["", ","])
def test_read_matrix_does_not_take_text_row_for_header(read, corner):
    matrix = read(f"{corner}x,y\nsex,m,f\nage,30,40\nmass,70,60\n", categorical=True)
    assert (list(matrix.samples), list(matrix.variables)) == (["x", "y"], ["sex", "age", "mass"])


def test_read_matrix_does_not_take_missing_value_for_empty_corner(read):
    matrix = read("A,B,C\n,1,2\n3,4,5\n6,7,8\n", genes_in="columns")
    assert (list(matrix.variables), matrix.values.shape) == (["A", "B", "C"], (3, 3))


def test_read_matrix_rejects_text_in_numeric_variable(read):
    text = "sample,age\n" + "".join(f"s{age},{age}\n" for age in range(20)) + "last,unknown\n"
    with pytest.raises(InputError, match=r"Line 22, column 2.*'unknown'"):
        read(text, genes_in="columns", categorical=True)


@pytest.mark.parametrize("seed", range(40))
def test_read_matrix_round_trips_pandas_csv(read, seed):
    generator = np.random.default_rng(seed)
    values = generator.normal(size=generator.integers(1, 9, 2)) * 10.0 ** generator.integers(-8, 8)
    values[1:][generator.random(values[1:].shape) < 0.2] = np.nan
    endings = ["", " b", ",c", ";d", '"e', "\tf", "é", "#"]
    genes, samples = (
        [f"{kind}{i}{generator.choice(endings)}" for i in range(size)]
        for kind, size in zip("gs", values.shape, strict=True)
    )
    text = pd.DataFrame(values, genes, samples).to_csv(
        sep=str(generator.choice(["\t", ",", ";"])),
        decimal=str(generator.choice([".", ","])),
        index_label=[None, "gene"][seed % 2],
        na_rep=str(generator.choice(["", "NA"])),
        quoting=[csv.QUOTE_MINIMAL, csv.QUOTE_ALL][seed % 3 == 0],
    )
    matrix = read(text)
    assert (list(matrix.variables), list(matrix.samples)) == (genes, samples)
    np.testing.assert_array_equal(matrix.values.T, values)


def test_read_matrix_reads_wide_table(read):
    values = np.random.default_rng(0).integers(9, size=(3, 70_000))
    header = ",".join(["gene", *(f"c{cell}" for cell in range(70_000))])
    lines = [f"G{gene}," + ",".join(map(str, row)) for gene, row in enumerate(values)]
    np.testing.assert_array_equal(read("\n".join([header, *lines])).values.T, values)


def make_clean_frame():
    return pd.read_csv(io.StringIO(CLEAN), index_col=0, keep_default_na=False, na_values={"b": "NA"})


def test_read_matrix_finds_offset_table_in_workbook(tmp_path):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["Liver"]}).to_excel(book, sheet_name="Cover")
        make_clean_frame().to_excel(book, sheet_name="Values", startrow=2, startcol=1)
        make_clean_frame().replace(6, "low").to_excel(book, sheet_name="Draft", startrow=1)
    assert_clean(read_matrix(path))
    with pytest.raises(InputError, match=r"Line 5, column 4.*'low'"):
        read_matrix(path, layer="Draft")
    with pytest.raises(InputError, match="Cover, Values, Draft"):
        read_matrix(path, layer="Final")


@pytest.mark.parametrize(
    "arrange",
    [
        lambda frame: frame,
        lambda frame: frame.rename_axis(None),
        pd.DataFrame.reset_index,
        lambda frame: frame.astype(str),
    ],
)
def test_read_matrix_reads_parquet(tmp_path, arrange):
    arrange(make_clean_frame()).to_parquet(tmp_path / "m.parquet")
    assert_clean(read_matrix(tmp_path / "m.parquet"))


def test_read_matrix_reads_parquet_with_categories(tmp_path):
    frame = pd.DataFrame({"age": pd.array([30, None]), "sex": pd.Categorical(["m", "f"])}, index=["x", "y"])
    frame.to_parquet(tmp_path / "m.parquet")
    matrix = read_matrix(tmp_path / "m.parquet", genes_in="columns", categorical=True)
    np.testing.assert_array_equal(matrix.values, [[30, 1], [np.nan, 0]])
    assert (list(matrix.samples), matrix.categorical.tolist()) == (["x", "y"], [False, True])
