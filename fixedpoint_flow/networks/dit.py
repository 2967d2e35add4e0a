"""The diffusion transformer of MDLM, which all the baselines share. LangFlow has its blocks."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fixedpoint_flow.core.readout import Readout
from fixedpoint_flow.core.types import Array
from fixedpoint_flow.networks import attention, layers
from fixedpoint_flow.networks.layers import Linear, ScalarEmbedder
from fixedpoint_flow.support.options import Count, Decay, Whole

_UNIFORM = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
_UNIFORM_ROWS = nn.initializers.variance_scaling(1 / 3, "fan_out", "uniform")
_EMBEDDER_STD = (3 * 256) ** -0.5
_SCORE_CAP, _LOGIT_CAP, _LATENT_WIDTH = 50.0, 30.0, 512


def modulated_norm(name: str, h: Array, shift: Array, scale: Array) -> Array:
    """A layer norm, within the module that calls this, then shifted and scaled."""
    normed = nn.LayerNorm(epsilon=1e-5, use_bias=False, dtype=h.dtype, name=name)(h)
    return normed * (1 + scale) + shift


class Block(nn.Module):
    """Attention and an MLP, each shifted, scaled and gated by the noise level.

    Attributes:
      unrotated: the count of tokens at the end that have no position.
    """

    heads: int
    kernel_init: nn.initializers.Initializer = layers.XAVIER
    dropout: float = 0.0
    causal: bool = False
    capped: bool = False
    unrotated: int = 0

    def _attend(self, q: Array, k: Array, v: Array) -> Array:
        positions = np.pad(np.arange(q.shape[1] - self.unrotated), (0, self.unrotated))
        q, k = (layers.rotate(a, positions).astype(v.dtype) for a in (q, k))
        if self.capped:
            return jnp.asarray(attention.capped(q, k, v, _SCORE_CAP))
        return attention.attend(q, k, v, causal=self.causal)

    def _attend_to_cache(self, q: Array, k: Array, v: Array, at: Array) -> Array:
        past: tuple[Array, Array] = self.get_variable("cache", "past")
        keys, values = past
        positions = np.arange(keys.shape[1])
        q, k = (layers.rotate(a, positions, at=at).astype(keys.dtype) for a in (q, k))
        keys, values = keys.at[:, at].set(k[:, 0]), values.at[:, at].set(v[:, 0])
        self.put_variable("cache", "past", (keys, values))
        mixed = jax.nn.dot_product_attention(q, keys, values, mask=(positions <= at)[None])
        return mixed.reshape(len(q), 1, -1)

    @nn.compact
    def __call__(self, h: Array, level: Array, at: Array | None = None) -> Array:
        """With `at`, h is the one token at that position, and the earlier ones are in the cache."""
        width, init = h.shape[-1], self.kernel_init
        drop = nn.Dropout(self.dropout, deterministic=not self.has_rng("dropout"))
        modulation = Linear(6 * width, kernel_init=layers.ZEROS, name="modulation")(level)
        shift1, scale1, gate1, shift2, scale2, gate2 = jnp.split(modulation[:, None], 6, axis=-1)
        normed = modulated_norm("norm1", h, shift1, scale1)
        qkv = Linear(3 * width, False, init, name="qkv").map(width).split(3)
        q, k, v = (layers.split_heads(project(normed), self.heads) for project in qkv)
        mixed = self._attend(q, k, v) if at is None else self._attend_to_cache(q, k, v, at)
        h += gate1 * drop(Linear(width, False, init, name="attention_out")(mixed))
        normed = modulated_norm("norm2", h, shift2, scale2)
        hidden = nn.gelu(Linear(4 * width, True, init, name="mlp_in")(normed))
        return h + gate2 * drop(Linear(width, True, init, name="mlp_out")(hidden))


class _LatentToken(nn.Module):
    width: int

    @nn.compact
    def __call__(self, latent: Array) -> Array:
        angles = latent[:, None] * (1000 * 10000 ** (-np.arange(64, dtype=np.float32) / 63))
        h = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        h = nn.gelu(Linear(_LATENT_WIDTH, True, _UNIFORM, name="hidden")(h), approximate=False)
        return Linear(self.width, True, _UNIFORM, name="out")(h)[:, None]


class LossScale(nn.Module):
    """DFM's learned ω(s, t), the log of the usual size of a jump's loss. It starts at zero."""

    @nn.compact
    def __call__(self, s: Array, t: Array) -> Array:
        angles = jnp.stack([s, t], axis=-1)[..., None] * (np.pi * np.arange(1, 9, dtype=np.float32))
        h = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1).reshape(len(s), -1)
        h = nn.silu(Linear(32, name="hidden")(h))
        return Linear(1, kernel_init=layers.ZEROS, name="out")(h)[:, 0]


class DiT(nn.Module):
    """Logits over the text's ids and one more, which is a mask, a start or unused.

    Attributes:
      dropout: of each branch's output, in a call that has a key.
      causal: each position reads only those before it.
      mixture: Di4C's student, which reads a latent as one more token.
      capped: the one-hot flows' soft bounds on attention scores and logits.
      jumps: a flow map, which also reads the end of its jump.
      plain_time: DFM's clock. The network is told flow times, where FLM's is told τ.
      weighted: it holds a `LossScale`.
      shortlist: a causal one trains its softmax on this many sampled tokens and those of its rows.
      remat: recompute each block in the backward pass.
      dtype: the precision of the blocks.
    """

    vocab_size: int = 50257
    depth: layers.Depth = 12
    width: Count = 768
    heads: Count = 12
    cond_width: Count = 128
    dropout: Decay = 0.1
    causal: bool = False
    mixture: bool = False
    capped: bool = False
    jumps: bool = False
    plain_time: bool = False
    weighted: bool = False
    shortlist: Whole = 0
    remat: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self,
        state: Array,
        c: Array,
        end: Array | None = None,
        latent: Array | None = None,
        key: Array | None = None,
        at: Array | None = None,
    ) -> Readout:
        """`state` is ids `[B, L]`, or mixed rows of the table `[B, L, width]`."""
        shape = (self.vocab_size + 1, self.width)
        table = self.param("embedding", _UNIFORM_ROWS, shape)
        h = jnp.asarray(table)[state] if state.ndim == 2 else state
        level = ScalarEmbedder(self.cond_width, _EMBEDDER_STD, name="level_embedder")(c)
        if self.jumps:
            embed = ScalarEmbedder(self.cond_width, _EMBEDDER_STD, True, name="end_embedder")
            level += embed(c if end is None else end)
        if self.mixture:
            latent = jnp.full(len(h), 0.5) if latent is None else latent
            h = jnp.concatenate([h, _LatentToken(self.width, name="latent")(latent)], axis=1)
        if self.weighted and self.is_initializing():
            LossScale(name="loss_scale")(c, c)
        h, level = h.astype(self.dtype), nn.silu(level).astype(self.dtype)

        form = self.heads, _UNIFORM, self.dropout, self.causal, self.capped, int(self.mixture)
        blocks = [Block(*form, name=f"block_{i}") for i in range(self.depth)]
        if at is None:
            h = layers.run_blocks(blocks, h, level, remat=self.remat, key=key)
        else:
            for block in blocks:
                h = block(h, level, at)
        modulation = Linear(2 * self.width, kernel_init=layers.ZEROS, name="modulation")(level)
        shift, scale = jnp.split(modulation[:, None], 2, axis=-1)
        h = modulated_norm("final_norm", h[:, : state.shape[1]], shift, scale)
        kernel = self.param("unembed_kernel", layers.ZEROS, shape[::-1])
        bias = self.param("unembed_bias", layers.ZEROS, shape[:1])
        return Readout(h, kernel, bias, _LOGIT_CAP if self.capped else None)
