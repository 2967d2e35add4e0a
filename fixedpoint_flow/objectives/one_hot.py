"""The losses of flows on one-hot tokens: FLM, its flow map FMLM, and discrete flow maps (DFM)."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.scipy.special import xlogy

from fixedpoint_flow.core.flow import per_position, two_jumps, velocity
from fixedpoint_flow.core.one_hot import ClassifyJump, embed_state
from fixedpoint_flow.core.pinning import known_in, scored, with_prompt
from fixedpoint_flow.core.readout import Readout, cross_entropy, mean_row, reduce_logits
from fixedpoint_flow.core.times import stratified
from fixedpoint_flow.core.types import Array, Cond, Quantile, Tree
from fixedpoint_flow.objectives import rows
from fixedpoint_flow.objectives.flow_map import draw_levels

_DISTANCE_FLOOR, _MOST_GROWTH, _TINY = 1e-2, 4.0, 1e-30


class Network(NamedTuple):
    """A one-hot flow's network, with the table through which it reads its states.

    Attributes:
      classify: `classify(x E, s, t)`, which returns the logits of δ for a jump from s to t.
      table: the embedding table E, `[V, width]`.
    """

    classify: ClassifyJump
    table: Array

    def given(self, prompt: Cond) -> "Network":
        """Binds the prompt of a batch or a `cond`, which `classify` then takes as `prompt=`."""
        if known_in(prompt) is None:
            return self
        return self._replace(classify=functools.partial(self.classify, prompt=prompt))  # type: ignore[call-arg]


class Target(NamedTuple):
    """Target token probabilities `probs(*inputs)`, to be computed a few positions at a time.

    Attributes:
      probs: a position-wise function from chunks of the inputs to probabilities `[..., V]`.
      inputs: the arguments of `probs`, each `[B, L, ...]`.
    """

    probs: Callable[..., Array]
    inputs: tuple[Array, ...]


def _against(compare: Callable[[Array, Array], Array], logits: Readout, target: Target) -> Array:
    """Computes `compare(ln δ, sg q)`, `[B, L]`, for predicted probabilities δ and targets q."""

    def at_position(chunk: Array, *inputs: Array) -> Array:
        return compare(jax.nn.log_softmax(chunk), jax.lax.stop_gradient(target.probs(*inputs)))

    return reduce_logits(at_position, logits, *jax.lax.stop_gradient(target.inputs))


def _cross_entropy(logits: Readout, target: Target) -> Array:
    return _against(lambda own, q: -(q * own).sum(axis=-1), logits, target)


def weighted_divergence(logits: Readout, target: Target, floor: float) -> Array:
    """Computes DFM's weighted divergence `sg[(|δ - q|² + floor)^(-1/2)] KL(q ‖ δ)`.

    Args:
      logits: the logits of the predicted probabilities δ.
      target: the target probabilities q. No gradient reaches them.
      floor: the constant that bounds the weight where δ equals q.

    Returns:
      The divergences, `[B, L]`.
    """

    def compare(own: Array, q: Array) -> Array:
        distance = ((jnp.exp(jax.lax.stop_gradient(own)) - q) ** 2).sum(axis=-1)
        return jax.lax.rsqrt(distance + floor) * (xlogy(q, q) - q * own).sum(axis=-1)

    return _against(compare, logits, target)


def semigroup(network: Network, x: Array, s: Array, u: Array, t: Array) -> Target:
    """Builds the target for δ under which one jump from s to t equals the two jumps s → u → t.

    The target is that of `semigroup_target`, with token probabilities as δ.

    Args:
      network: the flow map that makes the target.
      x: the embedded state at time s, `[B, L, width]`.
      s: the start times, `[B]`.
      u: the intermediate times, `[B]`.
      t: the end times, `[B]`.

    Returns:
      The target probabilities.
    """
    first, second, weight = two_jumps(
        network.classify, lambda logits: mean_row(logits, network.table), x, s, u, t
    )

    def probs(a: Array, b: Array, weight: Array) -> Array:
        a, b = (jnp.exp(first.log_probs(features)) for features in (a, b))
        return weight[..., None] * a + (1 - weight[..., None]) * b

    return Target(probs, (first.features, second.features, per_position(weight, x)))


def eulerian(network: Network, x: Array, s: Array, u: Array, t: Array) -> Target:
    """Builds the target for δ under which a jump's end stays put as its start follows the flow.

    The target is `softmax(ln δ_{s,s} - ln((1 - t) - (1 - s)(t - s) D ln δ_{s,t}))`, where D is the
    derivative in s along the flow. Until δ is exact, the bracket of an unlikely token can be near
    or below zero, which would give that token all the mass. So a token's target is at most four
    times its present δ, before normalising. The exact δ is still its own target.

    Args:
      network: the flow map that makes the target.
      x: the embedded state at time s, `[B, L, width]`.
      s: the start times, `[B]`.
      u: unused. It gives this function the signature of `semigroup`.
      t: the end times, `[B]`.

    Returns:
      The target probabilities.
    """
    here = network.classify(x, s, s)
    along = velocity(mean_row(here, network.table), x, s), jnp.ones_like(s)
    features, change = jax.jvp(lambda x, s: network.classify(x, s, t).features, (x, s), along)

    def probs(start: Array, features: Array, change: Array, left: Array, span: Array) -> Array:
        slope = jax.jvp(here.log_probs, (features,), (change,))[1]
        bracket = left[..., None] - span[..., None] * slope
        ratio = jnp.log(jnp.maximum(left[..., None], _TINY)) - jnp.log(jnp.maximum(bracket, _TINY))
        most = here.log_probs(features) + jnp.log(_MOST_GROWTH)
        return jax.nn.softmax(jnp.minimum(here.log_probs(start) + ratio, most))

    times = (per_position(time, x) for time in (1 - t, (1 - s) * (t - s)))
    return Target(probs, (here.features, features, change, *times))


def _diagonal(key: Array, network: Network, tokens: Array, quantile: Quantile) -> Readout:
    time_key, noise_key = jax.random.split(key)
    t = quantile(stratified(time_key, len(tokens)))
    noise = jax.random.split(noise_key, tokens.shape)
    return network.classify(embed_state(noise, network.table, tokens, t), t, t)


def flm_loss(key: Array, network: Network, batch: rows.Batch, *, quantile: Quantile) -> rows.Loss:
    """Computes FLM's loss, the mean cross-entropy of the clean tokens given the interpolant.

    Args:
      key: a JAX random key.
      network: the network in training.
      batch: holds the clean `tokens` `[B, L]`, and any prompt.
      quantile: the quantile function of the training times.

    Returns:
      The scalar loss, and an empty dict of metrics.
    """
    tokens = batch["tokens"]
    logits = _diagonal(key, network.given(batch), tokens, quantile)
    return scored(cross_entropy(logits, tokens), batch).mean(), {}


def fmlm_terms(
    student: Network,
    target: Network,
    teacher: Network,
    tokens: Array,
    noise: Array,
    times: Array,
    diagonal: int,
    prompt: Cond = None,
) -> Array:
    """Computes `fmlm_loss` at each position, for given random draws.

    Args:
      student: the flow map in training.
      target: the student without dropout.
      teacher: the FLM to distil.
      tokens: the clean tokens, `[B, L]`.
      noise: a random key for each position, `[B, L]`, or standard normal numbers `[B, L, V]`.
      times: the times s, u and t of each row, `[3, B]`.
      diagonal: the number of leading rows that have s = t.
      prompt: the rows' prompt, if they have one.

    Returns:
      The losses, `[B, L]`.
    """
    s, u, t = times
    x = embed_state(noise, student.table, tokens, s)
    logits = student.given(prompt).classify(x, s, t)
    on, off = rows.split_rows((logits.features, noise, tokens, x, s, u, t, prompt), diagonal)
    parts = []
    if diagonal > 0:
        features, noise, tokens, _, s, _, _, own = on
        taught = teacher.given(own).classify(embed_state(noise, teacher.table, tokens, s), s, s)
        wanted = Target(lambda f: jnp.exp(taught.log_probs(f)), (taught.features,))
        parts.append(_cross_entropy(logits._replace(features=features), wanted))
    if diagonal < len(x):
        features, _, _, x, s, u, t, own = off
        wanted = semigroup(target.given(own), jax.lax.stop_gradient(x), s, u, t)
        parts.append(_cross_entropy(logits._replace(features=features), wanted))
    return scored(jnp.concatenate(parts), prompt)


def fmlm_loss(
    key: Array,
    student: Network,
    target: Network,
    teacher: Network,
    batch: rows.Batch,
    *,
    quantile: Quantile,
    diagonal_share: float = 0.5,
    full_jump_share: float = 1 / 32,
    edge_share: float = 0.0,
) -> rows.Loss:
    """Computes FMLM's loss, which distils an FLM into a flow map.

    The loss is the mean cross-entropy against the teacher on the rows with s = t, and against the
    `semigroup` target on the other rows.

    Args:
      key: a JAX random key.
      student: the flow map in training.
      target: the student without dropout.
      teacher: the FLM to distil.
      batch: holds the clean `tokens` `[B, L]`, and any prompt.
      quantile: the quantile function of the training times.
      diagonal_share: the share of rows with s = t.
      full_jump_share: the probability that a row off the diagonal jumps from 0 to 1.
      edge_share: the probability that a jump keeps its width but starts at 0 or ends at 1.

    Returns:
      The scalar loss, and an empty dict of metrics.
    """
    tokens, (time_key, noise_key) = batch["tokens"], jax.random.split(key)
    diagonal = rows.count_rows(diagonal_share, len(tokens))
    times = quantile(draw_levels(time_key, len(tokens), diagonal, full_jump_share, edge_share))
    noise = jax.random.split(noise_key, tokens.shape)
    prompt = with_prompt(None, batch)
    return fmlm_terms(student, target, teacher, tokens, noise, times, diagonal, prompt).mean(), {}


def dfm_loss(key: Array, network: Network, batch: rows.Batch, *, quantile: Quantile) -> rows.Loss:
    """Computes DFM's loss at s = t, the mean `weighted_divergence` from the clean token.

    Args:
      key: a JAX random key.
      network: the network in training.
      batch: holds the clean `tokens` `[B, L]`, and any prompt.
      quantile: the quantile function of the training times.

    Returns:
      The scalar loss, and an empty dict of metrics.
    """
    tokens = batch["tokens"]
    wanted = Target(lambda k: jax.nn.one_hot(k, len(network.table)), (tokens,))
    logits = _diagonal(key, network.given(batch), tokens, quantile)
    return scored(weighted_divergence(logits, wanted, _DISTANCE_FLOOR), batch).mean(), {}


def dfm_jump_loss(
    key: Array,
    student: Network,
    target: Network,
    make_target: Callable[[Network, Array, Array, Array, Array], Target],
    log_scale: Callable[[Array, Array], Array],
    batch: rows.Batch,
    *,
    quantile: Quantile,
    diagonal_share: float = 0.5,
    full_jump_share: float = 0.0,
    edge_share: float = 0.0,
) -> rows.Loss:
    """Computes the loss of a discrete flow map, which needs no teacher.

    The loss is `dfm_loss` on the rows with s = t, plus the mean of
    `e^(-ω) (1 + weighted_divergence) + ω - 1` on the other rows. The best weight `e^(-ω)` is then
    below 1. A weight that grew as the jumps came to agree would drown the loss on the data.

    Args:
      key: a JAX random key.
      student: the flow map in training.
      target: the student without dropout.
      make_target: `semigroup` for PSD, or `eulerian` for ESD.
      log_scale: `log_scale(s, t)`, the learned ω of each row.
      batch: holds the clean `tokens` `[B, L]`, and any prompt.
      quantile: the quantile function of the training times.
      diagonal_share: the share of rows with s = t.
      full_jump_share: the probability that a row off the diagonal jumps from 0 to 1.
      edge_share: the probability that a jump keeps its width but starts at 0 or ends at 1.

    Returns:
      The scalar loss, and its two terms as the metrics `diagonal` and `jumps`.
    """
    keys = jax.random.split(key, 3)
    on, off = rows.split_rows(batch, rows.count_rows(diagonal_share, len(batch["tokens"])))
    tokens = off["tokens"]
    s, u, t = quantile(draw_levels(keys[0], len(tokens), 0, full_jump_share, edge_share))
    x = embed_state(jax.random.split(keys[1], tokens.shape), student.table, tokens, s)
    wanted = make_target(target.given(off), jax.lax.stop_gradient(x), s, u, t)
    logits = student.given(off).classify(x, s, t)
    each = scored(weighted_divergence(logits, wanted, _DISTANCE_FLOOR), off).mean(axis=1)
    omega = log_scale(s, t)
    jumps = (jnp.exp(-omega) * (1 + each) + omega - 1).mean()
    diagonal, _ = dfm_loss(keys[2], student, on, quantile=quantile)
    return diagonal + jumps, {"diagonal": diagonal, "jumps": jumps}


def without_conflict(first: Tree, second: Tree) -> Tree:
    """Adds two gradients, after removing the part of the second that opposes the first.

    The result is `first + second - min(⟨first, second⟩, 0) first / |first|²`.

    Args:
      first: the gradient that has priority, a tree of arrays.
      second: the other gradient, with the same structure.

    Returns:
      The combined gradient, with the same structure.
    """
    overlap = jnp.minimum(optax.tree.vdot(first, second), 0)
    share = overlap / jnp.maximum(optax.tree.vdot(first, first), 1e-30)
    return optax.tree.add_scale(second, 1 - share, first)
