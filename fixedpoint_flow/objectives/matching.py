"""Distribution matching: losses on the distribution of a generator's samples.

`batch["x1"]` holds the generator's samples, and a gradient reaches the generator through them.
"""

import jax
import jax.numpy as jnp

from fixedpoint_flow.core.flow import per_row
from fixedpoint_flow.core.gradients import without_gradient
from fixedpoint_flow.core.pinning import row_mean
from fixedpoint_flow.core.precision import dot
from fixedpoint_flow.core.solvers import fixed_point
from fixedpoint_flow.core.types import Array, Cond, Denoise, Quantile
from fixedpoint_flow.objectives import rows
from fixedpoint_flow.support.options import Count, Positive

_EDGE = 0.02


def _renoised(key: Array, y: Array, noise_scale: float, quantile: Quantile) -> tuple[Array, Array]:
    draw = rows.draw_noising(key, y, noise_scale, quantile, None)
    draw = draw._replace(t=jnp.clip(draw.t, _EDGE, 1 - _EDGE))
    return draw.state(jax.lax.stop_gradient(y)), draw.t


def dmd_loss(
    key: Array,
    teacher: Denoise,
    critic: Denoise,
    batch: rows.Batch,
    *,
    noise_scale: Positive = rows.NOISE_SCALE,
    quantile: Quantile = rows.QUANTILE,
    cond: Cond = None,
    max_evals: Count = 2,
    min_scale: Positive = 0.1,
) -> rows.Loss:
    """Computes the loss of distribution matching distillation (DMD).

    Its gradient descends the reverse KL divergence from the samples y to the teacher. Let x be the
    interpolant `I_t` of y, C the critic at `(x, t, 0)`, and D the teacher after `max_evals` calls
    from zero. The loss is `mse(y, sg(y - g)) / 2` with
    `g = (C - D) / max(mean |y - D|, min_scale)`, where the mean is over one row. A denoiser's score
    is `(t D - x) / σ²(1 - t)²`, so g is the gradient of the KL divergence at time t, up to a
    positive factor.

    Args:
      key: a JAX random key.
      teacher: the denoiser of the data, `teacher(x, t, z, cond)`.
      critic: the denoiser of the samples, `critic(x, t, z, cond)`, which `critic_loss` trains.
      batch: holds the generator's samples as `x1`, `[B, L, d]`.
      noise_scale: the standard deviation σ of the noise at t = 0.
      quantile: the quantile function of the times, which are then clipped to [0.02, 0.98].
      cond: the conditioning, passed on unchanged. The positions of its prompt are not scored.
      max_evals: the number of teacher calls.
      min_scale: the lower bound on the denominator of g.

    Returns:
      The scalar loss, which is also the metric `dmd`.
    """
    y = batch["x1"]
    x, t = _renoised(key, y, noise_scale, quantile)
    cold = jnp.zeros_like(x)
    real = fixed_point(lambda z: teacher(x, t, z, cond), cold, max_evals=max_evals).value
    fake = without_gradient(lambda x: critic(x, t, cold, cond), x)
    scale = jnp.maximum(row_mean(jnp.abs(y - real), cond), min_scale)
    target = jax.lax.stop_gradient(y - (fake - real) / per_row(scale, y))
    loss = rows.mse(y, target, cond).mean() / 2
    return loss, {"dmd": loss}


def critic_loss(
    key: Array,
    critic: Denoise,
    batch: rows.Batch,
    *,
    noise_scale: Positive = rows.NOISE_SCALE,
    quantile: Quantile = rows.QUANTILE,
    cond: Cond = None,
) -> rows.Loss:
    """Computes the critic's denoising loss `mse(critic(I_t, t, 0), y)` on generated samples y.

    No gradient reaches the samples.

    Args:
      key: a JAX random key.
      critic: the denoiser in training, `critic(x, t, z, cond)`.
      batch: holds the generator's samples as `x1`, `[B, L, d]`.
      noise_scale: the standard deviation σ of the noise at t = 0.
      quantile: the quantile function of the times, which are then clipped to [0.02, 0.98].
      cond: the conditioning, passed on unchanged. The positions of its prompt are not scored.

    Returns:
      The scalar loss, and an empty dict of metrics.
    """
    y = jax.lax.stop_gradient(batch["x1"])
    x, t = _renoised(key, y, noise_scale, quantile)
    return rows.mse(critic(x, t, jnp.zeros_like(x), cond), y, cond).mean(), {}


def _squared_distances(a: Array, b: Array) -> Array:
    return jnp.maximum((a**2).sum(-1)[:, None] + (b**2).sum(-1) - 2 * dot(a, b.T), 0)


def mmd_loss(features: Array, real: Array, *, bandwidth: Positive | None = None) -> rows.Loss:
    """Computes the unbiased squared maximum mean discrepancy (MMD) between two sets of vectors.

    The kernel is `exp(-|a - b|² / 2 bandwidth²)`. Memory grows with the square of the number of
    vectors.

    Args:
      features: the vectors of the generated samples, `[..., n]`.
      real: the vectors of the data, `[..., n]`. No gradient reaches them.
      bandwidth: the kernel's width. None means the root mean square distance between real vectors.

    Returns:
      The scalar loss, which is also the metric `mmd`.

    Raises:
      ValueError: if either set has fewer than 2 vectors.
    """
    a, b = (v.reshape(-1, v.shape[-1]) for v in (features, jax.lax.stop_gradient(real)))
    if min(len(a), len(b)) < 2:
        raise ValueError(f"an MMD needs at least 2 vectors in each set, not {len(a)} and {len(b)}")
    a, b = a - b.mean(axis=0), b - b.mean(axis=0)
    width = 2 * b.var(axis=0, ddof=1).sum() + 1e-12 if bandwidth is None else bandwidth**2

    def kernel(p: Array, q: Array) -> Array:
        return jnp.exp(-_squared_distances(p, q) / (2 * width))

    def within(p: Array) -> Array:
        return jnp.mean(kernel(p, p), where=~jnp.eye(len(p), dtype=bool))

    loss = within(a) + within(b) - 2 * kernel(a, b).mean()
    return loss, {"mmd": loss}
