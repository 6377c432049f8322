"""Reported over true p-values, for three statistics on margins from every regime.

The true values take several minutes. ``--cache FILE`` stores them, ``--figure FILE`` plots the result, and
``--fraction F`` runs only that fraction of the random margins.
"""

import argparse
import itertools
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.calibration_margins import Case, generate_fixed_cases, generate_random_cases
from benchmarks.calibration_truth import compute_true_points
from benchmarks.harness import report
from mijax.estimators.statistics import STATISTICS
from mijax.nulls.strata import compute_stratified_log_pvalues
from mijax.nulls.tails import chi2_logsf

#: The maximum length of the Markov chain for one case.
MAX_MOVES = 40_000_000


def read_cache(cache: Path | None) -> dict[str, list]:
    return dict(map(json.loads, cache.read_text().splitlines())) if cache and cache.exists() else {}


def measure_pvalues(cases: Iterable[Case], cache: Path | None) -> pd.DataFrame:
    """Return one row per case and level, with the true, calibrated and asymptotic p-values."""
    cached, frames = read_cache(cache), []
    for case in cases:
        rows, columns = np.array(case.rows), np.array(case.columns)
        name = str((case.rows, case.columns, case.statistic))
        if name not in cached:
            cached[name] = compute_true_points(rows, columns, case.statistic, MAX_MOVES * case.may_sample)
            if cache:
                with cache.open("a") as file:
                    print(json.dumps([name, cached[name]]), file=file)
        if not cached[name]:
            continue
        values, true, _ = np.array(cached[name]).T
        margins = (np.broadcast_to(margin, (len(values), *margin.shape)) for margin in (rows, columns))
        dof = len(rows) * (rows.shape[1] - 1) * (columns.shape[1] - 1)
        fields = {
            "true": true,
            "calibrated": np.exp(
                compute_stratified_log_pvalues(*margins, values, STATISTICS[case.statistic])
            ),
            "asymptotic": np.exp(chi2_logsf(values, dof)),
            "margins": str((case.rows, case.columns)),
        }
        frames.append(pd.DataFrame(fields).assign(regime=case.regime, statistic=case.statistic))
    return pd.concat(frames, ignore_index=True)


def plot_ratios(results: pd.DataFrame, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(2, 3, figsize=(9, 5.2), sharex=True, sharey=True, layout="constrained")
    titles = {"g": "G", "zhang": "Zhang", "pearson": "Pearson"}
    for row, method in zip(panels, ("asymptotic", "calibrated"), strict=True):
        for panel, (statistic, title) in zip(row, titles.items(), strict=True):
            for _, curve in results[results.statistic == statistic].groupby("margins"):
                ratio = np.maximum(curve[method] / curve.true, 1e-30)
                panel.loglog(curve.true, ratio, color="#1f5f9e", alpha=0.4, linewidth=0.7)
            panel.axhspan(0.8, 1.6, color="#f2c14e", alpha=0.5, linewidth=0)
            panel.set(title=f"{title}, {method}", xlim=(1, 5e-11), ylim=(0.01, 100))
            panel.minorticks_off()
        row[0].set_ylabel("reported / true p-value")
    panels[1, 1].set_xlabel("true p-value")
    figure.savefig(path, dpi=80)


def report_ratios(results: pd.DataFrame) -> None:
    ratios = results.calibrated / results.true
    in_band = (results.asymptotic / results.true).between(0.8, 1.6)
    regimes = results.assign(ratio=ratios, is_under_limit=ratios < 1.6, in_band=in_band).groupby(
        "regime", sort=False
    )
    table = regimes.agg(
        margins=("margins", "nunique"),
        pvalues=("ratio", "size"),
        minimum=("ratio", "min"),
        median=("ratio", "median"),
        maximum=("ratio", "max"),
        under_1_6=("is_under_limit", "mean"),
        asymptotic_in_band=("in_band", "mean"),
    )
    print(table.round(2).to_string(), end="\n\n")
    report("margin pairs", results.margins.nunique(), at_least=40)
    report("p-values compared", len(results))
    report("  of which below 1e-8", (results.true < 1.01e-8).sum())
    report("minimum reported / true", ratios.min(), at_least=0.8)
    report("share of ratios under 1.6", (ratios < 1.6).mean(), at_least=0.9)
    report("share of asymptotic ratios from 0.8 to 1.6", in_band.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--figure", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="of the random margins")
    parser.add_argument("--fraction", type=float, help="of the random margins; omits the fixed ones")
    options = parser.parse_args()
    fixed_cases = () if options.fraction else generate_fixed_cases()
    results = measure_pvalues(
        itertools.chain(fixed_cases, generate_random_cases(options.seed, options.fraction or 1)),
        options.cache,
    )
    report_ratios(results)
    if options.figure:
        plot_ratios(results[~results.regime.str.startswith("random")], options.figure)


if __name__ == "__main__":
    main()
