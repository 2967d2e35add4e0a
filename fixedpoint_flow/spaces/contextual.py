"""The paper's latents: the last hidden states of a frozen GPT-2."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fixedpoint_flow.core.types import Array
from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.networks import gpt2
from fixedpoint_flow.spaces.base import Constants, Encoder, Space
from fixedpoint_flow.support import hub
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Positive
from fixedpoint_flow.tasks.corpus import Corpus

_STATISTICS_TOKENS = 2**14


def require_same_tokens(key: str, encoder: str, tokenizer: Tokenizer) -> None:
    """Refuses a GPT-2 that cannot read the training data.

    Args:
      key: the dotted key of the section `latents`, for the error message.
      encoder: the GPT-2's name on the Hub, or its folder.
      tokenizer: the tokenizer of the training data.
    """
    if (size := gpt2.architecture(encoder).vocab_size) != tokenizer.size:
        raise UserError(
            f"{encoder} reads {size:,} tokens, and this text's tokenizer has {tokenizer.size:,}; "
            f"set {key}.kind=random, or choose another {key}.encoder"
        )


class HiddenStates(Encoder):
    """An encoder that computes `(h - mean) / std`, where h is GPT-2's last hidden state.

    Attributes:
      model: the frozen GPT-2.
      mean: a number, or one for each channel, `[d]`.
      std: a number, or one for each channel, `[d]`.
      vocabulary: GPT-2's token for each of the model's ids, `[V]`.
    """

    model: gpt2.Pretrained
    mean: Array | np.ndarray
    std: Array | np.ndarray
    vocabulary: Array | np.ndarray

    def __call__(self, ids: Array) -> Array:
        return (self.model.hidden(jnp.asarray(self.vocabulary)[ids]) - self.mean) / self.std

    def flops(self, length: int) -> float:
        return gpt2.pass_flops(self.model.network, length)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contextual(Space):
    """The normalised last hidden states of a frozen GPT-2.

    Attributes:
      encoder: the GPT-2's name on the Hub, or its folder.
      mean: the mean to subtract. By default it is measured on the training data, for each channel.
      std: the standard deviation to divide by. It is given or measured together with `mean`.
    """

    name = "contextual"
    reads_context = True
    stored = ("encoder",)
    encoder: str
    mean: float | None = None
    std: Positive | None = None

    def latent_dim(self) -> int:
        return gpt2.architecture(self.encoder).width

    def most_tokens(self) -> int:
        return gpt2.architecture(self.encoder).context

    def check(self, key: str, tokenizer: Tokenizer, length: int) -> None:
        if (self.mean is None) != (self.std is None):
            raise UserError(f"{key}.mean and std go together: give both, or neither")
        require_same_tokens(key, self.encoder, tokenizer)
        if length > self.most_tokens():
            raise UserError(f"data.length must be at most {self.most_tokens()} for this encoder")

    def constants(self, corpus: Corpus, vocabulary: np.ndarray) -> Constants:
        if self.std is not None:
            return {
                "mean": np.asarray(self.mean, "float32"),
                "std": np.asarray(self.std, "float32"),
            }
        rows = corpus.train.read(corpus.train.choose(0, 0, -(-_STATISTICS_TOKENS // corpus.length)))
        states = devices.map_rows(gpt2.Pretrained.hidden, gpt2.load(self.encoder), rows, 1)
        states = states.reshape(-1, states.shape[-1])
        return {"mean": states.mean(axis=0), "std": states.std(axis=0) + 1e-6}

    def content(self) -> str:
        return hub.content(self.encoder)

    def load_encoder(self, constants: Constants, dtype: DTypeLike) -> Encoder:
        model = gpt2.load(self.encoder, dtype)
        return HiddenStates(model, constants["mean"], constants["std"], constants["vocabulary"])

    def abstract_encoder(self, vocab_size: int, dtype: DTypeLike) -> Encoder:
        shapes, zero = gpt2.abstract(gpt2.architecture(self.encoder, dtype)), jnp.zeros(())
        return HiddenStates(shapes, zero, zero, jnp.arange(vocab_size))
