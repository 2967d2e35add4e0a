"""From `--config`, its overrides and `--sweep` to plain dictionaries."""

import difflib
import itertools
import re
from collections.abc import Sequence

from absl import flags
from ml_collections import ConfigDict, config_flags

from fixedpoint_flow import configs
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json

_PREFIX = "--config."


def _override(config: ConfigDict, overrides: Sequence[str]) -> Json:
    keys = [key for key, _ in configs.flatten(config.to_dict())]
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
    settings: Json = values.config.to_dict()
    return settings


def load(config: str | ConfigDict, overrides: Sequence[str] = ()) -> Json:
    """Reads an experiment's settings and applies overrides to them.

    Args:
      config: `FILE[:PRESET]`, `NAME[:PRESET]`, or a `ConfigDict`, which is left unchanged.
      overrides: arguments of the form `--config.key=value`.

    Returns:
      The settings, as nested dicts.

    Raises:
      UserError: if an override names an unknown key or is malformed.
    """
    settings = configs.read(config) if isinstance(config, str) else configs.copy(config)
    return _override(settings, overrides)


def grid(sweep: Sequence[str]) -> list[dict[str, str]]:
    """Expands the axes of a sweep into every combination of their values.

    Args:
      sweep: axes of the form `KEY=A,B,C`. A comma within parentheses does not separate values.

    Returns:
      A dict for each combination, from each key to its unparsed value.

    Raises:
      UserError: if an axis has no values, or a key is repeated.
    """
    axes = {}
    for axis in sweep:
        key, _, values = axis.partition("=")
        key = key.strip().removeprefix("config.")
        if not values or key in axes:
            raise UserError(f"--sweep={axis}: write each key once, as --sweep=KEY=A,B,C")
        axes[key] = dict.fromkeys(value.strip() for value in re.split(r",(?![^()]*\))", values))
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
