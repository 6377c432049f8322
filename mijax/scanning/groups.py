"""Resolve the options that refer to samples, so that a data set can be split into groups."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mijax.core.alignment import match_samples
from mijax.core.errors import InputError, format_names
from mijax.core.labels import encode_labels
from mijax.core.matrix import Matrix
from mijax.io.matrix import as_matrix
from mijax.preprocessing.covariates import select_sample_table

MIN_GROUP_SIZE = 8


class SampleData(NamedTuple):
    """The arguments of a scan that have one row per sample, all in the same order."""

    data: Matrix
    against: Matrix | None
    covariates: pd.DataFrame | None
    depth: str | np.ndarray

    def take_samples(self, indices: np.ndarray) -> "SampleData":
        return SampleData(
            self.data.take_samples(indices),
            None if self.against is None else self.against.take_samples(indices),
            None if self.covariates is None else self.covariates.iloc[indices],
            self.depth[indices] if isinstance(self.depth, np.ndarray) else self.depth,
        )


def load_second_matrix(against: Any, matrix: Matrix) -> Matrix | None:
    """Return ``against`` as a matrix. It may name one or more of the samples' annotations."""
    if isinstance(against, str) and against in matrix.annotations.columns:
        against = [against]
    if isinstance(against, list | tuple) and against and all(isinstance(name, str) for name in against):
        against = select_sample_table(against, matrix, "against")
    return None if against is None else as_matrix(against)


def align_sample_data(matrix: Matrix, against: Matrix | None, covariates: Any, depth: Any) -> SampleData:
    """Match every argument to the samples that both matrices have."""
    if against is not None:
        matrix, against = match_samples(matrix, against)
    table = None if covariates is None else select_sample_table(covariates, matrix, "covariates")
    table = table.set_axis(matrix.samples) if table is not None and table.size else None
    if not (depth is None or np.isscalar(depth)):
        depth = select_sample_table(depth, matrix, "depth").to_numpy()
    return SampleData(matrix, against, table, depth)


class Groups(NamedTuple):
    """The name of the grouping variable, each group's sample indices, and notes on what was excluded."""

    name: str
    indices: dict[Hashable, np.ndarray]
    notes: list[str]


def split_samples(
    source: Any, matrix: Matrix, option: str, max_count: int, requested: Sequence[Hashable] | None = None
) -> Groups:
    """Group the samples by one variable: all of its labels in their own order, or the ``requested`` ones."""
    table = select_sample_table(source, matrix, option)
    if table.shape[1] != 1:
        raise InputError(f"{option} must be one variable, not {table.shape[1]}. Combine them into one label.")
    codes, labels = encode_labels(table.iloc[:, 0].infer_objects(), option, allow_fractions=True)
    selected = np.arange(len(labels))
    if requested is not None:
        names = [requested] if isinstance(requested, str) else list(requested)
        codes_by_label = {key: code for code, label in enumerate(labels) for key in (str(label), label)}
        selected = np.array(
            [codes_by_label.get(name, codes_by_label.get(str(name), -1)) for name in names], int
        )
        if (selected < 0).any() or len(set(selected)) < len(selected):
            raise InputError(
                f"groups must name distinct labels of {option} ({format_names(labels, 20)}), "
                f"not {format_names(names, 20)}."
            )
    if not 0 < len(selected) <= max_count:
        raise InputError(
            f"{option} has {len(selected):,} groups; 1 to {max_count:,} are allowed. Merge or select some."
        )
    indices = {labels.tolist()[code]: np.flatnonzero(codes == code) for code in selected}
    check_group_sizes(indices.items(), option)
    unlabelled = matrix.samples[codes < 0]
    note = f"Excluded {len(unlabelled):,} samples that have no value of {option}: {format_names(unlabelled)}."
    return Groups(str(table.columns[0]), indices, [note] if len(unlabelled) else [])


def check_group_sizes(groups: Iterable[tuple[Hashable, np.ndarray]], option: str, context: str = "") -> None:
    """Raise InputError if a group, given as its label and sample indices, is below ``MIN_GROUP_SIZE``."""
    if small := [f"{label} ({len(rows)})" for label, rows in groups if len(rows) < MIN_GROUP_SIZE]:
        raise InputError(
            f"Each group of {option} needs at least {MIN_GROUP_SIZE} samples{context}, and these have too "
            f"few: {format_names(small, 10)}. Merge them with another group, or remove their samples."
        )
