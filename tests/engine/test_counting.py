import pickle

import jax
import numpy as np
import pytest
import scipy.sparse
from scipy import stats
from scipy.special import digamma, xlogy

import mijax
from mijax.engine.counting import PairCounter
from mijax.engine.grid import PairSet
from mijax.engine.table_sums import LOG2_ERROR, approximate_log2
from mijax.estimators.definitions import ESTIMATORS
from mijax.preprocessing.binned import bin_genes, rank_genes

KINDS = ["equal", "unequal", "missing"]


def make_data(kind):
    rng = np.random.default_rng(0)
    if kind == "equal":
        data = rng.normal(size=(203, 70))
    elif kind == "unequal":
        data = rng.poisson(rng.gamma(0.7, 2, 70), (3000, 70)) * rng.choice([1, 1, -1], 70)
    else:
        data = np.where(rng.random((90, 70)) < 0.1, np.nan, rng.poisson(2, (90, 70)))
    data[:, 1] = data[:, 0]
    return data


def count_directly(binned):
    indicators = (binned.get_codes(slice(None))[:, None] == np.arange(binned.bin_count)[:, None]).astype(
        float
    )
    return np.einsum("ias,jbs->abij", indicators, indicators, optimize=True)


def compute_information(tables, phi):
    rows, columns = tables.sum(1), tables.sum(0)
    return phi(tables).sum((0, 1)) - phi(rows).sum(0) - phi(columns).sum(0) + phi(rows.sum(0))


@pytest.mark.parametrize("kind", KINDS)
def test_kernels_give_direct_counts_and_identical_sums(kind):
    binned = bin_genes(make_data(kind), 5)
    rows, columns = np.arange(37), np.arange(70)[::-1]
    expected = count_directly(binned)[:, :, rows][..., columns]
    zhang = compute_information(expected, lambda k: k * digamma(np.maximum(k, 1)))
    half_g = compute_information(expected, lambda k: xlogy(k, k))
    sums, upper = [], rows[:, None] <= columns
    for kernel_name in ("gather", "product"):
        counter = pickle.loads(pickle.dumps(PairCounter(binned, kernel_name)))
        with jax.enable_x64(True):
            assert np.array_equal(counter.count_block(rows, columns), expected)
            sums.append(
                np.asarray(counter.compute_block_information(rows, columns, ESTIMATORS["zhang"]))[upper]
            )
            bounds = np.array(counter.bound_block_information(rows, columns, ESTIMATORS["zhang"]))
        assert (bounds >= [half_g, zhang])[:, upper].all()
        assert (bounds[0] - half_g)[upper].max() < binned.sample_count / 3000
    assert np.array_equal(*sums)
    np.testing.assert_allclose(sums[0], zhang[upper], rtol=3e-7, atol=3e-8 * binned.sample_count)
    for jit in (False, True):
        tables = counter.count_pairs(np.repeat(rows, 70), np.tile(columns, 37), jit=jit)
        assert np.array_equal(tables.transpose(1, 2, 0).reshape(expected.shape), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_bin_genes_matches_discretize_for_dense_and_sparse_input(kind):
    data = make_data(kind)
    expected = np.asarray(mijax.discretize(data, bins=4)).T
    for values in (data, scipy.sparse.csc_array(data)):
        binned = bin_genes(values, 4)
        assert np.array_equal(binned.get_codes(np.arange(70)), np.where(expected < 0, 4, expected))
        assert np.array_equal(binned.margins, (expected[..., None] == np.arange(4)).sum(1))
        subset = binned.take_genes(np.array([5, 2])).take_samples(np.arange(0, 50, 3))
        assert np.array_equal(subset.get_codes(slice(None)), binned.get_codes(np.array([5, 2]))[:, :50:3])


@pytest.mark.parametrize("kind", [*KINDS, "one zero"])
def test_rank_genes_matches_scipy_for_dense_and_sparse_input(kind):
    data, genes = make_data("equal" if kind == "one zero" else kind), np.array([9, 3, 60])
    if kind == "one zero":
        data[5] = 0
    expected = stats.rankdata(data[:, genes], axis=0, nan_policy="omit").T
    expected = np.nan_to_num(2 * (expected - np.nanmean(expected, 1, keepdims=True)), nan=-(2**15))
    for values in (data, scipy.sparse.csc_array(data)):
        assert np.array_equal(rank_genes(values, genes).by_sample, expected)


def test_approximate_log2_keeps_its_error_bound():
    counts = np.arange(1, 5000, dtype=np.float32)
    assert abs(jax.jit(approximate_log2)(counts) - np.log2(counts.astype(float))).max() < LOG2_ERROR


@pytest.mark.parametrize("pairs", [PairSet(9, 9), PairSet(9, 3), PairSet(9, 3, 3)])
def test_pair_set_counts_lists_and_samples_the_same_pairs(pairs):
    expected = [(i, j) for i in range(pairs.source_count) for j in range(pairs.first_target, 9) if i < j]
    assert list(zip(*pairs.get_indices(), strict=True)) == expected
    assert pairs.count == len(expected)
    sampled = set(zip(*pairs.sample(10), strict=True))
    assert len(sampled) == 10
    assert sampled <= set(expected)
