"""Tokenising a corpus into a store, in bounded memory, and going on after an interruption."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import logging
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock
import numpy as np
from tqdm import tqdm

from fixedpoint_flow.data import sources, streaming
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.data.documents import Part, Reading
from fixedpoint_flow.data.generated import Generator
from fixedpoint_flow.data.store import HELD_OUT_DOCUMENTS, HELD_OUT_SHARE, TOKENS, Store
from fixedpoint_flow.data.tokenizer import END_OF_TEXT, Tokenizer
from fixedpoint_flow.support import files, hub, options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json

PARTIAL, PROGRESS = ".partial", "progress.json"
_FEWEST_TOKENS, _SECONDS_BETWEEN_SAVES = 20, 5.0
_log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Progress:
    """Records how much of a source is tokenised. `text` hashes that text and the tokenizer."""

    source: str
    text: str = ""
    batches: int = 0
    tokens: int = 0
    documents: int = 0


def _saved(partial: Path) -> _Progress | None:
    with contextlib.suppress(OSError, UserError):
        return options.record(_Progress, files.read_json(partial / PROGRESS))
    return None


def _counting(parts: Iterable[Part], marks: dict[str, int]) -> Iterator[Part]:
    for part in parts:
        for mark in marks:
            marks[mark] += part[0].count(mark)
        yield part


def _keeping_pairs(parts: Iterator[Part], path: Path) -> Iterator[Part]:
    """Passes pairs on, and writes them as they are, since a tokenizer may not give them back."""
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for source, target in zip(parts, parts, strict=True):
            print(json.dumps([source[0], target[0]], ensure_ascii=False), file=file)
            yield from (source, target)


def _write_tokens(source: sources.Source, partial: Path, dtype: str) -> Json:
    """Writes or resumes `tokens.bin`, and returns the counts of documents and of end marks."""
    tokenizer, size = source.tokenizer(), np.dtype(dtype).itemsize
    marks = dict.fromkeys(sorted({END_OF_TEXT, tokenizer.end_token}), 0)
    parts = _counting(source.documents(), marks)
    if source.has_pairs:
        parts = _keeping_pairs(parts, partial / stores.TEXTS)
    batches = streaming.batches(parts, tokenizer)
    done = _saved(partial) or _Progress(source.name)
    text, path = hashlib.sha256(tokenizer.content.encode()), partial / TOKENS
    if done.batches:
        _log.info("resuming %s after %s tokens", partial.name, f"{done.tokens:,}")
        for batch in itertools.islice(batches, done.batches):
            text.update(streaming.content(batch))
        has_tokens = path.is_file() and path.stat().st_size >= size * done.tokens
        if text.hexdigest() != done.text or not has_tokens:
            _log.warning("the text or its tokenizer has changed, so tokenising starts again")
            (partial / PROGRESS).unlink()
            del parts, batches  # Closes the file of pairs.
            return _write_tokens(source, partial, dtype)
    bar = tqdm(
        desc="tokenising",
        unit=" tokens",
        unit_scale=True,
        delay=5,
        mininterval=1,
        initial=done.tokens,
    )
    with path.open("ab") as file, bar:
        file.truncate(size * done.tokens)
        last_save = time.monotonic()
        for batch, tokens in streaming.encoded(batches, tokenizer, dtype):
            file.write(tokens.data)
            text.update(streaming.content(batch))
            done.batches, done.tokens = done.batches + 1, done.tokens + len(tokens)
            done.documents += sum(piece.ends for piece in batch)
            bar.update(len(tokens))
            if time.monotonic() - last_save >= _SECONDS_BETWEEN_SAVES:
                file.flush()
                os.fsync(file.fileno())
                done.text, last_save = text.hexdigest(), time.monotonic()
                files.write_json(partial / PROGRESS, dataclasses.asdict(done))
    return {"documents": done.documents, "marks": {mark: n for mark, n in marks.items() if n}}


def _split_point(total: int, last_ends: np.ndarray, has_pairs: bool) -> int:
    """Returns the number of training tokens, cutting at a nearby end of a document or pair.

    The last 100,000 documents or the last tenth of the tokens are held out, whichever is less.
    """
    cut = total - max(int(HELD_OUT_SHARE * total), 1)
    if len(last_ends) > HELD_OUT_DOCUMENTS:
        cut = max(cut, int(last_ends[0]))
    if has_pairs:
        ends = last_ends[-3::-2]
        return int(ends[np.argmin(np.abs(ends - cut))]) if len(ends) else cut
    boundary = int(last_ends[np.searchsorted(last_ends, cut)])
    return boundary if boundary - cut <= (total - cut) // 2 else cut


def _survey(path: Path, dtype: str, tokenizer: Tokenizer) -> tuple[str, int, np.ndarray, int]:
    """Returns the tokens' digest and count, the last documents' ends, and the count of unknowns."""
    digest, total, last_ends, unknown = hashlib.sha256(), 0, np.zeros(0, np.int64), 0
    with path.open("rb") as file:
        while len(block := np.fromfile(file, dtype, 2**22)):
            digest.update(block.data)
            ends = total + 1 + np.flatnonzero(block == tokenizer.end)
            last_ends = np.concatenate([last_ends, ends])[-HELD_OUT_DOCUMENTS - 1 :]
            total, unknown = total + len(block), unknown + int(np.sum(block == tokenizer.unknown))
    return digest.hexdigest(), total, last_ends, unknown


def _index(source: sources.Source, partial: Path, dtype: str, counts: Json) -> Json:
    tokenizer = source.tokenizer()
    digest, total, last_ends, unknown = _survey(partial / TOKENS, dtype, tokenizer)
    is_end_unknown = tokenizer.unknown == tokenizer.end
    unknown -= is_end_unknown * counts["documents"]
    if total == 0:
        raise UserError(f"{source.name} is empty: it holds no text")
    if total < (2 if source.is_held_out else _FEWEST_TOKENS):
        raise UserError(
            f"{source.name} is too short to split into training and held-out text: "
            f"{total} tokens, and at least {_FEWEST_TOKENS} are needed"
        )
    if (unknown > total / 2 and not source.is_held_out) or (unknown and is_end_unknown):
        raise UserError(
            f"{unknown:,} of the {total:,} tokens of {source.name} are outside its "
            "tokenizer's vocabulary; choose another tokenizer"
        )
    return {
        "format": stores.FORMAT,
        "source": source.name,
        **counts,
        "tokens": total,
        "train_tokens": _split_point(total, last_ends, source.has_pairs),
        "dtype": dtype,
        "end_of_text": tokenizer.end,
        "end_token": tokenizer.end_token,
        "unknown": unknown,
        "digest": digest,
    } | ({"pairs": True, "texts": hub.sha256(partial / stores.TEXTS)} if source.has_pairs else {})


@contextlib.contextmanager
def _working_in(partial: Path) -> Iterator[None]:
    """Locks the partial folder. After a failure, keeps it only if it has progress to resume."""
    if not any((partial / name).exists() for name in (files.LOCK, PROGRESS)):
        files.require_vacant(partial)
    partial.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(partial / files.LOCK).acquire(timeout=0)
    except filelock.Timeout as error:
        raise UserError(f"another process is already writing {partial}") from error
    try:
        with lock, files.stopping_cleanly():
            yield
    except BaseException:
        if _saved(partial):
            _log.warning("%s keeps the progress so far; the same command resumes", partial)
        else:
            shutil.rmtree(partial, ignore_errors=True)
        raise


def prepare(source: sources.Source, output: Path) -> Store:
    """Tokenises a corpus into a new token store.

    The folder is named `OUTPUT.partial` until it is complete, and an interrupted call resumes from
    there.

    Args:
      source: the corpus.
      output: the store's folder, which must be absent or empty.

    Returns:
      The open store.

    Raises:
      UserError: if the folder is taken, or the corpus is unreadable, too short, or ill suited to
        its tokenizer.
    """
    files.require_vacant(output)
    dtype = "<u2" if source.tokenizer().size <= 2**16 else "<u4"
    with _working_in(partial := output.with_name(output.name + PARTIAL)):
        counts = _write_tokens(source, partial, dtype)
        try:
            index = _index(source, partial, dtype, counts)
        except UserError:
            (partial / PROGRESS).unlink(missing_ok=True)
            raise
        source.tokenizer().save(partial)
        files.write_json(partial / stores.INDEX, index)
        partial.replace(output)
    for name in (PROGRESS, files.LOCK):
        (output / name).unlink(missing_ok=True)
    return stores.with_warnings(Store(output, index, np.memmap(output / TOKENS, dtype, "r")))


def _clear_abandoned(cache: Path, name: str, place: Path) -> None:
    """Deletes drafts and unresumable partial stores, and moves this source's progress to `place`.

    A source that has changed gets a new place, where its earlier progress may still serve.
    """
    for draft in cache.glob(".*.draft"):
        shutil.rmtree(draft)
    for partial in cache.glob(f"*{PARTIAL}"):
        own, done = place.with_name(place.name + PARTIAL), _saved(partial)
        if done and done.source == name and not own.exists():
            partial.replace(own)
        elif done is None:
            shutil.rmtree(partial)


def obtain(name: str | Generator, cache: Path, reading: Reading) -> Store:
    """Opens the token store for a source, and first prepares the store if there is none.

    Args:
      name: a file, folder, glob or data set, as `data.source` names it, or the folder of a store.
      cache: the folder that holds prepared stores.
      reading: how the source becomes tokens.

    Returns:
      The open store.
    """
    if store := stores.find(name, cache, reading):
        return store
    cache.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cache / files.LOCK):
        source = sources.fetched(name, reading)
        if store := stores.find(name, cache, reading):
            return store
        _clear_abandoned(cache, source.name, place := stores.place(source, cache))
        return prepare(source, place)
