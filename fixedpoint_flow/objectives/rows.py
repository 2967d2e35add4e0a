"""What the losses share: noisy rows, their errors, and static splits of a batch."""

from collections.abc import Mapping
from typing import NamedTuple, Self, TypeVar

import chex
import jax

from fixedpoint_flow.core import pinning
from fixedpoint_flow.core.flow import interpolate
from fixedpoint_flow.core.times import logit_normal, stratified
from fixedpoint_flow.core.types import Array, Cond, Quantile

Batch = Mapping[str, Array]
"""`x1`, the clean latents `[B, L, d]`; `tokens` `[B, L]` for the losses that read them; and any
prompt, which a loss passes on in `cond`. It then scores only the positions that are not known."""

Loss = tuple[Array, dict[str, Array]]
GuidanceRange = tuple[float, float] | None
Tree = TypeVar("Tree")

NOISE_SCALE = 2.0
QUANTILE = logit_normal()
GUIDANCE = (0.5, 5.0)
_LOWEST_LEVEL = 1e-3


class Noising(NamedTuple):
    """For each row a time, the noise x0, and the conditioning that the network gets."""

    t: Array
    x0: Array
    cond: Cond

    def state(self, x1: Array) -> Array:
        """The interpolant `I_t`."""
        return interpolate(self.x0, x1, self.t)

    def given(self, batch: Batch) -> Self:
        """With the batch's prompt in `cond`."""
        return self._replace(cond=pinning.with_prompt(self.cond, batch))


def draw_cond(key: Array, rows: int, guidance: GuidanceRange) -> Cond:
    """A log-uniform guidance weight for each row, or None where there is no range."""
    if guidance is None:
        return None
    low, high = guidance
    return {"guidance": low * (high / low) ** jax.random.uniform(key, (rows,))}


def draw_noising(
    key: Array, x1: Array, noise_scale: float, quantile: Quantile, guidance: GuidanceRange
) -> Noising:
    """Draws a time from `quantile`, normal noise and a guidance weight for each row of `x1`."""
    time_key, noise_key, cond_key = jax.random.split(key, 3)
    return Noising(
        t=quantile(jax.random.uniform(time_key, x1.shape[:1])),
        x0=noise_scale * jax.random.normal(noise_key, x1.shape, x1.dtype),
        cond=draw_cond(cond_key, len(x1), guidance),
    )


def draw_noise_levels(key: Array, rows: int) -> Array:
    """The levels of discrete diffusion, from 0.001 to 1, spread evenly over the rows."""
    return _LOWEST_LEVEL + (1 - _LOWEST_LEVEL) * stratified(key, rows)


def mse(prediction: Array, target: Array, cond: Cond = None) -> Array:
    """The mean squared error of each row, `[B]`, with none at any prompt of `cond`."""
    chex.assert_equal_shape([prediction, target])
    errors = pinning.scored((prediction - target) ** 2, cond)
    return errors.mean(axis=tuple(range(1, target.ndim)))


def count_rows(share: float, rows: int) -> int:
    """`share` of `rows`, rounded so that a share inside (0, 1) leaves neither part empty."""
    if not 0 <= share <= 1:
        raise ValueError(f"a share must lie in [0, 1], not {share}")
    if share in (0, 1):
        return int(share * rows)
    if rows < 2:
        raise ValueError(f"a share of {share} needs at least 2 rows, not {rows}")
    return min(max(round(share * rows), 1), rows - 1)


def split_rows(tree: Tree, count: int) -> tuple[Tree, Tree]:
    """The first `count` rows of every array in `tree`, and the rest."""
    return jax.tree.map(lambda a: a[:count], tree), jax.tree.map(lambda a: a[count:], tree)
