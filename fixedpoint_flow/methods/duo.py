"""Duo (arXiv:2506.10892): diffusion with uniform noise, eased at first by a curriculum."""

import functools

import jax

from fixedpoint_flow.core.types import Array
from fixedpoint_flow.methods.base import Likelihood, Method
from fixedpoint_flow.methods.dit_samplers import UNIFORM_SAMPLER
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.models.dit import DIT, DiTModel
from fixedpoint_flow.objectives.rows import Batch, Loss
from fixedpoint_flow.objectives.uniform import duo_loss
from fixedpoint_flow.support.options import Json, Positive, Share


def duo_objective(
    key: Array,
    student: DiTModel,
    teacher: None,
    batch: Batch,
    *,
    progress: Array,
    curriculum_share: Share = 0.5,
    temperature: Positive = 1e-3,
) -> Loss:
    """Computes `duo_loss` with dropout, and with the curriculum at the start of training.

    Args:
      key: a JAX random key.
      student: the model in training.
      teacher: always None.
      batch: one group of rows.
      progress: the share of the training steps done.
      curriculum_share: the share of the training steps that use the curriculum.
      temperature: the temperature of the curriculum's softmax.

    Returns:
      The loss and its metrics.
    """
    key, dropout_key = jax.random.split(key)
    classify = functools.partial(student.classify, key=dropout_key, prompt=batch)
    eased = progress < curriculum_share if curriculum_share else None
    return duo_loss(
        key, classify, student.embedding, batch, curriculum=eased, temperature=temperature
    )


def _bound(key: Array, model: DiTModel, batch: Batch) -> Array:
    return duo_loss(key, model.classify, model.embedding, batch)[0]


def _unused_options(objective: str, loss: Json, model: Model) -> dict[str, str]:
    return {} if loss["curriculum_share"] else {"temperature": "loss.curriculum_share is 0"}


DUO = Method(
    kind="duo",
    loss=duo_objective,
    sampler=UNIFORM_SAMPLER,
    family=DIT,
    likelihood=Likelihood(_bound, is_bound=True),
    passes=lambda objective, loss: 3.0,
    pins=True,
    recipe="duo",
    unused_options=_unused_options,
)
