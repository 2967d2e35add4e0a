"""The teacher's loss: predict the data, then correct that prediction."""

import jax.numpy as jnp

from fixedpoint_flow.core.flow import per_row
from fixedpoint_flow.core.solvers import fixed_point
from fixedpoint_flow.core.types import Array, Denoise, Quantile
from fixedpoint_flow.objectives import rows
from fixedpoint_flow.objectives.iterates import Calls, unrolled_loss, with_start
from fixedpoint_flow.support.options import Positive, Share


def self_conditioned_loss(
    key: Array,
    denoise: Denoise,
    batch: rows.Batch,
    *,
    noise_scale: Positive = rows.NOISE_SCALE,
    quantile: Quantile = rows.QUANTILE,
    guidance: rows.GuidanceRange = rows.GUIDANCE,
    self_cond_share: Share = 0.5,
    min_gap: float = 0.05,
    plain: bool = False,
    calls: Calls = 2,
    start_share: Share = 0.0,
) -> rows.Loss:
    """Computes the loss of a self-conditioned denoiser D, with guidance trained in.

    With `x = I_t`, `z1 = sg D(x, t, 0)`, `z2 = sg D(x, t, z1)` and m = 1 on self-conditioned rows,
    the loss is the mean of `mse(D(x, t, m z1), x1 + m (1 - 1/w)(z2 - z1)) / max(1 - t, min_gap)²`.
    Here sg is the stop-gradient and w the guidance weight, which is 1 if `guidance` is None.

    Args:
      key: a JAX random key.
      denoise: the denoiser in training, `denoise(x, t, z, cond)`.
      batch: holds the clean latents `x1`, `[B, L, d]`, and any prompt.
      noise_scale: the standard deviation of the noise at t = 0.
      quantile: the quantile function of the training times.
      guidance: the range of the log-uniform weight in `cond["guidance"]`, or None for no weight.
      self_cond_share: the share of rows with m = 1. At 0 the model has no self-conditioning.
      min_gap: the lower bound on `1 - t`.
      plain: whether to use the paper's Eq. 7, `(mse(D(x, t, 0), x1) + mse(D(x, t, z1), x1)) / 2`.
      calls: with `plain`, the number of successive calls whose errors are averaged.
      start_share: the probability that a row has t = 0.

    Returns:
      The scalar loss, and the metric `mse`; with `plain`, the metrics of `unrolled_loss`.
    """
    x1, quantile = batch["x1"], with_start(quantile, start_share)
    draw = rows.draw_noising(key, x1, noise_scale, quantile, guidance).given(batch)
    if plain:
        return evaluate_plain(denoise, x1, draw, calls)
    conditioned = rows.count_rows(self_cond_share, len(x1))
    return evaluate(denoise, x1, draw, conditioned, min_gap=min_gap)


def evaluate(
    denoise: Denoise, x1: Array, draw: rows.Noising, conditioned: int, *, min_gap: float = 0.05
) -> rows.Loss:
    """Computes `self_conditioned_loss` for given random draws.

    Args:
      denoise: the denoiser in training, `denoise(x, t, z, cond)`.
      x1: the clean latents, `[B, L, d]`.
      draw: the times, noise and conditioning.
      conditioned: the number of leading rows that are self-conditioned.
      min_gap: the lower bound on `1 - t`.

    Returns:
      The scalar loss, and the unweighted error as the metric `mse`.
    """
    x, z, target = draw.state(x1), jnp.zeros_like(x1), x1
    if conditioned:
        (x_m, t_m, z0, cond), _ = rows.split_rows((x, draw.t, z, draw.cond), conditioned)
        weight = (cond or {}).get("guidance")
        iterates = fixed_point(
            lambda estimate: denoise(x_m, t_m, estimate, cond),
            z0,
            max_evals=1 if weight is None else 2,
            record=lambda estimate: estimate,
        ).trace
        z = jnp.concatenate([iterates[1], z[conditioned:]])
        if weight is not None:
            push = per_row(1 - 1 / weight, z0) * (iterates[2] - iterates[1])
            target = jnp.concatenate([x1[:conditioned] + push, x1[conditioned:]])
    error = rows.mse(denoise(x, draw.t, z, draw.cond), target, draw.cond)
    return jnp.mean(error / jnp.maximum(1 - draw.t, min_gap) ** 2), {"mse": error.mean()}


def evaluate_plain(denoise: Denoise, x1: Array, draw: rows.Noising, calls: int = 2) -> rows.Loss:
    """Computes the paper's Eq. 7, `self_conditioned_loss` with `plain`, for given random draws.

    Args:
      denoise: the denoiser in training, `denoise(x, t, z, cond)`.
      x1: the clean latents, `[B, L, d]`.
      draw: the times, noise and conditioning.
      calls: the number of successive calls whose errors are averaged.

    Returns:
      The scalar loss, and the metrics of `unrolled_loss`.
    """
    x = draw.state(x1)

    def call(z: Array) -> tuple[Array, Array]:
        z = denoise(x, draw.t, z, draw.cond)
        return z, rows.mse(z, x1, draw.cond).mean()

    return unrolled_loss(call, jnp.zeros_like(x), calls)
