"""Behaviour common to all functions of count tables: batches, tracing, invalid input and compilation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse, special

import mijax

OF_TABLES = {
    "mi": mijax.mutual_information,
    "chao_shen": functools.partial(mijax.mutual_information, estimator="chao_shen"),
    "shrinkage": functools.partial(mijax.mutual_information, estimator="shrinkage"),
    "conditional entropy": functools.partial(mijax.conditional_entropy, estimator="grassberger"),
    "total correlation": functools.partial(mijax.total_correlation, variables=2),
    "normalized": mijax.normalized_mi,
    "adjusted": mijax.adjusted_mi,
    "joe": mijax.joe_coefficient,
    "statistic": functools.partial(mijax.independence_statistic, statistic="zhang"),
    "pearson": functools.partial(mijax.independence_statistic, statistic="pearson"),
    "interval": mijax.mi_interval,
    "jackknife interval": functools.partial(mijax.mi_interval, method="jackknife"),
}
OF_VECTORS = {
    "entropy": mijax.entropy,
    "moment": functools.partial(mijax.entropic_moment, order=2),
    "renyi": functools.partial(mijax.renyi_entropy, order=0.5),
    "divergence": functools.partial(mijax.kl_divergence, reference=np.arange(1, 7)),
    "fit": mijax.goodness_of_fit_statistic,
    "entropy interval": mijax.entropy_interval,
    "diversity interval": functools.partial(mijax.diversity_interval, order=2),
}
FUNCTIONS = OF_TABLES | OF_VECTORS


def make_counts(name):
    counts = np.random.default_rng(0).poisson(4, (5, 2, 3)).astype(float)
    return counts if name in OF_TABLES else counts.reshape(5, 6)


def compute_numpy_mi(tables):
    n = tables.sum((-2, -1), keepdims=True)
    expected = tables.sum(-1, keepdims=True) * tables.sum(-2, keepdims=True) / n
    return (special.rel_entr(tables, expected) / n).sum((-2, -1))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_tracing_agrees_with_eager_calls_and_isolates_invalid_tables(name):
    function, counts = FUNCTIONS[name], make_counts(name)
    eager = jax.tree.leaves(function(counts))
    corrupted = counts.copy()
    corrupted.reshape(5, -1)[[0, 2, 3], 1] = -1, np.nan, np.inf
    traced = jax.jit(jax.vmap(function))
    for expected, valid, invalid in zip(
        eager, *map(jax.tree.leaves, (traced(counts), traced(corrupted))), strict=True
    ):
        np.testing.assert_allclose(valid, expected, rtol=1e-4, atol=1e-5)
        np.testing.assert_array_equal(invalid, np.where([1, 0, 1, 1, 0], np.nan, valid))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_kernels_lower_for_cuda(name):
    assert jax.export.export(jax.jit(FUNCTIONS[name]), platforms=["cuda"])(make_counts(name)).platforms == (
        "cuda",
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_empty_tables_are_nan_and_empty_stacks_are_empty(name):
    function, counts = FUNCTIONS[name], make_counts(name)
    assert np.isnan(function(0 * counts[0])).all()
    assert all(field.shape == (0,) for field in jax.tree.leaves(function(counts[:0])))


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([[1, -2], [3, 4]], r"-2 at \(0, 1\)"),
        ([[1, np.nan], [3, 4]], "finite"),
        ([[1, np.inf], [3, 4]], "finite"),
        ([[0.3, 1.7], [2.2, 4]], "integers.*plugin.*discretize"),
        ([1, 2, 3], "rows, columns"),
        ([[1, 2], [3]], "rectangular"),
        ([["a", "b"], ["c", "d"]], "crosstab"),
    ],
)
def test_mi_rejects_invalid_counts(counts, message):
    with pytest.raises(mijax.InputError, match=message):
        mijax.mutual_information(counts)


@pytest.mark.parametrize("options", [{"estimator": "unknown"}, {"base": 1}, {"base": -2}])
def test_entropy_rejects_invalid_options(options):
    with pytest.raises(mijax.InputError, match=next(iter(options))):
        mijax.entropy([1, 2], **options)


def test_only_estimators_that_allow_weights_accept_them_under_jit():
    weights = jnp.array([0.5, 1.5])
    assert np.isnan(jax.jit(mijax.entropy)(weights))
    assert jax.jit(lambda k: mijax.entropy(k, estimator="plugin"))(weights) == pytest.approx(0.5623351446188)


@pytest.mark.parametrize("invalid", [-1, 2.5])
def test_mi_reports_index_of_invalid_count_in_long_stack(invalid):
    tables = np.ones((100_000, 2, 2))
    tables[77_777, 1, 0] = invalid
    with pytest.raises(mijax.InputError, match="77777, 1, 0"):
        mijax.mutual_information(tables)


@pytest.mark.parametrize("shape", [(3, 23_457, 2, 2), (1_001, 7, 9), (61, 35, 41)])
def test_long_stacks_match_numpy(shape):
    tables = np.random.default_rng(1).poisson(6, shape)
    call = functools.partial(mijax.mutual_information, estimator="plugin")
    for result in (call(tables), jax.jit(call)(tables)):
        np.testing.assert_allclose(result, compute_numpy_mi(tables), atol=2e-6)


def test_gradient_of_a_long_stack_is_that_of_its_tables():
    tables = np.random.default_rng(2).poisson(6, (20_000, 2, 2)) + 1.0
    gradient = jax.jit(jax.grad(lambda k: mijax.mutual_information(k, estimator="plugin").sum()))
    np.testing.assert_allclose(gradient(tables)[-3:], gradient(tables[-3:]), atol=1e-6)


def test_counts_beyond_32_bits_do_not_overflow():
    table = np.array([[3, 1], [1, 3]]) * 2**33
    for counts in (table, np.tile(table, (20_000, 1, 1))):
        np.testing.assert_allclose(mijax.mutual_information(counts), 0.1308120359411, rtol=1e-6)
    assert jnp.ones(1).dtype == np.float32


def test_varying_shapes_share_compilations(caplog):
    generator = np.random.default_rng(3)
    with jax.log_compiles():
        for size in range(2, 40):
            mijax.mutual_information(generator.poisson(3, (size, size + 1)))
            mijax.mutual_information(generator.poisson(3, (size, 3, 3)))
            mijax.mutual_information(generator.poisson(3, (4000 + 97 * size, 3, 3)))
    assert sum(record.message.startswith("Compiling") for record in caplog.records) <= 2


@pytest.mark.parametrize(
    ("function", "invalid"),
    [
        (mijax.mutual_information, [[30.5, 20.5], [10.5, 40.5]]),
        (functools.partial(mijax.mutual_information, estimator="plugin"), [[-1, 2], [3, 4]]),
        (functools.partial(mijax.mutual_information, estimator="jackknife"), [[1, 0], [0, 0]]),
        (mijax.normalized_mi, [[0, 0], [0, 0]]),
        (lambda table: mijax.kl_divergence(table[:, 0], table[:, 1], estimator="plugin"), [[1, 2], [0, 0]]),
    ],
)
def test_nan_value_has_nan_gradient_for_its_table_only(function, invalid):
    tables = np.array([invalid, [[3, 1], [2, 5]]], float)
    gradient = jax.jit(jax.grad(lambda stack: function(stack).sum()))(tables)
    assert np.isnan(gradient[0]).all()
    assert np.isfinite(gradient[1]).all()


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("shape", [(3, 6), (6000, 6)])
def test_sparse_input_matches_dense_input(name, shape):
    generator = np.random.default_rng(4)
    counts = generator.poisson(3, shape) * (generator.random(shape) < 0.6)
    if name in OF_TABLES and len(counts) > 3:
        counts = counts.reshape(200, 180)
    with jax.enable_x64(True):
        expected = FUNCTIONS[name](counts[:200])
        actual = jax.tree.map(
            lambda field: field[:200] if field.ndim else field, FUNCTIONS[name](sparse.csr_matrix(counts))
        )
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


def test_sparse_table_is_not_densified():
    indices = np.arange(10**5) * 10**4
    table = sparse.coo_array((np.ones(10**5), (indices, indices // (2 * 10**4))), shape=(10**9, 10**9))
    assert mijax.mutual_information(table, estimator="plugin") == pytest.approx(np.log(50_000))
    assert mijax.conditional_entropy(table, given="columns", estimator="plugin") == pytest.approx(np.log(2))
    with pytest.raises(mijax.InputError, match="dense table"):
        mijax.mutual_information(table, estimator="laplace")
    table.data[3] = -1
    with pytest.raises(mijax.InputError, match=r"\(30000, 1\)"):
        mijax.mutual_information(table)


def test_stack_on_explicit_mesh_of_one_device_keeps_its_sharding():
    def estimate(tables):
        draws = mijax.multinomial(0, tables[:, 0, 0], [0.5, 0.5])
        return mijax.mutual_information(tables), draws, mijax.random_tables(0, draws, draws)

    sharding = jax.NamedSharding(jax.make_mesh((1,), ("tables",)), jax.P("tables"))
    results = jax.eval_shape(estimate, jax.device_put(np.ones((20_000, 2, 2), int), sharding))
    assert [result.sharding.spec[0] for result in results] == ["tables"] * 3
