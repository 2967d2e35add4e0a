"""Importing the PyTorch checkpoints of MDLM's transformer, and of the methods that reuse it."""

import functools
import re
from pathlib import Path

from fixedpoint_flow.interop import layouts
from fixedpoint_flow.interop.importer import Imported, Importer, Tensors
from fixedpoint_flow.models.base import Family
from fixedpoint_flow.models.dit import DIT, ONE_HOT
from fixedpoint_flow.support.options import Json

RENAMES = (
    (r"^embedding", "vocab_embed.embedding"),
    (r"^level_embedder", "sigma_map.mlp"),
    (r"^end_embedder", "sigma_map_prime.mlp"),
    (r"^latent", "latent_projection"),
    (r"\.hidden\.", ".0."),
    (r"\.out\.", ".2."),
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
)
_EXTRAS = {"jumps": "sigma_map_prime.", "mixture": "latent_projection."}


def _has(tensors: Tensors, part: str) -> bool:
    return any(part in name for name in tensors)


def is_langflow(tensors: Tensors) -> bool:
    """Tells whether a checkpoint is LangFlow's.

    Args:
      tensors: a checkpoint's tensors, by name.

    Returns:
      True if it has a tensor that LangFlow adds to the transformer.
    """
    return _has(tensors, "backbone.self_cond_proj.") or "proposal.loc" in tensors


def sizes(tensors: Tensors) -> Json:
    """Reads the sizes of the transformer from the shapes of its tensors.

    Args:
      tensors: a checkpoint's tensors, by name.

    Returns:
      The network's size fields. `vocab_size` counts every row of the embedding table.
    """

    def size(*places: tuple[str, int]) -> int:
        return layouts.size(tensors, *((f"backbone.{name}", axis) for name, axis in places))

    table, head = "vocab_embed.embedding", "output_layer.linear"
    width = size((table, 1), (f"{head}.weight", 1), ("output_layer.norm_final.weight", 0))
    return {
        "vocab_size": size((table, 0), (f"{head}.weight", 0), (f"{head}.bias", 0)),
        "depth": layouts.depth(tensors),
        "width": width,
        "heads": layouts.heads(width, 2 * size(("rotary_emb.inv_freq", 0)), "rotary_emb.inv_freq"),
        "cond_width": size(*((f"sigma_map.mlp.{n}", 0) for n in ("0.bias", "2.bias", "2.weight"))),
    }


def _kinds(by_extra: dict[str, tuple[str, ...]], tensors: Tensors) -> tuple[str, ...]:
    if is_langflow(tensors) or not _has(tensors, "sigma_map.mlp."):
        return ()
    extra = next((field for field, part in _EXTRAS.items() if _has(tensors, part)), "")
    return by_extra.get(extra, ())


def _describe(capped: bool, tensors: Tensors, file: Path) -> Imported:
    weights = {
        re.sub(r"^(backbone\.)*", "backbone.", name.replace("_orig_mod.", "")): tensor
        for name, tensor in tensors.items()
    }
    network = sizes(weights) | {field: _has(weights, part) for field, part in _EXTRAS.items()}
    network |= {"vocab_size": network["vocab_size"] - 1, "capped": capped}
    del weights["backbone.rotary_emb.inv_freq"]
    return Imported({"network": network, "flow": {}, "latents": {"kind": "none"}}, {}, weights)


def _importer(family: Family, by_extra: dict[str, tuple[str, ...]], *, capped: bool) -> Importer:
    kinds, describe = functools.partial(_kinds, by_extra), functools.partial(_describe, capped)
    return Importer(family, kinds, describe, RENAMES)


OF_TOKENS = _importer(
    DIT, {"": ("mdlm", "sdtt", "duo", "dcd"), "mixture": ("mdlm_di4c", "duo_di4c")}, capped=False
)
OF_FLOWS = _importer(ONE_HOT, {"": ("flm",), "jumps": ("fmlm",)}, capped=True)
