"""Prompts as people type and save them, on the pretrained model."""

import json

import jax
import numpy as np
import pytest
from conftest import ROOT, cli

import fixedpoint_flow as fpf
from fixedpoint_flow.data.spelling import Speller

KEY, PROMPTED = jax.random.key(0), ROOT / "tests/stored/release_2/prompted-66e9bde544"
EVERYDAY = [
    "Good morning, laptop",
    "It’s a naïve “selfie”",
    "pizza",
    "Sushi in 東京 😀 is",
    "OK\tthen",
]


@pytest.fixture(scope="module")
def sotu():
    return fpf.load_run("sotu")


def sampled(run, *flags):
    outcome = cli("--mode=sample", f"--run={run}", "--num_steps=1", *flags)
    assert outcome.status == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]


def from_file(run, file, text, *flags):
    file.write_text(text, encoding="utf-8")
    return sampled(run, f"--prompts={file}", *flags)


@pytest.mark.slow
def test_a_continuation_starts_a_new_word_with_or_without_a_space(sotu):
    bare, spaced = (fpf.generate(KEY, sotu, 32, prompt=p, num_steps=1) for p in ("A tax", "A tax "))
    assert all(text.startswith("A tax") and not text[5].isalnum() for text in sotu.texts(bare))
    assert all(text.startswith("A tax ") for text in sotu.texts(spaced))
    alike = [text[5] == " " for text in sotu.texts(bare)]
    np.testing.assert_array_equal(bare[alike], spaced[alike])
    assert sum(alike) > 16


@pytest.mark.slow
def test_a_file_of_everyday_prompts_comes_back_as_typed(tmp_path):
    typed = [*EVERYDAY, "The nation is strong. " * 12 + "We must"]
    records = [{"prompt": prompt} for prompt in typed]
    records += [
        {"prompt": "We must ", "suffix": suffix} for suffix in ("at home.", " abroad.", ".")
    ]
    lines = from_file("sotu", tmp_path / "a.jsonl", "\n".join(map(json.dumps, records)))
    for line, record in zip(lines, records, strict=True):
        assert line["text"] == record["prompt"] + line["written"] + record.get("suffix", "")
        assert (
            len(line["written"].split()) > 3
            and not line["text"][len(line["prompt"]) - 1 :][:2].isalnum()
        )
    assert [line.get("unread") for line in lines[:5]] == [None, None, None, "東京😀", None]
    assert lines[6]["text"].endswith(" at home.") and "  " not in lines[6]["text"]


def test_a_word_outside_the_vocabulary_is_spelt_in_smaller_tokens(sotu):
    read = {
        "It’s a naïve “selfie”": "selfie",
        "Sushi in 東京 😀 is": "Sushi in",
        "OK\tthen": "then",
    }
    for text in EVERYDAY:
        tokens, _ = sotu.vocabulary.speller.spell(text)
        assert np.isin(tokens, sotu.constants["vocabulary"]).all()
        assert read.get(text, text) in sotu.texts([tokens])[0]


def test_a_character_without_a_token_is_read_as_a_plainer_one(sotu):
    letters = np.concatenate(sotu.tokenizer.encode(list("acefI's") + [" c"]))
    tokens, lost = Speller(sotu.tokenizer, letters).spell("I’s café☕")
    assert (sotu.texts([tokens]), lost) == (["I's cafe"], "☕")


def test_a_long_prompt_needs_no_length_and_leaves_the_others_alone():
    run, long = fpf.load_run(PROMPTED), " ".join(["ba ke lo"] * 5)
    first, second = run.texts(fpf.generate(KEY, run, 2, prompt=["ba", long], suffix="mo"))
    assert second.startswith(long) and second.endswith(" mo") and len(second.split()) == 15 + 4 + 1
    assert first == run.texts(fpf.generate(KEY, run, 2, prompt="ba", suffix="mo"))[0]


@pytest.mark.parametrize(
    "name, text, flags, prompts",
    [
        ("a.csv", "Prompt,A survey\n\nid,prompt\n1,ba\n2,ke\n", [], ["ba", "ke"]),
        ("a.csv", "Text,A survey\n\nid,prompt\n1,ba\n2,ke\n", [], ["ba", "ke"]),
        ("a.csv", "id,prompt\n1,ba\n2,\n,\n3,ke\n", [], ["ba", "", "ke"]),
        ("a.tsv", "\ufeffprompt\tby\r\nba\tx\r\nprompt\tby\r\nke\ty\r\n", [], ["ba", "ke"]),
        ("a.jsonl", '{"src": "ba", "trg": "x"}\n{"src": "ke"}', ["--column=src"], ["ba", "ke"]),
        ("a.csv", 'prompt\nba\n""\n\nke\n', [], ["ba", "", "ke"]),
    ],
    ids=range(6),
)
def test_each_row_of_a_file_gives_one_sample_in_order(name, text, flags, prompts, tmp_path):
    lines = from_file(PROMPTED, tmp_path / name, text, *flags)
    assert [line["prompt"] for line in lines] == prompts


@pytest.mark.parametrize(
    "name, text, words",
    [
        ("a.csv", "id,prompts,source\n1,ba,Ann\n", "it has: id, prompts, source"),
        ("a.csv", "id,question,source\n1,ba,Ann\n", "it has: id, question, source"),
        ("a.csv", "prompt_text,text\nba,ke\n", "it has: prompt_text, text"),
        ("a.jsonl", '{"prompt": "ba"}\n{"note": "ke"}', "line 2 has no column 'prompt'"),
        ("a.txt", "id\tprompt\n1\tba\n", "holds a table"),
        ("a.csv", "question,type\nba,text\nke,image\nlo,text\n", "it has: question, type"),
        ("a.csv", "Set A\nprompt\nba\nSet B\nprompt\nke\n", "line 5 repeats the header"),
    ],
    ids=range(7),
)
def test_no_column_is_guessed(name, text, words, tmp_path):
    (tmp_path / name).write_text(text)
    job = "--mode=sample", f"--run={PROMPTED}", f"--prompts={tmp_path / name}"
    assert cli(*job).is_refusal(words)
