"""Files of a model, from a local folder or the Hugging Face Hub."""

import functools
import hashlib
from pathlib import Path

from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import UserError, brief

PREFIX = "hf:"


def place(model: str) -> tuple[str, str | None]:
    """A folder's path or a Hub model's name, and the revision of `OWNER/NAME@REVISION`."""
    if (folder := Path(model).expanduser()).is_dir():
        return str(folder), None
    name, _, revision = model.partition("@")
    return name, revision or None


def optional_file(model: str, filename: str) -> Path | None:
    """The path of `filename` in the folder or Hub model `model`; None if the model has none.

    A Hub model is `OWNER/NAME[@REVISION]`.
    """
    if (folder := Path(model).expanduser()).is_dir():
        return folder / filename if (folder / filename).is_file() else None
    import huggingface_hub
    from huggingface_hub.errors import RemoteEntryNotFoundError

    name, revision = place(model)
    try:
        cached = huggingface_hub.try_to_load_from_cache(name, filename, revision=revision)
        if cached is not None:  # Anything but a path records that the model has no such file.
            return Path(cached) if isinstance(cached, str) else None
        return Path(huggingface_hub.hf_hub_download(name, filename, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The client's errors share no base class.
        raise UserError(f"cannot download {filename} of {model}: {brief(error)}") from error


def model_file(model: str, filename: str) -> Path:
    """As `optional_file`, for a file that the model must have."""
    if (file := optional_file(model, filename)) is None:
        raise UserError(f"{model} has no {filename}")
    return file


@functools.cache
def snapshot(name: str, mark: str) -> Path:
    """The files of `OWNER/NAME[@REVISION]`. One without the file `mark` is refused first."""
    import huggingface_hub

    model, _, revision = name.partition("@")
    try:
        huggingface_hub.hf_hub_download(model, mark, revision=revision or None)
        return Path(huggingface_hub.snapshot_download(model, revision=revision or None))
    except Exception as error:  # The client's errors share no base class.
        raise UserError(f"cannot download {mark} of {name}: {brief(error)}") from error


def is_cached(folder: Path) -> bool:
    """Whether this is a folder that `snapshot` gives: `models--OWNER--NAME/snapshots/COMMIT`."""
    return folder.match("models--*/snapshots/*")


@functools.cache
def _hashed(file: Path, stamp: object) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def sha256(file: Path) -> str:
    """Of a file's bytes. It is read once, unless it changes."""
    file, status = file.resolve(), file.stat()
    if file.parent.name == "blobs" and len(file.name) == 64:  # The Hub's cache names it so.
        return file.name
    return _hashed(file, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def weight_files(model: str) -> set[Path]:
    """A model's one file of weights, or its shards, which this downloads."""
    if weights := optional_file(model, "model.safetensors"):
        return {weights}
    if index := optional_file(model, "model.safetensors.index.json"):
        return {model_file(model, name) for name in files.read_json(index)["weight_map"].values()}
    raise UserError(f"{model} has no model.safetensors")


def content(model: str) -> str:
    """A hash of a model's settings and weights, which this downloads."""
    hashed = {*weight_files(model), model_file(model, "config.json")}
    return files.fingerprint(sorted(map(sha256, hashed)))
