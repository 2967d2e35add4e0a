"""Answering a question that has one right answer, by iterating a denoiser and guessing."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from fixedpoint_flow.core import pinning
from fixedpoint_flow.core.sampling import Sample
from fixedpoint_flow.core.solvers import SOLVERS, SolverOrName
from fixedpoint_flow.core.types import Array, Cond, Tree

SURE, PATIENCE = 0.9, 3
"""The defaults of `search`."""

_HEAD_START = 2
"""The passes that the first try gets beyond `patience`."""


class _State(NamedTuple):
    """All that changes from one pass to the next.

    Attributes:
      passes: the number of passes so far.
      z: the estimate that the next pass reads, `[1, L, d]`.
      memory: the state of the solver.
      first: the token probabilities after the first pass, `[1, L, V]`.
      stuck: the mean of the probabilities at which the tries so far ended, `[1, L, V]`.
      guess: true at the one position and token that is being tried, if any, `[1, L, V]`.
      tried: true at every guess so far, `[1, L, V]`.
      best: the token probabilities of the surest pass, `[1, L, V]`.
    """

    passes: Array
    z: Array
    memory: Tree
    first: Array
    stuck: Array
    guess: Array
    tried: Array
    best: Array


def _certainty(probs: Array, cond: Cond) -> tuple[Array, Array]:
    """Returns the sum and the least of the free positions' highest log-probabilities."""
    highest = pinning.scored(jnp.log(jnp.maximum(probs.max(axis=-1), 1e-30)), cond)
    return highest.sum(), highest.min()


def next_guess(first: Array, stuck: Array, allowed: Array) -> Array:
    """Picks the token that was likely at first and that the stuck iteration has most ruled out.

    Args:
      first: the token probabilities of the first pass, `[1, L, V]`.
      stuck: those at which the iteration got stuck, `[1, L, V]`.
      allowed: the positions and tokens that may be picked, `[1, L, V]`.

    Returns:
      A mask `[1, L, V]` that is true where `first (1 - stuck)` is largest among those allowed. It
      is false throughout if nothing is allowed.
    """
    merit = jnp.where(allowed, first * (1 - stuck), -1.0)
    return allowed & (jnp.arange(merit.size) == merit.argmax()).reshape(merit.shape)


def search(
    predict: Callable[[Array, Cond], Array],
    table: Array,
    cond: Cond,
    *,
    max_passes: int,
    sure: float = SURE,
    patience: int = PATIENCE,
    solver: SolverOrName = "picard",
) -> Sample:
    """Iterates a denoiser on one row until it is sure of every position, and guesses when stuck.

    An iteration that is still unsure after a few passes has usually committed to a wrong token, and
    further passes do not undo that. The search then starts again from z = 0, with the `next_guess`
    added to the prompt in place of any earlier guess. It checks no answer: all that it reads
    is the network's own probabilities.

    Args:
      predict: `predict(z, cond)` gives the token probabilities `[1, L, V]` in one network pass.
      table: the latent of each token, `[V, d]`.
      cond: the conditioning of the row, which must hold a prompt.
      max_passes: the largest number of calls of `predict`.
      sure: the search ends once every free position has a token of at least this probability.
      patience: the passes that each guess gets. The first try, which is the likeliest to succeed,
        gets two more. At 0 the search never guesses.
      solver: the solver that proposes each next input, or its name.

    Returns:
      A `Sample` whose `x`, `[1, L, d]`, holds the latents of the likeliest tokens in the surest
      pass. Its `trace` is None.
    """
    known = pinning.known_in(cond)
    assert cond and known is not None
    chex.assert_axis_dimension(known, 0, 1)
    rule = SOLVERS[solver] if isinstance(solver, str) else solver

    def unfinished(state: _State) -> Array:
        return (state.passes < max_passes) & (_certainty(state.best, cond)[1] < jnp.log(sure))

    def restarted(state: _State, probs: Array) -> _State:
        stuck = state.stuck + (probs - state.stuck) / (1 + state.tried.sum())
        guess = next_guess(state.first, stuck, ~(state.tried | known[..., None]))
        z = jnp.zeros_like(state.z)
        return state._replace(
            z=z, memory=rule.init(z), stuck=stuck, guess=guess, tried=state.tried | guess
        )

    def advance(state: _State) -> _State:
        is_guessed = state.guess.any(axis=-1)
        prompt = pinning.where_known(is_guessed, state.guess @ table, cond[pinning.PROMPT])
        given = {**cond, pinning.KNOWN: known | is_guessed, pinning.PROMPT: prompt}
        probs = pinning.where_known(is_guessed, state.guess, predict(state.z, given))
        estimate = pinning.pin(probs @ table, given)
        z, memory = rule.update(state.memory, pinning.pin(state.z, given), estimate)
        total, least = _certainty(probs, cond)
        is_best = ~(total <= _certainty(state.best, cond)[0]) | (least >= jnp.log(sure))
        state = state._replace(
            passes=state.passes + 1,
            z=z,
            memory=memory,
            first=jnp.where(state.passes == 0, probs, state.first),
            best=jnp.where(is_best, probs, state.best),
        )
        if not patience:
            return state
        spent = state.passes - _HEAD_START
        is_stuck = (spent > 0) & (spent % patience == 0)
        chosen: _State = optax.tree.where(is_stuck, restarted(state, probs), state)
        return chosen

    z, nothing = jnp.zeros_like(cond[pinning.PROMPT]), jnp.zeros((*known.shape, len(table)))
    none = nothing > 0
    start = _State(jnp.int32(0), z, rule.init(z), nothing, nothing, none, none, nothing)
    last = jax.lax.while_loop(unfinished, advance, start)
    # An argmax would hide a probability that is not a number, which the caller must see.
    x = jnp.where(jnp.isfinite(last.best).all(), table[last.best.argmax(axis=-1)], jnp.nan)
    return Sample(pinning.pin(x, cond), last.passes[None])
