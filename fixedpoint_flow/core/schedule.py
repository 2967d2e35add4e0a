"""The noise, times and guidance that a teacher is trained with, and that its students inherit."""

import dataclasses
import math
from typing import Annotated, Self

from fixedpoint_flow.core import times
from fixedpoint_flow.core.types import Array, Quantile
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json, OneOf, Positive

_QUANTILES = {"logit_normal": times.logit_normal, "gumbel": times.gumbel}


@dataclasses.dataclass(frozen=True)
class Flow:
    """The section `flow` of a teacher.

    Attributes:
      noise_scale: the standard deviation of the noise at t = 0.
      times: the family of the distribution of times.
      time_loc: the location of that distribution. None leaves it to `for_latents`.
      time_scale: its scale.
      guidance_min: the lowest guidance weight in training.
      guidance_max: the highest.
      warp: tell the network each time's quantile level in place of the time. Then 0 and 1, where
        every sample starts and ends, lie next to times that training draws often.
    """

    noise_scale: Positive = 2.0
    times: Annotated[str, OneOf(tuple(_QUANTILES))] = "logit_normal"
    time_loc: float | None = -1.5
    time_scale: Positive = 0.8
    guidance_min: Positive = 0.5
    guidance_max: Positive = 5.0
    warp: bool = False

    def for_latents(self, vocab_size: int, latent_dim: int) -> Self:
        """Centres the times where tokens are decided, if `time_loc` is unset.

        A token holds at most `ln V` nats. A state of d dimensions, whose latents have a mean square
        of 1, carries at most `d ln(1 + SNR) / 2` of them, with `SNR = t² / σ²(1 - t)²`. The median
        time is the one at which that is half of `ln V`.

        Args:
          vocab_size: V, the number of tokens.
          latent_dim: d, the width of their latents.

        Returns:
          A schedule whose `time_loc` is set.

        >>> round(Flow(time_loc=None).for_latents(50257, 1280).time_loc, 1)  # The paper has -1.5.
        -1.7
        """
        if self.time_loc is not None:
            return self
        if self.times != "logit_normal":
            raise UserError(f"flow.time_loc must be set when flow.times is {self.times}")
        ratio = max(vocab_size, 2) ** (1 / latent_dim) - 1
        return dataclasses.replace(self, time_loc=round(math.log(self.noise_scale * ratio**0.5), 2))

    @property
    def time_shape(self) -> tuple[float, float]:
        """The location and the scale of the times."""
        assert self.time_loc is not None, "for_latents must set time_loc first"
        return self.time_loc, self.time_scale

    @property
    def quantile(self) -> Quantile:
        """The distribution of times, as its quantile function."""
        return _QUANTILES[self.times](*self.time_shape)

    @property
    def guidance(self) -> tuple[float, float]:
        """The range of guidance weights."""
        return self.guidance_min, self.guidance_max

    def loss_options(self) -> Json:
        """Returns the keywords `noise_scale`, `quantile` and `guidance` of every flow loss."""
        return {
            "noise_scale": self.noise_scale,
            "quantile": self.quantile,
            "guidance": self.guidance,
        }

    def warped(self, t: Array) -> Array:
        """Converts flow times to what the network is told.

        Args:
          t: times in [0, 1], of any shape.

        Returns:
          Their quantile levels if `warp` is set, and else the times themselves.
        """
        return times.logit_normal_level(t, *self.time_shape) if self.warp else t
