"""The built-in tests of pairs, by name."""

from dataclasses import dataclass
from typing import Literal

from mijax.core.errors import check_choice
from mijax.engine.scorer import PairScorer
from mijax.pair_tests.adjusted.scorer import AdjustedScorer
from mijax.pair_tests.base import PairData, PairTest, TermWeights
from mijax.pair_tests.unadjusted import UnadjustedScorer

type TestName = Literal["adaptive", "g", "monotone"]

#: With fewer samples, the G term rarely passes a scan's threshold unless a correlation does too.
_MIN_SAMPLES_FOR_G = 40


@dataclass(frozen=True)
class CombinedTest(PairTest):
    """A weighted Bonferroni combination of the monotone, quadratic and G terms.

    ``small_sample_weights``, if given, replaces ``weights`` below ``_MIN_SAMPLES_FOR_G`` samples.
    """

    name: str
    weights: TermWeights
    small_sample_weights: TermWeights | None = None

    def build_scorer(self, data: PairData) -> PairScorer:
        weights = self.weights
        if self.small_sample_weights is not None and data.binned.sample_count < _MIN_SAMPLES_FOR_G:
            weights = self.small_sample_weights
        if data.adjustment is None:
            return UnadjustedScorer(data, weights)
        return AdjustedScorer(data, weights)


PAIR_TESTS: dict[str, PairTest] = {
    test.name: test
    for test in (
        CombinedTest("adaptive", TermWeights(0.8, 0.1, 0.1), TermWeights(0.88, 0.1, 0.02)),
        CombinedTest("g", TermWeights(0, 0, 1)),
        CombinedTest("monotone", TermWeights(1, 0, 0)),
    )
}


def resolve_test(test: TestName | PairTest) -> PairTest:
    """Return the test that a name stands for."""
    if isinstance(test, PairTest):
        return test
    check_choice("test", test, PAIR_TESTS)
    return PAIR_TESTS[test]
