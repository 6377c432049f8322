"""Whole processes, from file to file: start-up, compilation, reading and writing included."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import digamma
from scipy.stats import spearmanr

import mijax
from benchmarks.harness import SHARED, Usage, best_time, report, run_python
from benchmarks.peers import histogram_loop
from mijax.io.write import write_frame


def save_matrix(directory: Path, genes: int, samples: int) -> Path:
    path = directory / f"{genes}x{samples}.tsv"
    if not path.exists():
        write_frame(mijax.planted_network(genes, samples).data.round(5).T.reset_index(names="gene"), path)
    return path


def run_command(*arguments: object, repeats: int = 2) -> Usage:
    return min(run_python(["-m", "mijax", *arguments]) for _ in range(repeats))


def time_small_jobs(directory: Path) -> None:
    imports = min(run_python(["-c", "import jax, pandas"]) for _ in range(3)).seconds
    report("import jax, pandas", imports, "s")
    report("mijax --help", run_command("--help").seconds, "s")
    scan = run_command(
        "scan", save_matrix(directory, 500, 200), "-o", directory / "edges.tsv", repeats=3
    ).seconds
    report(f"second scan of 500 genes × 200 samples, {scan:.2f} s", scan / imports, "× import", at_most=1.5)
    report("mijax demo", run_command("demo").seconds, "s")


def time_genome(directory: Path) -> None:
    path, output = save_matrix(directory, 20_000, 200), directory / "edges.tsv"
    values = mijax.read_matrix(path).values
    for bins in (10, mijax.default_bins(200)):
        loop = best_time(histogram_loop(np.asarray(mijax.discretize(values, bins=bins))), 1)
        scan = run_command("scan", path, "-o", output, "--bins", bins)
        description = (
            f"scan of 20,000 × 200, {bins} bins, {scan.seconds:.1f} s; the loop's MI alone {loop:.1f} s"
        )
        report(description, scan.seconds / loop, "× loop", at_most=1)
        report("  peak memory", scan.gigabytes, "GB", at_most=1.5)
    network = run_command("network", path, "-o", output, "--prune")
    report(f"pruned network, {network.seconds:.1f} s", network.seconds / scan.seconds, "× scan", at_most=5)
    report("  peak memory", network.gigabytes, "GB", at_most=3)


def time_growth(directory: Path) -> None:
    """Run each job at two sizes. Ten times the genes is a hundred times the pairs."""

    def scan(genes: int, samples: int, *options: object) -> Usage:
        path = save_matrix(directory, genes, samples)
        return run_command("scan", path, "-o", directory / "edges.parquet", *options)

    def test_tables(table_count: int) -> Usage:
        tables = f"np.random.default_rng(0).poisson(20, ({table_count}, 5, 5))"
        return run_python(["-c", f"import mijax, numpy as np; mijax.independence_test({tables})"])

    for description, work_ratio, first, second in (
        ("5,000 to 50,000 genes", 100, scan(5000, 50), scan(50_000, 50)),
        ("5,000 to 50,000 samples", 10, scan(500, 5000), scan(500, 50_000)),
        ("2 to 20 million edges", 10, scan(2000, 50, "--fdr", 1), scan(6325, 50, "--fdr", 1)),
        ("100,000 to a million tables", 10, test_tables(100_000), test_tables(1_000_000)),
    ):
        time_ratio = second.seconds / first.seconds
        report(f"{description}: time, to {second.seconds:.1f} s", time_ratio, "×", at_most=work_ratio)
        report(f"  memory, to {second.gigabytes:.2f} GB", second.gigabytes / first.gigabytes, "×", at_most=10)


def compare_with_direct(matrix: Path, output: Path) -> None:
    """Some of a scan's edges, recomputed with pandas, SciPy and the tests for single tables."""
    data, edges = pd.read_csv(matrix, sep="\t", index_col=0).T.drop_duplicates(), pd.read_parquet(output)
    errors, ratios = [], []
    for edge in edges.sample(200, random_state=0).itertuples():
        x, y = data[edge.source], data[edge.target]
        table = pd.crosstab(*(np.asarray(mijax.discretize(gene)) for gene in (x, y))).to_numpy()
        parts = (table.sum(0), table.sum(1), table[table > 0])
        of_x, of_y, joint = ((k / edge.n * (digamma(edge.n) - digamma(k))).sum() for k in parts)
        errors += [of_x + of_y - joint - edge.mi, spearmanr(x, y).statistic - edge.spearman]
        if edge.pattern == "other":
            ratios.append(edge.log10_pvalue / np.log10(mijax.independence_test(table).pvalue / 0.1))
        elif edge.pattern == "monotone" and edge.pvalue > 1e-6:  # Student's t is too liberal further out.
            ratios.append(edge.log10_pvalue / np.log10(spearmanr(x, y).pvalue / 0.8))
    report(f"  of {len(edges):,} edges, 200 recomputed: largest error", np.abs(errors).max(), at_most=1e-9)
    report("  largest relative difference in log p", np.abs(np.subtract(ratios, 1)).max())


def time_real_data(directory: Path) -> None:
    leukaemia, bacillus = SHARED / "data/bulk/ALL_expression.tsv.gz", SHARED / "data/networks/bsubtilis"
    if not leukaemia.exists():
        print("The real data sets are absent; set MIJAX_SHARED.")
        return
    for output in ("edges.tsv", "edges.parquet"):
        usage = run_command("scan", leukaemia, "-o", directory / output, repeats=1)
        report(f"ALL, 80 million pairs, to {output}", usage.seconds, "s")
        report("  peak memory", usage.gigabytes, "GB", at_most=2)
    compare_with_direct(leukaemia, directory / "edges.parquet")
    inputs = bacillus / "expression.tsv.gz", "--regulators", bacillus / "tf_names.tsv"
    for name in ("network", "scan"):
        report(
            f"B. subtilis, {name}", run_command(name, *inputs, "-o", directory / "edges.parquet").seconds, "s"
        )
    compare_with_direct(inputs[0], directory / "edges.parquet")


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["XDG_CACHE_HOME"] = directory  # An empty compilation cache.
        for part in (time_small_jobs, time_genome, time_growth, time_real_data):
            part(Path(directory))


if __name__ == "__main__":
    main()
