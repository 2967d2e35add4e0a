"""The heads of an ELF that regresses the clean latents, and then decodes them to tokens."""

import flax.linen as nn
import jax.numpy as jnp

from fixedpoint_flow.core.readout import Readout
from fixedpoint_flow.core.types import Array, Cond, Tree
from fixedpoint_flow.heads.base import FACTOR, Head, Trunk, nearest, read_cond
from fixedpoint_flow.networks.layers import XAVIER, ZEROS, Linear


def _doublings(cond: Cond, x: Array) -> Array:
    """Returns `log2(rarity)`, which is taken off the weight of the tokens' log frequencies."""
    return jnp.log2(read_cond(cond, "rarity", 1.0, x)[0])


class TrainedDecoder(Head):
    """The paper's head: one more pass of the trunk, in its decoding mode, and then an MLP."""

    name = "head"
    decoder_passes = 1
    needs_table = False
    is_official = True

    def layers(self, network: nn.Module, h: Array, bias: Array, x: Array, table: Tree) -> Readout:
        kernel = network.param("unembed_kernel", XAVIER, (network.latent_dim, network.vocab_size))
        features = nn.gelu(Linear(network.latent_dim, name="decoder")(h), approximate=False)
        return Readout(features, kernel, bias)

    def readout(self, model: Trunk, x: Array, cond: Cond) -> Readout:
        cond = {**(cond or {}), "phase": jnp.zeros(())}
        logits: Readout = model.trunk(x, None, 1.0, 1.0, cond, decoding=True)[1]
        return logits._replace(bias=(1 - _doublings(cond, x)) * model.params["unembed_bias"])


class TiedDecoder(TrainedDecoder):
    """Adds a learned correction to the latent, and scores the sum against the table."""

    name = "tied"
    decoder_controls = {"rarity": FACTOR}
    has_prior = True
    needs_table = True
    is_official = False

    def layers(self, network: nn.Module, h: Array, bias: Array, x: Array, table: Tree) -> Readout:
        change = Linear(network.latent_dim, kernel_init=ZEROS, name="decoder")(h)
        return Readout(x + change, table.T, bias)


class NearestRow(Head):
    """Decodes with no pass, by the logits `prior_weight · ln frequency - |x - row|² / 2`.

    That is Bayes' rule for a latent whose error has the variance `network.prior_weight`.
    """

    name = "nearest"
    decoder_controls = {"rarity": FACTOR}
    has_prior = True

    def unused_settings(self) -> tuple[str, ...]:
        return ()

    def readout(self, model: Trunk, x: Array, cond: Cond) -> Readout:
        weight = model.network.prior_weight - _doublings(cond, x)
        return nearest(x, model.table, weight * model.params["unembed_bias"])
