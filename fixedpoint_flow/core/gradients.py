"""Results that take no part in the gradient, or another's part."""

from collections.abc import Callable

import jax

from fixedpoint_flow.core.types import Array

_differentiated = jax.make_user_context(True)


def is_differentiated() -> bool:
    """False within `without_gradient`, where a network need keep nothing for a backward pass."""
    return bool(_differentiated.value)


def without_gradient(f: Callable[[Array], Array], x: Array) -> Array:
    """`stop_gradient(f(x))`, stopped at the inputs, the weights that f closes over among them.

    Stopped at the output, JAX would first differentiate f and then discard that work.
    """
    with _differentiated(False):
        # JAX caches the conversion by function, and the same f may close over other values later.
        converted, closed_over = jax.closure_convert(lambda x: f(x), x)
    return jax.lax.stop_gradient(converted(*jax.lax.stop_gradient((x, *closed_over))))


@jax.custom_jvp
def straight_through(value: Array, smooth: Array) -> Array:
    """`value`, with the gradient of `smooth`. Where none is taken, `smooth` is never computed."""
    return value


straight_through.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
