"""The n-gram controls, and gPPL at the data's entropy."""

import dataclasses
import math

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import fixedpoint_flow as fpf
from fixedpoint_flow.data import markov, preparing
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.jobs.evaluate import scoring_for
from fixedpoint_flow.runs import workdir
from fixedpoint_flow.scores import controls, curves
from fixedpoint_flow.support.options import Range
from fixedpoint_flow.tasks import base as tasks
from fixedpoint_flow.tasks.corpus import Corpus


def ngrams(folder, words):
    markov.tokenizer().save(folder / "words")
    (file := folder / "a.txt").write_text(" ".join(markov.WORDS[i] for i in words))
    prepared = preparing.obtain(str(file), folder, Reading(tokenizer=str(folder / "words")))
    return controls.NGrams(Corpus(prepared, 8, tasks.resolve("windows"), "end"))


@pytest.mark.parametrize("temperature, share", [(1.0, 3 / 4), (0.5, 9 / 10), (1e-3, 1.0)])
def test_a_temperature_is_a_power_of_the_counts(temperature, share, tmp_path):
    rows = ngrams(tmp_path, [0, 1, 0, 1, 0, 1, 0, 2] * 500).sample(2, 4000, 0, temperature)
    assert np.mean(rows[:, 1:][rows[:, :-1] == 0] == 1) == pytest.approx(share, abs=0.01)
    assert (rows[:, 1:][rows[:, :-1] != 0] == 0).all()


def test_a_frequency_penalty_lowers_a_logit_for_each_earlier_use(tmp_path):
    rows = ngrams(tmp_path, [0, 1, 2, 3] * 500).sample(1, 6000, 0, frequency_penalty=math.log(3))
    assert np.mean(rows[:, 1] == rows[:, 0]) == pytest.approx(1 / 10, abs=0.015)


def test_only_a_trigram_remembers_two_tokens(tmp_path):
    model = ngrams(tmp_path, [0, 1, 0, 2] * 500)
    for n, wrong in [(2, 0.5), (3, 0.0)]:
        rows = model.sample(n, 2000, 0)
        repeats = (rows[:, 2:] == rows[:, :-2])[rows[:, :-2] > 0]
        assert repeats.mean() == pytest.approx(wrong, abs=0.03)


@hypothesis.given(st.floats(-0.8, 0.8), st.floats(0.3, 1.0))
def test_a_bracket_is_narrow_and_holds_the_target(target, slope):
    ends = curves.bracket(lambda value: slope * math.log(value), 1.0, target, Range(0))
    low, high = sorted(slope * math.log(value) for value in ends)
    assert low <= target <= high and 0.015 <= high - low <= 0.06


def test_a_curve_that_falls_short_gives_its_nearest_point_within_the_limits():
    assert curves.bracket(math.log, 1.0, 5.0, Range(0, 3)) == [2.5]
    assert curves.bracket(lambda value: -abs(value - 1.25), 1.0, 5.0, Range(0)) == [1.25]


@pytest.mark.parametrize("reach, option", [(1.0, "noise_factor"), (0.0, "rarity")])
def test_a_flow_takes_rarity_only_where_its_noise_falls_short(reach, option, teacher, monkeypatch):
    def sample(self, run, sampler, for_trial):
        """Each text has as many different words as the two options allow."""
        words = min(round(4 * sampler["noise_factor"] ** reach * sampler["rarity"]), 16)
        return {"texts": [" ".join(np.resize(markov.WORDS[:words], 16))] * 4, "passes": 1}

    run = fpf.load_run(teacher)
    run = dataclasses.replace(run, model=run.model.resized(decoder="nearest"))
    monkeypatch.setattr(Evaluator, "_sample", sample)
    evaluator = Evaluator(scoring_for(run), workdir.corpus_of(teacher, run.metadata))
    row = evaluator.measure("teacher", run)
    assert row["matched"] and all(option in point for point in row["curve"])
