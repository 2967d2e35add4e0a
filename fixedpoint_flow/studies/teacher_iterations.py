"""The paper's Table 3: how many teacher calls does online distillation need?"""

from typing import NamedTuple

from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.studies.bench import Bench
from fixedpoint_flow.studies.findings import Findings, Plot, score_table
from fixedpoint_flow.training.pipeline import Pipeline

ABLATION = "our_ablation"


class Route(NamedTuple):
    """One way to a flow map: its name in the table, and the stage of a pipeline that ends it."""

    name: str
    pipeline: Pipeline
    stage: str


def routes(pipeline: Pipeline) -> list[Route]:
    """Online for each number of calls, offline, and from a teacher without self-conditioning."""
    settings = pipeline.settings["study"]
    found = [
        Route("online", pipeline.variant(online={"loss": {"max_evals": calls}}), "online")
        for calls in settings["iterations"]
    ]
    if settings["offline"]:
        found.append(Route("offline", pipeline, "offline"))
    if settings["ablation"]:
        plain = pipeline.variant(
            teacher={"run": "", "loss": {"self_cond_share": 0.0}}, online={"loss": {"max_evals": 1}}
        )
        found.append(Route(ABLATION, plain, "online"))
    return found


def study(pipeline: Pipeline, bench: Bench) -> Findings:
    """Trains and scores each route. Its time counts every stage after the teacher."""
    rows = []
    runs: dict[str, Run] = {}
    for name, variant, stage in routes(pipeline):
        chain = [variant.run(link) for link in variant.chain(stage)]
        runs |= {run.manifest["id"]: run for run in chain}
        calls = variant.settings[stage]["loss"]["max_evals"]
        training = {
            "teacher_calls": None if name == "offline" else calls,
            "train_seconds": sum(run.manifest.get("train_seconds", 0.0) for run in chain[1:]),
        }
        for steps in chain[-1].manifest["eval_steps"]:
            rows.append(bench.measure(name, chain[-1], num_steps=steps) | training)
    everything = [*bench.controls, *rows]
    online = [row for row in rows if row["model"] == "online"]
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
                "gppl",
                ("steps",),
                log="xy",
            ),
            Plot("time", "gPPL by training time", rows, "train_seconds", "gppl", panel="steps"),
        ],
        list(runs.values()),
        note=f"{ABLATION} is distilled from a teacher trained without self-conditioning. "
        "It is our ablation, and not the published FMLM.",
    )
