"""The findings of an experiment on a task that needs no judge."""

from collections.abc import Iterator, Mapping, Sequence

from fixedpoint_flow.evaluation.task_evaluator import LATENCY, VARIETY, TaskEvaluator
from fixedpoint_flow.reports import published, sentences
from fixedpoint_flow.reports.findings import (
    Findings,
    Passage,
    Plot,
    Result,
    Table,
    describe,
    label,
    name_of,
    shown,
)
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.scores.distance import replicates_key
from fixedpoint_flow.tasks import overlap

_SHOWN = 3


def table(
    evaluator: TaskEvaluator, rows: Sequence[Result], before: Sequence[str], after: Sequence[str]
) -> Table:
    """Builds a table of a task's scores. The one that ranks comes first, with its interval.

    Args:
      evaluator: the evaluator that gave the rows.
      rows: the results, the last of them a model's.
      before: the columns before the scores.
      after: the columns after them.

    Returns:
      The table, whose details have the other scores' intervals.
    """
    first, last = evaluator.ranked_by, rows[-1]
    others = [name for name in evaluator.names if name != first]
    scores = dict.fromkeys([first, f"{first}_interval", *others, *VARIETY, LATENCY])
    count, part = last["num_samples"], last["held_out"]
    title = f"Of {count} samples, with the {part} text of {last['source']} as references"
    if evaluator.exam.task.has_targets:
        pairs = f"all {count}" if part in evaluator.exam.files else f"{count} {part}"
        title = f"On {pairs} pairs of {last['source']}"
    details = [*(f"{name}_interval" for name in others), "tuned"]
    return Table(title, rows, (*before, *scores, *after), details)


def plot(evaluator: TaskEvaluator, rows: Sequence[Result], series: str) -> Plot:
    """Plots the score that ranks against passes.

    Args:
      evaluator: the evaluator that gave the rows.
      rows: the results of models.
      series: the key that names each line.

    Returns:
      The plot, which shows the share of unique samples if no score ranks.
    """
    name = evaluator.ranked_by or VARIETY[0]
    title, marks = (
        f"The score {label(name)} by passes",
        [r | {"passes": None} for r in evaluator.controls],
    )
    return Plot("score", title, rows, "passes", name, (series,), log="x", marks=marks)


def passages(rows: Sequence[Result]) -> list[Passage]:
    """Picks the first samples of some results.

    Args:
      rows: the results.

    Returns:
      A few samples of each, marked after any prompts.
    """
    return [
        Passage(describe(row), [(f"{prompt} ", False), (text, True)] if prompt else [(text, False)])
        for row in rows
        for prompt, text in zip(
            row.get("prompts") or [""] * _SHOWN, row["texts"][:_SHOWN], strict=False
        )
    ]


def side_by_side(evaluator: TaskEvaluator, rows: Sequence[Result]) -> list[Table]:
    """Sets what each model wrote for the first few sources beside their references.

    Args:
      evaluator: the evaluator that gave the rows.
      rows: the results of models.

    Returns:
      One table, or none if the task's targets are not sentences.
    """
    if not evaluator.exam.task.reads_language:
        return []
    lines: list[Result] = []
    sources, _, targets = evaluator.questions
    for i, (source, target) in enumerate(zip(sources[:_SHOWN], targets, strict=False)):
        written = [{"model": "source", "text": source}, {"model": "reference", "text": target}]
        written += [{"model": describe(row), "text": row["texts"][i]} for row in rows]
        lines += [line | {"text": overlap.one_line(line["text"])} for line in written]
    return [Table("What each model wrote for the first sources", lines, ("model", "text"))]


def outputs(evaluator: TaskEvaluator, rows: Sequence[Result]) -> dict[str, list[str]]:
    """Lays out samples and references as the text files that other tools score.

    Args:
      evaluator: the evaluator that gave the rows.
      rows: all the rows of results.json, in order.

    Returns:
      The lines of each file, by its name.
    """
    found = {
        f"row{number}-{row['model']}-{row['steps']}": row["texts"]
        for number, row in enumerate(rows)
        if "texts" in row
    }
    if evaluator.exam.task.has_targets:
        files = overlap.reference_files(evaluator.questions.references)
        found |= {f"references{number}": lines for number, lines in enumerate(files, 1)}
        found["sources"] = evaluator.questions.prompts
    return {f"{name}.txt": list(map(overlap.one_line, lines)) for name, lines in found.items()}


def cautions(evaluator: TaskEvaluator, rows: Sequence[Result]) -> Iterator[str]:
    """Says what a reader must know to cite the scores.

    Args:
      evaluator: the evaluator that gave the rows.
      rows: the results, the last of them a model's.

    Yields:
      Sentences on held-out text that was trained on, on true answers that the user's checker
      rejects, and on each note of the scores.
    """
    exam, (prompts, _, targets) = evaluator.exam, evaluator.questions
    if exam.task.has_targets:
        of_sources = exam.is_trained_on(prompts)
        if of_sources is not None and of_sources.any():
            yield (
                f"{of_sources.sum()} of these {len(prompts)} sources are in the training data "
                "too, so the scores may overstate how the models do on new ones."
            )
        of_targets = exam.is_trained_on(targets, as_targets=True)
        if of_targets is not None and 2 * of_targets.sum() > len(targets):
            yield (
                f"{of_targets.sum()} of these {len(targets)} targets are in the training data "
                "too, so a model can score by recalling them."
            )
    for real in evaluator.controls:
        own = real.get(replicates_key(name := evaluator.ranked_by))
        if own and own.floor and own.value < 100:
            yield f"Only {shown(name, own.value)}% of the real text passes {label(name)}."
    yield from (f"The {label(name)} is {rows[-1][name]}." for name in evaluator.notes)


def _verdict(evaluator: TaskEvaluator, rows: Sequence[Result]) -> str:
    if not (name := evaluator.ranked_by):
        return "No score says whether these samples are good; give eval.scores, or eval.use_judge."
    if not (top := sentences.best(rows)):
        return "No model is ranked, because each one collapses or copies."
    ends = f" ({shown(name, top[key])})" if (key := f"{name}_interval") in top else ""
    real = "".join(f"; real text has {shown(name, row[name])}" for row in evaluator.controls)
    return (
        f"The best model by {label(name)} is {name_of(top)} in {sentences.steps_of([top])}, with "
        f"{shown(name, top[name])}{ends}{real}."
    )


def summarise(runs: Mapping[str, Run], evaluator: TaskEvaluator, num_steps: int | None) -> Findings:
    """Scores each run at its `eval_steps`.

    Args:
      runs: the runs by name. The last is the goal, whose samples are shown.
      evaluator: samples and scores the runs.
      num_steps: one count of steps for the goal, in place of its `eval_steps`.

    Returns:
      The experiment's findings.
    """
    goal = list(runs)[-1]
    rows = [
        evaluator.score(name, run, num_steps=steps)
        for name, run in runs.items()
        for steps in ([num_steps] if num_steps and name == goal else run.metadata.eval_steps)
    ]
    everything, records = [*evaluator.controls, *rows], published.on_source(rows[-1]["source"])
    scores = table(evaluator, everything, ("model", "steps", "passes"), ())
    samples = side_by_side(evaluator, rows)
    return Findings(
        runs[goal].metadata.id,
        everything,
        [scores, *records, *samples],
        [plot(evaluator, rows, "model")],
        list(runs.values()),
        note="Intervals are 95%, over the samples. They leave out the training seed.",
        passages=[] if samples else passages([row for row in rows if row["model"] == goal][:1]),
        summary=[
            _verdict(evaluator, rows),
            *cautions(evaluator, rows),
            *sentences.of_training(runs.values()),
        ],
        outputs=outputs(evaluator, everything),
    )
