"""The three analyses of Brillinger (2004) on real data, and the manual's figures."""

from pathlib import Path

import numpy as np
import pandas as pd

import mijax
from benchmarks.harness import IMAGES, SHARED, report

SOCCER = "data/soccer/soccer_2001_02.csv"
SPIKES = "data/spikes/purkinje_ctl.txt"
FIRES = "data/fires/vwfrd_v2.5.8.csv.gz"
INDICES = {"KBDI": "Keetch-Byram", "DF_SFC": "drought factor", "FFDI": "FFDI", "GFDI": "GFDI"}


def rank_home_advantage(path: Path) -> pd.DataFrame:
    """By country, the MI between playing at home and scoring 0, 1, 2, 3 or more goals."""
    teams = pd.read_csv(path).melt("country", ["home_goals", "away_goals"], "side", "goals")
    teams["goals"] = teams["goals"].clip(upper=4)
    return mijax.mi_by_group(teams, "side", "goals", by="country", bins=5)


def read_spike_intervals(path: Path) -> np.ndarray:
    """Read the intervals between spikes, rounded to the clock's resolution to preserve ties."""
    return np.diff(np.loadtxt(path)).round(6)


def compare_fire_indices(path: Path) -> pd.DataFrame:
    """Four indices from the historical weather grid, against growing past 100 hectares."""
    fires = pd.read_csv(path)
    indices = pd.DataFrame({name: fires[f"{column}_historical"] for column, name in INDICES.items()})
    return mijax.compare_links(indices, fires["uncontrolled_within_100_ha"])


def main() -> None:
    from matplotlib import pyplot

    soccer = rank_home_advantage(SHARED / SOCCER)
    for row in soccer.itertuples():
        report(f"soccer, {row.country} (critical value {row.critical:.4f})", row.mi, "nats")
    intervals = read_spike_intervals(SHARED / SPIKES)
    lagged = mijax.lagged_mi(intervals, lags=30, alpha=0.01)
    for lag in np.flatnonzero(lagged.pvalue <= 0.01):
        label = f"r2 {lagged.r2[lag]:.4f}, simultaneous p {lagged.simultaneous_pvalue[lag]:.3f}"
        report(f"Purkinje cell, lag {lagged.lags[lag]} ({label})", lagged.mi[lag], "nats")
    fires = compare_fire_indices(SHARED / FIRES)
    for row in fires.itertuples():
        label = f"kernel {row.nonparametric:.4f}, efficiency {row.efficiency:.2f}"
        report(f"fires, {row.variable}, {row.link} ({label})", row.mi, "nats")

    panels = mijax.plot.plot_lagged_mi(lagged, series=intervals)
    panels[2].set(yscale="log", ylabel="interval (s)", xlabel="spike")
    figures = {
        "soccer": mijax.plot.plot_ranking(soccer),
        "spikes": panels[0],
        "fires": mijax.plot.plot_links(fires),
    }
    for name, ax in figures.items():
        ax.figure.savefig(IMAGES / f"brillinger-{name}.png", dpi=100)
        pyplot.close(ax.figure)


if __name__ == "__main__":
    main()
