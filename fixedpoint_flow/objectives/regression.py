"""Fixed-point distillation by plain regression (the paper's Eq. 18)."""

import jax.numpy as jnp

from fixedpoint_flow.core.pinning import known_in
from fixedpoint_flow.core.solvers import SolverOrName, anderson, fixed_point
from fixedpoint_flow.core.types import Array, Denoise, Quantile
from fixedpoint_flow.objectives import rows
from fixedpoint_flow.support.options import Count, Positive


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
    """`mse(student(I_t, t, 0), z*)`, with z* the teacher's fixed point from a cold start.

    `max_evals`, `solver` and `tol` go to `fixed_point`. The other options are those of
    `self_conditioned_loss`.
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
