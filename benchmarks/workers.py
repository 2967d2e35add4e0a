"""Calls in fresh processes, under one time limit."""

import concurrent.futures
import importlib
import multiprocessing
import os
import time
from unittest import mock

from fixedpoint_flow.support.options import Json

_SECONDS_TO_CLEAN_UP = 5


def _call(module: str, function: str, *arguments: object) -> Json:
    return getattr(importlib.import_module(module), function)(*arguments)


class Workers:
    """Each call has a process to itself. The caller need import neither JAX nor PyTorch."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._end: float | None = None

    def limit(self, minutes: float) -> None:
        """From this long after the start, a call is killed and raises TimeoutError."""
        self._end = self._start + 60 * minutes - _SECONDS_TO_CLEAN_UP

    def call(self, module: str, function: str, *arguments: object, preload: str = "") -> Json:
        """`module.function(*arguments)`, with the library `preload` loaded before all others."""
        seconds = None if self._end is None else self._end - time.monotonic()
        spawn = multiprocessing.get_context("spawn")
        with (
            mock.patch.dict(os.environ, {"LD_PRELOAD": preload} if preload else {}),
            concurrent.futures.ProcessPoolExecutor(1, spawn) as pool,
        ):
            try:
                return pool.submit(_call, module, function, *arguments).result(seconds)
            except TimeoutError:
                for child in multiprocessing.active_children():
                    child.kill()
                raise
