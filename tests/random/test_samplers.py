import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from mijax.core.errors import InputError
from mijax.random import samplers
from mijax.random.samplers import binomial, multinomial

KEY = jax.random.key(7)
DRAW_COUNT = 1 << 17


def compute_fit_pvalue(draws, n, p):
    """The p-value of a chi-square test on up to 100 classes of about equal probability."""
    distribution = stats.binom(n, p)
    edges = np.unique(distribution.ppf(np.r_[1e-4, np.linspace(0.01, 0.99, 99), 1 - 1e-4]))
    edges = edges[edges < n]
    expected = np.diff(np.r_[0, distribution.cdf(edges), 1]) * len(draws)
    return stats.chisquare(np.bincount(edges.searchsorted(draws), minlength=len(expected)), expected).pvalue


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    ("n", "p"),
    [
        *[(1, 0.3), (19, 0.5), (20, 0.5), (21, 0.48), (99, 0.1), (101, 0.1), (40, 0.93), (15000, 0.0132)],
        *[(10**8, 0.3), (10**8, 3e-8), (10**9, 1.1e-8), (2**31 - 1, 0.5), (10**9, 1 - 2**-20)],
    ],
)
def test_binomial_has_exact_distribution(n, p, x64):
    with jax.enable_x64(x64):
        draws = np.asarray(binomial(KEY, n, p, shape=(DRAW_COUNT,)))
    assert compute_fit_pvalue(draws, n, p) > 1e-4


def test_multinomial_has_exact_joint_distribution():
    n, p = 24, [0.45, 0.05, 0.5]
    draws = np.asarray(multinomial(KEY, n, p, shape=(DRAW_COUNT,)))
    outcomes = np.array(
        [(a, b, n - a - b) for a, b in itertools.product(range(n + 1), repeat=2) if a + b <= n]
    )
    expected = stats.multinomial(n, p).pmf(outcomes) * DRAW_COUNT
    observed = np.bincount(draws[:, 0] * 25 + draws[:, 1], minlength=625)[
        outcomes[:, 0] * 25 + outcomes[:, 1]
    ]
    common = expected > 10
    classes = [np.r_[values[common], values[~common].sum()] for values in (observed, expected)]
    assert stats.chisquare(*classes).pvalue > 1e-3


def test_multinomial_with_many_categories_keeps_totals_zeros_and_covariance():
    rng = np.random.default_rng(0)
    p = rng.dirichlet(np.full(700, 5.0))
    p[:40] = p[300] = p[-70:] = 0
    p /= p.sum()
    n = 10**8
    draws = np.asarray(multinomial(KEY, n, p, shape=(1000,)))
    assert (draws.sum(-1) == n).all()
    assert not draws[:, p == 0].any()
    pearson = ((draws - n * p)[:, p > 0] ** 2 / (n * p[p > 0])).sum(-1)
    assert stats.kstest(pearson, stats.chi2((p > 0).sum() - 1).cdf).pvalue > 1e-3


def test_multinomial_agrees_under_vmap_jit_and_eager_calls():
    keys = jax.random.split(KEY, 3)
    n = np.array([0, 30, 10**6])
    p = np.array([[0.25, 0.25, 0.5], [0, 1, 0], [0.125, 0.75, 0.125]])
    # Every distribution with every key and n.
    nested = jax.jit(jax.vmap(jax.vmap(multinomial, (0, 0, None)), (None, None, 0)))(keys, n, p)
    expected = [[multinomial(key, size, row) for key, size in zip(keys, n, strict=True)] for row in p]
    np.testing.assert_array_equal(nested, expected)
    np.testing.assert_array_equal(nested.sum(-1), [n] * 3)


def test_multinomial_under_jit_marks_only_invalid_vectors():
    n = jnp.array([5, -1, 2.5, 5, 5, 5])
    p = jnp.array([[0, 1], [0, 1], [0, 1], [0.5, 0.6], [-1, 2], [jnp.nan, 1]])
    assert jax.jit(multinomial)(KEY, n, p).tolist() == [[0, 5]] + [[-1, -1]] * 5


def test_multinomial_eager_shapes_share_compilations():
    before = samplers._draw_multinomial._cache_size()
    for size in range(33, 64, 5):
        assert multinomial(KEY, np.arange(size), [0.5, 0.5]).sum(-1).tolist() == list(range(size))
    assert samplers._draw_multinomial._cache_size() <= before + 1


@pytest.mark.parametrize(
    ("n", "p", "shape", "message"),
    [
        (5, [1.5, -0.5], None, "not negative"),
        (5, [0.5, 0.6], None, "sum to one, not 1.1"),
        (5, [np.nan, 1], None, "finite"),
        (5, 1.0, None, "shape"),
        (-1, [1.0], None, "integers"),
        (2.5, [1.0], None, "integers"),
        (2**31, [1.0], None, "integers"),
        ([1, 2], [1.0], (3,), "must broadcast"),
    ],
)
def test_multinomial_rejects_invalid_input(n, p, shape, message):
    with pytest.raises(InputError, match=message):
        multinomial(KEY, n, p, shape=shape)


def test_binomial_accepts_integers_and_generators_as_keys():
    def draw(key):
        return binomial(key, 99, 0.5, shape=DRAW_COUNT)

    np.testing.assert_array_equal(draw(7), draw(KEY))
    generator = np.random.default_rng(0)
    np.testing.assert_array_equal(draw(generator), draw(np.random.default_rng(0)))
    assert not np.array_equal(draw(generator), draw(generator))
