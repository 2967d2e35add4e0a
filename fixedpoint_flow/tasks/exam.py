"""The held-out prompts and references on which a task's own scores are measured."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from fixedpoint_flow.data.examples import Examples
from fixedpoint_flow.data.splits import TRAIN
from fixedpoint_flow.data.store import Store
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.tasks.base import Task
from fixedpoint_flow.tasks.corpus import Corpus


class Questions(NamedTuple):
    """What a model is asked to write.

    Attributes:
      prompts: the source of each sample, or an empty text for a task without targets.
      references: for each sample, all the targets of its source, or else all the held-out texts.
      real: texts that stand for the samples of a perfect model, one for each.
    """

    prompts: list[str]
    references: list[list[str]]
    real: list[str]

    def some(self, places: Sequence[int] | np.ndarray) -> "Questions":
        """Keeps the questions at some places."""
        return Questions._make([own[place] for place in places] for own in self)

    def at_most(self, count: int) -> "Questions":
        """Keeps `count` questions from all over the list, or all of them."""
        total = len(self.prompts)
        return self.some(np.linspace(0, total - 1, min(count, total)).astype(int))


def _of_pairs(pairs: Sequence[Sequence[str]]) -> Questions:
    targets = collections.defaultdict[str, dict[str, None]](dict)
    for source, target in pairs:
        targets[source][target] = None
    lists = {source: list(own) for source, own in targets.items()}
    return Questions([p[0] for p in pairs], [lists[p[0]] for p in pairs], [p[1] for p in pairs])


@dataclasses.dataclass(frozen=True)
class Exam:
    """The text that a task's samples are scored against.

    Attributes:
      task: the task.
      corpus: the training text with its held-out parts; None if it is not at hand.
      files: the user's own "validation" or "test" text, which takes the place of that part.
    """

    task: Task
    corpus: Corpus | None
    files: Mapping[str, Store]

    @classmethod
    def of(cls, corpus: Corpus) -> Self:
        """Returns the exam of a corpus's own held-out parts."""
        return cls(corpus.task, corpus, corpus.files)

    def _held_out(self, part: str, count: int) -> list[list[str]]:
        if self.task.has_examples and part in self.files:
            examples = Examples(self.files[part])
            return examples.texts(np.ones(len(examples), bool))
        if self.corpus is None:
            raise UserError(f"the run's own {part} text is not at hand")
        if self.task.has_examples:
            return self.corpus.examples.texts(self.corpus.parts[part])
        return [[text] for text in self.corpus.texts(count, part)]

    def questions(self, part: str, count: int) -> Questions:
        """Draws up the questions of a held-out part.

        Args:
          part: "validation" or "test".
          count: the number of samples. With targets it is an upper limit, which does not hold for
            a file of the user's own.

        Returns:
          The questions. They include any example that does not fit a row.
        """
        held_out = self._held_out(part, count)
        if self.task.has_targets:
            return _of_pairs(held_out).at_most(len(held_out) if part in self.files else count)
        texts = real = [text for (text,) in held_out]
        if self.corpus:  # Drawn with replacement, so that they repeat as a model's samples would.
            train, tokenizer = self.corpus.train, self.corpus.store.tokenizer
            drawn = np.random.RandomState(0).randint(train.count, size=count)
            real = tokenizer.decode(train.read(drawn), real=True)
        return Questions([""] * count, [texts] * count, [real[i % len(real)] for i in range(count)])

    @functools.cached_property
    def _trained_spellings(self) -> set[str]:
        assert self.corpus
        trained = self.corpus.examples.texts(self.corpus.parts[TRAIN])
        return set(self.task.spellings([text for (text,) in trained]))

    def is_trained_on(self, texts: Sequence[str], *, as_targets: bool = False) -> np.ndarray | None:
        """Finds the texts that are a training example, or the source of a training pair.

        Args:
          texts: N texts, in the task's `spellings`.
          as_targets: whether to look among the targets of the pairs instead.

        Returns:
          A boolean mask `[N]`; None for free text, or if the training text is not at hand.
        """
        if not (self.corpus and self.task.has_examples):
            return None
        if type(self.task).standardise:  # A store prepared apart may have other spellings.
            return np.array([text in self._trained_spellings for text in texts], bool)
        return self.corpus.examples.holds(texts, self.corpus.parts[TRAIN], as_targets=as_targets)
