"""Intervals over samples and training seeds, and whether a difference is real."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from fixedpoint_flow.reports.findings import Result
from fixedpoint_flow.scores.curves import INFLUENCE

BETTER, WORSE, UNCLEAR = "better", "worse", "not distinguishable"
ASSUMED_SPREAD = 0.3
"""The standard deviation of log gPPL between seeds, where they are too few to measure it.

It is the spread of `smoke` teachers.
"""

_RISK, _COLLAPSE = 0.05, 0.1


class Estimate(NamedTuple):
    """A setting's log gPPL at the data's entropy.

    Attributes:
      values: the log gPPL of each seed, `[seeds]`.
      influence: each sample's influence on it, `[samples]`. All runs draw the same noise, so these
        pair up between settings.
      may_be_higher: some seed's entropy stays below the data's, so its value is a lower bound.
      may_be_lower: some seed's entropy stays above the data's, so its value is an upper bound.
      collapsed: every seed's entropy stays far below the data's.
    """

    values: np.ndarray
    influence: np.ndarray
    may_be_higher: bool = False
    may_be_lower: bool = False
    collapsed: bool = False

    @classmethod
    def of(cls, rows: Sequence[Result]) -> Self:
        """Collects a setting's estimate from its seeds.

        Args:
          rows: each seed's result, with its matched scores.

        Returns:
          The estimate.
        """
        gaps = np.array([row["matched_entropy"] - row["data_entropy"] for row in rows])
        influence = np.mean([row[INFLUENCE] for row in rows], axis=0)
        values = np.log([row["matched_gppl"] for row in rows])
        bounds = (gaps < 0).any(), (gaps > 0).any(), (gaps < -_COLLAPSE).all()
        return cls(values, influence, *map(bool, bounds))

    def beats(self, other: Self, margin: float) -> bool:
        """Tells whether this setting's gPPL is clearly lower than another's.

        Args:
          other: the rival's estimate.
          margin: the gap in log gPPL to exceed. A collapsed rival needs no margin, since its text
            is then both less varied and less likely.

        Returns:
          True if the gap is large enough, and neither value is a bound that could close it.
        """
        if self.may_be_higher or other.may_be_lower:
            return False
        return bool(other.values.mean() - self.values.mean() > (0 if other.collapsed else margin))


def _margin(groups: Sequence[np.ndarray], influence: np.ndarray, risk: float) -> float:
    """Returns half the width of the interval of one group's mean, or of the difference of two."""
    freedom = sum(len(values) - 1 for values in groups)
    spread = np.sqrt(sum(len(values) * values.var() for values in groups) / max(freedom, 1))
    normal = special.ndtri(1 - risk / 2)
    if len(groups) > 1 and freedom < 2:
        of_a_seed = normal * max(spread, ASSUMED_SPREAD)
    else:
        of_a_seed = special.stdtrit(freedom, 1 - risk / 2) * spread if freedom else 0.0
    of_seeds = of_a_seed * np.sqrt(sum(1 / len(values) for values in groups))
    return float(np.hypot(of_seeds, normal * influence.std() / np.sqrt(len(influence))))


def interval(estimate: Estimate) -> list[float]:
    """Computes the 95% interval of a setting's gPPL. With one seed it covers the samples alone.

    Args:
      estimate: the setting's estimate.

    Returns:
      The lower and the upper end.
    """
    margin = _margin([estimate.values], estimate.influence, _RISK)
    return [float(np.exp(estimate.values.mean() + side * margin)) for side in (-1, 1)]


def against(estimate: Estimate, baseline: Estimate, questions: int = 1) -> Result:
    """Compares a setting's gPPL with a baseline's.

    Args:
      estimate: the setting's estimate.
      baseline: the baseline's estimate.
      questions: how many comparisons are made of this pair. The risk of a false winner is 5% over
        all of them.

    Returns:
      The `ratio` of the setting's gPPL to the baseline's, its `ratio_interval`, and the `verdict`.
    """
    groups, influence = [estimate.values, baseline.values], estimate.influence - baseline.influence
    gap = estimate.values.mean() - baseline.values.mean()
    margin, verdict = _margin(groups, influence, _RISK / questions), UNCLEAR
    if estimate.beats(baseline, margin):
        verdict = BETTER
    if baseline.beats(estimate, margin):
        verdict = WORSE
    low, ratio, high = np.exp([gap - margin, gap, gap + margin]).tolist()
    return {"ratio": ratio, "ratio_interval": [low, high], "verdict": verdict}
