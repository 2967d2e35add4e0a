"""Between our weights and the named tensors of a PyTorch checkpoint."""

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
    """Our weight for each of their names."""
    slots = {}
    for path, leaf in traverse_util.flatten_dict(model.abstract_params()).items():
        name = ".".join(path)
        for pattern, replacement in importer.renames:
            name = re.sub(pattern, replacement, name)
        slots[re.sub(r"\.(kernel|scale)$", ".weight", name)] = _Slot(path, leaf.shape)
    return slots


def _turned(name: str, tensor: np.ndarray) -> np.ndarray:
    """A `.weight` is `[out, in]` in PyTorch and `[in, out]` here."""
    return np.asarray(tensor.T if name.endswith(".weight") else tensor, np.float32, order="C")


def _listed(names: set[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + more


def to_params(model: Model, importer: Importer, tensors: Tensors) -> Tree:
    """The model's weights, every one of them from `tensors`, and every tensor used."""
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
    """The inverse of `to_params`."""
    params = traverse_util.flatten_dict(model.params)
    slots = _slots(model, importer)
    return {name: _turned(name, np.array(params[slot.path])) for name, slot in slots.items()}


def size(tensors: Tensors, *places: tuple[str, int]) -> int:
    """The size that most of these axes have, so that a misshapen tensor cannot set it."""
    if not (present := [(name, axis) for name, axis in places if name in tensors]):
        raise UserError(f"missing tensor {places[0][0]}")
    sizes = [tensors[name].shape[axis] for name, axis in present if tensors[name].ndim > axis]
    if not any(sizes):
        raise UserError(f"tensor {present[0][0]} has shape {tensors[present[0][0]].shape}")
    return max(filter(None, sizes), key=sizes.count)


def depth(tensors: Tensors) -> int:
    """The count of blocks."""
    return len({m[1] for name in tensors if (m := re.search(r"blocks\.(\d+)\.(attn|mlp)", name))})


def heads(width: int, head_width: int, source: str) -> int:
    """The count of heads, whose width was read from the tensor `source`."""
    if width % head_width:
        raise UserError(f"tensor {source} implies heads of {head_width}, in a width of {width}")
    return width // head_width
