"""BERT and RoBERTa, which differ only in the number of their first position."""

from typing import Self

import chex
import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike

from fixedpoint_flow.core.types import Array
from fixedpoint_flow.networks import attention, layers
from fixedpoint_flow.networks.architecture import ACTIVATIONS, BLOCKS, Architecture, layer_norm
from fixedpoint_flow.networks.layers import Linear
from fixedpoint_flow.support.options import Json


class _Block(nn.Module):
    heads: int
    epsilon: float
    activation: str
    mlp_width: int

    @nn.compact
    def __call__(self, h: Array, visible: Array | None) -> tuple[Array, None]:
        width = h.shape[-1]
        q, k, v = (
            layers.split_heads(Linear(width, name=f"attention.self.{name}")(h), self.heads)
            for name in ("query", "key", "value")
        )
        mixed = attention.attend(q, k, v) if visible is None else attention.masked(q, k, v, visible)
        h += Linear(width, name="attention.output.dense")(mixed)
        h = layer_norm("attention.output.LayerNorm", h, self.epsilon)
        hidden = ACTIVATIONS[self.activation](Linear(self.mlp_width, name="intermediate.dense")(h))
        h += Linear(width, name="output.dense")(hidden)
        return layer_norm("output.LayerNorm", h, self.epsilon), None


class Bert(Architecture):
    """The encoder of BERT or RoBERTa. Every token has the type 0, as in a single sentence.

    Attributes:
      token_types: the number of rows in the table of token types.
      first_position: the row of the table of positions that the first token reads.
    """

    token_types: int = 2
    first_position: int = 0

    model_types = ("bert", "roberta", "xlm-roberta")
    embeddings = "embeddings.word_embeddings"

    @classmethod
    def difference(cls, settings: Json) -> str:
        if (activation := settings.get("hidden_act", "gelu")) not in ACTIVATIONS:
            return f"has the hidden_act {activation}"
        if (kind := settings.get("position_embedding_type", "absolute")) != "absolute":
            return f"has the position_embedding_type {kind}"
        return "is a decoder" * bool(settings.get("is_decoder"))

    @classmethod
    def of(cls, settings: Json, dtype: DTypeLike) -> Self:
        from transformers import AutoConfig  # Seconds to import, so only on demand.

        c = AutoConfig.for_model(**settings)
        first = 0 if c.model_type == "bert" else c.pad_token_id + 1
        return cls(
            vocab_size=c.vocab_size,
            context=c.max_position_embeddings - first,
            depth=c.num_hidden_layers,
            width=c.hidden_size,
            heads=c.num_attention_heads,
            epsilon=c.layer_norm_eps,
            dtype=dtype,
            activation=c.hidden_act,
            mlp_width=c.intermediate_size,
            token_types=c.type_vocab_size,
            first_position=first,
        )

    @staticmethod
    def block_name(index: int) -> str:
        return f"encoder.layer.{index}"

    @nn.compact
    def __call__(self, tokens: Array, visible: Array | None = None) -> Array:
        chex.assert_rank(tokens, 2)
        chex.assert_axis_dimension_lteq(tokens, 1, self.context)

        def table(name: str, rows: int) -> Array:
            return jnp.asarray(self.param(name, nn.initializers.normal(0.02), (rows, self.width)))

        places = table("embeddings.position_embeddings", self.first_position + self.context)
        h = table(self.embeddings, self.vocab_size)[tokens]
        h += table("embeddings.token_type_embeddings", self.token_types)[0]
        h += places[self.first_position :][: tokens.shape[1]]
        h = layer_norm("embeddings.LayerNorm", h, self.epsilon).astype(self.dtype)
        blocks = nn.scan(
            _Block,
            {"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=self.depth,
        )
        settings = self.heads, self.epsilon, self.activation, self.mlp_width or 4 * self.width
        h, _ = blocks(*settings, name=BLOCKS)(h, visible)
        return h.astype(jnp.float32)
