"""Comparing settings by a task's own score, each with a tuned sampler and over its seeds."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from fixedpoint_flow.evaluation import rivals, task_summary, verdicts
from fixedpoint_flow.evaluation.groups import Group
from fixedpoint_flow.evaluation.rivals import Measured
from fixedpoint_flow.evaluation.task_evaluator import VARIETY, TaskEvaluator, interval
from fixedpoint_flow.reports import sentences
from fixedpoint_flow.reports.findings import Findings, Result, faults_of, label, shown
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.scores.distance import replicates_key, sampling_margin
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json

_OF_A_SEED = ("run", "sampler", "tuned", "weights", "defaults", "sampler_code", "text")
_OF_THE_SIZE = verdicts.Spread(assumed=0.1, least=0.01)
"""The spread of a score between seeds, as a share of the larger of two scores."""


class Estimate(NamedTuple):
    """All that a verdict reads of one setting's score.

    Attributes:
      seeds: its value for each training seed, `[seeds]`.
      replicates: their mean with each group of questions left out, `[groups]`.
      floor: as in `Measure`.
      passes: the mean number of network passes for a text.
      weights: the digest of each seed's parameters.
      faults: the kinds of warning, such as "collapse", that rule out a win, from any seed.
    """

    seeds: np.ndarray
    replicates: np.ndarray
    floor: float
    passes: float = 0.0
    weights: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()

    @classmethod
    def of(cls, rows: Sequence[Result], name: str) -> Self:
        """Collects the score `name` from each seed's result."""
        measures = [row[replicates_key(name)] for row in rows]
        return cls(
            np.array([own.value for own in measures]),
            np.mean([own.replicates for own in measures], axis=0),
            measures[0].floor,
            float(np.mean([row["passes"] for row in rows])),
            tuple(row["weights"] for row in rows),
            tuple(dict.fromkeys(fault for row in rows for fault in faults_of(row))),
        )

    def results(self, name: str) -> Result:
        """Returns the mean under `name`, and its 95% interval over samples and seeds."""
        mean, of_seeds = float(self.seeds.mean()), verdicts.seed_margin([self.seeds], verdicts.RISK)
        margin = float(np.hypot(of_seeds, sampling_margin(self.replicates)))
        return {name: mean, f"{name}_interval": interval(name, mean, margin, self.floor)}


def against(own: Estimate, baseline: Estimate, questions: int = 1) -> Result:
    """Compares a setting with a baseline. Two samplers of the same runs are paired run by run.

    Args:
      own: the setting's estimate.
      baseline: the baseline's estimate.
      questions: how many comparisons are made of this pair, which share a risk of 5%.

    Returns:
      The setting's score minus the baseline's as `difference`, its interval, and the `verdict`. A
      "mixed" verdict has `objections`, which apply to the side with the higher score.
    """
    means, risk = np.array([own.seeds.mean(), baseline.seeds.mean()]), verdicts.RISK / questions
    prior = verdicts.Spread._make(np.abs(means).max() * np.array(_OF_THE_SIZE))
    is_paired = own.weights and own.weights == baseline.weights
    sides = [own.seeds - baseline.seeds] if is_paired else [own.seeds, baseline.seeds]
    of_samples = max(sampling_margin(own.replicates - baseline.replicates, risk), own.floor)
    margin = float(np.hypot(verdicts.seed_margin(sides, risk, prior), of_samples))
    gap = float(means[0] - means[1])
    found = {"difference": gap, "difference_interval": [gap - margin, gap + margin]}
    ahead, behind = (own, baseline) if gap > 0 else (baseline, own)
    objections = [
        *ahead.faults,
        *["more passes"] * (ahead.passes > verdicts.PASSES_SLACK * behind.passes),
    ]
    return found | verdicts.decided(gap, margin, objections)


def _over_seeds(
    name: str, runs: Sequence[Run], options: Json, *, evaluator: TaskEvaluator, trials: int
) -> Measured[Estimate]:
    seeds: list[Result] = []
    for run in runs:
        tuned = evaluator.tuned(run, trials, **options)
        seeds.append(evaluator.score(name, run, **options, **tuned) | {"tuned": tuned})
    estimates = {score: Estimate.of(seeds, score) for score in evaluator.names}
    ranked, shares = estimates[evaluator.ranked_by], [key for key in VARIETY if key in seeds[0]]
    row = {key: value for key, value in seeds[0].items() if key not in ("run", "weights")}
    row |= {key: sum(seed[key] for seed in seeds) / len(seeds) for key in shares}
    for score, estimate in estimates.items():
        row |= estimate.results(score)
    row |= {
        "passes": int(ranked.passes) if ranked.passes.is_integer() else ranked.passes,
        "seeds": len(seeds),
        "warnings": [text for seed in seeds for text in seed["warnings"]],
        "each_seed": [{k: seed.get(k) for k in (*_OF_A_SEED, *estimates)} for seed in seeds],
    }
    return Measured(row, ranked)


def compare(
    groups: Sequence[Group], evaluator: TaskEvaluator, num_steps: int | None, trials: int
) -> Findings:
    """Compares each group with the first, at the passes that the first one takes.

    Args:
      groups: the runs, grouped by setting. The first group is the baseline.
      evaluator: samples and scores the runs.
      num_steps: one count of steps for the baseline; None for every group's `eval_steps`.
      trials: the number of sampler settings to try for each run and row, on validation data.

    Returns:
      The table with its verdicts, the plot and the summary.

    Raises:
      UserError: if no score ranks the samples, or there is only one question.
    """
    if not (name := evaluator.ranked_by):
        raise UserError(
            "no score ranks these runs; give eval.scores by --config, or name a --judge"
        )
    if any(prompts := evaluator.questions.prompts) and len(set(prompts)) < 2:
        raise UserError("an interval needs two different held-out sources or more")
    over_seeds = functools.partial(_over_seeds, evaluator=evaluator, trials=trials)
    found = rivals.tables(groups, rivals.Referee(evaluator.passes, over_seeds, against), num_steps)
    rows = [row for own in found for row in own]
    everything = [*evaluator.controls, *rows]

    def gaps(judged: Sequence[Result]) -> str:
        signed = [f"{'+' * (r['difference'] > 0)}{shown(name, r['difference'])}" for r in judged]
        return f"{sentences.listed(signed)} in {label(name)}"

    before = ("model", "setting", "steps", "passes", "seeds")
    after = ("train_seconds", "baseline_passes", "difference", "difference_interval")
    table = task_summary.table(evaluator, everything, before, (*after, "verdict", "objections"))
    summary = [*rivals.summary(found, gaps, ()), *task_summary.cautions(evaluator, rows)]
    first, *others = ({run.metadata.digest for run in group.runs} for group in groups)
    if any(own != first and len(own) + len(first) < 4 for own in others):
        summary.append(
            "With so few seeds, their spread is assumed to be a tenth of the higher score, which "
            "makes the interval of a difference wide."
        )
    return Findings(
        "Comparison",
        everything,
        [table],
        [task_summary.plot(evaluator, rows, "name")],
        [run for group in groups for run in group.runs],
        note=f"Each seed of a row had {trials} trials of its sampler's settings on validation "
        "data. Intervals are 95%, over samples and any training seeds. The difference is from "
        f"the baseline's {label(name)}. Training seconds include a run's teachers and its init.",
        passages=task_summary.passages([own[-1] for own in found[:2]]),
        summary=summary,
        outputs=task_summary.outputs(evaluator, everything),
    )
