"""The names and shapes of ELF's parameters in the authors' checkpoints."""

from pathlib import Path

import numpy as np

from fixedpoint_flow.interop import layouts
from fixedpoint_flow.interop.importer import Imported, Importer, Tensors
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.models.elf import ELF
from fixedpoint_flow.spaces.base import PAPER_ENCODER, PAPER_MEAN, PAPER_STD
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json

_PAPER_SIZES = {"latent_dim": 1280, "vocab_size": 50257}
_RENAMES = (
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
)


def _kinds(tensors: Tensors) -> tuple[str, ...]:
    if any(name.startswith("backbone.") for name in tensors):
        return ()
    has_phase = any(name.startswith("phase_") for name in tensors)
    return ("elf_star", "offline") if has_phase else ("teacher", "online")


def _network(tensors: Tensors) -> Json:
    """Reads the sizes of an ELF network from the shapes of its tensors."""

    def size(*places: tuple[str, int]) -> int:
        return layouts.size(tensors, *places)

    def block(*places: tuple[str, int]) -> int:
        layers = range(max(layouts.depth(tensors), 1))
        return size(*((f"blocks.{i}.{name}", axis) for i in layers for name, axis in places))

    width = block(("norm1.weight", 0), ("norm2.weight", 0), ("attn.proj.bias", 0))
    head_width = block(("attn.q_norm.weight", 0), ("attn.k_norm.weight", 0))
    has_phase = any(name.startswith("phase_") for name in tensors)
    return {
        "latent_dim": size(("proj_bias", 0), ("proj_kernel", 1), ("self_cond_proj.bias", 0)),
        "vocab_size": size(("unembed_kernel", 1), ("unembed_bias", 0)),
        "depth": layouts.depth(tensors),
        "width": width,
        "heads": layouts.heads(width, head_width, "blocks.0.attn.q_norm.weight"),
        "mlp_width": block(("mlp.w3.weight", 1)),
        "bottleneck": size(("text_proj.proj1.weight", 0), ("text_proj.proj2.weight", 1)),
        "time_tokens": size(("t_emb_tokens", 1)),
        "guidance_tokens": size(("self_cond_cfg_tokens", 1)),
        "mode_tokens": size(("mode_tokens", 1)),
        "phase_tokens": size(("phase_emb_tokens", 1)) if has_phase else 0,
    }


def _describe(tensors: Tensors, file: Path) -> Imported:
    """Describes an ELF file. It names no latents, so at the paper's sizes it gets the paper's."""
    found = {"network": _network(tensors), "flow": {}, "latents": {"kind": "unknown"}}
    if not _PAPER_SIZES.items() <= found["network"].items():
        return Imported(found, {}, tensors)
    found["latents"] = {"kind": "contextual", "encoder": PAPER_ENCODER}
    scale = {"mean": PAPER_MEAN, "std": PAPER_STD}
    return Imported(found, {k: np.asarray(v, np.float32) for k, v in scale.items()}, tensors)


def _check_export(model: Model) -> None:
    needs = {
        "network.decoder=head": model.head.is_official,
        "network.time_scale=1": model.network.time_scale == 1,
        "network.mode_tokens above 0": model.network.mode_tokens > 0,
        "network.broadcast=False": not model.network.broadcast,
        "network.window=0": not model.network.window,
        "network.tied=False": not model.network.tied,
        "flow.warp=False": not model.flow.warp,
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise UserError(
            f"the official network cannot compute this model; its teacher needs {', '.join(unmet)}"
        )


IMPORTER = Importer(ELF, _kinds, _describe, _RENAMES, _check_export)
