"""From files and records to documents, in parts, so that a document may be of any size."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from fixedpoint_flow.data import formats
from fixedpoint_flow.data.tokenizer import GPT2, Tokenizer
from fixedpoint_flow.errors import UserError, brief

UNITS = {"line": "\n", "paragraph": "\n\n", "file": ""}
_LONG = 2**18
_log = logging.getLogger(__name__)

Part = tuple[str, bool]
"""Some of a document's text, and whether the document ends with it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """How a source becomes tokens. docs/data.md explains the fields.

    `columns`, if set, takes the place of `column`.
    """

    column: str = "text"
    target_column: str = ""
    unit: str = "line"
    separator: str = ""
    tokenizer: str | Tokenizer = GPT2
    end_token: str = ""
    columns: formats.Column | None = None

    def __post_init__(self) -> None:
        if self.unit not in UNITS:
            raise UserError(f"unit must be one of {', '.join(UNITS)}, not {self.unit!r}")

    @property
    def field(self) -> formats.Column:
        """The column to read."""
        return self.columns or formats.Column((self.column,))

    def for_another(self, column: str = "") -> Self:
        """For a second text, which has its own `column`, this one's, `text` or its only one."""
        guess = formats.Column((self.column, "text"), or_only=True)
        return dataclasses.replace(self, columns=formats.Column((column,)) if column else guess)


def _cut(blocks: Iterable[str], mark: str) -> Iterator[Part]:
    held = ""
    for block in blocks:
        *whole, held = (held + block).split(mark) if mark else [held + block]
        yield from ((text, True) for text in whole)
        if len(held) > _LONG + len(mark) and (known := held[: len(held) - len(mark)].rstrip()):
            yield known, False
            held = held[len(known) :]
    yield held, True


def split(blocks: Iterable[str], mark: str) -> Iterator[Part]:
    """The documents between the marks, without blank ones or the line ends around them."""
    starts = True
    for text, ends in _cut(blocks, mark):
        text = text.lstrip("\r\n") if starts else text
        text = text.rstrip() if ends else text
        if text or not starts:
            yield text, ends
        starts = ends


def of_records(texts: Iterable[str], separator: str) -> Iterator[Part]:
    """Each record is a document, kept as it is unless it holds the separator."""
    for text in texts:
        yield from split([text], separator) if separator and separator in text else [(text, True)]


def _holds(path: Path, mark: str) -> bool:
    tail = ""
    for block in formats.blocks(path):
        if mark in tail + block:
            return True
        tail = (tail + block)[-len(mark) :]
    return False


def is_plain(path: Path) -> bool:
    """Whether a file is read as text, and not as records."""
    return formats.suffix(path) not in formats.RECORDS


def read(paths: Iterable[Path], reading: Reading) -> Iterator[Part]:
    """Streams the files' documents. A text file without the separator is cut by the unit."""
    for path in paths:
        try:
            if is_plain(path):
                separated = reading.separator and _holds(path, reading.separator)
                if reading.separator and not separated:
                    _log.warning(
                        "%s has no %s, so it is read by %s", path, reading.separator, reading.unit
                    )
                mark = reading.separator if separated else UNITS[reading.unit]
                yield from split(formats.blocks(path), mark)
            else:
                texts = formats.RECORDS[formats.suffix(path)](path, reading.field)
                yield from of_records(texts, reading.separator)
        except formats.UNREADABLE as error:
            raise UserError(f"cannot read {path}: {brief(error)}") from error


def whole(parts: Iterable[Part], where: str) -> Iterator[str]:
    """Each document as one text."""
    held = ""
    for text, ends in parts:
        if len(held := held + text) > formats.MAX_RECORD:
            raise formats.too_long(f"a text of {where}")
        if ends:
            yield held
            held = ""


def in_pairs(sources: Iterable[Part], targets: Iterable[Part], where: str) -> Iterator[Part]:
    """Each source and then its target, as documents. A record that has neither is left out."""
    both = itertools.zip_longest(whole(sources, where), whole(targets, where), fillvalue="")
    for number, pair in enumerate(both, 1):
        source, target = (text.strip() for text in pair)
        if bool(source) != bool(target):
            raise UserError(f"{where}: pair {number} has no {'target' if source else 'source'}")
        yield from [(source, True), (target, True)] * bool(source)
