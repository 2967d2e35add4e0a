"""From a stage's settings to its models, without weights: for training, planning and checks."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.config.identity import as_json
from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.data.latents import Encoder
from fixedpoint_flow.hardware import chips
from fixedpoint_flow.models.absent import AbsentModel
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.models.family import Family
from fixedpoint_flow.networks import gpt2
from fixedpoint_flow.runs import code, places
from fixedpoint_flow.runs import run as runs
from fixedpoint_flow.runs.manifest import Manifest
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.support import options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.prompts import Prompts
from fixedpoint_flow.training import spaces


class Networks(NamedTuple):
    """All that an update calls. Those that it trains have their weights in its state."""

    student: Model
    teacher: Model | None
    encoder: Encoder | None
    auxiliaries: dict[str, Model]
    prompts: Prompts | None = None


def _fields(prefix: str, family: Family, settings: Json) -> Json:
    given = {name: value for name, value in settings.items() if value is not None}
    for name, value in given.items():
        if name not in family.options:
            takes = ", ".join(family.options) or "none"
            raise UserError(f"{prefix}.network.{name} is not of {family.name}, which has {takes}")
        if callable(value):
            raise UserError(
                f"{prefix}.network.{name} cannot be stored; make it the field's default"
            )
        options.check(f"{prefix}.network.{name}", value, family.options[name].annotation)
    return family.fields(given)


def _new_model(prefix: str, family: Family, settings: Json, text: Json, flow: Json) -> Model:
    fields = _fields(prefix, family, settings) | text
    options.check_all(f"{prefix}.network.", fields, family.options)
    return family.build(fields, flow)


def _root(stage: Stage, vocab_size: int) -> tuple[Model, Json]:
    family, text = stage.root_family, {"vocab_size": vocab_size}
    flow = stage.given.get("flow", {})
    if family.model.inner_latents or not stage.latents:
        model = _new_model(stage.name, family, stage.network, text, flow)
        return model, {"kind": model.inner_latents}
    contextual = stage.latents.kind == "contextual"
    dim = gpt2.architecture(stage.latents.encoder).width if contextual else stage.latents.dim
    model = _new_model(stage.name, family, stage.network, text | {"latent_dim": dim}, flow)
    table = None if contextual else jax.ShapeDtypeStruct((vocab_size, dim), jnp.float32)
    return model.replace(table=table), spaces.describe(stage.latents)


def _derived(prefix: str, source: Model, family: Family | None, settings: Json) -> Model:
    """A model in the same space as `source`, of another family or size if these say so."""
    if family in (None, source.family):
        model = source.resized(**_fields(prefix, source.family, settings))
        if source.inner_latents == "learned" and model.latent_dim != source.latent_dim:
            raise UserError(f"{prefix}.network.width must stay {source.latent_dim}, the table's")
        return model
    assert family
    if source.table is not None and not family.model.inner_latents:
        text = dict(zip(("vocab_size", "latent_dim"), source.table.shape, strict=True))
    elif source.inner_latents == family.model.inner_latents == "none":
        text = {"vocab_size": source.network.vocab_size}
    else:
        raise UserError(f"{prefix}.family needs a teacher with the same tokens or table of latents")
    model = _new_model(prefix, family, settings, text, source.describe()["flow"])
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


def starts_afresh(stage: Stage, teacher: Model) -> bool:
    """Whether a student's network is not its teacher's."""
    like = teacher.as_student()
    return _derived(stage.name, like, stage.family, stage.network).describe() != like.describe()


def _prompts(stage: Stage, teacher: Run | None, init: Run | None, latents: Json) -> Json | None:
    """Its own, or those of the run that it starts from. A student records its teacher's `drop`."""
    inherited = (source.metadata.prompts if (source := teacher or init) else None) or {}
    prompts = as_json(dataclasses.asdict(stage.prompts)) if stage.prompts else inherited
    if teacher and prompts:
        if not set(prompts["masks"]) <= set(inherited.get("masks", ())):
            raise UserError(
                f"{stage.name}.prompts.masks has one that {stage.parent} has not learnt"
            )
        prompts = prompts | {"drop": inherited["drop"]}
    if stage.prompt_guidance != 1 and not (teacher and prompts.get("drop")):
        raise UserError(f"{stage.name}.prompt_guidance needs a teacher with prompts.drop above 0")
    if not (prompts and stage.method.pins):
        return None
    if "gap" in prompts["masks"] and latents["kind"] == "contextual":
        raise UserError(
            f"{stage.name}.prompts.masks cannot hold gap with contextual latents, since those of a "
            "suffix give away the gap; keep prefix alone, or set latents.kind=table"
        )
    return dict(prompts)


def build(
    experiment: Experiment, stage: Stage, teacher: Run | None, init: Run | None, vocab_size: int
) -> Run:
    """A stage's run before training: no weights, and a new teacher's table as its shape only."""
    if source := init or teacher:
        model = source.model.replace(params=None) if init else _student(stage, source)
        latents, constants = source.metadata.latents, source.constants
    else:
        (model, latents), constants = _root(stage, vocab_size), {}
    manifest = Manifest(
        name=stage.name,
        kind=stage.kind,
        teacher=teacher.metadata.reference() if teacher else None,
        init=init.metadata.reference() if init else None,
        **model.describe(),
        latents=latents,
        prompts=_prompts(stage, teacher, init, latents),
        length=experiment.data.length,
        precision=experiment.precision,
        sample=as_json(stage.sample),
        eval_steps=stage.eval_steps,
        code=code.describe(stage.method, model.family),
    )
    model.check(stage.name, manifest.is_contextual)
    return Run(model, manifest.to_json(), constants, own_method=stage.method)


def networks(stage: Stage, run: Run, teacher: Run | None, encoder: Encoder | None) -> Networks:
    """In the precision that the run computes in."""
    dtype = chips.compute_dtype(run.metadata.precision)
    student, auxiliaries = run.model.replace(params=None), {}
    for auxiliary in stage.method.auxiliaries:
        name, settings = f"{stage.name}.{auxiliary.name}", stage.auxiliaries[auxiliary.name].network
        model = _derived(name, student, auxiliary.family, settings)
        auxiliaries[auxiliary.name] = model.with_compute(dtype=dtype)
    parent = teacher.model.with_compute(dtype=dtype) if teacher else None
    parent = parent and parent.replace(prompt_guidance=stage.prompt_guidance)
    prompts = options.record(Prompts, run.metadata.prompts) if run.metadata.prompts else None
    if prompts and stage.parent:  # Only a teacher learns to do without its prompt.
        prompts = dataclasses.replace(prompts, drop=0.0)
    return Networks(student.with_compute(dtype=dtype), parent, encoder, auxiliaries, prompts)


def with_abstract_weights(run: Run) -> Run:
    """The run with shapes for weights."""
    model = run.model
    if run.metadata.latents["kind"] == "unknown":
        shape = model.network.vocab_size, model.latent_dim
        model = model.replace(table=jax.ShapeDtypeStruct(shape, jnp.float32))
    if not isinstance(model, AbsentModel):
        model = runs.with_weights(model, model.abstract_params(run.metadata.length), run.method)
    return Run(model, run.manifest, run.constants, path=run.path, own_method=run.own_method)


def require_kind(run: Run, stage: Stage) -> Run:
    """Refuses a given run of another method than the stage's."""
    if run.kind != stage.kind:
        key = f"{stage.name}.{'run' if stage.run else 'init'}"
        raise UserError(f"{key}: {run.path} is a run of kind {run.kind}, not {stage.kind}")
    return run


def untrained(experiment: Experiment, name: str, vocab_size: int) -> Run:
    """`build` along the whole chain to a stage. It reads no text and no weights."""
    stage, offered = experiment.stages[name], code.in_settings(experiment.given)
    given = None
    if path := stage.run or stage.init:
        given = require_kind(runs.open_without_weights(places.locate(path), offered), stage)
    if given and stage.run:
        return given
    teacher = untrained(experiment, stage.parent, vocab_size) if stage.parent else None
    return build(experiment, stage, teacher, given, vocab_size)


def abstract(experiment: Experiment, name: str, vocab_size: int) -> tuple[Run, Networks]:
    """A stage's run and networks, with shapes for all weights."""
    stage, teacher, encoder = experiment.stages[name], None, None
    run = with_abstract_weights(untrained(experiment, name, vocab_size))
    if stage.parent:
        teacher = with_abstract_weights(
            untrained(experiment, experiment.teacher_of(stage), vocab_size)
        )
    if run.metadata.is_contextual:
        dtype, zero = chips.compute_dtype(experiment.precision), jnp.zeros(())
        shapes = gpt2.abstract(gpt2.architecture(run.metadata.latents["encoder"], dtype))
        encoder = Encoder(shapes, zero, zero, jnp.arange(run.model.network.vocab_size))
    return run, networks(stage, run, teacher, encoder)
