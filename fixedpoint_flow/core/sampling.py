"""The samplers: Euler steps around a fixed-point solve, flow-map jumps, and drafts."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from fixedpoint_flow.core.flow import row_times, velocity
from fixedpoint_flow.core.pinning import known_in
from fixedpoint_flow.core.solvers import SolverOrName, fixed_point, picard
from fixedpoint_flow.core.types import Array, Cond, Denoise, Record, Tree, TwoTime
from fixedpoint_flow.support.options import NonNegative, Share, check


class Sample(NamedTuple):
    """The result of a sampler.

    Attributes:
      x: the final state `[B, ...]`: latents that are ready to decode, or token ids.
      num_evals: the number of network calls for each row, `[B]`, not counting the decoder.
      trace: None, or `record` of the state at every grid time, stacked as `[N + 1, ...]`.
    """

    x: Array
    num_evals: Array
    trace: Tree = None


# The state, the last estimate, and a count of calls.
_Carry = tuple[Array, Array, Array]
# (x, z, a, b, the number of the step, fresh noise) -> (x, z, calls)
_Step = Callable[[Array, Array, Array, Array, Array, Array], _Carry]


def _walk(
    step: _Step, key: Array, x0: Array, grid: Array, fresh: Array | None, record: Record | None
) -> Sample:
    """Applies `step` to each interval of the grid, and counts the network calls."""
    grid = jnp.asarray(grid)
    chex.assert_rank(grid, 1)
    chex.assert_axis_dimension_gt(grid, 0, 1)
    num_steps = grid.shape[0] - 1
    if fresh is not None:
        chex.assert_shape(fresh, (num_steps - 1, *x0.shape))
        fresh = jnp.concatenate([fresh, jnp.zeros_like(x0)[None]])
    keep = record or (lambda x: None)

    def advance(carry: _Carry, i: Array) -> tuple[_Carry, Tree]:
        x, z, total = carry
        if fresh is None:
            noise = jax.random.normal(jax.random.fold_in(key, i), x.shape, x.dtype)
        else:
            noise = fresh[i]
        x, z, calls = step(x, z, grid[i], grid[i + 1], i, noise)
        return (x.astype(x0.dtype), z, total + calls), keep(x)

    start = (x0, jnp.zeros_like(x0), jnp.zeros(len(x0), jnp.int32))
    (x, _, num_evals), later = jax.lax.scan(advance, start, jnp.arange(num_steps))
    trace = jax.tree.map(lambda a, rest: jnp.concatenate([a[None], rest]), keep(x0), later)
    return Sample(x, num_evals, trace)


def _is_zero(value: object) -> bool:
    """Returns whether an option is known to be 0 while tracing, so that its noise is not needed."""
    return isinstance(value, int | float) and value == 0


def _check_known(name: str, value: object, annotation: object) -> None:
    if isinstance(value, int | float):
        check(name, value, annotation)


def sample_flow(
    key: Array,
    denoise: Denoise,
    x0: Array,
    grid: Array,
    *,
    noise_scale: float,
    cond: Cond = None,
    max_evals: int = 1,
    solver: SolverOrName = picard(),
    tol: float | None = None,
    warm_start: bool = True,
    churn: float = 0.0,
    renoise: float = 0.0,
    record: Record | None = None,
    min_gap: float = 0.05,
    fresh: Array | None = None,
) -> Sample:
    """Integrates the flow of a self-conditioned denoiser with Euler steps.

    A step from time a to b solves `z = denoise(x, a, z)` and sets
    `x ← x + (b - a)(z - x) / max(1 - a, min_gap)`. The defaults give ordinary self-conditioning;
    ELF* uses `warm_start=False`.

    Args:
      key: a JAX random key for the noise that `churn` and `renoise` add.
      denoise: the denoiser, `denoise(x, t, z, cond)`.
      x0: the state at `grid[0]`, `[B, ...]`; usually `noise_scale` times standard normal noise.
      grid: N + 1 increasing times, from `time_grid`.
      noise_scale: the standard deviation of the noise at t = 0.
      cond: the conditioning, passed unchanged to the network.
      max_evals: the largest number of denoiser calls in each step.
      solver: the solver of `fixed_point`, or its name.
      tol: the relative residual at which a row's solve ends early, or None for no early end.
      warm_start: whether each solve starts from the previous step's estimate, and not from zero.
      churn: the amount of new noise. Before every step but the last, the state goes back to time
        `α a` by `x ← α x + (1 - α) noise`, with `α = clip(1 - churn (b - a), 0, 1)`.
      renoise: how much of the state's noise is drawn afresh after each step, from 0 to 1:
        `x ← b z + sqrt(1 - renoise²)(x - b z) + renoise (1 - b) noise`. At 1 the next step keeps
        only the estimate z, so it can still correct any token.
      record: maps the state at each grid time to what the trace keeps of it.
      min_gap: the lower bound on `1 - a`.
      fresh: standard normal noise `[N - 1, *x0.shape]`, for `churn`, in place of draws from `key`.

    Returns:
      A `Sample`, whose `x` has the shape of `x0`.
    """
    _check_known("churn", churn, NonNegative)
    _check_known("renoise", renoise, Share)

    def step(x: Array, z: Array, a: Array, b: Array, i: Array, noise: Array) -> _Carry:
        if not _is_zero(churn):
            kept = jnp.where(i == len(grid) - 2, 1.0, jnp.clip(1 - churn * (b - a), 0, 1))
            x, a = kept * x + (1 - kept) * noise_scale * noise, kept * a
        solution = fixed_point(
            lambda estimate: denoise(x, row_times(a, x), estimate, cond),
            z if warm_start else jnp.zeros_like(z),
            max_evals=max_evals,
            solver=solver,
            tol=tol,
            known=known_in(cond),
        )
        x += (b - a) * velocity(solution.value, x, a, min_gap=min_gap)
        if not _is_zero(renoise):
            # The numbers below len(grid) give the keys of the noise for `churn`.
            new = jax.random.normal(jax.random.fold_in(key, len(grid) + i), x.shape, x.dtype)
            signal, kept = b * solution.value, jnp.sqrt(1 - renoise**2)
            x = signal + kept * (x - signal) + renoise * (1 - b) * noise_scale * new
        return x, solution.value, solution.num_evals

    return _walk(step, key, x0, grid, fresh, record)


class RenoisedJump:
    """One step of a flow-map sampler, which replaces part of the state's noise by new noise.

    With `r = sqrt(1 - renoise²)`, a step from time a to b evaluates δ for the jump from a to
    `1 - (1 - b) r`, and sets
    `x ← b δ + (1 - b)(r (x - a δ) / (1 - a) + renoise · noise_scale · ε)`.

    Args:
      renoise: the amount of new noise, from 0 for the plain `jump` to 1 for all new noise.
      noise_scale: the standard deviation of the noise at t = 0.
    """

    def __init__(self, renoise: float, noise_scale: float):
        self._renoise, self._noise_scale = renoise, noise_scale
        self._kept = jnp.sqrt(1 - renoise**2)

    def end_time(self, b: Array) -> Array:
        """Computes the time that the flow map must jump to, so that new noise leads back to b.

        Args:
          b: the time at the end of the step, a scalar.

        Returns:
          The scalar `1 - (1 - b) r`.
        """
        return 1 - (1 - b) * self._kept

    def next_state(self, x: Array, delta: Array, a: Array, b: Array, noise: Array) -> Array:
        """Computes the state at the end of the step.

        Args:
          x: the state at time a, `[B, ...]`.
          delta: δ for the jump from a to `end_time(b)`, with the shape of `x`.
          a: the time at the start of the step, a scalar below 1.
          b: the time at the end of the step, a scalar.
          noise: the new noise ε, with the shape of `x`.

        Returns:
          The state at time b, with the shape of `x`.
        """
        x0_hat = (x - a * delta) / (1 - a)
        if not _is_zero(self._renoise):
            x0_hat = self._kept * x0_hat + self._renoise * self._noise_scale * noise
        return b * delta + (1 - b) * x0_hat


def sample_flow_map(
    key: Array,
    two_time: TwoTime,
    x0: Array,
    grid: Array,
    *,
    noise_scale: float,
    cond: Cond = None,
    renoise: float = 0.0,
    record: Record | None = None,
    fresh: Array | None = None,
) -> Sample:
    """Samples by jumping along a flow map, with one network call in each step.

    With `r = sqrt(1 - renoise²)`, a step from a to b takes `δ = two_time(x, a, 1 - (1 - b) r)` and
    sets `x ← b δ + (1 - b)(r (x - a δ) / (1 - a) + renoise · noise)`.

    Args:
      key: a JAX random key for the new noise.
      two_time: the two-time denoiser, `two_time(x, s, t, cond)`.
      x0: the state at `grid[0]`, `[B, ...]`; usually `noise_scale` times standard normal noise.
      grid: N + 1 increasing times, from `time_grid`.
      noise_scale: the standard deviation of the noise at t = 0.
      cond: the conditioning, passed unchanged to the network.
      renoise: the amount of new noise. At 0 a step is the plain `jump`; at 1 it jumps to the data
        and returns with all new noise.
      record: maps the state at each grid time to what the trace keeps of it.
      fresh: standard normal noise `[N - 1, *x0.shape]`, to use in place of draws from `key`.

    Returns:
      A `Sample`, whose `x` has the shape of `x0`.
    """
    _check_known("renoise", renoise, Share)
    jump = RenoisedJump(renoise, noise_scale)

    def step(x: Array, z: Array, a: Array, b: Array, i: Array, noise: Array) -> _Carry:
        delta = two_time(x, row_times(a, x), row_times(jump.end_time(b), x), cond)
        return jump.next_state(x, delta, a, b, noise), z, jnp.int32(1)

    return _walk(step, key, x0, grid, fresh, record)


def sample_drafts(
    key: Array, draft: Denoise, x0: Array, grid: Array, *, noise_scale: float, cond: Cond = None
) -> Sample:
    """Samples by drafting a whole text at each step and noising it afresh to the next time.

    A step from a to b takes `z ← draft(x, a, z)` and sets `x ← b z + (1 - b) noise`. For a `draft`
    that ignores z, this is `sample_flow_map` with `renoise=1`.

    Args:
      key: a JAX random key for the new noise.
      draft: the generator, `draft(x, t, z, cond)`, where z is the previous draft or at first zero.
      x0: the state at `grid[0]`, `[B, ...]`; usually `noise_scale` times standard normal noise.
      grid: N + 1 increasing times, from `time_grid`.
      noise_scale: the standard deviation of the noise at t = 0.
      cond: the conditioning, passed unchanged to the network.

    Returns:
      A `Sample`, whose `x` has the shape of `x0`.
    """

    def step(x: Array, z: Array, a: Array, b: Array, i: Array, noise: Array) -> _Carry:
        z = draft(x, row_times(a, x), z, cond)
        return b * z + (1 - b) * noise_scale * noise, z, jnp.int32(1)

    return _walk(step, key, x0, grid, None, None)
