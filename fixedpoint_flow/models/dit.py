"""The baselines' two families, which use one DiT on tokens or on a flow of one-hot tokens."""

import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.core import chips, gaussian_view, pinning
from fixedpoint_flow.core.flow import row_times
from fixedpoint_flow.core.readout import Readout
from fixedpoint_flow.core.types import Array, Cond, Time, Tree
from fixedpoint_flow.heads.base import Head, Tempered, Uncontrolled
from fixedpoint_flow.models.base import Family, Model, log_frequency
from fixedpoint_flow.models.tokens import TokenModel
from fixedpoint_flow.networks import dit, elf, layers
from fixedpoint_flow.objectives.one_hot import Network
from fixedpoint_flow.spaces.base import Space
from fixedpoint_flow.support.errors import UserError

_NEVER, _EVEN_SHARE = -1e6, 0.1


def for_text(logits: Readout, cond: Cond = None) -> Readout:
    """Restricts logits to the ids that a text can hold, and applies the temperature.

    Args:
      logits: logits `[B, L, V]` in factored form, whose last id is the extra one.
      cond: holds `temperature`, or is None for a temperature of 1.

    Returns:
      The logits `[B, L, V]`, under which the last id is never drawn.
    """
    logits = logits._replace(bias=jnp.asarray(logits.bias).at[-1].set(_NEVER))
    if not cond or "temperature" not in cond:
        return logits
    temperature = cond["temperature"][0]
    features = (logits.features / temperature).astype(logits.features.dtype)
    return logits._replace(features=features, bias=logits.bias / temperature)


class DiTModel(TokenModel):
    """A DiT over V ids: the ids of the text, and an extra one such as a mask."""

    @property
    def head(self) -> Head:
        return Tempered()

    @property
    def size(self) -> int:
        """V, the number of the text's ids plus one."""
        return self.vocab_size + 1

    @property
    def embedding(self) -> Array:
        """The embedding table E, `[V, width]`, in the precision that the network computes in."""
        return jnp.asarray(self.params["embedding"], self.dtype)

    def _with_prompt(self, state: Array, prompt: Cond) -> Array:
        """Writes a prompt's tokens into a state, each with the extra id's embedding added.

        Without that mark, a known token could not be told from one that noise has put there.
        """
        if not prompt or (known := pinning.known_in(prompt)) is None:
            return state
        table = jnp.asarray(self.params["embedding"])
        marked = table[prompt[pinning.PROMPT]] + table[-1]
        return pinning.where_known(known, marked, table[state] if state.ndim == 2 else state)

    def classify(
        self,
        state: Array,
        c: Time,
        latent: Array | None = None,
        *,
        key: Array | None = None,
        prompt: Cond = None,
    ) -> Readout:
        """Computes the logits of all V ids, in one pass.

        Args:
          state: ids `[B, L]`, or their embeddings `[B, L, width]`.
          c: the noise level that the network is conditioned on, a number or `[B]`.
          latent: the latent of a mixture, `[B]`. Other networks ignore it.
          key: the random key of dropout, or None for no dropout.
          prompt: a batch or a `cond`. Its known tokens take the place of the state's.

        Returns:
          The logits `[B, L, V]`, in factored form.
        """
        return self._apply(
            self._with_prompt(state, prompt), row_times(c, state), latent=latent, key=key
        )

    def classify_text(
        self, state: Array, c: Time, latent: Array | None = None, *, key: Array | None = None
    ) -> Readout:
        """Computes the logits of the text's ids, in one pass.

        Args:
          state: ids `[B, L]`, or their embeddings `[B, L, width]`.
          c: the noise level that the network is conditioned on, a number or `[B]`.
          latent: the latent of a mixture, `[B]`. Other networks ignore it.
          key: the random key of dropout, or None for no dropout.

        Returns:
          The logits `[B, L, V]` in factored form, under which the extra id is never drawn.
        """
        return for_text(self.classify(state, c, latent, key=key))

    def _apply(self, state: Array, c: Array, **inputs: Tree) -> Readout:
        layers.check_length(self.network.mixing, state.shape[1], "network.mixing is set")
        return self.network.apply({"params": self.params}, state, c, **inputs)  # type: ignore[return-value]

    def logits(self, ids: Array, t: Time) -> Array:
        return self.classify(ids, t).logits()[..., :-1]

    def empty_cache(self, rows: int, length: int) -> Tree:
        """Makes an empty key-value cache for `next_token`.

        Args:
          rows: B, the number of rows.
          length: the number of tokens in a row.

        Returns:
          Zeros for the keys and values of each block, each `[B, heads, length, width / heads]`.
        """
        heads = self.network.heads
        # A CPU would convert a whole bfloat16 cache to float32 for every token.
        dtype = jnp.float32 if chips.on_cpu() else self.dtype
        empty = jnp.zeros((rows, heads, length, self.network.width // heads), dtype)
        return {f"block_{i}": {"past": (empty, empty)} for i in range(self.network.depth)}

    def read_prompt(self, ids: Array) -> tuple[Readout, Tree]:
        """Applies a causal network to whole rows in one pass, and keeps their keys and values.

        Args:
          ids: the input ids, `[B, L]`. Those after the prompt may be anything.

        Returns:
          The logits `[B, L, V]` in factored form, and a cache for `next_token`.
        """
        variables = {"params": self.params, "cache": self.empty_cache(*ids.shape)}
        logits, changed = self.network.apply(variables, ids, jnp.zeros(len(ids)), mutable="cache")
        return logits, changed["cache"]

    def next_token(self, cache: Tree, ids: Array, at: Array) -> tuple[Readout, Tree]:
        """Advances a causal network by one position.

        Args:
          cache: the keys and values of the earlier positions.
          ids: the input ids at this position, `[B, 1]`.
          at: the position, a scalar.

        Returns:
          The logits of the next token `[B, 1, V]` in factored form, and the updated cache.
        """
        variables, c = {"params": self.params, "cache": cache}, jnp.zeros(len(ids))
        logits, changed = self.network.apply(variables, ids, c, at=at, mutable="cache")
        return logits, changed["cache"]

    def fresh_params(self, key: Array, length: int = 1) -> Tree:
        return super().fresh_params(key, self.network.mixing or length)

    def params_from_counts(self, counts: np.ndarray) -> Tree:
        """Starts the output bias at the tokens' log frequencies, if a shortlist is drawn by it."""
        return (
            {"unembed_bias": log_frequency(np.append(counts, 0))} if self.network.shortlist else {}
        )

    def frozen(self) -> Self:
        """Returns a copy of the model through which no gradient flows to the parameters."""
        return self.replace(params=jax.lax.stop_gradient(self.params))

    def check(self, stage: str, space: Space) -> None:
        layers.check_heads(stage, self.network.width, self.network.heads)
        if self.network.shortlist and not self.network.causal:
            raise UserError(f"{stage}.network.shortlist is for a left-to-right model")
        for name in ("mixing", "positions", "tied"):
            if getattr(self.network, name) and self.network.causal:
                raise UserError(f"{stage}.network.{name} cannot be set in a left-to-right model")


class OneHotModel(DiTModel):
    """A DiT for a flow on one-hot tokens.

    Its states are the products `x E` of a vector x over the vocabulary with the embedding table,
    and its times are flow times.
    """

    @property
    def head(self) -> Head:
        return Uncontrolled()

    def quantile(self, tau: Array) -> Array:
        """Converts the clock τ to flow time. Training times and grids are uniform in τ.

        Args:
          tau: values of τ in [0, 1], in any shape.

        Returns:
          The flow times, in the same shape.
        """
        t = gaussian_view.time_at(tau, self.size)
        return t + _EVEN_SHARE * (tau - t) if self.network.plain_time else t

    def classify_jump(
        self, x: Array, s: Array, t: Array, *, key: Array | None = None, prompt: Cond = None
    ) -> Readout:
        """Computes the logits of the two-time denoiser δ, in one pass.

        Args:
          x: the embedded state, `[B, L, width]`.
          s: its time, `[B]`.
          t: the end of the jump `[B]`, which a network that is not a flow map ignores.
          key: the random key of dropout, or None for no dropout.
          prompt: a batch or a `cond`. Its known tokens take the place of the state's.

        Returns:
          The logits `[B, L, V]`, in factored form.
        """
        if not self.network.plain_time:
            s, t = (gaussian_view.clock(time, self.size) for time in (s, t))
        return self._apply(self._with_prompt(x, prompt), s, end=t, key=key)

    def as_network(self, key: Array | None = None) -> Network:
        """Wraps the model in the form that the one-hot losses and sampler take.

        Args:
          key: the random key of dropout, or None for no dropout.

        Returns:
          `classify_jump` with that key bound, and the embedding table.
        """
        return Network(functools.partial(self.classify_jump, key=key), self.embedding)

    def log_scale(self, s: Array, t: Array) -> Array:
        """Computes DFM's learned ω(s, t), the log of the usual size of a jump's loss.

        Args:
          s: the start of each jump, `[B]`.
          t: the end of each jump, `[B]`.

        Returns:
          The value of ω for each row.
        """
        return jnp.asarray(dit.LossScale().apply({"params": self.params["loss_scale"]}, s, t))


def as_student_of(family: Family, **fields: bool) -> Callable[[Model], Model | None]:
    """Makes the `adapt` of a method whose teacher must be of one family.

    Args:
      family: the family that the teacher must have.
      **fields: the fields to set in the student's network, such as `jumps=True`.

    Returns:
      A function that returns the model with those fields, or None for a model of another family.
      With no fields to set, it takes any model that is called as the family's own are.
    """

    def adapt(model: Model) -> Model | None:
        fits = model.family is family or (not fields and isinstance(model, family.model))
        return model.resized(**fields) if fits else None

    return adapt


def pass_flops(network: dit.DiT, length: int) -> float:
    """Counts the work of one pass, with the product `x E` of a one-hot flow.

    Args:
      network: the DiT.
      length: the number of tokens in a row.

    Returns:
      The FLOPs of the matrix products for one row.
    """
    width, tables = network.width, 1 + network.capped
    tokens = network.mixing or length + network.mixture
    block = layers.block_flops(tokens, width, 8 * width**2, mixes=network.mixing > 0)
    return network.depth * block + 2.0 * length * width * tables * (network.vocab_size + 1)


DIT = Family("dit", dit.DiT, DiTModel, elf.SIZES, pass_flops)
ONE_HOT = Family("one_hot", dit.DiT, OneHotModel, elf.SIZES, pass_flops)
