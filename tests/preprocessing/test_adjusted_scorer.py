"""The adjusted scorer against independent answers, and its screen against its exact scores."""

import functools
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special, stats
from sklearn.metrics import mutual_info_score

import mijax
from mijax.engine.scorer import score_in_parallel
from mijax.pair_tests.adjusted.deviance import bound_gamma_tail, compute_gamma_log_tail
from mijax.scanning.inputs import prepare_scan_inputs

GENE_COUNT = 64


def scan_tables(tables, **options):
    """Return the one edge of two genes whose table in each batch is given."""
    tables = np.asarray(tables)
    batches, *genes = np.repeat(np.indices(tables.shape).reshape(3, -1), tables.ravel(), axis=1)
    return mijax.scan(np.column_stack(genes), covariates=batches, bins=8, fdr=1, **options).edges.iloc[0]


def test_mi_is_the_mean_over_batches():
    tables = np.random.default_rng(1).integers(1, 20, (3, 4, 3))
    within = [mutual_info_score(None, None, contingency=table) for table in tables]
    expected = np.average(within, weights=tables.sum((1, 2)))
    assert scan_tables(tables, estimator="plugin").mi == pytest.approx(expected, rel=1e-9)
    assert scan_tables(tables).mi == pytest.approx(
        float(mijax.conditional_mutual_information(tables)), abs=1e-6
    )


def test_spearman_has_the_sign_within_batches():
    edge = scan_tables([[[70, 15], [15, 0]], [[0, 15], [15, 70]]])  # The pooled correlation is +0.4.
    assert edge.spearman == pytest.approx(-15 / 85)


@pytest.mark.parametrize(
    "tables",
    [
        [[[20, 10], [10, 20]], [[12, 8], [5, 15]]],
        [[[9, 4, 2], [4, 7, 4], [2, 4, 9]], [[8, 3, 1], [3, 5, 4], [1, 4, 7]]],
        [[[90, 6, 1], [5, 3, 1], [1, 0, 1]], [[70, 9, 1], [8, 4, 0], [1, 1, 1]]],
        [[[4, 1], [1, 4]], [[3, 0], [1, 4]], [[4, 2], [0, 3]]],
    ],
)
def test_g_pvalue_follows_permutations_within_batches(tables):
    rng, simulated, observed = np.random.default_rng(0), 0, 0
    for table in np.array(tables):
        drawn = stats.random_table(table.sum(1), table.sum(0)).rvs(50_000, random_state=rng)
        simulated += special.xlogy(drawn, drawn).sum((1, 2))
        observed += special.xlogy(table, table).sum()
    assert 0.8 < scan_tables(tables, test="g").pvalue / np.mean(simulated >= observed - 1e-9) < 2.5


def test_monotone_pvalue_follows_permutations_within_batches():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 20))
    y = 0.5 * x + rng.normal(size=(2, 20))
    left, right = (stats.rankdata(each, axis=1) - 10.5 for each in (x, y))
    simulated = (rng.permuted(np.tile(left, (100_000, 1, 1)), axis=2) * right).sum((1, 2))
    options = {"covariates": np.repeat(["a", "b"], 20), "test": "monotone", "fdr": 1}
    pvalue = mijax.scan(np.c_[x.ravel(), y.ravel()], **options).edges.pvalue[0]
    assert 0.8 < pvalue / np.mean(abs(simulated) >= abs((left * right).sum())) < 1.4


@pytest.mark.parametrize("shape", [0.5, 2, 12.5, 300])
def test_gamma_tail_matches_scipy_and_is_bounded(shape):
    values, shapes = stats.gamma.isf(np.geomspace(1e-200, 0.99, 300), shape), np.full(300, shape)
    log_tail = compute_gamma_log_tail(values, shapes)
    assert np.all(abs(log_tail - stats.gamma.logsf(values, shape) - 0.07) < 0.09)
    assert np.all(bound_gamma_tail(values, shapes) >= -log_tail)


def make_cells(rng, n=500, abundant=()):
    """As in every design, the genes are independent given the covariates, except for genes 0 and 1."""
    rates = np.tile(np.r_[1, 1, abundant, rng.lognormal(-1, 1.2, GENE_COUNT - 2 - len(abundant))], (n, 1))
    rates[:, :2] *= rng.lognormal(0, 1, (n, 1))
    return rng.poisson(rates * rng.lognormal(0, 0.5, (n, 1))), {}


def make_low_counts(rng):
    covariates = rng.normal(size=(1500, 3))
    log_rates = covariates @ rng.normal(0, 0.4, (3, GENE_COUNT)) + rng.normal(-0.5, 0.4, (1500, 1))
    log_rates[:, :2] += rng.normal(0, 0.7, (1500, 1))
    return rng.poisson(np.exp(log_rates)), {"covariates": covariates}


def make_batches(rng, batch_count):
    batches = np.arange(120) % batch_count
    values = rng.normal(0, 1.5, (batch_count, GENE_COUNT))[batches] + rng.normal(size=(120, GENE_COUNT))
    values[:, :2] += 2 * rng.normal(size=(120, 1))
    return values, {"covariates": pd.Categorical(batches)}


def mask_values(make_design, rng):
    values, options = make_design(rng)
    is_missing = (rng.random(values.shape) < 0.1) & (np.arange(GENE_COUNT) % 2 == 0)
    return np.where(is_missing, np.nan, values), options


DESIGNS = {
    "cells": make_cells,
    "two genes make the total": functools.partial(make_cells, n=1500, abundant=(500, 100)),
    "low counts": make_low_counts,
    "twenty batches": functools.partial(make_batches, batch_count=20),
    "cells with missing values": functools.partial(mask_values, make_cells),
    "two batches with missing values": functools.partial(
        mask_values, functools.partial(make_batches, batch_count=2)
    ),
}


@functools.cache
def scan_design(name):
    values, options = DESIGNS[name](np.random.default_rng(0))
    return values, options, sort_pairs(mijax.scan(values, fdr=1, **options).edges)


def sort_pairs(edges):
    return edges.sort_values(["source", "target"]).reset_index(drop=True)


@pytest.mark.parametrize("name", DESIGNS)
def test_scan_finds_only_the_planted_pair(name):
    planted, *others = scan_design(name)[2].pvalue
    assert planted < 1e-7
    assert 0.015 < np.mean(np.array(others) <= 0.05) < 0.0625 and min(others) > 0.01 / len(others)


@pytest.mark.parametrize("name", ["low counts", "twenty batches", "two batches with missing values"])
def test_screen_block_bounds_every_pair(name):
    values, options, _ = scan_design(name)
    # Noisy copies of one gene reach far into the tail.
    is_copied = np.random.default_rng(1).random((len(values), 24)) < np.linspace(0, 1, 24)
    values = np.hstack([values[:, :40], np.where(is_copied, values[:, :1], values[:, 40:])])
    problem = prepare_scan_inputs(values, **options).problem
    genes, pairs = np.arange(GENE_COUNT), problem.pairs.get_indices()
    with jax.enable_x64(True):
        bounds = jax.device_get(problem.scorer.screen_block(genes, genes, True))
    scores = score_in_parallel(problem.scorer, *pairs)
    slack = bounds.neg_log_pvalue[pairs] + scores["log_pvalue"]
    assert scores["log_pvalue"].min() < -20 and slack.min() >= 0 and np.median(slack) < 2
    slack = bounds.strength[pairs] - scores["mi"]
    assert slack.min() >= 0 and slack.max() < 1e-3


def test_score_pairs_agrees_when_compiled_and_pickled():
    values, options, _ = scan_design("twenty batches")
    problem = prepare_scan_inputs(values, **options).problem
    pairs = problem.pairs.sample(200)
    compiled = pickle.loads(pickle.dumps(problem.scorer))
    compiled.is_small = False
    actual, expected = (score_in_parallel(scorer, *pairs) for scorer in (compiled, problem.scorer))
    for name, column in expected.items():
        np.testing.assert_allclose(actual[name], column, rtol=1e-9, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("name", ["two genes make the total", "cells with missing values"])
def test_scan_gives_the_same_edges_for_sparse_input(name):
    values, options, expected = scan_design(name)
    edges = mijax.scan(sparse.csr_array(values), fdr=1, **options).edges
    pd.testing.assert_frame_equal(sort_pairs(edges), expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", ["cells", "two batches with missing values"])
def test_scan_does_not_depend_on_the_order_of_samples_and_genes(name):
    values, options, expected = scan_design(name)
    order = np.random.default_rng(2).permutation(len(values))
    options = {key: covariate[order] for key, covariate in options.items()}
    edges = mijax.scan(values[order, ::-1], fdr=1, **options).edges
    edges["source"], edges["target"] = GENE_COUNT - 1 - edges.target, GENE_COUNT - 1 - edges.source
    pd.testing.assert_frame_equal(sort_pairs(edges), expected, rtol=1e-4, atol=1e-6)


def test_n_counts_the_samples_that_both_genes_have():
    values, _, edges = scan_design("cells with missing values")
    is_observed = np.isfinite(values)
    np.testing.assert_array_equal(
        edges.n, (is_observed[:, edges.source] & is_observed[:, edges.target]).sum(0)
    )


def test_pattern_names_a_quadratic_relation_given_a_confounder():
    rng = np.random.default_rng(3)
    covariate, x, noise = rng.normal(size=(3, 120))
    edges = mijax.scan(np.c_[x, x**2 + noise] + 2 * covariate[:, None], covariates=covariate).edges
    assert edges.pattern.tolist() == ["quadratic"]


def test_prepare_scan_inputs_never_makes_sparse_counts_dense(monkeypatch):
    counts = sparse.csc_array(np.random.default_rng(0).poisson(0.3, (300, 2000)))
    for container in (sparse.csc_array, sparse.csr_array):

        def guard_size(self, *arguments, original=container.toarray, **options):
            assert np.prod(self.shape) < np.prod(counts.shape) / 4
            return original(self, *arguments, **options)

        monkeypatch.setattr(container, "toarray", guard_size)
    inputs = prepare_scan_inputs(counts, depth="library_size")
    assert inputs.problem.binned.is_sparse and sparse.issparse(inputs.values)


def test_scan_tests_categorical_traits_given_the_depth_of_the_genes():
    counts = scan_design("cells")[0]
    is_deep = counts.sum(1) * np.random.default_rng(3).lognormal(0, 0.3, 500) > np.median(counts.sum(1))
    traits = pd.DataFrame({"deep": is_deep, "marker": np.array(["b", "c", "a"])[counts[:, 5].clip(max=2)]})
    edges = mijax.scan(counts, against=traits, fdr=0.001).edges
    assert edges[["source", "target", "pattern"]].to_numpy().tolist() == [[5, "marker", "other"]]
