"""Studies that vary the sampler: the paper's Table 2, Fig. 3, and Figs. 4 and 5 with Table 1."""

import dataclasses

from fixedpoint_flow.core.solvers import picard
from fixedpoint_flow.core.types import Tree
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.reports.findings import Findings, Plot, Result, score_table
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.studies.study import OfIterations, OfModels
from fixedpoint_flow.support.options import Count, Decay, Positive
from fixedpoint_flow.training.pipeline import Pipeline


@dataclasses.dataclass(frozen=True, kw_only=True)
class Refinement(OfIterations):
    """The counts of iterations in a step."""

    iterations: tuple[Count, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Controls(OfModels):
    guidance: tuple[Positive, ...] = (0.5, 1.0, 2.0, 3.0, 5.0)
    temperature: tuple[Positive, ...] = (2.0, 1.4, 1.0, 0.7, 0.5)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WarmStart(_Controls, OfIterations):
    """The long solve, and the values of each control."""

    num_steps: Count | None
    max_evals: Count
    damping: Decay
    tol: Positive | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Frontier(_Controls):
    """The counts of steps for flows and for flow maps, and the values of each control."""

    flow_steps: tuple[Count, ...] = (1, 2, 4, 32)
    map_steps: tuple[Count, ...] = (1, 2, 4)


def _runs(pipeline: Pipeline, settings: OfModels) -> dict[str, Run]:
    return {name: pipeline.run(name) for name in settings.models}


def _frontier(
    settings: _Controls, evaluator: Evaluator, name: str, run: Run, **options: Tree
) -> list[Result]:
    """A result for each value of the model's control, with their gPPL at the data's entropy."""
    control = next(iter(run.model.head.controls), "")
    changes = [{control: value} for value in getattr(settings, control, ())] or [{}]
    rows = [evaluator.score(name, run, **options, **change) for change in changes]
    return [row | evaluator.on_frontier(rows) for row in rows]


def refinement(pipeline: Pipeline, evaluator: Evaluator, settings: Refinement) -> Findings:
    """More warm iterations in each step, without churn."""
    runs = _runs(pipeline, settings)
    rows = [
        evaluator.measure(name, run, max_evals=calls, warm_start=True, churn=0.0)
        for name, run in runs.items()
        for calls in settings.iterations
    ]
    everything = [*evaluator.controls, *rows]
    return Findings(
        "More iterations in each step",
        everything,
        [score_table("Warm starts, no damping", everything, "steps", "iterations")],
        [Plot("gppl", "gPPL by iterations", rows, "iterations", "gppl")],
        list(runs.values()),
    )


def warm_start(pipeline: Pipeline, evaluator: Evaluator, settings: WarmStart) -> Findings:
    """Warm and cold frontiers, with one iteration a step and with many damped ones."""
    runs, rows = _runs(pipeline, settings), []
    many = {"solver": picard(damping=settings.damping), "tol": settings.tol}
    for name, run in runs.items():
        for budget in ({"max_evals": 1}, {"max_evals": settings.max_evals, **many}):
            for start in ("warm", "cold"):
                options = {"num_steps": settings.num_steps, "warm_start": start == "warm"}
                found = _frontier(settings, evaluator, name, run, churn=0.0, **options, **budget)
                rows += [{**row, "start": start} for row in found]
    everything = [*evaluator.controls, *rows]
    keys = ("steps", "start", "iterations", "guidance", "temperature")
    series = ("start", "iterations")
    return Findings(
        "Warm and cold starts",
        everything,
        [score_table("Frontiers", everything, *keys)],
        [Plot("frontier", "Warm and cold starts", rows, "entropy", "gppl", series, "model")],
        list(runs.values()),
        note="A solve ends early at the residual study.tol, if set. Passes are the calls made.",
    )


def frontier(pipeline: Pipeline, evaluator: Evaluator, settings: Frontier) -> Findings:
    """Every model over steps and guidance, with the time that a sample takes."""
    runs, rows, usual = _runs(pipeline, settings), [], []
    for name, run in runs.items():
        for steps in settings.flow_steps if run.model.one_time else settings.map_steps:
            timed = {"seconds": evaluator.seconds(run, num_steps=steps)}
            found = _frontier(settings, evaluator, name, run, num_steps=steps)
            usual.append(evaluator.measure(name, run, num_steps=steps) | timed)
            others = (row for row in found if row["sampler"] != usual[-1]["sampler"])
            rows += [usual[-1], *(row | timed for row in others)]
    guided = sorted(rows, key=lambda row: row.get("guidance", row.get("temperature", 0)))
    title, marks = "At each model's usual guidance", evaluator.controls
    return Findings(
        "Quality against steps, entropy and time",
        [*marks, *rows],
        [score_table(title, [*marks, *usual], "steps", "guidance", after=["seconds"])],
        [
            Plot("steps", "gPPL by steps", usual, "steps", "gppl", log="xy", marks=marks),
            Plot(
                "frontier",
                "gPPL against entropy, as guidance varies",
                guided,
                "entropy",
                "gppl",
                panel="steps",
            ),
            Plot("seconds", "gPPL by time", usual, "seconds", "gppl", log="xy", marks=marks),
        ],
        list(runs.values()),
    )
