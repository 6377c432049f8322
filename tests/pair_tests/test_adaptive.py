import dataclasses
import itertools

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy import stats

import mijax
from mijax.engine import operands
from mijax.nulls.correlation import ScoreShape, compute_correlation_log_pvalue, compute_shape_moments
from mijax.pair_tests.registry import PAIR_TESTS
from mijax.scanning.inputs import prepare_scan_inputs

KINDS = ["continuous", "rounded", "counts", "genotypes", "missing"]


def make_genes(kind, sample_count, gene_count, loading=0.0):
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(sample_count, 1)) ** rng.integers(1, 3, gene_count)
    values = rng.normal(size=(sample_count, gene_count)) + loading * factor * rng.normal(size=gene_count)
    if kind == "counts":
        return stats.poisson.ppf(stats.norm.cdf(values.clip(-5, 5)), rng.uniform(0.1, 2, gene_count))
    if kind == "genotypes":
        return np.digitize(values + rng.uniform(-0.5, 0.5, gene_count), [1, 2])
    if kind == "missing":  # Some samples lack many genes, and some genes none.
        is_missing = rng.random(values.shape) < rng.uniform(0, 0.4, (sample_count, 1))
        return np.where(is_missing & (np.arange(gene_count) % 4 > 0), np.nan, values.round(2))
    return values.round() if kind == "rounded" else values


def standardize(values):
    scores = stats.zscore(stats.rankdata(values)) / np.sqrt(len(values))
    return scores, ScoreShape((scores**3).sum(), (scores**4).sum(), np.diff(np.unique(scores)).max())


def test_shape_moments_match_all_permutations():
    (a, a_shape), (b, b_shape) = standardize([0, 0, 0, 1, 2, 2, 5]), standardize([0, 0, 0, 0, 0, 1, 2])
    correlations = np.array(list(itertools.permutations(a))) @ b
    expected = stats.skew(correlations), stats.kurtosis(correlations)
    assert compute_shape_moments(7, a_shape, b_shape) == pytest.approx(expected, rel=1e-12)


def test_monotone_pvalues_match_all_permutations_of_nine_ranks():
    scores, shape = standardize(np.arange(9))
    correlations = abs(np.array(list(itertools.permutations(scores))) @ scores).round(9)
    values, counts = np.unique(correlations, return_counts=True)
    exact = counts[::-1].cumsum()[::-1] / len(correlations)
    ratios = np.exp(compute_correlation_log_pvalue(values, np.array(9.0), shape, shape)) / exact
    assert ratios.min() > 0.8
    assert ratios[exact > 1e-2].max() < 1.25


@pytest.mark.parametrize(
    ("n", "first", "second"), [(20, 10, 10), (100, 3, 50), (500, 15, 15), (20_000, 10, 10)]
)
def test_monotone_pvalues_of_binary_genes_are_not_below_the_hypergeometric_tail(n, first, second):
    shapes = [standardize(np.arange(n) < count)[1] for count in (first, second)]
    overlaps = np.arange(first * second // n + 1, first + 1)
    correlations = (n * overlaps - first * second) / np.sqrt(
        first * second * (n - first) * (n - second) * 1.0
    )
    exact = stats.hypergeom.sf(overlaps - 1, n, first, second)
    pvalues = np.exp(compute_correlation_log_pvalue(correlations, np.array(n * 1.0), *shapes))
    assert (pvalues >= 0.8 * np.minimum(2 * exact, 1))[exact > 1e-12].all()


@pytest.mark.parametrize("kind", KINDS)
def test_adaptive_test_holds_its_size_on_independent_genes(kind):
    problem = prepare_scan_inputs(make_genes(kind, 40, 200), depth="none").problem
    pvalues = np.exp(problem.scorer.score_pairs(*problem.pairs.get_indices())["log_pvalue"])
    for level in (0.05, 0.01):
        assert 0.05 < np.mean(pvalues <= level) / level < 1.25


def test_adaptive_pvalue_is_the_weighted_minimum_of_independently_computed_terms():
    values = make_genes("continuous", 400, 12, loading=0.3)
    values[:, 0] = np.sin(5 * np.pi * stats.rankdata(values[:, 1]) / 400) + values[:, 0] / 2
    adaptive, g = (mijax.scan(values, test=test, fdr=1, depth="none").edges for test in ("adaptive", "g"))
    ranks = stats.zscore(stats.rankdata(values, axis=0))
    x, y = ranks[:, adaptive.source], ranks[:, adaptive.target]
    quadratic = 2 * np.minimum(stats.pearsonr(x**2, y).pvalue, stats.pearsonr(x, y**2).pvalue)
    terms = np.log([stats.pearsonr(x, y).pvalue / 0.8, quadratic / 0.1, g.pvalue / 0.1])
    np.testing.assert_allclose(np.log(adaptive.pvalue), terms.min(0).clip(max=0), rtol=0.03, atol=0.01)
    assert set(adaptive.pattern) == {"monotone", "quadratic", "other"}
    is_clear = np.diff(np.sort(terms, axis=0)[:2], axis=0)[0] > 0.2
    assert np.array_equal(adaptive.pattern.cat.codes[is_clear], terms.argmin(0)[is_clear])
    assert set(g.pattern) == {"other"}


@pytest.mark.parametrize(
    ("kind", "sample_count", "test"),
    [
        *((kind, 60, "adaptive") for kind in KINDS),
        ("genotypes", 600, "adaptive"),
        ("counts", 60, "g"),
        ("continuous", 40_000, "monotone"),
    ],
)
def test_screen_bounds_the_exact_scores_which_jax_and_numpy_agree_on(kind, sample_count, test):
    values = make_genes(kind, sample_count, 64 if sample_count < 1000 else 8, loading=0.7)
    inputs = prepare_scan_inputs(values, test=test, depth="none")
    pairs, genes = inputs.problem.pairs.get_indices(), np.arange(inputs.problem.pairs.gene_count)
    scores = inputs.problem.scorer.score_pairs(*pairs)
    compiled = PAIR_TESTS[test].build_scorer(dataclasses.replace(inputs.data, is_small=False))
    with jax.enable_x64(True):
        neg_log_pvalue, mi = map(np.asarray, compiled.screen_block(genes, genes, True))
    assert (neg_log_pvalue[pairs] >= -scores["log_pvalue"]).all()
    assert (mi[pairs] >= scores["mi"]).all()
    for name, column in compiled.score_pairs(*pairs).items():
        np.testing.assert_allclose(column, scores[name], rtol=1e-9, atol=1e-11)


def test_discrete_genes_get_the_same_scores_from_tables_as_from_ranks():
    values = make_genes("genotypes", 600, 10, loading=0.5)
    from_tables, from_ranks = (mijax.scan(each, fdr=1, depth="none").edges for each in (values, values / 3))
    pd.testing.assert_frame_equal(from_tables, from_ranks, rtol=1e-9)


def test_scan_is_unchanged_when_operands_do_not_fit_the_device(monkeypatch):
    values = scipy.sparse.csc_array(make_genes("counts", 60, 210, loading=0.7))
    monkeypatch.setattr("mijax.scanning.inputs._MAX_SMALL_PAIRS", 0)
    expected = mijax.scan(values, depth="none").edges
    monkeypatch.setattr(operands, "get_device_memory", lambda: 20_000)
    monkeypatch.setattr(operands, "_TRANSIENT_BYTES", 50_000)
    pd.testing.assert_frame_equal(mijax.scan(values, depth="none").edges, expected, check_exact=True)


@pytest.mark.parametrize("test", ["adaptive", "monotone"])
def test_unordered_categories_use_the_g_test_alone(test):
    values = make_genes("continuous", 90, 3)
    traits = pd.DataFrame({"tissue": np.array(["b", "a", "c"])[np.digitize(values[:, 0], [-0.5, 0.5])]})
    edges, expected = (mijax.scan(values, against=traits, fdr=1, test=each).edges for each in (test, "g"))
    pd.testing.assert_frame_equal(edges, expected)


@pytest.mark.parametrize(("sample_count", "weight"), [(39, 0.88), (40, 0.8)])
def test_adaptive_monotone_weight_depends_on_the_sample_count(sample_count, weight):
    values = make_genes("continuous", sample_count, 12, loading=0.8)
    adaptive, monotone = (
        mijax.scan(values, test=test, fdr=1, depth="none").edges for test in ("adaptive", "monotone")
    )
    edges = adaptive.merge(monotone, on=["source", "target"]).query("pattern_x == 'monotone' & pvalue_x < 1")
    assert len(edges) > 10
    np.testing.assert_allclose(edges.pvalue_y / edges.pvalue_x, weight, rtol=1e-5)


def test_scan_finds_every_planted_relation_of_the_demo():
    data, planted = mijax.planted_network(genes=200)
    found = planted.merge(mijax.scan(data).edges, how="left")
    assert found.mi.notna().all()
    assert found.pattern.nunique() == 3


def test_scan_finds_nearly_as_many_real_pairs_as_spearman(shared):
    values = mijax.read_matrix(shared("data/bulk/ALL_expression.tsv.gz")).values[:64, ::64]
    pvalues = stats.spearmanr(values).pvalue[np.triu_indices(values.shape[1], 1)]
    assert len(mijax.scan(values).edges) > 0.85 * (stats.false_discovery_control(pvalues) <= 0.05).sum()
