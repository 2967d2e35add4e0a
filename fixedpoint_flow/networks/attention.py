"""Softmax attention over `[B, S, heads, n]`, by the kernel that suits the platform.

`reference` defines the result. The variable FIXEDPOINT_FLOW_ATTENTION=xla selects it everywhere.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.core.types import Array

_LONG, _TILE = 256, 128


def reference(q: Array, k: Array, v: Array, causal: bool) -> Array:
    """XLA's own attention, which runs anywhere."""
    return jax.nn.dot_product_attention(q, k, v, is_causal=causal, implementation="xla")


def _weigh(q: Array, k: Array, v: Array, causal: bool) -> Array:
    """One head, `[S, n]`. Fewer queries than keys stand at the last positions."""
    scores = jnp.dot(q, k.T, preferred_element_type=jnp.float32)
    if causal:
        queries, keys = scores.shape
        scores = jnp.where(jnp.tri(queries, keys, keys - queries, bool), scores, -jnp.inf)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    return (weights.astype(v.dtype) @ v / weights.sum(axis=-1, keepdims=True)).astype(v.dtype)


def by_head(q: Array, k: Array, v: Array, causal: bool) -> Array:
    """A head at a time, so that the scores stay in a CPU's cache and are never stored."""
    rows, length, heads, n = q.shape
    q, k, v = (a.swapaxes(1, 2) for a in (q * n**-0.5, k, v))

    @jax.checkpoint
    def one_head(head: list[Array]) -> Array:
        q, k, v = head
        size = _LONG if causal else length
        parts = [
            _weigh(q[i : i + size], k[: i + size], v[: i + size], causal)
            for i in range(0, length, size)
        ]
        return jnp.concatenate(parts)

    mixed = jax.lax.map(one_head, [a.reshape(rows * heads, length, n) for a in (q, k, v)])
    return mixed.reshape(q.shape).swapaxes(1, 2)


def _padded(a: Array, axis: int, multiple: int) -> Array:
    return jnp.pad(a, [(0, -size % multiple * (i == axis)) for i, size in enumerate(a.shape)])


def cudnn(q: Array, k: Array, v: Array, causal: bool) -> Array:
    """cuDNN's fused kernel, whose heads must be a multiple of 8 wide."""
    n = q.shape[-1]
    q, k, v = (_padded(a, 3, 8) for a in (q, k, v))
    options: dict[str, Any] = {"scale": n**-0.5, "is_causal": causal, "implementation": "cudnn"}
    return jax.nn.dot_product_attention(q, k, v, **options)[..., :n]


def splash(q: Array, k: Array, v: Array, causal: bool, *, interpret: bool = False) -> Array:
    """The TPU's fused kernel, on rows padded to whole tiles.

    The compiler cannot split it across devices. Under a mesh, an enclosing
    `vmap(spmd_axis_name=...)` gives each device its rows.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as kernels

    _, length, heads, n = q.shape
    q, k, v = (_padded(a, 1, _TILE).swapaxes(1, 2) for a in (q * n**-0.5, k, v))
    size = q.shape[2]
    blocks: Any = [max(b for b in range(_TILE, 4 * _TILE + 1, _TILE) if size % b == 0)] * 8
    mask = (kernels.CausalMask if causal else kernels.FullMask)((size, size))
    real = (np.arange(size) < length).astype(np.int32)

    def local(q: Array, k: Array, v: Array) -> Any:
        kernel = kernels.make_splash_mha_single_device(
            kernels.MultiHeadMask([mask] * heads),
            block_sizes=kernels.BlockSizes(*blocks),
            interpret=interpret,
        )
        ids = kernels.SegmentIds(jnp.asarray(real), jnp.asarray(real))
        return jax.vmap(functools.partial(kernel, segment_ids=ids))(q, k, v)

    run: Callable[..., Array] = local
    if not jax.sharding.get_abstract_mesh().empty:
        run = jax.shard_map(local, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    return run(q, k, v).swapaxes(1, 2)[:, :length]


def choose(q: Array) -> Callable[[Array, Array, Array, bool], Array]:
    """The kernel for these queries on this machine."""
    if os.environ.get("FIXEDPOINT_FLOW_ATTENTION", "").lower() == "xla":
        return reference
    device, (_, length, _, n) = jax.local_devices()[0], q.shape
    if device.platform == "cpu":
        return by_head if length >= _LONG else reference
    if q.dtype != jnp.bfloat16 or length < _TILE:
        return reference
    if device.platform == "tpu":
        can_split = jax.local_device_count() == 1 or not jax.sharding.get_abstract_mesh().empty
        return splash if can_split else reference
    ampere = "cuda" in device.client.platform_version and float(device.compute_capability) >= 8
    return cudnn if ampere and length % 2 == 0 and n <= 128 else reference


def attend(q: Array, k: Array, v: Array, *, causal: bool = False) -> Array:
    """Attention, with the heads joined again: `[B, S, heads * n]`."""
    return choose(q)(q, k, v, causal).reshape(*q.shape[:2], -1)
