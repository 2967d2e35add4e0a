"""Models whose state is the tokens themselves."""

from typing import NoReturn

import jax.numpy as jnp

from fixedpoint_flow.core.flow import row_times
from fixedpoint_flow.core.types import Array, Cond, Time, Tree
from fixedpoint_flow.heads.base import Head, Uncontrolled
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.support.errors import UserError


class TokenModel(Model):
    """Serves any network `(ids, t) -> logits` with a field `vocab_size`.

    A batch holds `tokens` alone, and a sampler's state is ids `[B, L]`.
    """

    own_space = "none"
    has_latents = False

    @property
    def head(self) -> Head:
        return Uncontrolled()

    @property
    def vocab_size(self) -> int:
        """The number of the text's ids, without any extra id of the method, such as a mask."""
        return int(self.network.vocab_size)

    @property
    def latent_dim(self) -> int:
        raise UserError(f"a {self.family.name} model works on tokens, and has no latents")

    def logits(self, ids: Array, t: Time) -> Array:
        """Applies the network once.

        Args:
          ids: the state, `[B, L]`.
          t: its time, a number or `[B]`.

        Returns:
          The logits, `[B, L, V]`.
        """
        logits = self.network.apply({"params": self.params}, ids, row_times(t, ids))
        return jnp.asarray(logits, jnp.float32)

    def trunk(self, *_: Tree, **__: Tree) -> NoReturn:
        raise UserError(f"a {self.family.name} model works on tokens: call its logits(ids, t)")

    def likeliest(self, x: Array, cond: Cond = None) -> Array:
        return x

    def with_phase(self) -> None:
        return None

    def batch(self, ids: Array) -> dict[str, Array]:
        return {"tokens": ids}

    def fresh_params(self, key: Array, length: int = 1) -> Tree:
        return self.network.init(key, jnp.zeros((1, length), jnp.int32), jnp.zeros(1))["params"]
