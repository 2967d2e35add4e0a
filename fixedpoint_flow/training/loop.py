"""The one training loop."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from fixedpoint_flow.config.sections import Compute
from fixedpoint_flow.core.types import Tree
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.runs.checkpoints import Checkpoints, require_room
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.support.errors import Stopped, UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.training.building import Networks
from fixedpoint_flow.training.fitting import Fitted
from fixedpoint_flow.training.progress import Progress, ProgressState
from fixedpoint_flow.training.step import Metrics, State
from fixedpoint_flow.training.watching import Watcher

_MOST_WEIGHT, _MOST_GROWTH, _LAST_STREAK = 1e6, 1e4, 5
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def _signals() -> Iterator[list[int]]:
    """Collects the first SIGTERM or Ctrl-C. A second Ctrl-C interrupts at once."""
    heard: list[int] = []

    def hear(number: int, frame: FrameType | None) -> None:
        if heard and number == signal.SIGINT:
            raise KeyboardInterrupt
        heard.append(number)

    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = {number: signal.signal(number, hear) for number in numbers}
    try:
        yield heard
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _prefetched(load: Callable[[int], jax.Array], steps: range) -> Iterator[tuple[int, jax.Array]]:
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(load, steps.start)
        for step in steps:
            current, ahead = ahead, pool.submit(load, step + 1)
            yield step, current.result()


def _on_each_device(flag: bool, mesh: jax.sharding.Mesh) -> jax.Array:
    sharding = devices.along(mesh, 0)
    return jax.make_array_from_callback((mesh.size,), sharding, lambda _: np.full(1, flag))


def _parts(state: State) -> dict[str, Tree]:
    """Splits the non-empty parts of a state for a checkpoint, so sampling can read `ema` alone."""
    rest = {name: part for name, part in state._asdict().items() if jax.tree.leaves(part)}
    return {"ema": rest.pop("ema"), "state": rest}


@jax.jit
def _largest(params: Tree) -> jax.Array:
    return jnp.stack([jnp.abs(leaf).max() for leaf in jax.tree.leaves(params)]).max()


def _require_sound(state: State, so_far: ProgressState, is_last: bool, folder: Path) -> None:
    """Raises a `UserError` if training has diverged, so that no good checkpoint is replaced."""
    if not (largest := float(_largest(state.params))) <= _MOST_WEIGHT:
        sign = f"a parameter is {largest:.3g}"
    elif so_far.last_loss > _MOST_GROWTH * max(so_far.first_loss or 0.0, 1.0):
        sign = f"the loss has risen from {so_far.first_loss:.3g} to {so_far.last_loss:.3g}"
    elif is_last and (so_far.streak >= _LAST_STREAK or 2 * so_far.skipped > so_far.step):
        sign = f"the loss was not finite in {so_far.skipped} steps"
    else:
        return
    raise UserError(
        f"training has diverged by step {so_far.step}: {sign}; lower the learning rates. Any "
        f"checkpoints in {folder} are intact"
    )


def train(
    run: Run,
    fitted: Fitted,
    networks: Networks,
    start: Callable[[], State],
    load: Callable[[int], jax.Array],
    watcher: Watcher,
    *,
    seed: int,
    steps: int,
    compute: Compute,
) -> tuple[State, ProgressState]:
    """Trains a run from its newest checkpoint, or from the start, and saves checkpoints.

    Args:
      run: the run to train, with its folder.
      fitted: the compiled update.
      networks: the stage's networks, on the devices.
      start: gives the first state, if there is no checkpoint.
      load: gives the token ids `[groups, rows, L]` for the number of an update.
      watcher: measures the validation loss and draws samples when they are due.
      seed: the seed of the updates' random draws.
      steps: the number of updates to reach.
      compute: the `compute` settings.

    Returns:
      The last state, and the progress made.

    Raises:
      UserError: if training diverges.
      Stopped: after SIGTERM or Ctrl-C, once a checkpoint is saved.
    """
    folder = run.path
    assert folder
    shapes, checkpoints = fitted.step.state_shapes, Checkpoints(folder)
    require_room(folder, shapes)
    if restored := checkpoints.restore(_parts(shapes)):
        parts, so_far = restored[0], ProgressState(**restored[1])
        state = shapes._replace(ema=parts["ema"], **parts["state"])
        _log.info("resuming %s at step %d", folder.name, so_far.step)
    else:
        state, so_far = start(), ProgressState()
    progress = Progress(run, steps, compute, load(0).size, so_far)
    flags = {raised: _on_each_device(raised, fitted.step.mesh) for raised in (False, True)}

    def record(metrics: Metrics, look: Callable[[], Json] = dict) -> bool:
        values = {name: float(value) for name, value in jax.device_get(metrics).items()}
        stop, finite = bool(values.pop("stop")), bool(values.pop("finite"))
        progress.record(values, finite, look)
        if so_far.streak >= compute.max_skipped:
            raise UserError(
                f"training has diverged: the loss was not finite for {so_far.streak} steps in "
                f"a row, up to step {so_far.step}; the checkpoints in {folder} are intact"
            )
        return stop

    with _signals() as heard, contextlib.closing(checkpoints), contextlib.closing(progress):
        unread = None
        for step, ids in _prefetched(load, range(so_far.step, steps)):
            # This is `TrainStep._apply`, compiled.
            state, metrics = fitted.program(state, networks, seed, step, ids, flags[bool(heard)])
            # Reading the step before keeps one update queued, so that the devices never wait.
            stop = unread is not None and record(unread)
            unread, done = metrics, step + 1
            if watcher.is_due(done):
                stop, unread = record(metrics, functools.partial(watcher.look, state)) or stop, None
            if stop or done == steps or done % compute.checkpoint_every == 0:
                stop, unread = (unread is not None and record(unread)) or stop, None
                _require_sound(state, so_far, done == steps, folder)
                if stop or done == steps or not so_far.streak:
                    checkpoints.save(done, _parts(state), dataclasses.asdict(so_far))
            if stop:
                raise Stopped(done, heard[0] if heard else signal.SIGTERM)
    # No update is left to pass on a signal that came during the last one, or the last save.
    if multihost_utils.process_allgather(np.asarray(bool(heard))).any():
        raise Stopped(steps, heard[0] if heard else signal.SIGTERM)
    return state, so_far
