"""Studies that vary the sampler: the paper's Table 2, Fig. 3, and Figs. 4 and 5 with Table 1."""

from typing import Any

from fixedpoint_flow.core.solvers import picard
from fixedpoint_flow.runs.run import FLOW_MAP_KINDS, Run
from fixedpoint_flow.studies.bench import Bench
from fixedpoint_flow.studies.findings import Findings, Plot, Row, score_table
from fixedpoint_flow.training.pipeline import Pipeline


def _runs(pipeline: Pipeline) -> dict[str, Run]:
    return {name: pipeline.run(name) for name in pipeline.settings["study"]["models"]}


def _frontier(pipeline: Pipeline, bench: Bench, name: str, run: Run, **options: Any) -> list[Row]:
    """A row for each value of the model's knob, all with the frontier's gPPL at data entropy."""
    knob = run.model.knob
    values = pipeline.settings["study"][knob]
    rows = [bench.row(name, run, **options, **{knob: float(value)}) for value in values]
    return [row | bench.at_data_entropy(rows) for row in rows]


def refinement(pipeline: Pipeline, bench: Bench) -> Findings:
    """More warm iterations in each step, without churn."""
    runs = _runs(pipeline)
    rows = [
        bench.measure(name, run, max_evals=calls, warm_start=True, churn=0.0)
        for name, run in runs.items()
        for calls in pipeline.settings["study"]["iterations"]
    ]
    everything = [*bench.controls, *rows]
    return Findings(
        "More iterations in each step",
        everything,
        [score_table("Warm starts, no damping", everything, "steps", "iterations")],
        [Plot("gppl", "gPPL by iterations", rows, "iterations", "gppl")],
        list(runs.values()),
    )


def warm_start(pipeline: Pipeline, bench: Bench) -> Findings:
    """Warm and cold frontiers, with one iteration a step and with many damped ones."""
    settings, runs, rows = pipeline.settings["study"], _runs(pipeline), []
    many = {"solver": picard(damping=settings["damping"]), "tol": settings["tol"]}
    for name, run in runs.items():
        for budget in ({"max_evals": 1}, {"max_evals": settings["max_evals"], **many}):
            for start in ("warm", "cold"):
                options = {"num_steps": settings["num_steps"], "warm_start": start == "warm"}
                found = _frontier(pipeline, bench, name, run, churn=0.0, **options, **budget)
                rows += [{**row, "start": start} for row in found]
    everything = [*bench.controls, *rows]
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


def frontier(pipeline: Pipeline, bench: Bench) -> Findings:
    """Every model over steps and guidance, with the time that a sample takes."""
    settings, runs, rows, usual = pipeline.settings["study"], _runs(pipeline), [], []
    for name, run in runs.items():
        for steps in settings["map_steps" if run.kind in FLOW_MAP_KINDS else "flow_steps"]:
            timed = {"seconds": bench.seconds(run, num_steps=steps)}
            found = [row | timed for row in _frontier(pipeline, bench, name, run, num_steps=steps)]
            knob, stored = run.model.knob, run.manifest["sample"][run.model.knob]
            usual.append(min(found, key=lambda row: abs(row[knob] - stored)))  # noqa: B023
            rows += found
    title, marks = "At each model's usual guidance", bench.controls
    return Findings(
        "Quality against steps, entropy and time",
        [*marks, *rows],
        [score_table(title, [*marks, *usual], "steps", "guidance", after=["seconds"])],
        [
            Plot("steps", "gPPL by steps", usual, "steps", "gppl", log="xy", marks=marks),
            Plot(
                "frontier",
                "gPPL against entropy, as guidance varies",
                rows,
                "entropy",
                "gppl",
                panel="steps",
            ),
            Plot("seconds", "gPPL by time", usual, "seconds", "gppl", log="xy", marks=marks),
        ],
        list(runs.values()),
    )
