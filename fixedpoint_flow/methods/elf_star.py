"""ELF*: a student that predicts its teacher's fixed point in one call."""

import functools

import jax.numpy as jnp

from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.methods.base import Method
from fixedpoint_flow.methods.samplers import FLOW_SAMPLER
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.objectives.cdeq import cdeq_loss
from fixedpoint_flow.objectives.iterates import with_start
from fixedpoint_flow.objectives.regression import fixed_point_cross_entropy, regression_loss
from fixedpoint_flow.objectives.rows import Batch, Loss, draw_noising
from fixedpoint_flow.support import options
from fixedpoint_flow.support.options import Json, Positive, Share


def cdeq(key: Array, student: Model, teacher: Model, batch: Batch, **options: Tree) -> Loss:
    """Computes `cdeq_loss`, the consistency loss along the teacher's fixed-point iterates.

    Args:
      key: a JAX random key.
      student: the model in training.
      teacher: the frozen model to distil.
      batch: one group of rows.
      **options: the keywords of `cdeq_loss`. The student's flow gives the noise, times and
        guidance.

    Returns:
      The loss and its metrics.
    """
    options = student.flow.loss_options() | options
    return cdeq_loss(key, student.denoise, teacher.denoise, batch, **options)


def regression(
    key: Array,
    student: Model,
    teacher: Model,
    batch: Batch,
    *,
    tol: Positive | None = None,
    **options: Tree,
) -> Loss:
    """Computes `regression_loss`, the squared error from the teacher's fixed point.

    Args:
      key: a JAX random key.
      student: the model in training.
      teacher: the frozen model to distil.
      batch: one group of rows.
      tol: the relative residual at which a row's solve ends early, or None for no early end.
      **options: the keywords of `regression_loss`. The preset's options for CDEQ are ignored, so
        that one flag is enough to choose this loss.

    Returns:
      The loss and its metrics.
    """
    flow = student.flow.loss_options()
    read = {k: v for k, v in options.items() if k in (*flow, "max_evals", "solver")}
    return regression_loss(key, student.denoise, teacher.denoise, batch, tol=tol, **flow | read)


def cross_entropy(
    key: Array,
    student: Model,
    teacher: Model,
    batch: Batch,
    *,
    start_share: Share = 0.0,
    **options: Tree,
) -> Loss:
    """Computes the cross-entropy of one call against the token probabilities of the fixed point.

    Args:
      key: a JAX random key.
      student: the model in training.
      teacher: the frozen model to distil. Both need the posterior head.
      batch: one group of rows.
      start_share: the probability that a row has t = 0.
      **options: `max_evals` and `solver`, as for `regression_loss`.

    Returns:
      The loss, and no metrics.
    """
    x1, flow = batch["x1"], student.flow
    quantile = with_start(flow.quantile, start_share)
    draw = draw_noising(key, x1, flow.noise_scale, quantile, None).given(batch)
    inputs = draw.state(x1), draw.t, jnp.zeros_like(x1), draw.cond
    logits = student.head.classify(student, *inputs)
    taught = functools.partial(teacher.head.classify, teacher)
    solve = {name: options[name] for name in ("max_evals", "solver")}
    return fixed_point_cross_entropy(logits, taught, teacher.table, *inputs, tol=None, **solve), {}


def _passes(objective: str, loss: Json) -> float:
    return float(loss["max_evals"] + (9 if objective == "cdeq" else 3))


def _unused_options(objective: str, loss: Json, teacher: Model) -> dict[str, str]:
    read = {*options.of(regression_loss), *options.of(cross_entropy)}
    unread = () if objective == "cdeq" else loss.keys() - read
    return dict.fromkeys(sorted(unread), "only the objective cdeq reads it")


ELF_STAR = Method(
    kind="elf_star",
    loss=cdeq,
    options_of=cdeq_loss,
    alternatives=(regression, cross_entropy),
    sampler=FLOW_SAMPLER,
    adapt=lambda model: model.with_phase(),
    pins=True,
    passes=_passes,
    teacher_samplers={"cold": {"warm_start": False}},
    recipe="elf_star",
    unused_options=_unused_options,
)
