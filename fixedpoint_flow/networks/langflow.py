"""LangFlow (arXiv:2604.11748): a diffusion transformer that predicts tokens."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fixedpoint_flow.core.readout import Readout
from fixedpoint_flow.core.types import Array
from fixedpoint_flow.networks import layers
from fixedpoint_flow.networks.dit import Block, modulated_norm
from fixedpoint_flow.networks.layers import Linear
from fixedpoint_flow.support.options import Count

_JUMP_TIME_SCALE = 30.0


def unit_rms(table: Array) -> Array:
    """Each row scaled to length √width."""
    return table * jax.lax.rsqrt(jnp.mean(table**2, axis=-1, keepdims=True))


class LangFlow(nn.Module):
    """Token logits from `y = α E[token] + σ ε` at the noise level `g = log(σ² / α²)`.

    Attributes:
      jumps: a flow-map student. It gains an embedder for the length of its jump, which starts at
        zero, and its table stays the teacher's.
      remat: recompute each block in the backward pass.
      dtype: the precision of the blocks.
    """

    vocab_size: int = 50257
    depth: layers.Depth = 12
    width: Count = 768
    heads: Count = 12
    cond_width: Count = 128
    jumps: bool = False
    remat: bool = False
    dtype: DTypeLike = jnp.float32

    @property
    def latent_dim(self) -> int:
        """The table is as wide as the network."""
        return self.width

    @nn.compact
    def __call__(self, y: Array, z: Array, g: Array, span: Array) -> tuple[Readout, Array]:
        """The logits, and the table E. `span` is `t - s` for a jump, and zero otherwise."""
        chex.assert_shape([y, z], (None, None, self.width))
        chex.assert_shape([g, span], y.shape[:1])
        shape = (self.vocab_size, self.width)
        table = unit_rms(self.param("embedding", nn.initializers.normal(self.width**-0.5), shape))
        level = layers.ScalarEmbedder(self.cond_width, name="level_embedder")(g)
        if self.jumps:
            table = jax.lax.stop_gradient(table)
            embed = layers.ScalarEmbedder(self.cond_width, 0.12, True, name="span_embedder")
            level += embed(_JUMP_TIME_SCALE * span)
        level = nn.silu(level).astype(self.dtype)

        merge = Linear(self.width, False, layers.ZEROS, name="merge")
        h = (y + merge(jnp.concatenate([y, z], axis=-1).astype(self.dtype))).astype(self.dtype)
        blocks = [Block(self.heads, name=f"block_{i}") for i in range(self.depth)]
        h = layers.run_blocks(blocks, h, level, remat=self.remat)
        modulation = Linear(2 * self.width, kernel_init=layers.ZEROS, name="modulation")(level)
        h = modulated_norm("final_norm", h, *jnp.split(modulation[:, None], 2, axis=-1))

        kernel = self.param("unembed_kernel", layers.ZEROS, shape[::-1])
        bias = self.param("unembed_bias", layers.ZEROS, shape[:1])
        # The likelihood of y under each token, (α / σ²) y Eᵀ, joins the head in one product.
        evidence = (jnp.sqrt(nn.sigmoid(-g)) / nn.sigmoid(g))[:, None, None] * y
        features = jnp.concatenate([h, evidence.astype(h.dtype)], axis=-1)
        return Readout(features, jnp.concatenate([kernel, table.T]), bias), table
