"""What a run's `manifest.json` holds."""

import dataclasses
import importlib.metadata
import logging
from pathlib import Path
from typing import Self

from fixedpoint_flow import __version__
from fixedpoint_flow.runs import migrations
from fixedpoint_flow.support import files, options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Count, Json, Whole
from fixedpoint_flow.tasks import base as tasks

FORMAT, FILENAME = 1, "manifest.json"
_LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint", "numpy", "tokenizers")
_WRITTEN_WHEN_NULL = ("digest", "teacher", "init")
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    """The typed content of a run's `manifest.json`. docs/formats.md explains the fields."""

    format: int = FORMAT
    id: str = ""
    name: str = ""
    kind: str
    step: Whole = 0
    digest: str | None = None
    teacher: Json | None = None
    init: Json | None = None
    network: Json = dataclasses.field(default_factory=dict)
    flow: Json = dataclasses.field(default_factory=dict)
    latents: Json = dataclasses.field(default_factory=dict)
    prompts: Json | None = None
    length: int
    precision: str = "auto"
    sample: Json
    eval_steps: tuple[Count, ...] = (1,)
    code: Json | None = None
    tokenizer: str | None = None
    end_token: str | None = None
    encoder_content: str | None = None
    imported: str | None = None
    rounded: bool | None = None
    data: Json | None = None
    config: Json | None = None
    versions: Json | None = None
    experiment: str | None = None
    overridden: list[str] | None = None
    command: str | None = None
    commit: str | None = None
    experiment_commit: str | None = None
    hardware: Json | None = None
    skipped_steps: int | None = None
    train_seconds: float | None = None
    watch_seconds: float | None = None
    unfinished: bool | None = None

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        """Builds a manifest from JSON, and checks its fields.

        Args:
          stored: the fields by name. Unknown ones are ignored.

        Returns:
          The manifest.
        """
        return options.record(cls, stored, "the manifest's ")

    def to_json(self) -> Json:
        """Returns the manifest as JSON, without the optional fields that this run lacks."""
        fields = dataclasses.asdict(self) | {"eval_steps": list(self.eval_steps)}
        return {k: v for k, v in fields.items() if v is not None or k in _WRITTEN_WHEN_NULL}

    @property
    def task(self) -> tasks.Task:
        """The task that the run was trained on, which is the paper's if the manifest names none."""
        packing = (self.data or {}).get("packing", "wrapped")
        return tasks.resolve(packing, (self.config or {}).get("data"))

    @property
    def scores(self) -> str:
        """The stamp of the user's function `eval.scores`; empty if there was none."""
        return (self.config or {}).get("eval", {}).get("scores") or ""

    def split_of(self, digest: str) -> str | None:
        """Tells how a text was split when this run was trained.

        Args:
          digest: the digest of a token store.

        Returns:
          "hash", "end" or "none"; None if the run was not trained on that store.
        """
        data = self.data or {}
        return data["split"] if data.get("digest") == digest else None

    def reference(self) -> Json:
        """Returns the record by which another manifest names this run and its teachers."""
        named = dict(id=self.id, kind=self.kind, step=self.step, digest=self.digest)
        return dict(named, teacher=self.teacher)


def read(folder: Path) -> Manifest:
    """Reads a run's manifest, and upgrades one that an earlier release wrote.

    Args:
      folder: the run's folder.

    Returns:
      The manifest.

    Raises:
      UserError: if the folder has no manifest, or a damaged one.
    """
    if not (folder / FILENAME).is_file():
        raise UserError(f"no run at {folder}: it has no {FILENAME}")
    stored = files.read_versioned(folder / FILENAME, FORMAT)
    try:
        return Manifest.from_json(migrations.upgraded(stored))
    except UserError as error:
        raise UserError(f"{folder} is damaged: {error}") from error


def read_if_sound(folder: Path) -> Manifest | None:
    """Reads one manifest among many, where a damaged one should not stop the job.

    Args:
      folder: a folder that may hold a run.

    Returns:
      The manifest. None if there is none, or, after a warning, if it cannot be read.
    """
    try:
        return read(folder) if (folder / FILENAME).is_file() else None
    except UserError as error:
        _log.warning("%s is left out: %s", folder.name, error)
        return None


def is_finished(folder: Path) -> bool:
    """Tells whether a folder holds a finished run.

    Args:
      folder: a folder that may hold a run.

    Returns:
      True if it has a manifest with the digest of the final parameters.
    """
    return (folder / FILENAME).is_file() and bool(read(folder).digest)


def versions() -> dict[str, str]:
    """Returns the installed versions of this package and of the libraries that shape a run."""
    found = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return found | {"fixedpoint_flow": __version__}
