"""The two ways in which a job ends early without a traceback."""

INSTALL_TORCH = "pip install torch --index-url https://download.pytorch.org/whl/cpu"
"""The build for CPUs. The usual one for Linux would replace the CUDA libraries of JAX."""


class UserError(ValueError):
    """Bad input or a missing resource. The command line prints it as one line, no traceback."""


class Stopped(BaseException):
    """A job stopped because of a signal. `step` is where training saved its state, if it did."""

    def __init__(self, step: int | None, number: int):
        saved = "" if step is None else f" and saved at step {step}"
        super().__init__(f"stopped{saved}; the same command resumes")
        self.exit_code = 128 + number


def brief(error: BaseException) -> str:
    """The first line of a library's error, to quote as the cause of a `UserError`."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__
