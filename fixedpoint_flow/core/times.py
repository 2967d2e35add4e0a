"""Distributions of flow time, as quantile functions, and the grids made from them."""

import jax
import jax.numpy as jnp
from jax.scipy.special import logit, ndtr, ndtri

from fixedpoint_flow.core.types import Array, Quantile

GUMBEL_CUTOFF = 1e-5


def logit_normal(mean: float = -1.5, std: float = 0.8) -> Quantile:
    """The quantile function `Q(p) = sigmoid(mean + std Φ⁻¹(p))`, with Q(0) = 0 and Q(1) = 1.

    >>> round(float(logit_normal()(0.5)), 3)
    0.182
    """
    return lambda p: jax.nn.sigmoid(mean + std * ndtri(jnp.asarray(p, float)))


def logit_normal_level(t: Array, mean: float, std: float) -> Array:
    """The inverse of `logit_normal`: the share of its times that lie below t."""
    return ndtr((logit(t) - mean) / std)


def gumbel(loc: float, scale: float) -> Quantile:
    """LangFlow's times, whose noise level `g = 2 log((1 - t) / t)` is Gumbel-distributed."""

    def quantile(p: Array) -> Array:
        level = loc - scale * jnp.log(-jnp.log1p(-p))
        level = jnp.clip(level, *gumbel_levels(loc, scale))
        return jnp.where((p > 0) & (p < 1), jax.nn.sigmoid(-level / 2), p)

    return quantile


def gumbel_levels(loc: float, scale: float) -> tuple[Array, Array]:
    """The lowest and the highest noise level that `gumbel` gives inside (0, 1)."""
    tail = -jnp.log(GUMBEL_CUTOFF)
    return loc - scale * jnp.log(tail), loc + scale * tail


def stratified(key: Array, rows: int) -> Array:
    """One uniform number from each of `rows` equal parts of (0, 1), in order."""
    return (jnp.arange(rows) + jax.random.uniform(key, (rows,))) / rows


def time_grid(
    num_steps: int, quantile: Quantile | None = None, *, key: Array | None = None
) -> Array:
    """`num_steps + 1` increasing times from 0 to 1.

    Args:
      num_steps: the number of intervals, N.
      quantile: the distribution of the times; uniform if None.
      key: without one the grid is `Q(i / N)`; with one its N - 1 inner times are sorted draws.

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
