"""The part of a tokenizer's vocabulary that one model knows."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from fixedpoint_flow.data.spelling import Speller
from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.support.errors import UserError


class Vocabulary:
    """Converts between a tokenizer's *tokens* and a model's *ids*, which count from 0 to V - 1.

    Attributes:
      tokens: the token of each id, `[V]`.
    """

    def __init__(self, tokens: np.ndarray, load_tokenizer: Callable[[], Tokenizer]):
        self.tokens, self._load_tokenizer = tokens, load_tokenizer
        self._order = np.argsort(tokens)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer, which is loaded on first use."""
        return self._load_tokenizer()

    @functools.cached_property
    def speller(self) -> Speller:
        """A speller that writes any text with these tokens alone."""
        return Speller(self.tokenizer, self.tokens)

    @functools.cached_property
    def id_of(self) -> dict[int, int]:
        """The model's id of each token that it knows."""
        return {token: i for i, token in enumerate(self.tokens.tolist())}

    @property
    def end(self) -> int:
        """The model's id of end-of-text."""
        return int(self.ids(np.array([self.tokenizer.end]))[0])

    def has(self, tokens: Sequence[int] | np.ndarray) -> bool:
        """Tells whether the model knows some tokens.

        Args:
          tokens: tokens of the tokenizer, in any shape.

        Returns:
          True if there is at least one token, and the model has an id for each.
        """
        return bool(len(tokens) and np.isin(tokens, self.tokens).all())

    def ids(self, tokens: np.ndarray) -> np.ndarray:
        """Converts tokens to the model's ids.

        Args:
          tokens: tokens of the tokenizer, in any shape.

        Returns:
          The ids, in the same shape.

        Raises:
          UserError: if the model does not know one of the tokens.
        """
        order = self._order
        ids = order[np.searchsorted(self.tokens, tokens, sorter=order) % len(order)]
        if len(unknown := np.asarray(tokens)[self.tokens[ids] != tokens]):
            token = int(unknown[0])
            text = self.tokenizer.decode([[token]])[0] if 0 <= token < self.tokenizer.size else ""
            spelt = f" ({text!r})" if text else ""
            raise UserError(
                f"token {token}{spelt} is outside this run's vocabulary of {len(self.tokens):,}, "
                "which holds only the tokens of the text that it was trained on"
            )
        return np.asarray(ids, np.int32)
