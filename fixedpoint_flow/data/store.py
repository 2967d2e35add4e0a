"""The token store: a corpus tokenised once, then memory-mapped."""

import dataclasses
import functools
import hashlib
import logging
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock
import numpy as np
from tqdm import tqdm

from fixedpoint_flow import files, hub
from fixedpoint_flow.data import markov, sources, streaming
from fixedpoint_flow.data.documents import Part, Reading
from fixedpoint_flow.data.tokenizer import END_OF_TEXT, FILENAME, GPT2, Tokenizer
from fixedpoint_flow.errors import UserError
from fixedpoint_flow.options import Json

FORMAT = 1
INDEX, TOKENS = "store.json", "tokens.bin"
HELD_OUT_DOCUMENTS, HELD_OUT_SHARE, FEWEST_TOKENS = 100_000, 0.1, 20
_FIELDS = {"source", "tokens", "train_tokens", "dtype", "end_of_text", "digest"}
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Store:
    """An open token store. Every document in the stream is followed by end-of-text."""

    path: Path
    index: Json
    tokens: np.ndarray

    @property
    def train(self) -> np.ndarray:
        """The tokens to train on."""
        return self.tokens[: self.index["train_tokens"]]

    @property
    def held_out(self) -> np.ndarray:
        """The end of the stream, which training never sees."""
        return self.tokens[self.index["train_tokens"] :]

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that wrote the store."""
        definition = (self.path / FILENAME).read_text(encoding="utf-8")
        tokenizer = Tokenizer(definition, self.index.get("end_token", END_OF_TEXT))
        if tokenizer.end != self.index["end_of_text"]:
            raise UserError(f"the token store {self.path} is damaged: its tokenizer is another")
        return tokenizer

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """How often each token occurs."""
        counts = np.zeros(self.tokenizer.size, np.int64)
        for _, block in blocks(self.tokens):
            counts += np.bincount(block, minlength=len(counts))
        return counts


def blocks(tokens: np.ndarray, size: int = 2**24) -> Iterator[tuple[int, np.ndarray]]:
    """A long stream in parts that fit in memory, each with its offset."""
    return ((start, tokens[start : start + size]) for start in range(0, len(tokens), size))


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
    """Opens a store that `prepare` wrote, and checks its tokens against their digest."""
    index = files.read_versioned(path / INDEX, FORMAT)
    if fault := _fault(path, index):
        raise UserError(f"the token store {path} is damaged: {fault}; delete it and prepare again")
    return Store(path, index, np.memmap(path / TOKENS, index["dtype"], "r"))


def warn_of_marks(name: str, count: int, mark: str) -> None:
    """Says so where a text seems to have a separator that was not named."""
    if count > 1:
        _log.warning(
            "warning: %s holds %s %d times; if that parts its documents, give --separator='%s' "
            "(in training, --config.data.separator)",
            *(name, mark, count, mark),
        )


def _warn(store: Store) -> Store:
    name, unknown = store.index["source"], store.index.get("unknown")
    for mark, count in store.index.get("marks", {}).items():
        warn_of_marks(name, count, mark)
    if unknown:
        _log.warning("warning: %d of the tokens of %s are unknown to its tokenizer", unknown, name)
    return store


def _counting(parts: Iterable[Part], marks: dict[str, int]) -> Iterator[Part]:
    for part in parts:
        for mark in marks:
            marks[mark] += part[0].count(mark)
        yield part


def _split_point(total: int, last_ends: np.ndarray, has_pairs: bool) -> int:
    """Holds out the last 100,000 documents or the last tenth of the tokens, whichever is less."""
    cut = total - int(HELD_OUT_SHARE * total)
    if len(last_ends) > HELD_OUT_DOCUMENTS:
        cut = max(cut, int(last_ends[0]))
    if has_pairs:
        ends = last_ends[-3::-2]
        return int(ends[np.argmin(np.abs(ends - cut))]) if len(ends) else cut
    boundary = int(last_ends[np.searchsorted(last_ends, cut)])
    return boundary if boundary - cut <= (total - cut) // 2 else cut


def prepare(source: sources.Source, output: Path) -> Store:
    """Tokenises a corpus into a new folder, in bounded memory."""
    files.require_vacant(output)
    tokenizer = source.tokenizer()
    dtype = "<u2" if tokenizer.size <= 2**16 else "<u4"
    digest, total, count, last_ends = hashlib.sha256(), 0, 0, np.zeros(0, np.int64)
    marks, unknown = dict.fromkeys({END_OF_TEXT, tokenizer.end_token}, 0), 0
    stream = streaming.tokenise(_counting(source.documents(), marks), tokenizer, dtype)
    bar = tqdm(desc="tokenising", unit=" tokens", unit_scale=True, delay=5, mininterval=1)
    with files.staged(output) as draft, bar:
        draft.mkdir()
        with (draft / TOKENS).open("wb") as file:
            for part, ended in stream:
                file.write(part.data)
                digest.update(part.data)
                ends = total + 1 + np.flatnonzero(part == tokenizer.end)
                last_ends = np.concatenate([last_ends, ends])[-HELD_OUT_DOCUMENTS - 1 :]
                total, count = total + len(part), count + ended
                if tokenizer.unknown is not None:
                    is_end = tokenizer.unknown == tokenizer.end
                    unknown += int(np.sum(part == tokenizer.unknown)) - is_end * ended
                bar.update(len(part))
        if total == 0:
            raise UserError(f"{source.name} is empty: it holds no text")
        if total < FEWEST_TOKENS:
            raise UserError(
                f"{source.name} is too short to split into training and held-out text: "
                f"{total} tokens, of at least {FEWEST_TOKENS}"
            )
        if unknown > total / 2 or (unknown and tokenizer.unknown == tokenizer.end):
            raise UserError(
                f"{unknown:,} of the {total:,} tokens of {source.name} are outside its "
                "tokenizer's vocabulary; choose another tokenizer"
            )
        tokenizer.save(draft)
        index: Json = {
            "format": FORMAT,
            "source": source.name,
            "documents": count,
            "tokens": total,
            "train_tokens": _split_point(total, last_ends, source.has_pairs),
            "dtype": dtype,
            "end_of_text": tokenizer.end,
            "end_token": tokenizer.end_token,
            "unknown": unknown,
            "marks": {mark: times for mark, times in sorted(marks.items()) if times},
            "digest": digest.hexdigest(),
            **({"pairs": True} if source.has_pairs else {}),
        }
        files.write_json(draft / INDEX, index)
    return _warn(Store(output, index, np.memmap(output / TOKENS, dtype, "r")))


def _place(source: sources.Source, cache: Path) -> Path:
    return cache / files.fingerprint([FORMAT, source.stamp, source.tokenizer().content])


def at(name: str) -> Store | None:
    """The store that `name` is, if it is one."""
    path = Path(name).expanduser()
    return open_store(path) if name and (path / INDEX).is_file() else None


def find(name: str, cache: Path, reading: Reading) -> Store | None:
    """The store that `name` is, or the one made from it under `cache`; None if there is none."""
    if store := at(name):
        return store
    source = sources.resolve(name, reading)
    # Release 1 named a store after its tokenizer's name, and the Markov chain's after nothing.
    tokenizer = reading.tokenizer if isinstance(reading.tokenizer, str) else GPT2
    named = name if name == markov.NAME else [*source.stamp, tokenizer]
    for path in (_place(source, cache), cache / files.fingerprint([FORMAT, named])):
        store = open_store(path) if (path / INDEX).is_file() else None
        if store and store.tokenizer.content == source.tokenizer().content:
            return _warn(store)
    return None


def fetched(name: str, reading: Reading) -> sources.Source:
    """The source, after any download."""
    sources.resolve(name, reading).fetch()
    return sources.resolve(name, reading)


def obtain(name: str, cache: Path, reading: Reading) -> Store:
    """As `find`, but prepares the text where that has not been done."""
    if store := find(name, cache, reading):
        return store
    cache.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cache / ".lock"):
        for abandoned in cache.glob(".*.draft"):
            shutil.rmtree(abandoned)
        source = fetched(name, reading)
        return find(name, cache, reading) or prepare(source, _place(source, cache))
