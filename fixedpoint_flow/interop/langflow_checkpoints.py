"""The names and shapes of LangFlow's parameters in its authors' checkpoints."""

import json
from pathlib import Path

from fixedpoint_flow.interop import dit_checkpoints
from fixedpoint_flow.interop.importer import Imported, Importer, Tensors
from fixedpoint_flow.models.langflow import LANGFLOW
from fixedpoint_flow.support.errors import UserError

_SWITCHES = ("use_normalized_embedding", "self_conditioning", "use_bias")
_RENAMES = ((r"^merge", "self_cond_proj"), *dit_checkpoints.RENAMES)


def _kinds(tensors: Tensors) -> tuple[str, ...]:
    return ("langflow",) * dit_checkpoints.is_langflow(tensors)


def _describe(tensors: Tensors, file: Path) -> Imported:
    config = file.with_name("config.json")
    settings = json.loads(config.read_text(encoding="utf-8-sig")) if config.is_file() else {}
    if off := [name for name in _SWITCHES if not settings.get(name, True)]:
        raise UserError(f"its config.json turns off {off[0]}, which is not supported")
    network, weights = dit_checkpoints.sizes(tensors), dict(tensors)
    flow = {"noise_scale": 1.0, "times": "gumbel"}
    for name in ("loc", "scale"):
        if (value := weights.pop(f"proposal.{name}", None)) is None or value.size != 1:
            raise UserError(f"missing or misshapen tensor proposal.{name}")
        flow[f"time_{name}"] = value.item()
    del weights["backbone.rotary_emb.inv_freq"]
    weights.pop("proposal.entropy", None)
    found = {"network": network, "flow": flow, "latents": {"kind": "learned"}}
    length = {"length": settings["model_length"]} if "model_length" in settings else {}
    return Imported(found | length, {}, weights)


IMPORTER = Importer(LANGFLOW, _kinds, _describe, _RENAMES)
