"""Diffusion on tokens: masking and uniform noise, their reverse steps, and the sampler.

The noise level n runs against flow time: 1 is pure noise. There are V token ids, of which the last
never occurs in text.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fixedpoint_flow.core.flow import per_position, row_times
from fixedpoint_flow.core.readout import Readout, argmax, categorical, cross_entropy
from fixedpoint_flow.core.sampling import Sample
from fixedpoint_flow.core.types import Array, Time

NOISE_RATE, LAST_LEVEL = 0.999, 1e-5

Classify = Callable[[Array, Array], Readout]
"""`classify(y, c)`: the logits of the clean tokens behind y, at the process's `scalar` c."""


def keep(n: Time) -> Array:
    """Computes the probability `a = 1 - 0.999 n` that a token is not corrupted.

    Args:
      n: the noise level, a scalar or `[B]`.

    Returns:
      The probability, with the shape of `n`.
    """
    return 1 - NOISE_RATE * jnp.asarray(n)


def is_key(noise: Array) -> bool:
    """Tells random keys from random numbers that were drawn already.

    Args:
      noise: an array of JAX random keys, or of numbers.

    Returns:
      True if `noise` holds keys.
    """
    return bool(jnp.issubdtype(noise.dtype, jax.dtypes.prng_key))


class Transition(NamedTuple):
    """The distribution of the next tokens in one reverse step, as a mixture of three cases.

    Attributes:
      tokens: the current tokens, `[B, L]`.
      logits: the network's logits for the clean tokens.
      stay: the probability that a token stays as it is, `[B, L]`.
      predicted: the probability that it is drawn from `logits`, `[B, L]`.
      uniform: the probability that it is drawn uniformly from all ids, `[B, L]`.
    """

    tokens: Array
    logits: Readout
    stay: Array
    predicted: Array
    uniform: Array

    def probs(self) -> Array:
        """Returns the probability of every next token at every position, `[B, L, V]`."""
        p = jax.nn.softmax(self.logits.logits())
        stays = self.stay[..., None] * jax.nn.one_hot(self.tokens, p.shape[-1])
        return stays + self.predicted[..., None] * p + self.uniform[..., None] / p.shape[-1]

    def draw(self, noise: Array) -> Array:
        """Samples the next tokens.

        Args:
          noise: a JAX random key, or uniform numbers `[B, L, V]`. Given numbers u, the sample is
            `argmax(probs / -log u)`.

        Returns:
          The next tokens, `[B, L]`.
        """
        if not is_key(noise):
            return jnp.argmax(self.probs() / -jnp.log(noise), axis=-1)
        toss_key, token_key, id_key = jax.random.split(noise, 3)
        toss = jax.random.uniform(toss_key, self.tokens.shape)
        any_id = jax.random.randint(id_key, toss.shape, 0, self.logits.kernel.shape[1])
        kept = jnp.where(
            toss < self.uniform + self.stay, self.tokens, categorical(token_key, self.logits)
        )
        return jnp.where(toss < self.uniform, any_id, kept)


@dataclasses.dataclass(frozen=True)
class Process:
    """The base class of the forward processes that corrupt tokens.

    Attributes:
      size: the number of token ids, V.
    """

    size: int

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        """Samples pure noise: the ids that replace corrupted tokens.

        Args:
          key: a JAX random key.
          shape: the shape of the result.

        Returns:
          Token ids of that shape.
        """
        raise NotImplementedError

    def is_clean(self, y: Array) -> Array:
        """Finds the positions whose token is known to be clean, so that it needs no prediction.

        Args:
          y: the noisy tokens, `[B, L]`.

        Returns:
          A boolean mask, `[B, L]`.
        """
        raise NotImplementedError

    def scalar(self, n: Array) -> Array:
        """Converts noise levels to the scalar on which the network is conditioned.

        Args:
          n: the noise levels, `[B]`.

        Returns:
          The conditioning scalars, `[B]`.
        """
        raise NotImplementedError

    def transition(self, logits: Readout, y: Array, n: Time, m: Time) -> Transition:
        """Builds the reverse step from noise level n to a lower level m.

        Args:
          logits: the network's logits for the clean tokens.
          y: the noisy tokens, `[B, L]`.
          n: the level of `y`, a scalar or `[B]`.
          m: the level after the step, a scalar or `[B]`.

        Returns:
          The distribution of the tokens at level m.
        """
        raise NotImplementedError

    def corrupt(self, key: Array, tokens: Array, n: Array) -> Array:
        """Replaces each token by noise with probability `1 - keep(n)`.

        Args:
          key: a JAX random key.
          tokens: the clean tokens, `[B, L]`.
          n: the noise levels, `[B]`.

        Returns:
          The noisy tokens, `[B, L]`.
        """
        toss_key, noise_key = jax.random.split(key)
        tosses = jax.random.uniform(toss_key, tokens.shape)
        return corrupted(tokens, n, tosses, self.noise(noise_key, tokens.shape))


def corrupted(tokens: Array, n: Array, tosses: Array, noise: Array) -> Array:
    """Corrupts tokens as `Process.corrupt` does, from random numbers that were drawn already.

    Args:
      tokens: the clean tokens, `[B, L]`.
      n: the noise levels, `[B]`.
      tosses: a uniform number for each token, `[B, L]`.
      noise: the replacement for each token, `[B, L]`.

    Returns:
      The noisy tokens, `[B, L]`.
    """
    return jnp.where(tosses < 1 - keep(per_position(n, tokens)), noise, tokens)


class Masking(Process):
    """MDLM's process: a corrupted token becomes the last id, which the logits must exclude."""

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jnp.full(shape, self.size - 1, jnp.int32)

    def is_clean(self, y: Array) -> Array:
        return y != self.size - 1

    def scalar(self, n: Array) -> Array:
        return jnp.zeros_like(n)

    def transition(self, logits: Readout, y: Array, n: Time, m: Time) -> Transition:
        stay = jnp.where(self.is_clean(y), 1.0, per_position(m, y) / per_position(n, y))
        return Transition(y, logits, stay, 1 - stay, jnp.zeros_like(stay))


class Uniform(Process):
    """Duo's process: a corrupted token is drawn uniformly from all ids."""

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.randint(key, shape, 0, self.size)

    def is_clean(self, y: Array) -> Array:
        return jnp.zeros(y.shape, bool)

    def scalar(self, n: Array) -> Array:
        return -jnp.log1p(-NOISE_RATE * n)

    def transition(self, logits: Readout, y: Array, n: Time, m: Time) -> Transition:
        # a and b are the keep probabilities at n and m. Near the data, float32 holds 1 - a and
        # 1 - b more precisely, so the weights are written in those.
        lost, still_lost = (NOISE_RATE * per_position(level, y) for level in (n, m))
        a, b, gain = 1 - lost, 1 - still_lost, lost - still_lost
        own = self.size * a * jnp.exp(-cross_entropy(logits, y))
        weights = own + a * still_lost / b, gain, gain * still_lost / b
        return Transition(y, logits, *(weight / (own + lost) for weight in weights))


def sample_discrete(
    key: Array,
    predict: Callable[[Array, Array, Array], Readout],
    process: Process,
    start: Array,
    num_steps: int,
    *,
    greedy_tail: bool = False,
    fresh: Array | None = None,
) -> Sample:
    """Samples tokens by ancestral sampling on an even grid of noise levels.

    A last pass after the N steps removes the noise that is left. Under masking it fills each mask
    with its likeliest token, and runs only if a mask remains. Under uniform noise it is one more
    ancestral step.

    Args:
      key: a JAX random key.
      predict: `predict(key, y, c)`, a `Classify` that may use its key to draw a latent.
      process: the forward process that the network was trained to reverse.
      start: the tokens at level 1, `[B, L]`.
      num_steps: the number of steps before the last pass, N.
      greedy_tail: whether the last pass under uniform noise takes the likeliest token everywhere.
      fresh: uniform numbers `[N + 1, B, L, V]`, to use in place of draws from `key`.

    Returns:
      A `Sample` with the tokens `[B, L]` and the number of network calls for each row.
    """
    levels = jnp.append(jnp.linspace(1, LAST_LEVEL, num_steps + 1), 0)

    def law(i: Array | int, y: Array) -> Transition:
        own = jax.random.fold_in(key, 2 * i)
        logits = predict(own, y, process.scalar(row_times(levels[i], y)))
        return process.transition(logits, y, levels[i], levels[i + 1])

    def step(i: Array | int, y: Array) -> Array:
        return law(i, y).draw(jax.random.fold_in(key, 2 * i + 1) if fresh is None else fresh[i])

    def fill(y: Array) -> Array:
        return jnp.where(process.is_clean(y), y, argmax(law(num_steps, y).logits))

    def is_unfinished(y: Array) -> Array:
        return ~process.is_clean(y).all(axis=1)

    is_masking = isinstance(process, Masking)
    if not (is_masking or greedy_tail):
        y = jax.lax.fori_loop(0, num_steps + 1, step, start)
        return Sample(y, jnp.full(len(y), num_steps + 1))
    y = jax.lax.fori_loop(0, num_steps, step, start)
    # Under `vmap`, a while loop is skipped when no text needs it, but a `cond` would always run.
    last = jax.lax.while_loop(lambda y: is_unfinished(y).any(), fill, y) if is_masking else fill(y)
    return Sample(last, num_steps + is_unfinished(y))
