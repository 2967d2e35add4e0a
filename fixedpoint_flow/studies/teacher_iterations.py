"""The paper's Table 3: how many teacher calls does online distillation need?"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.reports.findings import Findings, Plot, score_table
from fixedpoint_flow.runs import history
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.studies.study import Goal, Settings
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Count, Json
from fixedpoint_flow.training.pipeline import Pipeline

ABLATION = "our_ablation"


class Route(NamedTuple):
    """One way to a flow map: its name in the table, its last stage, and its teacher's calls."""

    name: str
    experiment: Experiment
    stage: str
    calls: int | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeacherIterations(Settings):
    """The settings of the study `teacher_iterations`.

    Attributes:
      iterations: the counts of teacher calls to distil with.
      offline: whether to add the offline route.
      ablation: whether to add a student of a teacher that has no self-conditioning.
    """

    iterations: tuple[Count, ...]
    offline: bool
    ablation: bool

    def routes(self, experiment: Experiment) -> list[Route]:
        """Lists the ways to a flow map that the study compares.

        Args:
          experiment: the experiment. Its online student is the one whose parent has no parent, and
            its other final students are offline.

        Returns:
          An online route for each count of calls, then any offline routes and the ablation.

        Raises:
          UserError: if there is no online student with `loss.max_evals`.
        """
        students = [name for name in experiment.goals if experiment.stages[name].parent]
        direct = [n for n in students if not experiment.stages[experiment.stages[n].parent].parent]
        if not direct or "max_evals" not in experiment.stages[direct[-1]].loss:
            raise UserError("study.name=teacher_iterations needs a student with loss.max_evals")
        student, teacher = direct[-1], experiment.stages[direct[-1]].parent

        def route(name: str, calls: int, **changes: Json) -> Route:
            changes[student] = {"loss": {"max_evals": calls}}
            return Route(name, experiment.variant(**changes), student, calls)

        found = [route(student, calls) for calls in self.iterations]
        if self.offline:
            found += [
                Route(name, experiment, name, None) for name in students if name not in direct
            ]
        if self.ablation:
            plain = {teacher: {"run": "", "loss": {"self_cond_share": 0.0}}}
            found.append(route(ABLATION, 1, **plain))
        return found

    def goals(self, experiment: Experiment) -> Sequence[Goal]:
        return [(route.experiment, route.stage) for route in self.routes(experiment)]


def study(pipeline: Pipeline, evaluator: Evaluator, settings: TeacherIterations) -> Findings:
    """Trains and scores each route.

    Args:
      pipeline: the experiment's pipeline.
      evaluator: samples and scores the runs.
      settings: the section `study`.

    Returns:
      The findings, in which a route's training time counts every stage after the teacher.
    """
    rows = []
    runs: dict[str, Run] = {}
    for name, experiment, stage, calls in settings.routes(pipeline.experiment):
        variant = Pipeline(experiment, pipeline.workdir)
        lineage = [variant.run(link) for link in experiment.lineage(stage)]
        runs |= {run.metadata.id: run for run in lineage}
        seconds = history.train_seconds(lineage[1:], without=lineage[:1])
        training = {"teacher_calls": calls, "train_seconds": seconds}
        for steps in lineage[-1].metadata.eval_steps:
            rows.append(evaluator.measure(name, lineage[-1], num_steps=steps) | training)
    everything = [*evaluator.controls, *rows]
    online = [row for row in rows if row["model"] == rows[0]["model"]]
    return Findings(
        "Teacher calls in distillation",
        everything,
        [
            score_table(
                "Routes to a flow map",
                everything,
                "teacher_calls",
                "steps",
                after=["train_seconds"],
            )
        ],
        [
            Plot(
                "calls",
                "Online distillation",
                online,
                "teacher_calls",
                "sol",
                ("steps",),
                log="xy",
            ),
            Plot("time", "SOL by training time", rows, "train_seconds", "sol", panel="steps"),
        ],
        list(runs.values()),
        note=f"{ABLATION} is distilled from a teacher trained without self-conditioning. "
        "It is our ablation, and not the published FMLM.",
    )
