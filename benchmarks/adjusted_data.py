"""Generated counts and covariate effects, for the benchmarks of adjusted scans."""

import functools

import numpy as np
from scipy import sparse

import mijax
from benchmarks.harness import SHARED
from mijax.core.execution import map_threaded

PBMC = SHARED / "data/single_cell/pbmc4k_half.h5ad"


@functools.cache
def read_pbmc_means_and_depths() -> tuple[np.ndarray, np.ndarray]:
    """Return the mean count of each detected gene, and each cell's total relative to the average."""
    counts = mijax.read_matrix(PBMC).values
    means, totals = counts.mean(0), counts.sum(1)
    return means[means > 0], totals / totals.mean()


def draw_poisson_counts(means: np.ndarray, depths: np.ndarray, rng: np.random.Generator) -> sparse.csc_array:
    """Return cells × genes of rate ``depths[cell] * means[gene]``, at a cost that follows the non-zeros.

    If ``means`` is genes × clusters, the cells form that many consecutive clusters of equal size.
    """
    means = means.reshape(len(means), -1)
    boundaries = np.linspace(0, len(depths), means.shape[1] + 1).astype(int)
    cumulative_depths = np.r_[0, depths.cumsum()]

    def draw_gene(task: tuple[np.ndarray, np.random.Generator]) -> tuple[np.ndarray, np.ndarray]:
        rates, generator = task
        if rates.mean() > 0.5:
            column = generator.poisson(rates.repeat(np.diff(boundaries)) * depths)
            cells = np.flatnonzero(column)
            return cells.astype(np.int32), column[cells].astype(np.int32)
        edges = cumulative_depths[boundaries]
        cumulative_rates = np.r_[0, (rates * np.diff(edges)).cumsum()]
        molecules = np.sort(
            generator.uniform(0, cumulative_rates[-1], generator.poisson(cumulative_rates[-1]))
        )
        cells = cumulative_depths[1:-1].searchsorted(np.interp(molecules, cumulative_rates, edges))
        starts = np.flatnonzero(np.diff(cells, prepend=-1))
        return cells[starts].astype(np.int32), np.diff(starts, append=len(cells)).astype(np.int32)

    cells, counts = zip(*map_threaded(draw_gene, zip(means, rng.spawn(len(means)), strict=True)), strict=True)
    pointers = np.cumsum([0, *map(len, cells)], dtype=np.int32)
    return sparse.csc_array(
        (np.concatenate(counts), np.concatenate(cells), pointers), (len(depths), len(means))
    )


def make_atlas(cell_count: int, gene_count: int) -> sparse.csc_array:
    """Return Poisson cells of 20 clusters, for the most expressed of 15,000 genes with log-normal means."""
    rng = np.random.default_rng(0)
    means = np.sort(rng.lognormal(np.log(0.035), 1.8, max(gene_count, 15_000)))[-gene_count:].clip(max=200)
    spreads = np.where(rng.random((gene_count, 1)) < 0.1, 1.0, 0.25)
    profiles = rng.permutation(means)[:, None] * rng.lognormal(-(spreads**2) / 2, spreads, (gene_count, 20))
    return draw_poisson_counts(profiles, rng.lognormal(-0.1, 0.45, cell_count), rng)


def make_cohort(sample_count: int = 600, gene_count: int = 10_000) -> np.ndarray:
    """Return bulk counts with unequal library sizes and 30 programs, each in 15% of the genes."""
    rng = np.random.default_rng(0)
    effects = rng.normal(0, np.linspace(0.375, 0.125, 30), (gene_count, 30))
    effects *= rng.random(effects.shape) < 0.15
    baselines = rng.normal(4, 2, gene_count) + rng.normal(0, 0.3, (sample_count, 1))
    return rng.poisson(rng.lognormal(baselines + rng.normal(size=(sample_count, 30)) @ effects.T, 0.35))


def normalize_and_log(counts: sparse.csc_array) -> sparse.csc_array:
    """Return ``log(1 + counts per 10,000)`` in float32, as Scanpy and Seurat store it."""
    scaled = counts.data * (1e4 / np.maximum(counts.sum(1), 1))[counts.indices]
    return sparse.csc_array(
        (np.log1p(scaled).astype(np.float32), counts.indices, counts.indptr), counts.shape
    )


def draw_bulk_counts(
    sample_count: int, gene_count: int, rng: np.random.Generator, *, dispersion: float = 0.05
) -> np.ndarray:
    """Return negative binomial counts, with library sizes that vary by 30%."""
    rates = np.outer(rng.lognormal(0, 0.3, sample_count), rng.lognormal(4, 2, gene_count))
    return rng.poisson(rates * rng.gamma(1 / dispersion, dispersion, rates.shape) if dispersion else rates)
