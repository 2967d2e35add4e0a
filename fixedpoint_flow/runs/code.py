"""Finding a run's method and family: built-in ones by name, and a user's in their experiment."""

import dataclasses
import functools
import logging
from collections.abc import Iterable
from typing import Self, cast

from fixedpoint_flow import configs
from fixedpoint_flow.methods import registry
from fixedpoint_flow.methods.base import Method
from fixedpoint_flow.methods.registry import Code
from fixedpoint_flow.models.absent import absent_family
from fixedpoint_flow.models.base import Family
from fixedpoint_flow.runs.manifest import Manifest
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.base import ScoreFunction

_log = logging.getLogger(__name__)


def describe(method: Method, family: Family) -> Json | None:
    """Records which parts of a run are a user's code.

    Args:
      method: the method that trains the run.
      family: the family of its network.

    Returns:
      A manifest's `code`: the stamp of each such part, and a `file`. None if there are none.
    """
    parts: dict[str, Code] = {"method": method, "family": family}
    own = {role: part for role, part in parts.items() if not registry.is_ours(part)}
    names = (registry.own_file(part) for part in own.values() if registry.own_parts(part))
    stamps = {role: registry.stamp(part) for role, part in own.items()}
    return {**stamps, "file": next(names, "its file")} if own else None


@functools.cache
def _warn_once(name: str, file: str) -> None:
    _log.warning(
        "%s has changed in %s: the run's parameters were trained by its earlier code", name, file
    )


@dataclasses.dataclass(frozen=True)
class Offered:
    """The user's code that is at hand when a run is opened.

    Attributes:
      settings: the settings of their experiment; empty if they have named none.
      values: further objects, among which there may be methods and families.
      config: the experiment file that the settings came from, for error messages.
    """

    settings: Json = dataclasses.field(default_factory=dict)
    values: Iterable[object] = ()
    config: str = ""

    @classmethod
    def in_file(cls, config: str) -> Self:
        """Runs an experiment file.

        Args:
          config: `FILE[:PRESET]`, or empty for none.

        Returns:
          The code that its settings hold.
        """
        return cls(configs.read(config).to_dict() if config else {}, config=config)

    def _named(self, manifest: Manifest, role: str, kind: type[Code]) -> list[Code]:
        """Lists the offered parts that have the name of the run's own `method` or `family`."""
        values = [*(value for _, value in configs.flatten(self.settings)), *self.values]
        values += [value.family for value in values if isinstance(value, Method)]
        name = (manifest.code or {}).get(role, "").rpartition("@")[0]
        return [v for v in values if isinstance(v, kind) and registry.name_of(v) == name]

    def method_of(self, manifest: Manifest) -> Method | None:
        """Finds the method that trained a run.

        Args:
          manifest: the run's manifest.

        Returns:
          The method; None if it is a user's, and is not offered.
        """
        if "method" not in (manifest.code or {}):
            return registry.find(manifest.kind, "the run's kind")
        return cast(Method | None, next(iter(self._named(manifest, "method", Method)), None))

    def family_of(self, manifest: Manifest) -> Family:
        """Finds the family of a run's network.

        Args:
          manifest: the run's manifest.

        Returns:
          The family; a stand-in if it is a user's, and is not offered.
        """
        name = manifest.network["family"]
        if "family" in (manifest.code or {}):
            return cast(
                Family, next(iter(self._named(manifest, "family", Family)), absent_family(name))
            )
        if name not in registry.FAMILIES:
            raise UserError(f"this release has no family of networks named {name}; upgrade")
        return registry.FAMILIES[name]

    def scores_of(self, manifest: Manifest) -> ScoreFunction | None:
        """Finds the user's function `eval.scores`.

        Args:
          manifest: the run's manifest.

        Returns:
          The function of the offered experiment; or else the one among `values` that the run was
          last scored by; or None.
        """
        name = manifest.scores.rpartition("@")[0]
        stored = (v for v in self.values if name and getattr(v, "__qualname__", "") == name)
        found = self.settings.get("eval", {}).get("scores") or next(stored, None)
        return cast(ScoreFunction | None, found)

    def warn_of_edits(self, manifest: Manifest) -> None:
        """Warns where the offered code differs from the source that trained a run.

        Args:
          manifest: the run's manifest.
        """
        for role, kind in (("method", Method), ("family", Family)):
            found = self._named(manifest, role, kind)
            if found and (manifest.code or {})[role] not in map(registry.stamp, found):
                _warn_once(registry.name_of(found[0]), registry.own_file(found[0]))
