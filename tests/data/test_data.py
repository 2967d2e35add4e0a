"""From files as users save them to token stores and rows."""

import gzip
import importlib.util
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from conftest import cli
from hypothesis import given
from hypothesis import strategies as st

from fixedpoint_flow.data import documents, formats, packing, preparing, sotu
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.scores.judge import DEFAULT
from fixedpoint_flow.spaces.table import whitened_table
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.tasks import base as tasks
from fixedpoint_flow.tasks.corpus import Corpus

TEXTS = [
    "The harbour froze early that year, and the ferries stayed tied to the quay.",
    "Zoë paid €4.50; her colleague from 東京 said «спасибо» and مرحبا.",
    "A literal <|endoftext|> is only text.",
    "Rain.",
]
LINES = "\n".join(TEXTS) + "\n"
RECORDS = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS)
BOM = b"\xef\xbb\xbf"


def prepare(source, output, *flags):
    flags = (f"--source={source}", f"--output={output}", f"--tokenizer={DEFAULT}", *flags)
    return cli("--mode=prepare", *flags)


def digest(source, tmp_path, *flags):
    outcome = prepare(source, tmp_path / "store", *flags)
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)["digest"]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    (folder / "clean.txt").write_bytes(LINES.encode())
    digest(folder / "clean.txt", folder)
    return stores.open_store(folder / "store")


def test_every_script_and_a_literal_end_of_text_survive(clean):
    tokens = np.asarray(clean.tokens)
    pieces = np.split(tokens, np.flatnonzero(tokens == clean.tokenizer.end) + 1)[:-1]
    assert clean.tokenizer.decode(pieces) == TEXTS
    assert clean.index["documents"] == len(TEXTS)
    assert 0 < clean.index["train_tokens"] < len(tokens)


SAVED_FORMS = {
    "bom.txt": BOM + LINES.encode(),
    "crlf.txt": LINES.replace("\n", "\r\n").encode(),
    "blank.txt": ("\n" + LINES.replace("\n", "\n \n\n")).encode(),
    "unended.TXT": LINES.strip().encode(),
    "packed.txt.GZ": gzip.compress(LINES.encode(), mtime=0),
    "plain.jsonl": RECORDS.encode(),
    "untidy.JSONL": BOM + RECORDS.replace("\n", "\r\n\r\n").replace('"text"', '"Text"').encode(),
    "packed.jsonl.gz": gzip.compress(RECORDS.encode(), mtime=0),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_the_same_documents_give_the_same_digest(name, clean, tmp_path):
    (tmp_path / name).write_bytes(SAVED_FORMS[name])
    assert digest(tmp_path / name, tmp_path) == clean.index["digest"]


def test_parquet_with_a_named_column(clean, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"body": [*TEXTS, None]}), tmp_path / "a.parquet")
    assert prepare(tmp_path / "a.parquet", tmp_path / "no").is_refusal("no column 'text'", "body")
    assert digest(tmp_path / "a.parquet", tmp_path, "--column=body") == clean.index["digest"]


@pytest.mark.parametrize("pattern", ["texts", "texts/**/*.txt"])
def test_folders_and_globs_are_read_in_order(pattern, clean, tmp_path):
    (tmp_path / "texts" / "later").mkdir(parents=True)
    for name, text in zip(["a.txt", "B.txt", "c.txt", "later/a.txt"], TEXTS, strict=True):
        (tmp_path / "texts" / name).write_bytes(text.encode())
    assert digest(tmp_path / pattern, tmp_path) == clean.index["digest"]


def test_a_tensorflow_dataset_is_prepared_and_tokenised_once(clean, tmp_path):
    import tensorflow_datasets as tfds

    class Harbour(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((i, {"text": text}) for i, text in enumerate(TEXTS))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        patch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
        first, again = (
            preparing.obtain("tfds:harbour", tmp_path / "by_name", Reading()) for _ in range(2)
        )
        assert first.index["digest"] == clean.index["digest"] and again.path == first.path
        assert digest(tmp_path / "tfds/harbour/1.0.0", tmp_path) == clean.index["digest"]


@pytest.mark.parametrize("package", ["tensorflow", "apache_beam"])
def test_a_builder_that_lacks_a_package_names_it(package, tmp_path, monkeypatch):
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import lazy_imports_utils

    if importlib.util.find_spec(package):
        pytest.skip(f"{package} is installed")

    class Needy(tfds.core.GeneratorBasedBuilder):
        name, VERSION = f"needs_{package}", tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield 0, {"text": str(getattr(lazy_imports_utils, package).io)}

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    with pytest.raises(UserError, match=f"needs another package .*{package}.*; pip install it"):
        preparing.obtain(f"tfds:{Needy.name}", tmp_path / "stores", Reading())


def test_a_hugging_face_dataset_in_a_folder(clean, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "train.jsonl").write_text(RECORDS)
    assert digest(f"hf:{tmp_path / 'set'}", tmp_path) == clean.index["digest"]


BAD_FILES = {
    "broken.jsonl": (RECORDS.encode() + b'{"text": "cut', ["broken.jsonl, line 5"]),
    "other.jsonl": (b'{"body": "a", "id": 1}', ["no column 'text'", "body, id"]),
    "number.jsonl": (b'{"text": 3}', ["line 1", "not text"]),
    "latin.txt": ("fine\ncafé".encode("latin-1"), ["line 2", "UTF-8"]),
    "wide.txt": (LINES.encode("utf-16"), ["UTF-16"]),
    "cut.txt.gz": (gzip.compress(LINES.encode(), mtime=0)[:-20], ["cannot read"]),
    "empty.txt": (b"\n \n", ["empty"]),
    "short.txt": (b"Rain.", ["too short to split"]),
    "sheet.xlsx": (b"PK\3\4\0", ["binary"]),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_text_names_its_cause_and_leaves_no_store(name, tmp_path):
    content, words = BAD_FILES[name]
    (tmp_path / name).write_bytes(content)
    assert prepare(tmp_path / name, tmp_path / "store").is_refusal(*words)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_record_past_the_limit_is_refused(tmp_path):
    (tmp_path / "long.jsonl").write_text(json.dumps("a" * (formats.MAX_RECORD + 1)))
    assert prepare(tmp_path / "long.jsonl", tmp_path / "store").is_refusal("line 1", "16,777,216")


def test_an_existing_store_is_not_overwritten(clean):
    assert prepare("markov", clean.path).is_refusal("already exists")


def test_paragraphs_and_whole_files_as_documents(tmp_path):
    (file := tmp_path / "a.txt").write_bytes(b"one\r\ntwo\r\n\r\n\r\nthree\r\n")
    assert list(documents.read([file], Reading(unit="paragraph"))) == [
        ("one\ntwo", True),
        ("three", True),
    ]
    assert list(documents.read([file], Reading(unit="file"))) == [("one\ntwo\n\n\nthree", True)]


def test_a_long_document_is_cut_where_its_tokens_do_not_change(clean, tmp_path):
    text = " ".join(TEXTS * 1000)
    (tmp_path / "long.txt").write_bytes(text.encode())
    digest(tmp_path / "long.txt", tmp_path)
    assert (
        stores.open_store(tmp_path / "store").tokens[:-1].tolist()
        == (clean.tokenizer.encode([text])[0])
    )


def test_a_changed_file_is_prepared_again(tmp_path):
    digests = []
    (abandoned := tmp_path / "cache" / ".killed.1.draft").mkdir(parents=True)
    for text in (LINES, LINES, LINES + "More."):
        (tmp_path / "a.txt").write_bytes(text.encode())
        store = preparing.obtain(
            str(tmp_path / "a.txt"), tmp_path / "cache", Reading(tokenizer=DEFAULT)
        )
        digests.append(store.index["digest"])
    assert digests[0] == digests[1] != digests[2] and not abandoned.exists()


def test_wrapped_rows_are_packed_as_in_the_paper():
    rows = packing.Wrapped(np.arange(11), 5, 99)
    expected = [[99, 0, 1, 2, 99], [99, 3, 4, 5, 99], [99, 6, 7, 8, 99]]
    assert rows.read(np.arange(rows.count)).tolist() == expected


@given(st.integers(0, 2**31 - 1), st.integers(1, 40), st.integers(1, 9))
def test_each_epoch_visits_every_wrapped_row_once(seed, count, size):
    rows = packing.Wrapped(np.zeros(2 * count), 4, 0)
    chosen = np.concatenate([rows.choose(seed, step, size) for step in range(count)])
    assert (np.sort(chosen.reshape(size, count)) == np.arange(count)).all()


@given(st.lists(st.integers(1, 12), min_size=3, max_size=8), st.integers(2, 6))
def test_windows_drop_no_token(sizes, length):
    tokens = np.arange(1, sum(sizes) + len(sizes) + 1)
    tokens[np.cumsum(np.array(sizes) + 1) - 1] = 0
    rows = packing.Windows(tokens, length, 0)
    assert set(rows.read(np.arange(rows.count)).flat) - {0} == set(tokens) - {0}
    apart = rows.read(rows.spread(rows.count))
    assert len(set(apart[apart > 0])) == (apart > 0).sum()


@pytest.mark.parametrize("kind", ["wrapped", "windows"])
def test_no_held_out_token_is_trained_on(kind, tmp_path):
    store = stores.Store(
        tmp_path, {"source": "made up", "train_tokens": 90, "end_of_text": -1}, np.arange(100)
    )
    corpus = Corpus(store, 6, tasks.resolve(kind), "end")
    assert corpus.train.read(np.arange(corpus.train.count)).max() < 90
    assert set(corpus.held_out_rows(9).flat) - {-1} <= set(range(90, 100))


def test_the_table_is_whitened_to_rows_of_unit_size():
    embeddings = np.random.RandomState(0).normal(size=(4000, 6)) * [9, 5, 3, 1, 0.1, 0.1] + 2
    table = whitened_table(embeddings, np.ones(4000), 4)
    np.testing.assert_allclose(np.mean(table**2, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(np.cov(table.T), np.eye(4), atol=0.05)


@pytest.mark.slow
def test_the_quick_text_keeps_to_common_tokens(monkeypatch):
    monkeypatch.setattr(sotu, "GPT2", DEFAULT)
    rows = Tokenizer.load(DEFAULT).encode(list(sotu.common_passages()))
    assert min(map(len, rows)) >= 32 and sum(map(len, rows)) > 100_000
    assert len({token for row in rows for token in row}) <= 2048
