"""LangFlow, the paper's second teacher."""

from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.methods.base import Method
from fixedpoint_flow.methods.samplers import FLOW_SAMPLER
from fixedpoint_flow.models.langflow import LANGFLOW, LangFlowModel
from fixedpoint_flow.objectives.cross_entropy import cross_entropy_loss
from fixedpoint_flow.objectives.rows import Batch, Loss


def cross_entropy(
    key: Array, student: LangFlowModel, teacher: None, batch: Batch, **options: Tree
) -> Loss:
    """Computes `cross_entropy_loss`, with the model's own noise and times.

    Args:
      key: a JAX random key.
      student: the model in training.
      teacher: always None.
      batch: one group of rows.
      **options: the keywords of `cross_entropy_loss`.

    Returns:
      The loss and its metrics.
    """
    options = student.flow.loss_options() | options
    return cross_entropy_loss(key, student.classify, student.denoise, batch, **options)


LANGFLOW_TEACHER = Method(
    kind="langflow",
    loss=cross_entropy,
    options_of=cross_entropy_loss,
    sampler=FLOW_SAMPLER,
    family=LANGFLOW,
    pins=True,
    passes=lambda objective, loss: 3.0 + loss["self_cond_share"],
    recipe="langflow",
)
