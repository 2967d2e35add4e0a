"""Reading and writing files of named tensors: Lightning checkpoints and safetensors."""

import json
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from fixedpoint_flow import files, hub
from fixedpoint_flow.errors import UserError, brief
from fixedpoint_flow.options import Json

_OURS = "fixedpoint_flow"


class WeightFile(NamedTuple):
    """EMA weights; the training step; and `extras`, which only `write_lightning` stores."""

    tensors: dict[str, np.ndarray]
    step: int
    extras: Json


def locate(name: str) -> Path:
    """The file that a path, a folder, `owner/model` or `owner/model/file` on the Hub names."""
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
    return hub.model_file("/".join(parts[:2]), parts[2] if parts[2:] else "model.safetensors")


def _torch() -> ModuleType:
    try:
        import torch
    except ImportError as error:
        raise UserError(".ckpt files need the torch extra: pip install '.[torch]'") from error
    return torch


def _read_lightning(path: Path) -> WeightFile:
    torch = _torch()
    try:
        with warnings.catch_warnings(action="ignore"):
            # Mapped, so the encoder and the optimiser's state are never read from disk.
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            "it holds Python objects besides tensors, which are unsafe to load"
        ) from error
    except Exception as error:  # A damaged archive shows as any of several types.
        raise UserError("it is truncated, or not a PyTorch checkpoint") from error
    try:
        shadow = content["ema"]["shadow"]
        tensors = {name: tensor.detach().float().numpy() for name, tensor in shadow.items()}
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise UserError('it has no EMA weights under ["ema"]["shadow"]') from error
    ours = content.get(_OURS, {})
    constants = {name: tensor.numpy().copy() for name, tensor in ours.get("constants", {}).items()}
    extras = ours and {**json.loads(ours["json"]), "constants": constants}
    return WeightFile(tensors, int(content.get("_my_opt_step", 0)), extras)


def read(path: Path) -> WeightFile:
    """The weights in a `.safetensors` file, or the EMA weights in a Lightning checkpoint."""
    if path.suffix.lower() != ".safetensors":
        return _read_lightning(path)
    try:
        return WeightFile(safetensors.numpy.load_file(path), 0, {})
    except (safetensors.SafetensorError, TypeError) as error:
        raise UserError(f"it is truncated, or not safetensors: {brief(error)}") from error


def write_lightning(path: Path, weights: WeightFile) -> None:
    """Writes a checkpoint whose live and EMA weights are both `weights.tensors`."""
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
