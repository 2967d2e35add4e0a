"""From a stage's settings to its models, without parameters: for training, planning and checks."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.config.stage import Prompts, Stage
from fixedpoint_flow.config.stamps import as_json
from fixedpoint_flow.core.schedule import Flow
from fixedpoint_flow.models.absent import AbsentModel
from fixedpoint_flow.models.base import Family, Model
from fixedpoint_flow.runs import code, places, storage
from fixedpoint_flow.runs.manifest import Manifest
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.spaces import base as spaces
from fixedpoint_flow.spaces.base import Encoder, Space
from fixedpoint_flow.support import options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.base import SOURCE, Task
from fixedpoint_flow.tasks.masks import Prompter


class Networks(NamedTuple):
    """All that an update calls. The networks that it trains have their parameters in its state.

    Attributes:
      student: the network that the stage trains, also in a stage without a parent.
      teacher: the frozen network that its losses get; None without a parent.
      encoder: the frozen encoder of the latent space; None where the student embeds its own ids.
      auxiliaries: further networks that the stage trains, by name.
      prompter: adds prompts to the batches; None for a stage without them.
    """

    student: Model
    teacher: Model | None
    encoder: Encoder | None
    auxiliaries: dict[str, Model]
    prompter: Prompter | None = None


def _new_model(prefix: str, family: Family, settings: Json, sizes: Json, flow: Flow) -> Model:
    fields = family.fields(settings, f"{prefix}.network") | sizes
    options.check_all(f"{prefix}.network.", fields, family.options)
    return family.build(fields, dataclasses.asdict(flow))


def _root(stage: Stage, vocab_size: int) -> tuple[Model, Space]:
    """Builds the model of a stage that has no parent and no `init`. A table is a shape."""
    family, sizes = stage.root_family, {"vocab_size": vocab_size}
    if family.model.own_space or not (space := stage.latents):
        if stage.flow.time_loc is None:
            raise UserError(f"{stage.name}.flow.time_loc must be set for a {family.name} network")
        model = _new_model(stage.name, family, stage.network, sizes, stage.flow)
        return model, spaces.resolve({"kind": family.model.own_space})
    dim = space.latent_dim()
    flow = stage.flow.for_latents(vocab_size, dim)
    model = _new_model(stage.name, family, stage.network, sizes | {"latent_dim": dim}, flow)
    table = None if space.reads_context else jax.ShapeDtypeStruct((vocab_size, dim), jnp.float32)
    return model.replace(table=table), space


def _derived(prefix: str, source: Model, family: Family | None, settings: Json) -> Model:
    """Builds a model in the space of `source`, of another family or size if the settings say so."""
    if family is None or family is source.family:
        model = source.resized(**source.family.fields(settings, f"{prefix}.network"))
        if source.has_latents and model.latent_dim != source.latent_dim:
            raise UserError(
                f"{prefix}.network.width must stay {source.latent_dim}, the width of its table"
            )
        return model
    if source.table is not None and not family.model.own_space:
        sizes = dict(zip(("vocab_size", "latent_dim"), source.table.shape, strict=True))
    elif not (source.has_latents or family.model.has_latents):
        sizes = {"vocab_size": source.network.vocab_size}
    else:
        raise UserError(f"{prefix}.family needs a teacher with the same tokens or table of latents")
    model = _new_model(prefix, family, settings, sizes, source.flow)
    return model.replace(table=source.table)


def _student(stage: Stage, parent: Run) -> Model:
    teacher, kinds = parent.model, stage.method.parents
    if kinds and not parent.metadata.code and parent.kind not in kinds:
        raise UserError(
            f"{stage.name}.parent cannot be {stage.parent!r}: {stage.kind} is distilled from "
            f"{' or '.join(kinds)}"
        )
    model = _derived(stage.name, teacher.as_student(), stage.family, stage.network)
    adapted = stage.method.adapt(model) if stage.method.adapt else model
    if adapted is None:
        raise UserError(
            f"{stage.name}.parent cannot be {stage.parent!r}: {stage.kind} cannot be distilled "
            f"from a {teacher.family.name} network"
        )
    if stage.rounds > 1 and starts_afresh(stage, teacher):
        raise UserError(f"{stage.name}.rounds needs a student of its teacher's network and size")
    return adapted


def starts_afresh(stage: Stage, parent: Model) -> bool:
    """Tells whether a student starts from random parameters.

    Args:
      stage: the student's stage.
      parent: the model of its parent.

    Returns:
      True if the stage changes the parent's network or its size.
    """
    like = parent.as_student()
    return _derived(stage.name, like, stage.family, stage.network).describe() != like.describe()


def _prompts(stage: Stage, task: Task, parent: Run | None, init: Run | None) -> Json | None:
    """A stage has its own prompts, or inherits them. A student records its teacher's `drop`.

    On a task with targets, a teacher that has neither is given every source.
    """
    inherited = (source.metadata.prompts if (source := parent or init) else None) or {}
    prompts = as_json(dataclasses.asdict(stage.prompts)) if stage.prompts else inherited
    if task.has_targets and not (prompts or parent):
        prompts = as_json(dataclasses.asdict(Prompts(masks=(SOURCE,), share=1.0)))
    if parent and prompts:
        if not set(prompts["masks"]) <= set(inherited.get("masks", ())):
            raise UserError(
                f"{stage.name}.prompts.masks has one that {stage.parent} has not learnt"
            )
        prompts = prompts | {"drop": inherited["drop"]}
    if stage.prompt_guidance != 1 and not (parent and prompts.get("drop")):
        raise UserError(f"{stage.name}.prompt_guidance needs a teacher with prompts.drop above 0")
    return dict(prompts) if prompts and stage.method.pins else None


def _check_prompts(stage: Stage, run: Run) -> None:
    """Refuses prompts that a run's task, latents or network cannot have."""
    task, prompts, key = run.task, run.metadata.prompts, f"{stage.name}.prompts"
    if prompts:
        task.check_masks(f"{key}.masks", prompts["masks"])
        if prompts["drop"] and not run.model.has_latents:
            raise UserError(
                f"{key}.drop must be 0, since only a flow on latents has prompt guidance"
            )
    scattered = [mask for mask in (prompts or {}).get("masks", ()) if mask in task.scattered]
    if scattered and not run.space.hides_gaps():
        raise UserError(
            f"{key}.masks cannot hold {scattered[0]} with GPT-2's contextual latents, since those "
            "of a later token give away the gap before it; keep prefix alone, or set "
            "latents.kind=table"
        )
    if scattered and stage.method.sampler.by_token:
        remedy = "set data.packing=pairs" if scattered[0] == SOURCE else "keep prefix alone"
        raise UserError(
            f"{stage.name} writes from left to right, so it cannot read the later tokens that the "
            f"mask {scattered[0]} gives it; {remedy}"
        )
    if task.has_targets and SOURCE not in run.masks:
        raise UserError(
            f"{stage.name} could not be given a source: its Method needs pins=True, and any "
            "teacher must have been trained with sources"
        )


def build(
    experiment: Experiment, stage: Stage, parent: Run | None, init: Run | None, vocab_size: int
) -> Run:
    """Builds a stage's run as it is before training.

    Args:
      experiment: the experiment.
      stage: one of its stages.
      parent: the run of the stage's parent, if it has one.
      init: the run that `init` names, if any.
      vocab_size: V, for a stage that has neither.

    Returns:
      The run, with no parameters. A new teacher has no constants yet, and its table is a shape.
    """
    if source := init or parent:
        model = source.model.replace(params=None) if init else _student(stage, source)
        space, constants = source.space, source.constants
    else:
        (model, space), constants = _root(stage, vocab_size), {}
    manifest = Manifest(
        name=stage.name,
        kind=stage.kind,
        teacher=parent.metadata.reference() if parent else None,
        init=init.metadata.reference() if init else None,
        **model.describe(),
        latents=space.describe(),
        prompts=_prompts(stage, experiment.data.task, parent, init),
        length=experiment.data.length,
        precision=experiment.precision,
        sample=as_json(stage.sample),
        eval_steps=stage.eval_steps,
        code=code.describe(stage.method, model.family),
        data={"packing": experiment.data.packing},
    )
    run = Run(
        model,
        manifest.to_json(),
        constants,
        stage.method,
        own_sampler=stage.sampler,
        scores=experiment.eval.scores,
    )
    _check_prompts(stage, run)
    model.check(stage.name, space)
    if run.sampler and run.sampler.reads_probabilities and not model.head.predicts_tokens:
        raise UserError(f"the sampler of {stage.name} needs {stage.name}.network.decoder=posterior")
    return run


def networks(stage: Stage, run: Run, teacher: Run | None, encoder: Encoder | None) -> Networks:
    """Gathers what a stage's update calls, in the precision that the run computes in.

    Args:
      stage: the stage.
      run: its run, from `build`.
      teacher: the frozen run that its losses get.
      encoder: the frozen encoder of its latent space.

    Returns:
      The `Networks`.
    """
    dtype = run.training_dtype
    student, auxiliaries = run.model.replace(params=None), {}
    for auxiliary in stage.method.auxiliaries:
        name, settings = f"{stage.name}.{auxiliary.name}", stage.auxiliaries[auxiliary.name].network
        model = _derived(name, student, auxiliary.family, settings)
        auxiliaries[auxiliary.name] = model.with_compute(dtype=dtype)
    frozen = teacher.model.with_compute(dtype=dtype) if teacher else None
    frozen = frozen and frozen.with_controls(prompt_guidance=stage.prompt_guidance)
    prompter = None
    if run.metadata.prompts:
        prompts = options.record(Prompts, run.metadata.prompts)
        drop = 0.0 if stage.parent else prompts.drop  # Only a teacher learns without its prompt.
        masks = tuple(run.task.masks[name] for name in prompts.masks)
        prompter = Prompter(masks, prompts.share, drop, run.task.rows.has_given)
    return Networks(student.with_compute(dtype=dtype), frozen, encoder, auxiliaries, prompter)


def _with_abstract_params(run: Run) -> Run:
    if not run.space.is_known:
        table = jax.ShapeDtypeStruct(
            (run.model.network.vocab_size, run.model.latent_dim), "float32"
        )
        run = dataclasses.replace(run, model=run.model.replace(table=table))
    if isinstance(run.model, AbsentModel):
        return run
    return run.with_params(run.model.abstract_params(run.metadata.length))


def require_kind(run: Run, stage: Stage) -> Run:
    """Refuses a run that is given as a stage's `run` or `init`, if it is of another method.

    Args:
      run: the run.
      stage: the stage.

    Returns:
      The same run.
    """
    if run.kind != stage.kind:
        key = f"{stage.name}.{'run' if stage.run else 'init'}"
        raise UserError(f"{key}: {run.path} is a run of kind {run.kind}, not {stage.kind}")
    return run


def untrained(experiment: Experiment, name: str, vocab_size: int) -> Run:
    """Applies `build` along all the stages that lead to one. It reads no text and no parameters.

    Args:
      experiment: the experiment.
      name: the name of a stage.
      vocab_size: V, if the first of those stages is a new teacher.

    Returns:
      The stage's run, with no parameters.
    """
    stage, given = experiment.stages[name], None
    if path := stage.run or stage.init:
        given = storage.open_without_weights(places.locate(path), experiment.code)
        require_kind(given, stage)
    if given and stage.run:
        return given.with_sampler(stage.sampler)
    parent = untrained(experiment, stage.parent, vocab_size) if stage.parent else None
    return build(experiment, stage, parent, given, vocab_size)


def abstract(experiment: Experiment, name: str, vocab_size: int) -> tuple[Run, Networks]:
    """Builds a stage for tracing or compiling, with shapes in place of all parameters.

    Args:
      experiment: the experiment.
      name: the name of a stage.
      vocab_size: as for `untrained`.

    Returns:
      The stage's run, and its networks.
    """
    stage, teacher = experiment.stages[name], None
    run = _with_abstract_params(untrained(experiment, name, vocab_size))
    if stage.parent:
        teacher = untrained(experiment, experiment.teacher_of(stage), vocab_size)
        teacher = _with_abstract_params(teacher)
    size = len(run.constants["vocabulary"]) if run.constants else vocab_size
    encoder = run.space.abstract_encoder(size, run.training_dtype)
    return run, networks(stage, run, teacher, encoder)
