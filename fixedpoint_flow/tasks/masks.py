"""The prompts that a stage trains with: which positions of each row are known."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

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


def gaps(key: Array, ids: Array) -> Array:
    """Draws up to three unknown spans for each row.

    Args:
      key: a JAX random key.
      ids: the rows, `[B, L]`.

    Returns:
      A boolean mask `[B, L]`, true outside the spans.
    """
    rows, length = ids.shape
    edges = jnp.sort(jax.random.randint(key, (6, rows, 1), 0, length), axis=0)
    places = jnp.arange(length)
    return ((places < edges[::2]) | (places > edges[1::2])).all(axis=0)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Prompter:
    """Adds prompts to training batches.

    Attributes:
      masks: a prompted row gets one of these, each as often as the others.
      share: the share of the rows that get a prompt.
      drop: the share of the prompts whose latents are set to zero, which prompt guidance needs.
      has_marks: whether the rows of a batch are `marked`.
    """

    masks: tuple[Mask, ...]
    share: float
    drop: float
    has_marks: bool = False

    @staticmethod
    def marked(ids: np.ndarray, given: np.ndarray) -> np.ndarray:
        """Packs rows and their own known positions into one array, with -1 - i for a given id i.

        Args:
          ids: the rows, `[..., L]`.
          given: a boolean mask of the same shape.

        Returns:
          The marked rows.
        """
        return np.where(given, ~ids, ids)

    def unmarked(self, rows: Array) -> Array:
        """Returns the ids `[B, L]` of a batch's rows."""
        return jnp.where(rows < 0, ~rows, rows) if self.has_marks else rows

    def _choose(self, key: Array, rows: Array) -> tuple[Array, Array, Array]:
        """Draws a mask for each row, and the numbers that decide whether it is used and dropped."""
        toss_key, *keys = jax.random.split(key, 1 + len(self.masks))
        prompted, kind, kept = jax.random.uniform(toss_key, (3, len(rows)))
        each = jnp.stack([mask(k, rows) for mask, k in zip(self.masks, keys, strict=True)])
        return each[(kind * len(each)).astype(int), jnp.arange(len(rows))], prompted, kept

    def known(self, key: Array, rows: Array) -> Array:
        """Draws only the known positions of a batch, as `draw` does with the same key.

        Args:
          key: a JAX random key.
          rows: the rows `[B, L]` as they were read, with any marks.

        Returns:
          A boolean mask `[B, L]`.
        """
        known, prompted, _ = self._choose(key, rows)
        return known & (prompted < self.share)[:, None]

    def draw(self, key: Array, batch: Mapping[str, Array], rows: Array) -> dict[str, Array]:
        """Draws the prompts of a batch.

        Args:
          key: a JAX random key.
          batch: holds the ids `tokens` `[B, L]`, and any latents `x1` `[B, L, d]`.
          rows: the rows `[B, L]` as they were read, with any marks.

        Returns:
          The batch's further entries `known` `[B, L]` and `prompt`, which holds latents if the
          batch has them, and otherwise ids.
        """
        known, prompted, kept = self._choose(key, rows)
        clean = batch["tokens"]
        if "x1" in batch:
            clean = jnp.where((kept < self.drop)[:, None, None], 0, batch["x1"])
        return pinning.prompt_of(clean, known & (prompted < self.share)[:, None])
