"""The token store: a corpus tokenised once, then memory-mapped."""

import collections
import concurrent.futures
import dataclasses
import functools
import hashlib
import itertools
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock
import numpy as np
from tqdm import tqdm

from fixedpoint_flow import files
from fixedpoint_flow.data import sources
from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.errors import UserError
from fixedpoint_flow.options import Json

FORMAT = 1
INDEX, TOKENS = "store.json", "tokens.bin"
HELD_OUT_DOCUMENTS, HELD_OUT_SHARE, FEWEST_TOKENS = 100_000, 0.1, 20
_BATCH_CHARACTERS, _PIECE_CHARACTERS = 2**21, 2**16
# GPT-2 never merges across the start of a space that stands between two words.
_SAFE_CUT = re.compile(r"(?<=\w) (?=\w)")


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
        return Tokenizer.load(self.path)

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


def open_store(path: Path) -> Store:
    """Opens a store that `prepare` wrote."""
    index = files.read_versioned(path / INDEX, FORMAT)
    size = index["tokens"] * np.dtype(index["dtype"]).itemsize
    if not (path / TOKENS).is_file() or (path / TOKENS).stat().st_size != size:
        raise UserError(f"{path / TOKENS} is damaged; delete {path} and prepare the text again")
    return Store(path, index, np.memmap(path / TOKENS, index["dtype"], "r"))


def _pieces(documents: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Each document in pieces that tokenise independently, flagged where it ends."""
    for text in documents:
        if not text or text.isspace():
            continue
        start = 0
        while cut := _SAFE_CUT.search(text, start + _PIECE_CHARACTERS):
            yield text[start : cut.start()], False
            start = cut.start()
        yield text[start:], True


def _tokenised(documents: Iterable[str], tokenizer: Tokenizer, dtype: str) -> Iterator[np.ndarray]:
    """The token stream in parts. Reading goes on while earlier parts are being tokenised."""

    def encode(batch: list[tuple[str, bool]]) -> np.ndarray:
        rows = tokenizer.encode([text for text, _ in batch])
        for row, (_, ends) in zip(rows, batch, strict=True):
            row += [tokenizer.end] * ends
        return np.fromiter(itertools.chain.from_iterable(rows), dtype)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        pending: collections.deque[concurrent.futures.Future[np.ndarray]] = collections.deque()
        batch, size = [], 0
        for piece in _pieces(documents):
            batch.append(piece)
            if (size := size + len(piece[0]) + 64) >= _BATCH_CHARACTERS:
                pending.append(pool.submit(encode, batch))
                batch, size = [], 0
            if len(pending) > 2:
                yield pending.popleft().result()
        pending.append(pool.submit(encode, batch))
        yield from (future.result() for future in pending)


def _split_point(total: int, last_ends: np.ndarray) -> int:
    """Holds out the last 100,000 documents or the last tenth of the tokens, whichever is less."""
    cut = total - int(HELD_OUT_SHARE * total)
    if len(last_ends) > HELD_OUT_DOCUMENTS:
        cut = max(cut, int(last_ends[0]))
    boundary = int(last_ends[np.searchsorted(last_ends, cut)])
    return boundary if boundary - cut <= (total - cut) // 2 else cut


def prepare(source: sources.Source, output: Path) -> Store:
    """Tokenises a corpus into a new folder, in bounded memory."""
    files.require_vacant(output)
    tokenizer = source.tokenizer()
    dtype = "<u2" if tokenizer.size <= 2**16 else "<u4"
    digest, total, count, last_ends = hashlib.sha256(), 0, 0, np.zeros(0, np.int64)
    bar = tqdm(desc="tokenising", unit=" tokens", unit_scale=True, delay=5, mininterval=1)
    with files.staged(output) as draft, bar:
        draft.mkdir()
        with (draft / TOKENS).open("wb") as file:
            for part in _tokenised(source.documents(), tokenizer, dtype):
                file.write(part.data)
                digest.update(part.data)
                ends = total + 1 + np.flatnonzero(part == tokenizer.end)
                last_ends = np.concatenate([last_ends, ends])[-HELD_OUT_DOCUMENTS - 1 :]
                total, count = total + len(part), count + len(ends)
                bar.update(len(part))
        if total == 0:
            raise UserError(f"{source.name} is empty: it holds no text")
        if total < FEWEST_TOKENS:
            raise UserError(
                f"{source.name} is too short to split into training and held-out text: "
                f"{total} tokens, of at least {FEWEST_TOKENS}"
            )
        tokenizer.save(draft)
        index = {
            "format": FORMAT,
            "source": source.name,
            "documents": count,
            "tokens": total,
            "train_tokens": _split_point(total, last_ends),
            "dtype": dtype,
            "end_of_text": tokenizer.end,
            "digest": digest.hexdigest(),
        }
        files.write_json(draft / INDEX, index)
    return open_store(output)


def _place(source: sources.Source, cache: Path) -> Path:
    return cache / files.fingerprint([FORMAT, source.stamp])


def find(name: str, cache: Path, **options: str) -> Store | None:
    """The store that `name` is, or the one made from it under `cache`; None if there is none."""
    if name and (Path(name) / INDEX).is_file():
        return open_store(Path(name))
    path = _place(sources.resolve(name, **options), cache)
    return open_store(path) if (path / INDEX).is_file() else None


def obtain(name: str, cache: Path, **options: str) -> Store:
    """As `find`, but prepares the text where that has not been done."""
    if store := find(name, cache, **options):
        return store
    cache.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cache / ".lock"):
        for abandoned in cache.glob(".*.draft"):
            shutil.rmtree(abandoned)
        sources.resolve(name, **options).fetch()
        source = sources.resolve(name, **options)
        return find(name, cache, **options) or prepare(source, _place(source, cache))
