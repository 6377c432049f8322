"""The sources of a sweep's data: multinomial distributions, and the caller's generator functions.

Every replicate has its own key, so its data depends on neither its chunk nor its device. Multinomial models
require ``jax.enable_x64``; a generator runs in the precision of the sweep's caller.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from mijax.core.arrays import pad_to, round_up_to_bucket
from mijax.core.errors import InputError
from mijax.core.execution import jit_kernel
from mijax.estimators.shannon import compute_expected_counts
from mijax.random.samplers import multinomial, validate_probabilities
from mijax.random.tables import random_tables

#: One distribution, a stack of them, or a mapping from names to distributions.
type Distributions = ArrayLike | Sequence[Any] | Mapping[Any, ArrayLike]
#: ``generate(key, n, **parameters)``, which returns a table or a tuple of samples.
type Generator = Callable[..., Any]
#: One table, or one array per variable; in a chunk, each has a leading axis of replicates.
type Data = tuple[Array, ...]
type Parameters = Mapping[str, Hashable]

MAX_CELLS = 1 << 22
MAX_GRID_POINTS = 100_000

# One binomial draw costs about as much as this many categorical draws.
_SAMPLES_PER_BINOMIAL = 8
_SAMPLES_PER_PASS = 16
# Up to this size float32, which is faster, changes no probability by more than about 1e-4 of its value.
_MAX_FLOAT32_SAMPLES = 1 << 20


class Model(Protocol):
    """A distribution of data at every sample size."""

    @property
    def labels(self) -> Parameters:
        """The values of the result's columns that identify the model."""

    @property
    def stream(self) -> int:
        """The index of the random stream. Models with different streams are independent."""

    @property
    def cell_count(self) -> int:
        """The number of values in one replicate at the largest sample size."""

    @property
    def dof(self) -> int | None:
        """The degrees of freedom of the support, or None if they must be counted in each table."""

    def draw(self, keys: Array, sizes: Sequence[int]) -> Iterator[Data]:
        """Yield one replicate per key at each ascending size. Advancing may invalidate the previous data."""

    def make_null_model(self) -> "Model":
        """Return the model under the null hypothesis."""


class MultinomialModel:
    """Multinomial tables, drawn incrementally: adding independent samples to one keeps it multinomial."""

    def __init__(self, probabilities: np.ndarray, labels: Parameters, stream: int) -> None:
        self.probabilities, self.labels, self.stream = probabilities, labels, stream
        self.cell_count = probabilities.size

    @property
    def dof(self) -> int:
        return math.prod(int(self.probabilities.any(axis).sum()) - 1 for axis in (0, 1))

    @functools.cached_property
    def _alias_table(self) -> np.ndarray:
        return build_alias_table(self.probabilities.ravel())

    def draw(self, keys: Array, sizes: Sequence[int]) -> Iterator[Data]:
        tables = jax.device_put(np.zeros((len(keys), *self.probabilities.shape), np.int32))
        alias_table = jax.device_put(self._alias_table)
        for start, stop in itertools.pairwise([0, *sizes]):
            if stop - start <= _SAMPLES_PER_BINOMIAL * self.cell_count:
                tables = add_samples(tables, keys, start, stop, alias_table)
            else:
                dtype = np.float32 if stop - start <= _MAX_FLOAT32_SAMPLES else np.float64
                tables = add_multinomial(tables, keys, start, stop, self.probabilities.astype(dtype))
            yield (tables,)

    def make_null_model(self) -> "MultinomialModel":
        return MultinomialModel(compute_expected_counts(self.probabilities), self.labels, self.stream + 1)


def make_multinomial_models(probabilities: Distributions, axes: int) -> list[MultinomialModel]:
    """Validate distributions of ``axes`` axes. Those of a mapping or stack are labelled ``distribution``."""
    labelled: list[tuple[Parameters, np.ndarray]]
    if isinstance(probabilities, Mapping):
        labelled = [
            ({"distribution": name}, validate_probabilities(values, axes=axes))
            for name, values in probabilities.items()
        ]
    else:
        stack = validate_probabilities(probabilities, axes=axes)
        labelled = [
            ({"distribution": index} if stack.ndim > axes else {}, values)
            for index, values in enumerate(stack.reshape(-1, *stack.shape[-axes:]))
        ]
    if not labelled:
        raise InputError("probabilities is empty. Pass at least one distribution.")
    for _, values in labelled:
        if values.ndim != axes:
            raise InputError("Each name in probabilities must map to a single distribution, not a stack.")
        if values.size > MAX_CELLS:
            raise InputError(
                f"A distribution may have {MAX_CELLS:,} cells, not {values.size:,}. Merge categories."
            )
    return [MultinomialModel(values, labels, 2 * index) for index, (labels, values) in enumerate(labelled)]


def fold_in_each(keys: Array, counter: Array | int) -> Array:
    """Fold one counter into each replicate's key."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys, counter)


@functools.partial(jit_kernel, donate_argnums=0)
def add_multinomial(tables: Array, keys: Array, start: int, stop: int, probabilities: Array) -> Array:
    """Add samples ``start`` to ``stop`` as one multinomial draw."""
    draw = jax.vmap(multinomial, (0, None, None))
    return tables + draw(fold_in_each(keys, start), stop - start, probabilities.ravel()).reshape(tables.shape)


@functools.partial(jit_kernel, donate_argnums=0)
def add_samples(tables: Array, keys: Array, start: int, stop: int, alias_table: Array) -> Array:
    """Add samples ``start`` to ``stop`` as individual categorical draws."""
    offsets = jnp.arange(len(tables), dtype=jnp.int32)[:, None] * (tables.size // len(tables))

    def add_pass(index: Array, cells: Array) -> Array:
        first = start + index * _SAMPLES_PER_PASS
        categories = _look_up_categories(jax.vmap(_draw_words)(fold_in_each(keys, first)), alias_table)
        increments = (jnp.arange(_SAMPLES_PER_PASS) < stop - first).astype(cells.dtype)[None]
        return cells.at[offsets + categories].add(
            increments, mode="promise_in_bounds", wrap_negative_indices=False
        )

    pass_count = -((start - stop) // _SAMPLES_PER_PASS)
    return jax.lax.fori_loop(0, pass_count, add_pass, tables.ravel()).reshape(tables.shape)


def _draw_words(key: Array) -> Array:
    # 64 random bits cost no more than 32.
    bits = jax.random.bits(key, (_SAMPLES_PER_PASS // 2,), jnp.uint64)
    return jax.lax.bitcast_convert_type(bits, jnp.uint32).ravel()


def _look_up_categories(words: Array, alias_table: Array) -> Array:
    """Select a slot by a word's low bits, and the slot's own category or its alias by the high bits."""
    mask = np.uint32(len(alias_table) - 1)
    entries = alias_table[words & mask]
    return (jnp.where((words | mask) < (entries | mask), words, entries) & mask).astype(jnp.int32)


def build_alias_table(probabilities: np.ndarray) -> np.ndarray:
    """Build Walker's table in units of 2**-32: a threshold in the high bits, and an alias in the low bits."""
    slot_count = round_up_to_bucket(len(probabilities))
    capacity = 2**32 // slot_count
    cumulative = probabilities.cumsum()
    units = np.diff(np.round(cumulative / cumulative[-1] * 2**32).astype(np.int64), prepend=0)
    mass = pad_to(units, slot_count).tolist()
    entries = list(range(slot_count))
    underfull = [slot for slot in entries if mass[slot] < capacity]
    overfull = [slot for slot in entries if mass[slot] > capacity]
    while underfull:
        slot, alias = underfull.pop(), overfull[-1]
        entries[slot] = mass[slot] * slot_count + alias
        mass[alias] -= capacity - mass[slot]
        if mass[alias] <= capacity:
            overfull.pop()
        if mass[alias] < capacity:
            underfull.append(alias)
    return np.array(entries, np.uint32)


class _CompiledGenerator:
    """A generator, compiled once for all values of the arguments that it accepts as tracers."""

    def __init__(self, generate: Generator, example: Parameters) -> None:
        self._generate = generate
        self._uses_x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
        self._draw = jax.jit(self._draw_chunk, static_argnames=("static", "permute"))
        self.count_cells(example)
        self._traced_names: set[str] = set()
        for name, value in example.items():
            if isinstance(value, int | float) and not isinstance(value, bool):
                try:
                    self.count_cells(example, {*self._traced_names, name})
                except Exception:  # It succeeded with a Python number, so the argument must stay static.
                    continue
                self._traced_names.add(name)

    def count_cells(self, arguments: Parameters, traced_names: Iterable[str] = ()) -> int:
        """Trace one call, which raises the generator's own errors; return the size of its result."""
        traced = {name: arguments[name] for name in traced_names}
        with jax.enable_x64(self._uses_x64):
            data = jax.eval_shape(
                lambda key, traced: self._call(key, {**arguments, **traced}), jax.random.key(0), traced
            )
        return sum(part.size for part in data)

    def draw(self, keys: Array, arguments: Parameters, permute: bool) -> Data:
        traced = {
            name: value
            for name, value in arguments.items()
            if name in self._traced_names and type(value) in (int, float)
        }
        static = tuple((name, value, type(value)) for name, value in arguments.items() if name not in traced)
        with jax.enable_x64(self._uses_x64):
            return self._draw(keys, traced, static=static, permute=permute)

    def _draw_chunk(self, keys: Array, traced: dict[str, Any], static: tuple, permute: bool) -> Data:
        arguments = {name: value for name, value, _ in static} | traced
        keys = fold_in_each(keys, arguments["n"])
        if not permute:
            return jax.vmap(lambda key: self._call(key, arguments))(keys)
        keys = jax.vmap(jax.random.split)(keys)
        return _permute_data(keys[:, 1], jax.vmap(lambda key: self._call(key, arguments))(keys[:, 0]))

    def _call(self, key: Array, arguments: Parameters) -> Data:
        parameters = dict(arguments)
        try:
            result = self._generate(key, parameters.pop("n"), **parameters)
        except jax.errors.JAXTypeError as error:
            raise InputError(f"The generator must be a JAX function of its key. {error}") from error
        is_samples = isinstance(result, tuple | list) and all(
            isinstance(part, jax.Array | np.ndarray) for part in result
        )
        try:
            data = tuple(map(jnp.asarray, result if is_samples else [result]))
        except (TypeError, ValueError):
            data = ()
        if not data or any(part.ndim == 0 or part.size == 0 for part in data):
            raise InputError(
                f"The generator must return a table or a tuple of arrays (x, y), not {result!r}."
            )
        return data


def _permute_data(keys: Array, data: Data) -> Data:
    """Make each replicate's two variables independent, keeping their margins."""
    shapes = [part.shape[1:] for part in data]
    if len(data) == 2 and shapes[0][0] == shapes[1][0]:
        return data[0], jax.vmap(jax.random.permutation)(keys, data[1])
    if len(data) > 1 or len(shapes[0]) < 2:
        raise InputError(f"Data of shapes {shapes} has no default null model. Pass its parameters as null=.")
    is_valid = ((data[0] >= 0) & (data[0] % 1 == 0)).all((-2, -1), keepdims=True)
    tables = jnp.where(is_valid, data[0], -1)
    return (
        jax.vmap(random_tables)(keys, tables.sum(-1), tables.sum(-2)).astype(
            jnp.result_type(tables, jnp.int32)
        ),
    )


class GeneratedModel(NamedTuple):
    """A generator at one grid point. All points share a stream, so none depends on the rest of the grid."""

    generator: _CompiledGenerator
    labels: Parameters
    null: Parameters | None
    cell_count: int
    stream: int = 0
    permute: bool = False
    dof: None = None

    def draw(self, keys: Array, sizes: Sequence[int]) -> Iterator[Data]:
        return (self.generator.draw(keys, {"n": n, **self.labels}, self.permute) for n in sizes)

    def make_null_model(self) -> "GeneratedModel":
        return self._replace(labels={**self.labels, **(self.null or {})}, stream=1, permute=self.null is None)


def make_generated_models(
    generate: Generator, grid: Mapping[str, Iterable[Hashable]] | None, null: Parameters | None, max_size: int
) -> list[GeneratedModel]:
    """Validate a generator and its grid, and return one model per point of the grid's Cartesian product."""
    for option, mapping in {"grid": grid, "null": null}.items():
        names = [] if mapping is None else list(mapping) if isinstance(mapping, Mapping) else [None]
        if not all(isinstance(name, str) and name not in ("key", "n") for name in names):
            raise InputError(
                f"{option} must be a dict by parameter name, other than key and n, not {mapping!r}."
            )
    axes = {name: _validate_grid_values(name, values) for name, values in (grid or {}).items()}
    if (point_count := math.prod(map(len, axes.values()))) > MAX_GRID_POINTS:
        raise InputError(
            f"grid has {point_count:,} points; the limit is {MAX_GRID_POINTS:,}. Use fewer values."
        )
    if null is not None:
        null = {name: _validate_grid_values(name, [value])[0] for name, value in null.items()}
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    try:
        inspect.signature(generate).bind(None, max_size, **{**points[0], **(null or {})})
    except TypeError as error:
        raise InputError(
            f"The generator must accept (key, n) and the names in grid and null: {error}."
        ) from error
    generator = _CompiledGenerator(generate, {"n": max_size, **points[0]})
    return [
        GeneratedModel(generator, point, null, generator.count_cells({"n": max_size, **point}))
        for point in points
    ]


def _validate_grid_values(name: str, values: Iterable[Hashable]) -> list[Hashable]:
    if isinstance(values, str) or not np.iterable(values):
        raise InputError(f"grid[{name!r}] must be a list of values, not {values!r}.")
    scalars = [
        value.item() if isinstance(value, np.generic | np.ndarray | jax.Array) and not value.ndim else value
        for value in itertools.islice(values, MAX_GRID_POINTS + 1)
    ]
    try:
        distinct = list(dict.fromkeys(scalars))
    except TypeError as error:
        raise InputError(
            f"Values of {name!r} must be hashable: numbers, strings or tuples, not arrays."
        ) from error
    if not distinct:
        raise InputError(f"grid[{name!r}] is empty. Pass at least one value.")
    return distinct
