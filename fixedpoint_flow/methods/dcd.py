"""Discrete consistency distillation (arXiv:2506.10892): Duo distilled along Gaussian paths."""

import functools

import jax

from fixedpoint_flow.core.discrete import Uniform
from fixedpoint_flow.core.types import Array
from fixedpoint_flow.methods.base import Method
from fixedpoint_flow.methods.dit_samplers import UNIFORM_SAMPLER
from fixedpoint_flow.models.dit import DIT, DiTModel, as_student_of
from fixedpoint_flow.objectives.rows import Batch, Loss
from fixedpoint_flow.objectives.uniform import dcd_loss
from fixedpoint_flow.support.options import Count


def dcd_objective(
    key: Array,
    student: DiTModel,
    teacher: DiTModel,
    batch: Batch,
    *,
    round_index: Array,
    grid: Count = 512,
) -> Loss:
    """Computes `dcd_loss`, with dropout in the student and a step that doubles in each round.

    Args:
      key: a JAX random key.
      student: the model in training.
      teacher: the frozen model to distil.
      batch: one group of rows.
      round_index: the round of distillation, counted from 0.
      grid: the first round's step in noise level is `1 / grid`.

    Returns:
      The loss and its metrics.
    """
    key, dropout_key = jax.random.split(key)
    own = functools.partial(student.classify, key=dropout_key, prompt=batch)
    taught = functools.partial(teacher.classify, prompt=batch)
    return dcd_loss(key, own, taught, Uniform(student.size), batch, step=2.0**round_index / grid)


DCD = Method(
    kind="dcd",
    loss=dcd_objective,
    sampler=UNIFORM_SAMPLER,
    adapt=as_student_of(DIT),
    parents=("duo", "dcd"),
    passes=lambda objective, loss: 4.0,
    pins=True,
    recipe="dcd",
)
