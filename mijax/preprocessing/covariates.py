"""Match covariates to the samples of a matrix, and classify each as categorical or numeric."""

from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from mijax.core.alignment import align_rows
from mijax.core.errors import InputError, format_names
from mijax.core.labels import convert_to_pandas, encode_labels
from mijax.core.matrix import Matrix

type CovariateKind = Literal["categorical", "numeric", "constant"]

MAX_CATEGORIES = 2000
#: A numeric covariate with at most this many values is categorical, and can have a table for each.
MAX_CODED_LEVELS = 6
_MAX_REPEATED_VALUES = 400
_MAX_INDICATORS = 200


class Covariates(NamedTuple):
    """The terms that each gene is regressed on.

    Attributes
    ----------
    categories
        For each sample, the code of its combination of the crossed categorical covariates.
    batches
        The same without the numeric covariates that count as categorical only because their values repeat.
    measures
        The numeric covariates, which get splines.
    indicators
        The levels of the categorical covariates that could not be crossed, which get additive effects.
    kinds
        How each covariate was read, by name.
    """

    categories: np.ndarray
    batches: np.ndarray
    measures: tuple[np.ndarray, ...]
    indicators: tuple[np.ndarray, ...]
    kinds: dict[str, CovariateKind]

    def with_measures(self, *measures: np.ndarray) -> "Covariates":
        """Return a copy with further numeric covariates."""
        return self._replace(measures=(*self.measures, *measures))


def select_sample_table(source: Any, matrix: Matrix, option: str) -> pd.DataFrame:
    """Return one row per sample, in the matrix's order, from annotation names, a table or an array."""
    source = [source] if isinstance(source, str) else convert_to_pandas(source)
    if isinstance(source, pd.Series):
        source = source.to_frame(option if source.name is None else source.name)
    if isinstance(source, pd.DataFrame):
        return align_rows(source, matrix.samples, option)
    if isinstance(source, dict):
        columns = [select_sample_table(values, matrix, option).iloc[:, 0] for values in source.values()]
        return pd.DataFrame({name: column.array for name, column in zip(source, columns, strict=True)})
    if _is_name_list(source, matrix):
        return _select_annotations(list(source), matrix, option)
    return _convert_array(source, len(matrix.samples), option)


def encode_complete_column(column: pd.Series, samples: pd.Index, option: str) -> tuple[np.ndarray, bool]:
    """Return a column as float64, and whether it holds category codes. Text is always categorical."""
    column = column.infer_objects()
    if column.dtype.kind in "mMc":
        raise InputError(
            f"In {option}, {column.name!r} has dtype {column.dtype}. Convert it to real numbers or to text."
        )
    is_categorical = column.dtype.kind not in "iuf"
    if is_categorical:
        values = encode_labels(column, f"{option} {column.name!r}", allow_fractions=True).to_float()
    else:
        values = column.to_numpy(float, na_value=np.nan)
    is_missing = ~np.isfinite(values)
    if is_missing.any():
        raise InputError(
            f"In {option}, {column.name!r} is missing or infinite for samples "
            f"{format_names(samples[is_missing])}. Impute it, give those samples their own category, or "
            "remove them from the data."
        )
    return values, is_categorical


def encode_covariates(table: pd.DataFrame, samples: pd.Index) -> Covariates:
    """Classify the columns of ``table``, and cross the categorical ones as far as the samples allow."""
    sample_count = len(samples)
    kinds: dict[str, CovariateKind] = {}
    factors, numeric = [], []
    for name, column in table.items():
        values, is_categorical = encode_complete_column(column, samples, "covariates")
        levels, codes = np.unique(values, return_inverse=True)
        if is_categorical and len(levels) > MAX_CATEGORIES:
            raise InputError(
                f"The covariate {name!r} has {len(levels):,} categories; the limit is {MAX_CATEGORIES:,}. "
                "Merge some, or remove the covariate if it identifies the samples."
            )
        kinds[str(name)] = "categorical" if len(levels) > 1 else "constant"
        if is_categorical or len(levels) <= min(MAX_CODED_LEVELS, sample_count / 2):
            factors.append(codes)
        elif len(levels) > 1:
            numeric.append((str(name), values, codes))

    batches, indicators = _cross_factors(factors, sample_count)
    categories, measures = batches, []
    for name, values, codes in numeric:
        # Repeated numbers can be batch or patient codes, and categories are a valid model in either case.
        crossed = cross_codes(categories, codes)
        is_replicated = np.bincount(crossed).min() > 1 and crossed.max() < MAX_CATEGORIES
        if is_replicated or crossed.max() < max(
            min(sample_count / 4, _MAX_REPEATED_VALUES), categories.max() + 1
        ):
            categories = crossed
        else:
            measures.append(values)
            kinds[name] = "numeric"
    return Covariates(categories, batches, tuple(measures), tuple(indicators), kinds)


def cross_codes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a code for each combination of two codes that occurs."""
    return np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]


def _cross_factors(factors: list[np.ndarray], sample_count: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Cross the factors, most levels first. One that would leave under 4 samples a cell becomes additive."""
    categories = np.zeros(sample_count, int)
    indicators: list[np.ndarray] = []
    for codes in sorted(factors, key=np.max, reverse=True):
        crossed = cross_codes(categories, codes)
        limit = max(min(sample_count / 4, MAX_CATEGORIES), MAX_CODED_LEVELS)
        if crossed.max() < max(limit, categories.max() + 1) or not categories.any():
            categories = crossed
        elif len(indicators) + codes.max() < _MAX_INDICATORS:
            indicators += [(codes == level).astype(float) for level in range(codes.max() + 1)]
        else:
            raise InputError(
                f"The categorical covariates have {crossed.max() + 1:,} combinations, too many for "
                f"{sample_count:,} samples. Merge some categories, or remove a covariate."
            )
    return categories, indicators


def _is_name_list(source: Any, matrix: Matrix) -> bool:
    if not isinstance(source, list | tuple | pd.Index) or not all(isinstance(item, str) for item in source):
        return False
    return len(source) != len(matrix.samples) or set(source) <= set(matrix.annotations.columns)


def _select_annotations(names: list[str], matrix: Matrix, option: str) -> pd.DataFrame:
    available = matrix.annotations.columns
    unknown = [name for name in names if name not in available]
    if unknown:
        raise InputError(
            f"{option} names {format_names(unknown)}, but the data's sample annotations are: "
            f"{format_names(available, 20) or 'none'}. Name one of those, or pass one value for each of the "
            f"{len(matrix.samples):,} samples."
        )
    return matrix.annotations[names]


def _convert_array(source: Any, sample_count: int, option: str) -> pd.DataFrame:
    if not isinstance(source, pd.api.extensions.ExtensionArray):
        # The object dtype keeps the numbers of a list of mixed rows from becoming text.
        source = np.asarray(source, None if hasattr(source, "dtype") else object)
    if source.ndim not in (1, 2) or len(source) != sample_count:
        raise InputError(
            f"{option} must have one row for each of the {sample_count:,} samples, not shape {source.shape}."
        )
    table = pd.DataFrame(source).infer_objects()
    return table.set_axis([f"column {index + 1}" for index in range(table.shape[1])], axis=1)
