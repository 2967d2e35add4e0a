"""MDLM (arXiv:2406.07524): masked diffusion."""

import functools

import jax

from fixedpoint_flow.core.discrete import Masking
from fixedpoint_flow.core.types import Array
from fixedpoint_flow.methods.base import Likelihood, Method
from fixedpoint_flow.methods.dit_samplers import MASKED_SAMPLER
from fixedpoint_flow.models.dit import DIT, DiTModel
from fixedpoint_flow.objectives.masked import mdlm_loss
from fixedpoint_flow.objectives.rows import Batch, Loss


def mdlm_objective(key: Array, student: DiTModel, teacher: None, batch: Batch) -> Loss:
    """Computes `mdlm_loss`, with dropout.

    Args:
      key: a JAX random key.
      student: the model in training.
      teacher: always None.
      batch: one group of rows.

    Returns:
      The loss and its metrics.
    """
    key, dropout_key = jax.random.split(key)
    classify = functools.partial(student.classify_text, key=dropout_key)
    return mdlm_loss(key, classify, Masking(student.size), batch)


def _bound(key: Array, model: DiTModel, batch: Batch) -> Array:
    return mdlm_loss(key, model.classify_text, Masking(model.size), batch)[0]


MDLM = Method(
    kind="mdlm",
    loss=mdlm_objective,
    sampler=MASKED_SAMPLER,
    family=DIT,
    likelihood=Likelihood(_bound, is_bound=True),
    passes=lambda objective, loss: 3.0,
    pins=True,
    recipe="mdlm",
)
