"""What every latent space provides. The setting `latents.kind` names the space of a teacher."""

import dataclasses
from typing import ClassVar, Self

import numpy as np
from flax import struct
from jax.typing import DTypeLike

from fixedpoint_flow.core.types import Array
from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.support import kinds, options
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.corpus import Corpus

PAPER_ENCODER, PAPER_MEAN, PAPER_STD = "openai-community/gpt2-large", -0.00913376, 0.92501096
"""The model whose states are the paper's latents, with their mean and standard deviation."""

Constants = dict[str, np.ndarray]
"""The arrays that a run stores beside its parameters. `table`, `[V, d]`, goes to the model."""


class Encoder(struct.PyTreeNode):
    """A frozen network that makes latents, as a tree that a compiled function can take."""

    @property
    def reads_ahead(self) -> bool:
        """Whether a token's latent depends on later tokens, so that `known` changes it."""
        return False

    def __call__(self, ids: Array, known: Array | None = None) -> Array:
        """Encodes rows.

        Args:
          ids: the model's ids, `[B, L]`.
          known: a boolean mask `[B, L]` of a prompt's positions. In an encoder that `reads_ahead`,
            those read only each other, and the other positions read the whole row.

        Returns:
          The latents, `[B, L, d]`.
        """
        raise NotImplementedError

    def flops(self, length: int) -> float:
        """Counts the work of encoding one row.

        Args:
          length: the number of tokens in the row.

        Returns:
          The FLOPs of its matrix products.
        """
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Space(kinds.Named):
    """Where a model's latents come from. A subclass's fields are its keys under `latents`.

    A space makes its constants once, for a new teacher. Students inherit them.

    Attributes:
      is_chosen: whether settings can name it. The others come with a network or an imported file.
      is_known: False for a file that does not say which latents it was trained on.
      reads_context: whether a token's latent depends on other tokens. Such a space has an
        `Encoder` in place of a table.
      stored: the fields that a finished run still needs, and that its manifest keeps.
    """

    is_chosen: ClassVar[bool] = True
    is_known: ClassVar[bool] = True
    reads_context: ClassVar[bool] = False
    stored: ClassVar[tuple[str, ...]] = ()

    def describe(self) -> Json:
        """Returns the `latents` of a manifest, from which `resolve` makes the space again."""
        return {"kind": self.name, **{name: getattr(self, name) for name in self.stored}}

    def latent_dim(self) -> int:
        """Returns d, the width of a new teacher's latents."""
        raise NotImplementedError

    def with_dim(self, dim: int) -> Self:
        """Fits the space to a network that is already trained.

        Args:
          dim: the width of that network's latents.

        Returns:
          The space at that width, if its width is a setting.
        """
        return self

    def most_tokens(self) -> int:
        """Returns the length of the longest row that the space can encode."""
        return options.MOST

    def hides_gaps(self) -> bool:
        """Returns whether the latents of a prompt can say nothing of a gap in it."""
        return not self.reads_context

    def check(self, key: str, tokenizer: Tokenizer, length: int) -> None:
        """Refuses settings that cannot work, before any text is read.

        Args:
          key: the dotted key of the section, for error messages.
          tokenizer: the tokenizer of the training data.
          length: the length of a row.
        """

    def constants(self, corpus: Corpus, vocabulary: np.ndarray) -> Constants:
        """Makes the constants of a new teacher.

        Args:
          corpus: its training data.
          vocabulary: the tokenizer's token for each of the model's ids, `[V]`.

        Returns:
          The arrays to store with the run.
        """
        return {}

    def grown(self, constants: Constants, vocabulary: np.ndarray) -> Constants:
        """Extends a run's constants to further tokens.

        Args:
          constants: the run's constants.
          vocabulary: the run's tokens, and then the new ones.

        Returns:
          The constants that change. Those of the old tokens keep their values.
        """
        return {}

    def content(self) -> str | None:
        """Returns a hash of any pretrained parameters that a run needs and does not store."""
        return None

    def load_encoder(self, constants: Constants, dtype: DTypeLike) -> Encoder | None:
        """Loads the frozen encoder.

        Args:
          constants: the run's constants, with its `vocabulary`.
          dtype: the precision to compute in.

        Returns:
          The encoder, or None where the model's own `embed` gives the latents.
        """
        return None

    def abstract_encoder(self, vocab_size: int, dtype: DTypeLike) -> Encoder | None:
        """Returns `load_encoder` with shapes in place of parameters, for planning and tracing.

        Args:
          vocab_size: V, the number of the model's ids.
          dtype: the precision to compute in.

        Returns:
          The encoder or None, without downloading any parameters.
        """
        return None


def resolve(latents: Json, key: str = "latents") -> Space:
    """Returns the space of a stage or of a run.

    Args:
      latents: the section of that name, in the settings or in a manifest.
      key: the section's dotted key, for error messages.

    Returns:
      The space that `latents["kind"]` names, with its settings checked.
    """
    return options.record(kinds.find(Space, latents.get("kind"), f"{key}.kind"), latents, f"{key}.")


def keys() -> set[str]:
    """Returns the keys under `latents` that any space reads."""
    return {"kind", *(name for space in kinds.of(Space).values() for name in options.of(space))}
