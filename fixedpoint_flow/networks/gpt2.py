"""GPT-2, as the frozen encoder and as the judge, with weights from the Hub or a folder."""

import json
from typing import cast

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import struct, traverse_util
from jax.typing import DTypeLike

from fixedpoint_flow import chips, hub
from fixedpoint_flow.core.readout import Readout, cross_entropy
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.errors import UserError
from fixedpoint_flow.networks import layers
from fixedpoint_flow.networks.attention import attend
from fixedpoint_flow.networks.layers import Linear


def _norm(name: str, h: Array, epsilon: float) -> Array:
    """One pass gives the mean and the variance, unless the result is to have float32's digits."""
    return nn.LayerNorm(epsilon, h.dtype, use_fast_variance=h.dtype != jnp.float32, name=name)(h)


class _Block(nn.Module):
    heads: int
    epsilon: float

    @nn.compact
    def __call__(self, h: Array, _: None) -> tuple[Array, None]:
        width, normed = h.shape[-1], _norm("ln_1", h, self.epsilon)
        qkv = Linear(3 * width, name="attn.c_attn").map(width).split(3)
        q, k, v = (layers.split_heads(project(normed), self.heads) for project in qkv)
        h += Linear(width, name="attn.c_proj")(attend(q, k, v, causal=True))
        hidden = Linear(4 * width, name="mlp.c_fc")(_norm("ln_2", h, self.epsilon))
        return h + Linear(width, name="mlp.c_proj")(nn.gelu(hidden)), None


class GPT2(nn.Module):
    """The causal transformer, up to its final norm.

    Parameters carry the Hub's names, with those of all blocks stacked under `h`.
    """

    vocab_size: int
    context: int
    depth: int
    width: int
    heads: int
    epsilon: float = 1e-5
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        chex.assert_rank(tokens, 2)
        chex.assert_axis_dimension_lteq(tokens, 1, self.context)
        init = nn.initializers.normal(0.02)
        words = jnp.asarray(self.param("wte", init, (self.vocab_size, self.width)))
        places = self.param("wpe", init, (self.context, self.width))
        h = (words[tokens] + places[: tokens.shape[1]]).astype(self.dtype)
        blocks = nn.scan(_Block, {"params": 0}, split_rngs={"params": True}, length=self.depth)
        h, _ = blocks(self.heads, self.epsilon, name="h")(h, None)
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


def architecture(name: str, dtype: DTypeLike = jnp.float32) -> GPT2:
    """The network that a Hub model or a folder describes, without its weights."""
    settings = json.loads(hub.model_file(name, "config.json").read_text(encoding="utf-8"))
    if settings.get("model_type") != "gpt2":
        raise UserError(f"{name} is a {settings.get('model_type')} model; only GPT-2 is supported")
    from transformers import GPT2Config  # Seconds to import, so only on demand.

    c = GPT2Config.from_dict(settings)
    return GPT2(
        c.vocab_size, c.n_positions, c.n_layer, c.n_embd, c.n_head, c.layer_norm_epsilon, dtype
    )


def pass_flops(network: GPT2, length: int) -> float:
    """The matrix multiplications of one pass over one row, without the head."""
    return network.depth * layers.block_flops(length, network.width, 8 * network.width**2)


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
    with safetensors.safe_open(hub.model_file(name, "model.safetensors"), "numpy") as tensors:
        keys = {key.removeprefix("transformer."): key for key in tensors.keys()}  # noqa: SIM118
        if wanted not in keys:
            raise UserError(f"the weights of {name} lack {wanted}")
        tensor: np.ndarray = tensors.get_tensor(keys[wanted])
    return tensor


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
            part[...] = _read(name, wanted)
        # A CPU device can use its own arrays where they lie, and would copy NumPy's.
        params[path] = jnp.asarray(weight) if chips.on_cpu() else weight
    return shaped.replace(params=traverse_util.unflatten_dict(params))
