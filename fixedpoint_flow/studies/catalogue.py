"""The studies by name, and the runs that an experiment needs."""

import dataclasses
from typing import Annotated

from fixedpoint_flow.config.experiment import Experiment, refuse_unknown
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.reports import sentences
from fixedpoint_flow.reports.findings import Findings
from fixedpoint_flow.studies import (
    baselines,
    claims,
    convergence,
    oracle,
    reproduce,
    sampling,
    scaling,
    teacher_iterations,
    trajectory,
)
from fixedpoint_flow.studies.study import Goal, Settings, Study
from fixedpoint_flow.support import options
from fixedpoint_flow.training.pipeline import Pipeline

STUDIES = {
    "convergence": Study(convergence.Convergence, convergence.study),
    "refinement": Study(sampling.Refinement, sampling.refinement),
    "warm_start": Study(sampling.WarmStart, sampling.warm_start),
    "trajectory": Study(trajectory.Trajectory, trajectory.study),
    "frontier": Study(sampling.Frontier, sampling.frontier),
    "teacher_iterations": Study(teacher_iterations.TeacherIterations, teacher_iterations.study),
    "claims": Study(claims.Claims, claims.study),
    "baselines": Study(baselines.Baselines, baselines.study),
    "scaling": Study(scaling.Scaling, scaling.study),
    "oracle": Study(oracle.OracleSettings, oracle.study),
    "reproduce": Study(reproduce.Reproduce, reproduce.study),
}


def _settings(experiment: Experiment) -> Settings:
    section = experiment.study or {}
    options.check("study.name", section.get("name"), Annotated[str, options.OneOf(tuple(STUDIES))])
    refuse_unknown("study.", section, options.of(STUDIES[section["name"]].settings))
    return options.record(STUDIES[section["name"]].settings, section, "study.")


def carry_out(pipeline: Pipeline, evaluator: Evaluator) -> Findings:
    """Runs the study that an experiment names, and trains the stages that it lacks.

    Args:
      pipeline: the experiment's pipeline.
      evaluator: samples and scores the runs.

    Returns:
      The study's findings, with any sign of overfitting in their summary.
    """
    settings = _settings(pipeline.experiment)
    findings = STUDIES[settings.name].carry_out(pipeline, evaluator, settings)
    found = findings.summary or list(sentences.of_scores(findings.rows))
    return dataclasses.replace(findings, summary=[*found, *sentences.of_training(findings.runs)])


def needs(experiment: Experiment) -> list[Goal]:
    """Lists every stage that an experiment or its study needs.

    Args:
      experiment: the experiment.

    Returns:
      Each stage once, parents first, with the variant of the experiment that it belongs to.
    """
    if not experiment.study:
        return [(experiment, name) for name in experiment.needed]
    stages = {}
    for variant, goal in _settings(experiment).goals(experiment):
        for name in variant.lineage(goal):
            lineage = [(link, variant.given[link]) for link in variant.lineage(name)]
            stages[repr([variant.seed, lineage])] = variant, name
    return list(stages.values())
