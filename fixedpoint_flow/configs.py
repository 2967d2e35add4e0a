"""Finding and running an experiment file."""

import importlib.util
import sys
from collections.abc import Iterator, Mapping
from copy import deepcopy
from pathlib import Path

from ml_collections import ConfigDict

from fixedpoint_flow.support.errors import UserError

_PACKAGE = Path(__file__).parent


def flatten(settings: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Walks through nested settings.

    Args:
      settings: nested mappings.
      prefix: text to put before every key.

    Yields:
      The dotted key and the value of each setting.
    """
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def copy(config: ConfigDict) -> ConfigDict:
    """Copies settings, so that changing the copy leaves the original as it is.

    Args:
      config: an experiment's settings, or a section of them.

    Returns:
      A copy that keeps the types of unset keys. Its values, such as a method, are the same objects.
    """
    return deepcopy(config, {id(value): value for _, value in flatten(config.to_dict())})


def _experiments() -> Path:
    installed = _PACKAGE / "experiments"
    return installed if installed.is_dir() else _PACKAGE.parent / "experiments"


def _experiment_file(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    known = {file.stem: file for file in sorted(_experiments().glob("[!_]*.py"))}
    if name not in known:
        raise UserError(f"no experiment {name}; give a file, or one of {', '.join(known)}")
    return known[name]


def locate(config: str) -> tuple[Path, str]:
    """Finds the file of an experiment.

    Args:
      config: `FILE[:PRESET]`, or `NAME[:PRESET]` for one of the package's experiments.

    Returns:
      The file, and the preset's name, which is empty if none is given.

    Raises:
      UserError: if there is no such file or experiment.
    """
    name, _, preset = (config, "", "") if Path(config).is_file() else config.rpartition(":")
    return _experiment_file(name or preset), preset if name else ""


def is_ours(config: str) -> bool:
    """Tells whether an experiment comes with the package.

    Args:
      config: `FILE[:PRESET]`, or `NAME[:PRESET]` for one of the package's experiments.

    Returns:
      True if the file lies in the package's folder of experiments.
    """
    return locate(config)[0].resolve().parent == _experiments().resolve()


def read(config: str) -> ConfigDict:
    """Runs an experiment file and calls its `get_config`.

    The folder of a user's file is added to `sys.path`.

    Args:
      config: `FILE[:PRESET]`, or `NAME[:PRESET]` for one of the package's experiments.

    Returns:
      The experiment's settings.

    Raises:
      UserError: if the file does not define an experiment.
    """
    file, preset = locate(config)
    spec = importlib.util.spec_from_file_location(f"experiment_{file.stem}", file)
    if spec is None or spec.loader is None:
        raise UserError(f"{file} is not a Python file")
    if not is_ours(config) and (folder := str(file.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # The file may import others that lie beside it.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(module, "get_config"):
        raise UserError(f"{file} has no get_config function")
    settings = module.get_config(preset) if preset else module.get_config()
    if not isinstance(settings, ConfigDict) or "stages" not in settings:
        raise UserError(f"get_config in {file} must return presets.experiment(...)")
    return settings
