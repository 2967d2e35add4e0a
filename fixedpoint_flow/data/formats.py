"""Reading one file: plain text, JSON or parquet, compressed or not."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import json
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple, cast

from fixedpoint_flow.data import nested
from fixedpoint_flow.support.errors import UserError, brief

MAX_RECORD = 2**24
"""The most characters in one record, or in one text to score. Plain text has no limit."""

_BLOCK = 2**18


class MissingColumn(UserError):
    """Reports that a record or a table lacks a column that was asked for."""


class Column(NamedTuple):
    """Selects the field that holds a text: the first of `names` that exists, in any letter case.

    Attributes:
      names: the column's name, then any others that may stand for it.
      or_only: whether a record with none of the names may be read from its only field of text.
      optional: whether a missing field counts as an empty text.
    """

    names: tuple[str, ...] = ("text",)
    or_only: bool = False
    optional: bool = False

    @property
    def position(self) -> int | None:
        """The column's place from 0, if it is named by a number."""
        return int(self.names[0]) if self.names[0].isdecimal() else None

    @property
    def is_nested(self) -> bool:
        """Whether the name may stand for a field inside another, or for an item of a list."""
        return any("." in name for name in self.names) or self.position is not None

    def find(self, fields: Iterable[str]) -> str | None:
        """Finds the column among some field names. An exact spelling wins over another case.

        Args:
          fields: the names in a header or a record.

        Returns:
          The matching field as it is spelled there, or None if it is absent or ambiguous.
        """
        fields = list(fields)
        for name in self.names:
            alike = [field for field in fields if field.strip().lower() == name.lower()]
            if matches := [field for field in alike if field == name] or alike:
                return matches[0] if len(matches) == 1 else None
            if any(name.lower() in field.lower() for field in fields):
                return None  # A field such as "prompts" is likelier to be meant than another name.
        return None

    def pick(self, record: Mapping[str, object], where: str) -> str | None:
        """Chooses the field of a record to read, allowing for `or_only` and `optional`.

        Args:
          record: values by field name.
          where: the record's place, for the error message.

        Returns:
          The field's name, or None if the column is optional and absent.

        Raises:
          MissingColumn: if a required column is absent or ambiguous.
        """
        if (found := self.find(record)) is not None or self.optional:
            return found
        texts = [name for name, value in record.items() if isinstance(value, str | bytes)]
        if self.or_only and len(texts) == 1:
            return texts[0]
        raise self.missing(nested.flattened(record), where)

    def missing(self, fields: Iterable[str], where: str) -> MissingColumn:
        """Builds the error for a record or header in which the column is absent or ambiguous.

        Args:
          fields: the names that the record or header has.
          where: the record's place, for the error message.

        Returns:
          The error, for the caller to raise.
        """
        names, wanted = list(fields), self.names[0]
        count = "more than one" if wanted.lower() in map(str.lower, names) else "no"
        has = ", ".join(names)[:200] or "nothing"
        return MissingColumn(f"{where} has {count} column {wanted!r}; it has: {has}")


class Record(NamedTuple):
    """Holds the texts of one row of a table, or of one JSON object.

    Attributes:
      where: the file and the line, for error messages.
      texts: a text for each column that was asked for.
    """

    where: str
    texts: list[str]


class Place(NamedTuple):
    """Names a line of a file.

    Attributes:
      path: the file.
      line: the line's number, counted from 1.
    """

    path: Path
    line: int


def _picked(
    record: Mapping[str, object], columns: Sequence[Column], where: str
) -> list[str | None]:
    names = [column.pick(record, where) for column in columns]
    if names[0] in names[1:]:
        raise columns[0].missing(record, where)
    return names


def _narrowed(column: Column, record: Mapping[str, object], chosen: str) -> Column:
    """Returns the column for later records, given the field `chosen` from this record.

    A guessed field stays fixed. A name seen beside the chosen field holds some other text, such
    as the answer to a prompt, so it cannot stand in when a later record lacks the chosen field.
    """
    if column.find(record) is None:
        return Column((chosen,))
    beside = {field.strip().lower() for field in record} - {chosen.strip().lower()}
    return Column(tuple(name for name in column.names if name.lower() not in beside))


def of_objects(
    objects: Iterable[tuple[str, object]], columns: Sequence[Column]
) -> Iterator[Record]:
    """Turns JSON values, or the rows of a data set, into records.

    Each dict may use any of the first column's names, except one that an earlier dict held beside
    its text. A field that had to be guessed must be the same in all later dicts.

    Args:
      objects: each value after its place, such as "a.jsonl, line 3". A plain string is itself the
        text of the first column.
      columns: the columns to read.

    Yields:
      A record for each value.

    Raises:
      UserError: if a dict lacks a column, or a value is not text.
    """
    is_nested = any(column.is_nested for column in columns)
    for where, value in objects:
        if is_nested and isinstance(value, dict | list):
            value = nested.flattened(value)
        if not isinstance(value, dict):
            yield Record(where, [as_text(value, where), *[""] * len(columns[1:])])
            continue
        names = _picked(value, columns, where)
        columns = [_narrowed(columns[0], value, names[0] or ""), *columns[1:]]
        yield Record(where, [as_text(name and value[name], where, name) for name in names])


def too_long(where: str) -> UserError:
    """Builds the error for a text that is longer than `MAX_RECORD`.

    Args:
      where: the text's place, for the message.

    Returns:
      The error, for the caller to raise.
    """
    return UserError(f"{where} is longer than the limit of {MAX_RECORD:,} characters")


def as_text(value: object, where: str, field: str | None = None) -> str:
    """Checks that a field's value is text.

    Args:
      value: a string, UTF-8 bytes, or None for an empty text.
      where: the record's place, for the error message.
      field: the field's name, for the error message.

    Returns:
      The text, with Unix line ends.

    Raises:
      UserError: if the value is of another type, too long, or not valid UTF-8.
    """
    if isinstance(value, bytes):
        value = value.decode("utf-8-sig", "surrogateescape")
    if value is None:
        return ""
    if value and isinstance(value, dict | list):
        inside = ", ".join(nested.flattened({field: value} if field else value))[:200]
        kind = "a list" if isinstance(value, list) else "an object"
        raise UserError(
            f"{where} holds {kind}, not text; name one of these as the column: {inside}"
        )
    if not isinstance(value, str):
        raise UserError(f"{where} holds a value of type {type(value).__name__}, not text")
    if len(value) > MAX_RECORD:
        raise too_long(where)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where} is not valid UTF-8; save the file as UTF-8") from error
    return value.replace("\r\n", "\n")


def _zstandard(path: Path, mode: str) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(path.open(mode), "zstd"))


_OPENERS: dict[str, Callable[..., object]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _zstandard,
}


def suffix(path: Path) -> str:
    """Finds the suffix that gives a file's format.

    Args:
      path: the file, which may be compressed.

    Returns:
      The suffix in lower case, such as ".csv" for `a.CSV.gz`.
    """
    name = Path(path.name.lower())
    return (Path(name.stem) if name.suffix in _OPENERS else name).suffix


def _open(path: Path) -> io.BufferedReader:
    return cast(io.BufferedReader, _OPENERS.get(path.suffix.lower(), open)(path, "rb"))


def _open_text(path: Path, newline: str | None = None) -> IO[str]:
    return io.TextIOWrapper(_open(path), "utf-8-sig", "surrogateescape", newline)


def _checked(text: str, path: Path, first_line: int) -> str:
    try:
        text.encode()
        place = text.find("\0")
    except UnicodeEncodeError as error:
        place = error.start
    if place < 0:
        return text
    line = first_line + text.count("\n", 0, place)
    fault = "is binary or UTF-16, not UTF-8" if "\0" in text else "is not valid UTF-8"
    raise UserError(f"{path}, line {line} {fault}; save the file as UTF-8")


def blocks(path: Path) -> Iterator[str]:
    """Streams a text file in blocks of bounded size.

    Args:
      path: a UTF-8 file, which may be compressed.

    Yields:
      Consecutive blocks, with Unix line ends and no white space at the end of a line. The last
      block is a single line end.

    Raises:
      UserError: if the file is not UTF-8 text, or has more than `MAX_RECORD` blanks in a row.
    """
    with _open_text(path) as file:
        line, space = 1, ""
        while block := file.read(_BLOCK):
            text = space + _checked(block, path, line)
            line, filled = line + block.count("\n"), text.rstrip()
            if len(space := text[len(filled) :]) > MAX_RECORD:
                raise too_long(f"the blank space in {path}, at line {line},")
            yield "\n".join(map(str.rstrip, filled.split("\n")))
    yield "\n"


def lines(path: Path, newline: str | None = None) -> Iterator[str]:
    """Streams the lines of a text file.

    Args:
      path: a UTF-8 file, which may be compressed.
      newline: how line ends are translated, as for `open`.

    Yields:
      Each line, with its line end.

    Raises:
      UserError: if a line is not UTF-8 text, or is longer than `MAX_RECORD`.
    """
    with _open_text(path, newline) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 2), ""), 1):
            if len(line) > MAX_RECORD + 1:
                raise too_long(f"{path}, line {number}")
            yield _checked(line, path, number)


def _json_array(path: Path) -> Iterator[tuple[str, object]]:
    import ijson

    with _open(path) as file:
        file.read(3 * file.peek(3).startswith(codecs.BOM_UTF8))
        try:
            for number, value in enumerate(ijson.items(file, "item"), 1):
                yield f"{path}, item {number}", value
        except (ijson.JSONError, UnicodeDecodeError) as error:
            raise UserError(f"{path} is not one JSON array in UTF-8: {brief(error)}") from error


def _json_lines(path: Path) -> Iterator[tuple[str, object]]:
    for number, line in enumerate(lines(path), 1):
        where = f"{path}, line {number}"
        try:
            if line.strip():
                yield where, json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{where} is not one JSON object ({error.msg}); write one object on each line, "
                "or a single array"
            ) from error


def _is_one_array(path: Path) -> bool:
    """Tells a single array from JSON lines, each of which may be a list too."""
    first, _, rest = next(blocks(path)).lstrip().partition("\n")
    if first.startswith("[") and rest.strip():
        with contextlib.suppress(ValueError):
            json.loads(first)
            return False
    return first.startswith("[")


def read_json(path: Path, columns: Sequence[Column]) -> Iterator[Record]:
    """Streams the records of a JSON file.

    Args:
      path: a file with one JSON value on each line, or with one array. It may be compressed.
      columns: the columns to read.

    Returns:
      An iterator with a record for each value, as `of_objects` makes them.
    """
    return of_objects(_json_array(path) if _is_one_array(path) else _json_lines(path), columns)


def read_parquet(path: Path, columns: Sequence[Column]) -> Iterator[Record]:
    """Streams the records of a parquet file, without loading its other columns.

    Args:
      path: the file.
      columns: the columns to read.

    Yields:
      A record for each row.

    Raises:
      UserError: if the file is damaged or lacks a column.
    """
    import pyarrow
    import pyarrow.parquet

    try:
        with _open(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            fields = {f.name: "" if "string" in str(f.type) else None for f in table.schema_arrow}
            if is_nested := any(column.is_nested for column in columns):
                paths = [f"{column.names[0].lower()}." for column in columns]
                loaded = [f for f in fields if any(p.startswith(f"{f.lower()}.") for p in paths)]
            else:
                names = _picked(fields, columns, str(path))
                loaded = list(filter(None, names))
            batches = table.iter_batches(256, columns=loaded or None)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            placed = ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
            if is_nested:
                yield from of_objects(placed, columns)
                return
            for where, row in placed:
                yield Record(where, [as_text(row.get(name), where, name) for name in names])
    except pyarrow.ArrowException as error:
        raise UserError(f"cannot read {path} as parquet: {brief(error)}") from error


UNREADABLE = (OSError, EOFError, zlib.error, lzma.LZMAError)
