"""What a job says on stderr: our own progress, and the libraries' notices cut to a line."""

import contextlib
import logging
import os
from collections.abc import Iterator

from fixedpoint_flow.support.errors import brief

_NVIDIA_DRIVER = ("/dev/nvidiactl", "/dev/dxg")
_log = logging.getLogger("fixedpoint_flow")


def _is_not_the_cuda_plugin_failing(record: logging.LogRecord) -> bool:
    """Replaces JAX's traceback for a failed CUDA plugin by one line. JAX goes on without a GPU."""
    error = record.exc_info and record.exc_info[1]
    if not error or "xla_cuda" not in record.getMessage():
        return True
    if any(map(os.path.exists, _NVIDIA_DRIVER)):
        _log.warning("JAX cannot use the GPU, so this job runs on the CPU: %s", brief(error))
    else:
        _log.warning("there is no NVIDIA GPU here, so this job runs on the CPU")
    return False


def to_stderr() -> None:
    """Sends the package's log to stderr and shortens libraries' notices. Call before JAX starts."""
    _log.handlers, _log.propagate = [logging.StreamHandler()], False
    _log.setLevel(logging.INFO)
    logging.getLogger("jax._src.xla_bridge").addFilter(_is_not_the_cuda_plugin_failing)
    # transformers would announce that PyTorch is missing, which this package does not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


@contextlib.contextmanager
def warnings_only() -> Iterator[None]:
    """Hides progress messages and progress bars within the context."""
    level = _log.level
    _log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        _log.setLevel(level)


def shows_progress() -> bool:
    """Returns whether progress is shown, which is False within `warnings_only`."""
    return _log.level <= logging.INFO
