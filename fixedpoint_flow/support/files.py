"""Writing files and folders so that a crash leaves the old version or the new, never a part."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

from fixedpoint_flow.support.errors import Stopped, UserError, brief
from fixedpoint_flow.support.options import Json

LOCK = ".lock"
# The files that identify a run, a token store and a partial store. They reserve `_KEPT`.
_MARKS = (
    ("manifest.json", "constants.npz"),
    ("store.json", "tokens.bin"),
    ("progress.json", "tokens.bin"),
)
_KEPT = {
    *("manifest.json", "constants.npz", "weights", "checkpoints", "sampler", LOCK),
    *("source", "fingerprint.json"),
    *("metrics.jsonl", "events", "results.json", "samples.jsonl", "report.html"),
    *("figures", "tables", "outputs", "wandb"),
    *("store.json", "tokens.bin", "texts.jsonl", "tokenizer.json", "tokenizer_config.json"),
}


@contextlib.contextmanager
def stopping_cleanly() -> Iterator[None]:
    """Turns a SIGTERM that would kill the process into `Stopped`, so that drafts are removed."""

    def stop(number: int, frame: FrameType | None) -> None:
        raise Stopped(None, number)

    in_main = threading.current_thread() is threading.main_thread()
    if takes_over := in_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        if takes_over:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Lets the caller write a file or folder that appears whole or not at all.

    Args:
      path: the final place. Missing parent folders are made.

    Yields:
      A temporary path, which is renamed to `path` if the block succeeds and is removed otherwise.

    Raises:
      UserError: if the system refuses a write.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with stopping_cleanly():
            yield draft
        draft.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or brief(error)}") from error
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


def cache_folder() -> Path:
    """Returns the user's folder for what this package can make again, such as compiled programs."""
    return Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "fixedpoint_flow")


def require_local(name: str) -> None:
    """Refuses a URL such as `gs://bucket/runs`, which `Path` would turn into a local folder.

    Args:
      name: a path or a source's name, as the user wrote it.

    Raises:
      UserError: if `name` is a URL.
    """
    if re.match(r"\s*(tfds:|hf:)?[a-z][a-z0-9+.-]+://", name, re.IGNORECASE):
        raise UserError(
            f"{name} is a URL, and only paths are read and written; mount or download it "
            "(gcsfuse mounts a bucket), and give the folder"
        )


def stored_in(path: Path) -> Path | None:
    """Finds the run or token store that contains a path.

    Args:
      path: a file or folder, which need not exist.

    Returns:
      The folder of the run or store, which may be `path` itself; None if there is none.
    """
    for folder in (path.resolve(), *path.resolve().parents):
        if any(all((folder / name).is_file() for name in names) for names in _MARKS):
            return folder
    return None


def require_writable(path: Path, *inputs: str) -> None:
    """Refuses an output that would replace an input, or a file of a run or token store.

    Args:
      path: the output.
      *inputs: the files and folders that the job reads. Empty names are ignored.

    Raises:
      UserError: if writing would do so, or if `path` is a special file such as a device.
    """
    resolved, folder = path.resolve(), stored_in(path)
    if folder and resolved != folder and resolved.relative_to(folder).parts[0].lower() in _KEPT:
        raise UserError(f"{path} is among the files reserved by {folder}; choose another name")
    given = (Path(name).expanduser().resolve() for name in inputs if name)
    if path.exists() and any(resolved.is_relative_to(other) for other in given):
        raise UserError(f"{path} is an input of this job or its run; choose another name")
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise UserError(f"{path} is not a regular file or folder")


def require_vacant(path: Path) -> None:
    """Refuses a place for a new folder that already holds something.

    Args:
      path: the new folder's place. An empty folder is accepted.

    Raises:
      UserError: if the place is taken, or is reserved by a run or token store.
    """
    require_writable(path)
    if path.exists() and (not (path.name and path.is_dir()) or any(path.iterdir())):
        raise UserError(f"{path} already exists; choose a new folder")


def write_text(path: Path, text: str | Iterable[str]) -> None:
    """Writes a UTF-8 file atomically, replacing any earlier one.

    Args:
      path: the file.
      text: the content, whole or in parts. No line ends are added.
    """
    with staged(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines([text] if isinstance(text, str) else text)
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, value: object) -> None:
    """Writes an indented JSON file atomically, replacing any earlier one.

    Args:
      path: the file.
      value: anything that `json.dumps` takes.
    """
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Json:
    """Reads a file that holds one JSON object.

    Args:
      path: the file.

    Returns:
      The object, as a dict.

    Raises:
      UserError: if the file is damaged.
    """
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged: {brief(error)}") from error


def read_versioned(path: Path, version: int) -> Json:
    """Reads a JSON object and checks its `format` field.

    Args:
      path: the file.
      version: the format that this release reads.

    Returns:
      The object, as a dict.

    Raises:
      UserError: if the file is damaged or has another format.
    """
    if (found := (record := read_json(path)).get("format")) is None:
        raise UserError(f"{path} is damaged: it has no format field")
    if found != version:
        raise UserError(f"{path} has format {found}, and this release reads {version}; upgrade")
    return record


def fingerprint(value: object) -> str:
    """Computes a short hash of a JSON value, whatever the order of its keys.

    Args:
      value: anything that `json.dumps` takes.

    Returns:
      Ten hexadecimal digits.
    """
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]
