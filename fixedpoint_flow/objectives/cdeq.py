"""Fixed-point distillation by consistency along the teacher's iterates (CDEQ)."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp

from fixedpoint_flow.core.flow import per_row, row_sum
from fixedpoint_flow.core.pinning import known_in, pin
from fixedpoint_flow.core.solvers import SolverOrName, anderson, fixed_point
from fixedpoint_flow.core.types import Array, Denoise, Quantile
from fixedpoint_flow.objectives import rows
from fixedpoint_flow.support.options import MOST, Positive, Range, Share

FIRST_PHASE, LAST_PHASE, PHASE_RATE = 0.002, 5.0, 0.3
_UNSNAPPED_TAIL = 3


class Draw(NamedTuple):
    """The random draws of `cdeq_loss`.

    Attributes:
      noising: the times, noise and conditioning.
      iterate: the index j of the teacher's iterate that each row starts from, `[B]`.
      snap: whether each row's iterates are replaced by the fixed point z*, `[B]`.
    """

    noising: rows.Noising
    iterate: Array
    snap: Array


def cdeq_loss(
    key: Array,
    student: Denoise,
    teacher: Denoise,
    batch: rows.Batch,
    *,
    noise_scale: Positive = rows.NOISE_SCALE,
    quantile: Quantile = rows.QUANTILE,
    guidance: rows.GuidanceRange = rows.GUIDANCE,
    max_evals: Annotated[int, Range(2, MOST)] = 20,
    solver: SolverOrName = anderson(),
    cold_share: Share = 0.25,
    snap_share: Share = 0.1,
    local_weight: Share = 0.2,
) -> rows.Loss:
    """Computes the loss that teaches a student to reach the fixed point z* from any iterate zʲ.

    Let `cⱼ = 1 - exp(-0.3 j)`, and let fⱼ be the student's output at the teacher's iterate zʲ. The
    student is told its place in the iteration by `cond["phase"] = 0.002 + 4.998 cⱼ`. With Pⱼ the
    two-point Anderson combination of fⱼ and fⱼ₋₁, and `gⱼ = cⱼ zʲ + (1 - cⱼ) Pⱼ`, the loss is
    `(1 - local_weight) mse(gⱼ, z*) + local_weight · mse(gⱼ, sg gⱼ₋₁)`.

    Args:
      key: a JAX random key.
      student: the denoiser in training, `student(x, t, z, cond)`.
      teacher: the self-conditioned denoiser to distil, `teacher(x, t, z, cond)`.
      batch: holds the clean latents `x1`, `[B, L, d]`, and any prompt.
      noise_scale: the standard deviation of the noise at t = 0.
      quantile: the quantile function of the training times.
      guidance: the range of the log-uniform weight in `cond["guidance"]`, or None for no weight.
      max_evals: the number of teacher calls. The last one gives z*.
      solver: the solver of `fixed_point`, or its name.
      cold_share: the probability that a row has j = 0. Otherwise j is uniform on 2..`max_evals`.
      snap_share: the probability that a row with `1 ≤ j ≤ max_evals - 3` has its iterates replaced
        by z*.
      local_weight: the weight of the consistency between neighbouring iterates.

    Returns:
      The scalar loss and its metrics: the two errors `global` and `local`, and `teacher_residual`.

    Raises:
      ValueError: if `max_evals` is below 2.
    """
    if max_evals < 2:
        raise ValueError(f"CDEQ needs max_evals of at least 2, not {max_evals}")
    x1 = batch["x1"]
    noising_key, cold_key, index_key, snap_key = jax.random.split(key, 4)
    index = jax.random.randint(index_key, x1.shape[:1], 2, max_evals + 1)
    index = jnp.where(jax.random.bernoulli(cold_key, cold_share, index.shape), 0, index)
    may_snap = (index >= 1) & (index <= max_evals - _UNSNAPPED_TAIL)
    draw = Draw(
        rows.draw_noising(noising_key, x1, noise_scale, quantile, guidance).given(batch),
        index,
        may_snap & jax.random.bernoulli(snap_key, snap_share, index.shape),
    )
    return evaluate(
        student, teacher, x1, draw, max_evals=max_evals, solver=solver, local_weight=local_weight
    )


class _Point(NamedTuple):
    z: Array
    output: Array
    skip: Array


def _combine(newer: _Point, older: _Point) -> Array:
    """Computes the estimate gⱼ from the student's outputs at iterates j and j - 1."""
    residual = older.output - older.z
    change = newer.output - newer.z - residual
    weight = per_row(-row_sum(residual * change) / (row_sum(change**2) + 1e-9), change)
    mixed = older.output + weight * (newer.output - older.output)
    return newer.skip * newer.z + (1 - newer.skip) * mixed


def evaluate(
    student: Denoise,
    teacher: Denoise,
    x1: Array,
    draw: Draw,
    *,
    max_evals: int = 20,
    solver: SolverOrName = anderson(),
    local_weight: float = 0.2,
) -> rows.Loss:
    """Computes `cdeq_loss` for given random draws.

    The student runs three times, because gⱼ and gⱼ₋₁ share one call.

    Args:
      student: the denoiser in training, `student(x, t, z, cond)`.
      teacher: the self-conditioned denoiser to distil, `teacher(x, t, z, cond)`.
      x1: the clean latents, `[B, L, d]`.
      draw: the noising and the iterate of each row.
      max_evals: the number of teacher calls. The last one gives z*.
      solver: the solver of `fixed_point`, or its name.
      local_weight: the weight of the consistency between neighbouring iterates.

    Returns:
      The scalar loss and the metrics of `cdeq_loss`.
    """
    x, t, cond = draw.noising.state(x1), draw.noising.t, draw.noising.cond
    solution = fixed_point(
        lambda z: teacher(x, t, z, cond),
        jnp.zeros_like(x),
        max_evals=max_evals,
        solver=solver,
        record=lambda z: pin(z, cond),
        known=known_in(cond),
    )

    def point(back: int) -> _Point:
        j = jnp.maximum(draw.iterate - back, 0)
        z = solution.trace[jnp.where(draw.snap, max_evals, j), jnp.arange(len(x))]
        skip = 1 - jnp.exp(-PHASE_RATE * j)
        phase = FIRST_PHASE + skip * (LAST_PHASE - FIRST_PHASE)
        return _Point(z, student(x, t, z, {**(cond or {}), "phase": phase}), per_row(skip, x))

    newest, middle, oldest = point(0), point(1), point(2)
    # At j = 0 the points coincide. Rounding between separate calls must not be read as a direction.
    cold = per_row(draw.iterate == 0, x)
    estimate = jnp.where(cold, newest.output, _combine(newest, middle))
    earlier = jax.lax.stop_gradient(jnp.where(cold, estimate, _combine(middle, oldest)))
    to_target, to_earlier = (rows.mse(estimate, v, cond).mean() for v in (solution.value, earlier))
    metrics = {
        "global": to_target,
        "local": to_earlier,
        "teacher_residual": solution.residual.mean(),
    }
    return (1 - local_weight) * to_target + local_weight * to_earlier, metrics
