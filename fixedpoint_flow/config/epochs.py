"""The length of a stage in updates, where its settings give it in passes over the training data."""

from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.corpus import Corpus

# The EMA starts as the first parameters. After this many of its time constants they weigh e⁻⁸.
_EMA_SPANS = 8


def limit_of(experiment: Experiment, name: str) -> float | None:
    """The most epochs that a preset allows a stage, unless the user has chosen its length."""
    stage = experiment.stages[name]
    if stage.epoch_limit is None or stage.epochs or f"{name}.steps" in experiment.flagged:
        return None
    return stage.epoch_limit.epochs if stage.steps == stage.epoch_limit.if_steps else None


def _steps(stage: Stage, corpus: Corpus, epochs: float) -> int:
    steps = int(epochs * corpus.train.per_epoch * stage.reuse) // stage.batch_size
    return max(steps // stage.rounds, 2) * stage.rounds


def with_steps(stage: Stage, steps: int) -> Json:
    """The changes that give a stage this many steps. A head start takes at most half of them."""
    auxiliaries = stage.auxiliaries.items()
    return {"steps": steps} | {
        name: {"head_start": min(settings.head_start, steps // 2)} for name, settings in auxiliaries
    }


def resolved(experiment: Experiment, name: str, corpus: Corpus) -> Experiment:
    """The experiment in which a stage's `steps` follow from its `epochs`, or from their limit."""
    stage = experiment.stages[name]
    if stage.epochs:
        return experiment.variant(**{name: {"steps": _steps(stage, corpus, stage.epochs)}})
    limit = limit_of(experiment, name)
    if limit is None or (steps := _steps(stage, corpus, limit)) >= stage.steps:
        return experiment
    changes = with_steps(stage, steps)
    if f"{name}.ema" not in experiment.flagged:
        changes["ema"] = min(stage.ema, max(0.0, 1 - _EMA_SPANS / steps))
    return experiment.variant(**{name: changes})
