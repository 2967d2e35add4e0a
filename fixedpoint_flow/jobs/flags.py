"""The command line's modes and flags, and how flags become the keyword arguments of a job."""

import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Sequence

from absl import flags

from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import MOST, MOST_SAMPLES

MODES = {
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
"""The job of each mode: a function in `jobs/`, whose arguments are the flags that it takes."""

_STRING, _INTEGER, _FLOAT = flags.DEFINE_string, flags.DEFINE_integer, flags.DEFINE_float
_STRINGS: Callable[..., object] = flags.DEFINE_multi_string
FLAGS: dict[str, tuple[Callable[..., object], str, dict[str, object]]] = {
    "config": (_STRING, "An experiment, as FILE[:PRESET] or NAME[:PRESET]; or a run's code.", {}),
    "trust_code": (flags.DEFINE_bool, "Run the copy of its author's code that a run keeps.", {}),
    "workdir": (_STRING, "Where runs and prepared text go. Default: runs.", {}),
    "dry_run": (flags.DEFINE_bool, "Print the stages to run and their cost; train nothing.", {}),
    "device_memory": (_FLOAT, "GB on each device, for --dry_run.", {"lower_bound": 0.001}),
    "target": (_STRING, "CARD:COUNT, for --dry_run: t4, a100, h100 or b200. Needs no GPU.", {}),
    "sweep": (_STRINGS, "KEY=A,B,C: run or compare each value. Repeat it for a grid.", {}),
    "side_by_side": (
        _INTEGER,
        "The most points of a sweep that a CPU trains at once. Default: one a core.",
        {"lower_bound": 1},
    ),
    "distributed": (flags.DEFINE_bool, "Join the other hosts of a Slurm job or TPU pod.", {}),
    "coordinator": (_STRING, "HOST:PORT of process 0, to join hosts by hand.", {}),
    "num_processes": (_INTEGER, "With --coordinator: how many processes.", {"lower_bound": 1}),
    "process_id": (_INTEGER, "With --coordinator: this one's index.", {"lower_bound": 0}),
    "run": (_STRING, "A folder, a pretrained model or hf:OWNER/NAME. Repeat it to compare.", {}),
    "num_steps": (_INTEGER, "Steps of flow time.", {"lower_bound": 1, "upper_bound": MOST}),
    "num_samples": (_INTEGER, "How many texts.", {"lower_bound": 1, "upper_bound": MOST_SAMPLES}),
    "length": (_INTEGER, "Tokens in each sample.", {"lower_bound": 2, "upper_bound": MOST}),
    "prompt": (_STRING, "Text to continue, with ___ for any gaps; or the source of a pair.", {}),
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
    "protocol": (flags.DEFINE_enum, "How gPPL is scored.", {"enum_values": ["paper", "text"]}),
    "held_out": (
        flags.DEFINE_enum,
        "The part of the text to score against.",
        {"enum_values": ["validation", "test"]},
    ),
    "trials": (
        _INTEGER,
        "Sampler settings that each model of a comparison tries. Default: 12.",
        {"lower_bound": 0, "upper_bound": 1000},
    ),
    "rank_by": (_STRING, "The one of a task's scores that ranks its runs.", {}),
    "language": (_STRING, "The targets' language, such as zh, which chooses BLEU's tokenizer.", {}),
    "mauve": (flags.DEFINE_bool, "Also compute MAUVE (needs the mauve extra).", {}),
    "source": (_STRING, "Text: files, a folder, a glob, tfds:NAME or hf:NAME.", {}),
    "column": (_STRING, "The text's field: NAME, A.B, or a number from 0. Default: text.", {}),
    "target_column": (_STRING, "For pairs: the field of the target. --column has the source.", {}),
    "target_source": (_STRING, "For pairs: a file with the target of each line of --source.", {}),
    "unit": (_STRING, "A text file's documents: line (default), paragraph or file.", {}),
    "separator": (_STRING, "The text between documents, such as <|endoftext|>.", {}),
    "reference_column": (_STRING, "The column of --reference, if it has its own.", {}),
    "training_column": (_STRING, "The column of --training, if it has its own.", {}),
    "tokenizer": (_STRING, "A Hub model, a folder, characters, bpe:COUNT or regex:PATTERN.", {}),
    "end_token": (_STRING, "The token that ends a document, if not the tokenizer's own.", {}),
    "checkpoint": (_STRING, "A .ckpt or .safetensors file, or OWNER/MODEL/FILE on the Hub.", {}),
    "kind": (_STRING, "A checkpoint's method; or the methods to check, as A,B or all.", {}),
}
"""For each flag: the absl function that defines it, its help text, and that function's options."""

_HELP = ("--help", "-h", "--helpfull")
_PATHS = ("config", "output", "run", "workdir")
_FREE_TEXT = ("prompt", "suffix")


def _is_repeatable(name: str, mode: str) -> bool:
    return name in ("sweep", "samples") or (mode, name) == ("compare", "run")


def _parser(names: Iterable[str], mode: str = "") -> flags.FlagValues:
    """Returns a parser for `--mode` and the named flags."""
    parser = flags.FlagValues()
    flags.DEFINE_enum("mode", "train", list(MODES), "What to do.", parser, case_sensitive=False)
    for name in names:
        define, text, options = FLAGS[name]
        if _is_repeatable(name, mode):
            define = _STRINGS
        define(name, None, help=text, flag_values=parser, **options)
    return parser


def describe() -> str:
    """Returns the help text of every flag."""
    return _parser(FLAGS).get_help(include_special_flags=False).split(":\n", 1)[1]


def expand(arguments: Sequence[str]) -> list[str]:
    """Reads in each `--flagfile`, and spells each request for help as `--help`.

    Args:
      arguments: the command line, without the program's name.

    Returns:
      The arguments that the other functions of this module take.
    """
    spelled = ["--help" if argument in _HELP else argument for argument in arguments]
    return flags.FlagValues().read_flags_from_files(spelled)


def mode_in(arguments: Sequence[str]) -> str:
    """Parses `--mode` alone, since the mode decides which other flags exist.

    Args:
      arguments: the result of `expand`.

    Returns:
      A key of `MODES`.
    """
    parser = _parser([])
    parser(["", *arguments], known_only=True)
    return str(parser.mode)


def _refuse_repeats(arguments: Sequence[str], mode: str) -> None:
    """Refuses a flag with two different values, of which absl would silently keep the later."""
    seen: dict[str, str] = {}
    for argument, following in itertools.zip_longest(arguments, arguments[1:], fillvalue="--"):
        name, has_value, value = argument.lstrip("-").partition("=")
        if not argument.startswith("-") or _is_repeatable(name, mode):
            continue
        if not has_value:
            value = "true" if following.startswith("--") else following
        if seen.setdefault(name, value) != value:
            raise UserError(f"--{name} is given twice, as {seen[name]} and {value}; give it once")


def _checked(name: str, value: object) -> object:
    """Returns a flag's value with a path's `~` expanded, and refuses a URL."""
    if name in _PATHS and isinstance(value, str):
        value = os.path.expanduser(value)  # A shell leaves the ~ of `--flag=~/x` as it is.
    if name not in _FREE_TEXT:
        for item in value if isinstance(value, list) else [value]:
            files.require_local(str(item))
    return value


def _require_overrides(rest: Sequence[str], mode: str) -> None:
    """Refuses arguments that the job does not take, apart from `--config.KEY` in training."""
    others = [a for a in rest if not (mode == "train" and a.startswith("--config."))]
    if not others:
        return
    if (name := others[0].lstrip("-").partition("=")[0]) in FLAGS:
        raise UserError(f"--{name} does not apply to --mode={mode}")
    if others[0] == rest[0]:  # After an override it may be that override's value.
        _parser(FLAGS)(["", *rest])  # For an unknown flag, absl raises and suggests known ones.
        raise UserError(f"stray argument {rest[0]!r}; write flags as --name=value")


def keywords_for(
    job: Callable[..., object], mode: str, arguments: Sequence[str]
) -> dict[str, object]:
    """Parses the flags that a job takes.

    Args:
      job: the mode's function. Each of its arguments that is in `FLAGS` is a flag.
      mode: a key of `MODES`.
      arguments: the result of `expand`.

    Returns:
      The keyword arguments for `job`, with only the flags that were given. Other arguments are
      passed on unparsed: as `sampler_flags` if the job takes that, or else as `overrides`.

    Raises:
      UserError: if a flag is repeated, missing, a URL, or of another mode.
      flags.Error: if a flag is unknown, or its value is of the wrong type or range.
    """
    _refuse_repeats(arguments, mode)
    parameters = inspect.signature(job).parameters
    names = [name for name in parameters if name in FLAGS]
    parser = _parser(names, mode)
    rest = parser(["", *arguments], known_only=True)[1:]
    given = {name: _checked(name, parser[name].value) for name in names if parser[name].present}
    if "sampler_flags" in parameters:
        given["sampler_flags"] = rest
    elif rest:
        _require_overrides(rest, mode)
        given["overrides"] = rest
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and not given.get(name):
            raise UserError(f"--mode={mode} needs --{name}")
    return given
