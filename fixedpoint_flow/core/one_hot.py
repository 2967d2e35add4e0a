"""Flows whose data are one-hot tokens.

A network reads such a state x only as `x E`, and every jump is linear in x. So states are held in
that form, `[B, L, width]`, and vectors over the vocabulary exist for a few positions at a time.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fixedpoint_flow.core import gaussian_view
from fixedpoint_flow.core.flow import interpolate, row_times
from fixedpoint_flow.core.precision import dot_to_float32
from fixedpoint_flow.core.readout import Readout, in_chunks, mean_row
from fixedpoint_flow.core.sampling import RenoisedJump
from fixedpoint_flow.core.types import Array

ClassifyJump = Callable[[Array, Array, Array], Readout]
"""`classify(x E, s, t)`: the logits of δ for a jump from time s to time t."""


def embed_noise(noise: Array, table: Array) -> Array:
    """`ε E`, from a key for each position `[B, L]`, or from ε itself."""

    def embedded(noise: Array) -> Array:
        return dot_to_float32(gaussian_view.normal(noise, len(table)).astype(table.dtype), table)

    return jnp.asarray(in_chunks(embedded, len(table), noise))


def embed_state(noise: Array, table: Array, tokens: Array, t: Array) -> Array:
    """`I_t E`."""
    return interpolate(embed_noise(noise, table), table.astype(jnp.float32)[tokens], t)


def sample_one_hot(
    classify: ClassifyJump,
    table: Array,
    noise: Array,
    grid: Array,
    *,
    renoise: float = 0.0,
    noise_factor: float = 1.0,
) -> Readout:
    """The jumps of `sample_flow_map`, up to the logits of the last. Their argmax is the text.

    `noise` is as for `embed_noise`, with a first axis of one entry a step. For a `classify` that
    ignores the end of its jump, and no `renoise`, these are Euler steps.
    """
    jump = RenoisedJump(renoise, noise_factor)

    def logits(x: Array, a: Array, b: Array) -> Readout:
        return classify(x, row_times(a, x), row_times(jump.end_time(b), x))

    def step(x: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, None]:
        a, b, fresh = inputs
        delta = mean_row(logits(x, a, b), table)
        return jump.next_state(x, delta, a, b, embed_noise(fresh, table)), None

    start = noise_factor * embed_noise(noise[0], table)
    x, _ = jax.lax.scan(step, start, (grid[:-2], grid[1:-1], noise[1:]))
    return logits(x, grid[-2], grid[-1])
