"""The devices of a job, and how arrays lie across them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "data"


def make_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """A line of devices: by default those of this process."""
    return Mesh(np.array(jax.local_devices() if devices is None else devices), (AXIS,))


def along(mesh: Mesh, axis: int | None) -> NamedSharding:
    """Split along one axis of the array, or copied to every device for None."""
    return NamedSharding(mesh, PartitionSpec(*([] if axis is None else [None] * axis + [AXIS])))


def compute_dtype(precision: str = "auto") -> Any:
    """The type that a precision setting names. "auto" is bfloat16 on accelerators."""
    if precision == "auto":
        precision = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return jnp.dtype(precision)


def map_rows(function: Callable[..., Any], shared: Any, rows: Any, batch_size: int) -> Any:
    """`function(shared, batch)` over the first axis of `rows`, on this process's devices.

    `function` is compiled and treats rows independently. Batches are of one size, at most
    `batch_size` rows a device, and the results come back joined, as NumPy arrays.
    """
    count = len(jax.tree.leaves(rows)[0])
    mesh = make_mesh(jax.local_devices()[:count])
    batches = math.ceil(count / (batch_size * mesh.size))
    size = math.ceil(count / (batches * mesh.size)) * mesh.size
    shared = jax.device_put(shared, along(mesh, None))
    results = []
    for start in range(0, count, size):
        chosen = np.minimum(start + np.arange(size), count - 1)
        batch = jax.tree.map(lambda a, chosen=chosen: np.asarray(a)[chosen], rows)
        results.append(jax.device_get(function(shared, jax.device_put(batch, along(mesh, 0)))))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)
