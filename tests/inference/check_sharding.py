"""Run by test_tracing.py in a process with four CPU devices."""

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import mijax

TABLES = np.random.default_rng(0).poisson(9, (8, 2, 2))
SPEC = PartitionSpec("tables")


def run_deterministic_methods(tables):
    return [
        mijax.independence_test(tables),
        mijax.independence_test(tables, method="asymptotic"),
        mijax.goodness_of_fit_test(tables[..., 0, :]),
        mijax.mi_test(tables, 0.1),
        mijax.mi_interval(tables),
    ]


def run_permutation_test(tables):
    return [mijax.independence_test(tables, method="permutation", key=0, permutations=2048)]


def check_function(function, axis_type, transform):
    mesh = jax.make_mesh((4,), ("tables",), axis_types=(axis_type,))
    tables = jax.device_put(TABLES, NamedSharding(mesh, SPEC))
    compiled = jax.jit(transform(function, mesh)).lower(tables).compile()
    for collective in ("all-gather", "all-to-all", "all-reduce", "collective-permute"):
        assert collective not in compiled.as_text(), (collective, axis_type, transform)
    results = compiled(tables)
    assert all(result[1].addressable_shards[0].data.shape == (2,) for result in results)
    np.testing.assert_allclose(np.array(results), np.array(function(TABLES)), rtol=1e-4, atol=1e-5)


def apply_directly(function, mesh):
    return function


def apply_with_vmap(function, mesh):
    return jax.vmap(function)


def apply_with_shard_map(function, mesh):
    return jax.shard_map(function, mesh=mesh, in_specs=SPEC, out_specs=SPEC)


def check_eager_calls():
    mesh = jax.make_mesh((4,), ("tables",), axis_types=(AxisType.Explicit,))
    results = run_deterministic_methods(jax.device_put(TABLES, NamedSharding(mesh, SPEC)))
    np.testing.assert_allclose(
        np.array(results), np.array(run_deterministic_methods(TABLES)), rtol=1e-4, atol=1e-5
    )


if __name__ == "__main__":
    check_eager_calls()
    check_function(run_deterministic_methods, AxisType.Auto, apply_directly)
    check_function(run_deterministic_methods, AxisType.Explicit, apply_with_vmap)
    check_function(run_deterministic_methods, AxisType.Explicit, apply_with_shard_map)
    check_function(run_permutation_test, AxisType.Explicit, apply_directly)
