"""Per-gene regressions on the design, batched over genes on the device."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mijax.core.arrays import pad_to, round_up, round_up_to_bucket, safe_divide
from mijax.core.execution import count_usable_cores, get_device_memory, jit_kernel, make_slices, map_threaded
from mijax.preprocessing.columns import (
    Values,
    compute_ranks,
    count_nonzeros,
    get_nonzeros,
    replace_columns,
    take_dense,
)
from mijax.preprocessing.design import Group

#: The largest probability that two non-zero values are equal in a gene that is replaced by residuals.
#: A Poisson count of mean 8 has this much.
_MAX_TIE_PROBABILITY = 0.1
_MAX_DENSE_CATEGORIES = 16
_MAX_SOLVER_STEPS = 40
_HUBER_STEPS = 3
_BATCH_SIZE = 1 << 18


class Basis(NamedTuple):
    """A group's orthonormal basis as device operands, padded with samples that have no weight.

    With many categories, their indicators are not among ``vectors``. ``categories`` then holds their codes,
    and ``category_scales`` the reciprocal square root of each one's size.
    """

    vectors: jax.Array
    categories: jax.Array
    category_scales: jax.Array
    is_sample: jax.Array
    leverage: jax.Array

    def project(self, rows: jax.Array) -> jax.Array:
        """Return the coefficients of rows of samples, which are 0 in the padding."""
        coefficients = rows @ self.vectors
        if not len(self.category_scales):
            return coefficients
        sums = jax.ops.segment_sum(rows.T, self.categories, len(self.category_scales)).T
        return jnp.concatenate([coefficients, sums * self.category_scales[None]], axis=1)

    def fit(self, rows: jax.Array) -> jax.Array:
        """Return the least-squares fitted values of rows of samples."""
        coefficients, dense_count = self.project(rows), self.vectors.shape[1]
        fitted = coefficients[:, :dense_count] @ self.vectors.T
        if not len(self.category_scales):
            return fitted
        means = coefficients[:, dense_count:] * self.category_scales[None]
        return fitted + means[:, self.categories] * self.is_sample[None]


def make_basis(group: Group) -> Basis:
    """Return the operands of a group. Sizes are rounded up, so that similar designs share a compilation."""
    scales = 1 / np.sqrt(group.category_sizes)
    vectors = group.trends
    if len(scales) <= _MAX_DENSE_CATEGORIES:
        vectors, scales = np.hstack([np.diag(scales)[group.categories], vectors]), scales[:0]
    vectors = pad_to(vectors, round_up(max(vectors.shape[1], 1), 8), axis=1)
    size = round_up_to_bucket(max(len(group.samples), 64), 4)
    is_sample = np.ones(len(group.samples), bool)
    vectors, categories, is_sample, leverage = (
        pad_to(array, size) for array in (vectors, group.categories, is_sample, group.leverage)
    )
    scales = pad_to(scales, round_up(len(scales), 16))
    with jax.enable_x64(True):
        return Basis(*jax.device_put((vectors, categories, scales, is_sample, leverage)))


def choose_batch_size(basis: Basis) -> int:
    """Return the number of genes in a batch, which fits the cache of a CPU or saturates a GPU."""
    size = _BATCH_SIZE if jax.default_backend() == "cpu" else _BATCH_SIZE << 7
    return int(np.clip(round_up_to_bucket(size // len(basis.is_sample)), 8, 256))


def choose_thread_count(basis: Basis) -> int | None:
    """Return how many batches may be in flight: on a GPU, what fits half its memory at 10 arrays a batch."""
    if jax.default_backend() == "cpu":
        return None
    batch_bytes = 80 * choose_batch_size(basis) * len(basis.is_sample)
    return int(np.clip(get_device_memory() // (2 * batch_bytes), 1, count_usable_cores()))


def compute_masked_residuals(rows: jax.Array, mask: jax.Array, basis: Basis) -> jax.Array:
    """Return least-squares residuals over the samples in each row's ``mask``, and 0 for the others.

    Conjugate gradients need only the projection onto the basis, whatever its size. A row without masked
    samples converges in one step, and a converged row is frozen, so no row depends on the others.
    """

    def sum_products(left: jax.Array, right: jax.Array) -> jax.Array:
        return (left * right).sum(1, keepdims=True)

    def take_step(state: tuple) -> tuple:
        step, residuals, direction, norm = state
        masked = jnp.where(mask, direction, 0)
        residuals -= masked * safe_divide(norm, sum_products(masked, masked)) * (norm > tolerance)
        gradient = basis.fit(residuals)
        new_norm = jnp.where(norm > tolerance, sum_products(gradient, gradient), 0)
        return step + 1, residuals, gradient + direction * safe_divide(new_norm, norm), new_norm

    residuals = jnp.where(mask, rows, 0)
    tolerance = 1e-22 * sum_products(residuals, residuals)
    gradient = basis.fit(residuals)
    start = jnp.int32(0), residuals, gradient, sum_products(gradient, gradient)
    return lax.while_loop(
        lambda state: (state[0] < _MAX_SOLVER_STEPS) & (state[3] > tolerance).any(), take_step, start
    )[1]


@functools.partial(jit_kernel, static_argnames="is_complete")
def _fit_robustly(rows: jax.Array, basis: Basis, *, is_complete: bool) -> jax.Array:
    """Return studentized residuals of a Huber regression, on the linear or the logarithmic scale."""
    mask = jnp.isfinite(rows)
    counts = jnp.maximum(mask.sum(1, keepdims=True), 1)

    def average(values: jax.Array) -> jax.Array:
        return jnp.where(mask, values, 0).sum(1, keepdims=True) / counts

    def compute_residuals(values: jax.Array) -> jax.Array:
        if not is_complete:
            return compute_masked_residuals(values, mask, basis)
        values = jnp.where(mask, values, 0)
        return values - basis.fit(values)

    # A gene with negative values is shifted first: it can be a count that was centered.
    mean, lowest = average(rows), jnp.where(mask, rows, jnp.inf).min(1, keepdims=True)
    logarithms = jnp.log(jnp.where(lowest > 0, rows, rows - lowest + (mean - lowest) / 4 + 1e-300))
    # Box and Cox's likelihood: the geometric mean puts both residuals on one scale.
    scales = jnp.stack([rows - mean, (logarithms - average(logarithms)) * jnp.exp(average(logarithms))])
    on_linear, on_logarithmic = lax.map(compute_residuals, scales)
    residuals = jnp.where(average(on_logarithmic**2) < average(on_linear**2), on_logarithmic, on_linear)

    def take_huber_step(_: jax.Array, residuals: jax.Array) -> jax.Array:
        limit = 3 * average(jnp.sqrt(abs(residuals))) ** 2
        clipped = jnp.clip(residuals, -limit, limit)
        return residuals + compute_residuals(clipped) - clipped

    residuals = lax.fori_loop(0, _HUBER_STEPS, take_huber_step, residuals)
    residuals /= jnp.sqrt(jnp.maximum(1 - basis.leverage, 0.01))[None]
    # Rounding keeps floating-point error from ordering equal residuals.
    return jnp.where(mask, jnp.round(safe_divide(residuals, average(abs(scales[0]))) * 1e9), jnp.nan)


def replace_by_residual_ranks(
    values: Values,
    candidates: np.ndarray,
    groups: list[Group],
    bins: int,
    *,
    has_divided_counts: bool = False,
) -> Values:
    """Return ``values`` with each gene that has few ties replaced by the ranks of its residuals.

    Bins of a gene that follows a covariate mostly encode the covariate. Zeros stay 0, and genes with many
    ties are unchanged, since residuals would order equal values by the covariates. With
    ``has_divided_counts``, the lowest non-zero values, which are single counts, are tied again.
    """
    sample_count = values.shape[0]
    detected = count_nonzeros(values)
    min_count = max(min(3 * sum(group.term_count for group in groups), 0.6 * sample_count), bins + 1)
    is_fitted = detected >= min_count
    genes = candidates[is_fitted[candidates] | has_divided_counts]
    is_fine = np.array([_has_few_ties(get_nonzeros(values, gene), bins) for gene in genes], bool)
    genes = genes[is_fine | (has_divided_counts & (detected[genes] < 0.9 * sample_count))]
    if not len(genes):
        return values
    genes = genes[np.argsort(detected[genes] < sample_count, kind="stable")]
    bases = [make_basis(group) for group in groups]
    batch_size = min(map(choose_batch_size, bases))
    ranks = np.empty((len(genes), sample_count), np.float32)

    def rank_batch(batch: slice) -> None:
        rows = take_dense(values, genes[batch]).T
        is_zero = (rows == 0) & ~(rows < 0).any(1, keepdims=True)
        rows[is_zero] = np.nan
        for group, basis in zip(groups, bases, strict=True):
            samples = group.samples if len(groups) > 1 else slice(None)
            residuals = _fit_group(rows[:, samples], group, basis, batch_size)
            ranks[batch, samples] = compute_ranks(residuals)
        if has_divided_counts:
            ranks[batch] = _tie_single_counts(ranks[batch], is_zero.mean(1, keepdims=True))
        ranks[batch][is_zero] = 0

    for _ in map_threaded(rank_batch, make_slices(len(genes), batch_size), choose_thread_count(bases[0])):
        pass
    return replace_columns(values, genes, ranks.T)


def _fit_group(rows: np.ndarray, group: Group, basis: Basis, batch_size: int) -> np.ndarray:
    if group.term_count == 1:
        return rows
    finite = np.where(np.isinf(rows), np.nan, rows)
    padded = pad_to(pad_to(finite, batch_size, value=1), len(basis.is_sample), axis=1, value=np.nan)
    with jax.enable_x64(True):
        residuals = np.asarray(_fit_robustly(padded, basis, is_complete=bool(np.isfinite(rows).all())))
    return np.where(np.isinf(rows), rows, residuals[: len(rows), : rows.shape[1]])


def _has_few_ties(nonzeros: np.ndarray, bins: int) -> bool:
    if np.count_nonzero(nonzeros == 1) > 0.4 * len(nonzeros):
        return False
    ordered = np.sort(nonzeros[~np.isnan(nonzeros)] if nonzeros.dtype.kind == "f" else nonzeros)
    runs = np.diff(np.flatnonzero(ordered[1:] != ordered[:-1]), prepend=-1, append=len(ordered) - 1)
    return len(runs) > bins and runs @ (runs - 1) <= _MAX_TIE_PROBABILITY * len(ordered) * (len(ordered) - 1)


def _tie_single_counts(ranks: np.ndarray, zero_shares: np.ndarray) -> np.ndarray:
    """Tie the share of the non-zero values that are 1 in a Poisson count with this share of zeros."""
    zero_shares = zero_shares.clip(1e-12, 1 - 1e-12)
    single_shares = -np.log(zero_shares) * zero_shares / (1 - zero_shares)
    return np.where(ranks <= single_shares, single_shares / 2, ranks)
