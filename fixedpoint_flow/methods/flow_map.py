"""FMLM*: a flow map, from an iterated teacher (online) or from ELF* (offline)."""

import dataclasses

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.methods import stages
from fixedpoint_flow.methods.base import LossFunction, Method, same_options_as
from fixedpoint_flow.methods.samplers import FLOW_MAP_SAMPLER
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.models.elf import PosteriorModel
from fixedpoint_flow.objectives.flow_map import flow_map_loss, token_flow_map_loss
from fixedpoint_flow.objectives.rows import Batch, Loss
from fixedpoint_flow.support.options import Json


@same_options_as(flow_map_loss)
def flow_map(key: Array, student: Model, teacher: Model, batch: Batch, **options: Tree) -> Loss:
    """With the teacher's noise, times and guidance. A posterior head learns by cross-entropy."""
    options = student.flow.loss_options() | options
    if isinstance(student, PosteriorModel) and isinstance(teacher, PosteriorModel):
        networks = student.classify_jump, teacher.classify, student.table
        return token_flow_map_loss(key, *networks, batch, **options)
    return flow_map_loss(key, student.two_time, teacher.denoise, batch, **options)


def _on_latents(model: Model) -> Model | None:
    return None if model.inner_latents == "none" else model


def _passes(objective: str, loss: Json) -> float:
    return float(5 + loss["diagonal_share"] * (loss["max_evals"] - 2))


def _settings(preset: str, **loss: object) -> Json:
    solve = dict(solver="picard", tol=placeholder(float), student_start=False)
    paper = dict(
        steps=stages.PAPER_STEPS,
        loss=dict(full_jump_share=1 / 32, edge_share=0.0, **solve, **loss),
        sample=dict(
            num_steps=4,
            guidance=5.0,
            temperature=1.0,
            renoise=1.0,
            renoise_two_steps=0.75,
            noise_factor=1.0,
        ),
        eval_steps=(1, 2, 4),
    )
    plain = dict(guidance=3.0, renoise=0.0, renoise_two_steps=placeholder(float))
    return stages.choose(
        preset,
        paper,
        smoke=dict(steps=200, loss=dict(full_jump_share=0.25), sample=plain),
        quick=dict(steps=3000, loss=dict(full_jump_share=0.25, edge_share=0.3), sample=plain),
        gpu=dict(steps=20_000),
    )


def online(
    preset: str, *, parent: str = "teacher", objective: str | LossFunction = "flow_map"
) -> ConfigDict:
    """FMLM* from a self-conditioned teacher, iterated during training.

    `objective` may be a function of your own: `objective(key, student, teacher, batch, **loss)`.
    """
    loss = stages.choose(
        preset, dict(max_evals=8, diagonal_share=0.5), quick=dict(diagonal_share=0.4)
    )
    return stages.stage(preset, "online", parent, objective, _settings(preset, **loss))


def offline(preset: str) -> ConfigDict:
    """FMLM* from one call of ELF*."""
    settings = _settings(preset, max_evals=1, diagonal_share=0.4)
    return stages.stage(preset, "offline", "elf_star", "flow_map", settings)


ONLINE = Method(
    kind="online",
    loss=flow_map,
    sampler=FLOW_MAP_SAMPLER,
    adapt=_on_latents,
    pins=True,
    passes=_passes,
    stage=online,
)
OFFLINE = dataclasses.replace(ONLINE, kind="offline", stage=offline)
