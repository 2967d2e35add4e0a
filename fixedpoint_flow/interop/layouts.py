"""Converting between a model's parameters and the named tensors of a PyTorch checkpoint."""

import re
from typing import NamedTuple

import numpy as np
from flax import traverse_util

from fixedpoint_flow.core.types import Tree
from fixedpoint_flow.interop.importer import Importer, Tensors
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.support.errors import UserError


class _Slot(NamedTuple):
    path: tuple[str, ...]
    shape: tuple[int, ...]


def _slots(model: Model, importer: Importer) -> dict[str, _Slot]:
    """Maps the name of each PyTorch tensor to the path and shape of its parameter."""
    slots = {}
    for path, leaf in traverse_util.flatten_dict(model.abstract_params()).items():
        name = ".".join(path)
        for pattern, replacement in importer.renames:
            name = re.sub(pattern, replacement, name)
        slots[re.sub(r"\.(kernel|scale)$", ".weight", name)] = _Slot(path, leaf.shape)
    return slots


def _turned(name: str, tensor: np.ndarray) -> np.ndarray:
    """Converts to float32, and transposes a `.weight`: `[out, in]` in PyTorch, `[in, out]` here."""
    return np.asarray(tensor.T if name.endswith(".weight") else tensor, np.float32, order="C")


def _listed(names: set[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + more


def to_params(model: Model, importer: Importer, tensors: Tensors) -> Tree:
    """Converts a checkpoint's tensors to a model's parameters.

    Args:
      model: the model, which needs no parameters.
      importer: the importer of its family.
      tensors: a checkpoint's tensors, by name.

    Returns:
      The parameters, as a tree of NumPy arrays.

    Raises:
      UserError: if a tensor is missing, surplus, misshapen or not finite.
    """
    slots = _slots(model, importer)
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


def to_tensors(model: Model, importer: Importer) -> dict[str, np.ndarray]:
    """Converts a model's parameters to a checkpoint's tensors, as the inverse of `to_params`.

    Args:
      model: the model.
      importer: the importer of its family.

    Returns:
      The tensors, by their PyTorch names.
    """
    params = traverse_util.flatten_dict(model.params)
    slots = _slots(model, importer)
    return {name: _turned(name, np.array(params[slot.path])) for name, slot in slots.items()}


def size(tensors: Tensors, *places: tuple[str, int]) -> int:
    """Reads one size from several tensors, so that a single misshapen tensor cannot set it.

    Args:
      tensors: a checkpoint's tensors, by name.
      *places: pairs of a tensor's name and the axis that should have this size.

    Returns:
      The size that most of those axes have.

    Raises:
      UserError: if none of the tensors is present with such an axis.
    """
    if not (present := [(name, axis) for name, axis in places if name in tensors]):
        raise UserError(f"missing tensor {places[0][0]}")
    sizes = [tensors[name].shape[axis] for name, axis in present if tensors[name].ndim > axis]
    if not any(sizes):
        raise UserError(f"tensor {present[0][0]} has shape {tensors[present[0][0]].shape}")
    return max(filter(None, sizes), key=sizes.count)


def depth(tensors: Tensors) -> int:
    """Counts the transformer blocks of a checkpoint.

    Args:
      tensors: a checkpoint's tensors, by name.

    Returns:
      The number of blocks that have attention or MLP tensors.
    """
    return len({m[1] for name in tensors if (m := re.search(r"blocks\.(\d+)\.(attn|mlp)", name))})


def heads(width: int, head_width: int, source: str) -> int:
    """Counts the attention heads.

    Args:
      width: the width of the network.
      head_width: the width of one head.
      source: the tensor that `head_width` was read from, for the error message.

    Returns:
      The number of heads.

    Raises:
      UserError: if `head_width` does not divide `width`.
    """
    if width % head_width:
        raise UserError(
            f"tensor {source} implies a head width of {head_width}, which does not divide {width}"
        )
    return width // head_width
