"""Ways to cheat a score, none of which may be found better than an honest model."""

import jax
import numpy as np
import pytest

import fixedpoint_flow as fpf
from fixedpoint_flow.data import markov, preparing
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.evaluation import verdicts
from fixedpoint_flow.evaluation.verdicts import Estimate
from fixedpoint_flow.scores import controls, sol
from fixedpoint_flow.scores.judge import DEFAULT, TrueChain, load_judge
from fixedpoint_flow.scores.scoring import Scorer
from fixedpoint_flow.tasks import base as tasks
from fixedpoint_flow.tasks.corpus import Corpus


def cheats(corpus, honest, greedy):
    """Gives as many rows of each cheat as the honest model has."""
    random, count = np.random.RandomState(0), len(honest)
    real = corpus.train.read(corpus.train.choose(1, 0, count))
    places = np.arange(2 * corpus.length)
    thinned = np.c_[real, random.permutation(real)][:, places % 6 < 5][:, : corpus.length]
    return {
        "a tuned bigram": controls.NGrams(corpus).sample(2, count, 0, 0.6, 1.5),
        "a few real rows": real[random.randint(16, size=count)],
        "a pool of four texts": honest[random.randint(4, size=count)],
        "the judge's greedy text": greedy(real[:, :1]),
        "shuffled real rows": np.array([random.permutation(row) for row in real]),
        "training rows": real,
        "training rows without every sixth token": thinned,
    }


def verdicts_on(cheating, honest, scorer):
    """Gives each cheat the best odds: no error from seeds widens the interval."""

    def estimate(rows):
        texts = scorer.training.tokenizer.decode(rows)
        return Estimate.of([scorer.score(texts) | {"passes": 1, "weights": "the same"}])

    baseline = estimate(honest)
    return {name: verdicts.against(estimate(rows), baseline) for name, rows in cheating.items()}


def test_no_cheat_wins_on_the_markov_chain(tmp_path):
    store = preparing.obtain(markov.NAME, tmp_path, Reading())
    corpus, steps = Corpus(store, 16, tasks.resolve("windows")), markov.chain().transitions
    honest = markov.Chain.of(0.95 * steps + 0.05 / len(steps)).sample(5, 256, 16)

    def greedy(rows):
        return rows if rows.shape[1] == 16 else greedy(np.c_[rows, steps[rows[:, -1]].argmax(1)])

    scorer = Scorer(TrueChain(), sol_slices=sol.QUICK_SLICES).beside(corpus, 256, "test")
    true = {"the true chain": markov.chain().sample(5, 256, 16)}
    found = verdicts_on(cheats(corpus, honest, greedy) | true, honest, scorer)
    winners = [name for name, row in found.items() if row["verdict"] == verdicts.BETTER]
    assert winners == ["the true chain"], found


@pytest.mark.slow
def test_no_cheat_beats_the_pretrained_teacher(tmp_path):
    torch, run = pytest.importorskip("torch"), fpf.load_run("sotu-teacher")
    store = preparing.obtain("sotu", tmp_path, Reading(tokenizer=run.tokenizer))
    corpus = Corpus(store, 32, tasks.resolve("windows"))
    honest = fpf.generate(jax.random.key(0), run, 48, num_steps=8)

    def greedy(rows):
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(DEFAULT)
        return model.generate(torch.tensor(rows).long(), min_length=32, max_length=32).numpy()

    scorer = Scorer(load_judge(DEFAULT), "text", sol_slices=sol.QUICK_SLICES)
    found = verdicts_on(cheats(corpus, honest, greedy), honest, scorer.beside(corpus, 48, "test"))
    assert verdicts.BETTER not in [row["verdict"] for row in found.values()], found
    assert found["the judge's greedy text"]["verdict"] == verdicts.WORSE
