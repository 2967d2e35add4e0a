"""A small Markov chain over made-up words: text whose true distribution is known."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fixedpoint_flow.data.tokenizer import Tokenizer

NAME = "markov"
WORDS = tuple(consonant + vowel for consonant in "bdklmr" for vowel in "aeio")


class Chain(NamedTuple):
    """Holds a stationary Markov chain over `V` states.

    Attributes:
      start: the distribution `[V]` of the first state, which a transition leaves unchanged.
      transitions: `[V, V]`, whose row i is the distribution of the state after state i.
    """

    start: np.ndarray
    transitions: np.ndarray

    @classmethod
    def of(cls, transitions: np.ndarray) -> "Chain":
        """Builds the stationary chain with given transition probabilities.

        Args:
          transitions: `[V, V]`, all positive, with rows that sum to one.

        Returns:
          The chain, which starts in its stationary distribution.
        """
        return cls(np.linalg.matrix_power(transitions, 1024)[0], transitions)

    def sample(self, seed: int, count: int, length: int) -> np.ndarray:
        """Draws independent walks of the chain.

        Args:
          seed: the seed of NumPy's generator.
          count: the number of walks.
          length: the states in each walk.

        Returns:
          Integer states `[count, length]`.
        """
        uniform = np.random.RandomState(seed).random_sample((length, count, 1))
        states, weights = [], self.start
        for draw in uniform:
            states.append((draw > np.cumsum(weights, axis=-1)[..., :-1]).sum(-1))
            weights = self.transitions[states[-1]]
        return np.stack(states, axis=1)

    def nll(self, states: np.ndarray) -> np.ndarray:
        """Computes the exact negative log-likelihood of each state, given the state before.

        Args:
          states: integer walks `[..., L]`.

        Returns:
          Nats `[..., L - 1]`, for every state but the first.
        """
        return np.asarray(-np.log(self.transitions[states[..., :-1], states[..., 1:]]))


def chain() -> Chain:
    """Returns the `markov` source's chain. A word has three likely successors; any is possible."""
    random = np.random.RandomState(0)
    transitions = np.full((len(WORDS), len(WORDS)), 0.05 / len(WORDS))
    for row in transitions:
        row[random.choice(len(WORDS), 3, replace=False)] += (0.5, 0.3, 0.15)
    return Chain.of(transitions)


def tokenizer() -> Tokenizer:
    """Returns the tokenizer in which token i is the word of state i."""
    return Tokenizer.of_words(WORDS)


def documents() -> Iterator[str]:
    """Returns the `markov` source's documents: 200 fixed walks of 1,024 words."""
    return (" ".join(WORDS[state] for state in walk) for walk in chain().sample(1, 200, 1024))
