"""The decision on sequencing depth, the recovery of counts, and default scans of transformed counts."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import mijax
from mijax.preprocessing.adjustment import preprocess_matrix
from mijax.preprocessing.counts import restore_counts
from mijax.preprocessing.floors import has_hidden_lattice


def draw_cells(rng, cell_count=500, gene_count=90, log_mean=-0.6):
    depths = rng.lognormal(0, 0.5, cell_count)
    return rng.poisson(np.outer(depths, rng.lognormal(log_mean, 1.1, gene_count).clip(0.05)))


def draw_bulk(rng, sample_count=120, gene_count=90):
    means = np.outer(rng.lognormal(0, 0.45, sample_count), rng.lognormal(5, 1.5, gene_count))
    return rng.poisson(means * rng.gamma(10, 0.1, means.shape))


def normalize(values, total=1e4):
    return values / values.sum(1, keepdims=True) * total


def standardize(values):
    return (values - values.mean(0)) / values.std(0)


def compute_pearson_residuals(counts):
    expected = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    return (counts - expected) / np.sqrt(expected + expected**2 / 100)


def regress_out_totals(counts):
    design, logged = np.c_[np.ones(len(counts)), counts.sum(1)], np.log1p(normalize(counts))
    return standardize(logged - design @ np.linalg.lstsq(design, logged)[0]).clip(-10, 10)


def summarize(data, **options):
    return preprocess_matrix(mijax.as_matrix(data), **options).summary


def assert_calibrated(data, **options):
    edges = mijax.scan(data, fdr=1, **options).edges
    assert (edges.qvalue <= 0.05).sum() <= 3
    assert (edges.pvalue <= 0.01).mean() <= 0.016


def get_pairs(edges):
    return set(zip(edges.source.astype(int), edges.target.astype(int), strict=True))


RNG = np.random.default_rng(0)
CELLS, BULK = draw_cells(RNG), draw_bulk(RNG)
TOTALS, LOGGED = CELLS.sum(1), np.log1p(normalize(CELLS))
LENGTHS = RNG.lognormal(0, 0.5, 90)
with np.errstate(divide="ignore"):
    RECOVERABLE = {
        "per 10,000": normalize(CELLS),
        "logged, float32": LOGGED.astype(np.float32),
        "logged, three decimals": LOGGED.round(3),
        "prior count": np.log2(normalize(CELLS, 1e6) + 0.25),
        "no prior count": np.log2(normalize(CELLS)),
        "logged only": np.log10(CELLS + 1),
        "voom": np.log2((CELLS + 0.5) / (TOTALS[:, None] + 1) * 1e6),
        "centered log ratios": np.log1p(CELLS) - np.log1p(CELLS).mean(1, keepdims=True),
        "square roots": np.sqrt(normalize(CELLS)),
        "logged TPM": np.log1p(normalize(CELLS / LENGTHS)),
        "standardized": standardize(LOGGED),
        "Pearson residuals": compute_pearson_residuals(CELLS),
    }


@pytest.mark.parametrize("form", RECOVERABLE)
def test_restore_counts_recovers_low_counts(form):
    restored = restore_counts(RECOVERABLE[form])
    is_low = CELLS.mean(0) < 1.5
    assert restored.kind == "counts_recovered"
    assert (restored.values.toarray() == CELLS)[:, is_low].mean() > 0.99


def test_restore_counts_rejects_the_grid_of_coarse_rounding():
    assert restore_counts(LOGGED.round(1)).kind != "counts_recovered"


@pytest.mark.parametrize("seed", range(10))
def test_scan_is_calibrated_on_random_transforms_of_independent_counts(seed):
    rng = np.random.default_rng(seed)
    draw = (draw_cells, draw_bulk)[seed % 2]
    values = draw(rng, int(rng.choice([100, 250, 500])), int(rng.integers(50, 100))).astype(float)
    steps = [
        lambda x: x / rng.lognormal(0, 0.5, x.shape[1]),
        lambda x: x / rng.lognormal(0, 0.05, x.shape),
        lambda x: normalize(x, 10 ** rng.integers(4, 7)),
        lambda x: np.log2(x + rng.choice([0.5, 1, 5])) if rng.random() < 0.7 else np.arcsinh(np.sqrt(x / 10)),
        lambda x: standardize(x).clip(-10, 10),
        lambda x: x.round(rng.integers(2, 5)),
        lambda x: np.c_[x, rng.normal(size=len(x))],
        lambda x: x.astype(np.float32),
    ]
    for step in steps:
        values = step(values) if rng.random() < 0.5 else values
    assert_calibrated(values)


@pytest.mark.parametrize(
    "values",
    [
        (CELLS > 0) * 1,
        CELLS.clip(max=3),
        regress_out_totals(CELLS),
        np.log2(BULK + 1).round(2),
        LOGGED.round(1),
    ],
    ids=["binarized", "capped", "regressed", "logged bulk", "one decimal"],
)
def test_scan_removes_the_edges_that_depth_causes(values):
    assert len(mijax.scan(values, depth="none").edges) > 10
    assert_calibrated(values)


def test_scan_gives_the_same_edges_at_each_scanpy_stage():
    rng = np.random.default_rng(1)
    rates = np.outer(rng.lognormal(0, 0.4, 500), rng.lognormal(-0.7, 0.8, 300))
    rates[:, :20] *= rng.lognormal(0, 0.7, (500, 1))
    counts = rng.poisson(rates)
    obs = pd.DataFrame({"total_counts": counts.sum(1)}).rename(str)
    counts, logged = counts[:, :90], np.log1p(normalize(counts))[:, :90]
    with_raw = anndata.AnnData(logged, obs)
    with_raw.raw = with_raw.copy()
    with_raw.X = standardize(logged)
    expected = mijax.scan(anndata.AnnData(sparse.csr_matrix(counts), obs)).edges
    assert len(expected) > 50
    for stage in (
        anndata.AnnData(logged, obs),
        anndata.AnnData(logged, obs, layers={"counts": counts}),
        with_raw,
    ):
        result = mijax.scan(stage)
        assert result.summary["adjustment"].depth_source == "the annotation 'total_counts'"
        pd.testing.assert_frame_equal(result.edges, expected, rtol=1e-6)
    scaled = get_pairs(mijax.scan(anndata.AnnData(standardize(logged).clip(-10, 10), obs)).edges)
    assert len(scaled & get_pairs(expected)) >= 0.9 * len(scaled | get_pairs(expected))


@pytest.mark.parametrize("depth_spread", [0, 0.05, 0.4])
@pytest.mark.parametrize("transform", [np.positive, np.sqrt, normalize])
def test_scan_keeps_a_program_in_a_third_of_the_genes(transform, depth_spread):
    rng = np.random.default_rng(2)
    means = (
        rng.lognormal(5, 0.5, 90) * rng.lognormal(0, depth_spread, (120, 1)) * rng.gamma(10, 0.1, (120, 90))
    )
    means[:, :30] *= rng.lognormal(0, 0.5, (120, 1))
    edges = mijax.scan(transform(rng.poisson(means))).edges
    is_true = (edges.source < 30) & (edges.target < 30)
    assert is_true.sum() > 0.95 * 30 * 29 / 2 and is_true.mean() > 0.85


def test_scan_keeps_the_order_of_values_beside_zeros():
    rng = np.random.default_rng(3)
    values = rng.normal(25, 1, (250, 60))
    values[:, 1] = values[:, 0] + rng.normal(0, 0.2, 250)
    edges = mijax.scan(values * (rng.random(values.shape) > rng.uniform(0.05, 0.35, (250, 1)))).edges
    assert get_pairs(edges) == {(0, 1)}


UNADJUSTED = {
    "genotypes": (RNG.binomial(2, RNG.uniform(0.05, 0.6, 100), (300, 100)), "absent"),
    "labels": (RNG.integers(10, size=(300, 100)), "absent"),
    "equal depths": (RNG.poisson(2, (500, 60)), "absent"),
    "factor of mixed signs": (
        RNG.normal(size=(100, 100)) + np.outer(RNG.normal(size=100), RNG.normal(0.3, 1, 100)),
        "absent",
    ),
    "zeros at random": (RNG.lognormal(size=(300, 100)) * (RNG.random((300, 100)) < 0.1), "absent"),
    "pathway": (RNG.normal(size=(200, 1)) + RNG.normal(0, 0.7, (200, 12)), "too_few_genes"),
}


@pytest.mark.parametrize("kind", UNADJUSTED)
def test_preprocess_matrix_leaves_values_without_depth_unchanged(kind):
    values, reason = UNADJUSTED[kind]
    result = preprocess_matrix(matrix := mijax.as_matrix(values))
    assert result.summary.depth == reason and not result.is_adjusted and result.values is matrix.values


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("formats/pbmc_raw.txt", "library_size"),
        ("single_cell/10x_v3_chr21/filtered_feature_bc_matrix.h5", "library_size"),
        ("formats/Leukemia_hgu95av2.gct.gz", "absent"),
        ("networks/bsubtilis/expression.tsv.gz", "absent"),
    ],
)
def test_preprocess_matrix_decides_on_real_files(shared, name, method):
    assert summarize(shared(f"data/{name}")).depth == method


@pytest.mark.parametrize(
    "values",
    [
        CELLS[:, np.argsort(-CELLS.sum(0))[:12]],
        compute_pearson_residuals(RNG.poisson(2.5 * RNG.lognormal(0, 0.5, (1000, 1)), (1000, 60))),
    ],
    ids=["small panel", "residuals without rare genes"],
)
def test_scan_raises_if_the_values_do_not_determine_depth(values):
    with pytest.raises(mijax.InputError, match="depth='none'"):
        mijax.scan(values)


@pytest.mark.parametrize(
    "depth", ["library_size", "genes_detected", TOTALS], ids=["library", "detected", "given"]
)
def test_scan_is_calibrated_with_each_depth_choice(depth):
    assert summarize(CELLS, depth=depth).depth == (depth if isinstance(depth, str) else "given")
    assert_calibrated(CELLS, depth=depth)


def test_preprocess_matrix_keeps_categorical_columns_out_of_the_recovery():
    table = pd.DataFrame(LOGGED).assign(kind=pd.Categorical(np.arange(500) % 3))
    values = preprocess_matrix(mijax.as_matrix(table[["kind", *range(90)]])).source_values
    np.testing.assert_array_equal(values, np.c_[np.arange(500) % 3, CELLS])


def test_scan_recovers_the_counts_of_a_second_matrix():
    options = {"fdr": 1, "depth": TOTALS}
    normalized = mijax.scan(LOGGED[:, :45], against=LOGGED[:, 45:], **options).edges
    counts = mijax.scan(CELLS[:, :45], against=CELLS[:, 45:], **options).edges
    np.testing.assert_allclose(normalized.pvalue, counts.pvalue, rtol=1e-6)


@pytest.mark.parametrize("gene_count", [3, 10])
@pytest.mark.parametrize("hidden_factors", [0, 1])
def test_scan_measures_depth_on_the_second_matrix_if_the_first_is_small(gene_count, hidden_factors):
    panel, others = slice(gene_count), slice(gene_count, None)
    table, options = pd.DataFrame(CELLS).add_prefix("gene"), {"fdr": 1, "hidden_factors": hidden_factors}
    result = mijax.scan(table.iloc[:, panel], against=table.iloc[:, others], **options)
    swapped = mijax.scan(table.iloc[:, others], against=table.iloc[:, panel], **options)
    assert result.summary["adjustment"].depth == "library_size"
    assert (result.edges.qvalue <= 0.05).sum() <= 1
    np.testing.assert_allclose(np.sort(result.edges.pvalue), np.sort(swapped.edges.pvalue), rtol=1e-4)


def test_scan_excludes_a_depth_measure_in_a_small_first_matrix():
    traits = pd.DataFrame({"reads": TOTALS, "age": np.random.default_rng(0).normal(size=500)})
    assert set(mijax.scan(traits, against=pd.DataFrame(CELLS), fdr=1).edges.source) == {"age"}


@pytest.mark.parametrize(
    ("depth", "message"),
    [
        ("library", "Choose one of"),
        (None, "Choose one of"),
        (np.ones(7), "one row for each"),
        (-np.ones(100), "zero or more"),
        (np.r_[np.nan, np.ones(99)], "missing"),
        ("library_size", "zero or more"),
    ],
)
def test_preprocess_matrix_rejects_an_invalid_depth(depth, message):
    with pytest.raises(mijax.InputError, match=message):
        summarize(UNADJUSTED["factor of mixed signs"][0], depth=depth)


def draw_two_group_tpm(seed):
    """Return counts, their TPM and the groups, which differ in the genes' means and 3-fold in depth."""
    rng, groups = np.random.default_rng(seed), np.arange(600) % 2
    depths = rng.lognormal(np.log(3) * groups, 0.5)
    means = rng.lognormal(-0.5, 1.2, 120) * rng.lognormal(0, 0.7, 120) ** groups[:, None]
    counts = rng.poisson(depths[:, None] * means * rng.gamma(5, 0.2, means.shape))
    return counts, normalize(counts / rng.lognormal(0, 0.6, 120), 1e6), groups


@pytest.mark.parametrize("transform", [np.positive, np.log1p])
@pytest.mark.parametrize("seed", range(3))
def test_restore_counts_recovers_tpm_of_groups_with_different_depths(seed, transform):
    counts, tpm, _ = draw_two_group_tpm(seed)
    restored = restore_counts(transform(tpm))
    assert restored.kind == "counts_recovered"
    assert (restored.values.toarray() == counts).mean() > 0.98


def test_scan_is_calibrated_on_tpm_with_a_group_covariate():
    _, tpm, groups = draw_two_group_tpm(0)
    assert_calibrated(tpm, covariates=groups)


@pytest.mark.parametrize("sample_count", [12, 24])
def test_few_samples_of_real_arrays_are_not_taken_for_residuals_of_counts(shared, sample_count):
    rng = np.random.default_rng(0)
    values = mijax.read_matrix(shared("data/networks/bsubtilis/expression.tsv.gz")).values
    assert not any(
        has_hidden_lattice(rng.choice(values, sample_count, replace=False)[:, ::6]) for _ in range(40)
    )


def draw_arrays(rng, sample_count, gene_count=300):
    """Return log intensities with programs of both signs, and a weak shift of each sample's mean."""
    programs = rng.normal(size=(sample_count, 4)) @ rng.normal(0, 0.12, (4, gene_count))
    noise = rng.normal(0, 0.1, (sample_count, gene_count))
    return rng.uniform(4, 12, gene_count) + programs + noise + rng.normal(0, 0.1, (sample_count, 1))


def normalize_quantiles(values):
    return np.sort(values, axis=1).mean(0)[values.argsort(1).argsort(1)]


def count_adjusted(matrices):
    return sum(summarize(values).depth != "absent" for values in matrices)


@pytest.mark.parametrize("sample_count", [12, 16, 24])
def test_preprocess_matrix_leaves_few_samples_of_arrays_unadjusted(sample_count):
    rng = np.random.default_rng(0)
    assert count_adjusted(draw_arrays(rng, sample_count) for _ in range(40)) <= 2


@pytest.mark.parametrize("sample_count", [12, 24])
def test_preprocess_matrix_finds_depth_in_few_samples_without_zeros(sample_count):
    rng = np.random.default_rng(0)
    logged = (np.log(draw_bulk(rng, sample_count) + 1.5) for _ in range(10))
    shifted = (draw_arrays(rng, sample_count) + rng.normal(0, 0.45, (sample_count, 1)) for _ in range(10))
    assert count_adjusted(logged) == count_adjusted(shifted) == 10


ARRAY_FORMS = {
    "quantile normalized": normalize_quantiles,
    "quantile normalized, linear": lambda values: normalize_quantiles(2**values),
    "equal mean logarithms": lambda values: values - values.mean(1, keepdims=True) + 8,
    "one decimal": lambda values: values.round(1),
}


@pytest.mark.parametrize("sample_count", [12, 60])
@pytest.mark.parametrize("form", ARRAY_FORMS)
def test_preprocess_matrix_does_not_take_arrays_for_normalized_counts(form, sample_count):
    values = ARRAY_FORMS[form](draw_arrays(np.random.default_rng(1), sample_count))
    assert summarize(values).depth == "absent"


def test_restore_counts_does_not_find_a_fixed_total_by_chance():
    rng = np.random.default_rng(0)
    assert {restore_counts(rng.normal(8, 1, (12, 40))).kind for _ in range(200)} == {"original"}


def test_restore_counts_renormalizes_shares_of_few_samples():
    assert restore_counts(np.log2(normalize(BULK[:12], 1e6) + 1)).kind == "renormalized"
