"""Preparing a corpus goes on after an interruption, and leaves nothing hidden."""

import dataclasses
import os
import signal

import pytest

from fixedpoint_flow.data import preparing, sources, streaming
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import Stopped

MARKOV = sources.resolve("markov", Reading())


def interrupted(source, after):
    def documents():
        for number, part in enumerate(source.documents()):
            if number == after:
                os.kill(os.getpid(), signal.SIGTERM)
            yield part

    return dataclasses.replace(source, documents=documents)


@pytest.fixture
def output(tmp_path, monkeypatch):
    """The place of a store, three quarters of which were prepared before a SIGTERM."""
    monkeypatch.setattr(streaming, "_BATCH_BYTES", 2**13)
    monkeypatch.setattr(preparing, "_SECONDS_BETWEEN_SAVES", 0)
    with pytest.raises(Stopped):
        preparing.prepare(interrupted(MARKOV, after=150), tmp_path / "store")
    assert [folder.name for folder in tmp_path.iterdir()] == ["store.partial"]
    return tmp_path / "store"


def test_the_same_command_tokenises_only_the_rest(output, monkeypatch):
    with (output.with_suffix(".partial") / "tokens.bin").open("ab") as file:
        file.write(b"written after the last save")
    encode, texts = Tokenizer.encode, []
    monkeypatch.setattr(Tokenizer, "encode", lambda self, t: texts.extend(t) or encode(self, t))
    resumed = preparing.prepare(MARKOV, output)
    assert 50 <= len(texts) <= 65
    assert resumed.index == preparing.prepare(MARKOV, output.with_name("unbroken")).index
    assert {file.name for file in output.iterdir()} == {
        "store.json",
        "tokens.bin",
        "tokenizer.json",
    }
    assert not output.with_suffix(".partial").exists()


def test_a_text_that_has_changed_starts_again(output):
    changed = dataclasses.replace(MARKOV, documents=lambda: reversed(list(MARKOV.documents())))
    found, expected = (preparing.prepare(changed, o) for o in (output, output.with_name("other")))
    assert found.index == expected.index


def test_a_users_folder_of_that_name_is_left_alone(tmp_path):
    (tmp_path / "store.partial").mkdir()
    (notes := tmp_path / "store.partial/notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="already exists"):
        preparing.prepare(MARKOV, tmp_path / "store")
    assert notes.read_text() == "mine"


def test_a_sigterm_removes_any_draft(tmp_path):
    with pytest.raises(Stopped), files.staged(tmp_path / "file") as draft:
        draft.write_text("half")
        signal.raise_signal(signal.SIGTERM)
    assert not list(tmp_path.iterdir()) and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
