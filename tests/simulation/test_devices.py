"""Sharded stacks and sweeps on four host devices. They need a subprocess: the count is set at startup."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import mijax
from mijax.simulation import rejections

JOINT = np.array([[0.375, 0.125], [0.125, 0.375]])
MODES = ("explicit", "automatic", "shard_map")


def detect_dependence(tables):
    return mijax.independence_test(tables).pvalue <= 0.05, mijax.mi_interval(tables).low > 0


def run_studies(keys):
    tables = jax.vmap(lambda key: mijax.multinomial(key, 40, JOINT.ravel()).reshape(2, 2))(keys)
    return tables, [outcome.mean() for outcome in jax.vmap(detect_dependence)(tables)]


def evaluate_stack(tables):
    draws = (
        mijax.multinomial(0, tables.sum((1, 2)), [0.25, 0.75]),
        mijax.random_tables(0, tables.sum(2), tables.sum(1)),
    )
    return mijax.mutual_information(tables), mijax.kl_divergence(tables[:, 0], np.array([1, 2])), *draws


def run_sweep():
    return mijax.sweep(JOINT, 20, tests="g", replicates=1000, seed=1).rejection_rate.tolist()


def make_inputs():
    # More tables than two blocks, and not a multiple of any block size.
    return np.random.default_rng(0).poisson(5, (9000, 2, 2)) + 1, jax.random.split(jax.random.key(0), 400)


def summarize(results):
    return [float(np.cos(np.arange(result.size)) @ np.asarray(result).ravel()) for result in results]


def report_sharded_results():
    with mock.patch.object(rejections, "count_chi_square", wraps=rejections.count_chi_square) as kernel:
        report, spec = {"sweep": run_sweep()}, PartitionSpec("batch")
    report["sweep_devices"] = sorted({call.args[0].data[0].device.id for call in kernel.call_args_list})
    for mode in MODES:
        mesh = jax.make_mesh((4,), ("batch",), (AxisType.Auto if mode == "automatic" else AxisType.Explicit,))
        tables, keys = jax.device_put(make_inputs(), NamedSharding(mesh, spec))
        mapped = jax.shard_map(evaluate_stack, mesh=mesh, in_specs=spec, out_specs=spec)
        compiled = jax.jit(mapped if mode == "shard_map" else evaluate_stack).lower(tables).compile()
        results = compiled(tables)
        eager_result = mijax.mutual_information(tables, estimator="plugin")
        report[mode] = {
            "gathers": "all-gather" in compiled.as_text(),
            "shard_lengths": [len(result.addressable_shards[0].data) for result in [*results, eager_result]],
            "checksums": summarize(results),
        }
    compiled = jax.jit(run_studies).lower(keys).compile()
    tables, rates = jax.device_get(compiled(keys))
    report["studies"] = {
        "gathers": "all-gather" in compiled.as_text(),
        "tables": tables.tolist(),
        "rates": list(map(float, rates)),
    }
    print(json.dumps(report))


@pytest.fixture(scope="module")
def report():
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": "4",
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": str(Path(mijax.__file__).parents[1]),
    }
    process = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_sharded_stacks_match_one_device_without_gathering(report):
    tables = make_inputs()[0]
    with jax.default_device(jax.devices("cpu")[0]):
        checksums = summarize(evaluate_stack(tables))
    for mode in MODES:
        assert not report[mode]["gathers"], mode
        assert report[mode]["shard_lengths"] == [len(tables) // 4] * 5, mode
        # In shard_map every shard draws from the key itself, so only the estimates are comparable.
        length = 2 if mode == "shard_map" else 4
        assert report[mode]["checksums"][:length] == pytest.approx(checksums[:length], abs=1e-3), mode


def test_whole_simulation_runs_in_one_jit_without_gathering(report):
    studies = report["studies"]
    assert not studies["gathers"]
    np.testing.assert_allclose(np.mean(studies["tables"], 0), 40 * JOINT, atol=0.6)
    assert studies["rates"] == pytest.approx(
        [float(outcome.mean()) for outcome in detect_dependence(studies["tables"])]
    )


def test_sweep_is_identical_on_four_devices(report):
    assert report["sweep_devices"] == [0, 1, 2, 3]
    assert report["sweep"] == run_sweep()


if __name__ == "__main__":
    report_sharded_results()
