"""Conversion of ``key=`` and ``seed=`` arguments: a JAX key, an integer or a NumPy generator."""

import numbers

import jax
import numpy as np

from mijax.core.arrays import is_traced
from mijax.core.errors import InputError

#: A source of randomness. A NumPy generator is advanced by each conversion except :func:`as_generator`.
type Seed = int | np.integer | jax.Array | np.random.Generator

MAX_SEED = 2**63 - 1


def as_key(seed: Seed, name: str = "key") -> jax.Array:
    """Convert ``seed`` to one typed JAX key. A traced key or integer is accepted.

    The integer ``s`` gives the Threefry key ``jax.random.key(s)``, with all 64 bits in either precision.
    """
    if _is_typed_key(seed):
        return seed  # type: ignore[return-value]
    if _is_raw_key(seed):
        return jax.random.wrap_key_data(seed)  # type: ignore[arg-type]
    if is_traced(seed) and _is_integer_scalar(seed):
        return jax.random.key(seed, impl="threefry2x32")  # type: ignore[arg-type]
    words = np.array(divmod(as_seed(seed, name), 2**32), np.uint32)
    return jax.random.wrap_key_data(jax.numpy.asarray(words), impl="threefry2x32")


def as_seed(seed: Seed, name: str = "seed") -> int:
    """Convert a concrete ``seed`` to an integer from 0 to ``2**63 - 1``; ``jax.random.key(s)`` gives ``s``.

    Use it where the value is stored, hashed or restarts several generators.
    """
    if is_traced(seed):
        raise InputError(f"{name} cannot be traced here. Call this function outside jit and vmap.")
    if isinstance(seed, np.random.Generator):
        return int(seed.integers(MAX_SEED, endpoint=True))
    if _is_typed_key(seed) or _is_raw_key(seed):
        with jax.ensure_compile_time_eval():
            words = np.asarray(jax.random.key_data(as_key(seed)))
        return int.from_bytes(words.astype(">u4").tobytes()) % (MAX_SEED + 1)
    if not _is_integer_scalar(seed) or not 0 <= int(seed) <= MAX_SEED:
        raise InputError(
            f"{name} must be one JAX random key, an integer from 0 to 2**63 - 1 or a NumPy Generator, "
            f"not {seed!r}."
        )
    return int(seed)


def as_generator(seed: Seed, name: str = "seed") -> np.random.Generator:
    """Convert a concrete ``seed`` to a NumPy generator. The integer ``s`` gives ``default_rng(s)``."""
    return seed if isinstance(seed, np.random.Generator) else np.random.default_rng(as_seed(seed, name))


def _is_typed_key(seed: object) -> bool:
    return (
        isinstance(seed, jax.Array)
        and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key)
        and not seed.ndim
    )


def _is_raw_key(seed: object) -> bool:
    return isinstance(seed, jax.Array | np.ndarray) and seed.dtype == np.uint32 and seed.shape in [(2,), (4,)]


def _is_integer_scalar(seed: object) -> bool:
    if isinstance(seed, jax.Array | np.ndarray):
        return seed.ndim == 0 and jax.dtypes.issubdtype(seed.dtype, np.integer)
    return isinstance(seed, numbers.Integral) and not isinstance(seed, bool)
