"""How the authors' PyTorch checkpoints name and shape the weights of our networks."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util

from fixedpoint_flow.errors import UserError
from fixedpoint_flow.runs import models

Tensors = Mapping[str, np.ndarray]

# Each rule in turn rewrites a weight's dotted path.
_RENAMES = {
    "elf": (
        (r"^inlet\.merge_", "self_cond_proj."),
        (r"^inlet\.narrow_", "text_proj.proj1."),
        (r"^inlet\.widen", "text_proj.proj2"),
        (r"^time_embedder", "t_embedder"),
        (r"^(time|phase)_tokens", r"\1_emb_tokens"),
        (r"^time_", "t_"),
        (r"^guidance_", "self_cond_cfg_"),
        (r"embedder\.hidden", "embedder.mlp_0"),
        (r"embedder\.out", "embedder.mlp_2"),
        (r"^block_", "blocks."),
        (r"\.(qkv|q_norm|k_norm)", r".attn.\1"),
        (r"attention_out", "attn.proj"),
        (r"mlp_in", "mlp.w12"),
        (r"mlp_out", "mlp.w3"),
        (r"^final_norm", "final_layer.norm"),
        (r"^denoiser", "final_layer.linear"),
        (r"^decoder\.", "proj_"),
    ),
    "langflow": (
        (r"^embedding", "vocab_embed.embedding"),
        (r"^merge", "self_cond_proj"),
        (r"^level_embedder\.hidden", "sigma_map.mlp.0"),
        (r"^level_embedder\.out", "sigma_map.mlp.2"),
        (r"^modulation", "output_layer.modulation"),
        (r"^final_norm", "output_layer.norm_final"),
        (r"^unembed_", "output_layer.linear."),
        (r"^block_", "blocks."),
        (r"modulation", "adaLN_modulation"),
        (r"qkv", "attn_qkv"),
        (r"attention_out", "attn_out"),
        (r"mlp_in", "mlp.0"),
        (r"mlp_out", "mlp.2"),
        (r"^", "backbone."),
    ),
}


class _Slot(NamedTuple):
    path: tuple[str, ...]
    shape: tuple[int, ...]


def _slots(model: models.Model) -> dict[str, _Slot]:
    """Our weight for each of their names."""
    slots = {}
    for path, leaf in traverse_util.flatten_dict(models.param_shapes(model)).items():
        name = ".".join(path)
        for pattern, replacement in _RENAMES[models.describe(model)["network"]["family"]]:
            name = re.sub(pattern, replacement, name)
        slots[re.sub(r"\.(kernel|scale)$", ".weight", name)] = _Slot(path, leaf.shape)
    return slots


def _turned(name: str, tensor: np.ndarray) -> np.ndarray:
    """A `.weight` is `[out, in]` in PyTorch and `[in, out]` here."""
    return np.asarray(tensor.T if name.endswith(".weight") else tensor, np.float32, order="C")


def _listed(names: set[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + more


def to_params(model: models.Model, tensors: Tensors) -> Any:
    """The model's weights, every one of them from `tensors`, and every tensor used."""
    slots = _slots(model)
    if missing := set(slots) - set(tensors):
        raise UserError(f"missing tensor {_listed(missing)}")
    if surplus := set(tensors) - set(slots):
        raise UserError(f"surplus tensor {_listed(surplus)}")
    params = {}
    for name, (path, shape) in slots.items():
        params[path] = _turned(name, tensors[name])
        if params[path].shape != shape:
            expected = shape[::-1] if name.endswith(".weight") else shape
            raise UserError(f"tensor {name} has shape {tensors[name].shape}, not {expected}")
        if not np.isfinite(params[path]).all():
            raise UserError(f"tensor {name} is not finite")
    return traverse_util.unflatten_dict(params)


def to_tensors(model: models.Model) -> dict[str, np.ndarray]:
    """The inverse of `to_params`."""
    params = traverse_util.flatten_dict(model.params)
    return {name: _turned(name, np.array(params[s.path])) for name, s in _slots(model).items()}


def _size(tensors: Tensors, *places: tuple[str, int]) -> int:
    """The size that most of these axes have, so that a misshapen tensor cannot set it."""
    if not (present := [(name, axis) for name, axis in places if name in tensors]):
        raise UserError(f"missing tensor {places[0][0]}")
    sizes = [tensors[name].shape[axis] for name, axis in present if tensors[name].ndim > axis]
    if not any(sizes):
        raise UserError(f"tensor {present[0][0]} has shape {tensors[present[0][0]].shape}")
    return max(filter(None, sizes), key=sizes.count)


def _depth(tensors: Tensors) -> int:
    return len({m[1] for name in tensors if (m := re.search(r"blocks\.(\d+)\.(attn|mlp)", name))})


def _heads(width: int, head_width: int, source: str) -> int:
    if width % head_width:
        raise UserError(f"tensor {source} implies heads of {head_width}, in a width of {width}")
    return width // head_width


def elf_network(tensors: Tensors) -> dict[str, Any]:
    """The sizes of an ELF network, read from its weights."""

    def size(*places: tuple[str, int]) -> int:
        return _size(tensors, *places)

    def block(*places: tuple[str, int]) -> int:
        layers = range(max(_depth(tensors), 1))
        return size(*((f"blocks.{i}.{name}", axis) for i in layers for name, axis in places))

    width = block(("norm1.weight", 0), ("norm2.weight", 0), ("attn.proj.bias", 0))
    head_width = block(("attn.q_norm.weight", 0), ("attn.k_norm.weight", 0))
    has_phase = any(name.startswith("phase_") for name in tensors)
    return {
        "family": "elf",
        "latent_dim": size(("proj_bias", 0), ("proj_kernel", 1), ("self_cond_proj.bias", 0)),
        "vocab_size": size(("unembed_kernel", 1), ("unembed_bias", 0)),
        "depth": _depth(tensors),
        "width": width,
        "heads": _heads(width, head_width, "blocks.0.attn.q_norm.weight"),
        "mlp_width": block(("mlp.w3.weight", 1)),
        "bottleneck": size(("text_proj.proj1.weight", 0), ("text_proj.proj2.weight", 1)),
        "time_tokens": size(("t_emb_tokens", 1)),
        "guidance_tokens": size(("self_cond_cfg_tokens", 1)),
        "mode_tokens": size(("mode_tokens", 1)),
        "phase_tokens": size(("phase_emb_tokens", 1)) if has_phase else 0,
    }


def langflow_network(tensors: Tensors) -> dict[str, Any]:
    """The sizes of a LangFlow network, read from its weights."""

    def size(*places: tuple[str, int]) -> int:
        return _size(tensors, *((f"backbone.{name}", axis) for name, axis in places))

    table, head = "vocab_embed.embedding", "output_layer.linear"
    width = size((table, 1), (f"{head}.weight", 1), ("self_cond_proj.weight", 0))
    return {
        "family": "langflow",
        "vocab_size": size((table, 0), (f"{head}.weight", 0), (f"{head}.bias", 0)),
        "depth": _depth(tensors),
        "width": width,
        "heads": _heads(width, 2 * size(("rotary_emb.inv_freq", 0)), "rotary_emb.inv_freq"),
        "cond_width": size(*((f"sigma_map.mlp.{n}", 0) for n in ("0.bias", "2.bias", "2.weight"))),
    }
