"""A model's curve of gPPL against entropy, and its value at the data's entropy."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from fixedpoint_flow.scores.base import Score
from fixedpoint_flow.scores.scoring import EACH, Scores
from fixedpoint_flow.support import kinds
from fixedpoint_flow.support.options import Range

INFLUENCE = "influence"
"""The key of each sample's part of the error in log `matched_gppl`, times the sample count."""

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


def _influence(point: Scores, slope: float) -> np.ndarray:
    nll, tokens, entropy, filled = np.transpose(point[EACH])
    of_gppl = (nll - math.log(point["gppl"]) * tokens) / tokens.mean()
    return np.asarray(of_gppl - slope * filled * (entropy - point["entropy"]) / filled.mean())


def at_data_entropy(ends: Sequence[Scores], target: float) -> Scores:
    """Interpolates the scores at a target entropy between the two ends of a `bracket`.

    The log of gPPL is taken to be linear in entropy. The ends share their random draws, so each
    sample's errors in gPPL and in entropy, which partly cancel, enter the interval together.

    Args:
      ends: the scores at the values that `bracket` returned, each with its per-sample records.
      target: the entropy to reach, usually that of the data.

    Returns:
      `matched_gppl` with its 95% `matched_interval`, `matched_entropy`, the interpolated diversity
      and copying scores, and `influence`. If there is one end, or both have the same entropy, the
      scores are those of the first, `matched` is False and the interval is None.
    """
    first, last = ends[0], ends[-1]
    rise = last["entropy"] - first["entropy"]
    share = (target - first["entropy"]) / rise if rise else 0.0
    growth = math.log(last["gppl"] / first["gppl"])
    slope, gppl = growth / rise if rise else 0.0, first["gppl"] * math.exp(share * growth)
    influence = (1 - share) * _influence(first, slope) + share * _influence(last, slope)
    margin = math.exp(1.96 * influence.std() / math.sqrt(len(influence)))
    carried = [name for name in kinds.of(Score) if name in first and name in last]
    return {
        "matched_gppl": gppl,
        "matched_entropy": target if rise else first["entropy"],
        "matched": bool(rise),
        "matched_interval": [gppl / margin, gppl * margin] if rise else None,
        **{f"matched_{k}": first[k] + share * (last[k] - first[k]) for k in carried},
        INFLUENCE: influence.tolist(),
    }
