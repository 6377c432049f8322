"""What scans are timed against: a compiled histogram loop, and the packages that fill an MI matrix.

Each peer takes bin numbers, samples × genes, and returns its seconds. A peer that is not installed raises
ImportError: `pip install mdfs fast-select widestats infomeasure`, and for praznik put an Rscript that has
it on the PATH.
"""

import functools
import itertools
import math
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numba
import numpy as np

from benchmarks.harness import best_time


@numba.njit(parallel=True, fastmath=True)
def _cell_sums(codes: np.ndarray, bins: int, k_log_k: np.ndarray) -> np.ndarray:
    genes, samples = codes.shape
    sums = np.zeros((genes, genes), np.float32)
    for turn in numba.prange(genes):
        # Long and short rows alternate, so that every thread gets an equal share of the triangle.
        step = np.int64(turn)
        first = step // 2 if step % 2 else genes - 1 - step // 2
        offsets = codes[first].astype(np.uint16) * np.uint16(bins)
        cells = np.zeros(bins * bins, np.uint32)
        for second in range(first + 1, genes):
            cells[:] = 0
            partner = codes[second]
            for sample in range(samples):
                cells[np.uint64(offsets[sample] + partner[sample])] += 1
            total = 0.0
            for cell in range(bins * bins):
                total += k_log_k[cells[cell]]
            sums[first, second] = total
    return sums


def histogram_loop(codes: np.ndarray) -> Callable[[], np.ndarray]:
    """A compiled call that gives each pair's sum of k log k, over one triangle and on all cores.

    It is spared the binning, the margins' entropies and its own compilation.
    """
    by_gene, bins = np.ascontiguousarray(codes.T, np.uint8), int(codes.max()) + 1
    counts = np.arange(len(codes) + 1)
    k_log_k = (counts * np.log(np.maximum(counts, 1))).astype(np.float32)
    _cell_sums(by_gene[:2], bins, k_log_k)
    return lambda: _cell_sums(by_gene, bins, k_log_k)


def praznik(codes: np.ndarray) -> float:
    script = """
        shape <- as.integer(commandArgs(TRUE)[2:3])
        codes <- matrix(readBin(commandArgs(TRUE)[1], "integer", prod(shape), size = 1), shape[1])
        genes <- as.data.frame(lapply(as.data.frame(codes), factor))
        cat(min(replicate(3, system.time(praznik::miMatrix(genes))[["elapsed"]])))
    """
    if not shutil.which("Rscript"):
        raise ImportError("Rscript")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "codes"
        codes.T.astype(np.uint8).tofile(path)
        command = ["Rscript", "-e", script, str(path), *map(str, codes.shape)]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ImportError(done.stderr)
    return float(done.stdout)


def mdfs(codes: np.ndarray) -> float:
    import mdfs

    values, cuts = np.asfortranarray(codes, float), int(codes.max())
    return best_time(lambda: mdfs.compute_tuples(values, divisions=cuts, range_=0, return_matrix=True), 2)


def fast_select(codes: np.ndarray) -> float:
    from fast_select.mutual_information import calculate_mi_matrices

    return best_time(lambda: calculate_mi_matrices(codes, codes[:, 0], backend="cpu"), 2)


def widestats(codes: np.ndarray) -> float:
    import widestats

    # On a CPU it takes minutes at the others' size, so a quarter of the genes stand for all.
    values, bins = codes[:, ::4].astype(np.float32), int(codes.max()) + 1
    share = math.comb(values.shape[1], 2) / math.comb(codes.shape[1], 2)
    return best_time(lambda: widestats.mutual_info(values, bins=bins, order=1, device="cpu"), 2) / share


def infomeasure(codes: np.ndarray) -> float:
    import infomeasure

    return _pair_by_pair(functools.partial(infomeasure.mutual_information, approach="discrete"), codes)


def scikit_learn(codes: np.ndarray) -> float:
    from sklearn.metrics import mutual_info_score

    return _pair_by_pair(mutual_info_score, codes)


def _pair_by_pair(score: Callable, codes: np.ndarray) -> float:
    """Extrapolated from 45 pairs."""
    genes = codes.shape[1]
    some = list(itertools.combinations(codes.T[:10].astype(int), 2))
    return best_time(lambda: [score(*pair) for pair in some], 2) / len(some) * genes * (genes - 1) / 2


PEERS = (praznik, mdfs, fast_select, widestats, infomeasure, scikit_learn)
