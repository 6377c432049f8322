"""Maximum-likelihood estimates and tests of mutual information in a user's parametric model."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from scipy import integrate, optimize, special

from mijax.continuous.models import (
    MAX_QUADRATURE_ERROR,
    Continuum,
    Model,
    Parameters,
    compute_log_densities,
    compute_mi_at_nodes,
    compute_quadrature_error,
    make_nodes,
    make_quadrature_error,
    replace_impossible_nodes,
)
from mijax.continuous.samples import align_inputs, check_not_traced, convert_to_floats, move_samples_last
from mijax.core.arrays import AnyArray, round_up_to_bucket
from mijax.core.errors import InputError, check_fraction
from mijax.core.keys import Seed, as_key
from mijax.inference.results import TestResult, make_result
from mijax.nulls.tails import chi2_logsf

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["ModelFit", "fit_model"]

#: A loss's value, gradient and Hessian at a parameter vector.
type LossDerivatives = Callable[[np.ndarray], tuple[AnyArray, AnyArray, AnyArray]]

_MIN_PADDED_ROWS = 256
_MAX_ITERATIONS = 500
_MIN_EIGENVALUE = 1e-9
_UNDEFINED_TEST = make_result(np.nan, np.nan, np.nan)


class ModelFit(NamedTuple):
    """The result of :func:`fit_model`. Estimates are in nats; numbers refer to Brillinger (2004).

    Attributes
    ----------
    theta
        The maximum-likelihood parameters, in the structure of ``start``.
    mi
        The model's mutual information at ``theta`` (3.7).
    sample_mi
        The mean of ``log[p(x, y) / (p(x) p(y))]`` over the samples (3.18).
    converged, message
        Whether the likelihood's maximum was found, and why any result is NaN.
    standard_error, low, high
        The standard error and confidence limits of ``mi``, for dependent variables (Theorem 3.1a).
    likelihood_ratio_mi
        The log-likelihood ratio against the best independent model, divided by ``n`` (3.19).
    test, weights
        The test of ``2 n mi`` against ``sum(weights * Z**2)`` (Theorem 3.1b).
    likelihood_ratio_test
        The test of ``2 n likelihood_ratio_mi`` against chi-square (Theorem 3.2).
    """

    theta: Parameters
    mi: float
    sample_mi: float
    converged: bool
    message: str
    standard_error: float = np.nan
    low: float = np.nan
    high: float = np.nan
    likelihood_ratio_mi: float = np.nan
    test: TestResult = _UNDEFINED_TEST
    weights: np.ndarray = np.empty(0)
    likelihood_ratio_test: TestResult = _UNDEFINED_TEST

    def to_frame(self) -> "pd.DataFrame":
        """Return one row with the scalar fields, ``dof``, ``pvalue`` and ``likelihood_ratio_pvalue``."""
        import pandas as pd

        scalars = {
            name: value for name, value in self._asdict().items() if name != "theta" and np.isscalar(value)
        }
        tests = {"dof": self.test.dof, "pvalue": self.test.pvalue}
        return pd.DataFrame(
            [scalars | tests | {"likelihood_ratio_pvalue": self.likelihood_ratio_test.pvalue}]
        )

    def _repr_html_(self) -> str | None:
        return self.to_frame()._repr_html_()


class _Observations(NamedTuple):
    """Complete observations, padded with zero-weight copies so that sample sizes share compilations."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray


class _Expectations(NamedTuple):
    mi: AnyArray
    gradient: AnyArray
    information: AnyArray
    excess_information: AnyArray
    quadrature_error: AnyArray


def fit_model(
    model: Model, x: ArrayLike, y: ArrayLike, *, start: Parameters, level: float = 0.95, seed: Seed = 0
) -> ModelFit:
    """Fit a model by maximum likelihood in float64, then estimate its MI and test for independence.

    The best independent member of the model and the tests' degrees of freedom are found numerically.

    Parameters
    ----------
    model
        The log-densities. Reuse one :class:`Model` object to reuse its compiled derivatives.
    x, y
        Observations along the first axis; each may be a vector. Those with a NaN are excluded.
    start
        Initial parameters: an array or a pytree of arrays. Redundant parameters are allowed.
    level
        The confidence level of ``low`` and ``high``.
    seed
        An integer, a JAX key or a NumPy generator, for a model with ``sample``.

    Returns
    -------
    ModelFit
        A fit that does not converge issues a warning, and has no interval and no tests.

    References
    ----------
    Brillinger, D. R. (2004). Some data analyses using mutual information, Theorems 3.1 and 3.2.

    Examples
    --------
    >>> def log_margin(theta, value):
    ...     return jnp.log(0.5)
    >>> def log_joint(theta, x, y):
    ...     return jax.nn.log_sigmoid(jnp.where(x == y, theta, -theta)) - jnp.log(2)
    >>> model = Model(log_joint, log_margin, log_margin, x_support=[0, 1], y_support=[0, 1])
    >>> round(fit_model(model, [0, 0, 1, 1], [0, 0, 1, 0], start=0.0).mi, 4)
    0.1308
    """
    check_not_traced(x, y, alternative="mijax.model_mi")
    check_fraction("level", level)
    key, data = as_key(seed, "seed"), _prepare_observations(model, *align_inputs(x=x, y=y))
    n = int(np.count_nonzero(data.weights))
    with jax.enable_x64(True):
        template = jax.tree.map(lambda leaf: convert_to_floats(leaf, "start"), start, is_leaf=_is_number_list)
        initial, unravel = ravel_pytree(template)
        if not initial.size:
            raise InputError("start contains no parameters. For a fixed distribution, use mijax.model_mi.")
        compute_loss = functools.partial(_differentiate_loss, model, template, data)
        solution, failure = _minimize_loss(functools.partial(compute_loss, data, 0.0), np.asarray(initial), n)
        theta = jax.device_get(unravel(jnp.asarray(solution)))
        expected = jax.device_get(_compute_expectations(model, theta, key))
        log_joint, log_product = map(float, _average_log_densities(model, theta, data))
        fit = ModelFit(theta, float(expected.mi), log_joint - log_product, not failure, "")
        is_accurate = expected.quadrature_error <= MAX_QUADRATURE_ERROR
        if failure:
            message = f"The fit did not converge: {failure}. Try another start or another model."
            warnings.warn(message, stacklevel=2)
            return fit._replace(mi=fit.mi if is_accurate else np.nan, message=message)
        if not is_accurate:
            raise make_quadrature_error(expected.quadrature_error)
        error = float(
            np.linalg.norm(expected.gradient @ _compute_whitening(expected.information)) / np.sqrt(n)
        )
        margin = float(special.ndtri((1 + level) / 2)) * error
        fit = fit._replace(standard_error=error, low=max(fit.mi - margin, 0.0), high=fit.mi + margin)

        # Independence is imposed by a growing penalty, also on combinations that dependent data lack.
        permuted, solution = (
            data._replace(y=np.random.default_rng(0).permutation(data.y)),
            np.asarray(initial),
        )
        for penalty in (1.0, 1e5):
            solution, failure = _minimize_loss(
                functools.partial(compute_loss, permuted, penalty), solution, n
            )
        null_theta = jax.device_get(unravel(jnp.asarray(solution)))
        if not abs(np.subtract(*_average_log_densities(model, null_theta, permuted))) < 1e-5:
            failure = "the model has no member"
        if failure:
            return fit._replace(message=f"There are no tests, because under independence {failure}.")
        ratio = max(log_joint - float(_average_log_densities(model, null_theta, data)[1]), 0.0)
        return _add_tests(fit, ratio, jax.device_get(_compute_expectations(model, null_theta, key)), n)


def _is_number_list(node: object) -> bool:
    return isinstance(node, list) and all(np.isscalar(item) or _is_number_list(item) for item in node)


def _prepare_observations(model: Model, x: ArrayLike, y: ArrayLike) -> _Observations:
    arrays = convert_to_floats(x, "x"), convert_to_floats(y, "y")
    is_missing = [
        np.isnan(a).any(tuple(range(a.ndim - 1))) for a in move_samples_last(*arrays, min_samples=2)
    ]
    complete = np.flatnonzero(~np.logical_or(*is_missing))
    if len(complete) < 2:
        raise InputError(f"A fit needs at least 2 observations without NaN; there are {len(complete)}.")
    indices = np.resize(complete, round_up_to_bucket(max(len(complete), _MIN_PADDED_ROWS)))
    return _Observations(
        _cast_to_support(arrays[0][indices], np.asarray(x).dtype, model.x_support, "x"),
        _cast_to_support(arrays[1][indices], np.asarray(y).dtype, model.y_support, "y"),
        (np.arange(len(indices)) < len(complete)) / len(complete),
    )


def _cast_to_support(
    values: np.ndarray, input_dtype: np.dtype, support: Continuum | ArrayLike | None, name: str
) -> np.ndarray:
    """Validate ``values`` and restore an integer dtype, so that a model can index with them."""
    if np.isinf(values).any():
        raise InputError(f"{name} contains an infinite value, which no model can fit. Replace it with NaN.")
    if support is None:
        return values.astype(int) if input_dtype.kind in "biu" else values
    if isinstance(support, Continuum):
        return values
    if not (is_known := np.isin(values, np.asarray(support))).all():
        raise InputError(
            f"{name} contains {values[~is_known][0]}, which is not in {name}_support. Add it there."
        )
    return values.astype(np.asarray(support).dtype)


def _add_tests(fit: ModelFit, ratio: float, null: _Expectations, n: int) -> ModelFit:
    basis = _compute_whitening(null.information)
    weights = np.linalg.eigvalsh(basis.T @ null.excess_information @ basis)[::-1]
    weights = weights[weights > 1e-6]
    statistic, dof = 2 * n * fit.mi, len(weights)
    return fit._replace(
        likelihood_ratio_mi=ratio,
        test=make_result(statistic, compute_weighted_chi2_logsf(statistic, weights), dof),
        weights=weights,
        likelihood_ratio_test=make_result(2 * n * ratio, chi2_logsf(2 * n * ratio, dof), dof),
    )


@functools.partial(jax.jit, static_argnums=0)
def _average_log_densities(
    model: Model, theta: Parameters, data: _Observations
) -> tuple[jax.Array, jax.Array]:
    return jax.tree.map(data.weights.dot, compute_log_densities(model, theta, data.x, data.y))


@functools.partial(jax.jit, static_argnums=0)
def _differentiate_loss(
    model: Model,
    template: Parameters,
    data: _Observations,
    permuted: _Observations,
    penalty: float,
    flat: AnyArray,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return value, gradient and Hessian. One compilation serves the full (penalty 0) and null fits."""
    both = jax.tree.map(lambda *parts: jnp.concatenate(parts), data, permuted)

    def compute_loss(flat: jax.Array) -> jax.Array:
        joint, product = compute_log_densities(model, ravel_pytree(template)[1](flat), both.x, both.y)
        log_likelihood = data.weights @ jnp.where(penalty > 0, product, joint)[: len(data.x)]
        return penalty * (both.weights @ (joint - product) ** 2) / 2 - log_likelihood

    (value, gradient), apply_jvp = jax.linearize(jax.value_and_grad(compute_loss), flat)
    return value, gradient, jax.lax.map(lambda direction: apply_jvp(direction)[1], jnp.eye(len(flat)))


@functools.partial(jax.jit, static_argnums=0)
def _compute_expectations(model: Model, theta: Parameters, key: jax.Array) -> _Expectations:
    flat, unravel = ravel_pytree(theta)
    nodes = replace_impossible_nodes(model, theta, make_nodes(model, theta, key))
    masses = jnp.exp(compute_log_densities(model, theta, nodes.x, nodes.y)[0] + nodes.log_weight)
    mi, gradient = jax.value_and_grad(lambda flat: compute_mi_at_nodes(model, unravel(flat), nodes))(flat)
    joint, product = jax.jacfwd(lambda flat: compute_log_densities(model, unravel(flat), nodes.x, nodes.y))(
        flat
    )
    # At independence, J_XY - J_X - J_Y is the covariance of the joint score minus the marginal scores.
    information, excess = (scores.T @ (masses[:, None] * scores) for scores in (joint, joint - product))
    return _Expectations(mi, gradient, information, excess, compute_quadrature_error(model, theta))


def _minimize_loss(differentiate: LossDerivatives, start: np.ndarray, n: int) -> tuple[np.ndarray, str]:
    """Run SciPy's trust-region Newton method; return the solution and the reason for any failure."""

    @functools.lru_cache(maxsize=4)
    def evaluate_bytes(point: bytes) -> tuple[float, np.ndarray, np.ndarray]:
        value, gradient, hessian = map(np.asarray, differentiate(np.frombuffer(point)))
        if np.isfinite(value) and np.isfinite(gradient).all() and np.isfinite(hessian).all():
            # The ridge prevents steps along redundant parameters.
            return float(value), gradient, hessian + np.diag(abs(hessian.diagonal())) * _MIN_EIGENVALUE / 100
        return np.inf, np.zeros(len(start)), np.eye(len(start))

    def evaluate_at(point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        return evaluate_bytes(point.tobytes())

    def stop_if_converged(intermediate_result: optimize.OptimizeResult) -> None:
        if _compute_newton_step(*evaluate_at(intermediate_result.x)[1:])[1] < 1e-14:
            raise StopIteration

    if evaluate_at(start)[0] == np.inf:
        return start, "the log-likelihood or its derivatives are not finite at the starting values"
    with np.errstate(all="ignore"):
        solution = optimize.minimize(
            lambda point: evaluate_at(point)[:2],
            start,
            method="trust-exact",
            jac=True,
            hess=lambda point: evaluate_at(point)[2],
            callback=stop_if_converged,
            options={"gtol": 1e-30, "maxiter": _MAX_ITERATIONS, "max_trust_radius": 1e15},
        ).x
    return solution, _diagnose_solution(evaluate_at, solution, n)


def _diagnose_solution(evaluate_at: LossDerivatives, point: np.ndarray, n: int) -> str:
    _, gradient, hessian = evaluate_at(point)
    step, decrement = _compute_newton_step(gradient, hessian)
    if n * decrement > 1e-4:
        return "the likelihood was still increasing at the last iteration"
    if _decompose_scaled(hessian)[1][0] < -1e-5:
        return "the optimiser stopped at a saddle point"
    # If the supremum is at infinity, each Newton step removes most of the curvature.
    if step @ evaluate_at(point + step)[2] @ step < 0.7 * step @ hessian @ step:
        return "the likelihood is highest at infinite parameters, as with separation or an empty cell"
    return ""


def _decompose_scaled(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Scale to a unit diagonal, which removes units; return the scale and the eigendecomposition."""
    diagonal = abs(matrix.diagonal())
    scale = np.where(diagonal > 0, diagonal, 1) ** -0.5
    return scale, *np.linalg.eigh(scale[:, None] * matrix * scale)


def _compute_whitening(matrix: np.ndarray) -> np.ndarray:
    """Return ``W`` with ``W.T @ matrix @ W = I``, excluding the null space of ``matrix``."""
    scale, values, vectors = _decompose_scaled(matrix)
    return scale[:, None] * vectors[:, values > _MIN_EIGENVALUE] / np.sqrt(values[values > _MIN_EIGENVALUE])


def _compute_newton_step(gradient: np.ndarray, hessian: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the Newton step, and the Newton decrement including directions without curvature."""
    scale, values, vectors = _decompose_scaled(hessian)
    slopes = (scale * gradient) @ vectors
    steps = slopes / np.maximum(values, _MIN_EIGENVALUE)
    return -scale * (vectors @ np.where(values > _MIN_EIGENVALUE, steps, 0)), slopes @ steps


def compute_weighted_chi2_logsf(statistic: float, weights: np.ndarray) -> float:
    """Return ``log P(sum(weights * Z**2) >= statistic)`` for positive weights and standard normal ``Z``.

    The moment generating function is inverted along a ray from its saddlepoint, which keeps the relative
    error small in the far tail.
    """
    if len(weights) == 0 or np.ptp(weights) <= 1e-9 * weights.max():
        return float(chi2_logsf(statistic / max(weights, default=1), len(weights)))
    q, w = statistic / weights.max(), weights / weights.max()
    if q < 1e-12:
        return 0.0

    def compute_exponent(s: complex) -> complex:
        return -np.log(1 - 2 * w * s).sum() / 2 - s * q - np.log(s)

    saddle = optimize.brentq(
        lambda s: (w / (1 - 2 * w * s)).sum() - q - 1 / s, 1e-15, 0.5 - 1e-15, xtol=1e-16
    )
    width = (2 * ((w / (1 - 2 * w * saddle)) ** 2).sum() + saddle**-2) ** -0.5
    peak = compute_exponent(saddle).real

    def compute_integrand(log_distance: float) -> float:
        # A ray to the right of the vertical makes the integrand decay exponentially.
        step = (0.5 + 1j) * width * math.exp(log_distance)
        return (step * np.exp(compute_exponent(saddle + step) - peak)).imag

    area = integrate.quad(compute_integrand, -25, 35, points=[-5, 0, 2, 5], epsabs=0, epsrel=1e-7, limit=200)[
        0
    ]
    return min(peak + math.log(area / math.pi), 0.0)
