"""One search over the settings of a sampler, which every model and n-gram control gets alike."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from fixedpoint_flow.heads.base import PROMPT_GUIDANCE
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.sampler_settings import sampler_of, sampler_options, sampler_settings
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json, Option, Range

TRIALS = 12
"""The usual number of settings that a search scores, the model's own among them."""

Values = dict[str, float]


class Move(NamedTuple):
    """How a search changes one setting: by a factor, or by adding an amount."""

    factor: float = 1.0
    amount: float = 0.0
    limits: Range = Range(0)

    def of(self, value: float, size: float) -> float:
        """Moves a value.

        Args:
          value: the setting's value.
          size: the number of moves, which is negative to lower the value.

        Returns:
          The new value, to three digits.
        """
        return float(f"{value * self.factor**size + self.amount * size:.3g}")


_USUAL_MOVE, _ROW_OF_A_PENALTY = Move(factor=1.2), 32
_MOVES = {
    "temperature": _USUAL_MOVE,
    "frequency_penalty": Move(amount=0.3),
    "noise_factor": Move(factor=1.1),
    "renoise": Move(amount=0.5),
    "rarity": Move(factor=2.0),
    "guidance": Move(factor=1.6),
    "churn": Move(amount=0.5),
}
_CHANGE_THE_PASSES = ("tol", *PROMPT_GUIDANCE)


def moves_for(
    known: Mapping[str, Option], values: Json, fixed: Collection[str], first: str = ""
) -> dict[str, Move]:
    """Lists the settings that a search may change: every float that leaves the passes as they are.

    Args:
      known: the options of a sampler.
      values: their values, with the `length` of a row.
      fixed: the options that the user has chosen.
      first: an option to try before the others.

    Returns:
      The move of each setting, in the order in which they are tried.
    """
    moves = {}
    for name in dict.fromkeys([first, *_MOVES, *known]):
        if (
            name in known
            and name not in (*fixed, *_CHANGE_THE_PASSES)
            and isinstance(values.get(name), float)
        ):
            move = _MOVES.get(name, _USUAL_MOVE if values[name] else Move(amount=0.5))
            if name == "frequency_penalty":  # A token's count grows with the row.
                move = Move(amount=move.amount * _ROW_OF_A_PENALTY / values["length"])
            moves[name] = move._replace(limits=known[name].limits or Range())
    return moves


def search(
    cost: Callable[[Values], float], start: Json, moves: Mapping[str, Move], trials: int
) -> Values:
    """Lowers a cost by moving one setting at a time.

    Each setting in turn is moved down, or else up, for as long as that helps. After a round in
    which nothing helped, the moves are halved.

    Args:
      cost: scores some changes to `start`.
      start: the first value of each setting.
      moves: how each setting is moved.
      trials: the most calls of `cost`.

    Returns:
      The changes to `start` with the lowest cost found.
    """
    if trials < 2:
        return {}
    best, size = {name: start[name] for name in moves}, 1.0
    tried: dict[tuple[float, ...], float] = {}

    def changes(values: Values) -> Values:
        return {name: value for name, value in values.items() if value != start[name]}

    def cost_of(values: Values) -> float:
        key = tuple(values.values())
        is_allowed = all(values[name] in moves[name].limits for name in changes(values))
        if is_allowed and key not in tried and len(tried) < trials:
            tried[key] = cost(changes(values))
        return tried.get(key, math.inf)

    while moves and len(tried) < trials and size > 2**-8:
        before = best
        for name, move in moves.items():
            for direction in (-size, size):
                while cost_of(best) > cost_of(
                    moved := best | {name: move.of(best[name], direction)}
                ):
                    best = moved
        size /= 2 if best == before else 1
    return changes(best)


def for_run(run: Run, cost: Callable[[Values], float], trials: int, fixed: Json) -> Values:
    """Searches over the settings of a run's sampler.

    Args:
      run: the run.
      cost: scores some changes to the settings. A change for which it raises a `UserError` loses.
      trials: the most calls of `cost`.
      fixed: the options that the user has chosen.

    Returns:
      The changes with the lowest cost; empty if the run's own settings have it.
    """

    def cost_if_it_works(changes: Values) -> float:
        try:
            return cost(changes)
        except UserError:
            if not changes:
                raise
            return math.inf

    start = sampler_settings(run, **fixed)
    moves = moves_for(sampler_options(run), start, fixed, sampler_of(run).diversity)
    return search(cost_if_it_works, start, moves, trials)
