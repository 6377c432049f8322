import jax
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage, sparse, stats
from sklearn.metrics import adjusted_rand_score, roc_auc_score

import mijax

SAMPLE_COUNT, GENE_COUNT = 150, 250


def make_planted_data(sizes, seed=0, factor_correlation=0.0):
    """Return the data, each gene's module, the factors and the loadings, of which every third is negative."""
    generator = np.random.default_rng(seed)
    labels = np.repeat([*range(len(sizes)), -1], [*sizes, GENE_COUNT - sum(sizes)])
    factors = np.sqrt(1 - factor_correlation) * generator.normal(size=(SAMPLE_COUNT, len(sizes)))
    factors += np.sqrt(factor_correlation) * generator.normal(size=(SAMPLE_COUNT, 1))
    loadings = generator.uniform(0.6, 0.9, GENE_COUNT) * np.resize([1, 1, -1], GENE_COUNT) * (labels >= 0)
    noise = generator.normal(size=(SAMPLE_COUNT, GENE_COUNT))
    return factors[:, labels] * loadings + np.sqrt(1 - loadings**2) * noise, labels, factors, loadings


DATA, LABELS, FACTORS, LOADINGS = make_planted_data([90, 45, 15])
# Each gene is correlated with its neighbours on a ring, so the modules have no natural boundaries.
RING = ndimage.uniform_filter1d(np.random.default_rng(0).normal(size=DATA.shape), 12, mode="wrap")


@pytest.fixture(scope="module")
def modules():
    return mijax.find_modules(DATA)


def test_find_modules_recovers_planted_modules_in_order_of_size(modules):
    assert (modules.labels == LABELS).mean() > 0.98
    assert modules.summary["modules"] == 3
    assert modules.summary["assigned_genes"] == (modules.labels >= 0).sum()


@pytest.mark.parametrize(("sizes", "correlation"), [([30], 0), ([200, 12, 12], 0), ([120, 15, 15, 15], 0.4)])
def test_find_modules_neither_splits_nor_joins_modules(sizes, correlation):
    data, labels, *_ = make_planted_data(sizes, 1, correlation)
    result = mijax.find_modules(data)
    assert result.summary["modules"] == len(sizes)
    assert adjusted_rand_score(labels, result.labels) > 0.9


def test_scores_are_the_first_principal_component_of_the_ranks(modules):
    for module, score in modules.scores.items():
        ranks = stats.zscore(stats.rankdata(DATA[:, modules.labels == module], axis=0))
        component = np.linalg.svd(ranks, full_matrices=False).U[:, 0]
        np.testing.assert_allclose(abs(score), abs(component) * np.sqrt(SAMPLE_COUNT), atol=1e-6)
        assert np.corrcoef(score, FACTORS[:, module])[0, 1] > 0.9
        membership = modules.genes["membership"][modules.labels == module]
        np.testing.assert_allclose(membership, score @ ranks / SAMPLE_COUNT, atol=1e-6)


def test_hubs_have_the_largest_loadings(modules):
    assert modules.hubs.groupby("module").size().tolist() == [10, 10, 10]
    assert abs(LOADINGS[modules.hubs.query("module == 0")["gene"]]).min() > 0.8


def test_signed_modules_separate_opposite_loadings():
    labels = mijax.find_modules(DATA, signed=True).labels
    expected = np.where(LABELS < 0, -1, 2 * LABELS + (LOADINGS < 0))
    assert adjusted_rand_score(expected[LABELS < 2], labels[LABELS < 2]) > 0.95


def test_independent_genes_form_no_module():
    result = mijax.find_modules(np.random.default_rng(0).normal(size=DATA.shape))
    assert (result.labels == -1).all() and result.hubs.empty
    assert result.scores.shape == (SAMPLE_COUNT, 0)


def test_seed_and_resolution_change_an_ambiguous_partition():
    default, reseeded, coarse = (
        mijax.find_modules(RING, test="monotone", **x) for x in ({}, {"seed": 1}, {"resolution": 0.2})
    )
    assert not default.labels.equals(reseeded.labels)
    assert default.summary["modules"] > coarse.summary["modules"] > 1


@pytest.mark.parametrize("make_seed", [int, jax.random.key, np.random.default_rng])
def test_seed_determines_the_result(make_seed):
    first, second = (mijax.find_modules(RING, test="monotone", seed=make_seed(5)) for _ in range(2))
    pd.testing.assert_frame_equal(first.genes, second.genes, check_exact=True)


def test_covariates_are_removed_from_the_modules_and_scores():
    batch = np.arange(SAMPLE_COUNT) % 2
    result = mijax.find_modules(DATA + 3 * batch[:, None] * (np.arange(GENE_COUNT) % 2), covariates=batch)
    assert adjusted_rand_score(LABELS, result.labels) > 0.9
    assert result.scores.corrwith(pd.Series(batch)).abs().max() < 0.05


def test_missing_values_and_constant_genes_keep_their_rows():
    data = pd.DataFrame(DATA).mask(np.random.default_rng(0).random(DATA.shape) < 0.1).add_prefix("G")
    data["G249"] = 1.0
    data.iloc[0, LABELS == 2] = np.nan
    result = mijax.find_modules(data)
    assert result.labels.index.equals(data.columns) and result.labels["G249"] == -1
    assert adjusted_rand_score(LABELS, result.labels) > 0.9
    assert np.argwhere(result.scores.isna()).tolist() == [[0, 2]]


def test_sparse_counts_give_the_same_modules_as_dense_counts():
    generator = np.random.default_rng(0)
    counts = generator.poisson(2 * np.exp(0.8 * DATA) * generator.lognormal(0, 0.5, (SAMPLE_COUNT, 1)))
    dense, stored = (mijax.find_modules(data) for data in (counts, sparse.csr_array(counts)))
    assert (counts == 0).mean() > 0.1 and adjusted_rand_score(LABELS, dense.labels) > 0.8
    pd.testing.assert_frame_equal(dense.genes, stored.genes, atol=1e-6)


def test_find_modules_resumes_from_a_checkpoint(modules, tmp_path):
    first, second = (mijax.find_modules(DATA, checkpoint=tmp_path) for _ in range(2))
    assert first.summary["tiles_resumed"] == 0 < second.summary["tiles_resumed"]
    pd.testing.assert_frame_equal(second.genes, modules.genes)


def test_pbmc_module_scores_separate_cell_types(shared):
    matrix = mijax.read_matrix(shared("data/single_cell/pbmc4k_half.h5ad"))
    result = mijax.find_modules(matrix, top_variable=500)
    markers = [["LYZ", "S100A8"], ["MS4A1", "CD79A"], ["GNLY", "NKG7"]]
    assert len({result.labels[genes[0]] for genes in markers} - {-1}) == 3
    for genes in markers:
        is_cell_type = (matrix.values[:, matrix.variables.get_indexer(genes)].toarray() > 1).all(1)
        assert roc_auc_score(is_cell_type, result.scores[result.labels[genes[0]]]) > 0.9


@pytest.mark.parametrize(
    "options", [{"resolution": 0}, {"min_size": 1}, {"top_per_gene": None}, {"seed": 0.5}, {"against": DATA}]
)
def test_find_modules_names_the_invalid_option(options):
    with pytest.raises(mijax.InputError, match=next(iter(options))):
        mijax.find_modules(DATA, **options)
