"""What every architecture of a pretrained language model provides, and the layers they share."""

import functools
from collections.abc import Callable
from typing import ClassVar, Self

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike

from fixedpoint_flow.core.types import Array
from fixedpoint_flow.networks import layers
from fixedpoint_flow.support.options import Json

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), nn.gelu),
    **dict.fromkeys(("silu", "swish"), nn.silu),
    "gelu": functools.partial(nn.gelu, approximate=False),
    "relu": nn.relu,
}
"""The activations of an MLP, by their names in the Hub's `config.json`."""

BLOCKS = "h"
"""The name under which the parameters of all the blocks are stacked."""


def layer_norm(name: str, h: Array, epsilon: float) -> Array:
    """Applies a layer norm, inside a compact Flax method.

    Only float32 pays for a second pass over the input to get an accurate variance.

    Args:
      name: the name of the norm's parameters in the calling module.
      h: the hidden states, `[..., width]`.
      epsilon: the constant that is added to the variance.

    Returns:
      The normalised states, with the shape and dtype of `h`.
    """
    return nn.LayerNorm(epsilon, h.dtype, use_fast_variance=h.dtype != jnp.float32, name=name)(h)


class Architecture(nn.Module):
    """A transformer of the Hugging Face Hub, up to its last hidden states.

    Calling it on token ids `[B, L]` gives those states in float32, `[B, L, width]`. An
    architecture that `reads_ahead` also takes `visible`, a boolean mask that broadcasts to
    `[B, L, L]` and says which positions each position may attend to.

    Attributes:
      vocab_size: the number of token ids, V.
      context: the longest sequence that the network can read.
      depth: the number of blocks.
      width: the width of the hidden states.
      heads: the number of attention heads.
      epsilon: the constant that the norms add to the variance.
      dtype: the dtype in which the blocks compute.
      activation: the MLP's activation, one of `ACTIVATIONS`.
      mlp_width: the hidden width of the MLP. 0 means four times `width`.
      model_types: the values of `model_type` in a `config.json` that this architecture runs.
      reads_ahead: whether a position attends to later positions too.
      embeddings: the name of the token embeddings, among the parameters and in a checkpoint.
      is_transposed: whether a checkpoint holds its matrices as `[outputs, inputs]`.
    """

    vocab_size: int
    context: int
    depth: int
    width: int
    heads: int
    epsilon: float = 1e-5
    dtype: DTypeLike = jnp.float32
    activation: str = "gelu_new"
    mlp_width: int = 0

    model_types: ClassVar[tuple[str, ...]] = ()
    reads_ahead: ClassVar[bool] = True
    embeddings: ClassVar[str] = ""
    is_transposed: ClassVar[bool] = True

    @classmethod
    def difference(cls, settings: Json) -> str:
        """Explains why this architecture cannot run a model of one of its `model_types`.

        Args:
          settings: the contents of the model's `config.json`.

        Returns:
          A phrase to follow the model's name, such as "is a decoder"; empty if it can be run.
        """
        raise NotImplementedError

    @classmethod
    def of(cls, settings: Json, dtype: DTypeLike) -> Self:
        """Builds the network that a `config.json` describes.

        Args:
          settings: the contents of that file.
          dtype: the dtype in which the blocks compute.

        Returns:
          The network.
        """
        raise NotImplementedError

    @staticmethod
    def block_name(index: int) -> str:
        """Returns the name of one block in a checkpoint, such as "h.3"."""
        raise NotImplementedError

    @nn.nowrap
    def hub_names(self, path: tuple[str, ...]) -> list[str]:
        """Translates the path of one parameter to the names of its tensors in a checkpoint.

        Args:
          path: the parameter's path. Each layer has the name that the Hub gives it.

        Returns:
          One name for each block if the parameter is stacked under `BLOCKS`, and else one name.
        """
        layer = path[-2] if len(path) > 1 else path[0]
        name = f"{layer}.{'bias' if path[-1] == 'bias' else 'weight'}"
        if path[0] != BLOCKS:
            return [layer if layer.endswith(".bias") else name]
        return [f"{self.block_name(i)}.{name}" for i in range(self.depth)]

    @nn.nowrap
    def pass_flops(self, length: int) -> float:
        """Counts the FLOPs of the matrix products in one forward pass, without any output head.

        Args:
          length: the sequence length.

        Returns:
          The FLOPs for one row.
        """
        mlp = 2 * self.width * (self.mlp_width or 4 * self.width)
        return self.depth * layers.block_flops(length, self.width, mlp)
