"""Finding the runs in a workdir, and their training data and settings."""

import logging
from pathlib import Path

from fixedpoint_flow import configs
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.runs import manifest as manifests
from fixedpoint_flow.runs.manifest import Manifest
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.corpus import Corpus

DATA, SCORES = "data", "scores"
_NO_SETTINGS = ("compute", "eval")
_log = logging.getLogger(__name__)


def find(workdir: Path) -> list[Path]:
    """Lists the runs in a workdir.

    Args:
      workdir: the folder that holds the runs.

    Returns:
      Their folders, sorted by name.

    Raises:
      UserError: if `workdir` is not a folder, or is itself a run.
    """
    if not workdir.is_dir():
        raise UserError(f"there is no folder {workdir}; name the runs' folder by --workdir")
    if (workdir / manifests.FILENAME).is_file():
        raise UserError(f"{workdir} is a run; --workdir is the folder that holds runs")
    return sorted(
        f for f in workdir.iterdir() if (f / manifests.FILENAME).is_file() and f.name[0] != "."
    )


def _store_of(folder: Path, manifest: Manifest, digest: str, usual: Path) -> stores.Store | None:
    """Finds a store by its content, with the run's tokenizer, at `usual` or in the workdir."""
    for path in (usual, *sorted((folder.resolve().parent / DATA).glob("*"))):
        if digest in ((index := stores.index_at(path)).get("digest"), stores.content(index)):
            store, own = stores.open_store(path), Tokenizer.load(folder, manifest.end_token or "")
            if store.tokenizer.digest() == own.digest():
                return store
    return None


def files_of(folder: Path, manifest: Manifest) -> dict[str, stores.Store] | None:
    """Opens the user's own validation and test files that a run was last scored on.

    Args:
      folder: the run's folder.
      manifest: the run's manifest.

    Returns:
      The store of each by its part; None if one of them is not at hand.
    """
    named, found = (manifest.config or {}).get("data", {}), {}
    for part, digest in (manifest.data or {}).get("files", {}).items():
        if (store := _store_of(folder, manifest, digest, Path(named.get(part, "")))) is None:
            _log.warning("the %s text of %s is not in its workdir", part, manifest.id)
            return None
        found[part] = store
    return found


def corpus_of(folder: Path, manifest: Manifest) -> Corpus | None:
    """Opens the data that a run was trained on.

    Args:
      folder: the run's folder.
      manifest: the run's manifest.

    Returns:
      The corpus. None unless a token store with the same tokens and tokenizer is at the recorded
      path or in the workdir, and so are any validation and test files.
    """
    data = manifest.data or {}
    if "store" not in data:
        return None
    store = _store_of(folder, manifest, data["digest"], folder / data["store"])
    if store is None and stores.index_at(folder / data["store"]):
        _log.warning("%s now holds another text than %s was trained on", data["store"], manifest.id)
    if store is None or (files := files_of(folder, manifest)) is None:
        return None
    return Corpus(store, manifest.length, manifest.task, data["split"], files=files, drop_long=True)


def settings_of(manifest: Manifest) -> Json:
    """Lists the settings that shape a run or its samples.

    Args:
      manifest: the run's manifest.

    Returns:
      The values by their dotted keys, without the sections `compute` and `eval`.
    """
    sections = {k: v for k, v in (manifest.config or {}).items() if k not in _NO_SETTINGS}
    return dict(configs.flatten(sections))


def size_of(folder: Path) -> int:
    """Measures a folder's size on disk.

    Args:
      folder: any folder.

    Returns:
      The total size of its files, in bytes.
    """
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
