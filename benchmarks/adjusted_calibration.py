"""How often default scans reject pairs that are independent given depth or covariates.

``python -m benchmarks.adjusted_calibration [WORD ...] [--test g] [--genes 1500]`` runs the studies whose
names contain one of the words.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks import adjusted_data as data
from benchmarks.harness import report
from mijax.engine.scorer import score_in_parallel
from mijax.engine.search import PairProblem
from mijax.scanning.inputs import prepare_scan_inputs

LEVELS = (0.05, 0.01, 1e-3, 1e-4)
PLANTED_COUNT = 10  # The pairs (0, 1), (2, 3) and so on.
PLANTED = slice(2 * PLANTED_COUNT)
SAMPLED_PAIR_COUNT = 40_000
BLOCK_SIZE = 256

type Generator = np.random.Generator
type Study = tuple[Any, dict[str, Any]]  # The data and the options of the scan.
type StudyMaker = Callable[[Generator, int], Study]


def draw_shared_factors(n: int, rng: Generator) -> np.ndarray:
    """Return standard normal values that the two genes of each planted pair have in common."""
    return rng.normal(size=(n, PLANTED_COUNT)).repeat(2, axis=1)


def make_cells(rng: Generator, gene_count: int, n: int, form: str = "raw", min_mean: float = 0) -> Study:
    means, depths = data.read_pbmc_means_and_depths()
    depths = rng.choice(depths, n)
    planted = rng.poisson(0.4 * depths[:, None] * np.exp(0.8 * draw_shared_factors(n, rng)))
    if n <= 2000 and not min_mean:
        gene_count += gene_count // 2  # Many genes are too rare to test.
    others = data.draw_poisson_counts(rng.choice(means[means > min_mean], gene_count), depths, rng)
    counts = sparse.hstack([sparse.csc_array(planted), others], format="csc")
    if form == "scaled by gene length":
        counts = sparse.csc_array(counts * rng.uniform(0.2, 1, counts.shape[1]))
    return counts if form == "raw" else data.normalize_and_log(counts), {}


def make_cell_types(rng: Generator, gene_count: int, n: int, type_count: int) -> Study:
    """Types of very unequal size, each with its own depth and its own mean for every gene."""
    means, depths = data.read_pbmc_means_and_depths()
    means = rng.choice(means[means > 0.02], gene_count)
    types = rng.choice(type_count, n, p=rng.dirichlet([2] * type_count))
    rates = (means * rng.lognormal(0, 1, (type_count, gene_count)) * rng.lognormal(0, 0.4, (type_count, 1)))[
        types
    ]
    rates[:, PLANTED] = 0.4 * np.exp(0.8 * draw_shared_factors(n, rng))
    counts = sparse.csc_array(rng.poisson(rates * rng.choice(depths, (n, 1))))
    return counts, {"covariates": pd.Categorical(types)}


def make_low_counts(rng: Generator, gene_count: int, n: int, covariate_count: int) -> Study:
    """Counts with means near 0.5, whose logarithms are linear in numeric covariates."""
    covariates = rng.normal(size=(n, covariate_count))
    log_rates = covariates @ rng.normal(0, 0.4, (covariate_count, gene_count)) + rng.normal(-1, 1, gene_count)
    log_rates[:, PLANTED] = 0.8 * draw_shared_factors(n, rng) - 1
    return rng.poisson(np.exp(log_rates + rng.normal(0, 0.4, (n, 1)))), {"covariates": covariates}


def make_bulk(rng: Generator, gene_count: int, n: int, dispersion: float = 0.05) -> Study:
    counts = data.draw_bulk_counts(n, gene_count, rng, dispersion=dispersion)
    depths = counts.sum(1, keepdims=True) / counts.sum(1).mean()
    counts[:, PLANTED] = rng.poisson(200 * depths * np.exp(0.4 * draw_shared_factors(n, rng)))
    return counts, {}


def add_noise(effects: np.ndarray, rng: Generator) -> np.ndarray:
    values = effects + rng.normal(size=effects.shape)
    values[:, PLANTED] += 2 * draw_shared_factors(len(values), rng)
    return values


def make_batches(rng: Generator, gene_count: int, n: int, batch_count: int) -> Study:
    batches = np.arange(n) % batch_count
    return add_noise(rng.normal(0, 1.5, (batch_count, gene_count))[batches], rng), {"covariates": batches}


def make_confounded(rng: Generator, gene_count: int, n: int, is_curved: bool = False) -> Study:
    """A continuous confounder. A curved one also has a quadratic effect, and changes the spread."""
    covariate = rng.normal(size=(n, 1))
    values = add_noise(covariate * rng.normal(0, 1.5, gene_count), rng)
    if is_curved:
        values = values * np.exp(0.2 * covariate) + covariate**2 * rng.normal(size=gene_count)
    return values, {"covariates": covariate}


def make_four_covariates(rng: Generator, gene_count: int, n: int) -> Study:
    table = pd.DataFrame({**{name: rng.normal(size=n) for name in "xyz"}, "batch": np.arange(n) % 2})
    return add_noise(table.to_numpy() @ rng.normal(size=(4, gene_count)), rng), {"covariates": table}


def make_hidden_factors(rng: Generator, gene_count: int, n: int, factor_count: int) -> Study:
    effects = rng.normal(size=(n, factor_count)) @ rng.normal(0, 0.6, (factor_count, gene_count))
    return add_noise(effects, rng), {"hidden_factors": factor_count}


def mask_values(make_study: StudyMaker, rng: Generator, gene_count: int) -> Study:
    """Make 10% of the values missing, at random."""
    values, options = make_study(rng, gene_count)
    values = values.toarray() if sparse.issparse(values) else values
    return np.where(rng.random(values.shape) < 0.1, np.nan, values), options


def list_studies() -> Iterator[tuple[str, StudyMaker]]:
    for n, form in itertools.product((2000, 20_000, 100_000), ("raw", "normalized")):
        yield f"{n:,} cells, {form}", partial(make_cells, n=n, form=form)
    yield "20,000 cells, scaled by gene length", partial(make_cells, n=20_000, form="scaled by gene length")
    yield "20,000 cells, means over 0.5", partial(make_cells, n=20_000, min_mean=0.5)
    yield "2,000 cells of 10 types", partial(make_cell_types, n=2000, type_count=10)
    yield "bulk, n = 100, Poisson", partial(make_bulk, n=100, dispersion=0)
    for n in (30, 100, 500):
        yield f"bulk, n = {n}, overdispersed", partial(make_bulk, n=n)
    for n, batch_count in ((40, 2), (200, 2), (200, 20)):
        yield f"{batch_count} batches, n = {n}", partial(make_batches, n=n, batch_count=batch_count)
    for n in (200, 2000):
        yield f"continuous confounder, n = {n:,}", partial(make_confounded, n=n)
    yield "curved confounder, n = 2,000", partial(make_confounded, n=2000, is_curved=True)
    yield "four covariates, n = 300", partial(make_four_covariates, n=300)
    yield "10% missing, 2,000 cells", partial(mask_values, partial(make_cells, n=2000, min_mean=0.01))
    yield "10% missing, bulk, n = 100", partial(mask_values, partial(make_bulk, n=100))
    yield "10% missing, 2 batches, n = 200", partial(mask_values, partial(make_batches, n=200, batch_count=2))
    yield "10% missing, confounder, n = 200", partial(mask_values, partial(make_confounded, n=200))
    for size in (2, 3):
        yield f"100 patients with {size} samples", partial(make_batches, n=100 * size, batch_count=100)
    for count in (3, 5):
        yield (
            f"low counts, {count} covariates, n = 3,000",
            partial(make_low_counts, n=3000, covariate_count=count),
        )
    yield "5 hidden factors, n = 300", partial(make_hidden_factors, n=300, factor_count=5)


def screen_pairs(problem: PairProblem, level: float) -> tuple[np.ndarray, np.ndarray]:
    """Return every pair of positions whose p-value may be below ``level``."""
    gene_count, parts = problem.pairs.gene_count, []
    for starts in itertools.combinations_with_replacement(range(0, gene_count, BLOCK_SIZE), 2):
        rows, columns = (np.arange(start, start + BLOCK_SIZE).clip(max=gene_count - 1) for start in starts)
        with jax.enable_x64(True):
            bounds = problem.scorer.screen_block(rows, columns, False).neg_log_pvalue
        parts.append(np.argwhere(np.asarray(bounds) >= -np.log(level)) + starts)
    sources, targets = np.concatenate(parts).T
    is_pair = (sources < targets) & (targets < gene_count)
    return sources[is_pair], targets[is_pair]


def measure_rejections(problem: PairProblem) -> tuple[np.ndarray, int]:
    """Return the share of null p-values below each level, over that level, and the planted pairs found."""

    def compute_pvalues(sources: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first, second = problem.genes[sources] // 2, problem.genes[targets] // 2
        is_planted = (first == second) & (first < PLANTED_COUNT)
        pvalues = np.exp(score_in_parallel(problem.scorer, sources, targets)["log_pvalue"])
        return pvalues[~is_planted], pvalues[is_planted]

    sampled, _ = compute_pvalues(*problem.pairs.sample(SAMPLED_PAIR_COUNT))
    small, planted = compute_pvalues(*screen_pairs(problem, LEVELS[1]))
    shares = [
        np.mean(sampled <= LEVELS[0]),
        *(np.sum(small <= level) / problem.pairs.count for level in LEVELS[1:]),
    ]
    return np.divide(shares, LEVELS), int(np.sum(planted <= 0.05 / problem.pairs.count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--test", default="adaptive", choices=("adaptive", "g", "monotone"))
    parser.add_argument("--genes", type=int, default=1500)
    arguments = parser.parse_args()
    for seed, (name, make_study) in enumerate(list_studies()):
        if arguments.words and not any(word in name for word in arguments.words):
            continue
        values, options = make_study(np.random.default_rng(seed), arguments.genes)
        inputs = prepare_scan_inputs(values, test=arguments.test, **options)
        ratios, found_count = measure_rejections(inputs.problem)
        print(f"{name}: {inputs.problem.pairs.count:,} pairs. {inputs.summary['adjustment']}")
        for level, ratio in zip(LEVELS, ratios, strict=True):
            report(f"  share of p <= {level:g}, over nominal", ratio, at_most=1.25)
        report(f"  planted pairs that pass Bonferroni's correction, of {PLANTED_COUNT}", found_count)


if __name__ == "__main__":
    main()
