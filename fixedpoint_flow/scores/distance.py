"""Scores that measure how far samples are from held-out text, with their sampling error."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from fixedpoint_flow.scores.base import Samples, Score
from fixedpoint_flow.support.options import Json

GROUPS = 16
_SMALLEST = 1e-9


class Chosen(NamedTuple):
    """Some texts of a set, by their places among its `rows`."""

    samples: Samples
    places: np.ndarray

    @classmethod
    def first(cls, samples: Samples, count: int | None = None) -> "Chosen":
        """Chooses the first `count` texts of a set, or all of them."""
        return cls(samples, np.arange(len(samples.rows))[:count])

    def group(self, number: int) -> "Chosen":
        """Keeps one of `GROUPS` runs of neighbouring texts. It may be empty."""
        return self._replace(places=np.array_split(self.places, GROUPS)[number])

    def without_group(self, number: int) -> "Chosen":
        """Leaves one group out, unless that would leave nothing."""
        rest = np.setdiff1d(self.places, self.group(number).places)
        return self._replace(places=rest) if len(rest) else self


def replicates_key(name: str) -> str:
    """Names the entry that holds a distance's jackknife replicates.

    Args:
      name: the name of the distance.

    Returns:
      The key of the logarithms of its `GROUPS` values, each with one group of texts left out.
    """
    return f"{name}_replicates"


def sampling_margin(replicates: Sequence[float] | np.ndarray, risk: float = 0.05) -> float:
    """Computes half the width of a jackknife interval.

    Args:
      replicates: a statistic's values with each group of texts left out in turn, `[G]`.
      risk: the chance that the interval misses.

    Returns:
      Student's t with G - 1 degrees of freedom, times the jackknife's standard error.
    """
    freedom = len(replicates) - 1
    return float(special.stdtrit(freedom, 1 - risk / 2) * math.sqrt(freedom) * np.std(replicates))


class Distance(Score):
    """A positive score that falls as the samples come nearer to the reference.

    Two sets of real text are some way apart too, and the less so the larger they are. So each
    result also has `data_NAME`, the value for as many real texts. Its interval is a jackknife over
    groups of the samples and of the reference together.
    """

    column = ""

    def __init__(self) -> None:
        self._of_real_text: dict[int, Json] = {}

    def between(self, own: Chosen, reference: Chosen, *, roughly: bool = False) -> float:
        """Computes the distance.

        Args:
          own: the texts to score.
          reference: the held-out texts.
          roughly: whether a cheaper estimate will do, because only its variation is used.

        Returns:
          The distance.
        """
        raise NotImplementedError

    def within(self, reference: Chosen, count: int) -> float:
        """Estimates the value for real text from the reference alone.

        Args:
          reference: at least two held-out texts.
          count: the number of samples that the value is to stand beside.

        Returns:
          The distance that `count` further real texts would have from the reference.
        """
        raise NotImplementedError

    def scored(self, samples: Samples) -> Chosen:
        """Returns the samples that count, which by default are all of them."""
        return Chosen.first(samples)

    def measure(self, samples: Samples) -> float | None:
        if samples.reference is None:
            return None
        return self.between(self.scored(samples), Chosen.first(samples.reference))

    def _with_interval(self, own: Chosen, reference: Chosen) -> Json:
        value = self.between(own, reference)
        parts = ((own.without_group(g), reference.without_group(g)) for g in range(GROUPS))
        replicates = [math.log(self.between(*part, roughly=True) + _SMALLEST) for part in parts]
        margin = math.exp(sampling_margin(replicates))
        return {
            self.name: value,
            f"{self.name}_interval": [value / margin, value * margin],
            replicates_key(self.name): replicates,
        }

    def results(self, samples: Samples) -> Json:
        if samples.reference is None:
            return {}
        own, reference = self.scored(samples), Chosen.first(samples.reference)
        if (count := len(own.places)) not in self._of_real_text:
            value = None
            if samples.real:
                value = self.between(Chosen.first(samples.real, count), reference)
            elif len(reference.places) > 1:
                value = self.within(reference, count)
            self._of_real_text[count] = {f"data_{self.name}": value} if value else {}
        return self._with_interval(own, reference) | self._of_real_text[count]
