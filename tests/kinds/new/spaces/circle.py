"""A new space, with a key of its own: tokens lie evenly on a circle."""

import dataclasses

import numpy as np

from fixedpoint_flow.spaces.base import Space
from fixedpoint_flow.support.options import Positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class Circle(Space):
    name = "circle"
    radius: Positive = 1.0

    def latent_dim(self):
        return 2

    def constants(self, corpus, vocabulary):
        angles = np.linspace(0, 2 * np.pi, len(vocabulary), endpoint=False, dtype=np.float32)
        return {"table": self.radius * np.stack([np.cos(angles), np.sin(angles)], axis=-1)}
