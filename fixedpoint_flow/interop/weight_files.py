"""Reading and writing files of named tensors: Lightning checkpoints and safetensors."""

import json
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from fixedpoint_flow.core.types import Tree
from fixedpoint_flow.support import files, hub
from fixedpoint_flow.support.errors import INSTALL_TORCH, UserError, brief
from fixedpoint_flow.support.options import Json

_OURS = "fixedpoint_flow"
# Lightning stores a run's settings and tokenizer beside its parameters.
_SETTINGS = (
    "omegaconf.",
    "transformers.",
    "tokenizers.",
    "typing.Any",
    "builtins.dict",
    "builtins.list",
    "builtins.int",
)


class _Ignored:
    """Replaces a pickled settings object, so that none of its code is imported or run."""

    def __init__(self, *_: object):
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _plain_dict(*_: object) -> dict[object, object]:
    """Replaces a pickled `defaultdict`, since the safe loader stores items only in a plain dict."""
    return {}


class WeightFile(NamedTuple):
    """The content of a checkpoint file.

    Attributes:
      tensors: the parameters by their PyTorch names, usually the EMA.
      step: the training step; 0 if the file does not record it.
      extras: a run's manifest fields, constants and tokenizer, which only `write_lightning` stores.
    """

    tensors: dict[str, np.ndarray]
    step: int
    extras: Json


def locate(name: str) -> Path:
    """Finds a checkpoint file, and downloads it if it is on the Hub.

    Args:
      name: a file, a folder that holds `model.safetensors`, or `owner/model[/file]` on the Hub.

    Returns:
      The path of the local file.

    Raises:
      UserError: if there is no such file.
    """
    files.require_local(name)
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        return hub.model_file(str(path), "model.safetensors")
    parts = name.removeprefix("hf:").split("/", 2)
    names_file = path.suffix.lower() in (".ckpt", ".safetensors")
    local = not name.startswith("hf:") and Path(path.parts[0] if path.parts else ".").exists()
    if local or len(parts) < 2 + names_file:
        raise UserError(f"no such file: {name}")
    model, file = "/".join(parts[:2]), parts[2] if parts[2:] else "model.safetensors"
    weights = hub.model_file(model, file)
    if weights.suffix == ".safetensors":  # An importer looks for the settings beside this file.
        hub.optional_file(model, str(PurePosixPath(file).with_name("config.json")))
    return weights


def _torch() -> ModuleType:
    try:
        import torch
    except ImportError as error:
        raise UserError(f".ckpt files need PyTorch: {INSTALL_TORCH}") from error
    return torch


def _chosen(content: Tree, live: bool) -> Tree:
    """Picks a checkpoint's EMA parameters, or with `live` the live parameters of a DiT.

    ELF stores its EMA by name. MDLM stores a list, in the order of the live parameters.
    """
    if "shadow" in content.get("ema", {}):
        return content["ema"]["shadow"]
    named = {name: value for name, value in content["state_dict"].items() if "backbone." in name}
    named = {name: value for name, value in named.items() if not name.startswith("teacher")}
    if live and named:
        return named
    trained = [name for name in named if not name.endswith("inv_freq")]
    return named | dict(zip(trained, content["ema"]["shadow_params"], strict=True))


def _read_lightning(path: Path, live: bool) -> WeightFile:
    torch = _torch()
    try:
        objects = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        ignored: list[tuple[object, str]] = [
            (_Ignored, name) for name in objects if name.startswith(_SETTINGS)
        ]
        ignored += [(_plain_dict, "collections.defaultdict")]
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(ignored):
            # Mapped, so the encoder and the optimiser's state are never read from disk.
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            "it holds Python objects besides tensors, which are unsafe to load"
        ) from error
    except Exception as error:  # A damaged archive shows as any of several types.
        raise UserError("it is truncated, or not a PyTorch checkpoint") from error
    try:
        tensors = {name: t.detach().float().numpy() for name, t in _chosen(content, live).items()}
    except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
        raise UserError('it has no EMA weights under ["ema"] that fit its network') from error
    ours = content.get(_OURS, {})
    constants = {name: tensor.numpy().copy() for name, tensor in ours.get("constants", {}).items()}
    extras = ours and {**json.loads(ours["json"]), "constants": constants}
    return WeightFile(
        tensors, int(content.get("_my_opt_step", content.get("global_step", 0))), extras
    )


def read(path: Path, *, live: bool = False) -> WeightFile:
    """Reads a `.safetensors` file or a Lightning checkpoint.

    Args:
      path: the file.
      live: whether to read the live parameters of a DiT's Lightning checkpoint, and not their EMA.

    Returns:
      The file's content.

    Raises:
      UserError: if the file is damaged or unsafe to load, or needs PyTorch where that is missing.
    """
    if path.suffix.lower() != ".safetensors":
        return _read_lightning(path, live)
    try:
        return WeightFile(safetensors.numpy.load_file(path), 0, {})
    except (safetensors.SafetensorError, TypeError) as error:
        raise UserError(f"it is truncated, or not safetensors: {brief(error)}") from error


def write_lightning(path: Path, weights: WeightFile) -> None:
    """Writes a Lightning checkpoint.

    Args:
      path: the file to write.
      weights: the content. Its tensors are stored as both the live and the EMA parameters.
    """
    torch = _torch()

    def converted(arrays: Mapping[str, np.ndarray]) -> dict[str, object]:
        return {name: torch.from_numpy(np.array(array)) for name, array in arrays.items()}

    tensors, extras = converted(weights.tensors), dict(weights.extras)
    content = {
        "state_dict": {f"model.{name}": tensor for name, tensor in tensors.items()},
        "ema": {"decay": 0.9999, "shadow": tensors},
        "_my_opt_step": weights.step,
        _OURS: {"constants": converted(extras.pop("constants")), "json": json.dumps(extras)},
    }
    with files.staged(path) as draft, draft.open("wb") as file:
        torch.save(content, file)
