"""The task of filling the blank cells of a source, as a solution fills its puzzle."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from fixedpoint_flow.core.types import Array
from fixedpoint_flow.data import packing
from fixedpoint_flow.data.examples import BadExamples, Examples
from fixedpoint_flow.data.store import Store
from fixedpoint_flow.data.vocabulary import Vocabulary
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.tasks import overlap, pairs
from fixedpoint_flow.tasks.base import BLANKS, SOURCE, ScoreFunction, Task
from fixedpoint_flow.tasks.prompting import HOLE, Ends, Prompting


def _given(key: Array, ids: Array) -> Array:
    """Reads the marks that `Prompter.marked` has put on the given cells."""
    return ids < 0


def _is_blank(cell: str, blanks: str) -> bool:
    return cell.strip() in set(blanks)


class _Cells(pairs.Sources):
    """The prompting rules where a prompt has a token for each position of the row."""

    def __init__(self, vocabulary: Vocabulary, length: int, blanks: str):
        super().__init__(vocabulary, length, has_edges=False)
        self._blanks = blanks

    def _read(self, prompt: str, suffix: str, length: int) -> Ends:
        source, vocabulary = self._source(prompt, suffix), self.vocabulary
        cells, ids = vocabulary.tokenizer.cut(source), vocabulary.id_of
        is_padded = vocabulary.tokenizer.end in ids
        if len(cells) > length or (len(cells) < length and not is_padded):
            raise UserError(
                f"the prompt {source[:40]!r} has {len(cells)} cells, and this run takes "
                f"{'at most ' * is_padded}{length}"
            )
        for token, cell in cells:
            if token not in ids and not _is_blank(cell, self._blanks):
                raise UserError(
                    f"the prompt {source[:40]!r} has {cell!r}, which is in no target that this run "
                    f"has seen, and is not one of its blanks, {self._blanks!r}"
                )
        row = [HOLE if _is_blank(cell, self._blanks) else ids[token] for token, cell in cells]
        return Ends(row + [vocabulary.end for _ in range(length - len(row))], [], "")

    def _leaves_room(self, ends: Ends, length: int) -> bool:
        return True

    def finished(self, ids: np.ndarray, known: np.ndarray) -> np.ndarray:
        return ids

    def _target(self, tokens: np.ndarray, ends: Ends) -> np.ndarray:
        return tokens


@dataclasses.dataclass(frozen=True)
class Aligned(Task):
    """The task whose rows hold a target alone. Its source gives some cells, which are pinned.

    Attributes:
      blanks: the characters, each of which stands for a cell that the source does not give.
    """

    blanks: str = BLANKS

    name = "aligned"
    rows = packing.Targets
    masks = {**Task.masks, SOURCE: _given}
    scattered = (*Task.scattered, SOURCE)
    implied = {**Task.implied, "gap": SOURCE}
    has_examples = has_targets = True
    ranked_by = "exact_match"

    def __post_init__(self) -> None:
        if self.blanks.split() != [self.blanks]:
            raise UserError(
                "data.blanks must hold one character or more, and no white space, which the ends "
                "of a source would lose"
            )

    def lengths(self, examples: Examples) -> np.ndarray:
        return np.asarray(examples.stops - examples.source_stops - 1)

    def _is_blank_token(self, store: Store) -> np.ndarray:
        """Returns a boolean mask over the tokenizer's vocabulary, `[V]`."""
        tokens, is_blank = np.flatnonzero(store.counts), np.zeros(len(store.counts), bool)
        cells = store.tokenizer.decode(tokens[:, None])
        is_blank[tokens] = [_is_blank(cell, self.blanks) for cell in cells]
        return is_blank

    def _faults(self, examples: Examples) -> dict[tuple[str, str], np.ndarray]:
        """Returns the examples that have each fault, under the fault and its remedy."""
        sizes, tokens = self.lengths(examples) + 1, np.asarray(examples.store.tokens)
        is_even = examples.source_stops - examples.starts == sizes
        owners = np.repeat(np.arange(len(examples)), sizes * is_even)
        cells = np.arange(len(owners)) - np.searchsorted(owners, owners)
        source = tokens[examples.starts[owners] + cells]
        target = tokens[examples.source_stops[owners] + cells]
        is_blank, blanks = self._is_blank_token(examples.store), f"data.blanks is {self.blanks!r}"

        def having(is_wrong: np.ndarray) -> np.ndarray:
            return np.bincount(owners[is_wrong], minlength=len(examples)) > 0

        uneven = "Give each cell one token, as data.tokenizer=characters does, or use pairs"
        return {
            ("have a source and a target of different lengths", uneven): ~is_even,
            (
                "have a blank in their target",
                f"Mark a blank by a character that no target has, such as ?; {blanks}",
            ): having(is_blank[target]),
            (
                "have a cell that differs from the target's and is not blank",
                f"Name every character that stands for a blank; {blanks}",
            ): having((source != target) & ~is_blank[source]),
        }

    def check(self, examples: Examples) -> None:
        for (fault, remedy), is_bad in self._faults(examples).items():
            if is_bad.any():
                raise BadExamples(examples.store, is_bad, fault, remedy)

    def is_sound(self, examples: Examples) -> np.ndarray:
        return np.asarray(~np.any(list(self._faults(examples).values()), axis=0))

    def is_written(self, store: Store) -> np.ndarray:
        return np.asarray(super().is_written(store) & ~self._is_blank_token(store))

    def prompting(self, vocabulary: Vocabulary, length: int, masks: Sequence[str]) -> Prompting:
        return _Cells(vocabulary, length, self.blanks)

    def scores(self, references: Sequence[str], language: str) -> list[ScoreFunction]:
        return [overlap.exact_match]
