"""SOL (Kornhardt et al., arXiv:2610.06513), by the authors' package, on our judge's states."""

import math
from collections.abc import Sequence

import numpy as np
import sol_metric

from fixedpoint_flow.scores.base import Samples
from fixedpoint_flow.scores.distance import Chosen, Distance

PUBLISHED_SLICES, QUICK_SLICES = (1024, 1024), (256, 32)
"""Numbers of directions and of projections: the package's defaults, and a 128th of their work."""

MOST_SLICES, MOST_TEXTS = 8192, 5000


def quantiles(states: Sequence[np.ndarray], directions: int) -> np.ndarray:
    """Summarises each text by the quantiles of its hidden states along random directions.

    Args:
      states: for each of N texts, the hidden state of every token, `[tokens, width]`.
      directions: the number of directions, which are the same in every call.

    Returns:
      The quantiles, `[N, directions, 64]`.
    """
    metric = sol_metric.SOL(n_directions=directions, device="cpu", batch_size=32)
    offsets = np.cumsum([0, *map(len, states)])
    return np.array(metric.featurize(np.concatenate(states), offsets).values)


class Sol(Distance):
    """A doubly sliced Wasserstein distance, in which a text is the set of its tokens' states."""

    name, label = "sol", "SOL"

    def scored(self, samples: Samples) -> Chosen:
        return Chosen.first(samples, MOST_TEXTS)

    def between(self, own: Chosen, reference: Chosen, *, roughly: bool = False) -> float:
        judged = own.samples.judged
        slices = np.array([judged.quantiles.shape[1], own.samples.sol_projections])
        directions, projections = np.minimum(slices, QUICK_SLICES) if roughly else slices
        metric = sol_metric.SOL(
            n_directions=directions,
            n_projections=projections,
            scale=judged.features.shape[1],
            device="cpu",
        )
        first, second = (
            samples.judged.quantiles[places[places < MOST_TEXTS], :directions]
            for samples, places in (own, reference)
        )
        return metric.from_features(first, second)

    def within(self, reference: Chosen, count: int) -> float:
        """Compares the reference's halves, and scales the result to the true counts.

        Between n and m texts of one distribution, the squared distance goes as 1/n + 1/m.
        """
        places = reference.places[:MOST_TEXTS]
        first, second = (reference._replace(places=places[start::2]) for start in (0, 1))
        of_halves = 1 / len(first.places) + 1 / len(second.places)
        return self.between(first, second) * math.sqrt((1 / count + 1 / len(places)) / of_halves)
