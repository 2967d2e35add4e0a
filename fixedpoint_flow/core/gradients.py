"""Stop-gradient and straight-through estimators."""

from collections.abc import Callable

import jax

from fixedpoint_flow.core.types import Array

_differentiated = jax.make_user_context(True)


def is_differentiated() -> bool:
    """Returns False inside `without_gradient`, where no backward pass needs activations."""
    return bool(_differentiated.value)


def without_gradient(f: Callable[[Array], Array], x: Array) -> Array:
    """Computes `stop_gradient(f(x))` without differentiating f.

    The gradient is stopped at the inputs, including the parameters that f closes over. If it were
    stopped only at the output, JAX would first differentiate f and then discard that work.

    Args:
      f: a function of one array.
      x: the input of f.

    Returns:
      `f(x)`, through which no gradient flows.
    """
    with _differentiated(False):
        # JAX caches the conversion by function, and the same f may close over other values later.
        converted, closed_over = jax.closure_convert(lambda x: f(x), x)
    return jax.lax.stop_gradient(converted(*jax.lax.stop_gradient((x, *closed_over))))


@jax.custom_jvp
def straight_through(value: Array, smooth: Array) -> Array:
    """Returns one array with the gradient of another.

    Args:
      value: the result of the forward pass.
      smooth: an array of the same shape that receives the gradient. A compiled function that takes
        no gradient never computes it.

    Returns:
      `value`.
    """
    return value


straight_through.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
