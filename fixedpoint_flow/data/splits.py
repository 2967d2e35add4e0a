"""Dividing a token store into training, validation and test data, without copying it."""

import itertools
import logging
import zlib
from typing import NamedTuple

import numpy as np

from fixedpoint_flow.data import store as stores
from fixedpoint_flow.support.errors import UserError

AUTO, BY_HASH, AT_END, NONE = "auto", "hash", "end", "none"
TRAIN, VALIDATION, TEST = "train", "validation", "test"

_PARTS_OF_A_LARGE_TEXT, _PARTS_OF_A_SMALL_TEXT = 20, 10
_ENOUGH_HELD_OUT, _MOST_HELD_OUT = 2**14, 2**24
_BLOCKS, _SHORTEST_BLOCK, _LONGEST_BLOCK = 400, 256, 4096
_log = logging.getLogger(__name__)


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
      name: the rule that made them: "hash", "end", or "none" if nothing is held out.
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


def labels_by_hash(
    hashes: np.ndarray, sizes: np.ndarray, length: int = 0, *, spares_any: bool = False
) -> np.ndarray:
    """Assigns the units of a text to its parts. Units of one hash stay together.

    The lowest hashes fill the validation part, and the next fill the test part. Each takes a
    twentieth of the tokens, or up to a tenth of a small text. A unit whose copies alone would
    overfill a part stays in the training data.

    Args:
      hashes: each unit's hash, `[N]`.
      sizes: each unit's number of tokens, `[N]`.
      length: the fewest tokens that a part should have.
      spares_any: whether a part may be overfilled where it would otherwise stay empty.

    Returns:
      A label for each unit, `[N]`: 0 for training, 1 for validation and 2 for test.
    """
    total = int(sizes.sum())
    fewest = max(min(total // _PARTS_OF_A_SMALL_TEXT, _ENOUGH_HELD_OUT), length)
    quota = max(fewest, min(total // _PARTS_OF_A_LARGE_TEXT, _MOST_HELD_OUT))
    _, kind = np.unique(hashes, return_inverse=True)
    weights = np.bincount(kind, sizes)
    heaviest = max(2 * quota, spares_any * float(np.median(weights)))
    labels, free = np.zeros(len(weights), int), np.flatnonzero(weights <= heaviest)
    most = len(free) // 2
    for label in (1, 2):
        enough = int(np.cumsum(weights[free]).searchsorted(quota)) + 1
        taken, free = np.split(free, [min(enough, most)])
        labels[taken] = label
    return labels[kind]


def joined(store: stores.Store, edges: np.ndarray, is_chosen: np.ndarray) -> Stream:
    """Joins some units of a store. End-of-text marks each place where a document was cut off.

    Args:
      store: the token store.
      edges: where each of N units starts, and where the last one stops, `[N + 1]`.
      is_chosen: a boolean mask `[N]`.

    Returns:
      The tokens of the chosen units.
    """
    starts, stops = (
        edges[np.flatnonzero(np.diff(is_chosen, prepend=False, append=False))].reshape(-1, 2).T
    )
    after_cuts = 1 + np.flatnonzero(store.tokens[stops - 1] != store.index["end_of_text"])
    total = len(store.tokens)  # The store's last token is always end-of-text.
    return Stream(
        store.tokens, np.insert(starts, after_cuts, total - 1), np.insert(stops, after_cuts, total)
    )


def whole(store: stores.Store) -> Stream:
    """Returns all of a store's tokens.

    Args:
      store: the token store.

    Returns:
      A stream of one stretch.
    """
    return Stream(store.tokens, np.zeros(1, int), np.full(1, len(store.tokens)))


def by_hash(store: stores.Store, length: int) -> Split:
    """Holds out documents by a hash of their tokens, so that duplicates fall on one side.

    A long document is split in blocks.

    Args:
      store: the token store.
      length: the length of a row. A held-out part gets at least this many tokens.

    Returns:
      The split. A part can be empty if the text has very few different documents.
    """
    tokens = np.asarray(store.tokens)
    edges = np.append(0, _blocks(1 + stores.places_of(store.index["end_of_text"], tokens)))
    units = itertools.pairwise(edges.tolist())
    hashes = np.fromiter((zlib.crc32(tokens[a:b].data) for a, b in units), np.uint32)
    labels = labels_by_hash(hashes, np.diff(edges), length)
    return Split(BY_HASH, *(joined(store, edges, labels == label) for label in range(3)))


def of_text(store: stores.Store, length: int, rule: str) -> Split:
    """Divides free text.

    Args:
      store: the token store.
      length: the length of a row.
      rule: a value of `data.split`, or "none" to train on all of it.

    Returns:
      The split. Under "auto", it is at the end if the text cannot be split by hash.

    Raises:
      UserError: if the rule is "hash", and the text has too few different documents.
    """
    if rule == NONE:
        nothing = Stream(store.tokens, np.zeros(0, int), np.zeros(0, int))
        return Split(NONE, whole(store), nothing, nothing)
    if rule == AT_END or len(store.tokens) < round(length / stores.HELD_OUT_SHARE):
        return at_end(store)
    split = by_hash(store, length)
    has_parts = min(len(split.validation), len(split.test)) >= length
    if has_parts and 2 * len(split.train) > len(store.tokens):
        return split
    cause = f"{store.index['source']} has too few different documents to split by hash"
    if rule == BY_HASH:
        raise UserError(f"{cause}; use more text, or data.split=end")
    _log.warning("warning: %s, so its end is held out, and may repeat the training text", cause)
    return at_end(store)
