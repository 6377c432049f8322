import warnings

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from mijax import InputError, as_matrix, read_matrix

COUNTS = np.array([[0, 1, 2, 9], [3, 0, 0, 8], [0, 0, 4, 7]])
LOGGED = np.log1p(COUNTS)
TOTALS = [12, 11, 11]


def make_anndata(values=COUNTS, names="ABCD", obs=None, layers=None, **var):
    with warnings.catch_warnings(action="ignore"):  # About repeated names.
        return anndata.AnnData(
            sparse.csr_matrix(values),
            pd.DataFrame(obs, list("xyz")),
            pd.DataFrame(var, list(names)),
            layers=layers,
        )


@pytest.fixture(params=["memory", "h5ad", "indexed h5ad", "zarr"])
def convert(request, tmp_path):
    def convert_stored(data, **options):
        if request.param == "memory":
            return as_matrix(data, **options)
        path = tmp_path / f"cells.{request.param[-4:]}"
        with warnings.catch_warnings(action="ignore"):
            write = data.write_zarr if request.param == "zarr" else data.write_h5ad
            write(path, **{"compat": "0.14"} if request.param == "indexed h5ad" else {})
        return read_matrix(path, **options)

    return convert_stored


def test_anndata_counts_come_from_layer_or_raw(convert):
    data = make_anndata(LOGGED, layers={"counts": sparse.csr_matrix(COUNTS)})
    data.raw = make_anndata(LOGGED)
    matrix = convert(data[:, [2, 0]].copy())
    np.testing.assert_array_equal(matrix.counts.toarray(), COUNTS[:, [2, 0]])
    np.testing.assert_array_equal(matrix.raw_values.toarray(), LOGGED[:, [2, 0]])
    assert matrix.total_counts is None
    data = make_anndata(LOGGED)
    data.raw = make_anndata()
    matrix = convert(data[:, [2, 0]].copy())
    np.testing.assert_array_equal(matrix.counts.toarray(), COUNTS[:, [2, 0]])
    assert (matrix.raw_values, matrix.total_counts.tolist()) == (None, TOTALS)


@pytest.mark.parametrize(
    ("obs", "var", "expected"),
    [
        (None, {}, TOTALS),
        ({"total_counts": TOTALS}, {}, TOTALS),
        ({"total_counts": [50, 60, 70]}, {}, None),
        (None, {"highly_variable": True}, None),
    ],
)
def test_anndata_totals_never_come_from_subset_of_genes(obs, var, expected):
    totals = as_matrix(make_anndata(LOGGED, obs=obs, layers={"counts": COUNTS}, **var)).total_counts
    assert expected == (None if totals is None else totals.tolist())


def test_anndata_explicit_layer_means_exactly_those_values(convert):
    matrix = convert(make_anndata(layers={"counts": COUNTS, "logged": LOGGED}), layer="logged")
    np.testing.assert_array_equal(matrix.values, LOGGED)
    assert matrix.counts is matrix.raw_values is None


def test_anndata_counts_layer_of_logged_values_is_ignored():
    assert as_matrix(make_anndata(LOGGED, layers={"counts": LOGGED})).counts is None


def test_anndata_antibodies_are_excluded(convert):
    types = ["Gene Expression"] * 3 + ["Antibody Capture"]
    matrix = convert(make_anndata(LOGGED, layers={"counts": COUNTS}, feature_types=types))
    assert (list(matrix.variables), matrix.total_counts.tolist()) == (list("ABC"), [3, 3, 4])
    assert matrix.counts.shape == (3, 3) and "Antibody Capture" in matrix.notes[0]


@pytest.mark.parametrize(
    ("var", "expected"),
    [({}, ["A", "B", "A-1", "C"]), ({"gene_ids": list("1234")}, ["A_1", "B", "A_3", "C"])],
)
def test_anndata_repeated_symbols_are_made_unique(var, expected):
    data = make_anndata(names="ABAC", **var)
    matrix = as_matrix(data)
    assert list(matrix.variables) == expected and expected[2] in matrix.notes[0]
    assert list(data.var_names) == list("ABAC")


def test_anndata_name_column_selects_symbols(convert):
    data = make_anndata(names=[f"ENSG{index}" for index in range(4)], feature_name=["A", "B", "A", None])
    assert "--name-column" in convert(data).notes[0]
    assert list(convert(data, name_column="feature_name").variables) == ["A_ENSG0", "B", "A_ENSG2", "ENSG3"]
    with pytest.raises(InputError, match="attributes are: 'feature_name'"):
        convert(data, name_column="symbol")


@pytest.mark.parametrize("group", ["var", "obs"])
def test_h5ad_without_encoding_attributes_matches_anndata(tmp_path, group):
    path = tmp_path / "cells.h5ad"
    make_anndata(symbol=list("EFGH")).write_h5ad(path)
    with h5py.File(path, "r+") as file:
        file[group].attrs.clear()
    with warnings.catch_warnings(action="ignore"):
        expected = anndata.read_h5ad(path)
    matrix = read_matrix(path)
    assert (list(matrix.variables), list(matrix.samples)) == (
        list(expected.var_names),
        list(expected.obs_names),
    )
    np.testing.assert_array_equal(matrix.values.toarray(), COUNTS)
    assert any("--name-column" in note for note in matrix.notes) == (group == "var")
    assert list(read_matrix(path, name_column="symbol").variables) == list("EFGH")


def test_h5ad_of_anndata_0_6_is_read(tmp_path):
    with h5py.File(tmp_path / "cells.h5ad", "w") as file:
        file["X"] = COUNTS
        for group, names in (("obs", "xyz"), ("var", "ABCD")):
            file[group] = np.array([(name,) for name in names], [("index", "S1")])
    assert list(read_matrix(tmp_path / "cells.h5ad").variables) == list("ABCD")


@pytest.mark.parametrize(
    ("genes", "cells"), [("genes", "cells"), ("GeneName", "Barcode"), ("rows", "columns")]
)
def test_loom_names_come_from_any_text_attribute(tmp_path, genes, cells):
    with h5py.File(tmp_path / "cells.loom", "w") as file:
        file["matrix"], file[f"row_attrs/{genes}"], file[f"col_attrs/{cells}"] = (
            COUNTS.T,
            list("ABCD"),
            list("xyz"),
        )
        file["row_attrs/Chromosome"], file["row_attrs/group/member"] = list("1112"), [1, 2]
    matrix = read_matrix(tmp_path / "cells.loom")
    assert (list(matrix.variables), list(matrix.samples)) == (list("ABCD"), list("xyz"))
