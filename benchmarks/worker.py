"""A process that keeps one case ready, and runs it whenever it is given a turn."""

import concurrent.futures
import importlib
import multiprocessing
import os
import resource
import time
from typing import Self
from unittest import mock

from cases import Prepared

from fixedpoint_flow.support.options import Json

_prepared: list[Prepared] = []


def _call(module: str, function: str, *arguments: object) -> Json:
    """Runs in the worker. A case that the function prepares is kept for `_turn`."""
    result = getattr(importlib.import_module(module), function)(*arguments)
    if not isinstance(result, Prepared):
        return dict(result or {})
    _prepared.append(result)
    return {**result.figures, "number": len(_prepared) - 1}


def _turn(number: int, seconds: float) -> Json:
    """Runs in the worker. It repeats a case for `seconds`, and at least once."""
    case, calls = _prepared[number], 0
    if case.needs_warming:
        case.call()
    start = time.perf_counter()
    while not calls or time.perf_counter() - start < seconds:
        loss, calls = case.call(), calls + 1
    taken = (time.perf_counter() - start) / calls / case.repeats
    peak = case.peak_bytes() or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"seconds": taken, "peak_gb": peak / 1e9} | ({} if loss is None else {"loss": loss})


class Worker:
    """A fresh process, so that the caller need import neither JAX nor PyTorch.

    Args:
      deadline: the `time.monotonic()` at which a call raises TimeoutError, or None.
      environment: further environment variables of the process.
    """

    def __init__(self, deadline: float | None = None, **environment: str):
        self._deadline = deadline
        self._pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        # Two workers share an accelerator, so JAX must not reserve most of its memory.
        with mock.patch.dict(os.environ, environment, XLA_PYTHON_CLIENT_PREALLOCATE="false"):
            self._pid = self._pool.submit(os.getpid).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        for child in multiprocessing.active_children():
            if kind and child.pid == self._pid:
                child.kill()
        self._pool.shutdown()

    def _wait(self, future: concurrent.futures.Future[Json]) -> Json:
        return future.result(None if self._deadline is None else self._deadline - time.monotonic())

    def call(self, module: str, function: str, *arguments: object) -> Json:
        """Calls `module.function(*arguments)` in the process.

        Args:
          module: the name of a module in this folder.
          function: the name of its function.
          *arguments: the function's arguments.

        Returns:
          The function's result; for a `Prepared` case, its figures and its `number`.
        """
        return self._wait(self._pool.submit(_call, module, function, *arguments))

    def turn(self, number: int, seconds: float) -> Json:
        """Repeats a prepared case.

        Args:
          number: the number that `call` gave the case.
          seconds: how long to go on repeating it.

        Returns:
          The mean `seconds` of a repetition, the process's `peak_gb`, and any `loss`.
        """
        return self._wait(self._pool.submit(_turn, number, seconds))
