import jax
import numpy as np
import pandas as pd
import pytest

from mijax import InputError
from mijax.core.keys import as_generator, as_key, as_seed
from mijax.core.labels import MISSING_CODE, convert_to_pandas, encode_labels, get_missing_code


@pytest.mark.parametrize(
    "labels",
    [
        ["b", np.nan, "a", "b"],
        ("b", None, "a", "b"),
        np.array([1, np.nan, -1, 1], np.float16),
        np.array([1, MISSING_CODE, -1, 1]),
        pd.Series([1, np.nan, 0, 1]),
        pd.Series(["b", None, "a", "b"], dtype=object),
        pd.Index(["b", None, "a", "b"]),
        np.ma.array([7, 5, 2, 7], mask=[0, 1, 0, 0]),
        pd.Series([2**60 + 1, None, 2**60, 2**60 + 1], dtype="Int64"),
        pd.Series([True, None, False, True], dtype="boolean"),
        pd.Series(["b", None, "a", "b"], dtype="string[pyarrow]"),
        pd.Series(pd.to_datetime(["2020", None, "2010", "2020"])),
        pd.Categorical(["a", None, "b", "a"], ["unused", "b", "a"]),
    ],
)
def test_encode_labels_sorts_categories_and_marks_missing_values(labels):
    encoded = encode_labels(labels)
    assert encoded.codes.tolist() == [1, MISSING_CODE, 0, 1]
    assert len(encoded.categories) == 2
    np.testing.assert_array_equal(encoded.to_float(), [1, np.nan, 0, 1])


def test_encode_labels_applies_options():
    assert encode_labels([[0, -9], [2, 0]], missing=-9).codes.tolist() == [[0, MISSING_CODE], [1, 0]]
    assert encode_labels(pd.Categorical(["b"], ["a", "b"]), keep_unused=True).codes.tolist() == [1]
    assert encode_labels([1.5, 0.5], allow_fractions=True).codes.tolist() == [1, 0]


@pytest.mark.parametrize(("labels", "message"), [([0.5, 1], "y contains 0.5"), ([[1], [1, 2]], "y must be")])
def test_encode_labels_rejects_measurements_and_ragged_input(labels, message):
    with pytest.raises(InputError, match=message):
        encode_labels(labels, "y")


def test_encode_labels_reads_polars():
    pl = pytest.importorskip("polars")
    for dtype, expected in [(pl.String, "ab"), (pl.Categorical, "ab"), (pl.Enum(["b", "a"]), "ba")]:
        series = pl.Series("x", ["b", None, "a"], dtype)
        for labels in (series, convert_to_pandas(series.to_frame())["x"]):
            encoded = encode_labels(labels)
            assert "".join(encoded.categories) == expected
            assert encoded.codes.tolist() == [expected.index("b"), MISSING_CODE, expected.index("a")]


def test_get_missing_code_fits_dtype():
    assert [get_missing_code(dtype) for dtype in (np.uint8, np.int32, np.int64)] == [255, -(2**31), -(2**31)]
    assert np.isnan(get_missing_code(np.float32))


@pytest.mark.parametrize("make_seed", [int, np.int16, jax.numpy.asarray, jax.random.key, jax.random.PRNGKey])
def test_seed_conversions_agree_for_equivalent_seeds(make_seed):
    assert as_key(make_seed(7)) == jax.jit(as_key)(make_seed(7)) == jax.random.key(7)
    assert as_seed(make_seed(7)) == 7
    assert as_generator(make_seed(7)).random() == np.random.default_rng(7).random()


def test_as_key_advances_generator_and_keeps_high_bits():
    generator = np.random.default_rng(0)
    assert as_key(generator) == as_key(np.random.default_rng(0)) != as_key(generator)
    assert as_key(2**32) != as_key(0)


@pytest.mark.parametrize("seed", [None, -1, 2**63, 1.0, True, "0", [0, 1]])
def test_as_key_rejects_other_values(seed):
    with pytest.raises(InputError, match="key must be one JAX random key"):
        as_key(seed)
