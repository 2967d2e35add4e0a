"""The lineage of a run: its teachers, and the runs that gave it initial parameters."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from fixedpoint_flow.runs import manifest as manifests
from fixedpoint_flow.runs import places
from fixedpoint_flow.runs.manifest import Manifest
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.support.options import Json

_log = logging.getLogger(__name__)


def _read(folder: Path, reference: Json) -> Manifest | None:
    """Reads the manifest in `folder`, if it is that of the run which `reference` names."""
    manifest = manifests.read_if_sound(folder)
    if manifest and manifest.digest != reference["digest"]:
        _log.warning("%s has changed since another run learned from it, and is left out", folder)
        return None
    return manifest


def lineage(folder: Path) -> dict[Path, Manifest]:
    """Follows a run's teachers back, as far as they are still in its workdir.

    Args:
      folder: the run's folder.

    Returns:
      The manifest of each run by its folder, from the earliest teacher to the run itself.
    """
    found = [(folder, manifests.read(folder))]
    while teacher := found[0][1].teacher:
        beside = folder.resolve().parent / teacher["id"]
        if beside in dict(found) or (manifest := _read(beside, teacher)) is None:
            break
        found.insert(0, (beside, manifest))
    return dict(found)


def _places(folder: Path | None, manifest: Manifest, reference: Json) -> Iterator[Path]:
    if folder:
        yield folder.resolve().parent / reference["id"]
    given = (manifest.config or {}).get(manifest.name, {}).get("init")
    if reference == manifest.init and given and not given.startswith("hf:"):
        yield places.locate(given)


def _find(folder: Path | None, manifest: Manifest, reference: Json) -> tuple[Path, Manifest] | None:
    for place in _places(folder, manifest, reference):
        if found := _read(place, reference):
            return place, found
    return None


def train_seconds(runs: Sequence[Run], without: Sequence[Run] = ()) -> float | None:
    """Sums the training time of runs, of their teachers and of their `init`, each counted once.

    Args:
      runs: the runs to count.
      without: earlier runs to leave out, with the runs that are reached only through them.

    Returns:
      The seconds. None if the time of any run is unknown, as that of an imported or deleted run is.
    """
    waiting = [(run.path, run.metadata) for run in runs]
    seen, total = {run.metadata.digest for run in (*runs, *without)}, 0.0
    while waiting:
        folder, manifest = waiting.pop()
        if manifest.train_seconds is None:
            return None
        total += manifest.train_seconds
        for reference in filter(None, (manifest.teacher, manifest.init)):
            if reference["digest"] not in seen:
                if (found := _find(folder, manifest, reference)) is None:
                    return None
                seen.add(reference["digest"])
                waiting.append(found)
    return total
