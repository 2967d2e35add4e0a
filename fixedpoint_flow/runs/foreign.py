"""Runs from the authors' checkpoints, and checkpoints for the authors' code."""

import json
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow import presets
from fixedpoint_flow.data import latents, tokenizer
from fixedpoint_flow.errors import UserError
from fixedpoint_flow.runs import layouts, models, weight_files
from fixedpoint_flow.runs import run as runs
from fixedpoint_flow.runs.run import Run

_GPT2_TOKENS, _GPT2_LARGE_WIDTH, _PAPER_LENGTH = 50257, 1280, 1024
_CARRIED = ("kind", "flow", "latents", "length", "sample", "eval_steps", "tokenizer")
_LANGFLOW_SWITCHES = ("use_normalized_embedding", "self_conditioning", "use_bias")


def _require_kind(weights: weight_files.WeightFile, kind: str) -> None:
    names = weights.tensors
    possible: tuple[str, ...]
    if weights.extras:
        possible = (weights.extras["manifest"]["kind"],)
    elif any(name.startswith("backbone.") for name in names):
        possible = ("langflow",)
    elif any(name.startswith("phase_") for name in names):
        possible = ("elf_star", "offline")
    else:
        possible = ("teacher", "online")
    if kind not in possible:
        raise UserError(f"its weights are of kind {' or '.join(possible)}, not {kind}")


def _describe_elf(tensors: dict[str, np.ndarray]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    network = layouts.elf_network(tensors)
    if (network["latent_dim"], network["vocab_size"]) != (_GPT2_LARGE_WIDTH, _GPT2_TOKENS):
        return {"network": network, "flow": {}, "latents": {"kind": "unknown"}}, {}
    entry = {"kind": "contextual", "encoder": latents.PAPER_ENCODER}
    scale = {"mean": latents.PAPER_MEAN, "std": latents.PAPER_STD}
    constants = {name: np.asarray(value, np.float32) for name, value in scale.items()}
    return {"network": network, "flow": {}, "latents": entry}, constants


def _describe_langflow(tensors: dict[str, np.ndarray], config: Path) -> dict[str, Any]:
    """Also takes out of `tensors` those that are not weights of the network."""
    settings = json.loads(config.read_text(encoding="utf-8-sig")) if config.is_file() else {}
    if off := [name for name in _LANGFLOW_SWITCHES if not settings.get(name, True)]:
        raise UserError(f"its config.json turns off {off[0]}, which is not supported")
    network = layouts.langflow_network(tensors)
    flow = {"noise_scale": 1.0, "times": "gumbel"}
    for name in ("loc", "scale"):
        if (value := tensors.pop(f"proposal.{name}", None)) is None or value.size != 1:
            raise UserError(f"missing or misshapen tensor proposal.{name}")
        flow[f"time_{name}"] = value.item()
    del tensors["backbone.rotary_emb.inv_freq"]
    tensors.pop("proposal.entropy", None)
    length = settings.get("model_length", _PAPER_LENGTH)
    return {"network": network, "flow": flow, "latents": {"kind": "learned"}, "length": length}


def _convert(path: Path, kind: str, length: int | None) -> Run:
    weights = weight_files.read(path)
    _require_kind(weights, kind)
    constants: dict[str, np.ndarray] = {}
    if kind == "langflow":
        found = _describe_langflow(weights.tensors, path.with_name("config.json"))
    else:
        found, constants = _describe_elf(weights.tensors)
    vocab_size, stage = found["network"]["vocab_size"], getattr(presets, kind)("paper")
    found = {
        "length": _PAPER_LENGTH,
        "sample": stage.sample.to_dict(),
        "eval_steps": list(stage.eval_steps),
        "tokenizer": tokenizer.GPT2 if vocab_size == _GPT2_TOKENS else "",
        **found,
        **weights.extras.get("manifest", {}),
    }
    constants["vocabulary"] = np.arange(vocab_size, dtype=np.int32)
    constants = weights.extras.get("constants", constants)
    model = models.build(found, None, constants.get("table"))
    params = layouts.to_params(model, weights.tensors)
    digest = runs.digest(params)
    manifest = {
        "format": runs.FORMAT,
        "id": f"{kind}-{digest[:10]}",
        "name": kind,
        "kind": kind,
        "step": weights.step,
        "digest": digest,
        "teacher": None,
        "imported": path.name,
        **found,
        **models.describe(model),
        "length": length or found["length"],
        "precision": "auto",
        "versions": runs.versions(),
    }
    model = model.replace(params=jax.tree.map(jnp.asarray, params))
    return Run(model, manifest, constants, weights.extras.get("tokenizer_json", ""))


def import_checkpoint(path: str | os.PathLike[str], *, kind: str, length: int | None = None) -> Run:
    """Reads the EMA weights of an official checkpoint. Every size comes from the file.

    Args:
      path: a Lightning `.ckpt` (needs torch) or a `.safetensors` file, a folder that holds
        `model.safetensors`, or `owner/model[/file]` on the Hugging Face Hub.
      kind: teacher, elf_star, offline, online or langflow.
      length: tokens a sample. ELF's files do not record it; the default is the paper's 1024.

    Raises:
      ValueError: if a tensor is missing, surplus or misshapen, or the file is of another kind.
    """
    if kind not in runs.KINDS:
        raise UserError(f"unknown kind {kind!r}; choose from {', '.join(runs.KINDS)}")
    file = weight_files.locate(os.fspath(path))
    try:
        return _convert(file, kind, length)
    except (UserError, json.JSONDecodeError) as error:
        raise UserError(f"cannot import {path}: {error}") from error


def export_checkpoint(run: Run, path: Path) -> None:
    """Writes a Lightning checkpoint that the official ELF network loads strictly."""
    network = run.manifest["network"]
    if network["family"] != "elf":
        raise UserError("only ELF networks can be exported, and this run is a LangFlow")
    needs = {
        "network.decoder=head": network["decoder"] == "head",
        "network.time_scale=1": network["time_scale"] == 1,
        "network.mode_tokens above 0": network["mode_tokens"] > 0,
        "network.broadcast=False": not network["broadcast"],
        "flow.warp=False": not run.model.flow.warp,
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise UserError(
            f"the official network cannot compute this model; its teacher needs {', '.join(unmet)}"
        )
    if path.exists():
        raise UserError(f"{path} already exists; choose a new file")
    extras = {
        "manifest": {name: run.manifest[name] for name in _CARRIED if name in run.manifest},
        "constants": run.constants,
        "tokenizer_json": run.tokenizer_json,
    }
    tensors = layouts.to_tensors(run.model)
    weight_files.write_lightning(
        path, weight_files.WeightFile(tensors, run.manifest["step"], extras)
    )
