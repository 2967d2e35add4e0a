"""Draws a Sudoku grid after each pass of the pretrained solver.

  python benchmarks/sudoku_figure.py docs/figures/sudoku.png

The puzzle is the first hard validation puzzle that takes exactly four passes.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from absl import app
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fixedpoint_flow.core import pinning
from fixedpoint_flow.core.solvers import fixed_point
from fixedpoint_flow.data import sudoku
from fixedpoint_flow.runs.generation import generate_texts
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.storage import load_run

_PASSES, _RIGHT, _WRONG = 4, "#0072B2", "#D55E00"


def _probabilities(run: Run, puzzle: str, solution: str) -> np.ndarray:
    """Returns the probabilities of the digits 1 to 9 after each pass, `[passes, 81, 9]`."""
    model, is_clue = run.model, jnp.array([[cell != "0" for cell in puzzle]])
    cond = pinning.prompt_of(jnp.asarray(run.encode([solution])), is_clue)
    zero, digits = jnp.zeros_like(cond["prompt"]), np.asarray(run.encode(["123456789" * 9]))[0, :9]
    iterates = fixed_point(
        lambda z: model.denoise(zero, 0.0, z, cond), zero, max_evals=_PASSES, record=lambda z: z
    ).trace
    return np.asarray(iterates[1:, 0] @ np.linalg.inv(digits)).clip(0, 1)


def _draw(axes: Axes, puzzle: str, solution: str, probs: np.ndarray) -> int:
    """Draws the likeliest digits, and returns how many of them are wrong."""
    guesses = [str(1 + digit) for digit in probs.argmax(axis=1)]
    for cell, (clue, truth, guess) in enumerate(zip(puzzle, solution, guesses, strict=True)):
        colour = "black" if clue != "0" else _RIGHT if guess == truth else _WRONG
        at, alpha = (cell % 9 + 0.5, cell // 9 + 0.55), float(probs[cell].max())
        axes.text(*at, guess, color=colour, alpha=alpha, ha="center", va="center")
    widths = [1.4 if line % 3 == 0 else 0.3 for line in range(10)]
    for lines in (axes.hlines, axes.vlines):
        lines(range(10), 0, 9, colors="black", linewidths=widths, clip_on=False)
    axes.set(xlim=(0, 9), ylim=(9, 0), aspect="equal")
    axes.set_axis_off()
    return sum(guess != truth for guess, truth in zip(guesses, solution, strict=True))


def main(argv: Sequence[str]) -> None:
    if len(argv) != 2:
        raise app.UsageError("give the file to write")
    run, pairs = load_run("sudoku"), list(sudoku.pairs("sudoku-hard:validation"))[:200]
    puzzles = [puzzle for puzzle, _ in pairs]
    samples = generate_texts(jax.random.key(0), run, len(pairs), prompt=puzzles)
    puzzle, solution = pairs[[sample["passes"] for sample in samples].index(_PASSES)]
    figure = Figure(figsize=(2.6 * _PASSES, 3.1), layout="constrained")
    panels = zip(figure.subplots(1, _PASSES), _probabilities(run, puzzle, solution), strict=True)
    for number, (axes, probs) in enumerate(panels, 1):
        axes.set_title(f"pass {number}: {_draw(axes, puzzle, solution, probs)} wrong")
    figure.savefig(argv[1], dpi=110)


if __name__ == "__main__":
    app.run(main)
