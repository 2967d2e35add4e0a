"""Distribution matching with a loss of your own. Everything else is the baseline's.

python -m fixedpoint_flow.main --config=examples/own_matching_loss.py[:smoke|quick|gpu|paper]

The stage keeps the critic, the learning rates and the sampler of `matching.py`, and the two share
their teacher and flow map. The loss's own keyword becomes --config.mine.loss.weight.
"""

import jax
import jax.numpy as jnp

import fixedpoint_flow as fpf
from fixedpoint_flow import configs, presets


def objective(key, student, teacher, batch, *, critic, weight=1.0, **options):
    """Adds to the baseline's loss a pull of the drafts' mean latent towards the data's."""
    key, draft_key = jax.random.split(key)
    baseline = fpf.METHODS["matching"].loss
    loss, metrics = baseline(key, student, teacher, batch, critic=critic, **options)
    drafts = fpf.write_drafts(draft_key, student, batch)
    gap = jnp.mean((drafts.x1.mean(axis=(0, 1)) - batch["x1"].mean(axis=(0, 1))) ** 2)
    return loss + weight * gap, {**metrics, "gap": gap}


def get_config(preset="quick"):
    best = configs.read(f"matching:{preset}")
    mine = presets.changed(best.matching, objective=objective)
    return presets.experiment(preset, teacher=best.teacher, online=best.online, mine=mine)
