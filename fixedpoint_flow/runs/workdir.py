"""Runs as they lie in a workdir: their teachers, their text and their settings."""

import logging
from pathlib import Path

from fixedpoint_flow import configs
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.data.packing import Corpus
from fixedpoint_flow.errors import UserError
from fixedpoint_flow.options import Json
from fixedpoint_flow.runs import manifest as manifests
from fixedpoint_flow.runs.manifest import Manifest

DATA, SCORES = "data", "scores"
_NO_SETTINGS = ("compute", "eval")
_log = logging.getLogger(__name__)


def find(workdir: Path) -> list[Path]:
    """The folders of its runs, by name."""
    if not workdir.is_dir():
        raise UserError(f"there is no folder {workdir}; name the runs' folder by --workdir")
    if (workdir / manifests.FILENAME).is_file():
        raise UserError(f"{workdir} is a run; --workdir is the folder that holds runs")
    return sorted(
        f for f in workdir.iterdir() if (f / manifests.FILENAME).is_file() and f.name[0] != "."
    )


def lineage(folder: Path) -> dict[Path, Manifest]:
    """The run, after those of its teachers that still lie beside it."""
    chain = [(folder, manifests.read(folder))]
    while teacher := chain[0][1].teacher:
        beside = folder.resolve().parent / teacher["id"]
        if not (beside / manifests.FILENAME).is_file() or beside in dict(chain):
            break
        if (manifest := manifests.read(beside)).digest != teacher["digest"]:
            _log.warning("%s has changed since it taught this run, and is left out", beside)
            break
        chain.insert(0, (beside, manifest))
    return dict(chain)


def corpus_of(folder: Path, manifest: Manifest) -> Corpus | None:
    """The text that a run was trained on, if its token store is still at hand."""
    data = manifest.data or {}
    if "store" not in data or not (folder / data["store"] / stores.INDEX).is_file():
        return None
    return Corpus(stores.open_store(folder / data["store"]), manifest.length, data["packing"])


def settings_of(manifest: Manifest) -> Json:
    """Those that shape the run or its samples, by their dotted keys."""
    sections = {k: v for k, v in (manifest.config or {}).items() if k not in _NO_SETTINGS}
    return dict(configs.flatten(sections))


def size_of(folder: Path) -> int:
    """In bytes."""
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
