"""The devices of a job, and how arrays lie across them."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import cast

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fixedpoint_flow.core import chips
from fixedpoint_flow.core.types import Tree
from fixedpoint_flow.hardware import memory, xla
from fixedpoint_flow.support.errors import UserError

AXIS = "data"
WHOLE, SPLIT = PartitionSpec(), PartitionSpec(AXIS)


def make_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Builds a one-dimensional mesh, whose axis is named `AXIS`.

    Args:
      devices: the devices, by default those of this process.

    Returns:
      The mesh.
    """
    return Mesh(np.array(jax.local_devices() if devices is None else devices), (AXIS,))


def along(mesh: Mesh, axis: int | None) -> NamedSharding:
    """Builds the sharding that splits one axis of an array over the devices.

    Args:
      mesh: a mesh from `make_mesh`.
      axis: the array's axis to split, or None to replicate the array on every device.

    Returns:
      The sharding.
    """
    return NamedSharding(mesh, PartitionSpec(*([] if axis is None else [None] * axis + [AXIS])))


def copied(tree: Tree, mesh: Mesh) -> Tree:
    """Describes a tree's arrays as replicated on every device, without making any array.

    Args:
      tree: arrays, or their shapes and types.
      mesh: a mesh from `make_mesh`.

    Returns:
      A tree of `jax.ShapeDtypeStruct` with replicated shardings.
    """
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=along(mesh, None)), tree
    )


def on_each(
    function: Callable[..., Tree], mesh: Mesh, *specs: PartitionSpec, results: PartitionSpec
) -> Callable[..., Tree]:
    """Makes a function run on each device's own shard of its arguments.

    Devices communicate only through the collectives that `function` calls.

    Args:
      function: a function of the shards.
      mesh: a mesh from `make_mesh`.
      *specs: for each argument, `WHOLE` if it is replicated or `SPLIT` if its first axis is split.
      results: how the results are sharded, in the same terms.

    Returns:
      A function of the whole arrays.
    """
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=results, check_vma=False)


def mean_over(tree: Tree) -> Tree:
    """Averages arrays over the devices. Call it within `on_each`.

    Args:
      tree: this device's arrays.

    Returns:
      Their means, on every device.
    """
    if not chips.on_cpu() or jax.lax.axis_size(AXIS) == 1:
        return jax.lax.pmean(tree, AXIS)
    # CPU devices exchange one long vector ten times as fast as the same numbers in many arrays.
    vector, restore = ravel_pytree(tree)
    return restore(jax.lax.pmean(vector, AXIS))


def rows_at_a_time(length: int, tokens: int = 1024) -> int:
    """Chooses a batch size that suits the current chip.

    Args:
      length: the tokens in a row.
      tokens: the tokens in a batch on a CPU, which suits its caches. Other chips take 16 times
        more.

    Returns:
      The rows in a batch, at least one.
    """
    return max(1, tokens * (1 if chips.on_cpu() else 16) // length)


@functools.lru_cache(maxsize=64)
def over_rows(function: Callable[..., Tree], mesh: Mesh, **static: Hashable) -> jax.stages.Wrapped:
    """Compiles a function so that each device takes its share of the rows.

    Args:
      function: called as `function(shared, rows, **static)`. `shared` is replicated, and the first
        axis of `rows` and of the results is split.
      mesh: a mesh from `make_mesh`.
      **static: keywords that are fixed at compile time.

    Returns:
      A jitted function of `(shared, rows)`, which is cached for equal arguments.
    """
    spread = on_each(functools.partial(function, **static), mesh, WHOLE, SPLIT, results=SPLIT)
    return jax.jit(spread, compiler_options=xla.options())


@functools.lru_cache(maxsize=64)
def _require_room(
    function: Tree,
    structure: Tree,
    shapes: tuple[jax.ShapeDtypeStruct, ...],
    rows: int,
    mesh: Mesh,
) -> None:
    """Refuses a program too large for a CPU's memory, for which the system would kill the job.

    An accelerator needs no such check, because it refuses the allocation. The check is cached,
    because it takes longer than a small network needs to write a batch.
    """
    sizes = function.lower(*structure.unflatten(shapes)).compile().memory_analysis()
    if sizes and (needed := sizes.temp_size_in_bytes * mesh.size) > memory.most_bytes():
        raise UserError(
            f"{rows} row(s) at a time need {needed / 1e9:,.0f} GB, and this job can take "
            f"{memory.most_bytes() / 1e9:,.0f} GB; use a smaller length or batch_size"
        )


def _shape_of(array: jax.Array) -> jax.ShapeDtypeStruct:
    known = jax.typeof(array)
    return jax.ShapeDtypeStruct(
        known.shape, known.dtype, sharding=array.sharding, weak_type=known.weak_type
    )


def map_rows(
    function: Callable[..., Tree], shared: Tree, rows: Tree, batch_size: int, **static: Hashable
) -> Tree:
    """Applies a function to many rows, in batches of one size, on all devices of all processes.

    Args:
      function: called as `function(shared, batch, **static)`. It must be pure and treat rows
        independently.
      shared: a tree that every batch needs, such as parameters.
      rows: a tree of arrays `[N, ...]`.
      batch_size: the most rows on each device at a time.
      **static: keywords that are fixed at compile time.

    Returns:
      The results of all batches, joined as a tree of NumPy arrays `[N, ...]`.

    Raises:
      UserError: if a batch would not fit in a CPU's memory.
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
            arrays, structure = jax.tree.flatten((shared, batch))
            _require_room(
                cast(Hashable, compiled), structure, tuple(map(_shape_of, arrays)), size, mesh
            )
        results.append(jax.device_get(compiled(shared, batch)))
    mine = jax.tree.map(lambda *parts: np.concatenate(parts)[:share], *results)
    joined = mine if processes == 1 else multihost_utils.process_allgather(mine, tiled=True)
    return jax.tree.map(lambda a: a[:count], joined)
