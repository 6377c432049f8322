"""Margins for the calibration benchmark: fixed ones from every regime, and random ones."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

STATISTICS = ("g", "zhang", "pearson")


class Case(NamedTuple):
    """Margins ``(strata, levels)``, and whether to sample the true p-values if enumeration is infeasible."""

    regime: str
    rows: list[list[int]]
    columns: list[list[int]]
    statistic: str
    may_sample: bool = True


def split_total(n: int, weights: object) -> list[int]:
    """Split ``n`` samples in proportion to ``weights``, or into that many equal parts."""
    shares = np.ones(weights) if isinstance(weights, int) else np.asarray(weights, float)
    edges = np.rint(np.cumsum(np.r_[0, shares]) / shares.sum() * n).astype(int)
    return [total for total in np.diff(edges).tolist() if total]


def make_margins(n: int, rows: object, columns: object = None) -> tuple[list[int], list[int]]:
    return split_total(n, rows), split_total(n, rows if columns is None else columns)


ZIPF = 1 / np.arange(1, 21)
REGIMES = {
    "2 x 2": [
        make_margins(6, 2),
        make_margins(40, 2),
        ([30, 70], [45, 55]),
        ([999, 1], [998, 2]),
        make_margins(5000, [1, 9], [1, 30]),
    ],
    "2 x k": [
        make_margins(90, 2, 3),
        make_margins(2000, [1, 3], [1, 4, 4]),
        make_margins(200, [1, 9], 5),
        make_margins(128, 2, 15),
        make_margins(300, [1, 4], ZIPF),
        make_margins(400, 2, 100),
        make_margins(5760, 2, 3),
        make_margins(1200, 2, 4),
    ],
    "tiny n": [
        make_margins(9, 3),
        make_margins(12, 4),
        make_margins(20, 4),
        make_margins(16, [1, 2, 5], [1, 1, 2, 4]),
        make_margins(20, 5),
        make_margins(30, 3, 6),
    ],
    "equal bins": [
        *(make_margins(60, bins) for bins in (3, 5, 10)),
        *(make_margins(191, bins) for bins in (3, 5, 10)),
        *(make_margins(1000, bins) for bins in (3, 6, 10)),
    ],
    "uneven": [
        ([2, 5, 14, 30, 45, 43, 29, 15, 6, 2], [1, 3, 10, 28, 50, 48, 30, 14, 5, 2]),
        make_margins(100, 10, np.arange(1, 16)),
        make_margins(1500, 10, np.arange(1, 16)),
        make_margins(400, ZIPF),
        make_margins(191, [8, 1, 1, 1, 1], 5),
        make_margins(150, 3, 50),
    ],
    "one dominant level": [
        ([1500, 300, 120, 80], [1700, 200, 60, 40]),
        ([1950, 35, 10, 5], [1900, 70, 20, 10]),
        ([9990, 7, 3], [9980, 15, 5]),
        ([95, 3, 2], [20] * 5),
        ([99_000, 700, 200, 100], [99_500, 400, 80, 20]),
        ([180, 4, 3, 2, 1, 1], [150, 20, 10, 6, 3, 2]),
    ],
    "many rare levels": [
        *(make_margins(100 * total, 2, 100) for total in (2, 3, 5)),
        make_margins(180, [1, 6], 60),
        make_margins(150, [1, 1, 20], 50),
        make_margins(300, 4, 100),
        make_margins(120, 20),
        make_margins(600, [*[1] * 12, 40], [*[1] * 12, 40]),
        make_margins(400, [1, 2], [*[1] * 60, 140]),
        make_margins(200, 4, [*[1] * 80, 30, 40, 50]),
    ],
    "equal expected counts": [
        make_margins(row_count * column_count * expected, row_count, column_count)
        for row_count, column_count, expected in (
            *((2, 25, 2), (2, 45, 2), (6, 6, 2), (10, 10, 2), (12, 12, 1)),
            *((2, 9, 3), (2, 15, 3), (4, 6, 3), (3, 6, 5), (3, 5, 10), (3, 4, 5), (4, 4, 8)),
        )
    ],
    "50 x 50": [
        make_margins(200, 50),
        make_margins(1000, 50),
        make_margins(25_000, 50),
        make_margins(3000, np.arange(1, 51)),
    ],
    "n = 1e9": [
        make_margins(10**9, 2),
        make_margins(10**9, [1, 10**4], [1, 10**4]),
        make_margins(10**9, [1, 10**8], 3),
        make_margins(10**9, 4),
        make_margins(10**9, [5e8, 5e8, 3], [5e8, 5e8, 2]),
        make_margins(10**9, 0.02 ** np.arange(5)),
    ],
}
STRATIFIED = [
    [make_margins(20, 2), make_margins(14, [1, 2]), make_margins(30, [1, 4], 2)],
    [make_margins(2, 2)] * 40,
    [make_margins(8 + n, [1, 3], 2) for n in range(30)],
    [make_margins(40 + n, 3) for n in range(0, 60, 15)],
    [make_margins(100, [90, 7, 3], [80, 15, 5])] * 20,
    [make_margins(190 + n, 5) for n in range(5)],
    [make_margins(3000, 3), make_margins(12, 3)],
    [make_margins(2000 + 100 * n, 2) for n in range(6)],
]


def generate_fixed_cases() -> Iterator[Case]:
    regimes = {name: [[pair] for pair in pairs] for name, pairs in REGIMES.items()}
    for regime, tables in {**regimes, "strata": STRATIFIED}.items():
        for strata in tables:
            rows, columns = ([sorted(margin) for margin in margins] for margins in zip(*strata, strict=True))
            yield from (Case(regime, rows, columns, statistic) for statistic in STATISTICS)


def generate_random_cases(seed: int, fraction: float = 1) -> Iterator[Case]:
    """Yield margins from uniform to one dominant level; ``fraction`` keeps the first cases of each regime."""
    for regime, case_count, max_shape, draw_size in (
        ("random, small", 1000, (4, 9), _draw_small_size),
        ("random, larger", 200, (14, 30), _draw_larger_size),
        ("random, sparse", 60, (20, 30), _draw_sparse_size),
        ("random, wide", 40, (5, 250), _draw_wide_size),
    ):
        rng = np.random.default_rng([seed, *max_shape])
        for _ in range(round(case_count * fraction)):
            n, *shape = draw_size(rng, *(round(_draw_log_uniform(rng, 1.7, limit)) for limit in max_shape))
            rows, columns = ([_draw_margin(rng, n, level_count)] for level_count in shape)
            yield Case(
                regime, rows, columns, _draw_statistic(rng), may_sample=draw_size is not _draw_small_size
            )
    rng = np.random.default_rng([seed, 0])
    for _ in range(round(80 * fraction)):
        yield Case("random, strata", *_draw_strata(rng), _draw_statistic(rng))


def _draw_statistic(rng: np.random.Generator) -> str:
    return str(rng.choice(STATISTICS, p=[0.45, 0.2, 0.35]))


def _draw_strata(rng: np.random.Generator) -> tuple[list[list[int]], list[list[int]]]:
    """Return the margins of 2 to 15 strata of one shape; in a third of the cases they are all equal."""
    shape, stratum_count = rng.integers(2, 5, size=2), round(_draw_log_uniform(rng, 2, 15))
    mean_total, strata = shape.prod() * _draw_log_uniform(rng, 1.5, 40), []
    while len(strata) < stratum_count:
        n = round(mean_total * _draw_log_uniform(rng, 0.7, 1.5))
        margins = [_draw_margin(rng, n, level_count) for level_count in shape]
        if list(map(len, margins)) == shape.tolist():
            strata.append(margins)
    if rng.random() < 1 / 3:
        strata = strata[:1] * stratum_count
    return [rows for rows, _ in strata], [columns for _, columns in strata]


def _draw_wide_size(rng: np.random.Generator, row_count: int, column_count: int) -> tuple[int, int, int]:
    return round((column_count + 200) * _draw_log_uniform(rng, 1.5, 6)), row_count, column_count + 200


def _draw_small_size(rng: np.random.Generator, row_count: int, column_count: int) -> tuple[int, int, int]:
    return (
        round(_draw_log_uniform(rng, 4, 20 + 3000 / (row_count - 1) ** 2 / (column_count - 1))),
        row_count,
        column_count,
    )


def _draw_larger_size(rng: np.random.Generator, row_count: int, column_count: int) -> tuple[int, int, int]:
    return (
        round(20 + row_count * (column_count + 2) * _draw_log_uniform(rng, 0.15, 60)),
        row_count,
        column_count + 2,
    )


def _draw_sparse_size(rng: np.random.Generator, row_count: int, column_count: int) -> tuple[int, int, int]:
    return (
        round(20 + (row_count + 2) * (column_count + 14) * _draw_log_uniform(rng, 0.2, 1.5)),
        row_count + 2,
        column_count + 14,
    )


def _draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _draw_margin(rng: np.random.Generator, n: int, level_count: int) -> list[int]:
    while True:
        shares = rng.dirichlet(np.full(level_count, _draw_log_uniform(rng, 0.3, 30)))
        kind = rng.random()
        if kind < 0.25:
            shares[:] = 1
        elif kind < 0.45:
            shares[0] += _draw_log_uniform(rng, 1, 30)
        if len(margin := split_total(n, shares)) > 1:
            return sorted(margin)
