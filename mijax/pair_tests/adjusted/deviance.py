"""The G term given covariates: the deviance of a table from its expected counts, and its null distribution.

Under Poisson sampling the cells' deviances are independent, and their sum splits into the deviances of the
margins and that of the association. The cumulant generating function (CGF) of the association is therefore
the cells' less the margins', and each term is a tabulated function of one expected count. A shifted gamma
distribution of scale 1 is matched to it in the tail. Tables have their two axes of bins first.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import special

from mijax.core.arrays import (
    AnyArray,
    add_all,
    get_array_namespace,
    get_special_functions,
    materialize,
    safe_divide,
    safe_log,
    take,
)
from mijax.estimators.shannon import deviance

# The exponential tilt whose mean lies at a p-value of about 1e-2 for 4 degrees of freedom and 1e-4 for 25.
_TILT = 0.55
_CGF_PER_SHAPE = -float(np.log1p(-_TILT))
# The table is indexed by the leading bits of a float32 count: 32 nodes per doubling, from 2**-30 to 2**12.
# The rounding offset is off center, so that no round count lies near the boundary between two nodes.
_DROPPED_BITS = 18
_ROUNDING_OFFSET = 143_417
_FIRST_NODE, _LAST_NODE = (127 - 30) * 32, (127 + 12) * 32
_TERM_UNIT = 2.0**-15
_RAKING_STEPS = (1.0, 0.6, 0.6, 1.0)
_MAX_FLOOR = 0.3


class GammaFit(NamedTuple):
    """The CGF at the tilt, and the gamma shape that its slope implies. Both are additive."""

    cgf: AnyArray
    shape: AnyArray


class Margins(NamedTuple):
    """Row sums, column sums and totals, which broadcast against the tables."""

    rows: AnyArray
    columns: AnyArray
    total: AnyArray


def sum_margins(tables: AnyArray) -> Margins:
    tables = materialize(tables)
    rows, columns = materialize((add_all(tables.swapaxes(0, 1)), add_all(tables)))
    return Margins(rows[:, None], columns[None], materialize(add_all(rows))[None, None])


def sum_cells(terms: AnyArray) -> AnyArray:
    """Sum over the two axes of bins. On a CPU, XLA vectorizes this product, unlike a reduction."""
    flat = terms.reshape(terms.shape[0] * terms.shape[1], -1)
    ones = np.ones(len(flat), flat.dtype)
    total = flat.sum(0) if isinstance(flat, np.ndarray) else jnp.matmul(ones, flat, precision="highest")
    return total.reshape(terms.shape[2:])


def floor_expected_counts(expected: AnyArray, row: AnyArray, column: AnyArray, total: AnyArray) -> AnyArray:
    """Keep an expected count positive, which a linear projection does not guarantee for a rare bin."""
    xp = get_array_namespace(expected)
    return xp.maximum(expected, xp.minimum(row * column * (0.5 / xp.maximum(total, 1)), _MAX_FLOOR))


def rake_expected_counts(expected: AnyArray, observed: Margins) -> AnyArray:
    """Scale rows and columns to the observed margins, which missing values make specific to the pair."""
    # Both sides are scaled at once, so that the order of the genes has no effect. Damping stops an overshoot.
    for step in _RAKING_STEPS:
        rows, columns, total = sum_margins(expected)
        factors = safe_divide(observed.columns, columns) * safe_divide(total, observed.total)
        expected = expected * (1 - step + step * safe_divide(observed.rows, rows) * factors)
    return expected


def compute_margin_variances(margins: Margins) -> tuple[AnyArray, AnyArray]:
    """Return a term for each row and each column. Their sum is the relative variance of an expected count."""
    rows, columns, total = (_compute_relative_variance(counts, margins.total) for counts in margins)
    return materialize((rows, columns - total))


def fit_margins(rows: AnyArray, columns: AnyArray, total: AnyArray) -> GammaFit:
    """Return the margins' contribution, which is added to the sum of the cells' terms."""
    terms = [
        look_up_terms(counts, _compute_relative_variance(counts, total[0]))
        for counts in (rows[:, 0], columns[0], total[0])
    ]
    return GammaFit(
        *(whole[0] - row.sum(0) - column.sum(0) for row, column, whole in zip(*terms, strict=True))
    )


def sum_signed_terms(function: AnyArray, tables: AnyArray, margins: Margins) -> AnyArray:
    """Sum ``function`` over the cells and the total, less its sum over both margins, as G does."""
    cells, rows, columns, total = (sum_cells(function(counts)) for counts in (tables, *margins))
    return cells - rows - columns + total


def compute_log_mode(counts: AnyArray) -> AnyArray:
    """Return the log probability that a Poisson count equals its mean, by Gosper's approximation."""
    xp = get_array_namespace(counts)
    return xp.log(2 * np.pi * counts + xp.where(counts > 0, np.pi / 3, 1)) / -2


def convert_to_gamma(value: AnyArray, fit: GammaFit) -> tuple[AnyArray, AnyArray]:
    """Return the deviance as a gamma variable of scale 1, and its shape."""
    shape = get_array_namespace(value).maximum(fit.shape, 0.5)
    return value - (fit.cgf - shape * _CGF_PER_SHAPE) / _TILT, shape


def compute_gamma_log_tail(value: AnyArray, shape: AnyArray) -> AnyArray:
    """Return the log upper tail of a gamma variable, by Barndorff-Nielsen's saddlepoint approximation.

    The tail is too large by at most 17%, at a shape of 0.5, and by under 1% from a shape of 9.
    """
    xp = get_array_namespace(value)
    excess = xp.maximum(value / shape, 1e-9) - 1
    excess = xp.where(abs(excess) < 1e-3, 1e-3 * xp.where(excess < 0, -1, 1), excess)  # The limit is 0 / 0.
    root = xp.sign(excess) * xp.sqrt(2 * shape * (excess - xp.log1p(excess)))
    return get_special_functions(value).log_ndtr(-root - xp.log(excess * xp.sqrt(shape) / root) / root)


def bound_gamma_tail(value: AnyArray, shape: AnyArray) -> AnyArray:
    """Bound minus :func:`compute_gamma_log_tail` from above by Mills's ratio, with a margin for rounding."""
    xp = get_array_namespace(value)
    excess = xp.maximum(value - shape, 0)
    exponent = excess - shape * xp.log1p(excess / shape)
    return exponent + xp.log(2.7 + excess * xp.sqrt(2 * np.pi / shape)) + 0.25


def _compute_relative_variance(counts: AnyArray, total: AnyArray) -> AnyArray:
    """Return the relative variance of a Poisson margin."""
    xp = get_array_namespace(counts)
    # Tables of under 30 samples have few distinct statistics, and need more than the second-order term.
    lattice_factor = 1 + xp.minimum((15 / xp.maximum(total, 1)) ** 2, 1)
    return lattice_factor / (xp.maximum(counts, 1) - 0.5)


def look_up_terms(counts: AnyArray, relative_variance: AnyArray) -> GammaFit:
    """Return the term of each cell, from its expected count and that count's relative variance."""
    xp = get_array_namespace(counts)
    leading_bits = (counts.astype(np.float32).view(np.int32) + _ROUNDING_OFFSET) >> _DROPPED_BITS
    node = materialize(xp.clip(leading_bits, _FIRST_NODE, _LAST_NODE) - _FIRST_NODE)
    words = materialize([take(field, node) for field in _pack_poisson_terms()])
    fields = (((word >> 16).astype(counts.dtype), (word << 16 >> 16).astype(counts.dtype)) for word in words)
    return GammaFit(*((term + relative_variance * slope) * _TERM_UNIT for term, slope in fields))


@functools.cache
def _pack_poisson_terms() -> np.ndarray:
    """Return each term and its correction as the halves of one int32, because lookups are slow."""
    terms, corrections = np.rint(_tabulate_poisson_terms() / _TERM_UNIT).astype(np.int32).swapaxes(0, 1)
    return terms << 16 | corrections & 0xFFFF


def _tabulate_poisson_terms() -> np.ndarray:
    """Return each field of a :class:`GammaFit` for one Poisson count, and its correction: ``(2, 2, nodes)``.

    Poisson margins vary, more so when tilted, which averages each term over nearby expected counts. The
    correction undoes that to second order; without it, small tables get p-values ten times too low.
    """
    logs, step = np.linspace(-21, 8.5, 945, retstep=True)
    plain = np.array([_compute_tilted_deviance(mean) for mean in np.exp(logs)]).T
    slope = np.gradient(plain, step, axis=1)
    correction = (slope - np.gradient(slope, step, axis=1)) / (2 * (1 - _TILT))
    correction[1] += correction[0] / (1 - _TILT)
    cgf, mean = np.stack([plain, correction], 1)
    terms = np.array([cgf, (_TILT * mean - cgf) / (_TILT / (1 - _TILT) - _CGF_PER_SHAPE)])
    nodes = (np.arange(_FIRST_NODE, _LAST_NODE + 1, dtype=np.int32) << _DROPPED_BITS).view(np.float32)
    terms = np.array([[np.interp(np.log(nodes), logs, curve) for curve in field] for field in terms])
    terms[..., 0] = 0  # The node of an empty bin.
    return terms


def _compute_tilted_deviance(mean: float) -> tuple[float, float]:
    """Return the CGF of a Poisson count's deviance at the tilt, and its slope."""
    radius = 30 + 12 * mean**0.5
    counts = np.arange(max(int(mean - radius), 0), mean + radius, dtype=float)
    values = deviance(counts, np.full_like(counts, mean))
    weights = np.exp(counts * safe_log(counts) - counts - special.gammaln(counts + 1) + (_TILT - 1) * values)
    return np.log(weights.sum()), weights @ values / weights.sum()
