"""What every score of text provides, beside the gPPL and the entropy that all reports rest on."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from fixedpoint_flow.support import kinds


@dataclasses.dataclass(frozen=True)
class Samples:
    """A set of texts, with all that a score may ask about them.

    Attributes:
      texts: the texts.
      rows: the judge's tokens of each text that is not empty, cut to the judge's context.
      read_features: computes `features`.
      copied: gives the share of some texts' 12-grams that are in the training data, if at hand.
      reference: real texts of the same length; None without any, and for those texts themselves.
    """

    texts: Sequence[str]
    rows: list[list[int]]
    read_features: Callable[[], np.ndarray]
    copied: Callable[[Sequence[str]], float] | None
    reference: "Samples | None"

    @functools.cached_property
    def features(self) -> np.ndarray:
        """The judge's last hidden state of each row, `[N, width]`."""
        return self.read_features()


class Limit(NamedTuple):
    """When a score is so high that the gPPL should not be believed.

    Attributes:
      message: the warning, with a field for the value.
      margin: how far the score may pass that of real text.
      without_data: the most that it may be where there is no real text.
    """

    message: str
    margin: float
    without_data: float


class Score(kinds.Named):
    """One number for a set of texts. It appears under its `name` wherever text is scored.

    Attributes:
      label: its heading in tables; by default its name.
      column: "main" for every table, "detail" for the report's page and the CSV, or empty for none.
      limit: when it draws a warning.
      is_optional: whether it is computed only if `eval` asks for it by its name.
    """

    label: ClassVar[str] = ""
    column: ClassVar[str] = "detail"
    limit: ClassVar[Limit | None] = None
    is_optional: ClassVar[bool] = False

    def measure(self, samples: Samples) -> float | None:
        """Computes the score.

        Args:
          samples: the texts.

        Returns:
          Its value; None if something that it needs is not at hand.
        """
        raise NotImplementedError


def columns(column: str) -> tuple[str, ...]:
    """Lists the scores that tables show.

    Args:
      column: "main" or "detail".

    Returns:
      Their names.
    """
    return tuple(name for name, score in kinds.of(Score).items() if score.column == column)
