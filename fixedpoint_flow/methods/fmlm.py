"""FMLM (arXiv:2602.16813): FLM's flow map."""

import jax

from fixedpoint_flow.core.types import Array
from fixedpoint_flow.methods.base import Method
from fixedpoint_flow.methods.dit_samplers import ONE_HOT_SAMPLER
from fixedpoint_flow.models.dit import ONE_HOT, OneHotModel, as_student_of
from fixedpoint_flow.objectives.one_hot import fmlm_loss
from fixedpoint_flow.objectives.rows import Batch, Loss
from fixedpoint_flow.support.options import Share


def fmlm_objective(
    key: Array,
    student: OneHotModel,
    teacher: OneHotModel,
    batch: Batch,
    *,
    diagonal_share: Share = 0.5,
    full_jump_share: Share = 1 / 32,
    edge_share: Share = 0.0,
) -> Loss:
    """Computes `fmlm_loss`, with dropout in the student alone.

    Args:
      key: a JAX random key.
      student: the model in training.
      teacher: the frozen model to distil.
      batch: one group of rows.
      diagonal_share: the share of rows with s = t.
      full_jump_share: the probability that a row off the diagonal jumps from 0 to 1.
      edge_share: the probability that a jump keeps its width but starts at 0 or ends at 1.

    Returns:
      The loss and its metrics.
    """
    key, dropout_key = jax.random.split(key)
    return fmlm_loss(
        key,
        student.as_network(dropout_key),
        student.frozen().as_network(),
        teacher.as_network(),
        batch,
        quantile=student.quantile,
        diagonal_share=diagonal_share,
        full_jump_share=full_jump_share,
        edge_share=edge_share,
    )


FMLM = Method(
    kind="fmlm",
    loss=fmlm_objective,
    sampler=ONE_HOT_SAMPLER,
    adapt=as_student_of(ONE_HOT, jumps=True),
    parents=("flm", "dfm", "fmlm"),
    passes=lambda objective, loss: 5.0 - loss["diagonal_share"],
    pins=True,
    recipe="fmlm",
)
