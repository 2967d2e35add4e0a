"""Pretrained language models, with their parameters from the Hugging Face Hub or a folder."""

import re
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import struct, traverse_util
from jax.typing import DTypeLike

from fixedpoint_flow.core import chips
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.networks.architecture import BLOCKS, Architecture
from fixedpoint_flow.networks.bert import Bert, MaskedLM
from fixedpoint_flow.networks.gpt2 import GPT2
from fixedpoint_flow.networks.t5 import T5Encoder
from fixedpoint_flow.support import files, hub
from fixedpoint_flow.support.errors import UserError, brief
from fixedpoint_flow.support.options import Json

_BY_MODEL_TYPE = {name: kind for kind in (GPT2, Bert, T5Encoder) for name in kind.model_types}


class Pretrained(struct.PyTreeNode):
    """A language model with its parameters, as a tree that can be passed to a compiled function.

    Attributes:
      params: the parameters.
      network: the architecture.
    """

    params: Tree
    network: Architecture = struct.field(pytree_node=False)

    def hidden(self, tokens: Array, visible: Array | None = None) -> Array:
        """Computes the last hidden states.

        Args:
          tokens: the token ids, `[B, L]`, with L at most the network's context.
          visible: for a network that reads ahead, a boolean mask `[B, L, L]` or `[B, 1, L]` of the
            positions that each position may attend to. None allows all of them.

        Returns:
          The hidden states in float32, `[B, L, width]`.
        """
        mask = () if visible is None else (visible,)
        return cast(Array, self.network.apply({"params": self.params}, tokens, *mask))

    @property
    def embeddings(self) -> Array:
        """The token embeddings, `[V, width]`."""
        return cast(Array, self.params[self.network.embeddings])


def read_settings(name: str) -> Json:
    """Reads the `config.json` of a model.

    Args:
      name: the model's name on the Hub, or its folder.

    Returns:
      The contents of the file.
    """
    return files.read_json(hub.model_file(name, "config.json"))


def architecture(name: str, dtype: DTypeLike = jnp.float32) -> Architecture:
    """Builds the network that a model's `config.json` describes, without reading its parameters.

    Args:
      name: the model's name on the Hub, or its folder.
      dtype: the dtype in which the blocks compute.

    Returns:
      The network.

    Raises:
      UserError: if no architecture can run the model.
    """
    settings = read_settings(name)
    if not (kind := _BY_MODEL_TYPE.get(model_type := str(settings.get("model_type")))):
        known = ", ".join(_BY_MODEL_TYPE)
        raise UserError(f"{name} is a {model_type} model; the supported types are {known}")
    if fault := kind.difference(settings):
        raise UserError(f"{name} {fault}; only a plain {model_type} model is supported")
    return kind.of(settings, dtype)


def masked_architecture(name: str) -> MaskedLM:
    """Builds a BERT or RoBERTa with its head for masked tokens, without reading its parameters.

    Args:
      name: the model's name on the Hub, or its folder.

    Returns:
      The network, in float32.

    Raises:
      UserError: if the model is of another kind.
    """
    settings = read_settings(name)
    is_known = (model_type := settings.get("model_type")) in MaskedLM.model_types
    if fault := MaskedLM.difference(settings) if is_known else f"is a {model_type} model":
        raise UserError(f"{name} {fault}; a masked model must be a plain BERT or RoBERTa")
    return MaskedLM.of(settings, jnp.float32)


def abstract(network: Architecture) -> Pretrained:
    """Builds a model whose parameters are only shapes and dtypes.

    Args:
      network: the architecture.

    Returns:
      The model. The dense layers of its blocks have `network.dtype` on an accelerator, and the
      rest is float32.
    """
    # Before a loop over the blocks, a CPU would convert all their bfloat16 parameters to float32.
    dense = jnp.float32 if chips.on_cpu() else network.dtype
    shapes = jax.eval_shape(network.init, jax.random.key(0), jnp.zeros((1, 1), int))["params"]
    flat = traverse_util.flatten_dict(shapes)
    for path, leaf in flat.items():
        is_dense = path[0] == BLOCKS and (*path[:-1], "kernel") in flat
        flat[path] = jax.ShapeDtypeStruct(leaf.shape, dense if is_dense else leaf.dtype)
    return Pretrained(traverse_util.unflatten_dict(flat), network)


def _plain(tensor: str) -> str:
    """Drops the prefix that an output head adds, and renames the norms of the first BERTs."""
    tensor = re.sub(r"^(transformer|bert|roberta)\.", "", tensor)
    return tensor.replace(".gamma", ".weight").replace(".beta", ".bias")


def _read(name: str, wanted: str) -> np.ndarray:
    """Reads one tensor and closes the file, since an open file keeps what was read in memory."""
    try:
        for file in hub.weight_files(name):
            with safetensors.safe_open(file, "numpy") as tensors:
                if key := {_plain(key): key for key in tensors.keys()}.get(wanted):  # noqa: SIM118
                    return np.asarray(tensors.get_tensor(key))
    except safetensors.SafetensorError as error:
        raise UserError(f"the weights of {name} are damaged: {brief(error)}") from error
    raise UserError(f"the weights of {name} lack {wanted}")


def input_embeddings(name: str) -> np.ndarray:
    """Reads the token embeddings of a model, and none of its other parameters.

    Args:
      name: the model's name on the Hub, or its folder.

    Returns:
      The embeddings, `[V, width]`.

    Raises:
      UserError: if no architecture can run the model, or its files are damaged or lack them.
    """
    return _read(name, f"{architecture(name).embeddings}.weight")


def load(name: str, dtype: DTypeLike = jnp.float32) -> Pretrained:
    """Loads a model into host memory, in the dtypes that `abstract` gives.

    Args:
      name: the model's name on the Hub, or its folder.
      dtype: the dtype in which the blocks compute.

    Returns:
      The network with its parameters.

    Raises:
      UserError: if no architecture can run the model, or a tensor is damaged, missing or misshapen.
    """
    return _with_params(name, architecture(name, dtype))


def load_masked(name: str) -> Pretrained:
    """Loads a BERT or RoBERTa with its head for masked tokens, in float32.

    Args:
      name: the model's name on the Hub, or its folder.

    Returns:
      The network with its parameters.

    Raises:
      UserError: as `load` does, and if the model has no such head.
    """
    return _with_params(name, masked_architecture(name))


def _with_params(name: str, network: Architecture) -> Pretrained:
    shaped = abstract(network)
    params = traverse_util.flatten_dict(shaped.params)
    # The largest parameters are read first, since each is in memory twice for a moment.
    for path in sorted(params, key=lambda path: -params[path].size):
        weight = np.empty(params[path].shape, params[path].dtype)
        parts = weight if path[0] == BLOCKS else [weight]
        for part, wanted in zip(parts, network.hub_names(path), strict=True):
            tensor = _read(name, wanted)
            tensor = tensor.T if network.is_transposed and path[-1] == "kernel" else tensor
            if tensor.shape != part.shape:
                raise UserError(f"{wanted} of {name} is not of the shape that config.json gives")
            part[...] = tensor
        # A CPU device uses a JAX array in place, but would copy a NumPy array.
        params[path] = jnp.asarray(weight) if chips.on_cpu() else weight
    return shaped.replace(params=traverse_util.unflatten_dict(params))
