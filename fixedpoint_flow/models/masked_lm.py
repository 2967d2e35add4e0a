"""A flow teacher and a masked diffusion model that start from a pretrained BERT or RoBERTa.

Their parameters are only the trained updates. The base model stays frozen, and is not stored.
"""

import functools
from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.core import pinning
from fixedpoint_flow.core.flow import row_times
from fixedpoint_flow.core.readout import Readout, leading_token
from fixedpoint_flow.core.types import Array, Cond, Time, Tree
from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.data.vocabulary import Vocabulary
from fixedpoint_flow.heads import base as heads
from fixedpoint_flow.heads.base import Head, read_cond
from fixedpoint_flow.models.base import Family, Model, log_frequency
from fixedpoint_flow.models.dit import DiTModel
from fixedpoint_flow.networks import pretrained
from fixedpoint_flow.networks.adapters import Adapter, FlowAdapter, Leading
from fixedpoint_flow.objectives.cdeq import FIRST_PHASE
from fixedpoint_flow.spaces.base import Space
from fixedpoint_flow.support import hub
from fixedpoint_flow.support.errors import UserError


class Base(NamedTuple):
    """The frozen parameters of a masked model, cut to a run's vocabulary.

    Attributes:
      blocks: all its parameters but the embeddings and output biases of the tokens.
      words: the embedding of each of the run's ids, `[V, width]`.
      bias: the output bias of each, `[V]`.
      special: the embeddings of the tokens that start a text, end it and mask a word, `[3, width]`.
    """

    blocks: Tree
    words: Array
    bias: Array
    special: Array


def _cut(model: pretrained.Pretrained, tokens: Array, special: Array) -> Base:
    blocks, network = dict(model.params), model.network
    words, bias = (jnp.asarray(blocks.pop(name)) for name in (network.embeddings, network.bias))
    return Base(blocks, words[tokens], bias[tokens], words[special])


@functools.lru_cache(maxsize=1)
def _load(name: str, content: str, tokens: tuple[int, ...]) -> Base:
    """Loads a base. It is kept, so that a teacher and its students share one copy."""
    from transformers import AutoTokenizer  # Seconds to import, so only on demand.

    place, revision = hub.place(name)
    own = AutoTokenizer.from_pretrained(place, revision=revision, trust_remote_code=False)
    if None in (special := (own.cls_token_id, own.sep_token_id, own.mask_token_id)):
        raise UserError(f"the tokenizer of {name} needs a cls, a sep and a mask token")
    with jax.ensure_compile_time_eval():
        return _cut(pretrained.load_masked(name), jnp.array(tokens), jnp.array(special))


class _OnMaskedLM(Model):
    """What the two models share: an `Adapter` as their network, and a `Base`."""

    def base_content(self) -> str:
        return hub.content(self.network.base)

    def with_base(self, vocabulary: Vocabulary | None) -> Self:
        name = self.network.base
        if vocabulary is None:
            shapes = pretrained.abstract(self.network.architecture.clone(dtype=jnp.float32))
            ids = (jax.ShapeDtypeStruct((n,), jnp.int32) for n in (self.network.vocab_size, 3))
            return self.replace(base=jax.eval_shape(_cut, shapes, *ids))
        if vocabulary.tokenizer.digest() != Tokenizer.load(name).digest():
            raise UserError(f"{name} reads only its own tokens; set data.tokenizer={name}")
        return self.replace(
            base=_load(name, self.base_content(), tuple(vocabulary.tokens.tolist()))
        )

    def _encode(self, words: Array, updates: Tree) -> Array:
        """Runs the base model on rows between its start and end tokens, and drops those again."""
        network = self.network.architecture
        if words.shape[1] + 2 > network.context:
            raise UserError(
                f"{self.network.base} reads rows of at most {network.context - 2} tokens"
            )
        start, end = (jnp.tile(edge, (len(words), 1, 1)) for edge in self.base.special[:2])
        rows = jnp.concatenate([start, words, end], axis=1)
        features = network.apply({"params": self.base.blocks}, rows, updates=updates)
        return cast(Array, features)[:, 1:-1]


def _unencoded(words: Array, updates: Tree) -> Array:
    """Stands for the base model while the parameters, which do not depend on it, are made."""
    return words


class MaskedLmFlow(_OnMaskedLM):
    """A flow with the posterior head, whose logits are the masked model's plus the evidence."""

    @property
    def head(self) -> Head:
        return heads.resolve("posterior")

    @property
    def embedding(self) -> Array:
        """The base's output embeddings, and a last column with its bias and the trained change."""
        bias = self.base.bias + self.params["bias"]
        return jnp.concatenate([self.base.words, bias[:, None]], axis=1)

    def trunk(
        self, x: Array, z: Array | None, s: Time, t: Time, cond: Cond, *, decoding: bool = False
    ) -> tuple[Array, Tree]:
        latents, mask = (x, jnp.zeros_like(x) if z is None else z), self.base.special[2]
        tokens = (leading_token(own, self.table) for own in latents)
        leading = [Leading(jnp.asarray(self.base.words)[ids] - mask, p) for ids, p in tokens]
        s, t = self.flow.warped(jnp.stack([row_times(s, x), row_times(t, x)]))
        times = s, t, read_cond(cond, "phase", FIRST_PHASE, x)
        inputs = self._encode, mask, latents, leading, times
        return cast(tuple[Array, Tree], self.network.apply({"params": self.params}, *inputs))

    def fresh_params(self, key: Array, length: int = 1) -> Tree:
        x, t = jnp.zeros((1, 1, self.latent_dim)), jnp.zeros(1)
        mask, leading = jnp.zeros(self.network.width), Leading(jnp.zeros(1), jnp.zeros((1, 1, 1)))
        inputs = _unencoded, mask, (x, x), (leading, leading), (t, t, t)
        return self.network.init(key, *inputs)["params"]

    def params_from_counts(self, counts: np.ndarray) -> Tree:
        """The head adds the log frequencies to the logits, and the masked model has its own."""
        return {"unembed_bias": log_frequency(counts), "bias": -log_frequency(counts)}

    def unused_settings(self) -> dict[str, str]:
        return dict.fromkeys(self.head.unused_settings(), "this model has the posterior head")


class MaskedLmTokens(_OnMaskedLM, DiTModel):
    """A model for masked diffusion, whose extra id is the base's own mask token.

    It reads no noise level, and has no dropout.
    """

    @property
    def embedding(self) -> Array:
        return jnp.concatenate([self.base.words, self.base.special[2:]])

    def _with_prompt(self, state: Array, prompt: Cond) -> Array:
        return pinning.pin(state, prompt)

    def _apply(self, state: Array, c: Array, **inputs: Tree) -> Readout:
        table = self.embedding
        found = self.network.apply({"params": self.params}, self._encode, table[state])
        features, bias = cast(tuple[Array, Array], found)
        return Readout(features.astype(self.dtype), table.T, jnp.pad(self.base.bias, (0, 1)) + bias)

    def fresh_params(self, key: Array, length: int = 1) -> Tree:
        return self.network.init(key, _unencoded, jnp.zeros(1))["params"]

    def params_from_counts(self, counts: np.ndarray) -> Tree:
        return {}

    def check(self, stage: str, space: Space) -> None:
        pretrained.masked_architecture(self.network.base)


MASKED_LM_FLOW = Family("masked_lm_flow", FlowAdapter, MaskedLmFlow)
MASKED_LM_TOKENS = Family("masked_lm_tokens", Adapter, MaskedLmTokens)
