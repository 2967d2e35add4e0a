"""Training, validation and test data."""

import collections
import json
import shutil
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from conftest import BIGRAM, STORED_RUNS, STORED_TEACHER, cli
from hypothesis import strategies as st

import fixedpoint_flow as fpf
from fixedpoint_flow.data import packing, splits
from fixedpoint_flow.data.store import Store
from fixedpoint_flow.tasks import base as tasks
from fixedpoint_flow.tasks.corpus import Corpus


def store_of(documents, **index):
    tokens = np.concatenate([[*document, 0] for document in documents]).astype("<u4")
    known = {"end_of_text": 0, "source": "made up", "train_tokens": len(tokens) * 9 // 10}
    return Store(Path(), known | index, tokens)


def documents_in(stream):
    tokens = stream[:]
    return [tuple(d[:-1]) for d in np.split(tokens, np.flatnonzero(tokens == 0) + 1)[:-1]]


def made_up(seed, count=600, different=200):
    random = np.random.RandomState(seed)
    kinds = [tuple(random.randint(1, 1000, random.randint(3, 12))) for _ in range(different)]
    return [kinds[i] for i in random.randint(different, size=count)]


@hypothesis.given(st.integers(0, 1000))
def test_every_document_is_in_one_part_with_all_its_copies_whatever_their_order(seed):
    documents = made_up(seed)
    parts = [documents_in(part) for part in splits.by_hash(store_of(documents), 8)[1:]]
    assert collections.Counter(sum(parts, [])) == collections.Counter(documents)
    assert sum(len(set(part)) for part in parts) == len(set(documents))
    assert all(0.07 < len(part) / len(documents) < 0.15 for part in parts[1:])
    backwards = splits.by_hash(store_of(documents[::-1]), 8)
    assert documents_in(backwards.test) == parts[2][::-1]


def test_one_long_document_is_held_out_in_blocks_from_all_over():
    corpus = Corpus(store_of([range(1, 400_001)]), 16, tasks.resolve("windows"))
    parts = [part[:][part[:] > 0] for part in corpus.split[1:]]
    np.testing.assert_array_equal(np.sort(np.concatenate(parts)), np.arange(1, 400_001))
    for part in parts[1:]:
        assert len(part) == pytest.approx(20_000, rel=0.06)
        assert np.histogram(part, 3, (0, 400_000))[0].all()
    for rows in (corpus.train, *corpus.held_out.values()):  # No row joins two blocks.
        assert (np.diff(rows.read(np.arange(rows.count))) == 1).all()


def test_a_source_is_on_one_side_with_all_its_targets():
    pairs = zip(made_up(0), made_up(1), strict=True)
    store = store_of([text for pair in pairs for text in pair], pairs=True)
    split = Corpus(store, 64, tasks.resolve("pairs")).split
    sources = [set(documents_in(part)[::2]) for part in split[1:]]
    assert all(sources) and sum(map(len, sources)) == len(set(made_up(0)))


@hypothesis.given(
    st.lists(st.integers(0, 50), min_size=2, max_size=12), st.integers(0, 60), st.integers(0, 60)
)
def test_a_stream_reads_as_its_stretches_joined(edges, start, stop):
    starts, stops = np.sort(edges[: len(edges) // 2 * 2]).reshape(-1, 2).T
    joined = np.concatenate([np.arange(a, b) for a, b in zip(starts, stops, strict=True)])
    stream, places = splits.Stream(np.arange(50), starts, stops), np.arange(len(joined))[::-1]
    assert stream[start:stop].tolist() == joined[start:stop].tolist()
    assert len(stream) == len(joined) and stream[places].tolist() == joined[places].tolist()


def test_the_reference_starts_anywhere_in_a_document_as_training_rows_do():
    rows = packing.Windows(store_of([range(1, 28)] * 2000).tokens, 8, 0)
    firsts = rows.read(rows.spread(400))[:, 0]
    assert len(firsts) == 400 and np.mean(firsts == 1) < 0.1
    assert firsts.mean() == pytest.approx(10.5, abs=1)


def test_one_line_repeated_cannot_be_split_by_hash(caplog):
    store, task = store_of([range(1, 9)] * 200), tasks.resolve("windows")
    assert Corpus(store, 8, task).split.name == "end" and "too few different" in caplog.text
    with pytest.raises(ValueError, match="data.split=end"):
        Corpus(store, 8, task, "hash")


@pytest.mark.slow
def test_a_given_run_brings_its_split_and_another_is_refused(on_stored, tmp_path):
    given, elsewhere = f"--config.teacher.run={STORED_TEACHER.name}", tmp_path / "elsewhere"
    settings = dict(s.split("=", 1) for s in STORED_RUNS["teacher"]["settings"])
    data = {key: value for key, value in settings.items() if key.startswith("data.")}
    more = {"teacher.init": STORED_TEACHER, "teacher.steps": 1, "compute.watch.times": 0}
    assert (
        fpf.train("teacher:smoke", data | more, workdir=elsewhere).manifest["data"]["split"]
        == "end"
    )
    flags = [f"--config.{key}={value}" for key, value in data.items()]
    outcome = on_stored("teacher", [], given, *flags, "--config.data.split=hash")
    assert outcome.is_refusal("has seen text that data.split=hash holds out")


@pytest.mark.slow
def test_a_workdir_keeps_the_split_of_its_older_runs(tmp_path):
    def train(workdir, *flags):
        job = f"--config={BIGRAM}", "--config.teacher.steps=2", f"--workdir={tmp_path / workdir}"
        folder = cli(*job, *flags).folder
        return folder, json.loads((folder / "manifest.json").read_text())

    folder, manifest = train("new", "--config.data.split=end")
    old = shutil.copytree(folder, tmp_path / "old" / folder.name)
    assert train("new")[1]["data"]["split"] == "hash"
    del manifest["data"]["split"], manifest["config"]["data"]["split"]
    (old / "manifest.json").write_text(json.dumps(manifest))
    assert train("old")[0] == old
    assert train("old", "--config.seed=1")[1]["data"]["split"] == "end"
