"""FLM (arXiv:2602.16813): a flow on one-hot tokens."""

import jax

from fixedpoint_flow.core.types import Array
from fixedpoint_flow.methods.base import Method
from fixedpoint_flow.methods.dit_samplers import ONE_HOT_SAMPLER
from fixedpoint_flow.models.dit import ONE_HOT, OneHotModel
from fixedpoint_flow.objectives.one_hot import flm_loss
from fixedpoint_flow.objectives.rows import Batch, Loss


def flm_objective(key: Array, student: OneHotModel, teacher: None, batch: Batch) -> Loss:
    """Computes `flm_loss`, with dropout.

    Args:
      key: a JAX random key.
      student: the model in training.
      teacher: always None.
      batch: one group of rows.

    Returns:
      The loss and its metrics.
    """
    key, dropout_key = jax.random.split(key)
    return flm_loss(key, student.as_network(dropout_key), batch, quantile=student.quantile)


FLM = Method(
    kind="flm",
    loss=flm_objective,
    sampler=ONE_HOT_SAMPLER,
    family=ONE_HOT,
    passes=lambda objective, loss: 3.0,
    pins=True,
    recipe="flm",
)
