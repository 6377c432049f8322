"""The calibrated G test of each pair's table, and its mutual information, when nothing is adjusted for."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mijax.core.arrays import (
    AnyArray,
    add_all,
    get_array_namespace,
    materialize,
    pad_to,
    round_up_to_bucket,
    safe_log,
    take,
)
from mijax.core.batching import attach_unrolled_margins
from mijax.core.execution import make_slices
from mijax.engine.counting import PairCounter
from mijax.engine.table_sums import tabulate_fixed_point_phi
from mijax.estimators import Estimator
from mijax.estimators.definitions import ESTIMATORS
from mijax.inference.standard_errors import compute_table_standard_error
from mijax.nulls import reference
from mijax.nulls.margins import find_distinct_vectors
from mijax.nulls.reference import Assignment, Moments, ReferenceNulls

_INCOMPLETE_SAMPLE_SIZE = 2048
_MAX_FULLY_REFERENCED_BINS = 12
# Sums of 56 bits are rounded to this many units, so that tables of equal statistic nearly always tie.
_ROUNDING = 1 << 9
# How far, in log p, a pair may go below the pair of representative margins that screens it.
_SLACK, _INCOMPLETE_SLACK = 0.4, 1.2


class InformationTerms(NamedTuple):
    """``phi(0 ... n)`` of the plug-in and of the chosen estimator, in fixed point.

    Integer sums are exact, so tables that tie get the very same statistic on every device.
    """

    phi: tuple[AnyArray, AnyArray]
    units: tuple[AnyArray, AnyArray]
    min_mi: AnyArray
    logarithms: AnyArray


def tabulate_information_terms(estimator: Estimator, sample_count: int, bin_count: int) -> InformationTerms:
    plugin = ESTIMATORS["plugin"]
    (first, first_unit), (second, second_unit) = (
        tabulate_fixed_point_phi(each, sample_count, bin_count, bit_count=56) for each in (plugin, estimator)
    )
    size = round_up_to_bucket(sample_count + 1)
    units = np.float64(first_unit), np.float64(second_unit)
    min_mi = np.float64(0 if estimator is plugin else -np.inf)
    return InformationTerms(
        (pad_to(first, size), pad_to(second, size)), units, min_mi, safe_log(np.arange(size))
    )


def _sum_information(terms: InformationTerms, tables: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return ``G / 2`` and ``n * MI`` of tables ``(bins, bins, ...)``. Both are 0 if a gene is constant."""
    rows, columns = materialize((add_all(tables.swapaxes(0, 1)), add_all(tables)))
    n = add_all(rows)
    varies = (rows.max(0) < n) & (columns.max(0) < n)

    def sum_phi(phi: AnyArray, unit: AnyArray) -> AnyArray:
        total = add_all(add_all(take(phi, tables)) - take(phi, rows) - take(phi, columns)) + take(phi, n)
        return ((total + _ROUNDING // 2) & -_ROUNDING) * varies * unit

    half_g, information = map(sum_phi, terms.phi, terms.units)
    return materialize((half_g, information))


def measure_tables(terms: InformationTerms, tables: AnyArray) -> tuple[AnyArray, dict[str, AnyArray]]:
    """Return ``G / 2``, and the columns ``mi``, ``standard_error`` and ``n``, of ``(bins, bins, pairs)``."""
    (half_g, information), n = _sum_information(terms, tables), add_all(add_all(tables))
    mi = get_array_namespace(tables).maximum(information, terms.min_mi) / n
    standard_error = compute_table_standard_error(
        attach_unrolled_margins(tables.astype(np.float64)), logarithms=terms.logarithms
    )
    return half_g, {"mi": mi, "standard_error": standard_error, "n": n}


class GeneClass(NamedTuple):
    """A gene's class of margins, and whether its margin is that class's; None if that holds for all genes."""

    index: AnyArray
    is_representative: AnyArray | None


class GNull(NamedTuple):
    """A pytree of one scan's nulls. Each pair of classes is assigned its references once."""

    references: ReferenceNulls
    assignments: Assignment
    slack: AnyArray

    def compute_log_pvalue(
        self, half_g: AnyArray, rows: AnyArray, columns: AnyArray, source: GeneClass, target: GeneClass
    ) -> AnyArray:
        """Return the log p-values of pairs whose tables have the margins ``(bins, pairs)``."""
        xp, references = get_array_namespace(half_g), self.references
        class_pairs = source.index * math.isqrt(len(self.slack)) + target.index
        log_pvalue = references.compute_log_pvalue(half_g, materialize(self.assignments.take(class_pairs)))
        if source.is_representative is not None:
            assignment = materialize(
                references.assign(
                    *materialize(
                        reference.describe_margins(rows.astype(np.float64), columns.astype(np.float64))
                    )
                )
            )
            # Never going far below the classes' value is what makes the screen's bound hold.
            floor = log_pvalue - take(self.slack, class_pairs)
            own = xp.maximum(references.compute_log_pvalue(half_g, assignment), floor)
            log_pvalue = xp.where(source.is_representative & target.is_representative, log_pvalue, own)
        return materialize(xp.where(half_g > 0, xp.minimum(log_pvalue, 0), 0))


class GScreen(NamedTuple):
    """The float32 tables that bound a block's p-values."""

    parameters: AnyArray
    neg_log_pvalues: AnyArray

    def bound_neg_log_pvalue(
        self, half_g: jax.Array, row_classes: jax.Array, column_classes: jax.Array
    ) -> jax.Array:
        # A loop that looks up single values is not vectorised, so each lookup gets a loop of its own.
        mean, variance, curve, shrinkage, slack = (
            take(materialize(take(table.T, column_classes).T), row_classes) for table in self.parameters
        )
        point = reference.locate_on_grid(reference.compute_standard_score(half_g, Moments(mean, variance)))
        index = curve.astype(jnp.int32) * self.neg_log_pvalues.shape[1] + point.astype(jnp.int32)
        return shrinkage * materialize(take(self.neg_log_pvalues.ravel(), materialize(index))) + slack


@dataclass(frozen=True, eq=False)
class GTerm:
    """The G test for one binned matrix."""

    classes: GeneClass
    null: GNull

    def make_screen(self) -> GScreen:
        # The p-value is the maximum over the references, so the nearest one gives a lower bound.
        mean, variance, curve_indices, shrinkage = self.null.assignments
        parameters = np.array([mean, variance, curve_indices[0], shrinkage, self.null.slack], np.float32)
        # The value at the next grid point bounds everything before it.
        bounds = -self.null.references.curves[:, 1:].astype(np.float32)
        return GScreen(parameters.reshape(5, -1, math.isqrt(len(mean))), bounds)


def build_g_term(counter: PairCounter) -> GTerm:
    """Group genes into classes of similar margins, and calibrate references for the pairs that occur."""
    binned = counter.binned
    margins, is_complete = np.sort(binned.margins, axis=1), binned.is_complete
    representatives, classes = _classify_margins(margins, binned.sample_count)
    is_representative = is_complete & (margins == representatives[classes]).all(1)

    first, second = np.triu_indices(len(representatives))
    rows, columns = _expect_shared_margins(
        representatives[first], representatives[second], binned.sample_count
    )
    are_complete = rows.sum(1) == binned.sample_count
    class_sizes = np.bincount(classes, minlength=len(representatives)) * 1.0
    candidates = [part[are_complete] for part in (rows, columns, class_sizes[first] * class_sizes[second])]
    if not is_complete.all():
        tables = counter.count_pairs(*_sample_incomplete_pairs(is_complete))
        weights = np.full(len(tables), (binned.gene_count**2 - is_complete.sum() ** 2) / len(tables))
        candidates = list(
            map(np.concatenate, zip(candidates, (tables.sum(2), tables.sum(1), weights), strict=True))
        )
    # Small tables have the coarsest nulls, and the cheapest; the cost grows with the number of cells.
    scale = 3 if binned.bin_count <= 3 else min(_MAX_FULLY_REFERENCED_BINS / binned.bin_count, 1)
    limit = int((28 + binned.gene_count // 128) * scale)
    references = reference.build_references(candidates[0], candidates[1], candidates[2], limit)

    width = round_up_to_bucket(max(len(representatives), 4))
    class_pairs = np.zeros((width, width), np.intp)
    class_pairs[first, second] = class_pairs[second, first] = np.arange(len(first))
    moments, features = reference.describe_many_margins(rows, columns)
    parts = [
        references.assign(Moments(moments.mean[chunk], moments.variance[chunk]), features[:, chunk])
        for chunk in make_slices(len(first), 1024)
    ]
    assignments = Assignment(*(np.concatenate(field, axis=-1) for field in zip(*parts, strict=True)))
    slack = np.where(are_complete, _SLACK * (not is_representative.all()), _INCOMPLETE_SLACK)
    null = GNull(references, assignments.take(class_pairs.ravel()), slack[class_pairs.ravel()])
    return GTerm(GeneClass(classes, None if is_representative.all() else is_representative), null)


def _classify_margins(margins: np.ndarray, sample_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a few representative margins, and the index of the one that is nearest to each gene's."""
    examples, inverse = find_distinct_vectors(margins)
    distinct, sizes = margins[examples], np.bincount(inverse)
    partners = distinct, np.broadcast_to(distinct[sizes.argmax()], distinct.shape)
    pairs = (_expect_shared_margins(distinct, partner, sample_count) for partner in partners)
    features = np.vstack([reference.describe_many_margins(*pair)[1] for pair in pairs])
    chosen = reference.choose_centres(features, sizes, min(max(4 * math.isqrt(len(margins)), 64), 256), 0)
    chunks = make_slices(len(distinct), 1024)
    (nearest,) = np.hstack(
        [reference.find_nearest(features[:, chunk], features[:, chosen], 1) for chunk in chunks]
    )
    nearest[chosen] = np.arange(len(chosen))
    return distinct[chosen], nearest[inverse].astype(np.int32)


def _expect_shared_margins(rows: np.ndarray, columns: np.ndarray, sample_count: int) -> list[np.ndarray]:
    """Return the margins to expect of two genes' table if their values are missing at random."""
    shared_counts = np.maximum(np.rint(rows.sum(1) * (columns.sum(1) / sample_count)), 1)[:, None]
    totals = (np.rint(m.cumsum(1) * (shared_counts / m.sum(1, keepdims=True))) for m in (rows, columns))
    return [np.sort(np.diff(cumulative.astype(int), prepend=0)) for cumulative in totals]


def _sample_incomplete_pairs(is_complete: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    incomplete, partner_count = np.flatnonzero(~is_complete), len(is_complete) - 1
    pair_count = len(incomplete) * partner_count
    drawn = np.random.default_rng(0).choice(
        pair_count, min(pair_count, _INCOMPLETE_SAMPLE_SIZE), replace=False
    )
    sources, targets = incomplete[drawn // partner_count], drawn % partner_count
    return sources, targets + (targets >= sources)
