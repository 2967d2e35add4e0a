"""From `--config`, its overrides and `--sweep` to plain dictionaries."""

import difflib
import importlib.util
import itertools
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from fixedpoint_flow.errors import UserError

_PREFIX = "--config."
_PACKAGE = Path(__file__).parent.parent


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _experiment_file(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    installed = _PACKAGE / "experiments"
    folder = installed if installed.is_dir() else _PACKAGE.parent / "experiments"
    known = {file.stem: file for file in sorted(folder.glob("[!_]*.py"))}
    if name not in known:
        raise UserError(f"no experiment {name}; give a file, or one of {', '.join(known)}")
    return known[name]


def _read(config: str) -> ConfigDict:
    name, _, preset = (config, "", "") if Path(config).is_file() else config.rpartition(":")
    file = _experiment_file(name or preset)
    spec = importlib.util.spec_from_file_location(f"experiment_{file.stem}", file)
    if spec is None or spec.loader is None:
        raise UserError(f"{file} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(module, "get_config"):
        raise UserError(f"{file} has no get_config function")
    return module.get_config(preset) if name and preset else module.get_config()


def _override(config: ConfigDict, overrides: Sequence[str]) -> dict[str, Any]:
    keys = [key for key, _ in flatten(config.to_dict())]
    for argument in overrides:
        key = argument.removeprefix(_PREFIX).partition("=")[0]
        if argument.startswith(_PREFIX) and key not in keys:
            same_name = [k for k in keys if k.split(".")[-1] == key.split(".")[-1]]
            near = same_name[:3] or difflib.get_close_matches(key, keys, 1)
            hint = f"; did you mean {' or '.join(near)}?" if near else ""
            raise UserError(f"unknown config key {key}{hint}")
    values, argv = flags.FlagValues(), ["", *overrides]
    config_flags.DEFINE_config_dict("config", config, flag_values=values, sys_argv=argv)
    try:
        strays = values(argv)[1:]
    except (TypeError, SyntaxError) as error:
        raise UserError(f"cannot apply the overrides: {error}") from error
    if strays:
        raise UserError(f"stray argument {strays[0]!r}; write overrides as --config.key=value")
    settings: dict[str, Any] = values.config.to_dict()
    return settings


def load(config: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The settings of `FILE[:PRESET]` or `NAME[:PRESET]`, after `--config.key=value` overrides."""
    return _override(_read(config), overrides)


def grid(sweep: Sequence[str]) -> list[dict[str, str]]:
    """Every combination of the values in `KEY=A,B,C` axes. Commas in brackets do not split."""
    axes = {}
    for axis in sweep:
        key, _, values = axis.partition("=")
        key = key.strip().removeprefix("config.")
        if not values or key in axes:
            raise UserError(f"--sweep={axis}: write each key once, as --sweep=KEY=A,B,C")
        axes[key] = dict.fromkeys(value.strip() for value in re.split(r",(?![^()]*\))", values))
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
