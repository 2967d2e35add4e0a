"""Dividing a token store into training, validation and test data, without copying it."""

import zlib
from typing import NamedTuple

import numpy as np

from fixedpoint_flow.data import store as stores

AUTO, BY_HASH, AT_END = "auto", "hash", "end"
VALIDATION, TEST = "validation", "test"

_PARTS_OF_A_LARGE_TEXT, _PARTS_OF_A_SMALL_TEXT = 20, 10
_ENOUGH_HELD_OUT, _MOST_HELD_OUT = 2**14, 2**24
_BLOCKS, _SHORTEST_BLOCK, _LONGEST_BLOCK = 400, 256, 4096


class Stream:
    """Some stretches of a store's tokens, which are indexed as if they were one array.

    Args:
      tokens: the store's tokens, `[N]`.
      starts: where each stretch starts, `[K]`.
      stops: where each stretch stops, exclusive, `[K]`.
    """

    def __init__(self, tokens: np.ndarray, starts: np.ndarray, stops: np.ndarray):
        self._tokens, self._starts = np.asarray(tokens), starts
        self._offsets = np.append(0, np.cumsum(stops - starts))

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def __getitem__(self, places: slice | np.ndarray) -> np.ndarray:
        """Reads the tokens of a plain slice, or those at an array of places."""
        if not isinstance(places, slice):
            stretch = self._offsets.searchsorted(places, "right") - 1
            return np.asarray(self._tokens[self._starts[stretch] + places - self._offsets[stretch]])
        edges = np.clip(self._offsets, *places.indices(len(self))[:2])
        starts, sizes = self._starts + edges[:-1] - self._offsets[:-1], np.diff(edges)
        pieces = (self._tokens[starts[i] : starts[i] + sizes[i]] for i in np.flatnonzero(sizes))
        return np.concatenate([self._tokens[:0], *pieces])


class Split(NamedTuple):
    """The three parts of a store.

    Attributes:
      name: the rule that made them, "hash" or "end".
      train: the training data.
      validation: held-out data for watching and tuning.
      test: held-out data for a final verdict.
    """

    name: str
    train: Stream
    validation: Stream
    test: Stream


def at_end(store: stores.Store) -> Split:
    """Holds out the end of the stream, as the paper's authors do.

    Args:
      store: the token store, whose index says where the training data ends.

    Returns:
      The split. Its one held-out part serves as both validation and test data.
    """
    edges = np.array([0, store.index["train_tokens"], len(store.tokens)])
    train, held_out = (
        Stream(store.tokens, edges[:1], edges[1:2]),
        Stream(store.tokens, edges[1:2], edges[2:]),
    )
    return Split(AT_END, train, held_out, held_out)


def _blocks(stops: np.ndarray) -> np.ndarray:
    """Cuts each long document into equal blocks, and returns where every block stops."""
    usual = np.clip(stops[-1] // _BLOCKS, _SHORTEST_BLOCK, _LONGEST_BLOCK)
    shortest = max(1, min(usual, stops[-1] // (2 * _PARTS_OF_A_LARGE_TEXT)))
    sizes = np.diff(stops, prepend=0)
    counts = np.maximum(sizes // shortest, 1)
    document = np.repeat(np.arange(len(stops)), counts)
    blocks_after = np.cumsum(counts)[document] - 1 - np.arange(len(document))
    return np.asarray(stops[document] - sizes[document] * blocks_after // counts[document])


def _parts_by_hash(hashes: np.ndarray, sizes: np.ndarray, quota: int) -> np.ndarray:
    """Labels each unit: 0 for training, 1 for validation and 2 for test.

    Units of one hash stay together. The lowest hashes fill the validation part, and the next fill
    the test part. A unit whose copies alone would overfill a part stays in the training data.
    """
    _, kind = np.unique(hashes, return_inverse=True)
    weights = np.bincount(kind, sizes)
    labels, free = np.zeros(len(weights), int), np.flatnonzero(weights <= 2 * quota)
    for label in (1, 2):
        taken, free = np.split(free, [np.cumsum(weights[free]).searchsorted(quota) + 1])
        labels[taken] = label
    return labels[kind]


def _joined(store: stores.Store, edges: np.ndarray, is_chosen: np.ndarray) -> Stream:
    """Joins the chosen units. End-of-text marks each place where a document was cut off."""
    starts, stops = (
        edges[np.flatnonzero(np.diff(is_chosen, prepend=False, append=False))].reshape(-1, 2).T
    )
    after_cuts = 1 + np.flatnonzero(store.tokens[stops - 1] != store.index["end_of_text"])
    total = len(store.tokens)  # The store's last token is always end-of-text.
    return Stream(
        store.tokens, np.insert(starts, after_cuts, total - 1), np.insert(stops, after_cuts, total)
    )


def by_hash(store: stores.Store, length: int) -> Split:
    """Holds out documents by a hash of their tokens, so that duplicates fall on one side.

    A long document is split in blocks, and a pair by its source. Each held-out part takes a
    twentieth of the tokens, or up to a tenth of a small text.

    Args:
      store: the token store.
      length: the length of a row. A held-out part gets at least this many tokens.

    Returns:
      The split. A part can be empty if the text has very few different documents.
    """
    tokens, total = np.asarray(store.tokens), len(store.tokens)
    ends = 1 + stores.places_of(store.index["end_of_text"], tokens)
    has_pairs = store.index.get("pairs", False)
    edges = np.append(0, ends[1::2] if has_pairs else _blocks(ends))
    hashed = zip(edges[:-1].tolist(), (ends[::2] if has_pairs else edges[1:]).tolist(), strict=True)
    hashes = np.fromiter((zlib.crc32(tokens[a:b].data) for a, b in hashed), np.uint32)
    fewest = max(min(total // _PARTS_OF_A_SMALL_TEXT, _ENOUGH_HELD_OUT), length)
    quota = max(fewest, min(total // _PARTS_OF_A_LARGE_TEXT, _MOST_HELD_OUT))
    labels = _parts_by_hash(hashes, np.diff(edges), quota)
    return Split(BY_HASH, *(_joined(store, edges, labels == label) for label in range(3)))
