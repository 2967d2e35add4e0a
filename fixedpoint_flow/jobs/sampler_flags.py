"""The options of a run's sampler as flags, which can be parsed only once the run is open."""

from collections.abc import Sequence

from absl import flags

from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.sampler_settings import sampler_options, sampler_settings
from fixedpoint_flow.support import options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json

_DEFINE = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
}


def _flags(run: Run) -> flags.FlagValues:
    values, usual = flags.FlagValues(), sampler_settings(run)
    for name, option in sampler_options(run).items():
        text = f"Must be {options.wanted(option.annotation)}. This run's: {usual.get(name)}."
        _DEFINE[option.type](name, None, text, flag_values=values)  # type: ignore[operator]
    return values


def sampler_help(run: Run) -> str:
    """Describes the flags of a run's sampler.

    Args:
      run: the run.

    Returns:
      The help text, with the run's own value of each.
    """
    return _flags(run).get_help(include_special_flags=False).split(":\n", 1)[1]


def parse_sampler_flags(run: Run, arguments: Sequence[str]) -> Json:
    """Parses the flags of a run's sampler.

    Args:
      run: the run.
      arguments: the flags, as they were typed.

    Returns:
      The value of each option that is given.

    Raises:
      UserError: for an argument that is no option of that sampler.
    """
    values = _flags(run)
    if rest := values(["", *arguments], known_only=True)[1:]:
        if not rest[0].startswith("-"):
            raise UserError(f"stray argument {rest[0]!r}; write flags as --name=value")
        name = rest[0].partition("=")[0]
        takes = ", ".join(f"--{flag}" for flag in values)
        raise UserError(f"{name} does not apply to this run, which takes {takes}")
    return {name: value for name, value in values.flag_values_dict().items() if value is not None}
