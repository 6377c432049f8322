"""Array functions that accept both NumPy and JAX arrays."""

import functools
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mijax.core.errors import InputError

#: A NumPy array, a JAX array or a tracer. A function of it runs on the host and on the device.
type AnyArray = Any

_MAX_UNROLLED_LENGTH = 16
_STIRLING_COEFFICIENTS = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680)


def get_array_namespace(*arrays: AnyArray) -> Any:
    """Return ``jax.numpy`` if any argument is a JAX array or tracer, otherwise ``numpy``."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def get_special_functions(*arrays: AnyArray) -> Any:
    """Return ``jax.scipy.special`` or ``scipy.special``, to match :func:`get_array_namespace`."""
    if get_array_namespace(*arrays) is np:
        import scipy.special

        return scipy.special
    import jax.scipy.special

    return jax.scipy.special


def is_traced(*values: object) -> bool:
    """Return whether any value, or any element of a nested sequence, is traced by jit, vmap or grad."""
    return any(
        isinstance(value, jax.core.Tracer)
        or (isinstance(value, list | tuple) and _has_non_scalars(value) and is_traced(*value))
        for value in values
    )


def _has_non_scalars(values: list | tuple) -> bool:
    return not set(map(type, values)) <= {int, float, str, bool}


def is_sparse(value: object) -> bool:
    """Return whether ``value`` is a SciPy sparse array or matrix, without importing SciPy."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value)


def safe_divide(numerator: AnyArray, denominator: AnyArray) -> AnyArray:
    """Divide; the result is 0, with a finite gradient, where ``denominator`` is 0."""
    xp = get_array_namespace(numerator, denominator)
    is_zero = denominator == 0
    return xp.where(is_zero, 0, numerator / xp.where(is_zero, 1, denominator))


def safe_log(values: AnyArray) -> AnyArray:
    """Take the logarithm; the result is 0, with a finite gradient, where a value is not positive."""
    xp = get_array_namespace(values)
    return xp.log(xp.where(values > 0, values, 1))


def inverse_sqrt(values: AnyArray) -> AnyArray:
    """Return ``1 / sqrt(values)``. XLA turns that form into ``rsqrt``, which it cannot vectorise for AVX2."""
    return get_array_namespace(values).sqrt(1 / values)


def deviance(counts: AnyArray, expected: AnyArray) -> AnyArray:
    """Compute ``k log(k / e) - (k - e)`` per cell: non-negative, and accurate when ``k`` is near ``e``."""
    xp = get_array_namespace(counts, expected)
    ratio = counts / xp.where(expected > 0, expected, 1)
    # The expression is stationary in the ratio, so the ratio's rounding error has no first-order effect.
    value = counts * safe_log(ratio) - expected * (ratio - 1)
    return xp.where(value < 0, 0, value)


def compute_stirling_series(z: AnyArray) -> AnyArray:
    """Approximate ``log(gamma(z))`` minus Stirling's formula, to within 5e-10 for ``z >= 5``."""
    inverse = 1 / z
    series = get_array_namespace(z).zeros_like(z)
    for coefficient in reversed(_STIRLING_COEFFICIENTS):
        series = series * inverse * inverse + coefficient
    return series * inverse


def get_nats_per_unit(base: float | None) -> float:
    """Return the divisor that converts nats to logarithms to ``base``."""
    if base is None:
        return 1.0
    if not 0 < base < math.inf or base == 1:
        raise InputError(f"base must be positive and not 1, not {base!r}. Use 2 for bits or None for nats.")
    return math.log(base)


def round_up(size: int, step: int) -> int:
    """Return the smallest multiple of ``step`` that is at least ``size``."""
    return -(-size // step) * step


def round_up_to_bucket(size: int, steps_per_doubling: int = 1) -> int:
    """Round a size up to one of a few values, so that varying shapes share compilations."""
    next_power = 1 << max(size - 1, 0).bit_length()
    return round_up(max(size, 1), max(next_power // (2 * steps_per_doubling), 1))


def merge_trailing_axes(array: AnyArray, axes: int) -> AnyArray:
    """Flatten the last ``axes`` axes into one."""
    return array.reshape(*array.shape[:-axes], math.prod(array.shape[-axes:]))


def pad_to(array: AnyArray, size: int, *, axis: int = 0, value: float = 0) -> AnyArray:
    """Pad one axis to ``size`` by appending ``value``."""
    if array.shape[axis] == size:
        return array
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return get_array_namespace(array).pad(array, widths, constant_values=value)


def take(array: AnyArray, index: AnyArray) -> AnyArray:
    """Index the first axis of a NumPy or JAX array, without the bounds checks that stop vectorisation."""
    if isinstance(array, np.ndarray) and not isinstance(index, jax.Array):
        return array.take(index, axis=0)
    return jnp.asarray(array).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_all(terms: AnyArray) -> AnyArray:
    """Sum an iterable or a first axis by a chain of additions, which XLA fuses better than a reduction."""
    return functools.reduce(lambda total, term: total + term, terms)


def sum_axes(array: AnyArray, axes: tuple[int, ...], *, keepdims: bool = False) -> AnyArray:
    """Sum over ``axes``. On a CPU, short leading axes are added slice by slice, several times faster."""
    is_unrolled = all(
        0 <= axis < array.ndim - 1 and 0 < array.shape[axis] <= _MAX_UNROLLED_LENGTH for axis in axes
    )
    if not (is_unrolled and is_traced(array) and jax.default_backend() == "cpu"):
        return array.sum(axes, keepdims=keepdims)
    array = array.astype(int) if array.dtype == bool else array
    for axis in axes:
        array = materialize(
            add_all(jax.lax.index_in_dim(array, index, axis, False) for index in range(array.shape[axis]))
        )
        array = jnp.expand_dims(array, axis)
    return array if keepdims else array.squeeze(axes)


def sum_rows(*terms: AnyArray) -> tuple[AnyArray, ...]:
    """Sum arrays of one shape over their last axis. On a CPU one fused pass is several times faster."""
    if get_array_namespace(*terms) is np:
        return tuple(term.sum(-1) for term in terms)
    zeros = tuple(jnp.zeros((), term.dtype) for term in terms)
    return jax.lax.reduce(terms, zeros, lambda a, b: tuple(map(jnp.add, a, b)), [terms[0].ndim - 1])


def materialize[Tree](values: Tree) -> Tree:
    """Stop XLA's fusion at these values on a CPU, where it would recompute them for every consumer."""
    if get_array_namespace(*jax.tree.leaves(values)) is np or jax.default_backend() != "cpu":
        return values
    return jax.lax.optimization_barrier(values)
