"""Per-gene arrays that kernels read, and the evaluation of a formula over explicit pair indices."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Concatenate

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mijax.core.arrays import AnyArray, materialize, pad_to, round_up_to_bucket, take
from mijax.core.execution import get_device_memory, jit_kernel, make_slices, map_chunks, map_threaded

#: Named arrays of one length.
type Columns = dict[str, np.ndarray]
#: Any nesting of arrays that JAX can traverse.
type PyTree = Any
#: ``formula(constants, source_arrays, target_arrays)`` gives one value per pair in each named column.
type PairFormula = Callable[[PyTree, PyTree, PyTree], dict[str, AnyArray]]

_BUILD_CHUNK_BYTES = 1 << 20
_TRANSIENT_BYTES = 1 << 26
# Pairs per step, and the operand bytes that a step may gather. A CPU's step stays in its nearest caches.
_STEP_LIMITS = {"cpu": (128, 1 << 20), "numpy": (2048, 1 << 22), "accelerator": (1 << 17, 1 << 28)}
_CPU_PAIRS_PER_CALL = 1 << 15


class _Cache(dict[Hashable, Any]):
    def __init__(self) -> None:
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Cache, ()


def cache_result[Owner, **Arguments, Result](
    method: Callable[Concatenate[Owner, Arguments], Result],
) -> Callable[Concatenate[Owner, Arguments], Result]:
    """Cache a method's result per instance: built once across threads, and excluded from pickles."""

    @functools.wraps(method)
    def get_cached(self: Owner, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        cache = self.__dict__.get("_cache")
        if cache is None:
            cache = self.__dict__.setdefault("_cache", _Cache())
        key = (method.__name__, *args, *kwargs.items())
        if key not in cache:
            with cache.lock:
                if key not in cache:
                    with jax.enable_x64(True):
                        cache[key] = method(self, *args, **kwargs)
        return cache[key]

    return get_cached


class BlockCache:
    """The operands of recently used blocks of genes, within an eighth of the device's memory."""

    def __init__(self, build: Callable[..., PyTree], bytes_per_gene: int) -> None:
        self._build, self._gene_capacity = build, get_device_memory() // (8 * bytes_per_gene)
        self._operands: dict[Hashable, tuple[int, Callable[[], PyTree]]] = {}
        self._lock = threading.Lock()

    def get(self, genes: np.ndarray, *options: Hashable) -> PyTree:
        """Return ``build(genes, *options)``. Threads that ask for the same block share one build."""
        key = (genes.astype(np.intp).tobytes(), *options)
        with self._lock:
            entry = self._operands.pop(key, None) or (len(genes), _Deferred(self._build, genes, *options).get)
            while self._operands and sum(size for size, _ in self._operands.values()) > self._gene_capacity:
                del self._operands[next(iter(self._operands))]
            self._operands[key] = entry
        return entry[1]()


class _Deferred:
    def __init__(self, function: Callable[..., PyTree], *arguments: object) -> None:
        self._call = functools.partial(function, *arguments)

    @cache_result
    def get(self) -> PyTree:
        return self._call()


@dataclass(frozen=True, eq=False)
class GeneArrays:
    """Arrays with one row per gene, which ``build(genes)`` computes on the host.

    If all genes fit in a quarter of the device's memory they are built once and stay on the device.
    Otherwise each call builds the genes that it needs.
    """

    build: Callable[[np.ndarray], PyTree]
    gene_count: int
    bytes_per_gene: int

    @functools.cached_property
    def is_resident(self) -> bool:
        return self.gene_count * self.bytes_per_gene <= get_device_memory() // 4

    def take(self, genes: np.ndarray) -> PyTree:
        """Return the host arrays of some genes."""
        if not self.is_resident:
            return self._build_in_chunks(genes, len(genes))
        return jax.tree.map(lambda array: array[genes], self.build_all())

    @cache_result
    def build_all(self) -> PyTree:
        """Return the host arrays of all genes, padded so that similar data sets share a compilation."""
        return self._build_in_chunks(np.arange(self.gene_count), round_up_to_bucket(self.gene_count, 4))

    @cache_result
    def upload_all(self) -> PyTree:
        return jax.device_put(self.build_all())

    def map_pairs(
        self, formula: PairFormula, constants: PyTree, sources: np.ndarray, targets: np.ndarray, *, jit: bool
    ) -> Columns:
        """Evaluate ``formula`` for each pair, in float64 and in bounded working memory.

        With ``jit`` it runs on the device, where ``constants`` should already be. Without, it runs in NumPy,
        which is faster than compiling when pairs are few.
        """
        backend = "numpy" if not jit else "cpu" if jax.default_backend() == "cpu" else "accelerator"
        max_pairs, max_bytes = _STEP_LIMITS[backend]
        step_size = min(max(round_up_to_bucket(max_bytes // self.bytes_per_gene) // 2, 2), max_pairs)
        pair_count = len(sources)
        indices = np.stack([sources, targets]).astype(np.int32) if pair_count else np.zeros((2, 1), np.int32)
        evaluate = _evaluate_on_device if jit else _evaluate_on_host
        with jax.enable_x64(True):
            parts = [
                part
                for arrays, local_indices in self._iterate_operands(indices, jit)
                for part in evaluate(formula, step_size, constants, arrays, local_indices)
            ]
        return {name: column[:pair_count] for name, column in concatenate_columns(parts).items()}

    def _iterate_operands(self, indices: np.ndarray, jit: bool) -> Iterator[tuple[PyTree, np.ndarray]]:
        if jit and self.is_resident:
            yield self.upload_all(), indices
            return
        capacity = round_up_to_bucket(max(_TRANSIENT_BYTES // self.bytes_per_gene, 2))
        pairs_per_chunk = indices.shape[1] if self.gene_count <= capacity else capacity // 2
        for chunk in make_slices(indices.shape[1], pairs_per_chunk):
            genes, local_indices = np.unique(indices[:, chunk], return_inverse=True)
            arrays = self._build_in_chunks(genes, capacity if jit else len(genes))
            yield (jax.device_put(arrays) if jit else arrays), local_indices.astype(np.int32)

    def _build_in_chunks(self, genes: np.ndarray, row_count: int) -> PyTree:
        chunks = make_slices(len(genes), max(_BUILD_CHUNK_BYTES // self.bytes_per_gene, 1))
        first = self.build(genes[chunks[0]])
        arrays = jax.tree.map(lambda part: np.zeros((row_count, *part.shape[1:]), part.dtype), first)

        def fill_chunk(chunk: slice) -> None:
            parts = self.build(genes[chunk]) if chunk.start else first
            jax.tree.map(lambda array, part: np.copyto(array[chunk], part), arrays, parts)

        list(map_threaded(fill_chunk, chunks) if len(chunks) > 1 else map(fill_chunk, chunks))
        return arrays


def join_gene_arrays(first: GeneArrays, second: GeneArrays) -> GeneArrays:
    """Return the pair of both sets of arrays. It shares their resident copies."""

    class Joined(GeneArrays):
        def upload_all(self) -> PyTree:
            return first.upload_all(), second.upload_all()

    bytes_per_gene = first.bytes_per_gene + second.bytes_per_gene
    return Joined(lambda genes: (first.build(genes), second.build(genes)), first.gene_count, bytes_per_gene)


def concatenate_columns(parts: list[Columns]) -> Columns:
    """Join one or more sets of columns end to end."""
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def take_rows(columns: Columns, indices: np.ndarray | slice) -> Columns:
    """Select rows by a slice, a mask or indices."""
    if isinstance(indices, slice):
        return {name: column[indices] for name, column in columns.items()}
    indices = np.flatnonzero(indices) if indices.dtype == bool else indices
    return {name: column.take(indices, axis=0, mode="clip") for name, column in columns.items()}


def _apply(formula: PairFormula, constants: PyTree, arrays: PyTree, indices: AnyArray) -> dict[str, AnyArray]:
    def gather(array: AnyArray, end: int) -> AnyArray:
        operand = take(array, indices[end])
        return operand if array.ndim == 2 else materialize(operand)  # A row is read where it lies.

    return formula(constants, *(jax.tree.map(functools.partial(gather, end=end), arrays) for end in range(2)))


def _evaluate_on_host(
    formula: PairFormula, step_size: int, constants: PyTree, arrays: PyTree, indices: np.ndarray
) -> list[Columns]:
    def evaluate_step(step: slice) -> Columns:
        # NumPy sums a single pair's cells in another order, so one pair is always added.
        padded = pad_to(indices[:, step], step.stop - step.start + 1, axis=1)
        with np.errstate(all="ignore"):
            return take_rows(_apply(formula, constants, arrays, padded), slice(-1))

    return map_chunks(evaluate_step, indices.shape[1], step_size)


def _evaluate_on_device(
    formula: PairFormula, step_size: int, constants: PyTree, arrays: PyTree, indices: np.ndarray
) -> list[Columns]:
    capacity = max(step_size, _CPU_PAIRS_PER_CALL)
    calls = make_slices(indices.shape[1], capacity)
    results = [
        evaluate_steps(
            formula,
            constants,
            arrays,
            pad_to(indices[:, call], capacity, axis=1).reshape(2, -1, step_size),
            np.int32(-((call.start - call.stop) // step_size)),
        )
        for call in calls
    ]
    return [
        {
            name: column.reshape(-1, *column.shape[2:])[: call.stop - call.start]
            for name, column in result.items()
        }
        for call, result in zip(calls, jax.device_get(results), strict=True)
    ]


@functools.partial(jit_kernel, static_argnums=0)
def evaluate_steps(
    formula: PairFormula, constants: PyTree, arrays: PyTree, indices: jax.Array, step_count: jax.Array
) -> dict[str, jax.Array]:
    """Evaluate the first ``step_count`` steps of ``indices``, which is ``(2, steps, pairs)``."""
    evaluate = jax.jit(functools.partial(_apply, formula))  # Traced once, for its shapes and its values.
    shapes = jax.eval_shape(evaluate, constants, arrays, indices[:, 0])

    def store_step(step: jax.Array, results: PyTree) -> PyTree:
        values = evaluate(constants, arrays, indices[:, step])
        return jax.tree.map(
            lambda old, new: lax.dynamic_update_index_in_dim(old, new, step, 0), results, values
        )

    empty = jax.tree.map(lambda shape: jnp.zeros((indices.shape[1], *shape.shape), shape.dtype), shapes)
    return lax.fori_loop(jnp.int32(0), step_count, store_step, empty)
