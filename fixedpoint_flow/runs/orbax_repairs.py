"""What Orbax needs from us: a literal folder name, and one plain message for a failed save.

Importing this replaces the `glob` of etils' paths.
"""

import glob
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator

from etils import epath
from etils.epath import gpath

from fixedpoint_flow.support.errors import brief

_GIVEN_UP = ("Event loop is closed", "cannot schedule new futures")


def _glob(folder: epath.Path, pattern: str) -> Iterator[epath.Path]:
    if "://" in str(folder):
        return _EPATH_GLOB(folder, pattern)
    return (folder / name for name in glob.glob(pattern, root_dir=folder))


# Orbax finds its files by this method, which would take a `[` in a folder's name for a pattern.
_EPATH_GLOB, gpath.PosixGPath.glob = gpath.PosixGPath.glob, _glob  # type: ignore[method-assign, assignment]


def _causes(error: BaseException | None) -> list[BaseException]:
    return [error, *_causes(error.__cause__)] if error else []


def _system_error(error: BaseException | None) -> str | None:
    """The system's words for a failed read or write. Tensorstore buries them in a long line."""
    found = re.search(r"(?:os_error_code='|\[Errno )(\d+)", " ".join(map(str, _causes(error))))
    return os.strerror(int(found[1])) if found else None


def root_cause(error: BaseException) -> str:
    """The few words that say why Orbax failed."""
    return _system_error(error) or brief(_causes(error)[-1])


def _follows_a_failed_save(error: BaseException | None) -> bool:
    """The writes that are still in flight fail too, or find their save given up."""
    return bool(_system_error(error)) or str(error).startswith(_GIVEN_UP)


def _is_news(record: logging.LogRecord) -> bool:
    return not (record.exc_info and _follows_a_failed_save(record.exc_info[1]))


def _thread_ended(ending: threading.ExceptHookArgs) -> None:
    if not _follows_a_failed_save(ending.exc_value):
        threading.__excepthook__(ending)


def _unraisable(report: "sys.UnraisableHookArgs") -> None:
    if not str(report.exc_value).startswith(_GIVEN_UP):
        sys.__unraisablehook__(report)


def report_failed_saves_once() -> None:
    """For a whole process. Each write in flight would otherwise log a traceback of its own."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(_is_news)
    sys.unraisablehook, threading.excepthook = _unraisable, _thread_ended
