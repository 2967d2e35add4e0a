"""Distribution matching for networks that predict tokens, by the difference of their logits."""

import jax
import jax.numpy as jnp

from fixedpoint_flow.core.pinning import scored
from fixedpoint_flow.core.readout import Readout, in_chunks
from fixedpoint_flow.core.types import Array, Cond


def token_dmd_loss(
    student: Readout,
    tokens: Array,
    teacher: Readout,
    critic: Readout,
    *,
    cond: Cond = None,
    limit: float = 5.0,
) -> Array:
    """Computes a loss whose gradient descends the reverse KL divergence from drafts to a teacher.

    The teacher and the critic have read the same noisy copy of a draft y. What that copy says of a
    position's own token is the same in both, so `g = critic - teacher` holds only what each expects
    there from the other positions. `g(v) - g(y)` therefore estimates how much the log of the ratio
    of the student's distribution to the teacher's would grow if the token y were replaced by v. The
    loss is `Σᵥ softmax(student)(v) · sg clip(g(v) - g(y), ±limit)`, averaged over the positions.

    `dmd_loss` takes the difference of probabilities, which fades where the noise is low. The
    difference of logits does not, and low noise is where a teacher sees the faults of a draft best.

    Args:
      student: the logits from which the draft was picked, `[B, L, V]`.
      tokens: the draft y, `[B, L]`.
      teacher: the logits of the data's denoiser, `[B, L, V]`.
      critic: the logits of the drafts' denoiser, `[B, L, V]`.
      cond: may hold a prompt, whose positions are not scored.
      limit: the bound on each difference, in nats. Neither denoiser is exact on unlikely tokens.

    Returns:
      The scalar loss. Its gradient reaches only `student`.
    """
    teacher, critic = jax.lax.stop_gradient((teacher, critic))

    def at_position(own: Array, real: Array, fake: Array, drafted: Array) -> Array:
        ratio = critic.log_probs(fake) - teacher.log_probs(real)
        change = ratio - jnp.take_along_axis(ratio, drafted[..., None], axis=-1)
        return (jnp.exp(student.log_probs(own)) * jnp.clip(change, -limit, limit)).sum(axis=-1)

    inputs = student.features, teacher.features, critic.features, tokens
    return scored(in_chunks(at_position, 3 * student.kernel.shape[1], *inputs), cond).mean()
