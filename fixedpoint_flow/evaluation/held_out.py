"""Scores of how a run reads held-out text, for which it writes nothing."""

import jax
import numpy as np

from fixedpoint_flow.evaluation.evaluator import Evaluator, with_code
from fixedpoint_flow.reports.findings import Result
from fixedpoint_flow.runs import perplexity
from fixedpoint_flow.runs.run import Run


def is_read_by(run: Run, evaluator: Evaluator) -> bool:
    """Tells whether a run can read the held-out rows.

    Args:
      run: the run.
      evaluator: gives the rows.

    Returns:
      True if there are such rows, and they have no token outside the run's vocabulary.
    """
    return bool(evaluator.corpus and run.vocabulary.has(evaluator.held_out_rows()))


def decoded(run: Run, evaluator: Evaluator) -> float:
    """Measures how well a run decodes the clean latents of held-out text.

    Args:
      run: the run.
      evaluator: gives the rows, and keeps the result.

    Returns:
      The share of tokens that the run reads back correctly.
    """

    def work() -> float:
        ids = run.ids(evaluator.held_out_rows())
        return float(np.mean(run.read(evaluator.latents(run)) == ids))

    return float(evaluator.once(("decoded", with_code(run)), work))


def scores(run: Run, evaluator: Evaluator) -> Result:
    """Scores a run on held-out text.

    Args:
      run: the run.
      evaluator: gives the rows, and keeps the result.

    Returns:
      `decoded` for a run on contextual latents, or else the perplexity if its method has a
      likelihood. It is empty if neither applies, or the run cannot read the text.
    """
    if not is_read_by(run, evaluator):
        return {}
    if run.space.reads_context:
        return {"decoded": decoded(run, evaluator)}
    if not (run.method and run.method.likelihood):
        return {}
    key, rows = jax.random.key(evaluator.settings.seed), evaluator.held_out_rows()
    return evaluator.once(
        ("perplexity", with_code(run)), lambda: perplexity.perplexity(key, run, rows)
    )
