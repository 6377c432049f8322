"""The scorer of a scan that adjusts for nothing: rank correlations and G, against permutation nulls."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mijax.core.arrays import AnyArray, add_all, deviance, get_array_namespace, materialize
from mijax.core.batching import attach_unrolled_margins
from mijax.core.execution import jit_kernel
from mijax.engine.counting import PairCounter, count_tables
from mijax.engine.operands import Columns, GeneArrays, PairFormula, PyTree, cache_result, join_gene_arrays
from mijax.engine.scorer import BlockBounds, PairScorer
from mijax.pair_tests import base, g, ranks
from mijax.pair_tests.base import PairData, TermWeights
from mijax.preprocessing.binned import has_one_value_per_bin

# From this many samples per cell, correlating from a table is faster than a product over the samples.
_MIN_SAMPLES_PER_CELL = 64


class _Constants(NamedTuple):
    terms: g.InformationTerms
    null: g.GNull | None
    log_weights: TermWeights


class _Gene(NamedTuple):
    """A gene's operands. Those that a scan does not use are None."""

    bit_planes: AnyArray | None
    is_ordered: AnyArray
    observed_count: AnyArray
    margin_class: g.GeneClass | None
    bin_scores: ranks.RankScores | None


class UnadjustedScorer(PairScorer):
    """Combines the terms that have a weight. The others are never computed."""

    column_names = base.EDGE_COLUMNS
    categories = {"pattern": base.PATTERNS}  # noqa: RUF012

    def __init__(self, data: PairData, weights: TermWeights) -> None:
        binned = data.binned
        self.data, self.log_weights, self.counter = (
            data,
            base.compute_log_weights(weights),
            PairCounter(binned),
        )
        self.ranked = ranks.RankedGenes(data.values, data.genes, binned.is_complete)
        self.g_term = g.build_g_term(self.counter) if weights.g or not data.is_ordered.all() else None
        is_discrete = (
            weights.g < 1
            and binned.sample_count >= _MIN_SAMPLES_PER_CELL * binned.bin_count**2
            and has_one_value_per_bin(data.values, data.genes, binned)
        )
        self.uses_sample_ranks = weights.g < 1 and not is_discrete
        self.genes = _Gene(
            None,
            data.is_ordered,
            binned.margins.sum(1).astype(np.float32),
            self.g_term.classes if self.g_term else None,
            ranks.compute_bin_scores(binned.margins) if is_discrete else None,
        )

    def screen_block(self, rows: np.ndarray, columns: np.ndarray, needs_strength: bool) -> BlockBounds:
        genes, constants = (
            (self._take_genes(rows), self._take_genes(columns)),
            self._upload_screen_constants(),
        )
        if self.genes.bin_scores:
            tables = self.counter.count_block(rows, columns, upper_only=True)
            correction = self.counter.bound_correction(self.data.estimator)[1] if needs_strength else None
            return bound_from_tables(tables, correction, *genes, *constants)
        half_g = information = None
        if self.g_term or needs_strength:
            estimator = self.data.estimator if needs_strength else None
            half_g, information = self.counter.bound_block_information(rows, columns, estimator)
        operands = self.ranked.get_block_operands(rows, columns) if self.uses_sample_ranks else None
        return bound_from_sums(half_g, information, operands, *genes, *constants)

    def score_pairs(self, sources: np.ndarray, targets: np.ndarray) -> Columns:
        formula: PairFormula = _score_from_tables
        if self.uses_sample_ranks:
            formula = _score_complete if self.data.binned.is_complete.all() else _score_incomplete
        jit = not self.data.is_small
        constants = self._upload_constants() if jit else self._get_constants()
        return self._get_gene_arrays().map_pairs(formula, constants, sources, targets, jit=jit)

    def describe_pairs(self, sources: np.ndarray, targets: np.ndarray) -> Columns:
        if self.genes.bin_scores or (self.uses_sample_ranks and self.data.binned.is_complete.all()):
            return {}
        is_ordered = self.data.is_ordered[sources] & self.data.is_ordered[targets]
        return {"spearman": np.where(is_ordered, self.ranked.compute_spearman(sources, targets), np.nan)}

    def _take_genes(self, genes: np.ndarray) -> _Gene:
        return jax.tree.map(lambda array: array[genes], self.genes)

    @cache_result
    def _get_constants(self) -> _Constants:
        binned = self.data.binned
        terms = g.tabulate_information_terms(self.data.estimator, binned.sample_count, binned.bin_count)
        return _Constants(terms, self.g_term.null if self.g_term else None, self.log_weights)

    @cache_result
    def _upload_constants(self) -> _Constants:
        return jax.device_put(self._get_constants())

    @cache_result
    def _upload_screen_constants(self) -> tuple[g.GScreen | None, TermWeights, jax.Array]:
        screen = self.g_term.make_screen() if self.g_term else None
        return jax.device_put((screen, self.log_weights, np.float32(self.data.binned.sample_count)))

    @cache_result
    def _get_gene_arrays(self) -> GeneArrays:
        binned = self.data.binned
        arrays = GeneArrays(
            lambda genes: self._take_genes(genes)._replace(bit_planes=self.counter.pack_bit_planes(genes)),
            binned.gene_count,
            self.counter.bit_plane_bytes + 8 * binned.bin_count**2,  # The second term limits a step's tables.
        )
        return join_gene_arrays(arrays, self.ranked.get_scores()) if self.uses_sample_ranks else arrays


def _score_complete(constants: _Constants, source: PyTree, target: PyTree) -> dict[str, AnyArray]:
    return _score_from_tables(
        constants, source[0], target[0], ranks.compute_complete_tests(source[1], target[1])
    )


def _score_incomplete(constants: _Constants, source: PyTree, target: PyTree) -> dict[str, AnyArray]:
    columns = _score_from_tables(
        constants, source[0], target[0], ranks.compute_incomplete_tests(source[1], target[1])
    )
    del columns["spearman"]  # That column ranks the shared samples again.
    return columns


def _score_from_tables(
    constants: _Constants, source: _Gene, target: _Gene, tests: ranks.RankTests | None = None
) -> dict[str, AnyArray]:
    tables = count_tables(source.bit_planes, target.bit_planes)
    half_g, columns = g.measure_tables(constants.terms, tables)
    xp, is_ordered = get_array_namespace(tables), source.is_ordered & target.is_ordered
    log_pvalue = monotone = quadratic = xp.zeros_like(half_g)
    if constants.null and source.margin_class and target.margin_class:
        margins = add_all(tables.swapaxes(0, 1)), add_all(tables)
        log_pvalue = constants.null.compute_log_pvalue(
            half_g, *margins, source.margin_class, target.margin_class
        )
    if source.bin_scores and target.bin_scores:
        tests = ranks.compute_complete_tests(source.bin_scores, target.bin_scores, tables)
    if tests:
        correlation, monotone, quadratic = tests
        columns["spearman"] = xp.where(is_ordered, correlation, np.nan)
    return columns | base.combine_log_pvalues(
        constants.log_weights, monotone, quadratic, log_pvalue, is_ordered
    )


@jit_kernel
def bound_from_sums(
    half_g: jax.Array | None,
    information: jax.Array | None,
    operands: tuple[ranks.BlockOperand, ranks.BlockOperand] | None,
    *genes_and_constants: PyTree,
) -> BlockBounds:
    """Bound a block from the counting kernel's bounds and from products of the scores."""
    correlations = ranks.bound_block_correlations(*operands) if operands else None
    return _combine_bounds(half_g, information, correlations, *genes_and_constants)


@jit_kernel
def bound_from_tables(
    tables: jax.Array, max_correction: jax.Array | None, rows: _Gene, columns: _Gene, *constants: PyTree
) -> BlockBounds:
    """Bound a block of complete, discrete genes by their statistics, with a margin for rounding."""
    tables = tables.astype(jnp.int32)
    scores = (
        jax.tree.map(functools.partial(jnp.expand_dims, axis=axis), genes.bin_scores)
        for genes, axis in ((rows, 1), (columns, 0))
    )
    linear, by_row, by_column = (abs(each) for each in ranks.correlate_scores(*scores, tables))  # type: ignore[call-arg, misc]
    linear, quadratic = materialize(
        [(each + 1e-6).astype(jnp.float32) for each in (linear, jnp.maximum(by_row, by_column))]
    )
    counts = attach_unrolled_margins(tables.astype(jnp.float32))
    half_g = counts.sum_cells(materialize(deviance(counts.counts, counts.compute_expected())))[0, 0]
    half_g = half_g * 1.0001 + 1e-3 + 2e-7 * counts.n[0, 0]
    information = None if max_correction is None else half_g + max_correction
    return _combine_bounds(half_g, information, (linear, quadratic, None), rows, columns, *constants)


def _combine_bounds(
    half_g: jax.Array | None,
    information: jax.Array | None,
    correlations: tuple[jax.Array, jax.Array, jax.Array | None] | None,
    rows: _Gene,
    columns: _Gene,
    screen: g.GScreen | None,
    log_weights: TermWeights,
    sample_count: jax.Array,
) -> BlockBounds:
    bound: AnyArray = jnp.float32(0)
    if screen and half_g is not None and rows.margin_class and columns.margin_class:
        bound = screen.bound_neg_log_pvalue(half_g, rows.margin_class.index, columns.margin_class.index)
    if correlations:
        linear, quadratic, n = correlations
        is_ordered = rows.is_ordered[:, None] & columns.is_ordered[None]
        n = sample_count if n is None else n
        bound = base.combine_block_bounds(log_weights, linear, quadratic, n, bound, is_ordered)
    if information is None:
        return BlockBounds(bound)
    min_shared_counts = jnp.maximum(
        rows.observed_count[:, None] + columns.observed_count[None] - sample_count, 1
    )
    # A pair in which one gene is constant on the shared samples has an MI of 0.
    return BlockBounds(bound, jnp.maximum(information, 0) / min_shared_counts * 1.00001)
