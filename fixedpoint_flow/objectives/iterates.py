"""Training a self-conditioned teacher on its own later iterates, and on pure noise."""

import math

import jax.numpy as jnp

from fixedpoint_flow.core.gradients import without_gradient
from fixedpoint_flow.core.types import Array, Cond, Denoise, Quantile
from fixedpoint_flow.objectives import rows


def advanced(denoise: Denoise, x: Array, t: Array, z: Array, cond: Cond, parts: int) -> Array:
    """Iterates equal parts of a batch `parts - 1`, ..., 1 and 0 times.

    Args:
      denoise: the denoiser in training, `denoise(x, t, z, cond)`.
      x: the states, `[B, L, d]`.
      t: their times, `[B]`.
      z: the estimates to start from, `[B, L, d]`.
      cond: the conditioning.
      parts: the number of parts.

    Returns:
      The iterates `[B, L, d]`, through which no gradient flows.
    """

    def iterate(leading: Array) -> Array:
        (x_part, t_part, cond_part), _ = rows.split_rows((x, t, cond), len(leading))
        return denoise(x_part, t_part, leading, cond_part)

    for part in range(parts - 1, 0, -1):
        count = math.ceil(len(z) * part / parts)
        z = z.at[:count].set(without_gradient(iterate, z[:count]))
    return z


def with_start(quantile: Quantile, share: float) -> Quantile:
    """Moves a share of a distribution of times to t = 0, where the state is pure noise.

    Args:
      quantile: the quantile function of the other times, which gives 0 for 0.
      share: the probability of t = 0.

    Returns:
      The quantile function of the mixture.
    """
    if not share:
        return quantile
    return lambda p: quantile(jnp.maximum(p - share, 0) / max(1 - share, 1e-6))
