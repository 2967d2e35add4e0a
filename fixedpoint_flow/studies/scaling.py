"""What more compute buys: each model at several shares of its updates."""

import dataclasses
from collections.abc import Sequence

from fixedpoint_flow.config import epochs
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.evaluation import held_out, tuning
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.presets import shared
from fixedpoint_flow.reports.findings import HELD_OUT_COLUMNS, Findings, Plot, Result, score_table
from fixedpoint_flow.runs import history
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.studies.study import Goal, OfModels
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json, Positive, Whole
from fixedpoint_flow.training import building, cost
from fixedpoint_flow.training.pipeline import Pipeline


def _shortened(stage: Stage, share: float) -> Json:
    changes = epochs.with_steps(stage, max(1, round(share * stage.steps)))
    if limit := stage.epoch_limit:
        if_steps = max(1, round(share * limit.if_steps))
        changes |= shared.epoch_limit(share * limit.epochs, if_steps)
    return changes | {"epochs": stage.epochs and share * stage.epochs}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scaling(OfModels):
    """The settings of the study `scaling`.

    Attributes:
      shares: the budgets. Each share multiplies every stage's steps.
      trials: the number of settings that each sampler tries on validation text.
    """

    shares: tuple[Positive, ...]
    trials: Whole = tuning.TRIALS

    def budgets(self, experiment: Experiment) -> list[Experiment]:
        """Scales the length of every stage by each share.

        Args:
          experiment: the experiment.

        Returns:
          A variant of the experiment for each share.

        Raises:
          UserError: if a stage is given as a finished `run`.
        """
        named = experiment.stages.items()
        if given := [name for name, stage in named if stage.run]:
            raise UserError(f"this study trains every stage itself, so leave {given[0]}.run out")
        changes = ({name: _shortened(s, share) for name, s in named} for share in self.shares)
        return [experiment.variant(**change) for change in changes]

    def goals(self, experiment: Experiment) -> Sequence[Goal]:
        goals = super().goals
        return [goal for budget in self.budgets(experiment) for goal in goals(budget)]


def _cost(budget: Experiment, lineage: Sequence[Run]) -> Result:
    """Sums a lineage's cost. The FLOPs are None if a stage has no formula, or has an `init`."""
    flops: list[float | None] = []
    for run in lineage:
        stage = budget.stages[run.metadata.name]
        networks = building.networks(stage, run, None, run.encoder())
        update = cost.update_flops(stage, networks, budget.data.length)
        flops.append(update * run.metadata.step if update and not stage.init else None)
    return {
        "petaflops": None if None in flops else sum(filter(None, flops)) / 1e15,
        "train_seconds": history.train_seconds(lineage),
    }


def study(pipeline: Pipeline, evaluator: Evaluator, settings: Scaling) -> Findings:
    """Trains each model at each budget, and scores it at its `eval_steps` with a tuned sampler.

    Args:
      pipeline: the experiment's pipeline.
      evaluator: samples and scores the runs.
      settings: the section `study`.

    Returns:
      The findings, with SOL against the FLOPs of all the stages that lead to a model.
    """
    rows = []
    runs: dict[str, Run] = {}
    for share, budget in zip(settings.shares, settings.budgets(pipeline.experiment), strict=True):
        variant = Pipeline(budget, pipeline.workdir)
        for name in settings.models:
            lineage = [variant.run(link) for link in budget.lineage(name)]
            runs |= {run.metadata.id: run for run in lineage}
            known = (
                {"share": share} | _cost(budget, lineage) | held_out.scores(lineage[-1], evaluator)
            )
            for steps in lineage[-1].metadata.eval_steps:
                row = evaluator.measure_tuned(name, lineage[-1], settings.trials, num_steps=steps)
                rows.append(row | known)
    marks = evaluator.tuned_controls(settings.trials)
    everything = [*marks, *rows]
    plot = Plot("scaling", "SOL by training compute", rows, "petaflops", "sol", ("model", "steps"))
    after = ("petaflops", "train_seconds", *HELD_OUT_COLUMNS, "tuned")
    return Findings(
        "What more compute buys",
        everything,
        [score_table("Scores and costs", everything, "share", "steps", after=after)],
        [plot._replace(log="xy", marks=marks)],
        list(runs.values()),
        note="A student's FLOPs and seconds include its teachers'. One seed ranks no close pair.",
    )
