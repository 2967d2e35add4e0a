"""Diffusion with uniform noise: Duo's bound and curriculum, and its distillation, DCD."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fixedpoint_flow.core import gaussian_view
from fixedpoint_flow.core.discrete import NOISE_RATE, Classify, Uniform, keep
from fixedpoint_flow.core.flow import per_position
from fixedpoint_flow.core.gaussian_view import PAPER_SIZE, Level, Race
from fixedpoint_flow.core.precision import dot_to_float32
from fixedpoint_flow.core.readout import argmax, divergence, in_chunks, reduce_logits
from fixedpoint_flow.core.types import Array
from fixedpoint_flow.objectives import rows

CURRICULUM_ENDS, DCD_ENDS = (-3.55, -1.85), (-4.0, -1.0)


class Noisy(NamedTuple):
    """What the network reads, as rows of its table; the noisy tokens; each row's a and da/dn."""

    state: Array
    y: Array
    a: Array
    slope: Array


def hard(table: Array, y: Array, n: Array) -> Noisy:
    """Noisy tokens as they are."""
    return Noisy(table.astype(jnp.float32)[y], y, keep(n), jnp.full_like(n, -NOISE_RATE))


def soft(noise: Array, table: Array, tokens: Array, level: Level, temperature: float) -> Noisy:
    """The curriculum's: the softmax of the Gaussian state `w = α e_k + σ ε`, and its argmax."""

    def read(noise: Array, tokens: Array, mu: Array) -> tuple[Array, Array]:
        w = mu[..., None] * jax.nn.one_hot(tokens, len(table))
        w = (w + gaussian_view.normal(noise, len(table))) / jnp.hypot(1, mu)[..., None]
        weights = jax.nn.softmax(w / temperature)
        return dot_to_float32(weights.astype(table.dtype), table), argmax(w)

    state, y = in_chunks(read, len(table), noise, tokens, per_position(level.mu, tokens))
    return Noisy(state, y, level.a, level.slope)


def duo_terms(classify: Classify, tokens: Array, noisy: Noisy) -> Array:
    """The loss at each position, for one draw."""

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
    """`-a′/(V a) Σ [S - R + R ln(R/S)]`, where R and S are the true and predicted ratios of mass.

    `classify` reads rows of `table`. Where `curriculum` is true the noise is `soft`. Without it the
    mean bounds the negative log-likelihood of a token.
    """
    tokens, (level_key, noise_key) = batch["tokens"], jax.random.split(key)
    n = rows.draw_noise_levels(level_key, len(tokens))

    def plain() -> Noisy:
        return hard(table, Uniform(len(table)).corrupt(noise_key, tokens, n), n)

    def eased() -> Noisy:
        level = gaussian_view.level(n, CURRICULUM_ENDS, len(table))
        return soft(jax.random.split(noise_key, tokens.shape), table, tokens, level, temperature)

    noisy = plain() if curriculum is None else jax.lax.cond(curriculum, eased, plain)
    return duo_terms(classify, tokens, noisy).mean(), {}


def dcd_levels(
    n: Array,
    step: Array | float,
    size: int,
    ends: tuple[float, float] = DCD_ENDS,
    like: int = PAPER_SIZE,
) -> list[Level]:
    """The student's level, and the teacher's, which is one step less noisy."""
    n = jnp.minimum(n + step, 1)
    return [gaussian_view.level(level, ends, size, like) for level in (n, n - step)]


def dcd_terms(
    student: Classify, teacher: Classify, tokens: Array, race: Race, levels: list[Level]
) -> Array:
    """The loss at each position, for one draw."""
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
    """`KL(student ‖ teacher)` at two points of one Gaussian path, a `step` apart."""
    tokens, (level_key, noise_key) = batch["tokens"], jax.random.split(key)
    levels = dcd_levels(rows.draw_noise_levels(level_key, len(tokens)), step, process.size)
    race = Race.draw(noise_key, tokens, process.size)
    return dcd_terms(student, teacher, tokens, race, levels).mean(), {}
