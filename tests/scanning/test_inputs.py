"""The selection of the regulators and of the variables of ``against`` that a scan tests."""

import dataclasses

import anndata
import numpy as np
import pandas as pd
import pytest

import mijax
from mijax.scanning.inputs import find_regulators, prepare_scan_inputs


@pytest.mark.parametrize("source", ["recorded", "given", "library_size"])
def test_prepare_scan_inputs_excludes_measures_of_depth_from_against(source):
    rng = np.random.default_rng(0)
    depths = rng.lognormal(0, 0.5, 300)
    counts = rng.poisson(np.outer(depths, rng.lognormal(0, 1.5, 40)))
    totals = counts.sum(1) + (source != "library_size") * rng.poisson(depths * 4000)
    traits = pd.DataFrame(
        {
            "total": totals,
            "log_total": np.where(rng.random(300) < 0.3, np.nan, np.log1p(totals)),
            "trait": np.log(depths) + rng.normal(0, 0.1, 300),
        }
    ).rename(str)
    data = anndata.AnnData(counts, traits.assign(total_counts=totals) if source == "recorded" else traits)
    depth = totals if source == "given" else "auto"
    inputs = prepare_scan_inputs(data, against=traits, depth=depth)
    assert inputs.summary["adjustment"].depth == source
    assert inputs.problem.genes[inputs.problem.pairs.first_target :].tolist() == [42]
    assert any("adjusted for: 'total', 'log_total'" in note for note in inputs.summary["notes"])
    with pytest.raises(mijax.InputError, match=r"no variable of against.*depth='none'"):
        mijax.scan(data, against="total", depth=depth)
    assert prepare_scan_inputs(data, against=traits, depth="none").problem.genes[-3:].min() == 40


def test_scan_raises_if_the_covariates_determine_every_variable_of_against():
    values = np.random.default_rng(0).normal(size=(100, 5))
    with pytest.raises(mijax.InputError, match="determined by the covariates"):
        mijax.scan(values[:, 1:], against=values[:, :1], covariates=values[:, 0])


def test_find_regulators_matches_original_names(tmp_path):
    matrix = mijax.as_matrix(pd.DataFrame(np.eye(3), columns=["A_1", "A_2", "B"]))
    matrix = dataclasses.replace(matrix, original_names={"A_1": "A", "A_2": "A"})
    (path := tmp_path / "regulators.txt").write_text("a\n")
    for regulators, expected in (("A", [0, 1]), (path, [0, 1]), (["A_2", "B"], [1, 2])):
        is_source, notes = find_regulators(regulators, matrix)
        assert (np.flatnonzero(is_source).tolist(), notes) == (expected, [])
    with pytest.raises(mijax.InputError, match="--name-column"):
        find_regulators(["C"], matrix)


def test_scan_names_against_columns_for_too_many_categories():
    identifiers = pd.DataFrame({"barcode": pd.Categorical(np.arange(100))})
    with pytest.raises(mijax.InputError, match="--against-columns"):
        mijax.scan(np.random.default_rng(0).normal(size=(100, 3)), against=identifiers)
