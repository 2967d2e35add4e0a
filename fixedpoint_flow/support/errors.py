"""The two ways in which a job ends early without a traceback."""

import contextlib
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

_NOT_THE_USERS = (str(Path(__file__).parent.parent), *sysconfig.get_paths().values(), "<")

INSTALL_TORCH = "pip install torch --index-url https://download.pytorch.org/whl/cpu"
"""The build for CPUs. The usual one for Linux would replace the CUDA libraries of JAX."""


class UserError(ValueError):
    """Reports bad input or a missing resource, which the command line prints as one line."""


class Stopped(BaseException):
    """Reports that a signal stopped the job.

    Args:
      step: the step at which training saved its state, or None if nothing was saved.
      number: the signal's number. The job's `exit_code` is 128 plus this number.
    """

    def __init__(self, step: int | None, number: int):
        saved = "" if step is None else f" and saved at step {step}"
        super().__init__(f"stopped{saved}; the same command resumes")
        self.exit_code = 128 + number


def brief(error: BaseException) -> str:
    """Shortens a library's error, so that a `UserError` can quote it as the cause.

    Args:
      error: any exception.

    Returns:
      At most 200 characters of the message's first line, or the type's name if it has no message.
    """
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__


@contextlib.contextmanager
def blamed(part: str) -> Iterator[None]:
    """Turns any error in a user's code into a `UserError` that names their file and line.

    Args:
      part: what is being run, as the subject of "fails".

    Yields:
      Nothing; use it in a `with` statement.
    """
    try:
        yield
    except Exception as error:  # A user's code can raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
        place = "".join(f" at {Path(f.filename).name}, line {f.lineno}" for f in theirs[-1:])
        cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {brief(error)}"
        raise UserError(f"{part} fails{place}: {cause}") from error
