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
    """The settings of the study `refinement`: the counts of `iterations` in a sampling step."""

    iterations: tuple[Count, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Controls(OfModels):
    guidance: tuple[Positive, ...] = (0.5, 1.0, 2.0, 3.0, 5.0)
    temperature: tuple[Positive, ...] = (2.0, 1.4, 1.0, 0.7, 0.5)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WarmStart(_Controls, OfIterations):
    """The settings of the study `warm_start`, with the guidances and temperatures to try.

    Attributes:
      num_steps: the number of sampling steps; None for each model's own.
      max_evals: the most iterations of the long solve.
      damping: the damping of the long solve.
      tol: the residual at which the long solve ends early, if any.
    """

    num_steps: Count | None
    max_evals: Count
    damping: Decay
    tol: Positive | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Frontier(_Controls):
    """The settings of the study `frontier`, with the guidances and temperatures to try.

    Attributes:
      flow_steps: the counts of steps for flows.
      map_steps: the counts of steps for flow maps.
    """

    flow_steps: tuple[Count, ...] = (1, 2, 4, 32)
    map_steps: tuple[Count, ...] = (1, 2, 4)


def _runs(pipeline: Pipeline, settings: OfModels) -> dict[str, Run]:
    return {name: pipeline.run(name) for name in settings.models}


def _frontier(
    settings: _Controls, evaluator: Evaluator, name: str, run: Run, **options: Tree
) -> list[Result]:
    """Scores each guidance or temperature, and adds their gPPL at the data's entropy."""
    control = next(iter(run.model.head.controls), "")
    changes = [{control: value} for value in getattr(settings, control, ())] or [{}]
    rows = [evaluator.score(name, run, **options, **change) for change in changes]
    return [row | evaluator.on_frontier(rows) for row in rows]


def refinement(pipeline: Pipeline, evaluator: Evaluator, settings: Refinement) -> Findings:
    """Scores each model with more and more warm-started iterations in a step, without churn.

    Args:
      pipeline: the experiment's pipeline.
      evaluator: samples and scores the runs.
      settings: the section `study`.

    Returns:
      The findings, with a row for each model and count of iterations.
    """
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
        [
            Plot("sol", "SOL by iterations", rows, "iterations", "sol"),
            Plot("gppl", "gPPL by iterations", rows, "iterations", "gppl"),
        ],
        list(runs.values()),
    )


def warm_start(pipeline: Pipeline, evaluator: Evaluator, settings: WarmStart) -> Findings:
    """Compares warm and cold starts, with one iteration a step and with many damped ones.

    Args:
      pipeline: the experiment's pipeline.
      evaluator: samples and scores the runs.
      settings: the section `study`.

    Returns:
      The findings, with a frontier of gPPL against entropy for each case.
    """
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
    """Scores every model over steps and guidance, and times its sampler.

    Args:
      pipeline: the experiment's pipeline.
      evaluator: samples and scores the runs.
      settings: the section `study`.

    Returns:
      The findings, with SOL against steps and time, and gPPL against entropy as in the paper.
    """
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
            Plot("steps", "SOL by steps", usual, "steps", "sol", log="xy", marks=marks),
            Plot(
                "frontier",
                "gPPL against entropy, as guidance varies",
                guided,
                "entropy",
                "gppl",
                panel="steps",
            ),
            Plot("seconds", "SOL by time", usual, "seconds", "sol", log="xy", marks=marks),
        ],
        list(runs.values()),
    )
