"""Helpers that the losses share: noising a batch, per-row errors, and static splits of a batch."""

from collections.abc import Mapping
from typing import NamedTuple, Self, TypeVar

import chex
import jax

from fixedpoint_flow.core import pinning
from fixedpoint_flow.core.flow import interpolate
from fixedpoint_flow.core.times import logit_normal, stratified
from fixedpoint_flow.core.types import Array, Cond, Quantile

Batch = Mapping[str, Array]
"""A training batch: the clean latents `x1`, `[B, L, d]`, and `tokens`, `[B, L]`, if a loss reads
them. A loss passes any prompt of the batch on in `cond`, and scores only the other positions."""

Loss = tuple[Array, dict[str, Array]]
GuidanceRange = tuple[float, float] | None
Tree = TypeVar("Tree")

NOISE_SCALE = 2.0
QUANTILE = logit_normal()
GUIDANCE = (0.5, 5.0)
_LOWEST_LEVEL = 1e-3


class Noising(NamedTuple):
    """The random draws that turn a batch of clean latents into noisy states.

    Attributes:
      t: the time of each row, `[B]`.
      x0: the noise, `[B, L, d]`.
      cond: the conditioning that the network receives, or None.
    """

    t: Array
    x0: Array
    cond: Cond

    def state(self, x1: Array) -> Array:
        """Computes the interpolant `I_t = (1 - t) x0 + t x1`.

        Args:
          x1: the clean latents, `[B, L, d]`.

        Returns:
          The noisy states, `[B, L, d]`.
        """
        return interpolate(self.x0, x1, self.t)

    def given(self, batch: Batch) -> Self:
        """Adds the prompt of a batch, if it has one, to the conditioning.

        Args:
          batch: the training batch.

        Returns:
          A copy of this draw whose `cond` includes the prompt.
        """
        return self._replace(cond=pinning.with_prompt(self.cond, batch))


def draw_cond(key: Array, rows: int, guidance: GuidanceRange) -> Cond:
    """Draws a log-uniform guidance weight for each row.

    Args:
      key: a JAX random key.
      rows: the number of rows, B.
      guidance: the range of the log-uniform weight in `cond["guidance"]`, or None for no weight.

    Returns:
      `{"guidance": weights}` with weights `[B]`, or None if `guidance` is None.
    """
    if guidance is None:
        return None
    low, high = guidance
    return {"guidance": low * (high / low) ** jax.random.uniform(key, (rows,))}


def draw_noising(
    key: Array, x1: Array, noise_scale: float, quantile: Quantile, guidance: GuidanceRange
) -> Noising:
    """Draws a time, normal noise and a guidance weight for each row.

    Args:
      key: a JAX random key.
      x1: the clean latents, `[B, L, d]`. Only their shape and dtype are read.
      noise_scale: the standard deviation of the noise at t = 0.
      quantile: the quantile function of the training times.
      guidance: the range of the log-uniform weight in `cond["guidance"]`, or None for no weight.

    Returns:
      The draws.
    """
    time_key, noise_key, cond_key = jax.random.split(key, 3)
    return Noising(
        t=quantile(jax.random.uniform(time_key, x1.shape[:1])),
        x0=noise_scale * jax.random.normal(noise_key, x1.shape, x1.dtype),
        cond=draw_cond(cond_key, len(x1), guidance),
    )


def draw_noise_levels(key: Array, rows: int) -> Array:
    """Draws noise levels for discrete diffusion, stratified over the range from 0.001 to 1.

    Args:
      key: a JAX random key.
      rows: the number of rows, B.

    Returns:
      The levels in increasing order, `[B]`.
    """
    return _LOWEST_LEVEL + (1 - _LOWEST_LEVEL) * stratified(key, rows)


def mse(prediction: Array, target: Array, cond: Cond = None) -> Array:
    """Computes the mean squared error of each row.

    Args:
      prediction: the predicted values, `[B, ...]`.
      target: the target values, with the shape of `prediction`.
      cond: the conditioning. The positions of its prompt count as zero error.

    Returns:
      The errors, `[B]`.
    """
    chex.assert_equal_shape([prediction, target])
    errors = pinning.scored((prediction - target) ** 2, cond)
    return errors.mean(axis=tuple(range(1, target.ndim)))


def count_rows(share: float, rows: int) -> int:
    """Rounds a share of a batch to whole rows. A share inside (0, 1) leaves neither part empty.

    Args:
      share: the share, from 0 to 1.
      rows: the number of rows, B.

    Returns:
      The number of rows in the share.

    Raises:
      ValueError: if the share lies outside [0, 1], or would split fewer than 2 rows.
    """
    if not 0 <= share <= 1:
        raise ValueError(f"a share must lie in [0, 1], not {share}")
    if share in (0, 1):
        return int(share * rows)
    if rows < 2:
        raise ValueError(f"a share of {share} needs at least 2 rows, not {rows}")
    return min(max(round(share * rows), 1), rows - 1)


def split_rows(tree: Tree, count: int) -> tuple[Tree, Tree]:
    """Splits every array of a tree along the batch axis.

    Args:
      tree: a tree of arrays `[B, ...]`.
      count: the number of rows in the first part.

    Returns:
      A tree of the first `count` rows, and a tree of the remaining rows.
    """
    return jax.tree.map(lambda a: a[:count], tree), jax.tree.map(lambda a: a[count:], tree)
