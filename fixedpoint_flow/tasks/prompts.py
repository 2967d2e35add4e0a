"""The prompts that a stage trains with: which positions of each row are known."""

import dataclasses
from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp

from fixedpoint_flow.core import pinning
from fixedpoint_flow.core.types import Array
from fixedpoint_flow.objectives.rows import Batch
from fixedpoint_flow.support.options import Decay, OneOf, Share


def _prefix(key: Array, ids: Array) -> Array:
    rows, length = ids.shape
    return jnp.arange(length) < jax.random.randint(key, (rows, 1), 1, length)


def _gap(key: Array, ids: Array) -> Array:
    """All but one span, which ends before the row does."""
    rows, length = ids.shape
    first, last = jnp.sort(jax.random.randint(key, (2, rows, 1), 0, length - 1), axis=0)
    return (jnp.arange(length) < first) | (jnp.arange(length) > last)


def _source(key: Array, ids: Array) -> Array:
    return pinning.source_of(ids)


MASKS: dict[str, Callable[[Array, Array], Array]] = dict(prefix=_prefix, gap=_gap, source=_source)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Prompts:
    """A `share` of the rows gets one of the `masks`. A `drop` share of those is given p = 0."""

    masks: tuple[Annotated[str, OneOf(tuple(MASKS))], ...]
    share: Share = 0.5
    drop: Decay = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "masks", tuple(self.masks))

    def draw(self, key: Array, batch: Batch) -> dict[str, Array]:
        """The prompt's entries for a batch."""
        ids, (toss_key, *keys) = batch["tokens"], jax.random.split(key, 1 + len(self.masks))
        prompted, kind, kept = jax.random.uniform(toss_key, (3, len(ids)))
        each = jnp.stack([MASKS[name](k, ids) for name, k in zip(self.masks, keys, strict=True)])
        known = each[(kind * len(each)).astype(int), jnp.arange(len(ids))]
        clean = jnp.where((kept < self.drop)[:, None, None], 0, batch["x1"])
        return pinning.prompt_of(clean, known & (prompted < self.share)[:, None])
