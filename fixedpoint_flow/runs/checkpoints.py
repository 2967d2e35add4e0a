"""Orbax folders: a run's final parameters, and the checkpoints that training resumes from."""

import contextlib
import gc
import glob
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils.epath import gpath
from jax.experimental import multihost_utils

from fixedpoint_flow.core.types import Tree
from fixedpoint_flow.support.errors import UserError, brief
from fixedpoint_flow.support.options import Json

FOLDER = "checkpoints"
_log = logging.getLogger(__name__)


class _LiteralPath(gpath.PosixGPath):
    """A path for Orbax whose `glob` does not read a `[` in the folder's own name as a pattern.

    Orbax finds its files with `glob`, and keeps this type in the paths that it derives.
    """

    def glob(self, pattern: str) -> Iterator[Self]:
        return (self / name for name in glob.glob(pattern, root_dir=self))


def _for_orbax(folder: Path) -> _LiteralPath:
    return _LiteralPath(folder.absolute())


def _causes(error: BaseException | None) -> list[BaseException]:
    return [error, *_causes(error.__cause__)] if error else []


def _root_cause(error: BaseException) -> str:
    """Returns a few words on why Orbax failed. Tensorstore buries the errno in a long line."""
    causes = _causes(error)
    errno = re.search(r"(?:os_error_code='|\[Errno )(\d+)", " ".join(map(str, causes)))
    return os.strerror(int(errno[1])) if errno else brief(causes[-1])


@contextlib.contextmanager
def _reported(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and tensorstore raise many unrelated types.
        raise UserError(f"cannot {action}: {_root_cause(error)}") from error


def require_room(folder: Path, tree: Tree) -> None:
    """Refuses a disk that cannot hold some arrays, before a write fails half way.

    Args:
      folder: an existing folder on the disk.
      tree: the arrays, or their shapes and types.

    Raises:
      UserError: if too little space is free.
    """
    needed = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree)) + 2**16
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"the disk of {folder} is full: a checkpoint needs {needed / 1e6:,.1f} MB, and "
            f"{free / 1e6:,.1f} MB are free. Any earlier ones are intact"
        )


def save_weights(folder: Path, params: Tree) -> None:
    """Stores parameters with no record of the devices that held them.

    Args:
      folder: the folder to write, which replaces any earlier one.
      params: a tree of arrays.

    Raises:
      UserError: if the write fails.
    """
    with _reported(f"write {folder}"), ocp.StandardCheckpointer() as writer:
        writer.save(_for_orbax(folder), jax.tree.map(np.asarray, params), force=True)


def load_weights(folder: Path, shapes: Tree) -> Tree:
    """Reads parameters from an Orbax folder.

    Args:
      folder: the folder to read.
      shapes: a tree of the arrays' shapes and types, or None to read whatever the folder holds.

    Returns:
      The parameters, as a tree of NumPy arrays.

    Raises:
      UserError: if the folder is missing or damaged.
    """
    with _reported(f"read {folder}"), ocp.PyTreeCheckpointer() as reader:
        if shapes is None:
            stored = reader.metadata(_for_orbax(folder)).item_metadata.tree
            shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), stored)
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), shapes)
        return reader.restore(_for_orbax(folder), ocp.args.PyTreeRestore(shapes, as_numpy))


def saved_steps(run: Path) -> list[int]:
    """Lists a run's complete checkpoints.

    Args:
      run: the run's folder.

    Returns:
      The training step of each checkpoint, newest first.
    """
    names = (entry.name for entry in (run / FOLDER).glob("*"))
    return sorted((int(name) for name in names if name.isdecimal()), reverse=True)


def latest_ema(run: Path, shapes: Tree) -> tuple[int, Tree]:
    """Reads the EMA parameters of a run's newest checkpoint.

    Args:
      run: the run's folder.
      shapes: a tree of the parameters' shapes and types, or None to read whatever is stored.

    Returns:
      The checkpoint's training step, and the parameters as NumPy arrays.

    Raises:
      UserError: if the run has no checkpoint, or the newest is damaged.
    """
    if not (steps := saved_steps(run)):
        raise UserError(f"{run} has no weights yet: its training has saved no checkpoint")
    return steps[0], load_weights(run / FOLDER / str(steps[0]) / "ema", shapes)


@jax.jit
def _checksum(tree: Tree) -> jax.Array:
    """Sums all the 32-bit words of a tree. The sum does not depend on the sharding."""
    words = (jax.lax.bitcast_convert_type(leaf, jnp.uint32) for leaf in jax.tree.leaves(tree))
    return jnp.stack([jnp.sum(w, dtype=jnp.uint32) for w in words]).sum(dtype=jnp.uint32)


class Checkpoints:
    """Saves and restores the training state of a run, and keeps the two newest checkpoints.

    A checkpoint holds named trees of arrays, `ema` among them, and a JSON record of progress.

    Args:
      run: the run's folder.
    """

    def __init__(self, run: Path):
        self._run = run
        self._manager: ocp.CheckpointManager | None = None

    def _open(self) -> ocp.CheckpointManager:
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        return ocp.CheckpointManager(_for_orbax(self._run / FOLDER), options=options)

    def _read(
        self, manager: ocp.CheckpointManager, step: int, target: dict[str, Tree]
    ) -> tuple[Tree, Json]:
        request = {name: ocp.args.StandardRestore(part) for name, part in target.items()}
        found = manager.restore(
            step, args=ocp.args.Composite(**request, notes=ocp.args.JsonRestore())
        )
        parts, progress = {name: found[name] for name in target}, dict(found["notes"])
        if int(_checksum(parts)) != progress.pop("checksum"):
            raise ValueError("its checksum is wrong")
        return parts, progress

    def restore(self, target: dict[str, Tree]) -> tuple[Tree, Json] | None:
        """Restores the newest undamaged checkpoint, and moves any newer, damaged ones aside.

        Args:
          target: the trees to restore, by name, with the shapes and shardings that they should get.

        Returns:
          The restored trees and the record of progress, or None if the run has no checkpoint.

        Raises:
          UserError: if every checkpoint is damaged.
        """
        steps = saved_steps(self._run)
        for tried, step in enumerate(steps):
            try:
                with self._open() as manager:
                    restored = self._read(manager, step, target)
            except Exception as error:  # Damage shows as any of many types.
                problem = _root_cause(error)
                if step != steps[-1]:
                    _log.warning(
                        "checkpoint %d is damaged (%s): falling back to the one before",
                        step,
                        problem,
                    )
                continue
            if tried:
                # Abandoned reads log when they are collected, which can crash a later `ast.parse`.
                gc.collect()
            self._set_aside(steps[:tried])
            return restored
        if steps:
            raise UserError(
                f"every checkpoint in {self._run} is damaged ({problem}); "
                f"delete its {FOLDER} folder to train from the start"
            )
        return None

    def _set_aside(self, steps: list[int]) -> None:
        multihost_utils.sync_global_devices("checkpoint read")
        for step in steps if jax.process_index() == 0 else ():
            (self._run / FOLDER / str(step)).rename(self._run / f"damaged-{step}-{time.time_ns()}")
        multihost_utils.sync_global_devices("checkpoints set aside")

    def _saving(self) -> contextlib.AbstractContextManager[None]:
        return _reported(f"save a checkpoint in {self._run} (the earlier ones are intact)")

    def save(self, step: int, parts: dict[str, Tree], progress: Json) -> None:
        """Copies the state to the host, and writes it in the background while training goes on.

        Args:
          step: the training step, which names the checkpoint.
          parts: trees of arrays, by name.
          progress: a JSON record that `restore` gives back.

        Raises:
          UserError: if the disk is full, or this save or the one before it has failed.
        """
        require_room(self._run, parts)
        request = {name: ocp.args.StandardSave(part) for name, part in parts.items()}
        notes = {**progress, "checksum": int(_checksum(parts))}
        with self._saving():
            self._manager = self._manager or self._open()
            self._manager.save(
                step, args=ocp.args.Composite(**request, notes=ocp.args.JsonSave(notes)), force=True
            )

    def close(self) -> None:
        """Waits for the save in progress, and raises a `UserError` if that save fails."""
        if self._manager is not None:
            with self._saving():
                self._manager.close()
