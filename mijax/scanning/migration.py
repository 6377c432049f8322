"""Resume from a checkpoint of format 1.

Its tiles hold p-values from a null distribution that has since been corrected. So each tile supplies its
list of pairs, which are scored again; the counting of all the other pairs is not repeated.
"""

import math

import numpy as np

from mijax.engine.checkpoint import Format1Checkpoint, hash_arrays
from mijax.engine.scorer import score_in_parallel
from mijax.engine.search import SavedCandidates
from mijax.scanning.inputs import ScanInputs, sample_corrections

TEST_NOTE = (
    "The checkpoint has format 1, so this run uses the G test that made it. "
    "Name a new checkpoint directory for the adaptive test."
)
UNUSABLE_NOTE = (
    "The checkpoint's format 1 tiles are recomputed: they come from other data or settings, or from an "
    "adjustment or cutoff that no longer holds. Its files are left as they are."
)
# The change in the null is measured on this many pairs of each tile, those with the largest p-values.
_PROBE_SIZE = 256


class Format1Repr:
    """An object whose ``repr`` is that of a record in the release that wrote format 1."""

    def __init__(self, type_name: str, /, **fields: object) -> None:
        self._text = f"{type_name}({', '.join(f'{name}={value!r}' for name, value in fields.items())})"

    def __repr__(self) -> str:
        return self._text


def compute_format_1_fingerprint(inputs: ScanInputs, kind: str, *settings: object) -> str | None:
    """Return the fingerprint that format 1 gave this run; None if adjusted, as that method changed."""
    if inputs.data.adjustment is not None:
        return None
    pairs = inputs.problem.pairs
    options = (inputs.summary["bins"], sample_corrections(inputs.data.estimator), None)
    prefix = repr(((pairs.gene_count, pairs.source_count, pairs.first_target), options))
    return hash_arrays(repr((kind, hash_arrays(prefix, *inputs.get_identifying_arrays()), *settings)))


def load_format_1_candidates(
    checkpoint: Format1Checkpoint, inputs: ScanInputs, fdr: float, tile_size: int | None
) -> SavedCandidates | None:
    """Return the pairs that a scan's finished tiles list, or None if they do not belong to this scan."""
    fingerprint = compute_format_1_fingerprint(inputs, "scan", float(fdr), tile_size)
    plan = checkpoint.load("plan", 0)
    if (
        fingerprint is None
        or fingerprint != checkpoint.fingerprint
        or plan is None
        or inputs.summary["test"] != "g"
    ):
        return None
    stage = "rescan" if checkpoint.list_indices("rescan") else "scan"
    positions = np.zeros(len(inputs.matrix.variables), np.int32)
    positions[inputs.problem.genes] = np.arange(len(inputs.problem.genes))

    def load_edges(index: int) -> np.ndarray | None:
        return (checkpoint.load(stage, index) or {}).get("edges")

    def get_pairs(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ends = positions[edges["source"]], positions[edges["target"]]
        return np.minimum(*ends), np.maximum(*ends)

    def load_pairs(index: int) -> tuple[np.ndarray, np.ndarray] | None:
        edges = load_edges(index)
        return None if edges is None else get_pairs(edges)

    log_cutoff, drift = math.log(plan["limit"]), 0.0
    for edges in map(load_edges, checkpoint.list_indices(stage) if log_cutoff < 0 else []):
        if edges is not None and len(edges):
            edges = edges[np.argsort(edges["log_pvalue"], kind="stable")[-_PROBE_SIZE:]]
            log_cutoff = max(log_cutoff, edges["log_pvalue"][-1])  # A rescan did not save its higher cutoff.
            edges = edges[edges["log_pvalue"] >= edges["log_pvalue"][-1] - 2]
            corrected = score_in_parallel(inputs.problem.scorer, *get_pairs(edges))["log_pvalue"]
            drift = max(drift, float((edges["log_pvalue"] - corrected).max()))
    # A pair that was just above the cutoff may now be below it, so the lists are complete to a lower one.
    return SavedCandidates(int(plan["side"]), log_cutoff - drift, load_pairs)
