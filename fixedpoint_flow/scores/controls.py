"""Samples that need no network: n-gram models of the training text."""

from typing import NamedTuple

import numpy as np

from fixedpoint_flow.tasks.corpus import Corpus

DATA = "data"
ORDERS = {"unigram": 1, "bigram": 2, "trigram": 3}
NAMES = (DATA, *ORDERS)
_COUNTED_TOKENS, _MOST_DRAWS = 2**25, 64


class _Counts(NamedTuple):
    """The n-grams of one order.

    Attributes:
      grams: each n-gram as a number in base V, in increasing order.
      shares: each one's count over the largest count of its context. In a running sum of these, no
        context is lost to rounding.
    """

    grams: np.ndarray
    shares: np.ndarray


def _counted(occurrences: np.ndarray, base: int) -> _Counts:
    grams, counts = np.unique(occurrences, return_counts=True)
    _, starts, context = np.unique(grams // base, return_index=True, return_inverse=True)
    return _Counts(grams, counts / np.maximum.reduceat(counts, starts)[context])


class NGrams:
    """The unigram, bigram and trigram models of a corpus's training data.

    A token is drawn with a probability proportional to `count ** (1 / temperature)`. Where a
    context never occurs in the data, the model backs off to a shorter one.
    """

    def __init__(self, corpus: Corpus):
        self._length, self._base = corpus.length, corpus.store.tokenizer.size
        self._end = corpus.store.tokenizer.end if corpus.task.has_examples else None
        stream = np.asarray(corpus.split.train[:_COUNTED_TOKENS], np.int64)
        usable = np.isin(stream, corpus.vocabulary())
        grams, whole, self._orders = stream, usable, []
        for n in ORDERS.values():
            self._orders.append(_counted(grams[whole], self._base))
            grams, whole = grams[:-1] * self._base + stream[n:], whole[:-1] & usable[n:]

    def sample(
        self,
        n: int,
        count: int,
        seed: int,
        temperature: float = 1.0,
        frequency_penalty: float = 0.0,
    ) -> np.ndarray:
        """Samples rows from one of the models.

        Args:
          n: the order of the model: 1, 2 or 3.
          count: the number of rows.
          seed: the random seed.
          temperature: the sampling temperature.
          frequency_penalty: lowers a token's logit by this much for each time that it is in the
            row already. It works by rejection, and a 64th draw is kept whatever it is.

        Returns:
          The tokenizer's tokens, `[count, L]`, where L is the corpus's row length.
        """
        random = np.random.RandomState(seed)
        orders = [order for order in self._orders[:n] if len(order.grams)]
        sums = [np.append(0, np.cumsum(order.shares ** (1 / temperature))) for order in orders]

        def next_tokens(before: np.ndarray) -> np.ndarray:
            tokens, uniform = np.zeros(len(before), np.int64), random.random_sample(len(before))
            usable = orders[: before.shape[1] + 1]
            for known, (order, total) in enumerate(zip(usable, sums, strict=False)):
                first = before[:, before.shape[1] - known :] @ self._base ** np.arange(known, 0, -1)
                low, high = np.searchsorted(order.grams, [first, first + self._base])
                level = total[low] + uniform * (total[high] - total[low])
                drawn = np.minimum(np.searchsorted(total, level, "right") - 1, high - 1)
                tokens[high > low] = order.grams[drawn[high > low]] % self._base
            return tokens

        start = int(self._end is not None)  # A whole example follows an end-of-text.
        rows = np.full((count, start + self._length), self._end or 0, np.int64)
        for i in range(start, start + self._length):
            open_rows = np.arange(count)
            for _ in range(_MOST_DRAWS):
                rows[open_rows, i] = next_tokens(rows[open_rows, :i])
                repeats = (rows[open_rows, :i] == rows[open_rows, i, None]).sum(axis=1)
                is_kept = random.random_sample(len(open_rows)) < np.exp(
                    -frequency_penalty * repeats
                )
                if not len(open_rows := open_rows[~is_kept]):
                    break
        rows = rows[:, start:].astype(np.int32)
        return (
            rows
            if self._end is None
            else np.where(np.cumsum(rows == self._end, 1), self._end, rows)
        )
