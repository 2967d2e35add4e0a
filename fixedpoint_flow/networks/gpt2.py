"""GPT-2, which serves as the paper's frozen encoder and as the judge."""

from typing import Self

import chex
import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike

from fixedpoint_flow.core.types import Array
from fixedpoint_flow.networks import layers
from fixedpoint_flow.networks.architecture import ACTIVATIONS, BLOCKS, Architecture, layer_norm
from fixedpoint_flow.networks.attention import attend
from fixedpoint_flow.networks.layers import Linear
from fixedpoint_flow.support.options import Json


class _Block(nn.Module):
    heads: int
    epsilon: float
    activation: str
    mlp_width: int

    @nn.compact
    def __call__(self, h: Array, scale: Array | None) -> tuple[Array, None]:
        width, normed = h.shape[-1], layer_norm("ln_1", h, self.epsilon)
        qkv = Linear(3 * width, name="attn.c_attn").map(width).split(3)
        q, k, v = (layers.split_heads(project(normed), self.heads) for project in qkv)
        q = q if scale is None else (scale * q).astype(q.dtype)
        h += Linear(width, name="attn.c_proj")(attend(q, k, v, causal=True))
        hidden = Linear(self.mlp_width, name="mlp.c_fc")(layer_norm("ln_2", h, self.epsilon))
        return h + Linear(width, name="mlp.c_proj")(ACTIVATIONS[self.activation](hidden)), None


class GPT2(Architecture):
    """GPT-2's causal transformer, up to and including its final norm.

    Attributes:
      scales: a factor on the attention scores of each block, or empty for none.
    """

    scales: tuple[float, ...] = ()

    model_types = ("gpt2",)
    reads_ahead = is_transposed = False
    embeddings = "wte"

    @classmethod
    def difference(cls, settings: Json) -> str:
        if (activation := settings.get("activation_function", "gelu_new")) not in ACTIVATIONS:
            return f"has the activation_function {activation}"
        return "" if settings.get("tie_word_embeddings", True) else "has an untied output head"

    @classmethod
    def of(cls, settings: Json, dtype: DTypeLike) -> Self:
        from transformers import GPT2Config  # Seconds to import, so only on demand.

        c = GPT2Config.from_dict(settings)
        scale = 1.0 if c.scale_attn_weights else (c.n_embd // c.n_head) ** 0.5
        scales = [scale / (i + 1) ** c.scale_attn_by_inverse_layer_idx for i in range(c.n_layer)]
        return cls(
            vocab_size=c.vocab_size,
            context=c.n_positions,
            depth=c.n_layer,
            width=c.n_embd,
            heads=c.n_head,
            epsilon=c.layer_norm_epsilon,
            dtype=dtype,
            activation=c.activation_function,
            mlp_width=c.n_inner or 0,
            scales=tuple(scales) if set(scales) != {1.0} else (),
        )

    @staticmethod
    def block_name(index: int) -> str:
        return f"h.{index}"

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        chex.assert_rank(tokens, 2)
        chex.assert_axis_dimension_lteq(tokens, 1, self.context)
        init = nn.initializers.normal(0.02)
        words = jnp.asarray(self.param(self.embeddings, init, (self.vocab_size, self.width)))
        places = self.param("wpe", init, (self.context, self.width))
        h = (words[tokens] + places[: tokens.shape[1]]).astype(self.dtype)
        blocks = nn.scan(_Block, {"params": 0}, split_rngs={"params": True}, length=self.depth)
        settings = self.heads, self.epsilon, self.activation, self.mlp_width or 4 * self.width
        h, _ = blocks(*settings, name=BLOCKS)(h, jnp.array(self.scales) if self.scales else None)
        return layer_norm("ln_f", h.astype(jnp.float32), self.epsilon)
