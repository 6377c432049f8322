"""A scan's reference nulls, against each table's own."""

import jax
import numpy as np
import pytest
from scipy.special import xlogy
from scipy.stats import random_table

import mijax
from mijax.nulls.calibrated import build_null_distribution
from mijax.nulls.reference import Moments, compute_null_moments, compute_standard_score, invert_standard_score
from mijax.scanning.inputs import prepare_scan_inputs


def make_genes(kind, gene_count=150, sample_count=150):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(sample_count, gene_count))
    if kind == "missing":
        return np.where(rng.random(values.shape) < 0.1, np.nan, values)
    if kind == "zero-heavy":
        return np.exp(values) * (rng.random(values.shape) < rng.uniform(0.08, 1, gene_count))
    return np.round(values * rng.uniform(0.7, 5, gene_count)) if kind == "rounded" else values


@pytest.fixture(scope="module", params=["untied", "rounded", "missing", "zero-heavy"])
def problem(request):
    return prepare_scan_inputs(make_genes(request.param), test="g", bins=4, depth="none").problem


def test_g_test_holds_its_size_on_independent_genes(problem):
    pvalues = np.exp(problem.scorer.score_pairs(*problem.pairs.get_indices())["log_pvalue"])
    for level in (0.05, 0.01):
        assert 0.5 < np.mean(pvalues <= level) / level < 1.25


def test_approximated_pvalues_stay_near_the_pairs_own_far_into_the_tail(problem):
    sources, targets = problem.pairs.sample(12)
    tables, g = problem.scorer.counter.count_pairs(sources, targets), np.tile(np.arange(5.0, 60, 5), (12, 1))
    own = np.ravel([build_null_distribution(table.sum(1), table.sum(0)).logsf(g[0]) for table in tables])
    term, repeats = problem.scorer.g_term, g.shape[1]
    margins = (tables.sum(axis).repeat(repeats, 0).T for axis in (2, 1))
    classes = (
        jax.tree.map(lambda array, genes=genes: array[genes.repeat(repeats)], term.classes)
        for genes in (sources, targets)
    )
    ratios = np.exp(term.null.compute_log_pvalue(g.ravel() / 2, *margins, *classes) - own)[own > -23]
    assert ratios.min() > 0.6
    assert np.median(ratios) < 1.6


@pytest.mark.parametrize(("kind", "sample_count"), [("zero-heavy", 40), ("untied", 300), ("untied", 5000)])
def test_few_genes_get_the_pvalues_of_independence_test(kind, sample_count):
    values = make_genes(kind, 4, sample_count)
    values[:, 1] += values[:, 0]
    codes = np.asarray(mijax.discretize(values))
    for edge in mijax.scan(values, test="g", fdr=1, depth="none").edges.itertuples():
        expected = mijax.independence_test(mijax.crosstab(codes[:, edge.source], codes[:, edge.target]))
        assert edge.log10_pvalue * np.log(10) == pytest.approx(expected.log_pvalue, rel=1e-6, abs=1e-6)


def test_null_moments_match_shuffled_tables():
    rows, columns = np.array([5, 15, 20, 60]), np.array([10, 10, 30, 50])
    tables = random_table(rows, columns).rvs(20_000, random_state=0)
    half_g = xlogy(tables, tables * 100 / np.outer(rows, columns)).sum((1, 2))
    mean, variance = compute_null_moments(rows[:, None] * 1.0, columns[:, None] * 1.0)
    assert mean == pytest.approx(half_g.mean(), rel=0.015)
    assert variance == pytest.approx(half_g.var(), rel=0.1)


def test_standard_score_is_invertible():
    moments, half_g = Moments(8.0, 7.0), np.array([2.0, 8, 20, 500])
    np.testing.assert_allclose(
        invert_standard_score(compute_standard_score(half_g, moments), moments), half_g
    )
