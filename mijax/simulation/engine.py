"""The loop of every sweep: draw chunks of replicates on all local devices, and accumulate measurements.

Measurements are integer sums, which do not depend on their order, or values stored by replicate index. The
result therefore depends on neither the chunk size nor the numbers of threads and devices.
"""

import inspect
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.typing import ArrayLike
from jaxtyping import Array

from mijax.core.arrays import round_up_to_bucket
from mijax.core.errors import InputError, check_integer
from mijax.core.execution import count_usable_cores
from mijax.core.keys import Seed, as_seed
from mijax.estimators.definitions import AnyEstimator
from mijax.random.samplers import MAX_TRIALS
from mijax.simulation.models import Data, Model, fold_in_each

type SampleSizes = ArrayLike | Sequence[float]

# The cells and replicates of a chunk that fits a CPU's cache, and of one that fills an accelerator.
_CPU_CHUNK_LIMITS = 1 << 18, 1 << 13
_ACCELERATOR_CHUNK_LIMITS = 1 << 25, 1 << 20
# Flat indices into a chunk are int32, and a replicate's index is folded into its key as 32 bits.
_MAX_CHUNK_CELLS = 1 << 28
_MAX_REPLICATES = 1 << 31


class SweepConfig(NamedTuple):
    """The validated settings that all models of a sweep share."""

    sizes: list[int]
    replicates: int
    seed: int
    chunk_size: int | None


class Chunk(NamedTuple):
    """Replicates of sample size ``n``, from index ``start``. Those after the first ``length`` are padding."""

    data: Data
    keys: Array
    n: int
    start: int
    length: int

    def get_mask(self) -> Array:
        """Return the mask of the replicates that are not padding."""
        return jnp.arange(len(self.keys)) < self.length


class Measurement(NamedTuple):
    """Integer ``sums`` over replicates, and optional ``values`` whose last axis is the replicates."""

    sums: Any
    values: Any = None


def make_config(
    sizes: list[int], models: Sequence[Model], replicates: int, seed: Seed, chunk_size: int | None
) -> SweepConfig:
    """Validate a sweep's settings."""
    check_integer("replicates", replicates, high=_MAX_REPLICATES)
    if chunk_size is not None:
        check_integer(
            "chunk_size", chunk_size, high=_MAX_CHUNK_CELLS // max(model.cell_count for model in models)
        )
        chunk_size = int(min(chunk_size, replicates))
    return SweepConfig(sizes, int(replicates), as_seed(seed), chunk_size)


def validate_sizes(sample_sizes: SampleSizes) -> list[int]:
    """Return the distinct sample sizes in ascending order."""
    sizes = np.ravel(sample_sizes)
    if sizes.size == 0 or sizes.dtype.kind not in "iuf":
        raise InputError(f"sample_sizes must be one or more integers, not {sample_sizes!r}.")
    values = sizes.astype(float)
    invalid = sizes[~((values >= 1) & (values <= MAX_TRIALS) & (values == values.round()))]
    if invalid.size:
        raise InputError(f"sample_sizes must be integers from 1 to {MAX_TRIALS:,}, not {invalid[0]}.")
    return np.unique(sizes).astype(int).tolist()


def label_methods(option: str, methods: object) -> dict[str, Any]:
    """Convert one test or estimator, several, or a mapping of them to a dict by row label."""
    if isinstance(methods, Mapping):
        pairs = list(methods.items())
    elif isinstance(methods, Iterable) and not isinstance(methods, str | AnyEstimator):
        pairs = [(get_method_label(method), method) for method in methods]
    else:
        pairs = [(get_method_label(methods), methods)]
    if not pairs:
        raise InputError(f"{option} is empty. Pass at least one.")
    if len(dict(pairs)) < len(pairs):
        raise InputError(
            f"Two {option} have the same name. Remove one, or pass a dict from names to {option}."
        )
    return dict(pairs)


def get_method_label(method: object) -> str:
    """Return the default row label of a test or an estimator."""
    return method if isinstance(method, str) else getattr(method, "__name__", "custom")


def map_replicates(function: Callable[..., Any], chunk: Chunk, select: Callable[[Any], Any]) -> Any:
    """Compute ``select(function(*data))`` for each replicate; a required ``key`` argument gets a key."""
    label = get_method_label(function)
    try:
        parameter = inspect.signature(function).parameters.get("key")
    except ValueError:
        parameter = None
    needs_key = parameter is not None and parameter.default is parameter.empty

    def apply_function(data: Data, key: Array) -> Any:
        # Products of int32 counts could overflow.
        arguments = [part.astype(int) if part.dtype == np.int32 else part for part in data]
        try:
            result = select(function(*arguments, **({"key": key} if needs_key else {})))
        except jax.errors.JAXTypeError as error:
            raise InputError(f"The function {label} must be traceable by JAX. {error}") from error
        if any(np.ndim(field) for field in jax.tree.leaves(result)):
            raise InputError(f"The function {label} must return single numbers for a replicate, not arrays.")
        return result

    return jax.vmap(apply_function)(chunk.data, fold_in_each(chunk.keys, chunk.n))


def simulate_model(
    config: SweepConfig, model: Model, measure: Callable[[Chunk], Measurement], advance: Callable[[int], None]
) -> Measurement:
    """Accumulate ``measure`` over the replicates of one model. Both fields get a leading axis of sizes."""
    devices, is_cpu = jax.local_devices(), jax.default_backend() == "cpu"
    worker_count = max(count_usable_cores() if is_cpu else 1, len(devices))
    max_cells, max_replicates = _CPU_CHUNK_LIMITS if is_cpu else _ACCELERATOR_CHUNK_LIMITS
    chunk_size = config.chunk_size or min(
        round_up_to_bucket(min(max_cells // model.cell_count, max_replicates)),
        # With several devices, coarse rounding would leave some without a chunk.
        round_up_to_bucket(-(-config.replicates // worker_count), 1 if len(devices) == 1 else 16),
    )
    sums: list[Any] = [0] * len(config.sizes)
    values: list[dict[int, np.ndarray]] = [{} for _ in config.sizes]
    lock, cancelled = threading.Lock(), threading.Event()

    def run_worker(worker_index: int) -> None:
        with jax.enable_x64(True), jax.default_device(devices[worker_index % len(devices)]):
            for start in range(worker_index * chunk_size, config.replicates, worker_count * chunk_size):
                length = min(chunk_size, config.replicates - start)
                data_keys, test_keys = _make_replicate_keys(config.seed, model.stream, start, chunk_size)
                for index, data in enumerate(model.draw(data_keys, config.sizes)):
                    if cancelled.is_set():
                        return
                    measurement = measure(Chunk(data, test_keys, config.sizes[index], start, length))
                    chunk_sums = np.asarray(measurement.sums, np.int64)
                    with lock:
                        sums[index] += chunk_sums
                    if measurement.values is not None:
                        values[index][start] = np.asarray(measurement.values)[..., :length]
                    advance(length)

    # The first exception or Ctrl-C cancels the other workers.
    with ThreadPoolExecutor(worker_count) as pool:
        try:
            futures = [pool.submit(run_worker, index) for index in range(worker_count)]
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            cancelled.set()
    for future in futures:
        future.result()
    if not values[0]:
        return Measurement(np.stack(sums))
    ordered = [np.concatenate([parts[start] for start in sorted(parts)], -1) for parts in values]
    return Measurement(np.stack(sums), np.stack(ordered))


@jax.jit(static_argnums=3)
def _make_replicate_keys(seed: int, stream: int, start: int, count: int) -> tuple[Array, Array]:
    """Derive two keys for each replicate: one for its data, and one for its tests."""
    root = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), stream)
    keys = jax.vmap(lambda index: jax.random.split(jax.random.fold_in(root, index)))(
        start + jnp.arange(count)
    )
    return keys[:, 0], keys[:, 1]


def compute_proportion_error(rate: ArrayLike, replicates: ArrayLike) -> np.ndarray:
    """Compute the Monte Carlo standard error of a proportion."""
    return np.sqrt(np.multiply(rate, np.subtract(1, rate)) / replicates)


def build_frame(
    models: Sequence[Model], axes: Mapping[str, Sequence[Any]], results: Sequence[Mapping[str, Any]]
) -> pd.DataFrame:
    """Build one row per model and combination of ``axes``, from columns that broadcast to those axes."""
    shape = tuple(map(len, axes.values()))
    model_indices, *axis_indices = np.indices((len(models), *shape)).reshape(len(shape) + 1, -1)
    frame = pd.DataFrame()
    for name in models[0].labels:
        frame[name] = pd.Index([model.labels[name] for model in models], tupleize_cols=False)[model_indices]
    for (name, labels), indices in zip(axes.items(), axis_indices, strict=True):
        frame[name] = pd.Index(labels, tupleize_cols=False)[indices]
    for name in results[0]:
        frame[name] = np.ravel([np.broadcast_to(result[name], shape) for result in results])
    return frame
