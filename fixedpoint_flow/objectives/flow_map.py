"""Flow-map distillation: match the teacher's fixed point, and agree with your own two jumps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fixedpoint_flow.core.flow import semigroup_target
from fixedpoint_flow.core.gradients import without_gradient
from fixedpoint_flow.core.pinning import known_in
from fixedpoint_flow.core.solvers import SolverOrName, fixed_point, picard
from fixedpoint_flow.core.types import Array, Denoise, Quantile, TwoTime
from fixedpoint_flow.objectives import rows
from fixedpoint_flow.support.options import Count, Positive, Share


class Draw(NamedTuple):
    """The noising at each row's start s, and the middle u and end t of its jump."""

    start: rows.Noising
    u: Array
    t: Array


def flow_map_loss(
    key: Array,
    two_time: TwoTime,
    teacher: Denoise,
    batch: rows.Batch,
    *,
    noise_scale: Positive = rows.NOISE_SCALE,
    quantile: Quantile = rows.QUANTILE,
    guidance: rows.GuidanceRange = rows.GUIDANCE,
    max_evals: Count = 8,
    solver: SolverOrName = picard(),
    tol: Positive | None = None,
    diagonal_share: Share = 0.5,
    full_jump_share: Share = 1 / 32,
    edge_share: Share = 0.0,
    student_start: bool = False,
) -> rows.Loss:
    """`mse(δ_{t,t}, z*)` over the diagonal rows plus `mse(δ_{s,t}, sg T(δ))` over the others.

    z* is `max_evals` calls of the teacher from a cold start, and T the `semigroup_target`. The
    online route passes ELF and 8 calls; the offline route passes ELF* and 1. With `student_start`
    the calls start from `sg δ_{t,t}`, so the student carries the solve from update to update. It
    carries its errors too: watch the samples' entropy in a long run.

    `diagonal_share` of the rows have s = t. Each other row draws a width p and a start q, uniform
    on (0, 1) and (0, 1 - p), and takes `(s, u, t) = Q(q, q + p/2, q + p)`; with probability
    `full_jump_share` it jumps from 0 to 1. With probability `edge_share`, which is 0 in the paper,
    it keeps its width and starts at 0 or ends at 1, as a sampler's first and last jumps do. The
    other options are those of `regression_loss`.
    """
    x1, shares = batch["x1"], (diagonal_share, full_jump_share, edge_share)
    given = two_time, teacher, x1, *draw_jumps(key, batch, noise_scale, quantile, guidance, *shares)
    return evaluate(
        *given, max_evals=max_evals, solver=solver, tol=tol, student_start=student_start
    )


def draw_jumps(
    key: Array,
    batch: rows.Batch,
    noise_scale: float,
    quantile: Quantile,
    guidance: rows.GuidanceRange,
    diagonal_share: float,
    full_jump_share: float,
    edge_share: float,
) -> tuple[Draw, int]:
    """A jump for each row, and how many of the first have s = t."""
    x1 = batch["x1"]
    diagonal = rows.count_rows(diagonal_share, len(x1))
    noising_key, times_key = jax.random.split(key)
    s, u, t = quantile(draw_levels(times_key, len(x1), diagonal, full_jump_share, edge_share))
    start = rows.draw_noising(noising_key, x1, noise_scale, quantile, guidance)._replace(t=s)
    return Draw(start.given(batch), u, t), diagonal


def draw_levels(
    key: Array, count: int, diagonal: int, full_jump_share: float, edge_share: float = 0.0
) -> Array:
    """The quantile levels `[3, count]` of s, u and t. The first `diagonal` rows have no width."""
    width, start, coin = jax.random.uniform(key, (3, count))
    jumps = jnp.arange(count) >= diagonal
    width = jnp.where(coin < full_jump_share, 1.0, width)
    start = jnp.where(jumps & (coin > 1 - edge_share), jnp.round(start), start)
    width = jnp.where(jumps, width, 0.0)
    s, t = start * (1 - width), 1 - (1 - start) * (1 - width)
    t = jnp.where(jumps, t, s)
    return jnp.stack([s, (s + t) / 2, t])


def evaluate(
    two_time: TwoTime,
    teacher: Denoise,
    x1: Array,
    draw: Draw,
    diagonal: int,
    *,
    max_evals: int = 8,
    solver: SolverOrName = picard(),
    tol: float | None = None,
    student_start: bool = False,
) -> rows.Loss:
    """The loss for one draw, whose first `diagonal` rows have s = t."""
    x, s, cond = draw.start.state(x1), draw.start.t, draw.start.cond
    prediction = two_time(x, s, draw.t, cond)
    on, off = rows.split_rows((prediction, x, s, draw.u, draw.t, cond), diagonal)
    metrics = {"diagonal": jnp.zeros(()), "semigroup": jnp.zeros(())}
    if diagonal > 0:
        delta, x, s, _, _, cond = on
        solution = fixed_point(
            lambda z: teacher(x, s, z, cond),
            delta if student_start else jnp.zeros_like(x),
            max_evals=max_evals,
            solver=solver,
            tol=tol,
            known=known_in(cond),
        )
        metrics["diagonal"] = rows.mse(delta, solution.value, cond).mean()
        metrics["teacher_residual"] = solution.residual.mean()
    if diagonal < len(x1):
        delta, x, s, u, t, cond = off
        target = without_gradient(lambda x: semigroup_target(two_time, x, s, u, t, cond=cond), x)
        metrics["semigroup"] = rows.mse(delta, target, cond).mean()
    return metrics["diagonal"] + metrics["semigroup"], metrics
