"""`scan` and `pairwise` beside a compiled histogram loop on the same bins, SciPy and the packaged peers."""

import argparse
import functools
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy import stats

import mijax
from benchmarks.harness import report, seconds
from benchmarks.peers import PEERS, histogram_loop
from benchmarks.workloads import REAL_FILES, STANDARD, Workload, random_workloads

_PEER_WORK = 1e9  # Pairs × samples.
#: Options, and the largest multiple of the loop's time that they may take on the ALL arrays.
_REAL_SCANS = (({}, 2), ({"test": "g"}, 1), ({"top": 10_000}, 0.67), ({"top_per_gene": 10}, 1))


def time_in_turns(calls: dict[str, Callable[[], object]], round_count: int) -> pd.DataFrame:
    """Return the seconds of each call in each round. Taking turns exposes all to the same noise."""
    return pd.DataFrame([{name: seconds(call) for name, call in calls.items()} for _ in range(round_count)])


def make_loop(values: np.ndarray, bins: int | None) -> Callable[[], np.ndarray]:
    return histogram_loop(np.asarray(mijax.discretize(values, bins=bins)).clip(0))  # Missing values: bin 0.


def scan_with_spearman(values: np.ndarray) -> pd.DataFrame:
    """Return the pairs that Spearman's test finds at FDR 0.05, strongest first, in NumPy and SciPy."""
    scores, dof = stats.zscore(stats.rankdata(values, axis=0)) / len(values) ** 0.5, len(values) - 2
    correlations = scores.T @ scores
    critical_t = stats.t.isf(0.025, dof)  # Only these pairs can pass, so only they need a p-value.
    sources, targets = np.nonzero(
        np.triu(abs(correlations) >= critical_t / np.hypot(critical_t, dof**0.5), 1)
    )
    r = correlations[sources, targets].clip(-1 + 1e-16, 1 - 1e-16)
    pvalues = 2 * stats.t.sf(abs(r) * np.sqrt(dof / (1 - r * r)), dof)
    qvalues = stats.false_discovery_control(pvalues) * (len(scores.T) * (len(scores.T) - 1) / 2 / len(r))
    edges = pd.DataFrame({"source": sources, "target": targets, "r": r, "pvalue": pvalues, "qvalue": qvalues})
    return edges[qvalues <= 0.05].sort_values("pvalue")


def time_real_data(name: str, round_count: int) -> None:
    matrix = mijax.read_matrix(REAL_FILES[name])
    labels = [
        f"scan({', '.join(f'{key}={value!r}' for key, value in options.items())})"
        for options, _ in _REAL_SCANS
    ]
    calls = {
        "loop": make_loop(matrix.values, None),
        "Spearman in SciPy": lambda: scan_with_spearman(matrix.values),
    }
    for label, (options, _) in zip(labels, _REAL_SCANS, strict=True):
        calls[label] = functools.partial(mijax.scan, matrix, progress=False, **options)
    times = time_in_turns(calls, round_count)
    report(
        f"{name}, {len(matrix.variables):,} genes, n = {len(matrix.samples)}: loop", times["loop"].min(), "s"
    )
    targets = {label: target for label, (_, target) in zip(labels, _REAL_SCANS, strict=True) if name == "ALL"}
    for label in list(calls)[1:]:
        description = f"  {label}; first call {times[label][0]:.2f} s, best {times[label].min():.2f} s"
        report(
            description, times[label].min() / times["loop"].min(), "× loop's time", at_most=targets.get(label)
        )


def time_workload(workload: Workload, targets: dict[str, float], round_count: int) -> pd.Series:
    """Return each call's pairs per second."""
    values, bins = workload.values(), workload.bins
    scan = functools.partial(mijax.scan, values, bins=bins, depth="none", progress=False)  # As the loop.
    calls = {"loop": make_loop(values, bins), "pairwise": lambda: mijax.pairwise(values, bins=bins)}
    times = time_in_turns(calls | {"g": lambda: scan(test="g", top=10_000), "adaptive": scan}, round_count)
    rates = workload.pairs / times.min()
    report(f"{workload}: loop", rates["loop"] / 1e6, "M pairs/s")
    for name in times.columns[1:]:
        description = f"  {name}, {rates[name] / 1e6:.3g} M pairs/s; "
        description += f"first call {times[name][0]:.2f} s, best {times[name].min():.2f} s"
        report(description, rates[name] / rates["loop"], "× loop", at_least=targets.get(name))
    return rates


def time_fastest_peer(workload: Workload) -> float:
    """Return pairs per second, on as many of the genes as takes the peers a few seconds."""
    subset = workload._replace(genes=min(workload.genes, int((2 * _PEER_WORK / workload.samples) ** 0.5)))
    codes, rates = np.asarray(mijax.discretize(subset.values(), bins=subset.bins)), []
    for peer in PEERS:
        try:
            rates.append(subset.pairs / peer(codes))
        except ImportError:
            print(f"  {peer.__name__} is not installed")
        else:
            report(f"  {peer.__name__}", rates[-1] / 1e6, "M pairs/s")
    return max(rates)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--real", nargs="*", default=[name for name, path in REAL_FILES.items() if path.exists()]
    )
    parser.add_argument("--workloads", default="ABC", help="which of A, B and C")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--shapes", type=int, default=16, help="how many random shapes")
    parser.add_argument("--seed", type=int, default=0, help="of the random shapes")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    for name in options.real:
        time_real_data(name, options.rounds)
    for name in options.workloads:
        print(f"Workload {name}")
        rates = time_workload(STANDARD[name], {"pairwise": 3, "g": 4}, options.rounds)
        if not options.no_peers:
            peer_rate = time_fastest_peer(STANDARD[name])
            report("  pairwise", rates["pairwise"] / peer_rate, "× peer", at_least=15)
            report("  g", rates["g"] / peer_rate, "× peer", at_least=30)
    for workload in random_workloads(options.shapes, options.seed):
        time_workload(workload, {"g": 2}, options.rounds)


if __name__ == "__main__":
    main()
