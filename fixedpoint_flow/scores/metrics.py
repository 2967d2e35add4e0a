"""Statistics of token sequences that need no judge."""

import collections
from collections.abc import Sequence

import numpy as np

Tokens = Sequence[int]
SHARED_RUN = 8


def entropy(tokens: Tokens) -> float:
    """Computes the entropy of the token frequencies within one sample.

    Args:
      tokens: the token ids of the sample.

    Returns:
      The entropy in nats.
    """
    shares = np.unique(tokens, return_counts=True)[1] / len(tokens)
    return float(shares @ np.log(1 / shares))


def _grams(tokens: Tokens, n: int) -> list[tuple[int, ...]]:
    return list(zip(*(tokens[i:] for i in range(n)), strict=False))


def repetition(tokens: Tokens, n: int = 4) -> float:
    """Computes rep-n, which is one minus the share of a sample's n-grams that are distinct.

    Args:
      tokens: the token ids of the sample.
      n: the length of the n-grams.

    Returns:
      A value from 0 to 1. A sample shorter than n gives 0.
    """
    grams = _grams(tokens, n)
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def _precisions(samples: Sequence[Tokens], n: int) -> np.ndarray:
    """Computes each sample's clipped n-gram precision against the other samples.

    A sample shorter than n counts as one n-gram.
    """
    counts = [collections.Counter(_grams(tokens, n) or [tuple(tokens)]) for tokens in samples]
    top: dict[tuple[int, ...], tuple[int, int]] = {}
    for sample in counts:
        for gram, count in sample.items():
            first, second = top.get(gram, (0, 0))
            top[gram] = (count, first) if count > first else (first, max(count, second))
    matched = [sum(min(count, top[gram][1]) for gram, count in c.items()) for c in counts]
    return np.array(matched) / [sample.total() for sample in counts]


def self_bleu(samples: Sequence[Tokens]) -> float:
    """Computes self-BLEU, which rises as the samples resemble each other more.

    Args:
      samples: the token ids of each sample.

    Returns:
      The mean over samples of the geometric mean of their 1- to 4-gram precisions against the other
      samples, from 0 to 1.
    """
    return float(np.mean(np.prod([_precisions(samples, n) for n in range(1, 5)], axis=0) ** 0.25))


def shared(samples: Sequence[Tokens]) -> float:
    """Measures how much text the samples have in common, as a sign of mode collapse.

    Args:
      samples: the token ids of each sample.

    Returns:
      The mean share of a sample's 8-grams that another sample has too.
    """
    return float(_precisions(samples, SHARED_RUN).mean())


def bootstrap(totals: np.ndarray, weights: np.ndarray, draws: int = 1000) -> np.ndarray:
    """Estimates a 95% interval for `sum(totals) / sum(weights)` by resampling whole samples.

    Args:
      totals: each sample's part of the numerator, `[N]`.
      weights: each sample's part of the denominator, `[N]`.
      draws: the number of resamplings. Their seed is fixed.

    Returns:
      The lower and the upper end of the interval, `[2]`.
    """
    random = np.random.RandomState(0)
    picks = (random.randint(len(totals), size=len(totals)) for _ in range(draws))
    ratios = [totals[pick].sum() / weights[pick].sum() for pick in picks if weights[pick].any()]
    return np.quantile(ratios, [0.025, 0.975])
