"""The autoregressive baseline: a causal DiT that samples left to right with a key-value cache."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fixedpoint_flow.core.pinning import END, known_in, pin, row_mean, scored
from fixedpoint_flow.core.readout import Readout, categorical, cross_entropy
from fixedpoint_flow.core.sampling import Sample
from fixedpoint_flow.core.shortlist import draw_shortlist
from fixedpoint_flow.core.types import Array, Cond, Tree
from fixedpoint_flow.methods.base import Likelihood, Method, Sampler
from fixedpoint_flow.models.dit import DIT, DiTModel, for_text
from fixedpoint_flow.objectives.rows import Batch, Loss


def _shifted(model: DiTModel, tokens: Array) -> Array:
    """Returns the input at each position, `[B, L]`. The extra id serves as the start token."""
    return jnp.pad(tokens[:, :-1], [(0, 0), (1, 0)], constant_values=model.vocab_size)


def _surprise(model: DiTModel, tokens: Array, training_key: Array | None) -> Array:
    """Computes each token's cross-entropy, `[B, L]`."""
    logits = model.classify_text(_shifted(model, tokens), 0.0, key=training_key)
    prior = model.params["unembed_bias"]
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


class _Writing(NamedTuple):
    """A row `[1, L]` that is written up to, but not including, the position `at`."""

    tokens: Array
    at: Array
    cache: Tree


def _sample(key: Array, model: DiTModel, length: int, cond: Cond, *, num_steps: int = 1) -> Sample:
    """Reads any prompt in one pass, and then takes a pass for each token until the text ends."""

    def write(tokens: Array, at: Array, logits: Readout, cache: Tree) -> _Writing:
        token = categorical(jax.random.fold_in(key, at), for_text(logits, cond))
        return _Writing(pin(tokens.at[:, at].set(token[:, 0]), cond), at + 1, cache)

    def step(row: _Writing) -> _Writing:
        last = _shifted(model, row.tokens)[:, row.at, None]
        return write(row.tokens, row.at, *model.next_token(row.cache, last, row.at))

    def goes_on(row: _Writing) -> Array:
        has_ended = cond[END][0] == row.tokens[0, row.at - 1] if cond and END in cond else False
        return (row.at < length) & ~jnp.asarray(has_ended)

    tokens = pin(jnp.zeros((1, length), jnp.int32), cond)
    if (known := known_in(cond)) is None:
        first, cache = jnp.int32(0), model.empty_cache(1, length)
        row = step(_Writing(tokens, first, cache))
    else:
        first, (logits, cache) = jnp.argmin(known[0]), model.read_prompt(_shifted(model, tokens))
        row = write(tokens, first, logits._replace(features=logits.features[:, first, None]), cache)
    row = jax.lax.while_loop(goes_on, step, row)
    return Sample(row.tokens, (row.at - first)[None])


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
