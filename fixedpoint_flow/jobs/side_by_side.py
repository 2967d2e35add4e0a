"""Training the points of a sweep side by side, each in a process with its own CPU cores.

One job spreads a small network over at most four CPU devices, so this is for hosts with more cores.
"""

import collections
import contextlib
import logging
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import numpy as np
import psutil

from fixedpoint_flow.core import chips
from fixedpoint_flow.hardware import memory
from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.training import building, cost
from fixedpoint_flow.training.pipeline import Pipeline

_BYTES_BESIDE_TRAINING = 4e9  # The libraries, the compiler and the judge.
_log = logging.getLogger(__name__)


def _train_shared_stages(pipelines: Mapping[str, Pipeline]) -> list[str]:
    """Trains each run that several points need, and names the points that still lack a run."""
    while True:
        ready = {label: pipeline.ready() for label, pipeline in pipelines.items()}
        wanted_by: dict[Path, dict[str, str]] = collections.defaultdict(dict)
        for label, stages in ready.items():
            for name, folder in stages.items():
                wanted_by[folder][label] = name
        shared = [points.popitem() for points in wanted_by.values() if len(points) > 1]
        if not shared:
            return [label for label, stages in ready.items() if stages]
        for label, name in shared:
            pipelines[label].run(name)


def _peak_bytes(pipeline: Pipeline) -> float:
    """Estimates the memory of a point's process in its largest stage."""
    experiment, sizes = pipeline.experiment, [0]
    for name in experiment.order:
        if not (stage := experiment.stages[name]).run:
            networks = building.abstract(experiment, name, pipeline.vocab_size(name))[1]
            row = cost.working_bytes(networks, experiment.data.length, remat=False)
            sizes.append(cost.held_bytes(networks, experiment.data.length) + stage.batch_size * row)
    return _BYTES_BESIDE_TRAINING + max(sizes)


@contextlib.contextmanager
def _pinned(cores: list[int]) -> Iterator[None]:
    """Confines this thread, and so any process that it starts, to some cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _run_together(arguments: Mapping[str, list[str]]) -> None:
    """Runs one job for each label, on equal shares of the cores, and waits for all of them."""
    shares = np.array_split(sorted(os.sched_getaffinity(0)), len(arguments))
    jobs: dict[str, subprocess.Popen[bytes]] = {}
    try:
        for place, (label, cores) in enumerate(zip(arguments, shares, strict=True)):
            _log.info("sweep: %s, on %d core(s) beside the others", label, len(cores))
            command = [sys.executable, "-m", "fixedpoint_flow.main", *arguments[label]]
            own_line = {"TQDM_POSITION": str(place)} if sys.stderr.isatty() else {}
            with _pinned(cores.tolist()):
                jobs[label] = subprocess.Popen(
                    command, stdout=subprocess.DEVNULL, env=os.environ | own_line
                )
        failed = [label for label, job in jobs.items() if job.wait()]
    finally:
        for job in jobs.values():
            job.terminate()  # A job that is still training saves a checkpoint first.
        for job in jobs.values():
            job.wait()
    if failed:
        raise UserError(f"the sweep failed at {'; '.join(failed)}, for the cause given above")


def train(
    pipelines: Mapping[str, Pipeline], arguments: Mapping[str, list[str]], most: int | None
) -> None:
    """Trains and scores as many points at once as the cores and the free memory allow.

    It leaves the points that have nothing to train, a last point that would run alone, and all the
    points of a study, of an accelerator or of several hosts. The caller runs those in turn.

    Args:
      pipelines: the pipeline of each point, by a label such as `seed=1`.
      arguments: the command-line arguments that run each point alone, by the same labels.
      most: the most points at a time, or None for no limit of the user's.

    Raises:
      UserError: if a point fails, or if `most` is above 1 where points cannot run side by side.
    """
    is_one_cpu = chips.on_cpu() and jax.process_count() == 1 and hasattr(os, "sched_setaffinity")
    if not is_one_cpu or any(pipeline.experiment.study for pipeline in pipelines.values()):
        if most and most > 1:
            raise UserError("--side_by_side needs the CPU of one Linux host, and no study")
        return
    if (at_once := min(most or len(pipelines), memory.count_cores())) < 2:
        return
    if len(waiting := _train_shared_stages(pipelines)) < 2:
        return
    free = min(psutil.virtual_memory().available, memory.most_bytes(swap=False))
    at_once = min(at_once, int(free // max(_peak_bytes(pipelines[label]) for label in waiting)))
    with files.stopping_cleanly():
        while len(wave := waiting[:at_once]) > 1:
            _run_together({label: arguments[label] for label in wave})
            del waiting[:at_once]
