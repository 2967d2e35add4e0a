"""The ELF family: the paper's teacher, ELF*, and the flow maps distilled from them."""

from pathlib import Path
from typing import Self

import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.core.readout import Readout
from fixedpoint_flow.core.types import Array, Cond, Time, Tree
from fixedpoint_flow.data import latents
from fixedpoint_flow.errors import UserError
from fixedpoint_flow.models import layouts
from fixedpoint_flow.models.base import (
    Family,
    Imported,
    Importer,
    Model,
    Tensors,
    nearest,
    read_cond,
)
from fixedpoint_flow.networks import elf, layers
from fixedpoint_flow.objectives.cdeq import FIRST_PHASE
from fixedpoint_flow.options import Json

_PAPER_SIZES = {"latent_dim": 1280, "vocab_size": 50257}
_RENAMES = (
    (r"^inlet\.merge_", "self_cond_proj."),
    (r"^inlet\.narrow_", "text_proj.proj1."),
    (r"^inlet\.widen", "text_proj.proj2"),
    (r"^time_embedder", "t_embedder"),
    (r"^(time|phase)_tokens", r"\1_emb_tokens"),
    (r"^time_", "t_"),
    (r"^guidance_", "self_cond_cfg_"),
    (r"embedder\.hidden", "embedder.mlp_0"),
    (r"embedder\.out", "embedder.mlp_2"),
    (r"^block_", "blocks."),
    (r"\.(qkv|q_norm|k_norm)", r".attn.\1"),
    (r"attention_out", "attn.proj"),
    (r"mlp_in", "mlp.w12"),
    (r"mlp_out", "mlp.w3"),
    (r"^final_norm", "final_layer.norm"),
    (r"^denoiser", "final_layer.linear"),
    (r"^decoder\.", "proj_"),
)


class ElfModel(Model):
    """Guidance is 1 unless `cond` gives it."""

    @property
    def latent_dim(self) -> int:
        return int(self.network.latent_dim)

    @property
    def controls(self) -> tuple[str, ...]:
        """Where the decoder has a prior, each doubling of `rarity` divides by it once more."""
        return (self.control, *(["rarity"] if self.network.decoder != "head" else []))

    @property
    def decoder_passes(self) -> int:
        return int(self.network.decoder != "nearest")

    def _apply(
        self, x: Array, z: Array | None, s: Time, t: Time, cond: Cond, decoding: bool = False
    ) -> tuple[Array, Readout]:
        scalars = read_cond(cond, "guidance", 1.0, x), read_cond(cond, "phase", FIRST_PHASE, x)
        inputs = x, z, *self._span(x, s, t), *scalars
        estimate, readout = self.network.apply(
            {"params": self.params}, *inputs, table=self.table, decoding=decoding
        )
        return estimate, readout  # type: ignore[return-value]

    def _estimate(self, x: Array, z: Array | None, s: Time, t: Time, cond: Cond) -> Array:
        return self._apply(x, z, s, t, cond)[0]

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
        prior = np.log((counts + 1) / (counts + 1).sum()).astype(np.float32)
        return {} if self.network.decoder == "head" else {"unembed_bias": prior}

    def kept_params(self, other: Model) -> Tree:
        has_prior = other.family is self.family and self.network.decoder != "head"
        return {"unembed_bias": self.params["unembed_bias"]} if has_prior else {}

    def check(self, stage: str, contextual: bool) -> None:
        layers.check_heads(stage, self.network.width, self.network.heads)
        if contextual and self.network.decoder != "head":
            raise UserError(f"contextual latents have no table; set {stage}.network.decoder=head")

    def resized(self, **settings: Tree) -> Self:
        """The MLP keeps its ratio to the width, unless it is set too."""
        width = settings.get("width", self.network.width)
        mlp_width = self.network.mlp_width * width // self.network.width
        return super().resized(**{"mlp_width": mlp_width, **settings})

    def with_phase(self) -> Self:
        return self.resized(phase_tokens=self.network.phase_tokens or self.network.guidance_tokens)


def pass_flops(network: elf.ELF, length: int) -> float:
    """The matrix multiplications of one pass over one row, without the decoder's head."""
    width, dim = network.width, network.latent_dim
    prefix = network.time_tokens + network.guidance_tokens + network.mode_tokens
    tokens = length if network.broadcast else length + prefix + network.phase_tokens
    mlp = 3 * width * (network.mlp_width or 8 * width // 3)
    ends = (2 * dim + width) * network.bottleneck + width * dim
    return network.depth * layers.block_flops(tokens, width, mlp) + 2.0 * length * ends


def _kinds(tensors: Tensors) -> tuple[str, ...]:
    if any(name.startswith("backbone.") for name in tensors):
        return ()
    has_phase = any(name.startswith("phase_") for name in tensors)
    return ("elf_star", "offline") if has_phase else ("teacher", "online")


def _network(tensors: Tensors) -> Json:
    """The sizes of an ELF network, read from its weights."""

    def size(*places: tuple[str, int]) -> int:
        return layouts.size(tensors, *places)

    def block(*places: tuple[str, int]) -> int:
        layers = range(max(layouts.depth(tensors), 1))
        return size(*((f"blocks.{i}.{name}", axis) for i in layers for name, axis in places))

    width = block(("norm1.weight", 0), ("norm2.weight", 0), ("attn.proj.bias", 0))
    head_width = block(("attn.q_norm.weight", 0), ("attn.k_norm.weight", 0))
    has_phase = any(name.startswith("phase_") for name in tensors)
    return {
        "latent_dim": size(("proj_bias", 0), ("proj_kernel", 1), ("self_cond_proj.bias", 0)),
        "vocab_size": size(("unembed_kernel", 1), ("unembed_bias", 0)),
        "depth": layouts.depth(tensors),
        "width": width,
        "heads": layouts.heads(width, head_width, "blocks.0.attn.q_norm.weight"),
        "mlp_width": block(("mlp.w3.weight", 1)),
        "bottleneck": size(("text_proj.proj1.weight", 0), ("text_proj.proj2.weight", 1)),
        "time_tokens": size(("t_emb_tokens", 1)),
        "guidance_tokens": size(("self_cond_cfg_tokens", 1)),
        "mode_tokens": size(("mode_tokens", 1)),
        "phase_tokens": size(("phase_emb_tokens", 1)) if has_phase else 0,
    }


def _describe(tensors: Tensors, file: Path) -> Imported:
    """A file does not name its latents. At the paper's sizes they are taken to be the paper's."""
    found = {"network": _network(tensors), "flow": {}, "latents": {"kind": "unknown"}}
    if not _PAPER_SIZES.items() <= found["network"].items():
        return Imported(found, {}, tensors)
    found["latents"] = {"kind": "contextual", "encoder": latents.PAPER_ENCODER}
    scale = {"mean": latents.PAPER_MEAN, "std": latents.PAPER_STD}
    return Imported(found, {k: np.asarray(v, np.float32) for k, v in scale.items()}, tensors)


def _check_export(model: Model) -> None:
    needs = {
        "network.decoder=head": model.network.decoder == "head",
        "network.time_scale=1": model.network.time_scale == 1,
        "network.mode_tokens above 0": model.network.mode_tokens > 0,
        "network.broadcast=False": not model.network.broadcast,
        "flow.warp=False": not model.flow.warp,
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise UserError(
            f"the official network cannot compute this model; its teacher needs {', '.join(unmet)}"
        )


_IMPORTER = Importer(_kinds, _describe, _RENAMES, _check_export)
ELF = Family("elf", elf.ELF, ElfModel, elf.SIZES, pass_flops, _IMPORTER)
