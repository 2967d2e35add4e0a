"""Prompts, gaps and long texts, from trained and from released runs."""

import json

import jax
import numpy as np
import pytest
from conftest import ROOT, cli

import fixedpoint_flow as fpf
from fixedpoint_flow.data import markov
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.runs.writer import Writer
from fixedpoint_flow.tasks.prompting import Canvas

KEY, CHAIN = jax.random.key(0), markov.chain()
STORED = ROOT / "tests" / "stored" / "release_1"
RELEASED = json.loads((STORED / "runs.json").read_text())


def said(states):
    return " ".join(markov.WORDS[state] for state in states)


def released(name, *masks):
    """A stored run, as if it had been trained for these masks."""
    run = fpf.load_run(STORED / RELEASED[name]["folder"])
    return run.amended(prompts=dict(masks=masks, share=0.5, drop=0.0))


def sampled(run, *flags):
    outcome = cli("--mode=sample", f"--run={run}", *flags)
    assert outcome.status == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]


def distances(run, steps, count=512):
    """From the exact law, of the token after a prompt and of one in a gap: means over 8 walks."""
    found = np.zeros((8, 2))
    for number, walk in enumerate(CHAIN.sample(5, 8, 16)):
        at, key = 3 + number, jax.random.key(number)
        after = CHAIN.transitions[walk[at - 1]]
        laws = {"": after, said(walk[at + 1 :]): after * CHAIN.transitions[:, walk[at + 1]]}
        for kind, (suffix, law) in enumerate(laws.items()):
            given = dict(num_steps=steps, prompt=said(walk[:at]), suffix=suffix)
            shares = (
                np.bincount(fpf.generate(key, run, count, **given)[:, at], minlength=24) / count
            )
            found[number, kind] = np.abs(shares - law / law.sum()).sum() / 2
    return found.mean(axis=0)


@pytest.mark.slow
def test_the_oracles_laws_after_a_prompt_and_in_a_gap(prompted):
    student = fpf.load_run(prompted)
    teacher = fpf.load_run(prompted.parent / student.metadata.teacher["teacher"]["id"])
    assert (distances(teacher, 32) < 0.15).all() and (distances(student, 1) < 0.25).all()


@pytest.mark.slow
def test_continuations_score_better_after_their_own_prompts(prompted):
    _, *rows = (prompted / "tables/table2.csv").read_text().splitlines()
    scores = [
        row for row in json.loads((prompted / "results.json").read_text()) if "shuffled_gppl" in row
    ]
    assert len(rows) == len(scores) == 5
    assert all(row["gppl"] < 0.85 * row["shuffled_gppl"] for row in scores)


@pytest.mark.slow
def test_a_file_of_prompts_is_one_batch_and_comes_back_as_typed(prompted, tmp_path):
    typed = ["ba", "ki  lo me", "da da da da da da da da"]
    (file := tmp_path / "prompts.txt").write_text("\r\n\r\n".join(typed), encoding="utf-8-sig")
    devices.over_rows.cache_clear()
    lines = sampled(prompted, f"--prompts={file}", "--suffix= ro  ro", "--num_samples=2")
    assert devices.over_rows.cache_info().currsize == 1
    assert [line["prompt"] for line in lines] == np.repeat(typed, 2).tolist()
    for line in lines:
        assert line["text"] == f"{line['prompt']}{line['written']} ro  ro"
        assert line["text"].split() == said(line["tokens"]).split() and len(line["tokens"]) == 16


@pytest.mark.slow
def test_a_long_text_goes_on_from_its_own_end(prompted):
    start = said(CHAIN.sample(0, 1, 20)[0])
    run = fpf.load_run(prompted)
    tokens = fpf.generate(KEY, run, 64, length=60, prompt=start, suffix="ba")
    assert all(text.startswith(start) and text.endswith("ba") for text in run.texts(tokens))
    # A row that did not read the one before it would start at the unigram's 5 nats.
    assert CHAIN.nll(tokens)[:, 19:-1].mean(axis=0).max() < 3.2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["teacher", "online", "langflow"])
def test_an_empty_mask_gives_the_samples_of_release_1(name):
    run = released(name, "prefix")
    empty = np.zeros((2, run.metadata.length), int)
    tokens, _ = Writer(run).fill(KEY, Canvas(empty + 3, empty > 0))
    np.testing.assert_array_equal(tokens, fpf.generate(KEY, run, 2))


@pytest.mark.slow
def test_a_prefix_has_the_same_contextual_latents_whatever_follows(monkeypatch):
    monkeypatch.chdir(STORED)
    run = released("contextual", "prefix")
    ids = np.random.RandomState(0).randint(20, size=(2, run.metadata.length))
    ids[1, :3] = ids[0, :3]
    first, second = run.latents(ids)
    np.testing.assert_allclose(first[:3], second[:3], atol=1e-6)
    known = np.arange(ids.shape[1]) < [[3], [3]]
    tokens = [Writer(run).fill(KEY, Canvas(a, known))[0] for a in (ids, ids[::-1])]
    np.testing.assert_array_equal(*tokens)


@pytest.mark.slow
@pytest.mark.parametrize("kind, suffix", [("mdlm", "ro"), ("autoregressive", "")])
def test_token_models_follow_a_prompt_with_no_training_for_it(kind, suffix, trained):
    run = fpf.load_run(trained(kind))
    tokens = fpf.generate(KEY, run, 256, prompt="ba ki", suffix=suffix)
    assert all(text.startswith("ba ki") and text.endswith(suffix) for text in run.texts(tokens))
    unprompted = CHAIN.start @ -np.log(CHAIN.transitions[markov.WORDS.index("ki")])
    assert CHAIN.nll(tokens)[:, 1].mean() < 0.6 * unprompted


def test_prompts_that_cannot_work_say_what_to_do(tmp_path):
    run = released("online", "prefix")
    for given, words in [
        (dict(prompt="ba " * 8, length=8), "leaves none to write; shorten it, or raise"),
        (dict(suffix="ba"), "leave the suffix out"),
        (dict(prompt=["ba"]), "give one for each"),
    ]:
        with pytest.raises(ValueError, match=words):
            fpf.generate(KEY, run, 2, **given)
    job = "--mode=sample", f"--run={run.path}"
    assert cli(*job, "--prompt=ba").is_refusal("not trained for prompts", "experiments/prompted.py")
    (empty := tmp_path / "empty.txt").write_text("\n")
    assert cli(*job, f"--prompts={empty}").is_refusal("holds no prompt")


@pytest.mark.parametrize(
    "settings, words",
    [
        (
            ("teacher.latents.kind=contextual", f"teacher.latents.encoder={STORED / 'encoder'}"),
            "give away the gap",
        ),
        (("online.prompt_guidance=2",), "needs a teacher with prompts.drop"),
        (("teacher.prompts.masks=('source',)",), "when data.packing is 'windows'"),
    ],
)
def test_training_that_cannot_work_is_refused(settings, words, tmp_path):
    flags = (f"--config.{setting}" for setting in settings)
    assert cli("--config=prompted:smoke", f"--workdir={tmp_path}", *flags).is_refusal(words)
