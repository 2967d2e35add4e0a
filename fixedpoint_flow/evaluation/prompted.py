"""Scores of what a run writes when it is given a part of each held-out row."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.reports.findings import Result, Table
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.writer import Writer
from fixedpoint_flow.scores import controls
from fixedpoint_flow.scores.scoring import DISTANCES
from fixedpoint_flow.tasks.corpus import Corpus
from fixedpoint_flow.tasks.prompting import Canvas


def _filled(
    run: Run, evaluator: Evaluator, rows: np.ndarray, known: np.ndarray, steps: int
) -> np.ndarray:
    key, canvas = jax.random.key(evaluator.settings.seed), Canvas(run.ids(rows), known)
    return Writer(run, num_steps=steps).fill(key, canvas)[0]


def _halves(corpus: Corpus, rows: np.ndarray) -> tuple[list[str], list[str]]:
    """Decodes the first half of each row, and the rest."""
    decode = corpus.store.tokenizer.decode
    prompts = decode(rows[:, : rows.shape[1] // 2])
    return prompts, [text.removeprefix(p) for p, text in zip(prompts, decode(rows), strict=True)]


def _after_prompts(evaluator: Evaluator, rows: np.ndarray) -> Result:
    """Scores each row's second half, after its own prompt and after another row's."""
    assert evaluator.corpus
    prompts, texts = _halves(evaluator.corpus, rows)
    others = np.roll(prompts, len(prompts) // 2).tolist()

    def work() -> Result:
        own, shuffled = (evaluator.scorer.continued(starts, texts) for starts in (prompts, others))
        return own | {f"shuffled_{key}": shuffled[key] for key in ("gppl", "gppl_interval")}

    return evaluator.once(("continued", prompts, texts), work)


def continuations(name: str, run: Run, evaluator: Evaluator, steps: Sequence[int]) -> Table:
    """Scores how a run continues held-out prompts, and how it fills gaps.

    A prefix is the first half of a row, and a gap is its third quarter. In both cases the whole
    second half is scored. A gap has no SOL or reverse perplexity, since its suffix is part of the
    reference.

    Args:
      name: the name of the run in the table.
      run: a run that was trained with prompts.
      evaluator: samples and scores the runs.
      steps: the counts of steps to sample with.

    Returns:
      A table with a row for real text, and one for each of the run's masks and each count of steps.
    """
    corpus, real = evaluator.corpus, evaluator.held_out_rows()
    assert corpus
    places, half = np.indices(real.shape)[1], real.shape[1] // 2
    masks = {"prefix": places < half, "gap": (places < half) | (places >= half * 3 // 2)}
    trained_on = corpus.train.read(corpus.train.spread(len(real)))
    scorer = dataclasses.replace(
        evaluator.scorer, reference=_halves(corpus, real)[1], real=_halves(corpus, trained_on)[1]
    )

    def distances(texts: Sequence[str]) -> Result:
        return evaluator.once(("continuations", texts), lambda: scorer.distances(texts))

    found = _after_prompts(evaluator, real) | distances(scorer.real)
    rows = [{"model": f"{controls.DATA}_prefix", "steps": None, **found}]
    for mask in (mask for mask in masks if mask in run.masks):
        for count in steps:
            filled = _filled(run, evaluator, real, masks[mask], count)
            found = distances(_halves(corpus, filled)[1]) if mask == "prefix" else {}
            rows.append(
                {
                    "model": f"{name}_{mask}",
                    "steps": count,
                    **found,
                    **_after_prompts(evaluator, filled),
                }
            )
    scores = ("gppl", "gppl_interval", "entropy", "shuffled_gppl", "shuffled_gppl_interval")
    return Table("After held-out prompts", rows, ("model", "steps", *DISTANCES, *scores))
