"""The interface of a scan's test, and the weighted combination of terms that the built-in tests are."""

import abc
import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mijax.core.arrays import AnyArray, get_array_namespace
from mijax.engine.scorer import PairScorer
from mijax.estimators import Estimator
from mijax.nulls.correlation import bound_neg_log_pvalue
from mijax.preprocessing.binned import BinnedMatrix, Values

if TYPE_CHECKING:
    from mijax.preprocessing.adjustment import PreprocessedMatrix

__all__ = ["PairData", "PairTest"]


EDGE_COLUMNS = ("mi", "standard_error", "pvalue", "log10_pvalue", "qvalue", "spearman", "n", "pattern")
PATTERNS = ("monotone", "quadratic", "other")


@dataclass(frozen=True, eq=False)
class PairData:
    """What a :class:`PairTest` is given. A gene's *position* is its index in ``genes``.

    Attributes
    ----------
    values
        Samples × variables: a NumPy array in which NaN is missing, or a CSC array.
    genes
        The column of ``values`` at each position.
    is_ordered
        By position, False for a variable of three or more unordered categories.
    binned
        The bins, by position.
    estimator
        The estimator of the ``mi`` column.
    adjustment
        The depth and covariates to condition on, or None.
    is_small
        Whether so few pairs will be scored that compiling would take longer than NumPy does.
    """

    values: Values
    genes: np.ndarray
    is_ordered: np.ndarray
    binned: BinnedMatrix
    estimator: Estimator
    adjustment: "PreprocessedMatrix | None"
    is_small: bool


class PairTest(abc.ABC):
    """A test of association that :func:`scan` takes as ``test=``.

    Attributes
    ----------
    name
        Shown in the summary. Checkpoints identify the test by it, so it should include any parameters.

    Examples
    --------
    >>> import mijax
    >>> from scipy import stats
    >>> class KendallScorer(mijax.PairScorer):
    ...     column_names, strength_column = ("tau", "pvalue", "qvalue"), "tau"
    ...
    ...     def __init__(self, genes):
    ...         self.genes = genes
    ...
    ...     def score_pairs(self, sources, targets):
    ...         result = stats.kendalltau(self.genes[sources], self.genes[targets], axis=1)
    ...         return {"tau": result.statistic, "log_pvalue": np.log(result.pvalue)}
    >>> class Kendall(mijax.PairTest):
    ...     name = "kendall"
    ...
    ...     def build_scorer(self, data):
    ...         return KendallScorer(data.values.T[data.genes])
    >>> values = np.random.default_rng(0).normal(size=(20, 3))
    >>> mijax.scan(np.c_[values, values[:, 0] ** 3], test=Kendall()).edges.tau.round(6).tolist()
    [1.0]
    """

    name: str

    @abc.abstractmethod
    def build_scorer(self, data: PairData) -> PairScorer:
        """Bind the test to one data set."""


class TermWeights(NamedTuple):
    """Each term's share of the significance level, in the order of ``PATTERNS``. They sum to 1."""

    monotone: float
    quadratic: float
    g: float


def compute_log_weights(weights: TermWeights) -> TermWeights:
    """Return the weights' logarithms, with -inf for a term that is not used."""
    return TermWeights(*(math.log(weight) if weight else -math.inf for weight in weights))


def combine_log_pvalues(
    log_weights: TermWeights, monotone: AnyArray, quadratic: AnyArray, g: AnyArray, is_ordered: AnyArray
) -> dict[str, AnyArray]:
    """Return the columns ``log_pvalue`` and ``pattern``. Pairs that are not ordered use G alone."""
    xp = get_array_namespace(monotone, g)
    monotone, quadratic, weighted_g = (
        term - log_weight for term, log_weight in zip((monotone, quadratic, g), log_weights, strict=True)
    )
    minimum = functools.reduce(xp.minimum, (monotone, quadratic, weighted_g))
    # The tolerance makes every device break a tie alike.
    pattern = xp.where(monotone <= minimum + 1e-9, 0, xp.where(quadratic <= minimum + 1e-9, 1, 2))
    return {
        "log_pvalue": xp.where(is_ordered, xp.minimum(minimum, 0), g),
        "pattern": xp.where(is_ordered, pattern, 2).astype(np.int8),
    }


def combine_block_bounds(
    log_weights: TermWeights,
    linear: jax.Array,
    quadratic: jax.Array,
    n: AnyArray,
    g: AnyArray,
    is_ordered: AnyArray,
) -> jax.Array:
    """Bound the combined ``-log p``, from bounds on the correlations and on the G term's ``-log p``."""
    n, log_weights = jnp.float32(n), TermWeights(*map(jnp.float32, log_weights))  # type: ignore[arg-type]

    monotone = bound_neg_log_pvalue(linear, n) + log_weights.monotone
    quadratic = bound_neg_log_pvalue(quadratic, n) + log_weights.quadratic
    combined = functools.reduce(jnp.maximum, (monotone, quadratic - math.log(2), g + log_weights.g, 0))
    return jnp.where(is_ordered, combined * 1.00001 + 1e-4, g)  # With a margin for rounding.
