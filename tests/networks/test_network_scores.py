"""Each method against a direct implementation on the full matrix of MI."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse, stats

from mijax.engine.grid import PairSet, make_tiles
from mijax.engine.runner import Runner, RunOptions
from mijax.networks import scores as formulas
from mijax.networks import selection
from mijax.networks.splines import MISSING_POSITION, SplineMatrix, compute_positions, make_spline_basis
from mijax.preprocessing.binned import bin_genes

SAMPLE_COUNT, GENE_COUNT = 120, 30
ALL_GENES, FIRST_GENES = np.arange(GENE_COUNT), np.arange(10)


def make_values(gene_count, sample_count=SAMPLE_COUNT):
    """Return a cascade in which each gene depends on two earlier ones, and the last copies the second."""
    generator = np.random.default_rng(gene_count)
    values = generator.normal(size=(sample_count, gene_count))
    for gene in range(2, gene_count):
        values[:, gene] += np.tanh(2 * values[:, generator.integers(gene, size=2)]).sum(1)
    values[:, -1] = values[:, 1]
    return values


def make_matrix(values, stratum_count=1):
    sample_count, gene_count = values.shape
    positions = compute_positions(values, np.arange(gene_count), np.zeros(gene_count, bool), 5)
    strata = np.arange(sample_count) % stratum_count
    return SplineMatrix(positions, make_spline_basis(5, 1, sample_count), strata, gene_count)


def make_cascade(gene_count):
    matrix, genes = make_matrix(make_values(gene_count)), np.arange(gene_count)
    return matrix, matrix.compute_mi(genes, genes).astype(float)


def select_scores(
    matrix, regulators, method, *, max_regulators=1000, prune=False, tolerance=0, directed=False
):
    config = selection.NetworkConfig(method, max_regulators, prune, tolerance, 5, 1, resamples=0, seed=0)
    gene_count, matrix = matrix.gene_count, replace(matrix, source_count=len(regulators))
    binned, block_size = bin_genes(np.zeros((2, gene_count)), 2), 16 if gene_count == GENE_COUNT else 128
    tiles = make_tiles(binned, PairSet(gene_count, len(regulators)), block_size)
    with Runner(RunOptions(progress=False)) as runner:
        edges, _ = selection.EdgeSelector(matrix, tiles, config, directed, runner, "").select_edges()
    scores = np.zeros((gene_count, gene_count))
    scores[edges["source"], edges["target"]] = edges["score"]
    return scores


def compute_reference_conditional_mi(matrix):
    """Invert the whole regularised correlation matrix of the normal scores."""
    positions = matrix.select_samples(matrix.positions.take_genes(slice(None)))
    ranks = stats.rankdata(
        np.where(positions == MISSING_POSITION, np.nan, positions), axis=1, nan_policy="omit"
    )
    scores = stats.norm.ppf(ranks / (np.isfinite(ranks).sum(1, keepdims=True) + 1))
    strata = matrix.select_samples(matrix.strata)
    for stratum in np.unique(strata):
        scores[:, strata == stratum] -= np.nanmean(scores[:, strata == stratum], 1, keepdims=True)
    penalty = formulas.RIDGE_PER_GENE * len(scores) * np.eye(len(scores))
    precision = np.linalg.inv(np.corrcoef(np.nan_to_num(scores)) + penalty)
    squared = precision**2 / np.outer(precision.diagonal(), precision.diagonal())
    np.fill_diagonal(squared, 0)
    return -np.log1p(-squared) / 2


@pytest.mark.parametrize(
    ("gene_count", "sample_count", "rtol"), [(30, 120, 1e-3), (300, 60, 1e-3), (400, 600, 0.06)]
)
def test_conditional_mi_matches_the_full_inverse(gene_count, sample_count, rtol):
    matrix, pairs = make_matrix(make_values(gene_count, sample_count)), np.triu_indices(gene_count, 1)
    expected = compute_reference_conditional_mi(matrix)[pairs]
    actual = formulas.compute_conditional_mi(matrix, *pairs)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=rtol * expected.max() / 10)


@pytest.mark.parametrize("container", [np.array, sparse.csc_array])
def test_conditional_mi_in_batches_with_strata_missing_values_and_a_subsample(monkeypatch, container):
    monkeypatch.setattr(formulas, "_VALUE_BATCH_SIZE", 500)
    values = np.maximum(make_values(GENE_COUNT), 0)
    values[np.random.default_rng(0).random(values.shape) < 0.1] = np.nan
    matrix = replace(make_matrix(container(values), stratum_count=3), subsample=np.arange(0, SAMPLE_COUNT, 2))
    pairs = np.triu_indices(GENE_COUNT, 1)
    expected = compute_reference_conditional_mi(matrix)[pairs]
    np.testing.assert_allclose(formulas.compute_conditional_mi(matrix, *pairs), expected, atol=1e-6)


def test_conditional_mi_is_zero_for_constant_genes():
    mi = formulas.compute_conditional_mi(make_matrix(np.ones((20, 3))), np.array([0, 1]), np.array([1, 2]))
    assert mi.tolist() == [0, 0]


@pytest.mark.parametrize("directed", [False, True])
def test_conditional_scores_match_the_reference(directed):
    matrix, _ = make_cascade(GENE_COUNT)
    context = select_scores(matrix, FIRST_GENES, "context")
    mi = compute_reference_conditional_mi(matrix) * (context > 0)
    expected = context + mi / np.sqrt((mi**2).sum() / (100 * GENE_COUNT)) / 3
    if directed:
        strengths = np.linalg.norm(expected[:10], axis=1)
        expected[:10, :10] *= 2 * strengths[:, None] / np.add.outer(strengths, strengths)
    actual = select_scores(matrix, FIRST_GENES, "conditional", directed=directed)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def list_pairs(regulators, gene_count=GENE_COUNT):
    return [(source, target) for source in regulators for target in range(gene_count) if source != target]


@pytest.mark.parametrize("regulators", [ALL_GENES, FIRST_GENES])
def test_clr_scores_match_the_reference(regulators):
    matrix, mi = make_cascade(GENE_COUNT)

    def compute_z(value, others):
        return max((value - others.mean()) / others.std(), 0)

    expected = np.zeros_like(mi)
    for source, target in list_pairs(regulators):
        source_z = compute_z(mi[source, target], np.delete(mi[source], source))
        target_z = compute_z(mi[source, target], mi[regulators[regulators != target], target])
        expected[source, target] = np.hypot(source_z, target_z)
    np.testing.assert_allclose(select_scores(matrix, regulators, "clr"), expected, atol=1e-4)


@pytest.mark.parametrize(("gene_count", "step"), [(GENE_COUNT, 1), (80, 3), (300, 2)])
def test_context_scores_with_small_and_large_backgrounds(gene_count, step):
    matrix, mi = make_cascade(gene_count)
    regulators = np.arange(gene_count // step)

    def pad_background(values):
        return np.r_[values, np.zeros(max(100 - len(values), 0))]

    medians = [
        np.quantile(pad_background(np.delete(mi[gene], gene)), 0.5, method="lower")
        for gene in range(gene_count)
    ]
    expected = np.zeros_like(mi)
    for target in range(gene_count):
        sources = regulators[regulators != target]
        excess = (mi[:, target] - medians)[sources]
        spread = np.sqrt(pad_background(excess).var() + 1 / SAMPLE_COUNT**2)
        expected[sources, target] = np.maximum(excess - pad_background(excess).mean(), 0) / spread
    np.testing.assert_allclose(select_scores(matrix, regulators, "context"), expected, atol=1e-4)


@pytest.mark.parametrize("cache_limit", [0, 100], ids=["per target", "shared matrix"])
@pytest.mark.parametrize(("regulators", "tolerance"), [(ALL_GENES, 0), (FIRST_GENES, 0), (ALL_GENES, 0.15)])
def test_pruning_matches_aracne_with_truncated_candidates(monkeypatch, cache_limit, regulators, tolerance):
    monkeypatch.setattr(selection, "_MAX_CACHED_REGULATORS", cache_limit)
    matrix, mi = make_cascade(GENE_COUNT)
    expected = np.zeros_like(mi)
    for source, target in list_pairs(regulators):
        others = regulators[regulators != target]
        paths = [min(mi[source, via], mi[via, target]) for via in others if via != source]
        is_direct = mi[source, target] >= (1 - tolerance) * max(paths) - 1e-6
        if is_direct and source in others[np.argsort(-mi[others, target], kind="stable")[:6]]:
            expected[source, target] = mi[source, target]
    actual = select_scores(matrix, regulators, "mi", max_regulators=6, prune=True, tolerance=tolerance)
    assert GENE_COUNT <= np.count_nonzero(actual) < 6 * GENE_COUNT, "some edges stay and some are pruned"
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_mrnet_scores_match_the_reference():
    matrix, mi = make_cascade(GENE_COUNT)
    expected = np.zeros_like(mi)
    for target in range(GENE_COUNT):
        remaining, selected_genes = [gene for gene in FIRST_GENES if gene != target], []
        while remaining:
            gains = [
                mi[gene, target] - mi[gene, selected_genes].sum() / max(len(selected_genes), 1)
                for gene in remaining
            ]
            if max(gains) <= 1e-6:
                break
            selected_genes.append(remaining.pop(np.argmax(gains)))
            expected[selected_genes[-1], target] = max(gains)
    np.testing.assert_allclose(select_scores(matrix, FIRST_GENES, "mrnet"), expected, atol=1e-6)


@pytest.mark.parametrize("method", ["context", "clr", "mi"])
def test_max_regulators_keeps_each_targets_highest_scores(method):
    matrix, _ = make_cascade(GENE_COUNT)
    complete, truncated = (
        select_scores(matrix, ALL_GENES, method, max_regulators=count) for count in (1000, 3)
    )
    np.testing.assert_array_equal(np.sort(truncated, axis=0)[-3:], np.sort(complete, axis=0)[-3:])
    assert np.count_nonzero(truncated, axis=0).max() == 3
    assert not truncated.diagonal().any()
