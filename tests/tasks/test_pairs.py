"""Pairs of a source and a target: reading, rows, scores and training."""

import json

import numpy as np
import pytest
from conftest import UNWATCHED, cli

from fixedpoint_flow.data import markov, preparing
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.tasks import base as tasks
from fixedpoint_flow.tasks.corpus import Corpus

WORDS = markov.WORDS[:6]
READING = Reading(column="source", target_column="target", tokenizer=markov.NAME)
PAIRS = [
    (f"{a} {b} {c}", f"{b} {a}" if c in WORDS[:3] else a)
    for a in WORDS
    for b in WORDS
    for c in WORDS
]
np.random.RandomState(0).shuffle(PAIRS)


def as_table(path, rows=PAIRS):
    lines = ["Target;Source", *(f"{target};{source}" for source, target in rows), ";"]
    path.write_text("\r\n".join(lines), encoding="utf-8-sig")
    return str(path)


def test_every_kind_of_file_gives_a_row_for_each_pair(tmp_path):
    lines = (json.dumps({"source": source, "target": target}) for source, target in PAIRS)
    (file := tmp_path / "pairs.jsonl").write_text("\n\n".join(lines))
    one, other = (
        preparing.obtain(n, tmp_path, READING) for n in (str(file), as_table(tmp_path / "a.csv"))
    )
    assert one.index["digest"] == other.index["digest"]
    corpus = Corpus(one, 8, tasks.resolve("pairs"))
    parts = corpus.train, *corpus.held_out.values()
    rows = np.concatenate([part.read(np.arange(part.count)) for part in parts])
    assert sorted(one.tokenizer.decode(rows)) == sorted("\n".join(pair) for pair in PAIRS)
    assert (rows[:, 6:] == one.tokenizer.end).all()
    assert Corpus(one, 8, tasks.resolve("pairs"), "end").held_out["test"].count in (21, 22)
    for length, packing, words in [(6, "pairs", "length of 7"), (8, "windows", "must be pairs")]:
        with pytest.raises(ValueError, match=words):
            Corpus(one, length, tasks.resolve(packing))


def test_half_a_pair_and_a_plain_file_are_refused(tmp_path):
    with pytest.raises(ValueError, match="line 3 has no target"):
        preparing.obtain(
            as_table(tmp_path / "a.csv", [PAIRS[0], ("ba", ""), *PAIRS]), tmp_path, READING
        )
    with pytest.raises(ValueError, match="pairs need two columns"):
        preparing.obtain(as_table(tmp_path / "a.txt"), tmp_path, READING)


@pytest.mark.slow
def test_one_step_writes_targets_of_the_right_length_for_new_sources(tmp_path):
    data = dict(source=as_table(tmp_path / "a.csv"), tokenizer=markov.NAME, length=8)
    flags = [f"--config.data.{key}={value}" for key, value in data.items()]
    quiet = UNWATCHED, "--config.teacher.eval_steps=(2,)", "--config.online.eval_steps=(1,)"
    run = cli("--config=pairs:smoke", f"--workdir={tmp_path}", *quiet, *flags).folder
    rows = {(r["model"], r["steps"]): r for r in json.loads((run / "results.json").read_text())}
    assert rows["online", 1]["exact_match"] >= 90
    job, (source, target) = ("--mode=sample", f"--run={run}", "--num_steps=1"), PAIRS[-1]
    line = json.loads(cli(*job, f"--prompt={source}", "--num_samples=1").out)
    assert (line["text"], line["written"]) == (f"{source}\n{target}", target)
    assert cli(*job).is_refusal("give each source as a prompt")
