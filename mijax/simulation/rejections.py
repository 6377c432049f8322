"""Apply tests of independence to a chunk of replicates, and count their rejections.

A test's sums are its rejections at each ``alpha``, its undefined results, its results that are not p-values
and, for size-adjusted power, a histogram of its normal scores ``-ndtri(p)``.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy import special

from mijax.core.arrays import safe_divide
from mijax.core.counts import mark_valid_tables
from mijax.core.errors import InputError
from mijax.core.execution import jit_kernel
from mijax.estimators.definitions import ESTIMATORS
from mijax.estimators.shannon import count_occupied_dof
from mijax.inference import Statistic
from mijax.inference.independence import compute_calibrated_log_pvalue
from mijax.nulls.tails import chi2_logsf_on_device
from mijax.random.samplers import MAX_TRIALS
from mijax.simulation.engine import Chunk, Measurement, get_method_label, map_replicates
from mijax.simulation.models import Data, fold_in_each
from mijax.tables.binning import default_bins, discretize
from mijax.tables.contingency import crosstab, pool_table

TestName = Literal[
    "pearson",
    "pearson_pooled",
    "g",
    "g_pooled",
    "zhang",
    "zhang_pooled",
    "calibrated",
    "calibrated_pearson",
    "calibrated_zhang",
]
#: A name, or a JAX function from one replicate to a p-value, a decision, a test result or a ``Statistic``.
type Test = TestName | Callable[..., Any]

#: Tables with totals below this read ``phi`` from a lookup table.
LOOKUP_SIZE = 1 << 20
_POOLING_MINIMUM = 5
# Histogram bins are uniform in asinh(score): 0.005 wide near the 5% point, up to scores of 1,500.
_HISTOGRAM_BINS = 6144
_MAX_ASINH = 8.0
_PROBE_COUNT = 64
_MAX_PROBE_CELLS = 1 << 16
_TEST_CONTRACT = (
    "A test must return a p-value, a boolean decision, a result with a pvalue field, or a mijax.Statistic "
    "for a chi-square test. Pass any other statistic as statistics=, which simulates its threshold."
)


class ChiSquareTest(NamedTuple):
    """A chi-square test: of ``2 n MI`` by ``estimator``, or of Pearson's statistic if that is None."""

    estimator: str | None
    pooled: bool
    adds_dof: bool = False


CHI_SQUARE_TESTS = {
    name + "_pooled" * pooled: ChiSquareTest(estimator, pooled, adds_dof)
    for name, estimator, adds_dof in [
        ("pearson", None, False),
        ("g", "plugin", False),
        ("zhang", "zhang", True),
    ]
    for pooled in (False, True)
}
CALIBRATED_TESTS = {"calibrated": "g", "calibrated_pearson": "pearson", "calibrated_zhang": "zhang"}


@dataclasses.dataclass(frozen=True)
class RejectionCounter:
    """Measures a chunk: sums for ``tests``, and the values of ``statistics``.

    ``dof`` is that of a multinomial model. If it is None, the data comes from a generator and is validated.
    """

    tests: Mapping[str, Test]
    statistics: Mapping[str, Callable[..., Any]]
    alphas: np.ndarray
    histogram: bool
    bins: int | None
    dof: int | None

    def __call__(self, chunk: Chunk) -> Measurement:
        sums = self._count_named_tests(chunk)
        for label, test in self.tests.items():
            if callable(test):
                sums[label] = np.asarray(_count_function(chunk, self.alphas, test, self.histogram))
                if sums[label][len(self.alphas) + 1]:
                    raise InputError(f"The test {label} returned values outside [0, 1]. {_TEST_CONTRACT}")
        values = [_compute_statistic(chunk, statistic) for statistic in self.statistics.values()]
        return Measurement([sums[label] for label in self.tests], values or None)

    def _count_named_tests(self, chunk: Chunk) -> dict[str, Any]:
        names = {label: test for label, test in self.tests.items() if isinstance(test, str)}
        if not names:
            return {}
        max_total = chunk.n
        if self.dof is None:
            tables, total = _tabulate(
                chunk.data, self.bins or default_bins(chunk.n) if len(chunk.data) > 1 else None
            )
            chunk, max_total = chunk._replace(data=(tables,)), int(total)
        # The size-adjusted threshold of a calibrated test is near alpha, so much smaller p-values can tie.
        min_pvalue = float(self.alphas.min()) / (10 if self.histogram else 1)
        sums = {
            label: _count_calibrated(chunk, self.alphas, CALIBRATED_TESTS[name], min_pvalue, self.histogram)
            for label, name in names.items()
            if name in CALIBRATED_TESTS
        }
        if tests := {label: CHI_SQUARE_TESTS[name] for label, name in names.items() if label not in sums}:
            _, row_count, column_count = chunk.data[0].shape
            critical = _get_critical_values((row_count - 1) * (column_count - 1), (*self.alphas,))
            lookup = get_phi_lookup(chunk.keys.device) if max_total < LOOKUP_SIZE else None
            rows = count_chi_square(chunk, self.dof, critical, lookup, (*tests.values(),), self.histogram)
            sums.update(zip(tests, np.asarray(rows), strict=True))
        return sums


@jax.jit(static_argnums=1)
def _tabulate(data: Data, bins: int | None) -> tuple[Array, Array]:
    """Convert generated data to int32 tables, which are empty if invalid; also return the largest total."""
    shapes = [part.shape[1:] for part in data]
    if len(data) == 2 and len(shapes[0]) == 1 and shapes[0] == shapes[1]:
        tables = crosstab(*(discretize(part.T.astype(float), bins=bins) for part in data), levels=bins)
    elif len(data) == 1 and len(shapes[0]) == 2:
        tables = data[0]
    else:
        raise InputError(
            "Named tests need a table (rows, columns) or a tuple (x, y) of vectors of one length, but the "
            f"generator returned shapes {shapes}. Reshape its result, or pass functions as tests."
        )
    totals = tables.astype(float).sum((1, 2))
    is_valid = mark_valid_tables(tables.astype(float), axes=2, integers=True) & (totals <= MAX_TRIALS)
    return jnp.where(is_valid[:, None, None], tables, 0).astype(jnp.int32), jnp.where(
        is_valid, totals, 0
    ).max()


@functools.lru_cache(maxsize=16)
def _get_critical_values(max_dof: int, alphas: tuple[float, ...]) -> np.ndarray:
    """Return chi-square critical values of shape ``(max_dof + 1, alphas)``."""
    return np.vstack(
        [np.full(len(alphas), np.inf), special.chdtri(np.arange(1, max_dof + 1)[:, None], alphas)]
    )


@functools.cache
def get_phi_lookup(device: Any) -> dict[str, Array]:
    """Return ``phi`` of every count below ``LOOKUP_SIZE`` on ``device``, by estimator."""
    counts = np.arange(float(LOOKUP_SIZE))
    with jax.default_device(device):
        return jax.device_put({name: ESTIMATORS[name].phi(counts) for name in ("plugin", "zhang")})


@functools.partial(jit_kernel, static_argnames=("tests", "histogram"))
def count_chi_square(
    chunk: Chunk,
    dof: int | None,
    critical: Array,
    lookup: dict[str, Array] | None,
    tests: tuple[ChiSquareTest, ...],
    histogram: bool,
) -> Array:
    """Compute the sums of chi-square tests, given the critical values by degrees of freedom."""

    def count_test(statistic: Array, dof: Array) -> Array:
        is_rejected = statistic[:, None] >= critical[dof]
        return _sum_outcomes(chunk, is_rejected, _compute_normal_score(statistic, dof), histogram)

    return jax.vmap(count_test)(*compute_chi_square_statistics(tests, chunk, dof, lookup))


def compute_chi_square_statistics(
    tests: Sequence[ChiSquareTest], chunk: Chunk, dof: int | None, lookup: dict[str, Array] | None
) -> tuple[Array, Array]:
    """Compute statistics and degrees of freedom of shape ``(tests, tables)``.

    Unpooled tests use ``dof`` if it is given. Pooled tests are NaN if pooling empties the table.
    """
    (tables,), estimators = chunk.data, dict.fromkeys(test.estimator for test in tests)
    rows, columns = _sum_margins(tables)
    n = rows.sum(-1) if dof is None else chunk.n

    def compute_sums(tables: Array, is_undefined: Array | bool) -> tuple[list[Array], Array]:
        sums = [_compute_chi_square_sum(estimator, tables, n, lookup) for estimator in estimators]
        return [jnp.where(is_undefined, jnp.nan, values) for values in sums], count_occupied_dof(tables)

    def pool_tables() -> tuple[list[Array], Array]:
        pool = jax.vmap(lambda table, key: pool_table(table, minimum=_POOLING_MINIMUM, key=key))
        # Without the barrier, XLA repeats the pooling inside each statistic.
        pooled = jax.lax.optimization_barrier(pool(tables, fold_in_each(chunk.keys, chunk.n)))
        return compute_sums(pooled, jnp.minimum(rows.max(-1), columns.max(-1)) < _POOLING_MINIMUM)

    unpooled = pooled = compute_sums(tables, n == 0)
    if any(test.pooled for test in tests):
        needs_pooling = [((totals > 0) & (totals < _POOLING_MINIMUM)).any() for totals in (rows, columns)]
        pooled = jax.lax.cond(needs_pooling[0] | needs_pooling[1], pool_tables, lambda: unpooled)
    statistics, dofs = [], []
    for test in tests:
        sums, occupied_dof = pooled if test.pooled else unpooled
        dofs.append(occupied_dof if test.pooled or dof is None else jnp.full(len(tables), dof))
        statistics.append(sums[list(estimators).index(test.estimator)] + dofs[-1] * test.adds_dof)
    return jnp.stack(statistics), jnp.stack(dofs)


def _sum_margins(tables: Array) -> tuple[Array, Array]:
    return tables.sum(-1, dtype=tables.dtype), tables.sum(-2, dtype=tables.dtype)


def _compute_chi_square_sum(
    estimator: str | None, tables: Array, n: Any, lookup: dict[str, Array] | None
) -> Array:
    """Compute Pearson's statistic or ``2 n MI``.

    In float64 the sums of ``phi`` lose about ``1e-16 n log n`` to cancellation, which is negligible for a
    test at any allowed ``n``. They cost a fraction of the cancellation-free form that float32 needs.
    """
    rows, columns = _sum_margins(tables)
    if estimator is None:
        by_row = (tables.astype(float) ** 2 * safe_divide(1.0, columns.astype(float))[:, None]).sum(-1)
        return n * (safe_divide(by_row, rows).sum(-1) - 1)

    def compute_phi(counts: Array) -> Array:
        if lookup is None:
            return ESTIMATORS[estimator].phi(counts.astype(float))
        return lookup[estimator].at[counts].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def add_row(index: Array, sums: Array) -> Array:
        return sums + compute_phi(tables[:, index])

    # One row at a time keeps the float64 terms in the cache.
    by_column = jax.lax.fori_loop(0, rows.shape[-1], add_row, -compute_phi(columns))
    return 2 * (by_column.sum(-1) - compute_phi(rows).sum(-1) + compute_phi(n))


def _compute_normal_score(statistic: Array, dof: Array) -> Array:
    """Compute Wilson and Hilferty's score, which stays ordered where p-values round to 0 or 1."""
    variance = 2 / (9 * dof)
    score = (jnp.cbrt(statistic / dof) - 1 + variance) / jnp.sqrt(variance)
    return jnp.where(jnp.isnan(statistic), jnp.nan, jnp.where(dof > 0, score, -jnp.inf))


@functools.partial(jit_kernel, static_argnames=("statistic", "min_pvalue", "histogram"))
def _count_calibrated(
    chunk: Chunk, alphas: Array, statistic: Any, min_pvalue: float, histogram: bool
) -> Array:
    tables = jnp.where(chunk.get_mask()[:, None, None], chunk.data[0], 0)
    log_pvalues = compute_calibrated_log_pvalue(tables, statistic=statistic, min_pvalue=min_pvalue)
    return _sum_pvalues(chunk, jnp.exp(log_pvalues), alphas, histogram)


@jax.jit(static_argnames=("test", "histogram"))
def _count_function(chunk: Chunk, alphas: Array, test: Callable[..., Any], histogram: bool) -> Array:
    def select_outcome(result: Any) -> Any:
        if isinstance(result, Statistic):
            return tuple(result)
        outcome = getattr(result, "pvalue", result)
        if not isinstance(outcome, jax.Array | float | bool) or jnp.result_type(outcome).kind in "iuc":
            raise InputError(f"The test {get_method_label(test)} returned {result!r}. {_TEST_CONTRACT}")
        return outcome

    outcome = map_replicates(test, chunk, select_outcome)
    if isinstance(outcome, tuple):
        statistic, dof = (field.astype(float) for field in outcome)
        is_rejected = (dof > 0)[:, None] & (
            chi2_logsf_on_device(statistic, dof)[:, None] <= jnp.log(alphas)[None]
        )
        return _sum_outcomes(chunk, is_rejected, _compute_normal_score(statistic, dof), histogram)
    return _sum_pvalues(
        chunk, 1.0 - outcome if outcome.dtype == bool else outcome.astype(float), alphas, histogram
    )


@jax.jit(static_argnames="statistic")
def _compute_statistic(chunk: Chunk, statistic: Callable[..., Any]) -> Array:
    def select_value(result: Any) -> Array:
        value = getattr(result, "statistic", result)
        if not isinstance(value, jax.Array | float | int):
            label = get_method_label(statistic)
            raise InputError(f"The statistic {label} must return a number, not {result!r}.")
        return jnp.asarray(value, float)

    return map_replicates(statistic, chunk, select_value)


def _sum_pvalues(chunk: Chunk, pvalues: Array, alphas: Array, histogram: bool) -> Array:
    # Apart from rounding, a discrete test's p-value may equal alpha, 0 or 1.
    is_rejected = pvalues[:, None] <= alphas[None] * (1 + 1e-9)
    score = -jax.scipy.special.ndtri(jnp.clip(pvalues, 0, 1))
    return _sum_outcomes(chunk, is_rejected, score, histogram, is_invalid=abs(pvalues - 0.5) > 0.5 + 1e-6)


def _sum_outcomes(
    chunk: Chunk, is_rejected: Array, score: Array, histogram: bool, is_invalid: Array | bool = False
) -> Array:
    mask, is_undefined = chunk.get_mask(), jnp.isnan(score)
    sums = [(is_rejected & mask[:, None]).sum(0), (is_undefined & mask).sum(), (is_invalid & mask).sum()]
    if histogram:
        position = (jnp.arcsinh(jnp.where(is_undefined, -jnp.inf, score)) / _MAX_ASINH + 1) * (
            _HISTOGRAM_BINS / 2
        )
        indices = jnp.clip(position, 0, _HISTOGRAM_BINS - 1).astype(int)
        sums.append(jnp.zeros(_HISTOGRAM_BINS, int).at[indices].add(mask.astype(int)))
    return jnp.hstack(sums)


def check_pvalue_direction(label: str, test: Callable[..., Any], chunk: Chunk) -> None:
    """Raise if ``test`` returns a bare number in [0, 1] that grows with dependence, such as MI.

    With the margins of the chunk's first replicate, such a number is small on independent data, and exceeds
    all of those values under both the maximal positive and the maximal negative dependence.
    """

    def select_number(result: Any) -> Array:
        is_bare = isinstance(result, jax.Array) and result.dtype.kind == "f"
        return result if is_bare else jnp.nan  # type: ignore[return-value]

    probes = _make_probes([np.asarray(part[0]) for part in chunk.data])
    if probes is not None:
        keys = jax.random.split(chunk.keys[0], len(probes[0]))
        compute_values = jax.jit(
            lambda data: map_replicates(test, chunk._replace(data=data, keys=keys), select_number)
        )
        values = np.asarray(compute_values(probes))
        if values[:2].min() > values[2:].max() and np.median(values[2:]) < 0.25:
            raise InputError(f"The test {label} returned numbers that grow with dependence. {_TEST_CONTRACT}")


def _make_probes(replicate: list[np.ndarray]) -> tuple[np.ndarray, ...] | None:
    """Return the two monotone couplings of a replicate's margins, followed by independent replicates."""
    generator, first = np.random.default_rng(0), replicate[0]
    if first.size > _MAX_PROBE_CELLS:
        return None
    if len(replicate) == 2 and first.ndim == 1 and first.shape == replicate[1].shape:
        x, y = map(np.sort, replicate)
        permuted = [generator.permutation(y) for _ in range(_PROBE_COUNT)]
        return np.tile(x, (_PROBE_COUNT + 2, 1)), np.stack([y, y[::-1], *permuted])
    if (
        len(replicate) > 1
        or first.ndim != 2
        or not mark_valid_tables(first.astype(float), axes=2, integers=True)
    ):
        return None
    rows, columns = first.sum(1).astype(int), first.sum(0).astype(int)

    def couple_margins(columns: np.ndarray) -> np.ndarray:
        return np.diff(
            np.diff(np.minimum.outer(rows.cumsum(), columns.cumsum()), prepend=0), axis=0, prepend=0
        )

    independent = generator.multinomial(
        rows.sum(), np.outer(rows / rows.sum(), columns / rows.sum()).ravel(), _PROBE_COUNT
    )
    tables = [
        couple_margins(columns),
        couple_margins(columns[::-1])[:, ::-1],
        *independent.reshape(-1, *first.shape),
    ]
    return (np.stack(tables).astype(np.result_type(first, np.int32)),)
