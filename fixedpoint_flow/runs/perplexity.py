"""A run's perplexity on real text, or a bound on it."""

import jax
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.core import chips
from fixedpoint_flow.core.types import Array
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.methods.base import Likelihood
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.runs.run import Run

_DRAWS = 16


def _surprise(shared: tuple[Array, Model], rows: tuple[Array, Array], *, of: Likelihood) -> Array:
    key, model = shared

    def one(number: Array, ids: Array) -> Array:
        copies = jnp.tile(ids, (_DRAWS if of.is_bound else 1, 1))
        return of.surprise(jax.random.fold_in(key, number), model, model.batch(copies))

    return jax.vmap(one)(*rows)


def perplexity(key: Array, run: Run, tokens: np.ndarray) -> dict[str, float]:
    """Computes a run's perplexity on real text, or an upper bound on it.

    Args:
      key: a JAX random key.
      run: the run.
      tokens: rows of the tokenizer's tokens, `[N, L]`.

    Returns:
      A dict with the one key `perplexity` or `perplexity_bound`. It is empty if the method has no
      likelihood, or if the run needs a user's code that has not been supplied.
    """
    if not (run.sampler and run.method and (likelihood := run.method.likelihood)):
        return {}
    model = run.model.with_compute(dtype=chips.compute_dtype(run.metadata.precision))
    size = devices.rows_at_a_time(tokens.shape[1] * (_DRAWS if likelihood.is_bound else 1))
    rows = np.arange(len(tokens)), run.ids(tokens)
    each = devices.map_rows(_surprise, (key, model), rows, size, of=likelihood)
    name = "perplexity_bound" if likelihood.is_bound else "perplexity"
    return {name: float(np.exp(np.mean(each, dtype=float)))}
