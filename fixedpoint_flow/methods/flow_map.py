"""FMLM*: a flow map, from an iterated teacher (online) or from ELF* (offline)."""

import dataclasses

from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.methods.base import Method
from fixedpoint_flow.methods.samplers import FLOW_MAP_SAMPLER
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.objectives.flow_map import flow_map_loss
from fixedpoint_flow.objectives.rows import Batch, Loss
from fixedpoint_flow.support.options import Json


def flow_map(key: Array, student: Model, teacher: Model, batch: Batch, **options: Tree) -> Loss:
    """Computes the flow map loss that fits the student's head.

    That is `flow_map_loss`, or its cross-entropy form where student and teacher predict tokens.

    Args:
      key: a JAX random key.
      student: the model in training.
      teacher: the frozen model to distil.
      batch: one group of rows.
      **options: the keywords of `flow_map_loss`. The student's flow gives the noise, times and
        guidance.

    Returns:
      The loss and its metrics.
    """
    options = student.flow.loss_options() | options
    return student.head.flow_map_loss(key, student, teacher, batch, **options)


def _on_latents(model: Model) -> Model | None:
    return model if model.has_latents else None


def _passes(objective: str, loss: Json) -> float:
    return float(5 + loss["diagonal_share"] * (loss["max_evals"] - 2))


ONLINE = Method(
    kind="online",
    loss=flow_map,
    options_of=flow_map_loss,
    sampler=FLOW_MAP_SAMPLER,
    adapt=_on_latents,
    pins=True,
    passes=_passes,
    recipe="online",
)
OFFLINE = dataclasses.replace(ONLINE, kind="offline", recipe="offline")
