"""The token store: a corpus tokenised once, then memory-mapped."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from fixedpoint_flow.data import sources
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.data.generated import Generator
from fixedpoint_flow.data.tokenizer import END_OF_TEXT, FILENAME, Tokenizer
from fixedpoint_flow.support import files, hub
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json

FORMAT = 1
INDEX, TOKENS, TEXTS = "store.json", "tokens.bin", "texts.jsonl"
HELD_OUT_DOCUMENTS, HELD_OUT_SHARE = 100_000, 0.1
_FIELDS = {"source", "tokens", "train_tokens", "dtype", "end_of_text", "digest"}
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Store:
    """Holds an open token store, in which every document is followed by end-of-text.

    Attributes:
      path: the store's folder.
      index: the content of `store.json`.
      tokens: the memory-mapped stream `[N]`, in the order of the source.
    """

    path: Path
    index: Json
    tokens: np.ndarray

    @property
    def has_pairs(self) -> bool:
        """Returns whether sources and targets take turns."""
        return bool(self.index.get("pairs"))

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """Returns the tokenizer that wrote the store."""
        definition = (self.path / FILENAME).read_text(encoding="utf-8")
        tokenizer = Tokenizer(definition, self.index.get("end_token", END_OF_TEXT))
        if tokenizer.end != self.index["end_of_text"]:
            raise UserError(f"the token store {self.path} is damaged: its tokenizer has changed")
        return tokenizer

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """Returns how often each token occurs in the whole store, as an array `[V]`.

        They include held-out data, so no parameter of a model may depend on them.
        """
        return count(self.tokens, self.tokenizer.size)


class Tokens(Protocol):
    """A one-dimensional sequence of tokens: an array, or a part of a split store."""

    def __len__(self) -> int: ...

    def __getitem__(self, places: slice | np.ndarray, /) -> np.ndarray: ...


def _blocks(tokens: Tokens, size: int = 2**24) -> Iterator[tuple[int, np.ndarray]]:
    """Cuts a long stream into blocks that fit in memory, and yields each with its offset."""
    return ((start, tokens[start : start + size]) for start in range(0, len(tokens), size))


def count(tokens: Tokens, size: int) -> np.ndarray:
    """Counts each token of a stream.

    Args:
      tokens: the stream `[N]`.
      size: V, the size of the tokenizer's vocabulary.

    Returns:
      The counts, `[V]`.
    """
    counts = np.zeros(size, np.int64)
    for _, block in _blocks(tokens):
        counts += np.bincount(block, minlength=size)
    return counts


def places_of(token: int, tokens: Tokens) -> np.ndarray:
    """Finds every occurrence of a token in a stream.

    Args:
      token: the token.
      tokens: the stream `[N]`.

    Returns:
      Its places, in increasing order.
    """
    found = [start + np.flatnonzero(block == token) for start, block in _blocks(tokens)]
    return np.concatenate([np.zeros(0, np.int64), *found])


def _fault(path: Path, index: Json) -> str:
    if missing := [name for name in (TOKENS, FILENAME) if not (path / name).is_file()]:
        return f"it has no {missing[0]}"
    if not index.keys() >= _FIELDS or index["dtype"] not in ("<u2", "<u4"):
        return f"{INDEX} lacks a field"
    size = (path / TOKENS).stat().st_size // np.dtype(index["dtype"]).itemsize
    if size != index["tokens"] or index["train_tokens"] not in range(1, size):
        return f"{TOKENS} is not of the size that {INDEX} gives"
    return "" if hub.sha256(path / TOKENS) == index["digest"] else f"{TOKENS} has changed"


def open_store(path: Path) -> Store:
    """Opens a token store, and checks its tokens against their digest.

    Args:
      path: a folder that `preparing.prepare` wrote.

    Returns:
      The open store.

    Raises:
      UserError: if the store is damaged or has another format.
    """
    index = files.read_versioned(path / INDEX, FORMAT)
    if fault := _fault(path, index):
        raise UserError(f"the token store {path} is damaged: {fault}; delete it and prepare again")
    return Store(path, index, np.memmap(path / TOKENS, index["dtype"], "r"))


def warn_of_marks(name: str, count: int, mark: str) -> None:
    """Warns that a text seems to have a separator that the user has not named.

    Args:
      name: the text's source.
      count: how often the mark occurs. A single occurrence gives no warning.
      mark: the likely separator, such as `<|endoftext|>`.
    """
    if count > 1:
        _log.warning(
            "warning: %s holds %s %d times; if that separates its documents, give "
            "--separator='%s' (in training, --config.data.separator)",
            *(name, mark, count, mark),
        )


def with_warnings(store: Store) -> Store:
    """Warns of any likely separator or unknown tokens in a store's text.

    Args:
      store: an open store.

    Returns:
      The same store.
    """
    name, unknown = store.index["source"], store.index.get("unknown")
    for mark, count in store.index.get("marks", {}).items():
        warn_of_marks(name, count, mark)
    if unknown:
        _log.warning("warning: %d of the tokens of %s are unknown to its tokenizer", unknown, name)
    return store


def place(source: sources.Source, cache: Path) -> Path:
    """Names the cached store of a source. The name changes with the source and its tokenizer.

    Args:
      source: the corpus.
      cache: the folder that holds prepared stores.

    Returns:
      The store's folder, which need not exist.
    """
    return cache / files.fingerprint(
        [FORMAT, source.stamp, source.recipe or source.tokenizer().content]
    )


def at(name: str | Generator) -> Store | None:
    """Opens a token store if a name is the folder of one.

    Args:
      name: a path, or any other name of a source.

    Returns:
      The open store, or None.
    """
    if not isinstance(name, str):
        return None
    path = Path(name).expanduser()
    return open_store(path) if name and (path / INDEX).is_file() else None


def index_at(path: Path) -> Json:
    """Reads what a store records about itself, without checking its tokens.

    Args:
      path: the store's folder.

    Returns:
      The content of `store.json`; empty if no readable store is there.
    """
    with contextlib.suppress(OSError, UserError):
        return files.read_json(path / INDEX)
    return {}


def content(index: Json) -> str | None:
    """Identifies the text of a store, also where a tokenizer gives two texts the same tokens.

    Args:
      index: the content of `store.json`.

    Returns:
      The digest of its pairs as they were written, or else of its tokens.
    """
    return index.get("texts") or index.get("digest")


def find(name: str | Generator, cache: Path, reading: Reading) -> Store | None:
    """Opens the token store for a source, without preparing one.

    Args:
      name: a file, folder, glob or data set, as `data.source` names it, or the folder of a store.
      cache: the folder that holds prepared stores.
      reading: how the source becomes tokens.

    Returns:
      The store that `name` is, or the one cached for that source; None if there is neither.
    """
    if store := at(name):
        return store
    source = sources.resolve(name, reading)
    store = at(str(place(source, cache)))
    if store and (source.recipe or store.tokenizer.content == source.tokenizer().content):
        return with_warnings(store)
    return None
