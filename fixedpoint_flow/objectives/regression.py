"""Fixed-point distillation by plain regression (the paper's Eq. 18), or by cross-entropy."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fixedpoint_flow.core.pinning import known_in, scored
from fixedpoint_flow.core.readout import Readout, mean_row, mixture_cross_entropy
from fixedpoint_flow.core.solvers import SolverOrName, anderson, fixed_point
from fixedpoint_flow.core.types import Array, Cond, Denoise, Quantile
from fixedpoint_flow.objectives import rows
from fixedpoint_flow.support.options import Count, Positive

Classify = Callable[[Array, Array, Array, Cond], Readout]
"""A network with token logits: `classify(x, t, z, cond)`, or a flow map's `(x, s, t, cond)`."""


def regression_loss(
    key: Array,
    student: Denoise,
    teacher: Denoise,
    batch: rows.Batch,
    *,
    noise_scale: Positive = rows.NOISE_SCALE,
    quantile: Quantile = rows.QUANTILE,
    guidance: rows.GuidanceRange = rows.GUIDANCE,
    max_evals: Count = 20,
    solver: SolverOrName = anderson(),
    tol: Positive | None = None,
) -> rows.Loss:
    """Computes `mse(student(I_t, t, 0), z*)`, where z* is the teacher's fixed point.

    The teacher's iteration starts from z = 0, and no gradient flows through it.

    Args:
      key: a JAX random key.
      student: the denoiser in training, `student(x, t, z, cond)`.
      teacher: the self-conditioned denoiser to distil, `teacher(x, t, z, cond)`.
      batch: holds the clean latents `x1`, `[B, L, d]`, and any prompt.
      noise_scale: the standard deviation of the noise at t = 0.
      quantile: the quantile function of the training times.
      guidance: the range of the log-uniform weight in `cond["guidance"]`, or None for no weight.
      max_evals: the largest number of teacher calls.
      solver: the solver of `fixed_point`, or its name.
      tol: the relative residual at which a row's solve ends early, or None for no early end.

    Returns:
      The scalar loss, and the solve's mean relative residual as the metric `teacher_residual`.
    """
    draw = rows.draw_noising(key, batch["x1"], noise_scale, quantile, guidance).given(batch)
    x = draw.state(batch["x1"])
    cold = jnp.zeros_like(x)
    solution = fixed_point(
        lambda z: teacher(x, draw.t, z, draw.cond),
        cold,
        max_evals=max_evals,
        solver=solver,
        tol=tol,
        known=known_in(batch),
    )
    loss = rows.mse(student(x, draw.t, cold, draw.cond), solution.value, draw.cond).mean()
    return loss, {"teacher_residual": solution.residual.mean()}


def fixed_point_cross_entropy(
    logits: Readout,
    teacher: Classify,
    table: Array,
    x: Array,
    t: Array,
    z: Array,
    cond: Cond,
    *,
    max_evals: int,
    solver: SolverOrName,
    tol: float | None,
) -> Array:
    """Computes the cross-entropy of a student's logits against its teacher's last iterate.

    Args:
      logits: the student's logits at `[B, L]` positions.
      teacher: the self-conditioned network to distil, `teacher(x, t, z, cond)`.
      table: the embedding table `[V, d]`, with which `mean_row` turns logits into latents.
      x: the state, `[B, L, d]`.
      t: its time, `[B]`.
      z: the estimate that the teacher's first call reads, `[B, L, d]`.
      cond: the conditioning. The positions of its prompt count as zero.
      max_evals: the largest number of teacher calls, including the call that gives the target.
      solver: the solver of `fixed_point`, or its name.
      tol: the relative residual at which a row's solve ends early, or None for no early end.

    Returns:
      The mean over rows and positions. No gradient reaches the teacher or z.
    """
    if max_evals > 1:
        z = fixed_point(
            lambda z: mean_row(teacher(x, t, z, cond), table),
            z,
            max_evals=max_evals - 1,
            solver=solver,
            tol=tol,
            known=known_in(cond),
        ).value
    target = teacher(x, t, jax.lax.stop_gradient(z), cond)
    return scored(mixture_cross_entropy(logits, [(jnp.ones_like(t), target)]), cond).mean()
