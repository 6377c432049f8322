"""Greedy selection of variables by joint mutual information, mRMR or conditional MI maximisation."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Literal, NamedTuple, get_args

import jax
import numpy as np
import pandas as pd
from jax.typing import ArrayLike
from scipy import sparse

from mijax.continuous.ranking import (
    Predictors,
    detect_classes,
    get_column_names,
    iterate_columns,
    split_response,
)
from mijax.core.arrays import AnyArray, get_array_namespace, pad_to, round_up, round_up_to_bucket, take
from mijax.core.errors import InputError, check_choice, check_integer
from mijax.core.execution import count_usable_cores, jit_kernel, map_chunks, map_threaded
from mijax.engine.counting import PairCounter, count_tables
from mijax.estimators.definitions import AdditiveEstimatorName, Estimator, resolve_estimator
from mijax.nulls.monte_carlo import compute_tie_threshold
from mijax.preprocessing.binned import MAX_BINS, BinnedMatrix, bin_genes
from mijax.tables import default_bins

__all__ = ["select_variables", "selection_scores"]

SelectionMethod = Literal["jmi", "mrmr", "cmim"]

_MAX_CLASSES = 1024
_WORD_BATCH_SIZE = 1 << 16
_PACK_BATCH_SIZE = 1 << 19
_CAST_BATCH_SIZE = 1 << 18
# Below this many 64-bit operations, NumPy finishes before the kernel would have compiled.
_MIN_JIT_OPERATIONS = 5 * 10**7
_FIRST_CANDIDATE_BATCH_SIZE = 4
# Beyond this many terms per variable, a compiled pass over all variables is faster than NumPy on a batch.
_MAX_LAZY_TERM_SHARE = 1 / 8


class _Selection(NamedTuple):
    """Selected indices and their scores in order; each variable's MI and its criterion at the last step.

    After lazy evaluation, ``last_criterion`` is only an upper bound.
    """

    names: list[Hashable]
    indices: list[int]
    scores: list[float]
    mi: np.ndarray
    last_criterion: np.ndarray


def select_variables(
    data: Predictors,
    response: Hashable | ArrayLike,
    *,
    count: int,
    method: SelectionMethod = "jmi",
    bins: int | None = None,
    estimator: AdditiveEstimatorName | Estimator = "plugin",
) -> pd.DataFrame:
    """Select variables one at a time, by their information about a response given those already selected.

    The first variable maximises ``I(X; Y)``. With ``S`` ranging over the selected variables, each later one
    maximises the criterion of ``method``. The leftmost column wins a tie.

    Parameters
    ----------
    data
        As in :func:`rank_variables`; it may be sparse. A column of labels may have up to 64 categories. A
        missing value is one more category, so that all variables are compared on the same rows.
    response
        A column name, or one value per row. Rows where it is missing are excluded. Integers with at most
        ``sqrt(n)`` distinct values are classes; other numbers are binned.
    count
        The number of variables to select.
    method
        ``"jmi"`` maximises ``sum(I(X, S; Y))``, which also detects pairwise interactions. ``"mrmr"``
        maximises ``I(X; Y) - mean(I(X; S))``. ``"cmim"`` maximises ``min(I(X; Y), min(I(X; Y | S)))``.
    bins
        The number of equal-frequency bins for measurements, up to 64; by default :func:`default_bins`.
    estimator
        The entropy estimator for the tables.

    Returns
    -------
    DataFrame
        One row per selected ``variable``, in order of selection, with its ``score`` under the criterion and
        its own ``mi`` with the response, in nats.

    References
    ----------
    Kursa, M. B. praznik: Tools for information-based feature selection and scoring. R package, version 11.

    Examples
    --------
    >>> a, b, c = np.random.default_rng(0).integers(2, size=(3, 200))
    >>> data = pd.DataFrame({"a": a, "copy": a, "b": b, "c": c})
    >>> select_variables(data, 2 * a + b * a, count=2)["variable"].tolist()
    ['a', 'b']
    """
    selection = _select_greedily(data, response, count, method, bins, estimator, is_lazy=True)
    names = [selection.names[index] for index in selection.indices]
    return pd.DataFrame({"variable": names, "score": selection.scores, "mi": selection.mi[selection.indices]})


def selection_scores(
    X: Predictors,
    y: ArrayLike,
    *,
    count: int,
    method: SelectionMethod = "jmi",
    bins: int | None = None,
    estimator: AdditiveEstimatorName | Estimator = "plugin",
) -> np.ndarray:
    """Score features by their order in :func:`select_variables`, for scikit-learn's ``SelectKBest``.

    Parameters
    ----------
    X, y
        ``data`` and ``response`` of :func:`select_variables`.
    count
        The number of greedy steps. ``SelectKBest`` then gives the exact selection for any ``k`` up to it.
    method, bins, estimator
        As in :func:`select_variables`.

    Returns
    -------
    ndarray
        One distinct integer per column, highest for the first selected. The columns that were not selected
        follow in order of their criterion at the last step.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(300, 4))
    >>> selection_scores(X, 2 * X[:, 3] + X[:, 1], count=2)[[3, 1]].tolist()
    [4, 3]
    """
    selection = _select_greedily(X, y, count, method, bins, estimator, is_lazy=False)
    ascending = np.argsort(selection.last_criterion, kind="stable")
    order = np.concatenate([ascending[~np.isin(ascending, selection.indices)], selection.indices[::-1]])
    return np.argsort(order) + 1


def _select_greedily(
    data: Predictors,
    response: Hashable | ArrayLike,
    count: int,
    method: SelectionMethod,
    bins: int | None,
    estimator: AdditiveEstimatorName | Estimator,
    *,
    is_lazy: bool,
) -> _Selection:
    check_choice("method", method, get_args(SelectionMethod))
    table_estimator = resolve_estimator(estimator)
    predictors, target = split_response(data, response)
    check_integer("count", count, 1, predictors.shape[1])
    is_present = ~np.isnan(target.values)
    if (n := int(is_present.sum())) < 2:
        raise InputError(f"response has {n} non-missing values, but at least 2 are needed.")
    if n < len(is_present):
        predictors, target = predictors[is_present], target.select_rows(is_present)
    bins = default_bins(n) if bins is None else bins
    check_integer("bins", bins, 2, MAX_BINS)
    target = detect_classes(target)
    classes = (
        target.values
        if target.is_discrete
        else bin_genes(target.values[:, None], bins).get_codes(slice(1))[0]
    )
    if (class_count := len(np.unique(classes))) > _MAX_CLASSES:
        raise InputError(
            f"response has {class_count:,} classes; the limit is {_MAX_CLASSES:,}. Merge rare ones."
        )
    scorer = _CandidateScorer(_bin_predictors(predictors, bins), classes, table_estimator, count)

    mi = criterion = scorer.compute_relevance(shares_joint_kernel=method == "jmi")
    cmim = _LazyCmim(scorer, mi)
    indices: list[int] = []
    total, scores = np.zeros_like(mi), []
    for step in range(count):
        if step and method == "mrmr":
            total += scorer.compute_redundancy(indices[-1])
            criterion = mi - total / step
        elif step and method == "jmi":
            criterion = total = total + scorer.compute_joint_mi(indices[-1])
        elif step:
            criterion = cmim.update_leaders(indices) if is_lazy else cmim.update_all(indices)
        candidates = criterion.copy()
        candidates[indices] = -np.inf
        indices.append(int(np.argmax(candidates >= compute_tie_threshold(candidates.max()))))
        scores.append(float(criterion[indices[-1]]))
    return _Selection(get_column_names(predictors), indices, scores, mi, criterion)


def _bin_predictors(predictors: pd.DataFrame | sparse.csc_array, bins: int) -> BinnedMatrix:
    dtypes = set(predictors.dtypes) if isinstance(predictors, pd.DataFrame) else {predictors.dtype}
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        columns = list(iterate_columns(predictors))
        for name, column in zip(get_column_names(predictors), columns, strict=True):
            if column.is_discrete and (column.values >= MAX_BINS).any():
                raise InputError(
                    f"Column {name!r} has more than {MAX_BINS} categories. Drop it, or merge rare categories."
                )
        is_discrete = np.array([column.is_discrete for column in columns])
        return bin_genes(np.stack([column.values for column in columns]).T, bins, is_discrete)
    if not isinstance(predictors, pd.DataFrame):
        matrix = predictors.astype(float)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return bin_genes(matrix, bins)
    values = predictors.to_numpy(np.result_type(np.uint8, *dtypes))
    if values.dtype.kind in "iu":
        # Values that are bin indices already need no sorting. As unsigned, a negative value exceeds `bins`.
        unsigned, codes = (
            values.T.view(values.dtype.str.replace("i", "u")),
            np.empty(values.T.shape, np.uint8),
        )

        def copy_codes(batch: slice) -> int:
            codes[batch] = unsigned[batch]
            return int(unsigned[batch].max())

        maximum = max(map_chunks(copy_codes, len(codes), max(_CAST_BATCH_SIZE // len(values), 1)))
        if maximum < bins:
            return BinnedMatrix(codes, np.zeros(len(codes), np.uint8), maximum + 1)
    return bin_genes(values, bins)


class _LazyCmim:
    """The CMIM criterion of each variable, over the first ``term_counts`` selected variables.

    Further terms can only lower it, so a variable needs them only while it could still win.
    """

    def __init__(self, scorer: "_CandidateScorer", mi: np.ndarray) -> None:
        self._scorer, self._mi, self._criterion = scorer, mi, mi.copy()
        self._term_counts, self._pass_count = np.zeros(len(mi), int), 0

    def update_all(self, selected: list[int]) -> np.ndarray:
        """Return the exact criterion of every variable."""
        for index in selected[self._pass_count :]:
            terms = self._scorer.compute_joint_mi(index) - self._mi[index]
            np.minimum(self._criterion, terms, out=self._criterion)
        self._pass_count = len(selected)
        np.maximum(self._term_counts, self._pass_count, out=self._term_counts)
        return self._criterion

    def update_leaders(self, selected: list[int]) -> np.ndarray:
        """Return upper bounds on the criterion that are exact for its maximum and for any tie with that."""
        criterion, term_counts, batch_size = self._criterion, self._term_counts, _FIRST_CANDIDATE_BATCH_SIZE
        contenders = np.delete(np.arange(len(criterion)), selected)
        while True:
            is_exact = term_counts[contenders] == len(selected)
            best = criterion[contenders[is_exact]].max(initial=-np.inf)
            may_win = criterion[contenders] >= compute_tie_threshold(best)
            batch, contenders = contenders[may_win & ~is_exact], contenders[may_win]
            if not len(batch):
                return criterion
            if len(batch) > batch_size:
                batch = batch[np.argpartition(criterion[batch], -batch_size)[-batch_size:]]
            rows, steps = np.nonzero(term_counts[batch, None] <= np.arange(len(selected)))
            if len(rows) > _MAX_LAZY_TERM_SHARE * len(criterion):
                self.update_all(selected[: self._pass_count + 1])
                continue
            candidates, conditions = batch[rows], np.take(selected, steps)
            terms = self._scorer.compute_paired_joint_mi(candidates, conditions) - self._mi[conditions]
            np.minimum.at(criterion, candidates, terms)
            term_counts[batch] = len(selected)
            batch_size *= 4


class _CandidateScorer:
    """Computes the information terms of all variables at once, from their bit planes.

    With ``F`` the sum of the estimator's ``phi`` over a table's cells, ``n * I(A; B)`` is
    ``F(A, B) - F(A) - F(B) + phi(n)``.
    """

    def __init__(
        self, binned: BinnedMatrix, classes: np.ndarray, estimator: Estimator, step_count: int
    ) -> None:
        self._n = binned.sample_count
        self._phi = pad_to(estimator.phi(np.arange(self._n + 1.0)), round_up_to_bucket(self._n + 1))
        self._planes = _pack_variables(binned)
        variable_count, bin_count, word_count = self._planes.shape
        packed = np.packbits(classes == np.unique(classes)[:, None], axis=1)
        self._class_planes = pad_to(packed, 8 * word_count, axis=1).view(np.uint64)

        words_per_variable = bin_count**2 * len(packed) * word_count
        uses_jit = words_per_variable * variable_count * step_count >= _MIN_JIT_OPERATIONS
        self._compute_sums = _sum_blocks_on_device if uses_jit else _sum_blocks
        block_size = min(round_up_to_bucket(_WORD_BATCH_SIZE // words_per_variable), variable_count)
        self._pair_batch_size = max(16 * _WORD_BATCH_SIZE // words_per_variable, 1)
        # Each thread gets the same number of blocks, so all share one compilation.
        thread_count = min(count_usable_cores(), variable_count // block_size)
        padded = pad_to(self._planes, round_up(variable_count, thread_count * block_size))
        parts = list(padded.reshape(thread_count, -1, block_size, bin_count, word_count))
        with jax.enable_x64(True):
            self._parts = jax.device_put(parts) if uses_jit else parts

        self._response_sum = self._phi[_count_bits(self._class_planes)].sum()

    def compute_relevance(self, *, shares_joint_kernel: bool) -> np.ndarray:
        """Return ``I(X; Y)`` for every variable ``X``. Sharing a kernel costs time but saves compilation."""
        constant = np.bitwise_or.reduce(self._class_planes, keepdims=True)
        planes = pad_to(constant, self._planes.shape[1]) if shares_joint_kernel else constant
        return self._compute_mi(*self._sum_phi(self._split_by_class(planes)))

    def compute_joint_mi(self, index: int) -> np.ndarray:
        """Return ``I(X, S; Y)`` for every variable ``X``, where ``S`` is the variable at ``index``."""
        return self._compute_mi(*self._sum_phi(self._split_by_class(self._planes[index])))

    def compute_paired_joint_mi(self, candidates: np.ndarray, conditions: np.ndarray) -> np.ndarray:
        """Return ``I(X, S; Y)`` for each pair of an index in ``candidates`` and one in ``conditions``."""

        def sum_batch(batch: slice) -> np.ndarray:
            masks = self._split_by_class(self._planes[conditions[batch]])
            return _sum_tables(self._planes[candidates[batch]], masks, self._phi)

        return self._compute_mi(*np.hstack(map_chunks(sum_batch, len(candidates), self._pair_batch_size)))

    def compute_redundancy(self, index: int) -> np.ndarray:
        """Return ``I(X; S)`` for every variable ``X``, where ``S`` is the variable at ``index``."""
        pair_sums = self._sum_phi(self._planes[index][:, None])[0]
        return (pair_sums - self._marginal_sums - self._marginal_sums[index] + self._phi[self._n]) / self._n

    @functools.cached_property
    def _marginal_sums(self) -> np.ndarray:
        return self._phi[_count_bits(self._planes)].sum(1)

    def _split_by_class(self, planes: np.ndarray) -> np.ndarray:
        return planes[..., None, :] & self._class_planes

    def _compute_mi(self, triple_sums: np.ndarray, pair_sums: np.ndarray) -> np.ndarray:
        return (triple_sums - pair_sums - self._response_sum + self._phi[self._n]) / self._n

    def _sum_phi(self, masks: np.ndarray) -> np.ndarray:
        def sum_part(blocks: AnyArray) -> np.ndarray:
            with jax.enable_x64(True):
                return np.asarray(self._compute_sums(blocks, masks, self._phi))

        sums = np.concatenate(list(map_threaded(sum_part, self._parts)))
        return sums.swapaxes(0, 1).reshape(2, -1)[:, : len(self._planes)]


def _pack_variables(binned: BinnedMatrix) -> np.ndarray:
    """Return uint64 ``(variables, bins, words)``, with one more bin if any value is missing."""
    has_missing = bool(binned.stored.max() == binned.bin_count)
    pack = PairCounter(dataclasses.replace(binned, bin_count=binned.bin_count + has_missing)).pack_bit_planes
    variables, batch_size = np.arange(binned.gene_count), max(_PACK_BATCH_SIZE // binned.sample_count, 1)
    return np.concatenate(map_chunks(lambda batch: pack(variables[batch]), len(variables), batch_size))


def _count_bits(planes: np.ndarray) -> np.ndarray:
    return np.bitwise_count(planes).sum(-1, dtype=np.int32)


def _sum_tables(planes: AnyArray, masks: AnyArray, phi: AnyArray) -> AnyArray:
    """Return ``(2, variables)``: ``F(X, S, Y)`` and ``F(X, S)``, for masks ``([variables,] S, Y, words)``."""
    bin_count, class_count, word_count = masks.shape[-3:]
    tables = count_tables(planes, masks.reshape(-1, bin_count * class_count, word_count))
    tables = tables.reshape(-1, class_count, len(planes))
    sums = [take(phi, tables).sum((0, 1)), take(phi, tables.sum(1, dtype=np.int32)).sum(0)]
    return get_array_namespace(planes).stack(sums)


def _sum_blocks(blocks: AnyArray, masks: AnyArray, phi: AnyArray) -> AnyArray:
    """Apply :func:`_sum_tables` to each block of variables."""
    sum_block = functools.partial(_sum_tables, masks=masks, phi=phi)
    if get_array_namespace(blocks) is np:
        return np.stack(list(map(sum_block, blocks)))
    return jax.lax.map(sum_block, blocks)


_sum_blocks_on_device = jit_kernel(_sum_blocks)
