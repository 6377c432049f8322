import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from mijax import InputError, as_matrix


@pytest.mark.parametrize("dtype", [np.int16, np.float32, np.float64])
def test_as_matrix_neither_copies_nor_converts_arrays(dtype):
    values = np.ones((3, 2), dtype)
    matrix = as_matrix(values)
    assert matrix.values is values and as_matrix(matrix) is matrix
    assert list(matrix.variables) == [0, 1]


def test_as_matrix_converts_jax_boolean_and_masked_arrays():
    assert as_matrix(jnp.ones((1, 2), jnp.bfloat16)).values.dtype == np.float32
    assert as_matrix([[True, False]]).values.tolist() == [[1, 0]]
    np.testing.assert_array_equal(as_matrix(np.ma.masked_equal([[1, -9]], -9)).values, [[1, np.nan]])


@pytest.mark.parametrize("layout", [sparse.csc_array, sparse.csc_matrix, sparse.csr_array])
def test_as_matrix_canonicalizes_sparse_without_modifying_input(layout):
    given = layout(([0.0, 2.0, 1.0, 4.0], [0, 1, 1, 0], [0, 3, 4]), shape=(2, 2))
    values = as_matrix(given).values
    assert (values.format, values.nnz, given.data.tolist()) == ("csc", 2, [0, 2, 1, 4])
    np.testing.assert_array_equal(values.toarray(), given.toarray())


def test_as_matrix_keeps_polars_column_names():
    polars = pytest.importorskip("polars")
    matrix = as_matrix(polars.DataFrame({"A": [0.5, None], "sex": ["m", "f"]}))
    np.testing.assert_array_equal(matrix.values, [[0.5, 1], [np.nan, 0]])
    assert (list(matrix.variables), matrix.categories) == (["A", "sex"], {"sex": ("f", "m")})


def test_as_matrix_keeps_sparse_frame_sparse():
    frame = pd.DataFrame({"A": [0, 1.0], "B": [2.0, 0]}).astype(pd.SparseDtype(float, 0))
    assert as_matrix(frame).values.nnz == 2


def test_as_matrix_encodes_every_column_dtype():
    frame = pd.DataFrame(
        {
            "float": [0.5, np.nan, 2],
            "nullable": pd.array([1, None, 3]),
            "object": pd.Series([0.1, None, 7], dtype=object),
            "text": ["b", None, "a"],
            "flag": [True, False, True],
            "category": pd.Categorical([5, 9, None], categories=[9, 7, 5]),
        }
    )
    matrix, nan = as_matrix(frame), np.nan
    expected = [[0.5, nan, 2], [1, nan, 3], [0.1, nan, 7], [1, nan, 0], [1, 0, 1], [1, 0, nan]]
    np.testing.assert_array_equal(matrix.values.T, expected)
    assert matrix.categorical.tolist() == [False] * 3 + [True] * 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.ones(3), "samples × variables"),
        (np.ones((0, 3)), "not empty"),
        (pd.DataFrame(), "not empty"),
        ([[1, 2], [3]], "differ in length"),
        ([["a", "b"]], "real numbers"),
        (pd.DataFrame([[1, 2, 3]], columns=list("ABA")), "Duplicate variable names: 'A'"),
        (pd.DataFrame({"A": [*range(20), "low"]}), "Row 20, column 'A': 'low'"),
        (pd.DataFrame({"day": pd.date_range("2024", periods=2)}), "Column 'day'"),
    ],
)
def test_as_matrix_rejects_invalid_data(data, message):
    with pytest.raises(InputError, match=message):
        as_matrix(data)
