"""Scoring texts, with warnings where the scores should not be trusted."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.scores import metrics
from fixedpoint_flow.scores.base import Samples, Score
from fixedpoint_flow.scores.judge import Judge
from fixedpoint_flow.support import kinds
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json

PROTOCOLS = ("paper", "text")
Scores = Json

VERSION = 2
"""The value of `scoring` in each result. It rises when a score of the same samples would change."""

EACH = "each"
"""The key of the table `[N, 4]` of per-sample scores.

A row holds a sample's negative log-likelihood, its count of scored tokens, its entropy and a 1. The
row of an empty sample is all zeros.
"""

_ENTROPY_BELOW_DATA, _ENTROPY_BELOW_PROSE = 0.2, 0.45


class NothingToScore(UserError):
    """The error for samples of which none has a token that the judge could score."""


def _prose_entropy(lengths: np.ndarray) -> float:
    """Estimates the entropy of English in GPT-2 tokens: 3.3 at 32 tokens, and 5.44 at 1024."""
    return float(np.mean(np.log(lengths) - 0.0045 * np.log(lengths) ** 3))


def _warnings(scores: Scores, data: Scores | None, lengths: np.ndarray) -> list[str]:
    found = []
    usual = data["entropy"] if data else _prose_entropy(lengths)
    if scores["entropy"] < usual - (_ENTROPY_BELOW_DATA if data else _ENTROPY_BELOW_PROSE):
        source = "the data" if data else "English of this length"
        found.append(f"low entropy: {scores['entropy']:.2f}, where {source} has {usual:.2f}")
    for name, score in kinds.of(Score).items():
        if not (score.limit and name in scores):
            continue
        most = (
            data[name] + score.limit.margin if data and name in data else score.limit.without_data
        )
        if scores[name] > most:
            found.append(score.limit.message.format(scores[name]))
    return found


def _gppl(nll: np.ndarray, counts: np.ndarray) -> Scores:
    return {
        "gppl": float(np.exp(nll.sum() / counts.sum())),
        "gppl_interval": np.exp(metrics.bootstrap(nll, counts)).tolist(),
    }


def on_frontier(frontier: Sequence[Scores], target: float) -> Scores:
    """Interpolates the gPPL at a target entropy.

    Args:
      frontier: the scores of several sampler settings, each with its `entropy` and `gppl`.
      target: the entropy to reach.

    Returns:
      `matched_gppl`, `matched_entropy` and `matched`. Where no two points bracket the target, the
      first two are those of the nearest point, and `matched` is False.
    """
    entropy, gppl = metrics.at_entropy(((p["entropy"], p["gppl"]) for p in frontier), target)
    return {"matched_gppl": gppl, "matched_entropy": entropy, "matched": entropy == target}


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Scores samples under one judge and protocol.

    Attributes:
      judge: the model that gives the likelihoods. Statistics count the tokens of its tokenizer.
      protocol: "text", or "paper", which also scores end-of-text after each text but the longest.
      reference: real texts of the samples' length. They set the level of the warnings.
      training: the training text's tokenizer and token stream, to look for copying.
      mauve: whether to also compare the judge's features of the samples and of the reference.
    """

    judge: Judge
    protocol: str = "paper"
    reference: Sequence[str] = ()
    training: tuple[Tokenizer, np.ndarray] | None = None
    mauve: bool = False

    def __post_init__(self) -> None:
        _ = self._scores  # Fails early if a score's library is missing.

    @functools.cached_property
    def _scores(self) -> dict[str, Score]:
        asked, known = {"mauve": self.mauve}, kinds.of(Score).items()
        return {name: score() for name, score in known if asked.get(name, not score.is_optional)}

    @functools.cached_property
    def _copy_index(self) -> metrics.CopyIndex:
        assert self.training
        return metrics.CopyIndex(self.training[1])

    def _copied(self, texts: Sequence[str]) -> float:
        assert self.training
        return self._copy_index.copied(self.training[0].encode(texts))

    def _samples(
        self, texts: Sequence[str], reference: Samples | None, features: np.ndarray | None = None
    ) -> Samples:
        rows = [row[: self.judge.context] for row in self._tokens(texts)]

        def read_features() -> np.ndarray:
            return self._read(rows)[2] if features is None else features

        return Samples(
            texts, rows, read_features, self._copied if self.training else None, reference
        )

    @functools.cached_property
    def _real(self) -> Samples | None:
        return self._samples(self.reference, None) if self.reference else None

    @functools.cached_property
    def data(self) -> Scores | None:
        """The statistics of the reference texts, or None if there are none."""
        return self._statistics(self._real) if self._real else None

    def _tokens(self, texts: Sequence[str]) -> list[list[int]]:
        if not (filled := [text for text in texts if text.strip()]):
            raise NothingToScore("there is nothing to score: every sample is empty")
        return self.judge.tokenizer.encode(filled)

    def entropy(self, texts: Sequence[str]) -> float:
        """Computes the entropy alone, which needs no pass of the judge.

        Args:
          texts: the samples. Empty ones are dropped.

        Returns:
          The mean entropy of a text's tokens.
        """
        rows = self._tokens(texts)
        return float(np.mean([metrics.entropy(row[: self.judge.context]) for row in rows]))

    def _statistics(self, samples: Samples) -> Scores:
        """Computes every score but the gPPL. Empty texts are dropped, and long ones are cut."""
        rows, whole = samples.rows, self._tokens(samples.texts)
        entropies = np.array([metrics.entropy(row) for row in rows])
        found = {name: score.measure(samples) for name, score in self._scores.items()}
        return {
            "entropy": float(entropies.mean()),
            "entropy_interval": metrics.bootstrap(entropies, np.ones(len(rows))).tolist(),
            **{name: value for name, value in found.items() if value is not None},
            "num_samples": len(rows),
            "empty": len(samples.texts) - len(rows),
            "truncated": sum(len(row) > self.judge.context for row in whole),
        }

    def _read(self, rows: list[list[int]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each text's negative log-likelihood, count of scored tokens, and features."""
        rows = [row[: self.judge.context] for row in rows]
        if self.protocol == "paper" and self.judge.knows_end:
            longest = max(map(len, rows))
            rows = [row + [self.judge.tokenizer.end] * (len(row) < longest) for row in rows]
        counts = np.array([len(row) - 1 for row in rows])
        if not counts.any():
            raise NothingToScore("there is nothing to score: no sample has a second token")
        nll, features = self.judge.read(rows)
        return nll, counts, features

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
        starts, wholes = zip(*pairs, strict=True)
        nll = self.judge.read(wholes)[0] - self.judge.read(starts)[0]
        written = [whole[len(start) :] for start, whole in pairs]
        counts = np.array([len(row) for row in written])
        return _gppl(nll, counts) | {"entropy": float(np.mean(list(map(metrics.entropy, written))))}

    def score(self, texts: Sequence[str], *, each: bool = False) -> Scores:
        """Computes every score of some samples.

        Args:
          texts: the samples. Empty ones are dropped, and long ones are cut to the judge's context.
          each: whether to add the table of per-sample scores, under the key `EACH`.

        Returns:
          The gPPL and the entropy with their 95% intervals, the other scores, and `warnings`.

        Raises:
          NothingToScore: if no sample has a second token.
        """
        nll, counts, features = self._read(rows := self._tokens(texts))
        scores = _gppl(nll, counts) | self._statistics(self._samples(texts, self._real, features))
        if each:
            table, filled = np.zeros((len(texts), 4)), [bool(text.strip()) for text in texts]
            entropies = [metrics.entropy(row[: self.judge.context]) for row in rows]
            table[filled] = np.transpose([nll, counts, entropies, np.ones(len(rows))])
            scores[EACH] = table.tolist()
        if self.data:
            scores |= {f"data_{name}": self.data[name] for name in ("entropy", "distinct")}
        scores["warnings"] = _warnings(scores, self.data, counts + 1)
        return scores | {"judge": self.judge.name, "protocol": self.protocol, "scoring": VERSION}
