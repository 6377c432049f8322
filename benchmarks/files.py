"""Reading tall and wide matrices, and writing twelve million edges."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.harness import best_time, report, run_python
from mijax.io.matrix import read_matrix
from mijax.io.write import write_table

EDGE_COUNT, BATCH_SIZE, GENE_COUNT = 12_000_000, 500_000, 20_000


def save_matrix(path: Path, row_count: int, column_count: int) -> None:
    """Write values with five decimals, drawn from a pool so that making the file is quick."""
    generator = np.random.default_rng(0)
    pool = np.array([f"{value:.5f}" for value in generator.normal(8, 2, 100_000)], dtype=object)
    with path.open("w") as file:
        print("id", *(f"c{column}" for column in range(column_count)), sep="\t", file=file)
        for row in range(row_count):
            print(f"r{row}", "\t".join(generator.choice(pool, column_count)), sep="\t", file=file)


def time_reading(directory: Path) -> None:
    tall, wide = directory / "tall.tsv", directory / "wide.tsv"
    save_matrix(tall, GENE_COUNT, 200)
    save_matrix(wide, 40, 100_000)
    mijax_seconds = best_time(lambda: read_matrix(tall))
    report("Read 20,000 x 200 TSV", mijax_seconds, "s", at_most=0.3)
    pandas_seconds = best_time(lambda: pd.read_csv(tall, sep="\t", index_col=0), repeats=1)
    report("  pandas.read_csv takes", pandas_seconds / mijax_seconds, "times")
    report("Read 40 x 100,000 TSV, as many cells", best_time(lambda: read_matrix(wide), repeats=2), "s")


def generate_edge_batches(edge_count: int) -> Iterator[pa.Table]:
    generator = np.random.default_rng(0)
    names = pa.array([f"GENE{gene}" for gene in range(GENE_COUNT)])
    columns = {
        end: pa.DictionaryArray.from_arrays(
            generator.integers(GENE_COUNT, size=BATCH_SIZE, dtype=np.int32), names
        )
        for end in ("source", "target")
    }
    for name in ("mi", "standard_error", "pvalue", "log10_pvalue", "qvalue", "spearman"):
        columns[name] = generator.random(BATCH_SIZE)
    patterns = generator.integers(3, size=BATCH_SIZE, dtype=np.int8)
    columns["pattern"] = pa.DictionaryArray.from_arrays(patterns, ["monotone", "quadratic", "other"])
    batch = pa.table({**columns, "n": np.full(BATCH_SIZE, 200)})
    return (batch for _ in range(edge_count // BATCH_SIZE))


def time_writing(directory: Path) -> None:
    for suffix, edge_count in ((".tsv", EDGE_COUNT), (".parquet", EDGE_COUNT), (".tsv.gz", EDGE_COUNT // 6)):
        path = directory / f"edges{suffix}"
        usage = run_python(["-m", "benchmarks.files", path, edge_count])
        report(f"Write {edge_count:,} edges as {suffix}, start-up included", usage.seconds, "s")
        report("  peak memory", usage.gigabytes, "GB", at_most=1)
        path.unlink()


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        time_reading(Path(directory))
        time_writing(Path(directory))


if __name__ == "__main__":
    if len(sys.argv) == 3:  # A separate process, so that its peak memory can be measured.
        write_table(generate_edge_batches(int(sys.argv[2])), sys.argv[1])
    else:
        main()
