"""The sampler settings that a job gives a run. They are no part of the run's identity."""

import logging
from collections.abc import Collection

import jax

from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.config.stamps import as_json
from fixedpoint_flow.methods import two_steps
from fixedpoint_flow.runs import manifest
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.support import files
from fixedpoint_flow.support.options import Json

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


def store(run: Run, origin: Json) -> None:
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
