"""The regression design: groups of samples, and an orthonormal basis of covariate effects in each."""

import heapq
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse, special

from mijax.preprocessing.columns import compute_ranks
from mijax.preprocessing.covariates import MAX_CODED_LEVELS, Covariates

_MAX_GROUPS = 12
_MIN_GROUP_SIZE = 40
_MAX_SPLINE_PIECES = 12
_MAX_INTERACTIONS = 96
_MAX_STRATA = 400


@dataclass(frozen=True, eq=False)
class Group:
    """Samples that have their own contingency table and their own regression for each gene.

    The basis consists of the indicators of ``categories`` and the columns of ``trends``, which are
    orthonormal and have mean 0 in each category.
    """

    samples: np.ndarray
    categories: np.ndarray
    trends: np.ndarray

    @cached_property
    def category_sizes(self) -> np.ndarray:
        return np.bincount(self.categories)

    @property
    def term_count(self) -> int:
        return len(self.category_sizes) + self.trends.shape[1]

    @property
    def residual_dof(self) -> int:
        return len(self.samples) - self.term_count

    @property
    def leverage(self) -> np.ndarray:
        return 1 / self.category_sizes[self.categories] + np.vecdot(self.trends, self.trends)

    def compute_residuals(self, values: np.ndarray) -> np.ndarray:
        """Return the least-squares residuals of the columns of ``values``, whose rows are ``samples``."""
        centered = _center_categories(values, self.categories)
        return centered - self.trends @ (self.trends.T @ centered)

    def sum_fitted_squares(self, values: np.ndarray | sparse.csc_array) -> np.ndarray:
        """Return each column's sum of squared fitted values, without making sparse ``values`` dense."""
        membership = _make_membership(self.categories).T
        sums = values.T @ (membership.toarray() if len(self.category_sizes) <= 16 else membership)
        return sums**2 @ (1 / self.category_sizes) + np.square(values.T @ self.trends).sum(1)

    def with_trends(self, columns: np.ndarray) -> "Group":
        """Return the group whose basis also spans ``columns``."""
        residuals = self.compute_residuals(columns)
        eigenvalues, eigenvectors = np.linalg.eigh(residuals.T @ residuals)
        is_kept = eigenvalues > 1e-9 * np.vecdot(columns.T, columns.T).max(initial=0)
        added = residuals @ (eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept]))
        return Group(self.samples, self.categories, np.hstack([self.trends, added]))


def make_group(covariates: Covariates, samples: np.ndarray | None = None) -> Group:
    """Return the additive design of ``samples``, by default all: categories, indicators and splines."""
    samples = np.arange(len(covariates.categories)) if samples is None else samples
    categories = np.unique(covariates.categories[samples], return_inverse=True)[1]
    group = Group(samples, categories, np.zeros((len(samples), 0)))
    measures = [values[samples] for values in covariates.measures if np.ptp(values[samples]) > 0]
    spare_count = group.residual_dof + 1
    pieces = min(spare_count ** (1 / 3), spare_count / (15 * max(len(measures), 1)))
    columns = [_make_spline(values, int(np.clip(pieces, 1, _MAX_SPLINE_PIECES))) for values in measures]
    columns += [values[samples] for values in covariates.indicators]
    return group.with_trends(np.column_stack(columns)) if columns else group


def make_groups(covariates: Covariates) -> list[Group]:
    """Return a group for each batch if the batches are few or large, and otherwise one for all samples."""
    batches = covariates.batches
    batch_count, sample_count = batches.max() + 1, len(batches)
    is_few = batch_count <= 3 or batch_count <= min(MAX_CODED_LEVELS, sample_count / 20)
    term_count = batch_count * (len(covariates.measures) + len(covariates.indicators))
    if not (is_few or batch_count * _MIN_GROUP_SIZE <= sample_count) or term_count > sample_count / 5:
        return [make_group(covariates)]
    # A pseudo-random assignment cannot follow a pattern in the batch codes, such as alternating signs.
    labels = (np.random.default_rng(0).permutation(batch_count) % _MAX_GROUPS)[batches]
    return [make_group(covariates, np.flatnonzero(labels == label)) for label in range(labels.max() + 1)]


def add_interactions(group: Group, scores: np.ndarray) -> Group:
    """Extend the basis by the interactions that the columns of ``scores`` show, which are genes' ranks.

    The mean of a low count is a nonlinear function of the gene's linear predictor, which additive terms
    cannot represent. Each gene's score and squared score are regressed on powers of its predictor, and the
    principal components of those fits are added while they could shift a pair's z-score by 0.15.
    """
    sample_count = len(scores)
    limit = min(_MAX_INTERACTIONS, sample_count // 8 - group.term_count)
    scores = standardize_columns(scores)
    predictors = standardize_columns(scores - group.compute_residuals(scores))
    if limit < 1 or not predictors.any():
        return group
    bounded = np.tanh(predictors / 3)
    powers: list[np.ndarray] = []
    for exponent in (2, 3, 4):
        power = group.compute_residuals(bounded**exponent)
        for previous in powers:
            power -= previous * np.vecdot(previous.T, power.T)
        powers.append(power / np.maximum(np.linalg.norm(power, axis=0), 1e-3))
    fits = []
    for response in (scores, standardize_columns(scores**2)):
        residuals = group.compute_residuals(response)
        residuals /= np.maximum(residuals.std(0), 0.1)
        fit = np.zeros_like(scores)
        for power in powers:
            coefficients = np.vecdot(power.T, residuals.T)
            noise = np.vecdot(power.T**2, residuals.T**2)
            fit += power * coefficients * (coefficients**2 > 9 * noise)
        fits.append(fit[:, fit.any(0)])
    fitted = np.hstack(fits)
    eigenvalues, eigenvectors = np.linalg.eigh(fitted.T @ fitted)
    # remaining[j] is the largest sum of squares that a gene has in the components 0 to j.
    remaining = (eigenvectors**2 * eigenvalues).cumsum(1).max(0, initial=0)
    count = min(int((remaining > 0.15 * np.sqrt(sample_count)).sum()), limit)
    return group.with_trends(fitted @ eigenvectors[:, -count:]) if count else group


def standardize_columns(values: np.ndarray) -> np.ndarray:
    """Return columns of mean 0 and mean square 1. NaN becomes 0, and so does a constant column."""
    is_observed = np.isfinite(values)
    values = np.where(is_observed, values, 0)
    values = values / np.maximum(abs(values).max(0, initial=0) / 1e100, 1)  # The squares must not overflow.
    centered = (values - values.sum(0) / np.maximum(is_observed.sum(0), 1)) * is_observed
    scales = np.sqrt(np.vecdot(centered.T, centered.T) / len(values))
    return centered / np.where(scales > 1e-9, scales, np.inf)


def make_strata(covariates: Covariates) -> np.ndarray:
    """Split the categories along the numeric covariates into strata of similar samples.

    The variance within S strata falls as ``1 / S**2`` and sampling noise as ``1 / sqrt(n)``, so S grows as
    ``n**0.25``. The stratum with the largest sum of squares is split at the mean of its widest axis.
    """
    strata, sample_count = covariates.categories.copy(), len(covariates.categories)
    columns = [_compute_mixed_scores(values) for values in covariates.measures if np.ptp(values) > 0]
    if not columns and not covariates.indicators:
        return strata
    axes = np.column_stack([*columns, *covariates.indicators])

    def make_candidate(label: int, members: np.ndarray) -> tuple[float, int, np.ndarray, np.ndarray]:
        centered = axes[members] - axes[members].mean(0)
        squares = (centered**2).sum(0).round(9)
        return -squares.max() * (len(members) > 3), label, members, centered[:, squares.argmax()] > 1e-12

    by_category = np.split(np.argsort(strata, kind="stable"), np.bincount(strata).cumsum()[:-1])
    queue = [make_candidate(label, members) for label, members in enumerate(by_category)]
    heapq.heapify(queue)
    complexity = len(queue) * axes.shape[1]
    count = min(sample_count ** (2 / 3) / 3, 9 * sample_count**0.25 * complexity**0.5, _MAX_STRATA)
    for new_label in range(len(queue), len(queue) + round(count) - 1):
        priority, label, members, is_upper = heapq.heappop(queue)
        if priority == 0:
            break
        strata[members[is_upper]] = new_label
        heapq.heappush(queue, make_candidate(label, members[~is_upper]))
        heapq.heappush(queue, make_candidate(new_label, members[is_upper]))
    return strata


def _make_membership(categories: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(categories)), (categories, np.arange(len(categories)))))


def _center_categories(values: np.ndarray, categories: np.ndarray) -> np.ndarray:
    if not categories.any():
        return values - values.mean(0)
    return values - (_make_membership(categories) @ values / np.bincount(categories)[:, None])[categories]


def _compute_mixed_scores(values: np.ndarray) -> np.ndarray:
    """Average the standard and normal scores, which resolves both a long tail and a dense center."""
    return ((values - values.mean()) / values.std() + special.ndtri(compute_ranks(values[None])[0])) / 2


def _make_spline(values: np.ndarray, pieces: int) -> np.ndarray:
    """Return a natural cubic spline basis without the constant. One piece is a straight line."""
    from scipy.interpolate import CubicSpline

    # The knots are evenly spaced in the sum of the rank and the mixed score, so that some lie in the tails.
    distinct = np.unique(values)
    scores = _compute_mixed_scores(distinct)
    positions = (scores - scores[0]) / np.ptp(scores) + np.linspace(0, 1, len(distinct))
    knots = np.interp(np.linspace(0, 2, min(pieces + 1, len(distinct))), positions, distinct)
    return CubicSpline(knots, np.eye(len(knots))[:, 1:], bc_type="natural")(values)
