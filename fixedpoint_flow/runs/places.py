"""Where a run's name leads: to a folder, to the Hub, or to a model that comes with the package."""

import os
from pathlib import Path

from fixedpoint_flow.runs import manifest
from fixedpoint_flow.support import files, hub

PRETRAINED = Path(__file__).resolve().parents[1] / "pretrained"
NAMES = ("sotu", "sotu-teacher")
Place = str | os.PathLike[str]


def locate(name: Place) -> Path:
    """A run's folder. A user's own run of a pretrained model's name comes before that model."""
    files.require_local(name := os.fspath(name))
    if name.lower().startswith(hub.PREFIX):
        return hub.snapshot(name[len(hub.PREFIX) :], manifest.FILENAME)
    if name.lower() in NAMES and not Path(name, manifest.FILENAME).is_file():
        return PRETRAINED / name.lower()
    return Path(name).expanduser()


def is_pretrained(folder: Path) -> bool:
    """Whether the run there came with the package."""
    return folder.resolve().parent == PRETRAINED


def is_borrowed(folder: Path) -> bool:
    """The package and the Hub's cache are not ours to write in."""
    return is_pretrained(folder) or hub.is_cached(folder)
