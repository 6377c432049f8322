"""Predefined simulations: the study of Zhang (2019), sample-size planning and a planted gene network."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jax.typing import ArrayLike
from scipy import special

from mijax.core.errors import InputError, check_fraction, check_integer
from mijax.core.keys import Seed, as_generator, as_seed
from mijax.estimators.definitions import ESTIMATORS
from mijax.estimators.shannon import compute_expected_counts, compute_mi, count_occupied_dof
from mijax.inference.results import TabularResult
from mijax.random.samplers import MAX_TRIALS, validate_probabilities
from mijax.simulation.engine import SampleSizes, label_methods, validate_sizes
from mijax.simulation.models import Distributions
from mijax.simulation.rejections import CALIBRATED_TESTS, Test
from mijax.simulation.sweeps import THESIS_TESTS, sweep

__all__ = [
    "PlantedNetwork",
    "SampleSizePlan",
    "plan_sample_size",
    "planted_network",
    "thesis_distributions",
    "thesis_study",
]

THESIS_SIZES = range(100, 15_001, 100)

_INITIAL_SEARCH_FACTOR = 1.1
_PLANTED_RELATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "linear": lambda x: x,
    "saturating": lambda x: -np.tanh(2 * x),
    "U-shaped": np.abs,
    "periodic": lambda x: np.cos(2.5 * x),
}
_PLANTED_NOISE = 0.5


def thesis_distributions() -> dict[str, np.ndarray]:
    """Return the two 10 × 15 distributions of the simulation study of Zhang (2019).

    Returns
    -------
    dict
        ``"size"`` is independent; ``"power"`` has probabilities that decrease linearly over the cells.

    References
    ----------
    Zhang, J. (2019). *Non-parametric estimation of information-theoretic quantities in entropic
    perspective*. Doctoral thesis, University of North Carolina at Charlotte. Section 4.1.

    Examples
    --------
    >>> {name: joint.shape for name, joint in thesis_distributions().items()}
    {'size': (10, 15), 'power': (10, 15)}
    """
    return {
        "size": np.outer(np.full(10, 1 / 10), np.arange(15, 0, -1) / 120),
        "power": np.arange(150, 0, -1).reshape(10, 15) / 11_325,
    }


def thesis_study(
    probabilities: Distributions | None = None,
    sample_sizes: SampleSizes = THESIS_SIZES,
    *,
    replicates: int = 50_000,
    tests: Test | Iterable[Test] | Mapping[str, Test] | None = None,
    calibrated_sizes: int | None = None,
    calibrated_replicates: int | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Run the simulation study of Zhang (2019), or the same design on other distributions.

    Parameters
    ----------
    probabilities
        As in :func:`sweep`; by default :func:`thesis_distributions`.
    sample_sizes, replicates
        As in :func:`sweep`; by default the thesis's 150 sizes and 50,000 replicates.
    tests
        As in :func:`sweep`; by default the thesis's five tests and ``"calibrated"``.
    calibrated_sizes, calibrated_replicates
        Optional limits for the calibrated tests, which are the slowest: the number of sizes, chosen evenly
        on a log scale, and the number of replicates.
    **options
        Further arguments of :func:`sweep`.

    Returns
    -------
    pandas.DataFrame
        The result of :func:`sweep`.

    References
    ----------
    Zhang, J. (2019). *Non-parametric estimation of information-theoretic quantities in entropic
    perspective*. Doctoral thesis, University of North Carolina at Charlotte. Chapter 4.

    Examples
    --------
    >>> rates = thesis_study(sample_sizes=[100], replicates=1000, tests=["zhang"])
    >>> rates.distribution.tolist(), rates.rejection_rate.round(2).tolist()
    (['size', 'power'], [1.0, 1.0])
    """
    distributions = thesis_distributions() if probabilities is None else probabilities
    sizes = validate_sizes(sample_sizes)
    named = label_methods("tests", (*THESIS_TESTS, "calibrated") if tests is None else tests)
    if calibrated_sizes is None and calibrated_replicates is None:
        return sweep(distributions, sizes, tests=named, replicates=replicates, **options)

    size_limit = len(sizes) if calibrated_sizes is None else calibrated_sizes
    replicate_limit = replicates if calibrated_replicates is None else calibrated_replicates
    check_integer("replicates", replicates)
    check_integer("calibrated_sizes", size_limit)
    check_integer("calibrated_replicates", replicate_limit)
    calibrated = {label: test for label, test in named.items() if test in list(CALIBRATED_TESTS)}
    others = {label: test for label, test in named.items() if label not in calibrated}
    runs = [
        (others, sizes, replicates),
        (calibrated, _select_log_spaced(sizes, size_limit), min(replicates, replicate_limit)),
    ]
    frames = [
        sweep(distributions, n, tests=group, replicates=count, **options) for group, n, count in runs if group
    ]
    return pd.concat(frames, ignore_index=True)


def _select_log_spaced(sizes: Sequence[int], count: int) -> list[int]:
    """Select up to ``count`` of the ascending sizes, as evenly spaced on a log scale as they allow."""
    remaining, selected = list(sizes), []
    for target in np.geomspace(sizes[0], sizes[-1], min(count, len(sizes))):
        selected.append(remaining.pop(np.abs(np.log(np.divide(remaining, target))).argmin()))
    return selected


class _SampleSizePlanFields(NamedTuple):
    n: int
    power: float
    standard_error: float
    size: float
    asymptotic_n: int


class SampleSizePlan(TabularResult, _SampleSizePlanFields):
    """A planned sample size, with its validation on independently simulated tables.

    Parameters
    ----------
    n
        The sample size.
    power, standard_error
        The rejection rate at ``n``, and its Monte Carlo standard error.
    size
        The rejection rate at ``n`` for independent variables with the same margins.
    asymptotic_n
        The sample size by the noncentral chi-square approximation.

    Examples
    --------
    >>> SampleSizePlan(200, 0.81, 0.009, 0.048, 195).to_frame()
         n  power  standard_error   size  asymptotic_n
    0  200   0.81           0.009  0.048           195
    """

    __repr__ = _SampleSizePlanFields.__repr__  # It shows the sample sizes with all their digits.


def plan_sample_size(
    probabilities: ArrayLike,
    *,
    power: float = 0.8,
    alpha: float = 0.05,
    test: Test = "calibrated",
    replicates: int = 2000,
    seed: Seed = 0,
    progress: bool | None = None,
) -> SampleSizePlan:
    """Find the sample size at which a test of independence has a given power.

    The search starts where a chi-square with noncentrality ``2 n MI`` has that power, and bisects the
    simulated power until the relative error of ``n`` is about ``1 / sqrt(replicates)``.

    Parameters
    ----------
    probabilities
        The joint distribution to detect, of shape ``(rows, columns)``.
    power
        The required probability of rejecting independence, above ``alpha``.
    alpha
        The significance level.
    test
        One test, as in :func:`sweep`. An uncalibrated test can attain the power by rejecting too often
        under independence, which the result's ``size`` shows.
    replicates, seed, progress
        As in :func:`sweep`.

    Returns
    -------
    SampleSizePlan
        The sample size, with the power and size measured at it.

    Examples
    --------
    >>> plan = plan_sample_size([[0.3, 0.2], [0.2, 0.3]], test="g")
    >>> plan.asymptotic_n, 180 < plan.n < 210
    (195, True)
    """
    joint = validate_probabilities(probabilities, axes=2)
    if joint.ndim != 2:
        raise InputError(
            f"probabilities must be one distribution of shape (rows, columns), not {joint.shape}."
        )
    check_fraction("alpha", alpha)
    check_fraction("power", power)
    check_integer("replicates", replicates, 100)
    if power <= alpha:
        raise InputError(f"power ({power}) must be above alpha ({alpha}).")
    search_seed = as_seed(seed)

    def simulate_rates(distributions: list[np.ndarray], n: int, seed: int) -> np.ndarray:
        rates = sweep(
            distributions, n, replicates=replicates, tests=[test], alpha=alpha, seed=seed, progress=progress
        )
        return rates[["rejection_rate", "standard_error"]].to_numpy()

    asymptotic_n = _compute_asymptotic_size(joint, power, alpha)
    n = _find_min_size(
        lambda n: simulate_rates([joint], n, search_seed)[0, 0] >= power, asymptotic_n, 1 + replicates**-0.5
    )
    validation = simulate_rates([joint, compute_expected_counts(joint)], n, search_seed ^ 1)
    (measured_power, error), (size, _) = validation.tolist()
    return SampleSizePlan(n, measured_power, error, size, asymptotic_n)


def _compute_asymptotic_size(joint: np.ndarray, power: float, alpha: float) -> int:
    mi, dof = compute_mi(joint, ESTIMATORS["plugin"]), count_occupied_dof(joint)
    noncentrality = special.chndtrinc(special.chdtri(dof, alpha), dof, 1 - power)
    if not 2 * mi * MAX_TRIALS > noncentrality:
        raise InputError(
            f"probabilities is independent, or so nearly (MI = {mi:.2g}) that {MAX_TRIALS:,} samples would "
            "not detect it. Pass the dependent distribution that the study should detect."
        )
    return math.ceil(noncentrality / (2 * mi))


def _find_min_size(is_sufficient: Callable[[int], bool], start: int, max_ratio: float) -> int:
    """Bracket the smallest sufficient size by exponential search from ``start``, then bisect."""
    low, high = 0, math.inf
    n, factor = start, _INITIAL_SEARCH_FACTOR
    while high > max(low + 1, low * max_ratio):
        low, high = (low, n) if is_sufficient(n) else (n, high)
        if low == MAX_TRIALS:
            raise InputError(
                f"The test does not attain that power up to n = {MAX_TRIALS:,}. Use another test."
            )
        if high == math.inf:
            n = min(math.ceil(n * factor), MAX_TRIALS)
        elif low == 0:
            n = max(math.floor(n / factor), 1)
        else:
            n = math.ceil(math.sqrt(low * high) - 0.5)
        factor *= factor
    return int(high)


class PlantedNetwork(NamedTuple):
    """Generated expression data, with the network that generated it.

    Parameters
    ----------
    data
        Samples × genes.
    edges
        Columns ``source target relation``.

    Examples
    --------
    >>> planted_network(genes=100)
    PlantedNetwork(200 samples, 100 genes, 8 edges)
    """

    data: pd.DataFrame
    edges: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """Return a copy of ``edges``."""
        return self.edges.copy()

    def __repr__(self) -> str:
        sample_count, gene_count = self.data.shape
        return f"PlantedNetwork({sample_count:,} samples, {gene_count:,} genes, {len(self.edges):,} edges)"


def planted_network(genes: int = 2000, samples: int = 200, *, seed: Seed = 0) -> PlantedNetwork:
    """Generate log-scale expression in which every 50th gene regulates four others.

    The four responses are linear, saturating, U-shaped and periodic, with normal noise of half the signal's
    standard deviation. The last two have almost no correlation with their regulator. Targets of one
    regulator are associated through it; all other genes are independent.

    Parameters
    ----------
    genes, samples
        The numbers of genes and samples.
    seed
        An integer, a JAX key or a NumPy generator.

    Returns
    -------
    PlantedNetwork
        The data and the true edges.

    Examples
    --------
    >>> planted = planted_network(genes=100)
    >>> planted.data.shape, len(planted.edges)
    ((200, 100), 8)
    """
    check_integer("genes", genes, 1 + len(_PLANTED_RELATIONS))
    check_integer("samples", samples, 2)
    values = as_generator(seed).normal(size=(genes, samples))
    names = np.array([f"G{index:04d}" for index in range(genes)], object)
    regulators = np.arange(0, genes - len(_PLANTED_RELATIONS), 50)
    names[regulators] = [f"TF{index:02d}" for index in range(len(regulators))]
    edges = []
    for offset, (relation, compute_response) in enumerate(_PLANTED_RELATIONS.items(), start=1):
        signal, targets = compute_response(values[regulators]), regulators + offset
        values[targets] = signal / signal.std(1, keepdims=True) + _PLANTED_NOISE * values[targets]
        edges.append(
            pd.DataFrame({"source": names[regulators], "target": names[targets], "relation": relation})
        )
    data = pd.DataFrame(8 + values.T, [f"S{index:03d}" for index in range(samples)], names)
    return PlantedNetwork(data, pd.concat(edges, ignore_index=True))
