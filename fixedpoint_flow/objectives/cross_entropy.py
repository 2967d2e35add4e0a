"""The loss of LangFlow and of the posterior head: predict the tokens behind a noisy state."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fixedpoint_flow.core import pinning
from fixedpoint_flow.core.readout import Readout, cross_entropy
from fixedpoint_flow.core.types import Array, Cond, Denoise, Quantile
from fixedpoint_flow.objectives import iterates, rows
from fixedpoint_flow.support.options import Positive, Share


def cross_entropy_loss(
    key: Array,
    classify: Callable[[Array, Array, Array, Cond], Readout | Array],
    denoise: Denoise,
    batch: rows.Batch,
    *,
    noise_scale: Positive = 1.0,
    quantile: Quantile = rows.QUANTILE,
    guidance: rows.GuidanceRange = None,
    self_cond_share: Share = 0.5,
    start_share: Share = 0.0,
) -> rows.Loss:
    """Computes the cross-entropy of the logits `classify(I_t, t, z)` against the clean tokens.

    z is `sg denoise(I_t, t, 0)` on the self-conditioned rows, and zero on the others. Gradients
    reach `batch["x1"]`, so that the embedding table can be learned.

    Args:
      key: a JAX random key.
      classify: the network in training, `classify(x, t, z, cond)`, which returns token logits.
      denoise: the same network as a denoiser, which returns an estimate of the clean latents.
      batch: holds the clean latents `x1`, `[B, L, d]`, their `tokens`, `[B, L]`, and any prompt.
      noise_scale: the standard deviation of the noise at t = 0.
      quantile: the quantile function of the training times.
      guidance: the range of the log-uniform weight in `cond["guidance"]`, or None for no weight.
      self_cond_share: the share of rows that are self-conditioned.
      start_share: the probability that a row has t = 0.

    Returns:
      The scalar loss, and an empty dict of metrics.
    """
    quantile = iterates.with_start(quantile, start_share)
    draw = rows.draw_noising(key, batch["x1"], noise_scale, quantile, guidance).given(batch)
    x = draw.state(batch["x1"])
    z = jnp.zeros_like(x)
    if conditioned := rows.count_rows(self_cond_share, len(x)):
        (x_m, t_m, z0, cond), _ = rows.split_rows((x, draw.t, z, draw.cond), conditioned)
        z = jnp.concatenate([jax.lax.stop_gradient(denoise(x_m, t_m, z0, cond)), z[conditioned:]])
    surprise = cross_entropy(classify(x, draw.t, z, draw.cond), batch["tokens"])
    return pinning.scored(surprise, draw.cond).mean(), {}


def unrolled_cross_entropy_loss(
    key: Array,
    classify: Callable[[Array, Array, Array, Cond], Readout],
    to_latents: Callable[[Readout], Array],
    batch: rows.Batch,
    *,
    noise_scale: float,
    quantile: Quantile,
    calls: int,
    start_share: float = 0.0,
) -> rows.Loss:
    """Computes the mean cross-entropy of the first `calls` iterates of a self-conditioned network.

    Args:
      key: a JAX random key.
      classify: the network in training, `classify(x, t, z, cond)`, which returns token logits.
      to_latents: turns a call's logits into the estimate `[B, L, d]` that the next call reads.
      batch: holds the clean latents `x1`, `[B, L, d]`, their `tokens`, `[B, L]`, and any prompt.
      noise_scale: the standard deviation of the noise at t = 0.
      quantile: the quantile function of the training times.
      calls: the number of successive calls, of which the first reads z = 0.
      start_share: the probability that a row has t = 0.

    Returns:
      The scalar loss, and the metrics of `unrolled_loss`.
    """
    quantile = iterates.with_start(quantile, start_share)
    draw = rows.draw_noising(key, batch["x1"], noise_scale, quantile, None).given(batch)
    x = draw.state(batch["x1"])

    def call(z: Array) -> tuple[Array, Array]:
        logits = classify(x, draw.t, z, draw.cond)
        surprise = pinning.scored(cross_entropy(logits, batch["tokens"]), draw.cond)
        return to_latents(logits), surprise.mean()

    return iterates.unrolled_loss(call, jnp.zeros_like(x), calls)
