"""Flow-map distillation: the student matches the teacher's fixed point and its own two jumps.

`flow_map_loss` compares latents by squared error, and `token_flow_map_loss` compares token
probabilities by cross-entropy.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fixedpoint_flow.core.flow import semigroup_target, two_jumps
from fixedpoint_flow.core.gradients import without_gradient
from fixedpoint_flow.core.pinning import known_in, scored
from fixedpoint_flow.core.readout import Readout, mean_row, mixture_cross_entropy
from fixedpoint_flow.core.solvers import SolverOrName, fixed_point, picard
from fixedpoint_flow.core.types import Array, Cond, Denoise, Quantile, TwoTime
from fixedpoint_flow.objectives import rows
from fixedpoint_flow.objectives.regression import Classify, fixed_point_cross_entropy
from fixedpoint_flow.support.options import Count, Positive, Share


class Draw(NamedTuple):
    """The random draws of a flow-map loss: one jump s → t for each row.

    Attributes:
      start: the noising of each row, whose time is the start s of the jump.
      u: the intermediate times, `[B]`.
      t: the end times, `[B]`.
    """

    start: rows.Noising
    u: Array
    t: Array


class _Jumps(NamedTuple):
    """Each row's state x at time s, the middle u and end t of its jump, and its conditioning."""

    x: Array
    s: Array
    u: Array
    t: Array
    cond: Cond

    @classmethod
    def of(cls, draw: Draw, x1: Array) -> "_Jumps":
        return cls(draw.start.state(x1), draw.start.t, draw.u, draw.t, draw.start.cond)


def _sum_of_terms(
    prediction: Array,
    jumps: _Jumps,
    diagonal: int,
    diagonal_term: Callable[[Array, _Jumps], rows.Loss],
    semigroup_term: Callable[[Array, _Jumps], Array],
) -> rows.Loss:
    """Adds `diagonal_term` of the first `diagonal` rows to `semigroup_term` of the other rows."""
    on, off = rows.split_rows((prediction, jumps), diagonal)
    on_loss, metrics = diagonal_term(*on) if diagonal > 0 else (jnp.zeros(()), {})
    off_loss = semigroup_term(*off) if diagonal < len(prediction) else jnp.zeros(())
    return on_loss + off_loss, {"diagonal": on_loss, "semigroup": off_loss, **metrics}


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
    """Computes the loss that distils a self-conditioned teacher into a flow map δ.

    The loss is `mse(δ_{t,t}, z*)` over the diagonal rows, which have s = t, plus
    `mse(δ_{s,t}, sg T(δ))` over the other rows. z* is the result of `max_evals` teacher calls from
    zero, T is the `semigroup_target`, and sg is the stop-gradient. The online route passes ELF and
    8 calls; the offline route passes ELF* and 1.

    Each row off the diagonal draws a width p and a start q, uniform on (0, 1) and (0, 1 - p), and
    takes `(s, u, t) = Q(q, q + p/2, q + p)`, where Q is `quantile`.

    Args:
      key: a JAX random key.
      two_time: the flow map in training, `two_time(x, s, t, cond)`.
      teacher: the self-conditioned denoiser to distil, `teacher(x, t, z, cond)`.
      batch: holds the clean latents `x1`, `[B, L, d]`, and any prompt.
      noise_scale: the standard deviation of the noise at t = 0.
      quantile: the quantile function of the training times.
      guidance: the range of the log-uniform weight in `cond["guidance"]`, or None for no weight.
      max_evals: the largest number of teacher calls.
      solver: the solver of `fixed_point`, or its name.
      tol: the relative residual at which a row's solve ends early, or None for no early end.
      diagonal_share: the share of rows with s = t.
      full_jump_share: the probability that a row off the diagonal jumps from 0 to 1.
      edge_share: the probability that a jump keeps its width but starts at 0 or ends at 1, as a
        sampler's first and last jumps do. The paper uses 0.
      student_start: whether the teacher's calls start from `sg δ_{t,t}` and not from zero. The
        student then carries the solve from update to update, but also its errors: watch the
        samples' entropy in a long run.

    Returns:
      The scalar loss and its metrics: the terms `diagonal` and `semigroup`, and `teacher_residual`
      if any row is on the diagonal.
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
    """Draws the noise, the guidance weight and the times of a jump for each row.

    Args:
      key: a JAX random key.
      batch: holds the clean latents `x1`, `[B, L, d]`, and any prompt.
      noise_scale: the standard deviation of the noise at t = 0.
      quantile: the quantile function of the training times.
      guidance: the range of the log-uniform weight in `cond["guidance"]`, or None for no weight.
      diagonal_share: the share of rows with s = t.
      full_jump_share: the probability that a row off the diagonal jumps from 0 to 1.
      edge_share: the probability that a jump keeps its width but starts at 0 or ends at 1.

    Returns:
      The draws, and the number of leading rows that have s = t.
    """
    x1 = batch["x1"]
    diagonal = rows.count_rows(diagonal_share, len(x1))
    noising_key, times_key = jax.random.split(key)
    s, u, t = quantile(draw_levels(times_key, len(x1), diagonal, full_jump_share, edge_share))
    start = rows.draw_noising(noising_key, x1, noise_scale, quantile, guidance)._replace(t=s)
    return Draw(start.given(batch), u, t), diagonal


def draw_levels(
    key: Array, count: int, diagonal: int, full_jump_share: float, edge_share: float = 0.0
) -> Array:
    """Draws the quantile levels of each row's times s, u and t, as `flow_map_loss` describes.

    Args:
      key: a JAX random key.
      count: the number of rows.
      diagonal: the number of leading rows that have s = t.
      full_jump_share: the probability that a row off the diagonal jumps from 0 to 1.
      edge_share: the probability that a jump keeps its width but starts at 0 or ends at 1.

    Returns:
      The levels in [0, 1], `[3, count]`. A quantile function turns them into times.
    """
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
    """Computes `flow_map_loss` for given random draws.

    Args:
      two_time: the flow map in training, `two_time(x, s, t, cond)`.
      teacher: the self-conditioned denoiser to distil, `teacher(x, t, z, cond)`.
      x1: the clean latents, `[B, L, d]`.
      draw: the jump of each row.
      diagonal: the number of leading rows that have s = t.
      max_evals: the largest number of teacher calls.
      solver: the solver of `fixed_point`, or its name.
      tol: the relative residual at which a row's solve ends early, or None for no early end.
      student_start: whether the teacher's calls start from the student's output and not from zero.

    Returns:
      The scalar loss and the metrics of `flow_map_loss`.
    """
    jumps = _Jumps.of(draw, x1)
    prediction = two_time(jumps.x, jumps.s, jumps.t, jumps.cond)

    def diagonal_term(delta: Array, part: _Jumps) -> rows.Loss:
        x, s, _, _, cond = part
        solution = fixed_point(
            lambda z: teacher(x, s, z, cond),
            delta if student_start else jnp.zeros_like(x),
            max_evals=max_evals,
            solver=solver,
            tol=tol,
            known=known_in(cond),
        )
        loss = rows.mse(delta, solution.value, cond).mean()
        return loss, {"teacher_residual": solution.residual.mean()}

    def semigroup_term(delta: Array, part: _Jumps) -> Array:
        x, s, u, t, cond = part
        target = without_gradient(lambda x: semigroup_target(two_time, x, s, u, t, cond=cond), x)
        return rows.mse(delta, target, cond).mean()

    return _sum_of_terms(prediction, jumps, diagonal, diagonal_term, semigroup_term)


def token_flow_map_loss(
    key: Array,
    classify_jump: Classify,
    teacher: Classify,
    table: Array,
    batch: rows.Batch,
    *,
    noise_scale: float,
    quantile: Quantile,
    guidance: rows.GuidanceRange = None,
    max_evals: int = 8,
    solver: SolverOrName = picard(),
    tol: float | None = None,
    diagonal_share: float = 0.5,
    full_jump_share: float = 1 / 32,
    edge_share: float = 0.0,
    student_start: bool = False,
) -> rows.Loss:
    """Computes `flow_map_loss` by cross-entropy, for networks that return token logits.

    A squared error on the expected embedding hardly sees rare tokens, and lets their frequencies
    drift. This loss compares token probabilities: with the teacher's last call on the diagonal, and
    elsewhere with the mixture of the student's two jumps under the `semigroup_weight`.

    Args:
      key: a JAX random key.
      classify_jump: the flow map in training, `classify_jump(x, s, t, cond)`.
      teacher: the self-conditioned network to distil, `teacher(x, t, z, cond)`.
      table: the embedding table `[V, d]`, with which `mean_row` turns logits into latents.
      batch: holds the clean latents `x1`, `[B, L, d]`, and any prompt.
      noise_scale: the standard deviation of the noise at t = 0.
      quantile: the quantile function of the training times.
      guidance: the range of the log-uniform weight in `cond["guidance"]`, or None for no weight.
      max_evals: the largest number of teacher calls, including the call that gives the target.
      solver: the solver of `fixed_point`, or its name.
      tol: the relative residual at which a row's solve ends early, or None for no early end.
      diagonal_share: the share of rows with s = t.
      full_jump_share: the probability that a row off the diagonal jumps from 0 to 1.
      edge_share: the probability that a jump keeps its width but starts at 0 or ends at 1.
      student_start: whether the teacher's calls start from the student's output and not from zero.

    Returns:
      The scalar loss, and its two terms as the metrics `diagonal` and `semigroup`.
    """
    x1, shares = batch["x1"], (diagonal_share, full_jump_share, edge_share)
    draw, diagonal = draw_jumps(key, batch, noise_scale, quantile, guidance, *shares)
    jumps = _Jumps.of(draw, x1)
    logits = classify_jump(jumps.x, jumps.s, jumps.t, jumps.cond)

    def to_latents(logits: Readout) -> Array:
        return mean_row(logits, table)

    def diagonal_term(features: Array, part: _Jumps) -> rows.Loss:
        x, s, _, _, cond = part
        own = logits._replace(features=features)
        z = to_latents(own) if student_start else jnp.zeros_like(x)
        loss = fixed_point_cross_entropy(
            own, teacher, table, x, s, z, cond, max_evals=max_evals, solver=solver, tol=tol
        )
        return loss, {}

    def semigroup_term(features: Array, part: _Jumps) -> Array:
        x, s, u, t, cond = part
        first, second, weight = two_jumps(
            lambda x, s, t: classify_jump(x, s, t, cond), to_latents, x, s, u, t
        )
        own, targets = logits._replace(features=features), [(weight, first), (1 - weight, second)]
        return scored(mixture_cross_entropy(own, targets), cond).mean()

    return _sum_of_terms(logits.features, jumps, diagonal, diagonal_term, semigroup_term)
