"""Exact answers for a Markov chain whose states are rows of an embedding table."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from fixedpoint_flow.core.flow import per_row, row_times
from fixedpoint_flow.core.types import Array, Cond, Time
from fixedpoint_flow.data.markov import Chain


class Oracle(struct.PyTreeNode):
    """The Bayes-optimal denoiser of a Markov chain's embedded text.

    The interpolant `I_t` is a hidden Markov model with Gaussian emissions, so its posterior is
    exact.

    Attributes:
      chain: the Markov chain over V states.
      table: the embedding of each state, `[V, d]`.
      noise_scale: the standard deviation of the noise at t = 0.
    """

    chain: Chain
    table: Array
    noise_scale: float

    def posterior(self, x: Array, t: Time) -> Array:
        """Computes `P(token at each position | I_t = x)` by the forward-backward algorithm.

        Args:
          x: the noisy latents, `[B, L, d]`.
          t: the time, a scalar or `[B]`.

        Returns:
          The probabilities, `[B, L, V]`.
        """
        chex.assert_shape(x, (None, None, self.table.shape[1]))
        t = per_row(row_times(t, x), x)
        variance = (jnp.maximum(1 - t, 1e-4) * self.noise_scale) ** 2
        match = jnp.dot(x, self.table.T, precision="highest")
        evidence = (t * match - t**2 * jnp.sum(self.table**2, axis=-1) / 2) / variance
        evidence = jax.nn.log_softmax(evidence).swapaxes(0, 1)

        def messages(first: Array, steps: Array, reverse: bool) -> Array:
            def pass_on(message: Array, seen: Array) -> tuple[Array, Array]:
                belief = jax.nn.softmax(message + seen)
                return jnp.log(jnp.dot(belief, steps, precision="highest")), message

            first = jnp.broadcast_to(first, evidence.shape[1:])
            return jax.lax.scan(pass_on, first, evidence, reverse=reverse)[1]

        transitions = jnp.asarray(self.chain.transitions)
        forward = messages(jnp.log(self.chain.start), transitions, reverse=False)
        backward = messages(jnp.zeros(()), transitions.T, reverse=True)
        return jax.nn.softmax(forward + evidence + backward).swapaxes(0, 1)

    def denoise(self, x: Array, t: Time, z: Array, cond: Cond = None) -> Array:
        """Computes the posterior mean `E[x1 | I_t = x]`, with the signature of a `Denoise`.

        Args:
          x: the noisy latents, `[B, L, d]`.
          t: the time, a scalar or `[B]`.
          z: unused, since the exact mean needs no earlier estimate.
          cond: unused.

        Returns:
          The mean of the clean latents, `[B, L, d]`.
        """
        return jnp.dot(self.posterior(x, t), self.table, precision="highest")

    def nearest(self, x: Array) -> Array:
        """Decodes each latent to the state whose embedding is nearest.

        Args:
          x: the latents, `[..., d]`.

        Returns:
          The states, `[...]`.
        """
        return jnp.argmin(jnp.sum((x[..., None, :] - self.table) ** 2, axis=-1), axis=-1)


def transition_distance(chain: Chain, states: np.ndarray) -> float:
    """Measures how far the neighbouring pairs of sampled states are from those of the chain.

    Args:
      chain: the true Markov chain.
      states: the sampled states, `[B, L]`.

    Returns:
      The total variation distance between the two distributions of pairs, from 0 to 1.
    """
    counts = np.zeros_like(chain.transitions)
    np.add.at(counts, (states[:, :-1], states[:, 1:]), 1)
    return float(np.abs(counts / counts.sum() - chain.start[:, None] * chain.transitions).sum() / 2)
