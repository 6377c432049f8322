from contextlib import closing

import numpy as np
import pytest
from scipy import stats

from mijax.engine import edge_store, screening
from mijax.engine.edge_store import EdgeStore, argsort_stable
from mijax.engine.operands import concatenate_columns, take_rows
from mijax.engine.selection import PvalueSample, Selection


def test_argsort_stable_matches_numpy_on_ties_and_adjacent_floats():
    rng = np.random.default_rng(0)
    values = rng.choice([-np.inf, -1.5, -0.0, 0.0, 1e-300, 1.0, np.inf], 5000)
    values *= 1 + rng.integers(4, size=5000) * 2.0**-52
    assert np.array_equal(argsort_stable(values), np.argsort(values, kind="stable"))


@pytest.mark.parametrize("seed", range(12))
def test_edge_store_matches_lexsort_and_scipy_qvalues_for_any_run_size(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(edge_store, "RUN_SIZE", int(rng.choice([64, 500, 5000])))
    monkeypatch.setattr(edge_store, "_SAMPLES_PER_RUN", 16)
    size, decimals = int(rng.choice([0, 1, 700, 2000])), int(rng.choice([0, 2, 15]))
    sources, targets = np.divmod(rng.choice(2**40, size, replace=False), 2**20)
    edges = {
        "source": sources.astype(np.int32) // 2 ** int(rng.choice([0, 18])),
        "target": targets.astype(np.int32),
        "mi": np.where(rng.random(size) < 0.01, np.nan, rng.normal(size=size).round(decimals)),
        "log_pvalue": -rng.exponential(4, size).round(decimals),
    }
    with closing(EdgeStore("mi", memory_limit=int(rng.choice([0, 20_000, 10**9])))) as store:
        store.load(
            (take_rows(edges, rows) for rows in np.array_split(np.arange(size), 5)), index_pvalues=True
        )
        store.assign_exact_qvalues(size)
        merged = concatenate_columns(list(store.iterate(lambda part: part["target"] % 3 > 0)))
    edges["qvalue"] = stats.false_discovery_control(np.exp(edges["log_pvalue"]))
    order = np.lexsort((edges["target"], edges["source"], -edges["mi"]))
    for name, column in take_rows(edges, order[edges["target"][order] % 3 > 0]).items():
        np.testing.assert_allclose(merged[name], column, rtol=1e-14)


def draw_pvalues(rng, size):
    return rng.random(size) ** np.where(rng.random(size) < rng.random() ** 2, rng.uniform(1, 20), 1)


def make_pilot(pvalues, size):
    return screening.Pilot(np.log(np.sort(pvalues[:size])), np.zeros(size), len(pvalues))


def test_pilot_bounds_enclose_the_bh_cutoff():
    rng = np.random.default_rng(0)
    for _ in range(50):
        pvalues = draw_pvalues(rng, 50_000)
        cutoff = pvalues[stats.false_discovery_control(pvalues) <= 0.05].max(initial=0)
        pilot = make_pilot(pvalues, 5000)
        assert np.exp(screening.bound_significant_pvalue(pilot, Selection())) <= cutoff
        assert cutoff <= np.exp(screening.bound_bh_cutoff(pilot, 0.05))


def test_sampled_qvalues_are_never_below_exact_and_at_most_ten_percent_above():
    rng, size = np.random.default_rng(0), 3_000_000
    pvalues = rng.random(size) ** np.where(rng.random(size) < 0.7, 12, 1)
    qvalues, pilot = stats.false_discovery_control(pvalues), make_pilot(pvalues, size // 500)
    thresholds = screening.plan_sampling(pilot, screening.bound_bh_cutoff(pilot, 0.05))
    edges = dict(zip(("source", "target"), np.divmod(np.arange(size), 2000), strict=True))
    edges = take_rows(edges | {"log_pvalue": np.log(pvalues)}, np.log(pvalues) <= thresholds.log_pvalues[-1])
    weights = thresholds.compute_weights(edges)
    sample = PvalueSample(edges["log_pvalue"][weights > 0], weights[weights > 0], size)
    checked = np.flatnonzero(qvalues <= 0.05)[::20]
    ratios = sample.bound_qvalues(np.log(pvalues[checked])) / qvalues[checked]
    assert np.count_nonzero(weights) < len(weights) / 4
    assert 1 - 1e-12 <= ratios.min() <= ratios.max() <= 1.1
    assert sample.estimate_significant_count(Selection()) == pytest.approx((qvalues <= 0.05).sum(), rel=0.02)
