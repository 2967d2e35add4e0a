"""Trains, samples and scores self-conditioned flow map language models.

  python -m fixedpoint_flow.main --config=experiments/online.py[:PRESET] [--config.KEY=VALUE]
  ... --config=... --dry_run [--target=CARD:COUNT]
  ... --mode=sample   --run=sotu [--text_only]
  ... --mode=sample   --run=DIR [--num_steps=N] [--num_samples=M] [--output=FILE.jsonl|.txt]
  ... --mode=sample   --run=DIR [--prompt=TEXT | --prompts=FILE] [--suffix=TEXT] [--length=N]
  ... --mode=evaluate --run=DIR
  ... --mode=compare  --run=A --run=B ... | --workdir=DIR
  ... --mode=list     [--workdir=DIR]
  ... --mode=score    --samples=FILE [--judge=MODEL]
  ... --mode=prepare  --source=PATH_OR_NAME --output=DIR
  ... --mode=import   --checkpoint=PATH_OR_HUB_FILE --kind=KIND --run=DIR
  ... --mode=export   --run=DIR --output=FILE
  ... --mode=share    --run=DIR --output=DIR [--rounded]
  ... --mode=check
  ... --version

The presets are smoke, quick (the default), gpu and paper.
--mode=sample also takes the options of the run's sampler, such as --guidance, --churn or
--renoise. --mode=sample --run=DIR --help lists them.
"""

import contextlib
import importlib
import inspect
import itertools
import os
import re
import sys
from collections.abc import Callable, Sequence

from absl import flags

from fixedpoint_flow import __version__
from fixedpoint_flow.support import files, notices
from fixedpoint_flow.support.errors import Stopped, UserError, brief

# Each mode is one function, whose arguments are the flags that it takes.
_MODES = {
    "train": "train.train_and_score",
    "sample": "sample.sample",
    "evaluate": "evaluate.evaluate",
    "score": "score.print_scores",
    "compare": "compare.print_comparison",
    "list": "compare.print_list",
    "prepare": "convert.prepare",
    "import": "convert.import_run",
    "export": "convert.export_run",
    "share": "convert.share",
    "check": "self_check.check",
}
_REPEATED_RUN = ("compare", "run")
_PATHS = ("config", "output", "run", "workdir")
_NO_MEMORY = re.compile("RESOURCE_EXHAUSTED|Out of memory|YNNPACK operation failed")
_HELP = ("--help", "-h", "--helpfull")
_STRING, _INTEGER, _FLOAT = flags.DEFINE_string, flags.DEFINE_integer, flags.DEFINE_float
_STRINGS: Callable[..., object] = flags.DEFINE_multi_string
_FLAGS: dict[str, tuple[Callable[..., object], str, dict[str, object]]] = {
    "config": (_STRING, "An experiment, as FILE[:PRESET] or NAME[:PRESET]; or a run's code.", {}),
    "trust_code": (flags.DEFINE_bool, "Run the copy of its author's code that a run keeps.", {}),
    "workdir": (_STRING, "Where runs and prepared text go. Default: runs.", {}),
    "dry_run": (flags.DEFINE_bool, "Print the stages to run and their cost; train nothing.", {}),
    "device_memory": (_FLOAT, "GB a device, for --dry_run.", {"lower_bound": 0.001}),
    "target": (_STRING, "CARD:COUNT, for --dry_run: t4, a100, h100 or b200. Needs no GPU.", {}),
    "sweep": (_STRINGS, "KEY=A,B,C: run each value. Repeat it for a grid.", {}),
    "distributed": (flags.DEFINE_bool, "Join the other hosts of a Slurm job or TPU pod.", {}),
    "coordinator": (_STRING, "HOST:PORT of process 0, to join hosts by hand.", {}),
    "num_processes": (_INTEGER, "With --coordinator: how many processes.", {"lower_bound": 1}),
    "process_id": (_INTEGER, "With --coordinator: which this one is.", {"lower_bound": 0}),
    "run": (_STRING, "A folder, sotu, sotu-teacher or hf:OWNER/NAME. Repeat it to compare.", {}),
    "num_steps": (_INTEGER, "Steps of flow time.", {"lower_bound": 1, "upper_bound": 2**16}),
    "num_samples": (_INTEGER, "How many texts.", {"lower_bound": 1, "upper_bound": 10**6}),
    "length": (_INTEGER, "Tokens a sample.", {"lower_bound": 2, "upper_bound": 2**16}),
    "prompt": (_STRING, "Text to continue, or the source of a pair.", {}),
    "suffix": (_STRING, "Text to end with. The model fills the gap before it.", {}),
    "prompts": (_STRING, "A file of prompts: one a line, or its columns prompt and suffix.", {}),
    "batch_size": (_INTEGER, "Samples at a time on each device.", {"lower_bound": 1}),
    "seed": (_INTEGER, "The seed of the samples.", {"lower_bound": 0, "upper_bound": 2**31 - 1}),
    "output": (_STRING, "The file or folder to write.", {}),
    "text_only": (flags.DEFINE_bool, "Give each sample as a line of text, and not as JSON.", {}),
    "rounded": (flags.DEFINE_bool, "Share at bfloat16's precision, in half the bytes.", {}),
    "samples": (_STRINGS, "Texts to score. Repeat it for a frontier.", {}),
    "reference": (_STRING, "Real texts of the samples' length, to compare with.", {}),
    "training": (_STRING, "The training text or token store, to look for copying.", {}),
    "judge": (_STRING, "A language model on the Hub or in a folder, or markov.", {}),
    "protocol": (flags.DEFINE_enum, "What gPPL charges.", {"enum_values": ["paper", "text"]}),
    "mauve": (flags.DEFINE_bool, "Also compute MAUVE (needs the mauve extra).", {}),
    "source": (_STRING, "Text: files, a folder, a glob, tfds:NAME or hf:NAME.", {}),
    "column": (_STRING, "The field that holds the text. Default: text, or prompt.", {}),
    "target_column": (_STRING, "For pairs: the field of the target. --column has the source.", {}),
    "unit": (_STRING, "A text file's documents: line (default), paragraph or file.", {}),
    "separator": (_STRING, "The text between documents, such as <|endoftext|>.", {}),
    "reference_column": (_STRING, "The column of --reference, if it has its own.", {}),
    "training_column": (_STRING, "The column of --training, if it has its own.", {}),
    "tokenizer": (_STRING, "A Hub model, a folder, or characters. Default: GPT-2's.", {}),
    "end_token": (_STRING, "The token that ends a document, if not the tokenizer's own.", {}),
    "checkpoint": (_STRING, "A .ckpt or .safetensors file, or OWNER/MODEL/FILE on the Hub.", {}),
    "kind": (_STRING, "The method that trained it. A wrong name lists the right ones.", {}),
}


def _define(names: Sequence[str], mode: str = "") -> flags.FlagValues:
    values = flags.FlagValues()
    flags.DEFINE_enum("mode", "train", list(_MODES), "What to do.", values, case_sensitive=False)
    for name in names:
        define, text, options = _FLAGS[name]
        if (mode, name) == _REPEATED_RUN:
            define = _STRINGS
        define(name, None, help=text, flag_values=values, **options)
    return values


def _refuse_repeats(arguments: Sequence[str], mode: str) -> None:
    """The later value would win without a word."""
    seen: dict[str, str] = {}
    for argument, following in itertools.zip_longest(arguments, arguments[1:], fillvalue="--"):
        name, has_value, value = argument.lstrip("-").partition("=")
        if (
            not argument.startswith("-")
            or name in ("sweep", "samples")
            or (mode, name) == _REPEATED_RUN
        ):
            continue
        if not has_value:
            value = "true" if following.startswith("--") else following
        if seen.setdefault(name, value) != value:
            raise UserError(f"--{name} is given twice, as {seen[name]} and {value}; give it once")


def _start(argv: Sequence[str]) -> None:
    values, arguments = _define(list(_FLAGS)), list(argv[1:])
    arguments = values.read_flags_from_files(["--help" if a in _HELP else a for a in arguments])
    chooser = _define([])
    chooser(["", *arguments], known_only=True)
    mode, names_run = chooser.mode, any(a.partition("=")[0] == "--run" for a in arguments)
    if not arguments or ("--help" in arguments and not (mode == "sample" and names_run)):
        print(__doc__, values.get_help(include_special_flags=False).split(":\n", 1)[1], sep="\n")
        return
    if "--version" in arguments:
        print(f"fixedpoint_flow {__version__}")
        return
    _refuse_repeats(arguments, mode)

    module, function = _MODES[mode].split(".")
    job = getattr(importlib.import_module(f"fixedpoint_flow.jobs.{module}"), function)
    parameters = inspect.signature(job).parameters
    own = _define(names := [name for name in parameters if name in _FLAGS], mode)
    rest = own(["", *arguments], known_only=True)[1:]
    given = {name: own[name].value for name in names if own[name].present}
    for name in _PATHS:  # A shell leaves the ~ of `--flag=~/x` as it is.
        if isinstance(path := given.get(name), str):
            given[name] = os.path.expanduser(path)
    for value in (value for name, value in given.items() if name not in ("prompt", "suffix")):
        for item in value if isinstance(value, list) else [value]:
            files.require_local(str(item))
    others = [a for a in rest if not (mode == "train" and a.startswith("--config."))]
    if "sampler_flags" in parameters:
        given["sampler_flags"] = rest
    elif others and (name := others[0].lstrip("-").partition("=")[0]) in _FLAGS:
        raise UserError(f"--{name} does not apply to --mode={mode}")
    elif rest and others[:1] == rest[:1]:
        values(["", *rest])  # Names an unknown flag, and the nearest known ones.
        raise UserError(f"stray argument {rest[0]!r}; write flags as --name=value")
    elif rest:
        given["overrides"] = rest
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and not given.get(name):
            raise UserError(f"--mode={mode} needs --{name}")
    job(**given)


def main(argv: Sequence[str]) -> int:
    """Runs one job and returns the exit status. A problem that the user can fix is one line."""
    notices.to_stderr()
    try:
        _start(argv)
        sys.stdout.flush()
    except (UserError, flags.Error, OSError) as error:
        # One write, so that no background thread's message can split the line.
        sys.stderr.write(f"error: {' '.join(str(error).split())}\n")
        return 1
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _NO_MEMORY.search(str(error)):
            raise
        sys.stderr.write(f"error: out of memory; use smaller sizes ({brief(error)})\n")
        return 1
    except Stopped as stopped:
        print(stopped, file=sys.stderr)
        return stopped.exit_code
    except KeyboardInterrupt:
        print("interrupted; the same command resumes", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    if status := main(sys.argv):
        # Python would try again to write what a full disk or a closed pipe has refused.
        with contextlib.suppress(OSError):
            sys.stdout.close()
    sys.exit(status)
