"""Token logits in factored form, so that `[B, L, V]` never has to exist at once."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from fixedpoint_flow.core.precision import dot_to_float32
from fixedpoint_flow.core.types import Array, Tree

CHUNK_LOGITS = 2**25
_KEPT = "one number a position"


class Readout(NamedTuple):
    """Token logits `features @ kernel + bias`, held as their factors.

    Attributes:
      features: the network's last hidden states, `[B, L, d]`.
      kernel: the output matrix, `[d, V]`.
      bias: the output bias, a scalar or `[V]`.
      cap: a soft bound c that turns each logit l into `c tanh(l / c)`, or None for no bound.
    """

    features: Array
    kernel: Array
    bias: Array | float = 0.0
    cap: Array | float | None = None

    def logits(self) -> Array:
        """Returns all the logits in float32, `[B, L, V]`."""
        logits = dot_to_float32(self.features, self.kernel) + self.bias
        return logits if self.cap is None else self.cap * jnp.tanh(logits / self.cap)

    def log_probs(self, features: Array) -> Array:
        """Applies this readout's kernel, bias and cap to other features, then the log-softmax.

        Args:
          features: hidden states `[..., d]`, usually a few positions of `self.features`.

        Returns:
          The log-probabilities, `[..., V]`.
        """
        return jax.nn.log_softmax(self._replace(features=features).logits())


def in_chunks(function: Callable[..., Tree], width: int, *arrays: Array) -> Tree:
    """Applies a position-wise function to a few positions at a time, to bound its memory.

    When more than one chunk is needed, the backward pass recomputes the large intermediate arrays
    and does not store them.

    Args:
      function: takes one chunk of each array. It must treat each position on its own, and accept
        chunks with and without the position axis.
      width: about how many numbers `function` creates for each position.
      *arrays: the inputs, each `[B, L, ...]`.

    Returns:
      `function(*arrays)`, a tree of arrays `[B, L, ...]`.
    """
    rows, length = arrays[0].shape[:2]
    positions = max(1, CHUNK_LOGITS // (rows * width))
    if positions >= length:
        return function(*arrays)

    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(_KEPT))
    def one_position(inputs: list[Array]) -> Tree:
        return function(*inputs)

    results = jax.lax.map(one_position, [a.swapaxes(0, 1) for a in arrays], batch_size=positions)
    return jax.tree.map(lambda a: a.swapaxes(0, 1), results)


def reduce_logits(reduce: Callable[..., Array], logits: Readout | Array, *extras: Array) -> Array:
    """Computes `reduce(logits, *extras)`, by `in_chunks` if the logits are a `Readout`.

    Args:
      reduce: a position-wise function of logits `[..., V]` and the matching part of each extra.
      logits: a `Readout`, or an array `[B, L, V]`.
      *extras: further inputs, each `[B, L, ...]`.

    Returns:
      The results, `[B, L, ...]`.
    """
    if not isinstance(logits, Readout):
        return reduce(logits, *extras)

    def of_features(features: Array, *extras: Array) -> Array:
        return reduce(logits._replace(features=features).logits(), *extras)

    inputs = logits.features, *map(jnp.asarray, extras)
    return jnp.asarray(in_chunks(of_features, logits.kernel.shape[1], *inputs))


def cross_entropy(logits: Readout | Array, tokens: Array) -> Array:
    """Computes the negative log-likelihood of each token under the softmax of its logits.

    Args:
      logits: a `Readout`, or an array `[B, L, V]`.
      tokens: the target ids, `[B, L]`.

    Returns:
      The negative log-likelihoods in nats, `[B, L]`.
    """
    chex.assert_rank(tokens, 2)

    def nll(chunk: Array, targets: Array) -> Array:
        # A mask fuses with the softmax. The gradient of an index would be a scatter of its own.
        is_target = targets[..., None] == jnp.arange(chunk.shape[-1])
        peak = checkpoint_name(jax.lax.stop_gradient(chunk).max(axis=-1), _KEPT)
        total = checkpoint_name(jnp.exp(chunk - peak[..., None]).sum(axis=-1), _KEPT)
        return peak + jnp.log(total) - jnp.where(is_target, chunk, 0).sum(axis=-1)

    return reduce_logits(nll, logits, tokens)


def mean_row(logits: Readout, table: Array, temperature: Array | None = None) -> Array:
    """Computes the expected token embedding, `softmax(logits / temperature) @ table`.

    The factors of the product have the precision of the features.

    Args:
      logits: the logits at `[B, L]` positions.
      table: the embedding table, `[V, d]`.
      temperature: the temperature of each row, `[B]`. None means 1.

    Returns:
      The expected embeddings in float32, `[B, L, d]`.
    """

    def expectation(chunk: Array, *temperature: Array) -> Array:
        shifted = chunk - jax.lax.stop_gradient(chunk.max(axis=-1, keepdims=True))
        weights = jnp.exp(shifted / temperature[0][..., None] if temperature else shifted)
        mixed = dot_to_float32(weights.astype(logits.features.dtype), table)
        return mixed / weights.sum(axis=-1, keepdims=True)

    if temperature is None:
        return reduce_logits(expectation, logits)
    each = jnp.broadcast_to(temperature[:, None], logits.features.shape[:2])
    return reduce_logits(expectation, logits, each)


def penalised_mean_row(
    logits: Readout, table: Array, penalty: Array | float, counted: Array
) -> Array:
    """Computes `mean_row` under a frequency penalty.

    Each logit is lowered by `penalty` times the expected count of its token at the other counted
    positions of the same row.

    Args:
      logits: the logits at `[B, L]` positions.
      table: the embedding table, `[V, d]`.
      penalty: the decrease of a logit for each expected occurrence.
      counted: a mask of the positions that enter the counts, `[B, L]`.

    Returns:
      The expected embeddings in float32, `[B, L, d]`.
    """

    def one_row(row: tuple[Array, Array]) -> Array:
        features, counted = row
        plain = logits._replace(features=features).logits()
        counts = jax.nn.softmax(plain) * counted[:, None]
        chances = jax.nn.softmax(plain - penalty * (counts.sum(axis=0) - counts))
        return dot_to_float32(chances.astype(features.dtype), table)

    return jnp.asarray(jax.lax.map(one_row, (logits.features, counted)))


def mixture_cross_entropy(logits: Readout, targets: Sequence[tuple[Array, Readout]]) -> Array:
    """Computes the cross-entropy of the logits against the mixture `Σ wᵢ softmax(targetᵢ)`.

    Args:
      logits: the logits at `[B, L]` positions.
      targets: pairs of weights wᵢ `[B]` and logits. The weights of a row must sum to 1. No gradient
        reaches the targets.

    Returns:
      The cross-entropies, `[B, L]`.
    """
    weights, parts = zip(*jax.lax.stop_gradient(list(targets)), strict=True)
    shares = jnp.stack(weights, axis=-1)[:, None].repeat(logits.features.shape[1], axis=1)

    def nll(chunk: Array, shares: Array, *features: Array) -> Array:
        each = (
            jax.nn.softmax(p._replace(features=f).logits())
            for p, f in zip(parts, features, strict=True)
        )
        target = sum(shares[..., i, None] * p for i, p in enumerate(each))
        return jax.nn.logsumexp(chunk, axis=-1) - (target * chunk).sum(axis=-1)

    return reduce_logits(nll, logits, shares, *(part.features for part in parts))


def divergence(logits: Readout, target: Readout) -> Array:
    """Computes `KL(softmax(logits) ‖ softmax(target))` at each position.

    Args:
      logits: the logits at `[B, L]` positions.
      target: the target logits. No gradient reaches them.

    Returns:
      The divergences, `[B, L]`.
    """
    target = jax.lax.stop_gradient(target)

    def kl(chunk: Array, features: Array) -> Array:
        own = jax.nn.log_softmax(chunk)
        return (jnp.exp(own) * (own - target.log_probs(features))).sum(axis=-1)

    return reduce_logits(kl, logits, target.features)


def categorical(key: Array, logits: Readout) -> Array:
    """Samples a token from the softmax at each position, with the law of a float64 draw.

    Float32 Gumbel noise ends at 16, so it never picks a token that far behind the likeliest, though
    there are thousands of such tokens. This function draws one of √V blocks by its total
    probability, then a token in that block, each with noise of a longer tail. It also needs only
    2√V random numbers in place of V.

    Args:
      key: a JAX random key.
      logits: the logits at `[B, L]` positions.

    Returns:
      The token ids, `[B, L]`.
    """
    count = logits.kernel.shape[1]
    size = math.isqrt(count - 1) + 1

    def draw(chunk: Array, noise: Array) -> Array:
        padding = [(0, 0)] * (chunk.ndim - 1) + [(0, size * size - count)]
        blocks = jnp.pad(chunk, padding, constant_values=-jnp.inf)
        blocks = blocks.reshape(*chunk.shape[:-1], size, size)
        block = jnp.argmax(jax.nn.logsumexp(blocks, axis=-1) + noise[..., 0, :], axis=-1)
        within = jnp.take_along_axis(blocks, block[..., None, None], axis=-2)[..., 0, :]
        return block * size + jnp.argmax(within + noise[..., 1, :], axis=-1)

    shape = (*logits.features.shape[:2], 2, size)
    return reduce_logits(draw, logits, jax.random.gumbel(key, shape, mode="high"))


def argmax(logits: Readout | Array) -> Array:
    """Finds the likeliest token at each position. A tie goes to the lowest id.

    Args:
      logits: a `Readout`, or an array `[B, L, V]`.

    Returns:
      The token ids, `[B, L]`.
    """

    def first_peak(chunk: Array) -> Array:
        # A CPU vectorises two plain reductions, and not the paired one of `jnp.argmax`.
        last = chunk.shape[-1] - 1
        is_peak = chunk == chunk.max(axis=-1, keepdims=True)
        places = jnp.where(is_peak, jnp.arange(last + 1, dtype=jnp.float32), last)
        return places.min(axis=-1).astype(jnp.int32)

    return reduce_logits(first_peak, logits)


def leading_token(latents: Array, table: Array) -> tuple[Array, Array]:
    """Finds the token that dominates a mixture of a table's rows, and about what share it has.

    Args:
      latents: mixtures of the rows, `[B, L, d]`. No gradient reaches them.
      table: a latent for each token `[V, d]`, each with a mean square of 1.

    Returns:
      The ids `[B, L]` of the nearest rows, and each mixture's length along its row as a share from
      0 to 1, `[B, L, 1]`.
    """
    latents, table = jax.lax.stop_gradient(latents), jnp.asarray(table)
    ids = argmax(Readout(latents, table.T))
    return ids, jnp.clip(jnp.mean(latents * table[ids], axis=-1, keepdims=True), 0, 1)
