"""Discrete flow maps (arXiv:2604.09784): a one-hot flow, then its jumps by PSD or by ESD."""

import dataclasses

import jax
import jax.numpy as jnp

from fixedpoint_flow.core.types import Array
from fixedpoint_flow.methods.base import Method, Terms
from fixedpoint_flow.methods.dit_samplers import ONE_HOT_SAMPLER
from fixedpoint_flow.models.dit import ONE_HOT, OneHotModel, as_student_of
from fixedpoint_flow.objectives import one_hot
from fixedpoint_flow.objectives.rows import Batch, Loss
from fixedpoint_flow.support.options import Share


def dfm_objective(key: Array, student: OneHotModel, teacher: None, batch: Batch) -> Loss:
    """Computes `dfm_loss`, with dropout.

    Args:
      key: a JAX random key.
      student: the model in training.
      teacher: always None.
      batch: one group of rows.

    Returns:
      The loss and its metrics.
    """
    key, dropout_key = jax.random.split(key)
    return one_hot.dfm_loss(key, student.as_network(dropout_key), batch, quantile=student.quantile)


def dfm_psd_objective(
    key: Array,
    student: OneHotModel,
    teacher: OneHotModel,
    batch: Batch,
    *,
    full_jump_share: Share = 1 / 32,
    edge_share: Share = 0.0,
) -> Loss:
    """Computes `dfm_jump_loss` with the semigroup target, and an ω that depends on s alone.

    Args:
      key: a JAX random key.
      student: the model in training.
      teacher: unused, since the student makes its own targets.
      batch: one group of rows.
      full_jump_share: the probability that a row off the diagonal jumps from 0 to 1.
      edge_share: the probability that a jump keeps its width but starts at 0 or ends at 1.

    Returns:
      The loss and its metrics.
    """
    key, dropout_key = jax.random.split(key)
    return one_hot.dfm_jump_loss(
        key,
        student.as_network(dropout_key),
        student.frozen().as_network(),
        one_hot.semigroup,
        lambda s, t: student.log_scale(s, jnp.zeros_like(t)),
        batch,
        quantile=student.quantile,
        full_jump_share=full_jump_share,
        edge_share=edge_share,
    )


def dfm_esd_objective(key: Array, student: OneHotModel, teacher: OneHotModel, batch: Batch) -> Loss:
    """Computes `dfm_jump_loss` with the Eulerian target, which is undefined for a jump to t = 1.

    Args:
      key: a JAX random key.
      student: the model in training.
      teacher: unused, since the student makes its own targets.
      batch: one group of rows.

    Returns:
      The loss and its metrics.
    """
    key, dropout_key = jax.random.split(key)
    networks = student.as_network(dropout_key), student.frozen().as_network()
    return one_hot.dfm_jump_loss(
        key, *networks, one_hot.eulerian, student.log_scale, batch, quantile=student.quantile
    )


DFM = Method(
    kind="dfm",
    loss=dfm_objective,
    sampler=ONE_HOT_SAMPLER,
    family=ONE_HOT,
    passes=lambda objective, loss: 3.0,
    pins=True,
    recipe="dfm",
)
DFM_ESD = Method(
    kind="dfm_esd",
    loss=dfm_esd_objective,
    sampler=ONE_HOT_SAMPLER,
    adapt=as_student_of(ONE_HOT, jumps=True, weighted=True),
    parents=("dfm", "flm", "dfm_psd", "dfm_esd"),
    passes=lambda objective, loss: 4.5,
    pins=True,
    recipe="dfm_esd",
)
DFM_PSD = dataclasses.replace(
    DFM_ESD,
    kind="dfm_psd",
    loss=dfm_psd_objective,
    terms=Terms(("diagonal", "jumps"), one_hot.without_conflict),
    passes=lambda objective, loss: 4.0,
    recipe="dfm_psd",
)
