"""Label encoding, and the code that marks a missing value."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mijax.core.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

#: The code of a missing value. It is not -1, because labels such as -1, 0, 1 use that for a class.
MISSING_CODE = np.int32(-(2**31))


def get_missing_code(dtype: DTypeLike) -> int | float:
    """Return the representation of :data:`MISSING_CODE` in ``dtype``: NaN, or 255 for uint8."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.nan
    limits = np.iinfo(dtype.name)
    return limits.max if dtype.kind == "u" else max(limits.min, int(MISSING_CODE))


class EncodedLabels(NamedTuple):
    """Labels as indices into their distinct values.

    Attributes
    ----------
    codes
        int32 array in the shape of the labels, with :data:`MISSING_CODE` for a missing value.
    categories
        The label that each code stands for.
    """

    codes: np.ndarray
    categories: "pd.Index"

    def to_float(self) -> np.ndarray:
        """Return the codes as float64, with NaN for a missing value."""
        return np.where(self.codes == MISSING_CODE, np.nan, self.codes)


def encode_labels(
    labels: ArrayLike,
    name: str = "labels",
    *,
    missing: Hashable = None,
    keep_unused: bool = False,
    allow_fractions: bool = False,
) -> EncodedLabels:
    """Encode labels of any shape as 0, 1, ... in sorted order, or in the order of a categorical.

    Parameters
    ----------
    labels
        A sequence, a NumPy, masked or concrete JAX array, or a pandas or polars object. None, NaN,
        ``pandas.NA``, ``NaT``, masked entries and :data:`MISSING_CODE` are missing values.
    name
        The name of ``labels`` in error messages.
    missing
        An additional label that marks a missing value.
    keep_unused
        Whether a category of a categorical that never occurs keeps its code.
    allow_fractions
        Whether non-integer floats are labels. By default they raise, as unbinned measurements.
    """
    import pandas as pd

    values = convert_to_pandas(labels)
    if isinstance(getattr(values, "dtype", None), pd.CategoricalDtype):
        categorical = pd.Categorical(values)
        categorical = categorical if keep_unused else categorical.remove_unused_categories()
        codes, categories = categorical.codes, categorical.categories
    else:
        codes, categories = _factorize_labels(values, name)
        if not allow_fractions:
            _check_no_fractions(categories, name)
    retained = ~categories.isin([int(MISSING_CODE)] if missing is None else [int(MISSING_CODE), missing])
    # pandas encodes a missing value as -1, which selects the appended entry.
    new_codes = np.append(np.where(retained, retained.cumsum() - 1, MISSING_CODE), MISSING_CODE)
    return EncodedLabels(new_codes.astype(np.int32)[codes], categories[retained])


def convert_to_pandas[Data](data: Data) -> "Data | pd.Series | pd.DataFrame":
    """Convert a polars Series or DataFrame to pandas, with its names. Return other objects unchanged."""
    if type(data).__module__.partition(".")[0] != "polars":
        return data
    import polars as pl

    # A polars Categorical, unlike an Enum, has no category order of its own: it sorts as strings.
    if isinstance(data, pl.Series):
        return (data.cast(pl.String) if data.dtype == pl.Categorical else data).to_pandas()
    if isinstance(data, pl.DataFrame):
        return data.cast({pl.Categorical: pl.String}).to_pandas()
    return data


def _factorize_labels(labels: ArrayLike, name: str) -> "tuple[np.ndarray, pd.Index]":
    import pandas as pd

    if isinstance(labels, np.ma.MaskedArray):
        values = np.where(np.ma.getmaskarray(labels), np.array(None), labels.data.astype(object))
    elif isinstance(labels, pd.Series | pd.Index) and not isinstance(labels.dtype, np.dtype):
        values = labels.array
    else:
        # Without the object dtype, NumPy would convert a NaN among strings to "nan".
        values = np.array(labels, object) if isinstance(labels, list | tuple) else np.asarray(labels)
    try:
        codes, categories = pd.factorize(values.ravel(), sort=True)
    except TypeError as error:
        raise InputError(
            f"{name} must be a rectangular array of integers, booleans or strings ({error}). "
            "Pad shorter variables with None."
        ) from error
    categories = np.asarray(categories)
    categories = categories.astype(np.float32) if categories.dtype == np.float16 else categories
    return codes.reshape(values.shape), pd.Index(categories, tupleize_cols=False).infer_objects()


def _check_no_fractions(categories: "pd.Index", name: str) -> None:
    for label in categories if categories.dtype.kind in "fO" else ():
        if isinstance(label, float | np.floating) and not float(label).is_integer():
            raise InputError(
                f"{name} contains {label}, which is a measurement, not a label. "
                "Bin measurements with mijax.discretize first."
            )
