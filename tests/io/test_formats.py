import gzip
import sys

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
from scipy import sparse

from mijax import InputError, as_matrix, read_matrix

COUNTS = np.array([[0, 1, 2, 9], [3, 0, 0, 8], [0, 0, 4, 7]])


@pytest.mark.parametrize(
    ("name", "genes", "samples"),
    [
        ("networks/bsubtilis/expression.tsv.gz", 4218, 266),
        ("networks/bsubtilis/gold_standard.tsv.gz", 4891, 239),
        ("bulk/ALL_expression.tsv.gz", 12_625, 128),
        ("single_cell/pbmc4k_half.h5ad", 33_694, 2170),
        ("formats/GSE42872_series_matrix.txt.gz", 33_297, 6),
        ("formats/Leukemia_hgu95av2.gct.gz", 12_564, 48),
        ("formats/test_p100.gct", 96, 96),
        ("formats/WT__1_S1_feature.out", 198, 1),
        ("formats/all_features.out", 198, 6),
        ("formats/pbmc_raw.txt", 230, 80),
        ("formats/expr_mat.loom", 8146, 100),
    ],
)
def test_read_matrix_gives_documented_shape_of_real_files(shared, name, genes, samples):
    assert read_matrix(shared(f"data/{name}")).values.shape == (samples, genes)


def test_read_matrix_matches_pandas_on_table_from_r(shared):
    path = shared("data/bulk/ALL_expression.tsv.gz")
    matrix, frame = read_matrix(path), pd.read_csv(path, sep="\t")
    np.testing.assert_array_equal(matrix.values.T, frame)
    assert (list(matrix.variables), matrix.samples[0]) == (list(frame.index), "01005")


def test_read_matrix_detects_genes_in_columns_of_dream4(shared):
    path = shared("data/networks/dream4/insilico_size100_1_multifactorial.tsv.gz")
    with pytest.raises(InputError, match="looks transposed"):
        read_matrix(path)
    matrix = read_matrix(path, genes_in="columns")
    assert (matrix.values.shape, matrix.variables[0], matrix.values[0, 0]) == ((100, 100), "G1", 0.2608087)


def test_read_matrix_reads_annotations_of_real_geo_and_gct(shared):
    geo = read_matrix(shared("data/formats/GSE42872_series_matrix.txt.gz"))
    assert (geo.variables[0], geo.annotations.loc["GSM1052615", "cell line"]) == ("7892501", "A375")
    gct = read_matrix(shared("data/formats/test_p100.gct"))
    assert (gct.annotations.shape, np.isnan(gct.values).sum()) == ((96, 19), 1)


def test_read_matrix_agrees_on_10x_directory_and_h5(shared):
    directory = shared("data/single_cell/10x_v3_chr21/filtered_feature_bc_matrix")
    first, second = read_matrix(directory), read_matrix(directory.with_suffix(".h5"))
    assert (first.values.shape, first.values.nnz) == ((1107, 507), 23_866)
    assert (first.values != second.values).nnz == 0
    assert first.variables.equals(second.variables) and first.samples.equals(second.samples)


GCT = "#1.3\n2\t2\t1\t1\nid\tentrez\tx\ty\nbatch\tna\tb1\tb2\nA\t7157\t1\t2\nB\t4609\t3\t\n"
GEO = (
    '!Series_title\t"A, B"\n!Sample_characteristics_ch1\t"batch: b1"\t"batch: b2"\n'
    '!series_matrix_table_begin\n"ID_REF"\t"x"\t"y"\n"A"\t1\t2\n"B"\t3\tnull\n!series_matrix_table_end\n'
)


@pytest.mark.parametrize("text", [GCT, GEO, GCT.replace("\t", ","), GEO.replace("\n", "\t\r\n")])
def test_read_matrix_reads_gct_and_series_matrix(tmp_path, text):
    path = tmp_path / "data.txt"
    path.write_bytes(text.encode())
    matrix = read_matrix(path)
    np.testing.assert_array_equal(matrix.values, [[1, 3], [2, np.nan]])
    assert matrix.annotations["batch"].to_dict() == {"x": "b1", "y": "b2"}
    with pytest.raises(InputError, match="always have genes in rows"):
        read_matrix(path, genes_in="columns")
    path.write_text("\n".join(text.splitlines()[:-1]))
    with pytest.raises(InputError, match=r"truncated|table_end is missing"):
        read_matrix(path)


def test_read_matrix_renames_10x_duplicates_and_excludes_antibodies(tmp_path):
    scipy.io.mmwrite(tmp_path / "GSM1_matrix.mtx", sparse.coo_array(COUNTS.T))
    features = (
        "E1\tA\tGene Expression\nE2\tNA\tGene Expression\nE3\tA\tGene Expression\nP1\tCD3\tAntibody Capture\n"
    )
    (tmp_path / "GSM1_features.tsv.gz").write_bytes(gzip.compress(features.encode()))
    with pytest.raises(InputError, match=r"GSM1_barcodes\.tsv\.gz is missing"):
        read_matrix(tmp_path)
    (tmp_path / "GSM1_barcodes.tsv").write_text("x\ny\nz\n")
    matrix = read_matrix(tmp_path)
    assert list(matrix.variables) == ["A_E1", "NA", "A_E3"]
    np.testing.assert_array_equal(matrix.values.toarray(), COUNTS[:, :3])
    assert "Antibody Capture" in matrix.notes[0] and "A_E1" in matrix.notes[1]


def test_read_matrix_reads_cell_ranger_2(tmp_path):
    counts = sparse.csc_array(COUNTS.T)
    parts = {"data": counts.data, "indices": counts.indices, "indptr": counts.indptr, "shape": counts.shape}
    names = {"genes": list("1234"), "gene_names": list("ABCD"), "barcodes": list("xyz")}
    with h5py.File(tmp_path / "v2.h5", "w") as file:
        file.create_group("GRCh38").update(
            parts | {name: np.array(text, "S") for name, text in names.items()}
        )
    matrix = read_matrix(tmp_path / "v2.h5")
    np.testing.assert_array_equal(matrix.values.toarray(), COUNTS)
    assert (list(matrix.variables), list(matrix.samples)) == (list("ABCD"), list("xyz"))


def test_read_matrix_reads_loom_layers(tmp_path):
    with h5py.File(tmp_path / "cells.loom", "w") as file:
        file["matrix"], file["layers/counts"] = np.log1p(COUNTS.T), COUNTS.T
        file["row_attrs/Gene"], file["col_attrs/CellID"] = np.array(list("ABCD"), "S"), list("xyz")
        file["col_attrs/cluster"], file["col_attrs/tsne"] = [1, 1, 2], np.zeros((3, 2))
    matrix = read_matrix(tmp_path / "cells.loom")
    assert (matrix.total_counts.tolist(), list(matrix.annotations)) == ([12, 11, 11], ["cluster"])
    np.testing.assert_array_equal(
        read_matrix(tmp_path / "cells.loom", layer="counts").values.toarray(), COUNTS
    )


def test_as_matrix_reads_anndata_in_memory_on_disk_and_backed(tmp_path):
    cells = anndata.AnnData(
        sparse.csr_matrix(np.log1p(COUNTS, dtype=np.float32)),
        obs=pd.DataFrame({"batch": ["p", "p", "q"]}, index=list("xyz")),
        var=pd.DataFrame(index=list("ABCD")),
        layers={"counts": sparse.csr_matrix(COUNTS)},
    )
    cells.raw = cells.copy()
    cells = cells[:, :3].copy()
    cells.write_h5ad(tmp_path / "cells.h5ad")
    for data in (cells, tmp_path / "cells.h5ad", anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")):
        matrix = as_matrix(data)
        assert (matrix.values.format, matrix.values.dtype) == ("csc", np.float32)
        assert (matrix.total_counts, matrix.annotations.loc["z", "batch"]) == (None, "q")
        np.testing.assert_array_equal(matrix.counts.toarray(), COUNTS[:, :3])
        np.testing.assert_allclose(matrix.raw_values.toarray(), np.log1p(COUNTS[:, :3]), rtol=1e-6)
        np.testing.assert_array_equal(as_matrix(data, layer="counts").values.toarray(), COUNTS[:, :3])
        assert list(as_matrix(data, layer="raw").variables) == list("ABCD")
        with pytest.raises(InputError, match="layers are: 'counts'"):
            as_matrix(data, layer="spliced")


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("a.xlsx", "openpyxl", "excel"), ("a.loom", "h5py", "single-cell")]
)
def test_read_matrix_names_missing_extra(tmp_path, monkeypatch, name, module, extra):
    (tmp_path / name).touch()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install .*\[{extra}\]"):
        read_matrix(tmp_path / name)


@pytest.mark.parametrize("suffix", ["h5ad", "h5", "loom", "xlsx", "parquet", "tsv.gz", "rds", "xls"])
def test_read_matrix_rejects_content_that_contradicts_suffix(tmp_path, suffix):
    path = tmp_path / f"data.{suffix}"
    with pytest.raises(InputError, match="no such file"):
        read_matrix(path)
    path.write_text("<html>Not found</html>")
    with pytest.raises(InputError, match=rf"data\.{suffix}: .*(damaged|cannot be read)"):
        read_matrix(path)
