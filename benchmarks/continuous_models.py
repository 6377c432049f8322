"""Distributions and parametric models with known answers, for benchmarks and tests."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy.signal import lfilter

import mijax


def draw_correlated(
    generator: np.random.Generator, rho: float, shape: int | tuple[int, ...]
) -> tuple[np.ndarray, ...]:
    """Standard normal samples with correlation ``rho``, whose MI is ``-log(1 - rho**2) / 2``."""
    x, noise = generator.normal(size=shape), generator.normal(size=shape)
    return x, rho * x + np.sqrt(1 - rho**2) * noise


def draw_autoregressive(generator: np.random.Generator, phi: float, n: int) -> np.ndarray:
    """A stationary AR(1) series."""
    shocks = generator.normal(size=n)
    shocks[0] /= np.sqrt(1 - phi**2)
    return lfilter([1], [1, -phi], shocks)


def draw_coupled_series(
    generator: np.random.Generator, coupling: float, n: int, source_phi: float = 0.5, lag: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """An AR(1) source, and ``target[t] = target[t - 1] / 2 + coupling * source[t - lag] + noise``."""
    source = draw_autoregressive(generator, source_phi, n + 50)
    target = lfilter([1], [1, -0.5], coupling * np.roll(source, lag) + generator.normal(size=n + 50))
    return source[50:], target[50:]


#: Nonlinear effects of a confounder ``z`` on two variables, which are conditionally independent given it.
CONFOUNDERS = {
    "sine and square": lambda z, u, v: (np.sin(3 * z) + 0.1 * u, z**2 + 0.1 * v),
    "same sine": lambda z, u, v: (np.sin(3 * z) + 0.02 * u, np.sin(3 * z) + 0.02 * v),
    "variance": lambda z, u, v: (np.exp(z) * u, np.exp(z) * v),
    "jump": lambda z, u, v: (np.sign(z) + 0.1 * u, np.sign(z) + abs(z) + 0.1 * v),
}


def make_normal_model(nodes: int = 64) -> mijax.Model:
    """The parameters are two means, two log deviations and the inverse tanh of the correlation."""

    def log_x(theta: jax.Array, x: jax.Array) -> jax.Array:
        return norm.logpdf(x, theta[0], jnp.exp(theta[2]))

    def log_y(theta: jax.Array, y: jax.Array) -> jax.Array:
        return norm.logpdf(y, theta[1], jnp.exp(theta[3]))

    def log_joint(theta: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        mean = theta[1] + jnp.tanh(theta[4]) * jnp.exp(theta[3] - theta[2]) * (x - theta[0])
        return log_x(theta, x) + norm.logpdf(y, mean, jnp.exp(theta[3]) / jnp.cosh(theta[4]))

    support = mijax.Continuum(-8, 8, nodes)
    return mijax.Model(log_joint, log_x, log_y, x_support=support, y_support=support)


def make_multinomial_model(rows: int, columns: int) -> mijax.Model:
    """The parameters are a table of log odds, of which one is redundant."""

    def compute_probabilities(theta: jax.Array) -> jax.Array:
        return jax.nn.softmax(theta, axis=None)

    return mijax.Model(
        lambda theta, x, y: jnp.log(compute_probabilities(theta)[x, y]),
        lambda theta, x: jnp.log(compute_probabilities(theta).sum(1)[x]),
        lambda theta, y: jnp.log(compute_probabilities(theta).sum(0)[y]),
        x_support=np.arange(rows),
        y_support=np.arange(columns),
    )


def make_shared_parameter_model() -> mijax.Model:
    """One parameter is both the mean of X and the slope of Y, so Theorem 3.1's weight is 1/2 and not 1."""
    support = mijax.Continuum(-9, 9, 48)
    return mijax.Model(
        lambda theta, x, y: norm.logpdf(x - theta) + norm.logpdf(y - theta * (x - theta)),
        lambda theta, x: norm.logpdf(x - theta),
        lambda theta, y: norm.logpdf(y, scale=jnp.sqrt(1 + theta**2)),
        x_support=support,
        y_support=support,
    )
