"""Scores for runs and controls, each worked out once."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Self

import jax
import numpy as np

from fixedpoint_flow.config.sections import Scoring
from fixedpoint_flow.core.types import Tree
from fixedpoint_flow.data.splits import VALIDATION
from fixedpoint_flow.evaluation import tuning
from fixedpoint_flow.evaluation.cache import Cache, Found
from fixedpoint_flow.methods.base import BY_SCORE
from fixedpoint_flow.reports import privacy, stored_scores
from fixedpoint_flow.reports.findings import Result, describe, spell
from fixedpoint_flow.runs import fingerprints, generation
from fixedpoint_flow.runs import run as runs
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.sampler_settings import (
    diversities_of,
    sampler_options,
    sampler_settings,
)
from fixedpoint_flow.runs.writer import Writer
from fixedpoint_flow.scores import controls, curves, scoring, sol
from fixedpoint_flow.scores.judge import load_judge, suited_to
from fixedpoint_flow.support import files
from fixedpoint_flow.support.options import Json, NonNegative, Option, Positive, Range, defaults
from fixedpoint_flow.tasks.corpus import Corpus

# An edit to any other code may change a score. An edit to these can do so only through samples.
_TRAINS_OR_SAMPLES = (
    "config/",
    "experiments/",
    "heads/",
    "jobs/",
    "methods/",
    "models/",
    "objectives/",
    "presets/",
    "training/",
)
_NOT_THE_JUDGES = ("match_entropy", "scores", "rank_by", "language", "use_judge", "timed")
_FEWEST_TRIAL_SAMPLES = 8
_NGRAM_OPTIONS = {
    "temperature": Option(Positive, 1.0),
    "frequency_penalty": Option(NonNegative, 0.0),
}
_log = logging.getLogger(__name__)


def with_code(run: Run) -> list[object]:
    """Identifies a run for the cache of scores.

    Args:
      run: the run.

    Returns:
      Its identity, with hashes of all the code that may call its network.
    """
    return [run.identity, Writer(run).fingerprint(), fingerprints.of_package()]


class Evaluator:
    """Scores under one experiment's `eval` settings. A result keeps its samples under `texts`.

    Without a corpus there are no controls, no SOL and no reverse perplexity.
    """

    def __init__(self, settings: Scoring, corpus: Corpus | None, cache: Path | None = None):
        self.settings, self.corpus, self._cache = settings, corpus, Cache(cache)
        self._latents: dict[str, np.ndarray] = {}
        self._traced: dict[Hashable, tuple[Run, str]] = {}

    @functools.cached_property
    def scorer(self) -> scoring.Scorer:
        """The scorer of samples. Its first use fetches the judge."""
        settings, corpus = self.settings, self.corpus
        judge = load_judge(settings.judge or suited_to(corpus.store.tokenizer if corpus else None))
        scorer = scoring.Scorer(
            judge, settings.protocol, mauve=settings.mauve, sol_slices=settings.sol_slices
        )
        return scorer.beside(corpus, settings.num_samples, settings.held_out) if corpus else scorer

    @functools.cached_property
    def _validation_scorer(self) -> scoring.Scorer:
        assert self.corpus
        quick = dataclasses.replace(self.scorer, sol_slices=sol.QUICK_SLICES)
        return quick.beside(self.corpus, self.settings.num_samples, VALIDATION)

    @functools.cached_property
    def _content(self) -> list[object]:
        corpus = self.corpus
        text = corpus and [corpus.identity(), corpus.store.tokenizer.content]
        return [
            self.scorer.judge.content,
            text,
            fingerprints.of_package(without=_TRAINS_OR_SAMPLES),
        ]

    @property
    def judge_name(self) -> str:
        """The judge as a report names it."""
        return str(privacy.without_folders(self.scorer.judge.name))

    @property
    def _measured_by(self) -> Result:
        if not self.corpus:
            return {"judge": self.judge_name}
        source = privacy.without_folders(self.corpus.store.index["source"])
        text = stored_scores.text_key(self.corpus.identity())
        return {
            "judge": self.judge_name,
            "source": source,
            "text": text,
            "held_out": self.settings.held_out,
        }

    def fetched(self) -> Self:
        """Fetches the judge, so that no download can fail later, and returns this evaluator."""
        _ = self._content
        return self

    def once(self, identity: object, work: Callable[[], Found]) -> Found:
        """Computes a value, or takes it from the cache.

        Args:
          identity: what the value depends on besides the settings, the judge, the text and the
            scoring code. Its `repr` is hashed.
          work: computes the value, which must be JSON.

        Returns:
          The result of `work`.
        """
        settings = {k: v for k, v in vars(self.settings).items() if k not in _NOT_THE_JUDGES}
        settings["judge"] = self.scorer.judge.name
        context = [scoring.VERSION, settings, self._content]
        return self._cache.once(files.fingerprint([context, repr(identity)]), work)

    def held_out_rows(self) -> np.ndarray:
        """Returns the rows of the reference, `[N, L]`, with N at most `eval.num_samples`."""
        assert self.corpus
        return self.corpus.held_out_rows(self.settings.num_samples, self.settings.held_out)

    def _scored(self, row: Result, texts: list[str]) -> Result:
        def work() -> Result:
            _log.info("scoring %s", describe(row))
            try:
                return self.scorer.score(texts)
            except scoring.NothingToScore as error:
                return {"gppl": None, "entropy": 0.0, "warnings": [str(error)]}

        return {**row, **self.once(("scores", texts), work), **self._measured_by, "texts": texts}

    def _draws(self, for_trial: bool) -> tuple[int, int]:
        """Returns the count and the seed of samples. A trial has half as many, from other noise."""
        count, seed = self.settings.num_samples, self.settings.seed
        return (max(count // 2, _FEWEST_TRIAL_SAMPLES), seed + 1) if for_trial else (count, seed)

    def _remoteness(self, texts: list[str]) -> float:
        if not "".join(texts).strip():
            return math.inf
        return self.once(("remoteness", texts), lambda: self._validation_scorer.remoteness(texts))

    @functools.cached_property
    def _ngrams(self) -> controls.NGrams:
        assert self.corpus
        return controls.NGrams(self.corpus)

    def _ngram_texts(self, name: str, settings: Json, for_trial: bool = False) -> list[str]:
        assert self.corpus
        draws, decode = (
            (controls.ORDERS[name], *self._draws(for_trial)),
            self.corpus.store.tokenizer.decode,
        )
        return self.once((draws, settings), lambda: decode(self._ngrams.sample(*draws, **settings)))

    def _control(self, name: str, trials: int) -> Result:
        assert self.corpus
        row: Result = {"model": name, "steps": None, "iterations": None, "passes": 0}
        if name == controls.DATA:
            scores = self.once("real text", self.scorer.score_real_text)
            return {**row, **scores, **self._measured_by, "texts": self.scorer.reference}
        start = defaults(_NGRAM_OPTIONS)
        moves = tuning.moves_for(_NGRAM_OPTIONS, start | {"length": self.corpus.length}, fixed=())
        tuned = tuning.search(
            lambda changes: self._remoteness(self._ngram_texts(name, changes, for_trial=True)),
            start,
            moves,
            trials,
        )
        row = self._scored(row | start | tuned | {"tuned": tuned}, self._ngram_texts(name, tuned))
        return self._matched(
            row,
            "temperature",
            Range(0),
            lambda value: self._ngram_texts(name, tuned | {"temperature": value}),
        )

    def tuned_controls(self, trials: int) -> list[Result]:
        """Scores real text, and n-gram models of the training text.

        Args:
          trials: how many temperatures and frequency penalties each n-gram model may try.

        Returns:
          A result for each; none without a corpus.
        """
        return [self._control(name, trials) for name in controls.NAMES if self.corpus]

    @functools.cached_property
    def controls(self) -> list[Result]:
        """The results of real text, and of n-gram models that are not tuned."""
        return self.tuned_controls(0)

    def _sampler(self, run: Run, options: Json) -> Json:
        return sampler_settings(run, length=self.corpus and self.corpus.length, **options)

    def _sample(self, run: Run, sampler: Json, for_trial: bool = False) -> Json:
        count, seed = self._draws(for_trial)
        tokens, passes = generation.sample_tokens(jax.random.key(seed), run, count, **sampler)
        mean = float(passes.mean())
        return {"texts": run.texts(tokens), "passes": int(mean) if mean.is_integer() else mean}

    def _sampler_code(self, writer: Writer) -> str:
        """Traces a sampler once for all the settings that share its program, as in a search."""
        key = id(writer.run), writer.static()
        if key not in self._traced:  # The entry holds the run, so no other object can take its id.
            self._traced[key] = writer.run, writer.fingerprint()
        return self._traced[key][1]

    def _samples(self, run: Run, sampler: Json, for_trial: bool = False) -> Json:
        code = self._sampler_code(Writer(run, **sampler))
        model = run.identity, run.tokenizer.content, run.metadata.precision
        identity = model, code, sorted(sampler.items()), for_trial
        work = functools.partial(self._sample, run, sampler, for_trial)
        is_cached = sampler["choose_by"] != BY_SCORE  # Nothing tracks the user's function.
        return (self.once(identity, work) if is_cached else work()) | {"sampler_code": code}

    def passes(self, run: Run, **options: Tree) -> float:
        """Counts the network passes that a run takes for a text, decoding included.

        Args:
          run: the run.
          **options: the sampler's options, as for `generate`.

        Returns:
          The mean over some samples.
        """
        return float(self._samples(run, self._sampler(run, options), for_trial=True)["passes"])

    def tuned(self, run: Run, trials: int, **options: Tree) -> Json:
        """Searches for the sampler's settings that bring a run nearest to the validation text.

        Args:
          run: the run.
          trials: the most settings to score, the run's own among them.
          **options: the sampler's options that are fixed, as for `generate`.

        Returns:
          The further options that did best; empty if the run's own did.
        """
        start = self._sampler(run, options)

        def cost(changes: Json) -> float:
            _log.info("tuning %s with %s", run.metadata.name, spell(options | changes))
            return self._remoteness(self._samples(run, start | changes, for_trial=True)["texts"])

        return tuning.for_run(run, cost, trials, options)

    def measure_tuned(self, name: str, run: Run, trials: int, **options: Tree) -> Result:
        """Tunes a run's sampler on the validation text, and then measures it.

        Args:
          name: the result's `model`.
          run: the run.
          trials: the most settings to score, the run's own among them.
          **options: the sampler's options that are fixed, as for `generate`.

        Returns:
          The result of `measure`, with the options that the search chose as `tuned`.
        """
        tuned = self.tuned(run, trials, **options)
        return self.measure(name, run, **options, **tuned) | {"tuned": tuned}

    def score(self, name: str, run: Run, **options: Tree) -> Result:
        """Samples a run and scores the samples.

        Args:
          name: the result's `model`.
          run: the run.
          **options: the sampler's options, as for `generate`.

        Returns:
          The result: the scores, the sampler's settings, and the samples as `texts`.
        """
        sampler = self._sampler(run, options)
        samples = self._samples(run, sampler)
        row = stored_scores.of_sampler(name, Writer(run, **sampler), samples["sampler_code"])
        return self._scored(row | {"passes": samples["passes"]}, samples["texts"])

    def seconds(self, run: Run, **options: Tree) -> float:
        """Times a run's sampler on these devices, with decoding and without compilation.

        Args:
          run: the run.
          **options: the sampler's options, as for `generate`.

        Returns:
          The seconds that one sample takes.
        """
        sampler = self._sampler(run, options)

        def work() -> float:
            self._sample(run, sampler)
            start = time.perf_counter()
            self._sample(run, sampler)
            return float((time.perf_counter() - start) / self.settings.num_samples)

        hardware = jax.devices()[0].device_kind, jax.device_count()
        return float(self.once((hardware, with_code(run), sorted(sampler.items())), work))

    def latents(self, run: Run) -> np.ndarray:
        """Encodes the held-out rows, once for a lineage, since its encoder is slow to load.

        Args:
          run: a run that can read them.

        Returns:
          Their clean latents, `[N, L, d]`.
        """
        if (space := repr([run.metadata.latents, runs.digest(run.constants)])) not in self._latents:
            self._latents = {space: run.latents(run.ids(self.held_out_rows()))}
        return self._latents[space]

    def on_frontier(self, frontier: list[Result]) -> Result:
        """Reads the gPPL at the data's entropy off a frontier.

        Args:
          frontier: results that differ in one sampler option.

        Returns:
          The matched scores; empty without real text or without a scored result.
        """
        scored = [row for row in frontier if row["gppl"] is not None]
        data = self.scorer.data
        return curves.at_entropy(scored, data["entropy"]) if data and scored else {}

    def _matched(
        self, row: Result, option: str, limits: Range, texts_at: Callable[[float], list[str]]
    ) -> Result:
        """Adds a row's matched scores and `curve`. Only a bracket's ends go to the judge."""
        if not (self.settings.match_entropy and self.scorer.data and row["gppl"]):
            return row
        target = self.scorer.data["entropy"]
        if not option:
            return row | curves.at_entropy([row], target)

        def entropy_at(value: float) -> float:
            texts = texts_at(value)
            return self.scorer.entropy(texts) if "".join(texts).strip() else 0.0

        values = curves.bracket(entropy_at, row[option], target, limits)
        ends = [self._scored(row | {option: value}, texts_at(value)) for value in values]
        ends = [end for end in ends if end["gppl"]] or [row]
        points = {p[option]: {k: p[k] for k in (option, "entropy", "gppl")} for p in [row, *ends]}
        curve = [points[value] for value in sorted(points)]
        return row | curves.at_entropy(ends, target) | {"curve": curve}

    def measure(self, name: str, run: Run, **options: Tree) -> Result:
        """Scores a run, and finds its gPPL at the data's entropy if `eval.match_entropy` is set.

        Args:
          name: the result's `model`.
          run: the run.
          **options: the sampler's options, as for `generate`.

        Returns:
          The result of `score`, with any matched scores.
        """
        row, known = self.score(name, run, **options), sampler_options(run)

        def texts_at(option: str, value: float) -> list[str]:
            return list(self._samples(run, self._sampler(run, options | {option: value}))["texts"])

        for option in diversities_of(run):
            limits = known[option].limits if option else None
            found = self._matched(
                row, option, limits or Range(), functools.partial(texts_at, option)
            )
            if found.get("matched"):
                break
        return found
