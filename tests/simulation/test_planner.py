import numpy as np
import pytest
from scipy import stats

import mijax

WEAK = np.array([[0.26, 0.24], [0.24, 0.26]])


def test_plan_sample_size_matches_asymptotic_formula_for_weak_effect():
    plan = mijax.plan_sample_size(WEAK, power=0.9, alpha=0.01, test="g", replicates=8192)
    textbook = ((stats.norm.isf(0.005) + stats.norm.ppf(0.9)) / 0.04) ** 2
    assert plan.asymptotic_n == pytest.approx(textbook, rel=0.001)
    assert plan.n == pytest.approx(textbook, rel=0.04)
    assert plan.power == pytest.approx(0.9, abs=0.02)
    assert plan.size == pytest.approx(0.01, abs=0.005)


def test_plan_sample_size_attains_power_in_independent_simulation():
    strong = np.array([[0.42, 0.08], [0.08, 0.42]])
    plan = mijax.plan_sample_size(strong, replicates=1000)
    tables = np.random.default_rng(0).multinomial(plan.n, strong.ravel(), 2000).reshape(-1, 2, 2)
    assert plan.n > plan.asymptotic_n
    assert 0.76 < (mijax.independence_test(tables).pvalue <= 0.05).mean() < 0.87
    assert plan.size < 0.06


@pytest.mark.parametrize(
    ("joint", "options", "message"),
    [
        (np.outer([0.3, 0.7], [0.1, 0.9]), {}, "independent"),
        ([[0.5, 0.5]], {}, "independent"),
        (WEAK, {"power": 0.03}, "above alpha"),
        (WEAK, {"power": 80}, "power"),
        ([WEAK, WEAK], {}, "one distribution"),
    ],
)
def test_plan_sample_size_rejects_invalid_input(joint, options, message):
    with pytest.raises(mijax.InputError, match=message):
        mijax.plan_sample_size(joint, **options)
