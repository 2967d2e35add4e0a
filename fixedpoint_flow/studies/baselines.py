"""Table 1: every method on one text, under one judge."""

import dataclasses
from collections.abc import Sequence

from fixedpoint_flow.evaluation import held_out, tuning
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
from fixedpoint_flow.scores.scoring import DISTANCES
from fixedpoint_flow.studies.study import OfModels
from fixedpoint_flow.support.options import Whole
from fixedpoint_flow.training.pipeline import Pipeline

_FEW_STEPS = {1: "1 step", 2: "2 steps", 4: "4 steps"}
_MANY = "many steps"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Baselines(OfModels):
    """The settings of the study `baselines`. Each row gets `trials` of its sampler's settings."""

    trials: Whole = tuning.TRIALS


def _cell(row: Result) -> str:
    return " / ".join(shown(key, row.get(key)) for key in DISTANCES)


def _table_1(rows: Sequence[Result]) -> Table:
    """Builds a line for each model. The last column has the controls and many-step samplers."""
    lines: dict[str, Result] = {}
    for row in rows:
        line = lines.setdefault(row["model"], {"model": row["model"]})
        line[_FEW_STEPS.get(row["steps"], _MANY)] = _cell(row)
        line["warnings"] = [*line.get("warnings", ()), *row["warnings"]]
    columns = ("model", *_FEW_STEPS.values(), _MANY)
    return Table("SOL / reverse perplexity", list(lines.values()), columns)


def study(pipeline: Pipeline, evaluator: Evaluator, settings: Baselines) -> Findings:
    """Scores each model at its `eval_steps` with a tuned sampler, and gives its costs in time.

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
        known = held_out.scores(run, evaluator) | {"train_seconds": seconds}
        for steps in run.metadata.eval_steps:
            row = evaluator.measure_tuned(name, run, settings.trials, num_steps=steps)
            rows.append(row | known | {"seconds": evaluator.seconds(run, num_steps=steps)})
    everything = [*evaluator.tuned_controls(settings.trials), *rows]
    after = ("seconds", "train_seconds", *HELD_OUT_COLUMNS, "tuned")
    return Findings(
        "Few-step methods on one text",
        everything,
        [_table_1(everything), score_table("Scores and costs", everything, "steps", after=after)],
        [Plot("seconds", "SOL by the time that a sample takes", rows, "seconds", "sol", log="xy")],
        list(runs.values()),
        note="A student's training seconds include its teachers'. One seed ranks no close pair.",
    )
