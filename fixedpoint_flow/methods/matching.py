"""Distribution matching: a stage after FMLM*, which trains the student on its own drafts."""

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from fixedpoint_flow.core.flow import interpolate, row_times
from fixedpoint_flow.core.gradients import without_gradient
from fixedpoint_flow.core.pinning import with_prompt
from fixedpoint_flow.core.sampling import Sample, sample_drafts
from fixedpoint_flow.core.shortlist import Shortlist
from fixedpoint_flow.core.times import time_grid
from fixedpoint_flow.core.types import Array, Cond
from fixedpoint_flow.hardware import chips
from fixedpoint_flow.methods import stages
from fixedpoint_flow.methods.base import Auxiliary, Method, Sampler
from fixedpoint_flow.methods.samplers import jumps_from_noise
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.models.elf import PosteriorModel
from fixedpoint_flow.objectives import rows
from fixedpoint_flow.objectives.cross_entropy import cross_entropy_loss
from fixedpoint_flow.objectives.matching import critic_loss, dmd_loss, mmd_loss
from fixedpoint_flow.objectives.rows import Batch, Loss
from fixedpoint_flow.support.options import Count, Json, NonNegative, Positive

_STEPS, _FEATURE_LEVEL = 4, 0.75


def _drafts(
    key: Array, student: Model, batch: Batch, shortlist: Shortlist | None
) -> tuple[Array, Array, Cond]:
    """As many drafts as the batch has rows, every step's of a few samples; their ids and `cond`."""
    flow, count = student.flow, -(-len(batch["x1"]) // _STEPS)
    cond_key, noise_key = jax.random.split(key)
    few, _ = rows.split_rows(batch, count)
    cond, shape = with_prompt(rows.draw_cond(cond_key, count, flow.guidance), few), few["x1"].shape

    def step(last: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        t, noise = inputs
        given = interpolate(noise, last, t), row_times(t, last), last, cond
        if isinstance(student, PosteriorModel):
            draft, ids = student.draft_tokens(*given, shortlist)
        else:
            ids = student.likeliest(draft := student.draft(*given))
        return jax.lax.stop_gradient(draft), (draft, ids)

    noise = flow.noise_scale * jax.random.normal(noise_key, (_STEPS, *shape))
    times = time_grid(_STEPS, flow.quantile)[:-1]
    written = jax.lax.scan(step, jnp.zeros(shape), (times, noise), unroll=chips.on_cpu())[1]
    drafts, ids = (a.reshape(-1, *a.shape[2:]) for a in written)
    return drafts, ids, jax.tree.map(lambda a: jnp.concatenate([a] * _STEPS), cond)


def _features(key: Array, teacher: Model, x1: Array, prompt: Batch | None) -> Array:
    flow = teacher.flow
    t = row_times(flow.quantile(jnp.asarray(_FEATURE_LEVEL)), x1)
    x0 = flow.noise_scale * jax.random.normal(key, x1.shape)
    return teacher.features(interpolate(x0, x1, t), t, x1, with_prompt(None, prompt))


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
    mmd_weight: NonNegative = 0.0,
    bandwidth: Positive | None = None,
) -> Loss:
    """`dmd_loss` to the teacher, and `mmd_loss` on its features.

    `temperature`, `rarity` and `frequency_penalty` are those of a teacher with the posterior head.
    """
    flow, keys = student.flow, jax.random.split(key, 4)
    # Only a draft's gradient reads the shortlist. A teacher or critic that does so believes any
    # rare token of a draft, and the student then collapses onto those.
    shortlist = student.shortlist(key) if isinstance(student, PosteriorModel) else None
    drafts, _, cond = _drafts(keys[0], student, batch, shortlist)
    sharper = {"temperature": jnp.asarray(temperature), "rarity": jnp.asarray(rarity)}
    if isinstance(teacher, PosteriorModel):
        teacher = teacher.replace(frequency_penalty=frequency_penalty)
    loss, metrics = dmd_loss(
        keys[1],
        lambda x, t, z, cond: teacher.denoise(x, t, z, {**(cond or {}), **sharper}),
        critic.denoise,
        {"x1": drafts},
        noise_scale=flow.noise_scale,
        quantile=flow.quantile,
        cond=cond,
        max_evals=max_evals,
        min_scale=min_scale,
    )
    if not mmd_weight:
        return loss, metrics
    real = without_gradient(lambda x1: _features(keys[2], teacher, x1, batch), batch["x1"])
    mmd, more = mmd_loss(_features(keys[3], teacher, drafts, cond), real, bandwidth=bandwidth)
    return loss + mmd_weight * mmd, metrics | more


def denoise_drafts(
    key: Array, student: Model, teacher: Model, batch: Batch, *, critic: Model
) -> Loss:
    """The critic's loss. A posterior head learns by cross-entropy."""
    draft_key, key = jax.random.split(key)
    drafts, ids, cond = _drafts(draft_key, student, batch, None)
    flow: Json = dict(noise_scale=student.flow.noise_scale, quantile=student.flow.quantile)
    if isinstance(critic, PosteriorModel):
        written = {"x1": drafts, "tokens": ids, **(cond or {})}
        networks = critic.classify, critic.denoise
        return cross_entropy_loss(key, *networks, written, self_cond_share=0, **flow)
    return critic_loss(key, critic.denoise, {"x1": drafts}, cond=cond, **flow)


def _sample(
    key: Array,
    model: Model,
    length: int,
    cond: Cond,
    *,
    num_steps: int = _STEPS,
    noise_factor: Positive = 1.0,
) -> Sample:
    key, x0, grid, scale = jumps_from_noise(key, model, length, num_steps, noise_factor)
    return sample_drafts(key, model.draft, x0, grid, noise_scale=scale, cond=cond)


def _passes(objective: str, loss: Json) -> float:
    """With one update of the critic."""
    return float(8 + loss["max_evals"] + 1.5 * bool(loss["mmd_weight"]))


def _unused_options(objective: str, loss: Json, teacher: Model) -> dict[str, str]:
    unused = {} if loss["mmd_weight"] else {"bandwidth": "loss.mmd_weight is 0"}
    if isinstance(teacher, PosteriorModel):
        return unused
    names = {"temperature", "rarity", "frequency_penalty"} - {teacher.control}
    return unused | dict.fromkeys(
        sorted(names), "it needs a teacher with network.decoder=posterior"
    )


def matching(preset: str, *, parent: str = "online") -> ConfigDict:
    """Distribution matching, from the flow map `parent` and towards that map's teacher."""
    loss = dict(max_evals=2, temperature=1.0, rarity=1.0, min_scale=0.1, mmd_weight=0.0)
    critic = dict(muon_rate=3e-4, adam_rate=1.5e-4, updates=1, head_start=200, loss={}, network={})
    paper = dict(
        steps=9000,
        muon_rate=5e-5,
        adam_rate=2.5e-5,
        warmup_share=0.01,
        decay_share=0.6,
        ema=0.999,
        loss=dict(loss, frequency_penalty=0.0, bandwidth=placeholder(float)),
        critic=critic,
        sample=dict(num_steps=_STEPS, guidance=3.0, temperature=1.0, noise_factor=1.0),
        eval_steps=(1, 2, 4),
    )
    short = dict(muon_rate=1e-3, adam_rate=5e-4, ema=0.98)
    short_critic = dict(muon_rate=6e-3, adam_rate=3e-3, head_start=30)
    settings = stages.choose(
        preset,
        paper,
        smoke=dict(short, steps=100, group_size=8, ema=0.9, critic=short_critic),
        quick=dict(short, steps=600, muon_rate=2.5e-3, adam_rate=1.25e-3, critic=short_critic),
    )
    return stages.stage(preset, "matching", parent, "dmd", settings)


MATCHING = Method(
    kind="matching",
    loss=dmd,
    sampler=Sampler(_sample, diversity="noise_factor"),
    auxiliaries=(Auxiliary("critic", denoise_drafts),),
    parents_teacher=True,
    pins=True,
    passes=_passes,
    listed_passes=lambda loss: (_passes("dmd", loss) - 2, 2.0),
    stage=matching,
    unused_options=_unused_options,
)
