"""Decide whether samples differ in sequencing depth, and measure it."""

from typing import Any, Literal, NamedTuple

import numpy as np

from mijax.core.errors import InputError, format_names
from mijax.core.matrix import TOTAL_COUNT_COLUMNS, Matrix
from mijax.preprocessing.columns import (
    Values,
    compute_ranks,
    compute_row_quantiles,
    count_nonzeros,
    replace_columns,
    select_evenly,
    select_probe_genes,
    take_dense,
)
from mijax.preprocessing.counts import RestoredValues, ValueKind, restore_counts
from mijax.preprocessing.covariates import Covariates, encode_complete_column, select_sample_table
from mijax.preprocessing.design import Group, make_group, standardize_columns
from mijax.preprocessing.diagnostics import (
    compute_detection_share,
    find_common_sign,
    follows_total,
    is_count_like,
    is_divided,
    split_ranks,
)
from mijax.preprocessing.floors import MIN_GENES, has_hidden_lattice
from mijax.preprocessing.residuals import replace_by_residual_ranks
from mijax.preprocessing.totals import (
    Closure,
    Summands,
    compute_closure,
    estimate_divisor_closure,
    weigh_counts,
    weigh_scores,
)

type DepthMethod = Literal[
    "disabled", "absent", "too_few_genes", "library_size", "genes_detected", "ranks", "recorded", "given"
]
type ValueSource = ValueKind | Literal["stored_counts", "raw"]

DEPTH_CHOICES = ("auto", "none", "library_size", "genes_detected")
_DEPTH_REMEDY = (
    "Pass each sample's total count over all genes as depth=; or depth='library_size' or 'genes_detected' to "
    "measure it from these variables; or depth='none' if the common factor is signal."
)
_MAX_EXTRA_MEASURES = 2
#: The typical correlation between a gene's counts and its ranks.
_RANK_FIDELITY = 0.96


class CountTotal(NamedTuple):
    """A total of the counts in the columns ``genes``, times ``weights``, plus the ``remainder`` of others."""

    genes: np.ndarray
    weights: np.ndarray
    totals: np.ndarray
    remainder: np.ndarray

    def compute_subset_closure(self, values: Values, design: Group) -> Closure:
        """Return the closure within ``design.samples``. ``design`` must not include depth."""
        rows = design.samples
        counts = Summands(values[:, self.genes][rows], design)
        closure = compute_closure(counts, self.weights, self.totals[rows], float(self.remainder[rows].mean()))
        return _scale_closure(closure).expand(self.genes, values.shape[1])


class Depth(NamedTuple):
    """The decision on depth.

    Attributes
    ----------
    measures
        The numeric covariates that stand for depth; none if there is no adjustment.
    closure
        The correlation that conditioning on them induces between the genes' scores.
    values, value_source
        The values to analyze, in the shape of the matrix's, and where they come from.
    has_divided_counts
        Whether low counts were divided by depth and could not be recovered.
    count_share
        The share of the numeric genes whose values are counts.
    count_total
        The composition of the measure, if it is a total that includes the matrix's counts.
    unweighted_totals
        The recorded or given totals, or else the sums of the counts, from which the measure is derived.
    """

    method: DepthMethod
    measures: tuple[np.ndarray, ...]
    closure: Closure
    values: Values
    value_source: ValueSource = "original"
    total_source: str | None = None
    has_divided_counts: bool = False
    count_share: float = 0.0
    count_total: CountTotal | None = None
    unweighted_totals: np.ndarray | None = None


class _Measurement(NamedTuple):
    method: DepthMethod
    measures: tuple[np.ndarray, ...] = ()
    closure: Closure | None = None
    has_divided_counts: bool = False
    count_total: CountTotal | None = None
    count_sums: np.ndarray | None = None


def estimate_depth(matrix: Matrix, depth: Any, design: Group) -> Depth:
    """Apply the ``depth`` option of a scan. ``design`` holds the other covariates."""
    gene_count = len(matrix.variables)
    choice = depth if isinstance(depth, str) and depth in DEPTH_CHOICES else None
    if choice == "none":
        return Depth("disabled", (), Closure.make_empty(gene_count), matrix.values)
    totals, total_source = _find_recorded_totals(matrix) if choice else _read_given_totals(matrix, depth)
    genes, restored, value_source = _restore_numeric_genes(matrix, totals)
    if choice in ("library_size", "genes_detected"):
        totals = total_source = None
        if restored.kind == "original" and (restored.values < 0).sum(0).astype(bool).mean() > 0.5:
            raise InputError(f"depth={choice!r} needs values of zero or more. Pass one depth per sample.")

    if choice == "genes_detected":
        measurement = _measure_detection(restored.values, design)
    elif totals is not None:
        measurement = _apply_totals(restored, totals, design, is_given=choice is None)
    else:
        measurement = _measure_from_values(restored, design, is_forced=choice == "library_size")
    if choice == "auto" and restored.kind == "original" and not restored.is_count.any():
        _check_no_hidden_lattice(restored.values)
    if measurement.measures and restored.floor_basis is not None and not restored.is_count.all():
        # The genes that stay residuals still contain these functions of depth.
        measurement = measurement._replace(measures=(*measurement.measures, *restored.floor_basis.T[1:]))
    if not measurement.measures:
        return Depth(measurement.method, (), Closure.make_empty(gene_count), matrix.values)
    closure = (measurement.closure or Closure.make_empty(len(genes))).expand(genes, gene_count)
    values = _merge_restored(matrix, genes, restored, value_source)
    return Depth(
        measurement.method,
        measurement.measures,
        closure,
        values,
        value_source,
        total_source,
        measurement.has_divided_counts,
        count_share=float(restored.is_count.mean()) if len(genes) else 1.0,
        count_total=measurement.count_total and measurement.count_total._replace(genes=genes),
        unweighted_totals=measurement.count_sums if totals is None else totals,
    )


def can_measure_depth(matrix: Matrix) -> bool:
    """Return whether the matrix has recorded totals, or enough numeric genes to measure depth."""
    return bool((~matrix.categorical).sum() >= MIN_GENES) or _find_recorded_totals(matrix)[0] is not None


def _check_no_hidden_lattice(values: Values) -> None:
    genes = select_evenly(np.arange(values.shape[1]), 1000)
    rows = select_evenly(np.arange(values.shape[0]), 2000)
    if len(genes) >= MIN_GENES and has_hidden_lattice(take_dense(values[:, genes][rows], slice(None))):
        raise InputError(
            "The values look like residuals of low counts, whose zeros encode sequencing depth, and the "
            "zeros could not be located. Scan the counts or their logarithms; or pass each sample's total "
            "count as depth=; or pass depth='none' if the values are not derived from counts."
        )


def restore_values(matrix: Matrix) -> Values:
    """Return the values that an adjustment for depth analyzes: the counts, if they can be obtained."""
    return _merge_restored(matrix, *_restore_numeric_genes(matrix, _find_recorded_totals(matrix)[0]))


def _restore_numeric_genes(
    matrix: Matrix, totals: np.ndarray | None
) -> tuple[np.ndarray, RestoredValues, ValueSource]:
    genes = np.flatnonzero(~matrix.categorical)

    def restore(values: Values) -> RestoredValues:
        return restore_counts(values if len(genes) == values.shape[1] else values[:, genes], totals)

    if matrix.counts is not None:
        return genes, restore(matrix.counts), "stored_counts"
    if matrix.raw_values is not None and (restored := restore(matrix.raw_values)).kind != "original":
        return genes, restored, "raw"
    restored = restore(matrix.values)
    return genes, restored, restored.kind


def _merge_restored(
    matrix: Matrix, genes: np.ndarray, restored: RestoredValues, source: ValueSource
) -> Values:
    if source == "original":
        return matrix.values
    if len(genes) == len(matrix.variables):
        return restored.values
    return replace_columns(matrix.values, genes, restored.values)


def _measure_from_values(restored: RestoredValues, design: Group, *, is_forced: bool) -> _Measurement:
    """Measure depth without recorded totals, if the genes have a common factor of one sign."""
    values, is_count = restored.values, restored.is_count
    detected = count_nonzeros(values)
    probe = _take_probe(values, 1 << 22, 48, 200)[1]
    if not probe.size:
        return _Measurement("too_few_genes")
    resembles_counts = is_count_like(probe)
    ranks, gene_count = compute_ranks(probe.T).T, np.count_nonzero(detected)
    if gene_count < MIN_GENES and not is_forced:
        if resembles_counts and find_common_sign(ranks, design) > 0:
            raise InputError(
                f"The {gene_count} variables look like counts and are all positively correlated, and "
                f"fewer than {MIN_GENES} cannot distinguish sequencing depth from a biological factor. "
                f"{_DEPTH_REMEDY}"
            )
        return _Measurement("too_few_genes")

    is_forced |= restored.kind == "renormalized"
    # In counts, cell types can hide the sign of depth, so only independence of the total rules it out.
    is_forced |= resembles_counts and (find_common_sign(ranks, design) > 0 or follows_total(ranks, design))
    is_recovered = restored.kind == "counts_recovered"
    has_counts = (resembles_counts or is_recovered) and is_count[detected > 0].mean() >= 0.8
    if has_counts and (is_recovered or not is_divided(values, design)):
        if not (is_forced or is_recovered):
            return _Measurement("absent")
        counts = Summands(values, design)
        weights = weigh_counts(counts, is_count)
        total = counts.compute_total(weights)
        closure = _scale_closure(compute_closure(counts, weights, total))
        return _Measurement(
            "library_size",
            (_take_logarithm(total),),
            closure,
            count_total=CountTotal(np.arange(len(weights)), weights, total, np.zeros(len(total))),
            count_sums=counts.compute_total(is_count.astype(float)),
        )
    return _measure_from_ranks(values, design, is_forced=is_forced)


def _apply_totals(
    restored: RestoredValues, totals: np.ndarray, design: Group, *, is_given: bool
) -> _Measurement:
    """Use totals from outside the values, less the excess noise and the programs of the matrix's genes."""
    values, is_count = restored.values, restored.is_count
    method: DepthMethod = "given" if is_given else "recorded"
    measure = _take_logarithm(totals)
    if not is_count.any():
        if is_given or values.shape[1] < MIN_GENES:
            return _Measurement(method, (measure,), None, is_divided(values, design))
        powers = standardize_columns(standardize_columns(measure[:, None]).clip(-4, 4) ** np.arange(1, 4))
        extra = _measure_from_ranks(values, design.with_trends(powers), is_forced=False)
        return _Measurement(method, (measure, *extra.measures), extra.closure, is_divided(values, design))

    counts = Summands(values, design)
    weights = is_count.astype(float)
    remainder = totals - counts.compute_total(weights)
    if np.quantile(remainder / np.maximum(totals, 1e-300), 0.05) < -0.05:
        return _Measurement(method, (measure,))  # These totals are not sums that include the counts.
    remainder = np.maximum(remainder, 0)
    if not is_given and is_count.sum() >= MIN_GENES:
        weights = weigh_counts(counts, is_count, remainder)
        totals = counts.compute_total(weights) + remainder
    closure = compute_closure(counts, weights, totals, outside_variance=float(remainder.mean()))
    count_total = CountTotal(np.arange(len(weights)), weights, totals, remainder)
    return _Measurement(method, (_take_logarithm(totals),), _scale_closure(closure), count_total=count_total)


def _measure_detection(values: Values, design: Group) -> _Measurement:
    detection = Summands(abs(values) > 0, design)
    weights = np.ones(values.shape[1])
    total = detection.compute_total(weights)
    if np.ptp(total) == 0:
        raise InputError(
            "depth='genes_detected' is the same for all samples. Use depth='library_size' or depth='auto'."
        )
    fidelity = np.sqrt(compute_detection_share(1 - detection.means))
    closure = compute_closure(detection, weights, total).expand(
        np.arange(len(weights)), len(weights), fidelity
    )
    return _Measurement("genes_detected", (_take_logarithm(total),), closure)


def _measure_from_ranks(values: Values, design: Group, *, is_forced: bool) -> _Measurement:
    """Measure depth from detection and from the ranks of the detected values, which no transform changes."""
    gene_count = values.shape[1]
    probe = _take_probe(values, 1 << 22, 48, 200)[1]
    has_divided_counts = is_divided(values, design)
    has_rank_factor = is_forced or find_common_sign(
        compute_ranks(probe.T).T, design, has_zeros=bool((probe == 0).mean() > 0.02)
    )
    if not (has_divided_counts or has_rank_factor or find_common_sign(split_ranks(probe)[0], design) > 0):
        return _Measurement("absent")

    genes, columns = _take_probe(values, 1 << 23, 128, 2000)
    if has_rank_factor and not has_divided_counts:
        measure, closure, weights = _sum_scores(compute_ranks(columns.T).T, design)
        measure = _refine_measure(columns, measure, weights, design)
        return _Measurement("ranks", (measure,), closure.expand(genes, gene_count))
    detection, ranks, shares = split_ranks(columns)
    measures, closure = [], Closure.make_empty(gene_count)
    for scores, score_shares in [(detection, shares), (ranks, 1 - shares)][: 1 + has_divided_counts]:
        measure, part, _ = _sum_scores(scores, design)
        measures.append(measure)
        closure = closure.combine(part.expand(genes, gene_count, np.sqrt(score_shares)))
    if has_divided_counts:
        # A single count is smallest in the deepest sample, so the lowest ranks give the divisor precisely.
        is_sparse = (columns == 0).mean(0) > 0.2
        lowest = compute_row_quantiles(ranks[:, is_sparse] if is_sparse.sum() > 10 else ranks, 0.05)
        measures.append(np.nan_to_num(lowest, nan=1.0))
    return _Measurement("ranks", tuple(measures), closure, has_divided_counts)


def _sum_scores(scores: np.ndarray, design: Group) -> tuple[np.ndarray, Closure, np.ndarray]:
    """Return each sample's weighted mean of the scores that it has, its closure, and the weights."""
    summands = Summands(standardize_columns(scores), design)
    weights = weigh_scores(summands)
    total = summands.compute_total(weights)
    observed_weights = np.isfinite(scores) @ weights
    measure = total / np.maximum(observed_weights, 0.05 * observed_weights.mean() + 1e-300)
    return measure, compute_closure(summands, weights, total), weights


def verify_depth(decision: Depth, covariates: Covariates, bins: int, *, may_raise: bool) -> Depth:
    """If some genes are not counts, adjust a subset of the genes and correct what is left of depth.

    The divisor of normalized values adds to the closure. If depth came from ranks, a remaining common factor
    becomes a further measure.
    """
    is_from_ranks = decision.method == "ranks"
    if not is_from_ranks and (decision.count_share == 1 or decision.value_source == "original"):
        return decision
    gene_count = decision.values.shape[1]
    genes, columns = _take_probe(decision.values, 1 << 22, 128, 500)
    for attempt in range(_MAX_EXTRA_MEASURES + 1):
        design = make_group(covariates.with_measures(*decision.measures))
        adjusted = replace_by_residual_ranks(
            columns, np.arange(len(genes)), [design], bins, has_divided_counts=decision.has_divided_counts
        )
        ranks = compute_ranks(take_dense(adjusted, slice(None)).T).T
        has_factor = is_from_ranks and find_common_sign(ranks, design) > 0
        if not has_factor or (attempt == _MAX_EXTRA_MEASURES and not may_raise):
            known = decision.closure._replace(loadings=decision.closure.loadings[genes])
            residuals = design.compute_residuals(standardize_columns(ranks))
            closure = estimate_divisor_closure(residuals, known, design.residual_dof)
            return decision._replace(closure=decision.closure.combine(closure.expand(genes, gene_count)))
        measure, closure, _ = _sum_scores(ranks, design)
        decision = decision._replace(
            measures=(*decision.measures, measure), closure=closure.expand(genes, gene_count)
        )
    raise InputError(
        "All genes are still positively correlated after the adjustment for sequencing depth, so these "
        f"values do not determine it. Scan the counts if you have them. {_DEPTH_REMEDY}"
    )


def _refine_measure(
    columns: np.ndarray, measure: np.ndarray, weights: np.ndarray, design: Group
) -> np.ndarray:
    """Replace a mean of ranks by a mean of the values themselves if that explains more of their variance.

    Ranks compress the tails, where a strong factor then leaves a common residual.
    """
    standardized = standardize_columns(columns)
    observed_weights = np.isfinite(columns) @ weights
    linear = standardized.clip(-6, 6) @ weights / np.maximum(observed_weights, 0.05 * observed_weights.mean())
    residuals = design.compute_residuals(standardized)

    def compute_fit(candidate: np.ndarray) -> float:
        direction = standardize_columns(design.compute_residuals(candidate[:, None]))[:, 0]
        return float(np.median((direction @ residuals) ** 2))

    return max(measure, linear, key=compute_fit)


def _take_probe(values: Values, size: int, min_count: int, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    count = int(np.clip(size // values.shape[0], min_count, max_count))
    genes = select_probe_genes(values, np.arange(values.shape[1]), count)
    return genes, take_dense(values, genes)


def _scale_closure(closure: Closure) -> Closure:
    return closure._replace(loadings=closure.loadings * _RANK_FIDELITY)


def _take_logarithm(totals: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(totals, 0) + 1e-2 * totals.mean() + 1e-300)


def _find_recorded_totals(matrix: Matrix) -> tuple[np.ndarray | None, str | None]:
    candidates = [(matrix.total_counts, "the totals of the stored counts")]
    for name in TOTAL_COUNT_COLUMNS:
        column = matrix.annotations.get(name)
        if column is not None and column.ndim == 1 and column.dtype.kind in "iuf":
            candidates.append((column.to_numpy(float, na_value=np.nan), f"the annotation {name!r}"))
    for totals, source in candidates:
        # Totals that were computed after normalization are equal up to rounding.
        if totals is not None and np.isfinite(totals).all() and 0 <= totals.min() < 0.999 * totals.max():
            return totals.astype(float), source
    return None, None


def _read_given_totals(matrix: Matrix, depth: Any) -> tuple[np.ndarray, str]:
    if (depth is None or np.isscalar(depth)) and str(depth) not in matrix.annotations.columns:
        raise InputError(
            f"Unknown depth {depth!r}. Choose one of: {', '.join(DEPTH_CHOICES)}; name a sample annotation "
            f"({format_names(matrix.annotations.columns, 20) or 'none'}); or pass one value per sample."
        )
    table = select_sample_table(depth, matrix, "depth")
    if table.shape[1] == 1:
        values, is_categorical = encode_complete_column(table.iloc[:, 0], matrix.samples, "depth")
        if not is_categorical and values.min() >= 0 and values.max() > 0:
            return values, f"the annotation {depth!r}" if isinstance(depth, str) else "the values given"
    raise InputError(
        "depth must be one number of zero or more for each sample, such as its total count. "
        "Pass anything else as covariates."
    )
