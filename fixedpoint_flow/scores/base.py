"""What every score of text provides, beside gPPL and entropy."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from fixedpoint_flow.scores.copying import TrainingText
from fixedpoint_flow.support import kinds
from fixedpoint_flow.support.options import Json


class Judged(NamedTuple):
    """What the judge has made of N texts.

    Attributes:
      nll: each text's negative log-likelihood, `[N]`.
      counts: the number of tokens that it covers, `[N]`.
      features: the hidden state of each text's last token, `[N, width]`.
      quantiles: SOL's summary of the hidden states of each text, `[N, directions, 64]`. It is
        empty where there is no reference, and holds at most `sol.MOST_TEXTS` texts.
    """

    nll: np.ndarray
    counts: np.ndarray
    features: np.ndarray
    quantiles: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Samples:
    """A set of texts, with all that a score may ask about them.

    Attributes:
      texts: the texts.
      rows: the judge's tokens of each text that is not empty, cut to the judge's context.
      read: computes `judged`.
      vocab_size: the number of tokens that the judge has.
      sol_projections: the number of SOL's projections.
      training: the training data, if it is at hand.
      reference: held-out texts of the same length; None without any, and for real texts.
      real: further real texts, which stand for the samples of a perfect model; or None.
    """

    texts: Sequence[str]
    rows: list[list[int]]
    read: Callable[[], Judged]
    vocab_size: int
    sol_projections: int
    training: TrainingText | None
    reference: "Samples | None" = None
    real: "Samples | None" = None

    @functools.cached_property
    def judged(self) -> Judged:
        """The judge's reading of the rows."""
        return self.read()


class Limit(NamedTuple):
    """When a score is so high that it draws a warning.

    Attributes:
      message: the warning, as "KIND: text", with a field for the value and one for real text's.
      margin: how far the score may pass that of real text.
      without_data: the most that it may be where there is no real text.
      factor: multiplies the score of real text, before the margin is added.
    """

    message: str
    margin: float
    without_data: float
    factor: float = 1.0


class Score(kinds.Named):
    """One number for a set of texts. It appears under its `name` wherever text is scored.

    Attributes:
      label: its heading in tables; by default its name.
      column: "main" for every table, "detail" for the report's page and the CSV, or empty for none.
      limit: when it draws a warning.
      is_optional: whether it is off until it is asked for. It then needs a switch in `Scorer`.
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

    def results(self, samples: Samples) -> Json:
        """Computes the entries that the score adds to a row of results.

        Args:
          samples: the texts.

        Returns:
          By default the value of `measure` under the score's name, if there is one.
        """
        value = self.measure(samples)
        return {} if value is None else {self.name: value}


def columns(column: str) -> tuple[str, ...]:
    """Lists the scores that tables show.

    Args:
      column: "main" or "detail".

    Returns:
      Their names.
    """
    return tuple(name for name, score in kinds.of(Score).items() if score.column == column)
