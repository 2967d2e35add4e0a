"""Products that are as precise as their type says, on every platform."""

import jax
import jax.numpy as jnp

from fixedpoint_flow.core.types import Array


def dot(x: Array, matrix: Array) -> Array:
    """`x @ matrix` in the precision of x."""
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
    """`dot` whose result is not rounded to bfloat16. Its derivatives are, and so stay as fast."""
    if x.dtype != jnp.bfloat16:
        return dot(x, matrix).astype(jnp.float32)
    product: Array = _unrounded(x, jnp.asarray(matrix, x.dtype))
    return product
