"""A softmax over a sample of the vocabulary, so that an update need not pay for all of it.

Each token on the list has its logit lowered by the log of its chance of being there. A
cross-entropy over such lists has the same minimum as the whole one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fixedpoint_flow.core.readout import Readout
from fixedpoint_flow.core.types import Array

_REPEAT, _OWN_DRAWS = -1e9, 2**31 - 1


class Columns(NamedTuple):
    """The `ids` that a softmax runs over, a `bias` for each, and each token's place among them."""

    ids: Array
    bias: Array
    places: Array

    def of(self, logits: Readout) -> Readout:
        """These columns of logits that have no cap."""
        bias = jnp.broadcast_to(logits.bias, logits.kernel.shape[1:])[self.ids]
        return Readout(logits.features, logits.kernel[:, self.ids], bias + self.bias)


class Shortlist(NamedTuple):
    """The `ids` that were drawn. Each token of the vocabulary has a `chance` and a `frequency`."""

    ids: Array
    chance: Array
    frequency: Array

    def _with(self, tokens: Array, missed: Array) -> Columns:
        """The drawn ids, then these tokens. One that stands twice counts at its first place."""
        ids = jnp.concatenate([self.ids, tokens.ravel()])
        order = jnp.arange(len(ids))
        first = jnp.full(len(self.chance), len(ids)).at[ids].min(order)
        bias = jnp.where(first[ids] == order, -jnp.log1p(-missed[ids]), _REPEAT)
        return Columns(ids, bias, first[tokens])

    def including(self, tokens: Array) -> Columns:
        """For a cross-entropy. The tokens count as further draws, at their frequencies."""
        return self._with(tokens, (1 - self.chance) * jnp.exp(-tokens.size * self.frequency))

    def beside(self, tokens: Array) -> Columns:
        """For a sum over the vocabulary. It is unbiased, however the tokens were chosen."""
        return self._with(tokens, (1 - self.chance).at[tokens].set(0))


def draw_shortlist(key: Array, log_prior: Array, size: int) -> Shortlist | None:
    """`size` different tokens by priority sampling: all the common ones, and some of the rest.

    None for a size of 0 or of the whole vocabulary. `key` may also serve the loss that asks.
    """
    if not 0 < size < len(log_prior):
        return None
    key = jax.random.fold_in(key, _OWN_DRAWS)
    frequency = jax.nn.softmax(jax.lax.stop_gradient(log_prior))
    priority = frequency / (1 - jax.random.uniform(key, frequency.shape))
    highest, ids = jax.lax.top_k(priority, size + 1)
    return Shortlist(ids[:-1], jnp.clip(frequency / highest[-1], 1e-6, 1), frequency)
