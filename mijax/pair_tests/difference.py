"""The test of whether the association of two genes differs between groups of samples.

Within each group a gene has orthonormal polynomial scores of its ranks, less their fit on the covariates.
A *term* multiplies one score of each gene in every sample, and contrasts the product's mean in one group
with its mean in the others. The product of the linear scores tests the correlation, and the other terms
test the shape. The p-value is the larger of two: with the samples permuted between the groups, which holds
for genes that are associated alike in all, and with each gene permuted within the groups, which holds for
independent genes however their distributions differ.
"""

import functools
import math
from collections.abc import Sequence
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
    safe_divide,
    sum_rows,
)
from mijax.core.execution import jit_kernel
from mijax.engine.counting import pad_sample_count
from mijax.engine.operands import BlockCache, Columns, GeneArrays, cache_result
from mijax.engine.scorer import BlockBounds, PairScorer
from mijax.nulls import correlation
from mijax.nulls.correlation import ScoreShape
from mijax.pair_tests.ranks import BlockOperand, make_block_operand, multiply_blocks
from mijax.preprocessing.adjustment import PreprocessedMatrix
from mijax.preprocessing.columns import compute_ranks, take_dense

CHANGES = ("gain", "loss", "flip")
_DEGREE_COUNT = 4
#: Each term's pair of scores, by degree less one. The first has this weight; the others share the rest.
_TERMS = ((0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (0, 2), (3, 0), (0, 3))
_LINEAR_WEIGHT = 0.9
_LOG_WEIGHTS = math.log(_LINEAR_WEIGHT), math.log((1 - _LINEAR_WEIGHT) / (len(_TERMS) - 1))
# An association counts as present in a group, for "flip", beyond this many standard errors.
_PRESENT_Z = 2
# The products of correlated genes vary less than those of independent ones. So that the test for independent
# genes does not cost such pairs their power, it assumes this share of its variance: benchmarks/compare.py.
_GUARD_VARIANCE = 0.93
# The allowance for the closure's error in the linear term and in the others, relative to the closure.
_CLOSURE_ERRORS = 0.1, 0.4
_IMPUTATION_STEPS = 6
_MAX_QUANTIZED_SAMPLES = 10_000


class GroupScores(NamedTuple):
    """One group's scores ``(genes, degrees, samples)``, of mean square 1 and with 0 where not observed."""

    scores: AnyArray
    is_observed: AnyArray
    shapes: ScoreShape
    #: The closure's loadings with and without their signs, ``(genes, 2, rank)``.
    closure: AnyArray


def compute_group_scores(group: PreprocessedMatrix, genes: np.ndarray) -> GroupScores:
    """Return the scores of some columns. A degree that a gene's distinct values cannot support is all 0."""
    ranks = compute_ranks(take_dense(group.values, genes).T) - 0.5
    is_observed = ~np.isnan(ranks)
    counts = np.maximum(is_observed.sum(1, keepdims=True), 1)

    def orthonormalize(rows: np.ndarray, basis: list[np.ndarray]) -> np.ndarray:
        for other in (is_observed, *basis):
            rows = rows - other * np.vecdot(rows, other)[:, None] / counts
        scales = np.sqrt(np.vecdot(rows, rows)[:, None] / counts)
        return safe_divide(rows, scales * (scales > 1e-6))

    polynomials = [orthonormalize(np.nan_to_num(ranks), [])]
    for _ in range(_DEGREE_COUNT - 1):
        polynomials.append(orthonormalize(polynomials[-1] * polynomials[0], polynomials))
    gaps = np.diff(np.sort(polynomials)).max(-1).T / np.sqrt(counts)
    adjusted: list[np.ndarray] = []
    for rows in polynomials if group.is_adjusted else ():
        adjusted.append(orthonormalize(_subtract_fit(group, rows, is_observed), adjusted))
    scores = np.stack(adjusted or polynomials, axis=1)
    cubes, width = scores * scores * scores, pad_sample_count(ranks.shape[1])
    shapes = ScoreShape(cubes.sum(-1) / counts**1.5, np.vecdot(cubes, scores) / counts**2, gaps)
    loadings = group.closure.loadings[genes]
    return GroupScores(
        pad_to(scores.astype(np.float32), width, axis=2),
        pad_to(is_observed, width, axis=1),
        shapes,
        np.stack([loadings * group.closure.signs, loadings], axis=1),
    )


def _subtract_fit(group: PreprocessedMatrix, rows: np.ndarray, is_observed: np.ndarray) -> np.ndarray:
    """Return least-squares residuals. Imputing missing values by the fit converges to omitting them."""
    residuals = np.empty_like(rows)
    for _ in range(1 if is_observed.all() else _IMPUTATION_STEPS):
        for design in group.groups:
            residuals[:, design.samples] = design.compute_residuals(rows[:, design.samples].T).T
        rows = rows - residuals * ~is_observed
    return residuals * is_observed


class _Contrast(NamedTuple):
    """``coefficients`` weight the groups' sums of products so that independent genes give variance 1."""

    coefficients: list[AnyArray]
    sample_count: AnyArray
    #: How much more that total varies than it would if each group's products were independent.
    variance_ratio: AnyArray


def _make_contrasts(counts: list[AnyArray], inflations: Sequence[AnyArray]) -> list[_Contrast]:
    """Return each group against the others; for two groups, only one of those."""
    xp, total = get_array_namespace(*counts), add_all(counts)
    contrasts = []
    for selected, count in enumerate(counts[: len(counts) if len(counts) > 2 else 1]):
        is_testable = (count > 1) & (total - count > 1)
        weights = [(total * (index == selected) - count) * is_testable for index in range(len(counts))]
        shares = [
            weight**2 * inflation * n
            for weight, inflation, n in zip(weights, inflations, counts, strict=True)
        ]
        variance = add_all(share * n / xp.maximum(n - 1, 1) for share, n in zip(shares, counts, strict=True))
        coefficients = [safe_divide(weight, xp.sqrt(variance)) for weight in weights]
        contrasts.append(_Contrast(coefficients, count, safe_divide(variance, add_all(shares))))
    return contrasts


def _score_pairs(
    inflations: Sequence[float], source: list[GroupScores], target: list[GroupScores]
) -> Columns:
    xp = get_array_namespace(source[0].scores)
    counts, sums = [], []  # By group; the sums are (terms, pairs).
    for x, y in zip(source, target, strict=True):
        products = (x.scores[:, i].astype(np.float64) * y.scores[:, j] for i, j in _TERMS)
        count, *totals = sum_rows((x.is_observed & y.is_observed).astype(np.float64), *products)
        counts.append(count)
        sums.append(materialize(xp.stack(totals)))
    contrasts = _make_contrasts(counts, inflations)
    z = materialize(
        xp.stack(
            [add_all(c[None] * s for c, s in zip(each.coefficients, sums, strict=True)) for each in contrasts]
        )
    )
    if source[0].closure.shape[-1]:
        closures = [(x.closure[:, 0] * y.closure[:, 1]).sum(1) for x, y in zip(source, target, strict=True)]
        z = materialize(_subtract_closure(z, contrasts, counts, closures))

    def test_term(term: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return the log p-value of the term's largest contrast, and its change."""
        candidates = xp.take_along_axis(z, term[None, None], 1)[:, 0]
        index = abs(candidates).round(9).argmax(0)[None]
        own_z, contrast = jax.tree.map(
            lambda *values: xp.take_along_axis(xp.stack(values), index, 0)[0],
            *zip(candidates, contrasts, strict=True),
        )
        operands = [
            [_take_degree(each, term, end) for each in groups] for end, groups in enumerate((source, target))
        ]
        own_sums = [xp.take_along_axis(each, term[None], 0)[0] for each in sums]
        log_pvalue = xp.maximum(
            _test_independent_genes(own_z, contrast, counts, *operands),
            _test_exchangeable_samples(own_z, contrast, counts, own_sums, *operands),
        )
        return log_pvalue + math.log(len(contrasts)), _classify_change(xp.stack(own_sums), xp.stack(counts))

    shape_term = 1 + abs(z[:, 1:]).max(0).round(9).argmax(
        0
    )  # Rounded, so that every device breaks ties alike.
    (linear, linear_change), (shape, shape_change) = map(test_term, (xp.zeros_like(shape_term), shape_term))
    linear, shape = linear - _LOG_WEIGHTS[0], shape - _LOG_WEIGHTS[1]
    log_pvalue = xp.minimum(xp.minimum(linear, shape), 0)
    change = xp.where(linear <= shape, linear_change, shape_change).astype(np.int8)
    return {"log_pvalue": log_pvalue, "significance": -log_pvalue, "change": change}


def _subtract_closure(
    z: AnyArray, contrasts: list[_Contrast], counts: list[AnyArray], closures: list[AnyArray]
) -> AnyArray:
    """Remove from ``z`` (contrasts, terms, pairs) what the groups' different closures can explain.

    No magnitude increases, so ``bound_differences`` stays an upper bound without the closures.
    """
    xp = get_array_namespace(z)
    sums = [count * closure for count, closure in zip(counts, closures, strict=True)]
    shifts = xp.stack(
        [add_all(c * s for c, s in zip(each.coefficients, sums, strict=True)) for each in contrasts]
    )[:, None]
    is_linear = (xp.arange(len(_TERMS)) == 0)[None, :, None]
    second_order_error = functools.reduce(xp.maximum, map(abs, closures))[None, None]
    errors = abs(shifts) * (xp.where(is_linear, *_CLOSURE_ERRORS) + second_order_error)
    return xp.sign(z) * xp.clip(xp.sign(z) * (z - shifts * is_linear) - errors, 0, abs(z))


def _take_degree(group: GroupScores, term: AnyArray, end: int) -> GroupScores:
    xp = get_array_namespace(group.scores)
    degree = xp.asarray(_TERMS)[term, end]
    shapes = ScoreShape(*(xp.take_along_axis(field, degree[:, None], 1)[:, 0] for field in group.shapes))
    scores = add_all(group.scores[:, index] * (degree == index)[:, None] for index in range(_DEGREE_COUNT))
    return group._replace(scores=scores.astype(np.float64), shapes=shapes)


def _test_independent_genes(
    z: AnyArray,
    contrast: _Contrast,
    counts: list[AnyArray],
    source: list[GroupScores],
    target: list[GroupScores],
) -> AnyArray:
    """Return the log p-value with each gene permuted within the groups, whose cumulants add."""
    xp, cumulants, half_steps = get_array_namespace(z), [], []
    for coefficient, count, x, y in zip(contrast.coefficients, counts, source, target, strict=True):
        n = xp.maximum(count, correlation.MIN_SAMPLES)
        skewness, kurtosis = correlation.compute_shape_moments(n, x.shapes, y.shapes)
        deviation = coefficient * n / xp.sqrt(n - 1)
        cumulants.append(xp.stack([deviation**3 * skewness, deviation**4 * kurtosis]))
        half_steps.append(abs(coefficient) * n * x.shapes.gap * y.shapes.gap / 2)
    total = add_all(counts)
    scale = _convert_to_correlation(1, total)
    half_step = functools.reduce(xp.maximum, half_steps) * scale
    skewness, kurtosis = materialize(add_all(cumulants))
    return correlation.compute_log_pvalue_from_moments(z * scale, total, skewness, kurtosis, half_step)


def _test_exchangeable_samples(
    z: AnyArray,
    contrast: _Contrast,
    counts: list[AnyArray],
    sums: list[AnyArray],
    source: list[GroupScores],
    target: list[GroupScores],
) -> AnyArray:
    """Return the log p-value of the correlation between the products and the contrasted group's indicator."""
    xp, total = get_array_namespace(z), add_all(counts)
    mean, power_sums = safe_divide(add_all(sums), total)[:, None], []
    for x, y in zip(source, target, strict=True):
        centred = (x.scores * y.scores - mean) * (x.is_observed & y.is_observed)
        squares = centred * centred
        power_sums.append(xp.stack(sum_rows(squares, squares * centred, squares * squares)))
    square_sum, cube_sum, fourth_power_sum = materialize(add_all(power_sums))
    scale = safe_divide(1.0, xp.sqrt(square_sum) * (square_sum > 1e-9))
    share = xp.clip(safe_divide(contrast.sample_count, total), 1e-9, 1 - 1e-9)
    variance = xp.maximum(total, 1) * share * (1 - share)
    indicator = ScoreShape((1 - 2 * share) / xp.sqrt(variance), (1 - 3 * share * (1 - share)) / variance, 0)
    products = ScoreShape(cube_sum * scale**3, fourth_power_sum * scale**4, 0)
    r = xp.clip(z * scale * xp.sqrt(contrast.variance_ratio), -1, 1)
    return correlation.compute_correlation_log_pvalue(r, total, products, indicator)


def _convert_to_correlation(z: AnyArray, sample_count: AnyArray) -> AnyArray:
    xp = get_array_namespace(sample_count)
    return z / xp.sqrt(_GUARD_VARIANCE * (xp.maximum(sample_count, correlation.MIN_SAMPLES) - 1))


def _classify_change(sums: AnyArray, counts: AnyArray) -> AnyArray:
    """Return the index in ``CHANGES``, from the first group to the one that differs from it most."""
    xp = get_array_namespace(sums)
    means = safe_divide(sums, counts)
    index = abs(means - means[:1]).argmax(0)[None]
    other, other_count = (xp.take_along_axis(values, index, 0)[0] for values in (means, counts))
    weaker_z = xp.minimum(abs(means[0]) * xp.sqrt(counts[0]), abs(other) * xp.sqrt(other_count))
    return xp.where(
        (means[0] * other < 0) & (weaker_z > _PRESENT_Z), 2, xp.where(abs(other) > abs(means[0]), 0, 1)
    )


@functools.partial(jit_kernel, static_argnums=(1, 2))
def build_difference_operands(
    groups: list[GroupScores], is_column: bool, has_mask: bool
) -> list[BlockOperand]:
    operands = []
    for scores, is_observed, *_ in groups:
        width = scores.shape[-1]  # At least the sample count, so these have at most unit length.
        unit_scores = tuple(scores[:, degree] / math.sqrt(width) for degree in range(_DEGREE_COUNT))
        operand = make_block_operand(
            unit_scores, is_column=is_column, is_quantized=width <= _MAX_QUANTIZED_SAMPLES
        )
        mask = is_observed.astype(jnp.int8)
        operands.append(operand._replace(mask=mask.T if is_column else mask) if has_mask else operand)
    return operands


@jit_kernel
def bound_differences(
    rows: list[BlockOperand], columns: list[BlockOperand], sample_counts: jax.Array, inflations: jax.Array
) -> jax.Array:
    """Bound ``-log p`` through the test of independent genes, which needs only the sums of products."""
    counts = [
        count if x.mask is None or y.mask is None else multiply_blocks(x.mask, y.mask)
        for x, y, count in zip(rows, columns, sample_counts, strict=True)
    ]
    contrasts, total, bounds = _make_contrasts(counts, list(inflations)), add_all(counts), []
    for i, j in _TERMS:
        estimates = [
            [x.values[0].shape[1] * each for each in x.correlate(i, y, j)]
            for x, y in zip(rows, columns, strict=True)
        ]
        by_contrast = (
            abs(add_all(c * value for c, (value, _) in zip(each.coefficients, estimates, strict=True)))
            + add_all(abs(c) * error for c, (_, error) in zip(each.coefficients, estimates, strict=True))
            for each in contrasts
        )
        bounds.append(functools.reduce(jnp.maximum, by_contrast))
    linear, shape = (
        correlation.bound_neg_log_pvalue(_convert_to_correlation(z, total), total) + log_weight
        for z, log_weight in zip(
            (bounds[0], functools.reduce(jnp.maximum, bounds[1:])), _LOG_WEIGHTS, strict=True
        )
    )
    return jnp.maximum(jnp.maximum(linear, shape) * 1.00001 + 1e-4 - math.log(len(contrasts)), 0)


class DifferenceScorer(PairScorer):
    """Tests the columns ``genes`` across ``groups``. Each group's own scorer describes the reported edges."""

    strength_column = "significance"
    categories = {"change": CHANGES}  # noqa: RUF012

    def __init__(
        self,
        groups: list[PreprocessedMatrix],
        genes: np.ndarray,
        scorers: dict[str, PairScorer],
        is_complete: np.ndarray,
        is_small: bool,
    ) -> None:
        self.groups, self.genes, self.scorers, self.is_complete, self.is_small = (
            groups,
            genes,
            scorers,
            is_complete,
            is_small,
        )
        self.sample_counts = np.array([len(group.sample_indices) for group in groups])
        # Fitting the covariates makes a correlation vary more than its sample count implies.
        self.inflations = tuple((self.sample_counts - 1) / [group.residual_dof for group in groups])
        descriptions = (f"{column}_{label}" for column in ("mi", "spearman") for label in scorers)
        self.column_names = ("pvalue", "log10_pvalue", "qvalue", "change", *descriptions)

    def score_pairs(self, sources: np.ndarray, targets: np.ndarray) -> Columns:
        return self._get_scores().map_pairs(
            _score_pairs, self.inflations, sources, targets, jit=not self.is_small
        )

    def screen_block(self, rows: np.ndarray, columns: np.ndarray, needs_strength: bool) -> BlockBounds:
        cache, has_mask = (
            self._get_block_cache(),
            not (self.is_complete[rows].all() and self.is_complete[columns].all()),
        )
        operands = cache.get(rows, False, has_mask), cache.get(columns, True, has_mask)
        bound = bound_differences(*operands, *np.array([self.sample_counts, self.inflations], np.float32))
        return BlockBounds(bound, bound)

    def describe_pairs(self, sources: np.ndarray, targets: np.ndarray) -> Columns:
        columns: Columns = {}
        for label, scorer in self.scorers.items():
            scores = scorer.score_pairs(sources, targets) | scorer.describe_pairs(sources, targets)
            columns |= {f"{name}_{label}": scores[name] for name in ("mi", "spearman")}
        return columns

    @cache_result
    def _get_scores(self) -> GeneArrays:
        return GeneArrays(
            lambda positions: [compute_group_scores(group, self.genes[positions]) for group in self.groups],
            len(self.genes),
            (4 * _DEGREE_COUNT + 1) * sum(map(pad_sample_count, self.sample_counts.tolist())),
        )

    @cache_result
    def _get_block_cache(self) -> BlockCache:
        scores = self._get_scores()
        is_quantized = self.sample_counts.max() <= _MAX_QUANTIZED_SAMPLES
        return BlockCache(
            lambda genes, *options: build_difference_operands(scores.take(genes), *options),
            scores.bytes_per_gene // (3 if is_quantized else 1),
        )
