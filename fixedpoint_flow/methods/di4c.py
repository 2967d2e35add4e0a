"""Di4C (arXiv:2410.08709): a mixture student of MDLM or of Duo."""

import dataclasses
import functools

import jax

from fixedpoint_flow.core.discrete import Masking, Process, Uniform
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.methods.base import Method
from fixedpoint_flow.methods.dit_samplers import MASKED_SAMPLER, UNIFORM_SAMPLER
from fixedpoint_flow.models.dit import DIT, DiTModel, as_student_of
from fixedpoint_flow.objectives.di4c import Networks, di4c_loss
from fixedpoint_flow.objectives.rows import Batch, Loss
from fixedpoint_flow.support.options import Json


def _loss(
    key: Array, student: DiTModel, teacher: DiTModel, process: Process, batch: Batch, options: Json
) -> Loss:
    key, dropout_key = jax.random.split(key)
    classify = DiTModel.classify_text if isinstance(process, Masking) else DiTModel.classify
    networks = Networks(
        student=functools.partial(classify, student, key=dropout_key),
        target=functools.partial(classify, student.frozen()),
        teacher=functools.partial(classify, teacher),
        teacher_is_mixture=teacher.network.mixture,
    )
    return di4c_loss(key, networks, process, batch, **options)


def mdlm_di4c_objective(
    key: Array, student: DiTModel, teacher: DiTModel, batch: Batch, **options: Tree
) -> Loss:
    """Computes `di4c_loss` for masked diffusion, with dropout in the student.

    Args:
      key: a JAX random key.
      student: the model in training.
      teacher: the frozen model to distil.
      batch: one group of rows.
      **options: the keywords of `di4c_loss`.

    Returns:
      The loss and its metrics.
    """
    return _loss(key, student, teacher, Masking(student.size), batch, options)


def duo_di4c_objective(
    key: Array, student: DiTModel, teacher: DiTModel, batch: Batch, **options: Tree
) -> Loss:
    """Computes `di4c_loss` for diffusion with uniform noise, with dropout in the student.

    Args:
      key: a JAX random key.
      student: the model in training.
      teacher: the frozen model to distil.
      batch: one group of rows.
      **options: the keywords of `di4c_loss`.

    Returns:
      The loss and its metrics.
    """
    return _loss(key, student, teacher, Uniform(student.size), batch, options)


MDLM_DI4C = Method(
    kind="mdlm_di4c",
    loss=mdlm_di4c_objective,
    options_of=di4c_loss,
    sampler=MASKED_SAMPLER,
    adapt=as_student_of(DIT, mixture=True),
    parents=("mdlm", "sdtt", "mdlm_di4c"),
    fewest_rows=1,
    passes=lambda objective, loss: 4.0 * loss["latents"] + 1,
    pins=True,
    recipe="mdlm_di4c",
)
DUO_DI4C = dataclasses.replace(
    MDLM_DI4C,
    kind="duo_di4c",
    loss=duo_di4c_objective,
    sampler=UNIFORM_SAMPLER,
    parents=("duo", "dcd", "duo_di4c"),
    recipe="duo_di4c",
)
