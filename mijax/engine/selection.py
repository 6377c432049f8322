"""Which edges to report, and their q-values from a weighted sample of the p-values."""

import math
import numbers
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mijax.core.errors import InputError, check_choice, check_fraction, check_integer
from mijax.engine.edge_store import argsort_stable, compute_qvalues
from mijax.engine.operands import Columns, take_rows

type Correction = Literal["bh", "bonferroni"]
type FdrScope = Literal["all", "target"]

#: Confidence bounds from samples of pairs lie this many standard errors out, so each fails once in 1e9.
CONFIDENCE_Z = 6.0


@dataclass(frozen=True)
class Selection:
    """Validated options; :func:`mijax.scan` describes them."""

    fdr: float = 0.05
    correction: Correction = "bh"
    min_mi: float | None = None
    top: int | None = None
    top_per_gene: int | None = None
    fdr_within: FdrScope = "all"

    def __post_init__(self) -> None:
        check_fraction("fdr", self.fdr, one_allowed=True)
        check_choice("correction", self.correction, ("bh", "bonferroni"))
        check_choice("fdr_within", self.fdr_within, ("all", "target"))
        if self.min_mi is not None and not (
            isinstance(self.min_mi, numbers.Real) and math.isfinite(self.min_mi)
        ):
            raise InputError(f"min_mi must be a finite number of nats, not {self.min_mi!r}.")
        for name in ("top", "top_per_gene"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name))

    def is_significant(self, log_pvalues: np.ndarray, qvalues: np.ndarray, test_count: int) -> np.ndarray:
        if self.correction == "bonferroni":
            return np.minimum(np.exp(log_pvalues) * test_count, 1) <= self.fdr
        return qvalues <= self.fdr


class PvalueSample:
    """A sample of the smallest p-values of ``test_count``, each weighted by its inverse sampling rate."""

    def __init__(self, log_pvalues: np.ndarray, weights: np.ndarray, test_count: int) -> None:
        order = argsort_stable(log_pvalues)
        self.log_pvalues, self.weights = log_pvalues.take(order), weights.take(order).astype(float)
        self.test_count, ranks = test_count, self.weights.cumsum()
        standard_errors = np.sqrt((self.weights * (self.weights - 1)).cumsum())
        lower_ranks = np.maximum.accumulate(np.maximum(ranks - CONFIDENCE_Z * standard_errors, 1))
        self.estimated_qvalues = np.minimum(compute_qvalues(self.log_pvalues, ranks, test_count), 1)
        self._lower_ranks = np.concatenate([[1], lower_ranks])
        self._upper_qvalues = np.append(compute_qvalues(self.log_pvalues, lower_ranks, test_count), 1)

    def bound_qvalues(self, log_pvalues: np.ndarray) -> np.ndarray:
        """Return upper confidence bounds on q-values, which are exact where all weights are 1."""
        indices = self.log_pvalues.searchsorted(log_pvalues, "right")
        own_bounds = np.exp(log_pvalues) * (self.test_count / self._lower_ranks[indices])
        return np.minimum(np.minimum(own_bounds, self._upper_qvalues[indices]), 1)

    def estimate_significant_count(self, selection: Selection) -> int:
        is_significant = selection.is_significant(self.log_pvalues, self.estimated_qvalues, self.test_count)
        return int(self.weights[is_significant].sum())


def rank_within_groups(groups: np.ndarray) -> np.ndarray:
    """Return, for each entry, how many earlier entries have the same non-negative integer."""
    order = argsort_stable(groups.astype(float))
    sizes = np.bincount(groups)
    ranks = np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return ranks


def select_top_per_gene(parts: Iterable[Columns], edge_count: int, gene_count: int) -> Iterator[Columns]:
    """From edges by falling strength, keep those among the first ``edge_count`` of either of their genes."""
    seen_counts = np.zeros(gene_count, int)
    for edges in parts:
        ends = np.column_stack([edges["source"], edges["target"]])
        is_kept = seen_counts[ends] < edge_count
        genes = ends[is_kept]
        is_kept[is_kept.copy()] = seen_counts[genes] + rank_within_groups(genes) < edge_count
        seen_counts += np.bincount(genes, minlength=gene_count)
        yield take_rows(edges, is_kept[:, 0] | is_kept[:, 1])


def select_top_edges(parts: Iterable[Columns], edge_count: int) -> Iterator[Columns]:
    """Keep the first ``edge_count`` rows."""
    for edges in parts:
        yield take_rows(edges, slice(edge_count))
        edge_count -= len(edges["source"])
        if edge_count <= 0:
            return
