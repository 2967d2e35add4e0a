"""Recording a run's origin: its command, the commits of its code, and its hardware."""

import contextlib
import platform
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

import jax
from ml_collections import ConfigDict

from fixedpoint_flow import configs
from fixedpoint_flow.hardware import memory
from fixedpoint_flow.support.options import Json


def _commit(file: Path) -> str | None:
    """Returns the commit of the repository that tracks a file, or None if none does.

    The suffix "-dirty" marks a repository with uncommitted changes.
    """
    git = ["git", "-C", str(file.resolve().parent)]
    describe = [*git, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        subprocess.check_output(
            [*git, "ls-files", "--error-unmatch", file.name], stderr=subprocess.DEVNULL
        )
        return subprocess.check_output(describe, stderr=subprocess.DEVNULL, text=True).strip()
    return None


def origin(config: str | ConfigDict, overrides: Sequence[str], workdir: Path) -> Json:
    """Records how a job was started.

    Args:
      config: the value of `--config`, or settings that were given in Python.
      overrides: the job's flags of the form `--config.KEY=VALUE`.
      workdir: the folder that holds the runs.

    Returns:
      The manifest's fields `overridden` and `commit`. For an experiment file, also `experiment`,
      `experiment_commit` and `command`.
    """
    keys = (flag.partition("=")[0] for flag in overrides if flag.startswith("--config."))
    overridden = [key.removeprefix("--config.") for key in keys]
    found: Json = {"overridden": overridden, "commit": _commit(Path(configs.__file__))}
    if not isinstance(config, str):
        return found
    file, preset = configs.locate(config)
    flags = [f"--config={config}", *overrides, f"--workdir={workdir}"]
    return found | {
        "experiment": ":".join(filter(None, [file.stem, preset])),
        "experiment_commit": _commit(file),
        "command": shlex.join(["python", "-m", "fixedpoint_flow.main", *flags]),
    }


def hardware() -> Json:
    """Returns a description of the devices of all processes, and of this process's host."""
    return {
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "processes": jax.process_count(),
        "cores": memory.count_cores(),
        "system": platform.platform(),
    }
