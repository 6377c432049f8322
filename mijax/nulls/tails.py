"""Tail probabilities on a log scale, and the callbacks that bring SciPy's into traced code."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from scipy import special

from mijax.core.arrays import AnyArray, get_array_namespace, get_special_functions, is_traced
from mijax.core.errors import InputError

# Below this the tail is close to underflow, and a continued fraction of a few terms has converged.
_MIN_DIRECT_TAIL = 1e-280
_MIN_DIRECT_TAIL_FLOAT32 = 1e-30
_FRACTION_TERM_COUNT = 12


def map_shards[Result](function: Callable[..., Result], *arrays: jax.Array, batch_ndim: int) -> Result:
    """Apply ``function`` to each device's part of arrays that share their first ``batch_ndim`` axes.

    ``function`` receives and returns arrays with one batch axis, which includes every axis mapped by
    ``vmap``. Its result for one item must not depend on the other items. Its gradient is zero.
    """

    @jax.custom_batching.custom_vmap
    def apply(*operands: jax.Array) -> Result:
        return _apply_per_shard(function, operands, batch_ndim)

    @apply.def_vmap
    def apply_to_batch(size: int, is_mapped: list[bool], *operands: jax.Array) -> tuple[Result, Any]:
        batched = [
            operand if mapped else jnp.broadcast_to(operand, (size, *operand.shape))
            for operand, mapped in zip(operands, is_mapped, strict=True)
        ]
        result = map_shards(function, *batched, batch_ndim=batch_ndim + 1)
        return result, jax.tree.map(lambda _: True, result)

    return apply(*jax.lax.stop_gradient(arrays))


def call_host(function: Callable[..., np.ndarray], *arrays: jax.Array) -> jax.Array:
    """Call a NumPy ``function`` that returns one float per item of the first axis. It must not call JAX."""
    dtypes, result_dtype = [array.dtype for array in arrays], jax.dtypes.canonicalize_dtype(float)

    # A callback may run on a thread where x64 is disabled, which would truncate 64-bit values.
    def call_function(*encoded: np.ndarray) -> np.ndarray:
        return encode_bytes(np.array(function(*map(decode_bytes, encoded, dtypes)), result_dtype))

    result_type = jax.ShapeDtypeStruct((len(arrays[0]), result_dtype.itemsize), np.uint8)
    result = jax.pure_callback(call_function, result_type, *map(encode_bytes, arrays))
    return jax.lax.bitcast_convert_type(result, result_dtype)


def encode_bytes(array: AnyArray) -> AnyArray:
    """Return the bytes of a NumPy or JAX array, as uint8 on a new last axis."""
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array)[..., None].view(np.uint8)
    if array.dtype.itemsize == 1:
        return array.astype(np.uint8)[..., None]
    return jax.lax.bitcast_convert_type(array, np.uint8)


def decode_bytes(encoded: AnyArray, dtype: np.dtype) -> np.ndarray:
    """Invert :func:`encode_bytes` on the host."""
    return np.ascontiguousarray(encoded).view(dtype)[..., 0]


def compute_per_item(function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """Return ``function(*arrays)``, with NaN for each item of the first axis that raises ``InputError``."""
    try:
        return function(*arrays)
    except InputError:
        if len(arrays[0]) == 1:
            return np.full(1, np.nan)
    halves = zip(*(np.array_split(array, 2) for array in arrays), strict=True)
    return np.concatenate([compute_per_item(function, *half) for half in halves])


def _apply_per_shard[Result](
    function: Callable[..., Result], arrays: Sequence[jax.Array], batch_ndim: int
) -> Result:
    def apply_to_shard(*shards: jax.Array) -> Result:
        batch_shape = shards[0].shape[:batch_ndim]
        flattened = [shard.reshape(math.prod(batch_shape), *shard.shape[batch_ndim:]) for shard in shards]
        if 0 in batch_shape:
            item_types = (jax.ShapeDtypeStruct((1, *part.shape[1:]), part.dtype) for part in flattened)
            fields = jax.eval_shape(function, *item_types)
            return jax.tree.map(lambda field: jnp.zeros(batch_shape + field.shape[1:], field.dtype), fields)
        return jax.tree.map(lambda field: field.reshape(batch_shape + field.shape[1:]), function(*flattened))

    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(array).sharding.mesh for array in arrays)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    explicit_spec, spec = _choose_batch_partitions(mesh, arrays, batch_ndim)
    if not any(spec):
        return apply_to_shard(*arrays)
    if mesh.explicit_axes:
        arrays = [jax.reshard(array, NamedSharding(mesh, explicit_spec)) for array in arrays]
    return jax.shard_map(apply_to_shard, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(*arrays)


def _choose_batch_partitions(
    mesh: jax.sharding.AbstractMesh, arrays: Sequence[jax.Array], batch_ndim: int
) -> tuple[PartitionSpec, PartitionSpec]:
    """Return the explicit sharding of the batch axes, and the same with the automatic mesh axes added.

    A tracer's type does not show its automatic sharding, so mesh axes go to batch axes in order.
    """
    specs = [tuple(jax.typeof(array).sharding.spec)[:batch_ndim] for array in arrays]
    explicit = max(specs, key=lambda spec: sum(map(bool, spec)))
    partitions = [[names] if isinstance(names, str) else list(names or ()) for names in explicit]
    for name, axis_type in zip(mesh.axis_names, mesh.axis_types, strict=True):
        candidates = [
            names
            for names, size in zip(partitions, arrays[0].shape, strict=False)
            if size % math.prod(mesh.shape[other] for other in (*names, name)) == 0
        ]
        if axis_type == AxisType.Auto and mesh.shape[name] > 1 and candidates:
            min(candidates, key=len).append(name)
    return PartitionSpec(*explicit), PartitionSpec(*(tuple(names) or None for names in partitions))


def chi2_logsf(statistic: ArrayLike, dof: ArrayLike) -> AnyArray:
    """Return ``log P(chi-square(dof) >= statistic)``: 0 where ``dof`` is 0, and NaN for NaN.

    SciPy computes the tail in float64. Concrete arguments give a NumPy array; tracers give a JAX array,
    through one batched host callback.

    Examples
    --------
    >>> round(float(chi2_logsf(2000, 1)), 6)
    -1004.026742
    """
    if is_traced(statistic, dof):
        return apply_elementwise_on_host(chi2_logsf, statistic, dof)
    x, shape = np.broadcast_arrays(np.asarray(statistic, float).clip(0) / 2, np.asarray(dof, float) / 2)
    tail = np.where((shape == 0) & ~np.isnan(x), 1.0, special.gammaincc(shape, x))
    with np.errstate(divide="ignore"):
        log_tail = np.log(tail, out=np.empty_like(tail))
    is_far = (tail < _MIN_DIRECT_TAIL) & np.isfinite(x)
    if is_far.any():
        log_tail[is_far] = _compute_far_log_tail(x[is_far], shape[is_far])
    return log_tail


def chi2_logsf_on_device(statistic: ArrayLike, dof: ArrayLike) -> jax.Array:
    """Return :func:`chi2_logsf` from JAX operations alone, in the precision of the arguments."""
    x, shape = jnp.broadcast_arrays(jnp.maximum(statistic, 0) / 2, jnp.asarray(dof) / 2)
    tail = jnp.where((shape == 0) & ~jnp.isnan(x), 1, jax.lax.igammac(shape, x))
    is_far = tail < (_MIN_DIRECT_TAIL if tail.dtype == np.float64 else _MIN_DIRECT_TAIL_FLOAT32)
    return jnp.where(is_far & jnp.isfinite(x), _compute_far_log_tail(x, shape), jnp.log(tail))


def apply_elementwise_on_host(function: Callable[..., np.ndarray], *arguments: ArrayLike) -> jax.Array:
    """Apply an elementwise NumPy ``function`` to tracers, in float64 and with one callback per batch."""
    arrays = jnp.broadcast_arrays(*(jnp.asarray(argument, float) for argument in arguments))

    def call_function(*values: np.ndarray) -> np.ndarray:
        return function(*(value.astype(np.float64) for value in values))

    return map_shards(functools.partial(call_host, call_function), *arrays, batch_ndim=arrays[0].ndim)


def _compute_far_log_tail(x: AnyArray, shape: AnyArray) -> AnyArray:
    """Evaluate Legendre's continued fraction for the upper incomplete gamma function (DLMF 8.9.2)."""
    xp = get_array_namespace(x)
    fraction = x + 2 * _FRACTION_TERM_COUNT + 1 - shape
    for k in range(_FRACTION_TERM_COUNT, 0, -1):
        fraction = x + 2 * k - 1 - shape - k * (k - shape) / fraction
    return shape * xp.log(x) - x - get_special_functions(x).gammaln(shape) - xp.log(fraction)
