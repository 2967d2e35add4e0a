"""Monitoring a run while it trains: its loss on fixed draws, and its samples."""

import functools
import logging
import math
from collections.abc import Sequence

import jax
import numpy as np

from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.data.packing import Rows
from fixedpoint_flow.data.splits import VALIDATION
from fixedpoint_flow.runs import generation
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.scores.judge import load_judge, suited_to
from fixedpoint_flow.scores.scoring import Scorer
from fixedpoint_flow.scores.sol import QUICK_SLICES
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.corpus import Corpus
from fixedpoint_flow.tasks.exam import Exam
from fixedpoint_flow.training import inputs
from fixedpoint_flow.training.building import Networks
from fixedpoint_flow.training.step import State, TrainStep

HELD_OUT, TRAINED, GAP_ERROR = "held_out_loss", "train_loss", "gap_error"
_SCORES = ("sol", "data_sol", "reverse_ppl", "data_reverse_ppl", "gppl", "entropy")
_UPDATES_A_BATCH, _MOST_BATCHES = 120, 16
_FEWEST_GROUPS = 8
"""The standard error of the gap comes from the spread between groups, which fewer cannot show."""
_RISE, _GAP, _STANDARD_ERRORS = 0.03, 0.25, 4
_log = logging.getLogger(__name__)


def overfitting(lines: Sequence[Json]) -> str:
    """Looks for a sign of overfitting in a run's log.

    Args:
      lines: the lines of metrics.jsonl.

    Returns:
      The sign, in words that follow "The run is"; empty if there is none.
    """
    watched = [line for line in lines if min(line.get(HELD_OUT, 0), line.get(TRAINED, 0)) > 0]
    if not watched:
        return ""
    first, best, last = watched[0], min(watched, key=lambda line: line[HELD_OUT]), watched[-1]
    if last[HELD_OUT] - last[TRAINED] < _STANDARD_ERRORS * last[GAP_ERROR]:
        return ""
    gap = last[HELD_OUT] / last[TRAINED]
    if last[HELD_OUT] > (1 + _RISE) * best[HELD_OUT] and last[TRAINED] < best[TRAINED]:
        sign = f"has risen from {best[HELD_OUT]:.3g} at step {best['step']} to {last[HELD_OUT]:.3g}"
    elif (
        gap > (1 + _GAP) * max(first[HELD_OUT] / first[TRAINED], 1)
        and last[TRAINED] < first[TRAINED]
    ):
        sign = f"is {last[HELD_OUT]:.3g}"
    else:
        return ""
    return (
        f"overfitting: at step {last['step']} the held-out loss {sign}, while that on training "
        f"text has fallen to {last[TRAINED]:.3g}; use more text or fewer steps"
    )


class Watcher:
    """Measures the validation loss and draws samples with the EMA parameters, changing nothing.

    Each measurement has the same rows, times and noise.
    """

    def __init__(
        self, experiment: Experiment, run: Run, corpus: Corpus, step: TrainStep, networks: Networks
    ):
        self._scoring, self._settings = experiment.eval, experiment.compute.watch
        self._run, self._corpus, self._step, self._networks = run, corpus, step, networks
        self._steps, line = experiment.stages[run.metadata.name].steps, experiment.compute.log_every
        self._every = line * math.ceil(self._steps / line / max(self._settings.times, 1))

    def is_due(self, done: int) -> bool:
        """Tells whether a measurement is due, which is only ever at a line of the log.

        Args:
          done: the number of updates made.

        Returns:
          True if `look` should be called.
        """
        return bool(self._settings.times) and (done % self._every == 0 or done == self._steps)

    def _fixed_batches(self, rows: Rows) -> list[jax.Array]:
        """Reads batches that cost about 1% of the updates between two looks, or 8 groups."""
        fewest = math.ceil(_FEWEST_GROUPS / self._step.batch_shape[0])
        count = min(max(self._every // _UPDATES_A_BATCH, fewest), _MOST_BATCHES)
        wanted, run = count * math.prod(self._step.batch_shape), self._run
        spread = np.linspace(0, rows.count - 1, wanted * bool(rows.count)).astype(np.int64)
        readable = spread[np.isin(rows.read(spread), run.vocabulary.tokens).all(axis=1)]
        return [
            self._step.batch(numbers, functools.partial(inputs.read, run, rows))
            for numbers in (np.split(np.resize(readable, wanted), count) if len(readable) else ())
        ]

    @functools.cached_property
    def _batches(self) -> dict[str, list[jax.Array]]:
        parts = {HELD_OUT: self._corpus.held_out[VALIDATION], TRAINED: self._corpus.train}
        return {name: self._fixed_batches(rows) for name, rows in parts.items()}

    def _losses(self, state: State) -> dict[str, float]:
        """Computes the losses as at the last step, so that a curriculum does not shift them."""
        found, last = {}, self._steps - 1
        if not self._batches[HELD_OUT]:  # No row of the user's own file fits the model.
            return {}
        for name, batches in self._batches.items():
            losses = [
                self._step.loss(state, self._networks, last, jax.random.key(number), ids)
                for number, ids in enumerate(batches)
            ]
            found[name] = np.concatenate(jax.device_get(losses), dtype=float)
        gaps = found[HELD_OUT] - found[TRAINED]
        if not np.isfinite(gaps).all():
            return {}
        error = gaps.std(ddof=1) / math.sqrt(len(gaps))
        return {name: float(losses.mean()) for name, losses in found.items()} | {
            GAP_ERROR: float(error)
        }

    @functools.cached_property
    def _scorer(self) -> Scorer:
        judge = load_judge(self._scoring.judge or suited_to(self._run.tokenizer))
        scorer = Scorer(judge, self._scoring.protocol, sol_slices=QUICK_SLICES)
        return scorer.beside(self._corpus, self._settings.scored, VALIDATION)

    @functools.cached_property
    def _prompts(self) -> list[str]:
        """A few validation sources, on a task with targets."""
        if not self._corpus.task.has_targets:
            return []
        count = self._settings.samples
        return Exam.of(self._corpus).questions(VALIDATION, count).at_most(count).prompts

    def _samples(self, state: State) -> Json:
        shown, scored = self._settings.samples, self._settings.scored
        if not (shown or scored):
            return {}
        run, found = self._run.with_params(self._step.fetch(state.ema)), dict[str, object]()
        try:
            key = jax.random.key(self._scoring.seed)
            count, prompts = max(shown, scored), self._prompts
            samples = generation.generate(key, run, len(prompts) or count, prompt=prompts or "")
            texts = run.texts(samples)
            found |= {"samples": texts[:shown]} if shown else {}
            if scored:
                scores = self._scorer.score(texts[:scored])
                found |= {name: scores[name] for name in _SCORES if name in scores}
        except UserError as error:  # Early in training the samples may be unusable.
            _log.warning("warning: the samples cannot be watched yet: %s", error)
        return found

    def look(self, state: State) -> Json:
        """Measures the loss on held-out and on training rows, and draws any samples asked for.

        Args:
          state: the training state.

        Returns:
          Further keys for this step's line of the log.
        """
        return self._losses(state) | self._samples(state)
