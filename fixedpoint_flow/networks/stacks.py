"""Making the blocks of a trunk, and applying them in sequence."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp

from fixedpoint_flow.core import chips, gradients
from fixedpoint_flow.core.types import Array, Tree


def stack(make: Callable[..., nn.Module], depth: int, *, tied: bool) -> list[nn.Module]:
    """Makes the blocks of a trunk, inside a compact Flax method.

    Args:
      make: `make(name=...)` makes one block.
      depth: the number of blocks that a pass goes through.
      tied: whether they are all the same block, with one set of parameters.

    Returns:
      The blocks in order, for `run_blocks`.
    """
    if tied:
        return [make(name="block_0")] * depth
    return [make(name=f"block_{i}") for i in range(depth)]


@functools.partial(jax.jit, static_argnums=0)
def _through(block: nn.Module, own: Tree, h: Array, extras: Sequence[Array]) -> Array:
    """Applies one block. It is jitted so that JAX traces and differentiates one block for all."""
    variables, rngs = own
    return cast(Array, block.apply(variables, h, *extras, rngs=rngs))


def run_blocks(
    blocks: Sequence[nn.Module], h: Array, *extras: Array, remat: bool, key: Array | None = None
) -> Array:
    """Applies transformer blocks of one shape in sequence, unrolled or as a loop.

    A loop compiles in a fraction of the time of unrolled blocks, but its backward pass must
    recompute or copy the activations. An accelerator therefore loops only with `remat` or where no
    gradient is taken. A CPU is faster with unrolled blocks, and loops only for a gradient with
    `remat`: unrolled, it would recompute all the blocks first and save no memory.

    Args:
      blocks: the blocks, which must differ only in their parameters.
      h: the hidden states, `[B, S, width]`.
      *extras: further inputs that every block receives.
      remat: whether the backward pass recomputes each block, to save memory.
      key: a JAX random key that turns on the blocks' dropout, or None.

    Returns:
      The hidden states after the last block, `[B, S, width]`.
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
