"""ELF, the paper's teacher: a self-conditioned flow model."""

from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.methods.base import Method
from fixedpoint_flow.methods.samplers import FLOW_SAMPLER
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.models.elf import ELF
from fixedpoint_flow.objectives.rows import Batch, Loss
from fixedpoint_flow.objectives.self_conditioned import self_conditioned_loss
from fixedpoint_flow.support.options import Json


def self_conditioned(
    key: Array, student: Model, teacher: None, batch: Batch, **options: Tree
) -> Loss:
    """Computes the teacher's loss that fits the model's head, with the model's own noise and times.

    That is `self_conditioned_loss`, or a cross-entropy for a head that predicts tokens.

    Args:
      key: a JAX random key.
      student: the model in training.
      teacher: always None.
      batch: one group of rows.
      **options: the keywords of `self_conditioned_loss`.

    Returns:
      The loss and its metrics.
    """
    return student.head.teacher_loss(key, student, batch, **student.flow.loss_options() | options)


def _passes(objective: str, loss: Json) -> float:
    return float(3 * loss["calls"] if loss["plain"] else 3 + 2 * loss["self_cond_share"])


def _listed_passes(loss: Json) -> tuple[float, float]:
    return (0.0, 3.0 * loss["calls"]) if loss["plain"] else (loss["self_cond_share"], 3.0)


def _unused_options(objective: str, loss: Json, model: Model) -> dict[str, str]:
    if loss["plain"]:
        return {"self_cond_share": "loss.plain is set"}
    return {"calls": "only the loss with plain=True reads it"}


TEACHER = Method(
    kind="teacher",
    loss=self_conditioned,
    options_of=self_conditioned_loss,
    sampler=FLOW_SAMPLER,
    family=ELF,
    pins=True,
    passes=_passes,
    listed_passes=_listed_passes,
    recipe="teacher",
    unused_options=_unused_options,
)
