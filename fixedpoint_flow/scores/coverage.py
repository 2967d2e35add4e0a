"""Reverse perplexity: how well an n-gram model of the samples predicts real text."""

import math
from collections.abc import Sequence

import numpy as np

from fixedpoint_flow.scores.base import Limit, Samples
from fixedpoint_flow.scores.distance import GROUPS, Chosen, Distance

_ORDER, _DISCOUNT = 3, 0.75
Rows = Sequence[Sequence[int]]


def _grams(rows: Rows, base: int) -> list[np.ndarray]:
    """Returns, for each order n, the n-gram that ends at each token as a number; -1 if none."""
    tokens = np.concatenate(rows).astype(np.int64)
    places = np.concatenate([np.arange(len(row)) for row in rows])
    found = [tokens]
    for before in range(1, _ORDER):
        found.append(np.where(places >= before, np.roll(found[-1], 1) * base + tokens, -1))
    return found


def _occurrences(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Counts how often each value occurs in a sorted array."""
    return among.searchsorted(values, "right") - among.searchsorted(values)


def trigram_nll(fitted: Rows, tested: Rows, vocab_size: int) -> np.ndarray:
    """Fits an interpolated trigram model to some rows, and scores the tokens of others.

    Each order takes an absolute discount of 0.75 from its counts, and gives that mass to the order
    below. Below the unigram model lies the uniform distribution.

    Args:
      fitted: the token ids of the rows to count.
      tested: the token ids of the rows to score.
      vocab_size: the number of possible tokens.

    Returns:
      The negative log-likelihood of every token of `tested`, in nats.
    """
    chance = np.full(sum(map(len, tested)), 1 / vocab_size)
    for known, asked in zip(_grams(fitted, vocab_size), _grams(tested, vocab_size), strict=True):
        known, context = np.sort(known[known >= 0]), asked // vocab_size
        total = _occurrences(context, known // vocab_size)
        kinds = _occurrences(context, np.unique(known) // vocab_size)
        mass = np.maximum(_occurrences(asked, known) - _DISCOUNT, 0) + _DISCOUNT * kinds * chance
        chance = np.where(total > 0, mass / np.maximum(total, 1), chance)
    return np.asarray(-np.log(chance))


def _nll(fitted: Chosen, tested: Chosen) -> np.ndarray:
    first, second = ([samples.rows[i] for i in places] for samples, places in (fitted, tested))
    return trigram_nll(first, second, fitted.samples.vocab_size)


class ReversePerplexity(Distance):
    """The perplexity of the reference under a trigram model of the samples.

    It rises when the samples leave out what real text has, and it needs no judge.
    """

    name, label = "reverse_ppl", "reverse perplexity"
    limit = Limit(
        "low coverage: the reverse perplexity is {:.4g}, where real text has {:.4g}",
        margin=0.0,
        without_data=math.inf,
        factor=1.5,
    )

    def scored(self, samples: Samples) -> Chosen:
        """Counts no more samples than there are real texts to set beside them."""
        if samples.real:
            return Chosen.first(samples, len(samples.real.rows))
        assert samples.reference
        return Chosen.first(samples, len(Chosen.first(samples.reference).without_group(0).places))

    def between(self, own: Chosen, reference: Chosen, *, roughly: bool = False) -> float:
        return math.exp(_nll(own, reference).mean())

    def within(self, reference: Chosen, count: int) -> float:
        """Scores each group of the reference by a model of `count` texts from its other groups."""
        nll = []
        for number in range(min(GROUPS, len(reference.places))):
            rest = reference.without_group(number)
            nll.append(_nll(rest._replace(places=rest.places[:count]), reference.group(number)))
        return math.exp(np.concatenate(nll).mean())
