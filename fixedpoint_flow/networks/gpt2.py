"""GPT-2, as the frozen encoder and as the judge, with parameters from the Hub or a folder."""

import functools
from collections.abc import Callable
from typing import cast

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import struct, traverse_util
from jax.typing import DTypeLike

from fixedpoint_flow.core import chips
from fixedpoint_flow.core.readout import Readout, cross_entropy
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.networks import layers
from fixedpoint_flow.networks.attention import attend
from fixedpoint_flow.networks.layers import Linear
from fixedpoint_flow.support import files, hub
from fixedpoint_flow.support.errors import UserError, brief
from fixedpoint_flow.support.options import Json


def _norm(name: str, h: Array, epsilon: float) -> Array:
    """Applies a layer norm. Only float32 pays for a second pass to get an accurate variance."""
    return nn.LayerNorm(epsilon, h.dtype, use_fast_variance=h.dtype != jnp.float32, name=name)(h)


_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(_TANH_GELUS, nn.gelu),
    **dict.fromkeys(("silu", "swish"), nn.silu),
    "gelu": functools.partial(nn.gelu, approximate=False),
    "relu": nn.relu,
}


class _Block(nn.Module):
    heads: int
    epsilon: float
    activation: str
    mlp_width: int

    @nn.compact
    def __call__(self, h: Array, scale: Array | None) -> tuple[Array, None]:
        width, normed = h.shape[-1], _norm("ln_1", h, self.epsilon)
        qkv = Linear(3 * width, name="attn.c_attn").map(width).split(3)
        q, k, v = (layers.split_heads(project(normed), self.heads) for project in qkv)
        q = q if scale is None else (scale * q).astype(q.dtype)
        h += Linear(width, name="attn.c_proj")(attend(q, k, v, causal=True))
        hidden = Linear(self.mlp_width, name="mlp.c_fc")(_norm("ln_2", h, self.epsilon))
        return h + Linear(width, name="mlp.c_proj")(_ACTIVATIONS[self.activation](hidden)), None


class GPT2(nn.Module):
    """GPT-2's causal transformer, up to and including its final norm.

    The parameters carry the Hub's names, with those of all blocks stacked under `h`.

    Attributes:
      vocab_size: the number of token ids, V.
      context: the longest sequence that the network can read.
      depth: the number of blocks.
      width: the width of the hidden states.
      heads: the number of attention heads.
      epsilon: the constant that the layer norms add to the variance.
      dtype: the dtype in which the blocks compute.
      activation: the MLP's activation, by its name in the Hub's `config.json`.
      mlp_width: the hidden width of the MLP. 0 means four times `width`.
      scales: a factor on the attention scores of each block, or empty for none.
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
    scales: tuple[float, ...] = ()

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        """Computes the last hidden states.

        Args:
          tokens: the token ids, `[B, L]`, with L at most the network's context.

        Returns:
          The hidden states in float32, `[B, L, width]`.
        """
        chex.assert_rank(tokens, 2)
        chex.assert_axis_dimension_lteq(tokens, 1, self.context)
        init = nn.initializers.normal(0.02)
        words = jnp.asarray(self.param("wte", init, (self.vocab_size, self.width)))
        places = self.param("wpe", init, (self.context, self.width))
        h = (words[tokens] + places[: tokens.shape[1]]).astype(self.dtype)
        blocks = nn.scan(_Block, {"params": 0}, split_rngs={"params": True}, length=self.depth)
        settings = self.heads, self.epsilon, self.activation, self.mlp_width or 4 * self.width
        h, _ = blocks(*settings, name="h")(h, jnp.array(self.scales) if self.scales else None)
        return _norm("ln_f", h.astype(jnp.float32), self.epsilon)


class Pretrained(struct.PyTreeNode):
    """A GPT-2 with its parameters, as a tree that can be passed to a compiled function.

    Attributes:
      params: the parameters.
      network: the architecture.
    """

    params: Tree
    network: GPT2 = struct.field(pytree_node=False)

    def hidden(self, tokens: Array) -> Array:
        """Computes the last hidden states.

        Args:
          tokens: the token ids, `[B, L]`, with L at most the network's context.

        Returns:
          The hidden states in float32, `[B, L, width]`.
        """
        return cast(Array, self.network.apply({"params": self.params}, tokens))

    def nll(self, hidden: Array, tokens: Array) -> Array:
        """Computes the negative log-likelihood of each token after the first.

        Args:
          hidden: the last hidden states of `tokens`, `[B, L, width]`.
          tokens: the token ids, `[B, L]`.

        Returns:
          The negative log-likelihoods in nats, `[B, L - 1]`.
        """
        return cross_entropy(Readout(hidden[:, :-1], self.params["wte"].T), tokens[:, 1:])


def read_settings(name: str) -> Json:
    """Reads the `config.json` of a model.

    Args:
      name: the model's name on the Hub, or its folder.

    Returns:
      The contents of the file.
    """
    return files.read_json(hub.model_file(name, "config.json"))


def difference(settings: Json) -> str:
    """Explains why `GPT2` cannot run a model.

    Args:
      settings: the contents of the model's `config.json`.

    Returns:
      A phrase to follow the model's name, such as "is a llama model"; empty if `GPT2` can run it.
    """
    if settings.get("model_type") != "gpt2":
        return f"is a {settings.get('model_type')} model"
    if (activation := settings.get("activation_function", "gelu_new")) not in _ACTIVATIONS:
        return f"has the activation_function {activation}"
    return "" if settings.get("tie_word_embeddings", True) else "has an untied output head"


def architecture(name: str, dtype: DTypeLike = jnp.float32) -> GPT2:
    """Builds the network that a model's `config.json` describes, without reading its parameters.

    Args:
      name: the model's name on the Hub, or its folder.
      dtype: the dtype in which the blocks compute.

    Returns:
      The network.

    Raises:
      UserError: if `GPT2` cannot run the model.
    """
    if fault := difference(settings := read_settings(name)):
        raise UserError(f"{name} {fault}; only a plain GPT-2 is supported")
    from transformers import GPT2Config  # Seconds to import, so only on demand.

    c = GPT2Config.from_dict(settings)
    scale = 1.0 if c.scale_attn_weights else (c.n_embd // c.n_head) ** 0.5
    scales = [scale / (i + 1) ** c.scale_attn_by_inverse_layer_idx for i in range(c.n_layer)]
    sizes = c.vocab_size, c.n_positions, c.n_layer, c.n_embd, c.n_head, c.layer_norm_epsilon
    unusual = tuple(scales) if set(scales) != {1.0} else ()
    return GPT2(*sizes, dtype, c.activation_function, c.n_inner or 0, unusual)


def pass_flops(network: GPT2, length: int) -> float:
    """Counts the FLOPs of the matrix products in one forward pass, without the output head.

    Args:
      network: the architecture.
      length: the sequence length.

    Returns:
      The FLOPs for one row.
    """
    mlp = 2 * network.width * (network.mlp_width or 4 * network.width)
    return network.depth * layers.block_flops(length, network.width, mlp)


def abstract(network: GPT2) -> Pretrained:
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
    flat = {
        path: jax.ShapeDtypeStruct(leaf.shape, dense if ".c_" in path else leaf.dtype)
        for path, leaf in traverse_util.flatten_dict(shapes, sep="/").items()
    }
    return Pretrained(traverse_util.unflatten_dict(flat, sep="/"), network)


def hub_names(path: tuple[str, ...], depth: int) -> list[str]:
    """Translates the path of one parameter to the names of its tensors in a Hub checkpoint.

    Args:
      path: the parameter's path in `Pretrained.params`.
      depth: the number of blocks.

    Returns:
      One name for each block if the parameter is stacked under `h`, and otherwise one name.
    """
    layer = path[-2] if len(path) > 1 else path[0]
    name = f"{layer}.{'bias' if path[-1] == 'bias' else 'weight'}"
    return [f"h.{i}.{name}" for i in range(depth)] if path[0] == "h" else [name]


def _read(name: str, wanted: str) -> np.ndarray:
    """Reads one tensor and closes the file, since an open file keeps what was read in memory."""
    try:
        for file in hub.weight_files(name):
            with safetensors.safe_open(file, "numpy") as tensors:
                for key in {wanted, f"transformer.{wanted}"}.intersection(tensors.keys()):
                    return np.asarray(tensors.get_tensor(key))
    except safetensors.SafetensorError as error:
        raise UserError(f"the weights of {name} are damaged: {brief(error)}") from error
    raise UserError(f"the weights of {name} lack {wanted}")


def input_embeddings(name: str) -> np.ndarray:
    """Reads the token embeddings of a GPT-2, and none of its other parameters.

    Args:
      name: the model's name on the Hub, or its folder.

    Returns:
      The embeddings, `[V, width]`.

    Raises:
      UserError: if `GPT2` cannot run the model, or its files are damaged or lack the embeddings.
    """
    architecture(name)
    return _read(name, "wte.weight")


def load(name: str, dtype: DTypeLike = jnp.float32) -> Pretrained:
    """Loads a GPT-2 into host memory, in the dtypes that `abstract` gives.

    Args:
      name: the model's name on the Hub, or its folder.
      dtype: the dtype in which the blocks compute.

    Returns:
      The network with its parameters.

    Raises:
      UserError: if `GPT2` cannot run the model, or a tensor is damaged, missing or misshapen.
    """
    shaped = abstract(architecture(name, dtype))
    params = traverse_util.flatten_dict(shaped.params)
    # The largest parameters are read first, since each is in memory twice for a moment.
    for path in sorted(params, key=lambda path: -params[path].size):
        names = hub_names(path, shaped.network.depth)
        weight = np.empty(params[path].shape, params[path].dtype)
        for part, wanted in zip(weight if path[0] == "h" else [weight], names, strict=True):
            if (tensor := _read(name, wanted)).shape != part.shape:
                raise UserError(f"{wanted} of {name} is not of the shape that config.json gives")
            part[...] = tensor
        # A CPU device uses a JAX array in place, but would copy a NumPy array.
        params[path] = jnp.asarray(weight) if chips.on_cpu() else weight
    return shaped.replace(params=traverse_util.unflatten_dict(params))
