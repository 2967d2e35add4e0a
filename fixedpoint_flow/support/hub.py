"""Files of a model, from a local folder or the Hugging Face Hub."""

import functools
import hashlib
from pathlib import Path

from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import UserError, brief

PREFIX = "hf:"


def place(model: str) -> tuple[str, str | None]:
    """Splits a model's name into the two arguments that Hugging Face's loaders take.

    Args:
      model: a local folder, or a Hub model as `OWNER/NAME[@REVISION]`.

    Returns:
      The folder's path or the Hub name, and the revision, which is None unless one is named.
    """
    if (folder := Path(model).expanduser()).is_dir():
        return str(folder), None
    name, _, revision = model.partition("@")
    return name, revision or None


def optional_file(model: str, filename: str) -> Path | None:
    """Finds a file of a model, and downloads the file if it is not cached.

    Args:
      model: a local folder, or a Hub model as `OWNER/NAME[@REVISION]`.
      filename: the file's path within the model.

    Returns:
      The local path, or None if the model has no such file.

    Raises:
      UserError: if the download fails.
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
    """Finds a file that a model must have, and downloads the file if it is not cached.

    Args:
      model: a local folder, or a Hub model as `OWNER/NAME[@REVISION]`.
      filename: the file's path within the model.

    Returns:
      The local path.

    Raises:
      UserError: if the model has no such file, or the download fails.
    """
    if (file := optional_file(model, filename)) is None:
        raise UserError(f"{model} has no {filename}")
    return file


@functools.cache
def snapshot(name: str, mark: str) -> Path:
    """Downloads all the files of a Hub model.

    Args:
      name: `OWNER/NAME[@REVISION]`.
      mark: a file that the model must have. It is fetched first, so a wrong model is refused early.

    Returns:
      The model's folder in the Hub's cache.

    Raises:
      UserError: if the model lacks `mark`, or the download fails.
    """
    import huggingface_hub

    model, _, revision = name.partition("@")
    try:
        huggingface_hub.hf_hub_download(model, mark, revision=revision or None)
        return Path(huggingface_hub.snapshot_download(model, revision=revision or None))
    except Exception as error:  # The client's errors share no base class.
        raise UserError(f"cannot download {mark} of {name}: {brief(error)}") from error


def is_cached(folder: Path) -> bool:
    """Tells whether a folder is one that `snapshot` returns.

    Args:
      folder: any path.

    Returns:
      True if the path ends in `models--OWNER--NAME/snapshots/COMMIT`.
    """
    return folder.match("models--*/snapshots/*")


@functools.cache
def _hashed(file: Path, stamp: object) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def sha256(file: Path) -> str:
    """Computes the SHA-256 of a file. A process reads each file once, unless the file changes.

    Args:
      file: the file to hash.

    Returns:
      The digest, in hexadecimal.
    """
    file, status = file.resolve(), file.stat()
    if file.parent.name == "blobs" and len(file.name) == 64:  # The Hub's cache names it by hash.
        return file.name
    return _hashed(file, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def weight_files(model: str) -> set[Path]:
    """Finds a model's safetensors files, and downloads any that are not cached.

    Args:
      model: a local folder, or a Hub model as `OWNER/NAME[@REVISION]`.

    Returns:
      The path of the one file of parameters, or the paths of its shards.

    Raises:
      UserError: if the model has neither.
    """
    if weights := optional_file(model, "model.safetensors"):
        return {weights}
    if index := optional_file(model, "model.safetensors.index.json"):
        return {model_file(model, name) for name in files.read_json(index)["weight_map"].values()}
    raise UserError(f"{model} has no model.safetensors")


def content(model: str) -> str:
    """Computes a hash of a model's `config.json` and parameters, downloading them if necessary.

    Args:
      model: a local folder, or a Hub model as `OWNER/NAME[@REVISION]`.

    Returns:
      A short hash, which does not depend on where the files lie.
    """
    hashed = {*weight_files(model), model_file(model, "config.json")}
    return files.fingerprint(sorted(map(sha256, hashed)))
