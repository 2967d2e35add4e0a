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
    """The logits `features @ kernel + bias`, with features `[B, L, d]` and a kernel `[d, V]`.

    With a `cap` c, each logit l becomes `c tanh(l / c)`.
    """

    features: Array
    kernel: Array
    bias: Array | float = 0.0
    cap: Array | float | None = None

    def logits(self) -> Array:
        """All the logits, in float32."""
        logits = dot_to_float32(self.features, self.kernel) + self.bias
        return logits if self.cap is None else self.cap * jnp.tanh(logits / self.cap)

    def log_probs(self, features: Array) -> Array:
        """The log softmax of this head's logits for some of the features."""
        return jax.nn.log_softmax(self._replace(features=features).logits())


def in_chunks(function: Callable[..., Tree], width: int, *arrays: Array) -> Tree:
    """A function of single positions, over arrays `[B, L, ...]`, a few positions at a time.

    It makes about `width` numbers for each position, and none is kept for the backward pass.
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
    """`reduce(logits, *extras)` for a function of single positions, by `in_chunks`."""
    if not isinstance(logits, Readout):
        return reduce(logits, *extras)

    def of_features(features: Array, *extras: Array) -> Array:
        return reduce(logits._replace(features=features).logits(), *extras)

    inputs = logits.features, *map(jnp.asarray, extras)
    return jnp.asarray(in_chunks(of_features, logits.kernel.shape[1], *inputs))


def cross_entropy(logits: Readout | Array, tokens: Array) -> Array:
    """The negative log-likelihood of each token, `[B, L]`."""
    chex.assert_rank(tokens, 2)

    def nll(chunk: Array, targets: Array) -> Array:
        # A mask fuses with the softmax. The gradient of an index would be a scatter of its own.
        is_target = targets[..., None] == jnp.arange(chunk.shape[-1])
        peak = checkpoint_name(jax.lax.stop_gradient(chunk).max(axis=-1), _KEPT)
        total = checkpoint_name(jnp.exp(chunk - peak[..., None]).sum(axis=-1), _KEPT)
        return peak + jnp.log(total) - jnp.where(is_target, chunk, 0).sum(axis=-1)

    return reduce_logits(nll, logits, tokens)


def mean_row(logits: Readout, table: Array, temperature: Array | None = None) -> Array:
    """`softmax(logits / temperature) @ table`, `[B, L, d]`, in the precision of the features."""

    def expectation(chunk: Array, *temperature: Array) -> Array:
        shifted = chunk - jax.lax.stop_gradient(chunk.max(axis=-1, keepdims=True))
        weights = jnp.exp(shifted / temperature[0][..., None] if temperature else shifted)
        mixed = dot_to_float32(weights.astype(logits.features.dtype), table)
        return mixed / weights.sum(axis=-1, keepdims=True)

    if temperature is None:
        return reduce_logits(expectation, logits)
    each = jnp.broadcast_to(temperature[:, None], logits.features.shape[:2])
    return reduce_logits(expectation, logits, each)


def penalised_mean_row(logits: Readout, table: Array, penalty: float, counted: Array) -> Array:
    """`mean_row`, with each logit lowered by `penalty` times its token's expected count.

    The count is over the row's other positions that are `counted`, a mask `[B, L]`.
    """

    def one_row(row: tuple[Array, Array]) -> Array:
        features, counted = row
        plain = logits._replace(features=features).logits()
        counts = jax.nn.softmax(plain) * counted[:, None]
        chances = jax.nn.softmax(plain - penalty * (counts.sum(axis=0) - counts))
        return dot_to_float32(chances.astype(features.dtype), table)

    return jnp.asarray(jax.lax.map(one_row, (logits.features, counted)))


def mixture_cross_entropy(logits: Readout, targets: Sequence[tuple[Array, Readout]]) -> Array:
    """`[B, L]`, against a mixture of softmaxes. Each has a weight `[B]`, and no gradient."""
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
    """`KL(softmax(logits) ‖ softmax(target))`, `[B, L]`. The target gets no gradient."""
    target = jax.lax.stop_gradient(target)

    def kl(chunk: Array, features: Array) -> Array:
        own = jax.nn.log_softmax(chunk)
        return (jnp.exp(own) * (own - target.log_probs(features))).sum(axis=-1)

    return reduce_logits(kl, logits, target.features)


def categorical(key: Array, logits: Readout) -> Array:
    """A token from the softmax at each position, `[B, L]`, with the law of a float64 draw.

    Float32 Gumbel noise ends at 16, so it never picks a token that far behind the likeliest, though
    there are thousands of them. This draws one of √V blocks by its total, then a token in it, each
    with noise of a longer tail. That also takes 2√V random numbers in place of V.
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
    """The likeliest token at each position, `[B, L]`."""

    def first_peak(chunk: Array) -> Array:
        # A CPU vectorises two plain reductions, and not the paired one of `jnp.argmax`.
        last = chunk.shape[-1] - 1
        is_peak = chunk == chunk.max(axis=-1, keepdims=True)
        places = jnp.where(is_peak, jnp.arange(last + 1, dtype=jnp.float32), last)
        return places.min(axis=-1).astype(jnp.int32)

    return reduce_logits(first_peak, logits)
