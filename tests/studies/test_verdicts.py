"""Verdicts on simulated scores, whose truth is known."""

import numpy as np
import pytest
from scipy import stats

from fixedpoint_flow.evaluation import verdicts
from fixedpoint_flow.evaluation.verdicts import Estimate


def simulated(random, seeds, spread, truth=0.0):
    """The samples' errors are shared by a setting's seeds, and so do not show in their spread."""
    errors = 0.3 * random.normal(size=64)
    return Estimate(
        truth + errors.mean() + spread * random.normal(size=seeds), errors - errors.mean()
    )


@pytest.mark.parametrize("seeds, spread", [(1, 0.28), (2, 0.01), (2, 0.3), (3, 0.05), (5, 0.3)])
def test_equal_settings_seldom_have_a_winner(seeds, spread):
    random = np.random.RandomState(0)
    pairs = ([simulated(random, seeds, spread) for _ in "ab"] for _ in range(600))
    assert (
        np.mean([verdicts.against(*pair)["verdict"] != verdicts.UNCLEAR for pair in pairs]) < 0.07
    )


def test_without_sample_error_it_is_students_t_test():
    a, b, none = np.array([1.0, 1.1, 1.3]), np.array([0.5, 0.7, 0.6, 0.5]), np.zeros(8)
    for questions in (1, 3):
        found = verdicts.against(Estimate(a, none), Estimate(b, none), questions)
        expected = stats.ttest_ind(a, b).confidence_interval(1 - 0.05 / questions)
        np.testing.assert_allclose(np.log(found["ratio_interval"]), expected)
    expected = stats.ttest_1samp(a, 0).confidence_interval()
    np.testing.assert_allclose(np.log(verdicts.interval(Estimate(a, none))), expected)


def test_a_score_at_another_entropy_is_only_a_bound():
    low, high = (Estimate(np.full(1, value), np.zeros(8)) for value in (0.0, 1.0))
    short = {"may_be_higher": True}
    assert verdicts.against(low, high)["verdict"] == verdicts.BETTER
    assert verdicts.against(low._replace(**short), high)["verdict"] == verdicts.UNCLEAR
    assert verdicts.against(high, low._replace(**short))["verdict"] == verdicts.UNCLEAR
    assert verdicts.against(high._replace(**short), low)["verdict"] == verdicts.WORSE
    assert verdicts.against(high._replace(may_be_lower=True), low)["verdict"] == verdicts.UNCLEAR


def test_a_collapsed_setting_is_worse_than_one_with_a_lower_gppl():
    def seeds(gppls, entropy):
        row = dict(matched_entropy=entropy, data_entropy=2.0, influence=np.zeros(8))
        return Estimate.of([row | {"matched_gppl": gppl} for gppl in gppls])

    def verdict(gppls, entropy):
        return verdicts.against(seeds(gppls, entropy), seeds([40, 110, 100], 2.0))["verdict"]

    assert verdict([120, 90, 130], 1.8) == verdicts.WORSE
    assert verdict([120, 90, 130], 1.95) == verdict([20, 30, 25], 1.8) == verdicts.UNCLEAR
