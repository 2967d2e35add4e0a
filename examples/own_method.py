"""A method of your own, with its loss and its sampler: consistency distillation.

python -m fixedpoint_flow.main --config=examples/own_method.py[:smoke|quick|gpu|paper]
python -m fixedpoint_flow.main --mode=sample --run=runs/consistency-HASH --trust_code --noise=0.8

The keywords of the two functions become config keys, such as --config.consistency.loss.intervals=4,
and the sampler's become flags too. The teacher is shared with `online.py`. An edit to the loss
gives the student a new run folder.
"""

from typing import Annotated

import jax
import jax.numpy as jnp

import fixedpoint_flow as fpf
from fixedpoint_flow import presets

Count = Annotated[int, fpf.Range(1)]


def loss(key, student, teacher, batch, *, intervals: Count = 8, max_evals: Count = 2):
    """A jump to the data must end where it would after one step of the teacher's flow."""
    x1, flow = batch["x1"], student.flow
    noise_key, time_key = jax.random.split(key)
    grid = fpf.time_grid(intervals, flow.quantile)
    index = jax.random.randint(time_key, (len(x1),), 0, intervals)
    s, u = grid[index], grid[index + 1]
    x = fpf.interpolate(flow.noise_scale * jax.random.normal(noise_key, x1.shape), x1, s)

    cold = jnp.zeros_like(x)
    solution = fpf.fixed_point(lambda z: teacher.denoise(x, s, z), cold, max_evals=max_evals)
    later = fpf.jump(solution.value, x, s, u)
    target = jnp.where(u[:, None, None] == 1, later, student.two_time(later, u, 1.0))
    error = jnp.mean((student.two_time(x, s, 1.0) - jax.lax.stop_gradient(target)) ** 2)
    return error, {"teacher_residual": solution.residual.mean()}


def sample(key, model, length, cond, *, num_steps=4, noise: Annotated[float, fpf.Range(0)] = 1.0):
    """One text: jump to the data, go part of the way back with fresh noise, and jump again."""
    shape, flow = (1, length, model.latent_dim), model.flow
    grid = fpf.time_grid(num_steps, flow.quantile)

    def step(i, estimate):
        x0 = noise * flow.noise_scale * jax.random.normal(jax.random.fold_in(key, i), shape)
        return model.two_time(fpf.interpolate(x0, estimate, grid[i]), grid[i], 1.0, cond)

    x = jax.lax.fori_loop(0, num_steps, step, jnp.zeros(shape))
    return fpf.Sample(x, num_evals=num_steps)


SAMPLER = fpf.Sampler(sample, diversity="noise")  # A comparison tunes this option first.
CONSISTENCY = fpf.Method(kind="consistency", loss=loss, sampler=SAMPLER)


def get_config(preset="quick"):
    student = presets.stage(preset, CONSISTENCY, parent="teacher")
    return presets.experiment(preset, presets.teacher, consistency=student)
