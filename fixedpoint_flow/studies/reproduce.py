"""The authors' released checkpoints, scored here and set beside the paper's Table 1."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from fixedpoint_flow import presets
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.interop import conversion, weight_files
from fixedpoint_flow.methods import registry
from fixedpoint_flow.reports import published, sentences
from fixedpoint_flow.reports.findings import Findings, Plot, Result, describe, score_table
from fixedpoint_flow.runs import manifest, storage
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.spaces.base import PAPER_ENCODER
from fixedpoint_flow.studies.study import Goal, OfModels
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Count, Json
from fixedpoint_flow.training.pipeline import Pipeline


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reproduce(OfModels):
    """The settings of the study `reproduce`.

    Attributes:
      models: the stages to train and score beside the checkpoints.
      checkpoints: the file to import for each kind; empty to leave that kind out.
      length: the row length of the imported runs.
    """

    models: Sequence[str] = ()  # type: ignore[assignment]
    checkpoints: Mapping[str, str]
    length: Count

    def goals(self, experiment: Experiment) -> Sequence[Goal]:
        for kind in self.checkpoints:
            registry.find(kind, "a key of study.checkpoints")
        if not (self.models or any(self.checkpoints.values())):
            raise UserError("there is nothing to score: study.checkpoints names no file")
        return super().goals(experiment)


def _imported(file: Path, kind: str, length: int, workdir: Path) -> Run:
    """Imports a checkpoint, and keeps it in the workdir to sample from or distil."""
    run = conversion.import_checkpoint(file, kind=kind, length=length)
    folder = workdir / run.metadata.id
    return run if manifest.is_finished(folder) else storage.save_run(run, folder)


def differences(run: Run, evaluator: Evaluator) -> list[str]:
    """Finds what keeps a run's scores from being comparable with the paper's.

    Args:
      run: the run.
      evaluator: gives the judge and the protocol.

    Returns:
      The names of whichever differ among "latents", "length", "sampler", "judge" and "protocol".
    """
    usual: Json = presets.stage("paper", run.kind).sample.to_dict()
    alike = {
        "latents": run.metadata.latents.get("encoder") == PAPER_ENCODER,
        "length": run.metadata.length == published.LENGTH,
        "sampler": all(usual.get(name) == value for name, value in run.metadata.sample.items()),
        "judge": evaluator.scorer.judge.name == PAPER_ENCODER,
        "protocol": evaluator.settings.protocol == "paper",
    }
    return [name for name, is_alike in alike.items() if not is_alike]


def _beside_published(row: Result, kind: str) -> Result:
    if not (figures := published.table_1(kind, row["steps"])) or not row["gppl"]:
        return row
    gppl, entropy = figures
    return row | {"published_gppl": gppl, "published_entropy": entropy, "ratio": row["gppl"] / gppl}


def study(pipeline: Pipeline, evaluator: Evaluator, settings: Reproduce) -> Findings:
    """Scores each model at its own sampler's settings. Every file is fetched before any is read.

    Args:
      pipeline: the experiment's pipeline.
      evaluator: samples and scores the runs.
      settings: the section `study`.

    Returns:
      The findings, with the published figures beside the scores that are comparable.
    """
    given = {kind: weight_files.locate(name) for kind, name in settings.checkpoints.items() if name}
    models = {k: _imported(file, k, settings.length, pipeline.workdir) for k, file in given.items()}
    models |= {f"our_{name}": pipeline.run(name) for name in settings.models}
    rows, summary = [], []
    for name, run in models.items():
        found = [evaluator.measure(name, run, num_steps=n) for n in run.metadata.eval_steps]
        if unlike := differences(run, evaluator):
            summary.append(
                f"The scores of {name} cannot be compared with Table 1: it differs from the paper "
                f"in {sentences.listed(unlike)}."
            )
        else:
            found = [_beside_published(row, run.kind) for row in found]
        rows += found
    summary += [
        f"The gPPL / entropy of {describe(row)} is {row['gppl']:.1f} / {row['entropy']:.2f} here, "
        f"and {row['published_gppl']:.1f} / {row['published_entropy']:.2f} in Table 1."
        for row in rows
        if "ratio" in row
    ]
    everything, after = (
        [*evaluator.controls, *rows],
        ("published_gppl", "published_entropy", "ratio"),
    )
    return Findings(
        "The paper's Table 1, measured again",
        everything,
        [score_table(f"Judged by {evaluator.judge_name}", everything, "steps", after=after)],
        [Plot("gppl", "gPPL by steps", rows, "steps", "gppl", log="xy")],
        list(models.values()),
        summary=summary,
    )
