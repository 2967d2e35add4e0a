"""LangFlow (arXiv:2604.11748): a diffusion transformer that predicts tokens."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fixedpoint_flow.core.readout import Readout
from fixedpoint_flow.core.types import Array
from fixedpoint_flow.networks import layers, stacks
from fixedpoint_flow.networks.dit import Block, modulated_norm
from fixedpoint_flow.networks.layers import Linear
from fixedpoint_flow.support.options import Count

_JUMP_TIME_SCALE = 30.0


def unit_rms(table: Array) -> Array:
    """Scales each row of a table to a root mean square of 1, which is a length of √width.

    Args:
      table: the embedding table, `[V, width]`.

    Returns:
      The scaled table, `[V, width]`.
    """
    return table * jax.lax.rsqrt(jnp.mean(table**2, axis=-1, keepdims=True))


class LangFlow(nn.Module):
    """A network that predicts tokens from `y = α E[token] + σ ε` at the level `g = log(σ² / α²)`.

    Attributes:
      vocab_size: the number of token ids, V.
      depth: the number of blocks.
      width: the width of the hidden states.
      heads: the number of attention heads.
      cond_width: the width of the noise level's embedding.
      jumps: whether this is a flow-map student. A student also embeds the length of its jump, with
        an embedding that starts at zero, and its table stays the teacher's.
      remat: whether the backward pass recomputes each block, to save memory.
      dtype: the dtype in which the blocks compute.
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
        """Returns the width of the latents, which is the width of the network."""
        return self.width

    @nn.compact
    def __call__(self, y: Array, z: Array, g: Array, span: Array) -> tuple[Readout, Array]:
        """Computes the token logits at every position.

        Args:
          y: the noisy embeddings, `[B, L, width]`.
          z: the earlier estimate for self-conditioning, `[B, L, width]`.
          g: the noise levels, `[B]`.
          span: the length `t - s` of each row's jump, `[B]`, or zeros where there is no jump.

        Returns:
          The logits `[B, L, V]` as a `Readout`, and the normalised table E, `[V, width]`.
        """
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
        h = stacks.run_blocks(blocks, h, level, remat=self.remat)
        modulation = Linear(2 * self.width, kernel_init=layers.ZEROS, name="modulation")(level)
        h = modulated_norm("final_norm", h, *jnp.split(modulation[:, None], 2, axis=-1))

        kernel = self.param("unembed_kernel", layers.ZEROS, shape[::-1])
        bias = self.param("unembed_bias", layers.ZEROS, shape[:1])
        # The likelihood of y under each token, (α / σ²) y Eᵀ, joins the head in one product.
        evidence = (jnp.sqrt(nn.sigmoid(-g)) / nn.sigmoid(g))[:, None, None] * y
        features = jnp.concatenate([h, evidence.astype(h.dtype)], axis=-1)
        return Readout(features, jnp.concatenate([kernel, table.T]), bias), table
