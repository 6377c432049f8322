"""Modules of associated genes: Leiden communities of a scan's strongest edges, with scores and hubs."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import sparse, special

from mijax.core.errors import InputError, check_integer
from mijax.core.execution import make_slices
from mijax.core.keys import Seed, as_seed
from mijax.io.matrix import as_matrix
from mijax.preprocessing.adjustment import PreprocessedMatrix, preprocess_matrix
from mijax.scanning.scan import ScanSummary, scan

__all__ = ["Modules", "find_modules"]

UNASSIGNED = -1
_HUB_COUNT = 10
_MIN_DEGREE = 2
_MIN_MEMBERSHIP = 0.3
_MAX_FALSE_MEMBER_SHARE = 0.01
_MERGE_CORRELATION = 0.8
_SMALL_GRAPH_SIZE = 100
_MAX_SCORE_GENES = 200
_LEIDEN_ITERATIONS = 2
_VALUE_BATCH_SIZE = 1 << 22
_SCAN_OPTIONS = (
    *("test", "bins", "estimator", "hidden_factors", "top_variable", "min_mi"),
    *("checkpoint", "workers", "scheduler", "tile_size", "progress"),
)

type _Labels = Int[np.ndarray, " genes"]


class ModulesSummary(ScanSummary):
    """The summary of the scan, with the settings and counts of the modules."""

    resolution: float
    min_size: int
    signed: bool
    seed: int
    modules: int
    assigned_genes: int


class Modules(NamedTuple):
    """The result of :func:`find_modules`.

    Attributes
    ----------
    labels
        Each gene's module, in the order of the data: 0 for the largest, and -1 for none.
    scores
        Samples × modules: each module's first principal component (its eigengene), with mean 0 and
        variance 1. Its sign makes it correlate positively with the mean of its genes.
    hubs
        The rows of ``genes`` for the 10 genes of each module with the highest ``connectivity``.
    genes
        ``gene module connectivity membership``, one row per gene. ``connectivity`` is the sum of the gene's
        edge weights inside its module, in nats. ``membership`` is its correlation with the module's score.
    edges
        The edges of the scan.
    summary
        The scan's summary, the settings, and the counts ``modules`` and ``assigned_genes``.
    """

    labels: pd.Series
    scores: pd.DataFrame
    hubs: pd.DataFrame
    genes: pd.DataFrame
    edges: pd.DataFrame
    summary: ModulesSummary


def find_modules(
    data: Any,
    *,
    top_per_gene: int = 30,
    fdr: float = 0.05,
    resolution: float = 1.0,
    min_size: int = 10,
    signed: bool = False,
    seed: Seed = 0,
    covariates: Any = None,
    depth: Any = "auto",
    layer: str | None = None,
    **scan_options: Any,
) -> Modules:
    """Group associated genes into modules, and score each module in each sample.

    The Leiden algorithm partitions the graph of each gene's strongest significant edges. Communities
    with similar scores are merged. Genes without significant evidence of membership stay unassigned.

    Parameters
    ----------
    data
        Samples × genes, in any form that :func:`scan` takes. NaN is missing.
    top_per_gene
        The number of edges that each gene contributes to the graph.
    fdr
        The false discovery rate of the edges. The core of a module is made of edges whose p-value is also
        at most ``fdr`` divided by the number of genes.
    resolution
        The resolution of the modularity. Higher values give more and smaller modules.
    min_size
        The minimum number of genes in a module.
    signed
        If true, only positively correlated genes share a module.
    seed
        An integer, JAX key or NumPy generator. The same integer or key gives the same modules.
    covariates, depth, layer
        As for :func:`scan`. Both the edges and the scores are adjusted.
    **scan_options
        These options of :func:`scan`: ``test``, ``bins``, ``estimator``, ``hidden_factors``,
        ``top_variable``, ``min_mi``, ``checkpoint``, ``workers``, ``scheduler``, ``tile_size``, ``progress``.

    Returns
    -------
    Modules

    Examples
    --------
    >>> generator = np.random.default_rng(0)
    >>> factors = generator.normal(size=(100, 2))
    >>> data = generator.normal(size=(100, 60))
    >>> data[:, :20] += 2 * factors[:, :1]
    >>> data[:, 20:32] += 2 * factors[:, 1:] * np.tile([1, -1], (1, 6))
    >>> find_modules(data).labels.value_counts().to_dict()
    {-1: 28, 0: 20, 1: 12}
    """
    _check_options(top_per_gene, resolution, min_size, scan_options)
    seed, matrix = as_seed(seed), as_matrix(data, layer=layer)
    result = scan(
        matrix, top_per_gene=top_per_gene, fdr=fdr, covariates=covariates, depth=depth, **scan_options
    )
    hidden_factors = scan_options.get("hidden_factors", 0)
    adjusted = preprocess_matrix(matrix, covariates=covariates, depth=depth, hidden_factors=hidden_factors)
    edges = result.edges[result.edges["spearman"] > 0] if signed else result.edges
    max_pvalue = fdr / (result.summary["genes"] - result.summary["genes_left_out"])
    graph = _build_graph(edges, matrix.variables)
    strict_graph = _build_graph(edges[edges["pvalue"] <= max_pvalue], matrix.variables)

    labels = _detect_communities(strict_graph, resolution, seed)
    min_degree = min(_MIN_DEGREE, min_size - 1, top_per_gene - 1)
    labels = _renumber_by_size(_prune_communities(strict_graph, labels, min_degree), min_degree + 1)
    scorer = _ModuleScorer(graph, adjusted)
    labels = _merge_similar_modules(labels, *scorer.compute_scores(labels), signed, resolution)
    labels = _renumber_by_size(_assign_remaining_genes(labels, scorer, signed), min_size)

    scores, assigned = scorer.compute_scores(labels)[0], np.flatnonzero(labels != UNASSIGNED)
    membership = np.full(len(labels), np.nan)
    membership[assigned] = scorer.correlate(assigned, labels[assigned], scores)[0]
    columns = {"module": labels, "connectivity": _sum_within_modules(graph, labels), "membership": membership}
    genes = pd.DataFrame({"gene": matrix.variables, **columns})
    hubs = genes.iloc[assigned].sort_values(["module", "connectivity"], ascending=[True, False])
    sample_scores = pd.DataFrame(scores, adjusted.sample_indices).reindex(range(len(matrix.samples)))
    summary = ModulesSummary(
        **result.summary,
        resolution=resolution,
        min_size=min_size,
        signed=signed,
        seed=seed,
        modules=scores.shape[1],
        assigned_genes=len(assigned),
    )
    return Modules(
        labels=pd.Series(labels, matrix.variables, name="module"),
        scores=sample_scores.set_axis(matrix.samples).rename_axis(columns="module"),
        hubs=hubs.groupby("module").head(_HUB_COUNT).reset_index(drop=True),
        genes=genes,
        edges=result.edges,
        summary=summary,
    )


def _check_options(top_per_gene: int, resolution: float, min_size: int, scan_options: dict[str, Any]) -> None:
    check_integer("top_per_gene", top_per_gene)
    check_integer("min_size", min_size, 2)
    if not isinstance(resolution, numbers.Real) or not 0 < resolution < math.inf:
        raise InputError(f"resolution must be a positive number, not {resolution!r}.")
    if unsupported := scan_options.keys() - _SCAN_OPTIONS:
        raise InputError(
            f"find_modules does not take {', '.join(sorted(unsupported))}. "
            f"The options that it passes to scan are: {', '.join(_SCAN_OPTIONS)}."
        )


def _build_graph(edges: pd.DataFrame, genes: pd.Index) -> sparse.csr_array:
    """Return the symmetric adjacency matrix, weighted by the larger of two estimates of each edge's MI.

    The estimate from the rank correlation is the more precise for monotone relations.
    """
    squared = np.minimum(edges["spearman"].fillna(0).to_numpy(float) ** 2, 0.99)
    weights = np.fmax(edges["mi"].to_numpy(float), -np.log1p(-squared) / 2)
    ends = tuple(genes.get_indexer(edges[end]) for end in ("source", "target"))
    graph = sparse.csr_array((weights, ends), shape=(len(genes), len(genes)))
    return graph + graph.T


def _detect_communities(graph: sparse.csr_array, resolution: float, seed: int) -> _Labels:
    """Partition the graph, then each small community, as modularity joins small ones in a large graph."""
    labels = _run_leiden(graph, resolution, seed)
    next_label = labels.max() + 1
    for label, genes in pd.Series(labels).groupby(labels).indices.items():
        if label != UNASSIGNED and len(genes) <= _SMALL_GRAPH_SIZE:
            parts = _run_leiden(graph[genes][:, genes], min(resolution, 1), seed)
            labels[genes] = np.where(parts == UNASSIGNED, UNASSIGNED, next_label + parts)
            next_label += parts.max() + 1
    return labels


def _run_leiden(graph: sparse.csr_array, resolution: float, seed: int) -> _Labels:
    from graspologic_native import leiden_csr

    labels = np.full(graph.shape[0], UNASSIGNED)
    nodes = np.flatnonzero(np.diff(graph.indptr))
    if len(nodes):
        graph = graph[nodes][:, nodes].sorted_indices()
        _, communities = leiden_csr(
            graph.indptr.astype(np.int64),
            graph.indices.astype(np.int32),
            graph.data,
            len(nodes),
            # At the full resolution, modularity splits a small homogeneous graph into many parts.
            resolution=float(resolution) / (2 if len(nodes) <= _SMALL_GRAPH_SIZE else 1),
            iterations=_LEIDEN_ITERATIONS,
            seed=seed % 2**64,
        )
        labels[nodes[list(communities)]] = list(communities.values())
    return labels


def _sum_within_modules(graph: sparse.csr_array, labels: _Labels) -> Float[np.ndarray, " genes"]:
    """Return each gene's total edge weight to the other genes of its module; 0 if it is unassigned."""
    edges = graph.tocoo()
    is_internal = (labels[edges.row] == labels[edges.col]) & (labels[edges.row] != UNASSIGNED)
    return np.bincount(edges.row, edges.data * is_internal, len(labels))


def _prune_communities(graph: sparse.csr_array, labels: _Labels, min_degree: int) -> _Labels:
    """Reduce each community to its k-core, which removes the genes that one false edge attaches."""
    adjacency = graph.sign()
    while (is_leaf := (_sum_within_modules(adjacency, labels) < min_degree) & (labels != UNASSIGNED)).any():
        labels = np.where(is_leaf, UNASSIGNED, labels)
    return labels


def _renumber_by_size(labels: _Labels, min_size: int) -> _Labels:
    """Number modules by decreasing size, then by first gene, and unassign those below ``min_size``."""
    modules, first_genes, inverse, sizes = np.unique_all(labels)
    order = np.lexsort((first_genes, -sizes))
    order = order[(modules[order] != UNASSIGNED) & (sizes[order] >= min_size)]
    numbers = np.full(len(modules), UNASSIGNED)
    numbers[order] = np.arange(len(order))
    return numbers[inverse]


class _ModuleScorer(NamedTuple):
    """Computes module scores and correlations with them, from a bounded number of columns at a time."""

    graph: sparse.csr_array
    data: PreprocessedMatrix

    def compute_scores(self, labels: _Labels) -> tuple[Float[np.ndarray, "samples modules"], np.ndarray]:
        """Return the first principal component of each module's most connected genes, and its reliability."""
        order = np.argsort(-_sum_within_modules(self.graph, labels), kind="stable")
        scores = np.empty((len(self.data.sample_indices), labels.max() + 1))
        reliabilities = np.empty(labels.max() + 1)
        for module, indices in pd.Series(order).groupby(labels[order]):
            if module != UNASSIGNED:
                genes = indices.to_numpy()[:_MAX_SCORE_GENES]
                scores[:, module], reliabilities[module] = _compute_eigengene(self.data.compute_scores(genes))
        return scores, reliabilities

    def correlate(
        self, genes: np.ndarray, modules: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each gene's correlation with the score of the module beside it, and the sample counts."""
        correlations, sample_counts = np.empty(len(genes)), np.empty(len(genes), int)
        for part in make_slices(len(genes), max(_VALUE_BATCH_SIZE // len(scores), 1)):
            values, score = self.data.compute_scores(genes[part]), scores[:, modules[part]]
            is_missing = np.isnan(values) | np.isnan(score)
            products = np.prod([_standardize(np.where(is_missing, np.nan, x)) for x in (values, score)], 0)
            sample_counts[part] = (~is_missing).sum(0)
            correlations[part] = np.nansum(products, 0) / np.maximum(sample_counts[part], 1)
        return correlations.clip(-1, 1), sample_counts


def _standardize(values: np.ndarray) -> np.ndarray:
    """Give each column mean 0 and variance 1, ignoring NaN. A constant column becomes 0."""
    counts = np.maximum((~np.isnan(values)).sum(0), 1)
    centered = values - np.nansum(values, 0) / counts
    deviations = np.sqrt(np.nansum(centered**2, 0) / counts)
    return centered / np.where(deviations > 0, deviations, 1)


def _compute_eigengene(values: Float[np.ndarray, "samples genes"]) -> tuple[np.ndarray, float]:
    """Return the first principal component, and the share of its variance that is not the genes' noise.

    The component is fitted to each sample's observed genes, and is NaN if it has none.
    """
    filled = np.nan_to_num(values)
    eigenvalues, eigenvectors = np.linalg.eigh(filled.T @ filled)
    loadings = eigenvectors[:, -1]
    noise = eigenvalues[:-1].mean() / eigenvalues[-1] if len(loadings) > 1 and eigenvalues[-1] > 0 else 0
    # If the loadings cancel, the most connected gene decides, so the sign never depends on LAPACK's choice.
    loadings = loadings * np.sign(loadings.sum().round(9) or loadings[0] or 1)
    observed_weight = ~np.isnan(values) @ loadings**2
    component = filled @ loadings / np.where(observed_weight > 0, observed_weight, np.nan)
    return _standardize(component), 1 - noise


def _merge_similar_modules(
    labels: _Labels, scores: np.ndarray, reliabilities: np.ndarray, signed: bool, resolution: float
) -> _Labels:
    """Merge modules by average linkage of their scores, as modularity also splits homogeneous modules.

    Correlations are corrected for attenuation, so that small parts of one module are still recognised.
    """
    from scipy.cluster import hierarchy

    if scores.shape[1] < 2:
        return labels
    corrected = np.nan_to_num(scores) / np.sqrt(len(scores) * np.maximum(reliabilities, 0.5))
    correlations = (corrected.T @ corrected)[np.triu_indices(scores.shape[1], 1)].clip(-1, 1)
    tree = hierarchy.linkage(1 - (correlations if signed else np.abs(correlations)), "average")
    clusters = hierarchy.fcluster(tree, (1 - _MERGE_CORRELATION) / max(resolution, 1) ** 2, "distance") - 1
    return np.where(labels == UNASSIGNED, UNASSIGNED, clusters[labels])


def _assign_remaining_genes(labels: _Labels, scorer: _ModuleScorer, signed: bool) -> _Labels:
    """Add each unassigned gene to the module to which it is most connected, if it correlates with its score.

    The score averages out the noise of single genes, so this test has more power than that of any edge.
    """
    assigned, unassigned = np.flatnonzero(labels != UNASSIGNED), np.flatnonzero(labels == UNASSIGNED)
    if not len(assigned):
        return labels
    members = sparse.csr_array(
        (np.ones(len(assigned)), (assigned, labels[assigned])), (len(labels), labels.max() + 1)
    )
    connectivity = scorer.graph[unassigned] @ members
    is_connected = np.diff(connectivity.indptr) > 0
    genes, modules = unassigned[is_connected], connectivity.argmax(axis=1)[is_connected]
    correlations, sample_counts = scorer.correlate(genes, modules, scorer.compute_scores(labels)[0])
    fitted_count = len(scorer.data.sample_indices) - scorer.data.residual_dof
    pvalues = special.betaincc(0.5, np.maximum(sample_counts - 1 - fitted_count, 1) / 2, correlations**2)
    max_pvalue = _MAX_FALSE_MEMBER_SHARE * len(assigned) / max(len(unassigned) * members.shape[1], 1)
    is_member = (pvalues <= max_pvalue) & ((correlations if signed else abs(correlations)) >= _MIN_MEMBERSHIP)
    labels = labels.copy()
    labels[genes[is_member]] = modules[is_member]
    return labels
