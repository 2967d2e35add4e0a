"""The same documents in every format, and which files of a folder are read."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from conftest import finish, spawn
from hypothesis import given
from hypothesis import strategies as st
from test_data import BOM, LINES, TEXTS, digest, prepare

from fixedpoint_flow.data import documents, formats, packing, streaming
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.scores.judge import DEFAULT

MARK = "<|endoftext|>"
COMPRESSIONS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def table(texts, delimiter=",", header=("id", "Text")):
    writer = csv.writer(file := io.StringIO(), delimiter=delimiter)
    writer.writerows([header, *([i, text][-len(header) :] for i, text in enumerate(texts))])
    return file.getvalue().encode()


def parquet(texts):
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), file := io.BytesIO())
    return file.getvalue()


WRITERS = {
    "a.en": lambda texts: "".join(f"{text}\n{MARK}\n" for text in texts).encode(),
    "a.jsonl": lambda texts: "\n".join(json.dumps({"text": text}) for text in texts).encode(),
    "strings.json": lambda texts: BOM + json.dumps(texts, indent=1, ensure_ascii=False).encode(),
    "objects.json": lambda texts: json.dumps([{"n": 0.5, "text": t} for t in texts]).encode(),
    "comma.csv": lambda texts: BOM + table(texts),
    "semicolon.CSV": lambda texts: b"sep=;\r\nA title;\r\n" + table(texts, ";") + b";\r\n",
    "alone.csv": lambda texts: table(texts, ";", ["text"]),
    "a.tsv": lambda texts: table(texts, "\t"),
}
LINE = st.text('ab ,;"\t\\é東😀\ufffd', min_size=1, max_size=12).map(str.rstrip).filter(bool)
DOCUMENTS = st.lists(st.lists(LINE, min_size=1, max_size=3).map("\n".join), min_size=1, max_size=6)


@pytest.fixture(scope="module")
def gpt2():
    return Tokenizer.load(DEFAULT)


def tokenised(parts, tokenizer):
    batches = streaming.encoded(streaming.batches(parts, tokenizer), tokenizer, "<u4")
    return np.concatenate([tokens for _, tokens in batches])


def read(file, **reading):
    return list(documents.whole(documents.read([file], Reading(**reading)), ""))


@pytest.mark.parametrize("name", [*WRITERS, "a.parquet"])
@given(texts=DOCUMENTS, compression=st.sampled_from(list(COMPRESSIONS)), block=st.integers(3, 40))
def test_any_documents_come_back_from_any_format(name, texts, compression, block):
    compression *= name in WRITERS
    small = mock.patch.object(formats, "_BLOCK", block), mock.patch.object(documents, "_LONG", 4)
    with tempfile.TemporaryDirectory() as folder, small[0], small[1]:
        file = Path(folder, name + compression)
        file.write_bytes(COMPRESSIONS[compression](WRITERS.get(name, parquet)(texts)))
        try:
            assert read(file, separator=MARK) == texts
        except ValueError as error:  # Each line of such a cell could be a row.
            assert "quotation marks" in str(error) and any("\n" in text for text in texts)


@given(texts=DOCUMENTS, length=st.integers(4, 9))
def test_any_documents_decode_to_the_same_text_and_no_row_shows_a_cut(gpt2, texts, length):
    tokens = tokenised([(text, True) for text in texts], gpt2)
    assert gpt2.decode([tokens]) == [whole := "\n".join(texts)]
    for kind in (packing.Wrapped, packing.Windows):
        rows = kind(tokens, length, gpt2.end)
        assert all(t in whole for t in gpt2.decode(rows.read(np.arange(rows.count)), real=True))


@pytest.mark.parametrize("name", ["wiki.train.tokens", "a.txt.bz2", "a.en.xz", "a.ZST"])
def test_any_suffix_and_compression_gives_the_same_digest(name, tmp_path):
    (tmp_path / "clean.txt").write_text(LINES)
    compress = COMPRESSIONS.get(Path(name).suffix.lower(), bytes)
    (tmp_path / name).write_bytes(compress(LINES.encode()))
    assert digest(tmp_path / name, tmp_path / "1") == digest(tmp_path / "clean.txt", tmp_path / "2")


@pytest.mark.parametrize(
    "name, content, words",
    [
        ("a.csv", b"id,text\n1,one, two\n", "line 2 has 3 field(s)"),
        ("a.csv", b'text\n"open\nnever closed\n', "bad quotes"),
        ("a.csv", b"id,body\n1,one\n", "no column 'text'"),
        ("a.json", b'["one", "cut', "not one JSON array"),
        ("a.json", b'[["nested"]]', "item 1 holds a list"),
        *((f"a{c}", f(LINES.encode())[:-9], "cannot read") for c, f in COMPRESSIONS.items() if c),
    ],
    ids=range(9),
)
def test_a_bad_table_array_or_archive_names_its_cause(name, content, words, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert prepare(tmp_path / name, tmp_path / "store").is_refusal(words)


def test_a_table_typed_with_a_space_after_each_comma(tmp_path):
    (tmp_path / "a.csv").write_text('id, text\n1, plain\n2, "one, two"\n')
    assert read(tmp_path / "a.csv") == ["plain", "one, two"]


def test_a_separator_parts_documents_and_its_absence_is_noticed(tmp_path):
    stories = [f"Story {i} begins.\nIt goes on.\n\nIt ends." for i in range(5)]
    (file := tmp_path / "a.txt").write_text(f"\n{MARK}\n".join(stories))
    parted = prepare(file, tmp_path / "parted", f"--separator={MARK}")
    assert json.loads(parted.out)["documents"] == 5 and not parted.err
    assert f"4 times; if that separates its documents, give --separator='{MARK}'" in (
        prepare(file, tmp_path / "unparted").err
    )


def test_a_folders_readme_and_licence_are_skipped_and_it_says_so(tmp_path):
    (folder := tmp_path / "exp[a-z]*").mkdir()
    (folder / "train.txt").write_text(LINES)
    expected = digest(folder / "train.txt", folder)
    for name in ("README.md", "LICENSE.txt", "fetch.py", "index.csv"):
        (folder / name).write_text("Not part of the text.")
    outcome = prepare(folder, tmp_path / "all")
    assert json.loads(outcome.out)["digest"] == expected
    reading, skipping = outcome.err.splitlines()
    assert reading.endswith(": train.txt") and "LICENSE.txt, README.md, fetch.py" in skipping
    assert digest(folder / "t*.txt", tmp_path / "glob") == expected
    (folder / "train.txt").rename(folder / "fetch.py")
    (folder / "logo.png").write_bytes(b"\x89PNG\0")
    assert digest(folder, tmp_path / "other") == expected


@pytest.mark.parametrize(
    "name", [DEFAULT, pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.slow)]
)
def test_a_long_text_is_cut_where_its_tokens_do_not_change(name, monkeypatch):
    monkeypatch.setattr(streaming, "_PIECE", 600)
    tokenizer, random = Tokenizer.load(name), np.random.RandomState(0)
    verse = list("床前明月光疑是地上霜举头望低思故乡")
    for text in (
        " ".join(TEXTS * 50),
        *("".join(random.choice(verse + more, 9000)) for more in ([], ["。"])),
    ):
        parts = [(text[:5000], False), (text[5000:], True)]
        found = tokenised(parts, tokenizer)
        assert found.tolist() == [*tokenizer.encode([text])[0], tokenizer.end]


@pytest.mark.slow
def test_one_long_line_prepares_in_bounded_memory(tmp_path):
    (tmp_path / "a.txt").write_text("床前明月光" * 200_000 + " anarchism originated" * 850_000)
    code = (
        "import sys, pathlib; from fixedpoint_flow import main; main.main(sys.argv);"
        "print(pathlib.Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0])"
    )
    flags = f"--source={tmp_path / 'a.txt'}", f"--output={tmp_path / 's'}", f"--tokenizer={DEFAULT}"
    outcome = finish(spawn("--mode=prepare", *flags, program=("-c", code)))
    assert stores.open_store(tmp_path / "s").index["documents"] == 1
    assert int(outcome.out.split()[-1]) < 500_000


def prompts_in(*records):
    column = formats.Column(("prompt", "text"), or_only=True)
    found = formats.of_objects(((f"line {n}", r) for n, r in enumerate(records, 1)), [column])
    return [record.texts[0] for record in found]


@pytest.mark.parametrize(
    "fields", ["prompt text prompt", "text prompt text", "Text text PROMPT", "body Body body"]
)
def test_records_may_name_their_column_in_different_ways(fields):
    records = ({field: text} for field, text in zip(fields.split(), "abc", strict=True))
    assert prompts_in(*records) == ["a", "b", "c"]


@pytest.mark.parametrize(
    "first, second",
    [
        ({"prompt": "a"}, {"id": "7"}),
        ({"body": "a"}, {"id": "7"}),
        ({"prompt": "a", "text": "its answer"}, {"text": "another answer"}),
    ],
)
def test_a_record_without_its_text_is_not_read_from_another_field(first, second):
    with pytest.raises(formats.MissingColumn, match="line 2 has no column"):
        prompts_in(first, second)
