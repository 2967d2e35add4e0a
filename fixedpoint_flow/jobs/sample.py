"""`--mode=sample`: texts from a run, as JSON lines."""

import json
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from absl import flags

from fixedpoint_flow import files, options
from fixedpoint_flow.data.tokenizer import BROKEN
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
_log = logging.getLogger(__name__)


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


def _lines(run: Run, tokens: np.ndarray) -> Iterator[str]:
    broken = 0
    for row in tokens:
        (text,) = run.texts([row])
        broken += BROKEN in text
        yield json.dumps({"text": text, "tokens": row.tolist()}) + "\n"
    if broken:
        _log.warning("%d of the samples have broken bytes, which show as U+FFFD", broken)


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
    if output:
        text = (loaded.metadata.config or {}).get("data", {}).get("source", "")
        files.require_writable(Path(output), text, config, config.rpartition(":")[0])
    if "--help" in sampler_flags:
        print(_flags(loaded).get_help(include_special_flags=False).split(":\n", 1)[1])
        return
    key, given = jax.random.key(seed), _parse(_flags(loaded), sampler_flags)
    tokens = generation.generate(key, loaded, num_samples, batch_size=batch_size, **given)
    if output:
        files.write_text(Path(output).resolve(), _lines(loaded, tokens))
    else:
        sys.stdout.writelines(_lines(loaded, tokens))
