"""The G, Zhang and Pearson statistics as objects, for unchecked floating-point counts.

Given the margins, each statistic is a sum of one term per cell plus a constant. The null distributions are
built from that decomposition.
"""

import abc
from typing import Literal

import numpy as np

from mijax.core.arrays import AnyArray, deviance, get_array_namespace, safe_divide
from mijax.core.errors import check_choice
from mijax.estimators.definitions import ESTIMATORS
from mijax.estimators.diversity import compute_scaled_divergence
from mijax.estimators.shannon import compute_expected_counts, compute_scaled_mi

type StatisticName = Literal["g", "zhang", "pearson"]


class TableStatistic(abc.ABC):
    """A measure of the distance between observed and expected counts, asymptotically chi-square."""

    @abc.abstractmethod
    def compute_independence(self, counts: AnyArray, dof: AnyArray) -> AnyArray:
        """Return the statistic of independence for tables ``(..., rows, columns)``."""

    @abc.abstractmethod
    def compute_goodness_of_fit(self, counts: AnyArray, weights: AnyArray, dof: AnyArray) -> AnyArray:
        """Return the statistic of counts ``(..., categories)`` against unnormalised probabilities."""

    @abc.abstractmethod
    def compute_cell_term(self, counts: AnyArray, expected: AnyArray) -> AnyArray:
        """Return each cell's term in the statistic; ``expected`` is positive."""

    def compute_margin_term(self, rows: AnyArray, columns: AnyArray) -> AnyArray:
        """Return the statistic minus its cell terms, for floating-point margins ``(levels, ...)``."""
        return get_array_namespace(rows).zeros_like(rows[0])

    def get_dof_offset(self, dof: AnyArray) -> AnyArray:
        """Return the additive term through which the statistic depends on its degrees of freedom."""
        return 0


class PearsonStatistic(TableStatistic):
    """``sum((O - E)**2 / E)``."""

    def compute_independence(self, counts: AnyArray, dof: AnyArray) -> AnyArray:
        expected = compute_expected_counts(counts)
        return safe_divide((counts - expected) ** 2, expected).sum((-2, -1))

    def compute_goodness_of_fit(self, counts: AnyArray, weights: AnyArray, dof: AnyArray) -> AnyArray:
        expected = safe_divide(counts.sum(-1, keepdims=True) * weights, weights.sum(-1, keepdims=True))
        terms = safe_divide((counts - expected) ** 2, expected)
        return get_array_namespace(terms).where((counts > 0) & (weights == 0), np.inf, terms).sum(-1)

    def compute_cell_term(self, counts: AnyArray, expected: AnyArray) -> AnyArray:
        return (counts - expected) ** 2 / expected


class InformationStatistic(TableStatistic):
    """``2 n`` times an estimate of mutual information or of divergence. With the plug-in estimate it is G."""

    estimator = ESTIMATORS["plugin"]

    def compute_independence(self, counts: AnyArray, dof: AnyArray) -> AnyArray:
        return 2 * compute_scaled_mi(counts, self.estimator) + self.get_dof_offset(dof)

    def compute_goodness_of_fit(self, counts: AnyArray, weights: AnyArray, dof: AnyArray) -> AnyArray:
        return 2 * compute_scaled_divergence(counts, weights, self.estimator) + self.get_dof_offset(dof)

    def compute_cell_term(self, counts: AnyArray, expected: AnyArray) -> AnyArray:
        return 2 * (deviance(counts, expected) + self.estimator.correction(counts))

    def approximate_mean_correction(self, expected: AnyArray, dispersion: AnyArray) -> AnyArray:
        """Return twice the mean of the estimator's correction, as a series in ``1 / expected``.

        ``dispersion`` is the ratio of the count's variance to its mean.
        """
        return 0


class ZhangStatistic(InformationStatistic):
    """``2 n`` times Zhang's estimate, plus the degrees of freedom (Zhang 2019, Theorem 2)."""

    estimator = ESTIMATORS["zhang"]

    def compute_margin_term(self, rows: AnyArray, columns: AnyArray) -> AnyArray:
        correction = self.estimator.correction
        dof = ((rows > 0).sum(0) - 1) * ((columns > 0).sum(0) - 1)
        return dof - 2 * (correction(rows).sum(0) + correction(columns).sum(0) - correction(rows.sum(0)))

    def get_dof_offset(self, dof: AnyArray) -> AnyArray:
        return dof

    def approximate_mean_correction(self, expected: AnyArray, dispersion: AnyArray) -> AnyArray:
        relative_variance = dispersion / expected
        return -1 - (1 + relative_variance) / (6 * expected) - 19 / 60 * relative_variance**3


STATISTICS: dict[str, TableStatistic] = {
    "g": InformationStatistic(),
    "zhang": ZhangStatistic(),
    "pearson": PearsonStatistic(),
}


def resolve_statistic(statistic: StatisticName | TableStatistic) -> TableStatistic:
    """Return the statistic registered under a name; an object is returned unchanged."""
    if isinstance(statistic, TableStatistic):
        return statistic
    check_choice("statistic", statistic, STATISTICS)
    return STATISTICS[statistic]
