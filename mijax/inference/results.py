"""Results of tests and intervals: named tuples that keep their input's labels and display as tables."""

import sys
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from mijax.core.arrays import AnyArray, get_array_namespace, is_traced
from mijax.core.errors import InputError
from mijax.core.labels import convert_to_pandas

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["Interval", "Statistic", "TestResult"]


class TabularResult:
    """A mixin for a NamedTuple whose fields hold one value per table. List it before the NamedTuple.

    The result stays a tuple and a pytree. Its ``labels`` are not a field, so JAX transformations drop them.
    """

    #: The labels of the leading axis, if the input had any.
    labels: "pd.Index | None" = None

    def with_labels(self, labels: "pd.Index | None") -> Self:
        """Return a copy whose :meth:`to_frame` is indexed by ``labels``."""
        result = type(self)(*self._get_fields().values())
        result.labels = labels
        return result

    def to_frame(self) -> "pd.DataFrame":
        """Convert the result to a DataFrame.

        Returns
        -------
        pandas.DataFrame
            One column per field and one row per table. The index holds the input's labels if it had any,
            and otherwise one level of positions per batch axis.

        Examples
        --------
        >>> Statistic(np.array([4.5, 0.25]), np.array([1, 1])).to_frame()
           statistic  dof
        0       4.50    1
        1       0.25    1
        """
        import pandas as pd

        fields = self._get_fields()
        if is_traced(*fields.values()):
            raise InputError("to_frame() needs concrete values. Call it outside jit and vmap.")
        columns = np.broadcast_arrays(*map(np.asarray, fields.values()))
        shape, index = columns[0].shape, self.labels
        if len(shape) > 1:
            levels: list[Any] = [range(size) for size in shape]
            if index is not None and len(index) == shape[-1]:
                levels[-1] = index.to_flat_index()
            index = pd.MultiIndex.from_product(levels)
        elif index is not None and len(index) != columns[0].size:
            index = None
        return pd.DataFrame(dict(zip(fields, map(np.ravel, columns), strict=True)), index)

    def __repr__(self) -> str:
        name, fields = type(self).__name__, self._get_fields()
        if not self._is_numeric():
            return super().__repr__()
        if any(np.ndim(value) for value in fields.values()):
            return f"{name}\n{self.to_frame()!r}"
        return f"{name}({', '.join(f'{field}={float(value):.6g}' for field, value in fields.items())})"

    def _repr_html_(self) -> str | None:
        return self.to_frame()._repr_html_() if self._is_numeric() else None

    def _get_fields(self) -> dict[str, Any]:
        return self._asdict()  # type: ignore[attr-defined]

    def _is_numeric(self) -> bool:
        """Return False if JAX has filled the fields with tracers, shapes or other placeholders."""
        values = self._get_fields().values()
        is_array = all(
            isinstance(value, np.ndarray | np.generic | jax.Array | float | int) for value in values
        )
        return is_array and not is_traced(*values) and len(set(map(np.shape, values)) - {()}) <= 1


class _StatisticFields(NamedTuple):
    statistic: AnyArray
    dof: AnyArray


class Statistic(TabularResult, _StatisticFields):
    """A test statistic and its degrees of freedom, one of each per table.

    Parameters
    ----------
    statistic
        The value of the statistic.
    dof
        The degrees of freedom of its asymptotic chi-square distribution.

    Examples
    --------
    >>> Statistic(4.0, 1)
    Statistic(statistic=4, dof=1)
    """


class _TestResultFields(NamedTuple):
    statistic: AnyArray
    pvalue: AnyArray
    log_pvalue: AnyArray
    dof: AnyArray


class TestResult(TabularResult, _TestResultFields):
    """The result of a test, one value per table: NumPy float64, or JAX arrays under jit and vmap.

    Parameters
    ----------
    statistic
        The observed value of the test statistic.
    pvalue
        The p-value. It underflows to 0 below 1e-308, or 1e-38 in float32.
    log_pvalue
        The natural logarithm of the p-value, which stays finite.
    dof
        The degrees of freedom of the statistic's asymptotic distribution.

    Examples
    --------
    >>> from mijax import independence_test
    >>> independence_test([[3, 0], [0, 3]], statistic="pearson")
    TestResult(statistic=6, pvalue=0.1, log_pvalue=-2.30259, dof=1)
    """

    __test__ = False  # pytest would otherwise collect the class.


class _IntervalFields(NamedTuple):
    estimate: AnyArray
    standard_error: AnyArray
    low: AnyArray
    high: AnyArray


class Interval(TabularResult, _IntervalFields):
    """An estimate with its standard error and confidence limits, one of each per table.

    Parameters
    ----------
    estimate, standard_error
        The point estimate and its standard error.
    low, high
        The confidence limits.

    Examples
    --------
    >>> from mijax import mi_interval
    >>> mi_interval([[30, 10], [10, 30]]).to_frame().round(3)
       estimate  standard_error    low  high
    0     0.124           0.053  0.036  0.27
    """


def make_result(statistic: ArrayLike, log_pvalue: ArrayLike, dof: ArrayLike) -> TestResult:
    """Return a :class:`TestResult` with fields of one shape: NumPy float64 unless an argument is traced."""
    fields = (statistic, log_pvalue, dof)
    xp = get_array_namespace(*fields) if is_traced(*fields) else np
    value, log_p, degrees = (xp.array(field, float)[()] for field in xp.broadcast_arrays(*fields))
    return TestResult(value, xp.exp(log_p), log_p, degrees)


def is_labelled(data: object) -> bool:
    """Return whether ``data`` is a pandas Series or DataFrame, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.Series | pandas.DataFrame)


def extract_labels(counts: Any, axes: int) -> "tuple[Any, pd.Index | None]":
    """Return the counts, with a polars object converted to pandas, and the labels for their result.

    The rows of a DataFrame of vectors keep its index. A single vector is labelled with the Series' name, and
    a single table with the names of its two axes. Polars has no index, so a first column of text is used.
    """
    data = convert_to_pandas(counts)
    if not is_labelled(data):
        return data, None
    import pandas as pd

    if isinstance(data, pd.Series):
        return data, None if data.name in (None, "") else pd.Index([data.name])
    if data is not counts and data.shape[1] > 1 and not pd.api.types.is_numeric_dtype(data.dtypes.iloc[0]):
        data = data.set_index(data.columns[0])
    if axes == 1:
        return data, data.index
    if data.index.name is None or data.columns.name is None:
        return data, None
    return data, pd.MultiIndex.from_tuples([(data.index.name, data.columns.name)], names=["rows", "columns"])
