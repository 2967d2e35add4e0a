"""From documents of any size to tokens, in bounded memory."""

import collections
import concurrent.futures
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fixedpoint_flow.data.documents import Part
from fixedpoint_flow.data.tokenizer import Tokenizer

_BATCH_BYTES, _PIECE, _CONTEXT, _TRIES = 2**19, 2**15, 256, 64
# The likeliest token boundaries: before a space between words, then after a word.
_PLACES = (re.compile(r"(?<=\w) (?=\w)"), re.compile(r"(?<=\w)\W"), re.compile(r".", re.DOTALL))


class Piece(NamedTuple):
    """Holds a stretch of a document that can be tokenised on its own.

    Attributes:
      text: the stretch. After a cut, it starts with the end of the piece before, as context.
      skip: the number of tokens of that context, which are dropped.
      ends: whether the document ends with this piece.
    """

    text: str
    skip: int
    ends: bool


def _find_cut(text: str, start: int, tokenizer: Tokenizer) -> tuple[int, int]:
    """Returns a cut at which later text changes no earlier token, and the context's token count."""
    searches = (pattern.finditer(text, start, start + _PIECE - _CONTEXT) for pattern in _PLACES)
    for match in itertools.chain.from_iterable(itertools.islice(s, _TRIES) for s in searches):
        cut = match.start()
        around = text[cut - _CONTEXT : cut + _CONTEXT]
        before, across = tokenizer.encode([around[:_CONTEXT], around])
        if across[: len(before)] == before:
            break
    return cut, len(before)


def _pieces(parts: Iterable[Part], tokenizer: Tokenizer) -> Iterator[Piece]:
    held, skip, is_cut = "", 0, False
    for text, ends in parts:
        held, start = held + text, 0
        while len(held) - start > 2 * _PIECE:
            cut, context = _find_cut(held, start + _PIECE, tokenizer)
            yield Piece(held[start:cut], skip, False)
            start, skip, is_cut = cut - _CONTEXT, context, True
        held = held[start:]
        if ends:
            if is_cut or held.strip():
                yield Piece(held, skip, True)
            held, skip, is_cut = "", 0, False


def batches(parts: Iterable[Part], tokenizer: Tokenizer) -> Iterator[list[Piece]]:
    """Groups documents into batches of about equal size, and drops blank documents.

    Args:
      parts: consecutive parts of documents.
      tokenizer: decides where a long document can be cut without changing its tokens.

    Yields:
      Lists of pieces. The last list may be empty.
    """
    batch, size = list[Piece](), 0
    for piece in _pieces(parts, tokenizer):
        batch.append(piece)
        if (size := size + len(piece.text.encode()) + 64) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def content(batch: list[Piece]) -> bytes:
    """Serialises a batch for hashing.

    Args:
      batch: a list from `batches`.

    Returns:
      Bytes that differ between different batches.
    """
    return "".join(f"{piece.skip},{piece.ends},{piece.text}\0" for piece in batch).encode()


def encoded(
    batches: Iterable[list[Piece]], tokenizer: Tokenizer, dtype: str
) -> Iterator[tuple[list[Piece], np.ndarray]]:
    """Tokenises batches on background threads, while later batches are being read.

    Args:
      batches: lists of pieces.
      tokenizer: the tokenizer to apply.
      dtype: the NumPy type of a token.

    Yields:
      Each batch, in order, with its tokens `[N]`. End-of-text follows each document.
    """

    def encode(batch: list[Piece]) -> tuple[list[Piece], np.ndarray]:
        rows = tokenizer.encode([piece.text for piece in batch])
        for row, piece in zip(rows, batch, strict=True):
            del row[: piece.skip]
            row += [tokenizer.end] * piece.ends
        return batch, np.fromiter(itertools.chain.from_iterable(rows), dtype)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        pending = collections.deque[concurrent.futures.Future[tuple[list[Piece], np.ndarray]]]()
        for batch in batches:
            pending.append(pool.submit(encode, batch))
            if len(pending) > 2:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
