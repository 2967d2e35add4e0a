"""Training one stage in its folder, from the lock to the finished parameters."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock
import jax
from jax.experimental import multihost_utils

from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.models.base import count_params
from fixedpoint_flow.runs import checkpoints, manifest, storage
from fixedpoint_flow.runs import run as runs
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.tasks.corpus import Corpus
from fixedpoint_flow.training import building, fitting, inputs, loop
from fixedpoint_flow.training.step import share_devices
from fixedpoint_flow.training.watching import Watcher

_log = logging.getLogger(__name__)


class Job(NamedTuple):
    """A stage to train, and the runs that it starts from.

    Attributes:
      stage: the stage's settings.
      run: the run to train, which has its folder and everything but parameters.
      teacher: the frozen run that the losses get, if any.
      parent: the run of the stage's parent, if any.
      init: the run that the stage continues, if any.
    """

    stage: Stage
    run: Run
    teacher: Run | None
    parent: Run | None
    init: Run | None


@contextlib.contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if jax.process_index() == 0:
            try:
                stack.enter_context(filelock.FileLock(folder / files.LOCK, timeout=0))
            except filelock.Timeout as error:
                raise UserError(f"another process is already training {folder}") from error
        multihost_utils.sync_global_devices("run locked")
        yield


def train(job: Job, corpus: Corpus, experiment: Experiment, keep_code: Callable[[], None]) -> None:
    """Starts or resumes a job's run, and stores its EMA parameters and its finished manifest.

    Args:
      job: the stage to train.
      corpus: the experiment's text.
      experiment: the experiment.
      keep_code: records which code trains the run. It is called once the run's folder is locked.

    Raises:
      UserError: if another process is training the run, an update does not fit, or training
        diverges.
    """
    stage, run, folder, compute = job.stage, job.run.with_base(), job.run.path, experiment.compute
    assert folder
    dtype, mesh = run.training_dtype, share_devices(stage, jax.devices())
    seed = inputs.seed_of(experiment, stage, job.init)
    with _exclusive(folder):
        if manifest.is_finished(folder):
            return
        keep_code()
        if jax.process_index() == 0:
            storage.save_without_weights(run, folder)
        networks = building.networks(stage, run, job.teacher, run.encoder(dtype))
        _log.info(
            "training %s: %s parameters on %d %s device(s), in %s",
            folder.name,
            f"{count_params(run.model.abstract_params(corpus.length)):,}",
            mesh.size,
            jax.default_backend(),
            dtype.name,
        )
        fitted = fitting.fit_here(stage, compute, networks, corpus.length, mesh)
        step, networks = fitted.step, fitted.step.place(networks)
        state, progress = loop.train(
            run,
            fitted,
            networks,
            lambda: step.start(
                seed, networks, inputs.first_params(stage, run, job.parent, job.init, corpus)
            ),
            inputs.batches(run, corpus, seed, step),
            Watcher(experiment, run, corpus, step, networks),
            seed=seed,
            steps=stage.steps,
            compute=compute,
        )
        ema = step.fetch(state.ema)
        checkpoints.save_weights(folder / storage.WEIGHTS, ema)
        if jax.process_index() == 0:
            finished = run.amended(
                step=progress.step,
                digest=runs.digest(ema),
                skipped_steps=progress.skipped,
                train_seconds=round(progress.seconds, 3),
                watch_seconds=round(progress.watch_seconds, 1),
            )
            files.write_json(folder / manifest.FILENAME, finished.manifest)
        multihost_utils.sync_global_devices("run finished")
