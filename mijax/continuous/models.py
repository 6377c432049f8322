"""Parametric models written as JAX log-densities, their mutual information, and the bound that it implies."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mijax.continuous.gaussian import LOG_2_PI_E
from mijax.continuous.samples import convert_to_floats
from mijax.core.arrays import AnyArray, is_traced
from mijax.core.errors import InputError, check_integer
from mijax.core.keys import Seed, as_key

__all__ = ["Continuum", "Model", "information_r2", "model_mi", "prediction_bound"]

#: Model parameters: an array, or any pytree of arrays.
type Parameters = Any

MAX_QUADRATURE_ERROR = 1e-3
_MAX_NODES = 1 << 22


@dataclasses.dataclass(frozen=True)
class Continuum:
    """The support of a continuous variable, integrated by Gauss-Legendre quadrature.

    Parameters
    ----------
    low, high
        Finite limits that contain all but a negligible part of the probability.
    nodes
        The number of quadrature nodes, from 2 to 2,048. Stronger dependence needs more.

    Examples
    --------
    >>> Continuum(-8, 8, nodes=64)
    Continuum(low=-8, high=8, nodes=64)
    """

    low: float
    high: float
    nodes: int = 200

    def __post_init__(self) -> None:
        check_integer("nodes", self.nodes, 2, 2048)
        if not -math.inf < self.low < self.high < math.inf:
            raise InputError(f"A Continuum needs finite limits with low < high, not {self.low}, {self.high}.")


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A family of joint distributions. Each function handles one observation, and must be differentiable.

    ``theta`` is an array, or any pytree of arrays, of unconstrained parameters. Expectations are taken
    either over the two supports or over draws from ``sample``.

    Parameters
    ----------
    log_joint
        ``log_joint(theta, x, y)``: the logarithm of the density, the probability, or a hybrid of the two.
    log_x, log_y
        ``log_x(theta, x)`` and ``log_y(theta, y)``: the same for the margins.
    x_support, y_support
        A :class:`Continuum`, or the values of a discrete variable.
    sample
        ``sample(theta, key)`` draws one ``(x, y)``. Use it for vectors and heavy tails.
    draws
        The number of Monte Carlo draws from ``sample``.

    Examples
    --------
    >>> def log_margin(theta, value):
    ...     return jnp.log(0.5)
    >>> def log_joint(theta, x, y):
    ...     return jnp.log(jnp.where(x == y, theta, 1 - theta) / 2)
    >>> model = Model(log_joint, log_margin, log_margin, x_support=[0, 1], y_support=[0, 1])
    """

    log_joint: Callable[[Parameters, Array, Array], Array]
    log_x: Callable[[Parameters, Array], Array]
    log_y: Callable[[Parameters, Array], Array]
    _: dataclasses.KW_ONLY
    x_support: Continuum | ArrayLike | None = None
    y_support: Continuum | ArrayLike | None = None
    sample: Callable[[Parameters, Array], tuple[Array, Array]] | None = None
    draws: int = 100_000

    def __post_init__(self) -> None:
        check_integer("draws", self.draws, 2, _MAX_NODES)
        conditions = [self.x_support is not None, self.y_support is not None, self.sample is None]
        if any(conditions) != all(conditions):
            raise InputError("A Model needs either x_support and y_support, or sample, to take expectations.")


class Nodes(NamedTuple):
    """Points at which ``E f = sum(exp(log_weight + log_joint) * f)``."""

    x: AnyArray
    y: AnyArray
    log_weight: AnyArray


def model_mi(model: Model, theta: Parameters, *, key: Seed | None = None) -> Float[Array, ""]:
    """Compute the mutual information ``E log[p(X, Y) / (p(X) p(Y))]`` of a model; works under jit and grad.

    Parameters
    ----------
    model
        The log-densities, with supports or a sampler.
    theta
        The parameters.
    key
        A JAX key, an integer or a NumPy generator. Required for a model with ``sample``.

    Returns
    -------
    Array
        The mutual information in nats.

    Raises
    ------
    InputError
        If summing the joint density over the supports does not reproduce both margins to within 0.001, as
        with too few ``nodes`` or too narrow limits. Under a transformation the result is NaN instead.

    References
    ----------
    Brillinger, D. R. (2004). Some data analyses using mutual information, equation 3.6.

    Examples
    --------
    >>> def log_margin(theta, value):
    ...     return jnp.log(0.5)
    >>> def log_joint(theta, x, y):
    ...     return jnp.log(jnp.where(x == y, theta, 1 - theta) / 2)
    >>> model = Model(log_joint, log_margin, log_margin, x_support=[0, 1], y_support=[0, 1])
    >>> round(float(model_mi(model, 0.75)), 4)
    0.1308
    """
    if model.sample is not None and key is None:
        raise InputError("A Model with sample needs key=: a JAX random key, an integer or a NumPy Generator.")
    constant_theta = jax.lax.stop_gradient(theta)
    mi = compute_mi_at_nodes(model, theta, make_nodes(model, constant_theta, key))
    error = compute_quadrature_error(model, constant_theta)
    if not is_traced(mi) and not error <= MAX_QUADRATURE_ERROR:
        raise make_quadrature_error(float(error))
    # A factor, unlike a selection, also makes the gradient NaN.
    return mi * jnp.where(error <= MAX_QUADRATURE_ERROR, 1, jnp.nan)


def prediction_bound(*, entropy: ArrayLike, mi: ArrayLike) -> Float[Array, "*batch"]:
    """Compute the least mean squared error, ``exp(2 (entropy - mi)) / (2 pi e)``, of predicting Y from X.

    Parameters
    ----------
    entropy
        The differential entropy of Y in nats, from :func:`knn_entropy` or :func:`gaussian_entropy`.
    mi
        The mutual information of X and Y in nats. An underestimate makes the bound too high.

    Returns
    -------
    Array
        The bound, in squared units of Y.

    References
    ----------
    Brillinger, D. R. (2004). Some data analyses using mutual information, equation 3.4.

    Examples
    --------
    >>> round(float(prediction_bound(entropy=1.41894, mi=0.22314)), 3)  # Unit variance, correlation 0.6.
    0.64
    """
    entropy, mi = jnp.broadcast_arrays(convert_to_floats(entropy, "entropy"), convert_to_floats(mi, "mi"))
    return jnp.exp(2 * (entropy - mi) - LOG_2_PI_E)


def information_r2(mi: ArrayLike) -> Float[Array, "*batch"]:
    """Compute Joe's ``1 - exp(-2 mi)``, which is the squared correlation for normal variables.

    Parameters
    ----------
    mi
        Mutual information in nats.

    Returns
    -------
    Array
        Values from 0 to 1, in the shape of ``mi``.

    References
    ----------
    Brillinger, D. R. (2004). Some data analyses using mutual information, equation 3.5.

    Examples
    --------
    >>> round(float(information_r2(0.22314)), 3)
    0.36
    """
    return -jnp.expm1(-2 * convert_to_floats(mi, "mi"))


def make_nodes(model: Model, theta: Parameters, key: Seed | None) -> Nodes:
    """Return nodes for expectations near ``theta``. Draws are importance-weighted, so need no derivative."""
    if model.sample is not None:
        assert key is not None
        x, y = jax.vmap(model.sample, (None, 0))(theta, jax.random.split(as_key(key), model.draws))
        return Nodes(x, y, -jax.vmap(model.log_joint, (None, 0, 0))(theta, x, y) - math.log(model.draws))
    (x, x_weights), (y, y_weights) = _make_rule(model.x_support), _make_rule(model.y_support)
    if not 0 < len(x) * len(y) <= _MAX_NODES:
        raise InputError(
            f"The supports have {len(x)} × {len(y)} points. Give 1 to {_MAX_NODES:,}, or use sample."
        )
    i, j = np.indices((len(x), len(y))).reshape(2, -1)
    return Nodes(x[i], y[j], np.log(x_weights[i] * y_weights[j]))


def _make_rule(support: Continuum | ArrayLike | None) -> tuple[AnyArray, np.ndarray]:
    """Return the quadrature points and weights of a support."""
    if not isinstance(support, Continuum):
        values = np.atleast_1d(np.asarray(support))
        return values, np.ones(len(values))
    points, weights = _compute_legendre_rule(support.nodes)
    half_width = (support.high - support.low) / 2
    return support.low + half_width * (points + 1), half_width * weights


_compute_legendre_rule = functools.lru_cache(maxsize=8)(np.polynomial.legendre.leggauss)


def compute_quadrature_error(model: Model, theta: Parameters) -> Array:
    """Return the largest error of the total mass and, in L1 norm, of the two margins; 0 for a sampler.

    The total alone is insufficient: errors of opposite sign along a narrow ridge cancel in it.
    """
    if model.sample is not None:
        return jnp.zeros(())
    nodes = make_nodes(model, theta, None)
    x_rule, y_rule = _make_rule(model.x_support), _make_rule(model.y_support)
    log_joint = compute_log_densities(model, theta, nodes.x, nodes.y)[0]
    masses = jnp.exp(log_joint + nodes.log_weight).reshape(len(x_rule[0]), -1)
    margin_errors = (
        abs(masses.sum(axis) - weights * jnp.exp(jax.vmap(log_margin, (None, 0))(theta, points))).sum()
        for axis, log_margin, (points, weights) in ((1, model.log_x, x_rule), (0, model.log_y, y_rule))
    )
    return jnp.stack([abs(masses.sum() - 1), *margin_errors]).max()


def make_quadrature_error(error: float) -> InputError:
    """Return the error for supports over which the model cannot be integrated."""
    return InputError(
        f"Summed over the supports, the joint density differs from a total of 1 or from its margins by "
        f"{error:.3g}. Increase the nodes of each Continuum, widen the supports, or normalise the "
        "log-densities."
    )


def compute_log_densities(model: Model, theta: Parameters, x: AnyArray, y: AnyArray) -> tuple[Array, Array]:
    """Return each observation's ``log p(x, y)`` and ``log p(x) + log p(y)``."""

    def evaluate_observation(x: Array, y: Array) -> tuple[Array, Array]:
        values = model.log_joint(theta, x, y), model.log_x(theta, x), model.log_y(theta, y)
        if any(jnp.ndim(value) for value in values):
            shapes = [jnp.shape(value) for value in values]
            raise InputError(
                f"log_joint, log_x and log_y must return one number per observation, not shapes {shapes}."
            )
        return values[0], values[1] + values[2]

    return jax.vmap(evaluate_observation)(x, y)


def replace_impossible_nodes(model: Model, theta: Parameters, nodes: Nodes) -> Nodes:
    """Replace each node of probability 0 by a zero-weight copy of the mode, which keeps gradients finite."""
    log_joint = compute_log_densities(model, theta, nodes.x, nodes.y)[0]
    log_mass = jax.lax.stop_gradient(log_joint + nodes.log_weight)
    is_impossible = jnp.exp(log_mass) == 0
    indices = jnp.where(is_impossible, log_mass.argmax(), jnp.arange(len(log_mass)))
    x, y = jnp.asarray(nodes.x)[indices], jnp.asarray(nodes.y)[indices]
    return Nodes(x, y, jnp.where(is_impossible, -jnp.inf, nodes.log_weight))


def compute_mi_at_nodes(model: Model, theta: Parameters, nodes: Nodes) -> Array:
    """Return the model's mutual information as a weighted sum over ``nodes``."""
    nodes = replace_impossible_nodes(model, theta, nodes)
    log_joint, log_product = compute_log_densities(model, theta, nodes.x, nodes.y)
    return (jax.nn.softmax(log_joint + nodes.log_weight) * (log_joint - log_product)).sum()
