"""Infer a network of regulators and their targets, and test its edges."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from mijax.core.arrays import round_up_to_bucket
from mijax.core.errors import InputError, check_integer
from mijax.core.execution import get_result_memory_limit, make_slices
from mijax.core.keys import Seed, as_seed
from mijax.engine.checkpoint import Format1Checkpoint, open_format_1
from mijax.engine.edge_store import compute_qvalues
from mijax.engine.grid import IndexRange, Tile, make_tiles
from mijax.engine.operands import Columns, concatenate_columns, take_rows
from mijax.engine.runner import Migration, Runner, RunOptions, Scheduler
from mijax.engine.scorer import PairScorer
from mijax.engine.search import PairProblem, complete_edges
from mijax.engine.selection import Selection
from mijax.estimators import Estimator
from mijax.io.base import PathLike
from mijax.io.exports import to_decoupler
from mijax.networks.selection import EdgeSelector, Method, NetworkConfig
from mijax.networks.splines import SplineMatrix, compute_positions, make_spline_basis
from mijax.pair_tests.registry import TestName
from mijax.scanning import migration
from mijax.scanning.inputs import InputSummary, ScanInputs, prepare_scan_inputs
from mijax.scanning.results import label_edges
from mijax.scanning.scan import add_note, make_edge_labels

__all__ = ["Network", "infer_network"]

_BYTES_PER_EDGE = 400
_MAX_BLOCK_VALUES = 1 << 25
_MAX_TILE_SIZE = 4096
_TEST_BATCH_SIZE = 1 << 15
_STABILITY_FDR = 0.05


class NetworkSummary(InputSummary):
    """The inputs, the settings and the edge counts of a network."""

    method: Method
    max_regulators: int
    prune: bool
    tolerance: float
    splines: int
    degree: int
    resamples: int
    seed: int
    fdr: float
    top: int | None
    directed: bool
    pruned: int
    chosen: int
    significant: int
    edges: int
    tiles_resumed: int


class Network(NamedTuple):
    """The result of :func:`infer_network`.

    Attributes
    ----------
    edges
        The columns of a :func:`scan` and then ``score``, by decreasing ``score``. With ``resamples`` also
        ``subsample_count`` and its share of the subsamples, ``stability``.
    summary
        The settings, what was adjusted or excluded, whether the edges are ``directed``, and the counts
        of edges that were ``pruned``, ``chosen``, ``significant`` at ``fdr``, and returned (``edges``).
    """

    edges: pd.DataFrame
    summary: NetworkSummary

    def regulons(self, max_targets: int | None = 50) -> pd.DataFrame:
        """Return each regulator's best targets with signed weights, as decoupler's ``net`` table.

        Parameters
        ----------
        max_targets
            The maximum number of targets per regulator; None keeps all.

        Returns
        -------
        DataFrame
            ``source target weight``. The weight is the score divided by the regulator's highest, with the
            sign of Spearman's correlation. In an undirected network every gene counts as a regulator.

        Examples
        --------
        >>> data = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 3)), columns=["TF", "a", "b"])
        >>> data["a"] -= 2 * data["TF"]
        >>> infer_network(data, regulators=["TF"]).regulons(max_targets=1)
          source target  weight
        0     TF      a    -1.0
        """
        return to_decoupler(self.edges, max_targets=max_targets, directed=self.summary["directed"])


def infer_network(
    data: Any,
    *,
    regulators: Any = None,
    method: Method | None = None,
    max_regulators: int = 20,
    prune: bool = False,
    tolerance: float = 0.0,
    resamples: int = 0,
    seed: Seed = 0,
    fdr: float = 1.0,
    top: int | None = None,
    splines: int = 5,
    degree: int = 1,
    test: TestName = "adaptive",
    bins: int | None = None,
    estimator: str | Estimator = "zhang",
    covariates: Any = None,
    depth: Any = "auto",
    hidden_factors: int = 0,
    top_variable: int | None = None,
    layer: str | None = None,
    checkpoint: PathLike | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    tile_size: int | None = None,
    progress: bool | None = None,
) -> Network:
    """Rank each gene's likely regulators by mutual information, and test each edge.

    The result is a ranking whose tail holds chance edges: truncate it with ``fdr`` or ``top``.

    Parameters
    ----------
    data
        Samples × genes, in any form that :func:`scan` takes. NaN is missing.
    regulators
        The genes that may be sources, given as for :func:`scan`. Without them each pair appears once,
        with the higher score of its two directions.
    method
        ``"context"`` is B-spline MI less the regulator's median MI, standardised for each target.
        ``"conditional"`` adds the pair's Gaussian-copula MI given all other genes. The others are ``"clr"``,
        ``"mrnet"`` and ``"mi"`` (B-spline MI in nats). None means ``"conditional"``, except that a checkpoint
        of format 1 resumes with ``"context"``, its default.
    max_regulators
        The maximum number of regulators per target. Pruning and MRNET select among this many with the
        highest MI, and allow at most 1,000.
    prune, tolerance
        Remove an edge whose MI is below ``1 - tolerance`` times that of both edges of a path through
        another regulator, as ARACNe does.
    resamples
        Repeat the selection on this many random halves of the samples, and count how often each edge is
        among a half's top k, where k is the number of edges with a q-value of at most 0.05.
    seed
        An integer, JAX key or NumPy generator that determines the halves.
    fdr
        Keep edges whose q-value is at most this. Q-values are Benjamini-Hochberg's over all pairs, with
        a p-value of 1 for those that were not selected, so they are never below a scan's.
    top
        Of those, keep this many with the highest scores.
    splines, degree
        The number of B-splines per gene, from 2 to 12, and their degree; degree 0 is equal-width bins.
    test, bins, estimator
        As for :func:`scan`. They determine the columns ``mi`` to ``pattern``, and not the score.
    covariates, depth, hidden_factors
        As for :func:`scan`. Both the scores and the tests are adjusted.
    top_variable, layer
        As for :func:`scan`.
    checkpoint, workers, scheduler, progress
        As for :func:`scan`. The edges do not depend on them.
    tile_size
        The number of genes along each side of a block of pairs; by default up to 2,048.

    Returns
    -------
    Network

    Raises
    ------
    InputError
        For bad input, or if the edges could take more than half of the machine's memory.

    Examples
    --------
    >>> data = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 3)), columns=["a", "b", "c"])
    >>> data["b"] += 2 * data["a"]
    >>> data["c"] += data["b"]
    >>> sorted(map(sorted, infer_network(data, prune=True).edges[["source", "target"]].to_numpy()))
    [['a', 'b'], ['b', 'c']]
    """
    selection = Selection(fdr=fdr, top=top)
    options = RunOptions(checkpoint, workers, scheduler, tile_size, progress)
    old_checkpoint = open_format_1(checkpoint)
    default_method: Method = "context" if old_checkpoint else "conditional"
    settings = max_regulators, prune, tolerance, splines, degree, resamples, as_seed(seed)
    config = NetworkConfig(default_method if method is None else method, *settings)
    uses_format_1_test = old_checkpoint is not None and test == "adaptive"
    inputs = prepare_scan_inputs(
        data,
        test="g" if uses_format_1_test else test,
        bins=bins,
        estimator=estimator,
        regulators=regulators,
        covariates=covariates,
        depth=depth,
        hidden_factors=hidden_factors,
        top_variable=top_variable,
        layer=layer,
    )
    if uses_format_1_test:
        add_note(inputs.summary, migration.TEST_NOTE)
    if old_checkpoint and method is None:
        add_note(inputs.summary, "The checkpoint has format 1, so its default method='context' is used.")
    return _build_network(inputs, config, selection, options, old_checkpoint)


def _build_network(
    inputs: ScanInputs,
    config: NetworkConfig,
    selection: Selection,
    options: RunOptions,
    old_checkpoint: Format1Checkpoint | None,
) -> Network:
    problem, settings = inputs.problem, dataclasses.asdict(config)
    _check_memory_limit(problem, config)
    is_directed, tiles = inputs.summary["regulators"] is not None, _make_tiles(problem, options.tile_size)
    migrate = _make_migration(old_checkpoint, inputs, config, is_directed, tiles) if old_checkpoint else None

    def compute_fingerprint() -> str:
        return inputs.compute_fingerprint(kind="network", directed=is_directed, tiles=tiles, **settings)

    with Runner(options, compute_fingerprint, migrate) as runner:
        selector = EdgeSelector(
            _make_spline_matrix(inputs, config), tiles, config, is_directed, runner, "network"
        )
        retained, pruned = selector.select_edges()
        edges = _rank_edges(retained, is_directed)
        columns = {**_test_edges(problem, edges, runner), "score": edges["score"].astype(float)}
        if config.resamples:
            # With few regulators every half selects nearly every edge, so only its top edges count.
            counts = _count_in_subsamples(edges, selector, int((columns["qvalue"] <= _STABILITY_FDR).sum()))
            columns |= {"subsample_count": counts, "stability": counts / config.resamples}

    columns |= {end: problem.genes[edges[end]] for end in ("source", "target")}
    significant = np.flatnonzero(columns["qvalue"] <= selection.fdr)
    rows = significant[: selection.top]
    summary = NetworkSummary(
        **inputs.summary,
        **settings,  # type: ignore[typeddict-item]
        fdr=selection.fdr,
        top=selection.top,
        directed=is_directed,
        pruned=len(np.setdiff1d(*(_encode_edges(part, is_directed) for part in (pruned, edges)))),
        chosen=len(edges["score"]),
        significant=len(significant),
        edges=len(rows),
        tiles_resumed=runner.resumed_count,
    )
    return Network(label_edges(take_rows(columns, rows), make_edge_labels(inputs, is_directed)), summary)


def _check_memory_limit(problem: PairProblem, config: NetworkConfig) -> None:
    edge_count = problem.pairs.gene_count * min(config.max_regulators, problem.pairs.source_count)
    if edge_count * _BYTES_PER_EDGE > get_result_memory_limit():
        raise InputError(
            f"Up to {edge_count:,} edges would need about {edge_count * _BYTES_PER_EDGE / 1e9:.1f} GB of "
            "memory. Lower max_regulators, or pass regulators."
        )


def _make_tiles(problem: PairProblem, block_size: int | None) -> list[Tile]:
    """Use larger blocks than a scan does, as each block reports the top candidates of all its targets."""
    if block_size is None:
        block_size = min(
            max(round_up_to_bucket(problem.pairs.gene_count) // 8, 1024),
            round_up_to_bucket(_MAX_BLOCK_VALUES // problem.binned.sample_count),
            2048,
        )
    check_integer("tile_size", block_size, 1, _MAX_TILE_SIZE)
    return make_tiles(problem.binned, problem.pairs, int(block_size))


def _make_spline_matrix(inputs: ScanInputs, config: NetworkConfig) -> SplineMatrix:
    genes, sample_count = inputs.problem.genes, inputs.problem.binned.sample_count
    return SplineMatrix(
        compute_positions(inputs.values, genes, inputs.matrix.categorical[genes], config.splines),
        make_spline_basis(config.splines, config.degree, sample_count),
        np.zeros(sample_count, int) if inputs.strata is None else inputs.strata,
        inputs.problem.pairs.source_count,
    )


def _make_migration(
    checkpoint: Format1Checkpoint,
    inputs: ScanInputs,
    config: NetworkConfig,
    is_directed: bool,
    tiles: list[Tile],
) -> Migration | None:
    """Return a loader of the score tiles of a format 1 checkpoint, or None if it belongs to other inputs."""

    def describe_range(indices: IndexRange) -> object:
        return migration.Format1Repr("Span", start=indices.start, stop=indices.stop, size=indices.size)

    def load_tile(stage: str, index: int) -> Columns | None:
        tile = None if stage == "tests" else checkpoint.load(stage, index)
        return tile and {"rank_score" if name == "merit" else name: array for name, array in tile.items()}

    # Format 1 hashed the reprs of its classes, with these names and fields.
    names = ("max_regulators", "prune", "tolerance", "splines", "degree", "resamples", "seed")
    fields = {"method": config.base_method, **{name: getattr(config, name) for name in names}}
    old_tiles = [
        migration.Format1Repr("Tile", rows=list(map(describe_range, rows)), columns=describe_range(columns))
        for rows, columns in tiles
    ]
    settings = is_directed, migration.Format1Repr("Recipe", **fields), old_tiles
    if checkpoint.fingerprint != migration.compute_format_1_fingerprint(inputs, "network", *settings):
        add_note(inputs.summary, migration.UNUSABLE_NOTE)
        return None
    add_note(
        inputs.summary,
        "The checkpoint's scores are reused. Its p-values are recomputed, as their null was corrected.",
    )
    return load_tile


def _encode_edges(edges: Columns, is_directed: bool) -> Int[np.ndarray, " edges"]:
    """Return one integer per edge, which is the same for both directions unless ``is_directed``."""
    first, second = edges["source"], edges["target"]
    if not is_directed:
        first, second = np.minimum(first, second), np.maximum(first, second)
    return first.astype(np.int64) << 32 | second


def _rank_edges(edges: Columns, is_directed: bool) -> Columns:
    """Sort by decreasing score. Unless ``is_directed``, keep only each pair's higher-scoring direction."""
    order = np.argsort(-edges["score"], kind="stable")
    if not is_directed:
        order = order[np.sort(np.unique(_encode_edges(edges, is_directed)[order], return_index=True)[1])]
    return take_rows(edges, order)


def _count_in_subsamples(edges: Columns, selector: EdgeSelector, top_count: int) -> Int[np.ndarray, " edges"]:
    """Count the random halves of the samples in which each edge is among the top ``top_count``.

    Halves are drawn without replacement, because a repeated sample creates dependence.
    """
    is_directed, sample_count = selector.is_directed, selector.matrix.sample_count
    keys, counts = _encode_edges(edges, is_directed), np.zeros(len(edges["score"]), np.int64)
    for index in range(selector.config.resamples):
        generator = np.random.default_rng([selector.config.seed, index])
        half = np.sort(generator.choice(sample_count, (sample_count + 1) // 2, replace=False))
        matrix = dataclasses.replace(selector.matrix, subsample=half)
        retained, _ = dataclasses.replace(selector, matrix=matrix, name=f"half{index + 1}").select_edges()
        counts += np.isin(keys, _encode_edges(_rank_edges(retained, is_directed), is_directed)[:top_count])
    return counts


def _test_edges(problem: PairProblem, edges: Columns, runner: Runner) -> Columns:
    """Return the scan's columns for each edge. A pair that has both directions is tested once."""
    keys, pair_indices = np.unique(_encode_edges(edges, is_directed=False), return_inverse=True)
    first, second = np.divmod(keys, 1 << 32)
    parts = make_slices(len(keys), _TEST_BATCH_SIZE) or [slice(0)]
    job = _TestJob(problem.scorer, first, second, parts)
    columns = concatenate_columns(list(runner.map("tests", job, len(parts))))
    # The pairs that were not selected count as tests with a p-value of 1.
    order, qvalues = np.argsort(columns["log_pvalue"]), np.empty(len(keys))
    qvalues[order] = compute_qvalues(
        columns["log_pvalue"][order], np.arange(1, len(keys) + 1), problem.pairs.count
    )
    columns |= {
        "qvalue": qvalues.clip(max=1),
        "source": problem.genes[first],
        "target": problem.genes[second],
    }
    return take_rows(complete_edges(problem, columns), pair_indices)


@dataclasses.dataclass(frozen=True)
class _TestJob:
    scorer: PairScorer
    first: np.ndarray
    second: np.ndarray
    parts: list[slice]

    def __call__(self, index: int) -> Columns:
        return self.scorer.score_pairs(self.first[self.parts[index]], self.second[self.parts[index]])
