"""Token logits in factored form, so that `[B, L, V]` never has to exist at once."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from fixedpoint_flow.core.precision import dot, dot_to_float32
from fixedpoint_flow.core.types import Array

CHUNK_LOGITS = 2**25
_KEPT = "one number a position"


class Readout(NamedTuple):
    """The logits `features @ kernel + bias`, with features `[B, L, d]` and a kernel `[d, V]`."""

    features: Array
    kernel: Array
    bias: Array | float = 0.0

    def logits(self) -> Array:
        """All the logits, in float32."""
        return dot_to_float32(self.features, self.kernel) + self.bias


def reduce_logits(reduce: Callable[..., Array], logits: Readout | Array, *extras: Array) -> Array:
    """`reduce(logits, *extras)` for a function of single positions, a few positions at a time."""
    if not isinstance(logits, Readout):
        return reduce(logits, *extras)
    rows, length, _ = logits.features.shape
    positions = max(1, CHUNK_LOGITS // (rows * logits.kernel.shape[1]))
    if positions >= length:
        return reduce(logits.logits(), *extras)

    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(_KEPT))
    def one_position(inputs: list[Array]) -> Array:
        return reduce(logits._replace(features=inputs[0]).logits(), *inputs[1:])

    by_position = [jnp.swapaxes(a, 0, 1) for a in (logits.features, *extras)]
    return jax.lax.map(one_position, by_position, batch_size=positions).swapaxes(0, 1)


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


def mean_row(logits: Readout, table: Array) -> Array:
    """`softmax(logits) @ table`, `[B, L, d]`."""

    def expectation(chunk: Array) -> Array:
        weights = jnp.exp(chunk - jax.lax.stop_gradient(chunk.max(axis=-1, keepdims=True)))
        return dot(weights, table) / weights.sum(axis=-1, keepdims=True)

    return reduce_logits(expectation, logits)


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


def argmax(logits: Readout | Array) -> Array:
    """The likeliest token at each position, `[B, L]`."""

    def first_peak(chunk: Array) -> Array:
        # A CPU vectorises two plain reductions, and not the paired one of `jnp.argmax`.
        last = chunk.shape[-1] - 1
        is_peak = chunk == chunk.max(axis=-1, keepdims=True)
        places = jnp.where(is_peak, jnp.arange(last + 1, dtype=jnp.float32), last)
        return places.min(axis=-1).astype(jnp.int32)

    return reduce_logits(first_peak, logits)
