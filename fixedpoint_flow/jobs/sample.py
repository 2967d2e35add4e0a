"""`--mode=sample`: texts from a run, as JSON lines or lines of text."""

import json
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from absl import flags

from fixedpoint_flow import files, options
from fixedpoint_flow.data import documents, formats
from fixedpoint_flow.data.tokenizer import BROKEN
from fixedpoint_flow.errors import UserError
from fixedpoint_flow.jobs import runtime
from fixedpoint_flow.options import Json
from fixedpoint_flow.runs import generation, prompting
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


def _read_prompts(file: Path) -> list[str]:
    reading = documents.Reading(columns=formats.Column(("prompt", "text", "source"), or_only=True))
    texts = documents.whole(documents.read([file], reading), str(file))
    if not (prompts := [text for text in texts if text.strip()]):
        raise UserError(f"{file} holds no prompt")
    return prompts


def _record(run: Run, tokens: np.ndarray, prompt: str, suffix: str) -> Json:
    """The known parts of `text` are those that were typed, whatever the tokenizer makes of them."""
    if not (prompt or suffix):
        return {"text": run.texts([tokens])[0]}
    written = prompting.written(run, tokens, prompt, suffix)
    between = "\n" * ("source" in prompting.masks_of(run))
    return {"text": prompt + between + written + suffix, "prompt": prompt, "written": written}


def _records(run: Run, tokens: np.ndarray, prompts: Sequence[str], suffix: str) -> Iterator[Json]:
    broken = 0
    for row, prompt in zip(tokens, prompts, strict=True):
        record = _record(run, row, prompt, suffix)
        broken += BROKEN in record["text"]
        yield record | {"tokens": row.tolist()}
    if broken:
        _log.warning("%d of the samples have broken bytes, which show as U+FFFD", broken)


def _line(record: Json, text_only: bool) -> str:
    return (" ".join(record["text"].split()) if text_only else json.dumps(record)) + "\n"


def sample(
    run: str,
    config: str = "",
    num_samples: int | None = None,
    seed: int = 0,
    output: str = "",
    batch_size: int | None = None,
    prompt: str = "",
    prompts: str = "",
    suffix: str = "",
    text_only: bool = False,
    sampler_flags: Sequence[str] = (),
) -> None:
    """Prints the samples, or writes them to `output`: 8, or one for each prompt of a file."""
    if prompt and prompts:
        raise UserError("give --prompt or --prompts, and not both")
    starts = _read_prompts(Path(prompts).expanduser()) if prompts else [prompt]
    count = num_samples or (1 if prompts else 8)
    options.check("the count of samples", count * len(starts), options.Samples)
    starts = [start for start in starts for _ in range(count)]
    if output and Path(output).is_dir():
        raise UserError(f"{output} is a folder; --output names a file")
    runtime.start()
    loaded = load_run(run, config=config)
    if output:
        text = (loaded.metadata.config or {}).get("data", {}).get("source", "")
        files.require_writable(Path(output), text, prompts, config, config.rpartition(":")[0])
    if "--help" in sampler_flags:
        print(_flags(loaded).get_help(include_special_flags=False).split(":\n", 1)[1])
        return
    key, given = jax.random.key(seed), _parse(_flags(loaded), sampler_flags)
    given |= {"prompt": starts, "suffix": suffix, "batch_size": batch_size}
    tokens = generation.generate(key, loaded, len(starts), **given)
    lines = (_line(record, text_only) for record in _records(loaded, tokens, starts, suffix))
    if output:
        files.write_text(Path(output).resolve(), lines)
    else:
        sys.stdout.writelines(lines)
