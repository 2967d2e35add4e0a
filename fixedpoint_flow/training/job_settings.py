"""What a job gives a run without changing its identity: its sampler, and how it is scored."""

import logging
from collections.abc import Collection
from pathlib import Path

import jax

from fixedpoint_flow.config.sections import Data, Scoring
from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.config.stamps import as_json
from fixedpoint_flow.methods import two_steps
from fixedpoint_flow.runs import manifest
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.support import files, options
from fixedpoint_flow.support.options import Json

_OF_THE_EXAM = {
    "data": ("validation", "validation_target", "test", "test_target", "blanks"),
    "eval": ("scores", "rank_by", "language", "use_judge"),
}
_log = logging.getLogger(__name__)


def applied(run: Run, stage: Stage, flagged: Collection[str]) -> Run:
    """Gives a run the sampler of its stage, in memory.

    Args:
      run: the stage's run.
      stage: the stage.
      flagged: the dotted keys that flags have set.

    Returns:
      The run with the stage's `sampler`, `sample` and `eval_steps`. A run that is given as `run`
      keeps its stored settings, but for those that flags have set.
    """
    known, sample, run = run.metadata, as_json(stage.sample), run.with_sampler(stage.sampler)
    if not stage.run:
        return run.amended(sample=sample, eval_steps=stage.eval_steps)
    asked = {k: v for k, v in sample.items() if f"{stage.name}.sample.{k}" in flagged}
    new = {k: sample[k] for k in (stage.sampler.options if stage.sampler else ()) if k in sample}
    steps = stage.eval_steps if f"{stage.name}.eval_steps" in flagged else known.eval_steps
    return run.amended(sample=two_steps.overlaid(new | known.sample, asked), eval_steps=steps)


def store_sampler(run: Run, origin: Json) -> None:
    """Writes a run's sampler settings to its manifest, so that it samples as its new report says.

    Args:
      run: a stored run, as `applied` returns it.
      origin: the fields of a manifest that say how this job was started.
    """
    assert run.path
    known, stored = run.metadata, manifest.read(run.path).to_json()
    sampler = {"sample": known.sample, "eval_steps": list(known.eval_steps)}
    if known.config is None or stored == stored | sampler or jax.process_index():
        return
    _log.info("%s now samples by this job's settings", known.id)
    command = {key: origin.get(key) for key in ("command", "overridden")}
    config = known.config | {known.name: known.config[known.name] | sampler}
    files.write_json(run.path / manifest.FILENAME, run.amended(**command, config=config).manifest)


def store_exam(folder: Path, planned: manifest.Manifest) -> None:
    """Records this job's held-out files and scores in a run, so that a comparison finds them.

    Args:
      folder: the folder of a finished run.
      planned: the manifest that this job would have given it.
    """
    stored = manifest.read(folder).to_json()
    config, data = stored["config"], planned.data or {}
    wanted = planned.config or {}
    usual = options.defaults(options.of(Data) | options.of(Scoring))
    changed = {
        (section, key): value
        for section, keys in _OF_THE_EXAM.items()
        for key in keys
        if (value := wanted[section].get(key, usual[key])) != config[section].get(key, usual[key])
    }
    if jax.process_index() or not (changed or stored["data"].get("files") != data.get("files")):
        return
    for (section, key), value in changed.items():
        config[section][key] = value
    stored["data"] = {k: v for k, v in (stored["data"] | {"files": data.get("files")}).items() if v}
    files.write_json(folder / manifest.FILENAME, stored)
