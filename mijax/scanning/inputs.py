"""From a user's data and options to everything that testing its pairs needs."""

import logging
import os
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from mijax.core.alignment import match_samples
from mijax.core.errors import InputError, check_integer, format_names
from mijax.core.matrix import Matrix
from mijax.engine.checkpoint import compute_fingerprint
from mijax.engine.grid import PairSet, order_genes
from mijax.engine.search import PairProblem
from mijax.estimators.definitions import Estimator, resolve_estimator
from mijax.io.matrix import as_matrix
from mijax.pair_tests.base import PairData, PairTest
from mijax.pair_tests.registry import TestName, resolve_test
from mijax.preprocessing.adjustment import Adjustment, PreprocessedMatrix, preprocess_matrix
from mijax.preprocessing.binned import MAX_BINS, BinnedMatrix, Values, bin_genes
from mijax.tables.binning import default_bins

MAX_GENES = 1 << 20
MAX_SAMPLES = 1 << 24
# A gene must leave its most frequent bin in one sample in 50, or in 10 samples if that is fewer.
_MIN_MINORITY_COUNT, _SAMPLES_PER_MINORITY = 10, 50
# Up to this many pairs, and pairs × samples, NumPy scores the candidates sooner than XLA compiles.
_MAX_SMALL_PAIRS, _MAX_SMALL_VALUES = 1 << 17, 1 << 25

logger = logging.getLogger(__name__)


class NoPairsError(InputError):
    """The input is valid, but no pair remains after the exclusion of untestable variables."""


class InputSummary(TypedDict):
    """What was tested, and how."""

    genes: int
    samples: int
    genes_left_out: int
    genes_with_missing_values: int
    regulators: int | None
    pairs_tested: int
    bins: int
    estimator: str
    test: str
    adjustment: Adjustment
    notes: list[str]


@dataclass(frozen=True, eq=False)
class ScanInputs:
    """A scan's data, bound to its test."""

    preprocessed: PreprocessedMatrix
    data: PairData
    problem: PairProblem
    summary: InputSummary

    @property
    def matrix(self) -> Matrix:
        return self.preprocessed.matrix

    @property
    def values(self) -> Values:
        """What was binned: the matrix's values, or their adjusted form."""
        return self.preprocessed.values

    @property
    def strata(self) -> np.ndarray | None:
        return self.preprocessed.strata

    def compute_fingerprint(self, **settings: object) -> str:
        """Return a digest of everything that the pairs' scores depend on, and of further settings."""
        pairs, adjustment = self.problem.pairs, self.data.adjustment
        settings |= {
            "pairs": [pairs.gene_count, pairs.source_count, pairs.first_target],
            "bins": self.summary["bins"],
            "corrections": sample_corrections(self.data.estimator),
            "test": self.summary["test"],
            "adjustment": adjustment and adjustment.fingerprint.hex(),
        }
        return compute_fingerprint(settings, self.data.is_ordered, *self.get_identifying_arrays())

    def get_identifying_arrays(self) -> list[np.ndarray]:
        """Return the arrays that checkpoints of every format hash."""
        values = self.matrix.values
        arrays = [values] if isinstance(values, np.ndarray) else [values.data, values.indices, values.indptr]
        return [self.problem.genes, self.problem.binned.margins, *arrays]


def sample_corrections(estimator: Estimator) -> list[float]:
    """Return a few values that identify an estimator."""
    return estimator.correction(np.arange(9.0)).round(9).tolist()


def prepare_scan_inputs(
    data: Any,
    *,
    test: TestName | PairTest = "adaptive",
    bins: int | None = None,
    estimator: str | Estimator = "zhang",
    regulators: Any = None,
    against: Any = None,
    covariates: Any = None,
    depth: Any = "auto",
    hidden_factors: int = 0,
    top_variable: int | None = None,
    layer: str | None = None,
) -> ScanInputs:
    """Validate the input, bin it, exclude the genes that cannot be tested, and build the scorer."""
    pair_test, resolved_estimator = resolve_test(test), resolve_estimator(estimator)
    first, second = as_matrix(data, layer=layer), None
    if against is not None:
        first, second = match_samples(first, as_matrix(against))
    if top_variable is not None:
        check_integer("top_variable", top_variable, 1)
    for matrix in filter(None, (first, second)):
        choose_bin_count(matrix, bins)
    is_source, notes = find_regulators(regulators, first)

    preprocessed = preprocess_matrix(
        first, second, covariates=covariates, depth=depth, hidden_factors=hidden_factors, bins=bins
    )
    matrix = preprocessed.matrix
    bins = choose_bin_count(matrix, bins)
    binned = bin_genes(preprocessed.values, bins, matrix.categorical)
    is_depth_measure = preprocessed.is_depth_measure
    is_selected = is_testable = find_testable_genes(binned) & ~is_depth_measure
    depth_notes = _describe_depth_measures(matrix.variables[is_depth_measure])
    if second is not None and not is_testable[len(is_source) :].any():
        is_other = ~is_depth_measure[len(is_source) :]
        raise _make_no_targets_error(second.variables[is_other], preprocessed.is_adjusted, depth_notes)
    notes += depth_notes
    if top_variable is not None:
        is_regulator = is_source & (regulators is not None)
        is_selected = _select_variable_genes(preprocessed, is_testable, is_regulator, top_variable)
        notes.append(f"Kept {is_selected.sum():,} variables by top_variable={top_variable}.")
    genes, pairs = _arrange_genes(binned, is_selected, is_source)
    binned = binned.take_genes(genes)
    summary = InputSummary(
        genes=len(is_testable),
        samples=binned.sample_count,
        genes_left_out=int((~is_selected).sum()),
        genes_with_missing_values=int((~binned.is_complete).sum()),
        regulators=None if regulators is None else pairs.source_count,
        pairs_tested=pairs.count,
        bins=bins,
        estimator=estimator if isinstance(estimator, str) else "custom",
        test=pair_test.name,
        adjustment=preprocessed.summary,
        notes=[
            *matrix.notes,
            *notes,
            *_describe_excluded(matrix.variables[~(is_testable | is_depth_measure)]),
        ],
    )
    _log_summary(summary)

    is_ordered = ~matrix.categorical[genes] | ((binned.margins > 0).sum(1) <= 2)
    is_small = pairs.count <= min(_MAX_SMALL_PAIRS, _MAX_SMALL_VALUES // binned.sample_count)
    adjustment = preprocessed if preprocessed.is_adjusted else None
    pair_data = PairData(matrix.values, genes, is_ordered, binned, resolved_estimator, adjustment, is_small)
    problem = PairProblem(pair_test.build_scorer(pair_data), binned, pairs, genes)
    return ScanInputs(preprocessed, pair_data, problem, summary)


def choose_bin_count(matrix: Matrix, bins: int | None) -> int:
    """Return the number of bins, after checking the matrix's size and categories."""
    sample_count, gene_count = matrix.values.shape
    if sample_count < 2:
        raise InputError(
            f"Found {sample_count} sample of {gene_count:,} genes; association needs several samples."
        )
    if gene_count > MAX_GENES or sample_count > MAX_SAMPLES:
        raise InputError(
            f"Found {gene_count:,} genes and {sample_count:,} samples; the limits are {MAX_GENES:,} and "
            f"{MAX_SAMPLES:,}. Check the orientation, or split the data."
        )
    codes = matrix.values[:, matrix.categorical]
    oversized = matrix.variables[matrix.categorical][(codes >= MAX_BINS).sum(0) > 0]
    if len(oversized):
        raise InputError(
            f"A categorical variable may have {MAX_BINS} categories, and these have more: "
            f"{format_names(oversized)}. Merge rare categories, or drop columns of identifiers; "
            "--against-columns selects the columns of an --against file."
        )
    if bins is None:
        return default_bins(sample_count)
    check_integer("bins", bins, 2, MAX_BINS)
    return int(bins)


def find_testable_genes(binned: BinnedMatrix) -> np.ndarray:
    """Mark the genes that vary enough. Others can hardly be significant, yet add to the number of tests."""
    observed_counts = binned.margins.sum(1)
    required_counts = np.clip(-(-observed_counts // _SAMPLES_PER_MINORITY), 1, _MIN_MINORITY_COUNT)
    return observed_counts - binned.margins.max(1) >= required_counts


def _select_variable_genes(
    preprocessed: PreprocessedMatrix, is_testable: np.ndarray, is_required: np.ndarray, count: int
) -> np.ndarray:
    """Keep the ``count`` most variable numeric genes of the first matrix, and all its other variables."""
    first_count, is_selected = len(is_required), is_testable.copy()
    genes = np.flatnonzero((is_testable & ~preprocessed.matrix.categorical)[:first_count])
    others = genes[np.argsort(-preprocessed.compute_variability()[genes], kind="stable")[count:]]
    is_selected[others] = is_required[others]
    return is_selected


def _arrange_genes(
    binned: BinnedMatrix, is_testable: np.ndarray, is_source: np.ndarray
) -> tuple[np.ndarray, PairSet]:
    """Order the sources before the other genes. With a second matrix, only its variables are targets."""
    first_count = len(is_source)
    has_second = len(is_testable) > first_count
    sources = np.flatnonzero(is_testable[:first_count] & is_source)
    if has_second:
        others = first_count + np.flatnonzero(is_testable[first_count:])
    else:
        others = np.flatnonzero(is_testable & ~is_source)
    pairs = PairSet(len(sources) + len(others), len(sources), len(sources) if has_second else 0)
    if pairs.count == 0:
        raise NoPairsError(
            f"There is no pair to test: {is_testable.sum():,} of {len(is_testable):,} genes vary in enough "
            f"samples, {len(sources):,} of them as sources. "
            "Check the orientation, the values and any regulators."
        )
    return np.concatenate([order_genes(binned, group) for group in (sources, others) if len(group)]), pairs


def _make_no_targets_error(names: pd.Index, is_adjusted: bool, depth_notes: list[str]) -> NoPairsError:
    """Explain why no variable of ``against`` is testable. ``names`` are those that do not measure depth."""
    sentences = ["There is no pair to test, because no variable of against can be tested.", *depth_notes]
    if len(names):
        cause = ", or determined by the covariates" if is_adjusted else ""
        remedy = ", or remove the covariates that determine them" if is_adjusted else ""
        sentences.append(
            f"These are constant or nearly so{cause}: {format_names(names)}. Pass other variables{remedy}."
        )
    return NoPairsError(" ".join(sentences))


def _describe_depth_measures(names: pd.Index) -> list[str]:
    note = (
        "Excluded the variables that measure the sequencing depth being adjusted for: "
        f"{format_names(names)}. Pass depth='none' to test them."
    )
    return [note] if len(names) else []


def _describe_excluded(names: pd.Index) -> list[str]:
    reason = "that are constant or too rarely detected to test"
    return [f"Excluded {len(names):,} genes {reason}: {format_names(names)}."] if len(names) else []


def _log_summary(summary: InputSummary) -> None:
    for message in (*summary["notes"], summary["adjustment"]):
        logger.info("%s", message)
    sources = "" if summary["regulators"] is None else f" of {summary['regulators']:,} regulators"
    logger.info(
        "Testing %s pairs%s, with up to %d bins per gene.",
        f"{summary['pairs_tested']:,}",
        sources,
        summary["bins"],
    )


def find_regulators(regulators: Any, matrix: Matrix) -> tuple[np.ndarray, list[str]]:
    """Return which variables are sources, and a note on the names that the data lacks."""
    variables = matrix.variables
    if regulators is None:
        return np.ones(len(variables), bool), []
    known_names = variables
    if matrix.original_names:
        known_names = variables.append(
            pd.Index([matrix.original_names.get(name, name) for name in variables])
        )
    names = _read_regulator_names(regulators, variables, known_names)
    found = names.isin(known_names)
    among_samples = 0 if isinstance(matrix.samples, pd.RangeIndex) else names.isin(matrix.samples).sum()
    if among_samples > found.sum():
        raise InputError(
            f"The matrix looks transposed: {among_samples:,} of the {len(names):,} regulators are among "
            f"its sample names, and {found.sum():,} among its genes. Transpose it, or for a file change "
            "--genes-in (genes_in= in Python)."
        )
    if not found.any():
        raise InputError(
            f"None of the regulators ({format_names(names) or 'an empty list'}) is in the data, "
            f"whose genes are named like {format_names(variables, 3)}. Use the same kind of name, or "
            "select the file's column of names with --name-column (name_column= in Python)."
        )
    absent = names[~found]
    notes = (
        [f"{len(absent):,} regulators are not in the data: {format_names(absent)}."] if len(absent) else []
    )
    is_source = np.asarray(variables.isin(names))
    if matrix.original_names:  # An original name selects every variable that had it.
        is_source = is_source | known_names[len(variables) :].isin(names)
    return is_source, notes


def _read_regulator_names(regulators: Any, variables: pd.Index, known_names: pd.Index) -> pd.Index:
    if isinstance(regulators, str | int | np.integer) and regulators in known_names:
        return pd.Index([regulators])
    if isinstance(regulators, str | os.PathLike):
        from mijax.io.read import read_names

        regulators = read_names(regulators, known=known_names)
    names = pd.Index(np.asarray(regulators).ravel() if hasattr(regulators, "shape") else list(regulators))
    if names.dtype != bool:
        return names.unique()
    if len(names) != len(variables):
        raise InputError(f"A mask of regulators needs {len(variables):,} entries, not {len(names):,}.")
    return variables[names.to_numpy()]
