"""The studies by name, and the runs that each needs."""

from collections.abc import Callable

from fixedpoint_flow.studies import convergence, oracle, sampling, teacher_iterations, trajectory
from fixedpoint_flow.studies.bench import Bench
from fixedpoint_flow.studies.findings import Findings
from fixedpoint_flow.training.pipeline import Pipeline

STUDIES: dict[str, Callable[[Pipeline, Bench], Findings]] = {
    "convergence": convergence.study,
    "refinement": sampling.refinement,
    "warm_start": sampling.warm_start,
    "trajectory": trajectory.study,
    "frontier": sampling.frontier,
    "teacher_iterations": teacher_iterations.study,
    "oracle": oracle.study,
}


def needs(pipeline: Pipeline) -> list[tuple[Pipeline, str]]:
    """Every stage that an experiment or a study obtains, once each and teachers first."""
    study = pipeline.settings.get("study", {})
    if study.get("name") == "teacher_iterations":
        goals = [(route.pipeline, route.stage) for route in teacher_iterations.routes(pipeline)]
    else:
        goals = [(pipeline, name) for name in study.get("models", [""])]
    stages = {
        repr([variant.settings[link] for link in variant.chain(name)]): (variant, name)
        for variant, goal in goals
        for name in variant.chain(goal)
    }
    return list(stages.values())
