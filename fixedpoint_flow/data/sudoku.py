"""The public Sudoku benchmark: 50,000 puzzles at three levels, generated from fixed seeds.

Puzzle i draws from `random.Random(42 + i)`. A grid is filled by backtracking, and its cells are
then blanked in a random order wherever the solution stays unique. A harder level goes on blanking
where an easier one stopped, so the levels share their solutions and their split.
"""

import functools
import logging
import random
import re
from collections.abc import Iterator

import numpy as np

from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import UserError

CLUES = {"easy": 40, "medium": 35, "hard": 30}
PUZZLES = 50_000
PARTS = {
    "training": slice(0, 47_000),
    "validation": slice(47_000, 48_000),
    "test": slice(48_000, 50_000),
    "trial": slice(0, 500),
}
"""The places of each part in the shuffled order. The published protocol trains on the first two.
`trial` is the start of `training`, and takes a second to generate."""

_NAME = re.compile(rf"sudoku-({'|'.join(CLUES)})(?::(.*))?")
_SEED, _ALL_DIGITS, _AT_A_TIME = 42, 0b111111111, 4000
_CELLS = np.arange(81).reshape(9, 9)
_UNITS = np.concatenate([_CELLS, _CELLS.T, _CELLS.reshape(3, 3, 3, 3).swapaxes(1, 2).reshape(9, 9)])
"""The cells of each row, column and box, `[27, 9]`."""
_UNITS_OF = np.array([np.nonzero(np.equal(_UNITS, cell))[0] for cell in range(81)])
"""The row, column and box of each cell, `[81, 3]`."""
_log = logging.getLogger(__name__)


def _fill(rng: random.Random) -> list[int]:
    """Fills a grid in reading order, trying the digits in a fresh order at each visit to a cell."""
    grid, used, units = [0] * 81, [0] * 27, _UNITS_OF.tolist()

    def fill_from(cell: int) -> bool:
        if cell == 81:
            return True
        rng.shuffle(digits := list(range(1, 10)))
        row, column, box = units[cell]
        before = used[row], used[column], used[box]
        taken = before[0] | before[1] | before[2]
        for digit in digits:
            if not taken & (bit := 1 << digit):
                used[row], used[column], used[box] = (mask | bit for mask in before)
                grid[cell] = digit
                if fill_from(cell + 1):
                    return True
        used[row], used[column], used[box] = before
        return False

    fill_from(0)
    return grid


def _occurrences(masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Finds the digits that cells `[81, N]` hold in each unit at least once, and at least twice."""
    once, twice = np.zeros((2, 27, masks.shape[1]), masks.dtype)
    for cells in _UNITS.T:
        twice |= once & masks[cells]
        once |= masks[cells]
    return once, twice


def _at_each_cell(of_units: np.ndarray) -> np.ndarray:
    return np.asarray(np.bitwise_or.reduce(of_units[_UNITS_OF], axis=1))


def is_solvable(candidates: np.ndarray) -> np.ndarray:
    """Searches many grids at once for a solution, by elimination and then by trying both ways.

    Args:
      candidates: the digits that each cell may hold, `[81, N]`, with bit k set for the digit k + 1.

    Returns:
      Whether each grid has a solution, `[N]`.
    """
    owners, found = np.arange(candidates.shape[1]), np.zeros(candidates.shape[1], bool)
    while len(owners):
        is_decided = candidates & (candidates - 1) == 0
        placed, repeated = _occurrences(candidates * is_decided)
        narrowed = candidates & ~(_at_each_cell(placed) * ~is_decided)
        possible, in_several = _occurrences(narrowed)
        forced = narrowed & _at_each_cell(possible & ~in_several)
        narrowed = np.where(forced > 0, forced, narrowed)
        is_alive = narrowed.all(axis=0) & ~(repeated | (possible ^ _ALL_DIGITS)).any(axis=0)
        found[owners[is_alive & is_decided.all(axis=0)]] = True
        is_alive &= ~found[owners]
        # Where elimination is stuck, one copy takes a cell's lowest digit and the other the rest.
        stuck = np.flatnonzero(is_alive & (narrowed == candidates).all(axis=0))
        choices = np.where(is_decided[:, stuck], 10, np.bitwise_count(narrowed[:, stuck]))
        cells, copies = choices.argmin(axis=0), narrowed[:, stuck]
        rest = narrowed[cells, stuck] & (narrowed[cells, stuck] - 1)
        copies[cells, np.arange(len(stuck))] = rest
        narrowed[cells, stuck] ^= rest
        candidates = np.concatenate([narrowed.compress(is_alive, axis=1), copies], axis=1)
        owners = np.concatenate([owners[is_alive], owners[stuck]])
    return found


def generate(numbers: list[int]) -> np.ndarray:
    """Generates puzzles at every level.

    Args:
      numbers: the number of each puzzle, from 0 to 49,999.

    Returns:
      The digits `[4, N, 81]` of the solutions and of the easy, medium and hard puzzles, in which 0
      is a blank.
    """
    solutions, orders = np.empty((2, len(numbers), 81), np.uint8)
    for i, number in enumerate(numbers):
        solutions[i] = _fill(rng := random.Random(_SEED + number))
        rng.shuffle(order := list(range(81)))
        orders[i] = order
    bits, is_clue = np.uint16(1) << (solutions - 1), np.ones(solutions.shape, bool)
    levels = np.stack([solutions] * (1 + len(CLUES)))
    for cells in orders.T:
        clues = is_clue.sum(axis=1)
        busy = np.flatnonzero(clues > min(CLUES.values()))
        # The solution stays unique unless the cell can hold another digit.
        others = np.where(is_clue[busy], bits[busy], _ALL_DIGITS)
        others[np.arange(len(busy)), cells[busy]] ^= _ALL_DIGITS
        is_clue[busy, cells[busy]] = is_solvable(np.ascontiguousarray(others.T))
        for level, wanted in enumerate(CLUES.values(), 1):
            levels[level, clues > wanted] = (solutions * is_clue)[clues > wanted]
    return levels


@functools.cache
def _part(part: str) -> np.ndarray:
    """Returns `generate`'s result for one part, which the user's cache folder keeps."""
    file = files.cache_folder() / f"sudoku-{part}.npy"
    if not file.is_file():
        random.Random(_SEED).shuffle(numbers := list(range(PUZZLES)))
        numbers = numbers[PARTS[part]]
        _log.info("generating %s Sudoku puzzles, to keep in %s", f"{len(numbers):,}", file)
        batches = (numbers[i : i + _AT_A_TIME] for i in range(0, len(numbers), _AT_A_TIME))
        levels = np.concatenate([generate(batch) for batch in batches], axis=1)
        with files.staged(file) as draft, draft.open("wb") as stream:
            np.save(stream, levels)
    return np.asarray(np.load(file))


def level_of(name: str) -> str:
    """Finds the level that a value of `data.source` names.

    Args:
      name: any source.

    Returns:
      "easy", "medium" or "hard"; empty if the source is not one of these puzzles.
    """
    return named[1] if (named := _NAME.fullmatch(name)) else ""


def is_source(name: str) -> bool:
    """Tells whether a value of `data.source` names these puzzles.

    Args:
      name: a name such as `sudoku-hard`, which is the training part, or `sudoku-hard:test`.

    Returns:
      True for the name of a level, with or without a part.

    Raises:
      UserError: if the level has no such part.
    """
    if (named := _NAME.fullmatch(name)) and named[2] not in (None, *PARTS):
        raise UserError(f"{name} has an unknown part; choose from {', '.join(PARTS)}")
    return bool(named)


def pairs(name: str) -> Iterator[tuple[str, str]]:
    """Reads the puzzles of a source, and generates them on first use.

    Args:
      name: a name for which `is_source` is True.

    Yields:
      Each puzzle and its solution as 81 digits in reading order, with 0 for a blank.
    """
    named = _NAME.fullmatch(name)
    assert named
    characters = _part(named[2] or "training") + ord("0")
    level = 1 + list(CLUES).index(named[1])
    for puzzle, solution in zip(characters[level], characters[0], strict=True):
        yield puzzle.tobytes().decode(), solution.tobytes().decode()
