"""The error for problems that the user can fix."""


class UserError(ValueError):
    """Bad input or a missing resource. The command line prints it as one line, no traceback."""


def brief(error: BaseException) -> str:
    """The first line of a library's error, to quote as the cause of a `UserError`."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__
