"""Trains, samples and scores self-conditioned flow map language models.

  python -m fixedpoint_flow.main --config=experiments/online.py[:PRESET] [--config.KEY=VALUE]
  ... --config=... --dry_run [--target=CARD:COUNT]
  ... --mode=sample   --run=sotu [--text_only]
  ... --mode=sample   --run=DIR [--num_steps=N] [--num_samples=M] [--output=FILE.jsonl|.txt]
  ... --mode=sample   --run=DIR [--prompt=TEXT | --prompts=FILE] [--suffix=TEXT] [--length=N]
  ... --mode=evaluate --run=DIR
  ... --mode=compare  --run=A --run=B ... | --workdir=DIR
  ... --mode=compare  --run=A --sweep=temperature=1,0.8
  ... --mode=list     [--workdir=DIR]
  ... --mode=score    --samples=FILE [--reference=FILE] [--judge=MODEL]
  ... --mode=prepare  --source=PATH_OR_NAME --output=DIR
  ... --mode=import   --checkpoint=PATH_OR_HUB_FILE --kind=KIND --run=DIR
  ... --mode=export   --run=DIR --output=FILE
  ... --mode=share    --run=DIR --output=DIR [--rounded]
  ... --mode=check
  ... --version

The presets are smoke, quick (the default), gpu and paper.
--mode=sample also takes the options of the run's sampler, such as --guidance, --temperature,
--churn or --renoise. --mode=sample --run=DIR --help lists them.
"""

import contextlib
import importlib
import re
import sys
from collections.abc import Sequence

from absl.flags import Error as FlagError

from fixedpoint_flow import __version__
from fixedpoint_flow.jobs import flags
from fixedpoint_flow.support import notices
from fixedpoint_flow.support.errors import Stopped, UserError, brief

_NO_MEMORY = re.compile("RESOURCE_EXHAUSTED|Out of memory|YNNPACK operation failed")


def _asks_for_manual(arguments: Sequence[str], mode: str) -> bool:
    """`--mode=sample --run=DIR --help` is left to the job, which lists the run's own options."""
    names_run = any(argument.partition("=")[0] == "--run" for argument in arguments)
    return not arguments or ("--help" in arguments and not (mode == "sample" and names_run))


def _start(argv: Sequence[str]) -> None:
    arguments = flags.expand(argv[1:])
    mode = flags.mode_in(arguments)
    if _asks_for_manual(arguments, mode):
        print(__doc__, flags.describe(), sep="\n")
    elif "--version" in arguments:
        print(f"fixedpoint_flow {__version__}")
    else:
        module, function = flags.MODES[mode].split(".")
        job = getattr(importlib.import_module(f"fixedpoint_flow.jobs.{module}"), function)
        job(**flags.keywords_for(job, mode, arguments))


def main(argv: Sequence[str]) -> int:
    """Runs one job. A problem that the user can fix is reported as one line on stderr.

    Args:
      argv: the command line, starting with the program's name.

    Returns:
      The exit status: 0 for success, 1 for such a problem, or 128 plus a stopping signal's number.
    """
    notices.to_stderr()
    try:
        _start(argv)
        sys.stdout.flush()
    except (UserError, FlagError, OSError) as error:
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
