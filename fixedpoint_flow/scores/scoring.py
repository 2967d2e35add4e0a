"""From texts to scores, and to warnings where the scores should not be believed."""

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
"""Stands in each result, as `scoring`. It rises when a score of the same samples would change."""

EACH = "each"
"""For each sample: its negative log-likelihood, tokens charged and entropy, and 1; or zeros."""

_ENTROPY_BELOW_DATA, _ENTROPY_BELOW_PROSE = 0.2, 0.45


class NothingToScore(UserError):
    """No sample has a token that the judge could charge."""


def _prose_entropy(lengths: np.ndarray) -> float:
    """A curve through the entropy of English in GPT-2 tokens: 3.3 at 32 tokens, 5.44 at 1024."""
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
    """gPPL at the entropy `target`. Where no two points bracket it, the nearest, marked as such."""
    entropy, gppl = metrics.at_entropy(((p["entropy"], p["gppl"]) for p in frontier), target)
    return {"matched_gppl": gppl, "matched_entropy": entropy, "matched": entropy == target}


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Scores samples under one judge and protocol.

    Attributes:
      judge: gives the likelihoods, and its tokens are those that every statistic counts.
      protocol: "paper" also charges end-of-text to each text shorter than the longest.
      reference: real texts of the samples' length. They set the level of the warnings.
      training: the training text's tokenizer and token stream, to look for copying.
      mauve: also compare the judge's features of the samples and of the reference.
    """

    judge: Judge
    protocol: str = "paper"
    reference: Sequence[str] = ()
    training: tuple[Tokenizer, np.ndarray] | None = None
    mauve: bool = False

    def __post_init__(self) -> None:
        _ = self._scores  # A score refuses at once if its library is missing.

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
        """The statistics of the reference; None without one."""
        return self._statistics(self._real) if self._real else None

    def _tokens(self, texts: Sequence[str]) -> list[list[int]]:
        if not (filled := [text for text in texts if text.strip()]):
            raise NothingToScore("there is nothing to score: every sample is empty")
        return self.judge.tokenizer.encode(filled)

    def entropy(self, texts: Sequence[str]) -> float:
        """The mean entropy alone, which is quick to find."""
        rows = self._tokens(texts)
        return float(np.mean([metrics.entropy(row[: self.judge.context]) for row in rows]))

    def _statistics(self, samples: Samples) -> Scores:
        """Computes all but the gPPL. Empty texts are dropped, and long ones are cut."""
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
        """Each text's negative log-likelihood, the tokens that it covers, and its features."""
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
        """The gPPL and entropy of the texts alone, where the judge has read each one's prompt."""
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
        """gPPL with its 95% interval, the `statistics`, and `warnings`; and `EACH` if asked."""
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
