import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import mijax
from mijax.cli.main import run

GENE_COUNT, SAMPLE_COUNT = 40, 150


@pytest.fixture(scope="module")
def planted():
    return mijax.planted_network(GENE_COUNT, SAMPLE_COUNT, seed=3)


@pytest.fixture(scope="module")
def regulators(planted):
    return [*planted.edges["source"].unique(), *planted.data.columns[-3:]]


@pytest.fixture(scope="module")
def network(planted, regulators):
    return mijax.infer_network(planted.data, regulators=regulators)


def list_pairs(edges):
    return list(zip(edges["source"], edges["target"], strict=True))


def test_infer_network_ranks_planted_edges_high(planted, regulators, network):
    edges = network.edges
    assert edges["score"].is_monotonic_decreasing
    assert set(edges["source"]) <= set(regulators)
    best = set(list_pairs(edges.head(2 * len(planted.edges))))
    assert np.mean([pair in best for pair in list_pairs(planted.edges)]) > 0.8
    assert network.summary["directed"] and edges.attrs["directed"]
    assert network.summary["edges"] == len(edges)


def test_edge_tests_equal_a_scans_and_qvalues_are_never_smaller(planted, regulators, network):
    scanned = mijax.scan(planted.data, regulators=regulators, fdr=1).edges
    both_directions = pd.concat([scanned, scanned.rename(columns={"source": "target", "target": "source"})])
    both = network.edges.merge(both_directions, on=["source", "target"], validate="1:1")
    assert len(both) == len(network.edges)
    for column in ("mi", "standard_error", "log10_pvalue", "spearman", "n"):
        np.testing.assert_allclose(both[f"{column}_x"], both[f"{column}_y"], rtol=1e-12)
    assert (both["qvalue_x"] >= both["qvalue_y"] * (1 - 1e-12)).all()


def test_without_regulators_each_pair_appears_once(planted):
    edges, summary = mijax.infer_network(planted.data)
    assert len(set(map(frozenset, list_pairs(edges)))) == len(edges)
    assert not summary["directed"] and not edges.attrs["directed"]


def test_fdr_and_top_truncate_the_ranking_and_are_counted(planted, regulators, network):
    edges, summary = mijax.infer_network(planted.data, regulators=regulators, fdr=0.05, top=3)
    significant = network.edges.query("qvalue <= 0.05").reset_index(drop=True)
    pd.testing.assert_frame_equal(edges, significant.head(3))
    assert (summary["chosen"], summary["significant"]) == (len(network.edges), len(significant))


def test_stability_is_high_for_strong_edges_and_determined_by_the_seed(planted, regulators):
    noisy = planted.data + 0.8 * np.random.default_rng(9).normal(size=planted.data.shape)
    first, repeated, other = (
        mijax.infer_network(noisy, regulators=regulators, resamples=6, seed=seed).edges for seed in (1, 1, 2)
    )
    pd.testing.assert_frame_equal(first, repeated)
    assert not first["stability"].equals(other["stability"])
    assert first["stability"][0] > 0.8
    assert first["stability"].tail(10).mean() < 0.2


def test_covariates_remove_the_edge_that_a_batch_shift_creates():
    generator, batch = np.random.default_rng(0), np.arange(SAMPLE_COUNT) % 2
    values = generator.normal(size=(SAMPLE_COUNT, 12))
    values[:, :2] += 6 * batch[:, None]
    values[:, 3] += 0.6 * values[:, 2]
    unadjusted, adjusted = (mijax.infer_network(values, covariates=given).edges for given in (None, batch))
    assert set(list_pairs(unadjusted)[0]) == {0, 1}
    assert set(list_pairs(adjusted)[0]) == {2, 3}


@pytest.mark.parametrize("make_seed", [jax.random.key, np.random.default_rng])
def test_seed_accepts_keys_and_generators(planted, regulators, make_seed):
    options = {"regulators": regulators, "resamples": 1}
    first = mijax.infer_network(planted.data, seed=make_seed(1), **options)
    repeated = mijax.infer_network(planted.data, seed=first.summary["seed"], **options)
    pd.testing.assert_frame_equal(first.edges, repeated.edges)


@pytest.mark.parametrize("depth", ["none", "library_size"])
def test_sparse_input_gives_the_same_network_as_dense_input(planted, depth):
    generator = np.random.default_rng(0)
    rates = np.exp(stats.zscore(planted.data.to_numpy()) + generator.normal(-1, 0.3, (SAMPLE_COUNT, 1)))
    counts = generator.poisson(rates)
    assert (counts == 0).mean() > 0.5
    dense, stored = (mijax.infer_network(x, depth=depth).edges for x in (counts, sparse.csr_array(counts)))
    assert len(dense) > GENE_COUNT
    pd.testing.assert_frame_equal(dense, stored)


def test_default_score_ranks_direct_edges_above_those_between_targets():
    generator = np.random.default_rng(0)
    values = generator.normal(size=(SAMPLE_COUNT, GENE_COUNT))
    values[:, 1:8] += 1.5 * values[:, :1]
    edges = mijax.infer_network(values, regulators=np.arange(GENE_COUNT)).edges
    assert set(list_pairs(edges.head(7))) == {(0, target) for target in range(1, 8)}


def test_decoupler_recovers_regulator_activity_from_regulons():
    decoupler = pytest.importorskip("decoupler")
    generator = np.random.default_rng(0)
    values = generator.normal(size=(SAMPLE_COUNT, GENE_COUNT))
    values[:, 2:26] += values[:, :2].repeat(12, axis=1) * np.tile([1.5, -1.5], 12)
    data = pd.DataFrame(values).add_prefix("G").rename(index=str)
    regulons = mijax.infer_network(data, regulators=["G0", "G1"]).regulons(max_targets=10)
    assert regulons.groupby("source").size().tolist() == [10, 10]
    activities, _ = decoupler.mt.ulm(data, regulons)
    assert (activities.corrwith(data[["G0", "G1"]]) > 0.85).all()


def test_format_1_checkpoint_resumes_with_its_method_and_test(tmp_path):
    saved = shutil.copytree(Path(__file__).parents[1] / "scanning/checkpoint_format_1", tmp_path / "saved")
    data, directory = np.loadtxt(saved / "data.csv", delimiter=","), saved / "network"
    files = {path: path.read_bytes() for path in directory.iterdir()}
    resumed = mijax.infer_network(data, checkpoint=directory, tile_size=3)
    expected = mijax.infer_network(data, method="context", test="g", tile_size=3)
    pd.testing.assert_frame_equal(resumed.edges, expected.edges)
    assert resumed.summary["tiles_resumed"] == 2
    assert any("method='context'" in note for note in resumed.summary["notes"])

    changed = mijax.infer_network(data, checkpoint=directory, tile_size=3, max_regulators=2)
    assert changed.summary["tiles_resumed"] == 0 and "recomputed" in changed.summary["notes"][-1]
    assert files == {path: path.read_bytes() for path in files}


def test_edges_do_not_depend_on_tiles_checkpoint_or_workers(planted, tmp_path):
    pytest.importorskip("distributed")
    options = {"prune": True, "tile_size": 16}
    untiled, tiled = (
        mijax.infer_network(planted.data, prune=True),
        mijax.infer_network(planted.data, **options),
    )
    pd.testing.assert_frame_equal(untiled.edges, tiled.edges, rtol=1e-6)
    on_workers = mijax.infer_network(planted.data, workers=1, checkpoint=tmp_path, **options)
    saved = sorted(tmp_path.glob("*.npz"))
    for path in saved[::2]:
        path.unlink()
    resumed = mijax.infer_network(planted.data, checkpoint=tmp_path, **options)
    assert resumed.summary["tiles_resumed"] == len(saved) // 2
    for result in (on_workers, resumed):
        pd.testing.assert_frame_equal(result.edges, tiled.edges, check_exact=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "aracne"}, "Choose one of"),
        ({"tolerance": 0.1}, "Set prune"),
        ({"prune": True, "max_regulators": 5000}, "at most 1000"),
        ({"splines": 3, "degree": 3}, "degree must"),
    ],
)
def test_infer_network_raises_for_invalid_options(planted, options, message):
    with pytest.raises(mijax.InputError, match=message):
        mijax.infer_network(planted.data, **options)


def test_network_command_writes_an_export_and_a_report(planted, regulators, network, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    planted.data.T.to_csv("genes.csv")
    (tmp_path / "tfs.txt").write_text("\n".join(regulators))
    command = "network genes.csv --regulators tfs.txt -o net.tsv --format pyscenic --report net.html"
    assert run(command.split()) == 0
    written = pd.read_csv("net.tsv", sep="\t")
    assert list(zip(written["TF"], written["target"], strict=True)) == list_pairs(network.edges)
    assert network.edges["target"][0] in (tmp_path / "net.html").read_text()
