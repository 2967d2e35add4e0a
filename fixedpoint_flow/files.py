"""Writing files and folders so that a crash leaves the old version or the new, never a part."""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from fixedpoint_flow.errors import UserError, brief
from fixedpoint_flow.options import Json


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or folder, which becomes `path` if nothing goes wrong."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        yield draft
        draft.replace(path)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


def require_local(name: str) -> None:
    """Refuses `gs://bucket/runs` and its like, which `Path` would turn into a local folder."""
    if re.match(r"\s*(tfds:|hf:)?[a-z][a-z0-9+.-]+://", name, re.IGNORECASE):
        raise UserError(
            f"{name} is a URL, and only paths are read and written; mount or download it "
            "(gcsfuse mounts a bucket), and give the folder"
        )


def require_vacant(path: Path) -> None:
    """Refuses a place for a new folder that already holds something."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists; choose a new folder")


def write_text(path: Path, text: str) -> None:
    """Replaces the file in one step."""
    with staged(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, value: object) -> None:
    """Replaces the file in one step."""
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def read_versioned(path: Path, version: int) -> Json:
    """A JSON object whose `format` is one that this release can open."""
    try:
        record: Json = json.loads(path.read_text(encoding="utf-8-sig"))
        found = record["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged: {brief(error)}") from error
    if found != version:
        raise UserError(f"{path} has format {found}, and this release reads {version}; upgrade")
    return record


def fingerprint(value: object) -> str:
    """A short hash of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]
