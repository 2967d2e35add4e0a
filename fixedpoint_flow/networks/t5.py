"""The encoder of T5, whose states are the latents of the original ELF."""

from typing import Self

import chex
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fixedpoint_flow.core.types import Array
from fixedpoint_flow.networks import attention, layers
from fixedpoint_flow.networks.architecture import ACTIVATIONS, BLOCKS, Architecture
from fixedpoint_flow.networks.layers import Linear
from fixedpoint_flow.support import options
from fixedpoint_flow.support.options import Json

_BIASES = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias"


def distance_buckets(length: int, count: int, max_distance: int) -> np.ndarray:
    """Sorts the distance from each query to each key into T5's buckets.

    Half of the buckets are for later keys. In each direction, half of them hold one distance each,
    and the rest widen geometrically up to `max_distance`.

    Args:
      length: the sequence length, L.
      count: the number of buckets.
      max_distance: the distance from which all keys share a bucket.

    Returns:
      The bucket of each query and key, `[L, L]`.
    """
    offsets = np.arange(length) - np.arange(length)[:, None]
    distances, half, exact = np.abs(offsets), count // 2, count // 4
    # A distance on the edge of a bucket belongs to the further one, whatever the rounding.
    level = np.log(np.maximum(distances, 1) / exact) / np.log(max_distance / exact) + 1e-9
    far = np.minimum(exact + (level * (half - exact)).astype(int), half - 1)
    return half * (offsets > 0) + np.where(distances < exact, distances, far)


def _rms_norm(name: str, h: Array, epsilon: float, dtype: DTypeLike) -> Array:
    return nn.RMSNorm(epsilon, dtype, name=name)(h)


class _Block(nn.Module):
    heads: int
    head_width: int
    epsilon: float
    activation: str
    mlp_width: int
    gated: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, h: Array, biases: Array, visible: Array | None) -> tuple[Array, None]:
        """The residual stream h stays in float32, because T5's grows into the thousands."""

        def attention_map(name: str, features: int) -> Linear:
            return Linear(features, False, name=f"layer.0.SelfAttention.{name}")

        def mlp_map(name: str, features: int) -> Linear:
            return Linear(features, False, name=f"layer.1.DenseReluDense.{name}")

        width, inner = h.shape[-1], self.heads * self.head_width
        normed = _rms_norm("layer.0.layer_norm", h, self.epsilon, self.dtype)
        q, k, v = (layers.split_heads(attention_map(n, inner)(normed), self.heads) for n in "qkv")
        h += attention_map("o", width)(attention.masked(q, k, v, visible, biases, scale=1.0))
        normed = _rms_norm("layer.1.layer_norm", h, self.epsilon, self.dtype)
        hidden = mlp_map("wi_0" if self.gated else "wi", self.mlp_width)(normed)
        hidden = ACTIVATIONS[self.activation](hidden)
        if self.gated:
            hidden *= mlp_map("wi_1", self.mlp_width)(normed)
        return h + mlp_map("wo", width)(hidden), None


class T5Encoder(Architecture):
    """The encoder of T5 or Flan-T5. Its positions are relative, so it reads rows of any length.

    Attributes:
      head_width: the number of channels in an attention head.
      gated: whether the MLP multiplies its activations by a second linear map.
      buckets: the number of learned attention biases for each head.
      max_distance: the distance from which all keys share a bias.
    """

    head_width: int = 64
    gated: bool = False
    buckets: int = 32
    max_distance: int = 128

    model_types = ("t5",)
    embeddings = "shared"

    @classmethod
    def difference(cls, settings: Json) -> str:
        kind = settings.get("feed_forward_proj", "relu")
        return f"has the feed_forward_proj {kind}" * (
            kind.removeprefix("gated-") not in ACTIVATIONS
        )

    @classmethod
    def of(cls, settings: Json, dtype: DTypeLike) -> Self:
        from transformers import T5Config  # Seconds to import, so only on demand.

        c = T5Config.from_dict(settings)
        return cls(
            vocab_size=c.vocab_size,
            context=options.MOST,
            depth=c.num_layers,
            width=c.d_model,
            heads=c.num_heads,
            epsilon=c.layer_norm_epsilon,
            dtype=dtype,
            activation=c.dense_act_fn,
            mlp_width=c.d_ff,
            head_width=c.d_kv,
            gated=c.is_gated_act,
            buckets=c.relative_attention_num_buckets,
            max_distance=c.relative_attention_max_distance,
        )

    @staticmethod
    def block_name(index: int) -> str:
        return f"encoder.block.{index}"

    @nn.nowrap
    def pass_flops(self, length: int) -> float:
        inner, mlp = self.heads * self.head_width, (2 + self.gated) * self.width * self.mlp_width
        return self.depth * 2.0 * length * (4 * self.width * inner + 2 * length * inner + mlp)

    @nn.compact
    def __call__(self, tokens: Array, visible: Array | None = None) -> Array:
        chex.assert_rank(tokens, 2)
        init = nn.initializers.normal(1.0)
        h = jnp.asarray(self.param(self.embeddings, init, (self.vocab_size, self.width)))[tokens]
        buckets = distance_buckets(tokens.shape[1], self.buckets, self.max_distance)
        biases = jnp.asarray(self.param(_BIASES, init, (self.buckets, self.heads))).T[:, buckets]
        blocks = nn.scan(
            _Block,
            {"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=self.depth,
        )
        mlp = self.activation, self.mlp_width, self.gated
        stack = blocks(self.heads, self.head_width, self.epsilon, *mlp, self.dtype, name=BLOCKS)
        h, _ = stack(h, biases, visible)
        return _rms_norm("encoder.final_layer_norm", h, self.epsilon, jnp.float32)
