import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from mijax import InputError
from mijax.core.alignment import align_rows, align_samples, match_samples
from mijax.core.matrix import make_matrix


@pytest.mark.parametrize(
    ("reference", "other", "expected"),
    [
        (["a", "b", "c"], ["c", "x", "a", "b"], [2, 3, 0]),
        (["a", "a", "b"], ["a", "a", "b"], [0, 1, 2]),
        (["a", "b", "c"], [0, 1, 2], [0, 1, 2]),
        ([0, 1, 2], [2, 0, 1], [1, 2, 0]),
        ([3, 1], [0, 1, 2, 3], [3, 1]),
        (["7", "5"], [5, 7], [1, 0]),
    ],
)
def test_align_samples_matches_by_label_or_position(reference, other, expected):
    assert align_samples(pd.Index(reference), pd.Index(other), "y").other_indices.tolist() == expected


@pytest.mark.parametrize(
    ("first", "second"), [("S.00", "S-00"), ("X01005", "01005"), ("01005", "1005"), ("ctl 1", "CTL_1")]
)
@pytest.mark.parametrize("allow_partial", [False, True])
def test_align_samples_shows_both_spellings(first, second, allow_partial):
    with pytest.raises(InputError, match=f"'{first}' in the data is '{second}' in y"):
        align_samples(pd.Index(["a", first]), pd.Index(["a", second]), "y", allow_partial=allow_partial)


@pytest.mark.parametrize(
    ("other", "message"),
    [(3, "has 3 samples"), (pd.Index(["b", "a", "a"]), "repeat in y: 'a'"), (pd.Index(["a"]), "samples 'b'")],
)
def test_align_samples_rejects_unmatched_samples(other, message):
    with pytest.raises(InputError, match=message):
        align_samples(pd.Index(["a", "b"]), other, "y")


def test_match_samples_names_option_for_transposed_matrix():
    first = make_matrix(np.ones((2, 2)), None, ["a", "b"])
    with pytest.raises(InputError, match="--against-in columns"):
        match_samples(first, make_matrix(np.ones((2, 2)), ["a", "b"], ["age", "sex"]))


def test_align_rows_reorders_only_labelled_inputs():
    series = pd.Series([10, 20, 30])
    assert align_rows(series[::-1], series, "y").tolist() == [10, 20, 30]
    assert align_rows(series[::-1], series.to_numpy(), "y").tolist() == [30, 20, 10]


@pytest.mark.parametrize("convert", [np.asarray, sparse.csc_array])
def test_match_samples_subsets_every_field(convert):
    values = np.arange(1, 7).reshape(3, 2)
    first = make_matrix(
        convert(values), None, list("abc"), counts=convert(2 * values), total_counts=np.array([7, 8, 9])
    )
    first, second = match_samples(first, make_matrix(convert(values), None, list("cxa")))
    first = first.take_variables([False, True])
    assert sparse.csc_array(first.counts).toarray().tolist() == [[4], [12]]
    assert sparse.csc_array(second.values).toarray().tolist() == [[5, 6], [1, 2]]
    assert (first.total_counts.tolist(), list(first.annotations.index)) == ([7, 9], ["a", "c"])
