"""Per-gene summaries from which a pair's adjusted statistics follow by inner products.

A gene has a monotone score (its midranks) and a quadratic score (their square), both less their fit on the
group's basis. The coefficients of its bin indicators on that basis give the expected tables.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mijax.core.arrays import AnyArray, add_all, materialize, pad_to, round_up, safe_divide, sum_rows
from mijax.core.execution import jit_kernel, make_slices, map_threaded
from mijax.nulls.correlation import ScoreShape
from mijax.preprocessing.binned import BinnedMatrix
from mijax.preprocessing.columns import Values, compute_ranks, take_dense
from mijax.preprocessing.design import Group
from mijax.preprocessing.residuals import (
    Basis,
    choose_batch_size,
    choose_thread_count,
    compute_masked_residuals,
    make_basis,
)

MIN_SEGMENT_SIZE = 4


class Profiles(NamedTuple):
    """Arrays with one row per gene. An axis of length 2 holds the monotone and the quadratic score.

    Attributes
    ----------
    coefficients
        ``(groups, bins, terms)``: the coefficients of each bin's indicator.
    bin_scores
        ``(groups, 2, bins)``: each bin's score, scaled so that the residuals have a sum of squares of 1.
    overlaps
        ``(groups, bins)``: the sum of the monotone residuals in each bin.
    variances
        ``(2, groups * terms)``: the coefficients of the squared residuals. Their inner product for two genes
        is the null variance of their correlation.
    shape
        The power sums of the residuals and the lattice step of the scores, each ``(2,)``.
    residuals
        ``(2, samples)`` in float32, in the order of the groups; None if scores are functions of the bin.
    """

    coefficients: AnyArray
    bin_scores: AnyArray
    overlaps: AnyArray
    variances: AnyArray
    shape: ScoreShape
    residuals: AnyArray | None


class _GroupFit(NamedTuple):
    """One group's part of the profiles, before the residuals are normalized over all groups."""

    coefficients: AnyArray
    bin_scores: AnyArray
    overlaps: AnyArray
    variances: AnyArray
    power_sums: AnyArray
    gaps: AnyArray
    residuals: AnyArray | None


def compute_profiles(
    binned_groups: list[BinnedMatrix], groups: list[Group], values: Values | None, genes: np.ndarray
) -> Profiles:
    """Fit all genes. Scores are the midranks of the columns ``genes`` of ``values``, or else of the bins."""
    bases = [make_basis(group) for group in groups]
    batch_size = min(map(choose_batch_size, bases))

    def fit_batch(batch: slice) -> Profiles:
        rows = None if values is None else take_dense(values, genes[batch]).T
        fits = [
            _fit_group(binned, batch, None if rows is None else rows[:, group.samples], basis, batch_size)
            for binned, group, basis in zip(binned_groups, groups, bases, strict=True)
        ]
        return _normalize_fits(fits)

    batches = make_slices(len(genes), batch_size)
    result = None
    for batch, part in zip(
        batches, map_threaded(fit_batch, batches, choose_thread_count(bases[0])), strict=True
    ):
        result = result or jax.tree.map(
            lambda array: np.empty((len(genes), *array.shape[1:]), array.dtype), part
        )
        for target, source in zip(jax.tree.leaves(result), jax.tree.leaves(part), strict=True):
            target[batch] = source
    assert result is not None
    return result


def _fit_group(
    binned: BinnedMatrix, batch: slice, rows: np.ndarray | None, basis: Basis, batch_size: int
) -> _GroupFit:
    def pad_samples(array: np.ndarray, value: float) -> np.ndarray:
        return pad_to(pad_to(array, batch_size), len(basis.is_sample), axis=1, value=value)

    margins = binned.margins[batch]
    midranks = (margins.cumsum(1) - margins / 2) / np.maximum(margins.sum(1, keepdims=True), 1) - 0.5
    # An empty bin repeats a neighbor's score, so that it does not halve the lattice step.
    lowest = np.where(margins > 0, midranks, 0.5).min(1, keepdims=True)
    bin_ranks = pad_to(np.maximum.accumulate(np.where(margins > 0, midranks, lowest), axis=1), batch_size)
    ranks = sorted_ranks = None
    if rows is not None:
        ranks = pad_samples(compute_ranks(rows) - 0.5, np.nan)
        sorted_ranks = np.sort(ranks, axis=1)
    codes = pad_samples(binned.get_codes(batch), binned.bin_count)
    with jax.enable_x64(True):
        fit = _fit_scores(
            codes, bin_ranks, ranks, sorted_ranks, basis, is_complete=bool(binned.is_complete[batch].all())
        )
    fit = jax.tree.map(lambda array: np.asarray(array)[: len(margins)], fit)
    return fit if rows is None else fit._replace(residuals=fit.residuals[..., : binned.sample_count])


@functools.partial(jit_kernel, static_argnames="is_complete")
def _fit_scores(
    codes: jax.Array,
    bin_ranks: jax.Array,
    ranks: jax.Array | None,
    sorted_ranks: jax.Array | None,
    basis: Basis,
    *,
    is_complete: bool,
) -> _GroupFit:
    """Regress a batch of genes. Without ``ranks``, a sample's rank is that of its bin."""
    sample_count, bin_count = codes.shape[1], bin_ranks.shape[1]
    is_observed = codes < bin_count
    indicators = [codes == index for index in range(bin_count)]
    coefficients = jax.lax.map(
        lambda index: basis.project((codes == index).astype(float)), jnp.arange(bin_count, dtype=codes.dtype)
    )
    has_ranks = ranks is not None
    if ranks is None or sorted_ranks is None:
        ranks = add_all(
            jnp.where(mask, bin_ranks[:, index, None], 0) for index, mask in enumerate(indicators)
        )
        sorted_ranks = bin_ranks

    def compute_residuals(scores: jax.Array) -> jax.Array:
        if not is_complete:
            return compute_masked_residuals(scores, is_observed, basis)
        scores = jnp.where(is_observed, scores, 0)
        return materialize(scores - basis.fit(scores))

    # A sum of squares below the tolerance is rounding error: the design explains the score completely.
    ranks, tolerance = materialize(ranks), 1e-17 * sample_count
    linear, quadratic = compute_residuals(ranks), compute_residuals(ranks * ranks)
    squares, products = sum_rows(linear * linear, linear * quadratic)
    slopes = safe_divide(products, squares * (squares > tolerance))[:, None]
    residuals = linear, materialize(quadratic - slopes * linear)
    power_sums = jnp.stack([jnp.stack(sum_rows(each**2, each**3, each**4), 1) for each in residuals], 2)
    is_used = (power_sums[:, 0] > tolerance)[:, :, None]

    def compute_scores(ranks: jax.Array) -> jax.Array:
        return jnp.stack([ranks, ranks * (ranks - slopes)], axis=1) * is_used

    weights = jnp.where(basis.leverage < 1 - 1e-9, jax.lax.rsqrt(jnp.maximum(1 - basis.leverage, 1e-9)), 0)
    weights = materialize(weights)[None]
    return _GroupFit(
        coefficients.swapaxes(0, 1),
        compute_scores(bin_ranks),
        jnp.stack(sum_rows(*(jnp.where(mask, linear, 0) for mask in indicators)), 1) * is_used[:, 0],
        jnp.stack([basis.project(each * each * weights) for each in residuals], 1) * is_used,
        power_sums * is_used.swapaxes(1, 2),
        jnp.nan_to_num(abs(jnp.diff(compute_scores(sorted_ranks), axis=2))).max(2),
        jnp.stack(residuals, 1) * is_used if has_ranks else None,
    )


def _normalize_fits(fits: list[_GroupFit]) -> Profiles:
    """Join the groups, and scale each score so that its residuals have a sum of squares of 1."""
    squares, cubes, fourth_powers = np.sum([fit.power_sums for fit in fits], axis=0).swapaxes(0, 1)
    scales = safe_divide(1, np.sqrt(squares))
    width = max(fit.coefficients.shape[2] for fit in fits)
    residuals = None
    if fits[0].residuals is not None:
        residuals = np.concatenate([fit.residuals for fit in fits], axis=2) * scales[:, :, None]  # type: ignore[type-var]
        residuals = pad_to(residuals.astype(np.float32), round_up(residuals.shape[2], 16), axis=2)
    return Profiles(
        np.stack([pad_to(fit.coefficients, width, axis=2) for fit in fits], axis=1),
        np.stack([fit.bin_scores for fit in fits], axis=1) * scales[:, None, :, None],
        np.stack([fit.overlaps for fit in fits], axis=1) * scales[:, :1, None],
        np.concatenate([fit.variances for fit in fits], axis=2) * scales[:, :, None] ** 2,
        ScoreShape(
            cubes * scales**3, fourth_powers * scales**4, np.max([fit.gaps for fit in fits], 0) * scales
        ),
        residuals,
    )


class Segments(NamedTuple):
    """The monotone residuals within each small batch, for the test of correlations that differ by batch.

    ``scores`` is ``(genes, segments, samples)``, scaled so that a pair's inner product in a segment has null
    variance 1. It is 0 where ``is_used`` is False.
    """

    scores: AnyArray
    is_used: AnyArray


def split_segments(profiles: Profiles, group: Group, is_ordered: np.ndarray) -> Segments:
    """Split the residuals by category, and a large category into segments of similar size."""
    assert profiles.residuals is not None
    sizes = group.category_sizes
    members = np.split(np.argsort(group.categories, kind="stable"), sizes.cumsum()[:-1])
    members = [samples for samples in members if len(samples) >= MIN_SEGMENT_SIZE]
    max_size = 2 * sum(map(len, members)) // len(members)
    segments = [part for samples in members for part in np.array_split(samples, -(-len(samples) // max_size))]
    indices = np.stack([pad_to(part, max(map(len, segments)), value=-1) for part in segments])
    lengths = (indices >= 0).sum(1)[None]
    scores = profiles.residuals[:, 0][:, indices] * (indices >= 0)[None]
    squares = np.square(scores).sum(2, dtype=float)
    # A chi-square null needs light tails. Trends make the residuals of tied values alike in all genes.
    is_used = (squares > 1e-12) & (lengths * np.square(np.square(scores)).sum(2) <= 4.5 * squares**2)
    has_few_ties = profiles.shape.gap[:, 0] * np.sqrt(len(group.samples)) < 0.35
    is_used &= (is_ordered & (has_few_ties | (not group.trends.size)))[:, None]
    dof = lengths * (1 - 1 / sizes[group.categories[indices[:, 0]]])[None]
    scales = dof**0.25 * safe_divide(is_used, np.sqrt(squares))
    return Segments(scores * scales[:, :, None].astype(np.float32), is_used)
