"""Comparing speeds on a noisy host: the sides take many short turns, and each round gives a ratio.

A slow spell of the host lasts longer than a round, so it slows all sides and leaves their ratio.
"""

import functools
import math
import os
import statistics
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from scipy import stats
from worker import Worker

from fixedpoint_flow.support.options import Json

_LONG_SECONDS = 10

Turn = Callable[[], Json]


def pin(cores: int | None) -> None:
    """Confines this process and its workers to its first `cores` cores; None leaves it all."""
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])


def side(worker: Worker, prepared: Json, seconds: float) -> Turn:
    """Returns the function that gives a prepared case one turn of `seconds`."""
    return functools.partial(worker.turn, prepared.pop("number"), seconds)


def take_turns(sides: Mapping[str, Turn], rounds: int) -> dict[str, list[Json]]:
    """Gives every side one turn in each round, in an order that is reversed from round to round.

    A first round warms the sides up. It counts only where a call is so long that this is no matter.

    Args:
      sides: the function that takes a turn, for each side's name.
      rounds: the number of rounds that count.

    Returns:
      The figures of each side's turns.
    """
    first = {name: turn() for name, turn in sides.items()}
    counts = max(figures["seconds"] for figures in first.values()) > _LONG_SECONDS
    turns = {name: [figures] * counts for name, figures in first.items()}
    for number in range(rounds - counts):
        for name in list(sides)[:: 1 if number % 2 else -1]:
            turns[name].append(sides[name]())
    return turns


def median_seconds(turns: Sequence[Json]) -> float:
    """Returns the median time of a side's turns."""
    return float(statistics.median(turn["seconds"] for turn in turns))


def speedup(ours: Sequence[Json], theirs: Sequence[Json]) -> Json:
    """Compares two sides round by round.

    Args:
      ours: the turns of one side.
      theirs: the turns of the other side, in the same rounds.

    Returns:
      The median of their time over ours as `speedup`, and its distribution-free 95% interval as
      `speedup_low` and `speedup_high`. Fewer than six rounds give the least and the most ratio.
    """
    ratios = np.array([b["seconds"] / a["seconds"] for a, b in zip(ours, theirs, strict=True)])
    low, high = stats.quantile_test(ratios).confidence_interval(0.95)
    if math.isnan(low):
        low, high = ratios.min(), ratios.max()
    found = {"speedup": np.median(ratios), "speedup_low": low, "speedup_high": high}
    return {name: float(value) for name, value in found.items()}
