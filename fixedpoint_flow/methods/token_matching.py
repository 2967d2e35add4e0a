"""Token matching: a student that revises its draft in each pass, straight from a teacher.

The teacher must have a head that predicts tokens. docs/matching.md explains the method.
"""

import jax
import jax.numpy as jnp
from jax.scipy.special import logit

from fixedpoint_flow.core.flow import interpolate, row_times
from fixedpoint_flow.core.pinning import pin, with_prompt
from fixedpoint_flow.core.readout import Readout, argmax
from fixedpoint_flow.core.sampling import Sample, sample_drafts
from fixedpoint_flow.core.solvers import fixed_point
from fixedpoint_flow.core.types import Array, Cond, Quantile
from fixedpoint_flow.methods.base import Auxiliary, Method, Sampler
from fixedpoint_flow.methods.matching import DRAFTS, passes_with_critic
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.objectives import rows
from fixedpoint_flow.objectives.rows import Batch, Loss
from fixedpoint_flow.objectives.token_matching import token_dmd_loss
from fixedpoint_flow.support.options import Count, Json, Positive

_TIME_SHIFT = 0.25


def draft_times(model: Model, count: int) -> Array:
    """Lists the times at which a student writes its first drafts.

    They do not depend on the number of steps, so a sampler can stop after any draft.

    Args:
      model: the student.
      count: the number of drafts.

    Returns:
      The quantiles `(4 i + 1) / (4 i + 5)` of the training times, for i from 0: `[count]`.
    """
    i = jnp.arange(count)
    return model.flow.quantile((4 * i + 1) / (4 * i + 5))


def _later(model: Model, shift: float) -> Quantile:
    """Returns the distribution of the training times, with their logits raised by `shift`."""
    return lambda p: jax.nn.sigmoid(logit(model.flow.quantile(p)) + shift)


def _write_drafts(key: Array, student: Model, batch: Batch) -> tuple[Readout, Array, Cond]:
    """Writes a quarter as many texts as the batch has, and keeps all four drafts of each.

    Returns the logits, the tokens and the prompts. No gradient flows from a draft to the next.
    """
    few, _ = rows.split_rows(batch, -(-len(batch["x1"]) // DRAFTS))
    cond, last = with_prompt(None, few), jnp.zeros_like(few["x1"])
    noises = student.flow.noise_scale * jax.random.normal(key, (DRAFTS, *last.shape))
    features, tokens = [], []
    for t, noise in zip(draft_times(student, DRAFTS), noises, strict=True):
        x = interpolate(noise, last, t)
        logits = student.head.classify(student, x, row_times(t, x), last, cond)
        features.append(logits.features)
        tokens.append(argmax(jax.lax.stop_gradient(logits)))
        last = student.embed(tokens[-1])
    prompts = jax.tree.map(lambda a: jnp.concatenate([a] * DRAFTS), cond)
    return logits._replace(features=jnp.concatenate(features)), jnp.concatenate(tokens), prompts


def token_dmd(
    key: Array,
    student: Model,
    teacher: Model,
    batch: Batch,
    *,
    critic: Model,
    max_evals: Count = 2,
    time_shift: float = _TIME_SHIFT,
) -> Loss:
    """Computes `token_dmd_loss` on the student's own drafts, against the teacher and the critic.

    Args:
      key: a JAX random key.
      student: the model in training.
      teacher: the frozen denoiser of the data.
      batch: gives the number of drafts, and any prompts.
      critic: the denoiser of the student's drafts.
      max_evals: the number of teacher calls.
      time_shift: raises the logits of the times at which drafts are judged, from the teacher's
        training times. A higher value gives samples with fewer faults, but with less variety.

    Returns:
      The loss and its metrics.
    """
    draft_key, noise_key = jax.random.split(key)
    logits, tokens, cond = _write_drafts(draft_key, student, batch)
    y, quantile = student.embed(tokens), _later(student, time_shift)
    draw = rows.draw_noising(noise_key, y, student.flow.noise_scale, quantile, None)
    x, t = draw.state(y), draw.t
    z = cold = jnp.zeros_like(x)
    if max_evals > 1:
        z = fixed_point(lambda z: teacher.denoise(x, t, z, cond), z, max_evals=max_evals - 1).value
    real = teacher.head.classify(teacher, x, t, z, cond)
    fake = critic.head.classify(critic, x, t, cold, cond)
    return token_dmd_loss(logits, tokens, real, fake, cond=cond), {}


def denoise_drafts(
    key: Array, student: Model, teacher: Model, batch: Batch, *, critic: Model
) -> Loss:
    """Computes the critic's cross-entropy on the student's drafts.

    Args:
      key: a JAX random key.
      student: the model that writes the drafts.
      teacher: unused.
      batch: gives the number of drafts, and any prompts.
      critic: the model in training.

    Returns:
      The loss and its metrics.
    """
    draft_key, key = jax.random.split(key)
    _, tokens, cond = _write_drafts(draft_key, student, batch)
    drafts = {"x1": student.embed(tokens), "tokens": tokens}
    flow: Json = dict(noise_scale=student.flow.noise_scale, quantile=_later(student, _TIME_SHIFT))
    return critic.head.critic_loss(key, critic, drafts, cond, **flow)


def _sample(
    key: Array,
    model: Model,
    length: int,
    cond: Cond,
    *,
    num_steps: int = DRAFTS,
    noise_factor: Positive = 1.0,
) -> Sample:
    def draft(x: Array, t: Array, z: Array, cond: Cond = None) -> Array:
        return pin(model.embed(argmax(model.head.classify(model, x, t, z, cond))), cond)

    noise_key, key = jax.random.split(key)
    scale, times = noise_factor * model.flow.noise_scale, draft_times(model, num_steps)
    x = (1 - times[0]) * scale * jax.random.normal(noise_key, (1, length, model.latent_dim))
    return sample_drafts(key, draft, x, jnp.append(times, 1.0), noise_scale=scale, cond=cond)


TOKEN_MATCHING = Method(
    kind="token_matching",
    loss=token_dmd,
    sampler=Sampler(_sample, one_time=True, reads_probabilities=True, diversity="noise_factor"),
    auxiliaries=(Auxiliary("critic", denoise_drafts),),
    parents=("teacher",),
    pins=True,
    passes=passes_with_critic,
    recipe="token_matching",
)
