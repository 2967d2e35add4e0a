"""FMLM* with a sampler of your own. Everything else is the baseline's, so its run is used again.

python -m fixedpoint_flow.main --config=examples/own_sampler.py[:smoke|quick|gpu|paper]
python -m fixedpoint_flow.main --mode=sample --run=runs/online-HASH --config=examples/own_sampler.py

The sampler's keywords become config keys and flags, such as --config.online.sample.power=1.5. In
Python, `run.with_sampler(SAMPLER)` tries it on any flow map, the pretrained one included.
"""

from typing import Annotated

import jax

import fixedpoint_flow as fpf
from fixedpoint_flow import presets

Positive = Annotated[float, fpf.Range(0, open_low=True)]


def sample(key, model, length, cond, *, num_steps, power: Positive = 2.0, noise: Positive = 1.0):
    """Jumps along a grid whose times crowd near the noise if `power` is above 1."""
    noise_key, key = jax.random.split(key)
    scale = noise * model.flow.noise_scale
    x0 = scale * jax.random.normal(noise_key, (1, length, model.latent_dim))
    grid = fpf.time_grid(num_steps, lambda level: model.flow.quantile(level**power))
    return fpf.sample_flow_map(key, model.two_time, x0, grid, noise_scale=scale, cond=cond)


SAMPLER = fpf.Sampler(sample, diversity="noise")


def get_config(preset="quick"):
    online = presets.online(preset, sampler=SAMPLER)
    return presets.experiment(preset, presets.teacher, online=online)
