"""From a scorer to a stream of its significant edges, strongest first, in bounded memory."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mijax.core.execution import make_slices, map_threaded
from mijax.engine import screening
from mijax.engine.edge_store import EdgeStore, argsort_stable, compute_qvalues
from mijax.engine.grid import PairSet, Tile, choose_block_size, make_strips, make_tiles
from mijax.engine.operands import Columns, concatenate_columns, take_rows
from mijax.engine.runner import Runner, RunOptions, run_job
from mijax.engine.scorer import PairScorer, score_in_parallel
from mijax.engine.screening import GeneStrengthJob, Pilot, ScreenJob, Thresholds, score_edges
from mijax.engine.selection import PvalueSample, Selection, select_top_edges, select_top_per_gene
from mijax.preprocessing.binned import BinnedMatrix

#: Scoring this many pairs exactly takes less time than compiling the kernels that would screen them.
MAX_UNSCREENED_PAIRS = 20_000
_TARGET_PAIRS_PER_JOB = 1 << 18


@dataclass(frozen=True, eq=False)
class PairProblem:
    """The pairs to test. A gene's *position* is its row of ``binned``, and ``genes`` maps it to a column."""

    scorer: PairScorer
    binned: BinnedMatrix
    pairs: PairSet
    genes: np.ndarray


class SavedCandidates(NamedTuple):
    """Tiles of an older checkpoint. ``load(index)`` lists every pair up to ``log_cutoff``, or is None."""

    block_size: int
    log_cutoff: float
    load: Callable[[int], tuple[np.ndarray, np.ndarray] | None]


class EdgeStream(NamedTuple):
    """``parts`` yields ``edge_count`` rows in all, with ``source`` and ``target`` as data columns."""

    parts: Iterator[Columns]
    edge_count: int
    significant_count: int
    is_count_estimated: bool
    resumed_tile_count: int
    uses_saved_candidates: bool


class _Candidates(NamedTuple):
    store: EdgeStore
    selection: Selection
    significant_count: int
    selected_count: int
    is_sampled: bool


@contextmanager
def search_edges(
    problem: PairProblem,
    selection: Selection,
    runner: Runner,
    *,
    memory_limit: int,
    saved: SavedCandidates | None = None,
) -> Iterator[EdgeStream]:
    """Test every pair and yield the selected edges. Beyond ``memory_limit`` bytes they are kept on disk."""
    with ExitStack() as resources:
        search = _Search(problem, selection, runner, resources, memory_limit)
        with runner:
            candidates, uses_saved = search.find_candidates(saved)
        edge_count, parts = search.select_edges(candidates)
        parts = map_threaded(lambda edges: complete_edges(problem, edges), parts)
        yield EdgeStream(
            resources.enter_context(closing(parts)),
            edge_count,
            max(candidates.significant_count, edge_count),
            candidates.is_sampled,
            runner.resumed_count,
            uses_saved,
        )


def complete_edges(problem: PairProblem, edges: Columns) -> Columns:
    """Return the scorer's public columns, for edges whose ends are columns of the data."""
    positions = np.zeros(problem.genes.max() + 1, np.int32)
    positions[problem.genes] = np.arange(len(problem.genes))
    ends = [positions.take(edges[end]) for end in ("source", "target")]
    edges = edges | run_job(lambda _: problem.scorer.describe_pairs(*ends), 0)
    edges |= {"pvalue": np.exp(edges["log_pvalue"]), "log10_pvalue": edges["log_pvalue"] / math.log(10)}
    return {name: edges[name] for name in ("source", "target", *problem.scorer.column_names)}


def sample_log10_pvalues(problem: PairProblem) -> np.ndarray:
    """Return the p-values of a random sample of all tested pairs, significant or not."""
    pairs = problem.pairs.sample(screening.MIN_PILOT_SIZE)
    return score_in_parallel(problem.scorer, *pairs)["log_pvalue"] / math.log(10)


@dataclass(frozen=True)
class _Search:
    problem: PairProblem
    selection: Selection
    runner: Runner
    resources: ExitStack
    memory_limit: int

    def find_candidates(self, saved: SavedCandidates | None) -> tuple[_Candidates, bool]:
        """Return a store that holds every edge to report, and whether ``saved`` served."""
        problem, selection, runner = self.problem, self.selection, self.runner
        if selection.fdr_within == "target":
            return self._test_each_target(), False
        complete = screening.make_thresholds(math.log(selection.fdr))
        is_default_run = replace(runner.options, progress=None) == RunOptions()
        if problem.pairs.count <= MAX_UNSCREENED_PAIRS and is_default_run:
            edges = ScreenJob(problem.scorer, [], complete).score(*problem.pairs.get_indices())
            return self._collect([edges], complete)[0], False

        pilot = screening.run_pilot(problem.scorer, problem.pairs, selection.fdr)
        # Saved with the tiles, so that a run can resume on a device that would have planned otherwise.
        plan = runner.run_once("plan", lambda: self._make_plan(pilot, saved))
        block_size, log_cutoff = int(plan["block_size"]), float(plan["log_cutoff"])
        tiles = make_tiles(problem.binned, problem.pairs, block_size)
        thresholds, log_significant = self._plan_thresholds(pilot, log_cutoff, block_size)
        job = ScreenJob(problem.scorer, tiles, thresholds)

        uses_saved = (
            saved is not None and saved.block_size == block_size and saved.log_cutoff >= log_cutoff - 1e-9
        )

        def migrate(stage: str, index: int) -> Columns | None:
            pairs = saved.load(index) if saved and uses_saved and stage == "scan" else None
            return None if pairs is None else job.score(*pairs)

        runner.migrate = migrate
        results = runner.map("scan", job, len(tiles))
        candidates, is_complete = self._collect(results, thresholds, log_significant)
        if is_complete:
            return candidates, uses_saved
        candidates.store.close()
        runner.resumed_count = 0
        results = runner.map("rescan", replace(job, thresholds=complete), len(tiles))
        return self._collect(results, complete)[0], False

    def select_edges(self, candidates: _Candidates) -> tuple[int, Iterator[Columns]]:
        """Return the number of edges to report, and those edges in at least one part."""
        selection, edge_count = candidates.selection, candidates.selected_count
        parts = candidates.store.iterate(lambda edges: self._test_edges(edges, selection)[1])
        store = candidates.store
        if selection.top_per_gene is not None:
            store, gene_count = self._make_store(), int(self.problem.genes.max()) + 1
            store.load(select_top_per_gene(parts, selection.top_per_gene, gene_count), index_pvalues=False)
            edge_count, parts = store.count, store.iterate(lambda edges: np.ones(len(edges["source"]), bool))
        edge_count = min(edge_count, selection.top or edge_count)

        def iterate_and_close() -> Generator[Columns]:
            with closing(store), closing(parts):
                yield from select_top_edges(parts, edge_count)

        return edge_count, self.resources.enter_context(closing(iterate_and_close()))

    def _make_plan(self, pilot: Pilot, saved: SavedCandidates | None) -> Columns:
        fdr, problem = self.selection.fdr, self.problem
        if saved and saved.log_cutoff >= screening.bound_bh_cutoff(pilot, fdr, z=0):
            block_size, log_cutoff = saved.block_size, saved.log_cutoff
        else:
            block_size = self.runner.options.tile_size or choose_block_size(
                problem.binned, problem.pairs, self.runner.get_gpu_memory()
            )
            log_cutoff = screening.bound_bh_cutoff(pilot, fdr)
        return {"block_size": np.array(block_size), "log_cutoff": np.array(log_cutoff)}

    def _plan_thresholds(self, pilot: Pilot, log_cutoff: float, block_size: int) -> tuple[Thresholds, float]:
        """Return the thresholds, and the log p-value up to which they assume that pairs are significant."""
        selection, problem = self.selection, self.problem
        if not screening.is_cut_worthwhile(pilot, selection, log_cutoff, len(problem.genes)):
            return screening.make_thresholds(log_cutoff), -math.inf
        thresholds = screening.plan_sampling(pilot, log_cutoff)
        # A checkpoint keeps every pair up to the cutoff, so that it also serves other selections.
        if not thresholds.is_sampled or self.runner.checkpoint:
            return thresholds, -math.inf
        log_significant = screening.bound_significant_pvalue(pilot, selection)
        strengths = np.full(
            len(problem.genes), -np.inf if selection.min_mi is None else float(selection.min_mi)
        )
        if selection.top_per_gene is not None:
            tiles = _choose_pilot_tiles(make_strips(problem.binned, problem.pairs, block_size))
            job = GeneStrengthJob(problem.scorer, tiles, selection.top_per_gene, log_significant)
            edges = concatenate_columns(list(self.runner.map("thresholds", job, len(tiles))))
            strengths = np.maximum(
                strengths, screening.bound_gene_strengths(edges, job.edge_count, len(strengths))
            )
        elif selection.top is not None:
            strengths = np.maximum(
                strengths, screening.bound_top_strength(pilot, selection.top, log_significant)
            )
        return thresholds._replace(strengths=strengths), log_significant

    def _collect(
        self, results: Iterable[Columns], thresholds: Thresholds, log_significant: float = -math.inf
    ) -> tuple[_Candidates, bool]:
        """Store the tiles' edges with q-values, and check that the thresholds excluded no edge to report."""
        selection, test_count, store = self.selection, self.problem.pairs.count, self._make_store()
        log_cutoff, sampled = thresholds.log_pvalues[-1], []

        def prepare_edges(edges: Columns) -> Columns:
            if thresholds.is_sampled:
                weights = thresholds.compute_weights(edges)
                sampled.append(take_rows({"log_pvalue": edges["log_pvalue"], "weight": weights}, weights > 0))
                edges = take_rows(edges, thresholds.is_strong(edges, self.problem.scorer.strength_column))
            return self._to_data_columns(edges)

        store.load(map(prepare_edges, results), index_pvalues=not thresholds.is_sampled)
        if thresholds.is_sampled:
            columns = concatenate_columns(sampled)
            sample = PvalueSample(columns["log_pvalue"], columns["weight"], test_count)
            store.assign_qvalues(sample.bound_qvalues)
            candidates = self._count_edges(store, selection)
            candidates = candidates._replace(
                significant_count=sample.estimate_significant_count(selection), is_sampled=True
            )
            passing_count = sample.weights.sum()
            is_complete = self._are_strengths_valid(thresholds, candidates, sample, log_significant)
        else:
            store.assign_exact_qvalues(test_count)
            candidates, passing_count, is_complete = self._count_edges(store, selection), store.count, True
        # If the cutoff itself would pass Benjamini-Hochberg, larger p-values may too.
        is_cutoff_low = math.exp(log_cutoff) * test_count <= selection.fdr * passing_count
        return candidates, is_complete and not (is_cutoff_low and log_cutoff < math.log(selection.fdr))

    def _are_strengths_valid(
        self, thresholds: Thresholds, candidates: _Candidates, sample: PvalueSample, log_significant: float
    ) -> bool:
        selection = self.selection
        floor = -math.inf if selection.min_mi is None else selection.min_mi
        if thresholds.strengths is None or thresholds.strengths.max() <= floor:
            return True
        if selection.top_per_gene is None:
            return candidates.selected_count >= (selection.top or 0)
        log_pvalue = np.array([log_significant])
        return bool(
            selection.is_significant(log_pvalue, sample.bound_qvalues(log_pvalue), sample.test_count)[0]
        )

    def _test_each_target(self) -> _Candidates:
        pairs, store = self.problem.pairs, self._make_store()
        targets = np.arange(pairs.first_target if pairs.source_count > 1 else 1, pairs.gene_count)
        batches = make_slices(len(targets), max(_TARGET_PAIRS_PER_JOB // pairs.source_count, 1))
        job = _TargetJob(
            self.problem.scorer, pairs.source_count, [targets[each] for each in batches], self.selection
        )
        store.load(
            map(self._to_data_columns, self.runner.map("targets", job, len(batches))), index_pvalues=False
        )
        return self._count_edges(store, replace(self.selection, correction="bh"))

    def _count_edges(self, store: EdgeStore, selection: Selection) -> _Candidates:
        counts = store.sum_over_runs(
            lambda edges: np.count_nonzero(self._test_edges(edges, selection), axis=1)
        )
        return _Candidates(store, selection, int(counts[0]), int(counts[1]), is_sampled=False)

    def _test_edges(self, edges: Columns, selection: Selection) -> tuple[np.ndarray, np.ndarray]:
        """Return which edges are significant, and which of those also reach ``min_mi``."""
        is_significant = selection.is_significant(
            edges["log_pvalue"], edges["qvalue"], self.problem.pairs.count
        )
        if selection.min_mi is None:
            return is_significant, is_significant
        return is_significant, is_significant & (
            edges[self.problem.scorer.strength_column] >= selection.min_mi
        )

    def _to_data_columns(self, edges: Columns) -> Columns:
        """Replace positions by columns of the data. Of two sources, the earlier column becomes the source."""
        genes = self.problem.genes.astype(np.int32)
        sources, targets = genes.take(edges["source"]), genes.take(edges["target"])
        is_swapped = (targets < sources) & (edges["target"] < self.problem.pairs.source_count)
        if is_swapped.any() and self.selection.fdr_within == "all":
            sources, targets = np.where(is_swapped, targets, sources), np.where(is_swapped, sources, targets)
        return edges | {"source": sources, "target": targets}

    def _make_store(self) -> EdgeStore:
        return self.resources.enter_context(
            closing(EdgeStore(self.problem.scorer.strength_column, self.memory_limit))
        )


def _choose_pilot_tiles(strips: list[Tile]) -> list[Tile]:
    """Return the blocks next to the diagonal: about a sixth of all, which include every gene."""
    block_count = max(max(len(strip.rows) for strip in strips) // 12, 1)
    return [Tile(strip.rows[-block_count:], strip.columns) for strip in strips]


@dataclass(frozen=True)
class _TargetJob:
    """The job of some targets: their significant pairs, with each target's pairs as one family of tests."""

    scorer: PairScorer
    source_count: int
    target_batches: list[np.ndarray]
    selection: Selection

    def __call__(self, index: int) -> Columns:
        targets = self.target_batches[index]
        is_pair = np.arange(self.source_count) != targets[:, None]
        sizes = is_pair.sum(1)
        edges = score_edges(self.scorer, np.nonzero(is_pair)[1], targets.repeat(sizes))
        edges["qvalue"], is_kept = np.empty(sizes.sum()), np.empty(sizes.sum(), bool)
        for stop, size in zip(sizes.cumsum(), sizes, strict=True):
            rows = stop - size + argsort_stable(edges["log_pvalue"][stop - size : stop])
            log_pvalues = edges["log_pvalue"][rows]
            edges["qvalue"][rows] = qvalues = compute_qvalues(log_pvalues, np.arange(1, size + 1), size)
            is_kept[rows] = self.selection.is_significant(log_pvalues, qvalues, size)
        return take_rows(edges, is_kept)
