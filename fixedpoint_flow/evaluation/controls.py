"""Samples that take no training: real text, and unigram and bigram models of it."""

import numpy as np

from fixedpoint_flow.data.packing import Corpus

NAMES = ("data", "unigram", "bigram")
_COUNTED_TOKENS = 2**25


def control_rows(name: str, corpus: Corpus, count: int, seed: int) -> np.ndarray:
    """Token rows of a control. `data` has fewer than `count` where little text is held out."""
    if name == "data":
        return corpus.held_out_rows(count)
    random = np.random.RandomState(seed)
    stream = np.asarray(corpus.store.train[:_COUNTED_TOKENS])
    usable = np.isin(stream, corpus.vocabulary())
    rows = random.choice(stream[usable], (count, corpus.length)).astype(np.int32)
    pairs = np.flatnonzero(usable[:-1] & usable[1:])
    if name == "bigram" and len(pairs):
        pairs = pairs[np.argsort(stream[pairs], kind="stable")]
        firsts, seconds = stream[pairs].astype(np.int32), stream[pairs + 1]
        for i in range(1, corpus.length):
            # Follow a random occurrence of the last token. One with no successor starts afresh.
            low, high = (
                np.searchsorted(firsts, rows[:, i - 1], side) for side in ("left", "right")
            )
            seen = high > low
            rows[seen, i] = seconds[random.randint(low[seen], high[seen])]
    return rows
