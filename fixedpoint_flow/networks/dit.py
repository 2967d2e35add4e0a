"""MDLM's diffusion transformer, which all the baselines share. LangFlow reuses its blocks."""

import functools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fixedpoint_flow.core.readout import Readout
from fixedpoint_flow.core.types import Array
from fixedpoint_flow.networks import attention, layers, stacks
from fixedpoint_flow.networks.layers import Linear, ScalarEmbedder
from fixedpoint_flow.support.options import Count, Decay, Whole

_UNIFORM = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
_UNIFORM_ROWS = nn.initializers.variance_scaling(1 / 3, "fan_out", "uniform")
_EMBEDDER_STD = (3 * 256) ** -0.5
_SCORE_CAP, _LOGIT_CAP, _LATENT_WIDTH = 50.0, 30.0, 512


def modulated_norm(name: str, h: Array, shift: Array, scale: Array) -> Array:
    """Computes `LayerNorm(h) (1 + scale) + shift`, inside a compact Flax method.

    Args:
      name: the name of the norm's parameters in the calling module.
      h: the hidden states, `[B, S, width]`.
      shift: the shift of each row, `[B, 1, width]`.
      scale: the scale of each row, `[B, 1, width]`.

    Returns:
      The modulated states, `[B, S, width]`.
    """
    normed = nn.LayerNorm(epsilon=1e-5, use_bias=False, dtype=h.dtype, name=name)(h)
    return normed * (1 + scale) + shift


class Block(nn.Module):
    """A block of attention and an MLP, each shifted, scaled and gated by the noise level.

    Attributes:
      heads: the number of attention heads.
      kernel_init: the initialiser of the attention and MLP kernels.
      dropout: the dropout rate of each branch's output, in a call that has a dropout key.
      causal: whether each position attends only to itself and to earlier positions.
      capped: whether the attention scores have a soft bound.
      unrotated: the number of tokens at the end that the rotary embedding leaves unchanged.
      mixes: whether a `PositionMixer` takes the place of attention.
    """

    heads: int
    kernel_init: nn.initializers.Initializer = layers.XAVIER
    dropout: float = 0.0
    causal: bool = False
    capped: bool = False
    unrotated: int = 0
    mixes: bool = False

    def _attend(self, q: Array, k: Array, v: Array) -> Array:
        positions = np.pad(np.arange(q.shape[1] - self.unrotated), (0, self.unrotated))
        q, k = (layers.rotate(a, positions).astype(v.dtype) for a in (q, k))
        if self.has_variable("cache", "past"):
            dtype: DTypeLike = self.get_variable("cache", "past")[0].dtype
            self.put_variable(
                "cache", "past", tuple(a.swapaxes(1, 2).astype(dtype) for a in (k, v))
            )
        if self.capped:
            return jnp.asarray(attention.capped(q, k, v, _SCORE_CAP))
        return attention.attend(q, k, v, causal=self.causal)

    def _attend_to_cache(self, q: Array, k: Array, v: Array, at: Array) -> Array:
        past: tuple[Array, Array] = self.get_variable("cache", "past")
        keys, values = past
        positions = np.arange(keys.shape[2])
        q, k = (layers.rotate(a, positions, at=at)[:, 0].astype(keys.dtype) for a in (q, k))
        keys = keys.at[:, :, at].set(k)
        values = values.at[:, :, at].set(v[:, 0].astype(values.dtype))
        self.put_variable("cache", "past", (keys, values))
        return attention.to_cache(q, keys, values, jnp.less_equal(positions, at)).astype(v.dtype)

    def _attention(self, normed: Array, at: Array | None) -> Array:
        width = normed.shape[-1]
        qkv = Linear(3 * width, False, self.kernel_init, name="qkv").map(width)
        # For a single token it costs less to split the result than to split the matrix.
        parts = [to(normed) for to in qkv.split(3)] if at is None else jnp.split(qkv(normed), 3, -1)
        q, k, v = (layers.split_heads(part, self.heads) for part in parts)
        return self._attend(q, k, v) if at is None else self._attend_to_cache(q, k, v, at)

    def _mix(self, normed: Array) -> Array:
        values = Linear(normed.shape[-1], False, self.kernel_init, name="values")(normed)
        return layers.PositionMixer(name="mixer")(layers.split_heads(values, self.heads))

    @nn.compact
    def __call__(self, h: Array, level: Array, at: Array | None = None) -> Array:
        """Applies the block.

        Args:
          h: the hidden states, `[B, S, width]`.
          level: the embedding of the noise level, `[B, cond_width]`.
          at: a scalar position, for cached decoding. If it is given, h is the one token at that
            position, and the keys and values of earlier tokens are in the `cache` collection.
            Without it, any such cache is filled with the keys and values of the whole row.

        Returns:
          The new hidden states, with the shape of `h`.
        """
        width, init = h.shape[-1], self.kernel_init
        drop = nn.Dropout(self.dropout, deterministic=not self.has_rng("dropout"))
        modulation = Linear(6 * width, kernel_init=layers.ZEROS, name="modulation")(level)
        shift1, scale1, gate1, shift2, scale2, gate2 = jnp.split(modulation[:, None], 6, axis=-1)
        normed = modulated_norm("norm1", h, shift1, scale1)
        mixed = self._mix(normed) if self.mixes else self._attention(normed, at)
        h += gate1 * drop(Linear(width, False, init, name="attention_out")(mixed))
        normed = modulated_norm("norm2", h, shift2, scale2)
        hidden = nn.gelu(Linear(4 * width, True, init, name="mlp_in")(normed))
        return h + gate2 * drop(Linear(width, True, init, name="mlp_out")(hidden))


class _LatentToken(nn.Module):
    width: int
    last_init: nn.initializers.Initializer

    @nn.compact
    def __call__(self, latent: Array) -> Array:
        angles = latent[:, None] * (1000 * 10000 ** (-np.arange(64, dtype=np.float32) / 63))
        h = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        h = nn.gelu(Linear(_LATENT_WIDTH, True, _UNIFORM, name="hidden")(h), approximate=False)
        return Linear(self.width, True, self.last_init, name="out")(h)[:, None]


class LossScale(nn.Module):
    """DFM's learned ω(s, t), the log of the usual size of a jump's loss. It starts at zero."""

    @nn.compact
    def __call__(self, s: Array, t: Array) -> Array:
        """Computes ω for each row's jump.

        Args:
          s: the start times, `[B]`.
          t: the end times, `[B]`.

        Returns:
          ω, `[B]`.
        """
        angles = jnp.stack([s, t], axis=-1)[..., None] * (np.pi * np.arange(1, 9, dtype=np.float32))
        h = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1).reshape(len(s), -1)
        h = nn.silu(Linear(32, name="hidden")(h))
        return Linear(1, kernel_init=layers.ZEROS, name="out")(h)[:, 0]


class DiT(nn.Module):
    """A diffusion transformer that predicts logits over the text's ids and one more id.

    The extra id is a mask, a start token or unused, depending on the method.

    Attributes:
      vocab_size: the number of the text's token ids, without the extra id.
      depth: the number of blocks.
      width: the width of the hidden states.
      heads: the number of attention heads.
      cond_width: the width of the noise level's embedding.
      dropout: the dropout rate of each branch's output, in a call that has a dropout key.
      mixing: if above 0, the blocks mix this many positions by learned matrices, and do not attend.
        It must be the length of the rows.
      positions: whether each position of a row has a learned vector, which fixes the rows' length.
      tied: whether all the blocks share one set of parameters.
      causal: whether each position attends only to itself and to earlier positions.
      mixture: whether this is Di4C's student, which reads a latent as one more token. With
        `mixing`, that token is added to every position.
      capped: whether attention scores and logits have the one-hot flows' soft bounds.
      jumps: whether this is a flow map, which also reads the end of its jump.
      plain_time: whether the network is conditioned on flow time, as in DFM, and not on FLM's τ.
      weighted: whether the parameters include those of a `LossScale`.
      shortlist: if above 0, a causal network trains its softmax on this many sampled tokens and on
        the tokens of its batch.
      remat: whether the backward pass recomputes each block, to save memory.
      dtype: the dtype in which the blocks compute.
    """

    vocab_size: int = 50257
    depth: layers.Depth = 12
    width: Count = 768
    heads: Count = 12
    cond_width: Count = 128
    dropout: Decay = 0.1
    mixing: Whole = 0
    positions: bool = False
    tied: bool = False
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
        """Computes the token logits at every position.

        Args:
          state: token ids `[B, L]`, or mixtures of rows of the embedding table, `[B, L, width]`.
          c: the noise level or time on which each row is conditioned, `[B]`.
          end: the end of each row's jump, `[B]`, for a network with `jumps`. None means `c`.
          latent: the latent in (0, 1) of each row, `[B]`, for a `mixture`. None means 0.5.
          key: a JAX random key that turns on the blocks' dropout, or None.
          at: a scalar position, for cached decoding. `state` is then the one token at that
            position.

        Returns:
          The logits, `[B, L, vocab_size + 1]`, as a `Readout`.
        """
        shape = (self.vocab_size + 1, self.width)
        table = self.param("embedding", _UNIFORM_ROWS, shape)
        h = jnp.asarray(table)[state] if state.ndim == 2 else state
        if self.positions:  # At the scale of the embedding table.
            h += layers.Positions(name="positions")(*h.shape[1:]) * self.width**-0.5
        level = ScalarEmbedder(self.cond_width, _EMBEDDER_STD, name="level_embedder")(c)
        if self.jumps:
            embed = ScalarEmbedder(self.cond_width, _EMBEDDER_STD, True, name="end_embedder")
            level += embed(c if end is None else end)
        if self.mixture:
            latent = jnp.full(len(h), 0.5) if latent is None else latent
            # Added to every position, a random token would undo some of the teacher's training.
            last_init = layers.ZEROS if self.mixing else _UNIFORM
            token = _LatentToken(self.width, last_init, name="latent")(latent)
            h = h + token if self.mixing else jnp.concatenate([h, token], axis=1)
        if self.weighted and self.is_initializing():
            LossScale(name="loss_scale")(c, c)
        h, level = h.astype(self.dtype), nn.silu(level).astype(self.dtype)

        form = self.heads, _UNIFORM, self.dropout, self.causal, self.capped, int(self.mixture)
        make = functools.partial(Block, *form, self.mixing > 0)
        blocks = stacks.stack(make, self.depth, tied=self.tied)
        if not self.is_mutable_collection("cache") or self.is_initializing():
            h = stacks.run_blocks(blocks, h, level, remat=self.remat, key=key)
        else:
            for block in blocks:
                h = block(h, level, at)
        modulation = Linear(2 * self.width, kernel_init=layers.ZEROS, name="modulation")(level)
        shift, scale = jnp.split(modulation[:, None], 2, axis=-1)
        h = modulated_norm("final_norm", h[:, : state.shape[1]], shift, scale)
        kernel = self.param("unembed_kernel", layers.ZEROS, shape[::-1])
        bias = self.param("unembed_bias", layers.ZEROS, shape[:1])
        return Readout(h, kernel, bias, _LOGIT_CAP if self.capped else None)
