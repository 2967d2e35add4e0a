"""`--dry_run`: what an experiment still has to train, and what that will take."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from fixedpoint_flow.config import epochs
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.core import chips
from fixedpoint_flow.data import generated
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.evaluation.summary import Evaluators
from fixedpoint_flow.hardware import cards, devices, roofline
from fixedpoint_flow.jobs import preflight
from fixedpoint_flow.models.base import count_params
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.workdir import DATA
from fixedpoint_flow.runs.writer import Writer
from fixedpoint_flow.studies import catalogue
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.exam import Exam
from fixedpoint_flow.training import building, cost, fitting, rehearsal
from fixedpoint_flow.training.pipeline import Pipeline
from fixedpoint_flow.training.step import share_devices

_GB = 1e9


class Machine(NamedTuple):
    """The devices to plan for, the bytes that a job may take of each, and their card if known."""

    devices: Sequence[jax.Device]
    limit: float
    card: cards.Card | None = None

    @property
    def name(self) -> str:
        """The name of the card, or else of this machine's JAX backend."""
        return self.card.name if self.card else jax.default_backend()

    @property
    def chip(self) -> chips.Chip:
        """The chip to compile for: the card's, or else this machine's."""
        if self.card:
            return chips.Chip("cuda", self.card.capability, is_absent=True)
        return chips.current()


def machine(target: str, device_memory: float | None) -> Machine:
    """Describes the machine to plan for.

    Args:
      target: `CARD:COUNT`; empty for this machine.
      device_memory: the GB of each device, in place of what the machine has.

    Returns:
      The machine.
    """
    if target:
        card, count = cards.parse(target)
        found = Machine(cards.devices(card, count), card.usable_bytes, card)
    else:
        found = Machine(jax.devices(), fitting.free_bytes())
    return found._replace(limit=device_memory * _GB) if device_memory else found


def _verdict(memory: fitting.Memory, limit: float) -> str:
    return f"{'fits' if memory.fits(limit) else 'does not fit'} {limit / _GB:.3g} GB"


def _duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} hours"
    return f"{seconds / 60:.2g} minutes" if seconds >= 60 else f"{seconds:.2g} seconds"


def _roofline(fitted: fitting.Fitted, card: cards.Card, steps: int) -> dict[str, str]:
    floor, count = roofline.estimate(fitted.program.as_text() or "", card), fitted.step.mesh.size
    weights = sum(4 * leaf.size for leaf in jax.tree.leaves(fitted.step.state_shapes.params))
    exchanged = [f"{kind} {size / _GB:.3g} GB" for kind, size in floor.exchanged.items()]
    return {
        "exchanged": f"{', '.join(exchanged) or 'nothing'} an update, "
        f"for {weights / _GB:.3g} GB of weights",
        "estimate": f"{_duration(steps * floor.seconds)} or more, "
        f"{count * steps * floor.seconds / 3600:.3g} {card.name}-hours; by a roofline of "
        f"{1e3 * floor.seconds:.4g} ms an update (products {1e3 * floor.products:.4g}, "
        f"attention {1e3 * floor.attention:.4g}, memory-bound {1e3 * floor.memory_bound:.4g})",
    }


def _listed(settings: Json) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)


def _loss(stage: Stage) -> str:
    function = stage.loss_function
    settings = _listed(stage.loss) or _listed(stage.loss_defaults)
    others = "".join(f"; and it trains a {name}" for name in stage.auxiliaries)
    return f"{getattr(function, '__name__', stage.kind)}({settings}){others}"


def _flops(formula: float | None, fitted: fitting.Fitted, steps: int) -> str:
    if formula is not None:
        return f"{formula:.3g} an update, {formula * steps:.3g} in all"
    counted = (fitted.program.cost_analysis() or {}).get("flops", 0.0)
    counted *= fitted.step.mesh.size
    return f"at least {counted:.3g} an update; the compiler's count, which takes a loop's body once"


def _sampling(run: Run, where: Machine) -> str:
    rows, mesh = devices.rows_at_a_time(run.metadata.length), devices.make_mesh(where.devices[:1])
    program = Writer(run).trace(mesh, rows).lower().compile()
    memory = fitting.Memory.of(program)
    line = f"{sum(memory) / _GB:.3g} GB a device for {rows} texts: {_verdict(memory, where.limit)}"
    if where.card is None:
        return line
    seconds = roofline.estimate(program.as_text() or "", where.card).seconds
    return f"{line}; an estimate of {1e3 * seconds / rows:.3g} ms a text or more"


def _estimate(experiment: Experiment, name: str, vocab_size: int, where: Machine) -> Iterator[str]:
    stage, length, compute = experiment.stages[name], experiment.data.length, experiment.compute
    yield f"{name}: to train, {stage.steps:,} updates of {stage.batch_size} x {length} tokens"
    with chips.assume(where.chip):
        run, networks = building.abstract(experiment, name, vocab_size)
        mesh, start = share_devices(stage, where.devices), time.process_time()
        fitted = fitting.fit(stage, compute, networks, length, mesh, where.limit)
        verdict = _verdict(fitted.memory, where.limit)
        if not fitted.memory.fits(where.limit):
            verdict += f"; {fitting.REMEDY}"
        elif changed := fitting.changes(fitted.step, compute):
            verdict += f", as the job will use {changed} unasked"
        facts = {
            "parameters": f"{count_params(run.model.params):,}, "
            f"computing in {networks.student.dtype.name}",
            "loss": _loss(stage),
            "FLOPs": _flops(cost.update_flops(stage, networks, length), fitted, stage.steps),
            "compiling": f"{time.process_time() - start:.0f} CPU-seconds here",
            "memory": f"{sum(fitted.memory) / _GB:.3g} GB a device on {mesh.size} {where.name} "
            f"device(s), with accumulate={fitted.step.accumulate}: {verdict}",
        }
        if where.card:
            facts |= _roofline(fitted, where.card, stage.steps)
        facts["sampler"] = _listed(Writer(run).settings)
        facts["sampling"] = _sampling(run, where)
    yield from (f"  {label:<11} {fact}" for label, fact in facts.items())


def plan(pipeline: Pipeline, where: Machine, scratch: Path) -> Iterator[str]:
    """Plans an experiment. It compiles each stage to train, but writes nothing in the workdir.

    Args:
      pipeline: the experiment's pipeline.
      where: the machine to plan for.
      scratch: a temporary folder, in which a short text is prepared.

    Yields:
      Lines on the text, and on each stage's state and cost.
    """
    if not pipeline.experiment.order:
        yield "nothing to train"
        return
    source, workdir = pipeline.experiment.data.source, pipeline.workdir
    prepared, name = (
        stores.find(source, workdir / DATA, pipeline.reading),
        generated.name_of(source),
    )
    if store := prepared or preflight.trial_store(pipeline, scratch / "store"):
        preflight.check_text(trial := Pipeline(pipeline.experiment, workdir, store, scratch))
        Evaluators.of(pipeline.experiment.eval, trial.corpus.task, Exam.of(trial.corpus))
        state = "prepared" if prepared else "to prepare"
        yield f"data: {name}, {state}, {len(store.tokens):,} tokens"
    else:
        yield f"data: {name}, to prepare; until then sizes assume the whole vocabulary"
    for experiment, name in catalogue.needs(pipeline.experiment):
        variant = Pipeline(experiment, workdir, store, scratch)
        if store and (run := variant.finished(name)):
            yield f"{name}: done, {run.path}"
        elif given := experiment.stages[name].run:
            yield f"{name}: done, {Path(given)}"
        elif store:
            yield from _estimate(variant.sized(name), name, variant.vocab_size(name), where)
        else:
            rehearsal.rehearse(experiment, name, size := preflight.tokenizer_of(pipeline).size)
            yield from _estimate(experiment, name, size, where)
            if passes := experiment.stages[name].epochs or epochs.limit_of(experiment, name):
                yield f"  {'epochs':<11} at most {passes:g}, so the text may change those updates"
