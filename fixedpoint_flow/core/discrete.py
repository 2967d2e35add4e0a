"""Diffusion on tokens: masking and uniform noise, their reverse steps, and the sampler.

The noise level n runs against flow time: 1 is pure noise. Of the V ids, the last is not the text's.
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
    """The probability a that a token is untouched at level n."""
    return 1 - NOISE_RATE * jnp.asarray(n)


def is_key(noise: Array) -> bool:
    """Whether it is a random key, and not numbers that were drawn already."""
    return bool(jnp.issubdtype(noise.dtype, jax.dtypes.prng_key))


class Transition(NamedTuple):
    """The law of the next tokens. Each stays, or is drawn from the logits, or from all ids alike.

    The three probabilities are `[B, L]`.
    """

    tokens: Array
    logits: Readout
    stay: Array
    predicted: Array
    uniform: Array

    def probs(self) -> Array:
        """The whole law, `[B, L, V]`."""
        p = jax.nn.softmax(self.logits.logits())
        stays = self.stay[..., None] * jax.nn.one_hot(self.tokens, p.shape[-1])
        return stays + self.predicted[..., None] * p + self.uniform[..., None] / p.shape[-1]

    def draw(self, noise: Array) -> Array:
        """The next tokens, from a key; or by a race, from uniform numbers `[B, L, V]`."""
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
    """A way to corrupt tokens, among `size` ids."""

    size: int

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        """What takes the place of corrupted tokens."""
        raise NotImplementedError

    def is_clean(self, y: Array) -> Array:
        """Where y is known to be the clean token, so that no network is asked."""
        raise NotImplementedError

    def scalar(self, n: Array) -> Array:
        """What the network is told of the level."""
        raise NotImplementedError

    def transition(self, logits: Readout, y: Array, n: Time, m: Time) -> Transition:
        """The reverse step from level n to a lower level m."""
        raise NotImplementedError

    def corrupt(self, key: Array, tokens: Array, n: Array) -> Array:
        """The tokens at each row's level."""
        toss_key, noise_key = jax.random.split(key)
        tosses = jax.random.uniform(toss_key, tokens.shape)
        return corrupted(tokens, n, tosses, self.noise(noise_key, tokens.shape))


def corrupted(tokens: Array, n: Array, tosses: Array, noise: Array) -> Array:
    """`Process.corrupt`, given a uniform toss and a replacement for each token."""
    return jnp.where(tosses < 1 - keep(per_position(n, tokens)), noise, tokens)


class Masking(Process):
    """MDLM's: the last id is a mask, which the logits must leave out."""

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
    """Duo's: a corrupted token is any id."""

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.randint(key, shape, 0, self.size)

    def is_clean(self, y: Array) -> Array:
        return jnp.zeros(y.shape, bool)

    def scalar(self, n: Array) -> Array:
        return -jnp.log1p(-NOISE_RATE * n)

    def transition(self, logits: Readout, y: Array, n: Time, m: Time) -> Transition:
        # Written in 1 - a and 1 - b, which float32 holds better near the data than a and b.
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
    """Ancestral sampling on an even grid of levels, then a last pass for the noise that is left.

    That pass fills masks with their likeliest tokens, and is made only if there are any. Under
    uniform noise it is one more step, or with `greedy_tail` the likeliest token everywhere.

    Args:
      key: a JAX random key.
      predict: `predict(key, y, c)`, a `Classify` that may draw a latent.
      process: the noise.
      start: tokens `[B, L]` at level 1.
      num_steps: N.
      greedy_tail: as above.
      fresh: uniform numbers `[N + 1, B, L, V]`, to use in place of draws from `key`.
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
    # Mapped over texts, a loop is still skipped when none needs it, and a `cond` would not be.
    last = jax.lax.while_loop(lambda y: is_unfinished(y).any(), fill, y) if is_masking else fill(y)
    return Sample(last, num_steps + is_unfinished(y))
