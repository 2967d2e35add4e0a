"""Resolving a run's name: a folder, a run on the Hub, or a model that comes with the package."""

import os
from pathlib import Path

from fixedpoint_flow.runs import manifest
from fixedpoint_flow.support import files, hub

PRETRAINED = Path(__file__).resolve().parents[1] / "pretrained"
NAMES = ("sotu", "sotu-teacher", "sudoku")
Place = str | os.PathLike[str]


def locate(name: Place) -> Path:
    """Finds a run's folder, and downloads a run that is on the Hub.

    Args:
      name: a path, `hf:OWNER/NAME`, or the name of a pretrained model. A local run with such a name
        is preferred to the pretrained model.

    Returns:
      The local folder.
    """
    files.require_local(name := os.fspath(name))
    if name.lower().startswith(hub.PREFIX):
        return hub.snapshot(name[len(hub.PREFIX) :], manifest.FILENAME)
    if name.lower() in NAMES and not Path(name, manifest.FILENAME).is_file():
        return PRETRAINED / name.lower()
    return Path(name).expanduser()


def is_pretrained(folder: Path) -> bool:
    """Tells whether a run comes with the package.

    Args:
      folder: the run's folder.

    Returns:
      True for the folder of a pretrained model.
    """
    return folder.resolve().parent == PRETRAINED


def is_borrowed(folder: Path) -> bool:
    """Tells whether a run lies in a place that must not be written to.

    Args:
      folder: the run's folder.

    Returns:
      True for a folder in the package or in the Hub's cache.
    """
    return is_pretrained(folder) or hub.is_cached(folder)
