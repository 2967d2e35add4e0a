"""Choosing the files that a path, a folder or a glob stands for."""

import glob
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from fixedpoint_flow.data import documents, formats, tables
from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import UserError

_USUAL = (".txt", ".text", ".md", *documents.RECORDS)
_ABOUT_THE_DATA = re.compile(
    r"(read_?me|licen[cs]es?|copying|copyright|notice|citation|changelog|dataset_infos?)"
    r"([._-].*)?",
    re.IGNORECASE,
)
_LISTED = 6
_log = logging.getLogger(__name__)


def _matches(path: Path) -> list[Path]:
    """Lists the files of a folder or glob. Leading folders that exist are taken literally."""
    root = path if path.is_dir() else next(folder for folder in path.parents if folder.is_dir())
    pattern = "**" if path.is_dir() else str(path.relative_to(root))
    found = (root / name for name in glob.glob(pattern, root_dir=root, recursive=True))
    return sorted((file for file in found if file.is_file()), key=lambda f: (str(f).lower(), f))


def _reads(file: Path, columns: Sequence[formats.Column]) -> bool:
    """Returns whether a file of a folder or glob is to be read.

    A faulty file with a usual suffix is read, so that its fault is reported. A table without the
    columns is not.
    """
    try:
        if formats.suffix(file) in tables.SUFFIXES and not documents.by_position(columns):
            tables.header(file, columns)
        elif formats.suffix(file) not in _USUAL:
            next(formats.blocks(file))
    except (UserError, *formats.UNREADABLE) as error:
        return formats.suffix(file) in _USUAL and not isinstance(error, formats.MissingColumn)
    return True


def _listed(found: list[Path]) -> str:
    more = f" and {len(found) - _LISTED:,} more" if found[_LISTED:] else ""
    return ", ".join(file.name for file in found[:_LISTED]) + more


def find_files(source: str, columns: Sequence[formats.Column]) -> tuple[list[Path], list[Path]]:
    """Chooses the files that a source stands for.

    A file that is named alone is always read. Of several files, those with a usual suffix are read
    or, if there are none, all that are text. Runs, token stores and files such as a README are
    skipped.

    Args:
      source: a file, a folder or a glob.
      columns: the columns that a table must have.

    Returns:
      The files to read, in order, and the files that are skipped.

    Raises:
      UserError: if there is no file to read.
    """
    path = Path(source).expanduser()
    if path.is_file():
        return [path], []
    found = _matches(path)
    ours = {folder for folder in {file.parent for file in found} if files.stored_in(folder)}
    data = [f for f in found if f.parent not in ours and not _ABOUT_THE_DATA.fullmatch(f.name)]
    usual = [file for file in data if formats.suffix(file) in _USUAL and _reads(file, columns)]
    chosen = usual or [file for file in data if _reads(file, columns)]
    if not (found or path.is_dir()):
        raise UserError(f"no such file or folder: {source}")
    if not chosen:
        names = " and ".join(repr(column.names[0]) for column in columns)
        held = f", or table with a column {names}, among {_listed(found)}" * bool(found)
        raise UserError(f"{source} holds no file of text{held}")
    return chosen, sorted(set(found) - set(chosen))


def report(source: str, chosen: list[Path], skipped: list[Path]) -> None:
    """Logs which files of a folder or glob are read, and warns of any that are skipped.

    Args:
      source: the file, folder or glob, as the user wrote it.
      chosen: the files that are read.
      skipped: the files that are not read.
    """
    if chosen != [Path(source).expanduser()]:
        _log.info("reading %d file(s) of %s: %s", len(chosen), source, _listed(chosen))
    if skipped:
        _log.warning("skipping %s; name a file or a glob to read others", _listed(skipped))
