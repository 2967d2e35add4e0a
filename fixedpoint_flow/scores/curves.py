"""gPPL at the data's entropy, which papers in this field report."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from fixedpoint_flow.support.options import Json, Range

_FACTORS = (1.1, 1.25, 1.6, 2.5, 4.0, 8.0, 16.0)
_NARROWEST, _WIDEST, _HALVINGS = 0.015, 0.06, 4


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def bracket(
    entropy_at: Callable[[float], float], start: float, target: float, limits: Range
) -> list[float]:
    """Searches for two values of a sampler setting whose entropies lie on either side of a target.

    The search aims for entropies that are near enough for a straight line between them, and far
    enough apart to give that line a slope.

    Args:
      entropy_at: gives the samples' entropy at a value of the setting. It must rise with the value.
      start: the first value to try.
      target: the entropy to reach, usually that of the data.
      limits: the values that the setting allows.

    Returns:
      The two values; or, if none crosses the target, the one value whose entropy came nearest.
    """
    error = functools.cache(lambda value: entropy_at(value) - target)
    too_low = error(start) < 0
    ladder = (_rounded((start or 1) * factor ** (1 if too_low else -1)) for factor in _FACTORS)
    near, far, tried = start, None, [start]
    for value in (value for value in ladder if value in limits):
        tried.append(value)
        if (error(value) < 0) == too_low:
            near = value
        else:
            far = value
        if far and abs(error(far) - error(near)) >= _NARROWEST:
            break
    if far is None:
        return [min(tried, key=lambda value: abs(error(value)))]
    if abs(error(far) - error(start)) <= _WIDEST:  # The start is scored in any case.
        return [start, far]
    for _ in range(_HALVINGS):
        middle = _rounded(math.sqrt(near * far) or far / 2)
        if abs(error(far) - error(near)) <= _WIDEST:
            break
        near, far = (middle, far) if (error(middle) < 0) == too_low else (near, middle)
    return [near, far]


def at_entropy(points: Sequence[Json], target: float) -> Json:
    """Interpolates gPPL at a target entropy, linearly in log gPPL between the neighbouring points.

    Args:
      points: the scores of several sampler settings, each with its `entropy` and `gppl`.
      target: the entropy to reach, usually that of the data.

    Returns:
      `matched_gppl`, `matched_entropy` and `matched`. Where no two points bracket the target, the
      first two are those of the nearest point, and `matched` is False.
    """
    entropies, gppls = zip(*sorted((p["entropy"], p["gppl"]) for p in points), strict=True)
    return {
        "matched_gppl": math.exp(np.interp(target, entropies, np.log(gppls))),
        "matched_entropy": min(max(target, entropies[0]), entropies[-1]),
        "matched": entropies[0] <= target <= entropies[-1],
    }
