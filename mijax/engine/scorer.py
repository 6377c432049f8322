"""What the engine needs from a test of gene pairs."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mijax.core.execution import count_usable_cores, map_chunks
from mijax.engine.operands import Columns, concatenate_columns

__all__ = ["BlockBounds", "PairScorer"]

_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 1 << 13, 1 << 17


class BlockBounds(NamedTuple):
    """Float32 upper bounds for a block of pairs, each of shape ``(rows, columns)`` and left on the device.

    A loose bound costs time, and a wrong one loses edges. Only entries with ``row < column`` are read.

    Attributes
    ----------
    neg_log_pvalue
        A bound on minus the natural logarithm of the p-value.
    strength
        A bound on the scorer's ``strength_column``, or None if there is none.
    """

    neg_log_pvalue: jax.Array
    strength: jax.Array | None = None


class PairScorer(abc.ABC):
    """A test that is bound to one data set. Genes are given by their position in the scan.

    Scorers are pickled to workers, and called from several threads with 64-bit JAX enabled. A pair's scores
    must not depend on the other pairs in the call. Only :meth:`score_pairs` has to be implemented.

    Attributes
    ----------
    column_names
        The edge columns that follow ``source`` and ``target``, in order. The engine supplies ``pvalue``,
        ``log10_pvalue`` and ``qvalue``, and the scorer the others.
    strength_column
        The column by which edges are ordered, and which ``top``, ``top_per_gene`` and ``min_mi`` read.
    categories
        The labels of each column that the scorer returns as integer codes.
    """

    column_names: tuple[str, ...] = ("mi", "pvalue", "log10_pvalue", "qvalue")
    strength_column: str = "mi"
    categories: dict[str, tuple[str, ...]] = {}  # noqa: RUF012

    @abc.abstractmethod
    def score_pairs(self, sources: np.ndarray, targets: np.ndarray) -> Columns:
        """Return ``log_pvalue`` (natural, 0 for a pair that cannot be tested) and the other columns."""

    def screen_block(self, rows: np.ndarray, columns: np.ndarray, needs_strength: bool) -> BlockBounds:
        """Bound the scores of every row gene with every column gene. By default no pair is excluded."""
        return BlockBounds(jnp.full((len(rows), len(columns)), jnp.inf, jnp.float32))

    def describe_pairs(self, sources: np.ndarray, targets: np.ndarray) -> Columns:
        """Return any columns that the test does not need, which are computed for reported edges only."""
        return {}


def score_in_parallel(scorer: PairScorer, sources: np.ndarray, targets: np.ndarray) -> Columns:
    """Score any number of pairs on all cores."""

    def score_batch(batch: slice) -> Columns:
        with jax.enable_x64(True):
            return scorer.score_pairs(sources[batch], targets[batch])

    thread_count = count_usable_cores() if jax.default_backend() == "cpu" else 1
    batch_size = min(max(-(-len(sources) // thread_count), _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
    return concatenate_columns(map_chunks(score_batch, len(sources), batch_size) or [score_batch(slice(0))])
