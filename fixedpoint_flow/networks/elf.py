"""ELF: a bidirectional transformer that is conditioned on its times by prefix tokens."""

import functools
from collections.abc import Callable
from typing import Annotated

import chex
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.nn.initializers import Initializer, normal
from jax.typing import DTypeLike

from fixedpoint_flow.core.precision import dot
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.networks import layers, stacks
from fixedpoint_flow.networks.attention import attend
from fixedpoint_flow.networks.layers import Gain, Linear
from fixedpoint_flow.support.options import Count, NonNegative, Positive, Range, Whole

SIZES = {
    "XXS": {"depth": 1, "width": 32, "heads": 2},
    "XS": {"depth": 3, "width": 96, "heads": 3},
    "S": {"depth": 6, "width": 384, "heads": 6},
    "B": {"depth": 12, "width": 768, "heads": 12},
    "M": {"depth": 24, "width": 1056, "heads": 16},
    "L": {"depth": 32, "width": 1280, "heads": 16},
}


class Block(nn.Module):
    """A transformer block: attention or learned mixing of the positions, and then SwiGLU."""

    heads: int
    mlp_width: int
    prefix: int
    mixes: bool = False

    def _attend(self, normed: Array, rows: int, length: int) -> Array:
        """Attention with normalised, rotated queries and keys."""
        positions, width = np.maximum(np.arange(length) - self.prefix, 0), normed.shape[-1]

        def heads(project: layers.Affine) -> Array:
            return project(normed).reshape(rows, length, self.heads, -1)

        def rotated(project: layers.Affine, name: str) -> Array:
            x = heads(project.outputs(lambda a: layers.in_halves(a, self.heads)))
            gain = layers.in_halves(Gain(name=name)(x.shape[-1]), 1)
            return (layers.rotate(x, positions, gain) * layers.inverse_rms(x)).astype(normed.dtype)

        qkv = Linear(3 * width, name="qkv").map(width).after(Gain(name="norm1")(width))
        to_q, to_k, to_v = qkv.split(3)
        return attend(rotated(to_q, "q_norm"), rotated(to_k, "k_norm"), heads(to_v))

    def _mix(self, normed: Array, rows: int, length: int) -> Array:
        width = normed.shape[-1]
        to_values = Linear(width, name="values").map(width).after(Gain(name="norm1")(width))
        values = to_values(normed).reshape(rows, length, self.heads, -1)
        return layers.PositionMixer(name="mixer")(values)

    @nn.compact
    def __call__(self, h: Array) -> Array:
        rows, length, width = h.shape
        # Flattened to a matrix, the residual stream keeps the memory layout of the matrix products.
        h = h.reshape(-1, width)
        mixed = (self._mix if self.mixes else self._attend)(layers.rms_norm(h), rows, length)
        h += Linear(width, name="attention_out")(mixed.reshape(h.shape))

        mlp_in = Linear(2 * self.mlp_width, name="mlp_in").map(width)
        gate, value = layers.of_normed(mlp_in.after(Gain(name="norm2")(width)).split(2), h)
        h += Linear(width, name="mlp_out")(nn.silu(gate) * value)
        return h.reshape(rows, length, width)


class Inlet(nn.Module):
    """Three linear maps from `[x; z]` to the width. The first two are folded into one."""

    bottleneck: int
    width: int

    @nn.compact
    def __call__(self, x: Array, z: Array | None) -> Array:
        dim = x.shape[-1]
        merge = self.param("merge_kernel", layers.XAVIER, (2 * dim, dim))
        bias = self.param("merge_bias", layers.ZEROS, (dim,))
        narrow = self.param("narrow_kernel", layers.XAVIER, (dim, self.bottleneck))
        h = layers.Affine(dot(merge[:dim], narrow), dot(bias, narrow))(x)
        if z is not None:
            h += layers.Affine(dot(merge[dim:], narrow), None)(z.astype(x.dtype))
        return Linear(self.width, name="widen")(h)


class Neighbours(nn.Module):
    """A linear map to the width from `[x; z]` at the `window` positions on either side."""

    window: int
    width: int

    @nn.compact
    def __call__(self, x: Array, z: Array | None) -> Array:
        both = jnp.concatenate([x, jnp.zeros_like(x) if z is None else z.astype(x.dtype)], axis=-1)
        padded = jnp.pad(both, [(0, 0), (self.window, self.window), (0, 0)])
        starts = (start for start in range(2 * self.window + 1) if start != self.window)
        shifted = jnp.concatenate([padded[:, i : i + x.shape[1]] for i in starts], axis=-1)
        return Linear(self.width, False, name="mix")(shifted)


class ELF(nn.Module):
    """The denoiser, two-time denoiser and decoder, on one trunk. The defaults are ELF-B.

    Attributes:
      mlp_width: SwiGLU's width; 0 means `floor(8 width / 3)`.
      phase_tokens: above 0 only in ELF* and in the students made from it.
      time_scale: multiplies times before their sinusoids.
      embed_std: the standard deviation of the embedders' initial parameters.
      broadcast: whether the prefix tokens' mean is added to every position, and not attended to. A
        network with few heads then need not spend any on reading its times and guidance.
      window: each position also directly reads this many neighbours on each side, so that a short
        run need not first learn to attend to them.
      mixing: if above 0, the blocks mix this many positions by learned matrices, and do not attend.
        It must be the length of the rows.
      positions: whether each position of a row has a learned vector, which fixes the rows' length.
      tied: whether all the blocks share one set of parameters.
      reads_evidence: whether the head "posterior" gives the trunk the mean latent that each noisy
        state and the tokens' frequencies suggest, and not the state.
      reads_tokens: whether each position also reads the head's learned embeddings of the tokens
        that lead in its two inputs. A narrow table of latents cannot say what a word means.
      decoder: the name of its output head, one of those in `heads/`.
      prior_weight: the weight of the tokens' log frequencies in the logits of the head "nearest".
      shortlist: the head "posterior" trains its softmax on this many sampled tokens and those of
        its rows. 0 is the whole vocabulary, which sampling always reads.
      remat: whether the backward pass recomputes each block, to save memory.
      dtype: the precision of the computation. Parameters and outputs are float32.
    """

    latent_dim: int = 1280
    vocab_size: int = 50257
    depth: layers.Depth = 12
    width: Count = 768
    heads: Count = 12
    mlp_width: Whole = 0
    bottleneck: Count = 128
    time_tokens: Annotated[int, Range(2)] = 4
    guidance_tokens: Count = 4
    mode_tokens: Whole = 4
    phase_tokens: Whole = 0
    time_scale: Positive = 1.0
    embed_std: Positive = 0.02
    broadcast: bool = False
    window: Annotated[int, Range(0, 16)] = 0
    mixing: Whole = 0
    positions: bool = False
    tied: bool = False
    reads_evidence: bool = False
    reads_tokens: bool = False
    decoder: str = "head"
    prior_weight: NonNegative = 0.0
    shortlist: Whole = 0
    remat: bool = False
    dtype: DTypeLike = jnp.float32

    def _prefix(self, s: Array, t: Array, guidance: Array, phase: Array, decoding: bool) -> Array:
        def tokens(name: str, count: int, init: Initializer = normal(0.02)) -> Array:
            return self.param(f"{name}_tokens", init, (1, count, self.width))

        embed_time = layers.ScalarEmbedder(self.width, self.embed_std, name="time_embedder")
        carries_t = (np.arange(self.time_tokens) < self.time_tokens // 2)[:, None]
        end, start = (embed_time(self.time_scale * time)[:, None] for time in (t, s))
        parts = [tokens("time", self.time_tokens) + jnp.where(carries_t, end, start)]
        embed = layers.ScalarEmbedder(self.width, self.embed_std, name="guidance_embedder")
        parts.append(tokens("guidance", self.guidance_tokens) + embed(guidance)[:, None])
        if self.phase_tokens:
            embed = layers.ScalarEmbedder(self.width, self.embed_std, True, name="phase_embedder")
            parts.append(tokens("phase", self.phase_tokens, layers.ZEROS) + embed(phase)[:, None])
        if self.mode_tokens:
            parts.append(jnp.repeat(tokens("mode", self.mode_tokens) * decoding, len(t), axis=0))
        prefix = jnp.concatenate(parts, axis=1)
        if not self.broadcast:
            return prefix
        # The mean cannot tell s from t. This term can, and is zero for a one-time model.
        span = Linear(self.width, False, layers.ZEROS, name="span")(end - start)
        return prefix.mean(axis=1, keepdims=True) + span

    @nn.compact
    def __call__(
        self,
        x: Array,
        z: Array | None,
        s: Array,
        t: Array,
        guidance: Array,
        phase: Array,
        *,
        head: Callable[[nn.Module, Array, Array], Tree],
        decoding: bool = False,
        tokens: Array | None = None,
    ) -> tuple[Array, Tree]:
        """Applies the network once.

        Args:
          x: the state, `[B, L, d]`.
          z: the earlier estimate `[B, L, d]`. None stands for zero.
          s: the time of x, `[B]`.
          t: the end of the jump `[B]`, which equals s for a denoiser.
          guidance: the guidance weight, `[B]`.
          phase: the place of z in the teacher's iteration `[B]`, which only ELF* reads.
          head: `head(network, hidden, bias)` applies the output head's own layers.
          decoding: whether this is the pass that decodes a finished text.
          tokens: for `reads_tokens`, the embeddings of the tokens in x and z, `[B, L, n]`.

        Returns:
          The regression of the clean latents `[B, L, d]`, and the result of `head`.
        """
        chex.assert_shape(x, (None, None, self.latent_dim))
        chex.assert_shape([s, t, guidance, phase], x.shape[:1])
        prefix = self._prefix(s, t, guidance, phase, decoding).astype(self.dtype)
        text = Inlet(self.bottleneck, self.width, name="inlet")(x.astype(self.dtype), z)
        if self.window:
            text += Neighbours(self.window, self.width, name="neighbours")(x.astype(self.dtype), z)
        if tokens is not None:
            text += Linear(self.width, False, name="tokens")(tokens.astype(self.dtype))
        if self.positions:
            text += layers.Positions(name="positions")(*text.shape[1:]).astype(self.dtype)
        h = text + prefix if self.broadcast else jnp.concatenate([prefix, text], axis=1)
        leading = h.shape[1] - x.shape[1]
        mlp_width = self.mlp_width or 8 * self.width // 3
        block = functools.partial(Block, self.heads, mlp_width, leading, self.mixing > 0)
        blocks = stacks.stack(block, self.depth, tied=self.tied)
        h = stacks.run_blocks(blocks, h, remat=self.remat)[:, leading:]
        out = Linear(self.latent_dim, kernel_init=layers.ZEROS, name="denoiser").map(self.width)
        estimate = out.after(Gain(name="final_norm")(self.width))(layers.rms_norm(h))
        bias = self.param("unembed_bias", layers.ZEROS, (self.vocab_size,))
        return estimate.astype(jnp.float32), head(self, h, bias)
