"""Intervals over samples and training seeds, and whether a difference is real."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import stats

from fixedpoint_flow.reports.findings import Result
from fixedpoint_flow.scores.curves import INFLUENCE

BETTER, WORSE, UNCLEAR = "better", "worse", "not distinguishable"
ASSUMED_SPREAD = 0.3
"""Of log gPPL between seeds, where they are too few to measure it. `smoke` teachers spread so."""

_RISK, _COLLAPSE = 0.05, 0.1


class Estimate(NamedTuple):
    """A setting's log gPPL at the data's entropy.

    Attributes:
      values: one for each seed.
      influence: one for each sample. All runs draw the same noise, so these pair up.
      may_be_higher: some seed's entropy stays below the data's, so its value is a lower bound.
      may_be_lower: some seed's stays above.
      collapsed: every seed's stays far below.
    """

    values: np.ndarray
    influence: np.ndarray
    may_be_higher: bool = False
    may_be_lower: bool = False
    collapsed: bool = False

    @classmethod
    def of(cls, rows: Sequence[Result]) -> Self:
        """From each seed's result."""
        gaps = np.array([row["matched_entropy"] - row["data_entropy"] for row in rows])
        influence = np.mean([row[INFLUENCE] for row in rows], axis=0)
        values = np.log([row["matched_gppl"] for row in rows])
        bounds = (gaps < 0).any(), (gaps > 0).any(), (gaps < -_COLLAPSE).all()
        return cls(values, influence, *map(bool, bounds))

    def beats(self, other: Self, margin: float) -> bool:
        """A collapsed rival needs no margin: its text is both less varied and less likely."""
        if self.may_be_higher or other.may_be_lower:
            return False
        return bool(other.values.mean() - self.values.mean() > (0 if other.collapsed else margin))


def _margin(groups: Sequence[np.ndarray], influence: np.ndarray, risk: float) -> float:
    """For one group's mean, or the difference of two."""
    freedom = sum(len(values) - 1 for values in groups)
    spread = np.sqrt(sum(len(values) * values.var() for values in groups) / max(freedom, 1))
    normal = stats.norm.isf(risk / 2)
    if len(groups) > 1 and freedom < 2:
        of_a_seed = normal * max(spread, ASSUMED_SPREAD)
    else:
        of_a_seed = stats.t.isf(risk / 2, freedom) * spread if freedom else 0.0
    of_seeds = of_a_seed * np.sqrt(sum(1 / len(values) for values in groups))
    return float(np.hypot(of_seeds, normal * influence.std() / np.sqrt(len(influence))))


def interval(estimate: Estimate) -> list[float]:
    """95%, of the gPPL. With one seed it is over the samples alone."""
    margin = _margin([estimate.values], estimate.influence, _RISK)
    return [float(np.exp(estimate.values.mean() + side * margin)) for side in (-1, 1)]


def against(estimate: Estimate, baseline: Estimate, questions: int = 1) -> Result:
    """The `ratio` of their gPPLs, its interval, and the `verdict`.

    The risk of a false winner is 5% over all the `questions` that are asked of this pair.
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
