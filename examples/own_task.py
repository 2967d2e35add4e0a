"""Your own task in one file: complete a Latin square, in which no row or column repeats a digit.

python -m fixedpoint_flow.main --config=examples/own_task.py[:smoke|quick] --workdir=squares
python -m fixedpoint_flow.main --config=examples/own_task.py --workdir=squares --mode=compare

The first command trains FMLM* and MDLM, and scores them. The second says whether either is better
at equal passes. A puzzle can have many solutions, so a checker scores it, and not its one target.
"""

import random

from fixedpoint_flow import presets

SIZE, BLANKS, PUZZLES = 5, 12, 20_000
DIGITS = "123456789"[:SIZE]


def random_square(rng):
    """Returns the cells of a Latin square, row after row."""
    rows = []
    while len(rows) < SIZE:
        row = rng.sample(DIGITS, SIZE)
        if all(a != b for earlier in rows for a, b in zip(row, earlier, strict=True)):
            rows.append(row)
    return "".join(cell for row in rows for cell in row)


def puzzles():
    """Yields each puzzle, with a dot for a blank, and one of its solutions."""
    rng = random.Random(0)
    for _ in range(PUZZLES):
        square, blanks = random_square(rng), rng.sample(range(SIZE**2), BLANKS)
        yield "".join("." if i in blanks else cell for i, cell in enumerate(square)), square


def right_lines(square):
    """Counts the rows and columns that hold every digit."""
    rows = [square[i * SIZE : (i + 1) * SIZE] for i in range(SIZE)]
    return sum(set(line) == set(DIGITS) for line in rows + [square[i::SIZE] for i in range(SIZE)])


def check(prompts, samples, references):
    """Gives a list for each score, with a value for each sample. The first score ranks."""
    lines = [right_lines(sample) for sample in samples]
    return {"solved": [count == 2 * SIZE for count in lines], "right_lines": lines}


def get_config(preset="quick"):
    return presets.task(
        preset,
        "online",  # Its teacher is trained too.
        "mdlm",
        source=puzzles,
        packing="aligned",  # The row is the square, and the given cells are pinned.
        length=SIZE**2,
        scores=check,
    )
