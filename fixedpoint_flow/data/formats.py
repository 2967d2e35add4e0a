"""Reading one file: plain text, JSON or parquet, compressed or not."""

import bz2
import codecs
import gzip
import io
import itertools
import json
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple, cast

from fixedpoint_flow.support.errors import UserError, brief

MAX_RECORD = 2**24
"""The most characters in one record, or in one text to score. Plain text has no limit."""

_BLOCK = 2**18


class MissingColumn(UserError):
    """A record or a table lacks a column that was asked for."""


class Column(NamedTuple):
    """A field that holds text: the first of `names` that is there, in any letter case.

    Attributes:
      names: the name, then any others that may stand for it.
      or_only: a record that has none of them may instead have just one field of text.
      optional: without the field, the text is empty.
    """

    names: tuple[str, ...] = ("text",)
    or_only: bool = False
    optional: bool = False

    def find(self, fields: Iterable[str]) -> str | None:
        """The field, if there is no doubt."""
        fields = list(fields)
        for name in self.names:
            alike = [field for field in fields if field.strip().lower() == name.lower()]
            if matches := [field for field in alike if field == name] or alike:
                return matches[0] if len(matches) == 1 else None
            if any(name.lower() in field.lower() for field in fields):
                return None  # A field such as "prompts" is likelier to be meant than another name.
        return None

    def pick(self, record: Mapping[str, object], where: str) -> str | None:
        """The field of a record; None if it is optional and absent."""
        if (found := self.find(record)) is not None or self.optional:
            return found
        texts = [name for name, value in record.items() if isinstance(value, str | bytes)]
        if self.or_only and len(texts) == 1:
            return texts[0]
        raise self.missing(record, where)

    def missing(self, fields: Iterable[str], where: str) -> MissingColumn:
        """The error for a record or header without it."""
        names, wanted = list(fields), self.names[0]
        count = "more than one" if wanted.lower() in map(str.lower, names) else "no"
        has = ", ".join(names)[:200] or "nothing"
        return MissingColumn(f"{where} has {count} column {wanted!r}; it has: {has}")


class Record(NamedTuple):
    """The texts of one row or object, one for each column. `where` names its file and line."""

    where: str
    texts: list[str]


class Place(NamedTuple):
    """A line of a file, counted from 1."""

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
    """The records of dicts, each given with its place. Any other value is itself the text."""
    for where, value in objects:
        if not isinstance(value, dict):
            yield Record(where, [as_text(value, where), *[""] * len(columns[1:])])
            continue
        names = _picked(value, columns, where)
        columns = [_narrowed(columns[0], value, names[0] or ""), *columns[1:]]
        yield Record(where, [as_text(name and value[name], where) for name in names])


def too_long(where: str) -> UserError:
    """The error for a text past `MAX_RECORD`."""
    return UserError(f"{where} is longer than the limit of {MAX_RECORD:,} characters")


def as_text(value: object, where: str) -> str:
    """One checked document, with Unix line ends. A null is an empty document."""
    if isinstance(value, bytes):
        value = value.decode("utf-8-sig", "surrogateescape")
    if value is None:
        return ""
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
    """In lower case, under any compression."""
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
    """A text file in parts of bounded size, with Unix line ends and no space before them."""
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
    """The checked lines of a text file. `newline` is as for `open`."""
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
                f"{where} is not one JSON object ({error.msg}); write one a line, or one array"
            ) from error


def read_json(path: Path, columns: Sequence[Column]) -> Iterator[Record]:
    """The records of a file that has one JSON value a line, or one array."""
    is_array = next(blocks(path)).lstrip().startswith("[")
    return of_objects(_json_array(path) if is_array else _json_lines(path), columns)


def read_parquet(path: Path, columns: Sequence[Column]) -> Iterator[Record]:
    """The records of a parquet file, of which only these columns are read."""
    import pyarrow
    import pyarrow.parquet

    try:
        with _open(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            fields = {f.name: "" if "string" in str(f.type) else None for f in table.schema_arrow}
            names = _picked(fields, columns, str(path))
            batches = table.iter_batches(256, columns=list(filter(None, names)))
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, row in enumerate(rows, 1):
                where = f"{path}, row {number}"
                yield Record(where, [as_text(row.get(name), where) for name in names])
    except pyarrow.ArrowException as error:
        raise UserError(f"cannot read {path} as parquet: {brief(error)}") from error


UNREADABLE = (OSError, EOFError, zlib.error, lzma.LZMAError)
