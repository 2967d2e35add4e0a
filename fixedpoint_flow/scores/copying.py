"""Finding text that is copied from the training data, exactly or with some tokens changed."""

import functools
from collections.abc import Sequence

import numpy as np

from fixedpoint_flow.data.store import Tokens
from fixedpoint_flow.data.tokenizer import Tokenizer

INDEXED_TOKENS = 2**25
_COPIED_RUN, _PIECE, _IN_ORDER, _IN_A_ROW, _SHIFT = 12, 16, 12, 8, 4
_SEED_RUN, _PLACES_A_SEED = 3, 8


def _hashed_runs(tokens: np.ndarray, n: int) -> np.ndarray:
    """Hashes every n-gram along the last axis."""
    stream, count = np.asarray(tokens, np.uint64), max(tokens.shape[-1] - n + 1, 0)
    hashes = np.zeros((*tokens.shape[:-1], count), np.uint64)
    for offset in range(n):
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes += stream[..., offset : offset + count]
    return hashes


def common_subsequence(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Measures the longest common subsequence of each pair of rows.

    Args:
      first: token ids, `[N, A]`.
      second: token ids, `[N, B]`.

    Returns:
      The lengths, `[N]`.
    """
    longest = np.zeros((len(second), second.shape[1] + 1), np.int16)
    for token in first.T:
        extended = np.maximum(longest[:, 1:], longest[:, :-1] + (second == token[:, None]))
        longest[:, 1:] = np.maximum.accumulate(extended, axis=1)
    return longest[:, -1]


class TrainingText:
    """An index of the first 2²⁵ tokens of the training data, which is built on first use.

    Args:
      tokenizer: the tokenizer of the training data.
      stream: its tokens.
    """

    def __init__(self, tokenizer: Tokenizer, stream: Tokens):
        self.tokenizer, self._stream = tokenizer, stream[:INDEXED_TOKENS]
        self._sorted_runs = functools.cache(lambda n: np.sort(_hashed_runs(self._stream, n)))

    def _has_runs(self, tokens: np.ndarray, n: int) -> np.ndarray:
        """Tells for each n-gram along the last axis whether the training data has it."""
        known, runs = self._sorted_runs(n), _hashed_runs(tokens, n)
        return np.asarray(known.searchsorted(runs, "right") > known.searchsorted(runs))

    @functools.cached_property
    def _seeds(self) -> tuple[np.ndarray, np.ndarray]:
        """The hashes of all 3-grams in increasing order, and the place of each."""
        hashes = _hashed_runs(self._stream, _SEED_RUN)
        places = np.argsort(hashes, kind="stable")
        return hashes[places], places

    def copied(self, texts: Sequence[str]) -> float:
        """Measures exact copying.

        Args:
          texts: the samples.

        Returns:
          The share of their 12-grams that are in the training data; 0 if they have none.
        """
        rows = map(np.array, self.tokenizer.encode(texts))
        found = np.concatenate([self._has_runs(row, _COPIED_RUN) for row in rows])
        return float(found.mean()) if len(found) else 0.0

    def _are_recited(self, pieces: np.ndarray) -> np.ndarray:
        """Aligns each piece `[P, 16]` with the passages that share one of its 3-grams."""
        (known, places), seeds = self._seeds, _hashed_runs(pieces, _SEED_RUN)
        first, stop = known.searchsorted(seeds), known.searchsorted(seeds, "right")
        piece, offset, hit = np.nonzero(np.arange(_PLACES_A_SEED) < (stop - first)[..., None])
        starts = places[first[piece, offset] + hit] - offset
        passages = self._stream.take(
            starts[:, None] + np.arange(-_SHIFT, _PIECE + _SHIFT), mode="clip"
        )
        is_near = common_subsequence(pieces[piece], passages) >= _IN_ORDER
        has_a_run = self._has_runs(pieces, _IN_A_ROW).any(axis=1)
        return np.asarray(has_a_run | np.isin(np.arange(len(pieces)), piece[is_near]))

    def recited(self, texts: Sequence[str]) -> float:
        """Measures copying that survives some tokens being changed, added or left out.

        Args:
          texts: the samples, which are cut into pieces of 16 tokens.

        Returns:
          The share of pieces that have 8 tokens in a row, or 12 in order, in common with one
          passage of the training data; 0 if there is no whole piece.
        """
        rows = (row[: len(row) // _PIECE * _PIECE] for row in self.tokenizer.encode(texts))
        found = np.concatenate([self._are_recited(np.reshape(row, (-1, _PIECE))) for row in rows])
        return float(found.mean()) if len(found) else 0.0
