"""Apply the ``covariates``, ``depth`` and ``hidden_factors`` options to a matrix."""

import dataclasses
import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import special

from mijax.core.alignment import concatenate_variables
from mijax.core.arrays import pad_to, round_up_to_bucket
from mijax.core.errors import InputError, check_integer, format_names
from mijax.core.execution import jit_kernel
from mijax.core.matrix import Matrix
from mijax.preprocessing.columns import (
    Values,
    compute_ranks,
    map_columns,
    select_evenly,
    select_probe_genes,
    take_dense,
)
from mijax.preprocessing.covariates import CovariateKind, Covariates, encode_covariates, select_sample_table
from mijax.preprocessing.depth import (
    CountTotal,
    Depth,
    DepthMethod,
    ValueSource,
    can_measure_depth,
    estimate_depth,
    restore_values,
    verify_depth,
)
from mijax.preprocessing.design import (
    Group,
    add_interactions,
    make_group,
    make_groups,
    make_strata,
    standardize_columns,
)
from mijax.preprocessing.residuals import compute_masked_residuals, make_basis, replace_by_residual_ranks
from mijax.preprocessing.totals import Closure, Summands
from mijax.tables.binning import default_bins

MAX_HIDDEN_FACTORS = 100
# A variable is a measure of depth if their rank correlation exceeds this, over at least this many samples.
_MAX_DEPTH_CORRELATION, _MIN_CORRELATION_SAMPLES = 0.999, 20
_DEPTH_PHRASES = {
    "disabled": "Not adjusted for sequencing depth, as requested",
    "absent": "Not adjusted for sequencing depth: the genes have no common factor of one sign",
    "too_few_genes": "Not adjusted for sequencing depth: there are too few genes to measure it",
    "library_size": "Adjusted for sequencing depth, measured by library size",
    "genes_detected": "Adjusted for sequencing depth, measured by the number of genes detected",
    "ranks": "Adjusted for sequencing depth, measured by each sample's mean rank within genes",
    "recorded": "Adjusted for sequencing depth, from {}",
    "given": "Adjusted for sequencing depth, from {}",
}
_VALUE_PHRASES = {
    "stored_counts": ", on the stored counts",
    "renormalized": ", after dividing by robust size factors in place of the fixed total",
    "raw": ", on the values of .raw",
    "counts_recovered": ", on the counts recovered from the normalized values",
}
_compute_masked_residuals = jit_kernel(compute_masked_residuals)


@dataclass(frozen=True)
class Adjustment:
    """What a scan adjusted for. It is ``summary["adjustment"]``, and prints as one or two sentences.

    Attributes
    ----------
    depth
        The measure of sequencing depth: ``"library_size"``, ``"genes_detected"``, ``"ranks"``, ``"recorded"``
        or ``"given"``. Or the reason that there is none: ``"disabled"``, ``"absent"`` or ``"too_few_genes"``.
    depth_source
        Where recorded or given totals come from; otherwise None.
    values
        What was analyzed: ``"original"``, ``"zeros_restored"``, ``"renormalized"``, ``"counts_recovered"``,
        ``"stored_counts"`` (a counts layer or ``.raw``) or ``"raw"`` (a ``.raw`` of normalized values).
    covariates
        For each covariate, whether it was read as ``"categorical"``, ``"numeric"`` or ``"constant"``.
    hidden_factors
        The number of principal components among the covariates.
    variance_removed
        The mean share of the variance of a gene's ranks that the adjustment explains, beyond chance, among
        the most often detected genes.

    Examples
    --------
    >>> print(Adjustment("library_size", variance_removed=0.25))
    Adjusted for sequencing depth, measured by library size; 25% of the variance was removed.
    """

    depth: DepthMethod
    depth_source: str | None = None
    values: ValueSource = "original"
    covariates: dict[str, CovariateKind] = field(default_factory=dict)
    hidden_factors: int = 0
    variance_removed: float = 0.0

    def __str__(self) -> str:
        sentences = [
            _DEPTH_PHRASES[self.depth].format(self.depth_source) + _VALUE_PHRASES.get(self.values, "")
        ]
        terms = [
            f"{name!r} ({'constant, so ignored' if kind == 'constant' else kind})"
            for name, kind in self.covariates.items()
        ]
        if self.hidden_factors:
            terms.append(f"{self.hidden_factors} hidden factor{'s' * (self.hidden_factors > 1)}")
        if terms:
            sentences.append(f"Conditioned on {', '.join(terms)}")
        if terms or self.depth not in ("disabled", "absent", "too_few_genes"):
            sentences[-1] += f"; {self.variance_removed:.0%} of the variance was removed"
        return ". ".join(sentences) + "."


@dataclass(frozen=True, eq=False)
class PreprocessedMatrix:
    """A matrix with its design and its adjusted values.

    Attributes
    ----------
    matrix, sample_indices
        The variables of both inputs without duplicated samples, and the rows of the input that remain.
    values
        The values to bin: residual ranks for genes with few ties, and otherwise counts or the input's values.
    source_values, has_counts
        The values before that replacement, and whether they are counts.
    covariates, groups
        The terms to adjust for, including depth and hidden factors, and their basis in each group.
    closure
        The correlation that conditioning on totals and hidden factors induces between genes.
    count_total, user_covariates
        The total of counts that measures depth, if any, and the terms without depth and hidden factors.
    is_depth_measure
        Whether each variable is outside the matrix that gave depth, and orders the samples as depth does.
    """

    matrix: Matrix
    sample_indices: np.ndarray
    summary: Adjustment
    values: Values
    source_values: Values
    has_counts: bool
    covariates: Covariates
    groups: list[Group]
    closure: Closure
    count_total: CountTotal | None
    user_covariates: Covariates
    is_depth_measure: np.ndarray

    @property
    def is_adjusted(self) -> bool:
        return len(self.groups) > 1 or self.groups[0].term_count > 1

    @property
    def residual_dof(self) -> int:
        return sum(group.residual_dof for group in self.groups)

    @cached_property
    def strata(self) -> np.ndarray | None:
        """A code for each sample, shared by samples with similar covariates; None without an adjustment."""
        return make_strata(self.covariates) if self.is_adjusted else None

    @property
    def fingerprint(self) -> bytes:
        """A digest of the design. It omits the bases, whose signs depend on the linear algebra library."""
        covariates = self.covariates
        arrays = [covariates.categories, covariates.batches, *covariates.measures, *covariates.indicators]
        digest = hashlib.sha256(f"{self.summary.depth} {self.summary.values}".encode())
        for array in arrays:
            digest.update((array.round(4) + 0).tobytes())
        return digest.digest()

    def compute_variability(self) -> np.ndarray:
        """Return each gene's variance given the covariates; for counts, relative to a stable gene's.

        A stable gene is negative binomial, with a coefficient of variation of 10% beyond Poisson noise.
        """
        summands = Summands(self.source_values, make_group(self.covariates))
        means = summands.means
        return summands.variances / (np.maximum(means + means**2 / 100, 1e-300) if self.has_counts else 1)

    def compute_depth_closure(self, rows: np.ndarray) -> Closure:
        """Return the correlation that conditioning on a total of counts induces within these samples."""
        if self.count_total is None:
            return Closure.make_empty(len(self.matrix.variables))
        design = make_group(self.user_covariates, rows)
        return self.count_total.compute_subset_closure(self.source_values, design)

    def compute_scores(self, genes: np.ndarray) -> np.ndarray:
        """Return samples × genes of ranks less their fitted values, with mean square 1 and NaN if missing."""
        rows = take_dense(self.values, genes).T
        for group in self.groups:
            ranks = compute_ranks(rows[:, group.samples])
            is_observed = ~np.isnan(ranks)
            if is_observed.all():
                rows[:, group.samples] = group.compute_residuals(ranks.T).T
                continue
            basis = make_basis(group)
            padded = pad_to(ranks, round_up_to_bucket(len(ranks)), value=np.nan)
            padded = pad_to(padded, len(basis.is_sample), axis=1, value=np.nan)
            with jax.enable_x64(True):
                residuals = np.asarray(_compute_masked_residuals(padded, ~np.isnan(padded), basis))
            rows[:, group.samples] = np.where(is_observed, residuals[: len(ranks), : ranks.shape[1]], np.nan)
        is_observed = ~np.isnan(rows.T)
        return np.where(is_observed, standardize_columns(rows.T) * np.sqrt(is_observed.mean(0)), np.nan)


def preprocess_matrix(
    matrix: Matrix,
    second: Matrix | None = None,
    *,
    covariates: Any = None,
    depth: Any = "auto",
    hidden_factors: int = 0,
    bins: int | None = None,
) -> PreprocessedMatrix:
    """Decide on depth, build the design and adjust the values.

    ``second`` has the same samples, and its variables follow those of ``matrix`` in the result. Depth and
    factors come from ``matrix``, unless it is too small to measure depth and ``second`` shows depth.
    """
    check_integer("hidden_factors", hidden_factors, 0, MAX_HIDDEN_FACTORS)
    table = pd.DataFrame() if covariates is None else select_sample_table(covariates, matrix, "covariates")
    is_duplicate = _find_duplicate_samples(
        matrix if second is None else concatenate_variables(matrix, second)
    )
    sample_indices = np.flatnonzero(~is_duplicate)
    if is_duplicate.any():
        if not (depth is None or np.isscalar(depth)):
            depth = select_sample_table(depth, matrix, "depth").to_numpy()[sample_indices]
        table = table.iloc[sample_indices] if table.size else table
        matrix = matrix.take_samples(sample_indices).with_notes(
            f"Excluded {is_duplicate.sum():,} samples that duplicate earlier ones: "
            f"{format_names(matrix.samples[is_duplicate])}."
        )
        second = None if second is None else second.take_samples(sample_indices)
    bins = default_bins(len(sample_indices)) if bins is None else bins

    terms = user_terms = encode_covariates(table, matrix.samples)
    reference, decision = _decide_depth(matrix, second, depth, terms, bins)
    terms, closure, values = terms.with_measures(*decision.measures), decision.closure, decision.values
    if hidden_factors:
        factors, factor_closure = _estimate_factors(
            values, np.flatnonzero(~reference.categorical), terms, hidden_factors
        )
        terms, closure = terms.with_measures(*factors.T), closure.combine(factor_closure)
    is_depth_measure, count_total = np.zeros(len(reference.variables), bool), decision.count_total
    if second is not None:
        other, offset = (second, 0) if reference is matrix else (matrix, len(matrix.variables))
        depths = [each for each in (decision.unweighted_totals, *decision.measures) if each is not None]
        is_depth_measure = np.insert(
            is_depth_measure,
            0 if offset else len(is_depth_measure),
            _find_depth_measures(other.values, depths),
        )
        other_values = restore_values(other) if decision.measures else other.values
        first_values, second_values = (other_values, values) if offset else (values, other_values)
        closure = closure.expand(offset + np.arange(values.shape[1]), len(is_depth_measure))
        count_total = count_total and count_total._replace(genes=offset + count_total.genes)
        values = concatenate_variables(
            dataclasses.replace(matrix, values=first_values),
            dataclasses.replace(second, values=second_values),
        ).values
        matrix = concatenate_variables(matrix, second)

    groups = make_groups(terms)
    summary = Adjustment(
        decision.method, decision.total_source, decision.value_source, terms.kinds, hidden_factors
    )
    result = PreprocessedMatrix(
        matrix,
        sample_indices,
        summary,
        matrix.values,
        values,
        decision.count_share >= 0.5,
        terms,
        groups,
        closure,
        count_total,
        user_terms,
        is_depth_measure,
    )
    if not result.is_adjusted:
        return result
    if result.residual_dof < 2:
        names = [*table.columns, *["depth"] * bool(decision.measures)]
        raise InputError(
            f"{len(matrix.samples)} samples leave no degrees of freedom after adjusting for "
            f"{format_names(names)}. Use fewer covariates, and none that identifies each sample; "
            "depth='none' disables the adjustment for depth."
        )
    genes = np.flatnonzero(~matrix.categorical)
    probes = select_probe_genes(values, genes, int(np.clip((1 << 22) // len(matrix.samples), 32, 256)))
    summary = dataclasses.replace(summary, variance_removed=_measure_variance_removed(values, probes, groups))
    values = replace_by_residual_ranks(
        values, genes, groups, bins, has_divided_counts=decision.has_divided_counts
    )
    if len(terms.measures) + len(terms.indicators) + (terms.categories.max() >= len(groups)) > 1:
        columns = take_dense(values, probes)
        groups = [add_interactions(group, compute_ranks(columns[group.samples].T).T) for group in groups]
    return dataclasses.replace(result, summary=summary, values=values, groups=groups)


def _decide_depth(
    matrix: Matrix, second: Matrix | None, depth: Any, covariates: Covariates, bins: int
) -> tuple[Matrix, Depth]:
    """Return the matrix on which depth is measured, and the decision for that matrix."""
    is_auto = isinstance(depth, str) and depth == "auto"

    def measure_depth(reference: Matrix) -> Depth:
        decision = estimate_depth(reference, depth, make_group(covariates))
        return verify_depth(decision, covariates, bins, may_raise=is_auto)

    if is_auto and second is not None and not can_measure_depth(matrix) and can_measure_depth(second):
        decision = measure_depth(second)
        if decision.measures:
            return second, decision
    return matrix, measure_depth(matrix)


def _find_depth_measures(values: Values, depths: list[np.ndarray]) -> np.ndarray:
    """Mark the columns that are a monotone function of one of ``depths``.

    The adjustment leaves only the genes' own noise in such a column, which would associate it with them.
    """
    if not depths:
        return np.zeros(values.shape[1], bool)
    rows = select_evenly(np.arange(values.shape[0]), 500)
    probe = values[rows]

    def check_chunk(columns: slice) -> np.ndarray:
        variables = take_dense(probe, columns).T
        is_missing = np.isnan(variables)
        mask = is_missing if is_missing.any() else is_missing[:1]
        scores, *depth_scores = (
            standardize_columns(compute_ranks(each).T)
            for each in (variables, *(np.where(mask, np.nan, depth[rows]) for depth in depths))
        )
        correlations = np.max([abs((scores * each).mean(0)) for each in depth_scores], axis=0)
        return (correlations > _MAX_DEPTH_CORRELATION) & ((~is_missing).sum(1) >= _MIN_CORRELATION_SAMPLES)

    return np.concatenate(map_columns(check_chunk, *probe.shape))


def _find_duplicate_samples(matrix: Matrix) -> np.ndarray:
    """Mark the samples that repeat an earlier one, if the values are too continuous for that to be chance."""
    genes = select_probe_genes(matrix.values, np.flatnonzero(~matrix.categorical), 32)
    probe = pd.DataFrame(take_dense(matrix.values, genes))
    is_duplicate = np.zeros(len(matrix.samples), bool)
    is_candidate = probe.duplicated(keep=False).to_numpy() if len(genes) > 1 else is_duplicate
    if not is_candidate.any():
        return is_duplicate
    distinct = probe.drop_duplicates()
    is_continuous = distinct.nunique() > max(len(distinct) / 2, 10)
    # Two non-integer variables suffice; integers can be the labels of a large contingency table.
    if (is_continuous * np.where((distinct % 1 > 0).any(), 5, 1)).sum() < 10:
        return is_duplicate
    # Samples without detected values are equal without being copies.
    is_candidate = is_candidate & ((probe.loc[:, is_continuous].abs() > 0).mean(axis=1) > 0.5).to_numpy()
    rows = np.flatnonzero(is_candidate)
    is_duplicate[rows] = pd.DataFrame(take_dense(matrix.values[rows], slice(None))).duplicated()
    return is_duplicate


def _estimate_factors(
    values: Values, candidates: np.ndarray, covariates: Covariates, count: int
) -> tuple[np.ndarray, Closure]:
    """Return the leading factors of the genes' normal scores given ``covariates``, and their closure."""
    sample_count, gene_count = values.shape
    genes = select_probe_genes(
        values, candidates, int(np.clip((1 << 25) // sample_count, 4 * count + 100, 2000))
    )
    design = make_group(covariates)
    limit = min(design.residual_dof - 3, len(genes) // 2)
    if count > limit:
        raise InputError(
            f"hidden_factors={count} is too many for {sample_count:,} samples and {len(genes):,} numeric "
            f"variables; the limit here is {max(limit, 0)}."
        )
    scores = special.ndtri(compute_ranks(take_dense(values, genes).T)).T
    scores = standardize_columns(design.compute_residuals(standardize_columns(scores)))
    scales = np.ones(len(genes))
    for _ in range(3):  # Dividing by the residual standard deviation approaches maximum likelihood.
        scaled = scores / scales
        if sample_count < len(genes):
            factors = np.linalg.eigh(scaled @ scaled.T)[1][:, : -count - 1 : -1]
        else:
            factors = np.linalg.qr(scaled @ np.linalg.eigh(scaled.T @ scaled)[1][:, : -count - 1 : -1])[0]
        explained = ((scores.T @ factors) ** 2).sum(1) / sample_count
        loadings = scaled.T @ factors
        loadings /= np.maximum(np.linalg.norm(loadings, axis=0), 1e-300)
        retained = np.maximum(1 - np.vecdot(loadings, loadings), 0.1)
        scales = np.sqrt(np.clip((1 - explained) / retained, 0.05, 1))
    factors *= np.sign(factors[abs(factors).argmax(0), np.arange(count)]) * np.sqrt(sample_count)
    return factors, Closure(loadings, -np.ones(count)).expand(genes, gene_count, 1 / np.sqrt(retained))


def _measure_variance_removed(values: Values, probes: np.ndarray, groups: list[Group]) -> float:
    """Return the mean adjusted R-squared of the ranks of the probe genes."""
    scores = standardize_columns(compute_ranks(take_dense(values, select_evenly(probes, 100)).T).T)
    scores = scores[:, scores.any(0)]
    if not scores.size:
        return 0.0
    squares = sum(np.square(group.compute_residuals(scores[group.samples])).sum() for group in groups)
    retained = squares / scores.size * (len(scores) - 1) / sum(group.residual_dof for group in groups)
    return float(np.clip(1 - retained, 0, 1))
