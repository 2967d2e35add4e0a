"""Cutting a token stream into rows, and choosing the rows of each step."""

import functools

import numpy as np

from fixedpoint_flow.data import store as stores
from fixedpoint_flow.support.errors import UserError


class Wrapped:
    """The paper's packing: consecutive pieces of L - 2 tokens, each between two end-of-text."""

    has_end = True

    def __init__(self, tokens: np.ndarray, length: int, end: int):
        self._tokens, self._piece, self._end = tokens, length - 2, end
        self.count = len(tokens) // self._piece

    def read(self, indices: np.ndarray) -> np.ndarray:
        """The rows with these numbers, `[*indices.shape, L]`."""
        pieces = self._tokens[indices[..., None] * self._piece + np.arange(self._piece)]
        edges = [(0, 0)] * indices.ndim + [(1, 1)]
        return np.pad(pieces.astype(np.int32), edges, constant_values=self._end)

    def choose(self, seed: int, step: int, size: int) -> np.ndarray:
        """The row numbers of a step."""
        return _by_epochs(self.count, seed, step, size)

    def disjoint(self) -> np.ndarray:
        """Numbers of rows that share no token."""
        return np.arange(self.count)


@functools.lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(count)


def _by_epochs(count: int, seed: int, step: int, size: int) -> np.ndarray:
    """Each epoch visits every row once."""
    epochs, places = np.divmod(step * size + np.arange(size), count)
    chosen = np.empty(size, np.int64)
    for epoch in np.unique(epochs):
        here = epochs == epoch
        chosen[here] = _shuffle(seed, int(epoch), count)[places[here]]
    return chosen


def _ends(tokens: np.ndarray, end: int) -> np.ndarray:
    """The places of end-of-text."""
    found = [start + np.flatnonzero(block == end) for start, block in stores.blocks(tokens)]
    return np.concatenate([np.zeros(0, np.int64), *found])


class Windows:
    """Every window of L tokens inside a document.

    A document shorter than L has one window, which starts with it and runs on into the next.
    """

    def __init__(self, tokens: np.ndarray, length: int, end: int):
        self._tokens, self._length = tokens, length
        stops = np.append(_ends(tokens, end), len(tokens))
        starts = np.concatenate([[0], stops[:-1] + 1])
        self._starts, sizes = starts[stops > starts], (stops - starts)[stops > starts]
        self._first = np.concatenate([[0], np.cumsum(np.maximum(sizes - length + 1, 1))])
        self.has_end = bool((sizes < length).any())
        self.count = int(self._first[-1]) if len(tokens) >= length else 0

    def _offsets(self, indices: np.ndarray) -> np.ndarray:
        document = np.searchsorted(self._first, indices, side="right") - 1
        offsets = self._starts[document] + indices - self._first[document]
        return np.asarray(np.minimum(offsets, len(self._tokens) - self._length))

    def read(self, indices: np.ndarray) -> np.ndarray:
        """The rows with these numbers, `[*indices.shape, L]`."""
        places = self._offsets(indices)[..., None] + np.arange(self._length)
        return np.asarray(self._tokens[places], np.int32)

    def choose(self, seed: int, step: int, size: int) -> np.ndarray:
        """The row numbers of a step, drawn uniformly."""
        return np.random.RandomState([seed, step]).randint(self.count, size=size, dtype=np.int64)

    def disjoint(self) -> np.ndarray:
        """Numbers of rows that share no token."""
        spans = zip(self._first[:-1], self._first[1:], strict=True)
        indices = np.concatenate([np.arange(a, b, self._length) for a, b in spans])
        kept, free = [], 0
        for index, offset in zip(indices, self._offsets(indices), strict=True):
            if offset >= free:
                kept.append(index)
                free = offset + self._length
        return np.array(kept)


class Pairs:
    """A row for each pair: its source, end-of-text, its target, and end-of-text from there on."""

    has_end = True

    def __init__(self, tokens: np.ndarray, length: int, end: int):
        self._tokens, self._length = tokens, length
        self._stops = _ends(tokens, end)[1::2]
        self._starts, self.count = np.append(0, self._stops + 1)[:-1], len(self._stops)
        if (longest := (self._stops - self._starts + 1).max(initial=0)) > length:
            raise UserError(
                f"a pair takes {longest} tokens with its two ends; raise data.length from {length}"
            )

    def read(self, indices: np.ndarray) -> np.ndarray:
        """The rows with these numbers, `[*indices.shape, L]`."""
        places = self._starts[indices, None] + np.arange(self._length)
        return np.asarray(self._tokens[np.minimum(places, self._stops[indices, None])], np.int32)

    def choose(self, seed: int, step: int, size: int) -> np.ndarray:
        """The row numbers of a step."""
        return _by_epochs(self.count, seed, step, size)

    def disjoint(self) -> np.ndarray:
        """Numbers of rows that share no token."""
        return np.arange(self.count)


PAIRS = "pairs"
Rows = Wrapped | Windows | Pairs
PACKINGS: dict[str, type[Rows]] = {"wrapped": Wrapped, "windows": Windows, PAIRS: Pairs}


class Corpus:
    """A token store seen as rows of one length."""

    def __init__(self, store: stores.Store, length: int, packing: str):
        self.store, self.length, self.packing = store, length, packing
        if store.index.get("pairs", False) != (packing == PAIRS):
            raise UserError(
                "data.packing=pairs and data.target_column go together: use experiments/pairs.py"
            )
        self.train, self.held_out = (
            PACKINGS[packing](tokens, length, store.index["end_of_text"])
            for tokens in (store.train, store.held_out)
        )
        if not (self.train.count and self.held_out.count):
            raise UserError(
                f"{store.index['source']} is too short: {len(store.tokens):,} tokens, and rows of "
                f"{length} need about {round(length / stores.HELD_OUT_SHARE):,} or more"
            )

    @property
    def rows_an_epoch(self) -> int:
        """The number of rows in one pass over the training text."""
        overlap = isinstance(self.train, Windows)
        return len(self.store.train) // self.length if overlap else self.train.count

    def identity(self) -> dict[str, str | int]:
        """Everything that decides which rows there are."""
        digest = self.store.index["digest"]
        return {"digest": digest, "length": self.length, "packing": self.packing}

    def vocabulary(self) -> np.ndarray:
        """The tokens that a row can hold, in increasing order."""
        present = self.store.train_counts + self.store.held_out_counts > 0
        present[self.store.index["end_of_text"]] = self.train.has_end or self.held_out.has_end
        return np.flatnonzero(present).astype(np.int32)

    def texts(self, count: int) -> list[str]:
        """The text of `held_out_rows`."""
        return self.store.tokenizer.decode(self.held_out_rows(count), real=True)

    def held_out_rows(self, count: int) -> np.ndarray:
        """At most `count` held-out rows, evenly spread, that share no token."""
        indices = self.held_out.disjoint()
        spread = np.linspace(0, len(indices) - 1, min(count, len(indices))).astype(int)
        return self.held_out.read(indices[spread])
