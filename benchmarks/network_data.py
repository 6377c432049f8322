"""Expression data with a known network: public collections, and a simulator."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.harness import SHARED


class Problem(NamedTuple):
    """Samples x genes, and a regulators x genes frame that is true where there is an edge."""

    expression: pd.DataFrame
    truth: pd.DataFrame


def load_bsubtilis() -> Problem:
    directory = SHARED / "data/networks/bsubtilis"
    expression = pd.read_csv(directory / "expression.tsv.gz", sep="\t", index_col=0).T
    gold = pd.read_csv(directory / "gold_standard.tsv.gz", sep="\t").T
    return Problem(expression, gold.reindex(columns=expression.columns, fill_value=0) != 0)


def load_dream4(number: int) -> Problem:
    directory = SHARED / "data/networks/dream4"
    expression = pd.read_csv(directory / f"insilico_size100_{number}_multifactorial.tsv.gz", sep="\t")
    gold = directory / f"DREAM4_GoldStandard_InSilico_Size100_multifactorial_{number}.tsv.gz"
    edges = pd.read_csv(gold, sep="\t", names=["source", "target", "present"])
    truth = edges.pivot(index="source", columns="target", values="present")
    return Problem(expression, truth.reindex(index=expression.columns, columns=expression.columns) == 1)


def load_development_set(name: str) -> Problem:
    with np.load(SHARED / f"data/networks/development/{name}.npz") as arrays:
        truth = pd.DataFrame(arrays["gold"] != 0, arrays["regulators"], arrays["genes"])
        return Problem(pd.DataFrame(arrays["X"], columns=arrays["genes"]), truth)


def simulate_cascade(seed: int, *, sample_count: int = 200, counts: bool = False) -> Problem:
    """A cascade of 60 regulators and 340 other genes with Hill kinetics, as log intensities or counts."""
    gene_count, regulator_count = 400, 60
    generator = np.random.default_rng(seed)
    popularity = generator.pareto(1.5, regulator_count) + 0.2
    truth = np.zeros((regulator_count, gene_count), bool)
    abundance = np.exp(generator.normal(0, 0.4, (sample_count, gene_count)))
    for gene in range(5, gene_count):
        pool = popularity[:gene]
        for parent in generator.choice(
            len(pool), generator.integers(1, 4), replace=False, p=pool / pool.sum()
        ):
            half_saturation = np.quantile(abundance[:, parent], generator.uniform(0.2, 0.8))
            occupancy = 1 / (1 + (half_saturation / abundance[:, parent]) ** generator.uniform(1, 3))
            abundance[:, gene] *= 0.2 + (occupancy if generator.random() < 0.6 else 1 - occupancy)
            truth[parent, gene] = True
    abundance /= abundance.mean(0)
    if counts:
        values = generator.poisson(
            abundance
            * generator.lognormal(1, 1.5, gene_count)
            * generator.lognormal(0, 0.3, (sample_count, 1))
        )
    else:
        values = np.log(abundance) + generator.normal(0, 0.3, abundance.shape)
    names = [f"g{gene}" for gene in range(gene_count)]
    return Problem(pd.DataFrame(values, columns=names), pd.DataFrame(truth, names[:regulator_count], names))
