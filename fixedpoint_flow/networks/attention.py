"""Softmax attention over `[B, S, heads, n]`, with a kernel for each platform.

`reference` defines the result. Setting the environment variable FIXEDPOINT_FLOW_ATTENTION=xla
selects it everywhere.
"""

import functools
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.core import chips
from fixedpoint_flow.core.types import Array, Tree

_LONG, _TILE, _WIDEST_FUSED_HEAD, _MOST_SCORES = 256, 128, 128, 2**24

Kernel = Callable[[Array, Array, Array, bool], Array]


def _by_xla(q: Array, k: Array, v: Array, **options: Tree) -> Array:
    """Calls XLA's attention in bfloat16 where the chip has that, and otherwise in true float32."""
    attend = functools.partial(jax.nn.dot_product_attention, implementation="xla", **options)
    dtype = q.dtype
    if dtype == jnp.bfloat16 and chips.current().has_bfloat16:
        return attend(q, k, v)
    q, k, v = (a.astype(jnp.float32) for a in (q, k, v))
    with jax.default_matmul_precision("highest"):
        mixed = attend(q, k, v)
    return mixed.astype(dtype)


def reference(q: Array, k: Array, v: Array, causal: bool) -> Array:
    """Computes attention with XLA's own implementation, which runs on every platform.

    Args:
      q: the queries, `[B, S, heads, n]`.
      k: the keys, with the shape of `q`.
      v: the values, with the shape of `q`.
      causal: whether each position attends only to itself and to earlier positions.

    Returns:
      The attended values, `[B, S, heads, n]`.
    """
    return _by_xla(q, k, v, is_causal=causal)


def _weigh(q: Array, k: Array, v: Array, causal: bool) -> Array:
    """Computes one head, `[S, n]`. With fewer queries than keys, the queries are the last ones."""
    scores = jnp.dot(q, k.T, preferred_element_type=jnp.float32)
    if causal:
        queries, keys = scores.shape
        scores = jnp.where(jnp.tri(queries, keys, keys - queries, bool), scores, -jnp.inf)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    return (weights.astype(v.dtype) @ v / weights.sum(axis=-1, keepdims=True)).astype(v.dtype)


def by_head(q: Array, k: Array, v: Array, causal: bool) -> Array:
    """Computes attention one head at a time, for a CPU.

    The scores stay in the CPU's cache, and are never stored for the backward pass.

    Args:
      q: the queries, `[B, S, heads, n]`.
      k: the keys, with the shape of `q`.
      v: the values, with the shape of `q`.
      causal: whether each position attends only to itself and to earlier positions.

    Returns:
      The attended values, `[B, S, heads, n]`.
    """
    rows, length, heads, n = q.shape
    q, k, v = (a.swapaxes(1, 2) for a in (q * n**-0.5, k, v))

    @jax.checkpoint
    def one_head(head: list[Array]) -> Array:
        q, k, v = head
        if not causal and length**2 > _MOST_SCORES:
            # XLA fuses the scores into one kernel, whose memory its own analysis does not count.
            one_query = jax.checkpoint(lambda query: _weigh(query[None], k, v, False)[0])
            return jnp.asarray(jax.lax.map(one_query, q, batch_size=_MOST_SCORES // length))
        size = _LONG if causal else length
        parts = [
            _weigh(q[i : i + size], k[: i + size], v[: i + size], causal)
            for i in range(0, length, size)
        ]
        return jnp.concatenate(parts)

    mixed = jax.lax.map(one_head, [a.reshape(rows * heads, length, n) for a in (q, k, v)])
    return mixed.reshape(q.shape).swapaxes(1, 2)


@functools.partial(jax.checkpoint, static_argnums=3)
def capped(q: Array, k: Array, v: Array, cap: float) -> Array:
    """Computes non-causal attention in which each score s becomes `cap tanh(s / cap)`.

    Unlike the fused kernels, this function supports `jax.jvp`.

    Args:
      q: the queries, `[B, S, heads, n]`.
      k: the keys, with the shape of `q`.
      v: the values, with the shape of `q`.
      cap: the soft bound on the scores.

    Returns:
      The attended values with the heads joined, `[B, S, heads * n]`.
    """
    precision = None if q.dtype == jnp.bfloat16 else "highest"
    scores = jnp.einsum("bqhn,bkhn->bhqk", q, k, precision=precision).astype(jnp.float32)
    weights = jax.nn.softmax(cap * jnp.tanh(scores * (q.shape[-1] ** -0.5 / cap)))
    mixed = jnp.einsum("bhqk,bkhn->bqhn", weights.astype(v.dtype), v, precision=precision)
    return mixed.reshape(*q.shape[:2], -1)


def masked(
    q: Array,
    k: Array,
    v: Array,
    visible: Array | None,
    biases: Array | None = None,
    *,
    scale: float | None = None,
) -> Array:
    """Computes attention under a mask and biases, which the fused kernels do not take.

    Args:
      q: the queries, `[B, S, heads, n]`.
      k: the keys, with the shape of `q`.
      v: the values, with the shape of `q`.
      visible: a boolean mask `[B, S, S]` or `[B, 1, S]` of the keys that each query may attend to,
        or None for all of them.
      biases: terms to add to the scores, `[heads, S, S]`.
      scale: the factor on the scores; by default `1 / √n`.

    Returns:
      The attended values with the heads joined, `[B, S, heads * n]`.
    """
    mask = None if visible is None else visible[:, None]
    return _by_xla(q, k, v, bias=biases, mask=mask, scale=scale).reshape(*q.shape[:2], -1)


def to_cache(q: Array, keys: Array, values: Array, is_filled: Array) -> Array:
    """Computes the attention of one token to a cache, which is read in the layout that it has.

    Args:
      q: the token's queries, `[B, heads, n]`.
      keys: the cached keys, `[B, heads, S, n]`.
      values: the cached values, with the shape of `keys`.
      is_filled: a mask of the positions to attend to, `[S]`.

    Returns:
      The attended values with the heads joined, `[B, 1, heads * n]`.
    """
    precision = None if q.dtype == jnp.bfloat16 else "highest"
    scores = jnp.einsum("bhsn,bhn->bhs", keys, q, precision=precision).astype(jnp.float32)
    weights = jax.nn.softmax(scores * q.shape[-1] ** -0.5, where=is_filled)
    mixed = jnp.einsum("bhs,bhsn->bhn", weights.astype(q.dtype), values, precision=precision)
    return mixed.reshape(len(q), 1, -1)


def _padded(a: Array, axis: int, multiple: int) -> Array:
    return jnp.pad(a, [(0, -size % multiple * (i == axis)) for i, size in enumerate(a.shape)])


def cudnn(q: Array, k: Array, v: Array, causal: bool) -> Array:
    """Computes attention with cuDNN's fused kernel, padding each head to a multiple of 8.

    Args:
      q: the queries, `[B, S, heads, n]`.
      k: the keys, with the shape of `q`.
      v: the values, with the shape of `q`.
      causal: whether each position attends only to itself and to earlier positions.

    Returns:
      The attended values, `[B, S, heads, n]`.
    """
    n = q.shape[-1]
    q, k, v = (_padded(a, 3, 8) for a in (q, k, v))
    mixed = jax.nn.dot_product_attention(
        q, k, v, scale=n**-0.5, is_causal=causal, implementation="cudnn"
    )
    return mixed[..., :n]


def _opaque(name: str, causal: bool, results: Tree, *arrays: Array) -> Tree:
    target = f"{chips.STAND_IN}_{name}{'_causal' * causal}"
    return jax.ffi.ffi_call(target, results, vmap_method="broadcast_all")(*arrays)


def _stand_in_forward(q: Array, k: Array, v: Array, causal: bool) -> tuple[Array, Tree]:
    shapes = jax.ShapeDtypeStruct(q.shape, q.dtype), jax.ShapeDtypeStruct(q.shape[:-1], jnp.float32)
    mixed, normalisers = _opaque("forward", causal, shapes, q, k, v)
    return mixed, (q, k, v, mixed, normalisers)


def _stand_in_backward(causal: bool, kept: Tree, gradient: Array) -> Tree:
    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in kept[:3]]
    return tuple(_opaque("backward", causal, shapes, *kept, gradient))


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def stand_in(q: Array, k: Array, v: Array, causal: bool) -> Array:
    """Takes the place of `cudnn` in a program that is compiled for a GPU that is not present.

    `cudnn` cannot be compiled without its GPU. This opaque call reads and keeps the same arrays, so
    the program's memory can be analysed, but the program cannot run.

    Args:
      q: the queries, `[B, S, heads, n]`.
      k: the keys, with the shape of `q`.
      v: the values, with the shape of `q`.
      causal: whether each position attends only to itself and to earlier positions.

    Returns:
      A placeholder for the attended values, `[B, S, heads, n]`.
    """
    return _stand_in_forward(q, k, v, causal)[0]


stand_in.defvjp(_stand_in_forward, _stand_in_backward)


def splash(q: Array, k: Array, v: Array, causal: bool, *, interpret: bool = False) -> Array:
    """Computes attention with the TPU's fused kernel, on rows padded to whole tiles.

    The compiler cannot split this kernel across devices, so it needs one device or
    `devices.on_each`.

    Args:
      q: the queries, `[B, S, heads, n]`.
      k: the keys, with the shape of `q`.
      v: the values, with the shape of `q`.
      causal: whether each position attends only to itself and to earlier positions.
      interpret: whether to run the kernel in Pallas's interpreter, which needs no TPU.

    Returns:
      The attended values, `[B, S, heads, n]`.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as kernels

    _, length, heads, n = q.shape
    q, k, v = (_padded(a, 1, _TILE).swapaxes(1, 2) for a in (q * n**-0.5, k, v))
    size = q.shape[2]
    blocks: Tree = [max(b for b in range(_TILE, 4 * _TILE + 1, _TILE) if size % b == 0)] * 8
    mask = (kernels.CausalMask if causal else kernels.FullMask)((size, size))
    real = jnp.asarray(np.arange(size) < length, jnp.int32)
    kernel = kernels.make_splash_mha_single_device(
        kernels.MultiHeadMask([mask] * heads),
        block_sizes=kernels.BlockSizes(*blocks),
        interpret=interpret,
    )
    mixed: Tree = jax.vmap(functools.partial(kernel, segment_ids=kernels.SegmentIds(real, real)))
    return mixed(q, k, v).swapaxes(1, 2)[:, :length]


def choose(length: int, n: int, dtype: np.dtype) -> Kernel:
    """Selects the attention kernel for the current chip and the given sizes.

    Args:
      length: the sequence length, S.
      n: the number of channels in a head.
      dtype: the dtype of the queries.

    Returns:
      A function `kernel(q, k, v, causal)`.
    """
    if os.environ.get("FIXEDPOINT_FLOW_ATTENTION", "").lower() == "xla":
        return reference
    chip = chips.current()
    if chip.platform == "cpu":
        return by_head if length >= _LONG else reference
    if dtype != jnp.bfloat16 or not chip.has_bfloat16 or length < _TILE:
        return reference
    if chip.platform == "tpu":
        return splash
    suits = chip.platform == "cuda" and length % 2 == 0 and n <= _WIDEST_FUSED_HEAD
    if not suits:
        return reference
    return stand_in if chip.is_absent else cudnn


def attend(q: Array, k: Array, v: Array, *, causal: bool = False) -> Array:
    """Computes softmax attention with the kernel that `choose` selects, and joins the heads.

    Args:
      q: the queries, `[B, S, heads, n]`.
      k: the keys, with the shape of `q`.
      v: the values, with the shape of `q`.
      causal: whether each position attends only to itself and to earlier positions.

    Returns:
      The attended values, `[B, S, heads * n]`.
    """
    return choose(q.shape[1], q.shape[3], q.dtype)(q, k, v, causal).reshape(*q.shape[:2], -1)
