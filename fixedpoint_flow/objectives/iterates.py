"""Training a self-conditioned teacher on its own later iterates, and on pure noise."""

from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp

from fixedpoint_flow.core.types import Array, Quantile
from fixedpoint_flow.objectives import rows
from fixedpoint_flow.support.options import Range

Calls = Annotated[int, Range(2, 16)]
_ORDINALS = ("first", "second")


def unrolled_loss(call: Callable[[Array], tuple[Array, Array]], z: Array, calls: int) -> rows.Loss:
    """Averages a loss over the first calls of a fixed-point iteration.

    Each call reads the estimate of the one before it, and no gradient flows through that estimate.
    Every pass is therefore trained, and none is spent only to make an input.

    Args:
      call: maps an estimate `[B, L, d]` to the next one, and to the scalar loss of that call.
      z: the estimate to start from.
      calls: the number of calls, at least 2.

    Returns:
      The mean loss. The metrics `first` and `second` are the losses of those calls, and `last` is
      that of the last call if there are more.
    """
    losses = []
    for _ in range(calls):
        z, loss = call(jax.lax.stop_gradient(z))
        losses.append(loss)
    later = {"last": losses[-1]} if calls > len(_ORDINALS) else {}
    return sum(losses[1:], losses[0]) / calls, dict(zip(_ORDINALS, losses, strict=False)) | later


def with_start(quantile: Quantile, share: float) -> Quantile:
    """Moves a share of a distribution of times to t = 0, where the state is pure noise.

    Args:
      quantile: the quantile function of the other times, which gives 0 for 0.
      share: the probability of t = 0.

    Returns:
      The quantile function of the mixture.
    """
    if not share:
        return quantile
    return lambda p: quantile(jnp.maximum(p - share, 0) / max(1 - share, 1e-6))
