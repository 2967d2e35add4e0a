"""Verdicts on simulated scores, whose truth is known."""

import numpy as np
import pytest
from scipy import stats

from fixedpoint_flow.evaluation import verdicts
from fixedpoint_flow.evaluation.verdicts import Estimate, Logarithms
from fixedpoint_flow.reports import sentences

EXACT = np.zeros(16)


def estimate(sol, reverse_ppl=0.0, **rest):
    logs = (Logarithms(np.atleast_1d(value), EXACT) for value in (sol, reverse_ppl))
    return Estimate(*logs, **rest)


def simulated(random, seeds, spread):
    """The samples' errors are shared by a setting's seeds, and so do not show in their spread."""
    errors = 0.15 * random.normal(size=16)
    values = errors.mean() + spread * random.normal(size=seeds)
    return estimate(0.0)._replace(sol=Logarithms(values, (errors.sum() - errors) / 15))


@pytest.mark.parametrize("seeds, spread", [(1, 0.28), (2, 0.01), (2, 0.3), (3, 0.05), (5, 0.3)])
def test_equal_settings_seldom_have_a_winner(seeds, spread):
    random = np.random.RandomState(0)
    pairs = ([simulated(random, seeds, spread) for _ in "ab"] for _ in range(600))
    found = [verdicts.against(*pair)["verdict"] for pair in pairs]
    assert np.mean(np.array(found) != verdicts.UNCLEAR) < 0.07


def test_without_sample_error_it_is_students_t_test():
    a, b = np.array([1.0, 1.1, 1.3]), np.array([0.5, 0.7, 0.6, 0.5])
    for questions in (1, 3):
        found = verdicts.against(estimate(a), estimate(b), questions)
        expected = stats.ttest_ind(a, b).confidence_interval(1 - 0.05 / questions)
        np.testing.assert_allclose(np.log(found["ratio_interval"]), expected)
    expected = stats.ttest_1samp(a, 0).confidence_interval()
    np.testing.assert_allclose(np.log(estimate(a).sol.results("x")["x_interval"]), expected)


def test_two_samplers_of_the_same_runs_are_a_paired_test():
    a, b, runs = np.array([1.0, 2.1, 3.3]), np.array([1.2, 2.3, 3.45]), ("x", "y", "z")
    found = verdicts.against(estimate(a, weights=runs), estimate(b, weights=runs))
    expected = stats.ttest_rel(a, b).confidence_interval()
    np.testing.assert_allclose(np.log(found["ratio_interval"]), expected)
    assert found["verdict"] == verdicts.BETTER
    assert verdicts.against(estimate(a), estimate(b))["verdict"] == verdicts.UNCLEAR


@pytest.mark.parametrize(
    "change, objection",
    [
        ({"reverse_ppl": 0.1}, "less coverage"),
        ({"faults": ("collapse",)}, "collapse"),
        ({"recited": 0.2}, "copying"),
        ({"passes": 17}, "more passes"),
    ],
)
def test_a_lower_sol_does_not_win_at_any_price(change, objection):
    usual = {"passes": 2, "recited": 0.1}
    honest, near = estimate(2.0, **usual), estimate(0.0, **usual)
    assert verdicts.against(near, honest)["verdict"] == verdicts.BETTER
    assert verdicts.against(honest, near)["verdict"] == verdicts.WORSE
    for pair in [(cheat := estimate(0.0, **usual | change), honest), (honest, cheat)]:
        found = verdicts.against(*pair)
        assert (found["verdict"], found["objections"]) == (verdicts.MIXED, objection)
    assert verdicts.against(estimate(4.0, **usual | change), honest)["verdict"] == verdicts.WORSE


@pytest.mark.parametrize("real, words", [(1.0, "higher than the best"), (3.6, "not be trusted")])
def test_a_model_that_is_ahead_of_real_text_shows_a_bad_reference(real, words):
    known = {"steps": 4, "warnings": [], "data_sol": real, "sol_interval": [2.2, 2.9]}
    rows = [known | {"model": "trigram", "sol": 3.7}, known | {"model": "ours", "sol": 2.5}]
    assert words in next(sentences.of_controls(rows))
