"""The decoder's loss: read tokens from latents that are partly noise."""

from typing import NamedTuple

import chex
import jax

from fixedpoint_flow.core.readout import cross_entropy
from fixedpoint_flow.core.types import Array, Cond, Decode
from fixedpoint_flow.objectives import rows


class Draw(NamedTuple):
    """The random draws of `decoder_loss`.

    Attributes:
      signal: the share λ of signal at each position, `[B, L]`.
      noise: the scaled noise, `[B, L, d]`.
      cond: the conditioning that the decoder receives, or None.
    """

    signal: Array
    noise: Array
    cond: Cond


def decoder_loss(
    key: Array,
    decode: Decode,
    batch: rows.Batch,
    *,
    noise_scale: float = 5.0,
    mean: float = 0.8,
    std: float = 0.8,
    guidance: rows.GuidanceRange = rows.GUIDANCE,
) -> rows.Loss:
    """Computes the cross-entropy of `decode(λ x1 + (1 - λ) noise_scale ε)` against the tokens.

    Each position draws its own `λ = sigmoid(N(mean, std²))`, and ε is standard normal.

    Args:
      key: a JAX random key.
      decode: the decoder in training, `decode(x, cond)`, which returns token logits.
      batch: holds the clean latents `x1`, `[B, L, d]`, and their `tokens`, `[B, L]`.
      noise_scale: the standard deviation of the noise.
      mean: the mean of the logit of λ.
      std: the standard deviation of the logit of λ.
      guidance: the range of the log-uniform weight in `cond["guidance"]`, or None for no weight.

    Returns:
      The scalar loss, which is also the metric `decoder`.
    """
    x1 = batch["x1"]
    signal_key, noise_key, cond_key = jax.random.split(key, 3)
    draw = Draw(
        signal=jax.nn.sigmoid(mean + std * jax.random.normal(signal_key, x1.shape[:2])),
        noise=noise_scale * jax.random.normal(noise_key, x1.shape, x1.dtype),
        cond=rows.draw_cond(cond_key, len(x1), guidance),
    )
    return evaluate(decode, batch, draw)


def evaluate(decode: Decode, batch: rows.Batch, draw: Draw) -> rows.Loss:
    """Computes `decoder_loss` for given random draws.

    Args:
      decode: the decoder in training, `decode(x, cond)`, which returns token logits.
      batch: holds the clean latents `x1`, `[B, L, d]`, and their `tokens`, `[B, L]`.
      draw: the signal shares, noise and conditioning.

    Returns:
      The scalar loss, which is also the metric `decoder`.
    """
    chex.assert_equal_shape_prefix([batch["x1"], batch["tokens"], draw.signal], 2)
    signal = draw.signal[..., None]
    logits = decode(signal * batch["x1"] + (1 - signal) * draw.noise, draw.cond)
    loss = cross_entropy(logits, batch["tokens"]).mean()
    return loss, {"decoder": loss}
