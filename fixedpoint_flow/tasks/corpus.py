"""A token store as the training, validation and test rows of a task."""

import functools
import logging
from collections.abc import Mapping

import numpy as np

from fixedpoint_flow.data import splits
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.data.examples import BadExamples, Examples
from fixedpoint_flow.data.splits import TEST, TRAIN, VALIDATION
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.base import Task

_log = logging.getLogger(__name__)


def require_form(store: stores.Store, task: Task) -> None:
    """Refuses pairs for a task without targets, and plain texts for a task with them.

    Args:
      store: a token store.
      task: the task.
    """
    name = store.index["source"]
    if store.has_pairs and not task.has_targets:
        raise UserError(f"{name} is read as pairs, so data.packing must be pairs or aligned")
    if task.has_targets and not store.has_pairs:
        raise UserError(
            f"data.packing={task.name} needs pairs, and {name} is read as single texts; give "
            "data.column and data.target_column, or data.target_source"
        )


class Corpus:
    """The rows that a task makes of a token store.

    Args:
      store: the text to train on.
      length: L, the number of tokens in a row.
      task: the task that cuts the rows.
      split: a value of `data.split`, or "none" if `files` has both held-out parts.
      files: the user's own text for "validation" or "test", in place of that part of `store`.
      drop_long: whether training leaves out the examples that do not fit a row.

    Attributes:
      split: the tokens of each part of `store`.
      train: the rows of the training data.
      held_out: the rows that training never sees, under "validation" and "test". Those of `files`
        may hold tokens that are outside `vocabulary`.
      parts: for a task with examples, a boolean mask over `examples` for each part.

    Raises:
      BadExamples: if some examples are too long, or do not have the task's form.
    """

    def __init__(
        self,
        store: stores.Store,
        length: int,
        task: Task,
        split: str = splits.AUTO,
        *,
        files: Mapping[str, stores.Store] | None = None,
        drop_long: bool = False,
    ):
        self.store, self.length, self.task, self.files = store, length, task, dict(files or {})
        require_form(store, task)
        for file in self.files.values():
            require_form(file, task)
            own, usual = file.tokenizer, store.tokenizer
            if own.content != usual.content and own.digest() != usual.digest():
                raise UserError(f"{file.path} and {store.path} use different tokenizers")
        if split == splits.NONE and len(self.files) < 2:
            raise UserError(
                f"all of {store.index['source']} was trained on, so give data.validation and "
                "data.test as before"
            )
        self.parts: dict[str, np.ndarray] = {}
        if task.has_examples:
            self.split = self._split_examples(split, drop_long)
        else:
            self.split = splits.of_text(store, length, split)
        rows = functools.partial(task.rows, length=length, end=store.index["end_of_text"])
        streams = {VALIDATION: self.split.validation, TEST: self.split.test}
        streams |= {part: self._usable(own) for part, own in self.files.items()}
        self.train = rows(self.split.train)
        self.held_out = {part: rows(stream) for part, stream in streams.items()}
        self._require_rows()

    @functools.cached_property
    def examples(self) -> Examples:
        """The store's examples."""
        return Examples(self.store)

    def _split_examples(self, rule: str, drop_long: bool) -> splits.Split:
        self.task.check(self.examples)
        lengths = self.task.lengths(self.examples)
        if not (fits := lengths <= self.length).all() and not (drop_long and fits.any()):
            remedy = f"A data.length of {lengths.max()} would hold them all"
            remedy += "; or set data.drop_long=True to train without them" * bool(fits.any())
            raise BadExamples(self.store, ~fits, f"exceed data.length={self.length}", remedy)
        self.parts = self.examples.parts(rule)
        streams = (self.examples.stream(self.parts[p] & fits) for p in (TRAIN, VALIDATION, TEST))
        return splits.Split(splits.BY_HASH if rule == splits.AUTO else rule, *streams)

    def _usable(self, file: stores.Store) -> splits.Stream:
        """Returns the tokens of a held-out file that can be cut into rows."""
        if not self.task.has_examples:
            return splits.whole(file)
        examples = Examples(file)
        fits = self.task.lengths(examples) <= self.length
        return examples.stream(fits & self.task.is_sound(examples))

    def _require_rows(self) -> None:
        """Refuses a part that has no row. Held-out examples are scored even if they fit none."""
        parts = {TRAIN: self.train} | ({} if self.task.has_examples else self.held_out)
        for part in (part for part, rows in parts.items() if not rows.count):
            store = self.files.get(part, self.store)
            enough = self.length if part in self.files else self.length / stores.HELD_OUT_SHARE
            raise UserError(
                f"{store.index['source']} is too short: {len(store.tokens):,} tokens, and rows of "
                f"{self.length} need about {round(enough):,} or more"
            )

    def identity(self) -> Json:
        """Returns everything that decides which rows there are, as JSON."""
        rows = {"length": self.length, "packing": self.task.name, "split": self.split.name}
        files = {part: stores.content(store.index) for part, store in self.files.items()}
        return {"digest": self.store.index["digest"], **rows} | ({"files": files} if files else {})

    @functools.cached_property
    def train_counts(self) -> np.ndarray:
        """How often each of the tokenizer's tokens occurs in the training data, `[V]`."""
        return stores.count(self.split.train, self.store.tokenizer.size)

    def vocabulary(self) -> np.ndarray:
        """Returns the tokens that a row of `store` can hold, in increasing order."""
        own = (rows for part, rows in self.held_out.items() if part not in self.files)
        present = self.task.is_written(self.store)
        present[self.store.index["end_of_text"]] = any(p.has_end for p in (self.train, *own))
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
