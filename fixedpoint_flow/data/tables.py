"""Reading CSV and TSV files as people and spreadsheets save them: the header, then the rows."""

import collections
import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fixedpoint_flow.data import formats, quoting
from fixedpoint_flow.data.formats import Column, Record
from fixedpoint_flow.support.errors import UserError

SUFFIXES = (".csv", ".tsv")
_TITLE_ROWS = 20
# The first delimiter never occurs in text, so a table of one column keeps its commas.
_DELIMITERS = ("\x1f", ",", ";", "\t")


class Header(NamedTuple):
    """Describes the line of a table that names its columns.

    Attributes:
      number: the line's number, counted from 1.
      delimiter: the character between cells.
      fields: the line's cells, as they are written.
    """

    number: int
    delimiter: str
    fields: list[str]


def _cleaned(fields: Sequence[str]) -> list[str]:
    names = [field.lstrip("\ufeff").strip().strip('"') for field in fields]
    return names[: max((i + 1 for i, name in enumerate(names) if name), default=0)]


def _names(cleaned: Sequence[str]) -> list[str]:
    """Returns a key that is equal for lines that name the same columns, in any order or case."""
    return sorted(name.lower() for name in cleaned)


def _as_header(number: int, line: str, columns: Sequence[Column]) -> Header | None:
    splits = (next(csv.reader([line], delimiter=d)) for d in _DELIMITERS)
    headers = (Header(number, d, fields) for d, fields in zip(_DELIMITERS, splits, strict=True))
    named = [
        header
        for header in headers
        if all(c.optional or c.find(_cleaned(header.fields)) is not None for c in columns)
    ]
    return max(named, key=lambda header: len(header.fields), default=None)


def _is_blank(line: str) -> bool:
    return not line.strip(" ,;\t")


def _filled(fields: Sequence[str]) -> int:
    return sum(bool(field.strip()) for field in fields)


def _may_be_header(found: Header, top: list[str], columns: Sequence[Column]) -> bool:
    """Returns False for a likely row of data that merely has a cell such as "text".

    Such a row lies under a line with at least as many filled cells as its own.
    """
    width, above = _filled(found.fields), top[: found.number - 1]
    if not above or width == 1 or sum(not column.optional for column in columns) > 1:
        return True
    return _filled(next(csv.reader(above[-1:], delimiter=found.delimiter), [])) < width


def _is_title(first: Header, later: Header, top: list[str], column: Column, path: Path) -> bool:
    """Returns whether `first` is a title above the header `later`. Both lines name the column."""
    is_exact, is_later_exact = (column.names[0] in _cleaned(h.fields) for h in (first, later))
    before, after = top[later.number - 2], top[later.number : later.number + 1]
    stands_apart = _is_blank(before) and not all(map(_is_blank, after))
    if stands_apart and not is_exact:
        return True
    if stands_apart or (is_later_exact and not is_exact):
        raise UserError(
            f"lines {first.number} and {later.number} of {path} could both be its header; delete "
            "any title above the header, or spell the column's name exactly as the header does"
        )
    return False


def header(path: Path, columns: Sequence[Column]) -> Header:
    """Finds a table's header: the line that names all the required columns, below any title.

    Args:
      path: a CSV or TSV file, which may be compressed.
      columns: the columns to read.

    Returns:
      The header, with the delimiter that it implies.

    Raises:
      formats.MissingColumn: if none of the first 20 lines names the columns.
      UserError: if two lines could both be the header.
    """
    csv.field_size_limit(max(csv.field_size_limit(), formats.MAX_RECORD + 2))
    top = [line.strip("\r\n") for line in itertools.islice(formats.lines(path, ""), _TITLE_ROWS)]
    found = [h for n, line in enumerate(top, 1) if (h := _as_header(n, line, columns))]
    found = list(itertools.dropwhile(lambda h: not _may_be_header(h, top, columns), found))
    if not found:
        raise _missing(top, columns, path)
    for later in found[1:]:
        is_repeat = _names(_cleaned(later.fields)) == _names(_cleaned(found[0].fields))
        if not is_repeat and _is_title(found[0], later, top, columns[0], path):
            return later
    return found[0]


def _missing(top: list[str], columns: Sequence[Column], path: Path) -> UserError:
    """Builds the error for a missing column, which lists the fields of the likeliest header.

    That header is the first line, or the line after a blank one that follows a title.
    """
    filled = [line for line in top if not _is_blank(line)]
    apart = [b for a, b in itertools.pairwise(top[:4]) if _is_blank(a) and not _is_blank(b)]
    line = next(iter(apart or filled), "")
    fields = _cleaned(max((next(csv.reader([line], delimiter=d)) for d in _DELIMITERS), key=len))
    return next((c for c in columns if c.find(fields) is None), columns[0]).missing(
        fields, str(path)
    )


def _places(cleaned: Sequence[str], columns: Sequence[Column]) -> list[int | None]:
    found = (column.find(cleaned) for column in columns)
    return [None if name is None else cleaned.index(name) for name in found]


def _is_another_header(cleaned: Sequence[str], columns: Sequence[Column]) -> bool:
    """Returns whether a row names two or more columns. One such cell is ordinary text."""
    return bool(columns[1:]) and None not in _places(cleaned, columns)


def _rows_above(path: Path, number: int, delimiter: str) -> list[list[str]]:
    """Returns the title above the header on line `number`, with any blank rows after it."""
    lines = itertools.islice(formats.lines(path, ""), number - 1)
    rows = (next(csv.reader([line.strip("\r\n")], delimiter=delimiter), []) for line in lines)
    return list(itertools.dropwhile(lambda row: not row, map(_cleaned, rows)))


def read(path: Path, columns: Sequence[Column]) -> Iterator[Record]:
    """Streams the records of a table.

    Blank rows are left out, and so are the header and the title if they recur.

    Args:
      path: a CSV or TSV file, which may be compressed.
      columns: the columns to read.

    Yields:
      A record for each row.

    Raises:
      UserError: if a column is missing, a row does not fit the header, or the quoting is bad.
    """
    skipped, delimiter, fields = header(path, columns)

    def lines() -> Iterator[str]:
        return itertools.islice(formats.lines(path, ""), skipped - 1, None)

    is_tsv = delimiter == "\t" or (len(fields) == 1 and formats.suffix(path) == ".tsv")
    is_quoted = quoting.is_quoted(lines, delimiter, is_tsv, formats.Place(path, skipped))
    rows = csv.reader(
        itertools.islice(lines(), 1, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=bool(fields[1:]) and all(name.startswith(" ") for name in fields[1:]),
        strict=True,
    )
    above = _rows_above(path, skipped, delimiter)
    recent = collections.deque[list[str]](maxlen=len(above))
    heading = _cleaned(fields)
    places, names, start = _places(heading, columns), _names(heading), skipped + 1
    needed = max(
        p for p, c in zip(places, columns, strict=True) if p is not None and not c.optional
    )
    try:
        for row in rows:
            where, start = f"{path}, line {start}", skipped + rows.line_num + 1
            before, cleaned = list(recent), _cleaned(row)
            recent.append(cleaned)
            is_empty_cell = row == [""] and len(fields) == 1
            if not is_empty_cell and (not _filled(row) or cleaned in above):
                continue
            if _names(cleaned) == names and (names[1:] or cleaned == heading):
                if before != above and list(map(_filled, before)) == list(map(_filled, above)):
                    raise UserError(
                        f"{where} repeats the header, perhaps under another title; delete both"
                    )
                places = _places(cleaned, columns)
                continue
            if _is_another_header(cleaned, columns):
                raise UserError(
                    f"{where} is another header than line {skipped}; keep one table in a file"
                )
            if len(row) <= needed or "".join(row[len(names) :]).strip():
                raise UserError(
                    f"{where} has {len(row)} field(s) and the header {len(names)}; put quotes "
                    f"around a text that holds {delimiter!r} or a line break"
                )
            cells = (
                row[place] if place is not None and place < len(row) else "" for place in places
            )
            yield Record(where, [formats.as_text(cell, where) for cell in cells])
    except csv.Error as error:
        raise UserError(f"{path}, line {start}: bad quotes: {error}") from error


def looks_like_one(line: str, column: Column) -> bool:
    """Tells whether the first line of a text file is a table's header, and not a sentence.

    Args:
      line: the line.
      column: the column that a header would name.

    Returns:
      True if the line has two or more cells and names the column. Unless tabs separate the cells,
      none may start with a space.
    """
    found = _as_header(1, line, [column])
    if found is None or len(found.fields) < 2:
        return False
    return found.delimiter == "\t" or not any(field.startswith(" ") for field in found.fields)
