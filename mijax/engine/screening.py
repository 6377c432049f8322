"""Find the pairs that could be reported, and score only those.

A pilot sample of pairs bounds the Benjamini-Hochberg cutoff from above, and tiles keep the pairs below that
bound. If only the strongest edges are requested and many pairs pass, tiles keep fewer: the pairs above a
threshold of strength, and a sample of the others, from which the q-values are bounded.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mijax.core.arrays import AnyArray, get_array_namespace, take
from mijax.core.execution import jit_kernel
from mijax.engine.edge_store import argsort_stable, compute_pair_ids
from mijax.engine.grid import IndexRange, PairSet, Tile
from mijax.engine.operands import Columns, take_rows
from mijax.engine.scorer import BlockBounds, PairScorer, score_in_parallel
from mijax.engine.selection import CONFIDENCE_Z, Selection, rank_within_groups

MIN_PILOT_SIZE, _MAX_PILOT_SIZE = 5000, 1 << 17
# The strongest this many p-values are all scored, and each doubling of their number halves the rate...
FULL_RATE_COUNT = 1 << 15
# ...until the sample has this many times as many, which estimates the significant count to a fraction of 1%.
_FINAL_RATE_FACTOR = 4
_RATE_COUNT = 33
_NO_ROW = np.iinfo(np.int32).max


class Pilot(NamedTuple):
    """The scores of random pairs, by rising p-value."""

    log_pvalues: np.ndarray
    strengths: np.ndarray
    pair_count: int

    @property
    def sampling_rate(self) -> float:
        return len(self.log_pvalues) / self.pair_count


class Thresholds(NamedTuple):
    """Which pairs a tile keeps.

    A pair is sampled at the rate ``2**-k`` for the first ``k`` with ``log p <= log_pvalues[k]``. The last
    entry is the cutoff. A pair below it is also kept if it reaches the ``strengths`` of either of its genes.
    """

    log_pvalues: np.ndarray
    strengths: np.ndarray | None = None

    @property
    def is_sampled(self) -> bool:
        return bool(self.log_pvalues[0] < self.log_pvalues[-1])

    def compute_weights(self, edges: Columns) -> np.ndarray:
        """Return each pair's inverse sampling rate, or 0 if it is not in the sample."""
        exponents = self.log_pvalues.searchsorted(edges["log_pvalue"])
        return (exponents <= _draw_exponents(edges["source"], edges["target"])) << exponents

    def is_strong(self, edges: Columns, strength_column: str) -> np.ndarray:
        if self.strengths is None:
            return np.ones(len(edges["source"]), bool)
        # The negation keeps NaN, as a scan without thresholds does.
        return ~(
            edges[strength_column] < np.minimum(*(self.strengths[edges[end]] for end in ("source", "target")))
        )


def make_thresholds(log_cutoff: float) -> Thresholds:
    """Return thresholds that keep every pair up to a cutoff."""
    return Thresholds(np.full(_RATE_COUNT, log_cutoff))


def run_pilot(scorer: PairScorer, pairs: PairSet, fdr: float) -> Pilot:
    """Score random pairs: few, or one in 500 if those show that many pairs pass."""
    first_size = min(max(math.isqrt(pairs.count), MIN_PILOT_SIZE), _MAX_PILOT_SIZE)
    for size in (first_size, min(pairs.count // 500, _MAX_PILOT_SIZE)):
        if size >= first_size:
            scores = score_in_parallel(scorer, *pairs.sample(size))
            order = argsort_stable(scores["log_pvalue"])
            pilot = Pilot(scores["log_pvalue"][order], scores[scorer.strength_column][order], pairs.count)
            if _count_passing(pilot, fdr, 0) < size / 500:
                break
    return pilot


def bound_bh_cutoff(pilot: Pilot, fdr: float, z: float = CONFIDENCE_Z) -> float:
    """Return the log of the largest p-value that Benjamini-Hochberg keeps, plus ``z`` standard errors."""
    upper_count = _bound_count(max(_count_passing(pilot, fdr, z), 1), z)
    return math.log(fdr * min(upper_count / len(pilot.log_pvalues), 1))


def bound_significant_pvalue(pilot: Pilot, selection: Selection) -> float:
    """Return a log p-value up to which pairs will be significant, even if q-values are 10% too high."""
    if selection.correction == "bonferroni":
        return math.log(0.999 * selection.fdr / pilot.pair_count)
    count = _count_passing(pilot, selection.fdr / 1.1, -CONFIDENCE_Z)
    return float(pilot.log_pvalues[count - 1]) if count else -math.inf


def is_cut_worthwhile(pilot: Pilot, selection: Selection, log_cutoff: float, gene_count: int) -> bool:
    """Return whether the selection keeps at most a quarter of the passing pairs."""
    strengths = pilot.strengths[pilot.log_pvalues <= log_cutoff]
    kept_count = min(
        math.inf if selection.min_mi is None else (strengths >= selection.min_mi).sum() / pilot.sampling_rate,
        selection.top or math.inf,
        (selection.top_per_gene or math.inf) * gene_count,
    )
    return bool(4 * kept_count * pilot.sampling_rate <= len(strengths))


def plan_sampling(pilot: Pilot, log_cutoff: float) -> Thresholds:
    """Return sampling rates that bound every rank of a p-value within a few percent."""
    passing_count = pilot.log_pvalues.searchsorted(log_cutoff, "right") / pilot.sampling_rate
    halving_count = int(math.log2(max(passing_count / (_FINAL_RATE_FACTOR * FULL_RATE_COUNT), 1)))
    ranks = _bound_count(FULL_RATE_COUNT * pilot.sampling_rate * 2.0 ** np.arange(halving_count), 2).astype(
        int
    )
    thresholds = make_thresholds(log_cutoff)
    thresholds.log_pvalues[:halving_count] = np.minimum(
        pilot.log_pvalues.take(ranks, mode="clip"), log_cutoff
    )
    return thresholds


def bound_top_strength(pilot: Pilot, edge_count: int, log_significant: float) -> float:
    """Return a lower confidence bound on the strength of the ``edge_count``-th strongest significant pair."""
    strengths = pilot.strengths[(pilot.log_pvalues <= log_significant) & ~np.isnan(pilot.strengths)]
    rank = int(_bound_count(edge_count * pilot.sampling_rate, CONFIDENCE_Z))
    return float(-np.sort(-strengths)[rank]) if rank < len(strengths) else -math.inf


def bound_gene_strengths(edges: Columns, edge_count: int, gene_count: int) -> np.ndarray:
    """Return each gene's ``edge_count``-th largest ``strength`` among these edges; -inf if it has fewer."""
    edges = take_rows(edges, np.unique(compute_pair_ids(edges), return_index=True)[1])
    edges = take_rows(edges, argsort_stable(-edges["strength"]))
    genes = np.column_stack([edges["source"], edges["target"]]).ravel()
    (ends,) = np.nonzero(rank_within_groups(genes) == edge_count - 1)
    strengths = np.full(gene_count, -np.inf)
    strengths[genes[ends]] = edges["strength"][ends // 2]
    return strengths


def _bound_count(count: AnyArray, z: float) -> AnyArray:
    """Return a confidence bound on the mean of a Poisson count, whose root has a standard error of 1/2."""
    return np.maximum(np.sqrt(count + (z > 0)) + z / 2, 0) ** 2


def _count_passing(pilot: Pilot, fdr: float, z: float) -> int:
    """Return how many pilot pairs pass Benjamini-Hochberg if their ranks are ``z`` standard errors higher."""
    size = len(pilot.log_pvalues)
    passes = np.exp(pilot.log_pvalues) * size <= fdr * _bound_count(np.arange(1, size + 1), z)
    return int(np.flatnonzero(passes).max(initial=-1)) + 1


def _draw_exponents(sources: AnyArray, targets: AnyArray) -> AnyArray:
    """Hash each pair to an integer that is at least ``k`` with probability ``2**-k``."""
    bits = sources.astype(np.uint32) * np.uint32(0x9E3779B1) ^ targets.astype(np.uint32) * np.uint32(
        0x7FEB352D
    )
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finaliser.
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    bits ^= bits >> 16
    return get_array_namespace(bits).bitwise_count(~bits & (bits - np.uint32(1))).astype(np.int32)


@dataclass(frozen=True)
class ScreenJob:
    """The job of one tile: the positions and scores of the pairs that ``thresholds`` keeps."""

    scorer: PairScorer
    tiles: list[Tile]
    thresholds: Thresholds

    def __call__(self, index: int) -> Columns:
        row_ranges, columns = self.tiles[index]
        # Every block is dispatched before any is fetched, so that transfers overlap with counting.
        masks = jax.device_get([self._select_block(rows, columns) for rows in row_ranges])
        indices = [_find_set_bits(mask) for mask in masks]
        sources = np.concatenate(
            [row + rows.start for rows, (row, _) in zip(row_ranges, indices, strict=True)]
        )
        return self.score(sources, np.concatenate([column for _, column in indices]) + columns.start)

    def score(self, sources: np.ndarray, targets: np.ndarray) -> Columns:
        """Score candidate pairs, and keep those up to the cutoff."""
        edges = score_edges(self.scorer, sources, targets)
        is_kept = edges["log_pvalue"] <= self.thresholds.log_pvalues[-1]
        return edges if is_kept.all() else take_rows(edges, is_kept)

    def _select_block(self, rows: IndexRange, columns: IndexRange) -> jax.Array:
        log_pvalues, strengths = self.thresholds
        genes = rows.get_genes(), columns.get_genes()
        bounds = self.scorer.screen_block(*genes, strengths is not None)
        if strengths is None or bounds.strength is None:
            bounds, min_strengths = BlockBounds(bounds.neg_log_pvalue), None
        else:
            min_strengths = tuple(_round_down(strengths[each]) for each in genes)
        positions = rows.get_positions(_NO_ROW), columns.get_positions(-1)
        return select_candidates(bounds, *positions, _round_down(-log_pvalues), min_strengths)


@dataclass(frozen=True)
class GeneStrengthJob:
    """The job of one tile: significant pairs among each gene's ``edge_count`` strongest in each block."""

    scorer: PairScorer
    tiles: list[Tile]
    edge_count: int
    log_significant: float

    def __call__(self, index: int) -> Columns:
        row_ranges, columns = self.tiles[index]
        candidates = [np.zeros((2, 0), np.int32)]
        for rows in row_ranges:
            bounds = self.scorer.screen_block(rows.get_genes(), columns.get_genes(), True)
            if bounds.strength is not None:
                positions = rows.get_positions(_NO_ROW), columns.get_positions(-1)
                pairs = np.asarray(select_strongest(bounds.strength, *positions, self.edge_count))
                candidates.append(pairs[:, pairs[0] < pairs[1]])
        edges = score_edges(self.scorer, *np.hstack(candidates))
        edges = {"strength": edges[self.scorer.strength_column], **edges}
        is_kept = (edges["log_pvalue"] <= self.log_significant) & ~np.isnan(edges["strength"])
        return take_rows({name: edges[name] for name in ("source", "target", "strength")}, is_kept)


def score_edges(scorer: PairScorer, sources: np.ndarray, targets: np.ndarray) -> Columns:
    """Return the pairs' positions and scores."""
    ends = {"source": sources.astype(np.int32, copy=False), "target": targets.astype(np.int32, copy=False)}
    return ends | {name: np.asarray(column) for name, column in scorer.score_pairs(sources, targets).items()}


def _round_down(values: np.ndarray) -> np.ndarray:
    return np.nextafter(values.astype(np.float32), np.float32(-np.inf))


@jit_kernel
def select_candidates(
    bounds: BlockBounds,
    rows: jax.Array,
    columns: jax.Array,
    thresholds: jax.Array,
    min_strengths: tuple[jax.Array, jax.Array] | None,
) -> jax.Array:
    """Return one bit per pair; bit ``k`` covers the ``k``-th eighth of the rows. NaN keeps a pair."""
    rows, columns = rows[:, None], columns[None]
    is_kept = (rows < columns) & ~(bounds.neg_log_pvalue < thresholds[-1])
    if bounds.strength is not None and min_strengths is not None:
        is_weak = bounds.strength < jnp.minimum(min_strengths[0][:, None], min_strengths[1][None])
        is_kept &= ~(is_weak & (bounds.neg_log_pvalue < take(thresholds, _draw_exponents(rows, columns))))
    eighths = jnp.pad(is_kept, ((0, -len(rows) % 8), (0, 0))).reshape(8, -1, columns.size)
    bits = (jnp.where(part, jnp.int32(1 << bit), 0) for bit, part in enumerate(eighths))
    return functools.reduce(jnp.bitwise_or, bits).astype(jnp.uint8)


@functools.partial(jit_kernel, static_argnums=3)
def select_strongest(strengths: jax.Array, rows: jax.Array, columns: jax.Array, count: int) -> jax.Array:
    """Return the positions ``(2, pairs)`` of the ``count`` strongest pairs in each row and in each column."""
    strengths = jnp.where(rows[:, None] < columns[None], strengths, -jnp.inf)
    by_row = jnp.broadcast_arrays(
        rows[:, None], columns[jax.lax.top_k(strengths, min(count, len(columns)))[1]]
    )
    by_column = jnp.broadcast_arrays(
        rows[jax.lax.top_k(strengths.T, min(count, len(rows)))[1]], columns[:, None]
    )
    return jnp.hstack([jnp.stack(pairs).reshape(2, -1) for pairs in (by_row, by_column)])


def _find_set_bits(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of the bits that :func:`select_candidates` set."""
    occupied = np.flatnonzero(mask != 0).astype(np.int32)
    bits = np.flatnonzero(np.unpackbits(mask.take(occupied), bitorder="little").view(bool))
    indices = (bits & 7).astype(np.int32) * mask.size + occupied.take(bits >> 3)
    rows = indices // mask.shape[1]
    return rows, indices - rows * mask.shape[1]
