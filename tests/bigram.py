"""An experiment that trains in about a second, for tests of what any stage goes through.

Its network is a bigram model, which can learn the Markov chain exactly. Its loss uses its random
key, and its matrices are large enough for Muon and FSDP.
"""

from typing import Annotated

import flax.linen as nn
import jax
import jax.numpy as jnp

import fixedpoint_flow as fpf
from fixedpoint_flow import presets


class Bigram(nn.Module):
    vocab_size: int

    @nn.compact
    def __call__(self, ids, t):
        return nn.Dense(self.vocab_size)(nn.Embed(self.vocab_size, 256)(ids))


def loss(key, student, teacher, batch):
    """The cross-entropy of each next token, with random weights whose mean is one."""
    ids = batch["tokens"]
    logits = jax.nn.log_softmax(student.logits(ids[:, :-1], 0.0))
    surprise = -jnp.take_along_axis(logits, ids[:, 1:, None], -1)
    return jnp.mean(jax.random.uniform(key, surprise.shape, minval=0.5, maxval=1.5) * surprise), {}


def walk(key, model, length, cond, *, num_steps=1, heat: Annotated[float, fpf.Range(0.01)] = 1.0):
    def step(last, key):
        following = jax.random.categorical(key, model.logits(last, 0.0) / heat)
        return following, following[0, 0]

    first = jax.random.randint(key, (1, 1), 0, model.vocab_size)
    return fpf.Sample(jax.lax.scan(step, first, jax.random.split(key, length))[1][None], length)


FAMILY = fpf.Family("bigram", Bigram, fpf.TokenModel)
SAMPLER = fpf.Sampler(walk, diversity="heat")
WALKING = fpf.Method(kind="walking", loss=loss, sampler=SAMPLER, family=FAMILY)


def get_config(preset="smoke"):
    config = presets.experiment(preset, teacher=presets.stage(preset, WALKING, eval_steps=(1,)))
    config.compute.watch.times = 0
    return config
