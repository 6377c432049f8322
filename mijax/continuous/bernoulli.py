"""Mutual information between a measurement and a binary response under a generalised linear model."""

import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from mijax.continuous.samples import (
    attach_variable_names,
    compute_range,
    convert_to_jax,
    get_integer_offset,
    map_pairs,
    map_sequentially,
    mask_incomplete,
    prepare_pair,
    standardize,
)
from mijax.core.arrays import AnyArray, get_array_namespace, get_special_functions, safe_divide, safe_log
from mijax.core.errors import InputError, check_choice
from mijax.inference.results import TabularResult, TestResult, make_result
from mijax.nulls.tails import chi2_logsf

__all__ = ["BernoulliFit", "bernoulli_mi", "bernoulli_test"]

LinkName = Literal["logit", "probit", "cloglog"]
#: Each sample's log-likelihood, its derivative in the linear predictor, and minus its second derivative.
type LikelihoodTerms = tuple[AnyArray, AnyArray, AnyArray]

_MAX_ITERATIONS = 100


class _BernoulliFitFields(NamedTuple):
    mi: AnyArray
    intercept: AnyArray
    slope: AnyArray
    deviance: AnyArray
    null_deviance: AnyArray
    n: AnyArray
    converged: AnyArray
    separated: AnyArray


class BernoulliFit(TabularResult, _BernoulliFitFields):
    """The result of :func:`bernoulli_mi`, with one value per pair in each field.

    Parameters
    ----------
    mi
        ``(null_deviance - deviance) / (2 n)``, in nats.
    intercept, slope
        The maximum-likelihood coefficients.
    deviance, null_deviance
        The deviances of the model with and without the slope.
    n
        The number of complete samples.
    converged
        Whether the likelihood's maximum was found.
    separated
        Whether a threshold on ``x`` splits the responses, so that no maximum exists. ``mi`` and ``deviance``
        are then their limits, ``slope`` is infinite, ``intercept`` is NaN and ``converged`` is False.

    Examples
    --------
    >>> bernoulli_mi([1, 2, 3, 4], [0, 1, 0, 1]).to_frame()[["n", "converged"]]
       n  converged
    0  4       True
    """


class _Link(NamedTuple):
    """A link function, and the likelihood terms of a linear predictor for responses of 0 and 1."""

    compute_predictor: Callable[[AnyArray], AnyArray]
    compute_terms: Callable[[AnyArray, AnyArray], LikelihoodTerms]


class _NewtonState(NamedTuple):
    """``coefficients`` and ``step`` stack intercept and slope; ``decrement`` is twice the predicted gain."""

    coefficients: AnyArray
    log_likelihood: AnyArray
    step: AnyArray
    decrement: AnyArray


def bernoulli_mi(x: ArrayLike, y: ArrayLike, *, link: LinkName = "logit") -> BernoulliFit:
    """Fit ``link(P(y = 1)) = intercept + slope * x``, and estimate MI as the log-likelihood ratio over ``n``.

    Parameters
    ----------
    x
        Predictors with samples along the first axis, each fitted separately. NaN is missing.
    y
        Responses with two labels, of which the later in sorted order is 1.
    link
        ``"logit"``, ``"probit"`` or ``"cloglog"`` (complementary log-log).

    Returns
    -------
    BernoulliFit
        ``mi`` is 0 against a constant, and NaN for a pair with an infinite value, fewer than three complete
        samples or, under jit, more than two labels. ``mi`` and ``deviance`` are differentiable in ``x``.

    References
    ----------
    Brillinger, D. R. (2004). Some data analyses using mutual information, equation 3.19.

    Examples
    --------
    >>> fit = bernoulli_mi([1, 2, 3, 4], [0, 0, 1, 1])
    >>> round(float(fit.mi), 4), bool(fit.separated)
    (0.6931, True)
    """
    return attach_variable_names(convert_to_jax(fit_bernoulli(x, y, link)), x, y)


def bernoulli_test(x: ArrayLike, y: ArrayLike, *, link: LinkName = "logit") -> TestResult:
    """Test each predictor by the drop in deviance, ``2 n MI``, against chi-square; works under jit and vmap.

    The approximation needs about ten of each response. With fewer, use :func:`sample_mi_test`.

    Parameters
    ----------
    x, y, link
        As in :func:`bernoulli_mi`.

    Returns
    -------
    TestResult
        A constant gives a p-value of 1, and a fit that fails gives NaN.

    References
    ----------
    Brillinger, D. R. (2004). Some data analyses using mutual information, Theorem 3.2.

    Examples
    --------
    >>> round(float(bernoulli_test([0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 0, 1, 1, 1]).statistic), 3)
    2.093
    """
    fit = fit_bernoulli(x, y, link)
    statistic = get_array_namespace(fit.mi).where(fit.converged | fit.separated, 2 * fit.n * fit.mi, np.nan)
    return attach_variable_names(make_result(statistic, chi2_logsf(statistic, 1), 1), x, y)


def fit_bernoulli(x: ArrayLike, y: ArrayLike, link: LinkName) -> BernoulliFit:
    """Validate the samples and fit each pair; the fields are float64 NumPy arrays unless traced."""
    check_choice("link", link, LINKS)
    predictors, responses = prepare_pair(x, y, min_samples=3, discrete_y=True)
    fit_pairs = functools.partial(_fit_pairs, link=LINKS[link])
    if (xp := get_array_namespace(responses)) is np:
        if (responses > 1).any():
            raise InputError(
                f"y has {int(np.nanmax(responses)) + 1} labels, but a Bernoulli model needs two. "
                "For more, use kde_mi or knn_mi with discrete_y=True."
            )
        return map_pairs(fit_pairs, predictors, responses)
    # Traced labels are not yet 0 and 1. A third label becomes 2, which makes that pair NaN.
    low, high = compute_range(responses)
    is_success = (responses == high) & ((high > low) | (high == 1))
    codes = xp.where(is_success, 1, xp.where(responses == low, 0, 2 + 0 * responses))
    fit = map_sequentially(fit_pairs, predictors, codes)
    if (offset := get_integer_offset(x)) is None:
        return fit
    offset = xp.broadcast_to(offset[0].astype(float), fit.slope.shape)
    return fit._replace(intercept=fit.intercept - fit.slope * offset)


def _fit_pairs(x: AnyArray, y: AnyArray, link: _Link) -> BernoulliFit:
    xp = get_array_namespace(x, y)
    x, y, n = mask_incomplete(x, y)
    is_present, is_success, is_failure = ~xp.isnan(y), y == 1, y == 0
    scores, mean, deviation = standardize(x)
    is_defined = (n >= 3) & ~xp.isinf(x).any(-1) & (is_success | is_failure | ~is_present).all(-1)
    has_both_labels = is_success.any(-1) & is_failure.any(-1)
    is_variable = is_defined & has_both_labels & (deviation > 0)
    direction, limit = _detect_separation(x, is_success, is_failure)
    separated, is_fitted = is_variable & (direction != 0), is_variable & (direction == 0)
    responses, is_complete = is_success.astype(x.dtype), xp is np and is_present.all()

    def compute_terms(eta: AnyArray) -> LikelihoodTerms:
        terms = link.compute_terms(eta, responses)
        return terms if is_complete else jax.tree.map(lambda term: term * is_present, terms)

    null = _compute_null_log_likelihood(is_success, is_failure)
    null_intercept = link.compute_predictor(responses.sum(-1) / is_present.sum(-1))
    state, converged = _maximize_likelihood(
        compute_terms,
        scores if xp is np else jax.lax.stop_gradient(scores),
        xp.where(has_both_labels, null_intercept, 0),
        is_fitted,
    )
    intercept, slope = xp.where(is_fitted, state.coefficients + state.step, 0)
    if xp is np:
        maximum = state.log_likelihood + state.decrement / 2
    else:
        # By the envelope theorem, the gradient in x needs no derivative of the coefficients.
        maximum = compute_terms(intercept + slope * scores)[0].sum()
    maximum = xp.maximum(xp.where(is_fitted, maximum, xp.where(separated, limit, null)), null)

    slope = xp.where(separated, direction * xp.inf, safe_divide(slope, deviation))
    intercept = xp.where(is_fitted, intercept - slope * mean, xp.where(separated, xp.nan, null_intercept))
    fields = safe_divide(maximum - null, n), intercept, slope, abs(2 * maximum), abs(2 * null)
    mi, intercept, slope, deviance, null_deviance = (xp.where(is_defined, field, xp.nan) for field in fields)
    converged &= is_defined & ~separated
    return BernoulliFit(mi, intercept, slope, deviance, null_deviance, n.astype(int), converged, separated)


def _compute_null_log_likelihood(is_success: AnyArray, is_failure: AnyArray) -> AnyArray:
    """Return the log-likelihood of the marked responses at their observed success rate."""
    counts = get_array_namespace(is_success).stack([is_success.sum(-1), is_failure.sum(-1)])
    return (counts * safe_log(safe_divide(counts, counts.sum(0, keepdims=True)))).sum(0)


def _detect_separation(x: AnyArray, is_success: AnyArray, is_failure: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return 1 or -1 if successes lie above or below all failures, else 0; and the log-likelihood's limit."""
    xp = get_array_namespace(x, is_success)
    ranges = (compute_range(x + xp.where(mask, 0, xp.nan)) for mask in (is_success, is_failure))
    lows, highs = zip(*ranges, strict=True)
    direction = xp.where(lows[0] >= highs[1], 1, xp.where(lows[1] >= highs[0], -1, 0))
    # Only the samples at the threshold contribute to the limit.
    is_threshold = x == xp.maximum(*lows)
    return direction[..., 0], _compute_null_log_likelihood(
        is_success & is_threshold, is_failure & is_threshold
    )


def _maximize_likelihood(
    compute_terms: Callable[[AnyArray], LikelihoodTerms],
    scores: AnyArray,
    intercept: AnyArray,
    mask: AnyArray,
) -> tuple[_NewtonState, AnyArray]:
    """Run Newton's method with step halving from a slope of 0; return the state and whether it converged."""
    xp, epsilon = get_array_namespace(scores), float(np.finfo(scores.dtype).eps)

    def evaluate_at(coefficients: AnyArray, eta: AnyArray) -> _NewtonState:
        log_likelihoods, gradients, weights = compute_terms(eta)
        return _NewtonState(
            coefficients, log_likelihoods.sum(-1), *_compute_newton_step(scores, gradients, weights)
        )

    def is_active(state: _NewtonState) -> AnyArray:
        return mask & ~(state.decrement < -max(epsilon, 1e-10) * state.log_likelihood)

    def should_continue(carry: tuple[_NewtonState, int]) -> AnyArray:
        return is_active(carry[0]).any() & (carry[1] < _MAX_ITERATIONS)

    def take_step(carry: tuple[_NewtonState, int]) -> tuple[_NewtonState, int]:
        state, iteration = carry
        coefficients, active = state.coefficients + state.step, is_active(state)
        trial = evaluate_at(coefficients, coefficients[0, ..., None] + coefficients[1, ..., None] * scores)
        is_accepted = active & (trial.log_likelihood >= state.log_likelihood * (1 + 16 * epsilon))
        halved = state._replace(step=xp.where(active, state.step / 2, state.step))
        return jax.tree.map(functools.partial(xp.where, is_accepted), trial, halved), iteration + 1

    carry = evaluate_at(xp.stack([intercept, 0 * intercept]), intercept[..., None]), 0
    if xp is np:
        while should_continue(carry):
            carry = take_step(carry)
    else:
        carry = jax.lax.while_loop(should_continue, take_step, carry)
    return carry[0], ~is_active(carry[0])


def _compute_newton_step(
    scores: AnyArray, gradients: AnyArray, weights: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Return the step and the Newton decrement. Weighted centring makes the Hessian diagonal."""
    xp = get_array_namespace(scores)
    total_weight, intercept_gradient = weights.sum(-1), gradients.sum(-1)
    centre = xp.vecdot(weights, scores) / total_weight
    centred = scores - centre[..., None]
    slope_gradient = xp.vecdot(gradients, centred)
    intercept, slope = (
        intercept_gradient / total_weight,
        slope_gradient / xp.vecdot(weights * centred, centred),
    )
    return xp.stack(
        [intercept - slope * centre, slope]
    ), intercept * intercept_gradient + slope * slope_gradient


def _compute_logit_terms(eta: AnyArray, y: AnyArray) -> LikelihoodTerms:
    xp, sign = get_array_namespace(eta, y), 2 * y - 1
    log_odds_against = -sign * eta
    # Beyond 40 the log-likelihood is linear to within rounding.
    clipped = xp.minimum(log_odds_against, 40)
    odds = xp.exp(clipped)
    likelihood = 1 / (1 + odds)
    complement = odds * likelihood
    return clipped - log_odds_against - xp.log1p(odds), sign * complement, complement * likelihood


def _compute_probit_terms(eta: AnyArray, y: AnyArray) -> LikelihoodTerms:
    xp, sign = get_array_namespace(eta, y), 2 * y - 1
    z = sign * eta
    log_likelihood = get_special_functions(z).log_ndtr(z)
    mills_ratio = xp.exp(-(z * z + math.log(2 * math.pi)) / 2 - log_likelihood)
    return log_likelihood, sign * mills_ratio, xp.clip(mills_ratio * (mills_ratio + z), 0, 1)


def _compute_cloglog_terms(eta: AnyArray, y: AnyArray) -> LikelihoodTerms:
    xp = get_array_namespace(eta, y)
    rate = xp.exp(xp.clip(eta, -30, 40))
    probability = -xp.expm1(-rate)
    ratio, hazard = y * rate * (1 - probability) / probability, (1 - y) * rate * (eta > -30)
    log_likelihood = y * (xp.log(probability) + xp.minimum(eta + 30, 0)) - hazard
    return log_likelihood, ratio - hazard, ratio * (ratio + rate - 1) + hazard


def _compute_cloglog(probability: AnyArray) -> AnyArray:
    xp = get_array_namespace(probability)
    return xp.log(-xp.log1p(-probability))


LINKS = {
    "logit": _Link(lambda p: get_special_functions(p).logit(p), _compute_logit_terms),
    "probit": _Link(lambda p: get_special_functions(p).ndtri(p), _compute_probit_terms),
    "cloglog": _Link(_compute_cloglog, _compute_cloglog_terms),
}
