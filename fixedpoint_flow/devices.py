"""The devices of a job, and how arrays lie across them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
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


def rows_at_a_time(length: int, tokens: int = 1024) -> int:
    """The rows that make about `tokens` on a CPU, for its caches, and 32 times that elsewhere."""
    return max(1, tokens * (1 if jax.default_backend() == "cpu" else 32) // length)


def map_rows(function: Callable[..., Any], shared: Any, rows: Any, batch_size: int) -> Any:
    """`function(shared, batch)` over the first axis of `rows`, on the devices of all processes.

    `function` is compiled and treats rows independently. Batches are of one size, at most
    `batch_size` rows a device, and the results come back joined, as NumPy arrays.
    """
    if jax.process_count() == 1:
        return _map_here(function, shared, rows, batch_size)
    count = len(jax.tree.leaves(rows)[0])
    share = math.ceil(count / jax.process_count())
    mine = np.minimum(jax.process_index() * share + np.arange(share), count - 1)
    results = _map_here(function, shared, jax.tree.map(lambda a: a[mine], rows), batch_size)
    return jax.tree.map(lambda a: a[:count], multihost_utils.process_allgather(results, tiled=True))


def _map_here(function: Callable[..., Any], shared: Any, rows: Any, batch_size: int) -> Any:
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
