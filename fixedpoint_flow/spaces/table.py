"""Latents that are the rows of a fixed table, `[V, d]`. Every row has a root mean square of 1."""

import dataclasses
from typing import Self

import numpy as np

from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.networks import pretrained
from fixedpoint_flow.spaces.base import Constants, Space
from fixedpoint_flow.spaces.contextual import require_same_tokens
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Count
from fixedpoint_flow.tasks.corpus import Corpus


def _unit_rms(table: np.ndarray) -> np.ndarray:
    return np.asarray(table / np.sqrt(np.mean(table**2, axis=1, keepdims=True)), np.float32)


def random_table(size: int, dim: int) -> np.ndarray:
    """Draws fixed random directions. A larger table starts with the rows of a smaller one.

    Args:
      size: V, the number of rows.
      dim: d, the width of a row.

    Returns:
      The table, `[V, d]`.
    """
    return _unit_rms(np.random.RandomState(0).normal(size=(size, dim)))


def whitened_table(embeddings: np.ndarray, counts: np.ndarray, dim: int) -> np.ndarray:
    """Projects embeddings onto their first principal components, and whitens them.

    Tokens are weighted by `counts ** 0.75`, so that common ones lie further apart.

    Args:
      embeddings: pretrained embeddings, `[V, width]`.
      counts: how often each token occurs in the training data, `[V]`.
      dim: d, the number of components to keep.

    Returns:
      The table, `[V, d]`.
    """
    weights = counts**0.75 / np.sum(counts**0.75)
    centred = embeddings - weights @ embeddings
    variances, axes = np.linalg.eigh((centred * weights[:, None]).T @ centred)
    variances, axes = variances[::-1][:dim], axes[:, ::-1][:, :dim]
    axes = axes * np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(dim)])
    return _unit_rms(centred @ axes / np.sqrt(np.maximum(variances, 1e-6 * variances[0])))


def extended_table(table: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    """Adds rows to a whitened table, by the linear map that best fits its own rows.

    Args:
      table: the table so far, `[V, d]`.
      embeddings: the embeddings of its tokens and then of N new ones, `[V + N, width]`.

    Returns:
      The table, `[V + N, d]`.
    """
    centred = embeddings - embeddings[: len(table)].mean(axis=0)
    known, mean = centred[: len(table)].astype(np.float64), table.mean(axis=0)
    projection = np.linalg.lstsq(known, table - mean, rcond=1e-3)[0]
    return np.concatenate([table, _unit_rms(centred[len(table) :] @ projection + mean)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Table(Space):
    dim: Count = 32

    def latent_dim(self) -> int:
        return self.dim

    def with_dim(self, dim: int) -> Self:
        return dataclasses.replace(self, dim=dim)


class RandomTable(_Table):
    """Random directions in `dim` dimensions, which suit any tokenizer and need no download."""

    name = "random"

    def constants(self, corpus: Corpus, vocabulary: np.ndarray) -> Constants:
        return {"table": random_table(len(vocabulary), self.dim)}

    def grown(self, constants: Constants, vocabulary: np.ndarray) -> Constants:
        table = constants["table"]
        more = random_table(len(vocabulary), table.shape[1])[len(table) :]
        return {"table": np.concatenate([table, more])}


class OneHotTable(_Table):
    """One axis for each token, which suits a vocabulary of at most `dim` tokens."""

    name = "one_hot"

    def constants(self, corpus: Corpus, vocabulary: np.ndarray) -> Constants:
        return self.grown({}, vocabulary)

    def grown(self, constants: Constants, vocabulary: np.ndarray) -> Constants:
        dim = constants["table"].shape[1] if constants else self.dim
        if len(vocabulary) > dim:
            raise UserError(
                f"one-hot latents of {len(vocabulary)} tokens need a latents.dim of at least that; "
                f"got {dim}"
            )
        return {"table": _unit_rms(np.eye(len(vocabulary), dim))}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmbeddingTable(_Table):
    """The first `dim` principal components of the token embeddings of a pretrained `encoder`."""

    name = "table"
    stored = ("encoder",)
    encoder: str

    def check(self, key: str, tokenizer: Tokenizer, length: int) -> None:
        require_same_tokens(key, self.encoder, tokenizer)
        if self.dim > (width := pretrained.architecture(self.encoder).width):
            raise UserError(f"{key}.dim must be at most {width} for this encoder")

    def constants(self, corpus: Corpus, vocabulary: np.ndarray) -> Constants:
        embeddings = pretrained.input_embeddings(self.encoder)[vocabulary]
        counts = corpus.train_counts[vocabulary]
        return {"table": whitened_table(embeddings, counts, self.dim)}

    def grown(self, constants: Constants, vocabulary: np.ndarray) -> Constants:
        embeddings = pretrained.input_embeddings(self.encoder)[vocabulary]
        return {"table": extended_table(constants["table"], embeddings)}
