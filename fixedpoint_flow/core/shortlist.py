"""A sampled softmax, so that a training step need not compute the logits of the whole vocabulary.

The logit of each token on the shortlist is lowered by the log of its probability of being listed. A
cross-entropy over such lists has the same minimum as the full cross-entropy.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fixedpoint_flow.core.readout import Readout
from fixedpoint_flow.core.types import Array

_REPEAT, _OWN_DRAWS = -1e9, 2**31 - 1


class Columns(NamedTuple):
    """The n vocabulary entries that a sampled softmax runs over.

    Attributes:
      ids: the token id of each column, `[n]`.
      bias: the correction added to each column's logit, `[n]`.
      places: the column of each token that was added to the shortlist, in the shape of those
        tokens.
    """

    ids: Array
    bias: Array
    places: Array

    def of(self, logits: Readout) -> Readout:
        """Restricts logits to these columns, and adds the correction.

        Args:
          logits: logits over the whole vocabulary. They must have no cap.

        Returns:
          Logits over the n columns.
        """
        bias = jnp.broadcast_to(logits.bias, logits.kernel.shape[1:])[self.ids]
        return Readout(logits.features, logits.kernel[:, self.ids], bias + self.bias)


class Shortlist(NamedTuple):
    """A random subset of the vocabulary.

    Attributes:
      ids: the token ids that were drawn, `[size]`.
      chance: each token's probability of being drawn, `[V]`.
      frequency: each token's probability under the prior, `[V]`.
    """

    ids: Array
    chance: Array
    frequency: Array

    def _with(self, tokens: Array, missed: Array) -> Columns:
        """Lists the drawn ids, then `tokens`. A repeated id counts only in its first column."""
        ids = jnp.concatenate([self.ids, tokens.ravel()])
        order = jnp.arange(len(ids))
        first = jnp.full(len(self.chance), len(ids)).at[ids].min(order)
        bias = jnp.where(first[ids] == order, -jnp.log1p(-missed[ids]), _REPEAT)
        return Columns(ids, bias, first[tokens])

    def including(self, tokens: Array) -> Columns:
        """Builds the columns for a cross-entropy against the given tokens.

        Args:
          tokens: the target ids, `[B, L]`. They count as further draws, at their prior frequencies.

        Returns:
          The drawn ids followed by `tokens`, with their corrections.
        """
        return self._with(tokens, (1 - self.chance) * jnp.exp(-tokens.size * self.frequency))

    def beside(self, tokens: Array) -> Columns:
        """Builds the columns for an unbiased estimate of a sum over the vocabulary.

        Args:
          tokens: ids that must be listed, `[B, L]`. They may have been chosen in any way.

        Returns:
          The drawn ids followed by `tokens`, with their corrections.
        """
        return self._with(tokens, (1 - self.chance).at[tokens].set(0))


def draw_shortlist(key: Array, log_prior: Array, size: int) -> Shortlist | None:
    """Draws distinct tokens by priority sampling: all the common ones, and some of the rest.

    Args:
      key: a JAX random key. A separate key is derived from it, so the caller's loss may use it too.
      log_prior: the unnormalised log-frequency of each token, `[V]`.
      size: the number of tokens to draw.

    Returns:
      The shortlist, or None if `size` is 0 or at least V.
    """
    if not 0 < size < len(log_prior):
        return None
    key = jax.random.fold_in(key, _OWN_DRAWS)
    frequency = jax.nn.softmax(jax.lax.stop_gradient(log_prior))
    priority = frequency / (1 - jax.random.uniform(key, frequency.shape))
    highest, ids = jax.lax.top_k(priority, size + 1)
    return Shortlist(ids[:-1], jnp.clip(frequency / highest[-1], 1e-6, 1), frequency)
