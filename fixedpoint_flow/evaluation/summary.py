"""The findings that end an experiment or a sweep."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from fixedpoint_flow.config.sections import Scoring
from fixedpoint_flow.evaluation import held_out, prompted, task_summary
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.evaluation.task_evaluator import TaskEvaluator
from fixedpoint_flow.reports import privacy, sentences
from fixedpoint_flow.reports.findings import (
    HELD_OUT_COLUMNS,
    Findings,
    Plot,
    curves_of,
    score_table,
    spell,
)
from fixedpoint_flow.reports.stored_scores import text_key
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.sampler_settings import sampler_options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.base import Task
from fixedpoint_flow.tasks.exam import Exam


def _for_students(teacher: Run, runs: Iterable[Run]) -> dict[str, Json]:
    """Returns the further sampler settings of a teacher that its students are compared with."""
    asked: dict[str, Json] = {}
    for run in runs:
        if run.method and run.metadata.teacher == teacher.metadata.reference():
            asked |= run.method.teacher_samplers
    known = sampler_options(teacher).keys()
    return {name: ways for name, ways in asked.items() if teacher.sampler and ways.keys() <= known}


class Evaluators(NamedTuple):
    """The one or two ways in which an experiment is scored: by its task, and by a judge."""

    of_task: TaskEvaluator | None
    of_judge: Evaluator | None

    @classmethod
    def of(
        cls, settings: Scoring, task: Task, exam: Exam | None, cache: Path | None = None
    ) -> Self:
        """Makes the evaluators that some settings ask for.

        Args:
          settings: the section `eval`.
          task: the task.
          exam: the held-out text; None if it is not at hand, which only a judge can do without.
          cache: the folder that keeps a judge's scores.

        Returns:
          The evaluators.
        """
        uses_judge, of_task = settings.uses_judge(task), None
        if settings.scores or not uses_judge:
            if exam is None:
                raise UserError("the run's text is not at hand; name the text to score by --source")
            of_task = TaskEvaluator(settings, exam)
        return cls(
            of_task,
            Evaluator(settings, exam.corpus if exam else None, cache) if uses_judge else None,
        )


def summarise(
    runs: Mapping[str, Run], evaluators: Evaluators, num_steps: int | None = None
) -> Findings:
    """Scores the controls, and each run at its `eval_steps`.

    Args:
      runs: the runs by name. The last is the goal, whose samples are shown.
      evaluators: sample and score the runs.
      num_steps: one count of steps for the goal, in place of its `eval_steps`.

    Returns:
      The experiment's findings, with the task's scores before a judge's.
    """
    own = evaluators.of_task and task_summary.summarise(runs, evaluators.of_task, num_steps)
    judged = evaluators.of_judge and _judged(runs, evaluators.of_judge, num_steps)
    if own and judged:
        own.rows, own.tables = own.rows + judged.rows, own.tables + judged.tables
        own.plots, own.summary = (
            own.plots + judged.plots,
            [*dict.fromkeys(own.summary + judged.summary)],
        )
    findings = own or judged
    assert findings
    return findings


def _judged(runs: Mapping[str, Run], evaluator: Evaluator, num_steps: int | None) -> Findings:
    goal, rows = list(runs)[-1], []
    for name, run in runs.items():
        steps = [num_steps] if num_steps and name == goal else run.metadata.eval_steps
        rows += [
            evaluator.measure(name, run, num_steps=n) | held_out.scores(run, evaluator)
            for n in steps
        ]
        for suffix, options in _for_students(run, runs.values()).items():
            rows.append(evaluator.measure(f"{name}_{suffix}", run, **options))
    shown = [row for row in rows if row["model"] == goal]
    everything = [*evaluator.controls, *rows]
    plots = [
        Plot("sol", "SOL by steps", rows, "steps", "sol", log="xy", marks=evaluator.controls),
        Plot("gppl", "gPPL by steps", rows, "steps", "gppl", log="xy", marks=evaluator.controls),
    ]
    if evaluator.settings.match_entropy:
        curves = curves_of(everything[bool(evaluator.controls) :])
        frontier = Plot("frontier", "gPPL against entropy", curves, "entropy", "gppl")
        plots.append(frontier._replace(series=("model", "steps"), marks=evaluator.controls[:1]))
    title = f"Judged by {evaluator.judge_name}"
    if (data := runs[goal].metadata.data) and rows[-1].get("text") not in (None, text_key(data)):
        title += f", beside {rows[-1]['source']}, which is not the training text"
    tables = [score_table(title, everything, "steps", after=HELD_OUT_COLUMNS)]
    is_free_text = not runs[goal].task.has_examples
    if is_free_text and runs[goal].metadata.prompts and held_out.is_read_by(runs[goal], evaluator):
        counts = sorted({shown[0]["steps"], shown[-1]["steps"]})
        tables.append(prompted.continuations(goal, runs[goal], evaluator, counts))
    return Findings(
        runs[goal].metadata.id,
        [*everything, *(row for table in tables[1:] for row in table.rows)],
        tables,
        plots,
        list(runs.values()),
        summary=[*sentences.of_scores(everything), *sentences.of_training(runs.values())],
        featured=shown,
    )


def _without_folders(points: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    """Shortens a sweep's paths to their last names, and numbers any that are then the same."""

    def shown(key: str, value: str) -> str:
        name: str = privacy.without_folders(value)
        axis = dict.fromkeys(point[key] for point in points)
        namesakes = [other for other in axis if privacy.without_folders(other) == name]
        return f"{name} ({namesakes.index(value) + 1})" if namesakes[1:] else name

    return [{key: shown(key, value) for key, value in point.items()} for point in points]


def sweep(
    points: Sequence[Mapping[str, str]], outcomes: Sequence[tuple[Findings, Path]]
) -> Findings:
    """Joins the findings of a sweep's points.

    Args:
      points: each point's values, by their dotted keys.
      outcomes: each point's findings, and the folder of its report.

    Returns:
      Findings with one table and one plot, of each point's last model or of its whole study.
    """
    rows, tabled, points = [], [], _without_folders(points)
    runs: dict[str, Run] = {}
    for point, (findings, folder) in zip(points, outcomes, strict=True):
        runs |= {run.metadata.id: run for run in findings.runs}
        marks = {**point, "point": spell(point), "folder": folder.name}
        own = findings.tables[0].rows
        if findings.runs[-1].path == folder:
            own = [row for row in own if row["model"] == own[-1]["model"]]
        rows += [{**row, **marks} for row in findings.rows]
        tabled += [{**row, **marks} for row in own]
    table, plot = outcomes[0][0].tables[0], outcomes[0][0].plots[0]
    table = table._replace(rows=tabled, columns=(*points[0], *table.columns))
    if drawable := [row for row in tabled if plot.x in row and plot.y in row]:
        plot = plot._replace(rows=drawable)
    else:
        pairs = zip(points, outcomes, strict=True)
        plot = plot._replace(
            rows=[{**r, "point": spell(p)} for p, (f, _) in pairs for r in f.plots[0].rows]
        )
    pointed = zip(points, outcomes, strict=True)
    summary = [*sentences.of_scores(rows)] or [
        f"{spell(p)}: {f.summary[0]}" for p, (f, _) in pointed
    ]
    plot = plot._replace(name="sweep", series=("point", *plot.series))
    return Findings(
        f"Sweep over {', '.join(points[0])}",
        rows,
        [table],
        [plot],
        list(runs.values()),
        summary=[*summary, *sentences.of_training(runs.values())],
    )
