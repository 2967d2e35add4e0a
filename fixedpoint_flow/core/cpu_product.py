"""A matrix product whose derivatives also reach the fast kernels of XLA's CPU backend.

Those kernels take no transposed left factor, and give only float32 results. The gradient of
`jnp.dot` by its matrix has a transposed left factor, and under `vmap` it also copies the whole
cotangent into another layout. A primitive can avoid both and still support forward-mode
derivatives, which `jax.custom_vjp` cannot.
"""

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from fixedpoint_flow.core.types import Array, Tree

_PRODUCT = Primitive("cpu_product")


def product(x: Array, matrix: Array) -> Array:
    """Computes `x @ matrix` for factors of one dtype.

    Args:
      x: the left factor, `[..., n]`.
      matrix: the right factor, `[n, m]`.

    Returns:
      The product in float32, `[..., m]`.
    """
    rows: Array = _PRODUCT.bind(x.reshape(-1, x.shape[-1]), matrix)
    return rows.reshape(*x.shape[:-1], matrix.shape[1])


def _plain(x: Array, matrix: Array) -> Array:
    return jnp.dot(x, matrix, precision="highest", preferred_element_type=jnp.float32)


def _shape(x: Tree, matrix: Tree) -> Tree:
    return x.update(
        shape=(x.shape[0], matrix.shape[1]), dtype=jnp.dtype("float32"), weak_type=False
    )


def transposed(matrix: Array) -> Array:
    """Transposes a matrix in memory, so that a product that reads it gets the fast kernel.

    Args:
      matrix: the matrix, `[n, m]`.

    Returns:
      Its transpose, `[m, n]`, as a copy that XLA cannot fold back into the product.
    """
    return jax.lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.shape[::-1])


def _pull_back(cotangent: Tree, x: Tree, matrix: Tree) -> tuple[Array | None, Array | None]:
    """Gives the cotangent of whichever factor is being differentiated."""
    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(x):
        of_x = product(cotangent.astype(matrix.dtype), transposed(matrix))
        return of_x.astype(matrix.dtype), None
    return None, product(transposed(x), cotangent.astype(x.dtype)).astype(x.dtype)


def _batch(factors: tuple[Array, Array], axes: tuple[int | None, int | None]) -> tuple[Array, int]:
    (x, matrix), (x_axis, matrix_axis) = factors, axes
    if x_axis is not None and matrix_axis is None:
        return product(jnp.moveaxis(x, x_axis, 0), matrix), 0
    return jax.vmap(_plain, axes)(x, matrix), 0


_PRODUCT.def_impl(_plain)
_PRODUCT.def_abstract_eval(_shape)
mlir.register_lowering(_PRODUCT, mlir.lower_fun(_plain, multiple_results=False))
ad.defjvp(_PRODUCT, lambda dx, _, matrix: product(dx, matrix), lambda dm, x, _: product(x, dm))
ad.primitive_transposes[_PRODUCT] = _pull_back
batching.primitive_batchers[_PRODUCT] = _batch
