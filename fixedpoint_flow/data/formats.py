"""Reading one file: plain text, JSON, a table or parquet, compressed or not."""

import bz2
import codecs
import csv
import gzip
import io
import itertools
import json
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple, cast

from fixedpoint_flow.errors import UserError, brief

MAX_RECORD = 2**24
"""The most characters in one record, or in one text to score. Plain text has no limit."""

_BLOCK, _TITLE_ROWS = 2**18, 20
# The last never occurs in text. It leaves alone the commas in a table of one column.
_DELIMITERS = ("\x1f", ",", ";", "\t")


class Column(NamedTuple):
    """The field that holds the text: the first of `names` that is there, in any letter case.

    With `or_only`, a record that has none of them may instead have just one field of text.
    """

    names: tuple[str, ...] = ("text",)
    or_only: bool = False

    def find(self, fields: Iterable[str]) -> str | None:
        """The field, if there is no doubt."""
        fields = list(fields)
        for name in self.names:
            alike = [field for field in fields if field.strip().lower() == name.lower()]
            if matches := [field for field in alike if field == name] or alike:
                return matches[0] if len(matches) == 1 else None
        return None

    def pick(self, record: Mapping[str, object], where: str) -> str:
        """The field of a record."""
        if (found := self.find(record)) is not None:
            return found
        texts = [name for name, value in record.items() if isinstance(value, str | bytes)]
        if self.or_only and len(texts) == 1:
            return texts[0]
        raise self.missing(record, where)

    def missing(self, fields: Iterable[str], where: str) -> UserError:
        """The error for a record or header without it."""
        names, wanted = list(fields), self.names[0]
        count = "more than one" if wanted.lower() in map(str.lower, names) else "no"
        has = ", ".join(names)[:200] or "nothing"
        return UserError(f"{where} has {count} column {wanted!r}; it has: {has}")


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


def _lines(path: Path, newline: str | None = None) -> Iterator[str]:
    with _open_text(path, newline) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 2), ""), 1):
            if len(line) > MAX_RECORD + 1:
                raise too_long(f"{path}, line {number}")
            yield _checked(line, path, number)


def _of_json(record: object, column: Column, where: str) -> str:
    is_object = isinstance(record, dict)
    return as_text(record[column.pick(record, where)] if is_object else record, where)  # type: ignore[index, arg-type]


def _json_array(path: Path, column: Column) -> Iterator[str]:
    import ijson

    with _open(path) as file:
        file.read(3 * file.peek(3).startswith(codecs.BOM_UTF8))
        try:
            for number, record in enumerate(ijson.items(file, "item"), 1):
                yield _of_json(record, column, f"{path}, item {number}")
        except (ijson.JSONError, UnicodeDecodeError) as error:
            raise UserError(f"{path} is not one JSON array in UTF-8: {brief(error)}") from error


def _json(path: Path, column: Column) -> Iterator[str]:
    if next(blocks(path)).lstrip().startswith("["):
        yield from _json_array(path, column)
        return
    for number, line in enumerate(_lines(path), 1):
        where = f"{path}, line {number}"
        try:
            if line.strip():
                yield _of_json(json.loads(line), column, where)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{where} is not one JSON object ({error.msg}); write one a line, or one array"
            ) from error


def table_header(path: Path, column: Column) -> tuple[int, str, list[str]]:
    """The line that names the column, below any title: its number, delimiter and fields."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD + 2))
    top = [line.strip("\r\n") for line in itertools.islice(_lines(path, ""), _TITLE_ROWS)]
    for number, line in enumerate(top, 1):
        splits = [(number, d, next(csv.reader([line], delimiter=d))) for d in _DELIMITERS]
        if named := [split for split in splits if column.find(split[2]) is not None]:
            return max(named, key=lambda split: len(split[2]))
    raise column.missing([line for line in top if line.strip()][:1], str(path))


def _table(path: Path, column: Column) -> Iterator[str]:
    skipped, delimiter, header = table_header(path, column)
    index = header.index(column.pick(dict.fromkeys(header), str(path)))
    lines = itertools.islice(_lines(path, ""), skipped, None)
    is_spaced = header[1:] and all(name.startswith(" ") for name in header[1:])
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=bool(is_spaced), strict=True)
    try:
        for row in (row for row in rows if "".join(row).strip()):
            where = f"{path}, line {skipped + rows.line_num}"
            if len(row) <= index or "".join(row[len(header) :]).strip():
                raise UserError(
                    f"{where} has {len(row)} field(s) and the header {len(header)}; put quotes "
                    f"around a text that holds {delimiter!r} or a line break"
                )
            yield as_text(row[index], where)
    except csv.Error as error:
        raise UserError(f"{path}, line {skipped + rows.line_num}: bad quotes: {error}") from error


def _parquet(path: Path, column: Column) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    try:
        with _open(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            fields = {f.name: "" if "string" in str(f.type) else None for f in table.schema_arrow}
            name = column.pick(fields, str(path))
            batches = table.iter_batches(256, columns=[name])
            values = itertools.chain.from_iterable(batch[name].to_pylist() for batch in batches)
            for number, value in enumerate(values, 1):
                yield as_text(value, f"{path}, row {number}")
    except pyarrow.ArrowException as error:
        raise UserError(f"cannot read {path} as parquet: {brief(error)}") from error


TABLES = (".csv", ".tsv")
RECORDS: dict[str, Callable[[Path, Column], Iterator[str]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json),
    **dict.fromkeys(TABLES, _table),
    ".parquet": _parquet,
}
"""The reader of each suffix that is not plain text."""

UNREADABLE = (OSError, EOFError, zlib.error, lzma.LZMAError)
