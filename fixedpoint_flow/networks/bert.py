"""BERT and RoBERTa, which differ only in the number of their first position."""

from typing import Self

import chex
import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike

from fixedpoint_flow.core import chips
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.networks import attention, layers
from fixedpoint_flow.networks.architecture import ACTIVATIONS, BLOCKS, Architecture, layer_norm
from fixedpoint_flow.networks.layers import Linear
from fixedpoint_flow.support.options import Json

_QKV = ("attention.self.query", "attention.self.key", "attention.self.value")
_ATTENTION_OUT, _MLP_IN, _MLP_OUT = "attention.output.dense", "intermediate.dense", "output.dense"


class _Block(nn.Module):
    heads: int
    epsilon: float
    activation: str
    mlp_width: int

    @nn.compact
    def __call__(self, h: Array, visible: Array | None, updates: Tree) -> tuple[Array, None]:
        def dense(name: str, features: int, x: Array) -> Array:
            layer, factors = Linear(features, name=name).map(x.shape[-1]), updates.get(name, ())
            if len(factors) == 1:
                return layer._replace(kernel=layer.kernel + factors[0])(x)
            if factors:
                down, up = (layers.Affine(factor, None) for factor in factors)
                return layer(x) + up(down(x))
            return layer(x)

        width = h.shape[-1]
        q, k, v = (layers.split_heads(dense(name, width, h), self.heads) for name in _QKV)
        mixed = attention.attend(q, k, v) if visible is None else attention.masked(q, k, v, visible)
        h += dense(_ATTENTION_OUT, width, mixed)
        h = layer_norm("attention.output.LayerNorm", h, self.epsilon)
        hidden = ACTIVATIONS[self.activation](dense(_MLP_IN, self.mlp_width, h))
        h += dense(_MLP_OUT, width, hidden)
        return layer_norm("output.LayerNorm", h, self.epsilon), None


class Bert(Architecture):
    """The encoder of BERT or RoBERTa. Every token has the type 0, as in a single sentence.

    Attributes:
      token_types: the number of rows in the table of token types.
      first_position: the row of the table of positions that the first token reads.
      remat: whether the backward pass recomputes each block, to save memory.
    """

    token_types: int = 2
    first_position: int = 0
    remat: bool = False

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

    @nn.nowrap
    def matrices(self) -> dict[str, tuple[int, int]]:
        """Returns the inputs and outputs of each matrix in a block, by its name."""
        square = dict.fromkeys((*_QKV, _ATTENTION_OUT), (self.width, self.width))
        return square | {
            _MLP_IN: (self.width, self.mlp_width),
            _MLP_OUT: (self.mlp_width, self.width),
        }

    def _hidden(self, tokens: Array, visible: Array | None, updates: Tree) -> Array:
        chex.assert_axis_dimension_lteq(tokens, 1, self.context)

        def table(name: str, rows: int) -> Array:
            return jnp.asarray(self.param(name, nn.initializers.normal(0.02), (rows, self.width)))

        places = table("embeddings.position_embeddings", self.first_position + self.context)
        h = table(self.embeddings, self.vocab_size)[tokens] if tokens.ndim == 2 else tokens
        h += table("embeddings.token_type_embeddings", self.token_types)[0]
        h += places[self.first_position :][: tokens.shape[1]]
        h = layer_norm("embeddings.LayerNorm", h, self.epsilon).astype(self.dtype)
        blocks = nn.scan(
            nn.remat(_Block, prevent_cse=False) if self.remat else _Block,
            {"params": 0},
            split_rngs={"params": True},
            in_axes=(nn.broadcast, 0),
            length=self.depth,
            unroll=self.depth if updates and chips.on_cpu() and not self.remat else 1,
        )
        settings = self.heads, self.epsilon, self.activation, self.mlp_width
        h, _ = blocks(*settings, name=BLOCKS)(h, visible, updates or {})
        return h

    @nn.compact
    def __call__(self, tokens: Array, visible: Array | None = None) -> Array:
        chex.assert_rank(tokens, 2)
        return self._hidden(tokens, visible, None).astype(jnp.float32)


class MaskedLM(Bert):
    """BERT or RoBERTa with the head that predicts masked tokens.

    Its logits are `features @ embeddings.T + bias`, which the caller computes where it needs them.
    """

    @classmethod
    def difference(cls, settings: Json) -> str:
        is_untied = not settings.get("tie_word_embeddings", True)
        return Bert.difference(settings) or "has an untied output head" * is_untied

    @property
    def bias(self) -> str:
        """The name of the output bias, among the parameters and in a checkpoint."""
        return "lm_head.bias" if self.first_position else "cls.predictions.bias"

    @nn.compact
    def __call__(self, tokens: Array, visible: Array | None = None, updates: Tree = None) -> Array:
        """Computes the features that the output embeddings read.

        Args:
          tokens: token ids `[B, L]`, or their embeddings `[B, L, width]`.
          visible: as in `Architecture`.
          updates: for some of `matrices`, the one or two factors of a change to that matrix,
            stacked over the blocks.

        Returns:
          The features in float32, `[B, L, width]`.
        """
        dense, norm = (f"cls.predictions.transform.{name}" for name in ("dense", "LayerNorm"))
        activation = self.activation
        if self.first_position:
            dense, norm, activation = "lm_head.dense", "lm_head.layer_norm", "gelu"
        if self.is_initializing():
            self.param(self.bias, layers.ZEROS, (self.vocab_size,))
        h = Linear(self.width, name=dense)(self._hidden(tokens, visible, updates))
        return layer_norm(norm, ACTIVATIONS[activation](h.astype(jnp.float32)), self.epsilon)
