import functools

import jax
import numpy as np
import pytest
import scipy.sparse
from scipy.interpolate import BSpline
from scipy.special import rel_entr
from sklearn.metrics import mutual_info_score

from mijax.networks.splines import (
    MAX_POSITION,
    MISSING_POSITION,
    SplineMatrix,
    compute_positions,
    compute_spline_mi,
    compute_weights,
    make_spline_basis,
)

SAMPLE_COUNT = 120


def make_matrix(values, *, splines=5, degree=1, strata=None, categorical=False):
    sample_count, gene_count = values.shape
    positions = compute_positions(values, np.arange(gene_count), np.full(gene_count, categorical), splines)
    strata = np.zeros(sample_count, int) if strata is None else strata
    return SplineMatrix(positions, make_spline_basis(splines, degree, sample_count), strata, gene_count)


def compute_all_pairs(values, **options):
    genes = np.arange(values.shape[1])
    return make_matrix(values, **options).compute_mi(genes, genes)


def compute_reference_mi(values, splines=5, degree=1, strata=None):
    """Daub's estimator in float64, with no rounding of positions or weights."""
    strata = np.zeros(len(values), int) if strata is None else strata
    low, high = np.nanquantile(values, [0.01, 0.99], axis=0, method="nearest")
    knots = np.r_[[0] * degree, np.linspace(0, 1, splines - degree + 1), [1] * degree]
    weights = BSpline(knots, np.eye(splines), degree)(np.clip((values - low) / (high - low), 0, 1))
    means = np.stack([np.nanmean(weights[strata == stratum], axis=0) for stratum in strata])
    weights = np.where(np.isnan(weights), means, weights)
    observed, expected = (np.einsum("nia,njb->ijab", w, w) / len(values) for w in (weights, means))
    return rel_entr(observed, expected).sum((2, 3))


@pytest.fixture
def values():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(SAMPLE_COUNT, 1))
    return np.hstack([x, x**2, np.exp(x), -x, 0 * x, 0 * x]) + rng.normal(0, 0.4, (SAMPLE_COUNT, 6))


@pytest.mark.parametrize(("splines", "degree"), [(5, 1), (6, 2)])
def test_spline_mi_matches_the_reference(values, splines, degree):
    mi = compute_all_pairs(values, splines=splines, degree=degree)
    np.testing.assert_allclose(mi, compute_reference_mi(values, splines, degree), rtol=0.015, atol=5e-4)
    np.testing.assert_allclose(mi, mi.T, atol=3e-7)


@pytest.mark.parametrize("stratum_count", [1, 3])
def test_spline_mi_matches_the_reference_with_missing_values_and_strata(values, stratum_count):
    strata = np.arange(SAMPLE_COUNT) % stratum_count
    values += strata[:, None]
    values[np.random.default_rng(1).random(values.shape) < 0.2] = np.nan
    expected = compute_reference_mi(values, strata=strata)
    np.testing.assert_allclose(compute_all_pairs(values, strata=strata), expected, rtol=0.02, atol=5e-4)


def test_spline_mi_of_categories_is_the_plugin_mi():
    rng = np.random.default_rng(2)
    x = rng.integers(0, 4, SAMPLE_COUNT)
    y = np.where(rng.random(SAMPLE_COUNT) < 0.5, x, rng.integers(0, 5, SAMPLE_COUNT))
    mi = compute_all_pairs(np.column_stack([x, np.array([7, 0, 300, 2, 1])[y]]), categorical=True)
    assert mi[0, 1] == pytest.approx(mutual_info_score(x, y), abs=1e-6)


def test_tables_do_not_overflow_with_many_samples():
    gene = np.arange(300_000) % 2
    weights = functools.partial(compute_weights, stratum_count=1, has_missing=False)
    with jax.enable_x64(True):
        x = jax.jit(weights)(
            (gene[None] * MAX_POSITION).astype(np.uint8), make_spline_basis(2, 1, len(gene)), 0 * gene
        )
        assert jax.jit(compute_spline_mi)(x, x)[0, 0] == pytest.approx(np.log(2), abs=1e-6)


def test_spline_mi_is_exactly_invariant_to_sample_order(values):
    np.testing.assert_array_equal(compute_all_pairs(values), compute_all_pairs(values[::-1]))


def test_spline_mi_is_robust_to_outliers_infinities_and_units(values):
    changed = values * 1e6 + 3
    changed[values[:, 0].argmax(), 0] = 1e30
    changed[values[:, 1].argmin(), 1] = -np.inf
    np.testing.assert_allclose(compute_all_pairs(changed), compute_all_pairs(values), atol=1e-4)


def test_spline_mi_is_zero_for_constant_and_missing_genes(values):
    values[:, 4], values[:, 5] = 3.0, np.nan
    np.testing.assert_allclose(compute_all_pairs(values)[4:], 0, atol=3e-7)


def test_sparse_input_stays_sparse_and_gives_the_same_positions(values):
    values[np.random.default_rng(3).random(values.shape) < 0.8] = 0
    values[0, 0], values[:, 5], values[7, 5] = np.nan, 0, 2
    dense, sparse = (make_matrix(form).positions for form in (values, scipy.sparse.csc_array(values)))
    assert sparse.stored.nnz <= np.count_nonzero(values)
    np.testing.assert_array_equal(sparse.take_genes(np.arange(6)), dense.take_genes(np.arange(6)))
    assert dense.take_genes(np.arange(6))[[0, 5, 5], [0, 7, 8]].tolist() == [
        MISSING_POSITION,
        MAX_POSITION,
        0,
    ]


@pytest.mark.parametrize(("stratum_count", "has_missing"), [(1, False), (4, True)])
def test_kernels_lower_for_cuda_without_a_float32_product(stratum_count, has_missing):
    def kernel(positions, basis, strata):
        weights = compute_weights(
            positions, basis, strata, stratum_count=stratum_count, has_missing=has_missing
        )
        return compute_spline_mi(weights, weights)

    arguments = (
        np.zeros((32, SAMPLE_COUNT), np.uint8),
        make_spline_basis(5, 1, SAMPLE_COUNT),
        np.zeros(SAMPLE_COUNT, int),
    )
    with jax.enable_x64(True):
        module = jax.export.export(jax.jit(kernel), platforms=["cuda"])(*arguments).mlir_module()
    products = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert not any("xf32>" in line for line in products)
