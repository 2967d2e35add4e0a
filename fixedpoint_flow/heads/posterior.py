"""The posterior head, which predicts the token behind each noisy state."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from fixedpoint_flow.core.flow import per_row, row_times
from fixedpoint_flow.core.gradients import straight_through
from fixedpoint_flow.core.pinning import pin, pinned, scored
from fixedpoint_flow.core.readout import Readout, argmax, mean_row, penalised_mean_row
from fixedpoint_flow.core.shortlist import Columns, Shortlist, draw_shortlist
from fixedpoint_flow.core.types import Array, Cond, Time, Tree
from fixedpoint_flow.heads.base import EMBEDDING_STD, FACTOR, Drafter, Head, Trunk, read_cond
from fixedpoint_flow.networks import layers
from fixedpoint_flow.objectives.cdeq import FIRST_PHASE
from fixedpoint_flow.objectives.cross_entropy import cross_entropy_loss, unrolled_cross_entropy_loss
from fixedpoint_flow.objectives.flow_map import token_flow_map_loss
from fixedpoint_flow.objectives.rows import Batch, Loss
from fixedpoint_flow.support.options import NonNegative, Option

_STATE = "state"
_MIN_GAP, _FIRST_PULL, _PULL_RANGE, _DOUBLINGS = 0.05, 0.3, 0.2, 8


def _readout(model: Trunk, features: Array, columns: Columns | None) -> Readout:
    """Builds logits whose kernel stacks the table, the learned embedding and the log-prior."""
    parts = model.table, model.embedding, model.params["unembed_bias"][:, None]
    kernel = jnp.concatenate([(jnp.asarray(p)[columns.ids] if columns else p).T for p in parts])
    return Readout(features, kernel, columns.bias if columns else 0.0)


def _evidence(model: Trunk, s: Array) -> Array:
    """Returns the factor `s / σ²(1 - s)²` of `x Eᵀ` in the log-likelihood of a token."""
    return s / (model.flow.noise_scale * jnp.maximum(1 - s, _MIN_GAP)) ** 2


def _suggested(model: Trunk, s: Time, t: Time, x: Array) -> Array:
    """Returns the mean row of the table given each position's state and the prior, `[B, L, d]`."""
    start, end = model.flow.warped(jnp.stack([row_times(s, x), row_times(t, x)]))
    pull = per_row(end - start, x) * _FIRST_PULL / model.flow.noise_scale
    features = (_evidence(model, per_row(s, x)) + pull) * x
    prior = jax.lax.stop_gradient(model.params["unembed_bias"])
    return mean_row(Readout(features.astype(model.dtype), model.table.T, prior), model.table)


def _logits_and_gain(
    model: Trunk, s: Time, t: Time, columns: Columns | None, x: Array, z: Array | None, cond: Cond
) -> tuple[Readout, Array]:
    """Returns the logits of the clean token, and the factor `[B, L, 1]` that sharpens a jump's.

    The features have three parts, for the three parts of `_readout`'s kernel: `[B, L, d]` for the
    table, `[B, L, width / 2]` for the learned embedding, and `[B, L, 1]` for the log frequencies.
    The head is steered by its temperature, so the trunk is always given a guidance of 1.
    """
    phase = {"phase": read_cond(cond, "phase", FIRST_PHASE, x)}
    for_table, own = model.trunk(x, z, s, t, phase)
    x = (cond or {}).get(_STATE, x)
    pull, sharpness, for_embedding = jnp.split(own, [1, 2], axis=-1)
    temperature = per_row(read_cond(cond, "temperature", 1.0, x), x)
    rarity = per_row(read_cond(cond, "rarity", 1.0, x), x)
    start, end = model.flow.warped(jnp.stack([row_times(s, x), row_times(t, x)]))
    span, s, sigma = per_row(end - start, x), per_row(s, x), model.flow.noise_scale
    evidence = _evidence(model, s) + span * (_FIRST_PULL + _PULL_RANGE * pull) / sigma
    for_prior = jnp.broadcast_to(1 - jnp.log2(rarity) / _DOUBLINGS, pull.shape)
    features = [for_table / temperature + evidence * x, for_embedding / temperature, for_prior]
    gain = 1 + 2 * span * jax.nn.softplus(sharpness)
    return _readout(model, jnp.concatenate(features, axis=-1).astype(model.dtype), columns), gain


def _sharpened(model: Trunk, s: Time, t: Time, x: Array, z: Array | None, cond: Cond) -> Readout:
    logits, gain = _logits_and_gain(model, s, t, None, x, z, cond)
    return logits._replace(features=(gain * logits.features).astype(model.dtype))


def _inputs(model: Trunk, s: Time, t: Time, x: Array, z: Array | None, cond: Cond) -> Tree:
    """Returns the x, z and `cond` to pin. If the trunk reads evidence, `cond` has the state."""
    if not model.network.reads_evidence:
        return x, z, cond
    return _suggested(model, s, t, x), z, {**(cond or {}), _STATE: x}


def _shortlist(model: Trunk, key: Array) -> Shortlist | None:
    return draw_shortlist(key, model.params["unembed_bias"], model.network.shortlist)


def classify(
    model: Trunk, x: Array, t: Time, z: Array, cond: Cond = None, *, columns: Columns | None = None
) -> Readout:
    """Computes the logits whose mean row of the table is `model.denoise`.

    Args:
      model: a model with the posterior head.
      x: the state, `[B, L, d]`.
      t: its time, a number or `[B]`.
      z: the earlier estimate, `[B, L, d]`.
      cond: the controls, and any prompt.
      columns: the tokens to compute logits for; by default the whole vocabulary.

    Returns:
      The logits `[B, L, V]`, in factored form.
    """
    network = functools.partial(_logits_and_gain, model, t, t, columns)
    return pinned(network, *_inputs(model, t, t, x, z, model.conditioned(cond)))[0]


def classify_jump(model: Trunk, x: Array, s: Time, t: Time, cond: Cond = None) -> Readout:
    """Computes the logits whose mean row of the table is `model.two_time`.

    Args:
      model: a flow map with the posterior head.
      x: the state, `[B, L, d]`.
      s: its time, a number or `[B]`.
      t: the end of the jump.
      cond: the controls, and any prompt.

    Returns:
      The logits `[B, L, V]`, in factored form.
    """
    inputs = _inputs(model, s, t, x, None, model.conditioned(cond))
    return pinned(functools.partial(_sharpened, model, s, t), *inputs)


class Posterior(Head):
    """Estimates the mean of the table E under the probabilities of the clean token.

    The logits are `network / temperature + ln frequency + t x Eᵀ / σ²(1 - t)²`, so an untrained
    model is the exact flow of the unigram model. A jump must commit to one token where a denoiser
    would average several. So, in proportion to a jump's span, the head adds a learned pull towards
    x and sharpens the logits by a learned gain.

    `rarity` scales the log frequencies by `1 - log2(rarity) / 8`. `frequency_penalty` is that of
    `penalised_mean_row`, and does not count a prompt.

    Every loss is a cross-entropy. A squared error on the mean row hardly sees rare tokens, and
    lets their frequencies drift.
    """

    name = "posterior"
    controls = {"temperature": FACTOR, "rarity": FACTOR}
    teacher_controls = {"frequency_penalty": Option(NonNegative, 0.0)}
    has_prior = True
    predicts_tokens = True

    def layers(self, network: nn.Module, h: Array, bias: Array, x: Array, table: Tree) -> Array:
        half = network.width // 2
        network.param(
            "embedding", nn.initializers.normal(EMBEDDING_STD), (network.vocab_size, half)
        )
        own = layers.Linear(half + 2, kernel_init=layers.ZEROS, name="decoder")
        return own(layers.rms_norm(h)).astype(jnp.float32)

    def flops(self, network: nn.Module) -> float:
        half = network.width // 2
        return 2.0 * (network.width * half + (2 * network.latent_dim + half) * network.vocab_size)

    def unused_settings(self) -> tuple[str, ...]:
        return (*super().unused_settings(), "flow.guidance_min", "flow.guidance_max")

    def estimate(
        self, model: Trunk, x: Array, z: Array | None, s: Time, t: Time, cond: Cond
    ) -> Array:
        def mean(x: Array, z: Array | None, cond: Cond) -> Array:
            return mean_row(_sharpened(model, s, t, x, z, cond), model.table)

        inputs = _inputs(model, s, t, x, z, cond)
        if not cond or "frequency_penalty" not in cond:
            return pinned(mean, *inputs)
        logits = pinned(functools.partial(_sharpened, model, s, t), *inputs)
        penalty = read_cond(cond, "frequency_penalty", 0.0, x)[0]
        return penalised_mean_row(logits, model.table, penalty, scored(jnp.ones(x.shape[:2]), cond))

    def classify(self, model: Trunk, x: Array, t: Time, z: Array, cond: Cond) -> Readout:
        return classify(model, x, t, z, cond)

    def drafter(self, model: Trunk, key: Array | None = None) -> Drafter:
        """Drafts the likeliest tokens' rows, with the gradient of the mean row.

        The tokens come from the whole vocabulary, and only the gradient reads a shortlist. A
        teacher or critic on the list would believe any rare token of a draft, and the student would
        collapse onto those.
        """
        shortlist = None if key is None else _shortlist(model, key)

        def draft(x: Array, t: Array, z: Array, cond: Cond) -> tuple[Array, Array]:
            network = functools.partial(_logits_and_gain, model, t, 1.0, None)
            inputs = _inputs(model, t, 1.0, x, z, model.conditioned(cond))
            logits, table = pinned(network, *inputs)[0], model.table
            ids = argmax(jax.lax.stop_gradient(logits))
            if shortlist:
                columns = shortlist.beside(ids)
                logits = _readout(model, logits.features, columns)
                table = jnp.asarray(table)[columns.ids]
            return pin(straight_through(model.embed(ids), mean_row(logits, table)), cond), ids

        return draft

    def teacher_loss(self, key: Array, model: Trunk, batch: Batch, **options: Tree) -> Loss:
        shortlist = _shortlist(model, key)
        columns = shortlist.including(batch["tokens"]) if shortlist else None
        batch = {**batch, "tokens": columns.places} if columns else batch
        network = functools.partial(classify, model, columns=columns)
        draws = {name: options[name] for name in ("noise_scale", "quantile")}
        draws["start_share"] = options.get("start_share", 0.0)
        if not options.get("plain"):
            share = options.get("self_cond_share", 0.5)
            return cross_entropy_loss(
                key, network, model.denoise, batch, self_cond_share=share, **draws
            )

        def to_latents(logits: Readout) -> Array:
            return mean_row(_readout(model, logits.features, None), model.table)

        calls = options.get("calls", 2)
        return unrolled_cross_entropy_loss(key, network, to_latents, batch, calls=calls, **draws)

    def flow_map_loss(
        self, key: Array, student: Trunk, teacher: Trunk, batch: Batch, **options: Tree
    ) -> Loss:
        if teacher.head != self:
            return super().flow_map_loss(key, student, teacher, batch, **options)
        networks = functools.partial(classify_jump, student), functools.partial(classify, teacher)
        return token_flow_map_loss(key, *networks, student.table, batch, **options)

    def critic_loss(
        self, key: Array, critic: Trunk, drafts: Batch, cond: Cond, **options: Tree
    ) -> Loss:
        networks = functools.partial(classify, critic), critic.denoise
        batch = {**drafts, **(cond or {})}
        return cross_entropy_loss(key, *networks, batch, self_cond_share=0, **options)
