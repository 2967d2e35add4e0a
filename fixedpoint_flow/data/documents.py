"""Reading documents from the user's files: text, JSON lines and parquet, gzipped or not."""

import glob
import gzip
import itertools
import json
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from fixedpoint_flow.errors import UserError, brief

MAX_DOCUMENT = 2**24
"""The most characters in one document, or in one line of a file."""

UNITS = ("line", "paragraph", "file")
_TEXT, _JSON, _PARQUET = (".txt", ".text", ".md"), (".jsonl", ".ndjson", ".json"), (".parquet",)
_KNOWN = _TEXT + _JSON + _PARQUET
_log = logging.getLogger(__name__)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(source: str) -> list[Path]:
    """The files that a path, a folder or a glob names, in the order in which they are read."""
    path = Path(source).expanduser()
    if path.is_file():
        if _suffix(path) not in (*_KNOWN, ""):
            raise UserError(f"{path}: unknown file type; use {', '.join(_KNOWN)}, gzipped or not")
        return [path]
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    found = [Path(name) for name in glob.glob(pattern, recursive=True) if Path(name).is_file()]
    files = sorted((f for f in found if _suffix(f) in _KNOWN), key=lambda f: (str(f).lower(), f))
    if not files and (found or path.is_dir()):
        raise UserError(f"{source} holds no {', '.join(_KNOWN)} file")
    if not files:
        raise UserError(f"no such file or folder: {source}")
    if others := sorted(set(found) - set(files)):
        _log.warning("skipping %d file(s) of other types, such as %s", len(others), others[0])
    return files


def pick_column(names: Iterable[str], column: str, where: str) -> str:
    """The name among `names` that is `column`, in any letter case."""
    names = list(names)
    matches = [column] if column in names else [n for n in names if n.lower() == column.lower()]
    if len(matches) != 1:
        raise UserError(f"{where} has no column {column!r}; it has: {', '.join(names)}")
    return matches[0]


def _too_long(where: str) -> UserError:
    return UserError(f"{where} is longer than the limit of {MAX_DOCUMENT:,} characters")


def as_text(value: object, where: str) -> str:
    """One checked document, with Unix line ends. A null is an empty document."""
    if isinstance(value, bytes):
        value = value.decode("utf-8-sig", "surrogateescape")
    if value is None:
        return ""
    if not isinstance(value, str):
        raise UserError(f"{where} holds a value of type {type(value).__name__}, not text")
    if len(value) > MAX_DOCUMENT:
        raise _too_long(where)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where} is not valid UTF-8; save the file as UTF-8") from error
    return value.replace("\r\n", "\n")


def _open(path: Path, mode: str, **options: str) -> IO:
    opener: Callable[..., IO] = gzip.open if path.suffix.lower() == ".gz" else open  # type: ignore[assignment]
    return opener(path, mode, **options)


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    with _open(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_DOCUMENT + 1), ""), 1):
            where = f"{path}, line {number}"
            if "\0" in line:
                raise UserError(f"{where} is binary or UTF-16, not UTF-8; save the file as UTF-8")
            yield where, as_text(line.removesuffix("\n"), where).rstrip()


def _text_documents(path: Path, unit: str) -> Iterator[str]:
    lines = (line for _, line in _lines(path))
    if unit == "line":
        yield from filter(None, lines)
        return
    groups = itertools.groupby(lines, bool) if unit == "paragraph" else [(True, lines)]
    for filled, group in groups:
        kept, size = [], 0
        for line in group if filled else ():
            kept.append(line)
            if (size := size + len(line) + 1) > MAX_DOCUMENT:
                raise _too_long(f"a {unit} of {path}")
        if text := "\n".join(kept).strip("\n"):
            yield text


def _json_documents(path: Path, column: str) -> Iterator[str]:
    for where, line in _lines(path):
        if not line:
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{where} is not one JSON object: {error.msg}") from error
        if not isinstance(record, dict):
            raise UserError(f"{where} is not a JSON object with a {column!r} field")
        yield as_text(record[pick_column(record, column, where)], where)


def _parquet_documents(path: Path, column: str) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    try:
        with _open(path, "rb") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            name = pick_column(table.schema_arrow.names, column, str(path))
            batches = table.iter_batches(256, columns=[name])
            values = itertools.chain.from_iterable(batch[name].to_pylist() for batch in batches)
            for number, value in enumerate(values, 1):
                yield as_text(value, f"{path}, row {number}")
    except pyarrow.ArrowException as error:
        raise UserError(f"cannot read {path} as parquet: {brief(error)}") from error


def read_files(files: Iterable[Path], column: str = "text", unit: str = "line") -> Iterator[str]:
    """Streams documents: a record's `column`, or each `unit` of a text file that is not blank."""
    if unit not in UNITS:
        raise UserError(f"unit must be one of {', '.join(UNITS)}, not {unit!r}")
    for path in files:
        try:
            if _suffix(path) in _JSON:
                yield from _json_documents(path, column)
            elif _suffix(path) in _PARQUET:
                yield from _parquet_documents(path, column)
            else:
                yield from _text_documents(path, unit)
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"cannot read {path}: {brief(error)}") from error
