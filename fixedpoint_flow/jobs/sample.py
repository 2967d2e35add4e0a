"""`--mode=sample`: texts from a run, as JSON lines."""

import json
from collections.abc import Sequence
from pathlib import Path

import jax
from absl import flags

from fixedpoint_flow import files, options
from fixedpoint_flow.errors import UserError
from fixedpoint_flow.jobs import runtime
from fixedpoint_flow.options import Json
from fixedpoint_flow.runs import generation
from fixedpoint_flow.runs.run import Run, load_run

_DEFINE = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
}


def _flags(run: Run) -> flags.FlagValues:
    """One for each option of the run's sampler."""
    values, usual = flags.FlagValues(), generation.sampler_settings(run)
    for name, option in generation.sampler_options(run).items():
        text = f"Must be {options.wanted(option.annotation)}. This run's: {usual.get(name)}."
        _DEFINE[option.type](name, None, text, flag_values=values)  # type: ignore[operator]
    return values


def _parse(values: flags.FlagValues, arguments: Sequence[str]) -> Json:
    if rest := values(["", *arguments], known_only=True)[1:]:
        if not rest[0].startswith("-"):
            raise UserError(f"stray argument {rest[0]!r}; write flags as --name=value")
        name = rest[0].partition("=")[0]
        takes = ", ".join(f"--{flag}" for flag in values)
        raise UserError(f"{name} does not apply to this run, which takes {takes}")
    return values.flag_values_dict()


def sample(
    run: str,
    config: str = "",
    num_samples: int = 8,
    seed: int = 0,
    output: str = "",
    batch_size: int | None = None,
    sampler_flags: Sequence[str] = (),
) -> None:
    """Prints the samples, or writes them to `output`."""
    if output and Path(output).is_dir():
        raise UserError(f"{output} is a folder; --output names a file")
    runtime.start()
    loaded = load_run(run, config=config)
    if "--help" in sampler_flags:
        print(_flags(loaded).get_help(include_special_flags=False).split(":\n", 1)[1])
        return
    key, given = jax.random.key(seed), _parse(_flags(loaded), sampler_flags)
    tokens = generation.generate(key, loaded, num_samples, batch_size=batch_size, **given)
    pairs = zip(loaded.texts(tokens), tokens.tolist(), strict=True)
    lines = "".join(json.dumps({"text": text, "tokens": row}) + "\n" for text, row in pairs)
    if output:
        files.write_text(Path(output), lines)
    else:
        print(lines, end="")
