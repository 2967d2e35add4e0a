"""From files and records to documents, in parts, so that a document may be of any size."""

import contextlib
import dataclasses
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from fixedpoint_flow.data import formats, headerless, tables
from fixedpoint_flow.data.tokenizer import GPT2, Tokenizer
from fixedpoint_flow.support.errors import UserError, brief

UNITS = {"line": "\n", "paragraph": "\n\n", "file": ""}
RECORDS: dict[str, Callable[[Path, Sequence[formats.Column]], Iterator[formats.Record]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), formats.read_json),
    **dict.fromkeys(tables.SUFFIXES, tables.read),
    ".parquet": formats.read_parquet,
}
"""The reader of each suffix that is not plain text."""

_LONG, _LONGEST_HEADER = 2**18, 500
_log = logging.getLogger(__name__)

Part = tuple[str, bool]
"""Some of a document's text, and whether the document ends with it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """Holds the settings that turn a source into tokens. docs/data.md explains them.

    Attributes:
      column: the field of a record that holds the text, or the source of a pair.
      target_column: the field that holds the target of a pair; empty for data without pairs.
      target_source: a text file whose lines are the targets of the source's lines, in place of the
        two columns.
      unit: what a document is in a plain text file: a key of `UNITS`.
      separator: the text between documents, if there is any.
      tokenizer: a tokenizer, its name or folder, or a recipe for training one.
      end_token: the token that ends a document; empty for the tokenizer's own.
      columns: a `Column` that takes the place of `column`, if it is set.
      is_held_out: whether the text is only for scoring, so that it may be short or mostly unknown
        to the tokenizer.
      strips: whether a record's text loses the white space at its ends, as a pair's texts do.
      standardise: rewrites each document, and gives an empty text for one that is not valid.
    """

    column: str = "text"
    target_column: str = ""
    target_source: str = ""
    unit: str = "line"
    separator: str = ""
    tokenizer: str | Tokenizer = GPT2
    end_token: str = ""
    columns: formats.Column | None = None
    is_held_out: bool = False
    strips: bool = False
    standardise: Callable[[str], str] | None = None

    def __post_init__(self) -> None:
        if self.unit not in UNITS:
            raise UserError(f"unit must be one of {', '.join(UNITS)}, not {self.unit!r}")

    @property
    def field(self) -> formats.Column:
        """Returns the column that holds the text, or the source of a pair."""
        return self.columns or formats.Column((self.column,))

    @property
    def fields(self) -> list[formats.Column]:
        """Returns the columns to read from each record: the text, or a source and a target."""
        if self.target_column:
            return [self.field, formats.Column((self.target_column,))]
        return [self.field]

    def for_another(self, column: str = "") -> Self:
        """Adapts these settings to a second corpus, such as a reference text.

        Args:
          column: the second corpus's column. If empty, a record is read from this reading's
            `column`, or else from `text`, or else from its only field of text.

        Returns:
          A copy with `columns` set.
        """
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
    """Splits a stream of text into documents.

    Blank documents are dropped, as are line ends before a document and white space after it.

    Args:
      blocks: consecutive parts of the text.
      mark: the text between documents; empty if the whole stream is one document.

    Yields:
      The parts of each document, in order.
    """
    starts = True
    for text, ends in _cut(blocks, mark):
        text = text.lstrip("\r\n") if starts else text
        text = text.rstrip() if ends else text
        if text or not starts:
            yield text, ends
        starts = ends


def of_texts(texts: Iterable[str], separator: str) -> Iterator[Part]:
    """Makes each text a document, unchanged unless the text holds the separator.

    Args:
      texts: whole texts.
      separator: the text at which to split further; empty for none.

    Yields:
      The parts of each document, in order.
    """
    for text in texts:
        yield from split([text], separator) if separator and separator in text else [(text, True)]


def in_pairs(found: Iterable[formats.Record]) -> Iterator[Part]:
    """Makes documents of each source and its target.

    Args:
      found: records of two texts. One whose texts are both blank is skipped.

    Yields:
      The source and then the target, without white space at their ends.

    Raises:
      UserError: if a pair has only one of its two texts.
    """
    for where, texts in found:
        source, target = (text.strip() for text in texts)
        if bool(source) != bool(target):
            raise UserError(f"{where} has no {'target' if source else 'source'}")
        yield from [(source, True), (target, True)] * bool(source)


def places(found: Iterable[formats.Record]) -> Iterator[str]:
    """Finds where each example comes from.

    Args:
      found: records.

    Returns:
      The place of each record that is not blank.
    """
    return (where for where, texts in found if "".join(texts).strip())


def of_records(found: Iterable[formats.Record], reading: Reading) -> Iterator[Part]:
    """Turns records into documents.

    Args:
      found: records that were read with `reading.fields`.
      reading: how the source becomes tokens.

    Returns:
      The parts of each record's text. For pairs, each source is followed by its target, and a
      record that has neither is skipped.

    Raises:
      UserError: during iteration, if a pair has only one of its two texts.
    """
    if reading.target_column:
        return in_pairs(found)
    texts = (record.texts[0] for record in found)
    return of_texts(map(str.strip, texts) if reading.strips else texts, reading.separator)


def _holds(path: Path, mark: str) -> bool:
    tail = ""
    for block in formats.blocks(path):
        if mark in tail + block:
            return True
        tail = (tail + block)[-len(mark) :]
    return False


def is_plain(path: Path, column: formats.Column) -> bool:
    """Tells whether a file is read as plain text, and not as records.

    Args:
      path: the file, of which only the name matters.
      column: the first column that is asked for. A number asks for a table, whatever the suffix.

    Returns:
      True if no reader of records applies.
    """
    return formats.suffix(path) not in RECORDS and column.position is None


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except formats.UNREADABLE as error:
        raise UserError(f"cannot read {path}: {brief(error)}") from error


def records(paths: Iterable[Path], columns: Sequence[formats.Column]) -> Iterator[formats.Record]:
    """Streams the records of JSON, table and parquet files.

    Args:
      paths: files for which `is_plain` is False.
      columns: the columns to read.

    Yields:
      Each record, in the order of the files.

    Raises:
      UserError: if a file is unreadable or malformed, or lacks a column.
    """
    for path in paths:
        read = RECORDS.get(formats.suffix(path), tables.read)
        if read is tables.read and by_position(columns):
            read = headerless.read
        with _reading(path):
            yield from read(path, columns)


def by_position(columns: Sequence[formats.Column]) -> bool:
    """Tells whether a table is read without a header.

    Args:
      columns: the columns to read.

    Returns:
      True if all that are required are named by numbers.
    """
    return all(column.optional or column.position is not None for column in columns)


def _lines(path: Path, newline: str | None = "\n") -> Iterator[formats.Record]:
    """Streams a file's lines. By default a stray carriage return ends none, as for `wc -l`."""
    with _reading(path):
        for number, line in enumerate(formats.lines(path, newline), 1):
            yield formats.Record(f"{path}, line {number}", [line])


def parallel(sources: Path, targets: Path) -> Iterator[formats.Record]:
    """Streams the pairs of two text files, in which a target is on the line of its source.

    Args:
      sources: the file of the sources.
      targets: the file of the targets.

    Yields:
      A record of two texts for each line.

    Raises:
      UserError: if the files differ in length, but for blank lines at their ends.
    """
    counts = [
        max((n for n, line in enumerate(_lines(path), 1) if line.texts[0].strip()), default=0)
        for path in (sources, targets)
    ]
    if counts[0] != counts[1]:
        raise UserError(
            f"{sources} has {counts[0]:,} lines and {targets} has {counts[1]:,}, so they do not "
            "line up"
        )
    for source, target in itertools.islice(zip(_lines(sources), _lines(targets)), counts[0]):  # noqa: B905
        yield source._replace(texts=source.texts + target.texts)


def places_in(paths: Iterable[Path], reading: Reading) -> Iterator[str]:
    """Finds where each example of some files comes from.

    Args:
      paths: the files, in order.
      reading: how the source becomes tokens.

    Yields:
      The file and line of each example, for as long as an example is a line or a record.
    """
    for path in paths:
        is_text = is_plain(path, reading.field)
        if reading.separator or (is_text and reading.unit != "line"):
            return
        yield from places(_lines(path, None) if is_text else records([path], reading.fields))


def _require_prose(path: Path, column: formats.Column) -> None:
    """Refuses records under a name such as x.txt, whose syntax would be read as text."""
    line, kind = next(formats.blocks(path)).lstrip().partition("\n")[0], ""
    with contextlib.suppress(ValueError):
        if line.startswith("{") and column.find(json.loads(line)) is not None:
            kind = "JSON lines; rename it to end in .jsonl"
    if len(line) < _LONGEST_HEADER and tables.looks_like_one(line, column):
        kind = "a table; rename it to end in .csv or .tsv"
    if kind:
        raise UserError(f"{path} is read as plain text because of its name, but it holds {kind}")


def _of_text(path: Path, reading: Reading) -> Iterator[Part]:
    with _reading(path):
        _require_prose(path, reading.field)
        separated = reading.separator and _holds(path, reading.separator)
        if reading.separator and not separated:
            _log.warning("%s has no %s, so it is read by %s", path, reading.separator, reading.unit)
        yield from split(
            formats.blocks(path), reading.separator if separated else UNITS[reading.unit]
        )


def read(paths: Iterable[Path], reading: Reading) -> Iterator[Part]:
    """Streams the documents of files in any format.

    Args:
      paths: the files, in order.
      reading: how the source becomes tokens. A text file that lacks the separator is split by the
        unit.

    Yields:
      The parts of each document, in order.

    Raises:
      UserError: if a file is unreadable or malformed.
    """
    for path in paths:
        if is_plain(path, reading.field):
            yield from _of_text(path, reading)
        else:
            yield from of_records(records([path], reading.fields), reading)


def whole(parts: Iterable[Part], where: str) -> Iterator[str]:
    """Joins the parts of each document.

    Args:
      parts: consecutive parts of documents.
      where: the source's name, for the error message.

    Yields:
      Each document as one string.

    Raises:
      UserError: if a document is longer than `formats.MAX_RECORD`.
    """
    held = ""
    for text, ends in parts:
        if len(held := held + text) > formats.MAX_RECORD:
            raise formats.too_long(f"a text of {where}")
        if ends:
            yield held
            held = ""


def standardised(
    name: str, read: Callable[[], Iterator[Part]], standardise: Callable[[str], str]
) -> Iterator[Part]:
    """Rewrites each document in its standard form, such as a molecule in canonical SMILES.

    Args:
      name: the name of the source, for the error message.
      read: gives the parts of its documents.
      standardise: returns a document's standard form, or an empty text if it is invalid.

    Yields:
      Each document that is not blank, as one part.
    """
    number, document = 1, ""
    for text, ends in read():
        document += text
        if ends and (document := document.strip()):
            if not (standard := standardise(document)):
                what = f"example {number} of {name}"
                raise UserError(f"{what} is not valid for this data.packing: {document!r:.80}")
            yield standard, True
            number, document = number + 1, ""
