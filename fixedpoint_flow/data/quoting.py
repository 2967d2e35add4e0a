"""Whether the quotation marks in a table enclose its cells, or are part of their text.

A spreadsheet encloses a cell that holds a delimiter, a line break or a quotation mark, and doubles
the marks within. Most files of tab-separated text are written with no such rule.
"""

import collections
import contextlib
import csv
import re
from collections.abc import Callable, Iterator

from fixedpoint_flow.data.formats import Place
from fixedpoint_flow.support.errors import UserError

Lines = Callable[[], Iterator[str]]
"""Gives the lines of a table from its header on, afresh at each call."""

_ENCLOSED = re.compile(r'"((?:[^"]|"")*)"')


def _ragged_lines(lines: Lines, delimiter: str) -> Iterator[str]:
    """Returns the lines whose number of delimiters differs from the header's."""
    count = next(lines()).count(delimiter)
    return (line for line in lines() if line.strip() and line.count(delimiter) != count)


def _rows(lines: Lines, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows by a spreadsheet's quoting rule, each after the number of lines above it."""
    reader, before = csv.reader(lines(), delimiter=delimiter, strict=True), 0
    for row in reader:
        if "".join(row).strip():
            yield before, row
        before = reader.line_num


def _doubt(header: Place, before: int) -> UserError:
    return UserError(
        f"{header.path}, line {header.line + before} has quotation marks that may enclose a cell "
        "or be part of its text; save the file with every cell in quotes, or as JSON lines"
    )


def _require_no_merged_rows(lines: Lines, delimiter: str, header: Place) -> None:
    """Refuses a quoted cell that looks like whole rows, if every line could be a row of its own."""
    if delimiter not in next(lines()) or any(_ragged_lines(lines, delimiter)):
        return
    for before, row in _rows(lines, delimiter):
        if any("\n" in c and f"{delimiter} " not in c and '"' not in c for c in row):
            raise _doubt(header, before)


def _kind(cell: str) -> str:
    if '"' not in cell:
        return "plain comma" if "," in cell else "plain"
    if not (enclosed := _ENCLOSED.fullmatch(cell)):
        return "stray"
    if '"' in enclosed[1] or not enclosed[1]:
        return "escaped"
    return "enclosed comma" if "," in enclosed[1] else "enclosed"


def _is_quoted_tsv(lines: Lines, delimiter: str, header: Place) -> bool:
    kinds, first = collections.Counter[str](), 0
    for before, line in enumerate(lines()):
        if before:
            kinds.update({_kind(cell) for cell in line.rstrip("\r\n").split("\t") if cell})
            first = first or before * ('"' in line)
    if not first:
        return False
    with contextlib.suppress(csv.Error):
        width = len(next(_rows(lines, delimiter))[1])
        ragged = sum(len(row) != width for _, row in _rows(lines, delimiter))
        if ragged < sum(1 for _ in _ragged_lines(lines, delimiter)):
            cells = (cell for _, row in _rows(lines, delimiter) for cell in row)
            if not kinds["escaped"] and any("\t" in cell and "\n" in cell for cell in cells):
                raise _doubt(header, first)
            return True
        # A cell may hold one line break. Several, each with a row's tabs, must separate rows.
        breaks = [n for _, row in _rows(lines, delimiter) if (n := "".join(row).count("\n"))]
        if breaks and kinds["stray"] <= 2 * len(breaks) and (width == 1 or max(breaks) == 1):
            raise _doubt(header, first)
    if kinds["escaped"] > kinds["stray"] > 0:
        raise _doubt(header, first)
    if kinds["stray"] or kinds["escaped"]:
        return not kinds["stray"]
    if kinds["plain comma"] or (kinds["enclosed"] and kinds["plain"]):
        return False
    if kinds["enclosed"] or kinds["enclosed comma"] < 2:
        raise _doubt(header, first)
    return True  # Excel encloses each cell that holds a comma, also between tabs.


def is_quoted(lines: Lines, delimiter: str, is_tsv: bool, header: Place) -> bool:
    """Decides whether quotation marks enclose a table's cells, as a spreadsheet writes them.

    Args:
      lines: gives the table's lines from its header on, afresh at each call.
      delimiter: the character between cells.
      is_tsv: whether the table is tab-separated. Other tables are always read as quoted.
      header: the header's place, for the error message.

    Returns:
      True if the marks enclose cells, and False if they are part of the text.

    Raises:
      UserError: if both readings are plausible.
    """
    if '"' in next(lines()):
        return True
    if is_tsv:
        return _is_quoted_tsv(lines, delimiter, header)
    with contextlib.suppress(csv.Error):  # Reading the rows will name the line.
        _require_no_merged_rows(lines, delimiter, header)
    return True
