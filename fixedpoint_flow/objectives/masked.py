"""Masked diffusion: MDLM's bound, and its distillation through time, SDTT."""

import jax
import jax.numpy as jnp

from fixedpoint_flow.core.discrete import LAST_LEVEL, Classify, Masking
from fixedpoint_flow.core.pinning import pin
from fixedpoint_flow.core.readout import Readout, cross_entropy, divergence
from fixedpoint_flow.core.types import Array
from fixedpoint_flow.objectives import rows


def mdlm_loss(key: Array, classify: Classify, process: Masking, batch: rows.Batch) -> rows.Loss:
    """Computes MDLM's loss, the mean of `-ln p_k / n` at masked positions and of 0 elsewhere.

    p_k is the predicted probability of the clean token, and n the noise level. In expectation the
    loss is an upper bound on the negative log-likelihood per token.

    Args:
      key: a JAX random key.
      classify: the network in training, `classify(y, c)`.
      process: the masking process.
      batch: holds the clean `tokens` `[B, L]`, and any prompt, which is never masked.

    Returns:
      The scalar loss, and an empty dict of metrics.
    """
    tokens, (level_key, noise_key) = batch["tokens"], jax.random.split(key)
    n = rows.draw_noise_levels(level_key, len(tokens))
    y = pin(process.corrupt(noise_key, tokens, n), batch)
    return mdlm_terms(classify, process, tokens, y, n).mean(), {}


def mdlm_terms(classify: Classify, process: Masking, tokens: Array, y: Array, n: Array) -> Array:
    """Computes `mdlm_loss` at each position, for given random draws.

    Args:
      classify: the network in training, `classify(y, c)`.
      process: the masking process.
      tokens: the clean tokens, `[B, L]`.
      y: the noisy tokens, `[B, L]`.
      n: the noise levels, `[B]`.

    Returns:
      The losses, `[B, L]`.
    """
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
    """Computes SDTT's loss, the mean of `KL(student ‖ teacher after one more step)` over masks.

    Args:
      key: a JAX random key.
      student: the network in training, `student(y, c)`.
      teacher: the network to distil, `teacher(y, c)`.
      process: the masking process.
      batch: holds the clean `tokens` `[B, L]`, and any prompt, which is never masked.
      step: the size of the teacher's step in noise level, a scalar.
      true_level: whether the teacher's step starts at the level of its tokens, and not at
        `released_level`.

    Returns:
      The scalar loss, and an empty dict of metrics.
    """
    tokens, (level_key, noise_key, step_key) = batch["tokens"], jax.random.split(key, 3)
    spread = (jax.random.uniform(level_key) + jnp.arange(len(tokens)) / len(tokens)) % 1
    n = LAST_LEVEL + (1 - LAST_LEVEL) * spread
    y = pin(process.corrupt(noise_key, tokens, n), batch)
    start = n if true_level else released_level(n, step)
    target, _ = sdtt_target(step_key, teacher, process, y, start, step)
    return masked_divergence(student(y, process.scalar(n)), target, process, y), {}


def released_level(n: Array, step: Array | float) -> Array:
    """Computes the level at which SDTT's released code starts the teacher's step.

    The formula is `max(n + (1 - n)(n - 2 step), 1e-5)`. It seems to be a mistake for n itself.

    Args:
      n: the noise levels, `[B]`.
      step: the size of the teacher's step in noise level, a scalar.

    Returns:
      The levels, `[B]`.
    """
    return jnp.maximum(n + (1 - n) * (n - 2 * step), LAST_LEVEL)


def sdtt_target(
    noise: Array, teacher: Classify, process: Masking, y: Array, n: Array, step: Array | float
) -> tuple[Readout, Array]:
    """Takes one teacher step, and collects the logits that the student must match.

    A position that is unmasked after the step gets the teacher's logits from before the step. A
    position that is still masked gets those of a second call, after the step.

    Args:
      noise: a JAX random key, or uniform numbers `[B, L, V]`, for `Transition.draw`.
      teacher: the network to distil, `teacher(y, c)`.
      process: the masking process.
      y: the noisy tokens, `[B, L]`.
      n: the levels at which the step starts, `[B]`.
      step: the size of the teacher's step in noise level, a scalar.

    Returns:
      The target logits, and the tokens after the step, `[B, L]`.
    """
    m = jnp.maximum(n - step, 0)
    first = teacher(y, process.scalar(n))
    later = process.transition(first, y, n, m).draw(noise)
    second = teacher(later, process.scalar(m))
    features = jnp.where(process.is_clean(later)[..., None], first.features, second.features)
    return first._replace(features=features), later


def masked_divergence(logits: Readout, target: Readout, process: Masking, y: Array) -> Array:
    """Computes the mean of `KL(softmax(logits) ‖ softmax(target))` over the masked positions.

    Args:
      logits: the student's logits.
      target: the target logits. No gradient reaches them.
      process: the masking process.
      y: the noisy tokens, `[B, L]`.

    Returns:
      The scalar mean, or 0 if no position is masked.
    """
    masked = ~process.is_clean(y)
    return jnp.where(masked, divergence(logits, target), 0).sum() / jnp.maximum(masked.sum(), 1)
