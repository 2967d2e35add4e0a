"""Known positions: a prompt that is held in place while the rest of a row is written.

A batch or a `cond` with a prompt has `known`, a mask M `[B, L]`, and `prompt`, the latents p at
those positions, or their ids for a model of tokens. Without them, nothing here changes anything.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp

from fixedpoint_flow.core.types import Array, Cond

KNOWN, PROMPT, PROMPT_GUIDANCE = "known", "prompt", "prompt_guidance"
END = "end"
"""The entry of `cond` with the id that ends an example, where a sampler may stop at that id."""

Result = TypeVar("Result")


def where_known(known: Array, there: Array | float, elsewhere: Array) -> Array:
    """Chooses between two arrays by position.

    Args:
      known: a boolean mask `[B, L]`.
      there: the values at the known positions, `[B, L, ...]` or a number.
      elsewhere: the values at the others, `[B, L, ...]`.

    Returns:
      An array of the shape of `elsewhere`.
    """
    return jnp.where(known.reshape(known.shape + (1,) * (elsewhere.ndim - 2)), there, elsewhere)


def prompt_of(clean: Array, known: Array) -> dict[str, Array]:
    """Makes a prompt that gives a model some positions of each row, and nothing of the others.

    Args:
      clean: the rows' latents `[B, L, d]`, or their ids `[B, L]`.
      known: a boolean mask `[B, L]` of the positions to give.

    Returns:
      The entries `known` and `prompt`, for a batch or a `cond`.
    """
    return {KNOWN: known, PROMPT: where_known(known, clean, jnp.zeros_like(clean))}


def known_in(cond: Mapping[str, Array] | None) -> Array | None:
    """Finds the prompt mask.

    Args:
      cond: a batch or a `cond`.

    Returns:
      The boolean mask `[B, L]`, or None without a prompt.
    """
    return (cond or {}).get(KNOWN)


def with_prompt(cond: Cond, source: Mapping[str, Array] | None) -> Cond:
    """Copies a prompt into a `cond`.

    Args:
      cond: the conditioning so far.
      source: a batch or another `cond`, with or without a prompt.

    Returns:
      `cond`, with the prompt of `source` if that has one.
    """
    if not source or KNOWN not in source:
        return cond
    return {**(cond or {}), KNOWN: source[KNOWN], PROMPT: source[PROMPT]}


def pin(value: Array, cond: Cond) -> Array:
    """Computes `M p + (1 - M) value`.

    Args:
      value: latents `[B, L, d]`, or ids `[B, L]`.
      cond: may hold a prompt.

    Returns:
      `value`, with the prompt at the known positions.

    >>> pin(jnp.array([[7, 8, 9]]), prompt_of(jnp.array([[1, 2, 3]]), jnp.eye(1, 3) > 0)).tolist()
    [[1, 8, 9]]
    """
    return where_known(cond[KNOWN], cond[PROMPT], value) if cond and KNOWN in cond else value


def scored(values: Array, cond: Cond) -> Array:
    """Sets the losses at known positions to zero.

    The mean of the result weighs every other position alike. A mean within each row would give the
    one token of a short gap the weight of a whole row, and so triple the variance of the gradient.

    Args:
      values: losses `[B, L, ...]`.
      cond: may hold a prompt.

    Returns:
      The losses, in the same shape.
    """
    return values if (known := known_in(cond)) is None else where_known(known, 0.0, values)


def row_mean(values: Array, cond: Cond) -> Array:
    """Averages each row over the positions that are not known.

    Args:
      values: an array `[B, L, ...]`.
      cond: may hold a prompt.

    Returns:
      The means, `[B]`.
    """
    mean = scored(values, cond).mean(axis=tuple(range(1, values.ndim)))
    if (known := known_in(cond)) is None:
        return mean
    return mean / jnp.maximum(1 - known.mean(axis=1), 1 / known.shape[1])


def pinned(
    network: Callable[[Array, Array | None, Cond], Result], x: Array, z: Array | None, cond: Cond
) -> Result:
    """Calls a network with the prompt moved from `cond` into its inputs.

    If `cond` has a `prompt_guidance` κ, the result is `D₀ + κ (D - D₀)`, where D₀ is the result of
    a second pass that is given p = 0.

    Args:
      network: `network(x, z, cond)`, which returns a tree of arrays.
      x: the state, `[B, L, d]`.
      z: the earlier estimate `[B, L, d]`. None stands for zero.
      cond: may hold a prompt. The network gets its other entries.

    Returns:
      `network(pin(x), pin(z), cond)`.
    """
    if not cond or KNOWN not in cond:
        return network(x, z, cond)
    rest = {k: v for k, v in cond.items() if k not in (KNOWN, PROMPT, PROMPT_GUIDANCE)} or None
    inputs = x, jnp.zeros_like(x) if z is None else z

    def given(prompt: Array | float) -> Result:
        x, z = (where_known(cond[KNOWN], prompt, value) for value in inputs)
        return network(x, z, rest)

    def guided(blind: Array, seeing: Array) -> Array:
        guidance = jnp.ravel(cond[PROMPT_GUIDANCE])[0].astype(jnp.result_type(blind))
        return blind + guidance * (seeing - blind)

    if PROMPT_GUIDANCE not in cond:
        return given(cond[PROMPT])
    mixed: Result = jax.tree.map(guided, given(0.0), given(cond[PROMPT]))
    return mixed
