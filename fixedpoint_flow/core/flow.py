"""Identities of the linear flow from noise (t = 0) to data (t = 1)."""

from collections.abc import Callable
from typing import TypeVar

import chex
import jax.numpy as jnp

from fixedpoint_flow.core.types import Array, Cond, Time, TwoTime

Output = TypeVar("Output")


def per_row(t: Time, x: Array) -> Array:
    """A scalar or `[B]` value, shaped to broadcast against `x`."""
    chex.assert_rank(jnp.asarray(t), {0, 1})
    return jnp.reshape(t, jnp.shape(t) + (1,) * (jnp.ndim(x) - jnp.ndim(t)))


def row_times(t: Time, x: Array) -> Array:
    """A scalar or `[B]` time as `[B]`, the form in which networks receive it."""
    return jnp.broadcast_to(jnp.asarray(t, float), x.shape[:1])


def per_position(t: Time, tokens: Array) -> Array:
    """A scalar or `[B]` value as `[B, L]`, to go beside the positions of `tokens`."""
    return jnp.broadcast_to(row_times(t, tokens)[:, None], tokens.shape[:2])


def row_sum(x: Array) -> Array:
    """The sum over everything but the batch axis."""
    return jnp.sum(x, axis=tuple(range(1, x.ndim)))


def _ratio(numerator: Time, denominator: Time, otherwise: float) -> Array:
    """A quotient whose value and gradient stay finite where the denominator is zero."""
    defined = denominator != 0
    return jnp.where(defined, numerator / jnp.where(defined, denominator, 1.0), otherwise)


def interpolate(x0: Array, x1: Array, t: Time) -> Array:
    """The interpolant `I_t = (1 - t) x0 + t x1`.

    >>> interpolate(jnp.zeros(2), jnp.full(2, 4.0), 0.25).tolist()
    [1.0, 1.0]
    """
    chex.assert_equal_shape([x0, x1])
    t = per_row(t, x1)
    return (1 - t) * x0 + t * x1


def velocity(x1_hat: Array, x: Array, t: Time, *, min_gap: float = 0.0) -> Array:
    """The flow's velocity `(x1_hat - x) / max(1 - t, min_gap)`, from an estimate of the data."""
    chex.assert_equal_shape([x1_hat, x])
    return (x1_hat - x) / jnp.maximum(1 - per_row(t, x), min_gap)


def jump(delta: Array, x: Array, s: Time, t: Time) -> Array:
    """The flow map `X_{s,t}(x) = ((1 - t) x + (t - s) delta) / (1 - s)`; x itself at s = 1."""
    chex.assert_equal_shape([delta, x])
    s, t = per_row(s, x), per_row(t, x)
    share = _ratio(t - s, 1 - s, 0.0)
    return (1 - share) * x + share * delta


def semigroup_weight(s: Time, u: Time, t: Time) -> Array:
    """The weight `(1 - t)(u - s) / ((1 - u)(t - s))` of the first of two jumps s → u → t.

    It is 1 where the ratio is 0/0: there the first jump is the whole jump.

    >>> round(float(semigroup_weight(0.0, 0.5, 0.75)), 4)
    0.3333
    """
    return _ratio((1 - t) * (u - s), (1 - u) * (t - s), 1.0)


def two_jumps(
    network: Callable[[Array, Array, Array], Output],
    to_delta: Callable[[Output], Array],
    x: Array,
    s: Array,
    u: Array,
    t: Array,
) -> tuple[Output, Output, Array]:
    """Runs a flow map from s to u and on to t, and returns the parts of the semigroup target."""
    first = network(x, s, u)
    second = network(jump(to_delta(first), x, s, u), u, t)
    return first, second, semigroup_weight(s, u, t)


def semigroup_target(
    two_time: TwoTime, x: Array, s: Time, u: Time, t: Time, *, cond: Cond = None
) -> Array:
    """What `two_time(x, s, t)` must be for one jump to equal the two jumps s → u → t.

    That is `γ δ_{s,u}(x) + (1 - γ) δ_{u,t}(X_{s,u}(x))`, with γ the `semigroup_weight`.
    """
    s, u, t = (row_times(time, x) for time in (s, u, t))
    first, second, weight = two_jumps(
        lambda x, s, t: two_time(x, s, t, cond), lambda delta: delta, x, s, u, t
    )
    weight = per_row(weight, x)
    return weight * first + (1 - weight) * second
