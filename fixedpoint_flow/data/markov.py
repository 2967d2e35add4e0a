"""A small Markov chain over made-up words: text whose true distribution is known."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fixedpoint_flow.data.tokenizer import Tokenizer

NAME = "markov"
WORDS = tuple(consonant + vowel for consonant in "bdklmr" for vowel in "aeio")


class Chain(NamedTuple):
    """A stationary chain: `start` `[V]` is left unchanged by `transitions` `[V, V]`."""

    start: np.ndarray
    transitions: np.ndarray

    @classmethod
    def of(cls, transitions: np.ndarray) -> "Chain":
        """The chain with these transition probabilities, all positive."""
        return cls(np.linalg.matrix_power(transitions, 1024)[0], transitions)

    def sample(self, seed: int, count: int, length: int) -> np.ndarray:
        """`[count, length]` states."""
        uniform = np.random.RandomState(seed).random_sample((length, count, 1))
        states, weights = [], self.start
        for draw in uniform:
            states.append((draw > np.cumsum(weights, axis=-1)[..., :-1]).sum(-1))
            weights = self.transitions[states[-1]]
        return np.stack(states, axis=1)

    def nll(self, states: np.ndarray) -> np.ndarray:
        """The exact negative log-likelihood of each state of `[..., L]` after the first."""
        return np.asarray(-np.log(self.transitions[states[..., :-1], states[..., 1:]]))


def chain() -> Chain:
    """The `markov` source's chain: each word has three likely successors, and any is possible."""
    random = np.random.RandomState(0)
    transitions = np.full((len(WORDS), len(WORDS)), 0.05 / len(WORDS))
    for row in transitions:
        row[random.choice(len(WORDS), 3, replace=False)] += (0.5, 0.3, 0.15)
    return Chain.of(transitions)


def tokenizer() -> Tokenizer:
    """Word i is state i."""
    return Tokenizer.of_words(WORDS)


def documents() -> Iterator[str]:
    """200 walks of 1,024 words."""
    return (" ".join(WORDS[state] for state in walk) for walk in chain().sample(1, 200, 1024))
