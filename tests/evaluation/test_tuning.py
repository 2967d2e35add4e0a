"""The search over a sampler's settings."""

import math

import hypothesis
from hypothesis import strategies as st

from fixedpoint_flow.evaluation import tuning
from fixedpoint_flow.support.options import NonNegative, Option, Positive, Share

KNOWN = {
    "num_steps": Option(int, 4),
    "heat": Option(Positive, 1.0),
    "renoise": Option(Share, 0.0),
    "tol": Option(Positive, 0.1),
    "frequency_penalty": Option(NonNegative, 0.0),
    "temperature": Option(Positive, 1.0),
}
START = {name: option.default for name, option in KNOWN.items()} | {"length": 64}


def test_only_free_floats_that_keep_the_passes_are_moved():
    moves = tuning.moves_for(KNOWN, START, fixed={"temperature"}, first="heat")
    assert list(moves) == ["heat", "frequency_penalty", "renoise"]
    assert moves["frequency_penalty"].of(0.0, 1) == 0.15


@hypothesis.given(st.floats(0.4, 2.5), st.integers(0, 40))
def test_a_search_keeps_to_its_trials_and_limits_and_returns_its_best(best, trials):
    seen = []

    def cost(changes):
        values = START | changes
        assert 0 <= values["renoise"] <= 1
        seen.append((math.log(values["temperature"] / best) ** 2 - values["renoise"], changes))
        return seen[-1][0]

    moves = tuning.moves_for(KNOWN, START, fixed={"heat", "frequency_penalty"})
    found = tuning.search(cost, START, moves, trials)
    assert len(seen) == (trials if trials > 1 else 0) or len(seen) > 15
    assert len(seen) <= trials and found == min(seen, key=lambda s: s[0], default=(0, {}))[1]
    if trials >= 16:
        assert found["renoise"] == 1 and abs(math.log((START | found)["temperature"] / best)) < 0.1
