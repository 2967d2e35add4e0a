"""Scores, their warnings, and the oracle."""

import itertools
import json
import math

import jax
import numpy as np
import pytest
from conftest import cli

import fixedpoint_flow as fpf
from fixedpoint_flow.data import markov, sotu
from fixedpoint_flow.scores import curves, metrics
from fixedpoint_flow.scores.copying import TrainingText
from fixedpoint_flow.scores.judge import DEFAULT, load_judge
from fixedpoint_flow.scores.oracle import Oracle, transition_distance
from fixedpoint_flow.spaces.table import random_table


@pytest.fixture(scope="module")
def prose():
    """48 real passages of 32 tokens."""
    tokenizer = load_judge(DEFAULT).tokenizer
    paragraphs = [text for text in sotu.paragraphs() if len(text) > 300]
    rows = tokenizer.encode(paragraphs[:: len(paragraphs) // 48][:48])
    return tokenizer.decode([row[:32] for row in rows])


@pytest.fixture
def saved(tmp_path):
    def save(texts):
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
        file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return file

    return save


def score(*flags):
    outcome = cli("--mode=score", *flags)
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def warned(scores):
    return {text.partition(":")[0] for text in scores["warnings"]}


def walks(seed, count=32, length=24):
    return markov.tokenizer().decode(markov.chain().sample(seed, count, length))


@pytest.mark.slow
def test_held_out_text_gets_no_warning(prose, saved):
    samples, real = f"--samples={saved(prose[:16])}", saved(prose[16:])
    assert score(samples)["warnings"] == []
    scores = score(samples, f"--reference={real}", f"--training={real}")
    assert scores["warnings"] == [] and scores["copied"] == 0
    assert scores["gppl_interval"][0] < scores["gppl"] < scores["gppl_interval"][1]


def test_one_passage_as_every_sample_is_collapse(prose, saved):
    assert warned(score(f"--samples={saved(prose[:1] * 8)}")) == {"collapse"}


def test_a_loop_of_common_tokens_has_low_entropy(saved):
    words = np.random.RandomState(0).choice(["the", "of", "and", "to", ","], (8, 32))
    assert "low entropy" in warned(score(f"--samples={saved(map(' '.join, words))}"))


@pytest.mark.slow
def test_a_repeated_phrase_is_repetition(prose, saved):
    texts = [" ".join(text.split()[:9] * 3) for text in prose[:8]]
    assert "repetition" in warned(score(f"--samples={saved(texts)}"))


def test_the_training_text_is_copying(prose, saved):
    flags = f"--samples={saved(prose[:8])}", f"--training={saved(prose)}"
    assert warned(score(*flags)) == {"copying"}


def test_a_copy_is_found_though_tokens_are_changed_or_left_out():
    tokenizer, random = markov.tokenizer(), np.random.RandomState(0)
    stream = random.randint(len(markov.WORDS), size=4096)
    training, rows = TrainingText(tokenizer, stream), stream.reshape(-1, 64)
    changed = np.where(np.arange(64) % 4 == 3, random.permutation(rows), rows)
    collage = stream[8 * random.permutation(512)[:, None] + np.arange(8)].reshape(-1, 64)
    assert training.recited(tokenizer.decode(collage)) == 1
    for copies in map(tokenizer.decode, (changed, rows[:, np.arange(64) % 6 > 0])):
        assert training.copied(copies) < 0.05 and training.recited(copies) == 1
    others = tokenizer.decode(random.randint(len(markov.WORDS), size=(64, 64)))
    assert training.recited(others) == training.recited(["ba be"]) == 0


def test_empty_files_are_refused_and_empty_samples_counted(saved):
    for texts in ([], ["", " "]):
        assert cli("--mode=score", f"--samples={saved(texts)}").is_refusal("nothing to score")
    clean, padded = (
        score(f"--samples={saved(walks(0) + extra)}", "--judge=markov") for extra in ([], ["", " "])
    )
    assert padded == clean | {"empty": 2}


def test_long_samples_are_cut_at_the_judges_context(saved):
    long = walks(0, 2, 1100)
    cut = [" ".join(text.split()[:1024]) for text in long]
    found, expected = (score(f"--samples={saved(t)}", "--judge=markov") for t in (long, cut))
    assert found == expected | {"truncated": 2}


def test_text_files_score_as_json_lines_do(saved, tmp_path):
    jsonl = saved(walks(0))
    (tmp_path / "a.TXT").write_bytes("\r\n\r\n".join(walks(0)).encode("utf-8-sig"))
    both = [score(f"--samples={file}", "--judge=markov") for file in (jsonl, tmp_path / "a.TXT")]
    assert both[0] == both[1]


def test_the_chains_own_text_scores_its_entropy_rate(saved):
    start, steps = markov.chain()
    scores = score(f"--samples={saved(walks(0, 200, 100))}", "--judge=markov")
    assert math.log(scores["gppl"]) == pytest.approx(-start @ (steps * np.log(steps)).sum(1), 0.02)


def test_mauve_tells_real_text_from_other_text(saved):
    pytest.importorskip("mauve")
    flags = "--judge=markov", "--mauve", f"--reference={saved(walks(0, 200))}"
    other = ["ba be " * 12] * 200
    same, different = (score(f"--samples={saved(t)}", *flags) for t in (walks(1, 200), other))
    assert same["mauve"] > 0.8 > 0.3 > different["mauve"]


def test_statistics_have_their_closed_forms():
    assert metrics.entropy([1, 1, 2, 3]) == pytest.approx(1.5 * math.log(2))
    assert metrics.repetition([1, 2, 1, 2, 1, 2, 1]) == 0.5
    assert metrics.self_bleu([[1, 2, 3, 4, 5]] * 2) == 1
    overlap = metrics.self_bleu([[1, 2, 3, 4, 5], [1, 2, 3, 4, 6]])
    assert overlap == pytest.approx((4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)


def test_gppl_at_an_entropy_is_interpolated_and_never_extrapolated():
    points = [{"entropy": 3.2, "gppl": 400.0}, {"entropy": 3.0, "gppl": 100.0}]
    assert list(curves.at_entropy(points, 3.1).values()) == pytest.approx([200, 3.1, True])
    assert list(curves.at_entropy(points, 3.5).values()) == pytest.approx([400, 3.2, False])


def test_the_bootstrap_interval_is_two_standard_errors_wide_on_each_side():
    values = np.random.RandomState(1).normal(size=400)
    expected = values.mean() + np.array([-1.96, 1.96]) * values.std() / 20
    np.testing.assert_allclose(metrics.bootstrap(values, np.ones(400)), expected, atol=0.012)


@pytest.mark.parametrize("t", [0.0, 0.3, 0.8])
def test_the_oracle_matches_enumeration(t):
    random = np.random.RandomState(0)
    chain = markov.Chain.of(random.dirichlet(np.ones(3), 3))
    table, x = random.normal(size=(3, 2)), random.normal(size=(4, 2))
    paths = np.array(list(itertools.product(range(3), repeat=4)))
    weights = chain.start[paths[:, 0]] * np.exp(-chain.nll(paths).sum(1))
    weights *= np.exp(-((x - t * table[paths]) ** 2).sum((1, 2)) / (2 * (1.5 * (1 - t)) ** 2))
    expected = np.tensordot(weights / weights.sum(), table[paths], 1)
    found = Oracle(chain, table, 1.5).denoise(x[None], t, None)
    np.testing.assert_allclose(found[0], expected, atol=1e-5)


def test_the_oracles_flow_recovers_the_chain_as_steps_grow():
    chain, key = markov.chain(), jax.random.key(0)
    oracle = Oracle(chain, random_table(len(markov.WORDS), 8), 1.0)
    x0, distances = jax.random.normal(key, (512, 16, 8)), []
    for steps in (2, 8, 64):
        x = fpf.sample_flow(key, oracle.denoise, x0, fpf.time_grid(steps), noise_scale=1.0).x
        distances.append(transition_distance(chain, np.asarray(oracle.nearest(x))))
    assert distances == sorted(distances, reverse=True)
    assert distances[-1] < 1.3 * transition_distance(chain, chain.sample(0, 512, 16))
