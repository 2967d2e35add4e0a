"""The ELF family: the paper's teacher, ELF*, and the flow maps distilled from them."""

import functools
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from fixedpoint_flow.core.flow import per_row
from fixedpoint_flow.core.gradients import straight_through
from fixedpoint_flow.core.pinning import pin, scored
from fixedpoint_flow.core.readout import Readout, argmax, mean_row, penalised_mean_row
from fixedpoint_flow.core.shortlist import Columns, Shortlist, draw_shortlist
from fixedpoint_flow.core.types import Array, Cond, Time, Tree
from fixedpoint_flow.interop.elf_checkpoints import IMPORTER
from fixedpoint_flow.models.base import Model, log_frequency, nearest, read_cond
from fixedpoint_flow.models.family import Family
from fixedpoint_flow.networks import elf, layers
from fixedpoint_flow.objectives.cdeq import FIRST_PHASE
from fixedpoint_flow.support.errors import UserError

_MIN_GAP, _FIRST_PULL, _PULL_RANGE, _DOUBLINGS = 0.05, 0.3, 0.2, 8


class ElfModel(Model):
    """Guidance is 1 unless `cond` gives it."""

    unsaid_at_zero = ("window", "shortlist")

    @classmethod
    def suited_to(cls, network: nn.Module) -> type[Model]:
        return PosteriorModel if network.decoder == "posterior" else cls

    @property
    def latent_dim(self) -> int:
        return int(self.network.latent_dim)

    @property
    def controls(self) -> tuple[str, ...]:
        """Where the decoder has a prior, `rarity` leans away from it."""
        return (self.control, *(["rarity"] if self.network.decoder != "head" else []))

    @property
    def decoder_passes(self) -> int:
        return int(self.network.decoder in ("head", "tied"))

    def _apply(
        self, x: Array, z: Array | None, s: Time, t: Time, cond: Cond, **mode: Tree
    ) -> tuple[Array, Readout]:
        scalars = read_cond(cond, "guidance", 1.0, x), read_cond(cond, "phase", FIRST_PHASE, x)
        inputs = x, z, *self._span(x, s, t), *scalars
        estimate, readout = self.network.apply(
            {"params": self.params}, *inputs, table=self.table, **mode
        )
        return estimate, readout  # type: ignore[return-value]

    def _estimate(self, x: Array, z: Array | None, s: Time, t: Time, cond: Cond) -> Array:
        return self._apply(x, z, s, t, cond)[0]

    def features(self, x: Array, t: Time, z: Array, cond: Cond = None) -> Array:
        """The hidden state after half of the blocks."""
        halfway = functools.partial(self._apply, halfway=True)
        return jnp.asarray(self._pinned(halfway, x, z, t, t, cond)[0])

    def readout(self, x: Array, cond: Cond = None) -> Readout:
        prior, tilt = self.params["unembed_bias"], jnp.log2(read_cond(cond, "rarity", 1.0, x)[0])
        if not self.decoder_passes:
            return nearest(x, self.table, (self.network.prior_weight - tilt) * prior)
        cond = {**(cond or {}), "phase": jnp.zeros(())}
        return self._apply(x, None, 1.0, 1.0, cond, decoding=True)[1]._replace(
            bias=(1 - tilt) * prior
        )

    def fresh_params(self, key: Array, length: int = 1) -> Tree:
        x, t = jnp.zeros((1, 1, self.latent_dim)), jnp.zeros(1)
        return self.network.init(key, x, x, t, t, t, t, table=self.table)["params"]

    def params_from_counts(self, counts: np.ndarray) -> Tree:
        """A decoder that reads the table starts from the tokens' log frequencies."""
        return {} if self.network.decoder == "head" else {"unembed_bias": log_frequency(counts)}

    def kept_params(self, other: Model) -> Tree:
        has_prior = other.family is self.family and self.network.decoder != "head"
        return {"unembed_bias": self.params["unembed_bias"]} if has_prior else {}

    def check(self, stage: str, contextual: bool) -> None:
        layers.check_heads(stage, self.network.width, self.network.heads)
        if contextual and self.network.decoder != "head":
            raise UserError(f"contextual latents have no table; set {stage}.network.decoder=head")
        if self.network.shortlist and self.network.decoder != "posterior":
            raise UserError(f"{stage}.network.shortlist needs {stage}.network.decoder=posterior")

    def unused_settings(self) -> dict[str, str]:
        decoder, unused = self.network.decoder, []
        if decoder != "nearest":
            unused += ["network.prior_weight"]
        if decoder == "posterior":
            unused += ["flow.guidance_min", "flow.guidance_max"]
        return dict.fromkeys(unused, f"network.decoder is {decoder}")

    def resized(self, **settings: Tree) -> Self:
        """The MLP keeps its ratio to the width, unless it is set too."""
        width = settings.get("width", self.network.width)
        mlp_width = self.network.mlp_width * width // self.network.width
        return super().resized(**{"mlp_width": mlp_width, **settings})

    def with_phase(self) -> Self:
        return self.resized(phase_tokens=self.network.phase_tokens or self.network.guidance_tokens)


class PosteriorModel(ElfModel):
    """Its estimate is the mean of the table E under the probabilities of the clean token.

    Their logits are `network / temperature + ln frequency + t x Eᵀ / σ²(1 - t)²`, so untrained it
    is the exact flow of the unigram model. A jump must pick a token where that would average. So in
    proportion to its span it adds a learned pull towards x, and sharpens by a learned gain.
    Each doubling of `rarity` takes an eighth off the log frequencies.

    Attributes:
      columns: if set, its softmaxes run over these tokens alone.
      frequency_penalty: that of `penalised_mean_row`, in `denoise`. A prompt is not counted.
    """

    columns: Columns | None = None
    frequency_penalty: float = struct.field(pytree_node=False, default=0.0)

    control = "temperature"

    def _logits(
        self, x: Array, z: Array | None, s: Time, t: Time, cond: Cond
    ) -> tuple[Readout, Array]:
        """Before the gain, and the gain."""
        tied, own = self._apply(x, z, s, t, {"phase": read_cond(cond, "phase", FIRST_PHASE, x)})
        pull, sharpness, free = jnp.split(own.features, [1, 2], axis=-1)
        temperature, rarity = (per_row(read_cond(cond, name, 1.0, x), x) for name in self.controls)
        start, end = self._span(x, s, t)
        span, s, sigma = per_row(end - start, x), per_row(s, x), self.flow.noise_scale
        evidence = s / (sigma * jnp.maximum(1 - s, _MIN_GAP)) ** 2
        evidence += span * (_FIRST_PULL + _PULL_RANGE * pull) / sigma
        of_prior = jnp.broadcast_to(1 - jnp.log2(rarity) / _DOUBLINGS, pull.shape)
        features = [tied / temperature + evidence * x, free / temperature, of_prior]
        gain = 1 + 2 * span * jax.nn.softplus(sharpness)
        return self._head(jnp.concatenate(features, axis=-1).astype(self.dtype)), gain

    def _head(self, features: Array) -> Readout:
        parts = self.table, self.params["embedding"], self.params["unembed_bias"][:, None]
        kernel = jnp.concatenate([self._listed(part).T for part in parts])
        return Readout(features, kernel, self.columns.bias if self.columns else 0.0)

    def _listed(self, rows: Array) -> Array:
        return jnp.asarray(rows)[self.columns.ids] if self.columns else rows

    def _sharpened(self, x: Array, z: Array | None, s: Time, t: Time, cond: Cond) -> Readout:
        logits, gain = self._logits(x, z, s, t, cond)
        return logits._replace(features=(gain * logits.features).astype(self.dtype))

    def _estimate(self, x: Array, z: Array | None, s: Time, t: Time, cond: Cond) -> Array:
        return mean_row(self._sharpened(x, z, s, t, cond), self._listed(self.table))

    def shortlist(self, key: Array) -> Shortlist | None:
        """The tokens that one group of rows trains on, unless that is all of them."""
        return draw_shortlist(key, self.params["unembed_bias"], self.network.shortlist)

    def among(self, key: Array, tokens: Array) -> tuple[Self, Array]:
        """The model over a shortlist and these tokens, and their places in its logits."""
        if not (shortlist := self.shortlist(key)):
            return self, tokens
        columns = shortlist.including(tokens)
        return self.replace(columns=columns), columns.places

    def classify(self, x: Array, t: Time, z: Array, cond: Cond = None) -> Readout:
        """The logits whose mean row is `denoise`."""
        return Readout(*self._pinned(self._logits, x, z, t, t, cond)[0])

    def denoise(self, x: Array, t: Time, z: Array, cond: Cond = None) -> Array:
        if not self.frequency_penalty:
            return super().denoise(x, t, z, cond)
        logits, counted = self.classify(x, t, z, cond), scored(jnp.ones(x.shape[:2]), cond)
        return pin(penalised_mean_row(logits, self.table, self.frequency_penalty, counted), cond)

    def classify_jump(self, x: Array, s: Time, t: Time, cond: Cond = None) -> Readout:
        """The logits whose mean row is `two_time`."""
        return Readout(*self._pinned(self._sharpened, x, None, s, t, cond))

    def draft(self, x: Array, t: Time, z: Array, cond: Cond = None) -> Array:
        """The likeliest tokens' rows, with the gradient of the mean row."""
        return self.draft_tokens(x, t, z, cond, None)[0]

    def draft_tokens(
        self, x: Array, t: Time, z: Array, cond: Cond, shortlist: Shortlist | None
    ) -> tuple[Array, Array]:
        """`draft` and its tokens. They are of the whole vocabulary; the mean is over the list."""
        logits, table = self._pinned(self._logits, x, z, t, 1.0, cond)[0], self.table
        tokens = argmax(jax.lax.stop_gradient(logits))
        if shortlist:
            listed = self.replace(columns=shortlist.beside(tokens))
            logits, table = listed._head(logits.features), listed._listed(table)
        return pin(straight_through(self.embed(tokens), mean_row(logits, table)), cond), tokens

    def readout(self, x: Array, cond: Cond = None) -> Readout:
        return nearest(x, self.table)


def pass_flops(network: elf.ELF, length: int) -> float:
    """The matrix multiplications of one pass over one row, without a decoder that runs apart."""
    width, dim = network.width, network.latent_dim
    prefix = network.time_tokens + network.guidance_tokens + network.mode_tokens
    tokens = length if network.broadcast else length + prefix + network.phase_tokens
    mlp = 3 * width * (network.mlp_width or 8 * width // 3)
    ends = (2 * dim + width) * network.bottleneck + width * dim
    ends += 4 * network.window * dim * width
    if network.decoder == "posterior":
        ends += width * (width // 2) + (2 * dim + width // 2) * network.vocab_size
    return network.depth * layers.block_flops(tokens, width, mlp) + 2.0 * length * ends


ELF = Family("elf", elf.ELF, ElfModel, elf.SIZES, pass_flops, IMPORTER)
