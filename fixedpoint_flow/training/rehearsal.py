"""Tracing a user's network, loss and sampler, so that their faults show before any training."""

import contextlib
from collections.abc import Iterator

import jax

from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.runs.writer import Writer
from fixedpoint_flow.support.errors import UserError, blamed
from fixedpoint_flow.training import building
from fixedpoint_flow.training.step import TrainStep


@contextlib.contextmanager
def _blamed(part: str) -> Iterator[None]:
    try:
        with blamed(part):
            yield
    except UserError as error:
        if not isinstance(error.__cause__, jax.errors.ConcretizationTypeError):
            raise
        hint = "Use jnp.where: times, and a sampler's floats, arrive as arrays"
        raise UserError(f"{error} {hint}") from error.__cause__


def check_networks(experiment: Experiment, name: str) -> None:
    """Builds a stage's networks without parameters or text, to find faults before training.

    Args:
      experiment: the experiment.
      name: the name of the stage.

    Raises:
      UserError: if a network cannot be built from that of the stage's parent.
    """
    stage, run = experiment.stages[name], building.untrained(experiment, name, vocab_size=2)
    building.networks(stage, run, None, None)


def rehearse(experiment: Experiment, name: str, vocab_size: int) -> None:
    """Traces a stage's update and sampler, if a user's code has any part in them.

    Args:
      experiment: the experiment.
      name: the name of the stage.
      vocab_size: as for `building.untrained`.

    Raises:
      UserError: if tracing fails. The message names the part, and the line of the user's code.
    """
    stage = experiment.stages[name]
    trains_own_code = experiment.has_own_code(name) and not stage.run
    if not (trains_own_code or stage.sampler):
        return
    mesh = devices.make_mesh(jax.local_devices()[:1])
    with _blamed(f"{name}.network"):
        run, networks = building.abstract(experiment, name, vocab_size)
        step = trains_own_code and TrainStep(stage, networks, experiment.data.length, mesh)
    with _blamed(f"{name}.objective"):
        if step:
            step.trace()
    with _blamed(f"{name}.sample"):
        Writer(run).trace(mesh, 1)
