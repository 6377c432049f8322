"""Time conditional and multivariate MI and variable selection beside other packages, and compare results.

It needs `pip install ennemi infomeasure`, and an Rscript with praznik (conda-forge's r-praznik) on the PATH.
"""

import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import mijax
from benchmarks.harness import best_time, report, seconds

SELECTED_COUNT = 20
PRAZNIK_SCRIPT = """
    arguments <- commandArgs(TRUE)
    shape <- as.integer(arguments[2:3])
    data <- as.data.frame(matrix(readBin(arguments[1], "double", prod(shape)), shape[1]))
    if (arguments[4] == "binned") data <- as.data.frame(lapply(data, function(x) factor(as.integer(x))))
    y <- factor(data[[shape[2]]])
    X <- data[-shape[2]]
    for (select in list(praznik::JMI, praznik::MRMR, praznik::CMIM)) {
        times <- numeric()
        for (i in 1:3) times[i] <- system.time(result <- select(X, y, as.integer(arguments[5])))[["elapsed"]]
        cat(min(times), result$selection - 1, fill = 1000)
    }
"""


def report_estimator(label: str, estimate: Callable[[], object], peer: Callable[[], object]) -> None:
    difference = abs(np.asarray(estimate()).item() - np.asarray(peer()).item())
    report(
        f"{label} (difference {difference:.0e})", best_time(peer, 2) / best_time(estimate), "x", at_least=2
    )


def compare_neighbor_estimators(generator: np.random.Generator) -> None:
    import ennemi
    import infomeasure

    estimate = functools.partial(mijax.knn_mi, clip=False)
    for n in (1000, 10_000):
        values = stats.zscore(generator.normal(size=(n, 6)) + generator.normal(size=(n, 1)))
        for given in (values[:, 2:3], values[:, 2:5]):
            report_estimator(
                f"given {given.shape[1]} coordinates, n = {n:,}, against ennemi",
                functools.partial(estimate, *values.T[:2], given=given),
                functools.partial(ennemi.estimate_mi, *values.T[:2], cond=given),
            )
        vectors = np.hsplit(values, 2)
        report_estimator(
            f"3 against 3 coordinates, n = {n:,}, against infomeasure",
            functools.partial(estimate, *vectors, vectors=True),
            functools.partial(infomeasure.mutual_information, *vectors, approach="ksg", k=3, noise_level=0),
        )


def run_praznik(values: np.ndarray, response: np.ndarray, form: str) -> np.ndarray:
    """Return a row for each of JMI, mRMR and CMIM: the seconds, then the selected column indices."""
    with tempfile.TemporaryDirectory() as directory:
        path, table = Path(directory) / "values", np.column_stack([values, response])
        table.T.astype(float).tofile(path)
        command = ["Rscript", "-e", PRAZNIK_SCRIPT, *map(str, [path, *table.shape, form, SELECTED_COUNT])]
        return np.loadtxt(subprocess.check_output(command, text=True).splitlines())


def compare_selection(generator: np.random.Generator) -> None:
    """On measurements the selections differ, because praznik uses 10 equal-width bins."""
    values = generator.normal(size=(1000, 10_000))
    response = values[:, :10].sum(1) + generator.normal(size=1000) > 0
    for form, data in (("binned", np.asarray(mijax.discretize(values))), ("measurements", values)):
        frame = pd.DataFrame(data)
        for method, row in zip(("jmi", "mrmr", "cmim"), run_praznik(data, response, form), strict=True):
            select = functools.partial(
                mijax.select_variables, frame, response, count=SELECTED_COUNT, method=method
            )
            first_seconds, best_seconds = seconds(select), best_time(select)
            agreement = (select()["variable"] == row[1:]).sum()
            times = f"{best_seconds:.2f} s, first call {first_seconds:.2f} s"
            label = f"{method}, {form} ({times}, {agreement} equal)"
            report(label, row[0] / best_seconds, "x", at_least=3)


if __name__ == "__main__":
    compare_neighbor_estimators(np.random.default_rng(0))
    compare_selection(np.random.default_rng(1))
