"""The scorer of an adjusted scan: residual correlations, and the deviance from fitted expected counts."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mijax.core.arrays import (
    AnyArray,
    get_array_namespace,
    materialize,
    pad_to,
    round_up_to_bucket,
    safe_divide,
    sum_rows,
)
from mijax.core.execution import jit_kernel
from mijax.engine.counting import PairCounter, count_tables
from mijax.engine.operands import BlockCache, Columns, GeneArrays, cache_result
from mijax.engine.scorer import BlockBounds, PairScorer
from mijax.estimators import Estimator
from mijax.estimators.shannon import deviance
from mijax.inference.standard_errors import compute_conditional_mi_standard_error
from mijax.nulls.correlation import ScoreShape, compute_correlation_log_pvalue
from mijax.pair_tests import base
from mijax.pair_tests.adjusted import deviance as null
from mijax.pair_tests.adjusted.profiles import (
    MIN_SEGMENT_SIZE,
    Profiles,
    Segments,
    compute_profiles,
    split_segments,
)
from mijax.pair_tests.base import PairData, TermWeights
from mijax.preprocessing.columns import count_nonzeros

# Up to this many samples, scores are the ranks of the values. Beyond it, sparse genes use their bins' ranks.
_MAX_SPARSE_RANKED_SAMPLES = 1024
_MAX_DENSE_RANKED_SAMPLES = 20_000
# On a CPU, compiling the exact scores takes as long as it saves on about a million pairs.
_MIN_COMPILED_CPU_GENES = 3000
# The tables of this many pairs stay in a CPU's cache.
_CPU_STEP_PAIRS = 1 << 15
#: The pairs of scores (0 is monotone, 1 quadratic) that are correlated.
_SCORE_PAIRS = ((0, 0), (1, 0), (0, 1))


class _Constants(NamedTuple):
    """``inflations`` holds each group's sample count over its residual degrees of freedom, about 1."""

    log_weights: TermWeights
    sample_count: AnyArray
    residual_dof: AnyArray
    inflations: AnyArray
    closure_signs: AnyArray


class _Gene(NamedTuple):
    profiles: Profiles
    margins: AnyArray
    closure: AnyArray
    is_ordered: AnyArray
    segments: Segments | None
    bit_planes: AnyArray | None = None


class _TableSums(NamedTuple):
    """Sums over cells and groups: n times the MI, the deviance, its null, n, and any correlations."""

    information: AnyArray
    statistic: AnyArray
    fit: null.GammaFit
    shared_count: AnyArray
    correlations: tuple[AnyArray, ...]


class AdjustedScorer(PairScorer):
    """Tests independence given the design of a preprocessed matrix. ``docs/covariates.md`` has the method."""

    column_names = base.EDGE_COLUMNS
    categories = {"pattern": base.PATTERNS}  # noqa: RUF012

    def __init__(self, data: PairData, weights: TermWeights) -> None:
        adjustment, binned = data.adjustment, data.binned
        assert adjustment is not None
        groups, sample_count = adjustment.groups, binned.sample_count
        binned_groups = [
            binned if len(groups) == 1 else binned.take_samples(group.samples) for group in groups
        ]
        self.counters = [PairCounter(each) for each in binned_groups]
        self.binned, self.estimator = binned, data.estimator
        is_slow_to_compile = jax.default_backend() == "cpu" and binned.gene_count < _MIN_COMPILED_CPU_GENES
        self.is_small = data.is_small or is_slow_to_compile

        has_segments = (
            bool(weights.g) and len(groups) == 1 and (groups[0].category_sizes >= MIN_SEGMENT_SIZE).sum() > 1
        )
        is_dense = count_nonzeros(adjustment.values)[data.genes].mean() >= sample_count / 2
        limit = _MAX_DENSE_RANKED_SAMPLES if is_dense or has_segments else _MAX_SPARSE_RANKED_SAMPLES
        uses_ranks = sample_count <= limit or not binned.is_complete.all()
        profiles = compute_profiles(
            binned_groups, groups, adjustment.values if uses_ranks else None, data.genes
        )
        self.genes = _Gene(
            profiles,
            np.stack([each.margins for each in binned_groups], axis=1).astype(float),
            adjustment.closure.loadings[data.genes],
            data.is_ordered,
            split_segments(profiles, groups[0], data.is_ordered) if has_segments and uses_ranks else None,
        )
        self.constants = _Constants(
            base.compute_log_weights(weights),
            np.float64(sample_count),
            np.float64(adjustment.residual_dof),
            np.array([max(len(group.samples) - 1, 1) / max(group.residual_dof, 1) for group in groups]),
            adjustment.closure.signs,
        )

    def screen_block(self, rows: np.ndarray, columns: np.ndarray, needs_strength: bool) -> BlockBounds:
        step = _CPU_STEP_PAIRS // len(columns) if jax.default_backend() == "cpu" else len(rows)
        step = math.gcd(len(rows), round_up_to_bucket(max(step, 1)))
        if step == len(rows) or step < 32:
            return self._screen_rows(rows, columns, needs_strength)
        return _concatenate_bounds(
            [self._screen_rows(part, columns, needs_strength) for part in rows.reshape(-1, step)]
        )

    def _screen_rows(self, rows: np.ndarray, columns: np.ndarray, needs_strength: bool) -> BlockBounds:
        cache, constants = self._get_block_cache(), self._upload_screen_constants()
        operands = cache.get(rows), cache.get(columns)
        sums = None
        for group, counter in enumerate(self.counters):
            sums = sum_block_tables(
                sums,
                counter.count_block(rows, columns),
                *operands,
                np.int32(group),
                constants,
                estimator=self.estimator if needs_strength else None,
                is_complete=self.binned.are_complete(rows, columns),
            )
        return bound_block(sums, *operands, constants, needs_strength=needs_strength)

    def score_pairs(self, sources: np.ndarray, targets: np.ndarray) -> Columns:
        formula = _PairFormula(self.estimator, bool(self.binned.is_complete.all()))
        return self._get_gene_arrays().map_pairs(
            formula, self.constants, sources, targets, jit=not self.is_small
        )

    def _take_genes(self, genes: np.ndarray) -> _Gene:
        return jax.tree.map(lambda array: array[genes], self.genes)

    def _count_gene_bytes(self) -> int:
        return sum(array[:1].nbytes for array in jax.tree.leaves(self.genes))

    @cache_result
    def _get_gene_arrays(self) -> GeneArrays:
        plane_bytes = max(counter.bit_plane_bytes for counter in self.counters)
        word_count = plane_bytes // (8 * self.binned.bin_count)

        def build(genes: np.ndarray) -> _Gene:
            planes = [pad_to(counter.pack_bit_planes(genes), word_count, axis=2) for counter in self.counters]
            return self._take_genes(genes)._replace(bit_planes=np.stack(planes, axis=1))

        return GeneArrays(
            build, self.binned.gene_count, self._count_gene_bytes() + len(self.counters) * plane_bytes
        )

    @cache_result
    def _get_block_cache(self) -> BlockCache:
        return BlockCache(lambda genes: _upload_float32(self._take_genes(genes)), self._count_gene_bytes())

    @cache_result
    def _upload_screen_constants(self) -> _Constants:
        return _upload_float32(self.constants)


def _upload_float32[Tree](tree: Tree) -> Tree:
    return jax.device_put(
        jax.tree.map(
            lambda leaf: np.asarray(leaf, None if np.result_type(leaf).kind == "b" else np.float32), tree
        )
    )


def _compute_effective_dof(
    constants: _Constants, left: AnyArray, right: AnyArray, shared: AnyArray
) -> AnyArray:
    """Return the reciprocal null variance of a correlation, from the genes' and the pair's sample counts."""
    xp = get_array_namespace(shared)
    term_count = constants.sample_count - constants.residual_dof
    return (
        xp.maximum(xp.minimum(left, right) - term_count, 0) * xp.maximum(left, right) / xp.maximum(shared, 1)
    )


@dataclass(frozen=True)
class _PairFormula:
    """The exact scores of explicit pairs, in NumPy or JAX. Tables are ``(bins, bins, groups, pairs)``."""

    estimator: Estimator
    is_complete: bool

    def __call__(self, constants: _Constants, source: _Gene, target: _Gene) -> dict[str, AnyArray]:
        xp = get_array_namespace(source.closure)
        left, right = source.profiles, target.profiles
        assert source.bit_planes is not None and target.bit_planes is not None
        pair_count, group_count, bin_count, _ = source.bit_planes.shape
        planes = (
            each.swapaxes(0, 1).reshape(-1, *each.shape[2:])
            for each in (source.bit_planes, target.bit_planes)
        )
        observed = count_tables(*planes).reshape(bin_count, bin_count, group_count, pair_count).astype(float)
        fitted = (left.coefficients @ right.coefficients.swapaxes(2, 3)).transpose(2, 3, 1, 0)
        observed, fitted = materialize((observed, fitted))
        closure = (source.closure * target.closure * constants.closure_signs[None]).sum(1)

        if left.residuals is not None and right.residuals is not None:
            products = (left.residuals[:, i].astype(float) * right.residuals[:, j] for i, j in _SCORE_PAIRS)
            correlations = list(sum_rows(*products))
        else:
            excess = observed - fitted
            correlations = [
                _sum_tables(excess * left.bin_scores[:, :, i].T[:, None] * right.bin_scores[:, :, j].T[None])
                for i, j in _SCORE_PAIRS
            ]
        correlations[0] = correlations[0] - closure
        expected = fitted + (closure[None, None] * left.overlaps.T)[:, None] * right.overlaps.T[None]
        columns, g = self._test_tables(constants, observed, expected, closure)
        if source.segments and target.segments:
            products = (source.segments.scores.astype(float) * target.segments.scores).sum(2)
            dof = (source.segments.is_used & target.segments.is_used).sum(1)
            heterogeneity = null.compute_gamma_log_tail((products**2).sum(1) / 2, xp.maximum(dof, 1) / 2)
            g = xp.where(dof > 0, xp.minimum(xp.minimum(g, heterogeneity) + math.log(2), 0), g)

        counts = source.margins.sum((1, 2)), target.margins.sum((1, 2)), columns["n"].astype(float)
        monotone, *quadratics = (
            _test_correlation(constants, left, right, scores, correlation, closure, counts)
            for scores, correlation in zip(_SCORE_PAIRS, correlations, strict=True)
        )
        is_ordered = source.is_ordered & target.is_ordered
        quadratic = xp.minimum(*quadratics) + math.log(2)
        has_scores = (left.shape.fourth_power_sum[:, 0] > 0) & (right.shape.fourth_power_sum[:, 0] > 0)
        spearman = xp.clip(correlations[0] * safe_divide(xp.sqrt(counts[0] * counts[1]), counts[2]), -1, 1)
        columns["spearman"] = xp.where(is_ordered & has_scores & (counts[2] > 1), spearman, np.nan)
        return columns | base.combine_log_pvalues(constants.log_weights, monotone, quadratic, g, is_ordered)

    def _test_tables(
        self, constants: _Constants, observed: AnyArray, expected: AnyArray, closure: AnyArray
    ) -> tuple[dict[str, AnyArray], AnyArray]:
        """Return the columns ``mi``, ``standard_error`` and ``n``, and the log p-value of the G term."""
        xp, margins = get_array_namespace(observed), null.sum_margins(observed)
        expected = null.floor_expected_counts(expected, *margins)
        if not self.is_complete:
            expected = _rake_incomplete(expected, margins, constants)
        expected, varies = materialize((expected, _find_varying(margins)))
        deviances = null.sum_cells(deviance(observed, expected)) * varies
        n = margins.total[0, 0].sum(0)

        inflations = constants.inflations[None, None, :, None]
        scaled_margins = null.Margins(*(counts / inflations for counts in margins))
        row_variances, column_variances = null.compute_margin_variances(scaled_margins)
        fields = zip(
            null.look_up_terms(expected / inflations, row_variances + column_variances),
            null.fit_margins(*scaled_margins),
            strict=True,
        )
        fit = null.GammaFit(*((null.sum_cells(cells) + rest).sum(0) for cells, rest in fields))
        statistic = xp.sqrt((deviances / inflations[0, 0]).sum(0))
        statistic = xp.maximum(statistic - xp.sqrt(n / 2) * _bound_closure_error(closure, 0.25), 0) ** 2
        tail = null.compute_gamma_log_tail(*materialize(null.convert_to_gamma(statistic, fit)))
        # If few tables are likely, the observed one is most of the tail, which no smooth curve shows.
        log_probability = null.sum_signed_terms(null.compute_log_mode, observed, margins).sum(0) - statistic
        log_pvalue = xp.where(varies.any(0), xp.minimum(xp.logaddexp(tail, log_probability), 0), 0)

        bias = null.sum_signed_terms(self.estimator.correction, observed, margins) * varies
        mi = (deviances + bias).sum(0) / xp.where(n >= max(self.estimator.min_samples, 1), n, np.nan)
        # Dividing out the covariates' effect on each cell leaves a table with the conditional association.
        independent = safe_divide(margins.rows * margins.columns, margins.total)
        error = compute_conditional_mi_standard_error(observed * safe_divide(independent, expected))
        return {"mi": mi, "standard_error": error, "n": n.astype(np.int32)}, log_pvalue


def _sum_tables(tables: AnyArray) -> AnyArray:
    return null.sum_cells(tables).sum(0)


def _find_varying(margins: null.Margins) -> AnyArray:
    """Return whether both genes occupy at least two bins."""
    return ((margins.rows > 0).sum((0, 1)) > 1) & ((margins.columns > 0).sum((0, 1)) > 1)


def _rake_incomplete(expected: AnyArray, margins: null.Margins, constants: _Constants) -> AnyArray:
    is_complete = margins.total.sum(2, keepdims=True) == constants.sample_count
    return get_array_namespace(expected).where(
        is_complete, expected, null.rake_expected_counts(expected, margins)
    )


def _bound_closure_error(closure: AnyArray, relative_error: float) -> AnyArray:
    """Bound the error of the closure and its second-order term, which only dominant genes have."""
    return abs(closure) * (relative_error + abs(closure))


def _test_correlation(
    constants: _Constants,
    left: Profiles,
    right: Profiles,
    scores: tuple[int, int],
    correlation: AnyArray,
    closure: AnyArray,
    counts: tuple[AnyArray, AnyArray, AnyArray],
) -> AnyArray:
    """Return the log p-value, from the permutation null at the sample size that gives the right variance."""
    xp, (i, j) = get_array_namespace(correlation), scores
    variance_ratio = xp.maximum(
        (left.variances[:, i] * right.variances[:, j]).sum(1) * constants.residual_dof, 1
    )
    effective_count = 1 + _compute_effective_dof(constants, *counts) / variance_ratio
    # The residuals span fewer dimensions than there are samples; this keeps their standardized moments.
    ratio = constants.sample_count / (constants.residual_dof + 1)
    shapes = [
        ScoreShape(
            shape.cube_sum[:, k] * xp.sqrt(ratio), shape.fourth_power_sum[:, k] * ratio, shape.gap[:, k]
        )
        for shape, k in ((left.shape, i), (right.shape, j))
    ]
    magnitude = abs(correlation) - _bound_closure_error(closure, 0.1 if i == j else 0.4)
    correlation = xp.sign(correlation) * xp.clip(magnitude, 0, 1 - 1e-7)
    log_pvalue = compute_correlation_log_pvalue(*materialize((correlation, effective_count, *shapes)))
    return xp.where(
        (shapes[0].fourth_power_sum * shapes[1].fourth_power_sum > 0) & (counts[2] > 3), log_pvalue, 0
    )


@jit_kernel
def _concatenate_bounds(parts: list[BlockBounds]) -> BlockBounds:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)


def _multiply(rows: jax.Array, columns: jax.Array) -> jax.Array:
    return jnp.matmul(rows, columns.T, precision="highest")


def _compute_block_closure(rows: _Gene, columns: _Gene, constants: _Constants) -> jax.Array:
    return _multiply(rows.closure * constants.closure_signs[None], columns.closure)


@functools.partial(jit_kernel, static_argnames=("estimator", "is_complete"))
def sum_block_tables(
    previous: _TableSums | None,
    counts: jax.Array,
    rows: _Gene,
    columns: _Gene,
    group: jax.Array,
    constants: _Constants,
    *,
    estimator: Estimator | None,
    is_complete: bool,
) -> _TableSums:
    """Add one group's terms in float32, from its counts ``(bins, bins, rows, columns)``.

    One cell is handled at a time for all pairs, which keeps the program small and skips unused bins.
    """
    closure, inflation = _compute_block_closure(rows, columns, constants), constants.inflations[group]
    left, right = (
        (
            genes.profiles.coefficients[:, group].swapaxes(0, 1),
            genes.profiles.overlaps[:, group].T,
            genes.profiles.bin_scores[:, group].T,
        )
        for genes in (rows, columns)
    )
    row_margins, column_margins = rows.margins[:, group].T, columns.margins[:, group].T

    def compute_expected(i: jax.Array, j: jax.Array) -> tuple[jax.Array, jax.Array]:
        fitted = _multiply(left[0][i], right[0][j])
        return fitted, fitted + closure * (left[1][i][:, None] * right[1][j][None])

    if is_complete:
        total = row_margins[:, 0].sum().reshape(1, 1, 1, 1)
        margins = null.Margins(row_margins[:, None, :, None], column_margins[None, :, None], total)
    else:
        margins, bins = null.sum_margins(counts.astype(jnp.float32)), jnp.arange(len(counts))
        tables = lax.map(lambda i: lax.map(lambda j: compute_expected(i, j)[1], bins), bins)
        tables = null.floor_expected_counts(tables, *margins)
        is_whole = _count_samples(rows)[:, None] + _count_samples(columns)[None] == 2 * constants.sample_count
        tables = jnp.where(is_whole[None, None], tables, null.rake_expected_counts(tables, margins))
    correct: Callable[[AnyArray], AnyArray] = estimator.correction if estimator else jnp.zeros_like
    row_count, column_count = (_count_used_bins(each) for each in (row_margins, column_margins))

    deflation = 1 / inflation
    scaled_margins = null.Margins(*(each * deflation for each in margins))
    row_variances, column_variances = null.compute_margin_variances(scaled_margins)

    def add_cell(index: jax.Array, sums: _TableSums) -> _TableSums:
        i, j = jnp.divmod(index, column_count)
        observed = counts[i, j].astype(jnp.float32)
        cell_margins = margins.rows[i, 0], margins.columns[0, j], margins.total[0, 0]
        fitted, expected = compute_expected(i, j)
        expected = null.floor_expected_counts(expected, *cell_margins) if is_complete else tables[i, j]
        correlations = tuple(
            total + (observed - fitted) * (left[2][i, a][:, None] * right[2][j, b][None])
            for total, (a, b) in zip(sums.correlations, _SCORE_PAIRS, strict=False)
        )
        fit = null.look_up_terms(expected * deflation, row_variances[i, 0] + column_variances[0, j])
        return sums._replace(
            information=sums.information + correct(observed),
            statistic=sums.statistic + deviance(observed, expected),
            fit=null.GammaFit(*map(jnp.add, sums.fit, fit)),
            correlations=correlations,
        )

    zeros = jnp.zeros(counts.shape[2:], jnp.float32)
    margin_terms = [correct(each).sum((0, 1)) for each in margins]
    start = _TableSums(
        zeros - margin_terms[0] - margin_terms[1] + margin_terms[2],
        zeros,
        null.GammaFit(*(zeros + each for each in null.fit_margins(*scaled_margins))),
        zeros + margins.total[0, 0],
        (zeros,) * len(_SCORE_PAIRS) * (rows.profiles.residuals is None),
    )
    sums = lax.fori_loop(jnp.int32(0), row_count * column_count, add_cell, start)
    # The margin covers float32 rounding, which grows with the deviance and with the largest count.
    statistic = sums.statistic * 1.0001 + 1e-3 + 2e-7 * sums.shared_count
    information = jnp.where(_find_varying(margins), statistic + sums.information, 0)
    sums = sums._replace(information=information, statistic=statistic / inflation)
    return sums if previous is None else jax.tree.map(jnp.add, previous, sums)


def _count_samples(genes: _Gene) -> jax.Array:
    return genes.margins.sum((1, 2))


def _count_used_bins(margins: jax.Array) -> jax.Array:
    return jnp.where(margins.any(1), jnp.arange(len(margins), dtype=jnp.int32), 0).max() + 1


@functools.partial(jit_kernel, static_argnames="needs_strength")
def bound_block(
    sums: _TableSums, rows: _Gene, columns: _Gene, constants: _Constants, *, needs_strength: bool
) -> BlockBounds:
    """Combine the terms. The bound ignores what only raises a p-value, such as unequal variances."""
    correlations = sums.correlations
    if (left := rows.profiles.residuals) is not None and (right := columns.profiles.residuals) is not None:
        correlations = tuple(_multiply(left[:, i], right[:, j]) for i, j in _SCORE_PAIRS)
    error = 2e-5 + 2e-7 * jnp.sqrt(constants.sample_count)
    linear = abs(correlations[0] - _compute_block_closure(rows, columns, constants)) + error
    quadratic = jnp.maximum(abs(correlations[1]), abs(correlations[2])) + error
    g = null.bound_gamma_tail(*null.convert_to_gamma(sums.statistic, sums.fit))
    if rows.segments and columns.segments:

        def add_segment(total: jax.Array, scores: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            return total + _multiply(*scores) ** 2, None

        scores = rows.segments.scores.swapaxes(0, 1), columns.segments.scores.swapaxes(0, 1)
        statistic = lax.scan(add_segment, jnp.zeros_like(g), scores)[0]
        dof = _multiply(*(genes.is_used.astype(jnp.float32) for genes in (rows.segments, columns.segments)))
        g = jnp.maximum(g, null.bound_gamma_tail(statistic * 0.5001, jnp.maximum(dof, 1) / 2))
    counts = _count_samples(rows)[:, None], _count_samples(columns)[None], sums.shared_count
    is_ordered = rows.is_ordered[:, None] & columns.is_ordered[None]
    bound = base.combine_block_bounds(
        constants.log_weights,
        linear,
        quadratic,
        1 + _compute_effective_dof(constants, *counts),
        g,
        is_ordered,
    )
    return BlockBounds(
        bound, sums.information / jnp.maximum(sums.shared_count, 1) if needs_strength else None
    )
