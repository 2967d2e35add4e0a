"""Di4C: distilling discrete diffusion into a mixture, whose latent ties the positions together."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy

from fixedpoint_flow.core import pinning
from fixedpoint_flow.core.discrete import Masking, Process
from fixedpoint_flow.core.readout import Readout, categorical, in_chunks
from fixedpoint_flow.core.types import Array, Cond
from fixedpoint_flow.objectives import rows
from fixedpoint_flow.support.options import Count, Share

Mixture = Callable[[Array, Array, Array], Readout]
"""`classify(y, c, latent)`: the logits of the clean tokens, given each row's latent in (0, 1)."""

_LOW_SHARE, _DATA_WEIGHT = 0.3, 0.1


class Networks(NamedTuple):
    """The three networks of Di4C's loss.

    Attributes:
      student: the mixture in training.
      target: the student without dropout.
      teacher: the network to distil.
      teacher_is_mixture: whether the teacher reads its latent. Any other teacher ignores it.
    """

    student: Mixture
    target: Mixture
    teacher: Mixture
    teacher_is_mixture: bool

    def given(self, prompt: Cond) -> "Networks":
        """Binds one row's prompt, which each network must then take as the keyword `prompt`."""
        networks: tuple[Callable[..., Readout], ...] = self[:3]
        student, target, teacher = (functools.partial(n, prompt=prompt) for n in networks)
        return Networks(student, target, teacher, self.teacher_is_mixture)


class Draw(NamedTuple):
    """The random draws for one row, with M latents for each kind of network call.

    Attributes:
      n: the noise level, a scalar.
      y: the noisy tokens, `[L]`.
      latent: the latents of the student, `[M]`.
      latent_target: the latents of the target network, `[M]`.
      latent_teacher: the latents of the teacher's prediction at y, `[M]`.
      latent_step: the latents of the teacher's reverse steps, `[M]`.
    """

    n: Array
    y: Array
    latent: Array
    latent_target: Array
    latent_teacher: Array
    latent_step: Array


class Targets(NamedTuple):
    """The values that the student is compared with on one row.

    Attributes:
      teacher: the teacher's logits at y, with M rows for a mixture and otherwise one.
      later: the tokens after each of M independent teacher steps from y, `[M, L]`.
      student: the target network's logits at `later`.
    """

    teacher: Readout
    later: Array
    student: Readout


def _at(classify: Mixture, process: Process, y: Array, n: Array, latents: Array) -> Readout:
    y = jnp.broadcast_to(y, (len(latents), y.shape[-1]))
    return classify(y, process.scalar(jnp.full(len(latents), n)), latents)


def targets(noise: Array, networks: Networks, process: Process, draw: Draw, grid: int) -> Targets:
    """Computes the targets for one row, by M teacher steps of size `min(1 / grid, n / 2)`.

    Args:
      noise: a JAX random key, or uniform numbers `[M, L, V]`, for `Transition.draw`.
      networks: the student, its target network and the teacher.
      process: the forward process that corrupts the tokens.
      draw: the random draws for the row.
      grid: the number of noise levels, which are the multiples of `1 / grid`.

    Returns:
      The targets, through which no gradient flows.
    """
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
    """Computes C(v), the log-likelihood of v under the marginals' product minus the mixture's.

    Args:
      log_probs: the log-probability of each token of the text v under each latent, `[L, M, ...]`.

    Returns:
      C(v), `[...]`. It is negative where the mixture explains v better than its marginals do.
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
    known: Array | None = None,
) -> dict[str, Array]:
    """Computes the three terms of `di4c_loss` for one row and given random draws.

    Args:
      student: the mixture in training, `student(y, c, latent)`.
      process: the forward process that corrupts the tokens.
      tokens: the clean tokens, `[L]`.
      draw: the random draws for the row.
      found: the row's targets, from `targets`.
      drawn: one text sampled from each of the target network's M predictions, `[M, L]`.
      threshold: the noise level below which the `distil` term replaces the `consistency` term.
      known: a boolean mask `[L]` of the positions that a prompt gives, which count in no term.

    Returns:
      The scalars `data`, `distil` and `consistency`, each summed over the positions.
    """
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
    is_clean = process.is_clean(draw.y) if known is None else known | process.is_clean(draw.y)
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
    """Computes Di4C's loss, summed over the positions of a row and averaged over the rows.

    The `data` term matches the mixture's mean to the teacher, and its correlations to the clean
    text. The `consistency` term matches the mixture to its own texts after one teacher step. At low
    noise, the `distil` term instead matches the prediction under each latent to the teacher.

    Args:
      key: a JAX random key.
      networks: the student, its target network and the teacher.
      process: the forward process that corrupts the tokens.
      batch: holds the clean `tokens` `[B, L]`, and any prompt.
      latents: the number of latents M that each row draws.
      grid: the number of noise levels, which are the multiples of `1 / grid`.
      threshold: the noise level below which the `distil` term replaces the `consistency` term.

    Returns:
      The scalar loss, and its terms as the metrics `data`, `distil` and `consistency`.
    """

    def one_row(key: Array, tokens: Array, prompt: Cond) -> dict[str, Array]:
        keys, known = jax.random.split(key, 5), pinning.known_in(prompt)
        prompt = jax.tree.map(lambda a: a[None], prompt)
        # Only uniform noise can pass for a known token, so only its networks get the prompt.
        own = networks.given(prompt) if prompt and not isinstance(process, Masking) else networks
        coin, u = jax.random.uniform(keys[0], (2,))
        n = jnp.where(coin < _LOW_SHARE, threshold * u, threshold + (1 - threshold) * u)
        n = jnp.maximum(jnp.ceil(n * grid), 1) / grid
        # The released code rounds the level up once more before it masks.
        masked_at = n + isinstance(process, Masking) / grid
        y = pinning.pin(process.corrupt(keys[1], tokens[None], masked_at[None]), prompt)[0]
        draw = Draw(n, y, *jax.random.uniform(keys[2], (4, latents)))
        found = targets(keys[3], own, process, draw, grid)
        drawn = categorical(keys[4], found.student)
        drawn = jnp.where(process.is_clean(found.later), found.later, drawn)
        return terms(own.student, process, tokens, draw, found, drawn, threshold, known)

    tokens, prompts = batch["tokens"], pinning.with_prompt(None, batch)
    each = jax.vmap(one_row)(jax.random.split(key, len(tokens)), tokens, prompts)
    parts = jax.tree.map(jnp.mean, each)
    return parts["data"] + parts["distil"] + parts["consistency"], parts
