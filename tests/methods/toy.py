"""An experiment on tokens whose answers are known: a unigram model, and a student in rounds."""

from typing import Annotated

import flax.linen as nn
import jax
import jax.numpy as jnp

import fixedpoint_flow as fpf
from fixedpoint_flow import presets


class Unigram(nn.Module):
    vocab_size: int

    @nn.compact
    def __call__(self, ids, t):
        bias = self.param("bias", nn.initializers.zeros, (self.vocab_size,))
        return jnp.broadcast_to(bias, (*ids.shape, self.vocab_size))


def likelihood(key, student, teacher, batch):
    assert teacher is None and set(batch) == {"tokens"}
    logits = jax.nn.log_softmax(student.logits(batch["tokens"], 0.0))
    return -jnp.take_along_axis(logits, batch["tokens"][..., None], -1).mean(), {}


def draw(key, model, length, cond, *, num_steps=1, heat: Annotated[float, fpf.Range(0.001)] = 1.0):
    ids = jnp.zeros((1, length), int)
    for i in range(num_steps):
        ids = jax.random.categorical(jax.random.fold_in(key, i), model.logits(ids, 0.0) / heat)
    return fpf.Sample(ids, num_steps)


def climb(key, student, teacher, batch, *, critic, progress, round_index, shift=1.0, kl_scale=1):
    """Each round raises the logits by `shift`."""
    ours, theirs, judged = (m.logits(batch["tokens"], 0.0) for m in (student, teacher, critic))
    metrics = {"progress": progress, "round": round_index, "gap": jnp.mean(judged - ours)}
    return jnp.mean((ours - theirs - shift) ** 2), metrics | {"rise": jnp.mean(ours - theirs)}


def follow(key, student, teacher, batch, *, critic, lead=2.0):
    """The critic keeps `lead` above the student. Its gradient must not move the student."""
    ours, judged = (m.logits(batch["tokens"], 0.0) for m in (student, critic))
    return 100 * jnp.mean((judged - ours - lead) ** 2), {}


SAMPLER, CRITIC = fpf.Sampler(draw, diversity="heat"), fpf.Auxiliary("critic", follow)
FAMILY = fpf.Family("unigram", Unigram, fpf.TokenModel)
COUNTING = fpf.Method(kind="counting", loss=likelihood, sampler=SAMPLER, family=FAMILY)
CLIMBING = fpf.Method(kind="climbing", loss=climb, sampler=SAMPLER, auxiliaries=(CRITIC,))


def get_config(preset="smoke"):
    common = dict(steps=300, adam_rate=0.05, decay_share=0.2, eval_steps=(1, 2))
    critic = dict(adam_rate=0.05, updates=2, head_start=20)
    counts = presets.stage(preset, COUNTING, **common)
    climbs = presets.stage(preset, CLIMBING, parent="counts", rounds=3, critic=critic, **common)
    config = presets.experiment(preset, counts=counts, climbs=climbs)
    config.compute.checkpoint_every = 150
    return config
