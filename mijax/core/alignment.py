"""The rule that matches the samples of two inputs, by label or by position.

1. Inputs are matched by position if their labels are equal, or if one has no labels. Row numbers 0, 1, ...
   count as labels only if the other input's labels are a subset of them, as after a filter or a sort.
2. Otherwise they are matched by label, compared as text. Labels must then be unique.
"""

import dataclasses
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mijax.core.errors import InputError, format_names
from mijax.core.matrix import Matrix


class SampleAlignment(NamedTuple):
    """Row indices of the matched samples in each input, in the order of the reference."""

    reference_indices: np.ndarray
    other_indices: np.ndarray


def align_samples(
    reference: pd.Index | int,
    other: pd.Index | int,
    name: str,
    *,
    reference_name: str = "the data",
    allow_partial: bool = False,
) -> SampleAlignment:
    """Match two sets of sample labels. An integer is the sample count of an input without labels.

    Every reference sample must occur in ``other``, unless ``allow_partial``. The names are used in errors.
    """
    if isinstance(reference, int) or isinstance(other, int) or matches_by_position(reference, other):
        counts = [labels if isinstance(labels, int) else len(labels) for labels in (reference, other)]
        if counts[0] != counts[1]:
            raise InputError(
                f"{name} has {counts[1]:,} samples and {reference_name} has {counts[0]:,}, with no labels "
                "to match. Pass one row per sample, or index both by sample name."
            )
        return SampleAlignment(np.arange(counts[0]), np.arange(counts[0]))
    reference, other = _convert_to_text(reference), _convert_to_text(other)
    for labels, owner in ((reference, reference_name), (other, name)):
        if not labels.is_unique:
            raise InputError(
                f"{name} cannot be matched by sample name, because names repeat in {owner}: "
                f"{format_names(labels[labels.duplicated()].unique())}. Rename or remove the duplicates."
            )
    indices = other.get_indexer(reference)
    is_matched = indices >= 0
    if not is_matched.all():
        unmatched = reference[~is_matched]
        hint = describe_near_misses(unmatched, other.difference(reference), reference_name, name)
        if hint or not (allow_partial and is_matched.any()):
            default_hint = (
                f"Its rows are named {format_names(other, 3)}. Check the names and the orientation; "
                "to match by position in Python, pass an array."
            )
            raise InputError(
                f"{name} has no row for samples {format_names(unmatched)}. {hint or default_hint}"
            )
    return SampleAlignment(np.flatnonzero(is_matched), indices[is_matched])


def align_rows[Values](
    values: Values, reference: Any, name: str, *, reference_name: str = "the data"
) -> Values:
    """Return the rows of a Series or DataFrame in the order of the reference's samples.

    ``reference`` is an index, a Series or a DataFrame. If either argument is anything else, such as an array
    or a tracer, it has no labels: ``values`` is returned unchanged and the caller checks its length.
    """
    labels = reference.index if isinstance(reference, pd.Series | pd.DataFrame) else reference
    if not (isinstance(values, pd.Series | pd.DataFrame) and isinstance(labels, pd.Index)):
        return values
    if values.index.equals(labels):
        return values
    return values.iloc[align_samples(labels, values.index, name, reference_name=reference_name).other_indices]


def matches_by_position(first: pd.Index, second: pd.Index) -> bool:
    """Return whether the first case of the module's rule applies."""
    return first.equals(second) or any(
        _has_row_numbers(numbers)
        and (
            _has_row_numbers(labels)
            or not (labels.is_unique and _convert_to_text(labels).isin(_convert_to_text(numbers)).all())
        )
        for numbers, labels in ((first, second), (second, first))
    )


def _has_row_numbers(index: pd.Index) -> bool:
    return index.equals(pd.RangeIndex(len(index)))


def _convert_to_text(labels: pd.Index) -> pd.Index:
    if isinstance(labels, pd.MultiIndex):
        return pd.Index(["_".join(map(str, parts)) for parts in labels])
    return labels.astype(str)


def describe_near_misses(first: Any, second: Any, first_name: str, second_name: str) -> str:
    """Return a message with two spellings of one label, such as S.00 and S-00; empty if there are none."""
    spellings = {_normalize_label(label): label for label in map(str, second)}
    pairs = [
        (label, spellings[key]) for label in map(str, first) if (key := _normalize_label(label)) in spellings
    ]
    if not pairs:
        return ""
    return (
        f"The spelling of {len(pairs):,} sample names differs: {pairs[0][0]!r} in {first_name} is "
        f"{pairs[0][1]!r} in {second_name}. Use the same spelling in both."
    )


def _normalize_label(label: str) -> str:
    """Remove what R's make.names and spreadsheets change: case, punctuation, a leading X, leading zeros."""
    tokens = re.findall(r"\d+|[^\W\d_]+", re.sub(r"^X(?=\d)|(?<=\d)\.0$", "", label).lower())
    return " ".join(token.lstrip("0") or "0" for token in tokens)


def match_samples(first: Matrix, second: Matrix, name: str = "against") -> tuple[Matrix, Matrix]:
    """Restrict two matrices to their common samples. ``name`` is the option that supplied the second."""
    if first.samples.equals(second.samples):
        return first, second
    variable_matches, sample_matches = (
        0
        if _has_row_numbers(labels)
        else _convert_to_text(labels).isin(_convert_to_text(first.samples)).sum()
        for labels in (second.variables, second.samples)
    )
    if variable_matches > max(sample_matches, len(second.variables) / 2) and not _has_row_numbers(
        first.samples
    ):
        raise InputError(
            f"{name} looks transposed: its variables, such as {format_names(second.variables, 2)}, have the "
            f"names of samples. Pass --{name}-in columns for a file with one row per sample, or transpose it."
        )
    first_count, second_count = len(first.samples), len(second.samples)
    first_indices, second_indices = align_samples(first.samples, second.samples, name, allow_partial=True)
    if len(first_indices) < max(first_count, second_count):
        first = first.with_notes(
            f"Used the {len(first_indices):,} samples common to {first_count:,} and {second_count:,}."
        )
    return first.take_samples(first_indices), second.take_samples(second_indices)


def concatenate_variables(first: Matrix, second: Matrix) -> Matrix:
    """Return one matrix with the variables of both, whose names may then repeat.

    ``counts`` and ``raw_values`` are kept only if both matrices have them.
    """
    return dataclasses.replace(
        first,
        values=_stack_columns(first.values, second.values),
        counts=_stack_columns(first.counts, second.counts),
        raw_values=_stack_columns(first.raw_values, second.raw_values),
        variables=first.variables.append(second.variables),
        categorical=np.concatenate([first.categorical, second.categorical]),
        categories={**first.categories, **second.categories},
        original_names={**first.original_names, **second.original_names},
        notes=(*first.notes, *(f"Second matrix: {note}" for note in second.notes)),
    )


def _stack_columns(*parts: Any) -> Any:
    if any(part is None for part in parts):
        return None
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.hstack(parts)
    return sparse.hstack([sparse.csc_array(part) for part in parts], format="csc")
