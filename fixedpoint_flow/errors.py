"""The two ways in which a job ends early without a traceback."""


class UserError(ValueError):
    """Bad input or a missing resource. The command line prints it as one line, no traceback."""


class Stopped(Exception):
    """Training saved its state and stopped because of a signal."""

    def __init__(self, step: int, number: int):
        super().__init__(f"stopped and saved at step {step}; the same command resumes")
        self.exit_code = 128 + number


def brief(error: BaseException) -> str:
    """The first line of a library's error, to quote as the cause of a `UserError`."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__
