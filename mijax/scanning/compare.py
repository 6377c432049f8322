"""Find the pairs of genes whose association differs between groups of samples."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mijax.core.errors import InputError, format_names
from mijax.engine.checkpoint import hash_arrays
from mijax.engine.runner import RunOptions, Scheduler
from mijax.engine.scorer import PairScorer
from mijax.engine.selection import Correction, Selection
from mijax.estimators.definitions import Estimator
from mijax.io.base import PathLike
from mijax.io.matrix import as_matrix
from mijax.pair_tests.base import PairData, PairTest
from mijax.pair_tests.difference import DifferenceScorer
from mijax.pair_tests.registry import PAIR_TESTS
from mijax.preprocessing.adjustment import PreprocessedMatrix, preprocess_matrix
from mijax.preprocessing.binned import bin_genes
from mijax.scanning.groups import align_sample_data, check_group_sizes, load_second_matrix, split_samples
from mijax.scanning.inputs import prepare_scan_inputs
from mijax.scanning.results import Destination
from mijax.scanning.scan import ScanResult, add_note, run_scan
from mijax.tables.binning import default_bins

__all__ = ["compare"]

MAX_GROUPS = 20


def compare(
    data: Any,
    *,
    by: Any,
    groups: Sequence[Hashable] | None = None,
    fdr: float = 0.05,
    bins: int | None = None,
    estimator: str | Estimator = "zhang",
    regulators: Any = None,
    covariates: Any = None,
    depth: Any = "auto",
    hidden_factors: int = 0,
    top_variable: int | None = None,
    against: Any = None,
    layer: str | None = None,
    correction: Correction = "bh",
    top: int | None = None,
    top_per_gene: int | None = None,
    output: PathLike | None = None,
    preview: int = 0,
    key_added: str | None = None,
    checkpoint: PathLike | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    tile_size: int | None = None,
    progress: bool | None = None,
) -> ScanResult:
    """Test whether each pair's association differs between groups, in its correlation or in its shape.

    Genes are ranked and adjusted within each group, so a difference in their means, variances or sequencing
    depth is not a difference in association.

    Parameters
    ----------
    data
        Samples × genes, in any form that :func:`scan` takes.
    by
        Each sample's group, given like one covariate: a column of ``obs``, a Series or an array.
    groups
        Two to 20 of its labels, each with at least 8 samples; by default all, sorted. The first is the
        reference for ``change``.
    fdr, correction, top, top_per_gene
        As for :func:`scan`. The strongest edges are those with the smallest p-values.
    bins, estimator
        As for :func:`scan`. They decide the MI columns, and the default bins suit the smallest group.
    regulators, covariates, depth, hidden_factors, top_variable, against, layer
        As for :func:`scan`.
    output, preview, key_added, checkpoint, workers, scheduler, tile_size, progress
        As for :func:`scan`. With ``key_added``, ``varp`` holds ``-log10_pvalue``.

    Returns
    -------
    ScanResult
        Its edges have ``source target pvalue log10_pvalue qvalue change``, then ``mi_<group>`` and
        ``spearman_<group>``, by rising p-value. ``change`` is ``"gain"``, ``"loss"`` or ``"flip"``, from the
        first group to the one that differs from it most. ``summary["groups"]`` has the groups' sizes.

    Raises
    ------
    InputError
        For bad input, an unknown column or label, or a group with too few samples.

    Examples
    --------
    >>> data = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["a", "b", "c"])
    >>> is_treated = np.arange(200) >= 100
    >>> data["b"] += 2 * data["a"] * is_treated
    >>> compare(data, by=is_treated, fdr=0.001).edges[["source", "target", "change"]].to_numpy().tolist()
    [['a', 'b', 'gain']]
    """
    selection = Selection(fdr, correction, top=top, top_per_gene=top_per_gene)
    options = RunOptions(checkpoint, workers, scheduler, tile_size, progress)
    destination = Destination(data, layer, output, preview, key_added, progress)
    matrix = as_matrix(data, layer=layer)
    samples = align_sample_data(matrix, load_second_matrix(against, matrix), covariates, depth)
    name, indices, notes = split_samples(by, samples.data, "by", MAX_GROUPS, groups)
    if len(indices) < 2:
        raise InputError(f"compare needs at least two groups, and by has only {format_names(indices)}.")

    codes = np.full(len(samples.data.samples), -1)
    for code, rows in enumerate(indices.values()):
        codes[rows] = code
    if codes.min() < 0:
        samples, codes = samples.take_samples(np.flatnonzero(codes >= 0)), codes[codes >= 0]
    # Depth and hidden factors are estimated once, given the groups, so that all are adjusted alike.
    table = pd.DataFrame(index=samples.data.samples) if samples.covariates is None else samples.covariates
    column = name
    while column in table:
        column += " (groups)"
    table = table.assign(**{column: pd.Categorical(codes)})
    bins = default_bins(min(map(len, indices.values()))) if bins is None else bins
    inputs = prepare_scan_inputs(
        **samples._replace(covariates=table)._asdict(),
        test=_DifferenceTest(list(map(str, indices)), codes, bins),
        bins=bins,
        estimator=estimator,
        regulators=regulators,
        hidden_factors=hidden_factors,
        top_variable=top_variable,
    )
    for note in notes:
        add_note(inputs.summary, note)
    sizes = dict(zip(indices, np.bincount(codes[inputs.preprocessed.sample_indices]).tolist(), strict=True))
    is_directed = regulators is not None or against is not None
    result = run_scan(inputs, selection, options, destination, is_directed, groups=hash_arrays("", codes))
    result.summary.update({"by": name, "groups": sizes})
    destination.store(
        result.edges, result.summary, matrix.variables if against is None else None, "log10_pvalue"
    )
    return result


@dataclasses.dataclass(frozen=True, eq=False)
class _DifferenceTest(PairTest):
    labels: list[str]
    codes: np.ndarray
    bin_count: int
    name: str = "difference"

    def build_scorer(self, data: PairData) -> PairScorer:
        whole = data.adjustment
        # The groups are a covariate, so there is no adjustment only if just the first sample's group remains.
        codes = self.codes[whole.sample_indices if whole else np.zeros(data.binned.sample_count, int)]
        indices = [np.flatnonzero(codes == code) for code in range(len(self.labels))]
        check_group_sizes(zip(self.labels, indices, strict=True), "by", " after the removal of duplicates")
        assert whole is not None
        if not data.is_ordered.all():
            raise InputError(
                "compare needs ordered values, and these variables have three or more unordered categories: "
                f"{format_names(whole.matrix.variables[data.genes[~data.is_ordered]])}. "
                "Remove them, or replace each by indicators of its categories."
            )
        groups, scorers = [], {}
        for label, rows in zip(self.labels, indices, strict=True):
            group = _preprocess_group(whole, rows, label, self.bin_count)
            binned = bin_genes(group.values, self.bin_count, group.matrix.categorical).take_genes(data.genes)
            adjustment = group if group.is_adjusted else None
            group_data = dataclasses.replace(
                data, values=group.matrix.values, binned=binned, adjustment=adjustment
            )
            groups.append(group)
            scorers[label] = PAIR_TESTS["monotone"].build_scorer(group_data)
        return DifferenceScorer(groups, data.genes, scorers, data.binned.is_complete, data.is_small)


def _preprocess_group(
    whole: PreprocessedMatrix, rows: np.ndarray, label: str, bin_count: int
) -> PreprocessedMatrix:
    """Fit the terms of the whole data set to one group's samples."""
    terms = whole.covariates
    matrix = dataclasses.replace(whole.matrix, values=whole.source_values).take_samples(rows)
    covariates = {"categories": pd.Categorical(terms.categories[rows])}
    covariates |= {
        f"term {index}": term[rows] for index, term in enumerate((*terms.measures, *terms.indicators))
    }
    try:
        group = preprocess_matrix(matrix, covariates=covariates, depth="none", bins=bin_count)
    except InputError as error:
        raise InputError(
            f"In the group {label!r}: {error} "
            "For paired samples, omit the covariate that identifies the pairs."
        ) from error
    return dataclasses.replace(group, closure=whole.compute_depth_closure(rows))
