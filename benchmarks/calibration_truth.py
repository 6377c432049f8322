"""True permutation p-values for the calibration benchmark, sharing no code with mijax.

Every likely table is enumerated where there are few enough. Otherwise a Markov chain samples the tables
with importance weights that distribute its steps over the whole tail (multicanonical sampling).
Margins are ``(strata, rows)`` and ``(strata, columns)``, without zeros.
"""

from typing import NamedTuple

import numba
import numpy as np
from scipy import special, stats

LEVELS = np.array([0.9, 0.5, 0.2, 0.05, *10.0 ** -np.arange(2, 11)])
#: A sampled p-value with a larger relative standard error is excluded.
MAX_RELATIVE_ERROR = 0.06
_NEG_LOG_PVALUES = np.arange(0.5, 24.6, 0.5)
_MAX_TABLES = 600_000
_RECORD_COUNT = 40_000
_BATCH_COUNT = 20
_MIN_MONTE_CARLO_CELLS = 1000
_MIN_WIDE_COLUMNS = 100


class Point(NamedTuple):
    """A value that the statistic takes, its true p-value, and that p-value's relative standard error."""

    value: float
    pvalue: float
    error: float


def compute_true_points(rows: np.ndarray, columns: np.ndarray, statistic: str, moves: int) -> list[Point]:
    """Return points near each level, by enumeration or else by sampling with about ``moves`` moves."""
    enumerated = enumerate_tables(rows[0], columns[0]) if len(rows) == 1 else None
    if enumerated:
        cells, weights = enumerated
        expected = np.outer(rows / rows.sum(), columns).ravel()
        values = sum(_look_up_cell_terms(k, e, statistic) for k, e in zip(cells, expected, strict=True))
        points = [point._replace(error=0.0) for point in select_points(values, weights)]
    elif len(rows) == 1 and rows.size * columns.size > _MIN_MONTE_CARLO_CELLS:
        # The chain mixes slowly here, and rejects almost every move in a nearly empty table.
        points = estimate_by_monte_carlo(rows[0], columns[0], statistic)
        if rows.sum() > rows.size * columns.size / 4:
            points += estimate_by_markov_chain(rows, columns, statistic, 8 * moves)
    else:
        points = estimate_by_markov_chain(rows, columns, statistic, moves) if moves else []
        if points and len(rows) == 1 and columns.size > _MIN_WIDE_COLUMNS:
            # The chain can stay near its initial table; its median then misses the bulk of random tables.
            drawn = estimate_by_monte_carlo(rows[0], columns[0], statistic)
            median = min(points, key=lambda point: abs(point.pvalue - 0.5)).value
            if not drawn[0].value <= median <= min(point.value for point in drawn if point.pvalue < 0.25):
                points = drawn
    offset = sum(compute_margin_term(*margins, statistic) for margins in zip(rows, columns, strict=True))
    kept = {point for point in points if point.error <= MAX_RELATIVE_ERROR and point.pvalue > LEVELS[-1] / 2}
    return sorted(point._replace(value=point.value + offset) for point in kept)


def select_points(values: np.ndarray, weights: np.ndarray) -> list[Point]:
    """Return the values on either side of each level, with errors from consecutive batches of the sample."""
    order = np.argsort(-values)
    crossing = np.searchsorted(np.cumsum(weights[order]) / weights.sum(), LEVELS)
    selected = values[order[np.minimum(crossing, len(values) - 1)]]
    above = np.searchsorted(-values[order], -selected - _compute_tie_tolerance(selected)) - 1
    # The largest value with a tail above the level is often a heavy atom, so its neighbour is tried too.
    selected = np.sort(np.r_[selected, values[order[above[above >= 0]]][1::2]])
    batches = np.arange(len(values)) * _BATCH_COUNT // len(values)
    slots = (
        np.searchsorted(selected - _compute_tie_tolerance(selected), values, side="right") * _BATCH_COUNT
        + batches
    )
    sums = np.bincount(slots, weights, (len(selected) + 1) * _BATCH_COUNT).reshape(-1, _BATCH_COUNT)
    tails = np.cumsum(sums[::-1], axis=0)[::-1]
    shares = tails / tails.sum(1, keepdims=True)
    errors = np.sqrt(((shares[1:] - shares[0]) ** 2).sum(1))
    pvalues = tails[1:].sum(1) / weights.sum()
    return [Point(*map(float, point)) for point in zip(selected, pvalues, errors, strict=True)]


def _compute_tie_tolerance(values: np.ndarray) -> np.ndarray:
    return 1e-10 * (1 + abs(values))


def compute_cell_terms(counts: np.ndarray, expected: float, statistic: str) -> np.ndarray:
    if statistic == "pearson":
        return (counts - expected) ** 2 / expected
    g = 2 * (special.xlog1py(counts, (counts - expected) / expected) - (counts - expected))
    return g if statistic == "g" else g + 2 * _compute_digamma_excess(counts)


def compute_margin_term(rows: np.ndarray, columns: np.ndarray, statistic: str) -> float:
    margins = _compute_digamma_excess(np.r_[rows, columns]).sum() - _compute_digamma_excess(rows.sum())
    return float((len(rows) - 1) * (len(columns) - 1) - 2 * margins) * (statistic == "zhang")


def _compute_digamma_excess(counts: np.ndarray) -> np.ndarray:
    k = np.maximum(counts, 1)
    return np.where(counts > 1e4, -0.5 - 1 / (12 * k), counts * (special.digamma(k) - np.log(k)))


def _look_up_cell_terms(counts: np.ndarray, expected: float, statistic: str) -> np.ndarray:
    return compute_cell_terms(np.arange(counts.min(), counts.max() + 1.0), expected, statistic)[
        counts - counts.min()
    ]


def _find_likely_range(
    row: np.ndarray, column: np.ndarray, pool: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a range of a hypergeometric cell whose complement is far less likely than the last level."""
    total = np.maximum(pool, 1)
    mean = row * (column / total)
    radius = 9 * np.sqrt(mean * (1 - row / total) * (1 - column / total)) + 25
    low = np.maximum(np.maximum(row + column - pool, 0), mean - radius)
    return low.astype(int), np.minimum(np.minimum(row, column), mean + radius).astype(int)


def enumerate_tables(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the cells and probabilities of all non-negligible tables, or None if there are too many."""
    cells, log_weights = np.zeros((len(rows), len(columns), 1), np.int32), np.zeros(1)
    for j, i in np.ndindex(len(columns), len(rows)):
        remaining = rows[i:, None] - cells[i:, :j].sum(1)
        low, high = _find_likely_range(remaining[0], columns[j] - cells[:i, j].sum(0), remaining.sum(0))
        sizes = high - low + 1
        if sizes.sum() * max(len(rows) * len(columns) / 25, 1) > _MAX_TABLES:
            return None
        if sizes.max() > 1:
            parents = np.repeat(np.arange(len(sizes)), sizes)
            cells, log_weights = cells.take(parents, axis=2), log_weights[parents]
            low = np.arange(len(parents)) + (low + sizes - np.cumsum(sizes))[parents]
        cells[i, j] = low
        log_weights -= special.gammaln(np.arange(low.min(), low.max() + 1) + 1.0)[low - low.min()]
    return cells.reshape(-1, len(log_weights)), special.softmax(log_weights)


def estimate_by_monte_carlo(rows: np.ndarray, columns: np.ndarray, statistic: str) -> list[Point]:
    """Return plain Monte Carlo estimates from SciPy's random tables."""
    distribution, expected = stats.random_table(rows, columns, seed=0), np.outer(rows / rows.sum(), columns)
    values = np.zeros((_RECORD_COUNT // 2000, 2000))
    for part in values:
        cells = distribution.rvs(len(part)).reshape(len(part), -1).T.copy()
        part += sum(
            _look_up_cell_terms(k, e, statistic) for k, e in zip(cells, expected.ravel(), strict=True)
        )
    return select_points(values.ravel(), np.ones(values.size))


def estimate_by_markov_chain(
    rows: np.ndarray, columns: np.ndarray, statistic: str, moves: int
) -> list[Point]:
    """Fit the weights in short runs of increasing range, then sample until the errors are small."""
    chain = Chain(rows, columns, statistic)
    pilot = min(moves // 24, 6000 * chain.cells.size)
    knots, log_biases = np.zeros(0), np.zeros(1)
    for _ in range(6):
        values, weights = chain.run(knots, log_biases, pilot)
        order = np.argsort(-values)
        tails = np.cumsum(weights[order]) / weights.sum()
        values = values[order][np.minimum(np.searchsorted(tails, np.exp(-_NEG_LOG_PVALUES)), len(order) - 1)]
        known = np.exp(-_NEG_LOG_PVALUES) > tails[0]
        knots, log_biases = (
            values[known] + _compute_tie_tolerance(values[known]),
            np.r_[0, _NEG_LOG_PVALUES[known]],
        )
        log_biases -= np.log1p(log_biases) / 2  # Even in normal deviates, which is how the chain diffuses.
    runs = []
    for _ in range(max(moves // (6 * pilot) - 1, 1)):
        runs.append(chain.run(knots, log_biases, 6 * pilot))
        points = select_points(*map(np.concatenate, zip(*runs, strict=True)))
        if max(point.error for point in points) < MAX_RELATIVE_ERROR * 2 / 3:
            break
    return points


class Chain:
    """Metropolis moves that add to two opposite corners of a rectangle and subtract from the other two."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, statistic: str) -> None:
        self.rng = np.random.default_rng(0)
        n = rows.sum(1)[:, None, None]
        rows, columns = rows[:, :, None], columns[:, None, :]
        self.expected = rows / n * columns
        self.cells = np.zeros(self.expected.shape, np.int64)
        for table, remaining, totals in zip(self.cells, rows[..., 0].copy(), columns[:, 0], strict=True):
            for j, total in enumerate(totals):
                table[:, j] = np.diff(np.r_[0, np.cumsum(remaining) * int(total) // remaining.sum()])
                remaining -= table[:, j]
        self.low, self.high = _find_likely_range(rows, columns, n)
        sizes = (self.high - self.low + 1).ravel()
        self.origin = (np.cumsum(sizes) - sizes).reshape(self.low.shape) - self.low
        counts = np.arange(sizes.sum()) - np.repeat(self.origin.ravel(), sizes) * 1.0
        self.terms = compute_cell_terms(counts, np.repeat(self.expected.ravel(), sizes), statistic)
        self.log_masses = -special.gammaln(counts + 1)
        self.rectangles = self._draw_rectangles(1 << 20 if self.cells.size > 400 else 1 << 14)

    def _draw_rectangles(self, count: int) -> np.ndarray:
        """Return the flat indices of four corners and the maximum step, favouring large rows and columns."""
        strata, row_count, column_count = self.cells.shape
        stratum = self.rng.integers(strata, size=count)
        index_pairs = []
        for totals in (self.expected.sum((0, 2)), self.expected.sum((0, 1))):
            size, shares = len(totals), totals / totals.sum()
            first, second = self.rng.integers(size, size=count), self.rng.choice(size, count, p=shares)
            other = (first + self.rng.integers(1, size, count)) % size
            index_pairs.append(
                (first, np.where((first == second) | (self.rng.random(count) < 0.3), other, second))
            )
        (i, k), (j, m) = index_pairs
        corners = (stratum * row_count + np.array([i, k, i, k])) * column_count + np.array([j, m, m, j])
        steps = 1 + 2.5 / np.sqrt((1 / self.expected.ravel()[corners]).sum(0))
        return np.ascontiguousarray(np.vstack([corners, steps]).T, np.int32)

    def run(self, knots: np.ndarray, log_biases: np.ndarray, moves: int) -> tuple[np.ndarray, np.ndarray]:
        """Return values and weights; a value above ``k`` knots is favoured by ``exp(log_biases[k])``."""
        indices = (self.origin + self.cells).ravel()
        bounds = ((self.origin + edge).ravel() for edge in (self.low, self.high))
        seed, thinning = self.rng.integers(1, 2**63, dtype=np.uint64), max(moves // _RECORD_COUNT, 1)
        edges = np.r_[-np.inf, knots, np.inf]
        arrays = (self.rectangles, self.terms, self.log_masses, edges, log_biases)
        values = _run_chain(indices, *bounds, *arrays, thinning, seed)
        self.cells = indices.reshape(self.cells.shape) - self.origin
        return values, np.exp(-log_biases[np.searchsorted(knots, values)])


@numba.njit
def _run_chain(indices, low, high, rectangles, terms, log_masses, edges, log_biases, thinning, state):  # noqa: ANN001, ANN202
    values, value, slot = np.empty(_RECORD_COUNT), 0.0, 0
    for record in range(_RECORD_COUNT):
        if record % (1 + len(indices) // thinning) == 0:
            value = terms[indices].sum()  # Recomputed, so that rounding errors cannot accumulate.
        while value > edges[slot + 1]:
            slot += 1
        for move in range(record * thinning, (record + 1) * thinning):
            state ^= state << np.uint64(13)
            state ^= state >> np.uint64(7)
            state ^= state << np.uint64(17)
            bits = np.int64(state * np.uint64(2685821657736338717) >> np.uint64(1))
            a, b, c, d, max_step = rectangles[move & (len(rectangles) - 1)]
            if bits >> 62:
                a, b, c, d = c, d, a, b
            step = 1 + ((bits & 0xFFFFF) * max_step >> 20)
            w, x, y, z = indices[a] + step, indices[b] + step, indices[c] - step, indices[d] - step
            if (y < low[c]) | (z < low[d]) | (w > high[a]) | (x > high[b]):
                continue
            new, log_ratio = value, 0.0
            for after, before in ((w, w - step), (x, x - step), (y, y + step), (z, z + step)):
                new += terms[after] - terms[before]
                log_ratio += log_masses[after] - log_masses[before]
            target = slot
            while new > edges[target + 1]:
                target += 1
            while new <= edges[target]:
                target -= 1
            log_ratio += log_biases[target] - log_biases[slot]
            if log_ratio >= 0 or ((bits >> 20) & 0xFFFFFF) + 0.5 < np.exp(log_ratio) * 2.0**24:
                indices[a], indices[b], indices[c], indices[d] = w, x, y, z
                value, slot = new, target
        values[record] = value
    return values
