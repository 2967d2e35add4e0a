"""The paper's Fig. 6: the text that each iterate decodes to, at one fixed state."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.core.solvers import fixed_point
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.reports.findings import Findings, Passage, Plot, Result, Table
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.studies import states
from fixedpoint_flow.studies.study import OfModels
from fixedpoint_flow.support.options import Count, Decay
from fixedpoint_flow.training.pipeline import Pipeline


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trajectory(OfModels):
    """The settings of the study `trajectory`.

    Attributes:
      time: the flow time that the held-out rows are noised to.
      max_evals: the number of iterations.
      examples: the most rows to use.
      shown: how many of the rows are printed.
    """

    time: Decay
    max_evals: Count
    examples: Count
    shown: int


def _decoded(shared: Tree, x: Array, *, calls: int) -> Array:
    """Returns the likeliest ids of each iterate, `[B, calls, L]`."""
    model, t, cond = shared
    solution = fixed_point(
        states.iteration(model, x, t, cond),
        jnp.zeros_like(x),
        max_evals=calls,
        record=lambda z: model.likeliest(z, cond),
    )
    return jnp.swapaxes(solution.trace[1:], 0, 1)


def _marked(run: Run, ids: np.ndarray, changed: np.ndarray) -> list[tuple[str, bool]]:
    """Returns the row's text, cut where changed and unchanged tokens meet."""
    tokens = run.constants["vocabulary"][ids]
    cuts = [0, *(np.flatnonzero(np.diff(changed)) + 1), len(ids)]
    text = run.texts([tokens])[0]
    offsets = [len(run.texts([tokens[:cut]])[0]) for cut in cuts]
    spans = zip(itertools.pairwise(offsets), cuts, strict=False)
    return [(text[start:end], bool(changed[cut])) for (start, end), cut in spans]


def study(pipeline: Pipeline, evaluator: Evaluator, settings: Trajectory) -> Findings:
    """Decodes every iterate, and marks the tokens that differ from the iterate before.

    Args:
      pipeline: the experiment's pipeline.
      evaluator: gives the text and the seed.
      settings: the section `study`.

    Returns:
      The findings: the marked texts, and the shares of tokens that change and that are correct.
    """
    runs = {name: pipeline.run(name) for name in settings.models}
    rows: list[Result] = []
    passages = []
    for name, run in runs.items():
        truth, state = states.held_out(run, evaluator, settings.examples)
        ids = devices.map_rows(
            _decoded,
            (run.model, np.float32(settings.time), run.usual_cond),
            state(settings.time),
            devices.rows_at_a_time(truth.shape[1]),
            calls=settings.max_evals,
        )
        changed = np.diff(ids, axis=1, prepend=ids[:, :1]) != 0
        for j in range(settings.max_evals):
            row = {"model": name, "t": settings.time, "iteration": j + 1}
            row["changed"] = float(changed[:, j].mean()) if j else None
            row["correct"] = float(np.mean(ids[:, j] == truth))
            row["decoded"] = run.texts(run.constants["vocabulary"][ids[: settings.shown, j]])
            rows.append(row)
        for i in range(min(settings.shown, len(truth))):
            unmarked = np.zeros(truth.shape[1], bool)
            passages.append(
                Passage(f"{name}, text {i + 1}, clean", _marked(run, truth[i], unmarked))
            )
            passages += [
                Passage(f"iteration {j + 1}", _marked(run, ids[i, j], changed[i, j]))
                for j in range(settings.max_evals)
            ]
    calls = settings.max_evals
    title = "Share of tokens that change, and that equal the clean text"
    return Findings(
        f"Decoded text by iteration, at t = {settings.time}",
        rows,
        [Table(title, rows, ("model", "iteration", "changed", "correct"))],
        [Plot("changes", "Share of tokens that change", rows, "iteration", "changed", log="")],
        list(runs.values()),
        passages=passages,
        summary=[
            f"The first iterate of {first['model']} has {first['correct']:.0%} of the clean text's "
            f"tokens, and iterate {last['iteration']} has {last['correct']:.0%}."
            for first, last in zip(rows[::calls], rows[calls - 1 :: calls], strict=True)
        ],
    )
