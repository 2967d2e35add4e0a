"""The LangFlow family, which predicts tokens and learns its own table."""

import json
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp

from fixedpoint_flow.core import times
from fixedpoint_flow.core.flow import per_row, row_times
from fixedpoint_flow.core.readout import Readout, mean_row
from fixedpoint_flow.core.types import Array, Cond, Denoise, Time, Tree
from fixedpoint_flow.interop import dit_checkpoints
from fixedpoint_flow.models.base import Model, nearest, read_cond
from fixedpoint_flow.models.family import Family, Imported, Importer, Tensors
from fixedpoint_flow.networks import elf, langflow, layers
from fixedpoint_flow.support.errors import UserError

_SWITCHES = ("use_normalized_embedding", "self_conditioning", "use_bias")
_RENAMES = ((r"^merge", "self_cond_proj"), *dit_checkpoints.RENAMES)


class LangFlowModel(Model):
    """LangFlow in our coordinates: `t = α / (α + σ)` and `x = y / (α + σ)`."""

    control = "temperature"
    inner_latents = "learned"
    has_random_grid = False

    @property
    def latent_dim(self) -> int:
        return int(self.network.width)

    def _apply(self, x: Array, z: Array, s: Time, t: Time) -> tuple[Readout, Array]:
        s, t = row_times(s, x), row_times(t, x)
        y = x / per_row(jnp.hypot(s, 1 - s), x)
        _, noisiest = times.gumbel_levels(self.flow.time_loc, self.flow.time_scale)
        inside = jnp.clip(s, 1e-6, 1 - 1e-4)
        level = jnp.minimum(2 * jnp.log((1 - inside) / inside), noisiest)
        logits, table = self.network.apply({"params": self.params}, y, z, level, t - s)
        return logits, table  # type: ignore[return-value]

    def _estimate(self, x: Array, z: Array | None, s: Time, t: Time, cond: Cond) -> Array:
        """The expected row of the table."""
        logits, table = self._apply(x, jnp.zeros_like(x) if z is None else z, s, t)
        return mean_row(logits, table, read_cond(cond, "temperature", 1.0, x))

    def classify(self, x: Array, t: Time, z: Array, cond: Cond = None) -> Readout:
        """The logits of the clean tokens behind state x."""
        logits = self._pinned(lambda x, z, s, t, _: self._apply(x, z, s, t)[0], x, z, t, t, cond)
        return Readout(*logits)

    def readout(self, x: Array, cond: Cond = None) -> Readout:
        return nearest(x, langflow.unit_rms(self.params["embedding"]))

    def embed(self, ids: Array) -> Array:
        rows = langflow.unit_rms(jnp.asarray(self.params["embedding"])[ids])
        return jax.lax.stop_gradient(rows) if self.network.jumps else rows

    def plan_flow(
        self, noise: Array, num_steps: int, key: Array | None
    ) -> tuple[Denoise, Array, Array]:
        """LangFlow's own levels, then one step to t = 1 onto the likeliest token's row."""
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

    def check(self, stage: str, contextual: bool) -> None:
        layers.check_heads(stage, self.network.width, self.network.heads)

    def as_student(self) -> Self:
        return self.replace(params=None).resized(jumps=True)

    def with_phase(self) -> None:
        return None


def pass_flops(network: langflow.LangFlow, length: int) -> float:
    """The matrix multiplications of one pass over one row."""
    width = network.width
    ends = width * (2 * width + 3 * network.vocab_size)
    return network.depth * layers.block_flops(length, width, 8 * width**2) + 2.0 * length * ends


def _kinds(tensors: Tensors) -> tuple[str, ...]:
    return ("langflow",) * dit_checkpoints.is_langflow(tensors)


def _describe(tensors: Tensors, file: Path) -> Imported:
    config = file.with_name("config.json")
    settings = json.loads(config.read_text(encoding="utf-8-sig")) if config.is_file() else {}
    if off := [name for name in _SWITCHES if not settings.get(name, True)]:
        raise UserError(f"its config.json turns off {off[0]}, which is not supported")
    network, weights = dit_checkpoints.sizes(tensors), dict(tensors)
    flow = {"noise_scale": 1.0, "times": "gumbel"}
    for name in ("loc", "scale"):
        if (value := weights.pop(f"proposal.{name}", None)) is None or value.size != 1:
            raise UserError(f"missing or misshapen tensor proposal.{name}")
        flow[f"time_{name}"] = value.item()
    del weights["backbone.rotary_emb.inv_freq"]
    weights.pop("proposal.entropy", None)
    found = {"network": network, "flow": flow, "latents": {"kind": "learned"}}
    length = {"length": settings["model_length"]} if "model_length" in settings else {}
    return Imported(found | length, {}, weights)


_IMPORTER = Importer(_kinds, _describe, _RENAMES)
LANGFLOW = Family("langflow", langflow.LangFlow, LangFlowModel, elf.SIZES, pass_flops, _IMPORTER)
