"""The size, power and speed of `compare`, on real arrays and on generated counts."""

import numpy as np

import mijax
from benchmarks.harness import SHARED, best_time, report
from benchmarks.workloads import REAL_FILES

LEVELS = (0.05, 0.01, 1e-3, 1e-4)
_GENE_COUNT, _REPLICATE_COUNT = 400, 12
# The p-values of one split of real data are strongly dependent, so a share needs many splits to be stable.
_SPLIT_GENE_COUNT, _SPLIT_COUNT = 100, 300


def report_size(name: str, pvalues: list[np.ndarray]) -> None:
    pooled = np.concatenate(pvalues)
    shares = [np.mean(pooled <= level) / level for level in LEVELS]
    report(f"{name}: shares over nominal {np.round(shares, 2)}, highest", max(shares), at_most=1.25)


def compute_pvalues(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return mijax.compare(values, by=groups, fdr=1, progress=False).edges["pvalue"].to_numpy()


def make_counts(rng: np.random.Generator, groups: np.ndarray, log_mean: float) -> np.ndarray:
    """Independent genes whose groups differ in every gene's mean, and in the mean and spread of depth."""
    depths = rng.lognormal(groups * 1.0, 0.3 + 0.3 * groups)[:, None]
    means = rng.lognormal(log_mean, 1, _GENE_COUNT) * rng.lognormal(0, 1, (2, _GENE_COUNT))[groups]
    return rng.poisson(depths * means * rng.gamma(10, 0.1, means.shape))


def main() -> None:
    rng = np.random.default_rng(0)
    leukaemia, bacteria = (mijax.read_matrix(REAL_FILES[name]) for name in ("ALL", "B. subtilis"))
    sheet = mijax.read_sample_table(SHARED / "data/bulk/ALL_samples.tsv", samples=leukaemia.samples)
    lineage = sheet["BT"].astype(str).str[0].loc[leukaemia.samples].to_numpy()
    for name, values in (
        ("ALL, B cells", leukaemia.values[lineage == "B"]),
        ("B. subtilis", bacteria.values),
    ):
        for share in (0.5, 0.2):
            splits = (rng.permutation(len(values)) < share * len(values) for _ in range(_SPLIT_COUNT))
            pvalues = [
                compute_pvalues(rng.choice(values, _SPLIT_GENE_COUNT, replace=False, axis=1), split)
                for split in splits
            ]
            report_size(f"{name}, split {share}", pvalues)
    for sizes in ((10, 10), (12, 60)):
        groups = np.repeat([0, 1], sizes)
        samples = (rng.normal(size=(len(groups), _GENE_COUNT)) for _ in range(_REPLICATE_COUNT))
        report_size(
            f"independent genes, groups of {sizes}", [compute_pvalues(values, groups) for values in samples]
        )
    for name, sample_count, log_mean in (("bulk counts", 120, 4), ("single cells", 1500, -1.5)):
        groups = (np.arange(sample_count) < sample_count / 4).astype(int)
        report_size(name, [compute_pvalues(make_counts(rng, groups, log_mean), groups) for _ in range(4)])

    variable = leukaemia.values[:, np.argsort(-leukaemia.values.var(0))[:800]]
    report(
        "B against T, 800 most variable probes: pairs",
        len(mijax.compare(variable, by=lineage).edges),
        at_least=1500,
    )
    for name, values in (("800 probes", variable), ("4,000 probes", leukaemia.values[:, :4000])):
        times = [
            best_time(lambda run=run, values=values: run(values))
            for run in (lambda x: mijax.compare(x, by=lineage), mijax.scan)
        ]
        report(f"{name}: compare, {times[0]:.2f} s", times[0] / times[1], "× a scan", at_most=3)


if __name__ == "__main__":
    main()
