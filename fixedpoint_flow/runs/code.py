"""A run's method and family: ours by name, or a user's from the experiment that they name."""

import functools
import logging
from collections.abc import Iterable, Sequence

from fixedpoint_flow import configs
from fixedpoint_flow.methods import registry
from fixedpoint_flow.methods.base import Method
from fixedpoint_flow.methods.registry import Code
from fixedpoint_flow.models.absent import absent_family
from fixedpoint_flow.models.family import Family
from fixedpoint_flow.runs.manifest import Manifest
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json

_log = logging.getLogger(__name__)


def describe(method: Method, family: Family) -> Json | None:
    """A manifest's `code`: the stamp of each part that is a user's, and the name of a file."""
    parts: dict[str, Code] = {"method": method, "family": family}
    own = {role: part for role, part in parts.items() if not registry.is_ours(part)}
    names = (registry.own_file(part) for part in own.values() if registry.own_parts(part))
    stamps = {role: registry.stamp(part) for role, part in own.items()}
    return {**stamps, "file": next(names, "its file")} if own else None


def among(values: Iterable[object]) -> list[Code]:
    """The methods and families among these values, and the families of those methods."""
    found = [value for value in values if isinstance(value, Method | Family)]
    return [*found, *(m.family for m in found if isinstance(m, Method) and m.family)]


def in_settings(settings: Json) -> list[Code]:
    """The methods and families that an experiment's settings hold."""
    return among(value for _, value in configs.flatten(settings))


def in_file(config: str) -> list[Code]:
    """Those of an experiment file, which this runs; none for an empty name."""
    return in_settings(configs.read(config).to_dict()) if config else []


def _match(stamp: str, offered: Sequence[Code]) -> Code | None:
    name = stamp.rpartition("@")[0]
    return next((code for code in offered if registry.name_of(code) == name), None)


@functools.cache
def _warn_once(name: str, file: str) -> None:
    _log.warning("%s has changed in %s: its new code now runs the older run's weights", name, file)


def warn_of_edits(manifest: Manifest, offered: Sequence[Code]) -> None:
    """Says where the offered code is not the text that trained the run."""
    for stamp in filter(None, map((manifest.code or {}).get, ("method", "family"))):
        namesakes = [code for code in offered if _match(stamp, [code])]
        if namesakes and stamp not in map(registry.stamp, namesakes):
            _warn_once(registry.name_of(namesakes[0]), registry.own_file(namesakes[0]))


def find_method(manifest: Manifest, offered: Sequence[Code]) -> Method | None:
    """None for a user's method that is not among `offered`."""
    if not (stamp := (manifest.code or {}).get("method")):
        return registry.find(manifest.kind, "the run's kind")
    found = _match(stamp, [code for code in offered if isinstance(code, Method)])
    return found if isinstance(found, Method) else None


def find_family(manifest: Manifest, offered: Sequence[Code]) -> Family:
    """A stand-in for a user's family that is not among `offered`."""
    name = manifest.network["family"]
    if stamp := (manifest.code or {}).get("family"):
        found = _match(stamp, [code for code in offered if isinstance(code, Family)])
        return found if isinstance(found, Family) else absent_family(name)
    if name not in registry.FAMILIES:
        raise UserError(f"this release has no family of networks named {name}; upgrade")
    return registry.FAMILIES[name]
