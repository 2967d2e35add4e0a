"""GPT-2, as the frozen encoder and as the judge, with weights from the Hub or a folder."""

import json
from collections.abc import Iterator
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import struct, traverse_util

from fixedpoint_flow import hub
from fixedpoint_flow.core.readout import Readout, cross_entropy
from fixedpoint_flow.core.types import Array
from fixedpoint_flow.errors import UserError
from fixedpoint_flow.networks import layers
from fixedpoint_flow.networks.attention import attend
from fixedpoint_flow.networks.layers import Linear


class GPT2(nn.Module):
    """The causal transformer, up to its final norm. Parameters carry the Hub's names."""

    vocab_size: int
    context: int
    depth: int
    width: int
    heads: int
    epsilon: float = 1e-5
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        def norm(name: str, x: Array) -> Array:
            return nn.LayerNorm(self.epsilon, self.dtype, use_fast_variance=False, name=name)(x)

        chex.assert_rank(tokens, 2)
        chex.assert_axis_dimension_lteq(tokens, 1, self.context)
        init = nn.initializers.normal(0.02)
        words = jnp.asarray(self.param("wte", init, (self.vocab_size, self.width)))
        places = self.param("wpe", init, (self.context, self.width))
        h = (words[tokens] + places[: tokens.shape[1]]).astype(jnp.float32)
        for i in range(self.depth):
            qkv = Linear(3 * self.width, name=f"h.{i}.attn.c_attn")(norm(f"h.{i}.ln_1", h))
            mixed = attend(*layers.split_heads(qkv, self.heads), causal=True)
            h += Linear(self.width, name=f"h.{i}.attn.c_proj")(mixed)
            hidden = Linear(4 * self.width, name=f"h.{i}.mlp.c_fc")(norm(f"h.{i}.ln_2", h))
            h += Linear(self.width, name=f"h.{i}.mlp.c_proj")(nn.gelu(hidden))
        return norm("ln_f", h).astype(jnp.float32)


class Pretrained(struct.PyTreeNode):
    """A GPT-2 with its weights, as a tree that can be passed to a compiled function."""

    params: Any
    network: GPT2 = struct.field(pytree_node=False)

    def hidden(self, tokens: Array) -> Array:
        """The last hidden state, `[B, L, width]`."""
        hidden: Any = self.network.apply({"params": self.params}, tokens)
        return hidden

    def nll(self, hidden: Array, tokens: Array) -> Array:
        """The negative log-likelihood of each token after the first, `[B, L - 1]`."""
        return cross_entropy(Readout(hidden[:, :-1], self.params["wte"].T), tokens[:, 1:])


def architecture(name: str, dtype: Any = jnp.float32) -> GPT2:
    """The network that a Hub model or a folder describes, without its weights."""
    settings = json.loads(hub.model_file(name, "config.json").read_text(encoding="utf-8"))
    if settings.get("model_type") != "gpt2":
        raise UserError(f"{name} is a {settings.get('model_type')} model; only GPT-2 is supported")
    from transformers import GPT2Config  # Seconds to import, so only on demand.

    c = GPT2Config.from_dict(settings)
    return GPT2(
        c.vocab_size, c.n_positions, c.n_layer, c.n_embd, c.n_head, c.layer_norm_epsilon, dtype
    )


def outline(name: str, dtype: Any) -> Pretrained:
    """What `load` would give, as shapes only."""
    network = architecture(name, dtype)
    shapes = jax.eval_shape(network.init, jax.random.key(0), jnp.zeros((1, 1), int))["params"]

    def as_loaded(path: Any, leaf: Any) -> Any:
        return jax.ShapeDtypeStruct(leaf.shape, dtype if ".c_" in path[0].key else leaf.dtype)

    return Pretrained(jax.tree.map_with_path(as_loaded, shapes), network)


def _read(name: str, wanted: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """One tensor at a time. An open file would keep all that was read from it in memory."""
    file = hub.model_file(name, "model.safetensors")
    with safetensors.safe_open(file, "numpy") as tensors:
        keys = tensors.keys()
    for key in (key for key in keys if wanted in key):
        with safetensors.safe_open(file, "numpy") as tensors:
            tensor = tensors.get_tensor(key)
        yield key.removeprefix("transformer."), tensor


def input_embeddings(name: str) -> np.ndarray:
    """The model's token embeddings, `[V, width]`."""
    architecture(name)
    return dict(_read(name, "wte"))["wte.weight"]


def load(name: str, dtype: Any = jnp.float32) -> Pretrained:
    """A GPT-2 from the Hub or a folder, held on the host in the precision that it computes in."""
    network = architecture(name, dtype)
    # A CPU device can use its own arrays where they lie, and would copy NumPy's.
    hold: Any = jnp.asarray if jax.default_backend() == "cpu" else np.asarray
    params = {}
    for key, tensor in _read(name):
        layer, role = key.rsplit(".", 1)
        if layer in ("wte", "wpe"):
            params[layer] = hold(tensor, np.float32)
        elif "ln_" in layer:
            params[f"{layer}/{'scale' if role == 'weight' else role}"] = hold(tensor, np.float32)
        elif ".c_" in layer:  # Leaves out the attention masks and the tied head.
            role = "kernel" if role == "weight" else role
            params[f"{layer}/{role}"] = hold(tensor, dtype)
    return Pretrained(traverse_util.unflatten_dict(params, sep="/"), network)
