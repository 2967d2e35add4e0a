"""Known positions: a prompt that is held in place while the rest of a row is written.

A batch or a `cond` with a prompt has `known`, a mask M `[B, L]`, and `prompt`, the latents p at
those positions, or their ids for a model of tokens. Without them, nothing here changes anything.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp

from fixedpoint_flow.core.types import Array, Cond

KNOWN, PROMPT = "known", "prompt"
Result = TypeVar("Result")


def where_known(known: Array, there: Array | float, elsewhere: Array) -> Array:
    """Chooses by position between arrays `[B, L, ...]`."""
    return jnp.where(known.reshape(known.shape + (1,) * (elsewhere.ndim - 2)), there, elsewhere)


def prompt_of(clean: Array, known: Array) -> dict[str, Array]:
    """The entries that give a model these positions of a row, and nothing of the others."""
    return {KNOWN: known, PROMPT: where_known(known, clean, jnp.zeros_like(clean))}


def source_of(ids: Array) -> Array:
    """The positions up to the first end-of-text, which the row of a pair also ends with."""
    is_end = ids == ids[:, -1:]
    return jnp.cumsum(is_end, axis=1) == is_end


def known_in(cond: Mapping[str, Array] | None) -> Array | None:
    """M, if there is a prompt."""
    return (cond or {}).get(KNOWN)


def with_prompt(cond: Cond, source: Mapping[str, Array] | None) -> Cond:
    """`cond`, and the prompt of a batch or of another `cond`."""
    if not source or KNOWN not in source:
        return cond
    return {**(cond or {}), KNOWN: source[KNOWN], PROMPT: source[PROMPT]}


def pin(value: Array, cond: Cond) -> Array:
    """`M p + (1 - M) value`.

    >>> pin(jnp.array([[7, 8, 9]]), prompt_of(jnp.array([[1, 2, 3]]), jnp.eye(1, 3) > 0)).tolist()
    [[1, 8, 9]]
    """
    return where_known(cond[KNOWN], cond[PROMPT], value) if cond and KNOWN in cond else value


def scored(values: Array, cond: Cond) -> Array:
    """Losses `[B, L, ...]`, with 0 at the known positions.

    Their mean weighs every other position alike. A mean within each row would give the one token
    of a short gap the weight of a whole row, and so triple the variance of the gradient.
    """
    return values if (known := known_in(cond)) is None else where_known(known, 0.0, values)


def row_mean(values: Array, cond: Cond) -> Array:
    """The mean of each row of `[B, L, ...]` over the positions that are not known, `[B]`."""
    mean = scored(values, cond).mean(axis=tuple(range(1, values.ndim)))
    if (known := known_in(cond)) is None:
        return mean
    return mean / jnp.maximum(1 - known.mean(axis=1), 1 / known.shape[1])


def pinned(
    network: Callable[[Array, Array | None, Cond], Result],
    x: Array,
    z: Array | None,
    cond: Cond,
    guidance: float = 1.0,
) -> Result:
    """`network(pin(x), pin(z), cond)`. So a cold z, or None, is `pin(0)`.

    With a prompt guidance κ other than 1 it is `D₀ + κ (D - D₀)`, where D₀ is given p = 0.
    """
    if not cond or KNOWN not in cond:
        return network(x, z, cond)
    rest = {name: value for name, value in cond.items() if name not in (KNOWN, PROMPT)} or None
    inputs = x, jnp.zeros_like(x) if z is None else z

    def given(prompt: Array | float) -> Result:
        x, z = (where_known(cond[KNOWN], prompt, value) for value in inputs)
        return network(x, z, rest)

    if guidance == 1:
        return given(cond[PROMPT])
    mixed: Result = jax.tree.map(
        lambda blind, seeing: blind + guidance * (seeing - blind), given(0.0), given(cond[PROMPT])
    )
    return mixed
