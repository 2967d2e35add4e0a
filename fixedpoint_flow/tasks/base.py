"""What every task provides. The setting `data.packing` names the task of an experiment."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import numpy as np

from fixedpoint_flow.data.examples import Examples
from fixedpoint_flow.data.packing import Rows
from fixedpoint_flow.data.store import Store
from fixedpoint_flow.data.vocabulary import Vocabulary
from fixedpoint_flow.support import kinds, options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.masks import Mask, gap, gaps, prefix
from fixedpoint_flow.tasks.prompting import Prompting

SOURCE = "source"
"""The name of the mask that gives a model the source of a pair."""

BLANKS = "._"
"""The usual value of `data.blanks`."""

ScoreFunction = Callable[[list[str], list[str], list[list[str]]], Mapping[str, object]]
"""`scores(prompts, samples, references)` gives scores by name, and higher is better.

Each list has an entry for each sample. A score is a list with a value for each sample, or one
number for them all. Text in place of a score is kept as a note.
"""


@dataclasses.dataclass(frozen=True)
class Task(kinds.Named):
    """How examples become rows and masks, what a sample means, and how it is scored.

    The defaults are those of free text, whose samples a judge scores. A subclass's fields are keys
    of the section `data`.

    Attributes:
      rows: cuts a token stream into rows.
      masks: the prompts that a stage can train with, by their names in `prompts.masks`.
      scattered: the masks that can give a model positions to the right of those that it writes.
      implied: for some masks, the other mask that a model can then follow too.
      has_edges: whether every row starts and ends with end-of-text.
      has_examples: whether a row is one whole example. Such a task has `lengths`, and uses a judge
        only if the settings ask for one.
      has_targets: whether an example is a source and its target. Such a task has the mask `source`.
      ranked_by: the one of its own scores that decides a comparison, if any.
      distances: those of its own scores for which lower is better, and which cannot rank.
      reads_language: whether its scores depend on `eval.language`.
      standardise: where an example can be spelt in several ways, gives the one spelling of a text
        that is trained on and counted, or an empty text if it is no valid example.
    """

    rows: ClassVar[type[Rows]]
    masks: ClassVar[Mapping[str, Mask]] = {"prefix": prefix, "gap": gap, "gaps": gaps}
    scattered: ClassVar[tuple[str, ...]] = ("gap", "gaps")
    implied: ClassVar[Mapping[str, str]] = {"gaps": "gap"}
    has_edges: ClassVar[bool] = False
    has_examples: ClassVar[bool] = False
    has_targets: ClassVar[bool] = False
    ranked_by: ClassVar[str] = ""
    distances: ClassVar[tuple[str, ...]] = ()
    reads_language: ClassVar[bool] = False
    standardise: ClassVar[Callable[[str], str] | None] = None

    @classmethod
    def reading_options(cls) -> Json:
        """Returns the fields of `Reading` that the task decides."""
        return {"strips": cls.has_examples, "standardise": cls.standardise}

    @classmethod
    def spellings(cls, texts: Sequence[str]) -> list[str]:
        """Spells texts so that equal examples are equal texts.

        Args:
          texts: examples or samples.

        Returns:
          The result of `standardise` for the valid ones; without that function, all the texts.
        """
        return list(filter(None, map(cls.standardise, texts)) if cls.standardise else texts)

    def check_masks(self, key: str, names: Sequence[str]) -> None:
        """Refuses prompts that this task cannot train with.

        Args:
          key: the dotted key of the setting, for the error message.
          names: the names of the masks.
        """
        setting = f"when data.packing is {self.name!r}; got {tuple(names)}"
        if not set(names) <= set(self.masks):
            raise UserError(f"{key} may hold {', '.join(self.masks)} {setting}")
        if self.has_targets and SOURCE not in names:
            raise UserError(f"{key} must contain {SOURCE!r} {setting}")

    def lengths(self, examples: Examples) -> np.ndarray:
        """Measures examples, for a task that `has_examples`.

        Args:
          examples: the N examples of a store.

        Returns:
          The shortest row that holds each, `[N]`.
        """
        raise NotImplementedError

    def check(self, examples: Examples) -> None:
        """Raises `BadExamples` if some examples do not have the form that this task needs.

        Args:
          examples: the examples of a store.
        """

    def is_sound(self, examples: Examples) -> np.ndarray:
        """Finds the examples that `check` would not refuse.

        Args:
          examples: the N examples of a store.

        Returns:
          A boolean mask `[N]`.
        """
        return np.ones(len(examples), bool)

    def is_written(self, store: Store) -> np.ndarray:
        """Finds the tokens of a store that a model may have to write, end-of-text apart.

        Args:
          store: the token store.

        Returns:
          A boolean mask over the tokenizer's vocabulary, `[V]`.
        """
        return store.counts > 0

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

    def scores(self, references: Sequence[str], language: str) -> list[ScoreFunction]:
        """Returns the functions that score samples against their references.

        Args:
          references: all the texts that samples will be compared with.
          language: the value of `eval.language`.

        Returns:
          The functions, of which free text has none.
        """
        return []


def resolve(packing: str, settings: Json | None = None) -> Task:
    """Returns the task of an experiment or a run.

    Args:
      packing: the value of `data.packing`.
      settings: the section `data`, of which the task takes its own keys.

    Returns:
      The task of that name.
    """
    return options.record(kinds.find(Task, packing, "data.packing"), settings or {}, "data.")
