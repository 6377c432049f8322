"""The validated samples × variables container that every analysis takes."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from mijax.core.errors import InputError, format_names

__all__ = ["Matrix"]

#: The annotations in which Scanpy, Seurat, scater and edgeR record each sample's total count.
TOTAL_COUNT_COLUMNS = ("total_counts", "n_counts", "nCount_RNA", "nUMI", "n_umis", "library_size", "lib.size")


@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """Samples × variables, with their names. :func:`as_matrix` and :func:`read_matrix` return one.

    Attributes
    ----------
    values
        A NumPy array, in which NaN is a missing value, or a canonical CSC array without stored zeros.
    variables, samples
        Names, or a ``RangeIndex`` if the data has none. Only the variable names must be unique.
    annotations
        One row of metadata per sample, such as AnnData's ``obs``.
    categorical
        For each variable, whether its values are the codes 0, 1, ... of unordered categories.
    notes
        What the reader assumed, renamed or excluded.
    total_counts
        Each sample's sum of raw counts over all genes, if the input determines it; otherwise None.
    counts
        Raw counts of the same shape as ``values``, from a counts layer or ``.raw``; otherwise None.
    raw_values
        The same variables from a ``.raw`` that does not hold counts; otherwise None.
    categories
        The labels of each categorical variable by its name, in the order of the codes.
    original_names
        The input's name for each variable that was renamed to make it unique.

    Examples
    --------
    >>> import mijax
    >>> matrix = mijax.as_matrix(pd.DataFrame({"TP53": [0.5, 2.0, 1.0], "MYC": [3.0, 1.0, 0.0]}))
    >>> matrix.take_samples([2, 0]).take_variables([1]).values.tolist()
    [[0.0], [3.0]]
    """

    values: Any
    variables: pd.Index
    samples: pd.Index
    annotations: pd.DataFrame
    categorical: np.ndarray
    notes: tuple[str, ...] = ()
    total_counts: np.ndarray | None = None
    counts: Any = None
    raw_values: Any = None
    categories: Mapping[Any, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    original_names: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def with_notes(self, *notes: str) -> "Matrix":
        """Return a copy with ``notes`` appended."""
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def take_samples(self, indices: ArrayLike) -> "Matrix":
        """Return the samples that integer ``indices`` or a Boolean mask select, in every field."""
        rows = np.arange(len(self.samples))[np.asarray(indices)]
        return dataclasses.replace(
            self,
            samples=self.samples[rows],
            annotations=self.annotations.iloc[rows],
            total_counts=None if self.total_counts is None else self.total_counts[rows],
            **self._take_arrays(rows, axis=0),
        )

    def take_variables(self, indices: ArrayLike) -> "Matrix":
        """Return the variables that integer ``indices`` or a Boolean mask select. Totals are unchanged."""
        columns = np.arange(len(self.variables))[np.asarray(indices)]
        return dataclasses.replace(
            self,
            variables=self.variables[columns],
            categorical=self.categorical[columns],
            **self._take_arrays(columns, axis=1),
        )

    def _take_arrays(self, indices: np.ndarray, axis: int) -> dict[str, Any]:
        arrays = {"values": self.values, "counts": self.counts, "raw_values": self.raw_values}
        if np.array_equal(indices, np.arange(self.values.shape[axis])):
            return arrays
        for name, array in arrays.items():
            if array is not None:
                arrays[name] = array[:, indices] if axis else array[indices]
                if sparse.issparse(array):
                    arrays[name].sort_indices()
        return arrays


def make_matrix(
    values: Any,
    variables: Any = None,
    samples: Any = None,
    *,
    annotations: pd.DataFrame | None = None,
    categorical: np.ndarray | None = None,
    notes: Iterable[str] = (),
    **fields: Any,
) -> Matrix:
    """Validate the parts of a matrix and supply defaults. ``fields`` are further fields of ``Matrix``."""
    values = convert_values(values)
    sample_count, variable_count = values.shape
    variables = pd.RangeIndex(variable_count) if variables is None else _convert_to_index(variables)
    samples = pd.RangeIndex(sample_count) if samples is None else _convert_to_index(samples)
    if (len(samples), len(variables)) != values.shape:
        raise InputError(
            f"There are names for {len(samples):,} samples and {len(variables):,} variables, but values for "
            f"{sample_count:,} and {variable_count:,}. The names belong to another matrix."
        )
    if not variables.is_unique:
        raise InputError(
            f"Duplicate variable names: {format_names(variables[variables.duplicated()].unique())}. "
            "Rename, merge or remove the duplicates, so that each name identifies one variable."
        )
    annotations = pd.DataFrame(index=samples) if annotations is None else annotations.set_axis(samples)
    categorical = np.zeros(variable_count, bool) if categorical is None else categorical
    return Matrix(values, variables, samples, annotations, categorical, tuple(notes), **fields)


def _convert_to_index(names: Any) -> pd.Index:
    if isinstance(names, pd.MultiIndex):
        return pd.Index(["_".join(map(str, parts)) for parts in names])
    return pd.Index(np.asarray(names)) if isinstance(names, pd.CategoricalIndex) else pd.Index(names)


def convert_values(values: Any) -> Any:
    """Return a NumPy array or a canonical CSC array of real numbers, without modifying the input."""
    if hasattr(values, "to_memory"):  # A backed AnnData's sparse dataset.
        values = values.to_memory()
    if not sparse.issparse(values):
        try:
            values = np.asanyarray(values)
        except ValueError as error:
            raise InputError("The rows of the data differ in length. Pad them with NaN.") from error
    if values.ndim != 2 or 0 in values.shape:
        raise InputError(f"The data must be samples × variables and not empty; its shape is {values.shape}.")
    if values.dtype.kind not in "biuf" and values.dtype.name != "bfloat16":
        raise InputError(
            f"The data must be real numbers, not {values.dtype}. Pass categories in a DataFrame."
        )
    if sparse.issparse(values):
        check_sparse_indices(values)
    if values.dtype.kind == "b":
        values = values.astype(np.uint8)
    elif values.dtype.name in ("float16", "bfloat16"):
        values = values.astype(np.float32)
    if sparse.issparse(values):
        return _convert_to_canonical_csc(values)
    return values.astype(float).filled(np.nan) if np.ma.is_masked(values) else np.asarray(values)


def check_sparse_indices(values: Any) -> None:
    """Raise if a CSR or CSC matrix has an index out of range, with which SciPy would corrupt memory."""
    if values.format not in ("csr", "csc"):
        return
    major, minor = values.shape if values.format == "csr" else values.shape[::-1]
    pointers, indices = values.indptr, values.indices
    if not (
        len(pointers) == major + 1
        and pointers[0] == 0
        and (pointers[:-1] <= pointers[1:]).all()
        and pointers[-1] <= len(indices) == len(values.data)
        and (not len(indices) or 0 <= indices.min() <= indices.max() < minor)
    ):
        raise InputError(
            f"The sparse matrix is damaged: its indices are out of range for its shape {values.shape}. "
            "Create or download it again."
        )


def _convert_to_canonical_csc(values: Any) -> sparse.csc_array:
    columns = sparse.csc_array(values)
    if not (columns.has_canonical_format and columns.data.all()):
        columns = columns.copy() if values.format == "csc" else columns  # Both steps work in place.
        columns.sum_duplicates()
        columns.eliminate_zeros()
    return columns
