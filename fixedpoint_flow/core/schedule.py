"""The noise, times and guidance that a teacher is trained with, and that its students inherit."""

import dataclasses
from typing import Annotated

from fixedpoint_flow.core import times
from fixedpoint_flow.core.types import Array, Quantile
from fixedpoint_flow.support.options import Json, OneOf, Positive

_QUANTILES = {"logit_normal": times.logit_normal, "gumbel": times.gumbel}


@dataclasses.dataclass(frozen=True)
class Flow:
    """The section `flow` of a teacher.

    Attributes:
      noise_scale: the standard deviation of the noise at t = 0.
      times: the family of the distribution of times.
      time_loc: the location of that distribution.
      time_scale: its scale.
      guidance_min: the lowest guidance weight in training.
      guidance_max: the highest.
      warp: tell the network each time's quantile level in place of the time. Then 0 and 1, where
        every sample starts and ends, lie next to times that training draws often.
    """

    noise_scale: Positive = 2.0
    times: Annotated[str, OneOf(tuple(_QUANTILES))] = "logit_normal"
    time_loc: float = -1.5
    time_scale: Positive = 0.8
    guidance_min: Positive = 0.5
    guidance_max: Positive = 5.0
    warp: bool = False

    @property
    def quantile(self) -> Quantile:
        """The distribution of times, as its quantile function."""
        return _QUANTILES[self.times](self.time_loc, self.time_scale)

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
        return times.logit_normal_level(t, self.time_loc, self.time_scale) if self.warp else t
