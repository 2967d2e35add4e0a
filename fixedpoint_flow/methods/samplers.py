"""The samplers that the flow methods share."""

import jax

from fixedpoint_flow.core.sampling import Sample, sample_flow, sample_flow_map
from fixedpoint_flow.core.solvers import SolverOrName
from fixedpoint_flow.core.times import time_grid
from fixedpoint_flow.core.types import Array, Cond
from fixedpoint_flow.methods.base import Sampler
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.support.options import Count, NonNegative, Positive, Share


def _flow(
    key: Array,
    model: Model,
    length: int,
    cond: Cond,
    *,
    num_steps: int = 32,
    churn: NonNegative = 0.0,
    renoise: Share = 0.0,
    warm_start: bool = True,
    random_grid: bool = False,
    max_evals: Count = 1,
    solver: SolverOrName = "picard",
    tol: NonNegative | None = None,
    noise_factor: Positive = 1.0,
) -> Sample:
    noise_key, grid_key, step_key = jax.random.split(key, 3)
    noise = noise_factor * jax.random.normal(noise_key, (1, length, model.latent_dim))
    return sample_flow(
        step_key,
        *model.plan_flow(noise, num_steps, grid_key if random_grid else None),
        noise_scale=noise_factor * model.flow.noise_scale,
        cond=cond,
        churn=churn,
        renoise=renoise,
        warm_start=warm_start,
        max_evals=max_evals,
        solver=solver,
        tol=tol,
    )


def jumps_from_noise(
    key: Array, model: Model, length: int, num_steps: int, noise_factor: float
) -> tuple[Array, Array, Array, float]:
    """Prepares the arguments with which a flow map samples one text.

    Args:
      key: a JAX random key.
      model: the flow map.
      length: the number of tokens in a row.
      num_steps: N, the number of jumps.
      noise_factor: multiplies the model's noise scale.

    Returns:
      The random key of the later noise, the first state `[1, length, d]`, the grid of times
      `[N + 1]`, and the standard deviation of the noise.
    """
    noise_key, _, step_key = jax.random.split(key, 3)
    scale, grid = noise_factor * model.flow.noise_scale, time_grid(num_steps, model.flow.quantile)
    return (
        step_key,
        scale * jax.random.normal(noise_key, (1, length, model.latent_dim)),
        grid,
        scale,
    )


def _flow_map(
    key: Array,
    model: Model,
    length: int,
    cond: Cond,
    *,
    num_steps: int = 4,
    renoise: Share = 0.0,
    noise_factor: Positive = 1.0,
) -> Sample:
    key, x0, grid, scale = jumps_from_noise(key, model, length, num_steps, noise_factor)
    return sample_flow_map(
        key, model.two_time, x0, grid, noise_scale=scale, cond=cond, renoise=renoise
    )


FLOW_SAMPLER = Sampler(_flow, one_time=True, diversity="noise_factor")
"""The sampler of a flow: `sample_flow` takes Euler steps along the model's `denoise`."""

FLOW_MAP_SAMPLER = Sampler(_flow_map, diversity="noise_factor")
"""The sampler of a flow map: `sample_flow_map` jumps along the model's `two_time`."""
