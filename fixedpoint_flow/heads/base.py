"""What every output head provides. The setting `network.decoder` names the head of an ELF."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar, Protocol

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.core import pinning
from fixedpoint_flow.core.flow import row_times
from fixedpoint_flow.core.readout import Readout
from fixedpoint_flow.core.schedule import Flow
from fixedpoint_flow.core.types import Array, Cond, Time, Tree
from fixedpoint_flow.objectives.flow_map import flow_map_loss
from fixedpoint_flow.objectives.matching import critic_loss
from fixedpoint_flow.objectives.rows import Batch, Loss
from fixedpoint_flow.objectives.self_conditioned import self_conditioned_loss
from fixedpoint_flow.support import kinds
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import NonNegative, Option, Range

FACTOR = Option(Annotated[float, Range(0, 100, open_low=True)], 1.0)
"""The type and default of a multiplicative control, such as the guidance or the temperature."""

PROMPT_GUIDANCE = {pinning.PROMPT_GUIDANCE: Option(NonNegative, 1.0)}
"""The control that any teacher also takes, if it was trained with some of its prompts dropped."""

EMBEDDING_STD = 0.1
"""The standard deviation of the initial `embedding`, in a head that predicts tokens."""

Drafter = Callable[[Array, Array, Array, Cond], tuple[Array, Array | None]]
"""`drafter(x, t, z, cond)` returns a text's latents `[B, L, d]`, and any ids that it chose."""


class Trunk(Protocol):
    """The part of `Model` that a head uses. That class documents each member."""

    @property
    def params(self) -> Tree: ...
    @property
    def table(self) -> Tree: ...
    @property
    def embedding(self) -> Array: ...
    @property
    def network(self) -> nn.Module: ...
    @property
    def flow(self) -> Flow: ...
    @property
    def head(self) -> "Head": ...
    @property
    def dtype(self) -> np.dtype: ...
    def trunk(
        self, x: Array, z: Array | None, s: Time, t: Time, cond: Cond, *, decoding: bool = False
    ) -> tuple[Array, Tree]: ...
    def conditioned(self, cond: Cond) -> Cond: ...
    def denoise(self, x: Array, t: Time, z: Array, cond: Cond = None) -> Array: ...
    def two_time(self, x: Array, s: Time, t: Time, cond: Cond = None) -> Array: ...
    def embed(self, ids: Array) -> Array: ...


def read_cond(cond: Cond, name: str, default: float, x: Array) -> Array:
    """Reads one scalar of the conditioning for each row.

    Args:
      cond: the conditioning.
      name: the entry to read.
      default: its value where `cond` lacks it.
      x: any array with the batch as its first axis.

    Returns:
      The values, `[B]`.
    """
    return row_times((cond or {}).get(name, default), x)


def nearest(x: Array, table: Array, bias: Array | float = 0.0) -> Readout:
    """Scores each row of a table by its distance from a latent.

    Args:
      x: latents, `[B, L, d]`.
      table: a latent for each token, `[V, d]`.
      bias: a term to add to the logits, `[V]` or a number.

    Returns:
      The logits `bias - |x - row|² / 2`, up to a constant for each position.
    """
    return Readout(x, table.T, bias - jnp.sum(table**2, axis=-1) / 2)


@dataclasses.dataclass(frozen=True)
class Head(kinds.Named):
    """Turns a trunk's output into an estimate and into tokens, and has the losses that fit it.

    This base class serves any network that regresses the clean latents. It learns by squared
    error, and decodes to the nearest row of the table. A head has no state: the layers that it
    adds to an ELF are among the model's parameters.

    Samplers steer a head through *controls*, which are entries of `cond`.

    Attributes:
      controls: the controls that the estimate reads. Studies vary the first.
      decoder_controls: the controls that only `readout` reads.
      teacher_controls: the controls that only a teacher's samples take. They cost extra work, so
        `cond` holds them only where they differ from their defaults.
      decoder_passes: the network passes that decoding takes. A head with 1 has a decoder to train.
      has_prior: whether the parameter `unembed_bias` starts as the tokens' log frequencies.
      needs_table: whether the head needs a table of latents.
      predicts_tokens: whether every pass computes logits over the vocabulary.
      is_official: whether the authors' code can compute it.
    """

    controls: ClassVar[Mapping[str, Option]] = {"guidance": FACTOR}
    decoder_controls: ClassVar[Mapping[str, Option]] = {}
    teacher_controls: ClassVar[Mapping[str, Option]] = {}
    decoder_passes: ClassVar[int] = 0
    has_prior: ClassVar[bool] = False
    needs_table: ClassVar[bool] = True
    predicts_tokens: ClassVar[bool] = False
    is_official: ClassVar[bool] = False

    @property
    def sampling_controls(self) -> dict[str, Option]:
        """The controls that a sampler always finds in `cond`."""
        return {**self.controls, **self.decoder_controls}

    @property
    def diversity(self) -> str:
        """The control that raises the entropy of the samples as it grows; empty if none does."""
        return next((n for n in ("rarity", "temperature") if n in self.sampling_controls), "")

    def layers(self, network: nn.Module, h: Array, bias: Array, x: Array, table: Tree) -> Tree:
        """Defines and applies the head's own layers. An ELF calls this at the end of its pass.

        Args:
          network: the ELF, whose `param` makes a parameter.
          h: its last hidden state, `[B, L, width]`.
          bias: its parameter `unembed_bias`, `[V]`.
          x: the state that it was given, `[B, L, d]`.
          table: the table of latents `[V, d]`, or None.

        Returns:
          Any tree of arrays. The head gets it back as the second result of `Model.trunk`.
        """
        return None

    def flops(self, network: nn.Module) -> float:
        """Counts the work that the head adds to every pass.

        Args:
          network: the ELF.

        Returns:
          The FLOPs of its matrix products for one position.
        """
        return 0.0

    def unused_settings(self) -> tuple[str, ...]:
        """Returns the keys of an ELF teacher that have no effect with this head."""
        return ("network.prior_weight",)

    def estimate(
        self, model: Trunk, x: Array, z: Array | None, s: Time, t: Time, cond: Cond
    ) -> Array:
        """Estimates the clean latents, in one pass.

        Args:
          model: the model that has this head.
          x: the state at time s, `[B, L, d]`.
          z: the earlier estimate `[B, L, d]`. None stands for zero.
          s: the time of x, a number or `[B]`.
          t: the end of a jump; equal to s for a denoiser.
          cond: the controls, and any prompt.

        Returns:
          The estimate, `[B, L, d]`.
        """
        return pinning.pinned(lambda x, z, cond: model.trunk(x, z, s, t, cond)[0], x, z, cond)

    def classify(self, model: Trunk, x: Array, t: Time, z: Array, cond: Cond) -> Readout:
        """Predicts the clean tokens, in one pass. Only a head with `predicts_tokens` can.

        Args:
          model: the model that has this head.
          x: the state, `[B, L, d]`.
          t: its time, a number or `[B]`.
          z: the earlier estimate, `[B, L, d]`.
          cond: the controls, and any prompt.

        Returns:
          The logits `[B, L, V]`, in factored form.
        """
        raise UserError("this loss or sampler reads token logits, so set network.decoder=posterior")

    def readout(self, model: Trunk, x: Array, cond: Cond) -> Readout:
        """Decodes finished latents.

        Args:
          model: the model that has this head.
          x: latents at t = 1, `[B, L, d]`.
          cond: the controls.

        Returns:
          The logits `[B, L, V]`, in factored form.
        """
        return nearest(x, model.table)

    def drafter(self, model: Trunk, key: Array | None = None) -> Drafter:
        """Returns the function by which a flow map writes a whole text in one pass.

        Args:
          model: the model that has this head.
          key: is given where the drafts will be differentiated, so that a head can sample a
            cheaper gradient.

        Returns:
          A `Drafter`. This head's is the jump to t = 1, which ignores the last draft z.
        """
        return lambda x, t, z, cond: (model.two_time(x, t, 1.0, cond), None)

    def teacher_loss(self, key: Array, model: Trunk, batch: Batch, **options: Tree) -> Loss:
        """Computes the loss of a self-conditioned teacher.

        Args:
          key: a JAX random key.
          model: the teacher in training.
          batch: one group of rows.
          **options: the keywords of `self_conditioned_loss`.

        Returns:
          The loss and its metrics.
        """
        return self_conditioned_loss(key, model.denoise, batch, **options)

    def flow_map_loss(
        self, key: Array, student: Trunk, teacher: Trunk, batch: Batch, **options: Tree
    ) -> Loss:
        """Computes the loss that distils a flow map.

        Args:
          key: a JAX random key.
          student: the flow map in training, which has this head.
          teacher: its frozen teacher.
          batch: one group of rows.
          **options: the keywords of `flow_map_loss`.

        Returns:
          The loss and its metrics.
        """
        return flow_map_loss(key, student.two_time, teacher.denoise, batch, **options)

    def critic_loss(
        self, key: Array, critic: Trunk, drafts: Batch, cond: Cond, **options: Tree
    ) -> Loss:
        """Computes the loss of a critic that denoises a student's drafts.

        Args:
          key: a JAX random key.
          critic: the critic in training.
          drafts: the drafts' latents `x1` `[B, L, d]` and ids `tokens` `[B, L]`.
          cond: the guidance and any prompt that they were written with.
          **options: `noise_scale` and `quantile`.

        Returns:
          The loss and its metrics.
        """
        return critic_loss(key, critic.denoise, drafts, cond=cond, **options)


class Tempered(Head):
    """The head of a network that computes its own logits, and reads a temperature."""

    controls = {"temperature": FACTOR}


class Uncontrolled(Head):
    """The head of a network that reads no control."""

    controls = {}


def resolve(decoder: str, key: str = "network.decoder") -> Head:
    """Returns the head of an ELF.

    Args:
      decoder: the value of `network.decoder`.
      key: that setting's dotted key, for the error message.

    Returns:
      The head of that name.
    """
    return kinds.find(Head, decoder, key)()


def costly_controls() -> dict[str, Option]:
    """Returns the controls that `cond` holds only where they differ from their defaults."""
    of_heads = (head.teacher_controls.items() for head in kinds.of(Head).values())
    return PROMPT_GUIDANCE | {name: option for items in of_heads for name, option in items}


def all_controls() -> dict[str, Option]:
    """Returns every control that some model takes, by its name."""
    of_heads = (head().sampling_controls.items() for head in kinds.of(Head).values())
    return {name: option for items in of_heads for name, option in items} | costly_controls()
