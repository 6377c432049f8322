"""Select each target's regulators in passes over tiles, without holding the full matrix of MI.

A pair's MI is computed once per pass, and serves both of its genes as the target.
"""

import functools
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mijax.core.arrays import AnyArray, pad_to
from mijax.core.errors import InputError, check_choice, check_integer
from mijax.core.execution import make_slices
from mijax.engine.grid import IndexRange, Tile
from mijax.engine.operands import Columns, concatenate_columns, take_rows
from mijax.engine.runner import Runner
from mijax.networks import scores
from mijax.networks.scores import Background
from mijax.networks.splines import SplineMatrix, compile_kernel

type Method = Literal["conditional", "context", "clr", "mrnet", "mi"]
type _Criterion = Literal["mi", "excess", "clr"]

_MAX_SPLINES = 12
_MAX_COMPARED_REGULATORS = 1000
# The number of genes that determine a regulator's median MI. More take longer and add no precision.
_PANEL_SIZE = 1024
# Up to this many regulators, their MI with one another is computed once rather than for each target.
_MAX_CACHED_REGULATORS = 2048
_REGULATOR_BATCH_SIZE = 256
_COMPARISON_BATCH_SIZE = 1 << 20


@dataclass(frozen=True)
class NetworkConfig:
    """Validated options; :func:`mijax.infer_network` describes them."""

    method: Method
    max_regulators: int
    prune: bool
    tolerance: float
    splines: int
    degree: int
    resamples: int
    seed: int

    def __post_init__(self) -> None:
        check_choice("method", self.method, get_args(Method.__value__))
        check_integer("max_regulators", self.max_regulators)
        check_integer("splines", self.splines, 2, _MAX_SPLINES)
        check_integer("degree", self.degree, 0, self.splines - 1)
        check_integer("resamples", self.resamples, 0)
        if not isinstance(self.tolerance, numbers.Real) or not 0 <= self.tolerance < 1:
            raise InputError(f"tolerance must be at least 0 and below 1, not {self.tolerance!r}.")
        if self.tolerance and not self.prune:
            raise InputError(
                f"tolerance={self.tolerance} only affects pruning. Set prune, or omit tolerance."
            )
        if self.compares_candidates and self.max_regulators > _MAX_COMPARED_REGULATORS:
            raise InputError(
                "Pruning and MRNET compare each target's regulators with one another, so max_regulators "
                f"must be at most {_MAX_COMPARED_REGULATORS}, not {self.max_regulators}."
            )

    @property
    def compares_candidates(self) -> bool:
        """Whether the MI among each target's candidate regulators is needed."""
        return self.prune or self.method == "mrnet"

    @property
    def base_method(self) -> Method:
        """The method that selects the edges, which ``"conditional"`` then ranks again."""
        return "context" if self.method == "conditional" else self.method


class TopKCandidates(NamedTuple):
    """Each target's candidates by decreasing ``rank_score``, which is ``-inf`` where there are no more.

    ``total`` and ``squares`` sum the *excess*, a pair's MI less its regulator's centre, over all regulators.
    """

    candidates: Int[AnyArray, "targets count"]
    rank_score: Float[AnyArray, "targets count"]
    mi: Float[AnyArray, "targets count"]
    total: Float[AnyArray, " targets"]
    squares: Float[AnyArray, " targets"]


@dataclass(frozen=True)
class EdgeSelector:
    """Applies a configuration to one set of samples. Its stages in a checkpoint begin with ``name``."""

    matrix: SplineMatrix
    tiles: list[Tile]
    config: NetworkConfig
    is_directed: bool
    runner: Runner
    name: str

    def select_edges(self) -> tuple[Columns, Columns]:
        """Return ``source``, ``target`` and ``score`` of the retained edges, and of the pruned ones."""
        candidates, mi, score = self._score_candidates()
        is_indirect = np.zeros(score.shape, bool)
        if self.config.compares_candidates:
            parts = make_slices(len(mi), max(_COMPARISON_BATCH_SIZE // mi.shape[1] ** 2, 1))
            job = _ComparisonJob(self.matrix, self.config, candidates, mi, parts)
            compared = concatenate_columns(list(self.runner.map(f"{self.name}-comparisons", job, len(parts))))
            score, is_indirect = compared.get("score", score), compared.get("indirect", is_indirect)
        is_edge = (score > scores.MI_TOLERANCE) & np.isfinite(mi)
        edges = {"source": candidates[is_edge], "target": np.nonzero(is_edge)[0], "score": score[is_edge]}
        retained, pruned = (take_rows(edges, np.flatnonzero(is_indirect[is_edge] == flag)) for flag in (0, 1))
        if self.config.method == "conditional" and len(retained["score"]):
            retained |= self.runner.run_once(f"{self.name}-conditional", lambda: self._rescore(retained))
        return retained, pruned

    def _rescore(self, edges: Columns) -> Columns:
        matrix, ends = self.matrix, (edges["source"], edges["target"])
        conditional_mi = scores.compute_conditional_mi(matrix, *ends)
        score = edges["score"] + scores.scale_conditional_mi(
            conditional_mi, matrix.source_count, matrix.gene_count
        )
        if self.is_directed:
            score *= scores.compute_direction_weights(*ends, score, matrix.source_count)
        return {"score": score}

    def _score_candidates(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return targets × candidates of regulators, their MI (``-inf`` for none) and their scores."""
        method, matrix = self.config.base_method, self.matrix
        regulator_counts = matrix.source_count - (np.arange(matrix.gene_count) < matrix.source_count)
        regulators = targets = Background.make_identity(matrix.gene_count)
        if method == "context":
            regulators = self._compute_regulator_background(min(matrix.gene_count, _PANEL_SIZE))
        elif method == "clr":
            sums = self._find_candidates("moments", regulators, targets, "mi", 1)
            regulators = targets = scores.compute_moments(sums.total, sums.squares, regulator_counts)
            if matrix.source_count < matrix.gene_count:
                regulators = self._compute_regulator_background(matrix.gene_count)

        # A regulator that can prune an edge has more MI with the target, so ranking by MI finds it.
        ranks_by_mi = self.config.compares_candidates or method == "mi"
        criterion: _Criterion = "mi" if ranks_by_mi else "clr" if method == "clr" else "excess"
        top = self._find_candidates("pairs", regulators, targets, criterion, self.config.max_regulators)
        score, candidates = top.mi, Background(*(values[top.candidates] for values in regulators))
        if method == "context":
            score = scores.compute_context_scores(
                top.mi - candidates.centre, top.total, top.squares, regulator_counts, matrix.sample_count
            )
        elif method == "clr":
            score = scores.compute_clr_scores(top.mi, Background(*np.expand_dims(targets, -1)), candidates)
        return top.candidates, np.where(np.isfinite(top.rank_score), top.mi, -np.inf), score

    def _find_candidates(
        self, stage: str, regulators: Background, targets: Background, criterion: _Criterion, count: int
    ) -> TopKCandidates:
        count = min(count, self.matrix.source_count)
        job = _CandidateJob(self.matrix, self.tiles, regulators, targets, criterion, count)
        parts = self.runner.map(f"{self.name}-{stage}", job, len(self.tiles))
        return _merge_candidates(parts, self.matrix.gene_count, count)

    def _compute_regulator_background(self, panel_size: int) -> Background:
        panel = np.arange(panel_size) * self.matrix.gene_count // panel_size
        parts = make_slices(self.matrix.source_count, _REGULATOR_BATCH_SIZE)
        job = _BackgroundJob(self.matrix, self.config.base_method, panel, parts)
        results = self.runner.map(f"{self.name}-background", job, len(parts))
        return Background(**concatenate_columns(list(results)))


@dataclass(frozen=True)
class _CandidateJob:
    """Returns the fields of :class:`TopKCandidates` for one tile, and each row's gene in ``targets``."""

    matrix: SplineMatrix
    tiles: list[Tile]
    regulator_background: Background
    target_background: Background
    criterion: _Criterion
    count: int

    def __call__(self, index: int) -> Columns:
        row_ranges, columns = self.tiles[index]
        parts = []
        for rows in row_ranges:
            mi = self.matrix.compute_mi(_list_genes(rows), _list_genes(columns), upper_only=True)
            block = jnp.asarray(pad_to(pad_to(mi, rows.size), columns.size, axis=1))
            parts.append(self._reduce_block(block, targets=columns, regulators=rows, rows_are_targets=False))
            if columns.start < self.matrix.source_count:
                parts.append(
                    self._reduce_block(block, targets=rows, regulators=columns, rows_are_targets=True)
                )
        return concatenate_columns(parts)

    def _reduce_block(
        self, block: jax.Array, *, targets: IndexRange, regulators: IndexRange, rows_are_targets: bool
    ) -> Columns:
        sources, genes = regulators.get_positions(-1), _list_genes(targets)
        sources[sources >= self.matrix.source_count] = -1
        options = {"criterion": self.criterion, "count": min(self.count, regulators.size)}
        top = compile_kernel(_find_block_candidates, rows_are_targets=rows_are_targets, **options)(
            block,
            targets.get_positions(-1),
            sources,
            Background(*(values[targets.get_genes()] for values in self.target_background)),
            Background(*(values.take(sources, mode="clip") for values in self.regulator_background)),
        )
        part = {name: np.asarray(array)[: len(genes)] for name, array in top._asdict().items()}
        for name, padding in (("candidates", 0), ("rank_score", -np.inf), ("mi", 0)):
            part[name] = pad_to(part[name], self.count, axis=1, value=padding)
        return {**part, "targets": genes}


def _list_genes(indices: IndexRange) -> np.ndarray:
    return np.arange(indices.start, indices.stop)


def _find_block_candidates(
    block: Float[Array, "height width"],
    targets: Int[Array, " targets"],
    regulators: Int[Array, " regulators"],
    target_background: Background,
    regulator_background: Background,
    *,
    rows_are_targets: bool,
    criterion: _Criterion,
    count: int,
) -> TopKCandidates:
    """Reduce the pairs whose row gene precedes their column gene. A regulator of -1 is padding."""
    mi, sources = block if rows_are_targets else block.T, regulators[None]
    mask = (targets[:, None] < sources if rows_are_targets else targets[:, None] > sources) & (sources >= 0)
    regulator = Background(*(values[None] for values in regulator_background))
    excess = jnp.where(mask, mi - regulator.centre, 0)
    if criterion == "clr":
        target = Background(*(values[:, None] for values in target_background))
        rank_score = scores.compute_clr_scores(mi, target, regulator)
    else:
        rank_score = excess if criterion == "excess" else mi
    rank_score, best = jax.lax.top_k(jnp.where(mask, rank_score, -jnp.inf), count)
    excess = excess.astype(jnp.float64)
    candidates, best_mi = jnp.maximum(regulators[best], 0), jnp.take_along_axis(mi, best, 1)
    return TopKCandidates(candidates, rank_score, best_mi, excess.sum(1), jnp.square(excess).sum(1))


def _merge_candidates(parts: Iterable[Columns], gene_count: int, count: int) -> TopKCandidates:
    """Merge the results of the tiles. Of tied candidates, the one from the earlier tile is kept."""
    candidates, mi = np.zeros((gene_count, count), np.int32), np.zeros((gene_count, count), np.float32)
    merged = TopKCandidates(candidates, np.full_like(mi, -np.inf), mi, *np.zeros((2, gene_count)))
    for part in parts:
        # A tile lists a range of targets once for each block that contains it.
        boundaries = 1 + np.flatnonzero(np.diff(part["targets"]) != 1)
        for rows in np.split(np.arange(len(part["targets"])), boundaries):
            targets = part["targets"][rows]
            new = TopKCandidates(*(part[name][rows] for name in TopKCandidates._fields))
            merged.total[targets] += new.total
            merged.squares[targets] += new.squares
            rank_scores = np.hstack([merged.rank_score[targets], new.rank_score])
            best = np.argsort(-rank_scores, axis=1, kind="stable")[:, :count]
            for old_values, new_values in zip(merged[:3], new[:3], strict=True):
                old_values[targets] = np.take_along_axis(
                    np.hstack([old_values[targets], new_values]), best, 1
                )
    return merged


@dataclass(frozen=True)
class _BackgroundJob:
    """Returns the :class:`Background` of a batch of regulators, from their MI with the ``panel`` genes."""

    matrix: SplineMatrix
    method: Method
    panel: np.ndarray
    parts: list[slice]

    def __call__(self, index: int) -> Columns:
        genes = np.arange(self.matrix.source_count)[self.parts[index]]
        mi, mask = self.matrix.compute_mi(genes, self.panel), genes[:, None] != self.panel
        if self.method == "context":
            return scores.compute_medians(mi, mask)._asdict()
        total, squares = (values.sum(1, where=mask, dtype=float) for values in (mi, np.square(mi)))
        return scores.compute_moments(total, squares, mask.sum(1))._asdict()


@dataclass(frozen=True)
class _ComparisonJob:
    """Returns what depends on the MI among each target's candidates: MRNET's ``score``, and ``indirect``."""

    matrix: SplineMatrix
    config: NetworkConfig
    candidates: np.ndarray
    mi: np.ndarray
    parts: list[slice]

    def __call__(self, index: int) -> Columns:
        relevance, candidates = self.mi[self.parts[index]], self.candidates[self.parts[index]]
        if self.matrix.source_count > _MAX_CACHED_REGULATORS:
            redundancy = self.matrix.compute_group_mi(candidates)
        else:
            redundancy = self._regulator_mi[candidates[:, :, None], candidates[:, None, :]]
        result = {}
        if self.config.method == "mrnet":
            result["score"] = scores.compute_mrnet_scores(relevance, redundancy)
        if self.config.prune:
            result["indirect"] = scores.find_indirect_edges(relevance, redundancy, self.config.tolerance)
        return result

    @functools.cached_property
    def _regulator_mi(self) -> np.ndarray:
        regulators = np.arange(self.matrix.source_count)
        return self.matrix.compute_mi(regulators, regulators)
