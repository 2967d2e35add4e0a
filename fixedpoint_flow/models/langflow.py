"""The LangFlow family, which predicts tokens and learns its own table."""

from typing import Self

import jax
import jax.numpy as jnp

from fixedpoint_flow.core import times
from fixedpoint_flow.core.flow import per_row, row_times
from fixedpoint_flow.core.pinning import pinned
from fixedpoint_flow.core.readout import Readout, mean_row
from fixedpoint_flow.core.types import Array, Cond, Denoise, Time, Tree
from fixedpoint_flow.heads.base import Head, Tempered, nearest, read_cond
from fixedpoint_flow.models.base import Family, Model
from fixedpoint_flow.networks import elf, langflow, layers
from fixedpoint_flow.spaces.base import Space


class LangFlowModel(Model):
    """LangFlow, converted to flow time `t = α / (α + σ)` and the state `x = y / (α + σ)`."""

    own_space = "learned"
    has_random_grid = False

    @property
    def head(self) -> Head:
        return Tempered()

    @property
    def latent_dim(self) -> int:
        return int(self.network.width)

    def _apply(self, x: Array, z: Array | None, s: Time, t: Time) -> tuple[Readout, Array]:
        z = jnp.zeros_like(x) if z is None else z
        s, t = row_times(s, x), row_times(t, x)
        y = x / per_row(jnp.hypot(s, 1 - s), x)
        _, noisiest = times.gumbel_levels(*self.flow.time_shape)
        inside = jnp.clip(s, 1e-6, 1 - 1e-4)
        level = jnp.minimum(2 * jnp.log((1 - inside) / inside), noisiest)
        logits, table = self.network.apply({"params": self.params}, y, z, level, t - s)
        return logits, table  # type: ignore[return-value]

    def trunk(
        self, x: Array, z: Array | None, s: Time, t: Time, cond: Cond, *, decoding: bool = False
    ) -> tuple[Array, Tree]:
        """Estimates the data as the expected row of the table, at the temperature of `cond`."""
        logits, table = self._apply(x, z, s, t)
        return mean_row(logits, table, read_cond(cond, "temperature", 1.0, x)), None

    def classify(self, x: Array, t: Time, z: Array, cond: Cond = None) -> Readout:
        """Computes the logits of the clean tokens, in one pass.

        Args:
          x: the state, `[B, L, d]`.
          t: its time, a number or `[B]`.
          z: the earlier estimate, `[B, L, d]`.
          cond: holds any prompt. Its temperature is not applied.

        Returns:
          The logits `[B, L, V]`, in factored form.
        """
        return pinned(lambda x, z, _: self._apply(x, z, t, t)[0], x, z, self.conditioned(cond))

    def readout(self, x: Array, cond: Cond = None) -> Readout:
        return nearest(x, langflow.unit_rms(self.params["embedding"]))

    def embed(self, ids: Array) -> Array:
        rows = langflow.unit_rms(jnp.asarray(self.params["embedding"])[ids])
        return jax.lax.stop_gradient(rows) if self.network.jumps else rows

    def plan_flow(
        self, noise: Array, num_steps: int, key: Array | None
    ) -> tuple[Denoise, Array, Array]:
        """Plans LangFlow's own noise levels, and a last step to the likeliest token's row."""
        edge = times.GUMBEL_CUTOFF
        levels = self.flow.quantile(jnp.linspace(edge, 1 - edge, num_steps))

        def denoise(x: Array, t: Array, z: Array, cond: Cond) -> Array:
            hard = jnp.where(t >= levels[-1], 1e-9, read_cond(cond, "temperature", 1.0, x))
            return self.denoise(x, t, z, {**(cond or {}), "temperature": hard})

        return denoise, jnp.hypot(levels[0], 1 - levels[0]) * noise, jnp.append(levels, 1.0)

    def fresh_params(self, key: Array, length: int = 1) -> Tree:
        x, t = jnp.zeros((1, 1, self.latent_dim)), jnp.zeros(1)
        return self.network.init(key, x, x, t, t)["params"]

    def kept_params(self, other: Model) -> Tree:
        return {"embedding": self.params["embedding"]}

    def check(self, stage: str, space: Space) -> None:
        layers.check_heads(stage, self.network.width, self.network.heads)

    def as_student(self) -> Self:
        return self.replace(params=None).resized(jumps=True)

    def with_phase(self) -> None:
        return None


def pass_flops(network: langflow.LangFlow, length: int) -> float:
    """Counts the work of one pass.

    Args:
      network: the LangFlow network.
      length: the number of tokens in a row.

    Returns:
      The FLOPs of the matrix products for one row.
    """
    width = network.width
    ends = width * (2 * width + 3 * network.vocab_size)
    return network.depth * layers.block_flops(length, width, 8 * width**2) + 2.0 * length * ends


LANGFLOW = Family("langflow", langflow.LangFlow, LangFlowModel, elf.SIZES, pass_flops)
