import numpy as np
import pytest

from mijax import InputError, read_names, read_sample_table
from mijax.io.read import read_number_table


@pytest.fixture
def write_text(tmp_path):
    def write(text):
        (tmp_path / "file.txt").write_bytes(text.encode())
        return tmp_path / "file.txt"

    return write


@pytest.mark.parametrize(
    "text",
    [
        "TP53\n007\nNA",
        '\ufeff"TP53"\r\n\r\n 007 \r\nNA\r\nTP53\r\n',
        "TP53, 007, NA\n",
        "TP53 007 NA\n",
        "# from a review\nTF\nTP53\n007\nNA\n",
        "My regulators\nTP53\n007\nNA\n",
        "Table 1;\nHGNC symbol;family\nTP53;p53\n007;x\nNA;y\n",
    ],
)
def test_read_names_reads_common_layouts(write_text, text):
    assert read_names(write_text(text)) == ["TP53", "007", "NA"]


def test_read_names_selects_column_and_case_from_known(write_text):
    path = write_text("id,symbol\nE1,tp53\nE2,Myc\nE3,other\nE4,DL\n")
    assert read_names(path, known=["TP53", "MYC", "Dl", "dl"]) == ["TP53", "MYC", "other", "DL"]
    assert read_names(write_text("TF\nMYC\n"), known=["TF", "MYC"]) == ["TF", "MYC"]  # Transferrin.
    assert read_names(write_text("gene 1\ngene 2\n"), known=["gene 1", "gene 2"]) == ["gene 1", "gene 2"]


def test_read_names_skips_header_of_r_vector(write_text):
    assert read_names(write_text('"","x"\n"1","TP53"\n"2","MYC"\n'), known=["TP53", "MYC"]) == ["TP53", "MYC"]


@pytest.mark.parametrize(
    "text",
    [
        "sample,drug,age\n01,None,34.5\n02,A,\n03,NA,51\n",
        "Cohort 2;;\n\nsample;drug;age;\n01;None;34,5;\n02;A;n/a;\n03;;51;\n",
        '"drug" "age"\n"01" "None" 34.5\n"02" "A" NA\n"03" NA 51\n',
        "drug\tage\tSample ID\nNone\t34.5\t01\nA\t\t02\n\t51\t03\n\t51\t03\n",
    ],
)
def test_read_sample_table_reads_common_layouts(write_text, text):
    table = read_sample_table(write_text(text))
    assert (list(table.index), list(table)) == (["01", "02", "03"], ["drug", "age"])
    assert table["drug"].dropna().tolist() == ["None", "A"]
    np.testing.assert_array_equal(table["age"], [34.5, np.nan, 51])


@pytest.mark.parametrize(
    "header", ["sample,batch", "Sample sheet\nsample,batch", "batch", ",batch", "run,batch"]
)
def test_read_sample_table_reads_text_only_table(write_text, header):
    assert read_sample_table(write_text(f"{header}\na,x\nb,y\nc,x\n"))["batch"].to_dict() == {
        "a": "x",
        "b": "y",
        "c": "x",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,batch\nx,1\ny,2\n", "No column holds the names"),
        ("id,s0,s1\nbatch,1,2\n", "Transpose it"),
        ("s0,A\ns1,B\n", "Add a header"),
        ("id,batch\ns0,A\ns0,B\n", "several rows that differ: 's0'"),
        ("id,age\ns0,31\ns1,45\ns2,adult\ns3,28\n", "Line 4, column 2"),
        ("id,batch,batch\ns0,A,B\n", "Two columns are named 'batch'"),
        ("id,age\n" + "".join(f"s{age},{age}\n" for age in range(20)) + "z,old\n", "Line 22, column 2"),
    ],
)
def test_read_sample_table_rejects_invalid_tables(write_text, text, message):
    with pytest.raises(InputError, match=message):
        read_sample_table(write_text(text), samples=["s0", "s1"])


def test_read_sample_table_keeps_partly_numeric_categories(write_text):
    text = "id,stage\n" + "".join(f"s{row},{stage}\n" for row, stage in enumerate(["1", "2", "2b"] * 3))
    assert list(read_sample_table(write_text(text))["stage"].cat.categories) == ["1", "2", "2b"]


def test_small_table_readers_read_real_files(shared):
    patients = read_sample_table(shared("data/bulk/ALL_samples.tsv"))
    assert (patients.shape, patients.index[0]) == ((128, 21), "01005")
    assert patients["BT"].str.startswith("B").sum() == 95
    assert len(read_names(shared("data/networks/bsubtilis/tf_names.tsv"))) == 239
    conditions = shared("data/networks/bsubtilis/meta_data.tsv")
    assert read_sample_table(conditions, samples=["S0_1", "S6_1"], columns=["isTs"]).shape == (266, 1)
    assert read_number_table(shared("data/tables/tmem30a_mtch2_counts.csv")).sum() == 191


@pytest.mark.parametrize(
    "text",
    [
        "0.5,0\n0.25,0.25",
        "Joint\n0,5;0;\n0,25;0,25;\n",
        " 0.5   0\n0.25 0.25\n",
        ",u,v\nx,0.5,0\ny,0.25,0.25\n",
    ],
)
def test_read_number_table_reads_common_layouts(write_text, text):
    assert read_number_table(write_text(text)).tolist() == [[0.5, 0], [0.25, 0.25]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2\n3,\n", "Line 2, column 2"),
        ("1,,\n3,4,5\n6,7,8\n", "Line 1, column 2"),
        ("1\n3,4,5\n6,7,8\n", "Line 1"),
    ],
)
def test_read_number_table_locates_missing_value(write_text, text, message):
    with pytest.raises(InputError, match=message):
        read_number_table(write_text(text))
