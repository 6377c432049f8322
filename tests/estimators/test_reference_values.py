"""Agreement with the correct values of R's EntropyEstimation, entropy and infotheo packages."""

import jax
import mpmath
import pytest

import mijax

ENTROPY_PACKAGE = {
    "ML": "plugin",
    "MM": "miller_madow",
    "Jeffreys": "jeffreys",
    "Laplace": "laplace",
    "SG": "schurmann_grassberger",
    "minimax": "minimax",
    "CS": "chao_shen",
    "shrink": "shrinkage",
}


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


def assert_matches(value, reference, case):
    """Strings stand for results that are not finite."""
    assert float(value) == pytest.approx(float(reference), rel=1e-7, abs=1e-9, nan_ok=True), case["name"]


def test_entropy_matches_r(r_values):
    for case in r_values["vectors"]:
        counts = case["counts"]
        assert_matches(mijax.entropy(counts), case["EntropyEstimation"]["Entropy.z"], case)
        assert_matches(mijax.entropy(counts, estimator="jackknife"), case["derived"]["H_jackknife"], case)
        for name, estimator in ENTROPY_PACKAGE.items():
            assert_matches(mijax.entropy(counts, estimator=estimator), case["entropy"][name], case)
        error = mijax.entropy_interval(counts, method="normal").standard_error
        assert_matches(error * case["n"] ** 0.5, case["derived"]["H_sd"], case)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("Renyi.z", mijax.renyi_entropy),
        ("Tsallis.z", mijax.tsallis_entropy),
        ("Hill.z", mijax.hill_number),
        ("GenSimp.z", lambda counts, order: mijax.entropic_moment(counts, int(order))),
    ],
)
def test_diversity_indices_match_r(r_values, name, function):
    compared = 0
    for case in r_values["vectors"]:
        for label, reference in case["EntropyEstimation"][name].items():
            order = float(label.removeprefix("r="))
            if order <= max(case["counts"]) and not isinstance(reference, str):
                assert_matches(function(case["counts"], order), reference, case)
                compared += 1
    assert compared >= 20


def test_diversity_standard_errors_match_r(r_values):
    (case,) = (case for case in r_values["vectors"] if case["name"] == "large")
    for order in (0.5, 2, 3):
        error = mijax.diversity_interval(case["counts"], order, index="tsallis").standard_error
        assert_matches(
            error * case["n"] ** 0.5 * abs(1 - order), case["derived"]["RenyiEq_sd_delta"][f"r={order}"], case
        )
    for order in (1, 2, 5):
        error = mijax.diversity_interval(case["counts"], order, index="moment").standard_error
        assert_matches(error * case["n"] ** 0.5, case["EntropyEstimation"]["GenSimp.sd"][f"r={order}"], case)


def test_mutual_information_matches_r(r_values):
    for case in r_values["tables"]:
        for estimator, reference in (
            ("zhang", case["EntropyEstimation"]["MI.z"]),
            ("plugin", case["entropy"]["mi.empirical"]),
            ("shrinkage", case["entropy"]["mi.shrink"]),
            ("jeffreys", case["entropy"]["mi.Dirichlet(a=0.5)"]),
            (mijax.dirichlet_prior(1), case["entropy"]["mi.Dirichlet(a=1)"]),
            ("miller_madow", case["derived"]["MI_miller_madow"]),
            ("jackknife", case["derived"]["MI_jackknife"]),
        ):
            assert_matches(mijax.mutual_information(case["counts"], estimator=estimator), reference, case)
        error = mijax.mi_interval(case["counts"], method="normal").standard_error
        assert_matches(error * case["n"] ** 0.5, case["derived"]["MI_sd"], case)


def test_asymptotic_tests_match_r(r_values):
    compared = 0
    for case in r_values["tables"]:
        for statistic, reference in (
            ("g", case["entropy"]["Gstatindep"]),
            ("pearson", case["entropy"]["chi2statindep"]),
            ("zhang", case["derived"]["zhang_test"]),
        ):
            if isinstance(reference, dict) and reference["df"] and not isinstance(reference["stat"], str):
                options = {"statistic": statistic, "method": "asymptotic", "dof": reference["df"]}
                result = mijax.independence_test(case["counts"], **options)
                assert_matches(result.statistic, reference["stat"], case)
                # R's p-value underflows to 0 for the largest statistics.
                tail = mpmath.gammainc(reference["df"] / 2, max(reference["stat"], 0) / 2, regularized=True)
                assert_matches(result.log_pvalue, mpmath.log(reference["pval"] or tail), case)
                compared += 1
    assert compared >= 27


def test_kl_divergence_matches_r(r_values):
    for case in r_values["pairs"]:
        pair = case["x"], case["y"]
        assert_matches(mijax.kl_divergence(*pair), case["EntropyEstimation"]["KL.z"], case)
        assert_matches(mijax.kl_divergence(*pair, estimator="plugin"), case["entropy"]["KL.empirical"], case)
