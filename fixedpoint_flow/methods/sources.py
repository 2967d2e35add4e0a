"""Finding the source code that a user's function or class depends on, which a run's name hashes."""

import ast
import inspect
from pathlib import Path

from fixedpoint_flow.support.errors import UserError


def file_of(part: object) -> Path:
    """Finds the file in which a function or class is defined.

    Args:
      part: a function or a class.

    Returns:
      The file's path.

    Raises:
      UserError: if `part` is not a function or class defined in a file.
    """
    try:
        return Path(inspect.getfile(inspect.unwrap(part)))  # type: ignore[arg-type]
    except TypeError as error:
        raise UserError(f"{part!r:.60} is not a function or class defined in a file") from error


def _defined(statement: ast.stmt) -> set[str]:
    """Returns the names that a statement binds; none if it may do more than bind names."""
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.Import(names=names) | ast.ImportFrom(names=names):
            return {(alias.asname or alias.name).partition(".")[0] for alias in names} - {"*"}
        case ast.Assign() | ast.AnnAssign():
            nodes = [n for n in ast.walk(statement) if isinstance(getattr(n, "ctx", 0), ast.Store)]
            if not any(isinstance(node, ast.Attribute | ast.Subscript) for node in nodes):
                return {node.id for node in nodes if isinstance(node, ast.Name)}
    return set()


def source_of(part: object) -> list[str]:
    """Collects the source code that a function or class depends on within its own file.

    Args:
      part: a function or a class.

    Returns:
      The text of each top-level statement that `part` uses, directly or not, or that may have side
      effects. For a lambda, a closure or a wrapped function, whose values may come from anywhere,
      the one entry is the whole file.
    """
    text, name = file_of(part).read_text(encoding="utf-8"), getattr(part, "__qualname__", "<")
    if "<" in name or hasattr(part, "__wrapped__"):
        return [text]
    module = ast.parse(text)
    body, wanted = module.body[ast.get_docstring(module) is not None :], {name.partition(".")[0]}
    while True:
        used = [s for s in body if not _defined(s) or _defined(s) & wanted]
        names = {n.id for s in used for n in ast.walk(s) if isinstance(n, ast.Name)}
        if names <= wanted:
            lines = text.split("\n")
            starts = (min(n.lineno for n in (s, *getattr(s, "decorator_list", ()))) for s in used)
            return [
                "\n".join(lines[a - 1 : s.end_lineno]) for a, s in zip(starts, used, strict=True)
            ]
        wanted |= names
