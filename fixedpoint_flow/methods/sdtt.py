"""SDTT (arXiv:2410.21035): MDLM distilled in rounds, with a step that doubles in each."""

import functools

import jax

from fixedpoint_flow.core.discrete import LAST_LEVEL, Masking
from fixedpoint_flow.core.types import Array
from fixedpoint_flow.methods.base import Method
from fixedpoint_flow.methods.dit_samplers import MASKED_SAMPLER
from fixedpoint_flow.models.dit import DIT, DiTModel, as_student_of
from fixedpoint_flow.objectives.masked import sdtt_loss
from fixedpoint_flow.objectives.rows import Batch, Loss
from fixedpoint_flow.support.options import Count


def sdtt_objective(
    key: Array,
    student: DiTModel,
    teacher: DiTModel,
    batch: Batch,
    *,
    round_index: Array,
    grid: Count = 1024,
    true_level: bool = False,
) -> Loss:
    """Computes `sdtt_loss`, with dropout in the student and a step that doubles in each round.

    Args:
      key: a JAX random key.
      student: the model in training.
      teacher: the frozen model to distil.
      batch: one group of rows.
      round_index: the round of distillation, counted from 0.
      grid: the first round's step is `1 / grid` of the range of noise levels.
      true_level: whether the teacher's step starts at the noise level of its tokens, and not at
        `released_level`.

    Returns:
      The loss and its metrics.
    """
    key, dropout_key = jax.random.split(key)
    networks = functools.partial(student.classify_text, key=dropout_key), teacher.classify_text
    step = 2.0**round_index * (1 - LAST_LEVEL) / grid
    return sdtt_loss(key, *networks, Masking(student.size), batch, step=step, true_level=true_level)


SDTT = Method(
    kind="sdtt",
    loss=sdtt_objective,
    sampler=MASKED_SAMPLER,
    adapt=as_student_of(DIT),
    parents=("mdlm", "sdtt"),
    passes=lambda objective, loss: 5.0,
    pins=True,
    recipe="sdtt",
)
