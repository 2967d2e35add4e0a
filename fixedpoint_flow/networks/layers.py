"""Layers that the networks share."""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple, cast

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.core import gradients
from fixedpoint_flow.core.precision import dot
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.hardware import chips
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Range

XAVIER = nn.initializers.xavier_uniform()
ZEROS = nn.initializers.zeros
Depth = Annotated[int, Range(1, 512)]


class Affine(NamedTuple):
    """The map `x @ kernel + bias`, computed in the precision of its input.

    Rearranging a map costs far less than rearranging what it gives for every token.
    """

    kernel: Array
    bias: Array | None

    def __call__(self, x: Array) -> Array:
        y = dot(x.reshape(-1, x.shape[-1]), self.kernel)
        y = y if self.bias is None else y + self.bias.astype(x.dtype)
        return y.reshape(*x.shape[:-1], -1)

    def outputs(self, arrange: Callable[[Array], Array]) -> "Affine":
        """The map followed by `arrange`, which picks or reorders entries of the last axis."""
        return Affine(arrange(self.kernel), None if self.bias is None else arrange(self.bias))

    def split(self, parts: int) -> list["Affine"]:
        """A map for each equal part of the output."""
        kernels = jnp.split(self.kernel, parts, axis=-1)
        biases = [None] * parts if self.bias is None else jnp.split(self.bias, parts)
        return list(map(Affine, kernels, biases))

    def after(self, gain: Array) -> "Affine":
        """The map of `gain * x`."""
        return Affine(gain[:, None] * self.kernel, self.bias)


class Linear(nn.Module):
    """The weights of an affine map of the last axis."""

    features: int
    use_bias: bool = True
    kernel_init: nn.initializers.Initializer = XAVIER

    @nn.compact
    def map(self, inputs: int) -> Affine:
        """The map from this many channels."""
        kernel = self.param("kernel", self.kernel_init, (inputs, self.features))
        return Affine(
            kernel, self.param("bias", ZEROS, (self.features,)) if self.use_bias else None
        )

    def __call__(self, x: Array) -> Array:
        return self.map(x.shape[-1])(x)


class Gain(nn.Module):
    """The gain of an RMS norm, for whatever follows the norm to take in."""

    @nn.compact
    def __call__(self, channels: int) -> Array:
        return self.param("scale", nn.initializers.ones, (channels,))


def inverse_rms(x: Array) -> Array:
    """What scales the last axis to unit RMS, in float32."""
    return jax.lax.rsqrt(jnp.mean(x.astype(jnp.float32) ** 2, axis=-1, keepdims=True) + 1e-6)


def rms_norm(x: Array) -> Array:
    """The RMS norm without its gain."""
    return (x * inverse_rms(x)).astype(x.dtype)


def of_normed(maps: Sequence[Affine], x: Array) -> list[Array]:
    """Each map of `rms_norm(x)`, for results that are next read entry by entry.

    Scaling those results costs no pass over memory, though its gradient would cost several.
    """
    if gradients.is_differentiated():
        normed = rms_norm(x)
        return [project(normed) for project in maps]
    scale = inverse_rms(x)
    results = (dot(x, kernel) * scale + (0 if bias is None else bias) for kernel, bias in maps)
    return [result.astype(x.dtype) for result in results]


class ScalarEmbedder(nn.Module):
    """Embeds `[B]` scalars: 128 cosines and 128 sines, then linear, SiLU, linear."""

    features: int
    std: float = 0.02
    starts_at_zero: bool = False

    @nn.compact
    def __call__(self, value: Array) -> Array:
        chex.assert_rank(value, 1)
        angles = value[:, None] * 10000 ** (-np.arange(128, dtype=np.float32) / 128)
        init = nn.initializers.normal(self.std)
        h = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
        h = nn.silu(Linear(self.features, kernel_init=init, name="hidden")(h))
        last_init = ZEROS if self.starts_at_zero else init
        return Linear(self.features, kernel_init=last_init, name="out")(h)


@functools.partial(jax.jit, static_argnums=0)
def _through(block: nn.Module, own: Tree, h: Array, extras: Sequence[Array]) -> Array:
    """Compiled apart, so that JAX traces and differentiates one block for all."""
    variables, rngs = own
    return cast(Array, block.apply(variables, h, *extras, rngs=rngs))


def run_blocks(
    blocks: Sequence[nn.Module], h: Array, *extras: Array, remat: bool, key: Array | None = None
) -> Array:
    """`h` through blocks of one shape. With `remat` the backward pass recomputes each in turn.

    A loop compiles in a fraction of a chain's time, but its backward pass must recompute or copy
    what the forward one made. So an accelerator loops only where no gradient is taken. A CPU is
    faster with a chain, but recomputes in a loop: given a chain, it would recompute all the blocks
    first and save nothing. `key` turns on the blocks' dropout.
    """
    if blocks[0].is_initializing():
        return functools.reduce(lambda h, block: block(h, *extras), blocks, h)
    block, variables = (
        blocks[0].clone(name=None),
        [
            (block.variables, {} if key is None else {"dropout": jax.random.fold_in(key, i)})
            for i, block in enumerate(blocks)
        ],
    )

    def step(h: Array, own: Tree) -> Array:
        return _through(block, own, h, extras)

    if chips.on_cpu():
        loops = remat and gradients.is_differentiated()
    else:
        loops = remat or not gradients.is_differentiated()
    if not loops:
        return functools.reduce(step, variables, h)
    body = jax.checkpoint(step, prevent_cse=False)
    stacked = jax.tree.map(lambda *a: jnp.stack(a), *variables)
    return jax.lax.scan(lambda x, own: (body(x, own), None), h, stacked)[0]


def in_halves(channels: Array, heads: int) -> Array:
    """Reorders each head's channels, so that a pair (2i, 2i + 1) becomes (i, i + n/2).

    Queries and keys meet only in a dot product, which does not depend on the order.
    """
    pairs = channels.reshape(*channels.shape[:-1], heads, -1, 2)
    return pairs.swapaxes(-1, -2).reshape(channels.shape)


def rotate(
    x: Array, positions: np.ndarray, gain: Array | None = None, *, at: Array | None = None
) -> Array:
    """Rotary position embedding of `gain * x`, `[B, S, heads, n]`, in float32.

    Channel i pairs with i + n/2. Exchanging the halves is one pass over x on an accelerator. A CPU
    does not vectorise that, and is faster at slicing and joining them. With `at`, x is the one
    token at that index of the positions.
    """
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 10000.0 ** (-np.arange(half) / half)
    turns: Tree = np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32)
    cos, sin = turns if at is None else jnp.asarray(turns)[:, at, None]
    gain = jnp.ones(2 * half) if gain is None else gain
    if chips.on_cpu():
        a, b = jnp.split(x * gain, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
    halves, gain = x.reshape(*x.shape[:-1], 2, half), gain.reshape(2, half)
    cos, sin = cos[..., None, :], sin[..., None, :] * np.array([[-1], [1]], np.float32)
    return (halves * (gain * cos) + jnp.flip(halves, -2) * (gain[::-1] * sin)).reshape(x.shape)


def check_heads(stage: str, width: int, heads: int) -> None:
    """Refuses heads whose channels `rotate` cannot pair."""
    if width % (2 * heads):
        raise UserError(f"{stage}.network.width must be a multiple of twice the {heads} heads")


def block_flops(tokens: int, width: int, mlp_weights: int) -> float:
    """The matrix multiplications of one transformer block over one row."""
    return 2.0 * tokens * (4 * width**2 + mlp_weights + 2 * tokens * width)


def split_heads(x: Array, heads: int) -> Array:
    """`[B, S, heads * n]` as `[B, S, heads, n]`."""
    return x.reshape(*x.shape[:2], heads, -1)
