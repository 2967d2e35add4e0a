"""Converting the prompts that users type to rows with known positions, and rows back to text."""

import functools
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fixedpoint_flow.data import formats
from fixedpoint_flow.data.spelling import Spelling
from fixedpoint_flow.data.tokenizer import BROKEN
from fixedpoint_flow.data.vocabulary import Vocabulary
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.templates import MARK, Template, has_gaps

_BEFORE_A_WORD, _AFTER_A_WORD = "(“$", " \t.,;:!?)”"
HOLE = -1
"""Stands among known ids for a position that the model writes."""

UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


class Ends(NamedTuple):
    """The known parts of one text.

    Attributes:
      before: the model's ids at the start of the row, with `HOLE` for each position of a gap.
      after: its ids at the end of the row.
      lost: the typed characters that have no token, and are left out.
    """

    before: list[int]
    after: list[int]
    lost: str


class Canvas(NamedTuple):
    """Rows for a model to complete.

    Attributes:
      ids: the model's ids `[N, L]`. Only the known ones are read.
      known: a boolean mask `[N, L]` of the positions that are given.
    """

    ids: np.ndarray
    known: np.ndarray


def _is_of_a_word(character: str) -> bool:
    """Tells whether a character is a letter or digit of a script with spaces between its words."""
    return character.isalnum() and not unicodedata.name(character, "").startswith(UNSPACED)


def _runs_on(prompt: str, first: str) -> bool:
    return bool(first.strip()) if prompt[-1].isspace() else first.isalnum() or first == BROKEN


class Prompting:
    """How one model continues a prompt, fills its gaps, or fills the gap before a suffix.

    A task whose prompts mean something else overrides these rules.

    Attributes:
      vocabulary: the model's vocabulary.
      length: the length of the rows that the model was trained on.
      ends: `ends(prompt, suffix, length)` gives the `Ends` of a text, and remembers them.
      needs_prompt: whether the model can write only after a prompt.
      can_lengthen: whether a longer row would make room for a long prompt.
    """

    needs_prompt = False
    can_lengthen = True

    def __init__(self, vocabulary: Vocabulary, length: int, has_edges: bool):
        self.vocabulary, self.length, self._has_edges = vocabulary, length, has_edges
        self.ends = functools.cache(self._read)

    @functools.cached_property
    def edge(self) -> list[int]:
        """The ids at either end of every row: that of end-of-text, or none."""
        has_edge = self._has_edges and self.vocabulary.has([self.vocabulary.tokenizer.end])
        return [self.vocabulary.end] if has_edge else []

    @property
    def end(self) -> int | None:
        """The id after which `finished` clears a row, or None if a text fills its row."""
        return None

    def mask_for(self, prompt: str, suffix: str) -> str:
        """Names the kind of prompt that a request is.

        Args:
          prompt: the text to start with.
          suffix: the text to end with.

        Returns:
          The name of the mask that the model must know; empty if nothing is given.
        """
        return "gap" if suffix or has_gaps(prompt) else "prefix" if prompt else ""

    def _spelt(self, text: str, is_prompt: bool) -> Spelling:
        """Spells a text in ids, with end-of-text for a line break if the model lacks breaks."""
        vocabulary, tokenizer = self.vocabulary, self.vocabulary.tokenizer
        has_break = vocabulary.has(tokenizer.encode(["\n"])[0])
        lines = text.split("\n") if vocabulary.has([tokenizer.end]) and not has_break else [text]
        spelt = [
            vocabulary.speller.spell(line, may_add_space=is_prompt or number > 0)
            for number, line in enumerate(lines)
        ]
        tokens = [token for line in spelt for token in [tokenizer.end, *line.tokens]][1:]
        ids = vocabulary.ids(np.array(tokens, int)).tolist()
        return Spelling(ids, "".join(line.lost for line in spelt))

    def _around_gaps(self, template: Template, length: int) -> tuple[Ends, list[slice]]:
        """Lays out a text with gaps, and returns where each gap lies in the row."""
        *early, last = template.parts
        if self.vocabulary.speller.joins_spaces:
            early = [part.rstrip(" \t") for part in early]
        spelt = [self._spelt(part, not number) for number, part in enumerate([*early, last])]
        parts = [part.tokens for part in spelt]
        parts[0], parts[-1] = self.edge + parts[0], parts[-1] + self.edge * template.is_open
        sizes, row, spans = template.sizes_within(length - sum(map(len, parts))), parts[0], []
        for size, part in zip(sizes, parts[1:], strict=True):
            spans.append(slice(len(row), len(row) + size))
            row = row + [HOLE] * size + part
        return Ends(row, [], "".join(part.lost for part in spelt)), spans

    def _read(self, prompt: str, suffix: str, length: int) -> Ends:
        prompt = formats.as_text(prompt, "the prompt")
        suffix = formats.as_text(suffix, "the suffix")
        if template := Template.of(prompt, suffix):
            return self._around_gaps(template, length)[0]
        if (prompt or suffix) and self.vocabulary.speller.joins_spaces:
            # A space is part of the next token, so it leaves the prompt and joins the suffix.
            starts_a_word = _is_of_a_word(suffix[:1]) or suffix.startswith(tuple(_BEFORE_A_WORD))
            prompt, suffix = prompt.rstrip(" \t"), " " * starts_a_word + suffix
        before, after = self._spelt(prompt, True), self._spelt(suffix, False)
        return Ends(
            before.tokens and self.edge + before.tokens,
            after.tokens and after.tokens + self.edge,
            before.lost + after.lost,
        )

    def _leaves_room(self, ends: Ends, length: int) -> bool:
        if HOLE in ends.before:
            return len(ends.before) <= length
        return len(ends.before) + len(ends.after) < length - len(self.edge) * (not ends.after)

    def within_a_row(self, ends: Ends) -> Ends:
        """Shortens ends that would leave nothing of a row to write.

        Args:
          ends: the known parts of a text.

        Returns:
          `ends` if they leave room. Otherwise, the half row of their ids nearest to the gap.
        """
        length, edge, (before, after, _) = self.length, len(self.edge), ends
        if self._leaves_room(ends, length) or HOLE in before or not self.can_lengthen:
            return ends
        kept_after = min(len(after), max(length // 2 - len(before), length // 4))
        kept_before = min(len(before), length // 2 - kept_after)
        return ends._replace(
            before=before[:edge] + before[len(before) - kept_before + edge :],
            after=after and after[: kept_after - edge] + after[len(after) - edge :],
        )

    def lay_out(self, each: Sequence[Ends], length: int) -> Canvas:
        """Puts each text's prompt at the start of a row, and its suffix at the end.

        Args:
          each: the known parts of N texts.
          length: the length of the rows.

        Returns:
          The rows `[N, length]`, with their mask.

        Raises:
          UserError: if a text's ends leave nothing to write.
        """
        shape = len(each), length
        canvas = Canvas(np.zeros(shape, np.int32), np.zeros(shape, bool))
        for ids, known, ends in zip(*canvas, each, strict=True):
            before, after, _ = ends
            if not self._leaves_room(ends, length):
                raise self._too_long(ends, length)
            ids[: len(before)], known[: len(before)] = before, True
            ids[length - len(after) :], known[length - len(after) :] = after, True
        return Canvas(np.maximum(canvas.ids, 0), canvas.known & (canvas.ids != HOLE))

    def _too_long(self, ends: Ends, length: int) -> UserError:
        before, after, _ = ends
        known = [i for i in before or after if i != HOLE]
        text = self.vocabulary.tokenizer.decode([self.vocabulary.tokens[known]])[0]
        others = " with its gaps" if HOLE in before else " with its suffix" * bool(after)
        remedy = "shorten it" + ", or raise the length (--length)" * self.can_lengthen
        return UserError(
            f"the prompt {text.strip()[:40]!r}{others} takes "
            f"{len(before) + len(after)} of a text's {length} tokens, which leaves none to write; "
            f"{remedy}"
        )

    def finished(self, ids: np.ndarray, known: np.ndarray) -> np.ndarray:
        """Clears whatever a model wrote after the end of its answer. Free text has no such end.

        Args:
          ids: the completed rows, `[N, L]`.
          known: the mask `[N, L]` of the positions that were given.

        Returns:
          The rows, `[N, L]`.
        """
        return ids

    def _ends_a_word(self, prompt: str) -> bool:
        last = prompt[-1:]
        is_end = bool(last) and (_is_of_a_word(last) or last in _AFTER_A_WORD)
        return is_end and self.vocabulary.speller.joins_spaces

    def is_glued(self, prompt: str, token: int) -> bool:
        """Tells whether a continuation extends the last word of its prompt.

        Args:
          prompt: the prompt as it was typed.
          token: the first token that the model wrote.

        Returns:
          True if the text should be drawn again.
        """
        if has_gaps(prompt) or not self._ends_a_word(prompt):
            return False
        return _runs_on(prompt, self.vocabulary.speller.pieces.get(token, "")[:1])

    def restored(self, rows: np.ndarray, whole: Sequence[Ends], seen: Sequence[Ends]) -> np.ndarray:
        """Puts back what `within_a_row` has cut off.

        Args:
          rows: the tokens of the completed rows, `[N, L]`.
          whole: each text's ends as they were typed.
          seen: each text's ends as the model saw them.

        Returns:
          The whole texts' tokens, `[N, longest]`. End-of-text pads the shorter ones.
        """
        tokens, texts = self.vocabulary.tokens, []
        for row, own, cut in zip(rows, whole, seen, strict=True):
            middle = row[len(cut.before) : len(row) - len(cut.after)]
            parts = [row] if own == cut else [tokens[own.before], middle, tokens[own.after]]
            texts.append(np.concatenate(parts))
        longest, end = max(map(len, texts)), self.vocabulary.tokenizer.end
        return np.stack([np.pad(t, (0, longest - len(t)), constant_values=end) for t in texts])

    def record(self, tokens: np.ndarray, prompt: str, suffix: str, length: int) -> Json:
        """Describes a sample, with its known parts as they were typed.

        Args:
          tokens: the text's tokens, `[L]`.
          prompt: its prompt.
          suffix: its suffix.
          length: the length that it was asked for in.

        Returns:
          The whole `text`, and what the model has `written` after the prompt. A prompt with marks
          also gives the text of each of its `gaps`.
        """
        if not (template := Template.of(prompt, suffix)):
            written = self._written(tokens, prompt, suffix, self.ends(prompt, suffix, length))
            return {"text": prompt + written + suffix, "written": written}
        ends, spans = self._around_gaps(template, length)

        def added_by(span: slice) -> str:
            """Decodes a span together with the text before it, which shows the spaces between."""
            short, long = self.vocabulary.tokenizer.decode(
                [tokens[: span.start], tokens[: span.stop]]
            )
            return long[len(short) :]

        text, fills = template.filled(list(map(added_by, spans)))
        written = added_by(slice(len(ends.before), None))
        return {"text": text + written, "gaps": fills, "written": written}

    def _written(self, tokens: np.ndarray, prompt: str, suffix: str, ends: Ends) -> str:
        """Extracts the text between a prompt and a suffix, with the spaces that join it to both."""
        known = self.vocabulary.tokens
        parts = [known[ends.before], known[ends.after], tokens]
        head, tail, whole = self.vocabulary.tokenizer.decode(parts)
        # The spaces and line breaks between two parts show only when they are decoded together.
        middle = whole.removeprefix(head).removesuffix(tail)
        if prompt[-1:].isspace() and not head[-1:].isspace():
            middle = middle[1:] if middle[:1].isspace() else middle
        elif self._ends_a_word(prompt) and _runs_on(prompt, middle[:1]):
            middle = f" {middle}"
        if suffix[:1].isspace() and not tail[:1].isspace():
            middle = middle[:-1] if middle[-1:].isspace() else middle
        elif tail[:1] == " " and suffix[:1] != " " and not middle[-1:].isspace():
            middle += " "
        return middle


class PaddedPrompting(Prompting):
    """The prompting rules where a row holds one example, and end-of-text fills the rest."""

    can_lengthen = False

    @property
    def end(self) -> int:
        return self.vocabulary.end

    def _read(self, prompt: str, suffix: str, length: int) -> Ends:
        template = Template.of(prompt, suffix)
        if suffix or (template and template.is_open):
            raise UserError(
                "an example does not fill its row, so give no suffix, and give each gap its number "
                f"of tokens, as in {MARK}{{3}}"
            )
        return super()._read(prompt, suffix, length)

    def finished(self, ids: np.ndarray, known: np.ndarray) -> np.ndarray:
        """Ends each example at the first end-of-text after its last known position."""
        is_after = np.cumsum(known[:, ::-1], axis=1)[:, ::-1] == 0
        return np.where(np.cumsum((ids == self.end) & is_after, axis=1), self.end, ids)
