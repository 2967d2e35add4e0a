"""The continuous space that the flow lives in: a table, or a frozen encoder's states."""

import jax.numpy as jnp
import numpy as np
from flax import struct

from fixedpoint_flow.core.types import Array
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.networks import gpt2

KINDS = ("contextual", "table", "random")
PAPER_ENCODER, PAPER_MEAN, PAPER_STD = "openai-community/gpt2-large", -0.00913376, 0.92501096


def _unit_rms(table: np.ndarray) -> np.ndarray:
    return np.asarray(table / np.sqrt(np.mean(table**2, axis=1, keepdims=True)), np.float32)


def random_table(size: int, dim: int) -> np.ndarray:
    """Fixed random directions, each of unit RMS."""
    return _unit_rms(np.random.RandomState(0).normal(size=(size, dim)))


def whitened_table(embeddings: np.ndarray, counts: np.ndarray, dim: int) -> np.ndarray:
    """The embeddings' first `dim` principal components, whitened, each row then of unit RMS.

    Tokens are weighted by `counts ** 0.75`, so that common ones lie further apart.
    """
    weights = counts**0.75 / np.sum(counts**0.75)
    centred = embeddings - weights @ embeddings
    variances, axes = np.linalg.eigh((centred * weights[:, None]).T @ centred)
    variances, axes = variances[::-1][:dim], axes[:, ::-1][:, :dim]
    axes = axes * np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(dim)])
    return _unit_rms(centred @ axes / np.sqrt(np.maximum(variances, 1e-6 * variances[0])))


def extended_table(table: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    """The table, then a row for each further embedding, by the linear map that fits its own."""
    centred = embeddings - embeddings[: len(table)].mean(axis=0)
    known, mean = centred[: len(table)].astype(np.float64), table.mean(axis=0)
    projection = np.linalg.lstsq(known, table - mean, rcond=1e-3)[0]
    return np.concatenate([table, _unit_rms(centred[len(table) :] @ projection + mean)])


class Encoder(struct.PyTreeNode):
    """Contextual latents, `(h - mean) / std` for GPT-2's last hidden state h."""

    model: gpt2.Pretrained
    mean: Array | np.ndarray
    std: Array | np.ndarray
    vocabulary: Array | np.ndarray

    def __call__(self, ids: Array) -> Array:
        """`[B, L]` ids, which count through the vocabulary, to `[B, L, d]` latents."""
        return (self.model.hidden(jnp.asarray(self.vocabulary)[ids]) - self.mean) / self.std


def channel_statistics(model: gpt2.Pretrained, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation of each channel of the hidden state over `rows`."""
    states = devices.map_rows(gpt2.Pretrained.hidden, model, rows, 1)
    states = states.reshape(-1, states.shape[-1])
    return states.mean(axis=0), states.std(axis=0) + 1e-6
