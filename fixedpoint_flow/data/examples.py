"""A token store seen as numbered examples, each of them a document or a pair."""

import itertools
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fixedpoint_flow.data import splits
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.data.splits import TEST, TRAIN, VALIDATION
from fixedpoint_flow.support import hub
from fixedpoint_flow.support.errors import UserError

_LISTED, _FEWEST_SOURCES = 10, 3


class BadExamples(UserError):
    """Reports examples that a task cannot use. Its message gives their numbers, from 1.

    Args:
      store: the store that holds them.
      is_bad: a boolean mask over all its examples, `[N]`.
      fault: what is wrong, in words that follow "3 examples".
      remedy: a sentence that says what to do.
    """

    def __init__(self, store: stores.Store, is_bad: np.ndarray, fault: str, remedy: str):
        self._numbers, self._remedy = np.flatnonzero(is_bad), remedy
        self._start = (
            f"{len(self._numbers):,} of the {len(is_bad):,} examples of {store.index['source']} "
            f"{fault}"
        )
        super().__init__(self._message([f"example {n + 1}" for n in self._numbers[:_LISTED]]))

    def _message(self, places: Sequence[str]) -> str:
        more = f" and {len(self._numbers) - _LISTED:,} more" * (len(self._numbers) > _LISTED)
        return f"{self._start} ({', '.join(places)}{more}). {self._remedy}"

    def at(self, places: Iterable[str]) -> UserError:
        """Names the examples by their lines.

        Args:
          places: the place of every example of the source in turn, such as "a.csv, line 3".

        Returns:
          An error with those places; this one if the source has none.
        """
        wanted = self._numbers[:_LISTED].tolist()
        found = [p for n, p in enumerate(itertools.islice(places, wanted[-1] + 1)) if n in wanted]
        if len(found) < len(wanted):
            return self
        file = found[0].rpartition(", ")[0]
        return UserError(
            self._message([found[0], *(p.removeprefix(f"{file}, ") for p in found[1:])])
        )


class Examples:
    """The examples of a store, in the order of its source. A document counts as its own source.

    Attributes:
      store: the token store.
      starts: where each example's tokens start, `[N]`.
      source_stops: where its source stops, after the end-of-text, `[N]`.
      stops: where the example stops, after the last end-of-text, `[N]`.
    """

    def __init__(self, store: stores.Store):
        ends = 1 + stores.places_of(store.index["end_of_text"], store.tokens)
        if len(ends) != store.index.get("documents", len(ends)):
            raise UserError(
                f"some examples of {store.index['source']} hold {store.tokenizer.end_token!r}, "
                "which is the token that ends one; choose another as data.end_token"
            )
        texts = 2 if store.has_pairs else 1
        self.store, self.source_stops, self.stops = store, ends[::texts], ends[texts - 1 :: texts]
        self.starts = np.append(0, self.stops[:-1])

    def __len__(self) -> int:
        return len(self.stops)

    def _spans(self, starts: np.ndarray, stops: np.ndarray) -> Iterator[bytes]:
        tokens, spans = (
            np.asarray(self.store.tokens),
            zip(starts.tolist(), stops.tolist(), strict=True),
        )
        return (tokens[start:stop].tobytes() for start, stop in spans)

    def _sources(self) -> Iterator[bytes]:
        return self._spans(self.starts, self.source_stops)

    def stream(self, is_chosen: np.ndarray) -> splits.Stream:
        """Joins the tokens of some examples.

        Args:
          is_chosen: a boolean mask `[N]`.

        Returns:
          Their tokens, in order.
        """
        return splits.joined(self.store, np.append(0, self.stops), is_chosen)

    def _at_end(self) -> dict[str, np.ndarray]:
        """Holds out the last examples, but for those whose source comes earlier too."""
        is_early, sources = self.stops <= self.store.index["train_tokens"], list(self._sources())
        trained = set(itertools.compress(sources, is_early))
        is_new = np.array([source not in trained for source in sources])
        held_out = is_new if is_new.any() else ~is_early
        return {TRAIN: is_early, VALIDATION: held_out, TEST: held_out}

    def parts(self, rule: str) -> dict[str, np.ndarray]:
        """Divides the examples so that no source lies on both sides.

        Args:
          rule: a value of `data.split`, or "none" to train on them all.

        Returns:
          A boolean mask `[N]` for "train", "validation" and "test".

        Raises:
          UserError: if there are too few different sources to split by hash.
        """
        if rule == splits.AT_END:
            return self._at_end()
        labels = np.zeros(len(self), int)
        if rule != splits.NONE:
            hashes = np.fromiter(map(zlib.crc32, self._sources()), np.uint32)
            if (count := len(np.unique(hashes))) < _FEWEST_SOURCES:
                what = "source(s)" if self.store.has_pairs else "example(s)"
                raise UserError(
                    f"{self.store.index['source']} has only {count} different {what}, too few to "
                    "hold any out; add more, or give data.validation and data.test"
                )
            labels = splits.labels_by_hash(hashes, self.stops - self.starts, spares_any=True)
        return {part: labels == label for label, part in enumerate((TRAIN, VALIDATION, TEST))}

    def holds(self, texts: Sequence[str], among: np.ndarray, *, as_targets: bool) -> np.ndarray:
        """Finds the texts that have the same tokens as some example's source, or its target.

        Args:
          texts: M texts.
          among: a boolean mask `[N]` of the examples to look in.
          as_targets: whether to look among the targets.

        Returns:
          A boolean mask `[M]`.
        """
        tokenizer, dtype = self.store.tokenizer, self.store.tokens.dtype
        asked = [
            np.array([*row, tokenizer.end], dtype).tobytes() for row in tokenizer.encode(texts)
        ]
        own = self._spans(self.source_stops, self.stops) if as_targets else self._sources()
        found = set(asked).intersection(itertools.compress(own, among))
        return np.array([source in found for source in asked])

    def texts(self, is_chosen: np.ndarray) -> list[list[str]]:
        """Reads some examples as text.

        Args:
          is_chosen: a boolean mask `[N]`.

        Returns:
          For each of them, its one text or its source and target. Pairs are as the user wrote them.
          Other examples, and the pairs of a store from before version 0.3.0, are decoded.
        """
        store, file = self.store, self.store.path / stores.TEXTS
        if "texts" in store.index:
            if not file.is_file() or hub.sha256(file) != store.index["texts"]:
                raise UserError(f"{file} is missing or has changed; delete its folder")
            with file.open(encoding="utf-8") as lines:
                return [json.loads(line) for line in itertools.compress(lines, is_chosen)]
        edges = np.stack([self.starts, self.source_stops, self.stops], axis=1)[is_chosen].tolist()
        return [
            store.tokenizer.decode([store.tokens[a:b] for a, b in itertools.pairwise(own) if a < b])
            for own in edges
        ]
