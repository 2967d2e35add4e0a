"""LangFlow's loss: name the tokens behind a noisy state, with self-conditioning."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fixedpoint_flow.core import pinning
from fixedpoint_flow.core.readout import Readout, cross_entropy
from fixedpoint_flow.core.types import Array, Cond, Denoise, Quantile
from fixedpoint_flow.objectives import rows
from fixedpoint_flow.support.options import Positive, Share


def cross_entropy_loss(
    key: Array,
    classify: Callable[[Array, Array, Array, Cond], Readout | Array],
    denoise: Denoise,
    batch: rows.Batch,
    *,
    noise_scale: Positive = 1.0,
    quantile: Quantile = rows.QUANTILE,
    guidance: rows.GuidanceRange = None,
    self_cond_share: Share = 0.5,
) -> rows.Loss:
    """The cross-entropy of the logits `classify(I_t, t, z)` against `batch["tokens"]`.

    z is `sg denoise(I_t, t, 0)` on `self_cond_share` of the rows and zero on the rest. Gradients
    reach `batch["x1"]`, so that the embedding table can be learned.
    """
    draw = rows.draw_noising(key, batch["x1"], noise_scale, quantile, guidance).given(batch)
    x = draw.state(batch["x1"])
    z = jnp.zeros_like(x)
    if conditioned := rows.count_rows(self_cond_share, len(x)):
        first, _ = rows.split_rows((x, draw.t, z, draw.cond), conditioned)
        z = jnp.concatenate([jax.lax.stop_gradient(denoise(*first)), z[conditioned:]])
    surprise = cross_entropy(classify(x, draw.t, z, draw.cond), batch["tokens"])
    return pinning.scored(surprise, draw.cond).mean(), {}
