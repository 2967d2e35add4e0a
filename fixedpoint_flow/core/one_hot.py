"""Flows whose data are one-hot tokens.

A network reads a state x `[B, L, V]` only as `x E`, for its embedding table E, and every jump is
linear in x. States are therefore held as `x E`, `[B, L, width]`, and vectors over the vocabulary
exist for only a few positions at a time.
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
    """Computes `ε E`, the embedding of standard normal noise over the vocabulary.

    Args:
      noise: a random key for each position, `[B, L]`, or ε itself, `[B, L, V]`.
      table: the embedding table E, `[V, width]`.

    Returns:
      The embedded noise in float32, `[B, L, width]`.
    """

    def embedded(noise: Array) -> Array:
        return dot_to_float32(gaussian_view.normal(noise, len(table)).astype(table.dtype), table)

    return jnp.asarray(in_chunks(embedded, len(table), noise))


def embed_state(noise: Array, table: Array, tokens: Array, t: Array) -> Array:
    """Computes `I_t E`, the embedding of the interpolant between noise and one-hot tokens.

    Args:
      noise: a random key for each position, `[B, L]`, or ε itself, `[B, L, V]`.
      table: the embedding table E, `[V, width]`.
      tokens: the clean tokens, `[B, L]`.
      t: the times, `[B]`.

    Returns:
      The embedded state in float32, `[B, L, width]`.
    """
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
    """Samples from a one-hot flow with the jumps of `sample_flow_map`.

    If `classify` ignores the end time of its jump and `renoise` is 0, the jumps are Euler steps.

    Args:
      classify: the network, `classify(x E, s, t)`.
      table: the embedding table E, `[V, width]`.
      noise: random keys `[N, B, L]`, or standard normal numbers `[N, B, L, V]`. The first entry
        gives the initial state, and each later one the new noise after a jump.
      grid: N + 1 increasing times, from `time_grid`.
      renoise: the amount of new noise in each step, from 0 to 1. See `RenoisedJump`.
      noise_factor: multiplies the initial noise and all new noise.

    Returns:
      The logits of the last jump. Their argmax is the sampled text.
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
