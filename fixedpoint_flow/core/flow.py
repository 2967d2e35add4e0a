"""Identities of the linear flow from noise (t = 0) to data (t = 1)."""

from collections.abc import Callable
from typing import TypeVar

import chex
import jax.numpy as jnp

from fixedpoint_flow.core.types import Array, Cond, Time, TwoTime

Output = TypeVar("Output")


def per_row(t: Time, x: Array) -> Array:
    """Reshapes a scalar or per-row value so that it broadcasts against a batch.

    Args:
      t: a scalar, or one value for each row, `[B]`.
      x: the batch, `[B, ...]`.

    Returns:
      `t` with trailing axes of size 1, up to the rank of `x`.
    """
    chex.assert_rank(jnp.asarray(t), {0, 1})
    return jnp.reshape(t, jnp.shape(t) + (1,) * (jnp.ndim(x) - jnp.ndim(t)))


def row_times(t: Time, x: Array) -> Array:
    """Broadcasts a time to one float for each row, the form in which networks receive times.

    Args:
      t: the time, a scalar or `[B]`.
      x: the batch, `[B, ...]`.

    Returns:
      The times, `[B]`.
    """
    return jnp.broadcast_to(jnp.asarray(t, float), x.shape[:1])


def per_position(t: Time, tokens: Array) -> Array:
    """Broadcasts a scalar or per-row value to every position of a batch.

    Args:
      t: a scalar, or one value for each row, `[B]`.
      tokens: any array `[B, L, ...]`. Only its shape is read.

    Returns:
      The values as floats, `[B, L]`.
    """
    return jnp.broadcast_to(row_times(t, tokens)[:, None], tokens.shape[:2])


def row_sum(x: Array) -> Array:
    """Sums an array over every axis except the batch axis.

    Args:
      x: the batch, `[B, ...]`.

    Returns:
      The sum of each row, `[B]`.
    """
    return jnp.sum(x, axis=tuple(range(1, x.ndim)))


def _ratio(numerator: Time, denominator: Time, otherwise: float) -> Array:
    """Divides, or returns `otherwise` with a finite gradient where the denominator is zero."""
    defined = denominator != 0
    return jnp.where(defined, numerator / jnp.where(defined, denominator, 1.0), otherwise)


def interpolate(x0: Array, x1: Array, t: Time) -> Array:
    """Computes the linear interpolant `I_t = (1 - t) x0 + t x1` between noise and data.

    Args:
      x0: the noise, `[B, ...]`.
      x1: the data, with the shape of `x0`.
      t: the time, a scalar or `[B]`.

    Returns:
      The state at time t, with the shape of `x1`.

    >>> interpolate(jnp.zeros(2), jnp.full(2, 4.0), 0.25).tolist()
    [1.0, 1.0]
    """
    chex.assert_equal_shape([x0, x1])
    t = per_row(t, x1)
    return (1 - t) * x0 + t * x1


def velocity(x1_hat: Array, x: Array, t: Time, *, min_gap: float = 0.0) -> Array:
    """Computes the flow's velocity `(x1_hat - x) / max(1 - t, min_gap)` from a data estimate.

    Args:
      x1_hat: the estimate of the data, `[B, ...]`.
      x: the state at time t, with the shape of `x1_hat`.
      t: the time, a scalar or `[B]`.
      min_gap: the lower bound on `1 - t`, which keeps the velocity finite near t = 1.

    Returns:
      The velocity, with the shape of `x`.
    """
    chex.assert_equal_shape([x1_hat, x])
    return (x1_hat - x) / jnp.maximum(1 - per_row(t, x), min_gap)


def jump(delta: Array, x: Array, s: Time, t: Time) -> Array:
    """Applies the flow map `X_{s,t}(x) = ((1 - t) x + (t - s) delta) / (1 - s)`.

    Args:
      delta: the output of the two-time denoiser for this jump, with the shape of `x`.
      x: the state at time s, `[B, ...]`.
      s: the start time, a scalar or `[B]`.
      t: the end time, a scalar or `[B]`.

    Returns:
      The state at time t, with the shape of `x`. A row with s = 1 is returned unchanged.
    """
    chex.assert_equal_shape([delta, x])
    s, t = per_row(s, x), per_row(t, x)
    share = _ratio(t - s, 1 - s, 0.0)
    return (1 - share) * x + share * delta


def semigroup_weight(s: Time, u: Time, t: Time) -> Array:
    """Computes the weight of the first of two jumps s → u → t in the semigroup target.

    The weight is `γ = (1 - t)(u - s) / ((1 - u)(t - s))`. It is 1 where that ratio is 0/0, because
    the first jump is then the whole jump.

    Args:
      s: the start time, a scalar or `[B]`.
      u: the intermediate time, a scalar or `[B]`.
      t: the end time, a scalar or `[B]`.

    Returns:
      γ, a scalar or `[B]`.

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
    """Runs a flow map from s to u and on to t, and returns the parts of the semigroup target.

    The target is `γ first + (1 - γ) second`. The caller mixes the parts, because logits are mixed
    as probabilities, a few positions at a time.

    Args:
      network: `network(x, s, t)`, whose output is δ itself or the token logits behind δ.
      to_delta: turns an output of `network` into δ, with the shape of `x`.
      x: the state at time s, `[B, ...]`.
      s: the start times, `[B]`.
      u: the intermediate times, `[B]`.
      t: the end times, `[B]`.

    Returns:
      The output for the first jump, the output for the second, and the `semigroup_weight` γ, `[B]`.
    """
    first = network(x, s, u)
    second = network(jump(to_delta(first), x, s, u), u, t)
    return first, second, semigroup_weight(s, u, t)


def semigroup_target(
    two_time: TwoTime, x: Array, s: Time, u: Time, t: Time, *, cond: Cond = None
) -> Array:
    """Computes what `two_time(x, s, t)` must be for one jump to equal the two jumps s → u → t.

    The target is `γ δ_{s,u}(x) + (1 - γ) δ_{u,t}(X_{s,u}(x))`, where δ is `two_time`, X is `jump`
    and γ is the `semigroup_weight`.

    Args:
      two_time: the two-time denoiser `two_time(x, s, t, cond)`. It is called twice.
      x: the state at time s, `[B, ...]`.
      s: the start time, a scalar or `[B]`.
      u: the intermediate time, a scalar or `[B]`.
      t: the end time, a scalar or `[B]`.
      cond: the conditioning, passed unchanged to `two_time`.

    Returns:
      The target, with the shape of `x`. Its gradient is not stopped.
    """
    s, u, t = (row_times(time, x) for time in (s, u, t))
    first, second, weight = two_jumps(
        lambda x, s, t: two_time(x, s, t, cond), lambda delta: delta, x, s, u, t
    )
    weight = per_row(weight, x)
    return weight * first + (1 - weight) * second
