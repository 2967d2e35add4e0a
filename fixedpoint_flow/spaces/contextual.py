"""The paper's latents: the last hidden states of a frozen language model."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fixedpoint_flow.core.types import Array
from fixedpoint_flow.data.tokenizer import FILENAME, Tokenizer
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.networks import pretrained
from fixedpoint_flow.networks.gpt2 import GPT2
from fixedpoint_flow.spaces.base import PAPER_ENCODER, PAPER_STD, Constants, Encoder, Space
from fixedpoint_flow.support import hub
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Positive
from fixedpoint_flow.tasks.corpus import Corpus

_STATISTICS_TOKENS = 2**14


def require_same_tokens(key: str, encoder: str, tokenizer: Tokenizer) -> None:
    """Refuses a pretrained model that cannot read the training data.

    Args:
      key: the dotted key of the section `latents`, for the error message.
      encoder: the model's name on the Hub, or its folder.
      tokenizer: the tokenizer of the training data.
    """
    if (size := pretrained.architecture(encoder).vocab_size) == tokenizer.size:
        return
    # Some tables, such as T5's, have spare rows after their tokenizer's last token.
    has_own = size > tokenizer.size and hub.optional_file(encoder, FILENAME)
    if not (has_own and Tokenizer.load(encoder).digest() == tokenizer.digest()):
        raise UserError(
            f"{encoder} reads {size:,} tokens, and this text's tokenizer has {tokenizer.size:,}; "
            f"set data.tokenizer={encoder}, or {key}.kind=random, or choose another {key}.encoder"
        )


class HiddenStates(Encoder):
    """An encoder that computes `(h - mean) / std`, where h is a model's last hidden state.

    Attributes:
      model: the frozen language model.
      mean: a number, or one for each channel, `[d]`.
      std: a number, or one for each channel, `[d]`.
      vocabulary: the language model's token for each of the model's ids, `[V]`.
    """

    model: pretrained.Pretrained
    mean: Array | np.ndarray
    std: Array | np.ndarray
    vocabulary: Array | np.ndarray

    @property
    def reads_ahead(self) -> bool:
        return self.model.network.reads_ahead

    def __call__(self, ids: Array, known: Array | None = None) -> Array:
        visible = None
        if known is not None and self.reads_ahead:
            visible = known[:, None, :] | ~known[:, :, None]
        hidden = self.model.hidden(jnp.asarray(self.vocabulary)[ids], visible)
        return (hidden - self.mean) / self.std

    def flops(self, length: int) -> float:
        return self.model.network.pass_flops(length)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contextual(Space):
    """The normalised last hidden states of a frozen GPT-2, T5 encoder, BERT or RoBERTa.

    Attributes:
      encoder: the model's name on the Hub, or its folder.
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
        return pretrained.architecture(self.encoder).width

    def most_tokens(self) -> int:
        return pretrained.architecture(self.encoder).context

    def hides_gaps(self) -> bool:
        return pretrained.architecture(self.encoder).reads_ahead

    def check(self, key: str, tokenizer: Tokenizer, length: int) -> None:
        if (self.mean is None) != (self.std is None):
            raise UserError(f"{key}.mean and std go together: give both, or neither")
        if self.std == PAPER_STD and not isinstance(pretrained.architecture(self.encoder), GPT2):
            raise UserError(
                f"{key}.mean and std are those of {PAPER_ENCODER}; start from --config=elf_t5, "
                "which measures them for any encoder"
            )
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
        states = devices.map_rows(
            pretrained.Pretrained.hidden, pretrained.load(self.encoder), rows, 1
        )
        states = states.reshape(-1, states.shape[-1])
        return {"mean": states.mean(axis=0), "std": states.std(axis=0) + 1e-6}

    def content(self) -> str:
        return hub.content(self.encoder)

    def load_encoder(self, constants: Constants, dtype: DTypeLike) -> Encoder:
        model = pretrained.load(self.encoder, dtype)
        return HiddenStates(model, constants["mean"], constants["std"], constants["vocabulary"])

    def abstract_encoder(self, vocab_size: int, dtype: DTypeLike) -> Encoder:
        shapes = pretrained.abstract(pretrained.architecture(self.encoder, dtype))
        zero = jnp.zeros(())
        return HiddenStates(shapes, zero, zero, jnp.arange(vocab_size))
