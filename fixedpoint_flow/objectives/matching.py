"""Distribution matching: losses on the law of a generator's samples, and not on single paths.

In each, `batch["x1"]` holds the generator's samples, and the gradient reaches it through them.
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
    """Distribution matching distillation: descends the reverse KL from samples y to the teacher.

    With `x = I_t` of y, C the critic at `(x, t, 0)` and D the teacher after `max_evals` calls from
    zero, it is `mse(y, sg(y - g)) / 2` for `g = (C - D) / max(mean |y - D|, min_scale)`. The mean
    is over one row. A denoiser's score is `(t D - x) / σ²(1 - t)²`, so g is the KL's gradient at
    time t, but for a positive factor.

    Args:
      key: draws t and the noise.
      teacher: the denoiser of the data.
      critic: the denoiser of the samples, trained by `critic_loss`.
      batch: holds the samples as `x1`.
      noise_scale: the deviation of the noise.
      quantile: the distribution of t, which is then clipped to [0.02, 0.98].
      cond: reaches both denoisers untouched. The positions of its prompt are not scored.
      max_evals: calls of the teacher.
      min_scale: the floor under a row's scale.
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
    """`mse(critic(I_t, t, 0), y)` for samples y, which get no gradient. Options as `dmd_loss`."""
    y = jax.lax.stop_gradient(batch["x1"])
    x, t = _renoised(key, y, noise_scale, quantile)
    return rows.mse(critic(x, t, jnp.zeros_like(x), cond), y, cond).mean(), {}


def _squared_distances(a: Array, b: Array) -> Array:
    return jnp.maximum((a**2).sum(-1)[:, None] + (b**2).sum(-1) - 2 * dot(a, b.T), 0)


def mmd_loss(features: Array, real: Array, *, bandwidth: Positive | None = None) -> rows.Loss:
    """The unbiased squared MMD between two sets of vectors `[..., n]`. `real` gets no gradient.

    The kernel is `exp(-|a - b|² / 2 bandwidth²)`. By default the bandwidth is the root mean square
    distance between real vectors. Memory grows with the square of their count.
    """
    a, b = (v.reshape(-1, v.shape[-1]) for v in (features, jax.lax.stop_gradient(real)))
    if min(len(a), len(b)) < 2:
        raise ValueError("an MMD needs at least 2 vectors a side")
    a, b = a - b.mean(axis=0), b - b.mean(axis=0)
    width = 2 * b.var(axis=0, ddof=1).sum() + 1e-12 if bandwidth is None else bandwidth**2

    def kernel(p: Array, q: Array) -> Array:
        return jnp.exp(-_squared_distances(p, q) / (2 * width))

    def within(p: Array) -> Array:
        return jnp.mean(kernel(p, p), where=~jnp.eye(len(p), dtype=bool))

    loss = within(a) + within(b) - 2 * kernel(a, b).mean()
    return loss, {"mmd": loss}
