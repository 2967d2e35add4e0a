"""The sampler settings that a job gives a run. They are no part of the run's identity."""

import logging
from collections.abc import Collection

import jax

from fixedpoint_flow.config.identity import as_json
from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.methods import registry
from fixedpoint_flow.methods.base import TWO_STEPS
from fixedpoint_flow.methods.stages import merged
from fixedpoint_flow.runs import manifest
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.support import files
from fixedpoint_flow.support.options import Json

_log = logging.getLogger(__name__)


def with_choices(name: str, section: Json, flagged: Collection[str]) -> Json:
    """A stage's section, in which an option that the user chose holds in two steps too.

    Only the paper's own value for two steps gives way, and only if no flag has set it.
    """
    sample, method = section.get("sample", {}), registry.METHODS.get(section["kind"])
    for special in [key for key in sample if key.endswith(TWO_STEPS)]:
        key = special.removesuffix(TWO_STEPS)
        paper = method.stage("paper").sample if method and method.stage else {}
        is_chosen = f"{name}.sample.{key}" in flagged or sample.get(key) != paper.get(key)
        is_papers = sample[special] == paper.get(special)
        if is_chosen and is_papers and f"{name}.sample.{special}" not in flagged:
            section = merged(section, {"sample": {special: None}})
    return section


def applied(run: Run, stage: Stage, flagged: Collection[str]) -> Run:
    """The run with the stage's sampler. One given as `run` takes only what flags set."""
    known, sample = run.metadata, as_json(stage.sample)
    if not stage.run:
        return run.amended(sample=sample, eval_steps=stage.eval_steps)
    asked = {k: v for k, v in sample.items() if f"{stage.name}.sample.{k}" in flagged}
    kept = {k: v for k, v in known.sample.items() if k.removesuffix(TWO_STEPS) not in asked}
    steps = stage.eval_steps if f"{stage.name}.eval_steps" in flagged else known.eval_steps
    return run.amended(sample=kept | asked, eval_steps=steps)


def store(run: Run, origin: Json) -> None:
    """Writes the run's sampler to its manifest, so that it samples as its new report says."""
    assert run.path
    known, stored = run.metadata, manifest.read(run.path).to_json()
    sampler = {"sample": known.sample, "eval_steps": list(known.eval_steps)}
    if known.config is None or stored == stored | sampler or jax.process_index():
        return
    _log.info("%s now samples by this job's settings", known.id)
    command = {key: origin.get(key) for key in ("command", "overridden")}
    config = known.config | {known.name: known.config[known.name] | sampler}
    files.write_json(run.path / manifest.FILENAME, run.amended(**command, config=config).manifest)
