"""Text to tokens and back."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tokenizers

from fixedpoint_flow import hub
from fixedpoint_flow.errors import UserError, brief

GPT2 = "openai-community/gpt2"
END_OF_TEXT = "<|endoftext|>"
FILENAME = "tokenizer.json"


class Tokenizer:
    """A Hugging Face tokenizer for which a literal `<|endoftext|>` in a text is just text."""

    def __init__(self, definition: str):
        self.definition = definition
        try:
            self._backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises bare Exception.
            raise UserError(f"cannot read the tokenizer: {brief(error)}") from error
        self._backend.encode_special_tokens = True
        self._backend.no_truncation()
        self._backend.no_padding()
        if (end := self._backend.token_to_id(END_OF_TEXT)) is None:
            raise UserError(f"the tokenizer has no {END_OF_TEXT} token; use one like GPT-2's")
        self.end: int = end
        self.size: int = self._backend.get_vocab_size()

    @classmethod
    def load(cls, model: str | Path) -> "Tokenizer":
        """The tokenizer of a Hub model, or of a folder such as a run or a token store."""
        return cls(hub.model_file(str(model), FILENAME).read_text(encoding="utf-8"))

    @classmethod
    def of_words(cls, words: Sequence[str]) -> "Tokenizer":
        """Word i is token i, and end-of-text follows the last."""
        vocabulary = {word: i for i, word in enumerate([*words, END_OF_TEXT])}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, END_OF_TEXT))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        backend.add_special_tokens([END_OF_TEXT])
        return cls(backend.to_str())

    def save(self, folder: Path) -> None:
        """Stores the tokenizer where `load` finds it."""
        (folder / FILENAME).write_text(self.definition, encoding="utf-8")

    def digest(self) -> str:
        """Equal for two tokenizers whose ids mean the same."""
        pairs = sorted(self._backend.get_vocab().items())
        return hashlib.sha256(repr(pairs).encode()).hexdigest()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The tokens of each text, worked out on all cores."""
        return [e.ids for e in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, rows: Sequence[Sequence[int]] | np.ndarray) -> list[str]:
        """The text of each row, without special tokens."""
        texts: list[str] = self._backend.decode_batch([np.asarray(row).tolist() for row in rows])
        return texts
