"""Gaussian noise on one-hot tokens, seen through its argmax.

The argmax of `μ e_k + ε` is uniform noise on the token k. That gives Duo its curriculum, DCD its
paths, and the one-hot flows their clock.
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
    """`A(μ) = (V E[Φ(ξ + μ)^(V - 1)] - 1) / (V - 1)`, by Gauss-Hermite quadrature in float64."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
    wins = np.exp((size - 1) * special.log_ndtr(np.asarray(mu, float)[..., None] + nodes))
    return np.asarray((size * (wins @ weights) / weights.sum() - 1) / (size - 1))


@functools.cache
def _table(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Even times t, and A at `μ = t / (1 - t)`."""
    t = np.linspace(0, 1, _POINTS)
    inner = keep_probability(t[1:-1] / (1 - t[1:-1]), size)
    return t, np.maximum.accumulate(np.clip(np.concatenate([[0], inner, [1]]), 0, 1))


def clock(t: Array, size: int) -> Array:
    """FLM's τ: the keep probability of the interpolant's argmax at flow time t."""
    return jnp.interp(t, *_table(size))


def time_at(tau: Array, size: int) -> Array:
    """The inverse of `clock`, with 0 at 0 and 1 at 1."""
    t, taus = _table(size)
    return jnp.where((tau > 0) & (tau < 1), jnp.interp(tau, taus, t), tau)


class Level(NamedTuple):
    """For each row: the signal μ, the keep probability a, and its derivative in the noise level."""

    mu: Array
    a: Array
    slope: Array


def level(n: Array, ends: tuple[float, float], size: int, like: int = PAPER_SIZE) -> Level:
    """At noise level n, where `g = -2 ln μ` runs evenly between the `ends`.

    The ends are those for a vocabulary of `like` ids. One of another size gets the same a, and the
    μ that gives it.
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
    """ε for each position, from its own key. Numbers that were drawn already pass through."""
    if not is_key(noise):
        return noise
    drawn = jax.vmap(lambda key: jax.random.normal(key, (size,)))(noise.ravel())
    return drawn.reshape(*noise.shape, size)


class Race(NamedTuple):
    """All of ε that decides an argmax: how far the best other id leads the token, and that id."""

    lead: Array
    rival: Array

    @classmethod
    def draw(cls, key: Array, tokens: Array, size: int) -> "Race":
        """With the law of V normal numbers a position, from three."""
        own_key, best_key, rival_key = jax.random.split(key, 3)
        spread = jnp.maximum(jax.random.exponential(best_key, tokens.shape), 1e-7)
        best = -ndtri(-jnp.expm1(-spread / (size - 1)))
        rival = (tokens + jax.random.randint(rival_key, tokens.shape, 1, size)) % size
        return cls(best - jax.random.normal(own_key, tokens.shape), rival)

    def winner(self, tokens: Array, mu: Array) -> Array:
        """`argmax(μ e_k + ε)`, with a μ for each row."""
        return jnp.where(per_position(mu, tokens) > self.lead, tokens, self.rival)
