"""The autoregressive baseline: a causal DiT that samples left to right with a key-value cache."""

import jax
import jax.numpy as jnp

from fixedpoint_flow.core.pinning import pin, row_mean, scored
from fixedpoint_flow.core.readout import categorical, cross_entropy
from fixedpoint_flow.core.sampling import Sample
from fixedpoint_flow.core.shortlist import draw_shortlist
from fixedpoint_flow.core.types import Array, Cond, Tree
from fixedpoint_flow.methods.base import Likelihood, Method, Sampler
from fixedpoint_flow.models.dit import DIT, DiTModel, for_text
from fixedpoint_flow.objectives.rows import Batch, Loss


def _surprise(model: DiTModel, tokens: Array, training_key: Array | None) -> Array:
    """Computes each token's cross-entropy, `[B, L]`. The extra id serves as the start token."""
    before = jnp.pad(tokens[:, :-1], [(0, 0), (1, 0)], constant_values=model.vocab_size)
    logits, prior = model.classify_text(before, 0.0, key=training_key), model.params["unembed_bias"]
    size = model.network.shortlist
    if training_key is not None and (shortlist := draw_shortlist(training_key, prior, size)):
        columns = shortlist.including(tokens)
        logits, tokens = columns.of(logits), columns.places
    return cross_entropy(logits, tokens)


def autoregressive_objective(key: Array, student: DiTModel, teacher: None, batch: Batch) -> Loss:
    """Computes the cross-entropy of each token given those before it, with dropout.

    Args:
      key: a JAX random key.
      student: the model in training.
      teacher: always None.
      batch: one group of rows.

    Returns:
      The loss and its metrics.
    """
    return scored(_surprise(student, batch["tokens"], key), batch).mean(), {}


def _sample(key: Array, model: DiTModel, length: int, cond: Cond, *, num_steps: int = 1) -> Sample:
    def step(carry: tuple[Array, Tree], at: Array) -> tuple[tuple[Array, Tree], Array]:
        last, cache = carry
        logits, cache = model.next_token(cache, last, at)
        token = categorical(jax.random.fold_in(key, at), for_text(logits, cond))
        token = pin(token.repeat(length, axis=1), cond)[:, at, None]
        return (token, cache), token[:, 0]

    start = jnp.full((1, 1), model.vocab_size, jnp.int32), model.empty_cache(1, length)
    return Sample(jax.lax.scan(step, start, jnp.arange(length))[1].T, jnp.full(1, length))


def _confidence(key: Array, model: DiTModel, batch: Batch, cond: Cond) -> Array:
    return -row_mean(_surprise(model, batch["tokens"], None), cond)


AUTOREGRESSIVE = Method(
    kind="autoregressive",
    loss=autoregressive_objective,
    sampler=Sampler(_sample, by_token=True, masks=("prefix",), confidence=_confidence),
    family=DIT,
    likelihood=Likelihood(lambda key, model, batch: _surprise(model, batch["tokens"], None).mean()),
    passes=lambda objective, loss: 3.0,
    listed_passes=lambda loss: (0.0, 3.0),
    pins=True,
    recipe="autoregressive",
)
