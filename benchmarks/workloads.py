"""The data that scans are timed on."""

from typing import NamedTuple

import numpy as np

import mijax
from benchmarks.harness import SHARED

REAL_FILES = {
    "ALL": SHARED / "data/bulk/ALL_expression.tsv.gz",
    "B. subtilis": SHARED / "data/networks/bsubtilis/expression.tsv.gz",
    "leukaemia": SHARED / "data/formats/Leukemia_hgu95av2.gct.gz",
}


class Workload(NamedTuple):
    """``kind`` is "equal" (continuous), "levels" (integers), "unequal", "sparse" or "missing".

    The last two have 90% zeros and 10% missing values. With ``has_modules``, half of the genes form modules
    of 50, in which each gene copies a random share of its values from the first.
    """

    genes: int
    samples: int
    bins: int
    kind: str = "equal"
    has_modules: bool = False

    def __str__(self) -> str:
        return (
            f"{self.genes:,} genes, n = {self.samples:,}, {self.bins} bins, {self.kind}"
            + ", modules" * self.has_modules
        )

    @property
    def pairs(self) -> int:
        return self.genes * (self.genes - 1) // 2

    def values(self) -> np.ndarray:
        """Samples × genes, independent but for any modules and the planted pairs of continuous data."""
        values, rng = np.array(self._draw_values()), np.random.default_rng(1)
        if self.has_modules:
            for first, *others in rng.permutation(self.genes)[: self.genes // 100 * 50].reshape(-1, 50):
                is_copied = rng.random((self.samples, len(others))) < rng.uniform(0.2, 0.9, len(others))
                values[:, others] = np.where(is_copied, values[:, [first]], values[:, others])
        return values

    def _draw_values(self) -> np.ndarray:
        rng, shape = np.random.default_rng(0), (self.samples, self.genes)
        if self.kind == "equal":
            return mijax.planted_network(self.genes, self.samples).data.to_numpy()
        if self.kind == "levels":
            return rng.integers(self.bins, size=shape, dtype=np.int8)
        if self.kind == "unequal":
            return rng.binomial(self.bins - 1, rng.uniform(0.1, 0.5, self.genes), shape).astype(np.int8)
        if self.kind == "missing":
            return np.where(rng.random(shape) < 0.1, np.nan, rng.normal(size=shape))
        return rng.lognormal(size=shape) * (rng.random(shape) < 0.1)


STANDARD = {
    "A": Workload(8000, 200, 10),
    "B": Workload(4000, 1000, 10),
    "C": Workload(2000, 10_000, 4, "levels"),
}


def random_workloads(count: int, seed: int) -> list[Workload]:
    """Shapes of 2,000 genes or more, log-uniform, that the loop gets through in a few seconds.

    Every second one has modules.
    """
    rng, drawn = np.random.default_rng(seed), []
    while len(drawn) < count:
        sizes = np.exp(rng.uniform(np.log([2000, 30, 2]), np.log([12_000, 20_000, 33]))).astype(int)
        workload = Workload(
            *sizes.tolist(),
            str(rng.choice(["equal", "levels", "unequal", "sparse", "missing"])),
            has_modules=len(drawn) % 2 == 1,
        )
        if 2 * workload.bins <= workload.samples and workload.pairs * workload.samples < 3e10:
            drawn.append(workload)
    return drawn
