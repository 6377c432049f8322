"""Undo normalization: given the zero counts, find the lattice on which the other values lie.

Division by depth turns a single count into a function of its sample's depth, and centering or regression
does the same to a zero. Every step here is accepted only if the result fits the values.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from mijax.preprocessing.columns import (
    Values,
    compute_row_quantiles,
    count_nonzeros,
    get_nonzeros,
    map_columns,
    select_evenly,
    select_probe_genes,
    take_dense,
)
from mijax.preprocessing.floors import MIN_GENES, Transform, subtract_floor, transform_columns
from mijax.preprocessing.totals import estimate_size_factors

type ValueKind = Literal["original", "zeros_restored", "renormalized", "counts_recovered"]

_PROBE_SAMPLE_COUNT = 500
_PROBE_GENE_COUNT = 300
#: With fewer samples, sums can be equal by chance.
_MIN_TOTAL_SAMPLES = 10
_MAX_LOG_INTENSITY = 40
_MIN_VALUES_PER_UNIT = 10
_MAX_CHECKED_COUNT = 6.5
_LATTICE_TOLERANCE = 0.15
_MAX_MISFIT = 0.03
#: The inverses of no transform, of log(1 + x) in the bases e, 2 and 10, of sqrt and of arcsinh.
_INVERSES: tuple[Transform, ...] = (
    np.positive,
    np.expm1,
    lambda values: np.expm1(values * np.log(2)),
    lambda values: np.expm1(values * np.log(10)),
    np.square,
    np.sinh,
)


class RestoredValues(NamedTuple):
    """Values in which a zero count is 0; ``is_count`` marks the genes that are proportional to counts.

    For residuals, ``floor_basis`` holds a constant and the per-sample functions that spanned the zeros.
    """

    values: Values
    kind: ValueKind
    is_count: np.ndarray
    floor_basis: np.ndarray | None = None


def restore_counts(values: Values, totals: np.ndarray | None = None) -> RestoredValues:
    """Return the counts behind ``values`` if they can be recovered, or else the values with tied zeros."""
    sample_count, gene_count = values.shape
    rows = select_evenly(np.arange(sample_count), _PROBE_SAMPLE_COUNT)
    genes = select_probe_genes(values, np.arange(gene_count), _PROBE_GENE_COUNT)
    probe = take_dense(values[:, genes][rows], slice(None))
    no_counts = np.zeros(gene_count, bool)
    if not len(genes):
        return RestoredValues(values, "original", no_counts)
    is_integer = _is_integer_valued(probe.T).mean() >= 0.8
    smallest = np.fmin.reduce(np.where(probe > 0, probe, np.nan), axis=1)
    if is_integer and (smallest == 1).mean() > 0.5:
        return RestoredValues(values, "original", _find_count_genes(values))

    shifted = basis = None
    if not is_integer or (probe == 0).mean() >= 0.1:
        shifted, basis = subtract_floor(values, totals)
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        recovered = None if shifted is None else _recover_lattice(shifted, rows, totals)
        if recovered is not None:
            return recovered._replace(floor_basis=basis)
        if (renormalized := _renormalize_shares(values, shifted, rows)) is not None:
            return RestoredValues(renormalized, "renormalized", no_counts)
    if is_integer:
        return RestoredValues(values, "original", _find_count_genes(values))
    if shifted is None:
        return RestoredValues(values, "original", no_counts)
    return RestoredValues(shifted, "zeros_restored", no_counts, basis)


def _renormalize_shares(values: Values, shifted: Values | None, rows: np.ndarray) -> Values | None:
    """If the values are shares of a fixed total, divide them by robust size factors instead.

    In shares, the noise of a few abundant genes, and any large program, enters every other gene.
    """
    if values.shape[1] < MIN_GENES or len(rows) < _MIN_TOTAL_SAMPLES:
        return None
    rows = select_evenly(rows, 100)
    probe = take_dense((values if shifted is None else shifted)[rows], slice(None))
    has_zeros = (probe == 0).sum(1).mean() > 1
    if not has_zeros and _is_normalized_array(take_dense(values[rows], slice(None))):
        return None
    for inverse in _INVERSES:
        floor = probe.min() if shifted is None and inverse is not np.positive else 0
        shares = inverse(probe - floor)
        if shares.min() >= 0 and _has_fixed_total(shares):
            break
    else:
        return None
    floor = floor and values.min()
    linear = transform_columns(
        values if shifted is None else shifted, lambda columns: inverse(columns - floor)
    )
    size_factors = estimate_size_factors(linear)
    if size_factors is None:
        return None
    linear.data /= size_factors[linear.indices]
    return linear


def _has_fixed_total(probe: np.ndarray) -> bool:
    """Return whether the samples' sums vary far less than sums of independent genes would."""
    return bool(probe.sum(1).var() < 0.01 * probe.var(0).sum() < np.inf)


def _is_normalized_array(probe: np.ndarray) -> bool:
    """Return whether the samples have a fixed total from a normalization that no abundant gene dominates.

    Quantile normalization also fixes the sum of squares, which division by the total does not. Logarithms
    with a fixed sum were divided by their geometric mean.
    """
    median = np.median(probe)
    is_logarithmic = median > 1 and probe.max() < min(4 * median, _MAX_LOG_INTENSITY)
    return _has_fixed_total(probe) and bool(is_logarithmic or _has_fixed_total(probe**2))


def _is_integer_valued(rows: np.ndarray) -> np.ndarray:
    return ~((rows < 0) | (rows > np.floor(rows)) | np.isinf(rows)).any(-1)


def _find_count_genes(values: Values) -> np.ndarray:
    if values.dtype.kind in "iu" and values.min() >= 0:
        return np.ones(values.shape[1], bool)
    return np.array([_is_integer_valued(get_nonzeros(values, gene)) for gene in range(values.shape[1])])


def _recover_lattice(
    values: sparse.csc_array, rows: np.ndarray, totals: np.ndarray | None
) -> RestoredValues | None:
    """Fit ``inverse(value) = count * sample_unit * gene_unit``, with the simplest model that holds."""
    detected = count_nonzeros(values)
    is_signed = np.array([(get_nonzeros(values, gene) < 0).any() for gene in range(values.shape[1])])
    candidates = np.flatnonzero(~is_signed & (detected < 0.9 * values.shape[0]))
    genes = select_probe_genes(values, candidates, _PROBE_GENE_COUNT)
    if len(genes) < (3 if totals is not None else 10):
        return None
    probe = take_dense(values[:, genes][rows], slice(None))
    probe[(probe == 0) | _is_capped(probe)] = np.nan

    for inverse, units in _propose_sample_units(values, is_signed, totals):
        if _measure_misfit(inverse(probe) / units[rows, None]) <= _MAX_MISFIT:
            return _divide_units(values, is_signed, functools.partial(_scale_samples, inverse, units))
    if np.median(np.isfinite(probe).sum(1)) < _MIN_VALUES_PER_UNIT or len(genes) < 2 * MIN_GENES:
        return None
    solvers = (_fit_units, _estimate_row_units), (_fit_units_from_shallow_samples, _search_row_units)
    for (fit_units, fit_row_units), inverse in itertools.product(solvers, _INVERSES):
        sample_units, gene_units = fit_units(inverse(probe))
        if _measure_misfit(inverse(probe) / sample_units[:, None] / gene_units) <= _MAX_MISFIT:
            units = _extend_units(values[:, genes], inverse, gene_units, fit_row_units)
            return _divide_units(
                values, is_signed, functools.partial(_scale_genes, inverse, np.positive, units)
            )

    # Logarithms that were scaled per gene: the scale of the logarithm is a continuous parameter.
    sample_units, gene_units = _fit_units(probe)
    steepness = _fit_steepness(probe / gene_units, sample_units)
    if steepness is None:
        return None
    units = _extend_units(values[:, genes], np.positive, gene_units, _estimate_row_units)
    propose_counts = functools.partial(_scale_genes, np.positive, lambda x: np.expm1(steepness * x), units)
    recovered = _divide_units(values, is_signed, propose_counts, is_linear=False)
    return recovered if recovered.is_count.mean() > 0.8 else None


def _is_capped(columns: np.ndarray) -> np.ndarray:
    """Mark each column's maximum if it is tied, since a value that was clipped is not on the lattice."""
    is_top = columns == np.fmax.reduce(columns, axis=0, initial=0)
    return is_top & (is_top.sum(0) > 1)


def _propose_sample_units(
    values: sparse.csc_array, is_signed: np.ndarray, totals: np.ndarray | None
) -> Iterator[tuple[Transform, np.ndarray]]:
    """Yield inverses, each with the value that a single count has in each sample."""
    smallest = np.full(values.shape[0], np.inf, np.result_type(values.dtype, np.float32))
    unsigned = values[:, ~is_signed] if is_signed.any() else values
    np.fmin.at(smallest, unsigned.indices, unsigned.data)
    is_found = np.isfinite(smallest)
    for inverse in _INVERSES:
        units = inverse(smallest.astype(float))
        common = np.quantile(units[is_found], 0.1, method="lower")
        if (units == common).mean() > 0.5:
            yield inverse, np.full_like(units, common)
        if totals is not None:  # A sample's smallest count can exceed 1 in a small panel.
            products = units * np.maximum(totals, 1)
            multiples = products / np.quantile(products[is_found], 0.1, method="lower")
            yield inverse, units / np.maximum(multiples.round(), 1)
        yield inverse, units


def _fit_units(probe: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit the single counts, the lowest values of sparse genes, as a product, by a robust polish."""
    gene_units = compute_row_quantiles(probe.T, 0.3)
    for probability in np.linspace(0.35, 0.15, 8):
        sample_units = compute_row_quantiles(probe / gene_units, probability)
        gene_units = compute_row_quantiles(probe.T / sample_units, probability)
    # Quantiles can stall with an offset between cell types, which least squares on the single counts removes.
    residuals = np.log(probe / sample_units[:, None] / gene_units)
    samples, genes = np.nonzero(abs(residuals) < 0.2)
    residuals = residuals[samples, genes]
    for window in np.geomspace(0.1, 0.04, 20):
        for indices, units in ((samples, sample_units), (genes, gene_units)):
            is_single = abs(residuals) < window
            sums, counts = (
                np.bincount(indices, each, len(units)) for each in (residuals * is_single, is_single)
            )
            shifts = sums / np.maximum(counts, 1)
            units *= np.exp(shifts)
            residuals -= shifts[indices]
    return _estimate_row_units(probe / gene_units), gene_units


def _fit_units_from_shallow_samples(probe: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit the units if deep samples or abundant genes have too few counts of 1 for ``_fit_units``.

    The initial fit uses the samples and the genes with the lowest detection counts.
    """
    is_detected = np.isfinite(probe)
    is_shallow = is_detected.sum(1) <= np.median(is_detected.sum(1))
    detection_counts = is_detected[is_shallow].sum(0)
    is_sparse = detection_counts <= np.quantile(detection_counts, 0.6)
    gene_units = np.full(probe.shape[1], np.nan)
    gene_units[is_sparse] = _fit_units(probe[is_shallow][:, is_sparse])[1]
    for _ in range(3):
        gene_units = _search_row_units(probe.T / _search_row_units(probe / gene_units))
    return _search_row_units(probe / gene_units), gene_units


def _estimate_row_units(ratios: np.ndarray) -> np.ndarray:
    """Return each row's value for a count of 1, assuming that over 10% of its counts are 1."""
    return compute_row_quantiles(ratios, 0.1)


def _search_row_units(ratios: np.ndarray) -> np.ndarray:
    """Return the low quantile of each row whose multiples fit the row best; the largest, if several fit."""
    candidates = np.stack([compute_row_quantiles(ratios, each) for each in (0.3, 0.1, 0.03, 0)])
    misfit_shares = []
    for units in candidates:
        multiples = ratios / units[:, None]
        is_checked = multiples < 2 * _MAX_CHECKED_COUNT
        misfit_shares.append((_is_misfit(multiples) & is_checked).sum(1) / np.maximum(is_checked.sum(1), 1))
    return candidates[np.maximum(misfit_shares, 0.1).argmin(0), np.arange(len(ratios))]


def _extend_units(
    values: sparse.csc_array, inverse: Transform, gene_units: np.ndarray, fit_row_units: Transform
) -> np.ndarray:
    """Return the unit of every sample, from the genes whose units were fitted."""
    caps = np.full(values.shape[1], np.nan)
    for gene in range(len(caps)):
        data = get_nonzeros(values, gene)
        caps[gene] = np.fmax.reduce(data[_is_capped(data)], initial=0)
    by_sample = values.tocsr()

    def fit_chunk(samples: slice) -> np.ndarray:
        chunk = by_sample[samples].toarray().astype(float)
        ratios = np.where((chunk == 0) | (chunk == caps), np.nan, inverse(chunk) / gene_units)
        return fit_row_units(ratios)

    units = np.concatenate(map_columns(fit_chunk, *values.shape[::-1]))
    return np.where(np.isfinite(units), units, np.nanmax(units))


def _fit_steepness(values: np.ndarray, units: np.ndarray) -> float | None:
    """Return ``k`` such that ``expm1(k * value) / expm1(k * unit)`` is an integer, or None."""
    rows, columns = np.nonzero(values > 1.02 * units[:, None])
    if not len(rows):
        return None
    selected = select_evenly(np.arange(len(rows)), 2000)
    values, units = values[rows, columns][selected], units[rows][selected]

    def compute_multiples(steepness: np.ndarray) -> np.ndarray:
        return np.expm1(np.multiply.outer(steepness, values)) / np.expm1(np.multiply.outer(steepness, units))

    # The lowest values above the unit are mostly counts of 2.
    grid = np.geomspace(0.02, 16, 300) / np.median(units)
    best = grid[(abs(compute_multiples(grid) - 2) < 0.05).sum(1).argmax()]
    is_double = abs(compute_multiples(best) - 2) < 0.3
    if not is_double.any():
        return None
    grid = best * np.linspace(0.9, 1.1, 401)
    best = grid[abs(compute_multiples(grid)[:, is_double] - 2).clip(max=0.1).sum(1).argmin()]
    return float(best) if _measure_misfit(compute_multiples(best)) <= 3 * _MAX_MISFIT else None


def _measure_misfit(multiples: np.ndarray) -> float:
    """Return the share of the small multiples, other than 1, that are not near an integer.

    It is 1 unless many are near 2, since the grid of rounded logarithms also has integer ratios.
    """
    others = multiples[abs(multiples - 1) > _LATTICE_TOLERANCE]
    if np.count_nonzero(abs(others - 2) <= _LATTICE_TOLERANCE) < max(10, len(others) / 8):
        return 1.0
    return _compute_misfit_share(others[others < _MAX_CHECKED_COUNT])


def _scale_samples(
    inverse: Transform, units: np.ndarray, data: np.ndarray, samples: np.ndarray
) -> list[np.ndarray]:
    return [inverse(data) / units[samples]]


def _scale_genes(
    inner: Transform, outer: Transform, units: np.ndarray, data: np.ndarray, samples: np.ndarray
) -> list[np.ndarray]:
    """Propose ``outer(inner(data) / gene_unit) / outer(sample_unit)`` for a few values of the gene's unit."""
    ratios = inner(data) / units[samples]
    ratios = np.sort(ratios[np.isfinite(ratios) & ~_is_capped(data)])
    if not len(ratios):
        return [np.sign(data)]
    gene_units = ratios[(np.array([0, 0.02, 0.1, 0.3]) * len(ratios)).astype(int)]
    return [outer(inner(data) / unit) / outer(units[samples]) for unit in gene_units]


def _divide_units(
    values: sparse.csc_array,
    is_signed: np.ndarray,
    propose_counts: Callable[[np.ndarray, np.ndarray], list[np.ndarray]],
    *,
    is_linear: bool = True,
) -> RestoredValues:
    """Replace each gene by the proposal that fits the lattice best, rounded.

    If none fits, the gene has no single count. With ``is_linear`` every proposal is still proportional to
    its counts, and one is kept without rounding. Otherwise the gene is unchanged.
    """
    data, is_count = values.data.astype(np.float32), ~is_signed
    for gene in np.flatnonzero(is_count):
        stored = slice(values.indptr[gene], values.indptr[gene + 1])
        column = values.data[stored].astype(float)
        proposals = propose_counts(column, values.indices[stored])
        counts, is_on_lattice = proposals[0], True
        if len(proposals) > 1:
            is_exact = ~_is_capped(column)
            misfits = [
                _compute_misfit_share(each[is_exact & (each < 2 * _MAX_CHECKED_COUNT)]) for each in proposals
            ]
            counts, is_on_lattice = proposals[int(np.argmin(misfits))], min(misfits) <= 0.3
        is_count[gene] = (is_on_lattice or is_linear) and not (counts > 1e15).any()
        if is_count[gene]:
            data[stored] = np.maximum(counts.round(), 1) if is_on_lattice else counts
    recovered = sparse.csc_array((data, values.indices, values.indptr), values.shape)
    return RestoredValues(recovered, "counts_recovered", is_count)


def _is_misfit(multiples: np.ndarray) -> np.ndarray:
    return abs(multiples - np.maximum(multiples.round(), 1)) > _LATTICE_TOLERANCE


def _compute_misfit_share(multiples: np.ndarray) -> float:
    return np.count_nonzero(_is_misfit(multiples)) / max(len(multiples), 1)
