"""Finding the kinds of space, head, task or score that a folder defines.

A kind is a subclass with a `name`, in any file of its base class's folder. So a new kind is one new
file, and needs no entry in a list.
"""

import functools
import importlib
import pkgutil
from typing import ClassVar, TypeVar

from fixedpoint_flow.support.errors import UserError


class Named:
    """The base of a family of kinds. A class with no `name` of its own is abstract."""

    name: ClassVar[str] = ""


Kind = TypeVar("Kind", bound=Named)


@functools.cache
def _modules(package: str) -> list[dict[str, object]]:
    files = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
    return [vars(importlib.import_module(file.name)) for file in files]


def of(base: type[Kind]) -> dict[str, type[Kind]]:
    """Lists the kinds in the folder of a base class.

    Args:
      base: `Space`, `Head`, `Task` or `Score`.

    Returns:
      Each kind by its name, in the order of the files and then of their classes.
    """
    modules = _modules(base.__module__.rpartition(".")[0])
    classes = (value for module in modules for value in module.values() if isinstance(value, type))
    return {cls.name: cls for cls in classes if issubclass(cls, base) and vars(cls).get("name")}


def find(base: type[Kind], name: object, key: str) -> type[Kind]:
    """Returns the kind that a setting names.

    Args:
      base: `Space`, `Head`, `Task` or `Score`.
      name: the value of the setting.
      key: the setting's dotted key, for the error message.

    Returns:
      The subclass of `base` with that name.

    Raises:
      UserError: if there is no such kind.
    """
    if name not in list(known := of(base)):
        raise UserError(f"{key} must be one of {', '.join(known)}, not {name!r}")
    return known[str(name)]
