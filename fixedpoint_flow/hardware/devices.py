"""The devices of a job, and how arrays lie across them."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fixedpoint_flow.core.types import Tree
from fixedpoint_flow.hardware import chips, memory
from fixedpoint_flow.support.errors import UserError

AXIS = "data"
WHOLE, SPLIT = PartitionSpec(), PartitionSpec(AXIS)


def make_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    """A line of devices: by default those of this process."""
    return Mesh(np.array(jax.local_devices() if devices is None else devices), (AXIS,))


def along(mesh: Mesh, axis: int | None) -> NamedSharding:
    """Split along one axis of the array, or copied to every device for None."""
    return NamedSharding(mesh, PartitionSpec(*([] if axis is None else [None] * axis + [AXIS])))


def copied(tree: Tree, mesh: Mesh) -> Tree:
    """The shapes and types of a tree's arrays, as they would be with a copy on every device."""
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=along(mesh, None)), tree
    )


def on_each(
    function: Callable[..., Tree], mesh: Mesh, *specs: PartitionSpec, results: PartitionSpec
) -> Callable[..., Tree]:
    """`function` of each device's own part of the arguments. Devices exchange only what it asks."""
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=results, check_vma=False)


def rows_at_a_time(length: int, tokens: int = 1024) -> int:
    """The rows that make about `tokens` on a CPU, for its caches, and 16 times that elsewhere."""
    return max(1, tokens * (1 if chips.on_cpu() else 16) // length)


@functools.lru_cache(maxsize=64)
def over_rows(function: Callable[..., Tree], mesh: Mesh, **static: Hashable) -> jax.stages.Wrapped:
    """`function(shared, rows, **static)`, compiled so that each device takes its share of rows."""
    spread = on_each(functools.partial(function, **static), mesh, WHOLE, SPLIT, results=SPLIT)
    return jax.jit(spread, compiler_options=chips.xla_options())


def _require_room(program: jax.stages.Compiled, rows: int, mesh: Mesh) -> None:
    """An accelerator would refuse the allocation. A CPU would be killed for it."""
    sizes = program.memory_analysis()
    if sizes and (needed := sizes.temp_size_in_bytes * mesh.size) > memory.most_bytes():
        raise UserError(
            f"{rows} row(s) at a time need {needed / 1e9:,.0f} GB, and this job can take "
            f"{memory.most_bytes() / 1e9:,.0f} GB; use a smaller length or batch_size"
        )


def map_rows(
    function: Callable[..., Tree], shared: Tree, rows: Tree, batch_size: int, **static: Hashable
) -> Tree:
    """`function(shared, batch, **static)` over the first axis of `rows`, on all devices.

    `function` is pure and treats rows independently. Batches are of one size, at most
    `batch_size` rows a device, and the results come back joined, as NumPy arrays.
    """
    count, processes = len(jax.tree.leaves(rows)[0]), jax.process_count()
    share = math.ceil(count / processes)
    mesh = make_mesh(jax.local_devices()[:share])
    batches = math.ceil(share / (batch_size * mesh.size))
    size = math.ceil(share / (batches * mesh.size)) * mesh.size
    compiled = over_rows(function, mesh, **static)
    shared = jax.device_put(shared, along(mesh, None))
    results = []
    for start in range(0, share, size):
        chosen = np.minimum(jax.process_index() * share + start + np.arange(size), count - 1)
        batch = jax.tree.map(lambda a, chosen=chosen: np.asarray(a)[chosen], rows)
        batch = jax.device_put(batch, along(mesh, 0))
        if start == 0 and chips.on_cpu():
            _require_room(compiled.lower(shared, batch).compile(), size, mesh)
        results.append(jax.device_get(compiled(shared, batch)))
    mine = jax.tree.map(lambda *parts: np.concatenate(parts)[:share], *results)
    joined = mine if processes == 1 else multihost_utils.process_allgather(mine, tiled=True)
    return jax.tree.map(lambda a: a[:count], joined)
