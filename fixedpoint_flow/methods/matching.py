"""Distribution matching: a stage after FMLM*, which trains the student on its own drafts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fixedpoint_flow.core import chips
from fixedpoint_flow.core.flow import interpolate, row_times
from fixedpoint_flow.core.pinning import with_prompt
from fixedpoint_flow.core.sampling import Sample, sample_drafts
from fixedpoint_flow.core.times import time_grid
from fixedpoint_flow.core.types import Array, Cond
from fixedpoint_flow.methods.base import Auxiliary, Method, Sampler
from fixedpoint_flow.methods.samplers import jumps_from_noise
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.objectives import rows
from fixedpoint_flow.objectives.matching import dmd_loss
from fixedpoint_flow.objectives.rows import Batch, Loss
from fixedpoint_flow.support.options import Count, Json, NonNegative, Positive

DRAFTS = 4
"""The number of drafts of each text in training, and by default in sampling."""


class Drafts(NamedTuple):
    """The texts that a student has sampled during training.

    Attributes:
      x1: the drafts' latents `[B, L, d]`, which carry the student's gradient.
      tokens: their ids, `[B, L]`.
      cond: the guidance and any prompt that each was written with.
    """

    x1: Array
    tokens: Array
    cond: Cond


def write_drafts(
    key: Array, student: Model, batch: Batch, *, shortlist_key: Array | None = None
) -> Drafts:
    """Lets a flow map write a few texts in four steps, and keeps the draft of every step.

    The steps are those of `sample_drafts`, and no gradient flows from one to the next.

    Args:
      key: a JAX random key.
      student: the flow map.
      batch: gives the number of drafts, rounded up to a multiple of four, and any prompts.
      shortlist_key: lets a head with a shortlist take the drafts' gradient over that list alone.

    Returns:
      The `Drafts`.
    """
    flow, count = student.flow, -(-len(batch["x1"]) // DRAFTS)
    cond_key, noise_key = jax.random.split(key)
    few, _ = rows.split_rows(batch, count)
    cond, shape = with_prompt(rows.draw_cond(cond_key, count, flow.guidance), few), few["x1"].shape
    drafter = student.head.drafter(student, shortlist_key)

    def step(last: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        t, noise = inputs
        draft, ids = drafter(interpolate(noise, last, t), row_times(t, last), last, cond)
        return jax.lax.stop_gradient(draft), (
            draft,
            student.likeliest(draft) if ids is None else ids,
        )

    noise = flow.noise_scale * jax.random.normal(noise_key, (DRAFTS, *shape))
    times = time_grid(DRAFTS, flow.quantile)[:-1]
    written = jax.lax.scan(step, jnp.zeros(shape), (times, noise), unroll=chips.on_cpu())[1]
    x1, tokens = (a.reshape(-1, *a.shape[2:]) for a in written)
    return Drafts(x1, tokens, jax.tree.map(lambda a: jnp.concatenate([a] * DRAFTS), cond))


def dmd(
    key: Array,
    student: Model,
    teacher: Model,
    batch: Batch,
    *,
    critic: Model,
    max_evals: Count = 2,
    temperature: Positive = 1.0,
    rarity: Positive = 1.0,
    frequency_penalty: NonNegative = 0.0,
    min_scale: Positive = 0.1,
) -> Loss:
    """Computes `dmd_loss` on the student's own drafts, against the teacher and the critic.

    Args:
      key: a JAX random key.
      student: the flow map in training.
      teacher: the frozen denoiser of the data.
      batch: gives the number of drafts, and any prompts.
      critic: the denoiser of the student's drafts.
      max_evals: the number of teacher calls.
      temperature: the temperature of the teacher's head.
      rarity: the rarity of the teacher's head.
      frequency_penalty: the frequency penalty of the teacher's head.
      min_scale: the lower bound on the denominator that normalises the gradient.

    Returns:
      The loss and its metrics.
    """
    draft_key, noise_key = jax.random.split(key)
    drafts = write_drafts(draft_key, student, batch, shortlist_key=key)
    teacher = teacher.with_controls(
        temperature=temperature, rarity=rarity, frequency_penalty=frequency_penalty
    )
    return dmd_loss(
        noise_key,
        teacher.denoise,
        critic.denoise,
        {"x1": drafts.x1},
        noise_scale=student.flow.noise_scale,
        quantile=student.flow.quantile,
        cond=drafts.cond,
        max_evals=max_evals,
        min_scale=min_scale,
    )


def denoise_drafts(
    key: Array, student: Model, teacher: Model, batch: Batch, *, critic: Model
) -> Loss:
    """Computes the critic's loss on the student's drafts, in the form that fits its head.

    That is `critic_loss`, or `cross_entropy_loss` for a head that predicts tokens.

    Args:
      key: a JAX random key.
      student: the flow map that writes the drafts.
      teacher: unused.
      batch: gives the number of drafts, and any prompts.
      critic: the model in training.

    Returns:
      The loss and its metrics.
    """
    draft_key, key = jax.random.split(key)
    x1, tokens, cond = write_drafts(draft_key, student, batch)
    flow: Json = dict(noise_scale=student.flow.noise_scale, quantile=student.flow.quantile)
    return critic.head.critic_loss(key, critic, {"x1": x1, "tokens": tokens}, cond, **flow)


def _sample(
    key: Array,
    model: Model,
    length: int,
    cond: Cond,
    *,
    num_steps: int = DRAFTS,
    noise_factor: Positive = 1.0,
) -> Sample:
    key, x0, grid, scale = jumps_from_noise(key, model, length, num_steps, noise_factor)
    return sample_drafts(key, model.draft, x0, grid, noise_scale=scale, cond=cond)


def passes_with_critic(objective: str, loss: Json) -> float:
    """Counts the network passes for each row, with those of one update of the critic."""
    of_student, of_critic = 3 + 1, 1 + 3  # Each is trained, and calls the other once.
    return float(of_student + of_critic + loss["max_evals"])


def _unused_options(objective: str, loss: Json, teacher: Model) -> dict[str, str]:
    read = {*teacher.head.controls, *teacher.head.teacher_controls}
    unread = sorted({"temperature", "rarity", "frequency_penalty"} - read)
    return dict.fromkeys(unread, "it needs a teacher with network.decoder=posterior")


MATCHING = Method(
    kind="matching",
    loss=dmd,
    sampler=Sampler(_sample, diversity="noise_factor"),
    auxiliaries=(Auxiliary("critic", denoise_drafts),),
    parents_teacher=True,
    pins=True,
    passes=passes_with_critic,
    listed_passes=lambda loss: (passes_with_critic("dmd", loss) - 2, 2.0),
    recipe="matching",
    unused_options=_unused_options,
)
