"""Text to tokens and back."""

import functools
import hashlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
import tokenizers

from fixedpoint_flow.support import files, hub
from fixedpoint_flow.support.errors import UserError, brief

GPT2, DISTILGPT2, CHARACTERS = "openai-community/gpt2", "distilbert/distilgpt2", "characters"
END_OF_TEXT, BROKEN = "<|endoftext|>", "\ufffd"
FILENAME, _SETTINGS = "tokenizer.json", "tokenizer_config.json"

Rows = Sequence[Sequence[int] | np.ndarray] | np.ndarray


@functools.lru_cache(maxsize=4)
def _parsed(definition: str, end_token: str) -> tuple[tokenizers.Tokenizer, str]:
    try:
        backend = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # The library raises bare Exception.
        raise UserError(f"cannot read the tokenizer: {brief(error)}") from error
    if backend.token_to_id(end_token) is None:
        backend.add_special_tokens([end_token])
        definition = backend.to_str()
    backend.encode_special_tokens = True
    backend.no_truncation()
    backend.no_padding()
    return backend, definition


class Tokenizer:
    """Wraps a Hugging Face tokenizer together with the token that ends a document.

    Where a text spells out a special token, `encode` treats it as ordinary characters.

    Args:
      definition: the content of a `tokenizer.json`.
      end_token: the token that ends a document, which is added if the tokenizer lacks it.
    """

    def __init__(self, definition: str, end_token: str = END_OF_TEXT):
        self._backend, self.definition = _parsed(definition, end_token)
        self.end_token = end_token
        self.end = cast(int, self._backend.token_to_id(end_token))
        self.size: int = max(self._backend.get_vocab_size(), self.end + 1)

    @classmethod
    def load(cls, model: str | Path, end_token: str = "") -> "Tokenizer":
        """Loads a tokenizer by its name or folder.

        Args:
          model: a Hub model, a folder such as a run or a token store, or `characters`.
          end_token: the token that ends a document. If empty, it is `<|endoftext|>` where the
            tokenizer has that token, and else the tokenizer's own end token.

        Returns:
          The tokenizer.

        Raises:
          UserError: if no tokenizer loads, or the tokenizer has no end token.
        """
        if model == CHARACTERS:
            return cls(_characters(), end_token or END_OF_TEXT)
        if file := hub.optional_file(str(model), FILENAME):
            definition = file.read_text(encoding="utf-8-sig")
            if end_token or json.dumps(END_OF_TEXT) in definition:
                return cls(definition, end_token or END_OF_TEXT)
        return cls(*_by_transformers(str(model), end_token))

    @classmethod
    def of_words(cls, words: Sequence[str]) -> "Tokenizer":
        """Builds a tokenizer that splits text at white space.

        Args:
          words: the vocabulary.

        Returns:
          A tokenizer in which word i is token i, and end-of-text follows the last word.
        """
        vocabulary = {word: i for i, word in enumerate([*words, END_OF_TEXT])}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, END_OF_TEXT))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        backend.add_special_tokens([END_OF_TEXT])
        return cls(backend.to_str())

    def save(self, folder: Path) -> None:
        """Stores the tokenizer so that `load` finds it.

        Args:
          folder: the folder to write the tokenizer's files in.
        """
        files.write_text(folder / FILENAME, self.definition)
        if self.end_token != END_OF_TEXT:
            settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": self.end_token}
            files.write_json(folder / _SETTINGS, settings)

    def digest(self) -> str:
        """Returns a hash of the vocabulary: equal for tokenizers whose ids mean the same."""
        pairs = sorted(self._backend.get_vocab().items())
        return hashlib.sha256(repr(pairs).encode()).hexdigest()

    @functools.cached_property
    def content(self) -> str:
        """Returns a hash of the whole definition and the end token."""
        return hashlib.sha256(f"{self.end_token}\n{self.definition}".encode()).hexdigest()

    @functools.cached_property
    def unknown(self) -> int | None:
        """Returns the id that stands for text that the tokenizer cannot spell, or None."""
        model = self._backend.model
        if isinstance(model, tokenizers.models.Unigram):
            index: int | None = json.loads(self.definition)["model"]["unk_id"]
            return index
        return self._backend.token_to_id(model.unk_token) if model.unk_token else None

    @property
    def start(self) -> list[int]:
        """Returns the tokens that the tokenizer's own language model expects before a text."""
        encoding = self._backend.encode("a")
        return list(encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)])

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenises texts on all cores, and adds no special tokens.

        Args:
          texts: the texts.

        Returns:
          The token ids of each text.
        """
        return [e.ids for e in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def cut(self, text: str) -> list[tuple[int, str]]:
        """Tokenises one text, and keeps what each token stands for.

        Args:
          text: the text.

        Returns:
          Each token, with its stretch of the text.
        """
        found = self._backend.encode(text, add_special_tokens=False)
        return [(i, text[a:b]) for i, (a, b) in zip(found.ids, found.offsets, strict=True)]

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Finds the text that each token adds when it follows another token.

        Args:
          tokens: token ids.

        Returns:
          A string for each token, including any space that separates it from the token before.
        """
        once, twice = (self._backend.decode_batch([[t] * n for t in tokens]) for n in (1, 2))
        return [both[len(first) :] for first, both in zip(once, twice, strict=True)]

    def _without_cut(self, tokens: list[int], text: str, real: bool, at_start: bool) -> str:
        """Drops the U+FFFD marks of a character cut by a row's edge, but keeps a literal U+FFFD."""
        count = len(text) - len(text.lstrip(BROKEN) if at_start else text.rstrip(BROKEN))
        edge = slice(3) if at_start else slice(-3, None)
        if not count or self.encode([text])[0][edge] == tokens[edge]:
            return text
        # One character leaves at most three marks at a row's start, and one at its end.
        count = count if real else min(count, 3 if at_start else 1)
        return text[count:] if at_start else text[:-count]

    def decode(self, rows: Rows, *, real: bool = False) -> list[str]:
        """Turns rows of tokens into text.

        The part of a character that a row's edge cuts off is dropped. Other broken bytes show as
        U+FFFD.

        Args:
          rows: token ids `[B, L]`, or rows of differing lengths.
          real: whether the rows are known to be cut from valid text, so that all the broken bytes
            at an edge belong to a cut character.

        Returns:
          The text of each row, with a line break between documents and no special tokens.

        Raises:
          UserError: if an id is outside the vocabulary.
        """
        texts = []
        for row in (np.asarray(row).tolist() for row in rows):
            if row and not 0 <= min(row) <= max(row) < self.size:
                wrong = min(row) if min(row) < 0 else max(row)
                raise UserError(f"token {wrong} is outside the vocabulary of {self.size:,}")
            groups = itertools.groupby(row, lambda token: token == self.end)
            parts = [list(tokens) for is_end, tokens in groups if not is_end]
            decoded = [self._backend.decode(part) for part in parts]
            for edge in (0, -1) if parts else ():
                decoded[edge] = self._without_cut(parts[edge], decoded[edge], real, edge == 0)
            texts.append("\n".join(decoded))
        return texts


def _alphabet(vocabulary: dict[str, int], unknown: str | None) -> tokenizers.Tokenizer:
    """Builds a tokenizer of characters. With no unknown token, other characters become bytes."""
    model = tokenizers.models.BPE(vocabulary, [], unk_token=unknown, byte_fallback=not unknown)
    backend, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return backend


@functools.cache
def _characters() -> str:
    plane = (chr(point) for point in range(2**16) if not 0xD800 <= point < 0xE000)
    tokens = [*plane, *(f"<0x{byte:02X}>" for byte in range(256))]
    return str(_alphabet({token: i for i, token in enumerate(tokens)}, None).to_str())


def _by_transformers(model: str, end_token: str) -> tuple[str, str]:
    """Returns the definition and end token of a tokenizer whose files do not state them."""
    from transformers import AutoTokenizer  # Seconds to import, so only on demand.

    no_end = f"the tokenizer {model} has no end token; name one with --end_token or data.end_token"
    name, revision = hub.place(model)
    try:
        loaded = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except Exception as error:  # The library raises many unrelated types.
        if hub.optional_file(model, FILENAME):
            raise UserError(no_end) from error
        raise UserError(f"{model} has no tokenizer that loads: {brief(error)}") from error
    if not (end_token := end_token or loaded.eos_token or loaded.sep_token):
        raise UserError(no_end)
    if file := hub.optional_file(model, FILENAME):
        return file.read_text(encoding="utf-8-sig"), end_token
    if len(loaded) <= len(loaded.all_special_ids):
        raise UserError(f"{model} has no {FILENAME}, and no other vocabulary")
    if (backend := getattr(loaded, "backend_tokenizer", None)) is None:
        backend = _alphabet(loaded.get_vocab(), loaded.unk_token)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        backend.add_special_tokens(loaded.all_special_tokens)
        probe = " ".join(2 * token for token in loaded.get_vocab() if len(token) == 1)
        if not probe or backend.encode(probe).ids != loaded.encode(probe, add_special_tokens=False):
            raise UserError(f"{model} has no {FILENAME}, and is not a character tokenizer")
    return backend.to_str(), end_token
