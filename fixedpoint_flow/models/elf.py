"""The ELF family: the paper's teacher, ELF*, and the flow maps distilled from them."""

import functools
from typing import Self

import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.core.flow import row_times
from fixedpoint_flow.core.readout import leading_token
from fixedpoint_flow.core.types import Array, Cond, Time, Tree
from fixedpoint_flow.heads import base as heads
from fixedpoint_flow.heads.base import EMBEDDING_STD, Head, read_cond
from fixedpoint_flow.models.base import Family, Model, log_frequency
from fixedpoint_flow.networks import elf, layers
from fixedpoint_flow.objectives.cdeq import FIRST_PHASE
from fixedpoint_flow.spaces.base import Space
from fixedpoint_flow.support.errors import UserError


class ElfModel(Model):
    """An ELF trunk, with the head that `network.decoder` names."""

    @property
    def head(self) -> Head:
        return heads.resolve(self.network.decoder)

    @property
    def latent_dim(self) -> int:
        return int(self.network.latent_dim)

    def trunk(
        self, x: Array, z: Array | None, s: Time, t: Time, cond: Cond, *, decoding: bool = False
    ) -> tuple[Array, Tree]:
        layers.check_length(self.network.mixing, x.shape[1], "network.mixing is set")
        guidance, phase = (
            read_cond(cond, "guidance", 1.0, x),
            read_cond(cond, "phase", FIRST_PHASE, x),
        )
        s, t = self.flow.warped(jnp.stack([row_times(s, x), row_times(t, x)]))
        head = functools.partial(self.head.layers, x=x, table=self.table)
        inputs = x, z, s, t, guidance, phase
        tokens = None
        if self.network.reads_tokens:
            both = x, jnp.zeros_like(x) if z is None else z
            tokens = jnp.concatenate(list(map(self._embedded_token, both)), axis=-1)
        variables = {"params": self.params}
        return self.network.apply(variables, *inputs, head=head, decoding=decoding, tokens=tokens)

    def _embedded_token(self, latents: Array) -> Array:
        ids, share = leading_token(latents.astype(self.dtype), self.table)
        return share * jnp.asarray(self.embedding)[ids] / EMBEDDING_STD

    def fresh_params(self, key: Array, length: int = 1) -> Tree:
        x, t = jnp.zeros((1, self.network.mixing or length, self.latent_dim)), jnp.zeros(1)
        head = functools.partial(self.head.layers, x=x, table=self.table)
        network = self.network
        tokens = jnp.zeros((*x.shape[:2], network.width)) if network.reads_tokens else None
        return network.init(key, x, x, t, t, t, t, head=head, tokens=tokens)["params"]

    def params_from_counts(self, counts: np.ndarray) -> Tree:
        return {"unembed_bias": log_frequency(counts)} if self.head.has_prior else {}

    def kept_params(self, other: Model) -> Tree:
        is_kept = other.family is self.family and self.head.has_prior
        return {"unembed_bias": self.params["unembed_bias"]} if is_kept else {}

    def check(self, stage: str, space: Space) -> None:
        layers.check_heads(stage, self.network.width, self.network.heads)
        head = heads.resolve(self.network.decoder, f"{stage}.network.decoder")
        if space.reads_context and head.needs_table:
            raise UserError(f"contextual latents have no table; set {stage}.network.decoder=head")
        for name in ("shortlist", "reads_evidence", "reads_tokens"):
            if getattr(self.network, name) and not head.predicts_tokens:
                raise UserError(f"{stage}.network.{name} needs {stage}.network.decoder=posterior")
        if self.network.mixing and not self.network.broadcast:
            raise UserError(f"{stage}.network.mixing needs {stage}.network.broadcast=True")
        if self.network.reads_tokens and not self.network.reads_evidence:
            raise UserError(f"{stage}.network.reads_tokens needs {stage}.network.reads_evidence")

    def unused_settings(self) -> dict[str, str]:
        return dict.fromkeys(self.head.unused_settings(), f"network.decoder is {self.head.name}")

    def resized(self, **settings: Tree) -> Self:
        """Changes fields of the network. An unset `mlp_width` keeps its ratio to the width."""
        width = settings.get("width", self.network.width)
        mlp_width = self.network.mlp_width * width // self.network.width
        return super().resized(**{"mlp_width": mlp_width, **settings})

    def with_phase(self) -> Self:
        return self.resized(phase_tokens=self.network.phase_tokens or self.network.guidance_tokens)


def pass_flops(network: elf.ELF, length: int) -> float:
    """Counts the work of one pass, without a decoder that runs apart.

    Args:
      network: the ELF.
      length: the number of tokens in a row.

    Returns:
      The FLOPs of the matrix products for one row.
    """
    width, dim = network.width, network.latent_dim
    prefix = network.time_tokens + network.guidance_tokens + network.mode_tokens
    tokens = length if network.broadcast else length + prefix + network.phase_tokens
    mlp = 3 * width * (network.mlp_width or 8 * width // 3)
    ends = (2 * dim + width) * network.bottleneck + width * dim + 4 * network.window * dim * width
    ends += network.reads_tokens * (width**2 + 2 * dim * network.vocab_size)
    per_position = 2.0 * ends + heads.resolve(network.decoder).flops(network)
    block = layers.block_flops(tokens, width, mlp, mixes=network.mixing > 0)
    return network.depth * block + length * per_position


ELF = Family("elf", elf.ELF, ElfModel, elf.SIZES, pass_flops)
