"""The baselines' families: one network, read as tokens or as a flow on one-hot tokens."""

import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.core import gaussian_view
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
    """Without the last id, which no text holds, and at the `temperature` of `cond`."""
    logits = logits._replace(bias=jnp.asarray(logits.bias).at[-1].set(_NEVER))
    if not cond:
        return logits
    temperature = cond["temperature"][0]
    features = (logits.features / temperature).astype(logits.features.dtype)
    return logits._replace(features=features, bias=logits.bias / temperature)


class DiTModel(TokenModel):
    """A `key` turns on dropout."""

    @property
    def head(self) -> Head:
        return Tempered()

    @property
    def size(self) -> int:
        """V: the count of the text's ids, and one more."""
        return self.vocab_size + 1

    @property
    def embedding(self) -> Array:
        """E, in the precision that the network computes in."""
        return jnp.asarray(self.params["embedding"], self.dtype)

    def classify(
        self, state: Array, c: Time, latent: Array | None = None, *, key: Array | None = None
    ) -> Readout:
        """The logits of all V ids."""
        return self._apply(state, row_times(c, state), latent=latent, key=key)

    def classify_text(
        self, state: Array, c: Time, latent: Array | None = None, *, key: Array | None = None
    ) -> Readout:
        """The logits of the text's ids."""
        return for_text(self.classify(state, c, latent, key=key))

    def _apply(self, state: Array, c: Array, **inputs: Tree) -> Readout:
        return self.network.apply({"params": self.params}, state, c, **inputs)  # type: ignore[return-value]

    def logits(self, ids: Array, t: Time) -> Array:
        return self.classify(ids, t).logits()[..., :-1]

    def empty_cache(self, rows: int, length: int) -> Tree:
        """Room for the keys and values of each block."""
        heads = self.network.heads
        empty = jnp.zeros((rows, length, heads, self.network.width // heads), self.dtype)
        return {f"block_{i}": {"past": (empty, empty)} for i in range(self.network.depth)}

    def next_token(self, cache: Tree, ids: Array, at: Array) -> tuple[Readout, Tree]:
        """A causal network's logits after the ids `[B, 1]` at one position; and the new cache."""
        variables, c = {"params": self.params, "cache": cache}, jnp.zeros(len(ids))
        logits, changed = self.network.apply(variables, ids, c, at=at, mutable="cache")
        return logits, changed["cache"]

    def params_from_counts(self, counts: np.ndarray) -> Tree:
        """A shortlist is drawn by the bias, so that starts from the tokens' log frequencies."""
        return (
            {"unembed_bias": log_frequency(np.append(counts, 0))} if self.network.shortlist else {}
        )

    def frozen(self) -> Self:
        """The model whose results carry no gradient to its weights."""
        return self.replace(params=jax.lax.stop_gradient(self.params))

    def check(self, stage: str, space: Space) -> None:
        layers.check_heads(stage, self.network.width, self.network.heads)
        if self.network.shortlist and not self.network.causal:
            raise UserError(f"{stage}.network.shortlist is for a left-to-right model")


class OneHotModel(DiTModel):
    """Its states are `x E`, for x over the vocabulary. Its times are flow times."""

    @property
    def head(self) -> Head:
        return Uncontrolled()

    def quantile(self, tau: Array) -> Array:
        """The flow time at each reading of the clock. Draws and grids are even in τ."""
        t = gaussian_view.time_at(tau, self.size)
        return t + _EVEN_SHARE * (tau - t) if self.network.plain_time else t

    def classify_jump(self, x: Array, s: Array, t: Array, *, key: Array | None = None) -> Readout:
        """The logits of δ. A network that is no flow map ignores t."""
        if not self.network.plain_time:
            s, t = (gaussian_view.clock(time, self.size) for time in (s, t))
        return self._apply(x, s, end=t, key=key)

    def as_network(self, key: Array | None = None) -> Network:
        """What the losses call."""
        return Network(functools.partial(self.classify_jump, key=key), self.embedding)

    def log_scale(self, s: Array, t: Array) -> Array:
        """DFM's ω."""
        return jnp.asarray(dit.LossScale().apply({"params": self.params["loss_scale"]}, s, t))


def as_student_of(family: Family, **fields: bool) -> Callable[[Model], Model | None]:
    """A method's `adapt`: it adds these inputs to a model of the family, and refuses others."""
    return lambda model: model.resized(**fields) if model.family is family else None


def pass_flops(network: dit.DiT, length: int) -> float:
    """The matrix multiplications of one pass over one row, a flow's `x E` among them."""
    width, tables = network.width, 1 + network.capped
    blocks = network.depth * layers.block_flops(length + network.mixture, width, 8 * width**2)
    return blocks + 2.0 * length * width * tables * (network.vocab_size + 1)


DIT = Family("dit", dit.DiT, DiTModel, elf.SIZES, pass_flops)
ONE_HOT = Family("one_hot", dit.DiT, OneHotModel, elf.SIZES, pass_flops)
