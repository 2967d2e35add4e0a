"""Samples and scores that have been worked out, in memory and in the workdir."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

import jax

from fixedpoint_flow.support import files
from fixedpoint_flow.support.options import Json

Found = TypeVar("Found")


class Cache:
    """JSON values by key.

    Args:
      folder: keeps the values between jobs; None to keep them in memory alone.
    """

    def __init__(self, folder: Path | None):
        self._folder = folder
        self._known: Json = {}

    def once(self, key: str, work: Callable[[], Found]) -> Found:
        """Computes a value, unless it is known.

        Args:
          key: a hash of everything that the value depends on.
          work: computes the value, which must be JSON.

        Returns:
          The result of `work`.
        """
        if key not in self._known:
            file = self._folder / f"{key}.json" if self._folder else None
            with contextlib.suppress(OSError, ValueError):  # A damaged entry is worked out again.
                if file and (found := json.loads(file.read_text(encoding="utf-8"))) is not None:
                    self._known[key] = found
            if key not in self._known:
                self._known[key] = work()
                if file and jax.process_index() == 0:
                    files.write_json(file, self._known[key])
        return cast(Found, self._known[key])
