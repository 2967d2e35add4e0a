"""Settings as JSON, in which a user's code stands as its name and a hash of its source."""

import re
from collections.abc import Mapping

from fixedpoint_flow.core.types import Tree
from fixedpoint_flow.methods import registry, sources
from fixedpoint_flow.methods.base import Method, Sampler
from fixedpoint_flow.models.base import Family
from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import UserError

_STAMP = re.compile(r"@[0-9a-f]{10}$")


def as_json(value: Tree, key: str = "") -> Tree:
    """Converts settings to JSON. Code becomes a *stamp*: its name and a hash of its source.

    Args:
      value: settings, or any part of them.
      key: their dotted key, for error messages.

    Returns:
      The same structure, of dicts, lists, numbers and text.
    """
    if isinstance(value, Mapping):
        return {name: as_json(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [as_json(item, key) for item in value]
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, Sampler):
        return as_json(value.sample, key)
    try:
        if isinstance(value, Method | Family):
            return registry.stamp(value)
        source = sources.file_of(value).read_text(encoding="utf-8")
    except (UserError, OSError) as error:
        raise UserError(
            f"{key} must hold numbers, text, or functions defined in a file: {error}"
        ) from error
    return f"{value.__qualname__}@{files.fingerprint(source)}"


def without_stamps(value: Tree) -> Tree:
    """Makes settings the same after any edit to a user's code.

    Args:
      value: a result of `as_json`.

    Returns:
      The settings, in which code stands by its name alone.
    """
    if isinstance(value, dict):
        return {name: without_stamps(item) for name, item in value.items()}
    return _STAMP.sub("", value) if isinstance(value, str) else value
