import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy import stats
from sklearn.metrics import mutual_info_score

import mijax
from mijax.engine import edge_store, screening
from mijax.scanning import results

COLUMNS = [
    "source",
    "target",
    "mi",
    "standard_error",
    "pvalue",
    "log10_pvalue",
    "qvalue",
    "spearman",
    "n",
    "pattern",
]


def make_correlated(sample_count, gene_count, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(sample_count, gene_count)) + rng.normal(size=(sample_count, 1)) * rng.uniform(
        0, 1.2, gene_count
    ) * (-1) ** np.arange(gene_count)
    return pd.DataFrame(values, columns=[f"g{gene}" for gene in range(gene_count)])


@pytest.fixture(scope="module")
def data():
    return make_correlated(100, 90)


@pytest.fixture(scope="module")
def all_edges(data):
    return mijax.scan(data, fdr=1).edges


def assert_same(left, right):
    pd.testing.assert_frame_equal(left.reset_index(drop=True), right.reset_index(drop=True), rtol=1e-9)


def assert_matches_direct_calculation(edges, data, bins):
    for edge in edges.itertuples():
        x, y = data[edge.source].to_numpy(), data[edge.target].to_numpy()
        both = ~(np.isnan(x) | np.isnan(y))
        a, b = (np.asarray(mijax.discretize(values, bins=bins))[both] for values in (x, y))
        assert edge.n == both.sum()
        assert edge.mi == pytest.approx(mutual_info_score(a, b), abs=1e-12)
        assert edge.spearman == pytest.approx(stats.spearmanr(x[both], y[both]).statistic, abs=1e-12)
        table = mijax.crosstab(a, b)
        assert edge.standard_error == pytest.approx(float(mijax.mi_interval(table).standard_error), rel=1e-5)
        log_pvalue = mijax.independence_test(table).log_pvalue
        assert edge.log10_pvalue * np.log(10) == pytest.approx(log_pvalue, abs=0.1, rel=0.01)


def test_scan_lists_each_pair_once_by_falling_mi_with_scipy_qvalues(all_edges):
    assert list(all_edges) == COLUMNS
    assert len(set(map(frozenset, zip(all_edges.source, all_edges.target, strict=True)))) == 90 * 89 // 2
    assert len(all_edges) == 90 * 89 // 2
    assert all_edges.mi.is_monotonic_decreasing
    np.testing.assert_allclose(all_edges.qvalue, stats.false_discovery_control(all_edges.pvalue), rtol=1e-12)
    np.testing.assert_allclose(10**all_edges.log10_pvalue, all_edges.pvalue, rtol=1e-12)


@pytest.mark.parametrize("kind", ["untied", "tied", "missing"])
def test_edges_match_a_direct_calculation(kind):
    data = make_correlated(150, 7)
    if kind == "tied":
        data = data.round()
    if kind == "missing":
        data = data.mask(np.random.default_rng(0).random(data.shape) < 0.1)
    edges = mijax.scan(data, test="g", fdr=1, bins=4, estimator="plugin").edges
    assert_matches_direct_calculation(edges, data, 4)


@pytest.mark.parametrize("fdr", [0.001, 0.05, 0.4])
def test_screened_scan_equals_exhaustive_scan(data, all_edges, fdr):
    assert_same(mijax.scan(data, fdr=fdr, tile_size=64).edges, all_edges[all_edges.qvalue <= fdr])


def test_screened_scan_equals_exhaustive_scan_with_ties_and_missing_values():
    data = make_correlated(100, 90, seed=1).round(1)
    data.iloc[:, ::9] = data.iloc[:, ::9].mask(np.random.default_rng(0).random((100, 10)) < 0.2)
    all_edges = mijax.scan(data, fdr=1).edges
    assert_same(mijax.scan(data, tile_size=64).edges, all_edges[all_edges.qvalue <= 0.05])


def test_scan_is_unchanged_by_merging_runs(data, all_edges, monkeypatch):
    monkeypatch.setattr(edge_store, "RUN_SIZE", 500)
    assert_same(mijax.scan(data, fdr=1).edges, all_edges)


def test_selection_options_keep_the_qvalues_and_are_counted(data, all_edges):
    passing = all_edges[all_edges.qvalue <= 0.05]
    assert_same(mijax.scan(data, correction="bonferroni").edges, all_edges[all_edges.pvalue <= 0.05 / 4005])
    assert_same(mijax.scan(data, min_mi=0.15).edges, passing[passing.mi >= 0.15])
    top = mijax.scan(data, top=7)
    assert_same(top.edges, passing.head(7))
    assert [top.summary[key] for key in ("pairs_tested", "significant", "edges")] == [4005, len(passing), 7]


def test_top_per_gene_keeps_the_best_of_either_gene(data, all_edges, monkeypatch):
    monkeypatch.setattr(edge_store, "RUN_SIZE", 300)
    passing = all_edges[all_edges.qvalue <= 0.05]
    best = {
        i for gene in data for i in passing.index[(passing.source == gene) | (passing.target == gene)][:2]
    }
    assert_same(mijax.scan(data, top_per_gene=2).edges, passing.loc[sorted(best)])


@pytest.mark.parametrize("tile_size", [None, 64])
def test_scan_makes_regulators_sources_and_tests_each_pair_once(data, all_edges, tile_size):
    result = mijax.scan(data, regulators=["g80", "g3", "absent"], fdr=1, tile_size=tile_size)
    assert len(result.edges) == result.summary["pairs_tested"] == 89 + 88
    assert set(result.edges.source) == {"g3", "g80"}
    assert "'absent'" in result.summary["notes"][0]
    expected = all_edges[all_edges.source.isin(["g3", "g80"]) | all_edges.target.isin(["g3", "g80"])]
    np.testing.assert_allclose(result.edges.mi, expected.mi, atol=1e-12)
    np.testing.assert_allclose(result.edges.qvalue, stats.false_discovery_control(result.edges.pvalue))


@pytest.mark.parametrize("tile_size", [None, 64])
def test_a_second_matrix_is_matched_by_name_and_may_hold_categories(data, tile_size):
    data = data.set_axis([f"s{sample}" for sample in range(100)])
    tissue = np.array(["liver", "brain", "skin"])[np.digitize(data.g5, [-0.5, 0.5])]
    traits = pd.DataFrame({"tissue": tissue, "g7": data.g7}).iloc[:4:-1]
    result = mijax.scan(data, against=traits, fdr=1, estimator="plugin", tile_size=tile_size)
    edges = result.edges.set_index(["source", "target"])
    assert len(edges) == 180
    assert list(edges.index[:2]) == [("g7", "g7"), ("g5", "tissue")]
    expected = mutual_info_score(mijax.discretize(data.g5[5:]), tissue[5:])
    assert edges.loc[("g5", "tissue"), ["mi", "n"]].tolist() == pytest.approx([expected, 95])
    assert np.isnan(edges.spearman["g5", "tissue"])
    assert "95 samples" in result.summary["notes"][0]


def test_sparse_stored_zeros_and_reordered_samples_give_the_same_edges():
    values = make_correlated(300, 12).to_numpy()
    values = np.where(abs(values) < 1, 0, values.round(1))
    stored_zeros = scipy.sparse.csr_array(values + 9)
    stored_zeros.data = values.ravel().copy()
    expected = mijax.scan(values, fdr=1, depth="none").edges
    for other in (
        scipy.sparse.csr_matrix(values),
        scipy.sparse.csc_array(values),
        stored_zeros,
        values[::-1],
    ):
        assert_same(mijax.scan(other, fdr=1, depth="none").edges, expected)


def test_identical_genes_over_70000_cells():
    gene = np.arange(70_000) % 2
    for tile_size in (None, 2):
        edge = mijax.scan(np.c_[gene, gene], test="g", estimator="plugin", tile_size=tile_size).edges.iloc[0]
        assert (edge.mi, edge.n, edge.spearman) == pytest.approx((np.log(2), 70_000, 1))
        assert -22_000 < edge.log10_pvalue < -20_000


def test_scan_excludes_and_counts_constant_genes(data):
    result = mijax.scan(data.iloc[:, :4].assign(flat=1.5, empty=np.nan), fdr=1)
    assert (result.summary["genes_left_out"], result.summary["pairs_tested"]) == (2, 6)
    assert not {"flat", "empty"} & {*result.edges.source, *result.edges.target}


def test_missing_values_elsewhere_do_not_change_a_pair():
    data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 1, 1], "z": [np.nan, 1, 0, 1]})
    assert mijax.pairwise(data, estimator="plugin").loc["x", "y"] == pytest.approx(0.2157615543388)


def test_nothing_significant_gives_an_empty_frame():
    edges = mijax.scan(np.random.default_rng(0).normal(size=(100, 5)), fdr=1e-6).edges
    assert edges.shape == (0, len(COLUMNS))


def test_a_ragged_last_tile_needs_no_compilation(data, caplog):
    mijax.scan(data, tile_size=64)
    with jax.log_compiles():
        mijax.scan(data.iloc[:, :-1], tile_size=64)
    assert "Compiling" not in caplog.text


def test_scan_spills_a_large_result_and_raises_for_an_oversized_one(data, monkeypatch):
    expected = mijax.scan(data).edges
    monkeypatch.setattr(results, "get_result_memory_limit", lambda: 50 * len(expected))
    assert_same(mijax.scan(data).edges, expected)  # Its numbers are mapped to temporary files.
    monkeypatch.setattr(results, "get_result_memory_limit", lambda: 10_000)
    with pytest.raises(mijax.InputError, match="min_mi, top or top_per_gene"):
        mijax.scan(data)
    assert len(mijax.scan(data, top=10).edges) == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fdr": 0}, "fdr must"),
        ({"bins": 1}, "from 2 to 64"),
        ({"test": "spearman"}, "adaptive, g, monotone"),
        ({"output": "edges.xyz"}, "parquet"),
        ({"top": 0}, "top must"),
        ({"estimator": "unknown"}, "Choose one of"),
        ({"regulators": ["TP53"]}, "named like 'g0'"),
        ({"regulators": ["s1", "s2"]}, "looks transposed"),
        ({"against": np.ones((3, 2))}, "3 samples and the data has 100"),
        ({"workers": 2, "scheduler": "x"}, "not both"),
    ],
)
def test_scan_raises_for_invalid_options(data, options, message):
    with pytest.raises(mijax.InputError, match=message):
        mijax.scan(data.set_axis([f"s{sample}" for sample in range(100)]), **options)


@pytest.mark.parametrize("kind", ["untied", "tied and missing"])
@pytest.mark.parametrize("genes", [6, 90])
def test_pairwise_matches_the_table_estimator(kind, genes):
    values = make_correlated(100, genes).to_numpy().copy()
    if kind != "untied":
        values[:, 1::2] = values[:, 1::2].round().clip(0)
        values[:, 3], values[:50, 2], values[50:, 4] = 1, np.nan, np.nan
    codes = np.asarray(mijax.discretize(values))
    tables = np.asarray(mijax.crosstab(codes[:, :, None], codes[:, None]))
    for estimator in ("zhang", "plugin"):
        square = mijax.pairwise(values, estimator=estimator)
        np.testing.assert_allclose(square, mijax.mutual_information(tables, estimator=estimator), atol=1e-6)
        np.testing.assert_array_equal(square, square.T)
    assert np.nanmin(square) >= 0


def test_pairwise_raises_for_an_oversized_matrix():
    with pytest.raises(mijax.InputError, match=r"use mijax\.scan"):
        mijax.pairwise(np.zeros((2, 1_000_000), np.float32))


def test_real_edges_match_a_direct_calculation(shared):
    directory = shared("data/networks/bsubtilis")
    result = mijax.scan(
        directory / "expression.tsv.gz", regulators=directory / "tf_names.tsv", test="g", estimator="plugin"
    )
    data = pd.read_csv(directory / "expression.tsv.gz", sep="\t", index_col=0).T.drop_duplicates()
    assert result.summary["pairs_tested"] == 239 * 4218 - 239 * 240 // 2
    assert_matches_direct_calculation(result.edges.sample(25, random_state=0), data, result.summary["bins"])


def test_row_numbers_in_another_order_are_matched_as_names():
    genes = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 4)))
    trait = (genes[2] ** 2).rename("trait").sample(frac=1, random_state=0)
    edges = mijax.scan(genes, against=trait, fdr=1e-6).edges
    assert edges[["source", "target"]].to_numpy().tolist() == [[2, "trait"]]


def test_a_column_of_identifiers_is_named_in_the_error():
    table = pd.DataFrame({"x": np.arange(100.0), "barcode": [f"cell {i}" for i in range(100)]})
    with pytest.raises(mijax.InputError, match="'barcode'"):
        mijax.scan(table)


@pytest.mark.parametrize(
    ("function_name", "value", "options"),
    [
        ("bound_bh_cutoff", -14.0, {}),
        ("bound_top_strength", 9.0, {"top": 30}),
        ("bound_significant_pvalue", -0.1, {"top_per_gene": 3}),
    ],
)
def test_scan_rescans_when_a_pilot_bound_is_wrong(data, monkeypatch, function_name, value, options):
    expected = mijax.scan(data, **options).edges
    monkeypatch.setattr(screening, "FULL_RATE_COUNT", 64)
    monkeypatch.setattr(screening, function_name, lambda *_: value)
    assert_same(mijax.scan(data, tile_size=64, **options).edges, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"top": 30},
        {"min_mi": 0.25},
        {"top_per_gene": 2, "min_mi": 0.15},
        {"top_per_gene": 3, "top": 40},
        {"top": 30, "correction": "bonferroni"},
    ],
    ids=str,
)
def test_cutting_before_scoring_keeps_the_edges_and_never_lowers_a_qvalue(
    data, monkeypatch, tmp_path, options
):
    expected = mijax.scan(data, **options)
    monkeypatch.setattr(screening, "FULL_RATE_COUNT", 128)
    result = mijax.scan(data, tile_size=64, **options)
    assert_same(result.edges.drop(columns="qvalue"), expected.edges.drop(columns="qvalue"))
    assert (result.edges.qvalue >= expected.edges.qvalue * (1 - 1e-12)).all()
    assert result.summary["significant_is_estimate"]
    assert not expected.summary["significant_is_estimate"]
    assert result.summary["significant"] == pytest.approx(expected.summary["significant"], rel=0.15)
    checkpointed = mijax.scan(data, tile_size=64, checkpoint=tmp_path, **options)
    pd.testing.assert_frame_equal(checkpointed.edges, result.edges, check_exact=True)


def test_scan_streams_its_edges_to_a_file(data, all_edges, monkeypatch, tmp_path):
    monkeypatch.setattr(edge_store, "RUN_SIZE", 500)
    result = mijax.scan(data, fdr=1, output=tmp_path / "edges.parquet")
    assert (result.edges, result.summary["edges"]) == (None, len(all_edges))
    assert_same(pd.read_parquet(tmp_path / "edges.parquet"), all_edges.astype({"pattern": "str"}))
    assert_same(
        mijax.scan(data, fdr=1, output=tmp_path / "edges.tsv", preview=700).edges, all_edges.head(700)
    )


def test_summary_says_when_no_pvalue_can_pass():
    values = np.random.default_rng(0).normal(size=(60, 50))
    assert "no p-value can pass" in mijax.scan(values[:6]).summary["notes"][-1]
    assert not mijax.scan(values, fdr=1e-4).summary["notes"]


@pytest.mark.parametrize("correction", ["bh", "bonferroni"])
def test_fdr_within_target_equals_one_scan_per_trait(data, correction):
    genes, traits = data.iloc[:, :80], data.iloc[:, 80:83]
    edges = mijax.scan(genes, against=traits, fdr_within="target", correction=correction).edges
    assert len(edges)
    for name, trait in traits.items():
        assert_same(
            edges[edges.target == name], mijax.scan(genes, against=trait, correction=correction).edges
        )


def test_scan_accepts_a_jax_array(data):
    values = data.to_numpy(np.float32)[:, :20]
    assert_same(mijax.scan(jax.numpy.asarray(values)).edges, mijax.scan(values).edges)
