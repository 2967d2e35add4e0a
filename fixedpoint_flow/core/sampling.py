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
      x: the state at the grid's last time, ready to decode.
      num_evals: network calls for each row, `[B]`. Decoding is not among them.
      trace: None, or `record` of the state at every grid time, stacked as `[N + 1, ...]`.
    """

    x: Array
    num_evals: Array
    trace: Tree = None


# The state, the last estimate, and a count of calls.
_Carry = tuple[Array, Array, Array]
# (x, z, a, b, last, fresh noise) -> (x, z, calls)
_Step = Callable[[Array, Array, Array, Array, Array, Array], _Carry]


def _walk(
    step: _Step, key: Array, x0: Array, grid: Array, fresh: Array | None, record: Record | None
) -> Sample:
    """Takes `step` over each interval of the grid."""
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
        x, z, calls = step(x, z, grid[i], grid[i + 1], i == num_steps - 1, noise)
        return (x.astype(x0.dtype), z, total + calls), keep(x)

    start = (x0, jnp.zeros_like(x0), jnp.zeros(len(x0), jnp.int32))
    (x, _, num_evals), later = jax.lax.scan(advance, start, jnp.arange(num_steps))
    trace = jax.tree.map(lambda a, rest: jnp.concatenate([a[None], rest]), keep(x0), later)
    return Sample(x, num_evals, trace)


def _is_zero(value: object) -> bool:
    """Whether an option is known to be off while tracing, so that no noise need be drawn."""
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
    record: Record | None = None,
    min_gap: float = 0.05,
    fresh: Array | None = None,
) -> Sample:
    """Integrates the flow of a self-conditioned denoiser.

    From time a to b it solves `z = denoise(x, a, z)` and sets
    `x ← x + (b - a)(z - x) / max(1 - a, min_gap)`. The defaults are ordinary self-conditioning;
    ELF* is `warm_start=False`.

    Args:
      key: draws the noise that `churn` adds.
      denoise: `denoise(x, t, z, cond)`.
      x0: the state at `grid[0]`, usually `noise_scale` times standard normal noise.
      grid: increasing times, from `time_grid`.
      noise_scale: the deviation of the noise at t = 0.
      cond: reaches `denoise` untouched.
      max_evals: calls a step, as in `fixed_point`.
      solver: as in `fixed_point`.
      tol: as in `fixed_point`.
      warm_start: start each solve from the last step's estimate, and not from zero.
      churn: before every step but the last, go back to time `α a` with
        `α = clip(1 - churn (b - a), 0, 1)`, by `x ← α x + (1 - α) noise`.
      record: what to keep of the state at each grid time.
      min_gap: the floor under `1 - a`.
      fresh: standard normal noise `[N - 1, *x0.shape]` to use in place of draws from `key`.
    """
    _check_known("churn", churn, NonNegative)

    def step(x: Array, z: Array, a: Array, b: Array, last: Array, noise: Array) -> _Carry:
        if not _is_zero(churn):
            kept = jnp.where(last, 1.0, jnp.clip(1 - churn * (b - a), 0, 1))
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
        return x, solution.value, solution.num_evals

    return _walk(step, key, x0, grid, fresh, record)


class RenoisedJump:
    """One step of a flow-map sampler, which replaces part of the state's noise by new noise."""

    def __init__(self, renoise: float, noise_scale: float):
        self._renoise, self._noise_scale = renoise, noise_scale
        self._kept = jnp.sqrt(1 - renoise**2)

    def end_time(self, b: Array) -> Array:
        return 1 - (1 - b) * self._kept

    def next_state(self, x: Array, delta: Array, a: Array, b: Array, noise: Array) -> Array:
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
    """Jumps along a flow map, one call a step.

    With `r = sqrt(1 - renoise²)`, a step from a to b takes `δ = two_time(x, a, 1 - (1 - b) r)` and
    sets `x ← b δ + (1 - b)(r (x - a δ) / (1 - a) + renoise · noise)`. So `renoise=0` is the plain
    `jump`, and `renoise=1` goes to the data and back with new noise. The other arguments are those
    of `sample_flow`.
    """
    _check_known("renoise", renoise, Share)
    jump = RenoisedJump(renoise, noise_scale)

    def step(x: Array, z: Array, a: Array, b: Array, last: Array, noise: Array) -> _Carry:
        delta = two_time(x, row_times(a, x), row_times(jump.end_time(b), x), cond)
        return jump.next_state(x, delta, a, b, noise), z, jnp.int32(1)

    return _walk(step, key, x0, grid, fresh, record)


def sample_drafts(
    key: Array, draft: Denoise, x0: Array, grid: Array, *, noise_scale: float, cond: Cond = None
) -> Sample:
    """Writes a whole text at each step, and noises it afresh to the next time.

    A step from a to b takes `z ← draft(x, a, z)` and sets `x ← b z + (1 - b) noise`. For a draft
    that ignores z, this is `sample_flow_map` with `renoise=1`.
    """

    def step(x: Array, z: Array, a: Array, b: Array, last: Array, noise: Array) -> _Carry:
        z = draft(x, row_times(a, x), z, cond)
        return b * z + (1 - b) * noise_scale * noise, z, jnp.int32(1)

    return _walk(step, key, x0, grid, None, None)
