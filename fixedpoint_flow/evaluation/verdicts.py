"""Whether one setting is better than another, over samples and training seeds.

The verdict rests on SOL. A lower SOL does not count if it comes with worse coverage, collapse,
copying or more passes.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from fixedpoint_flow.reports.findings import Result, faults_of
from fixedpoint_flow.scores.distance import replicates_key, sampling_margin

BETTER, WORSE, MIXED, UNCLEAR = "better", "worse", "mixed", "not distinguishable"


class Spread(NamedTuple):
    """What is assumed about the standard deviation of a score between training seeds.

    Attributes:
      assumed: its least value where the seeds are too few to measure it.
      least: its least value otherwise. A few seeds can agree by chance, which would else make any
        small gap look real.
    """

    assumed: float
    least: float


OF_LOG_SOL = Spread(assumed=0.3, least=0.1)
"""Tuned `smoke` teachers have a spread of 0.12 to 0.15."""

RISK, PASSES_SLACK = 0.05, 1.02
_COVERAGE_SLACK, _RECITING_SLACK = 1.05, 0.05


class Logarithms(NamedTuple):
    """A distance of one setting, on a log scale.

    Attributes:
      seeds: its value for each training seed, `[seeds]`.
      replicates: their mean with each group of texts left out, `[groups]`. All runs share the
        reference and the noise, so these pair up between settings.
    """

    seeds: np.ndarray
    replicates: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Result], name: str) -> Self:
        """Collects the distance `name` from each seed's result."""
        replicates = np.mean([row[replicates_key(name)] for row in rows], axis=0)
        return cls(np.log([row[name] for row in rows]), replicates)

    def results(self, name: str) -> Result:
        """Returns the geometric mean under `name`, and its 95% interval.

        With one seed the interval covers the samples alone.
        """
        mean = self.seeds.mean()
        margin = np.hypot(seed_margin([self.seeds], RISK), sampling_margin(self.replicates))
        low, value, high = np.exp([mean - margin, mean, mean + margin]).tolist()
        return {name: value, f"{name}_interval": [low, high]}


class Estimate(NamedTuple):
    """All that a verdict reads of one setting.

    Attributes:
      sol: its SOL.
      reverse_ppl: its reverse perplexity.
      passes: the mean number of network passes for a text.
      weights: the digest of each seed's parameters.
      faults: the kinds of warning, such as "collapse", that rule out a win, from any seed.
      recited: its score of that name, or twice real text's if that is higher.
    """

    sol: Logarithms
    reverse_ppl: Logarithms
    passes: float = 0.0
    weights: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()
    recited: float = 0.0

    @classmethod
    def of(cls, rows: Sequence[Result]) -> Self:
        """Collects a setting's estimate from its seeds.

        Args:
          rows: each seed's result, scored beside held-out text.

        Returns:
          The estimate.
        """
        recited = np.mean([row.get("recited", 0.0) for row in rows])
        return cls(
            Logarithms.of(rows, "sol"),
            Logarithms.of(rows, "reverse_ppl"),
            float(np.mean([row["passes"] for row in rows])),
            tuple(row["weights"] for row in rows if "weights" in row),
            tuple(dict.fromkeys(fault for row in rows for fault in faults_of(row))),
            max(float(recited), 2 * rows[0].get("data_recited", 0.0)),
        )


def seed_margin(groups: Sequence[np.ndarray], risk: float, prior: Spread = OF_LOG_SOL) -> float:
    """Computes half the width of an interval over training seeds.

    Args:
      groups: a score for each seed, `[seeds]`, of one setting or of two.
      risk: the chance that the interval misses.
      prior: bounds the spread from below, where two settings are compared.

    Returns:
      The margin of one setting's mean, or of the difference between two.
    """
    freedom = sum(len(values) - 1 for values in groups)
    spread = np.sqrt(sum(len(values) * values.var() for values in groups) / max(freedom, 1))
    if len(groups) == 1:
        of_a_seed = special.stdtrit(freedom, 1 - risk / 2) * spread if freedom else 0.0
    elif freedom < 2:
        of_a_seed = special.ndtri(1 - risk / 2) * max(spread, prior.assumed)
    else:
        of_a_seed = special.stdtrit(freedom, 1 - risk / 2) * max(spread, prior.least)
    return float(of_a_seed * np.sqrt(sum(1 / len(values) for values in groups)))


def _objections(winner: Estimate, loser: Estimate) -> list[str]:
    """Lists what keeps the setting with the lower SOL from being called better.

    Coverage is tested against the error of the samples alone, so that having few seeds, and hence a
    wide interval, excuses nothing.
    """
    own, other = winner.reverse_ppl, loser.reverse_ppl
    noise = sampling_margin(own.replicates - other.replicates)
    found = {
        **dict.fromkeys(winner.faults, True),
        "less coverage": own.seeds.mean() - other.seeds.mean()
        > max(noise, np.log(_COVERAGE_SLACK)),
        "more passes": winner.passes > PASSES_SLACK * loser.passes,
    }
    if winner.recited > loser.recited + _RECITING_SLACK:
        found["copying"] = True
    return [objection for objection, holds in found.items() if holds]


def decided(lead: float, margin: float, objections: Sequence[str]) -> Result:
    """Names a verdict.

    Args:
      lead: how far the setting is ahead of the baseline, which is negative if it is behind.
      margin: half the width of the interval of `lead`.
      objections: what keeps the side that is ahead from being called better.

    Returns:
      The `verdict`, with the `objections` if it is "mixed".
    """
    if abs(lead) <= margin:
        return {"verdict": UNCLEAR}
    if objections:
        return {"verdict": MIXED, "objections": ", ".join(objections)}
    return {"verdict": BETTER if lead > 0 else WORSE}


def against(estimate: Estimate, baseline: Estimate, questions: int = 1) -> Result:
    """Compares a setting with a baseline.

    Two samplers of the same runs are compared run by run, so one run is enough for a verdict.

    Args:
      estimate: the setting's estimate.
      baseline: the baseline's estimate.
      questions: how many comparisons are made of this pair. The risk of a false winner is 5% over
        all of them.

    Returns:
      The `ratio` of the setting's SOL to the baseline's, its `ratio_interval`, and the `verdict`.
      A "mixed" verdict has `objections`, which apply to the side with the lower SOL.
    """
    own, other, risk = estimate.sol, baseline.sol, RISK / questions
    is_paired = estimate.weights and estimate.weights == baseline.weights
    of_seeds = seed_margin(
        [own.seeds - other.seeds] if is_paired else [own.seeds, other.seeds], risk
    )
    margin = np.hypot(of_seeds, sampling_margin(own.replicates - other.replicates, risk))
    gap = own.seeds.mean() - other.seeds.mean()
    low, ratio, high = np.exp([gap - margin, gap, gap + margin]).tolist()
    found = {"ratio": ratio, "ratio_interval": [low, high]}
    sides = (estimate, baseline) if gap < 0 else (baseline, estimate)
    return found | decided(-gap, margin, _objections(*sides))
