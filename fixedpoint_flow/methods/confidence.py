"""A model's confidence in a finished text: how well it restores the text from noise, in one pass.

Each function takes `(key, model, batch, cond)`. The batch holds the text as `tokens` `[B, L]`, and
any latents as `x1`. The result has a value for each row, `[B]`, and higher is surer. Known
positions do not count.
"""

import jax
import jax.numpy as jnp

from fixedpoint_flow.core import pinning
from fixedpoint_flow.core.discrete import Masking, Uniform
from fixedpoint_flow.core.flow import interpolate
from fixedpoint_flow.core.one_hot import embed_state
from fixedpoint_flow.core.readout import cross_entropy
from fixedpoint_flow.core.types import Array, Cond
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.models.dit import DiTModel, OneHotModel
from fixedpoint_flow.objectives.rows import Batch

_HALF = 0.5


def of_latents(key: Array, model: Model, batch: Batch, cond: Cond) -> Array:
    """Returns minus the denoiser's squared error, at the median of its training times."""
    clean = batch["x1"]
    t = model.flow.quantile(jnp.full(len(clean), _HALF))
    x = interpolate(model.flow.noise_scale * jax.random.normal(key, clean.shape), clean, t)
    return -pinning.row_mean((model.denoise(x, t, jnp.zeros_like(x), cond) - clean) ** 2, cond)


def of_masked(key: Array, model: DiTModel, batch: Batch, cond: Cond) -> Array:
    """Returns the mean log-probability of the tokens under masks, which cover half of the text."""
    tokens, process, n = batch["tokens"], Masking(model.size), jnp.full(len(batch["tokens"]), _HALF)
    y = pinning.pin(process.corrupt(key, tokens, n), cond)
    surprise = cross_entropy(model.classify_text(y, process.scalar(n)), tokens)
    return -pinning.row_mean(jnp.where(process.is_clean(y), 0, surprise), cond)


def of_uniform(key: Array, model: DiTModel, batch: Batch, cond: Cond) -> Array:
    """Returns the mean log-probability of the tokens, after half of them are drawn anew."""
    tokens, process, n = batch["tokens"], Uniform(model.size), jnp.full(len(batch["tokens"]), _HALF)
    logits = model.classify(process.corrupt(key, tokens, n), process.scalar(n), prompt=cond)
    return -pinning.row_mean(cross_entropy(logits, tokens), cond)


def of_one_hot(key: Array, model: OneHotModel, batch: Batch, cond: Cond) -> Array:
    """Returns the mean log-probability of the tokens, at the median of the training times."""
    tokens = batch["tokens"]
    t = model.quantile(jnp.full(len(tokens), _HALF))
    x = embed_state(jax.random.split(key, tokens.shape), model.embedding, tokens, t)
    return -pinning.row_mean(cross_entropy(model.classify_jump(x, t, t, prompt=cond), tokens), cond)
