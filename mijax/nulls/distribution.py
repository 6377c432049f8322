"""Representations of a null distribution: a shifted gamma, a tabulated log tail, and a list of atoms."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike
from scipy import special

from mijax.core.arrays import AnyArray, deviance, get_array_namespace
from mijax.nulls.monte_carlo import compute_tie_tolerance
from mijax.nulls.tails import chi2_logsf, chi2_logsf_on_device

_MAX_ATOMS = 400
_MIN_ATOM_PROBABILITY = 1e-22


class ShiftedGamma(NamedTuple):
    """The shifted gamma distribution with three given cumulants; the fields are arrays of one shape."""

    mean: AnyArray
    variance: AnyArray
    third_cumulant: AnyArray

    def take(self, index: np.ndarray | np.integer) -> "ShiftedGamma":
        """Return the distributions at ``index``."""
        return ShiftedGamma(*(field[index] for field in self))

    def logsf(self, values: AnyArray) -> AnyArray:
        """Return ``log P(statistic >= values)``; traceable."""
        scale, dof = self._get_chi2_parameters()
        logsf = chi2_logsf if get_array_namespace(values, *self) is np else chi2_logsf_on_device
        return logsf(dof + (values - self.mean) / scale, dof)

    def invert_logsf(self, log_tail: np.ndarray) -> np.ndarray:
        """Return the values at which :meth:`logsf` equals ``log_tail``."""
        scale, dof = self._get_chi2_parameters()
        return self.mean + scale * (special.chdtri(dof, np.exp(log_tail)) - dof)

    def _get_chi2_parameters(self) -> tuple[AnyArray, AnyArray]:
        scale = self.third_cumulant / (4 * self.variance)
        return scale, self.variance / (2 * scale**2)


class NullDistribution(NamedTuple):
    """The null distribution of a statistic. It is a pytree, so it can be an argument of a jitted function.

    Attributes
    ----------
    values, log_tails
        Ascending knots, and ``log P(statistic >= value)`` at each. The tail is interpolated between them.
    dof
        The degrees of freedom of the chi-square tail that extrapolates beyond the last knot.
    min_expected_count
        For Pearson's statistic, whose far tail is that of the cell with this expected count; else infinite.
    gamma
        The distribution below the first knot. Without it, the tail there is 1.
    """

    values: AnyArray
    log_tails: AnyArray
    dof: int
    min_expected_count: float = math.inf
    gamma: ShiftedGamma | None = None

    def logsf(self, values: ArrayLike) -> AnyArray:
        """Return the log p-value of each statistic: finite and non-increasing.

        The result is a JAX array if ``values`` or the distribution is one, and NumPy float64 otherwise.
        """
        xp = get_array_namespace(values, self.values)
        values, knots = xp.asarray(values, float), xp.asarray(self.values, float)
        # A statistic that is tied with a knot takes that knot's tail, however steep the next step is.
        tolerance = compute_tie_tolerance(values)
        nearest = knots.take(xp.searchsorted(knots, values - tolerance), mode="clip")
        values = xp.where(abs(nearest - values) <= tolerance, nearest, values)
        log_tails = xp.asarray(xp.interp(values, knots, xp.asarray(self.log_tails, float), left=0))
        if self.gamma is not None:
            log_tails = _replace_where(values <= knots[0], self.gamma.logsf, values, log_tails)
        return _replace_where(values > knots[-1], self._extrapolate, values, log_tails)

    def extend(self, values: np.ndarray, log_tails: np.ndarray) -> "NullDistribution":
        """Return this distribution with those knots appended that lie beyond and below its last one."""
        is_new = (values > self.values[-1] + compute_tie_tolerance(values)) & (log_tails < self.log_tails[-1])
        return self._replace(
            values=np.concatenate([self.values, values[is_new]]),
            log_tails=np.concatenate([self.log_tails, log_tails[is_new]]),
        )

    def _extrapolate(self, values: AnyArray) -> AnyArray:
        """Continue from the last knot with the slope that a chi-square tail has at the same p-value."""
        xp = get_array_namespace(values)
        excess = self._convert_to_deviance(values) - self._convert_to_deviance(xp.asarray(self.values[-1]))
        neg_log_tail = xp.maximum(-self.log_tails[-1] - 2, 1)
        quantile = self.dof + 2 * xp.sqrt(self.dof * neg_log_tail) + 2 * neg_log_tail
        return self.log_tails[-1] + (self.dof * xp.log1p(excess / quantile) - excess) / 2

    def _convert_to_deviance(self, values: AnyArray) -> AnyArray:
        """For Pearson's statistic, return the deviance of the rarest cell when it alone gives ``values``."""
        xp = get_array_namespace(values)
        is_pearson = xp.isfinite(self.min_expected_count)
        expected = xp.where(is_pearson, self.min_expected_count, 1.0)
        return xp.where(
            is_pearson, 2 * deviance(expected + xp.sqrt(abs(values) * expected), expected), values
        )


def _replace_where(
    mask: AnyArray, function: Callable[[AnyArray], AnyArray], values: AnyArray, result: AnyArray
) -> AnyArray:
    """Return ``where(mask, function(values), result)``; NumPy evaluates the selected values only."""
    xp = get_array_namespace(values)
    if xp is not np:
        return xp.where(mask, function(values), result)
    if mask.any():
        result[mask] = function(values[mask])
    return result


class DiscreteDistribution(NamedTuple):
    """Distinct ascending values with their probabilities, and whether they are exact."""

    values: np.ndarray
    probabilities: np.ndarray
    is_exact: bool

    @classmethod
    def from_atoms(
        cls, values: np.ndarray, probabilities: np.ndarray, is_exact: bool
    ) -> "DiscreteDistribution":
        """Sort atoms, merge the tied ones and drop the negligible ones."""
        order = np.flatnonzero(probabilities > _MIN_ATOM_PROBABILITY)
        order = order[np.argsort(values[order])]
        starts = np.flatnonzero(mark_distinct_values(values[order]))
        return cls(values[order[starts]], np.add.reduceat(probabilities[order], starts), is_exact)

    def convolve(self, other: "DiscreteDistribution") -> "DiscreteDistribution":
        """Return the distribution of the sum of two independent variables."""
        first, second = self.coarsen(), other.coarsen()
        return self.from_atoms(
            np.add.outer(first.values, second.values).ravel(),
            np.outer(first.probabilities, second.probabilities).ravel(),
            first.is_exact and second.is_exact,
        )

    def sum_copies(self, copy_count: int) -> "DiscreteDistribution":
        """Return the distribution of the sum of independent copies, by repeated doubling."""
        if copy_count == 1:
            return self
        half = self.sum_copies(copy_count // 2)
        return half.convolve(half).convolve(self) if copy_count % 2 else half.convolve(half)

    def coarsen(self) -> "DiscreteDistribution":
        """Merge adjacent atoms of low probability into their mean; an atom that crosses a cut is kept."""
        if len(self.values) <= _MAX_ATOMS:
            return self
        values, probabilities = self.values[::-1], self.probabilities[::-1]
        crossings = np.searchsorted(np.cumsum(probabilities), _get_tail_cuts())
        starts = np.unique(np.concatenate([[0], crossings, crossings + 1]))
        starts = starts[starts < len(values)]
        merged = np.add.reduceat(probabilities, starts)
        means = np.add.reduceat(probabilities * values, starts) / merged
        return DiscreteDistribution(means[::-1], merged[::-1], False)


@functools.cache
def _get_tail_cuts() -> np.ndarray:
    """Return tail probabilities evenly spaced in normal scores, with wider steps below 1e-12."""
    return special.ndtr(np.r_[np.arange(-9.5, -7, 0.2), np.arange(-7, 2, 0.06), np.arange(2, 5, 0.2)])


def tabulate_log_tails(values: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct ascending values, and the log of the share of the weight at or above each."""
    order = np.argsort(values)
    values = values[order]
    log_tails = np.logaddexp.accumulate(log_weights[order][::-1])[::-1]
    is_distinct = mark_distinct_values(values)
    return values[is_distinct], log_tails[is_distinct] - log_tails[0]


def mark_distinct_values(values: np.ndarray) -> np.ndarray:
    """Return a mask of the first item in each run of tied values; ``values`` is ascending."""
    return np.r_[True, values[1:] - values[:-1] > compute_tie_tolerance(values[1:])]
