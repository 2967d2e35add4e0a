"""Scoring texts, with warnings where the scores should not be trusted."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from fixedpoint_flow.scores import metrics, sol
from fixedpoint_flow.scores.base import Judged, Samples, Score
from fixedpoint_flow.scores.copying import TrainingText
from fixedpoint_flow.scores.judge import Judge
from fixedpoint_flow.support import kinds
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.corpus import Corpus

PROTOCOLS = ("paper", "text")
DISTANCES = ("sol", "reverse_ppl")
FAULTS = ("collapse", "copying", "low entropy", "repetition")
"""The kinds of warning that keep a model from being called better than another."""

Scores = Json

VERSION = 3
"""The value of `scoring` in each result. It rises when a score of the same samples would change."""

_ENTROPY_BELOW_DATA, _ENTROPY_BELOW_PROSE = 0.2, 0.45
_TOKENS_IN_MEMORY, _COST_OF_A_FAULT = 2**17, 10


class NothingToScore(UserError):
    """The error for samples of which none has a token that the judge could score."""


def _prose_entropy(lengths: np.ndarray) -> float:
    """Estimates the entropy of English in GPT-2 tokens: 3.3 at 32 tokens, and 5.44 at 1024."""
    return float(np.mean(np.log(lengths) - 0.0045 * np.log(lengths) ** 3))


def _warnings(scores: Scores, data: Scores, lengths: np.ndarray) -> list[str]:
    found = []
    usual = data["entropy"] if data else _prose_entropy(lengths)
    if scores["entropy"] < usual - (_ENTROPY_BELOW_DATA if data else _ENTROPY_BELOW_PROSE):
        source = "the data" if data else "English of this length"
        found.append(f"low entropy: {scores['entropy']:.2f}, where {source} has {usual:.2f}")
    for name, score in kinds.of(Score).items():
        if not ((limit := score.limit) and name in scores):
            continue
        real = data.get(name, scores.get(f"data_{name}"))
        most = limit.without_data if real is None else limit.factor * real + limit.margin
        if scores[name] > most:
            found.append(limit.message.format(scores[name], real))
    return found


def _gppl(nll: np.ndarray, counts: np.ndarray) -> Scores:
    if not counts.any():
        raise NothingToScore("there is nothing to score: no sample has a second token")
    return {
        "gppl": float(np.exp(nll.sum() / counts.sum())),
        "gppl_interval": np.exp(metrics.bootstrap(nll, counts)).tolist(),
    }


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Scores samples under one judge and protocol.

    Attributes:
      judge: the model that gives likelihoods and states. Statistics count its tokenizer's tokens.
      protocol: "text", or "paper", which also scores end-of-text after each text but the longest.
      reference: held-out texts of the samples' length. SOL and reverse perplexity are measured
        against them, and they set the level of the warnings.
      training: the training data, to look for copying.
      mauve: whether to also compare the judge's features of the samples and of the reference.
      real: further real texts, whose SOL and reverse perplexity stand beside the samples'. Without
        them, those values are estimated from the reference.
      sol_slices: SOL's numbers of directions and of projections.
    """

    judge: Judge
    protocol: str = "paper"
    reference: Sequence[str] = ()
    training: TrainingText | None = None
    mauve: bool = False
    real: Sequence[str] = ()
    sol_slices: Sequence[int] = sol.PUBLISHED_SLICES

    def __post_init__(self) -> None:
        _ = self._scores  # Fails early if a score's library is missing.

    def beside(self, corpus: Corpus, count: int, part: str) -> Self:
        """Gives this scorer the real text of a corpus.

        Args:
          corpus: the text.
          count: the most rows of the reference, and of `real`.
          part: the held-out part that is the reference, "validation" or "test".

        Returns:
          A new scorer.
        """
        reference, real = corpus.texts(count, part), corpus.training_texts(count)
        training = TrainingText(corpus.store.tokenizer, corpus.split.train)
        return dataclasses.replace(self, reference=reference, real=real, training=training)

    @functools.cached_property
    def _scores(self) -> dict[str, Score]:
        asked, known = {"mauve": self.mauve}, kinds.of(Score).items()
        return {name: score() for name, score in known if asked.get(name, not score.is_optional)}

    def _tokens(self, texts: Sequence[str]) -> list[list[int]]:
        if not (filled := [text for text in texts if text.strip()]):
            raise NothingToScore("there is nothing to score: every sample is empty")
        return self.judge.tokenizer.encode(filled)

    def _judged(self, rows: list[list[int]], likelihood: bool) -> Judged:
        """Has the judge read the rows, so few at a time that all their states fit in memory."""
        longest, end = max(map(len, rows)), self.judge.tokenizer.end
        pads = self.protocol == "paper" and self.judge.knows_end
        padded = [row + [end] * (pads and len(row) < longest) for row in rows]
        nll, features, quantiles = [], [], list[np.ndarray]()
        for start in range(0, len(rows), size := max(_TOKENS_IN_MEMORY // longest, 1)):
            part = slice(start, start + size)
            surprise, states = self.judge.read(padded[part], likelihood=likelihood)
            nll.append(surprise)
            features.append(np.array([of_row[-1] for of_row in states]))
            if self.reference and start < sol.MOST_TEXTS:
                added = (len(a) - len(b) for a, b in zip(padded[part], rows[part], strict=True))
                own = [of_row[: len(of_row) - n] for of_row, n in zip(states, added, strict=True)]
                quantiles.append(sol.quantiles(own, self.sol_slices[0]))
        counts = np.array([len(row) - 1 for row in padded])
        summary = np.concatenate(quantiles) if quantiles else np.zeros(0)
        return Judged(np.concatenate(nll), counts, np.concatenate(features), summary)

    def _samples(self, texts: Sequence[str], likelihood: bool = True) -> Samples:
        rows = [row[: self.judge.context] for row in self._tokens(texts)]
        return Samples(
            texts,
            rows,
            functools.partial(self._judged, rows, likelihood),
            self.judge.tokenizer.size,
            self.sol_slices[1],
            self.training,
        )

    @functools.cached_property
    def _reference(self) -> Samples | None:
        return self._samples(self.reference) if self.reference else None

    @functools.cached_property
    def _real(self) -> Samples | None:
        return self._samples(self.real, likelihood=False) if self.real else None

    def _beside_real_text(self, samples: Samples) -> Samples:
        return dataclasses.replace(samples, reference=self._reference, real=self._real)

    @functools.cached_property
    def data(self) -> Scores:
        """The statistics of the reference texts; empty if there are none."""
        return self._statistics(self._reference) if self._reference else {}

    def entropy(self, texts: Sequence[str]) -> float:
        """Computes the entropy alone, which needs no pass of the judge.

        Args:
          texts: the samples. Empty ones are dropped.

        Returns:
          The mean entropy of a text's tokens.
        """
        return float(np.mean([metrics.entropy(row) for row in self._samples(texts).rows]))

    def _distances(self, samples: Samples) -> Scores:
        samples = self._beside_real_text(samples)
        return {k: v for name in DISTANCES for k, v in self._scores[name].results(samples).items()}

    def distances(self, texts: Sequence[str]) -> Scores:
        """Computes SOL and reverse perplexity alone, in about half the time of `score`.

        Args:
          texts: the samples. Empty ones are dropped.

        Returns:
          `sol` and `reverse_ppl`, with their intervals and their values for real text.
        """
        return self._distances(self._samples(texts, likelihood=False))

    def remoteness(self, texts: Sequence[str]) -> float:
        """Computes the one number that a search over a sampler's settings lowers.

        Args:
          texts: the samples. Empty ones are dropped.

        Returns:
          The product of SOL and reverse perplexity, so that neither is bought with the other.
          It is ten times as high for samples with one of the `FAULTS`, which could never win.
        """
        plain = self._samples(texts, likelihood=False)
        warnings = _warnings(
            self._statistics(plain), self.data, np.array(list(map(len, plain.rows)))
        )
        samples = self._beside_real_text(plain)
        product = math.prod(self._scores[name].measure(samples) or 0.0 for name in DISTANCES)
        return product * (_COST_OF_A_FAULT if any(w.startswith(FAULTS) for w in warnings) else 1)

    def _statistics(self, samples: Samples) -> Scores:
        """Computes every score but the gPPL."""
        rows, whole = samples.rows, self._tokens(samples.texts)
        entropies = np.array([metrics.entropy(row) for row in rows])
        return {
            "entropy": float(entropies.mean()),
            "entropy_interval": metrics.bootstrap(entropies, np.ones(len(rows))).tolist(),
            **{k: v for score in self._scores.values() for k, v in score.results(samples).items()},
            "num_samples": len(rows),
            "empty": len(samples.texts) - len(rows),
            "truncated": sum(len(row) > self.judge.context for row in whole),
        }

    def continued(self, prompts: Sequence[str], texts: Sequence[str]) -> Scores:
        """Scores continuations, which the judge reads after their prompts.

        Args:
          prompts: the prompt of each sample.
          texts: the continuation of each prompt.

        Returns:
          `gppl`, `gppl_interval` and `entropy`, of the continuations' tokens alone.

        Raises:
          NothingToScore: if no sample has both a prompt and a continuation to score.
        """
        before, after = (self.judge.tokenizer.encode(list(part)) for part in (prompts, texts))
        pairs = [(a, (a + b)[: self.judge.context]) for a, b in zip(before, after, strict=True)]
        if not (pairs := [(start, whole) for start, whole in pairs if 0 < len(start) < len(whole)]):
            raise NothingToScore("there is nothing to score: every continuation is empty")
        plain = Scorer(self.judge, "text")
        starts, wholes = (plain._judged(list(rows), True).nll for rows in zip(*pairs, strict=True))
        written = [whole[len(start) :] for start, whole in pairs]
        entropy = float(np.mean(list(map(metrics.entropy, written))))
        return _gppl(wholes - starts, np.array(list(map(len, written)))) | {"entropy": entropy}

    def _complete(self, samples: Samples) -> Scores:
        scores = _gppl(samples.judged.nll, samples.judged.counts) | self._statistics(samples)
        beside = ("entropy", "distinct", "recited")
        scores |= {f"data_{name}": self.data[name] for name in beside if name in self.data}
        scores["warnings"] = _warnings(scores, self.data, samples.judged.counts + 1)
        return scores | {"judge": self.judge.name, "protocol": self.protocol, "scoring": VERSION}

    def score(self, texts: Sequence[str]) -> Scores:
        """Computes every score of some samples.

        Args:
          texts: the samples. Empty ones are dropped, and long ones are cut to the judge's context.

        Returns:
          The scores by name, the 95% intervals of the main ones, and `warnings`.

        Raises:
          NothingToScore: if no sample has a second token.
        """
        return self._complete(self._beside_real_text(self._samples(texts)))

    def score_real_text(self) -> Scores:
        """Returns the scores of the reference, with the SOL and reverse perplexity of `real`."""
        reference, real = self._reference, self._real
        assert reference and real
        read_once = dataclasses.replace(real, read=lambda: real.judged)
        return self._complete(reference) | self._distances(read_once)
