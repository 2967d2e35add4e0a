"""GPT-2, as the frozen encoder and as the judge, with weights from the Hub or a folder."""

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

from fixedpoint_flow.core.readout import Readout, cross_entropy
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.hardware import chips
from fixedpoint_flow.networks import layers
from fixedpoint_flow.networks.attention import attend
from fixedpoint_flow.networks.layers import Linear
from fixedpoint_flow.support import files, hub
from fixedpoint_flow.support.errors import UserError, brief
from fixedpoint_flow.support.options import Json


def _norm(name: str, h: Array, epsilon: float) -> Array:
    """One pass gives the mean and the variance, unless the result is to have float32's digits."""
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
    """The causal transformer, up to its final norm.

    Parameters carry the Hub's names, with those of all blocks stacked under `h`. An
    `mlp_width` of 0 is four times the width, and `scales` multiply each block's attention scores.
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
    """A GPT-2 with its weights, as a tree that can be passed to a compiled function."""

    params: Tree
    network: GPT2 = struct.field(pytree_node=False)

    def hidden(self, tokens: Array) -> Array:
        """The last hidden state, `[B, L, width]`."""
        return cast(Array, self.network.apply({"params": self.params}, tokens))

    def nll(self, hidden: Array, tokens: Array) -> Array:
        """The negative log-likelihood of each token after the first, `[B, L - 1]`."""
        return cross_entropy(Readout(hidden[:, :-1], self.params["wte"].T), tokens[:, 1:])


def read_settings(name: str) -> Json:
    """The `config.json` of a Hub model or a folder."""
    return files.read_json(hub.model_file(name, "config.json"))


def difference(settings: Json) -> str:
    """Why this network cannot be the model of these settings; empty if it can."""
    if settings.get("model_type") != "gpt2":
        return f"is a {settings.get('model_type')} model"
    if (activation := settings.get("activation_function", "gelu_new")) not in _ACTIVATIONS:
        return f"has the activation_function {activation}"
    return "" if settings.get("tie_word_embeddings", True) else "has a head of its own"


def architecture(name: str, dtype: DTypeLike = jnp.float32) -> GPT2:
    """The network that a Hub model or a folder describes, without its weights."""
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
    """The matrix multiplications of one pass over one row, without the head."""
    mlp = 2 * network.width * (network.mlp_width or 4 * network.width)
    return network.depth * layers.block_flops(length, network.width, mlp)


def abstract(network: GPT2) -> Pretrained:
    """The weights as shapes only. The blocks' maps have the type that the network computes in."""
    shapes = jax.eval_shape(network.init, jax.random.key(0), jnp.zeros((1, 1), int))["params"]
    flat = {
        path: jax.ShapeDtypeStruct(leaf.shape, network.dtype if ".c_" in path else leaf.dtype)
        for path, leaf in traverse_util.flatten_dict(shapes, sep="/").items()
    }
    return Pretrained(traverse_util.unflatten_dict(flat, sep="/"), network)


def hub_names(path: tuple[str, ...], depth: int) -> list[str]:
    """The Hub's name for one of our weights, or its name for each block's part of it."""
    layer = path[-2] if len(path) > 1 else path[0]
    name = f"{layer}.{'bias' if path[-1] == 'bias' else 'weight'}"
    return [f"h.{i}.{name}" for i in range(depth)] if path[0] == "h" else [name]


def _read(name: str, wanted: str) -> np.ndarray:
    """One tensor. A file that stayed open would keep all that was read from it in memory."""
    try:
        for file in hub.weight_files(name):
            with safetensors.safe_open(file, "numpy") as tensors:
                for key in {wanted, f"transformer.{wanted}"}.intersection(tensors.keys()):
                    return np.asarray(tensors.get_tensor(key))
    except safetensors.SafetensorError as error:
        raise UserError(f"the weights of {name} are damaged: {brief(error)}") from error
    raise UserError(f"the weights of {name} lack {wanted}")


def input_embeddings(name: str) -> np.ndarray:
    """The model's token embeddings, `[V, width]`."""
    architecture(name)
    return _read(name, "wte.weight")


def load(name: str, dtype: DTypeLike = jnp.float32) -> Pretrained:
    """A GPT-2 from the Hub or a folder, held on the host in the precision that it computes in."""
    shaped = abstract(architecture(name, dtype))
    params = traverse_util.flatten_dict(shaped.params)
    # The largest first, since each is in memory twice for a moment.
    for path in sorted(params, key=lambda path: -params[path].size):
        names = hub_names(path, shaped.network.depth)
        weight = np.empty(params[path].shape, params[path].dtype)
        for part, wanted in zip(weight if path[0] == "h" else [weight], names, strict=True):
            if (tensor := _read(name, wanted)).shape != part.shape:
                raise UserError(f"{wanted} of {name} is not of the shape that config.json gives")
            part[...] = tensor
        # A CPU device can use its own arrays where they lie, and would copy NumPy's.
        params[path] = jnp.asarray(weight) if chips.on_cpu() else weight
    return shaped.replace(params=traverse_util.unflatten_dict(params))
