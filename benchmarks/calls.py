"""Every public function on a small and a large input: the first call, a warm one, and NumPy's peak memory.

The other benchmarks set these beside peers and targets. This one is for finding what is slow.
"""

import inspect
import tempfile
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import mijax
from benchmarks.harness import seconds

Calls = dict[str, tuple]  # a function's name: its arguments, the last of which may be a dict of options


def make_table_calls(count: int, level_count: int) -> Calls:
    rng, key = np.random.default_rng(0), jax.random.key(0)
    uniform = np.full(level_count * level_count, 1 / level_count**2)
    counts = rng.multinomial(8 * level_count * level_count, uniform, count)
    tables, margin = counts.reshape(count, level_count, level_count), np.full(level_count, 8 * level_count)
    plain = "adjusted_mi joe_coefficient normalized_mi mutual_information mi_interval pool_table"
    return {
        **dict.fromkeys([*plain.split(), "independence_statistic", "independence_test"], (tables,)),
        **dict.fromkeys(["entropy", "entropy_interval", "goodness_of_fit_statistic"], (counts,)),
        **dict.fromkeys(["entropic_moment", "hill_number", "renyi_entropy", "tsallis_entropy"], (counts, 2)),
        "goodness_of_fit_test": (counts,),
        "diversity_interval": (counts, 2),
        "kl_divergence": (counts, counts[::-1]),
        "mi_test": (tables, 0.1),
        "conditional_mutual_information": (np.stack([tables, tables[::-1]], 1),),
        "conditional_independence_test": (np.stack([tables, tables[::-1]], 1),),
        "random_tables": (key, margin, margin, {"shape": (count,)}),
        "multinomial": (key, 1000, uniform, {"shape": (count,)}),
        "binomial": (key, 1000, 0.3, {"shape": (count,)}),
    }


def make_sample_calls(samples: int) -> Calls:
    x, noise = np.random.default_rng(0).normal(size=(2, samples))
    y = x + noise
    frame = pd.DataFrame({"x": x, "y": y, "group": np.arange(samples) % 3, "high": y > 0})
    pairs = "gaussian_mi gaussian_test gaussian_interval kde_mi knn_mi sample_mi_interval"
    few = {"permutations": 99}
    return {
        **dict.fromkeys(pairs.split(), (x, y)),
        **dict.fromkeys(["gaussian_entropy", "knn_entropy", "discretize"], (x,)),
        **dict.fromkeys(["bernoulli_mi", "bernoulli_test"], (x, y > 0)),
        "canonical_correlations": (np.c_[x, x**2], np.c_[y, y**2]),
        "crosstab": (x > 0, y > 0),
        "sample_mi_test": (x, y, few),
        "lagged_mi": (x, y, {"lags": range(10), **few}),
        "mi_by_group": (frame, "x", "y", {"by": "group", **few}),
        "rank_variables": (frame, "y", few),
        "compare_links": (frame[["x", "high"]], "high", few),
        "mi_scores": (np.c_[x, noise], y, few),
    }


def make_simulation_calls(replicates: int) -> Calls:
    joint, options = np.array([[3, 2], [2, 3]]) / 10, {"replicates": replicates}
    return {
        **dict.fromkeys(["sweep", "sweep_estimators"], (joint, [100, 300], options)),
        "plan_sample_size": (joint, options),
    }


def make_gene_calls(genes: int, directory: Path) -> Calls:
    data = mijax.planted_network(genes, 200).data
    edges = mijax.infer_network(data.iloc[:, : genes - 1]).edges
    data.T.to_csv(directory / "genes.csv", float_format="%.5f")
    data.iloc[:, :3].to_csv(directory / "samples.csv")
    (directory / "names.txt").write_text("\n".join(data.columns))
    return {
        **dict.fromkeys(["as_matrix", "pairwise", "scan", "infer_network", "find_modules"], (data,)),
        **dict.fromkeys(["to_aracne3", "to_pyscenic", "to_viper", "to_networkx", "to_decoupler"], (edges,)),
        "compare": (data, {"by": np.arange(200) % 2}),
        "to_sparse": (edges, data.columns),
        "export_network": (edges, directory / "edges.tsv"),
        "planted_network": (genes,),
        "read_matrix": (directory / "genes.csv",),
        "read_sample_table": (directory / "samples.csv",),
        "read_names": (directory / "names.txt",),
    }


def measure_peak_megabytes(call: Callable[[], object]) -> float:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main() -> None:
    timed = set()
    with tempfile.TemporaryDirectory() as directory:
        for title, make in {
            "One 2 × 2 table": lambda: make_table_calls(1, 2),
            "One 100 × 100 table": lambda: make_table_calls(1, 100),
            "10,000 tables of 7 × 7": lambda: make_table_calls(10_000, 7),
            "30 samples": lambda: make_sample_calls(30),
            "100,000 samples": lambda: make_sample_calls(100_000),
            "2,000 replicates": lambda: make_simulation_calls(2000),
            "50 genes": lambda: make_gene_calls(50, Path(directory)),
            "5,000 genes": lambda: make_gene_calls(5000, Path(directory)),
        }.items():
            print(f"{title:<36}{'first, ms':>12}{'warm, ms':>12}{'MB':>8}")
            for name, arguments in make().items():
                *given, options = arguments if isinstance(arguments[-1], dict) else (*arguments, {})
                call = partial(getattr(mijax, name), *given, **options)
                first, warm = 1e3 * seconds(call), 1e3 * seconds(call)
                print(f"  {name:<34}{first:12.1f}{warm:12.2f}{measure_peak_megabytes(call):8.0f}", flush=True)
                timed.add(name)
    functions = {name for name in mijax.__all__ if inspect.isfunction(getattr(mijax, name))}
    print("Timed elsewhere, or a line of arithmetic:", *sorted(functions - timed))


if __name__ == "__main__":
    main()
