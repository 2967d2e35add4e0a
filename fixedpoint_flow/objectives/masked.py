"""Masked diffusion: MDLM's bound, and its distillation through time, SDTT."""

import jax
import jax.numpy as jnp

from fixedpoint_flow.core.discrete import LAST_LEVEL, Classify, Masking
from fixedpoint_flow.core.readout import Readout, cross_entropy, divergence
from fixedpoint_flow.core.types import Array
from fixedpoint_flow.objectives import rows


def mdlm_loss(key: Array, classify: Classify, process: Masking, batch: rows.Batch) -> rows.Loss:
    """`-ln p_k / n` at masked positions. Its mean bounds the negative log-likelihood of a token."""
    tokens, (level_key, noise_key) = batch["tokens"], jax.random.split(key)
    n = rows.draw_noise_levels(level_key, len(tokens))
    return mdlm_terms(
        classify, process, tokens, process.corrupt(noise_key, tokens, n), n
    ).mean(), {}


def mdlm_terms(classify: Classify, process: Masking, tokens: Array, y: Array, n: Array) -> Array:
    """The loss at each position, for one draw."""
    surprise = cross_entropy(classify(y, process.scalar(n)), tokens)
    return jnp.where(process.is_clean(y), 0, surprise / n[:, None])


def sdtt_loss(
    key: Array,
    student: Classify,
    teacher: Classify,
    process: Masking,
    batch: rows.Batch,
    *,
    step: Array | float,
    true_level: bool = False,
) -> rows.Loss:
    """The mean over masked positions of `KL(student ‖ teacher after one more step)`.

    The teacher's step has the size `step`. It starts at `released_level`, or with `true_level` at
    the level of its tokens.
    """
    tokens, (level_key, noise_key, step_key) = batch["tokens"], jax.random.split(key, 3)
    spread = (jax.random.uniform(level_key) + jnp.arange(len(tokens)) / len(tokens)) % 1
    n = LAST_LEVEL + (1 - LAST_LEVEL) * spread
    y = process.corrupt(noise_key, tokens, n)
    start = n if true_level else released_level(n, step)
    target, _ = sdtt_target(step_key, teacher, process, y, start, step)
    return masked_divergence(student(y, process.scalar(n)), target, process, y), {}


def released_level(n: Array, step: Array | float) -> Array:
    """Where SDTT's code starts the teacher's step. It seems to be a slip for n itself."""
    return jnp.maximum(n + (1 - n) * (n - 2 * step), LAST_LEVEL)


def sdtt_target(
    noise: Array, teacher: Classify, process: Masking, y: Array, n: Array, step: Array | float
) -> tuple[Readout, Array]:
    """The teacher's logits as it revealed each position, or else after its step; and its tokens."""
    m = jnp.maximum(n - step, 0)
    first = teacher(y, process.scalar(n))
    later = process.transition(first, y, n, m).draw(noise)
    second = teacher(later, process.scalar(m))
    features = jnp.where(process.is_clean(later)[..., None], first.features, second.features)
    return first._replace(features=features), later


def masked_divergence(logits: Readout, target: Readout, process: Masking, y: Array) -> Array:
    """The mean of `divergence` over the masks of y."""
    masked = ~process.is_clean(y)
    return jnp.where(masked, divergence(logits, target), 0).sum() / jnp.maximum(masked.sum(), 1)
