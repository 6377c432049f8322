"""The forms of covariates, hidden factors, duplicated samples, and the adjusted values."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mijax
from mijax.preprocessing.adjustment import preprocess_matrix
from mijax.scanning.inputs import prepare_scan_inputs

RNG = np.random.default_rng(0)
NAMES = [f"s{number}" for number in range(90)]
SHEET = pd.DataFrame({"batch": np.repeat(["a", "b", "c"], 30), "age": RNG.uniform(20, 80, 90)}, NAMES)
DATA = pd.DataFrame(RNG.normal(size=(90, 4)) + SHEET[["age"]].to_numpy() / 10, NAMES, list("wxyz"))


def scan_all(data=DATA, **options):
    return mijax.scan(data, fdr=1, **options).edges


@pytest.mark.parametrize(
    "covariates",
    [
        SHEET.sample(frac=1, random_state=0),
        pd.concat([SHEET, SHEET.set_axis([f"other {name}" for name in NAMES])]),
        SHEET.to_numpy(),
        SHEET.reset_index(drop=True),
        {"batch": SHEET.batch[::-1], "age": SHEET.age.tolist()},
        SHEET.assign(constant=1),
        SHEET.assign(age=SHEET.age * 365 + 1e6),
    ],
)
def test_scan_gives_the_same_edges_for_each_form_of_covariates(covariates):
    pd.testing.assert_frame_equal(scan_all(covariates=covariates), scan_all(covariates=SHEET))


def test_summary_reports_how_each_covariate_was_read():
    cells = anndata.AnnData(DATA, obs=SHEET.assign(tissue="liver"))
    adjustment = mijax.scan(cells, covariates=["batch", "age", "tissue"]).summary["adjustment"]
    assert adjustment.covariates == {"batch": "categorical", "age": "numeric", "tissue": "constant"}
    assert "'age' (numeric), 'tissue' (constant, so ignored)" in str(adjustment)
    assert adjustment.variance_removed == pytest.approx(0.75, abs=0.06)  # 3 of 4 units of variance.


@pytest.mark.parametrize("dtype", [str, int])
@pytest.mark.parametrize("size", [2, 3])
def test_scan_is_calibrated_for_patients_with_few_samples(size, dtype):
    rng, patients = np.random.default_rng(1), np.arange(120) // size
    values = rng.normal(0, 2, (60, 80))[patients] + rng.normal(size=(120, 80))
    edges = scan_all(values, covariates=patients.astype(dtype))
    assert 0.02 < (edges.pvalue <= 0.05).mean() < 0.0625 and edges.qvalue.min() > 0.05


@pytest.mark.parametrize(("batch_count", "size"), [(2, 40), (8, 50), (30, 10)])
def test_scan_finds_an_association_whose_sign_differs_between_batches(batch_count, size):
    rng, batches = np.random.default_rng(2), np.arange(batch_count * size) % batch_count
    values = rng.normal(size=(len(batches), 10))
    values[:, 1] = values[:, 0] * (-1) ** batches + rng.normal(0, 0.3, len(batches))
    edges = mijax.scan(values, covariates=pd.Categorical(batches), fdr=0.001).edges
    assert edges[["source", "target", "pattern"]].to_numpy().tolist() == [[0, 1, "other"]]


def test_hidden_factors_remove_shared_variation_and_keep_a_specific_pair():
    rng = np.random.default_rng(3)
    values = rng.normal(size=(120, 3)) @ rng.normal(size=(3, 80)) + rng.normal(size=(120, 80))
    values[:, :2] += 1.2 * rng.normal(size=(120, 1))
    assert len(mijax.scan(values).edges) > 1000
    edges = mijax.scan(values, hidden_factors=3).edges
    assert edges.iloc[0][["source", "target"]].tolist() == [0, 1] and len(edges) <= 3
    with pytest.raises(mijax.InputError, match="hidden_factors=50 is too many"):
        mijax.scan(values, hidden_factors=50)


def test_scan_counts_duplicated_continuous_samples_once():
    doubled = pd.concat([DATA, DATA.add_prefix("copy ", axis=0)])
    result = mijax.scan(doubled, covariates=np.tile(SHEET.age, 2), fdr=1)
    assert result.summary["samples"] == 90 and "'copy s0'" in result.summary["notes"][0]
    pd.testing.assert_frame_equal(result.edges, scan_all(covariates=SHEET.age))


def test_scan_keeps_equal_samples_of_discrete_values():
    assert mijax.scan(np.tile(RNG.integers(3, size=(40, 12)), (2, 1))).summary["samples"] == 80


def test_compute_scores_equals_least_squares_on_the_observed_ranks():
    values = RNG.poisson(np.exp(SHEET[["age"]].to_numpy()[:28] / 80), (28, 3)).astype(float)
    values[:5, 0] = np.nan
    ages = SHEET.age.to_numpy()[:28]
    scores = preprocess_matrix(mijax.as_matrix(values), covariates=ages).compute_scores(np.arange(3))
    assert np.isnan(scores[:5, 0]).all()
    ranks = stats.rankdata(values[5:, 0])
    expected = ranks - np.polyval(np.polyfit(ages[5:], ranks, 1), ages[5:])
    np.testing.assert_allclose(scores[5:, 0], expected / expected.std(), atol=1e-8)


def test_top_variable_selects_overdispersed_genes_and_keeps_regulators():
    rng = np.random.default_rng(4)
    rates = np.outer(rng.lognormal(0, 0.4, 120), np.geomspace(2, 200, 60))
    rates[:, :5] *= rng.lognormal(0, 1, (120, 5))
    inputs = prepare_scan_inputs(rng.poisson(rates), top_variable=5, regulators=[30])
    assert sorted(inputs.problem.genes) == [0, 1, 2, 3, 4, 30]


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        (SHEET[1:], "no row for samples 's0'"),
        (pd.concat([SHEET, SHEET[:1]]), "names repeat"),
        (SHEET.age.where(SHEET.index != "s3"), "missing or infinite for samples 's3'"),
        (SHEET.batch.where(SHEET.index != "s3"), "missing or infinite for samples 's3'"),
        (np.arange(5), "one row for each of the 90 samples"),
        ("batch", "annotations are: none"),
        (pd.Series(NAMES, NAMES), "identifies each sample"),
    ],
)
def test_scan_rejects_invalid_covariates(covariates, message):
    with pytest.raises(mijax.InputError, match=message):
        scan_all(covariates=covariates)
