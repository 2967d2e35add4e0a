"""Refusing a setting that the user has chosen, and that would have no effect."""

import functools
from collections.abc import Iterator

from ml_collections import ConfigDict

from fixedpoint_flow import configs, presets
from fixedpoint_flow.config import epochs
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.methods import two_steps
from fixedpoint_flow.presets import shared
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.sampler_settings import sampler_options
from fixedpoint_flow.spaces import base as spaces
from fixedpoint_flow.support import options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.training import building

Unused = Iterator[tuple[str, str]]
"""Keys of a stage, each with the reason why nothing reads it."""

_FROM_INIT = ("network.", "flow.", "full_vocabulary")
_READ_WITH_A_RUN = ("run", "sample.", "eval_steps", "latents.")


def _of_sampler(stage: Stage, run: Run) -> Unused:
    if run.sampler is None:
        return
    taken = sampler_options(run)
    for name in stage.sample:
        if two_steps.option_of(name) not in taken:
            yield f"sample.{name}", f"this model's sampler takes {', '.join(taken)}"
    if run.sampler.by_token:
        for key in ("sample.num_steps", "eval_steps"):
            yield key, "this model takes one step for each token"


def _of_latents(stage: Stage) -> Unused:
    if space := stage.latents:
        for name in sorted(spaces.keys() - {"kind", *options.of(type(space))}):
            yield f"latents.{name}", f"latents of the kind {space.name} do not read it"


def _of_training(stage: Stage, run: Run, teacher: Run | None) -> Unused:
    for key in ("decoder_share", "decoder_noise") if not run.model.head.decoder_passes else ():
        yield key, "this network decodes by its table, so it has no decoder to train"
    if not stage.decoder_share:
        yield "decoder_noise", "decoder_share is 0"
    if stage.optimizer == "adam":
        for prefix in ("", *(f"{name}." for name in stage.auxiliaries)):
            yield f"{prefix}muon_rate", "the optimizer is adam"
    if stage.epochs:
        yield "steps", "epochs gives the length of this stage"
    if not stage.parent:
        yield from run.model.unused_settings().items()
    if stage.method.unused_options and not callable(stage.objective):
        loss = stage.loss_defaults | stage.loss
        unused = stage.method.unused_options(
            stage.objective, loss, teacher.model if teacher else run.model
        )
        yield from ((f"loss.{name}", reason) for name, reason in unused.items())


def _unused(experiment: Experiment, stage: Stage) -> Unused:
    run = building.untrained(experiment, stage.name, vocab_size=2)
    yield from _of_sampler(stage, run)
    if stage.run or stage.init:
        # An imported run that names no latents takes the stage's, at its own width.
        for name in sorted(spaces.keys()) if run.space.is_known else ("dim",):
            if f"{stage.name}.latents.{name}" in experiment.flagged:
                yield f"latents.{name}", "the latents are those of the run that is given"
    if (
        epochs.limit_of(experiment, stage.name) is None
        and f"{stage.name}.epoch_limit.epochs" in experiment.flagged
    ):
        yield "epoch_limit.epochs", "the limit is lifted once steps or epochs is set"
    if not stage.run:
        teacher = stage.parent and building.untrained(experiment, experiment.teacher_of(stage), 2)
        yield from _of_latents(stage)
        yield from _of_training(stage, run, teacher or None)


@functools.cache
def _of_presets(kind: str) -> list[Json]:
    """Returns the settings that a stage of this kind starts with, in each preset."""
    found = []
    for preset in presets.PRESETS:
        network = shared.latent_space(preset) | {"network": shared.elf_network(preset)}
        sections = [shared.stage(preset, parent, **network) for parent in ("", "parent")]
        sections += [presets.RECIPES[kind](preset)] if kind else []
        found += [dict(configs.flatten(ConfigDict(section).to_dict())) for section in sections]
    return found


def _defaults(stage: Stage) -> Json:
    sample = options.defaults(stage.sample_keys)
    return dict(configs.flatten({"loss": stage.loss_defaults, "sample": sample}))


def _is_chosen(experiment: Experiment, stage: Stage, key: str, value: object) -> bool:
    """Tells whether the user chose a value: by a flag, or in a file and unlike any preset."""
    default = _defaults(stage).get(key)
    if f"{stage.name}.{key}" in experiment.flagged:
        return not (key.startswith("loss.") and value == default)
    if experiment.is_ours or (key == "steps" and f"{stage.name}.epochs" in experiment.flagged):
        return False
    return value not in (
        None,
        default,
        *(usual.get(key) for usual in _of_presets(stage.method.recipe)),
    )


def _unused_by_task(experiment: Experiment, key: str) -> str:
    """Returns the reason why the task does not read a key of `data` or `eval`; else nothing."""
    data, settings, task = experiment.data, experiment.eval, experiment.data.task
    in_packing = f"data.packing is {task.name}"
    is_whole = task.has_targets and settings.held_out in data.files
    reasons = {
        **{f"eval.{name}": reason for name, reason in settings.unused_by(task).items()},
        "eval.num_samples": f"data.{settings.held_out} is scored whole" * is_whole,
        "data.blanks": in_packing * (not hasattr(task, "blanks")),
        "data.drop_long": in_packing * (not task.has_examples),
        "data.split": "data.validation and data.test are both given" * (len(data.files) > 1),
    }
    return reasons.get(key, "")


def _overruled(experiment: Experiment, key: str) -> str:
    """Returns the reason why a flag is not read, whatever its value; empty if it is read."""
    name, _, rest = key.partition(".")
    if reason := _unused_by_task(experiment, key):
        return reason
    if (stage := experiment.stages.get(name)) is None:
        return ""
    if not experiment.study and name not in experiment.order:
        return f"{name} is not in stages"
    if stage.run and not rest.startswith(_READ_WITH_A_RUN):
        return f"{name}.run gives a finished run, so nothing is trained"
    if stage.init and rest.startswith(_FROM_INIT):
        return f"the network is that of the run in {name}.init"
    return ""


def refuse_unused(experiment: Experiment, names: list[str]) -> None:
    """Checks that every setting which the user has chosen has an effect.

    Args:
      experiment: the experiment, whose flags are all checked.
      names: the stages whose sections are checked too.

    Raises:
      UserError: for the first such setting that nothing reads.
    """
    for key in experiment.flagged:
        if reason := _overruled(experiment, key):
            raise UserError(f"{key} would have no effect: {reason}. Leave it out")
    for stage in map(experiment.stages.__getitem__, names):
        given = dict(configs.flatten(stage.given))
        for key, reason in _unused(experiment, stage):
            if key in given and _is_chosen(experiment, stage, key, given[key]):
                default = _defaults(stage).get(key) if key.startswith("loss.") else None
                remedy = "Leave it out" + f", or set it to {default}" * (default is not None)
                raise UserError(f"{stage.name}.{key} would have no effect: {reason}. {remedy}")
