"""Every kernel that a scan calls lowers for CUDA, with the counting kernel of a GPU."""

import re

import numpy as np
import pytest

import mijax
from mijax.core.execution import Kernel
from mijax.engine import counting, screening


@pytest.mark.parametrize("kind", ["continuous", "missing", "genotypes", "counts"])
def test_scan_kernels_lower_for_cuda(monkeypatch, kind):
    rng, modules = np.random.default_rng(0), {}
    values = rng.normal(size=(600, 210)) + rng.normal(size=(600, 1)) * rng.choice([-1, 1], 210)
    if kind == "missing":
        values[rng.random(values.shape) < 0.1] = np.nan
    elif kind == "genotypes":
        values = np.digitize(values, [0, 1])
    elif kind == "counts":
        values = rng.poisson(np.exp(values / 2 + rng.normal(size=(600, 1))))
    original_call = Kernel.__call__

    def lower_and_call(kernel, *args, **kwargs):
        if kernel.__name__ not in modules:
            traced = kernel.jitted.trace(*args, **kwargs)
            modules[kernel.__name__] = traced.lower(lowering_platforms=("cuda",)).as_text()
        return original_call(kernel, *args, **kwargs)

    monkeypatch.setattr(Kernel, "__call__", lower_and_call)
    monkeypatch.setattr(counting, "_MAX_GATHER_INDICES", -1)
    monkeypatch.setattr("mijax.scanning.inputs._MAX_SMALL_PAIRS", 0)
    monkeypatch.setattr("mijax.pair_tests.adjusted.scorer._MIN_COMPILED_CPU_GENES", 0)
    monkeypatch.setattr(screening, "FULL_RATE_COUNT", 64)
    mijax.scan(values, top_per_gene=2, depth="auto" if kind == "counts" else "none")
    assert {"evaluate_steps", "select_candidates", "select_strongest"} <= set(modules)
    assert any(re.search(r"dot_general.*xi8>\) -> tensor<\w+xi32>", text) for text in modules.values())
    assert not any("callback" in text for text in modules.values())
