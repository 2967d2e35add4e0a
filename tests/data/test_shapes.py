"""The shapes that pairs come in, and tokenizers that are trained on a user's text."""

import csv
import itertools
import json
import tempfile
from pathlib import Path

import hypothesis
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from conftest import cli
from hypothesis import strategies as st

from fixedpoint_flow.data import generated, nested, preparing, sources
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.data.examples import Examples

PAIRS = [(f"Kettle {n} is hot, dear.", f"Kessel {n} ist heiß.") for n in range(6)]
NAMED, NUMBERED = ("source", "target"), ("0", "1")


def read(name, columns=NAMED, **settings):
    reading = Reading(
        column=columns[0], target_column=columns[1], tokenizer="characters", **settings
    )
    texts = [text for text, _ in sources.resolve(name, reading).documents()]
    return list(zip(texts[::2], texts[1::2], strict=True))


def table(path, rows, delimiter=",", encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows(rows)
    return str(path)


def lines(path, texts, end="\n"):
    path.write_bytes("".join(text + end for text in texts).encode())
    return str(path)


def every_shape(folder, pairs):
    """Yields the name and the settings of the same pairs in each shape."""
    inner = [{"pair": {"en": a, "de": b}, "id": 1} for a, b in pairs]
    chats = [
        {"messages": [dict(role="user", content=a), dict(role="assistant", content=b)]}
        for a, b in pairs
    ]
    paths, roles = ("pair.en", "pair.de"), ("messages.user", "messages.assistant")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(inner), folder / "n.parquet")
    targets = lines(folder / "p.de", [*(b for _, b in pairs), ""], "\r\n")
    yield table(folder / "a.csv", [NAMED, *pairs]), NAMED, ""
    yield table(folder / "b.csv", [*pairs, ("", "")], ";", "utf-8-sig"), NUMBERED, ""
    yield table(folder / "c.txt", [(b, "x", a) for a, b in pairs], "\t"), ("2", "0"), ""
    yield table(folder / "pandas.csv", [NUMBERED, *pairs]), NUMBERED, ""
    yield lines(folder / "l.jsonl", map(json.dumps, pairs)), NUMBERED, ""
    yield lines(folder / "n.jsonl", map(json.dumps, inner)), paths, ""
    yield str(folder / "n.parquet"), paths, ""
    yield lines(folder / "chat.json", [json.dumps(chats)]), roles, ""
    yield lines(folder / "p.en", (a for a, _ in pairs)), ("text", ""), targets
    yield (lambda: pairs), NAMED, ""


TEXTS = st.text('ab ,;"é鸭', min_size=4, max_size=9).map(lambda text: f"x{text}y")


@hypothesis.settings(max_examples=6)
@hypothesis.given(st.lists(st.tuples(TEXTS, TEXTS), min_size=3, max_size=6))
def test_the_same_pairs_give_the_same_digest_in_every_shape(pairs):
    with tempfile.TemporaryDirectory() as folder:
        digests = set()
        for name, (column, target), targets in every_shape(Path(folder), pairs):
            reading = Reading(
                column=column, target_column=target, target_source=targets, tokenizer="characters"
            )
            store = preparing.obtain(name, Path(folder, "stores"), reading)
            assert Examples(store).texts(np.ones(len(pairs), bool)) == list(map(list, pairs)), name
            digests.add(store.index["digest"])
        assert len(digests) == 1


@pytest.mark.parametrize("delimiter", ["\t", ";"])
def test_a_table_with_no_header_and_no_quotes_keeps_its_commas_and_its_first_row(
    delimiter, tmp_path
):
    rows = [*PAIRS[:1], *((a.replace(",", ""), b) for a, b in PAIRS[1:]), ("0", "1")]
    assert read(lines(tmp_path / "a.txt", map(delimiter.join, rows)), NUMBERED) == rows


@pytest.mark.parametrize(
    "rows, words",
    [
        (["source\ttarget", "a\tb"], "seems to have a header"),
        (["en\tde", "a dog\tein Hund"], "seems to have a header"),
        (["0,1", "1,2", "2,3"], "a header or an example"),
        (["My title", *["a\tb"] * 5], "line 1 has 1 field"),
        (["a, b;c"] * 3, "commas or by semicolons"),
        (["one column"] * 3, "has 1 column"),
    ],
)
def test_a_table_with_no_header_names_what_is_in_doubt(rows, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        read(lines(tmp_path / "a.txt", rows), NUMBERED)


def test_parallel_files_that_do_not_line_up_are_refused(tmp_path):
    source = lines(tmp_path / "a.en", "abc")
    for targets, words in [
        ("ab", "3 lines and .* has 2"),
        (["a", "", "c"], "line 2 has no target"),
    ]:
        with pytest.raises(ValueError, match=words):
            read(source, target_source=lines(tmp_path / "a.de", targets))


def test_a_stray_carriage_return_ends_no_line_of_parallel_files(tmp_path):
    source, targets = (
        lines(tmp_path / "a.en", ["a\rb", "c"]),
        lines(tmp_path / "a.de", ["x", "y\rz"]),
    )
    assert read(source, target_source=targets) == [("a\rb", "x"), ("c", "y\rz")]


def test_a_pair_that_holds_the_end_token_is_refused_and_shifts_no_other(tmp_path):
    pairs, reading = [*PAIRS, ("a", "b <|endoftext|> c")], Reading(tokenizer=r"regex:\S+|\s")
    with pytest.raises(ValueError, match="the token that ends one"):
        Examples(preparing.obtain(lambda: pairs, tmp_path, reading))


def test_the_target_of_a_chat_is_its_last_reply(tmp_path):
    roles = ("system", "user", "assistant", "user", "assistant")
    turns = [dict(role=role, content=text) for role, text in zip(roles, "abcde", strict=True)]
    file = lines(tmp_path / "a.jsonl", [json.dumps({"messages": turns})])
    assert read(file, ("messages.user", "messages.assistant")) == [("a\nb\nc\nd", "e")]
    assert nested.flattened({"m": turns[:2]})["m.user"] == "a\nb"
    with pytest.raises(ValueError, match="it has: messages.user, messages.assistant"):
        read(file)


def test_lines_that_are_lists_say_so(tmp_path):
    file = lines(tmp_path / "a.jsonl", (json.dumps([a]) for a, _ in PAIRS))
    job = "--mode=prepare", f"--source={file}", f"--output={tmp_path}/s", "--tokenizer=characters"
    assert cli(*job).is_refusal("line 1 holds a list")
    assert json.loads(cli(*job, "--column=0").out)["documents"] == 6


@pytest.mark.parametrize(
    "generator, words",
    [
        (lambda: (str(n) for n in np.random.rand(30)), "other examples each time"),
        (lambda: ["a", ("b", "c")], "example 2 has 2 parts"),
        (lambda: [[1, 2]], "type int, not text"),
        (lambda: (str(1 // n) for n in (1, 0)), "test_shapes.py, line .*ZeroDivision"),
        (lambda: itertools.repeat("a"), "from 1 to 100 examples"),
    ],
)
def test_a_faulty_generator_names_its_fault(generator, words, monkeypatch):
    monkeypatch.setattr(generated, "MOST_EXAMPLES", 100)
    with pytest.raises(ValueError, match=words):
        sources.resolve(generator, Reading())


def test_subwords_have_the_count_asked_for_spell_any_text_and_are_the_same_each_time(tmp_path):
    texts = [" ".join(words) for words in itertools.permutations(PAIRS[0][0].split())]
    names = (lines(tmp_path / name, texts) for name in "ab")
    one, other = (preparing.obtain(n, tmp_path / "s", Reading(tokenizer="bpe:270")) for n in names)
    assert one.path != other.path and one.tokenizer.content == other.tokenizer.content
    assert one.tokenizer.size == 270 and len(one.tokens) < sum(map(len, texts)) * 0.7
    assert one.tokenizer.decode(one.tokenizer.encode(["鸭 é\tnew"])) == ["鸭 é\tnew"]


def test_a_pattern_gives_a_token_for_each_match_and_is_trained_once(tmp_path, monkeypatch):
    name = lines(tmp_path / "a.txt", ["C[NH3+]Cl", "CC(=O)[O-]"] * 3)
    reading = Reading(tokenizer=r"regex:\[[^]]*\]|Cl|.")
    tokenizer = preparing.obtain(name, tmp_path / "s", reading).tokenizer
    assert [piece for _, piece in tokenizer.cut("Cl[O-]C")] == ["Cl", "[O-]", "C"]
    assert tokenizer.decode(tokenizer.encode(["Cl[O-]C"])) == ["Cl[O-]C"]
    assert tokenizer.size == 10 and tokenizer.encode(["[S]"]) == [[tokenizer.unknown]]
    monkeypatch.setattr(sources, "_trained", None)
    assert preparing.obtain(name, tmp_path / "s", reading).tokenizer.content == tokenizer.content


@pytest.mark.parametrize("recipe, words", [("bpe:10", "count from 257"), ("regex:(", "is broken")])
def test_a_recipe_that_cannot_work_is_refused(recipe, words, tmp_path):
    job = (
        "--mode=prepare",
        f"--source={lines(tmp_path / 'a', ['text'] * 9)}",
        f"--output={tmp_path}/s",
    )
    assert cli(*job, f"--tokenizer={recipe}").is_refusal(words)
