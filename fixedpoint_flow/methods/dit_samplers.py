"""The samplers that the baselines share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fixedpoint_flow.core.discrete import Masking, Process, Uniform, sample_discrete
from fixedpoint_flow.core.one_hot import sample_one_hot
from fixedpoint_flow.core.pinning import pin
from fixedpoint_flow.core.readout import Readout, argmax
from fixedpoint_flow.core.sampling import Sample
from fixedpoint_flow.core.times import time_grid
from fixedpoint_flow.core.types import Array, Cond
from fixedpoint_flow.methods import confidence
from fixedpoint_flow.methods.base import Sampler
from fixedpoint_flow.models.dit import DiTModel, OneHotModel, for_text
from fixedpoint_flow.support.options import Positive, Share


def _predict(
    model: DiTModel, cond: Cond, prompt: Cond = None
) -> Callable[[Array, Array, Array], Readout]:
    """Returns a sampler's `predict(key, y, c)`, which draws a mixture's latent at every call."""

    def predict(key: Array, y: Array, c: Array) -> Readout:
        return for_text(model.classify(y, c, jax.random.uniform(key, c.shape), prompt=prompt), cond)

    return predict


def _from_noise(key: Array, process: Process, length: int) -> tuple[Array, Array]:
    start_key, key = jax.random.split(key)
    return key, process.noise(start_key, (1, length))


def _masked(key: Array, model: DiTModel, length: int, cond: Cond, *, num_steps: int = 4) -> Sample:
    key, start = _from_noise(key, process := Masking(model.size), length)
    return sample_discrete(key, _predict(model, cond), process, pin(start, cond), num_steps)


def _uniform(
    key: Array,
    model: DiTModel,
    length: int,
    cond: Cond,
    *,
    num_steps: int = 4,
    greedy_tail: bool = False,
) -> Sample:
    key, start = _from_noise(key, process := Uniform(model.size), length)
    predict = _predict(model, cond, prompt=cond)
    return sample_discrete(key, predict, process, start, num_steps, greedy_tail=greedy_tail)


def _one_hot(
    key: Array,
    model: OneHotModel,
    length: int,
    cond: Cond,
    *,
    num_steps: int = 4,
    renoise: Share = 0.0,
    noise_factor: Positive = 1.0,
) -> Sample:
    noise, grid = (
        jax.random.split(key, (num_steps, 1, length)),
        time_grid(num_steps, model.quantile),
    )
    last = sample_one_hot(
        *model.as_network().given(cond), noise, grid, renoise=renoise, noise_factor=noise_factor
    )
    return Sample(argmax(for_text(last)), jnp.full(1, num_steps))


MASKED_SAMPLER = Sampler(_masked, masks=("prefix", "gap"), confidence=confidence.of_masked)
UNIFORM_SAMPLER = Sampler(_uniform, confidence=confidence.of_uniform)
ONE_HOT_SAMPLER = Sampler(_one_hot, diversity="noise_factor", confidence=confidence.of_one_hot)
