"""The small trained parts around a frozen masked language model."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike

from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.networks import pretrained
from fixedpoint_flow.networks.bert import MaskedLM
from fixedpoint_flow.networks.layers import ZEROS, Linear, ScalarEmbedder
from fixedpoint_flow.support.options import Whole

DISTILROBERTA = "distilbert/distilroberta-base"
_INLET_WIDTH, _TIME_SCALE, _SHIFT_SCALE = 128, 10.0, 0.05

Encode = Callable[[Array, Tree], Array]
"""`encode(words, updates)` runs the base model on embeddings `[B, L, width]`, with updates to its
matrices, and returns the features `[B, L, width]` that its output embeddings read."""


class Leading(NamedTuple):
    """The token that leads at each position of an input.

    Attributes:
      offset: its embedding minus that of the mask token, `[B, L, width]`.
      share: about how likely it is, `[B, L, 1]`.
    """

    offset: Array
    share: Array


class Adapter(nn.Module):
    """Trained updates to the matrices of a masked language model. They start at zero.

    Attributes:
      vocab_size: the number of the text's token ids.
      base: the masked model's name on the Hub, or its folder.
      rank: the rank of the update to each matrix of its blocks. 0 trains those matrices in full.
      remat: whether the backward pass recomputes each block, to save memory.
      dtype: the precision of the computation.
    """

    vocab_size: int = 50265
    base: str = DISTILROBERTA
    rank: Whole = 8
    remat: bool = False
    dtype: DTypeLike = jnp.float32

    @property
    def architecture(self) -> MaskedLM:
        """The base model's network."""
        return pretrained.masked_architecture(self.base).clone(
            dtype=self.dtype, remat=self.remat, parent=None
        )

    @property
    def width(self) -> int:
        """The width of the base model's hidden states."""
        return self.architecture.width

    def _updates(self) -> Tree:
        """Returns the factors of each matrix's update, stacked over the blocks."""
        base, updates = self.architecture, {}
        for name, (inputs, outputs) in base.matrices().items():
            if self.rank:
                init = nn.initializers.normal(inputs**-0.5)
                down = self.param(f"{name}.down", init, (base.depth, inputs, self.rank))
                up = self.param(f"{name}.up", ZEROS, (base.depth, self.rank, outputs))
                updates[name] = [down, up]
            else:
                updates[name] = [self.param(f"{name}.delta", ZEROS, (base.depth, inputs, outputs))]
        return updates

    @nn.compact
    def __call__(self, encode: Encode, words: Array) -> tuple[Array, Array]:
        """Applies the updated model, as masked diffusion does.

        Args:
          encode: runs the base model.
          words: the embeddings of the tokens and masks, `[B, L, width]`.

        Returns:
          The features `[B, L, width]`, and a change to each id's output bias, `[V + 1]`.
        """
        return encode(words, self._updates()), self.param("bias", ZEROS, (self.vocab_size + 1,))


class FlowAdapter(Adapter):
    """An adapter that lets a masked model read the noisy state of a flow.

    Each position starts from the mask's embedding, and moves towards that of its likeliest token
    by the square of that token's probability. A small network corrects this share, adds a like
    term for the earlier estimate, and adds a shift. It starts at zero.

    Attributes:
      latent_dim: d, the width of the latents.
      shortlist: the softmax is trained on this many sampled tokens and on those of its rows. 0 is
        the whole vocabulary, which sampling always reads.
    """

    latent_dim: int = 32
    shortlist: Whole = 1024

    reads_evidence: ClassVar[bool] = True

    @nn.compact
    def __call__(  # type: ignore[override]
        self,
        encode: Encode,
        mask: Array,
        latents: tuple[Array, Array],
        leading: tuple[Leading, Leading],
        times: tuple[Array, Array, Array],
    ) -> tuple[Array, Array]:
        """Applies the network once.

        Args:
          encode: runs the base model.
          mask: the embedding of the mask token, `[width]`.
          latents: the mean latent that the state suggests, and the earlier estimate, `[B, L, d]`.
          leading: the leading tokens of those two.
          times: the state's time s, the end t of the jump, and ELF*'s phase, each `[B]`.

        Returns:
          The two results of a trunk under the posterior head: the features for the table
          `[B, L, d]`, and the head's own, `[B, L, 2 + width + 1]`.
        """
        (of_x, of_z), (s, t, phase) = leading, times
        inputs = jnp.concatenate([*latents, of_x.share, of_z.share], axis=-1)
        level = ScalarEmbedder(_INLET_WIDTH, 0.1, name="time")(_TIME_SCALE * s)
        level += ScalarEmbedder(_INLET_WIDTH, 0.1, True, name="span")(_TIME_SCALE * (t - s))
        level += ScalarEmbedder(_INLET_WIDTH, 0.1, True, name="phase")(phase)
        hidden = nn.silu(Linear(_INLET_WIDTH, name="inlet")(inputs) + level[:, None])
        changes = Linear(2 + self.width, kernel_init=ZEROS, name="changes")(hidden)
        for_x, for_z, shift = jnp.split(changes, [1, 2], axis=-1)
        words = mask + (of_x.share**2 + for_x) * of_x.offset + for_z * of_z.share * of_z.offset
        features = encode(words + _SHIFT_SCALE * shift, self._updates())
        own = Linear(self.latent_dim + 2, kernel_init=ZEROS, name="decoder")(0.1 * features)
        for_table, for_jumps = jnp.split(own, [self.latent_dim], axis=-1)
        for name in ("unembed_bias", "bias"):
            self.param(name, ZEROS, (self.vocab_size,))
        return for_table, jnp.concatenate([for_jumps, features, jnp.ones_like(for_x)], axis=-1)
