import networkx
import numpy as np
import pandas as pd
import pytest

import mijax

GENES = ["A", "B<&>", "C", "D"]
EDGES = pd.DataFrame(
    {
        "source": pd.Categorical(["A", "A", "B<&>"], GENES),
        "target": pd.Categorical(["B<&>", "C", "C"], GENES),
        "score": [4.0, 2.0, 1.0],
        "mi": [0.5, 0.25, -0.01],
        "log10_pvalue": [-400.0, -2.0, 0.0],
        "spearman": [0.9, -0.5, np.nan],
        "subsample_count": [20, 9, 1],
    }
)
HEADERS = {
    "aracne3": "regulator.values target.values mi.values scc.values count.values log.p.values",
    "pyscenic": "TF target importance",
    "viper": "regulator target mor likelihood",
    "edges": " ".join(EDGES),
}


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("format", HEADERS)
def test_export_network_writes_header_of_format(tmp_path, format, rows):
    mijax.export_network(EDGES.head(rows), tmp_path / "network.tsv", format=format)
    header, *lines = (tmp_path / "network.tsv").read_text().splitlines()
    assert (header.split("\t"), len(lines)) == (
        HEADERS[format].split(),
        rows if format == "edges" else 2 * rows,
    )


def test_to_aracne3_gives_natural_logarithms_and_counts():
    table = mijax.to_aracne3(EDGES, directed=True)
    assert table.iloc[1].tolist() == ["A", "C", 0.25, -0.5, 9, pytest.approx(np.log(0.01))]
    assert table.iloc[2].tolist() == ["B<&>", "C", 0, 0, 1, 0]
    assert set(mijax.to_aracne3(EDGES.drop(columns="subsample_count"))["count.values"]) == {1}


def test_to_viper_scales_each_regulon():
    assert mijax.to_viper(EDGES, directed=True)["likelihood"].tolist() == [1, 0.5, 1]
    regulon = mijax.to_viper(EDGES).query("regulator == 'C'")
    assert regulon[["target", "mor", "likelihood"]].to_numpy().tolist() == [["A", -0.5, 1], ["B<&>", 0, 0.5]]


def test_to_pyscenic_weights_scan_by_mi():
    assert mijax.to_pyscenic(EDGES.drop(columns="score"), directed=True)["importance"].equals(EDGES["mi"])


@pytest.mark.parametrize("directed", [False, True])
def test_graphml_networkx_and_sparse_exports_agree(tmp_path, directed):
    upper = np.array([[0, 4, 2], [0, 0, 1], [0, 0, 0]])
    expected = upper if directed else upper + upper.T
    mijax.export_network(EDGES, tmp_path / "network.graphml", directed=directed)
    saved = networkx.read_graphml(tmp_path / "network.graphml")
    for graph in (saved, mijax.to_networkx(EDGES, directed=directed)):
        np.testing.assert_array_equal(networkx.to_numpy_array(graph, GENES[:3]), expected)
    assert saved["A"]["C"]["spearman"] == -0.5 and "spearman" not in saved["B<&>"]["C"]
    np.testing.assert_array_equal(
        mijax.to_sparse(EDGES, GENES, directed=directed).toarray(), np.pad(expected, (0, 1))
    )


def test_to_sparse_does_not_sum_reciprocal_edges():
    both = pd.DataFrame({"source": [0, 1], "target": [1, 0], "score": [2.0, 1.0]})
    assert mijax.to_sparse(both, range(2)).toarray().tolist() == [[0, 2], [2, 0]]


def test_exports_reject_invalid_arguments(tmp_path):
    with pytest.raises(mijax.InputError, match="lacks 'C'"):
        mijax.to_sparse(EDGES, GENES[:2])
    with pytest.raises(mijax.InputError, match="lack the columns 'spearman'"):
        mijax.export_network(EDGES.drop(columns="spearman"), tmp_path / "a.tsv", format="viper")
    with pytest.raises(mijax.InputError, match="graphml"):
        mijax.export_network(EDGES, tmp_path / "a.tsv", format="graphml")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("convert", [mijax.to_aracne3, mijax.to_pyscenic, mijax.to_viper, mijax.to_decoupler])
def test_exports_take_direction_from_attrs(convert):
    edges = EDGES.copy()
    edges.attrs["directed"] = True
    assert "C" not in set(convert(edges.head(2)).iloc[:, 0])
    assert "C" in set(convert(edges, directed=False).iloc[:, 0])


def test_aracne2regulon_export_has_three_columns_and_no_header(tmp_path):
    mijax.export_network(EDGES, tmp_path / "network.txt", format="aracne2regulon", directed=True)
    assert (tmp_path / "network.txt").read_text() == "A\tB<&>\t0.5\nA\tC\t0.25\n"


def test_pyscenic_export_restores_names_of_input():
    edges = pd.DataFrame({"source": ["A_1", "A_1", "A_2"], "target": ["A_2", "B", "B"], "score": [3.0, 2, 1]})
    edges.attrs = {"directed": True, "original_names": {"A_1": "A", "A_2": "A"}}
    assert mijax.to_pyscenic(edges).to_numpy().tolist() == [["A", "B", 2]]


def test_to_decoupler_gives_signed_bounded_regulons():
    regulons = mijax.to_decoupler(EDGES, directed=True)
    assert regulons.to_numpy().tolist() == [["A", "B<&>", 1], ["A", "C", -0.5]]
    pd.testing.assert_frame_equal(mijax.to_decoupler(regulons), regulons)
    assert mijax.to_decoupler(EDGES[::-1], max_targets=1)["target"].tolist() == ["B<&>", "A", "A"]


def test_exports_reject_edges_of_several_groups():
    with pytest.raises(mijax.InputError, match="several groups"):
        mijax.to_pyscenic(EDGES.assign(group=["a", "a", "b"]))
