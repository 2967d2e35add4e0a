"""Matrix products that have the full precision of their dtype on every platform."""

import jax
import jax.numpy as jnp

from fixedpoint_flow.core import chips, cpu_product
from fixedpoint_flow.core.types import Array


def dot(x: Array, matrix: Array) -> Array:
    """Computes `x @ matrix` in the dtype of x, with all of that dtype's precision.

    Args:
      x: the left factor, `[..., n]`.
      matrix: the right factor, `[n, m]`. It is cast to the dtype of x.

    Returns:
      The product, `[..., m]`.
    """
    if chips.on_cpu() and x.dtype in (jnp.float32, jnp.bfloat16):
        return cpu_product.product(x, jnp.asarray(matrix, x.dtype)).astype(x.dtype)
    # Unless it is told otherwise, a GPU rounds float32 factors to TF32, and a TPU to bfloat16.
    precision = None if x.dtype == jnp.bfloat16 else jax.lax.Precision.HIGHEST
    return jnp.dot(x, jnp.asarray(matrix, x.dtype), precision=precision)


@jax.custom_jvp
def _unrounded(x: Array, matrix: Array) -> Array:
    return jnp.dot(x, matrix, preferred_element_type=jnp.float32)


_unrounded.defjvps(
    lambda dx, _, x, matrix: dot(dx, matrix).astype(jnp.float32),
    lambda dmatrix, _, x, matrix: dot(x, dmatrix).astype(jnp.float32),
)


def dot_to_float32(x: Array, matrix: Array) -> Array:
    """Computes `dot(x, matrix)` without rounding the result to bfloat16.

    The derivatives of a bfloat16 product are still rounded, and so are as fast as those of `dot`.

    Args:
      x: the left factor, `[..., n]`.
      matrix: the right factor, `[n, m]`. It is cast to the dtype of x.

    Returns:
      The product in float32, `[..., m]`.
    """
    if x.dtype != jnp.bfloat16:
        return dot(x, matrix).astype(jnp.float32)
    multiply = cpu_product.product if chips.on_cpu() else _unrounded
    return jnp.asarray(multiply(x, jnp.asarray(matrix, x.dtype)))
