"""Importing the authors' checkpoints as runs, and exporting runs for the authors' code."""

import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow import presets
from fixedpoint_flow.data import tokenizer
from fixedpoint_flow.interop import (
    dit_checkpoints,
    elf_checkpoints,
    langflow_checkpoints,
    layouts,
    weight_files,
)
from fixedpoint_flow.interop.importer import Importer
from fixedpoint_flow.methods import registry
from fixedpoint_flow.methods.base import Method
from fixedpoint_flow.runs import manifest as manifests
from fixedpoint_flow.runs import run as runs
from fixedpoint_flow.runs.manifest import Manifest
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import UserError

_GPT2_TOKENS, _PAPER_LENGTH = 50257, 1024
_CARRIED = (
    *("kind", "flow", "latents", "encoder_content", "length", "prompts"),
    *("sample", "eval_steps", "tokenizer", "end_token"),
)


IMPORTERS = {
    importer.family.name: importer
    for importer in (
        elf_checkpoints.IMPORTER,
        langflow_checkpoints.IMPORTER,
        dit_checkpoints.OF_TOKENS,
        dit_checkpoints.OF_FLOWS,
    )
}


def _importer(weights: weight_files.WeightFile, kind: str) -> Importer:
    """Finds the importer of a file's tensors, and refuses a file that cannot be of this kind."""
    by_kind = {
        possible: importer
        for importer in IMPORTERS.values()
        for possible in importer.kinds(weights.tensors)
    }
    if not by_kind:
        raise UserError("its tensors are of no network that can be imported")
    kinds = [weights.extras["manifest"]["kind"]] if weights.extras else list(by_kind)
    if kind not in kinds:
        raise UserError(f"its weights are of kind {' or '.join(kinds)}, not {kind}")
    return by_kind.get(kind) or next(iter(by_kind.values()))


def _convert(path: Path, method: Method, length: int | None) -> Run:
    stage = presets.stage("paper", method)
    weights = weight_files.read(path, live=stage.ema == 0)
    importer = _importer(weights, method.kind)
    found, constants, tensors = importer.describe(weights.tensors, path)
    vocab_size = found["network"]["vocab_size"]
    found = {
        "length": _PAPER_LENGTH,
        "sample": stage.sample.to_dict(),
        "eval_steps": stage.eval_steps,
        "tokenizer": tokenizer.GPT2 if vocab_size == _GPT2_TOKENS else "",
        **found,
        **weights.extras.get("manifest", {}),
    }
    constants["vocabulary"] = np.arange(vocab_size, dtype=np.int32)
    constants = weights.extras.get("constants", constants)
    model = importer.family.build(found["network"], found["flow"], constants.get("table"))
    params = layouts.to_params(model, importer, tensors)
    digest = runs.digest(params)
    found |= model.describe() | {"kind": method.kind, "length": length or found["length"]}
    manifest = Manifest(
        id=f"{method.kind}-{digest[:10]}",
        name=method.kind,
        step=weights.step,
        digest=digest,
        imported=path.name,
        versions=manifests.versions(),
        **found,
    )
    run = Run(
        model, manifest.to_json(), constants, method, weights.extras.get("tokenizer_json", "")
    )
    return run.with_params(jax.tree.map(jnp.asarray, params))


def import_checkpoint(path: str | os.PathLike[str], *, kind: str, length: int | None = None) -> Run:
    """Reads the EMA parameters of an official checkpoint. Every size comes from the file.

    Args:
      path: a Lightning `.ckpt` (needs torch) or a `.safetensors` file, a folder that holds
        `model.safetensors`, or `owner/model[@revision][/file]` on the Hugging Face Hub.
      kind: teacher, elf_star, offline, online, langflow, or the kind of a baseline, such as mdlm.
      length: the number of tokens in a sample. ELF's files do not record it; the default is the
        paper's 1024.

    Returns:
      The `Run`, which is not yet stored.

    Raises:
      ValueError: if a tensor is missing, surplus or misshapen, or the file is of another kind.
    """
    method, file = registry.find(kind), weight_files.locate(os.fspath(path))
    try:
        return _convert(file, method, length)
    except (UserError, json.JSONDecodeError) as error:
        raise UserError(f"cannot import {path}: {error}") from error


def export_checkpoint(run: Run, path: Path) -> None:
    """Writes a Lightning checkpoint that the official ELF network loads strictly.

    Args:
      run: a run of a built-in method, with an ELF network.
      path: the file to write, which must not exist.

    Raises:
      UserError: if the official network cannot compute the model, or the file cannot be written.
    """
    importer = IMPORTERS.get(run.model.family.name)
    if run.metadata.code or not (importer and importer.check_export):
        raise UserError(
            f"only ELF networks of our methods can be exported, and this run is a {run.kind} "
            f"of the family {run.model.family.name}"
        )
    importer.check_export(run.model)
    files.require_writable(path)
    if path.exists():
        raise UserError(f"{path} already exists; choose a new file")
    carried = {name: run.manifest[name] for name in _CARRIED if name in run.manifest}
    if run.metadata.data:
        carried["data"] = {"packing": run.task.name}
    extras = {
        "manifest": carried,
        "constants": run.constants,
        "tokenizer_json": run.tokenizer_json,
    }
    tensors = layouts.to_tensors(run.model, importer)
    weight_files.write_lightning(path, weight_files.WeightFile(tensors, run.metadata.step, extras))
