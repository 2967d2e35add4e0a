"""The findings that end an experiment or a sweep."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fixedpoint_flow.evaluation import prompted
from fixedpoint_flow.evaluation.evaluator import Evaluator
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
from fixedpoint_flow.support.options import Json


def _for_students(teacher: Run, runs: Iterable[Run]) -> dict[str, Json]:
    """Returns the further sampler settings of a teacher that its students are compared with."""
    asked: dict[str, Json] = {}
    for run in runs:
        if run.method and run.metadata.teacher == teacher.metadata.reference():
            asked |= run.method.teacher_samplers
    known = sampler_options(teacher).keys()
    return {name: ways for name, ways in asked.items() if teacher.sampler and ways.keys() <= known}


def summarise(
    runs: Mapping[str, Run], evaluator: Evaluator, num_steps: int | None = None
) -> Findings:
    """Scores the controls, and each run at its `eval_steps`.

    Args:
      runs: the runs by name. The last is the goal, whose samples are shown.
      evaluator: samples and scores the runs.
      num_steps: one count of steps for the goal, in place of its `eval_steps`.

    Returns:
      The experiment's findings.
    """
    goal, rows = list(runs)[-1], []
    if evaluator.corpus and evaluator.corpus.task.has_targets:
        return prompted.of_targets(runs, evaluator, num_steps)
    for name, run in runs.items():
        steps = [num_steps] if num_steps and name == goal else run.metadata.eval_steps
        rows += [evaluator.measure(name, run, num_steps=n) | evaluator.held_out(run) for n in steps]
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
    if runs[goal].metadata.prompts and evaluator.is_read_by(runs[goal]):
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
