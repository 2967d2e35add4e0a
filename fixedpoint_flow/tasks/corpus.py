"""A token store as the training, validation and test rows of a task."""

import functools
import logging

import numpy as np

from fixedpoint_flow.data import splits
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.data.splits import TEST, VALIDATION
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.tasks.base import Task

_log = logging.getLogger(__name__)


def _split(store: stores.Store, length: int, rule: str) -> splits.Split:
    if rule == splits.AT_END:
        return splits.at_end(store)
    split = splits.by_hash(store, length)
    if min(len(split.validation), len(split.test)) >= length and 2 * len(split.train) > len(
        store.tokens
    ):
        return split
    cause = f"{store.index['source']} has too few different documents to split by hash"
    if rule == splits.BY_HASH:
        raise UserError(f"{cause}; use more text, or data.split=end")
    _log.warning("warning: %s, so its end is held out, and may repeat the training text", cause)
    return splits.at_end(store)


class Corpus:
    """The rows that a task makes of a token store.

    Attributes:
      store: the token store.
      length: L, the number of tokens in a row.
      task: the task that cuts the rows.
      split: the tokens of each part, by the rule `data.split`.
      train: the rows of the training data.
      held_out: the rows that training never sees, under "validation" and "test".
    """

    def __init__(self, store: stores.Store, length: int, task: Task, split: str = splits.AUTO):
        self.store, self.length, self.task = store, length, task
        if store.index.get("pairs", False) != task.has_targets:
            raise UserError(
                "data.packing=pairs and data.target_column go together: use experiments/pairs.py"
            )
        enough = round(length / stores.HELD_OUT_SHARE)
        self.split = _split(store, length, split if len(store.tokens) >= enough else splits.AT_END)
        rows = functools.partial(task.rows, length=length, end=store.index["end_of_text"])
        self.train = rows(self.split.train)
        self.held_out = {VALIDATION: rows(self.split.validation), TEST: rows(self.split.test)}
        if not all(part.count for part in (self.train, *self.held_out.values())):
            raise UserError(
                f"{store.index['source']} is too short: {len(store.tokens):,} tokens, and rows of "
                f"{length} need about {enough:,} or more"
            )

    def identity(self) -> dict[str, str | int]:
        """Returns everything that decides which rows there are, as JSON."""
        rows = {"length": self.length, "packing": self.task.name, "split": self.split.name}
        return {"digest": self.store.index["digest"], **rows}

    @functools.cached_property
    def train_counts(self) -> np.ndarray:
        """How often each of the tokenizer's tokens occurs in the training data, `[V]`."""
        return stores.count(self.split.train, self.store.tokenizer.size)

    def vocabulary(self) -> np.ndarray:
        """Returns the tokens that a row can hold, in increasing order."""
        present, parts = self.store.counts > 0, (self.train, *self.held_out.values())
        present[self.store.index["end_of_text"]] = any(part.has_end for part in parts)
        return np.flatnonzero(present).astype(np.int32)

    def held_out_rows(self, count: int, part: str = VALIDATION) -> np.ndarray:
        """Picks held-out rows that share no token.

        Args:
          count: the most rows to pick.
          part: "validation" or "test".

        Returns:
          Their tokens, `[N, L]` with N at most `count`.
        """
        return self.held_out[part].read(self.held_out[part].spread(count))

    def texts(self, count: int, part: str = VALIDATION) -> list[str]:
        """Decodes `held_out_rows`.

        Args:
          count: the most rows to pick.
          part: "validation" or "test".

        Returns:
          The text of each row.
        """
        return self.store.tokenizer.decode(self.held_out_rows(count, part), real=True)

    def training_texts(self, count: int) -> list[str]:
        """Decodes training rows, which stand for the samples of a perfect model.

        Args:
          count: the most rows to pick.

        Returns:
          The text of each row.
        """
        return self.store.tokenizer.decode(self.train.read(self.train.spread(count)), real=True)
