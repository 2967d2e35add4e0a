"""Your own loss, trained by our loop. This file is an experiment like those in `experiments/`.

python -m fixedpoint_flow.main --config=examples/own_loss.py[:smoke|quick|gpu|paper]

It adds to the flow-map loss a pull of the one-step jump towards the data's scale. The teacher is
shared with `online.py`. An edit to this file gives the student a new run folder.
"""

import jax
import jax.numpy as jnp

import fixedpoint_flow as fpf
from fixedpoint_flow import presets


def objective(key, student, teacher, batch, *, scale_weight, max_evals):
    """`student` and `teacher` have their weights bound. The keywords are the stage's `loss`."""
    key, noise_key = jax.random.split(key)
    options = student.flow.loss_options()
    loss, metrics = fpf.flow_map_loss(
        key, student.two_time, teacher.denoise, batch, max_evals=max_evals, **options
    )
    x0 = options["noise_scale"] * jax.random.normal(noise_key, batch["x1"].shape)
    scale = (jnp.mean(student.two_time(x0, 0.0, 1.0) ** 2) - jnp.mean(batch["x1"] ** 2)) ** 2
    return loss + scale_weight * scale, {**metrics, "scale": scale}


def get_config(preset="quick"):
    mine = presets.online(preset, objective=objective)
    mine.loss = {"scale_weight": 0.1, "max_evals": 4}
    return presets.experiment(preset, presets.teacher, mine=mine)
