"""A token store as the training and held-out rows of a task."""

import numpy as np

from fixedpoint_flow.data import store as stores
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.tasks.base import Task


class Corpus:
    """The rows that a task makes of a token store.

    Attributes:
      store: the token store.
      length: L, the number of tokens in a row.
      task: the task that cuts the rows.
      train: the rows of the training data.
      held_out: the rows that training never sees.
    """

    def __init__(self, store: stores.Store, length: int, task: Task):
        self.store, self.length, self.task = store, length, task
        if store.index.get("pairs", False) != task.has_targets:
            raise UserError(
                "data.packing=pairs and data.target_column go together: use experiments/pairs.py"
            )
        self.train = task.rows(store.train, length, store.index["end_of_text"])
        self.held_out = task.rows(store.held_out, length, store.index["end_of_text"])
        if not (self.train.count and self.held_out.count):
            raise UserError(
                f"{store.index['source']} is too short: {len(store.tokens):,} tokens, and rows of "
                f"{length} need about {round(length / stores.HELD_OUT_SHARE):,} or more"
            )

    def identity(self) -> dict[str, str | int]:
        """Returns everything that decides which rows there are, as JSON."""
        digest = self.store.index["digest"]
        return {"digest": digest, "length": self.length, "packing": self.task.name}

    def vocabulary(self) -> np.ndarray:
        """Returns the tokens that a row can hold, in increasing order."""
        present = self.store.train_counts + self.store.held_out_counts > 0
        present[self.store.index["end_of_text"]] = self.train.has_end or self.held_out.has_end
        return np.flatnonzero(present).astype(np.int32)

    def held_out_rows(self, count: int) -> np.ndarray:
        """Picks held-out rows that are evenly spread and share no token.

        Args:
          count: the most rows to pick.

        Returns:
          Their tokens, `[N, L]` with N at most `count`.
        """
        indices = self.held_out.disjoint()
        spread = np.linspace(0, len(indices) - 1, min(count, len(indices))).astype(int)
        return self.held_out.read(indices[spread])

    def texts(self, count: int) -> list[str]:
        """Decodes `held_out_rows`.

        Args:
          count: the most rows to pick.

        Returns:
          The text of each row.
        """
        return self.store.tokenizer.decode(self.held_out_rows(count), real=True)
