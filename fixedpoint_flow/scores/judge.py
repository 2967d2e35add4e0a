"""Judges: the models under which the likelihood of generated text is measured."""

import functools
import math
from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.core.readout import Readout, cross_entropy
from fixedpoint_flow.core.types import Array
from fixedpoint_flow.data import markov
from fixedpoint_flow.data.tokenizer import DISTILGPT2, Tokenizer
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.networks import pretrained
from fixedpoint_flow.networks.gpt2 import GPT2
from fixedpoint_flow.scores.causal import CausalModel
from fixedpoint_flow.support import hub
from fixedpoint_flow.support.errors import UserError

DEFAULT = DISTILGPT2
_TOKENS_A_BATCH = 512
Read = tuple[np.ndarray, list[np.ndarray]]


class Judge(Protocol):
    """The interface of a model that scores texts.

    Attributes:
      name: the name that opens this judge with `open_judge`.
      tokenizer: the tokenizer whose ids the judge reads.
      context: the largest number of tokens that the judge reads of one text.
      knows_end: whether the judge can score the end-of-text token.
    """

    name: str
    tokenizer: Tokenizer
    context: int
    knows_end: bool

    @property
    def content(self) -> str:
        """Returns a fingerprint of the parameters, settings and tokenizer, downloading them."""

    def read(self, rows: Sequence[Sequence[int]], *, likelihood: bool = True) -> Read:
        """Reads tokenised texts.

        Args:
          rows: N sequences of token ids, each of at most `context` tokens.
          likelihood: whether the likelihoods are needed. If not, they may be left at zero.

        Returns:
          Each row's total negative log-likelihood from its second token on, `[N]`, and for each
          row the last hidden state of every token, `[tokens, width]`.
        """


def _read(
    model: pretrained.Pretrained, batch: tuple[Array, Array], likelihood: bool
) -> tuple[Array, Array]:
    tokens, lengths = batch
    hidden = model.hidden(tokens)
    logits = Readout(hidden[:, :-1], model.embeddings.T)
    nll = cross_entropy(logits, tokens[:, 1:]) if likelihood else 0.0
    real = jnp.arange(1, tokens.shape[1]) < lengths[:, None]
    return jnp.where(real, nll, 0.0).sum(axis=1), hidden


def _padded_length(length: int, context: int) -> int:
    """Rounds a length up, so that few shapes are compiled. It allows for one added token."""
    step = max(16, 2 ** (length.bit_length() - 2))
    return min(context, -(-(length - 2) // step) * step + 2)


class LanguageModel:
    """A `Judge` that runs a GPT-2 in JAX in float32, loading its parameters on first use.

    Args:
      name: the model's name on the Hub, or its folder.
    """

    knows_end = True

    def __init__(self, name: str):
        self.name = name
        self.context = min(1024, pretrained.architecture(name).context)
        self.tokenizer = Tokenizer.load(name)

    @property
    def content(self) -> str:
        return hub.content(self.name) + self.tokenizer.content

    @functools.cached_property
    def _model(self) -> pretrained.Pretrained:
        return jax.device_put(pretrained.load(self.name), devices.along(devices.make_mesh(), None))

    def read(self, rows: Sequence[Sequence[int]], *, likelihood: bool = True) -> Read:
        lengths = np.array([len(row) for row in rows])
        widths = np.array([_padded_length(max(len(row), 19), self.context) for row in rows])
        nll, states = np.zeros(len(rows)), dict[int, np.ndarray]()
        for width in np.unique(widths):
            members = np.flatnonzero(widths == width)
            # Sample counts tend to be powers of two, so such a batch size leaves the least padding.
            batch_size = 2 ** round(math.log2(devices.rows_at_a_time(width, _TOKENS_A_BATCH)))
            # Whole batches, even of padding, keep to one compiled shape for each width.
            whole = batch_size * jax.device_count()
            filled = np.resize(members, -(-len(members) // whole) * whole)
            tokens = [np.pad(rows[i], (0, width - lengths[i])) for i in filled.tolist()]
            batch = np.array(tokens, np.int32), lengths[filled]
            nll[filled], hidden = devices.map_rows(
                _read, self._model, batch, batch_size, likelihood=likelihood
            )
            states |= {i: hidden[place, : lengths[i]] for place, i in enumerate(members.tolist())}
        return nll, [states[i] for i in range(len(rows))]


class TrueChain:
    """A `Judge` that is the Markov source's own chain, and so gives exact likelihoods.

    A token's hidden state is its one-hot vector, followed by its negative log-likelihood.
    """

    name, content, context, knows_end = markov.NAME, markov.NAME, 1024, False

    def __init__(self) -> None:
        self.tokenizer, self._chain = markov.tokenizer(), markov.chain()

    def read(self, rows: Sequence[Sequence[int]], *, likelihood: bool = True) -> Read:
        if any(self.tokenizer.end in row for row in rows):
            raise UserError("the markov judge reads only the markov source's words")
        one_hot = np.eye(len(markov.WORDS))
        nll = [np.append(0, self._chain.nll(np.array(row))) for row in rows]
        states = [np.c_[one_hot[list(row)], own] for row, own in zip(rows, nll, strict=True)]
        return np.array([own.sum() for own in nll]), states


def open_judge(name: str) -> Judge:
    """Opens a judge without reading its parameters.

    Args:
      name: a causal language model's name on the Hub or its folder, or "markov".

    Returns:
      A `TrueChain` for "markov", a `LanguageModel` for a GPT-2 that runs in JAX, and otherwise a
      `CausalModel`.
    """
    if name == markov.NAME:
        return TrueChain()
    settings = pretrained.read_settings(name)
    is_plain = settings.get("model_type") in GPT2.model_types and not GPT2.difference(settings)
    return LanguageModel(name) if is_plain else CausalModel(name)


@functools.lru_cache(maxsize=1)
def _shared(name: str, content: str) -> Judge:
    return open_judge(name)


def load_judge(name: str) -> Judge:
    """Downloads a judge and opens it. Successive calls for one judge share its parameters.

    Args:
      name: a causal language model's name on the Hub or its folder, or "markov".

    Returns:
      The judge, which is opened anew if its files have changed.
    """
    return _shared(name, open_judge(name).content)


def suited_to(tokenizer: Tokenizer | None) -> str:
    """Chooses the default judge for a model's tokenizer.

    Args:
      tokenizer: the tokenizer of the model to be scored, or None if it is unknown.

    Returns:
      The judge's name: "markov" for the Markov source's tokenizer, and otherwise distilgpt2's.
    """
    is_chain = tokenizer and tokenizer.digest() == markov.tokenizer().digest()
    return markov.NAME if is_chain else DEFAULT
