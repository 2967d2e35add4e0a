"""The default mode: train what an experiment lacks, then score it or run its study."""

import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
from ml_collections import ConfigDict

from fixedpoint_flow.config import overrides as settings
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.config.stamps import as_json
from fixedpoint_flow.evaluation import summary
from fixedpoint_flow.evaluation.summary import Evaluators
from fixedpoint_flow.hardware import cards, cluster, runtime
from fixedpoint_flow.jobs import planning, preflight
from fixedpoint_flow.jobs import side_by_side as together
from fixedpoint_flow.reports import report
from fixedpoint_flow.reports.findings import Findings, spell
from fixedpoint_flow.runs import provenance
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.workdir import SCORES
from fixedpoint_flow.studies import catalogue
from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.tasks.exam import Exam
from fixedpoint_flow.training import job_settings
from fixedpoint_flow.training.pipeline import Pipeline

_log = logging.getLogger(__name__)


def _flags(overrides: Sequence[str], point: dict[str, str]) -> list[str]:
    return [*overrides, *(f"--config.{key}={value}" for key, value in point.items())]


def _experiment(
    config: str | ConfigDict, overrides: Sequence[str], point: dict[str, str], workdir: Path
) -> Experiment:
    for key in point:
        if any(override.partition("=")[0] == f"--config.{key}" for override in overrides):
            raise UserError(f"{key} is given twice: by --config.{key} and by --sweep")
    flags = _flags(overrides, point)
    given, origin = settings.load(config, flags), provenance.origin(config, flags, workdir)
    return Experiment.parse(given, origin, config if isinstance(config, str) else "")


def _evaluators(pipeline: Pipeline) -> Evaluators:
    """Checks the text and the scores, so that nothing is missing after the training."""
    experiment, exam = pipeline.experiment, None
    if experiment.order:
        preflight.check_text(pipeline)
        exam = Exam.of(pipeline.corpus)
    found = Evaluators.of(experiment.eval, experiment.data.task, exam, pipeline.workdir / SCORES)
    return found._replace(of_judge=found.of_judge and found.of_judge.fetched())


def _carry_out(pipeline: Pipeline, evaluators: Evaluators) -> tuple[Findings, Path]:
    experiment = pipeline.experiment
    if experiment.study:
        assert evaluators.of_judge
        findings = catalogue.carry_out(pipeline, evaluators.of_judge)
        identity = [as_json(experiment.given), [run.metadata.digest for run in findings.runs]]
        folder = pipeline.workdir / f"{experiment.study['name']}-{files.fingerprint(identity)}"
    else:
        runs = {name: pipeline.run(name) for name in experiment.needed}
        findings, goal = summary.summarise(runs, evaluators), runs[experiment.order[-1]]
        if not (experiment.stages[experiment.order[-1]].run or goal.own_sampler):
            job_settings.store_sampler(goal, experiment.origin)
        folder = report.folder_for(goal, pipeline.workdir)
    report.write(findings, folder)
    return findings, folder


def train_and_score(
    config: str,
    overrides: Sequence[str] = (),
    workdir: str = "runs",
    sweep: Sequence[str] = (),
    side_by_side: int | None = None,
    dry_run: bool = False,
    device_memory: float | None = None,
    target: str = "",
    distributed: bool = False,
    coordinator: str = "",
    num_processes: int | None = None,
    process_id: int | None = None,
) -> None:
    """Runs an experiment, or each point of a sweep, and prints the result's folder last.

    Args:
      config: `FILE[:PRESET]` or `NAME[:PRESET]`.
      overrides: arguments of the form `--config.key=value`.
      workdir: where runs and prepared text go.
      sweep: axes of the form `KEY=A,B,C`.
      side_by_side: the most points of a sweep that a CPU trains at once; by default one a core.
      dry_run: whether to print the plan and train nothing.
      device_memory: the GB of each device, for a dry run.
      target: `CARD:COUNT`, for a dry run.
      distributed: whether to join the other hosts of a Slurm job or TPU pod.
      coordinator: `HOST:PORT` of process 0, to join hosts by hand.
      num_processes: with `coordinator`, the number of processes.
      process_id: with `coordinator`, the index of this process.
    """
    if target and not dry_run:
        raise UserError("--target plans for another machine, so it needs --dry_run")
    if device_memory and not dry_run:
        raise UserError("--device_memory plans for another machine, so it needs --dry_run")
    if side_by_side and (dry_run or not sweep):
        raise UserError("--side_by_side is for training a --sweep")
    if target:
        cards.parse(target)
        # Only then does the CUDA plugin load without a GPU, and it leaves real ones alone.
        jax.config.update("jax_platforms", "cpu")
    points, root = settings.grid(sweep), Path(workdir).expanduser()
    pipelines = [Pipeline(_experiment(config, overrides, point, root), root) for point in points]
    compute = pipelines[0].experiment.compute
    runtime.start(compute.cpu_devices, compute.fast_compile and not target)
    cluster.join(distributed, coordinator, num_processes, process_id)
    for pipeline in pipelines:
        preflight.check_settings(pipeline)
    if dry_run:
        machine = planning.machine(target, device_memory)
        for point, pipeline in zip(points, pipelines, strict=True):
            if point:
                print(spell(point))
            with tempfile.TemporaryDirectory() as scratch:
                for line in planning.plan(pipeline, machine, Path(scratch)):
                    print(line, flush=True)
        return

    evaluators, outcomes = [_evaluators(pipeline) for pipeline in pipelines], []
    if sweep:
        common = [f"--config={config}", f"--workdir={root}"]
        arguments = {spell(point): [*common, *_flags(overrides, point)] for point in points}
        together.train(
            dict(zip(map(spell, points), pipelines, strict=True)), arguments, side_by_side
        )
    for point, pipeline, evaluator in zip(points, pipelines, evaluators, strict=True):
        if point:
            _log.info("sweep: %s", spell(point))
        outcomes.append(_carry_out(pipeline, evaluator))
    findings, folder = outcomes[0]
    if sweep:
        findings = summary.sweep(points, outcomes)
        identity = [as_json(pipeline.experiment.given) for pipeline in pipelines]
        folder = root / f"sweep-{files.fingerprint(identity)}"
        report.write(findings, folder)
    if jax.process_index() == 0:
        print(findings.text())
    print(folder)


def train(
    config: str | os.PathLike[str] | ConfigDict,
    overrides: Mapping[str, object] | None = None,
    *,
    workdir: str | os.PathLike[str] = "runs",
) -> Run:
    """Trains what an experiment lacks, as the command line would.

    It scores nothing: `compare` and `score` do that.

    Args:
      config: `FILE[:PRESET]`, `NAME[:PRESET]`, or settings from `presets.experiment`.
      overrides: values by their dotted keys, such as `{"online.steps": 500}`.
      workdir: where runs and prepared text go.

    Returns:
      The finished run of the last stage.
    """
    files.require_local(os.fspath(workdir))
    named = config if isinstance(config, ConfigDict) else os.fspath(config)
    point, root = {k: str(v) for k, v in (overrides or {}).items()}, Path(workdir).expanduser()
    pipeline = Pipeline(experiment := _experiment(named, (), point, root), root)
    if not experiment.order:
        raise UserError("this experiment has no stage to train")
    runtime.start(experiment.compute.cpu_devices)
    preflight.check_settings(pipeline)
    preflight.check_text(pipeline)
    return [pipeline.run(name) for name in experiment.needed][-1]
