"""How well an unadjusted scan's p-values hold on independent genes, with and without ties.

First the share of pairs below each level, over the nominal share. Then, for the G test, the scan's p-value
over that of the pair's own calibrated null, from 1 down to 1e-10.
"""

import argparse
import math
import operator

import jax
import numpy as np

from benchmarks.harness import report
from mijax.engine.grid import make_tiles
from mijax.engine.runner import Runner, RunOptions
from mijax.engine.scorer import score_in_parallel
from mijax.engine.screening import ScreenJob, make_thresholds
from mijax.engine.search import PairProblem
from mijax.nulls.calibrated import build_null_distribution
from mijax.scanning.inputs import prepare_scan_inputs

KINDS = ("untied", "rounded", "missing", "genotypes", "binary", "zero-heavy", "counts")
COMMON_LEVELS, RARE_LEVELS = (0.05, 0.01), (1e-3, 1e-4, 1e-5)
_GENE_COUNT, _SAMPLED_PAIR_COUNT = 4000, 100_000
_NEG_LOG_PVALUES = 23 * np.linspace(0.015, 1, 64) ** 1.4


def make_independent_genes(
    kind: str, sample_count: int, gene_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return samples × genes, with a frequency, scale or mean that differs from gene to gene."""
    shape = (sample_count, gene_count)
    rates = np.exp(rng.uniform(np.log(min(0.02, 8 / sample_count)), 0, gene_count))
    generators = {
        "untied": lambda: rng.normal(size=shape),
        "rounded": lambda: np.round(
            rng.normal(size=shape) * rng.uniform(0.7, 6, gene_count) + rng.random(gene_count)
        ),
        "missing": lambda: np.where(rng.random(shape) < 0.15, np.nan, rng.normal(size=shape)),
        "genotypes": lambda: rng.binomial(
            2, np.exp(rng.uniform(np.log(0.01), np.log(0.5), gene_count)), shape
        ),
        "binary": lambda: rng.random(shape) < np.sqrt(rates) * rng.uniform(0.1, 0.6, gene_count),
        "zero-heavy": lambda: rng.lognormal(size=shape) * (rng.random(shape) < rates),
        "counts": lambda: rng.poisson(8 * rates * rng.gamma(2, 0.5, shape)),
    }
    return 1.0 * generators[kind]()


def measure_shares(problem: PairProblem) -> tuple[np.ndarray, np.ndarray]:
    """Return the share of p-values up to each level, over that level, and its standard error."""
    sampled = score_in_parallel(problem.scorer, *problem.pairs.sample(_SAMPLED_PAIR_COUNT))["log_pvalue"]
    tiles = make_tiles(problem.binned, problem.pairs, 256)
    job = ScreenJob(problem.scorer, tiles, make_thresholds(math.log(RARE_LEVELS[0])))
    with Runner(RunOptions(progress=False)) as runner:
        smallest = np.concatenate([edges["log_pvalue"] for edges in runner.map("scan", job, len(tiles))])
    counts = [(sampled <= math.log(level)).sum() for level in COMMON_LEVELS]
    counts += [(smallest <= math.log(level)).sum() for level in RARE_LEVELS]
    expected = np.r_[len(sampled) * np.array(COMMON_LEVELS), problem.pairs.count * np.array(RARE_LEVELS)]
    return counts / expected, expected**-0.5


def compare_with_own_nulls(problem: PairProblem, pair_count: int) -> np.ndarray:
    """Return a G scan's p-values over some pairs' own, where those pass ``_NEG_LOG_PVALUES``."""
    sources, targets = problem.pairs.sample(pair_count)
    term, ratios = problem.scorer.g_term, []
    for table, *genes in zip(
        problem.scorer.counter.count_pairs(sources, targets), sources, targets, strict=True
    ):
        margins = table.sum(1), table.sum(0)
        null = build_null_distribution(*margins)
        g = null.values[np.isfinite(null.values)]
        if not len(g):
            continue
        g = g if null.gamma is None else np.union1d(np.linspace(1, g[0], 200), g)
        g = g[np.maximum(np.searchsorted(-null.logsf(g), _NEG_LOG_PVALUES) - 1, 0)]
        classes = [jax.tree.map(operator.itemgetter([gene] * len(g)), term.classes) for gene in genes]
        repeated = (np.repeat(margin[:, None], len(g), axis=1) for margin in margins)
        own = null.logsf(g)
        ratios.append(np.exp(term.null.compute_log_pvalue(g / 2, *repeated, *classes) - own)[own >= -23])
    return np.concatenate(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--test", default="adaptive")
    parser.add_argument("--kinds", nargs="+", default=KINDS)
    parser.add_argument("--samples", nargs="+", type=int, default=[10, 24, 60, 191, 1000])
    parser.add_argument("--bins", type=int)
    options = parser.parse_args()
    rng, all_ratios = np.random.default_rng(2), []
    print(f"{'':<24}", *(f"{level:>6g}" for level in COMMON_LEVELS + RARE_LEVELS))
    for kind in options.kinds:
        results = []
        for sample_count in options.samples:
            values = make_independent_genes(kind, sample_count, _GENE_COUNT, rng)
            problem = prepare_scan_inputs(values, test=options.test, bins=options.bins, depth="none").problem
            results.append(measure_shares(problem))
            print(
                f"{f'{kind}, n = {sample_count}':<24}",
                *(f"{share:6.2f}" for share in results[-1][0]),
                flush=True,
            )
            if options.test == "g":
                all_ratios.append(compare_with_own_nulls(problem, 20))
        shares, errors = np.swapaxes(results, 0, 1)
        report(f"{kind}: highest share, less two standard errors", (shares - 2 * errors).max(), at_most=1.25)
        if options.test == "g":
            ratios = np.concatenate(all_ratios[-len(options.samples) :])
            print(
                "  over the pair's own p, at 0, 1, 50 and 90%:",
                np.quantile(ratios, [0, 0.01, 0.5, 0.9]).round(2),
            )
    if all_ratios:
        report(
            "share of those ratios that are at least 0.8",
            np.mean(np.concatenate(all_ratios) >= 0.8),
            at_least=0.99,
        )


if __name__ == "__main__":
    main()
