"""A new head, with a layer and a control of its own: no estimate is larger than `bound`."""

import flax.linen as nn
import jax.numpy as jnp

from fixedpoint_flow.core.pinning import pinned
from fixedpoint_flow.heads.base import FACTOR, Head, read_cond


class Bounded(Head):
    name = "bounded"
    controls = {"bound": FACTOR}

    def layers(self, network, h, bias, x, table):
        return nn.Dense(network.latent_dim, name="bounded")(h)

    def estimate(self, model, x, z, s, t, cond):
        own = pinned(lambda x, z, cond: model.trunk(x, z, s, t, cond)[1], x, z, cond)
        return read_cond(cond, "bound", 1.0, x)[:, None, None] * jnp.tanh(own)
