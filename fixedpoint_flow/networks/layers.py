"""Layers that the networks share."""

from collections.abc import Sequence
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.core.types import Array

XAVIER = nn.initializers.xavier_uniform()
ZEROS = nn.initializers.zeros


class Linear(nn.Module):
    """An affine map of the last axis, computed in the precision of its input."""

    features: int
    use_bias: bool = True
    kernel_init: Any = XAVIER

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        y = x @ kernel.astype(x.dtype)
        if self.use_bias:
            y += self.param("bias", ZEROS, (self.features,)).astype(x.dtype)
        return y


class ScalarEmbedder(nn.Module):
    """Embeds `[B]` scalars: 128 cosines and 128 sines, then linear, SiLU, linear."""

    features: int
    std: float = 0.02
    starts_at_zero: bool = False

    @nn.compact
    def __call__(self, value: Array) -> Array:
        chex.assert_rank(value, 1)
        angles = value[:, None] * 10000 ** (-np.arange(128, dtype=np.float32) / 128)
        init = nn.initializers.normal(self.std)
        h = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
        h = nn.silu(Linear(self.features, kernel_init=init, name="hidden")(h))
        last_init = ZEROS if self.starts_at_zero else init
        return Linear(self.features, kernel_init=last_init, name="out")(h)


def run_blocks(blocks: Sequence[nn.Module], h: Array, *extras: Array, remat: bool) -> Array:
    """`h` through blocks of one shape. With `remat` the backward pass recomputes each in turn.

    That takes a loop: given a chain of calls, a CPU recomputes them all first and saves nothing.
    """
    if not remat or blocks[0].is_initializing():
        for block in blocks:
            h = block(h, *extras)
        return h
    unbound = blocks[0].clone()

    def through(h: Array, variables: Any) -> tuple[Any, None]:
        return unbound.apply(variables, h, *extras), None

    stacked = jax.tree.map(lambda *a: jnp.stack(a), *(block.variables for block in blocks))
    return jax.lax.scan(jax.checkpoint(through, prevent_cse=False), h, stacked)[0]


def rotate(x: Array, positions: np.ndarray, *, interleaved: bool) -> Array:
    """Rotary position embedding of `[B, S, heads, n]`.

    Channel pairs are (2i, 2i + 1) if `interleaved`, and (i, i + n/2) otherwise.
    """
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 10000.0 ** (-np.arange(half) / half)
    cos, sin = (jnp.asarray(f(angles), x.dtype) for f in (np.cos, np.sin))
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    # Queries and keys meet only in a dot product, so the pairs need not be interleaved again.
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def split_heads(qkv: Array, heads: int) -> list[Array]:
    """Queries, keys and values, each `[B, S, heads, n]`, from their joint projection."""
    return [part.reshape(*part.shape[:2], heads, -1) for part in jnp.split(qkv, 3, axis=-1)]
