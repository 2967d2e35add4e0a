"""Di4C: distilling discrete diffusion into a mixture, whose latent ties the positions together."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy

from fixedpoint_flow.core.discrete import Masking, Process
from fixedpoint_flow.core.readout import Readout, categorical, in_chunks
from fixedpoint_flow.core.types import Array
from fixedpoint_flow.objectives import rows
from fixedpoint_flow.support.options import Count, Share

Mixture = Callable[[Array, Array, Array], Readout]
"""`classify(y, c, latent)`, with a latent in (0, 1) for each row."""

_LOW_SHARE, _DATA_WEIGHT = 0.3, 0.1


class Networks(NamedTuple):
    """`target` is the student without dropout. A teacher that is no mixture ignores its latent."""

    student: Mixture
    target: Mixture
    teacher: Mixture
    teacher_is_mixture: bool


class Draw(NamedTuple):
    """For one row: its level, its noisy tokens `[L]`, and M latents for each kind of call."""

    n: Array
    y: Array
    latent: Array
    latent_target: Array
    latent_teacher: Array
    latent_step: Array


class Targets(NamedTuple):
    """The teacher's logits at y; the tokens `[M, L]` after its M steps; the student's there."""

    teacher: Readout
    later: Array
    student: Readout


def _at(classify: Mixture, process: Process, y: Array, n: Array, latents: Array) -> Readout:
    y = jnp.broadcast_to(y, (len(latents), y.shape[-1]))
    return classify(y, process.scalar(jnp.full(len(latents), n)), latents)


def targets(noise: Array, networks: Networks, process: Process, draw: Draw, grid: int) -> Targets:
    """For one row. `noise` is that of `Transition.draw`."""
    n, y, count = draw.n, draw.y, len(draw.latent)
    m = n - jnp.minimum(1 / grid, n / 2)
    if networks.teacher_is_mixture:
        teacher = _at(networks.teacher, process, y, n, draw.latent_teacher)
        stepping = _at(networks.teacher, process, y, n, draw.latent_step)
    else:
        teacher = _at(networks.teacher, process, y, n, draw.latent_teacher[:1])
        stepping = teacher._replace(features=teacher.features.repeat(count, axis=0))
    later = process.transition(stepping, jnp.tile(y, (count, 1)), n, m).draw(noise)
    student = _at(networks.target, process, later, m, draw.latent_target)
    return jax.lax.stop_gradient(Targets(teacher, later, student))


def _log_mean_exp(values: Array, axis: int) -> Array:
    return jax.nn.logsumexp(values, axis=axis) - jnp.log(values.shape[axis])


def correlation(log_probs: Array) -> Array:
    """C(v): what the mixture loses on v against the product of its marginals.

    `log_probs` is `[L, M, ...]`: of the token at each position, under each latent.
    """
    return _log_mean_exp(log_probs, 1).sum(axis=0) - _log_mean_exp(log_probs.sum(axis=0), 0)


def terms(
    student: Mixture,
    process: Process,
    tokens: Array,
    draw: Draw,
    found: Targets,
    drawn: Array,
    threshold: float,
) -> dict[str, Array]:
    """The three parts of one row's loss. `drawn` is a text `[M, L]` from each of the targets."""
    own = _at(student, process, draw.y, draw.n, draw.latent)
    size = own.kernel.shape[1]

    def at_position(p: Array, f: Array, q: Array, later: Array, asked: Array) -> list[Array]:
        each = own.log_probs(p)
        mean = _log_mean_exp(each, -2)
        f = jnp.exp(found.teacher.log_probs(f)).mean(axis=-2)
        q = jnp.exp(found.student.log_probs(q))
        q = jnp.where(process.is_clean(later)[..., None], jax.nn.one_hot(later, size), q)
        pairs = (f, mean), (f, each.mean(axis=-2)), (q.mean(axis=-2), mean)
        divergences = [(xlogy(a, a) - a * log_b).sum(axis=-1) for a, log_b in pairs]
        return [*divergences, jnp.take_along_axis(each, asked[..., None, :], axis=-1)]

    asked = jnp.concatenate([tokens[None], drawn])
    by_latent = own.features, found.teacher.features, found.student.features, found.later, asked
    inputs = (a.swapaxes(0, 1)[None] for a in by_latent)
    results = in_chunks(at_position, 2 * len(drawn) * size, *inputs)
    is_clean = process.is_clean(draw.y)
    *divergences, picked = (jnp.where(is_clean, 0, a[0].T).T for a in results)
    to_teacher, each_to_teacher, to_target = (a.sum() for a in divergences)
    lost, is_low = correlation(picked), draw.n < threshold
    return {
        "data": to_teacher + _DATA_WEIGHT * jax.nn.sigmoid(20 * (draw.n - 0.5)) * lost[0],
        "distil": jnp.where(is_low, each_to_teacher, 0),
        "consistency": jnp.where(is_low, 0, to_target + lost[1:].mean()),
    }


def di4c_loss(
    key: Array,
    networks: Networks,
    process: Process,
    batch: rows.Batch,
    *,
    latents: Count = 16,
    grid: Count = 1024,
    threshold: Share = 0.02,
) -> rows.Loss:
    """The mixture's mean matches the teacher, and its texts those of its own less noisy self.

    Levels are multiples of `1 / grid`. Below `threshold`, each latent matches the teacher instead.
    The loss is a sum over a row's positions.
    """

    def one_row(key: Array, tokens: Array) -> dict[str, Array]:
        keys = jax.random.split(key, 5)
        coin, u = jax.random.uniform(keys[0], (2,))
        n = jnp.where(coin < _LOW_SHARE, threshold * u, threshold + (1 - threshold) * u)
        n = jnp.maximum(jnp.ceil(n * grid), 1) / grid
        # The released code rounds the level up once more before it masks.
        masked_at = n + isinstance(process, Masking) / grid
        y = process.corrupt(keys[1], tokens[None], masked_at[None])[0]
        draw = Draw(n, y, *jax.random.uniform(keys[2], (4, latents)))
        found = targets(keys[3], networks, process, draw, grid)
        drawn = categorical(keys[4], found.student)
        drawn = jnp.where(process.is_clean(found.later), found.later, drawn)
        return terms(networks.student, process, tokens, draw, found, drawn, threshold)

    tokens = batch["tokens"]
    parts = jax.tree.map(jnp.mean, jax.vmap(one_row)(jax.random.split(key, len(tokens)), tokens))
    return parts["data"] + parts["distil"] + parts["consistency"], parts
