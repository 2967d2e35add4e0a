"""Keeping the folders of a user's machine out of what they publish."""

import io
import re
import shlex
import tokenize
from pathlib import PurePosixPath

from fixedpoint_flow.core.types import Tree

_PATH = re.compile(r"(hf:|tfds:)?((?:~[^/\s]*|\.\.)/.*|/[\w.].*)", re.DOTALL)
_HOME = re.compile(r"(?<![\w./])/(?:home|Users)/[^/\s\"']+")
_PATH_IN_TEXT = re.compile(
    r"(?:file://|(?<=hf:)|(?<=tfds:)|(?<![\w./:*}<)\]]))(?:~|/[^/\\\s\"'{}#:][^/\\\n\"'{}#:]*)"
    r"(?:/[^/\\\n\"'{}#:]+)*/(?=[^/\s\"'])"
)


def without_folders(value: Tree) -> Tree:
    """Shortens each path that starts at the root, a home or `..` to its last name.

    Args:
      value: a JSON value, whose strings may be paths.

    Returns:
      The same structure, with the paths shortened.
    """
    if isinstance(value, dict):
        return {name: without_folders(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(without_folders, value))
    if isinstance(value, str) and (path := _PATH.fullmatch(value)):
        return (path[1] or "") + PurePosixPath(path[2]).name
    return value


def command_without_folders(command: str) -> str:
    """Shortens the paths in a shell command to their last names, and drops its `--workdir`.

    Args:
      command: the command line.

    Returns:
      The command, quoted for a shell.
    """
    words = (w.partition("=") for w in shlex.split(command) if not w.startswith("--workdir="))
    return shlex.join(without_folders(a) + sign + without_folders(b) for a, sign, b in words)


def source_without_folders(text: str) -> str:
    """Removes the folders from absolute and home paths in Python's strings and comments.

    Args:
      text: the source of a Python file.

    Returns:
      The source, with those paths shortened.
    """
    lines = io.StringIO(text).readlines()
    for token in reversed(list(tokenize.generate_tokens(io.StringIO(text).readline))):
        (first, start), (last, end) = token.start, token.end
        if (short := _PATH_IN_TEXT.sub("", _HOME.sub("~", token.string))) != token.string:
            lines[first - 1 : last] = [lines[first - 1][:start] + short + lines[last - 1][end:]]
    return "".join(lines)
