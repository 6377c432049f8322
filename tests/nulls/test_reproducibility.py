"""Calibrated p-values do not depend on rounding errors or on the CPU's vector instructions."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

SCRIPT = """
import json
import numpy as np
import mijax

generator = np.random.default_rng(0)
log_pvalues = []
for statistic in ("g", "zhang", "pearson"):
    for shape, mean in (((5, 5), 1.2), ((2, 12), 2), ((4, 6), 4), ((6, 6), 9)):
        table = generator.poisson(mean * (1 + np.eye(*shape)))
        log_pvalues.append(mijax.independence_test(table, statistic=statistic).log_pvalue)
    equal_margins = np.ones((5, 5), int) + np.eye(5, dtype=int)
    log_pvalues.append(mijax.independence_test(equal_margins, statistic=statistic).log_pvalue)
    strata = generator.poisson(2 + 2 * np.eye(4), (3, 4, 4))
    log_pvalues.append(mijax.conditional_independence_test(strata, statistic=statistic).log_pvalue)
print(json.dumps(log_pvalues))
"""


def compute_log_pvalues(disabled_features):
    environment = os.environ | {"NPY_DISABLE_CPU_FEATURES": " ".join(disabled_features)}
    output = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, check=True)
    return json.loads(output.stdout)


def test_calibrated_pvalues_are_equal_with_and_without_vector_instructions():
    features = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    if not features:
        pytest.skip("NumPy dispatches to no optional vector instructions on this CPU.")
    np.testing.assert_allclose(compute_log_pvalues(features), compute_log_pvalues([]), rtol=0, atol=1e-10)
