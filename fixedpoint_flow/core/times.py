"""Distributions of flow time, as quantile functions, and the grids made from them."""

import jax
import jax.numpy as jnp
from jax.scipy.special import logit, ndtr, ndtri

from fixedpoint_flow.core.types import Array, Quantile

GUMBEL_CUTOFF = 1e-5


def logit_normal(mean: float = -1.5, std: float = 0.8) -> Quantile:
    """Builds the quantile function of logit-normal times, `Q(p) = sigmoid(mean + std Φ⁻¹(p))`.

    Args:
      mean: the mean of the logit of the time.
      std: the standard deviation of the logit of the time.

    Returns:
      Q, which maps probabilities to times entry by entry, with Q(0) = 0 and Q(1) = 1.

    >>> round(float(logit_normal()(0.5)), 3)
    0.182
    """
    return lambda p: jax.nn.sigmoid(mean + std * ndtri(jnp.asarray(p, float)))


def logit_normal_level(t: Array, mean: float, std: float) -> Array:
    """Computes the distribution function of logit-normal times, the inverse of `logit_normal`.

    Args:
      t: flow times, of any shape.
      mean: the mean of the logit of the time.
      std: the standard deviation of the logit of the time.

    Returns:
      The probability of a time below t, with the shape of `t`.
    """
    return ndtr((logit(t) - mean) / std)


def gumbel(loc: float, scale: float) -> Quantile:
    """Builds the quantile function of LangFlow's times.

    Their noise level `g = 2 log((1 - t) / t)` follows a Gumbel distribution, clipped to
    `gumbel_levels`.

    Args:
      loc: the location of the Gumbel distribution.
      scale: the scale of the Gumbel distribution.

    Returns:
      Q, which maps probabilities to times entry by entry, with Q(0) = 0 and Q(1) = 1.
    """

    def quantile(p: Array) -> Array:
        level = loc - scale * jnp.log(-jnp.log1p(-p))
        level = jnp.clip(level, *gumbel_levels(loc, scale))
        return jnp.where((p > 0) & (p < 1), jax.nn.sigmoid(-level / 2), p)

    return quantile


def gumbel_levels(loc: float, scale: float) -> tuple[Array, Array]:
    """Computes the range of noise levels that `gumbel` gives for probabilities inside (0, 1).

    Args:
      loc: the location of the Gumbel distribution.
      scale: the scale of the Gumbel distribution.

    Returns:
      The lowest and the highest noise level g, both scalars.
    """
    tail = -jnp.log(GUMBEL_CUTOFF)
    return loc - scale * jnp.log(tail), loc + scale * tail


def stratified(key: Array, rows: int) -> Array:
    """Draws one uniform number from each of `rows` equal parts of (0, 1).

    Args:
      key: a JAX random key.
      rows: the number of parts.

    Returns:
      The numbers in increasing order, `[rows]`.
    """
    return (jnp.arange(rows) + jax.random.uniform(key, (rows,))) / rows


def time_grid(
    num_steps: int, quantile: Quantile | None = None, *, key: Array | None = None
) -> Array:
    """Builds the increasing times from 0 to 1 that a sampler steps through.

    Args:
      num_steps: the number of intervals, N.
      quantile: the quantile function Q of the times. None means uniform times.
      key: a JAX random key, with which the N - 1 inner times are sorted random draws. Without a key
        the grid is `Q(i / N)`.

    Returns:
      The times, `[N + 1]`.

    Raises:
      ValueError: if `num_steps` is below 1.

    >>> time_grid(4).tolist()
    [0.0, 0.25, 0.5, 0.75, 1.0]
    """
    if num_steps < 1:
        raise ValueError(f"num_steps must be at least 1, not {num_steps}")
    if key is None:
        inner = jnp.arange(1, num_steps) / num_steps
    else:
        inner = jnp.sort(jax.random.uniform(key, (num_steps - 1,)))
    if quantile is not None:
        inner = quantile(inner)
    return jnp.concatenate([jnp.zeros(1), inner, jnp.ones(1)])
