"""Tables whose names, samples or layout are ambiguous, and the options that resolve them."""

import numpy as np
import pandas as pd
import pytest

from mijax import InputError, read_matrix, read_sample_table

GENES = [f"{letter}X{index}" for index, letter in enumerate("ABCDEFGHIJKLMNOPQRST" * 3)]
SAMPLES = [f"S{index}" for index in range(8)]
FRAME = pd.DataFrame(np.random.default_rng(0).poisson(40, (60, 8)), GENES, SAMPLES)


@pytest.fixture
def write_text(tmp_path):
    def write(text):
        (tmp_path / "table.txt").write_text(text)
        return tmp_path / "table.txt"

    return write


def assert_matches_frame(matrix, expected=FRAME):
    assert (list(matrix.variables), list(matrix.samples)) == (list(expected.index), list(expected.columns))
    np.testing.assert_array_equal(matrix.values.T, expected)


@pytest.mark.parametrize("method", ["to_csv", "to_parquet"])
@pytest.mark.parametrize("header", ["gene", "Gene Symbol", "phenotype_id", "label"])
@pytest.mark.parametrize("saved_twice", [False, True])
def test_read_matrix_ignores_saved_row_numbers(tmp_path, method, header, saved_twice):
    table = FRAME.reset_index(names=header).sort_values("S1").iloc[5:]
    path = tmp_path / f"table.{method[3:]}"
    getattr(table.reset_index(names="Unnamed: 0") if saved_twice else table, method)(path)
    assert_matches_frame(read_matrix(path), table.set_index(header))


def test_read_matrix_reports_unnamed_integer_names(write_text):
    matrix = read_matrix(write_text(FRAME.reset_index(drop=True).to_csv()))
    assert any("integers in the unnamed first column" in note for note in matrix.notes)


def test_read_matrix_does_not_take_first_sample_for_names(write_text):
    matrix = read_matrix(write_text("S1,S2\n10,2\n30,4\n"), genes_in="rows")
    assert matrix.values.tolist() == [[10, 30], [2, 4]] and "numbered from 0" in matrix.notes[-1]


def test_read_matrix_makes_repeated_symbols_unique_with_ids(write_text):
    path = write_text("symbol,gene_id,S1,S2\nA,E1,1,2\nB,E2,3,4\nA,E3,5,6\n,E4,7,8\n")
    matrix = read_matrix(path)
    assert list(matrix.variables) == ["A_E1", "B", "A_E3", "E4"]
    assert matrix.original_names == {"A_E1": "A", "A_E3": "A"} and "'A_E1'" in matrix.notes[-1]
    for name_column in ("gene_id", 2, "2"):
        assert list(read_matrix(path, name_column=name_column).variables) == ["E1", "E2", "E3", "E4"]


def test_read_matrix_numbers_repeated_names_on_request(write_text):
    path = write_text("gene,S1,S2\nA,1,2\nA-1,3,4\nA,5,6\n")
    with pytest.raises(InputError, match=r"Duplicate variable names: 'A'.*--rename-duplicates"):
        read_matrix(path)
    assert list(read_matrix(path, rename_duplicates=True).variables) == ["A", "A-1", "A-2"]


@pytest.mark.parametrize(
    ("corner", "sample_format", "genes"),
    [
        ("ModelID", "m{}", GENES[:3]),
        ("", "ACH-00000{}", GENES[:3]),
        ("", "m{}", ["TP53 (7157)", "AAAS (8086)", "NAT2 (10)"]),
        ("", "m{}", ["AAAS|8086", "NAT2|10", "ADA|100"]),
        ("", "m{}", ["Zfp36", "Slc2a1", "Actn4"]),
    ],
)
def test_read_matrix_rejects_samples_in_rows(write_text, corner, sample_format, genes):
    frame = FRAME.iloc[:3].set_axis(genes).rename(columns=lambda name: sample_format.format(name[1:]))
    path = write_text(frame.T.to_csv(index_label=corner))
    with pytest.raises(InputError, match="--genes-in columns"):
        read_matrix(path)
    assert_matches_frame(read_matrix(path, genes_in="columns"), frame)


def test_read_matrix_reads_otu_table(write_text):
    frame = FRAME.set_axis(map(str, range(60)))
    text = frame.assign(taxonomy="k__Bacteria; p__Firmicutes").to_csv(sep="\t", index_label="#OTU ID")
    assert_matches_frame(read_matrix(write_text(f"# Constructed from biom file\n{text}")), frame)


@pytest.mark.parametrize("chromosome", ["1", "chr1"])
@pytest.mark.parametrize("names", [["phenotype_id"], ["pid", "gid"]])
def test_read_matrix_reads_bed(write_text, chromosome, names):
    coordinates = {"#chr": chromosome, "start": range(60), "end": range(1, 61), **dict.fromkeys(names, GENES)}
    table = pd.concat([pd.DataFrame(coordinates, GENES), FRAME], axis=1)
    assert_matches_frame(read_matrix(write_text(table.to_csv(sep="\t", index=False))))


@pytest.mark.parametrize(
    ("templates", "extra", "pattern"),
    [
        (["abundance.{}", "counts.{}", "length.{}"], {}, "counts.*"),
        (["Intensity {}", "LFQ intensity {}"], {"Peptides": 3, "Mol. weight [kDa]": 2.5}, "LFQ intensity *"),
        (["{}_TPM", "{}_count"], {}, "*_count"),
        (["{}.Detection Pval", "{}.AVG_Signal"], {}, "*.AVG_Signal"),
    ],
)
def test_read_matrix_requires_choice_among_quantities(write_text, templates, extra, pattern):
    parts = [
        (FRAME + (template.format("*") != pattern)).rename(columns=template.format) for template in templates
    ]
    path = write_text(pd.concat(parts, axis=1).assign(**extra).to_csv(index_label="gene"))
    with pytest.raises(InputError, match="--value-columns") as error:
        read_matrix(path)
    assert repr(pattern) in str(error.value)
    assert_matches_frame(read_matrix(path, value_columns=pattern))
    if pattern.endswith("*"):
        assert_matches_frame(read_matrix(path, value_columns=pattern[:-1]))


def test_read_matrix_keeps_groups_of_samples(write_text):
    frame = FRAME.set_axis(["WT_1", "WT_2", "KO_1", "KO_2", "RAW_1", "RAW_2", "KO (1)", "control"], axis=1)
    assert_matches_frame(read_matrix(write_text(frame.to_csv())), frame)


def test_read_matrix_never_takes_numeric_annotation_for_sample_silently(write_text):
    assert_matches_frame(read_matrix(write_text(FRAME.assign(baseMean=40.0, padj=0.5).to_csv())))
    path = write_text(FRAME.assign(conservation=np.linspace(0, 1, 60)).to_csv())
    with pytest.raises(InputError, match=r"'conservation'.*--value-columns"):
        read_matrix(path)
    assert_matches_frame(read_matrix(path, value_columns="S"))
    assert len(read_matrix(path, value_columns="*").samples) == 9


@pytest.mark.parametrize(
    ("text", "advice", "options", "expected"),
    [
        ("x,1,2\nA,4,5\nB,7,8\n", "--header-row 1", {"header_row": 1}, [[4, 5], [7, 8]]),
        ("x,1,2\nA,4,5\nB,7,8\n", "--header-row 0", {"header_row": 0}, [[1, 2], [4, 5], [7, 8]]),
        ("gene\ta\tb\nA\t1,234\t5\nB\t2\t7\n", "--decimal", {"decimal": ","}, [[1.234, 5], [2, 7]]),
        ("gene\ta\tb\nA\t1,234\t5\nB\t2\t7\n", "--decimal", {"decimal": "."}, [[1234, 5], [2, 7]]),
        ("gene:a:b\nA:1:2\nB:3:4\n", "--separator", {"separator": ":"}, [[1, 2], [3, 4]]),
        ("run,1,2\nlot,3,4\n\ngene,a\nA,1\n", "--header-row", {"header_row": 4}, [[1]]),
    ],
)
def test_read_matrix_error_names_option_that_resolves_it(write_text, text, advice, options, expected):
    with pytest.raises(InputError, match=advice):
        read_matrix(write_text(text))
    assert read_matrix(write_text(text), **options).values.T.tolist() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name_column": "symbol"}, "no column 'symbol'"),
        ({"value_columns": ["S1", "T"]}, "matches 'T'"),
        ({"header_row": 99}, "blank or absent"),
        ({"separator": "::"}, "separator must"),
        ({"decimal": ";"}, "decimal must"),
        ({"layer": "counts"}, "does not apply"),
    ],
)
def test_read_matrix_rejects_invalid_option(write_text, options, message):
    with pytest.raises(InputError, match=message):
        read_matrix(write_text(FRAME.to_csv()), **options)


def test_read_sample_table_shows_both_spellings(write_text):
    with pytest.raises(InputError, match=r"'S\.00' in the data is 'S-00' in this file"):
        read_sample_table(write_text("batch,id\n1,S-00\n2,S-01\n"), samples=["S.00", "S.01"])


def test_read_matrix_reads_sample_sheet_with_id_column(write_text):
    ids = [*map(str, range(1000, 1019)), "LAL4"]
    table = pd.DataFrame({"cod": ids, "age": range(20), "sex": ["m", "f"] * 10}, [f"0{name}" for name in ids])
    path = write_text(table.to_csv(sep="\t", index_label=False))
    assert list(read_matrix(path, genes_in="columns", categorical=True).variables) == ["age", "sex"]
    matrix = read_matrix(path, genes_in="columns", categorical=True, value_columns=["sex"])
    assert (matrix.values[:2, 0].tolist(), matrix.categories) == ([1, 0], {"sex": ("f", "m")})


def test_read_matrix_treats_gct_minus_666_as_missing(write_text):
    path = write_text(
        "#1.3\n1\t3\t1\t2\nid\tsymbol\tx\ty\tz\ndose\t-666\t1\t-666.0\t3\ndrug\t-666\t-666\ta\tb\n7\tA\t1\t2\t-666\n"
    )
    matrix = read_matrix(path)
    assert matrix.annotations.isna().to_numpy().tolist() == [[False, True], [True, False], [False, False]]
    matrix = read_matrix(path, name_column="symbol", value_columns=["x", "z"])
    assert (list(matrix.variables), matrix.annotations["dose"].tolist()) == (["A"], [1, 3])


@pytest.mark.parametrize(("sample_channel", "reference_channel"), [("ch1", "ch2"), ("ch2", "ch1")])
def test_read_matrix_keeps_both_geo_channels(write_text, sample_channel, reference_channel):
    lines = sorted(
        [
            f'!Sample_characteristics_{sample_channel}\t"tissue: liver"\t"tissue: lung"\n',
            f'!Sample_characteristics_{reference_channel}\t"tissue: pool"\t"tissue: pool"\n',
        ]
    )
    table = "!series_matrix_table_begin\nID_REF\tx\ty\nA\t1\t2\n!series_matrix_table_end\n"
    assert read_matrix(write_text("".join(lines) + table)).annotations.to_dict("list") == {
        "tissue": ["liver", "lung"],
        f"tissue_{sample_channel}": ["liver", "lung"],
        f"tissue_{reference_channel}": ["pool", "pool"],
    }


@pytest.mark.parametrize("name", ["dataset", "dataset.parquet"])
@pytest.mark.parametrize("partitioned", [False, True])
def test_read_matrix_reads_parquet_directory(tmp_path, name, partitioned):
    table, directory = FRAME.reset_index(names="gene"), tmp_path / name
    if partitioned:
        table.assign(part=np.arange(60) // 30).to_parquet(directory, partition_cols=["part"], index=False)
    else:
        directory.mkdir()
        for index in range(2):
            table.iloc[30 * index : 30 * index + 30].to_parquet(directory / f"part.{index}.parquet")
    (directory / "_SUCCESS").touch()
    (directory / "._part.0.parquet").write_bytes(b"\0\5\x16\7")
    assert_matches_frame(read_matrix(directory))
