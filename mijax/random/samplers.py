"""Exact binomial and multinomial sampling.

A multinomial vector is a chain of conditional binomials, one per category, each drawn by rejection. Every
vector is a SIMD *lane* with its own key and its own category index, so that a rejection delays no other lane
and a draw depends on neither the blocking nor the sharding.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from mijax.core.arrays import (
    AnyArray,
    compute_stirling_series,
    is_traced,
    pad_to,
    round_up,
    round_up_to_bucket,
    safe_divide,
)
from mijax.core.batching import broadcast_zeros, may_be_sharded, replicate_trailing_axes, stays_on_device
from mijax.core.errors import InputError, check_integer
from mijax.core.keys import Seed, as_key

__all__ = ["binomial", "multinomial"]

MAX_TRIALS = 2**31 - 1
#: Lanes per block on a CPU: enough to fill the vector units, few enough to stay in the cache.
CPU_LANE_COUNT = 2048

# Wide enough for float32 and for probabilities typed with six decimals.
_SUM_TOLERANCE = 1e-4
# A longer chain is split into groups, which run in parallel once their totals are drawn.
_MAX_CHAIN_LENGTH = 256
_GROUP_SIZE = 32
_REJECTED = -1
# Transformed rejection is valid from this mean up.
_MIN_REJECTION_MEAN = 10
# Below that mean, larger counts have less probability than the 2**-32 that a uniform resolves.
_INVERSION_TERM_COUNT = 36
_SMALL_STIRLING_REMAINDERS = [
    math.lgamma(z) - (z - 0.5) * math.log(z) + z - math.log(math.tau) / 2 for z in range(1, 5)
]


def multinomial(
    key: Seed, n: ArrayLike, probabilities: ArrayLike, *, shape: int | Sequence[int] | None = None
) -> Int[Array, "*batch categories"]:
    """Draw exact multinomial counts, at a cost that does not grow with ``n``; works under jit and vmap.

    Small means are drawn by inversion and large ones by transformed rejection (algorithm BTRS of Hörmann
    1993). The only approximation is floating-point rounding.

    Parameters
    ----------
    key
        A JAX random key, an integer or a NumPy generator.
    n
        Integer numbers of trials, from 0 to ``2**31 - 1``.
    probabilities
        Shape ``(..., categories)``, summing to one along the last axis. Flatten a joint distribution.
    shape
        The batch shape, to which ``n`` and the leading axes of ``probabilities`` are broadcast.

    Returns
    -------
    jax.Array
        int32 counts of shape ``(*shape, categories)``, sharded like the inputs. Invalid input raises
        :class:`~mijax.InputError` in an eager call. Under jit its vector is filled with -1, for which every
        estimator returns NaN.

    Examples
    --------
    >>> counts = multinomial(jax.random.key(0), 10**8, [0.2, 0.8, 0.0], shape=(2,))
    >>> counts.sum(-1).tolist(), counts[:, 2].tolist()
    ([100000000, 100000000], [0, 0])
    """
    key = as_key(key)
    trials = jnp.asarray(n) if stays_on_device(n) else _validate_trials(n)
    weights = (
        jnp.asarray(probabilities)
        if stays_on_device(probabilities)
        else validate_probabilities(probabilities)
    )
    if weights.ndim == 0:
        raise InputError("probabilities must have shape (..., categories). For a scalar, use mijax.binomial.")
    batch_shape = resolve_batch_shape({"n": trials.shape, "probabilities": weights.shape[:-1]}, shape)
    if not stays_on_device(key, trials, weights):
        return _draw_padded(key, np.broadcast_to(trials, batch_shape), weights)
    counts = _draw_multinomial(key, jnp.broadcast_to(trials, batch_shape), weights)
    if not is_traced(counts) and (counts < 0).any():
        _validate_trials(n)
        validate_probabilities(probabilities)
    return counts


def binomial(
    key: Seed, n: ArrayLike, p: ArrayLike, *, shape: int | Sequence[int] | None = None
) -> Int[Array, "*batch"]:
    """Draw exact binomial counts: :func:`multinomial` with two categories.

    Parameters
    ----------
    key, n, shape
        As in :func:`multinomial`.
    p
        Success probabilities, which broadcast against ``n``.

    Returns
    -------
    jax.Array
        int32 numbers of successes; -1 for invalid input under jit.

    Examples
    --------
    >>> binomial(jax.random.key(0), 7, [0.0, 1.0]).tolist()
    [0, 7]
    """
    xp = jnp if stays_on_device(p) else np
    probability = xp.asarray(p, float)
    return multinomial(key, n, xp.stack([probability, 1 - probability], -1), shape=shape)[..., 0]


def validate_probabilities(probabilities: object, *, axes: int = 1) -> np.ndarray:
    """Validate concrete distributions over the last ``axes`` axes; return them normalised, in float64."""
    try:
        values = np.asarray(probabilities, float)
    except (TypeError, ValueError) as error:
        raise InputError("Probabilities must be a rectangular array of numbers.") from error
    if values.ndim < axes:
        layout = "categories" if axes == 1 else "rows, columns"
        raise InputError(f"Probabilities must have shape (..., {layout}), not {values.shape}.")
    is_invalid = ~((values >= 0) & (values < np.inf))
    if is_invalid.any():
        index = tuple(np.argwhere(is_invalid)[0].tolist())
        raise InputError(f"Probabilities must be finite and not negative, but {values[index]} is at {index}.")
    totals = values.sum(tuple(range(-axes, 0)), keepdims=True)
    invalid_totals = totals[abs(totals - 1) > _SUM_TOLERANCE]
    if invalid_totals.size:
        raise InputError(
            f"Probabilities must sum to one, not {invalid_totals[0]:.6g}. Divide them by their sum."
        )
    return values / totals


def resolve_batch_shape(
    argument_shapes: dict[str, tuple[int, ...]], shape: int | Sequence[int] | None
) -> tuple[int, ...]:
    """Broadcast the batch shapes of the named arguments, to ``shape`` if that is given."""
    requested = () if shape is None else tuple(np.atleast_1d(shape).tolist())
    for size in requested:
        check_integer("shape", size, 0)
    try:
        batch_shape = np.broadcast_shapes(*argument_shapes.values(), requested)
    except ValueError:
        batch_shape = None
    if batch_shape is None or (shape is not None and batch_shape != requested):
        arguments = " and ".join(f"{name} {sizes}" for name, sizes in argument_shapes.items())
        target = "together" if shape is None else f"to shape={requested}"
        raise InputError(f"The batch shapes of {arguments} must broadcast {target}.")
    return batch_shape


def _validate_trials(n: ArrayLike) -> np.ndarray:
    trials = np.asarray(n)
    is_numeric = trials.dtype.kind in "iuf"
    if not (
        is_numeric and ((trials >= 0) & (trials <= np.int64(MAX_TRIALS)) & (trials == trials.round())).all()
    ):
        raise InputError(f"n must contain integers from 0 to {MAX_TRIALS}, not {n!r}.")
    return trials.astype(np.int32)


def _draw_padded(key: Array, n: np.ndarray, weights: AnyArray) -> Array:
    """Make the same draws with shapes rounded up, so that eager calls share compilations."""
    category_count, lane_count = weights.shape[-1], round_up_to_bucket(n.size)
    if weights.ndim > 1:
        weights = np.broadcast_to(weights, (*n.shape, category_count)).reshape(-1, category_count)
        weights = pad_to(weights, lane_count)
    weights = pad_to(weights, round_up_to_bucket(category_count, 4), axis=-1)
    counts = np.asarray(_draw_multinomial(key, pad_to(n.ravel(), lane_count), weights))
    return jax.device_put(counts[: n.size, :category_count].reshape(*n.shape, category_count))


@jax.jit
def _draw_multinomial(key: Array, n: Array, weights: Array) -> Array:
    weights = replicate_trailing_axes(jax.lax.broadcast_to_rank(weights, n.ndim + 1), 1)
    trials = n.astype(jnp.int32)
    is_normalized = (weights >= 0).all(-1) & (abs(weights.sum(-1) - 1) <= _SUM_TOLERANCE)
    is_valid = (trials >= 0) & (trials == n) & is_normalized
    weights = weights.astype(jnp.promote_types(weights.dtype, jnp.float32))
    lane_indices = jnp.arange(n.size).reshape(n.shape) + broadcast_zeros(is_valid)
    seeds = _hash_counter(
        jax.lax.broadcast_to_rank(jax.random.bits(key, (2,), jnp.uint32), n.ndim + 1), lane_indices
    )
    return jnp.where(is_valid[..., None], _split_trials(seeds, jnp.where(is_valid, trials, 0), weights), -1)


@functools.partial(jnp.vectorize, signature="(2),()->(2)")
def _hash_counter(seed: Array, counter: Array) -> Array:
    """Return two random words, at the cost of one Threefry block."""
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return jax.random.key_data(jax.random.fold_in(key, counter))


def _split_trials(seeds: Array, n: Array, weights: Array) -> Array:
    """Distribute each ``n`` among the categories in proportion to ``weights``."""
    category_count = weights.shape[-1]
    if category_count <= _MAX_CHAIN_LENGTH:
        return _run_chains(seeds, n, weights)
    group_count = -(-category_count // _GROUP_SIZE)
    padded_count = group_count * _GROUP_SIZE
    grouped = pad_to(weights, padded_count, axis=-1).reshape(*weights.shape[:-1], group_count, _GROUP_SIZE)
    totals = _split_trials(_hash_counter(seeds, 0), n, grouped.sum(-1))
    counters = jax.lax.broadcast_to_rank(jnp.arange(1, group_count + 1), n.ndim + 1)
    counts = _run_chains(_hash_counter(seeds[..., None, :], counters), totals, grouped)
    return counts.reshape(*n.shape, padded_count)[..., :category_count]


@jax.custom_batching.custom_vmap
def _run_chains(seeds: Array, n: Array, weights: Array) -> Array:
    """Run one lane per ``n``. ``weights`` has one more axis, and broadcasts to the lanes."""
    *distribution_shape, category_count = weights.shape
    if n.size == 0:
        return jnp.zeros((*n.shape, category_count), jnp.int32)
    n = n + broadcast_zeros(seeds[..., 0], weights[..., 0])
    shares = _compute_conditional_shares(weights)
    if may_be_sharded(n):
        # Every index stays within its lane, so the compiler partitions the loop without moving counts.
        shares *= jnp.ones_like(n, shares.dtype)[..., None]
        get_share = jnp.vectorize(lambda row, category: row[category], signature="(k),()->()")
        return _run_lanes(seeds, n, functools.partial(get_share, shares), category_count)

    def run_block(block: Sequence[Array]) -> Array:
        seeds, n, offsets = block
        return _run_lanes(seeds, n, lambda category: shares.ravel()[offsets + category], category_count)

    offsets = category_count * jnp.arange(math.prod(distribution_shape)).reshape(distribution_shape)
    lanes = (seeds.reshape(-1, 2), n.ravel(), jnp.broadcast_to(offsets, n.shape).ravel())
    block_count = -(-n.size // CPU_LANE_COUNT) if jax.default_backend() == "cpu" else 1
    lane_count = round_up(n.size, block_count)
    blocks = [pad_to(part, lane_count).reshape(block_count, -1, *part.shape[1:]) for part in lanes]
    counts = jax.lax.map(run_block, blocks).reshape(lane_count, category_count)
    return counts[: n.size].reshape(*n.shape, category_count)


@_run_chains.def_vmap
def _batch_chains(axis_size: int, is_batched: Sequence[bool], *arguments: Array) -> tuple[Array, bool]:
    # JAX's batching rule for a while loop would copy every lane's counts at every step.
    seeds, n, weights = (
        part if batched else part[None] for part, batched in zip(arguments, is_batched, strict=True)
    )
    zeros = broadcast_zeros(seeds[..., 0], n, weights[..., 0])
    return _run_chains(seeds + zeros[..., None].astype(seeds.dtype), n + zeros, weights), True


def _compute_conditional_shares(weights: Array) -> Array:
    """Compute each category's probability given no earlier one; above 1/2, minus its complement."""
    later = jax.lax.cumsum(weights[..., 1:], axis=weights.ndim - 1, reverse=True)
    later = pad_to(later, weights.shape[-1], axis=-1)
    smaller = safe_divide(jnp.minimum(weights, later), weights + later)
    return jnp.where(weights < later, smaller, -smaller)


def _run_lanes(seeds: Array, n: Array, get_share: Callable[[Array], Array], category_count: int) -> Array:
    add_count = jnp.vectorize(
        lambda row, category, count: row.at[category].add(count, unique_indices=True),
        signature="(k),(),()->(k)",
    )

    def run_step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        step, category, remaining, counts = state
        share = get_share(category)
        drawn = _attempt_binomial(_hash_counter(seeds, step), remaining, abs(share))
        count = jnp.where(drawn == _REJECTED, 0, jnp.where(jnp.signbit(share), remaining - drawn, drawn))
        next_category = jnp.minimum(category + (drawn != _REJECTED), category_count - 1)
        return step + 1, next_category, remaining - count, add_count(counts, category, count)

    zeros = jnp.zeros_like(n)
    start: tuple[Array, ...] = (
        jnp.int32(0),
        zeros,
        n,
        jnp.broadcast_to(zeros[..., None], (*n.shape, category_count)),
    )
    return jax.lax.while_loop(lambda state: state[2].any(), run_step, start)[-1]


def _attempt_binomial(bits: Array, n: Array, p: Array) -> Array:
    """Convert two random words per lane to a draw of Binomial(n, p) for ``p <= 1/2``, or to ``_REJECTED``."""
    centered = jax.lax.bitcast_convert_type(bits[..., 0], jnp.int32).astype(p.dtype) * 2.0**-32
    uniform = (bits[..., 1].astype(p.dtype) + 0.5) * 2.0**-32
    trials = n.astype(p.dtype)
    is_small = trials * p < _MIN_REJECTION_MEAN
    # A mean of 0 needs no inversion, so large samples rarely execute it.
    needs_inversion = (is_small & (trials * p > 0)).any()
    inverted = jax.lax.cond(
        needs_inversion, lambda: _invert_cdf(uniform, trials, p), lambda: jnp.zeros_like(n)
    )
    return jnp.where(is_small, inverted, _attempt_transformed_rejection(centered, uniform, trials, p))


def _invert_cdf(uniform: Array, n: Array, p: Array) -> Array:
    """Count the steps of the distribution function that lie below ``uniform``."""
    odds = p / (1 - p)
    mass = jnp.exp(n * jnp.log1p(-p))
    count = jnp.zeros(n.shape, jnp.int32)
    for k in range(_INVERSION_TERM_COUNT):
        uniform -= mass
        count += uniform > 0
        mass *= (n - k) * odds * (1 / (k + 1))
    # After rounding, the sum of the masses can be less than the uniform.
    return jnp.where(count < _INVERSION_TERM_COUNT, count, _REJECTED)


def _attempt_transformed_rejection(centered: Array, uniform: Array, n: Array, p: Array) -> Array:
    """Apply algorithm BTRS of Hörmann (1993) to offsets from the mode, which avoids cancellation."""
    mode = jnp.floor((n + 1) * p)
    fraction = (n + 1) * p - mode
    deviation = jnp.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * deviation
    a = -0.0873 + 0.0248 * b + 0.01 * p
    distance = 0.5 - abs(centered)
    offset = jnp.floor((2 * a / distance + b) * centered + fraction - p + 0.5)
    height = uniform * (2.83 + 5.1 / b) * deviation / (a / distance**2 + b)

    log_mass_ratio = (
        offset * jnp.log1p((fraction + p - 1) / ((mode + 1) * (1 - p)))
        - _compute_log_rising_ratio(mode + 1, offset)
        - _compute_log_rising_ratio(n - mode + 1, -offset)
    )
    is_accepted = (offset >= -mode) & (offset <= n - mode) & (jnp.log(height) <= log_mass_ratio)
    return jnp.where(is_accepted, mode.astype(jnp.int32) + offset.astype(jnp.int32), _REJECTED)


def _compute_log_rising_ratio(z: Array, steps: Array) -> Array:
    """Compute ``log(gamma(z + steps) / (gamma(z) z**steps))`` for integers, without calling ``gammaln``."""
    leading = (z + steps - 0.5) * jnp.log1p(steps / z) - steps
    return leading + _compute_stirling_remainder(z + steps) - _compute_stirling_remainder(z)


def _compute_stirling_remainder(z: Array) -> Array:
    remainder = compute_stirling_series(z)
    for integer, exact in enumerate(_SMALL_STIRLING_REMAINDERS, start=1):
        remainder = jnp.where(z == integer, exact, remainder)
    return remainder
