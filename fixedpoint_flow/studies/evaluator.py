"""Scores for runs and controls, each worked out once."""

import dataclasses
import functools
import json
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

import jax
import numpy as np

from fixedpoint_flow import devices, files
from fixedpoint_flow.core.types import Array, Cond, Tree
from fixedpoint_flow.data import markov
from fixedpoint_flow.data.packing import Corpus
from fixedpoint_flow.evaluation import controls, scoring
from fixedpoint_flow.evaluation.judge import DEFAULT, load_judge
from fixedpoint_flow.methods import registry
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.options import Json
from fixedpoint_flow.runs import generation
from fixedpoint_flow.runs import run as runs
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.studies.findings import Result, describe
from fixedpoint_flow.training.settings import Scoring

LADDERS = {"guidance": (0.5, 1.0, 2.0, 3.0, 5.0), "temperature": (2.0, 1.4, 1.0, 0.7, 0.5)}
"""Values of each model's control, in the order of falling entropy."""

_log = logging.getLogger(__name__)
Found = TypeVar("Found")


def _read(shared: tuple[Model, Cond], x: Array) -> Array:
    return shared[0].likeliest(x, shared[1])


def judge_name(settings: Scoring, corpus: Corpus | None) -> str:
    """The judge that is named; by default the chain for its own words, and else distilgpt2."""
    is_chain = corpus and corpus.store.tokenizer.digest() == markov.tokenizer().digest()
    return settings.judge or (markov.NAME if is_chain else DEFAULT)


class Evaluator:
    """Scores under one experiment's `eval` settings. A result keeps its samples under `texts`.

    Making one fetches the judge. Without a corpus there are no controls and no data entropy.
    """

    def __init__(self, settings: Scoring, corpus: Corpus | None, cache: Path | None = None):
        self.settings, self.corpus, self._cache = settings, corpus, cache
        self._known: Json = {}
        self._latents: dict[str, np.ndarray] = {}
        reference, training = [], None
        if corpus:
            tokenizer = corpus.store.tokenizer
            reference = corpus.texts(settings.num_samples)
            training = tokenizer, corpus.store.train
        judge = load_judge(judge_name(settings, corpus))
        self._content = [judge.content, corpus and [corpus.identity(), tokenizer.content]]
        self.scorer = scoring.Scorer(judge, settings.protocol, reference, training, settings.mauve)

    def _once(self, identity: object, work: Callable[[], Found]) -> Found:
        settings = dataclasses.asdict(self.settings)
        del settings["match_entropy"]
        context = [scoring.VERSION, settings, self._content]
        key = files.fingerprint([context, repr(identity)])
        if key not in self._known:
            file = self._cache / f"{key}.json" if self._cache else None
            if file and file.is_file():
                self._known[key] = json.loads(file.read_text(encoding="utf-8"))
            else:
                self._known[key] = work()
                if file and jax.process_index() == 0:
                    files.write_json(file, self._known[key])
        return cast(Found, self._known[key])

    def _scored(self, row: Result, texts: list[str]) -> Result:
        def work() -> Result:
            _log.info("scoring %s", describe(row))
            try:
                return self.scorer.score(texts)
            except scoring.NothingToScore as error:
                return {"gppl": None, "entropy": 0.0, "warnings": [str(error)]}

        return {**row, **self._once(texts, work), "texts": texts}

    @functools.cached_property
    def controls(self) -> list[Result]:
        """Results for held-out text, and for unigram and bigram models of the training text."""
        rows = []
        for name in controls.NAMES if self.corpus else ():
            assert self.corpus
            count, seed = self.settings.num_samples, self.settings.seed
            tokens = controls.control_rows(name, self.corpus, count, seed)
            texts = self.corpus.store.tokenizer.decode(tokens, real=name == "data")
            row = {"model": name, "steps": None, "iterations": None, "passes": 0}
            rows.append(self._scored(row, texts))
        return rows

    def _sampler(self, run: Run, options: Json) -> Json:
        return generation.sampler_settings(
            run, length=self.corpus and self.corpus.length, **options
        )

    def _sample(self, run: Run, sampler: Json) -> Json:
        key = jax.random.key(self.settings.seed)
        tokens, passes = generation.sample_tokens(key, run, self.settings.num_samples, **sampler)
        mean = float(passes.mean())
        return {"texts": run.texts(tokens), "passes": int(mean) if mean.is_integer() else mean}

    def _samples(self, run: Run, sampler: Json) -> Json:
        source = run.sampler and registry.sampler_stamp(run.sampler)
        model = run.identity, run.tokenizer.content, run.metadata.precision
        identity = model, source, sorted(sampler.items())
        return dict(self._once(identity, lambda: self._sample(run, sampler)))

    def score(self, name: str, run: Run, **options: Tree) -> Result:
        """Samples and scores a run. `options` are those of `generate`."""
        sampler = self._sampler(run, options)
        samples = self._samples(run, sampler)
        plain = {k: v for k, v in sampler.items() if isinstance(v, int | float | str)}
        row = {
            **{k: v for k, v in plain.items() if k not in ("num_steps", "max_evals", "solver")},
            "model": name,
            "steps": sampler["num_steps"],
            "iterations": sampler.get("max_evals", 1),
            "passes": samples["passes"],
            "sampler": plain,
            "run": run.metadata.id,
        }
        return self._scored(row, samples["texts"])

    def seconds(self, run: Run, **options: Tree) -> float:
        """The time that a sample takes on these devices, decoding included and compiling not."""
        sampler = self._sampler(run, options)

        def work() -> float:
            self._sample(run, sampler)
            start = time.perf_counter()
            self._sample(run, sampler)
            return float((time.perf_counter() - start) / self.settings.num_samples)

        hardware = jax.devices()[0].device_kind, jax.device_count()
        return float(self._once((hardware, run.identity, sorted(sampler.items())), work))

    def decoded(self, run: Run) -> float:
        """The share of held-out tokens that the run reads back from their clean latents."""
        assert self.corpus
        rows = self.corpus.held_out_rows(self.settings.num_samples)

        def work() -> float:
            ids, size = run.ids(rows), devices.rows_at_a_time(rows.shape[1])
            space = repr([run.metadata.latents, runs.digest(run.constants)])
            if space not in self._latents:  # A whole chain has one encoder, which is slow to load.
                self._latents = {space: run.latents(ids)}
            shared = run.model, run.usual_cond
            return float(
                np.mean(devices.map_rows(_read, shared, self._latents[space], size) == ids)
            )

        return float(self._once(("decoded", run.identity), work))

    def at_data_entropy(self, frontier: list[Result]) -> Result:
        """The matched gPPL of rows that differ in one control; empty where it has no meaning."""
        scored = [row for row in frontier if row["gppl"] is not None]
        data = self.scorer.data
        return scoring.at_data_entropy(scored, data["entropy"]) if data and scored else {}

    def measure(self, name: str, run: Run, **options: Tree) -> Result:
        """`score`, with gPPL at the data's entropy if `eval.match_entropy` asks for it.

        The control moves towards the data's entropy until it passes it. Only the last two points
        go to the judge.
        """
        row, control = self.score(name, run, **options), generation.control_of(run)
        if not (self.settings.match_entropy and self.scorer.data and row["gppl"] and control):
            return row
        target, ladder = self.scorer.data["entropy"], LADDERS[control]
        too_high = row["entropy"] > target
        upwards = too_high == (ladder[0] < ladder[-1])
        ahead = [v for v in ladder if v != row[control] and (v > row[control]) == upwards]
        visited = [row[control]]
        for value in sorted(ahead, reverse=not upwards):
            visited.append(value)
            texts = self._samples(run, self._sampler(run, {**options, control: value}))["texts"]
            if not "".join(texts).strip() or (self.scorer.entropy(texts) > target) != too_high:
                break
        ends = [self.score(name, run, **{**options, control: value}) for value in visited[-2:]]
        return row | self.at_data_entropy([row, *ends])
