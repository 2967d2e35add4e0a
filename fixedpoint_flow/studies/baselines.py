"""Table 1: every method on one text, under one judge."""

from collections.abc import Sequence

from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.reports.findings import (
    HELD_OUT_COLUMNS,
    Findings,
    Plot,
    Result,
    Table,
    score_table,
    shown,
)
from fixedpoint_flow.runs import history
from fixedpoint_flow.studies.study import OfModels
from fixedpoint_flow.training.pipeline import Pipeline

_FEW_STEPS = {1: "1 step", 2: "2 steps", 4: "4 steps"}
_MANY = "many steps"


def _cell(row: Result) -> str:
    cell = f"{shown('gppl', row['gppl'])} / {shown('entropy', row['entropy'])}"
    if "matched" not in row:
        return cell
    return f"{cell} ({shown('gppl', row['matched_gppl']) if row['matched'] else 'none'})"


def _table_1(rows: Sequence[Result]) -> Table:
    """Builds a line for each model. The last column has the controls and many-step samplers."""
    lines: dict[str, Result] = {}
    for row in rows:
        line = lines.setdefault(row["model"], {"model": row["model"]})
        line[_FEW_STEPS.get(row["steps"], _MANY)] = _cell(row)
    columns = ("model", *_FEW_STEPS.values(), _MANY)
    return Table("gPPL / entropy (gPPL at the data's entropy)", list(lines.values()), columns)


def study(pipeline: Pipeline, evaluator: Evaluator, settings: OfModels) -> Findings:
    """Scores each model at its `eval_steps`, with the time that it takes to train and to sample.

    Args:
      pipeline: the experiment's pipeline.
      evaluator: samples and scores the runs.
      settings: the section `study`.

    Returns:
      The findings, in the form of the paper's Table 1 and in full.
    """
    lineages = {name: pipeline.experiment.lineage(name) for name in settings.models}
    runs = {link: pipeline.run(link) for lineage in lineages.values() for link in lineage}
    rows = []
    for name, lineage in lineages.items():
        run, seconds = runs[name], history.train_seconds([runs[link] for link in lineage])
        known = evaluator.held_out(run) | {"train_seconds": seconds}
        for steps in run.metadata.eval_steps:
            timed = {"seconds": evaluator.seconds(run, num_steps=steps)}
            rows.append(evaluator.measure(name, run, num_steps=steps) | known | timed)
    everything, after = (
        [*evaluator.controls, *rows],
        ("seconds", "train_seconds", *HELD_OUT_COLUMNS),
    )
    matched = [row for row in rows if row.get("matched")]
    title = "gPPL at the data's entropy, by the time that a sample takes"
    return Findings(
        "Few-step methods on one text",
        everything,
        [_table_1(everything), score_table("Scores and costs", everything, "steps", after=after)],
        [Plot("seconds", title, matched, "seconds", "matched_gppl", log="xy")] * bool(matched),
        list(runs.values()),
        note="A student's training seconds include its teachers'. One seed ranks no close pair.",
    )
