"""Average precision of each network method on data with a known network, and the default's time.

``--trees`` adds extra trees on the small sets, which takes a minute.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.metrics import average_precision_score

import mijax
from benchmarks.harness import best_time, report
from benchmarks.network_data import (
    Problem,
    load_bsubtilis,
    load_development_set,
    load_dream4,
    simulate_cascade,
)

CONFIGURATIONS: dict[str, dict] = {
    "default": {},
    "default, pruned": {"prune": True},
    "context": {"method": "context"},
    "clr": {"method": "clr"},
    "mrnet": {"method": "mrnet"},
    "mi": {"method": "mi"},
}
#: Each set's loader, and the highest average precision of four baselines, as recorded with the data:
#: Spearman's correlation with and without CLR, a random forest as in GENIE3 and boosting as in GRNBoost2.
PUBLIC_SETS = {
    "B. subtilis": (load_bsubtilis, 0.068),
    "DREAM4 1": (partial(load_dream4, 1), 0.155),
    "DREAM4 2": (partial(load_dream4, 2), 0.154),
    "DREAM4 3": (partial(load_dream4, 3), 0.231),
    "S. aureus": (partial(load_development_set, "saureus"), 0.035),
    "yeast": (partial(load_development_set, "yeast_stress"), 0.007),
    "dendritic cells, STRING": (partial(load_development_set, "mdc_string"), 0.030),
    "dendritic cells, ChIP": (partial(load_development_set, "mdc_chip"), 0.019),
    "embryonic stem cells": (partial(load_development_set, "scode_mesc"), 0.137),
    "SERGIO counts": (partial(load_development_set, "sergio_counts"), 0.069),
}
MAX_TREE_GENES = 400


def compute_average_precision(edges: pd.DataFrame, truth: pd.DataFrame) -> float:
    """Score all regulator × gene pairs of two different genes. Pairs without an edge rank last."""
    scores = edges.pivot(index="source", columns="target", values="score").reindex_like(truth).fillna(0)
    mask = truth.index.to_numpy()[:, None] != truth.columns.to_numpy()
    return average_precision_score(truth.to_numpy()[mask], scores.to_numpy()[mask])


def fit_extra_trees(problem: Problem) -> pd.DataFrame:
    """Return GENIE3's importances: 100 trees per target, with sqrt(regulators) features per split."""
    parts = []
    for target in problem.truth.columns:
        sources = problem.truth.index.drop(target, errors="ignore")
        forest = ExtraTreesRegressor(100, max_features="sqrt", random_state=0)
        forest.fit(problem.expression[sources].to_numpy(), problem.expression[target].to_numpy())
        parts.append(
            pd.DataFrame({"source": sources, "target": target, "score": forest.feature_importances_})
        )
    return pd.concat(parts)


def infer_edges(problem: Problem, **options: object) -> pd.DataFrame:
    return mijax.infer_network(problem.expression, regulators=problem.truth.index, **options).edges


def measure_precisions(name: str, problem: Problem) -> dict[str, float]:
    # The scores do not depend on the test, so the quickest one serves.
    rankings = {label: infer_edges(problem, test="monotone", **x) for label, x in CONFIGURATIONS.items()}
    if "--trees" in sys.argv and problem.truth.shape[1] <= MAX_TREE_GENES:
        rankings["extra trees"] = fit_extra_trees(problem)
    precisions = {label: compute_average_precision(edges, problem.truth) for label, edges in rankings.items()}
    for label, precision in precisions.items():
        report(f"average precision, {name}: {label}", precision)
    return precisions


def measure_time() -> None:
    """The ratio is to ``method="context"``, which is the default without its conditional term."""
    problem, values = load_bsubtilis(), np.random.default_rng(0).normal(size=(200, 6000))
    workloads = {
        "B. subtilis": partial(infer_edges, problem),
        "6,000 genes × 200 samples, no regulators": partial(mijax.infer_network, values),
    }
    for name, run in workloads.items():
        default_time, context_time = (best_time(partial(run, method=method)) for method in (None, "context"))
        report(f"time, {name}", default_time, "s")
        report(f"time over that of the context score, {name}", default_time / context_time, at_most=2)


def main() -> None:
    ratios = pd.DataFrame(
        pd.Series(measure_precisions(name, load())) / baseline
        for name, (load, baseline) in PUBLIC_SETS.items()
    )
    for label in CONFIGURATIONS:
        target = 1.15 if label == "default" else None
        report(f"geometric mean over the best baseline: {label}", gmean(ratios[label]), at_least=target)
    measure_precisions("simulated intensities", simulate_cascade(12))
    measure_precisions("simulated counts", simulate_cascade(14, sample_count=400, counts=True))
    measure_time()


if __name__ == "__main__":
    main()
