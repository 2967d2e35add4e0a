"""Fitting an update into a device's memory, by accumulation first and recomputation last."""

import logging
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from fixedpoint_flow.config.sections import Compute
from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.core import chips
from fixedpoint_flow.hardware.memory import most_bytes
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.training import cost
from fixedpoint_flow.training.building import Networks
from fixedpoint_flow.training.step import TrainStep

REMEDY = "try a smaller group_size, compute.fsdp, or a smaller network"
_HEADROOM = 0.9
_log = logging.getLogger(__name__)


class Memory(NamedTuple):
    """The bytes on each device that a program holds between calls, and that it works in."""

    held: int
    working: int

    @classmethod
    def of(cls, program: jax.stages.Compiled) -> "Memory":
        """Reads the compiler's analysis of a program's memory.

        Args:
          program: the compiled program.

        Returns:
          The memory that the program needs on each device.
        """
        sizes = program.memory_analysis()
        assert sizes is not None
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return cls(held, sizes.temp_size_in_bytes)

    def fits(self, limit: float, share: float = 1.0) -> bool:
        """Tells whether the program fits on a device, with some headroom.

        Args:
          limit: the bytes that the device has free.
          share: the share of the working memory to count.

        Returns:
          True if the program fits.
        """
        return self.held + share * self.working <= _HEADROOM * limit


class Fitted(NamedTuple):
    """An update, its compiled program, and the memory that the program needs."""

    step: TrainStep
    program: jax.stages.Compiled
    memory: Memory


def free_bytes() -> float:
    """Returns the bytes that a job may take of each device. Every process gets the same answer."""
    if statistics := jax.local_devices()[0].memory_stats():
        free = statistics["bytes_limit"] - statistics["bytes_in_use"]
    else:
        free = most_bytes(swap=False) / jax.local_device_count()
    return float(multihost_utils.process_allgather(np.float32(free)).min())


def fit(
    stage: Stage,
    compute: Compute,
    networks: Networks,
    length: int,
    mesh: Mesh,
    limit: float,
) -> Fitted:
    """Compiles the fastest update that fits in a device's memory.

    A formula makes the first guess and the compiler has the last word, so one compilation is
    usually enough.

    Args:
      stage: the stage's settings.
      compute: its `accumulate` is the fewest parts to try, and its `remat` forces recomputation.
      networks: the stage's networks.
      length: the number of tokens in a row, L.
      mesh: the devices that train.
      limit: the bytes that each device has free.

    Returns:
      The update. If none fits, it is the last and smallest that was tried.
    """
    groups = stage.groups // mesh.size
    fewest = min(compute.accumulate, groups)
    choices = [parts for parts in range(fewest, groups + 1) if groups % parts == 0]
    remat, tried = compute.remat, 1
    rows = stage.batch_size // mesh.size
    memory = Memory(
        cost.held_bytes(networks, length), rows * cost.working_bytes(networks, length, remat)
    )
    while True:
        parts = next((n for n in choices if memory.fits(limit, tried / n)), groups)
        step = TrainStep(
            stage, networks, length, mesh, accumulate=parts, fsdp=compute.fsdp, remat=remat
        )
        program = step.compile()
        memory, tried = Memory.of(program), parts
        if memory.fits(limit) or (parts == groups and (remat or not memory.fits(limit, 0))):
            return Fitted(step, program, memory)
        remat = remat or parts == groups


def _require_room(needed: float, most: float) -> None:
    if needed > most:
        raise UserError(
            f"an update needs {needed / 1e9:.3g} GB or more a device, and {most / 1e9:.3g} GB "
            f"are free; {REMEDY}"
        )


def fit_here(stage: Stage, compute: Compute, networks: Networks, length: int, mesh: Mesh) -> Fitted:
    """Fits an update to this job's own devices, and logs any setting that had to change.

    Args:
      stage: the stage's settings.
      compute: the `compute` settings.
      networks: the stage's networks.
      length: the number of tokens in a row, L.
      mesh: the devices that train.

    Returns:
      The update, as from `fit`.

    Raises:
      UserError: if even the smallest update needs more memory than there is.
    """
    limit = most = free_bytes()
    if chips.on_cpu():  # A CPU can swap, so it may go beyond its free memory.
        most = most_bytes() / mesh.size
    _require_room(cost.held_bytes(networks, length) / mesh.size, most)
    step, _, memory = fitted = fit(stage, compute, networks, length, mesh, limit)
    _require_room(sum(memory), most)
    if changed := changes(step, compute):
        _log.info("to fit %.3g GB, using %s", limit / 1e9, changed)
    return fitted


def changes(step: TrainStep, compute: Compute) -> str:
    """Describes the accumulation and recomputation that `fit` has added to the settings.

    Args:
      step: the update that `fit` chose.
      compute: the `compute` settings.

    Returns:
      The flags that would ask for the same; empty if `fit` added nothing.
    """
    raised = (
        name for name in ("accumulate", "remat") if getattr(step, name) > getattr(compute, name)
    )
    return " ".join(f"--config.compute.{name}={getattr(step, name)}" for name in raised)
