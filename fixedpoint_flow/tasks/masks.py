"""The prompts that a stage trains with: which positions of each row are known."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from fixedpoint_flow.core import pinning
from fixedpoint_flow.core.types import Array

Mask = Callable[[Array, Array], Array]
"""`mask(key, ids)` draws a boolean mask `[B, L]` of the known positions of the rows `ids`."""


def prefix(key: Array, ids: Array) -> Array:
    """Draws a known start for each row, of 1 to L - 1 positions.

    Args:
      key: a JAX random key.
      ids: the rows, `[B, L]`.

    Returns:
      A boolean mask `[B, L]`.
    """
    rows, length = ids.shape
    return jnp.arange(length) < jax.random.randint(key, (rows, 1), 1, length)


def gap(key: Array, ids: Array) -> Array:
    """Draws one unknown span for each row, which ends before the row does.

    Args:
      key: a JAX random key.
      ids: the rows, `[B, L]`.

    Returns:
      A boolean mask `[B, L]`, true outside the span.
    """
    rows, length = ids.shape
    first, last = jnp.sort(jax.random.randint(key, (2, rows, 1), 0, length - 1), axis=0)
    return (jnp.arange(length) < first) | (jnp.arange(length) > last)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Prompter:
    """Adds prompts to training batches.

    Attributes:
      masks: a prompted row gets one of these, each as often as the others.
      share: the share of the rows that get a prompt.
      drop: the share of the prompts whose latents are set to zero, which prompt guidance needs.
    """

    masks: tuple[Mask, ...]
    share: float
    drop: float

    def draw(self, key: Array, batch: Mapping[str, Array]) -> dict[str, Array]:
        """Draws the prompts of a batch.

        Args:
          key: a JAX random key.
          batch: holds the ids `tokens` `[B, L]` and their latents `x1` `[B, L, d]`.

        Returns:
          The batch's further entries `known` `[B, L]` and `prompt` `[B, L, d]`.
        """
        ids, (toss_key, *keys) = batch["tokens"], jax.random.split(key, 1 + len(self.masks))
        prompted, kind, kept = jax.random.uniform(toss_key, (3, len(ids)))
        each = jnp.stack([mask(k, ids) for mask, k in zip(self.masks, keys, strict=True)])
        known = each[(kind * len(each)).astype(int), jnp.arange(len(ids))]
        clean = jnp.where((kept < self.drop)[:, None, None], 0, batch["x1"])
        return pinning.prompt_of(clean, known & (prompted < self.share)[:, None])
