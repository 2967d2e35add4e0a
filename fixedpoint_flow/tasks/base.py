"""What every task provides. The setting `data.packing` names the task of an experiment."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from fixedpoint_flow.data.packing import Rows
from fixedpoint_flow.data.vocabulary import Vocabulary
from fixedpoint_flow.support import kinds
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.tasks.masks import Mask, gap, prefix
from fixedpoint_flow.tasks.prompting import Prompting


@dataclasses.dataclass(frozen=True)
class Task(kinds.Named):
    """How examples become rows and masks, what a sample means, and how it is scored.

    The defaults are those of free text, whose samples a judge scores.

    Attributes:
      rows: cuts a token stream into rows.
      masks: the prompts that a stage can train with, by their names in `prompts.masks`.
      has_edges: whether every row starts and ends with end-of-text.
      has_targets: whether an example is a source and its target. Such a task has `source_mask` and
        `score`, and needs no judge.
    """

    rows: ClassVar[type[Rows]]
    masks: ClassVar[Mapping[str, Mask]] = {"prefix": prefix, "gap": gap}
    has_edges: ClassVar[bool] = False
    has_targets: ClassVar[bool] = False

    def check_masks(self, key: str, names: Sequence[str]) -> None:
        """Refuses prompts that this task cannot train with.

        Args:
          key: the dotted key of the setting, for the error message.
          names: the names of the masks.
        """
        if not set(names) <= set(self.masks):
            raise UserError(
                f"{key} may hold {' and '.join(self.masks)} when data.packing is {self.name!r}; "
                f"got {tuple(names)}"
            )

    def prompting(self, vocabulary: Vocabulary, length: int, masks: Sequence[str]) -> Prompting:
        """Returns the rules by which a trained model reads typed prompts.

        Args:
          vocabulary: the model's vocabulary.
          length: the length of the rows that it was trained on.
          masks: the names of the prompts that it can follow.

        Returns:
          An object that turns prompts into rows, and rows back into text.
        """
        return Prompting(vocabulary, length, self.has_edges)

    def source_mask(self, rows: np.ndarray) -> np.ndarray:
        """Finds the positions that a model is given, for a task with targets.

        Args:
          rows: the tokens of whole examples, `[N, L]`.

        Returns:
          A boolean mask `[N, L]`, true on each source.
        """
        raise NotImplementedError

    def score(self, written: Sequence[str], targets: Sequence[str]) -> dict[str, float]:
        """Scores what a model wrote, for a task with targets.

        Args:
          written: the model's answer to each source.
          targets: the true answer to each source.

        Returns:
          Each score in percent, by its name. The first is the one that a report plots.
        """
        raise NotImplementedError


def resolve(packing: str) -> Task:
    """Returns the task of an experiment or a run.

    Args:
      packing: the value of `data.packing`.

    Returns:
      The task of that name.
    """
    return kinds.find(Task, packing, "data.packing")()
