"""The loss of LangFlow and of the posterior head: predict the tokens behind a noisy state."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fixedpoint_flow.core import pinning
from fixedpoint_flow.core.readout import Readout, cross_entropy
from fixedpoint_flow.core.types import Array, Cond, Denoise, Quantile
from fixedpoint_flow.objectives import iterates, rows
from fixedpoint_flow.support.options import Count, Positive, Share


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
    max_iterate: Count = 1,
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
      max_iterate: the self-conditioned rows read the model's own first to `max_iterate`-th
        estimate, in equal parts. The paper trains on the first alone.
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
        z0 = iterates.advanced(denoise, x_m, t_m, z0, cond, max_iterate)
        z = jnp.concatenate([jax.lax.stop_gradient(denoise(x_m, t_m, z0, cond)), z[conditioned:]])
    surprise = cross_entropy(classify(x, draw.t, z, draw.cond), batch["tokens"])
    return pinning.scored(surprise, draw.cond).mean(), {}
