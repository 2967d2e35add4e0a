"""Scores that need no judge: a task's own, and those of a user's function."""

import functools
import logging
import math
import time
from typing import NamedTuple

import jax
import numpy as np

from fixedpoint_flow.config.sections import Scoring
from fixedpoint_flow.core.types import Tree
from fixedpoint_flow.data.splits import VALIDATION
from fixedpoint_flow.evaluation import tuning
from fixedpoint_flow.reports import privacy, stored_scores
from fixedpoint_flow.reports.findings import Result, describe, faults_of, spell
from fixedpoint_flow.runs import generation, records
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.writer import Writer
from fixedpoint_flow.scores import of_task
from fixedpoint_flow.scores.controls import DATA
from fixedpoint_flow.scores.distance import replicates_key, sampling_margin
from fixedpoint_flow.scores.of_task import Measure
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.base import ScoreFunction
from fixedpoint_flow.tasks.exam import Exam, Questions
from fixedpoint_flow.tasks.overlap import PERCENTAGES

VARIETY, LATENCY = ("unique", "novel"), "latency"
_RESERVED = (
    *("model", "name", "steps", "iterations", "passes", "seeds", "sampler", "tuned", "run"),
    *("weights", "defaults", "text", "texts", "prompts", "source", "held_out", "num_samples"),
    *("ranked_by", "warnings", "verdict", "difference", "setting", "point", "sol", "gppl", "judge"),
    *("objections", "train_seconds", "each_seed", "baseline_passes"),
)
_LEAST_UNIQUE, _LEAST_NOVEL, _FEW_QUESTIONS = 0.8, 5.0, 8
_log = logging.getLogger(__name__)


class Answers(NamedTuple):
    """What a run wrote, its mean passes, and the reason for each prompt that it could not take."""

    texts: list[str]
    passes: float
    refused: list[str]


def interval(name: str, value: float, margin: float, floor: float) -> list[float]:
    """Puts a margin of error around a score. That of a percentage stays within 0 to 100.

    Args:
      name: the score's name.
      value: the score.
      margin: half the width of its interval.
      floor: the least margin, as in `Measure`.

    Returns:
      The two ends.
    """
    ends = np.array([value - max(margin, floor), value + max(margin, floor)])
    return list(map(float, np.clip(ends, 0, 100) if floor or name in PERCENTAGES else ends))


def _results(measures: dict[str, Measure | str]) -> Result:
    found: Result = {}
    for name, own in measures.items():
        found[name] = own if isinstance(own, str) else own.value
        if isinstance(own, Measure) and len(own.replicates):
            margin = sampling_margin(own.replicates)
            found[f"{name}_interval"] = interval(name, own.value, margin, own.floor)
            found[replicates_key(name)] = own
    return found


def _refusal(run: Run, prompt: str) -> str:
    """Returns the reason why a run cannot take a prompt; empty if it can."""
    prompting, length = run.prompting, run.metadata.length
    try:
        prompting.lay_out([prompting.ends(prompt, "", length)], length)
    except UserError as error:
        return str(error)
    return ""


def _unique(texts: list[str]) -> float:
    return 100 * len(set(texts)) / len(texts)


class TaskEvaluator:
    """Scores runs on an exam, under one experiment's `eval` settings.

    Making one tries the score functions, so that their faults show before any training.

    Attributes:
      settings: the section `eval`.
      exam: the held-out text.
      questions: those of the part `settings.held_out`.
      names: the names of the scores, the user's first.
      ranked_by: the score that decides a comparison; empty if there is none.
    """

    def __init__(self, settings: Scoring, exam: Exam):
        self.settings, self.exam = settings, exam
        self.questions = exam.questions(settings.held_out, settings.num_samples)
        few = self.questions.at_most(_FEW_QUESTIONS)
        tried = of_task.measure(self._functions, few, few.real, with_error=False)
        try:
            empty = of_task.measure(self._functions, few, [""] * len(few.real), with_error=False)
            of_task.require_same(tried, empty)
        except UserError as error:
            raise UserError(f"{error}; it must score any text, and was given empty ones") from error
        reserved = (*_RESERVED, *[LATENCY] * bool(settings.timed))
        if taken := [name for name in tried if name in reserved]:
            raise UserError(f"a score cannot be named {taken[0]}, which every result has already")
        self.names = [name for name, own in tried.items() if isinstance(own, Measure)]
        self.notes = [name for name in tried if name not in self.names]
        usual = self.names[0] if settings.scores else exam.task.ranked_by
        self.ranked_by = settings.rank_by or usual
        if self.ranked_by in exam.task.distances:
            raise UserError(f"rank_by cannot be {self.ranked_by}, for which lower is better")
        if self.ranked_by not in ("", *self.names):
            known = ", ".join(self.names) or "none"
            raise UserError(f"rank_by cannot be {self.ranked_by!r}; this task's scores are {known}")

    @functools.cached_property
    def _functions(self) -> list[ScoreFunction]:
        own = [self.settings.scores] if self.settings.scores else []
        return own + self.exam.task.scores(self.questions.real, self.settings.language)

    @functools.cached_property
    def _for_trials(self) -> Questions:
        count = self.settings.num_samples
        return self.exam.questions(VALIDATION, count).at_most(count)

    @functools.cached_property
    def _measured_by(self) -> Result:
        corpus, part = self.exam.corpus, self.settings.held_out
        store = self.exam.files.get(part) or (corpus and corpus.store)
        assert store
        return {
            "source": privacy.without_folders(store.index["source"]),
            "text": stored_scores.text_key(corpus.identity()) if corpus else "",
            "held_out": part,
            "num_samples": len(self.questions.prompts),
            "ranked_by": self.ranked_by,
        }

    def _answers(self, run: Run, questions: Questions, seed: int, options: Json) -> Answers:
        """Samples as `--mode=sample` would. A prompt that the run refuses gets an empty answer."""
        prompts = questions.prompts
        reasons = [prompt and _refusal(run, prompt) for prompt in prompts]
        if not (taken := [i for i, reason in enumerate(reasons) if not reason]):
            raise UserError(f"{run.metadata.id} can take none of the sources: {reasons[0]}")
        key, asked = jax.random.key(seed), [prompts[i] for i in taken]
        samples = generation.generate_texts(key, run, len(taken), prompt=asked, **options)
        texts = {i: records.answer(run, sample) for i, sample in zip(taken, samples, strict=True)}
        passes = float(np.mean([sample["passes"] for sample in samples]))
        return Answers(
            [texts.get(i, "") for i in range(len(prompts))], passes, list(filter(None, reasons))
        )

    def _measure(
        self, questions: Questions, texts: list[str], with_error: bool = True
    ) -> dict[str, Measure | str]:
        found = of_task.measure(self._functions, questions, texts, with_error=with_error)
        of_task.require_same(found, [*self.names, *self.notes])
        return found

    def _variety(self, questions: Questions, texts: list[str]) -> Result:
        """Computes the shares of valid samples that differ from each other and from the data."""
        if self.exam.task.has_targets:
            return {"warnings": []}
        if not (texts := self.exam.task.spellings(texts)):
            return {"warnings": []}
        found: Result = {"unique": _unique(texts), "warnings": []}
        if found["unique"] < _LEAST_UNIQUE * (usual := _unique(questions.real)):
            found["warnings"].append(
                f"collapse: {found['unique']:.0f}% of the samples are unique, where as many "
                f"training rows have {usual:.0f}%"
            )
        if (is_seen := self.exam.is_trained_on(texts)) is not None:
            found["novel"] = 100 * float(np.mean(~is_seen))
            if found["novel"] < _LEAST_NOVEL:
                found["warnings"].append(
                    f"copying: {is_seen.mean():.0%} of the samples are training rows"
                )
        return found

    @functools.cached_property
    def controls(self) -> list[Result]:
        """The scores of real text: of training rows, or of the targets under a user's scores."""
        texts = self.questions.real
        if self.exam.task.has_targets and not self.settings.scores:
            return []
        scores = _results(of_task.measure(self._functions, self.questions, texts))
        unique = {} if self.exam.task.has_targets else {"unique": _unique(texts)}
        return [
            {"model": DATA, "steps": None, "passes": 0, **unique, **scores, **self._measured_by}
        ]

    def passes(self, run: Run, **options: Tree) -> float:
        """Counts the network passes that a run takes for a text.

        Args:
          run: the run.
          **options: the sampler's options, as for `generate`.

        Returns:
          The mean over a few samples.
        """
        few = self.questions.at_most(8 * _FEW_QUESTIONS)
        return self._answers(run, few, self.settings.seed + 1, options).passes

    def _latency(self, run: Run, options: Json) -> float:
        """Times texts that are written one at a time, and returns the median in milliseconds.

        The time runs from the typed prompt to the decoded text, and leaves out compilation.
        """
        asked = self.questions.at_most(self.settings.timed).prompts
        prompts = [prompt for prompt in asked if not (prompt and _refusal(run, prompt))]
        key, seconds = jax.random.key(self.settings.seed), []
        for prompt in prompts[:1] + prompts:
            start = time.perf_counter()
            generation.generate_texts(key, run, 1, prompt=prompt, **options)
            seconds.append(time.perf_counter() - start)
        return 1000 * float(np.median(seconds[1:])) if prompts else math.nan

    def tuned(self, run: Run, trials: int, **options: Tree) -> Json:
        """Searches for the sampler's settings that score highest on the validation data.

        Args:
          run: the run.
          trials: the most settings to score, the run's own among them.
          **options: the sampler's options that are fixed, as for `generate`.

        Returns:
          The further options that did best, without collapse or copying if any did so.
        """

        def cost(changes: Json) -> float:
            _log.info("tuning %s with %s", run.metadata.name, spell(options | changes))
            questions = self._for_trials
            texts = self._answers(run, questions, self.settings.seed + 1, options | changes).texts
            merit = _results(self._measure(questions, texts, with_error=False))[self.ranked_by]
            return math.inf if faults_of(self._variety(questions, texts)) else -float(merit)

        return tuning.for_run(run, cost, trials, options)

    def score(self, name: str, run: Run, **options: Tree) -> Result:
        """Samples a run and scores the samples.

        Args:
          name: the result's `model`.
          run: the run.
          **options: the sampler's options, as for `generate`.

        Returns:
          The result: each score with its interval, the sampler's settings, and the samples as
          `texts`.
        """
        writer, questions = Writer(run, **options), self.questions
        row = stored_scores.of_sampler(name, writer, writer.fingerprint())
        _log.info("scoring %s", describe(row))
        texts, passes, refused = self._answers(run, questions, self.settings.seed, options)
        row |= self._variety(questions, texts) | self._measured_by
        row |= _results(self._measure(questions, texts))
        if self.settings.timed:
            row[LATENCY] = self._latency(run, options)
        if refused:
            row["warnings"].append(
                f"unanswered: {len(refused)} of the {len(texts)} sources are scored as empty "
                f"answers, the first because {refused[0]}"
            )
        prompts = {"prompts": questions.prompts} if self.exam.task.has_targets else {}
        passes = int(passes) if passes.is_integer() else passes
        return row | prompts | {"passes": passes, "texts": texts}
