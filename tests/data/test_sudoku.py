"""The Sudoku benchmark is the published one."""

import hashlib
import random

import numpy as np
import pytest

from fixedpoint_flow.data import sources, sudoku
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.support.errors import UserError

DIGESTS = {
    "easy": ("d07d79bd5d80190f", "b2f6bfd6a76d7a30"),
    "medium": ("6f8258b6a08c1d97", "1c02050d21284258"),
    "hard": ("90858917ebdc1a64", "e4a391824ffe898e"),
}
"""The SHA-256 of the protocol's training and test sets, as lines of PUZZLE,SOLUTION."""


def digest(*names):
    lines = (f"{puzzle},{solution}\n" for name in names for puzzle, solution in sudoku.pairs(name))
    return hashlib.sha256("".join(lines).encode()).hexdigest()[:16]


@pytest.mark.parametrize("level", DIGESTS)
def test_the_test_set_is_the_published_one(level):
    assert digest(f"sudoku-{level}:test") == DIGESTS[level][1]


@pytest.mark.slow
def test_training_and_validation_puzzles_are_the_published_training_set():
    for level, (expected, _) in DIGESTS.items():
        assert digest(f"sudoku-{level}", f"sudoku-{level}:validation") == expected


def test_a_puzzle_depends_on_its_number_alone_and_harder_levels_blank_more():
    numbers = random.Random(0).sample(range(sudoku.PUZZLES), 5)
    levels = sudoku.generate(numbers)
    np.testing.assert_array_equal(levels[:, 3:], sudoku.generate(numbers[3:]))
    assert (levels > 0).sum(axis=-1).tolist() == [[clues] * 5 for clues in (81, 40, 35, 30)]
    assert ((levels[1:] == levels[:-1]) | (levels[1:] == 0)).all()


def test_the_search_completes_three_empty_rows_and_not_one_with_a_repeated_digit():
    grids = np.full((81, 2), 0b111111111, np.uint16)
    solution = sudoku.generate([0])[0, 0]
    grids[27:] = (np.uint16(1) << (solution[27:] - 1))[:, None]
    grids[[0, 8], 1] = 1
    assert sudoku.is_solvable(grids).tolist() == [True, False]


def test_an_unknown_part_is_refused():
    with pytest.raises(UserError, match="choose from training, validation, test"):
        sources.resolve("sudoku-hard:dev", Reading())
