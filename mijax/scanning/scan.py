"""Test every pair of genes, and return the edges or stream them to a file."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NotRequired

import numpy as np
import pandas as pd

from mijax.core.errors import InputError
from mijax.core.execution import get_result_memory_limit
from mijax.engine.checkpoint import open_format_1
from mijax.engine.operands import Columns
from mijax.engine.runner import Runner, RunOptions, Scheduler
from mijax.engine.scorer import score_in_parallel
from mijax.engine.screening import MIN_PILOT_SIZE
from mijax.engine.search import EdgeStream, sample_log10_pvalues, search_edges
from mijax.engine.selection import Correction, FdrScope, Selection
from mijax.estimators.definitions import Estimator
from mijax.io.base import PathLike
from mijax.io.matrix import as_matrix
from mijax.pair_tests.base import PairTest
from mijax.pair_tests.registry import TestName
from mijax.scanning import migration
from mijax.scanning.groups import SampleData, align_sample_data, load_second_matrix, split_samples
from mijax.scanning.inputs import InputSummary, NoPairsError, ScanInputs, prepare_scan_inputs
from mijax.scanning.results import (
    Destination,
    EdgeLabels,
    check_memory_limit,
)

__all__ = ["ScanResult", "scan"]

# The bytes of unsorted edges that are kept in memory when the result goes to a file.
_STREAMING_MEMORY_LIMIT = 1 << 27
_MAX_SELF_PAIRS = 256
_MAX_GROUPS = 1000

logger = logging.getLogger(__name__)


class ScanSummary(InputSummary):
    """The inputs, the selection and the counts of a scan."""

    fdr: float
    correction: Correction
    fdr_within: FdrScope
    min_mi: float | None
    top: int | None
    top_per_gene: int | None
    significant: int
    significant_is_estimate: bool
    edges: int
    tiles_resumed: int
    by: NotRequired[str]
    groupby: NotRequired[str]
    groups: NotRequired[dict[Hashable, int]]
    group_summaries: NotRequired[dict[Hashable, "ScanSummary"]]


class ScanResult(NamedTuple):
    """What :func:`scan` found.

    Attributes
    ----------
    edges
        ``source target mi standard_error pvalue log10_pvalue qvalue spearman n pattern``, by falling ``mi``
        (nats), and ``group`` with ``groupby``. With ``output``
        it is None, or the first ``preview`` rows.
    summary
        The settings, what was adjusted or excluded, and the counts ``pairs_tested``, ``significant``
        and ``edges``.
    sampled_log10_pvalues
        Those of up to 5,000 random pairs, significant or not, for diagnostic plots.
    """

    edges: pd.DataFrame
    summary: ScanSummary
    sampled_log10_pvalues: np.ndarray


def scan(
    data: Any,
    *,
    test: TestName | PairTest = "adaptive",
    bins: int | None = None,
    estimator: str | Estimator = "zhang",
    fdr: float = 0.05,
    regulators: Any = None,
    covariates: Any = None,
    depth: Any = "auto",
    hidden_factors: int = 0,
    top_variable: int | None = None,
    groupby: Any = None,
    against: Any = None,
    layer: str | None = None,
    correction: Correction = "bh",
    fdr_within: FdrScope = "all",
    min_mi: float | None = None,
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
    """Test each pair of genes once for association, and report the significant pairs.

    Parameters
    ----------
    data
        Samples × genes: an array, sparse matrix, DataFrame or AnnData; or a file's path. NaN is missing.
    test
        ``"adaptive"`` combines tests of a monotone, a quadratic and any other relation. ``"g"`` is the
        calibrated G test alone, and ``"monotone"`` the test of rank correlation. Or pass a :class:`PairTest`.
    bins
        Equal-frequency bins per gene, from 2 to 64; by default :func:`default_bins`.
    estimator
        The estimator of the ``mi`` column; see :func:`entropy`. The p-values do not depend on it.
    fdr
        Keep pairs whose Benjamini-Hochberg q-value, over all tested pairs, is at most this; 1 keeps all.
    regulators
        Test only the pairs that hold one of these genes, which becomes the source: names (column
        numbers for an array), a Boolean mask, or a file of names.
    covariates
        What to condition on: a DataFrame or Series indexed by sample, an array, or columns of ``obs``.
    depth
        How to adjust for sequencing depth: ``"auto"``, ``"none"``, ``"library_size"``,
        ``"genes_detected"``, a column of ``obs``, or one value per sample.
    hidden_factors
        Also condition on this many leading factors of the genes.
    top_variable
        Test only this many of the most variable genes, and any regulators. Depth is measured on all.
    groupby
        Scan each group of samples by itself, with its own q-values. It is given like one covariate.
        A group that has no pair to test is skipped, with a note.
    against
        A second matrix, such as genotypes or phenotypes, with samples matched by name; or columns of ``obs``.
        Each gene of ``data`` is then tested against each of its variables, which may be categorical.
    layer
        The AnnData layer to read.
    correction
        ``"bh"``, or ``"bonferroni"`` to keep only pairs with ``pvalue <= fdr / pairs_tested``.
    fdr_within
        ``"target"`` corrects each target's pairs as a family of their own, such as one trait's.
    min_mi, top_per_gene, top
        Of the significant pairs keep, in this order: those with at least this MI, those among the
        strongest few of either gene, and the strongest few of all. If many pairs pass, the others are
        only sampled: a q-value may then be up to 10% too high, which omits an edge if it is just under
        ``fdr``, and ``summary["significant"]`` is an estimate.
    output, preview
        Stream the edges to this TSV, CSV or Parquet file, and return only the first ``preview`` of them.
    key_added
        Store the MI in the AnnData's ``varp`` and the edges and summary in its ``uns``, under this key.
        With ``groupby``, ``varp`` gets ``<key>_<group>``.
    checkpoint
        A directory in which finished tiles are saved, and from which the same call resumes.
    workers, scheduler
        Start this many local Dask workers, or use a Dask ``Client``, cluster or scheduler address.
    tile_size
        The number of genes along each axis of a block of pairs; by default it suits the data and the device.
    progress
        Show a progress bar; by default only in a terminal or notebook.

    Returns
    -------
    ScanResult
        The edges, a summary and a sample of all p-values.

    Raises
    ------
    InputError
        For bad input, or if the edges would not fit in memory and there is no ``output``.

    Examples
    --------
    >>> data = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["a", "b", "c"])
    >>> data["d"] = data["b"] ** 2
    >>> scan(data, fdr=0.001).edges[["source", "target"]].to_numpy().tolist()
    [['b', 'd']]
    """
    selection = Selection(fdr, correction, min_mi, top, top_per_gene, fdr_within)
    options = RunOptions(checkpoint, workers, scheduler, tile_size, progress)
    destination = Destination(data, layer, output, preview, key_added, progress)
    uses_format_1_test = test == "adaptive" and open_format_1(checkpoint) is not None
    prepare_inputs = functools.partial(
        prepare_scan_inputs,
        test="g" if uses_format_1_test else test,
        bins=bins,
        estimator=estimator,
        regulators=regulators,
        hidden_factors=hidden_factors,
        top_variable=top_variable,
    )
    matrix = as_matrix(data, layer=layer)
    samples = align_sample_data(matrix, load_second_matrix(against, matrix), covariates, depth)
    is_directed = regulators is not None or against is not None or fdr_within == "target"
    if groupby is not None:
        result = _scan_groups(prepare_inputs, samples, groupby, selection, options, destination, is_directed)
    else:
        inputs = prepare_inputs(**samples._asdict())
        if uses_format_1_test:
            add_note(inputs.summary, migration.TEST_NOTE)
        result = run_scan(inputs, selection, options, destination, is_directed)
    destination.store(result.edges, result.summary, matrix.variables if against is None else None, "mi")
    return result


def run_scan(
    inputs: ScanInputs,
    selection: Selection,
    options: RunOptions,
    destination: Destination,
    is_directed: bool,
    **settings: object,
) -> ScanResult:
    """Test every pair and deliver the edges. ``settings`` further identify a checkpoint."""
    with _stream_edges(inputs, selection, options, destination, **settings) as (parts, summary):
        edges = destination.deliver(parts, make_edge_labels(inputs, is_directed), summary["edges"])
    return ScanResult(edges, summary, sample_log10_pvalues(inputs.problem))


def _scan_groups(
    prepare_inputs: Callable[..., ScanInputs],
    samples: SampleData,
    groupby: Any,
    selection: Selection,
    options: RunOptions,
    destination: Destination,
    is_directed: bool,
) -> ScanResult:
    """Scan each group by itself, one at a time, and deliver the edges in the order of the groups."""
    name, indices, notes = split_samples(groupby, samples.data, "groupby", _MAX_GROUPS)
    summaries: dict[Hashable, ScanSummary] = {}
    pvalue_samples, labels, skip_reasons = [], [], []

    def iterate_parts() -> Generator[Columns]:
        for code, (label, rows) in enumerate(indices.items()):
            logger.info("Group %s: %s samples.", label, f"{len(rows):,}")
            try:
                inputs = prepare_inputs(**samples.take_samples(rows)._asdict())
            except NoPairsError as error:
                skip_reasons.append(f"In the group {label!r}: {error}")
                if len(skip_reasons) == len(indices):
                    raise InputError(f"No group has a pair to test. {skip_reasons[0]}") from error
                notes.append(f"Skipped the group {label!r}. {error}")
                logger.info("%s", notes[-1])
                continue
            except InputError as error:
                raise InputError(f"In the group {label!r}: {error}") from error
            labels.append(make_edge_labels(inputs, is_directed))
            directory = options.checkpoint and Path(options.checkpoint, f"group-{code:04d}")
            with _stream_edges(
                inputs, selection, replace(options, checkpoint=directory), destination
            ) as stream:
                parts, summaries[label] = stream
                yield from (part | {"group": np.full(len(part["source"]), code, np.int16)} for part in parts)
            pvalue_samples.append(sample_log10_pvalues(inputs.problem)[: MIN_PILOT_SIZE // len(indices)])

    with closing(iterate_parts()) as parts:
        first = next(parts)  # Which also prepares the labels.
        group_labels = labels[0]._replace(categories={**labels[0].categories, "group": indices})
        edges = destination.deliver(itertools.chain([first], parts), group_labels, None)
    summary = next(iter(summaries.values())).copy()
    for key in ("samples", "pairs_tested", "significant", "edges", "tiles_resumed"):
        summary[key] = sum(each[key] for each in summaries.values())
    summary["significant_is_estimate"] = any(each["significant_is_estimate"] for each in summaries.values())
    summary["notes"] = notes + [
        f"{label}: {note}" for label, each in summaries.items() for note in each["notes"]
    ]
    sizes = {label: each["samples"] for label, each in summaries.items()}
    summary.update({"groupby": name, "groups": sizes, "group_summaries": summaries})
    return ScanResult(edges, summary, np.concatenate(pvalue_samples))


def make_edge_labels(inputs: ScanInputs, is_directed: bool) -> EdgeLabels:
    """Return what the codes in these inputs' edge columns stand for."""
    matrix = inputs.matrix
    return EdgeLabels(matrix.variables, inputs.problem.scorer.categories, is_directed, matrix.original_names)


@contextmanager
def _stream_edges(
    inputs: ScanInputs,
    selection: Selection,
    options: RunOptions,
    destination: Destination,
    **settings: object,
) -> Iterator[tuple[Iterator[Columns], ScanSummary]]:
    """Test every pair, then yield the parts of the selected edges, strongest first, and the summary."""
    is_streamed = destination.output is not None
    if not is_streamed and selection == Selection(fdr=1):
        check_memory_limit(inputs.problem.pairs.count)
    settings |= {"kind": "scan", "fdr": float(selection.fdr), "tile_size": options.tile_size}
    if selection.fdr_within == "target":
        settings["correction_within_target"] = selection.correction
    runner = Runner(options, lambda: inputs.compute_fingerprint(**settings))
    old_checkpoint = open_format_1(options.checkpoint)
    saved = None
    if old_checkpoint:
        saved = migration.load_format_1_candidates(old_checkpoint, inputs, selection.fdr, options.tile_size)
    memory_limit = _STREAMING_MEMORY_LIMIT if is_streamed else get_result_memory_limit() // 4
    with search_edges(inputs.problem, selection, runner, memory_limit=memory_limit, saved=saved) as stream:
        if old_checkpoint and not stream.uses_saved_candidates:
            add_note(inputs.summary, migration.UNUSABLE_NOTE)
        if not stream.significant_count and "mi" in inputs.problem.scorer.column_names:
            _check_attainable_pvalue(inputs, selection)
        summary = ScanSummary(
            **inputs.summary,
            **vars(selection),  # type: ignore[typeddict-item]
            significant=stream.significant_count,
            significant_is_estimate=stream.is_count_estimated,
            edges=stream.edge_count,
            tiles_resumed=stream.resumed_tile_count,
        )
        _log_outcome(stream, selection)
        yield stream.parts, summary


def add_note(summary: InputSummary, note: str) -> None:
    """Record and log something that the user should know about this run."""
    summary["notes"].append(note)
    logger.info("%s", note)


def _check_attainable_pvalue(inputs: ScanInputs, selection: Selection) -> None:
    """Add a note if even a gene paired with itself would not be significant."""
    pairs = inputs.problem.pairs
    genes = np.linspace(0, pairs.gene_count - 1, min(pairs.gene_count, _MAX_SELF_PAIRS)).astype(int)
    min_pvalue = math.exp(score_in_parallel(inputs.problem.scorer, genes, genes)["log_pvalue"].min())
    test_count = pairs.source_count if selection.fdr_within == "target" else pairs.count
    if min_pvalue * test_count > selection.fdr:
        add_note(
            inputs.summary,
            f"With {inputs.summary['samples']:,} samples and {test_count:,} tests, "
            f"no p-value can pass on its own: the smallest possible is about {min_pvalue:.2g}, "
            f"and a single pair needs {selection.fdr / test_count:.2g}. Add samples, or test fewer pairs.",
        )


def _log_outcome(stream: EdgeStream, selection: Selection) -> None:
    if stream.resumed_tile_count:
        logger.info("Took %s finished tiles from the checkpoint.", f"{stream.resumed_tile_count:,}")
    rule = (
        "Bonferroni's correction at" if selection.correction == "bonferroni" else "a false discovery rate of"
    )
    about = "about " if stream.is_count_estimated else ""
    logger.info("Pairs that pass %s %g: %s%s.", rule, selection.fdr, about, f"{stream.significant_count:,}")
    if cut_count := stream.significant_count - stream.edge_count:
        limits = {name: getattr(selection, name) for name in ("min_mi", "top_per_gene", "top")}
        options = " and ".join(f"{name}={value}" for name, value in limits.items() if value is not None)
        logger.info("Of those, %s%s are excluded by %s.", about, f"{cut_count:,}", options)
