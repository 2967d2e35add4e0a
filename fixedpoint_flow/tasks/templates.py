"""Prompts with gaps, which are marked as `___`, or as `___{3}` for a gap of three tokens.

A longer run of underscores is ordinary text.
"""

import re
from typing import NamedTuple, Self

from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import MOST

MARK = "___"
_GAP = re.compile(r"(?<!_)___(?!_)(?:\{(\d+)\})?")


def has_gaps(text: str) -> bool:
    """Tells whether a text has the mark of a gap.

    Args:
      text: a prompt or a suffix.

    Returns:
      True if it has exactly three underscores in a row.
    """
    return bool(_GAP.search(text))


class Template(NamedTuple):
    """A text with K gaps.

    Attributes:
      parts: the K + 1 texts before, between and after the gaps.
      sizes: the number of tokens in each gap; None for an open gap, whose size is not given.
    """

    parts: list[str]
    sizes: list[int | None]

    @classmethod
    def of(cls, prompt: str, suffix: str) -> Self | None:
        """Finds the gaps in a request.

        Args:
          prompt: the text to start with.
          suffix: the text to end with, after an open gap.

        Returns:
          The template; None if neither text has a mark.
        """
        if not (has_gaps(prompt) or has_gaps(suffix)):
            return None
        pieces = _GAP.split(prompt) + ([None, *_GAP.split(suffix)] if suffix else [])
        sizes = [None if size is None else int(size) for size in pieces[1::2]]
        if any(size is not None and not 0 < size <= MOST for size in sizes):
            raise UserError(f"a gap in {prompt[:40]!r} must have from 1 to {MOST} tokens")
        return cls(pieces[::2], sizes)

    @property
    def is_open(self) -> bool:
        """Whether some gap has no size, so that the text fills its row."""
        return None in self.sizes

    def sizes_within(self, room: int) -> list[int]:
        """Shares the free positions of a row among the open gaps.

        Args:
          room: the number of positions that the parts leave.

        Returns:
          The number of tokens in each gap, which is at least 1.
        """
        count = self.sizes.count(None)
        each, extra = divmod(room - sum(filter(None, self.sizes)), max(count, 1))
        shares = iter([max(each + (number < extra), 1) for number in range(count)])
        return [size or next(shares) for size in self.sizes]

    def filled(self, fills: list[str]) -> tuple[str, list[str]]:
        """Puts a model's words in the gaps.

        Args:
          fills: the decoded tokens of each gap.

        Returns:
          The whole text, and each fill without the spaces that the parts beside it already have.
        """
        text, kept = self.parts[0], []
        for fill, after in zip(fills, self.parts[1:], strict=True):
            fill = fill.lstrip(" ") if text[-1:].isspace() else fill
            kept.append(fill.rstrip(" ") if after[:1].isspace() else fill)
            text += kept[-1] + after
        return text, kept
