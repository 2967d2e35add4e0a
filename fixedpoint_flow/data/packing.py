"""Cutting a token stream into rows, and choosing the rows of each update."""

import functools

import numpy as np

from fixedpoint_flow.data import store as stores

_DRAWS_A_WINDOW = 32


@functools.lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(count)


class Rows:
    """A token stream seen as numbered rows of L tokens. A subclass sets `count` and has `read`.

    Attributes:
      count: the number of rows.
      has_end: whether a row can hold end-of-text.
      has_given: whether each row comes with its own known positions, which `given` reads.
    """

    count: int
    has_end = True
    has_given = False

    def __init__(self, tokens: stores.Tokens, length: int, end: int):
        """Takes the stream `[N]`, the length L of a row, and the token that ends a document."""
        self._tokens, self._length, self._end = tokens, length, end

    @property
    def per_epoch(self) -> int:
        """The number of rows in one pass over the stream."""
        return self.count

    def read(self, indices: np.ndarray) -> np.ndarray:
        """Reads some rows.

        Args:
          indices: the rows' numbers, in any shape.

        Returns:
          Their tokens, `[*indices.shape, L]`.
        """
        raise NotImplementedError

    def given(self, indices: np.ndarray) -> np.ndarray:
        """Reads the known positions of some rows, if `has_given`.

        Args:
          indices: the rows' numbers, in any shape.

        Returns:
          A boolean mask `[*indices.shape, L]`.
        """
        raise NotImplementedError

    def choose(self, seed: int, step: int, size: int) -> np.ndarray:
        """Chooses the rows of one update. By default each epoch visits every row once.

        Args:
          seed: the seed of the order.
          step: the number of the update.
          size: the number of rows in an update.

        Returns:
          The rows' numbers, `[size]`.
        """
        epochs, places = np.divmod(step * size + np.arange(size), self.count)
        chosen = np.empty(size, np.int64)
        for epoch in np.unique(epochs):
            here = epochs == epoch
            chosen[here] = _shuffle(seed, int(epoch), self.count)[places[here]]
        return chosen

    def spread(self, count: int) -> np.ndarray:
        """Picks rows from all over the stream that share no token, always the same ones.

        Args:
          count: the most rows to pick.

        Returns:
          The rows' numbers, in increasing order.
        """
        return np.linspace(0, self.count - 1, min(count, self.count)).astype(np.int64)


class Wrapped(Rows):
    """The paper's packing: consecutive pieces of L - 2 tokens, each between two end-of-text."""

    def __init__(self, tokens: stores.Tokens, length: int, end: int):
        super().__init__(tokens, length, end)
        self._piece = length - 2
        self.count = len(tokens) // self._piece

    def read(self, indices: np.ndarray) -> np.ndarray:
        pieces = self._tokens[indices[..., None] * self._piece + np.arange(self._piece)]
        edges = [(0, 0)] * indices.ndim + [(1, 1)]
        return np.pad(pieces.astype(np.int32), edges, constant_values=self._end)


class Windows(Rows):
    """Every window of L tokens inside a document. An update draws its windows uniformly.

    A document shorter than L has one window, which starts with it and runs on into the next.
    """

    def __init__(self, tokens: stores.Tokens, length: int, end: int):
        super().__init__(tokens, length, end)
        stops = np.append(stores.places_of(end, tokens), len(tokens))
        starts = np.concatenate([[0], stops[:-1] + 1])
        self._starts, sizes = starts[stops > starts], (stops - starts)[stops > starts]
        self._first = np.concatenate([[0], np.cumsum(np.maximum(sizes - length + 1, 1))])
        self.has_end = bool((sizes < length).any())
        self.count = int(self._first[-1]) if len(tokens) >= length else 0

    @property
    def per_epoch(self) -> int:
        return len(self._tokens) // self._length

    def _offsets(self, indices: np.ndarray) -> np.ndarray:
        document = np.searchsorted(self._first, indices, side="right") - 1
        offsets = self._starts[document] + indices - self._first[document]
        return np.asarray(np.minimum(offsets, len(self._tokens) - self._length))

    def read(self, indices: np.ndarray) -> np.ndarray:
        places = self._offsets(indices)[..., None] + np.arange(self._length)
        return np.asarray(self._tokens[places], np.int32)

    def choose(self, seed: int, step: int, size: int) -> np.ndarray:
        return np.random.RandomState([seed, step]).randint(self.count, size=size, dtype=np.int64)

    def spread(self, count: int) -> np.ndarray:
        """Draws windows as training does, and skips any that overlaps an earlier one.

        Cutting each document from its start would favour first sentences and short documents.
        """
        draws = min(self.count, _DRAWS_A_WINDOW * count)
        drawn = np.random.default_rng(0).choice(self.count, draws, replace=False)
        kept: list[int] = []
        taken: dict[int, int] = {}  # The offset of the kept window, if any, in each L tokens.
        for index, offset in zip(drawn.tolist(), self._offsets(drawn).tolist(), strict=True):
            cell = offset // self._length
            neighbours = (taken[c] for c in (cell - 1, cell, cell + 1) if c in taken)
            if len(kept) < count and all(abs(offset - n) >= self._length for n in neighbours):
                kept.append(index)
                taken[cell] = offset
        return np.sort(kept)


class Padded(Rows):
    """A row for each document, which end-of-text fills. No document may be longer than a row."""

    documents_a_row = 1

    def __init__(self, tokens: stores.Tokens, length: int, end: int):
        super().__init__(tokens, length, end)
        self._ends = stores.places_of(end, tokens).reshape(-1, self.documents_a_row)
        self._starts, self.count = np.append(0, self._ends[:, -1] + 1)[:-1], len(self._ends)

    def _padded(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        places = np.minimum(starts[..., None] + np.arange(self._length), ends[..., None])
        return np.asarray(self._tokens[places], np.int32)

    def read(self, indices: np.ndarray) -> np.ndarray:
        return self._padded(self._starts[indices], self._ends[indices, -1])


class Pairs(Padded):
    """A row for each pair: its source, end-of-text, its target, and end-of-text from there on."""

    documents_a_row = 2


class Targets(Pairs):
    """A row for the target of each pair. It is known wherever the source has the same token."""

    has_given = True

    def __init__(self, tokens: stores.Tokens, length: int, end: int):
        super().__init__(tokens, length, end)
        self.has_end = bool((np.diff(self._ends) <= length).any())

    def read(self, indices: np.ndarray) -> np.ndarray:
        return self._padded(self._ends[indices, 0] + 1, self._ends[indices, 1])

    def given(self, indices: np.ndarray) -> np.ndarray:
        sources = self._padded(self._starts[indices], self._ends[indices, 0])
        return np.asarray(sources == self.read(indices))
