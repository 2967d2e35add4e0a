"""`--mode=sample`: texts from a run, as JSON lines or lines of text."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from fixedpoint_flow.data import documents, formats
from fixedpoint_flow.hardware import runtime
from fixedpoint_flow.jobs.sampler_flags import parse_sampler_flags, sampler_help
from fixedpoint_flow.runs import generation, records
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.storage import load_run
from fixedpoint_flow.support import files, options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json


class _Request(NamedTuple):
    prompt: str
    suffix: str


def _read_prompts(file: Path, column: str, suffix: str, run: Run) -> list[_Request]:
    """Reads a file of prompts. Empty ones are kept, so that the samples line up with the file."""
    data = (run.metadata.config or {}).get("data", {})
    own = [data.get("column", "source")] if run.prompting.needs_prompt else []
    usual = formats.Column(("prompt", *own, "text"), or_only=True)
    columns = (
        formats.Column((column,)) if column else usual,
        formats.Column(("suffix",), optional=True),
    )
    if not documents.is_plain(file, columns[0]):
        found = [_Request(*record.texts) for record in documents.records([file], columns)]
    elif column:
        raise UserError(f"--column would have no effect: {file} is read as one prompt a line")
    elif own and own[0].isdecimal() and "\t" in next(formats.blocks(file)):
        raise UserError(f"{file} has tabs, so give the number of its prompts' --column, from 0")
    else:
        lines = documents.read([file], documents.Reading(columns=usual))
        found = [_Request(text, "") for text in documents.whole(lines, str(file))]
    if not any("".join(request).strip() for request in found):
        raise UserError(f"{file} holds no prompt")
    if suffix and any(request.suffix for request in found):
        raise UserError(f"{file} has suffixes of its own, so leave --suffix out")
    return [request._replace(suffix=request.suffix or suffix) for request in found]


def _line(record: Json, text_only: bool) -> str:
    return (" ".join(record["text"].split()) if text_only else json.dumps(record)) + "\n"


def _is_for_text(output: Path, text_only: bool) -> bool:
    """Tells from a file's name whether it gets plain text, as `--mode=score` will read it."""
    if output.is_dir():
        raise UserError(f"{output} is a folder; --output names a file")
    reader = documents.RECORDS.get(formats.suffix(output))
    if formats.suffix(output) != output.suffix.lower() or reader not in (None, formats.read_json):
        raise UserError(f"{output} cannot be written; name a .jsonl file, or a .txt file for text")
    if reader and text_only:
        raise UserError(f"--text_only writes no JSON, so name a .txt file in place of {output}")
    return reader is None


def sample(
    run: str,
    config: str = "",
    trust_code: bool = False,
    num_samples: int | None = None,
    seed: int = 0,
    output: str = "",
    batch_size: int | None = None,
    prompt: str = "",
    prompts: str = "",
    column: str = "",
    suffix: str = "",
    text_only: bool = False,
    sampler_flags: Sequence[str] = (),
) -> None:
    """Prints a run's samples, or writes them to a file.

    Args:
      run: the run.
      config: the experiment file that has a run's own code.
      trust_code: whether to run the copy of its code that a run keeps.
      num_samples: the samples for each prompt. By default 8, or 1 with `prompts`.
      seed: the seed of the samples.
      output: the file to write; empty to print.
      batch_size: the samples at a time on each device.
      prompt: text to continue, or the source of a pair.
      prompts: a file of prompts.
      column: the field of `prompts` that holds them.
      suffix: text to end with.
      text_only: whether to give lines of text in place of JSON.
      sampler_flags: the unparsed flags for the run's sampler.
    """
    if prompt and prompts:
        raise UserError("give --prompt or --prompts, and not both")
    if column and not prompts:
        raise UserError("--column names the column of --prompts; give that too")
    runtime.start()
    loaded = load_run(run, config=config, trust_code=trust_code)
    if output:
        text = (loaded.metadata.config or {}).get("data", {}).get("source", "")
        files.require_writable(Path(output), text, prompts, config, config.rpartition(":")[0])
        text_only = _is_for_text(Path(output), text_only)
    if "--help" in sampler_flags:
        print(sampler_help(loaded))
        return
    key, given = jax.random.key(seed), parse_sampler_flags(loaded, sampler_flags)
    requests = [_Request(prompt, suffix)]
    if prompts:
        requests = _read_prompts(Path(prompts).expanduser(), column, suffix, loaded)
    count = num_samples or (1 if prompts else 8)
    options.check("the count of samples", count * len(requests), options.Samples)
    requests = [request for request in requests for _ in range(count)]
    given["prompt"], given["suffix"] = zip(*requests, strict=True)
    samples = generation.generate_texts(key, loaded, len(requests), batch_size=batch_size, **given)
    records.warn_of_broken_bytes(samples)
    lines = (_line(record, text_only) for record in samples)
    if output:
        files.write_text(Path(output).resolve(), lines)
    else:
        sys.stdout.writelines(lines)
