"""Diffusion with uniform noise: Duo's bound and curriculum, and its distillation, DCD."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fixedpoint_flow.core import gaussian_view
from fixedpoint_flow.core.discrete import NOISE_RATE, Classify, Uniform, keep
from fixedpoint_flow.core.flow import per_position
from fixedpoint_flow.core.gaussian_view import PAPER_SIZE, Level, Race
from fixedpoint_flow.core.pinning import scored
from fixedpoint_flow.core.precision import dot_to_float32
from fixedpoint_flow.core.readout import argmax, divergence, in_chunks, reduce_logits
from fixedpoint_flow.core.types import Array
from fixedpoint_flow.objectives import rows

CURRICULUM_ENDS, DCD_ENDS = (-3.55, -1.85), (-4.0, -1.0)


class Noisy(NamedTuple):
    """A batch of noisy tokens, in the form that Duo's loss needs.

    Attributes:
      state: the network's input, as rows or mixtures of rows of its table, `[B, L, width]`.
      y: the noisy tokens, `[B, L]`.
      a: the keep probability of each row, `[B]`.
      slope: the derivative da/dn of each row, `[B]`.
    """

    state: Array
    y: Array
    a: Array
    slope: Array


def hard(table: Array, y: Array, n: Array) -> Noisy:
    """Embeds noisy tokens as they are, without the curriculum's relaxation.

    Args:
      table: the network's embedding table, `[V, width]`.
      y: the noisy tokens, `[B, L]`.
      n: the noise levels, `[B]`.

    Returns:
      The embedded tokens with their noise schedule.
    """
    return Noisy(table.astype(jnp.float32)[y], y, keep(n), jnp.full_like(n, -NOISE_RATE))


def soft(noise: Array, table: Array, tokens: Array, level: Level, temperature: float) -> Noisy:
    """Builds the relaxed input of Duo's curriculum from the Gaussian state `w = α e_k + σ ε`.

    The network reads `softmax(w / temperature) @ table`, and the noisy token is the argmax of w.

    Args:
      noise: a random key for each position, `[B, L]`, or ε itself, `[B, L, V]`.
      table: the network's embedding table, `[V, width]`.
      tokens: the clean tokens, `[B, L]`.
      level: the noise level of each row. Its μ is `α / σ`, with `α² + σ² = 1`.
      temperature: the temperature of the curriculum's softmax.

    Returns:
      The relaxed input with its noisy tokens and noise schedule.
    """

    def read(noise: Array, tokens: Array, mu: Array) -> tuple[Array, Array]:
        w = mu[..., None] * jax.nn.one_hot(tokens, len(table))
        w = (w + gaussian_view.normal(noise, len(table))) / jnp.hypot(1, mu)[..., None]
        weights = jax.nn.softmax(w / temperature)
        return dot_to_float32(weights.astype(table.dtype), table), argmax(w)

    state, y = in_chunks(read, len(table), noise, tokens, per_position(level.mu, tokens))
    return Noisy(state, y, level.a, level.slope)


def duo_terms(classify: Classify, tokens: Array, noisy: Noisy) -> Array:
    """Computes `duo_loss` at each position, for given random draws.

    Args:
      classify: the network in training, `classify(state, c)`, which reads embedded tokens.
      tokens: the clean tokens, `[B, L]`.
      noisy: the corrupted batch, from `hard` or `soft`.

    Returns:
      The losses, `[B, L]`.
    """

    def term(logits: Array, k: Array, y: Array, a: Array) -> Array:
        size, a = logits.shape[-1], a[..., None]

        def log_ratios(p: Array) -> Array:
            log_mass = jnp.log(size * a * p + (1 - a))
            return log_mass - (log_mass * jax.nn.one_hot(y, size)).sum(axis=-1, keepdims=True)

        true = log_ratios(jax.nn.one_hot(k, size))
        gap = log_ratios(jax.nn.softmax(logits)) - true
        return (jnp.exp(true) * (jnp.expm1(gap) - gap) / (size * a)).sum(axis=-1)

    logits, a = classify(noisy.state, -jnp.log(noisy.a)), per_position(noisy.a, tokens)
    return -noisy.slope[:, None] * reduce_logits(term, logits, tokens, noisy.y, a)


def duo_loss(
    key: Array,
    classify: Classify,
    table: Array,
    batch: rows.Batch,
    *,
    curriculum: Array | None = None,
    temperature: float = 1e-3,
) -> rows.Loss:
    """Computes Duo's loss, the mean over positions of `-a′/(V a) Σ [S - R + R ln(R/S)]`.

    a is the keep probability and a′ its derivative in the noise level. The sum is over the V ids. R
    and S are the true and the predicted ratio of an id's probability to that of the noisy token.
    Without the curriculum, the expected loss is an upper bound on the negative log-likelihood per
    token.

    Args:
      key: a JAX random key.
      classify: the network in training, `classify(state, c)`, which reads embedded tokens.
      table: the network's embedding table, `[V, width]`.
      batch: holds the clean `tokens` `[B, L]`. Any known positions are not scored.
      curriculum: a boolean scalar. If it is true the input is `soft`; if false or None, `hard`.
      temperature: the temperature of the curriculum's softmax.

    Returns:
      The scalar loss, and an empty dict of metrics.
    """
    tokens, (level_key, noise_key) = batch["tokens"], jax.random.split(key)
    n = rows.draw_noise_levels(level_key, len(tokens))

    def plain() -> Noisy:
        return hard(table, Uniform(len(table)).corrupt(noise_key, tokens, n), n)

    def eased() -> Noisy:
        level = gaussian_view.level(n, CURRICULUM_ENDS, len(table))
        return soft(jax.random.split(noise_key, tokens.shape), table, tokens, level, temperature)

    noisy = plain() if curriculum is None else jax.lax.cond(curriculum, eased, plain)
    return scored(duo_terms(classify, tokens, noisy), batch).mean(), {}


def dcd_levels(
    n: Array,
    step: Array | float,
    size: int,
    ends: tuple[float, float] = DCD_ENDS,
    like: int = PAPER_SIZE,
) -> list[Level]:
    """Computes the student's noise level `min(n + step, 1)`, and the teacher's, one step lower.

    Args:
      n: the noise levels, `[B]`.
      step: the difference in noise level between the student and the teacher, a scalar.
      size: the number of token ids, V.
      ends: the values of `-2 ln μ` at the levels 0 and 1.
      like: the vocabulary size for which `ends` was chosen.

    Returns:
      The student's `Level`, then the teacher's.
    """
    n = jnp.minimum(n + step, 1)
    return [gaussian_view.level(level, ends, size, like) for level in (n, n - step)]


def dcd_terms(
    student: Classify, teacher: Classify, tokens: Array, race: Race, levels: list[Level]
) -> Array:
    """Computes `dcd_loss` at each position, for given random draws.

    Args:
      student: the network in training, `student(y, c)`.
      teacher: the network to distil, `teacher(y, c)`.
      tokens: the clean tokens, `[B, L]`.
      race: the Gaussian noise that both networks' inputs share.
      levels: the student's level and the teacher's, from `dcd_levels`.

    Returns:
      The losses, `[B, L]`.
    """
    own, target = (
        classify(race.winner(tokens, level.mu), -jnp.log(level.a))
        for classify, level in zip((student, teacher), levels, strict=True)
    )
    return divergence(own, target)


def dcd_loss(
    key: Array,
    student: Classify,
    teacher: Classify,
    process: Uniform,
    batch: rows.Batch,
    *,
    step: Array | float,
) -> rows.Loss:
    """Computes DCD's loss, the mean of `KL(student ‖ teacher)` at two points of a Gaussian path.

    Args:
      key: a JAX random key.
      student: the network in training, `student(y, c)`.
      teacher: the network to distil, `teacher(y, c)`.
      process: the uniform process.
      batch: holds the clean `tokens` `[B, L]`. Any known positions are not scored.
      step: the difference in noise level between the student and the teacher, a scalar.

    Returns:
      The scalar loss, and an empty dict of metrics.
    """
    tokens, (level_key, noise_key) = batch["tokens"], jax.random.split(key)
    levels = dcd_levels(rows.draw_noise_levels(level_key, len(tokens)), step, process.size)
    race = Race.draw(noise_key, tokens, process.size)
    return scored(dcd_terms(student, teacher, tokens, race, levels), batch).mean(), {}
