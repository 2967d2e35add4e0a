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


def _calls_without_gradient(loss: Json) -> float:
    """Counts the mean calls for each row that make the estimate which the trained call reads."""
    return 0.5 if loss["plain"] else loss["self_cond_share"] * (1 + loss["max_iterate"]) / 2


def _passes(objective: str, loss: Json) -> float:
    return 6.0 if loss["plain"] else 3.0 + _calls_without_gradient(loss) + loss["self_cond_share"]


def _unused_options(objective: str, loss: Json, model: Model) -> dict[str, str]:
    if loss["plain"]:
        return dict.fromkeys(("self_cond_share", "max_iterate"), "loss.plain is set")
    return {} if loss["self_cond_share"] else {"max_iterate": "loss.self_cond_share is 0"}


TEACHER = Method(
    kind="teacher",
    loss=self_conditioned,
    options_of=self_conditioned_loss,
    sampler=FLOW_SAMPLER,
    family=ELF,
    pins=True,
    passes=_passes,
    listed_passes=lambda loss: (_calls_without_gradient(loss), 3.0),
    recipe="teacher",
    unused_options=_unused_options,
)
