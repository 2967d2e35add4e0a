"""The link between Gaussian noise on one-hot tokens and uniform noise on token ids.

The argmax of `μ e_k + ε`, for a one-hot vector e_k and standard normal ε, is the token k under
uniform noise. Duo's curriculum, DCD's paths and the clock of the one-hot flows all rest on this.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from scipy import special

from fixedpoint_flow.core.discrete import is_key
from fixedpoint_flow.core.flow import per_position
from fixedpoint_flow.core.types import Array

PAPER_SIZE = 50258
_NODES, _POINTS, _LEVEL_STEP = 100, 10_000, 1e-3


def keep_probability(mu: np.ndarray, size: int) -> np.ndarray:
    """Computes the keep probability of the uniform noise that `argmax(μ e_k + ε)` follows.

    It is `A(μ) = (V E[Φ(ξ + μ)^(V - 1)] - 1) / (V - 1)` for a standard normal ξ, by Gauss-Hermite
    quadrature in float64.

    Args:
      mu: the signal strengths μ, of any shape.
      size: the number of token ids, V.

    Returns:
      A(μ), with the shape of `mu`.
    """
    nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
    wins = np.exp((size - 1) * special.log_ndtr(np.asarray(mu, float)[..., None] + nodes))
    return np.asarray((size * (wins @ weights) / weights.sum() - 1) / (size - 1))


@functools.cache
def _table(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns evenly spaced times t, and the `keep_probability` at `μ = t / (1 - t)`."""
    t = np.linspace(0, 1, _POINTS)
    inner = keep_probability(t[1:-1] / (1 - t[1:-1]), size)
    return t, np.maximum.accumulate(np.clip(np.concatenate([[0], inner, [1]]), 0, 1))


def clock(t: Array, size: int) -> Array:
    """Converts flow time to FLM's τ, the keep probability of the interpolant's argmax.

    Args:
      t: flow times, of any shape.
      size: the number of token ids, V.

    Returns:
      τ, with the shape of `t`.
    """
    return jnp.interp(t, *_table(size))


def time_at(tau: Array, size: int) -> Array:
    """Converts FLM's τ back to flow time. This inverts `clock`, and maps 0 to 0 and 1 to 1.

    Args:
      tau: values of τ, of any shape.
      size: the number of token ids, V.

    Returns:
      The flow times, with the shape of `tau`.
    """
    t, taus = _table(size)
    return jnp.where((tau > 0) & (tau < 1), jnp.interp(tau, taus, t), tau)


class Level(NamedTuple):
    """A noise level in both its Gaussian and its discrete form.

    Attributes:
      mu: the signal strength μ, `[B]`.
      a: the keep probability, `[B]`.
      slope: the derivative of a with respect to the noise level, `[B]`.
    """

    mu: Array
    a: Array
    slope: Array


def level(n: Array, ends: tuple[float, float], size: int, like: int = PAPER_SIZE) -> Level:
    """Computes the signal strength and the keep probability at noise level n.

    As n runs from 0 to 1, `g = -2 ln μ` runs linearly between the `ends`. A vocabulary whose size
    differs from `like` gets the same keep probability, and the μ that gives it.

    Args:
      n: the noise levels, `[B]`.
      ends: the values of g at n = 0 and at n = 1.
      size: the number of token ids, V.
      like: the vocabulary size for which `ends` was chosen.

    Returns:
      The `Level` of each row.
    """
    grid = np.linspace(0, 1, _POINTS)
    g = ends[0] + (ends[1] - ends[0]) * grid
    mu = np.exp(-g / 2)
    a, further = (keep_probability(np.exp(-x / 2), like) for x in (g, g + _LEVEL_STEP))
    if like != size:
        t = np.interp(a, *_table(size)[::-1])
        mu = t / (1 - t)
    slope = (further - a) / _LEVEL_STEP * (ends[1] - ends[0])
    return Level(*(jnp.interp(n, grid, values) for values in (mu, a, slope)))


def normal(noise: Array, size: int) -> Array:
    """Draws a standard normal vector ε over the vocabulary for each position.

    Args:
      noise: a random key for each position, `[...]`; or ε itself, which is returned unchanged.
      size: the number of token ids, V.

    Returns:
      ε, `[..., V]`.
    """
    if not is_key(noise):
        return noise
    drawn = jax.vmap(lambda key: jax.random.normal(key, (size,)))(noise.ravel())
    return drawn.reshape(*noise.shape, size)


class Race(NamedTuple):
    """The two values of a noise vector ε that decide `argmax(μ e_k + ε)` for every μ.

    Attributes:
      lead: the largest entry of ε among the other ids, minus the entry of the token k, `[B, L]`.
      rival: the id of that largest entry, `[B, L]`.
    """

    lead: Array
    rival: Array

    @classmethod
    def draw(cls, key: Array, tokens: Array, size: int) -> "Race":
        """Samples a race with the law that V normal numbers give, from three numbers a position.

        Args:
          key: a JAX random key.
          tokens: the clean tokens, `[B, L]`.
          size: the number of token ids, V.

        Returns:
          The race at each position.
        """
        own_key, best_key, rival_key = jax.random.split(key, 3)
        spread = jnp.maximum(jax.random.exponential(best_key, tokens.shape), 1e-7)
        best = -ndtri(-jnp.expm1(-spread / (size - 1)))
        rival = (tokens + jax.random.randint(rival_key, tokens.shape, 1, size)) % size
        return cls(best - jax.random.normal(own_key, tokens.shape), rival)

    def winner(self, tokens: Array, mu: Array) -> Array:
        """Computes `argmax(μ e_k + ε)` at each position.

        Args:
          tokens: the clean tokens, `[B, L]`.
          mu: the signal strength of each row, `[B]`.

        Returns:
          The noisy tokens, `[B, L]`.
        """
        return jnp.where(per_position(mu, tokens) > self.lead, tokens, self.rival)
