"""What the studies of the iteration share: held-out text, partly noised, and the map to iterate."""

from collections.abc import Callable

import jax
import numpy as np

from fixedpoint_flow.core.flow import interpolate
from fixedpoint_flow.core.types import Array, Cond
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.runs.run import Run


def held_out(
    run: Run, evaluator: Evaluator, count: int
) -> tuple[np.ndarray, Callable[[float], np.ndarray]]:
    """Encodes held-out rows, and draws one fixed noise for them.

    Args:
      run: the run whose latents to use.
      evaluator: gives the text and the seed.
      count: the most rows to take.

    Returns:
      The model's ids `[B, L]`, and a function from a time t to the noised state `I_t`, `[B, L, d]`.
    """
    assert evaluator.corpus
    ids = run.ids(evaluator.corpus.held_out_rows(count, evaluator.settings.held_out))
    x1 = jax.device_put(run.latents(ids))
    noise = np.random.RandomState(evaluator.settings.seed).normal(size=x1.shape).astype(np.float32)
    return ids, lambda t: np.asarray(interpolate(run.model.flow.noise_scale * noise, x1, t))


def iteration(model: Model, x: Array, t: Array, cond: Cond) -> Callable[[Array], Array]:
    """Builds the self-conditioning map at one state.

    Args:
      model: the denoiser D.
      x: the noised state `[B, L, d]`.
      t: its flow time.
      cond: the denoiser's conditioning.

    Returns:
      The map `z ↦ D(x, t, z)`, from `[B, L, d]` to `[B, L, d]`.
    """
    return lambda z: model.denoise(x, t, z, cond)
