import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy import stats

import mijax


def make_groups(sample_count=300, gene_count=12):
    """Genes g0 to g9 form five pairs: a gain, a loss, a flip, a change of shape, and no change."""
    rng = np.random.default_rng(0)
    values, is_treated = rng.normal(size=(sample_count, gene_count)), np.arange(sample_count) % 3 == 0
    effects = [is_treated, ~is_treated, 1 - 2 * is_treated, is_treated * values[:, 6], 1]
    for index, effect in enumerate(effects):
        values[:, 2 * index + 1] += 2 * effect * values[:, 2 * index]
    values[is_treated] = values[is_treated] * rng.uniform(0.5, 3, gene_count) + rng.normal(0, 2, gene_count)
    data = pd.DataFrame(values).add_prefix("g").rename(index="s{}".format)
    return data, pd.Series(np.where(is_treated, "treated", "control"), data.index, name="arm")


def get_changes(edges):
    return dict(zip(edges.source + edges.target, edges.change, strict=True))


@pytest.mark.parametrize("missing_share", [0, 0.3])
def test_compare_classifies_planted_changes(missing_share):
    data, arm = make_groups(600)
    data = data.mask(
        (np.random.default_rng(1).random(data.shape) < missing_share) & (arm == "treated").to_numpy()[:, None]
    )
    result = mijax.compare(data, by=arm[::-1], fdr=0.001)
    assert get_changes(result.edges) == {"g0g1": "gain", "g2g3": "loss", "g4g5": "flip", "g6g7": "gain"}
    assert result.edges.pvalue.is_monotonic_increasing
    assert (result.summary["by"], result.summary["groups"]) == ("arm", {"control": 400, "treated": 200})
    assert get_changes(mijax.compare(data, by=arm, groups=["treated", "control"]).edges)["g0g1"] == "loss"


def test_compare_reports_each_groups_own_mi_and_spearman():
    data, arm = make_groups()
    edges = mijax.compare(data, by=arm, fdr=1, bins=4).edges
    assert " ".join(edges) == (
        "source target pvalue log10_pvalue qvalue change mi_control mi_treated "
        "spearman_control spearman_treated"
    )
    for name, group in data.groupby(arm):
        for column, square in (("mi", mijax.pairwise(group, bins=4)), ("spearman", group.corr("spearman"))):
            expected = [square.loc[pair] for pair in zip(edges.source, edges.target, strict=True)]
            np.testing.assert_allclose(edges[f"{column}_{name}"], expected, atol=1e-6)


def test_compare_pvalue_matches_a_permutation_of_the_products():
    data, arm = make_groups()
    data["g11"] += 0.8 * data["g10"] * (arm == "control")
    edge = mijax.compare(data[["g10", "g11"]], by=arm, fdr=1).edges.iloc[0]
    products = [stats.zscore(group[["g10", "g11"]].rank()).prod(1) for _, group in data.groupby(arm)]
    expected = stats.ttest_ind(*products, method=stats.PermutationMethod(100_000, rng=0)).pvalue / 0.9
    assert 1e-3 < expected < 0.2
    assert edge.pvalue == pytest.approx(expected, rel=0.2)  # Three standard errors of the permutation test.


def test_compare_holds_its_size_when_groups_differ_in_means_and_depth():
    rng, groups = np.random.default_rng(0), (np.arange(600) < 150).astype(int)
    means = rng.lognormal(groups, 0.3 + 0.3 * groups)[:, None] * rng.lognormal(-0.5, 1.3, (2, 120))[groups]
    counts = rng.poisson(means)
    edges = mijax.compare(counts, by=groups, fdr=1).edges
    assert 0.3 < np.mean(edges.pvalue <= 0.05) / 0.05 < 1.25
    assert edges.qvalue.min() > 0.05
    sparse_edges = mijax.compare(scipy.sparse.csr_array(counts), by=groups, fdr=1).edges
    np.testing.assert_allclose(sparse_edges.pvalue, edges.pvalue, rtol=1e-5)


def test_compare_screens_three_groups_with_missing_values_and_resumes(tmp_path):
    data, arm = make_groups(gene_count=40)
    data.iloc[::7, ::2] = np.nan
    arm = arm.where((arm == "treated") | (np.arange(300) < 150), "other")
    exhaustive = mijax.compare(data, by=arm, fdr=1).edges.query("qvalue <= 0.5")
    assert {"g0g1", "g2g3", "g4g5"} <= set(get_changes(exhaustive))
    for resumed_count in (0, 3):
        result = mijax.compare(data, by=arm, fdr=0.5, checkpoint=tmp_path)
        pd.testing.assert_frame_equal(result.edges, exhaustive)
        assert result.summary["tiles_resumed"] == resumed_count
    with pytest.raises(mijax.InputError, match="other data or settings"):
        mijax.compare(data, by=np.roll(arm, 1), fdr=0.5, checkpoint=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "tissue"}, "'tissue'"),
        ({"by": np.arange(300) < 3}, r"too few: 'True \(3\)'"),
        ({"by": np.zeros(300, int)}, "at least two groups"),
        ({"by": np.arange(300) % 2, "groups": [0, 2]}, "distinct labels"),
        ({"by": np.arange(300) % 2, "key_added": "mi"}, "AnnData"),
    ],
)
def test_compare_raises_for_invalid_groups(options, message):
    with pytest.raises(mijax.InputError, match=message):
        mijax.compare(make_groups()[0], **options)


def test_groupby_equals_one_scan_per_group(tmp_path):
    data, arm = make_groups()
    age = np.random.default_rng(1).normal(size=300)
    result = mijax.scan(data, groupby=arm, covariates=age, top=3)
    for name, group in data.groupby(arm):
        expected = mijax.scan(group, covariates=age[arm == name], top=3).edges
        actual = result.edges[result.edges.group == name].drop(columns="group").reset_index(drop=True)
        pd.testing.assert_frame_equal(actual, expected)
    assert (result.summary["edges"], result.summary["pairs_tested"]) == (6, 132)
    mijax.scan(data, groupby=arm, covariates=age, top=3, output=tmp_path / "edges.parquet")
    written = pd.read_parquet(tmp_path / "edges.parquet")
    pd.testing.assert_frame_equal(written.astype(result.edges.dtypes), result.edges)


def test_key_added_survives_write_h5ad(tmp_path):
    anndata = pytest.importorskip("anndata")
    data, arm = make_groups()
    adata = anndata.AnnData(data, obs=arm.replace("treated", "a/b").to_frame().assign(dose=data.g10))
    edges = mijax.scan(adata, key_added="mi").edges
    grouped = mijax.scan(adata, groupby="arm", key_added="within").edges
    changes = mijax.compare(adata, by="arm", key_added="changes").edges
    traits = mijax.scan(adata, against=["dose", "arm"], key_added="traits").edges
    assert traits.loc[0, ["source", "target"]].tolist() == ["g10", "dose"]
    assert "traits" not in adata.varp
    adata.write_h5ad(tmp_path / "data.h5ad")
    stored = anndata.read_h5ad(tmp_path / "data.h5ad")
    pd.testing.assert_frame_equal(stored.uns["mi"]["edges"].astype(edges.dtypes), edges)
    assert stored.uns["within"]["summary"]["edges"] == len(grouped)
    for key, part, weights in (
        ("mi", edges, edges.mi),
        ("within_a%2Fb", grouped[grouped.group == "a/b"], grouped.mi[grouped.group == "a/b"]),
        ("changes", changes, -changes.log10_pvalue),
    ):
        square = pd.DataFrame(stored.varp[key].toarray(), data.columns, data.columns)
        assert np.array_equal(square, square.T)
        assert np.count_nonzero(square) == 2 * len(part)
        assert [square.loc[pair] for pair in zip(part.source, part.target, strict=True)] == weights.tolist()


def test_compare_keeps_a_covariate_that_has_the_name_of_its_groups():
    rng, is_treated = np.random.default_rng(0), np.arange(120) >= 60
    values, age = rng.normal(size=(120, 6)), rng.normal(size=120)
    values[is_treated, :2] += 3 * age[is_treated, None]
    assert mijax.compare(values[:, :2], by=is_treated, fdr=1).edges.pvalue[0] < 1e-4
    assert mijax.compare(values[:, :2], by=is_treated, covariates=age, fdr=1).edges.pvalue[0] > 0.01


def test_compare_checkpoint_distinguishes_groups_that_a_covariate_nests_in(tmp_path):
    values, patients = np.random.default_rng(0).normal(size=(120, 4)), np.arange(120) // 10
    options = {"covariates": patients.astype(str), "checkpoint": tmp_path}
    mijax.compare(values, by=patients % 2, **options)
    for change in ({"by": patients < 6}, {"by": patients % 2 * 1.0, "groups": [1, 0]}):
        with pytest.raises(mijax.InputError, match="other data or settings"):
            mijax.compare(values, **change, **options)


def draw_counts_with_abundant_genes():
    """Return independent counts and two groups. Genes 0 to 2 are abundant only in the second group."""
    rng, groups = np.random.default_rng(0), np.arange(1000) % 2
    means = np.tile(rng.lognormal(-0.5, 1, 40), (1000, 1))
    means[groups == 1, :3] = 150
    return rng.poisson(rng.lognormal(groups, 0.5)[:, None] * means * rng.gamma(50, 0.02, means.shape)), groups


@pytest.mark.parametrize("source", ["given", "recorded", "auto"])
def test_compare_does_not_report_genes_that_dominate_one_groups_total(source):
    counts, groups = draw_counts_with_abundant_genes()
    options = {"depth": counts.sum(1)} if source == "given" else {}
    if source == "recorded":
        obs = pd.DataFrame({"total_counts": counts.sum(1)}).rename(str)
        counts = pytest.importorskip("anndata").AnnData(counts[:, :20], obs)
    assert mijax.compare(counts, by=groups, fdr=1, **options).edges.qvalue.min() > 0.05


def test_compare_with_totals_finds_a_change_and_screens_like_the_exhaustive_scan():
    counts, groups = draw_counts_with_abundant_genes()
    rng = np.random.default_rng(1)
    counts[groups == 0, 5:7] += rng.poisson(4, (500, 1))
    options = {"by": groups, "depth": counts.sum(1)}
    edges = mijax.compare(counts, **options).edges
    assert sorted(edges.loc[0, ["source", "target"]]) == [5, 6]
    pd.testing.assert_frame_equal(
        edges, mijax.compare(counts, fdr=1, **options).edges.query("qvalue <= 0.05")
    )


@pytest.mark.parametrize("distinct_count", [0, 1, 5])
def test_compare_checks_group_sizes_after_removing_duplicates(distinct_count):
    values = np.random.default_rng(0).normal(size=(60, 6))
    values[40 + distinct_count :] = values[: 20 - distinct_count]
    with pytest.raises(mijax.InputError, match=rf"removal of duplicates.*True \({distinct_count}\)"):
        mijax.compare(values, by=np.arange(60) >= 40)


@pytest.mark.parametrize(("skipped", "scanned"), [("control", "treated"), ("treated", "control")])
@pytest.mark.parametrize("option", ["regulators", "against"])
def test_groupby_skips_a_group_without_pairs(option, skipped, scanned):
    data, arm = make_groups()
    data.loc[arm == skipped, "g8"] = 0
    options = {"regulators": ["g8"]} if option == "regulators" else {"against": data.pop("g8").to_frame()}
    result = mijax.scan(data, groupby=arm, fdr=0.001, **options)
    assert result.edges.group.tolist() == [scanned]
    assert list(result.summary["groups"]) == [scanned]
    assert result.summary["notes"][0].startswith(f"Skipped the group {skipped!r}")


def test_groupby_raises_if_no_group_has_a_pair():
    data, arm = make_groups()
    with pytest.raises(mijax.InputError, match="No group has a pair to test"):
        mijax.scan(data.assign(g8=0.0), groupby=arm, regulators=["g8"])
