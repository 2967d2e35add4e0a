"""Tokenizers of other kinds, and decoding."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
from conftest import cli
from train_only import pipeline

from fixedpoint_flow.data import markov, preparing
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.scores.judge import DEFAULT
from fixedpoint_flow.tasks import base as tasks
from fixedpoint_flow.tasks.corpus import Corpus

NAMES = ["anna", "omar", "li"] * 4
VERSE = ["床前明月光，疑是地上霜。举头望明月，低头思故乡。"] * 60
PROTEINS = ["MKTAYIAKQRQISFVK", "GAVLIMK"] * 2


def prepared(texts, tokenizer, folder, *flags):
    (folder / "a.txt").write_text("\n".join(texts))
    flags = f"--source={folder / 'a.txt'}", f"--tokenizer={tokenizer}", *flags
    return cli("--mode=prepare", f"--output={folder / 'store'}", *flags)


def assert_comes_back(texts, tokenizer, folder, *flags, end):
    assert (outcome := prepared(texts, tokenizer, folder, *flags)).status == 0, outcome.err
    store = stores.open_store(folder / "store")
    assert store.tokenizer.decode([store.tokens]) == ["\n".join(texts)]
    assert store.tokenizer.end_token == Tokenizer.load(store.path).end_token == end
    assert (store.tokens == store.tokenizer.end).sum() == len(texts)
    return store


def test_decoding_keeps_the_ends_of_documents(tmp_path):
    assert_comes_back(NAMES, DEFAULT, tmp_path, end="<|endoftext|>")


def test_real_rows_show_no_cut_character_and_a_models_broken_bytes_do(tmp_path):
    store = assert_comes_back(VERSE, DEFAULT, tmp_path, end="<|endoftext|>")
    texts = Corpus(store, 16, tasks.resolve("wrapped")).texts(100)
    assert len(texts) > 10 and all(text and "\ufffd" not in text for text in texts)
    word, (lead, *_) = store.tokenizer.encode(["ok", "霜"])
    assert store.tokenizer.decode([[*word, lead, *word, lead]]) == ["ok\ufffdok"]


@pytest.mark.slow
def test_xlm_robertas_tokenizer_ends_with_its_own_token(tmp_path):
    assert_comes_back(NAMES, "FacebookAI/xlm-roberta-base", tmp_path, end="</s>")


def test_a_protein_alphabet_with_no_tokenizer_json(tmp_path):
    (tmp_path / "vocab.txt").write_text(
        "\n".join(["<cls>", "<pad>", "<eos>", "<unk>", *"LAGVSERTIDPKQNFYMHWC", "<mask>"])
    )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "EsmTokenizer"}')
    store = assert_comes_back(PROTEINS, tmp_path, tmp_path, end="<eos>")
    assert store.tokens[:3].tolist() == [20, 15, 11]


def test_plain_characters(tmp_path):
    store = assert_comes_back([*NAMES, "東京 😀"], "characters", tmp_path, end="<|endoftext|>")
    assert store.tokens[:4].tolist() == list(map(ord, "anna"))


def test_an_end_token_can_be_named_and_unknown_tokens_are_counted(tmp_path):
    vocabulary = {letter: i for i, letter in enumerate("?anomrli")}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.save(str(tmp_path / "tokenizer.json"))
    assert prepared(NAMES, tmp_path, tmp_path).is_refusal("no end token", "--end_token")
    assert prepared(PROTEINS, tmp_path, tmp_path, "--end_token=$").is_refusal("outside its")
    outcome = prepared([*NAMES, "zoe"], tmp_path, tmp_path, "--end_token=$")
    assert json.loads(outcome.out)["end_of_text"] == 8 and "2 of the tokens" in outcome.err


def test_a_tokenizer_that_is_changed_in_place_prepares_the_text_again(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(NAMES))
    firsts = []
    for words in (NAMES[:3], NAMES[2::-1], NAMES[:3]):
        Tokenizer.of_words(words).save(tmp_path)
        reading = Reading(tokenizer=str(tmp_path))
        firsts.append(
            preparing.obtain(str(tmp_path / "a.txt"), tmp_path / "data", reading).tokens[0]
        )
    assert firsts == [0, 2, 0] and len(list((tmp_path / "data").glob("*/tokens.bin"))) == 2


def test_a_token_that_the_tokenizer_lacks_is_refused():
    with pytest.raises(ValueError, match="token 9 is outside the vocabulary"):
        Tokenizer.of_words(["a"]).decode(np.array([[0, 9]]))


def test_the_same_tokens_of_another_tokenizer_are_another_run(teacher, tmp_path):
    run = shutil.copytree(teacher, tmp_path / teacher.name)
    Tokenizer.of_words([word.upper() for word in markov.WORDS]).save(tmp_path)
    (tmp_path / "a.txt").write_text("\n".join(markov.documents()).upper())
    own = f"data.source={tmp_path / 'a.txt'}", f"data.tokenizer={tmp_path}"
    assert pipeline("teacher:smoke", tmp_path).finished("teacher").path == run
    assert pipeline("teacher:smoke", tmp_path, *own).finished("teacher") is None
