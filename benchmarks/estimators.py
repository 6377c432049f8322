"""Speed of the estimators relative to vectorised NumPy, and to loops over SciPy and scikit-learn."""

import argparse
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import scipy.special
import scipy.stats
from sklearn.metrics import mutual_info_score

import mijax
from benchmarks.harness import best_time, report, seconds

STACK_LENGTHS = {(2, 2): 1_000_000, (3, 7): 200_000, (10, 10): 100_000, (31, 37): 5_000, (100, 100): 500}
LOOP_TABLE_COUNT = 100


def compute_xlogx(k: np.ndarray) -> np.ndarray:
    return k * np.log(np.maximum(k, 1))


#: Each estimator's term in direct NumPy, without validation or protection against cancellation.
NUMPY_PHI = {
    "plugin": compute_xlogx,
    "zhang": lambda k: k * scipy.special.digamma(np.maximum(k, 1)),
    "jackknife": lambda k: k * (compute_xlogx(k) - compute_xlogx(k - 1)),
}


def compute_numpy_mi(tables: np.ndarray, phi: Callable) -> np.ndarray:
    rows, columns = tables.sum(2), tables.sum(1)
    n = rows.sum(1)
    return (phi(tables).sum((1, 2)) - phi(rows).sum(1) - phi(columns).sum(1) + phi(n)) / n


def compute_numpy_entropy(vectors: np.ndarray, phi: Callable) -> np.ndarray:
    n = vectors.sum(1)
    return (phi(n) - phi(vectors).sum(1)) / n


def compute_sklearn_mi(table: np.ndarray) -> float:
    return mutual_info_score(None, None, contingency=table)


def measure_time_per_table(function: Callable, tables: np.ndarray) -> float:
    return best_time(lambda: [function(table) for table in tables]) / len(tables)


def compare_stack(function: Callable, vectorised: Callable, looped: Callable, stack: np.ndarray) -> None:
    loop_time = measure_time_per_table(looped, stack[:LOOP_TABLE_COUNT]) * len(stack)
    on_device = jax.device_put(stack)
    for estimator, phi in NUMPY_PHI.items():
        estimate = partial(function, estimator=estimator)
        first_call_time = seconds(partial(estimate, stack))
        np.testing.assert_allclose(
            estimate(stack[:LOOP_TABLE_COUNT]), vectorised(stack[:LOOP_TABLE_COUNT], phi), atol=1e-5
        )
        baseline = best_time(partial(vectorised, stack, phi), repeats=2)
        name = f"{function.__name__} {stack.shape} {estimator}"
        report(f"{name}: first call", first_call_time, "s")
        for mode, call in {
            "eager": partial(estimate, stack),
            "jit": partial(jax.jit(estimate), on_device),
        }.items():
            elapsed = best_time(call, repeats=4)
            report(f"{name}: {mode} against NumPy", baseline / elapsed, "x", at_least=4)
            report(f"{name}: {mode} against a loop", loop_time / elapsed, "x", at_least=200)


def compare_single(function: Callable, peer: Callable, tables: np.ndarray) -> None:
    baseline = measure_time_per_table(peer, tables)
    for estimator in NUMPY_PHI:
        elapsed = measure_time_per_table(partial(function, estimator=estimator), tables)
        name = f"{function.__name__} {tables.shape[1:]} {estimator}: one table against SciPy"
        report(name, baseline / elapsed, "x", at_least=1)


def compute_scipy_mi(table: np.ndarray) -> float:
    entropy = scipy.stats.entropy
    return entropy(table.sum(0)) + entropy(table.sum(1)) - entropy(table.ravel())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", help="time only the shapes with these numbers of rows")
    row_counts = parser.parse_args().rows
    generator = np.random.default_rng(0)
    for shape, count in STACK_LENGTHS.items():
        if row_counts and shape[0] not in row_counts:
            continue
        tables = generator.poisson(5, (count, *shape))
        tables[:, 0, 0] += 2
        vectors = tables.reshape(count, -1)
        compare_single(mijax.mutual_information, compute_scipy_mi, tables[:LOOP_TABLE_COUNT])
        compare_single(mijax.entropy, scipy.stats.entropy, vectors[:LOOP_TABLE_COUNT])
        compare_stack(mijax.mutual_information, compute_numpy_mi, compute_sklearn_mi, tables)
        compare_stack(mijax.entropy, compute_numpy_entropy, scipy.stats.entropy, vectors)


if __name__ == "__main__":
    main()
