"""Reading tables that have no header, whose columns are named by their positions from 0."""

import collections
import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from fixedpoint_flow.data import formats, quoting, tables
from fixedpoint_flow.data.formats import Column, Record
from fixedpoint_flow.support.errors import UserError

_SURVEYED_ROWS, _USUAL_SHARE, _NO_DELIMITER = 20, 0.6, "\x1f"
_HEADINGS = {
    *("text", "source", "target", "src", "tgt", "input", "output", "prompt", "completion"),
    *("question", "answer", "puzzle", "solution", "smiles"),
}


def _top(path: Path, delimiter: str) -> list[list[str]]:
    """Reads the first rows that are not blank; none if this delimiter would break their quotes."""
    rows = csv.reader(
        formats.lines(path, ""),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if delimiter in ("\t", _NO_DELIMITER) else csv.QUOTE_MINIMAL,
        strict=True,
    )
    filled = (row for row in rows if "".join(row).strip(' ,;\t"'))
    try:
        return list(itertools.islice(filled, _SURVEYED_ROWS))
    except csv.Error:
        return []


def _layout(path: Path) -> tuple[str, int]:
    """Finds the delimiter that gives most of the first rows one width, and that width."""
    widths = {}
    for delimiter in "\t,;":
        counts = collections.Counter(map(len, _top(path, delimiter)))
        for width, count in counts.most_common(1):
            if width > 1 and count > _USUAL_SHARE * counts.total():
                widths[delimiter] = width
    if list(widths) == [",", ";"]:
        raise UserError(
            f"the cells of {path} could be parted by commas or by semicolons; give it a header, or "
            "save it with tabs"
        )
    if not (widths or _top(path, ",")) and formats.suffix(path) == ".csv":
        raise UserError(f"{path} is empty, or has bad quotes in its first {_SURVEYED_ROWS} rows")
    return next(iter(widths.items()), (_NO_DELIMITER, 1))


def _cells(row: list[str]) -> list[str]:
    return [cell.strip().strip('"') for cell in row]


def _has_header_of_numbers(path: Path, top: list[list[str]], asked: list[int]) -> bool:
    """Tells whether the first row names the columns by these numbers, as pandas does."""
    first, *others = list(map(_cells, top)) or [[]]
    if not {*map(str, asked)} <= {*first}:
        return False
    places = [first.index(str(number)) for number in asked]
    below = [row[place] for row in others for place in places if place < len(row)]
    if max(asked) >= len(first) or not any(map(str.isdecimal, below)):
        return True
    if list(filter(None, first)) == list(map(str, range(len(first) - first.count("")))):
        raise UserError(
            f"the first row of {path} could be a header or an example; give the columns names, or "
            "move that row down"
        )
    return False


def _refuse_header_of_names(path: Path, top: list[list[str]], asked: list[int]) -> None:
    """Refuses a first row of usual headings, or of language codes above longer texts."""
    first, *others = [
        [row[p].lower() for p in asked if p < len(row)] for row in map(_cells, top)
    ] or [[]]
    are_codes = all(len(cell) == 2 and cell.isalpha() for cell in first)
    is_above_longer = others and all(len(cell) > 3 for row in others for cell in row)
    if first and (set(first) <= _HEADINGS or (are_codes and is_above_longer)):
        raise UserError(f"{path} seems to have a header, so name its columns: {', '.join(first)}")


def read(path: Path, columns: Sequence[Column]) -> Iterator[Record]:
    """Streams the records of a table whose columns are asked for by number.

    A table whose header holds those numbers, such as pandas writes, is read by that header.

    Args:
      path: a text file with any suffix, which may be compressed.
      columns: the columns to read. Those without a `position` give empty texts.

    Yields:
      A record for each row that is not blank.

    Raises:
      UserError: if the delimiter or the quoting is in doubt, a row has another width than the
        others, or the first row looks like a header.
    """
    csv.field_size_limit(max(csv.field_size_limit(), formats.MAX_RECORD + 2))
    delimiter, width = _layout(path)
    places = [column.position for column in columns]
    asked, numbers = [p for p in places if p is not None], [str(n) for n in range(width)]
    top = _top(path, delimiter)
    if _has_header_of_numbers(path, top, asked):
        yield from tables.read(path, columns)
        return
    if max(asked) >= width:
        raise UserError(
            f"{path} has {width} column(s), which count from 0, so none is {max(asked)}"
        )
    _refuse_header_of_names(path, top, asked)

    def under_a_header() -> Iterator[str]:
        """Adds the header that the rules of quoting read, in quotes if every cell seems to be."""
        quote = '"' * all(cell[:1] == cell[-1:] == '"' for row in top for cell in row)
        header = delimiter.join(f"{quote}{number}{quote}" for number in numbers)
        return itertools.chain([f"{header}\n"], formats.lines(path, ""))

    is_tsv = delimiter == "\t" or (width == 1 and formats.suffix(path) != ".csv")
    is_quoted = quoting.is_quoted(under_a_header, delimiter, is_tsv, formats.Place(path, 0))
    rows = csv.reader(
        formats.lines(path, ""),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        strict=True,
    )
    start = 1
    try:
        for row in rows:
            where, start = f"{path}, line {start}", rows.line_num + 1
            if not "".join(row).strip():
                continue
            if len(row) < width or "".join(row[width:]).strip():
                raise UserError(
                    f"{where} has {len(row)} field(s), where most rows have {width}; delete any "
                    f"title, and put quotes around a text that holds {delimiter!r}"
                )
            cells = ("" if place is None else row[place] for place in places)
            yield Record(where, [formats.as_text(cell, where) for cell in cells])
    except csv.Error as error:
        raise UserError(f"{path}, line {start}: bad quotes: {error}") from error
