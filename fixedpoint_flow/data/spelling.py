"""Spelling any text with a part of a tokenizer's vocabulary, such as the one that a run knows."""

import functools
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fixedpoint_flow.data.tokenizer import BROKEN, Tokenizer

_WORDS = re.compile(r"\s*\S+|\s+")
_PLAINER = {
    **dict.fromkeys("‘’‚ʼ`´", "'"),
    **dict.fromkeys("“”„«»", '"'),
    **dict.fromkeys("‐‑‒–—−", "-"),
}


class Spelling(NamedTuple):
    """Holds the result of spelling a text.

    Attributes:
      tokens: the tokenizer's ids.
      lost: the characters of the text that no token stands for.
    """

    tokens: list[int]
    lost: str = ""


def _stand_ins(character: str) -> Iterator[str]:
    """Yields texts to read in place of a character that has no token, the nearest first."""
    decomposed = unicodedata.normalize("NFKD", character)
    yield _PLAINER.get(character, " " if character.isspace() else character)
    yield "".join(part for part in decomposed if not unicodedata.combining(part))
    yield character.swapcase()


class Speller:
    """Spells text with a part of a tokenizer's vocabulary.

    Args:
      tokenizer: the full tokenizer.
      vocabulary: the ids `[V]` that may be used. The unknown token is never used.
    """

    def __init__(self, tokenizer: Tokenizer, vocabulary: np.ndarray):
        self._tokenizer, self._known = tokenizer, set(vocabulary.tolist())
        self._known.discard(tokenizer.unknown)

    @functools.cached_property
    def pieces(self) -> dict[int, str]:
        """Returns, for each usable token, the text that the token adds after another token."""
        tokens = sorted(self._known)
        return dict(zip(tokens, self._tokenizer.pieces(tokens), strict=True))

    @functools.cached_property
    def joins_spaces(self) -> bool:
        """Returns whether a space belongs to the token of the word after it, as in GPT-2."""
        return any(piece[:1] == " " and piece[1:2].isalpha() for piece in self.pieces.values())

    @functools.cached_property
    def _by_piece(self) -> dict[str, int]:
        return {p: token for token, p in self.pieces.items() if p and BROKEN not in p}

    @functools.cached_property
    def _longest_piece(self) -> int:
        return max(map(len, self._by_piece), default=0)

    def _usual(self, text: str, after: str = "") -> list[int] | None:
        """Returns the usual tokens of `text` following `after`, or None if any is unusable."""
        context, tokens = self._tokenizer.encode([after, after + text])
        return tokens[len(context) :] if self._known.issuperset(tokens[len(context) :]) else None

    def _in_pieces(self, text: str) -> Spelling:
        """Returns the spelling that loses the fewest characters and then has the fewest tokens."""
        best = [Spelling([])]
        for end in range(1, len(text) + 1):
            ways = [best[-1]._replace(lost=best[-1].lost + text[end - 1])]
            for start in range(max(end - self._longest_piece, 0), end):
                if (token := self._by_piece.get(text[start:end])) is not None:
                    ways.append(best[start]._replace(tokens=[*best[start].tokens, token]))
            best.append(min(ways, key=lambda way: (len(way.lost), len(way.tokens))))
        return best[-1]

    def _readable(self, character: str) -> str:
        alike = (text for text in _stand_ins(character) if not self._in_pieces(text).lost)
        return next(alike, character)

    def _word(self, word: str) -> Spelling:
        after = "a" if word[0].isspace() else ""
        if (tokens := self._usual(word, after)) is not None:
            return Spelling(tokens)
        if not (found := self._in_pieces(word)).lost:
            return found
        plainer = "".join(self._readable(c) if c in found.lost else c for c in word)
        tokens = self._usual(plainer, after)
        return self._in_pieces(plainer) if tokens is None else Spelling(tokens)

    def spell(self, text: str, *, may_add_space: bool = False) -> Spelling:
        """Spells a text with the tokenizer's own tokens where usable, and else with smaller ones.

        A character that has no token is read as a plainer one, such as e for é, or else left out.

        Args:
          text: any text.
          may_add_space: whether a space may be put before the text, if that gives usable tokens.

        Returns:
          The tokens, and the characters other than white space that were left out.
        """
        if (tokens := self._usual(text)) is not None:
            return Spelling(tokens)
        first, *others = _WORDS.findall(text)
        starts = [first, f" {first}"] if may_add_space and self.joins_spaces else [first]
        start = min(map(self._word, starts), key=lambda way: (len(way.lost), len(way.tokens)))
        words = [start, *map(self._word, others)]
        lost = "".join(word.lost for word in words)
        return Spelling([token for word in words for token in word.tokens], "".join(lost.split()))
