"""The length of a stage in updates, where its settings give it in passes over the training data."""

from fixedpoint_flow import presets
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.presets import shared
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.corpus import Corpus

# The EMA starts as the first parameters. After this many of its time constants they weigh e⁻⁸.
_EMA_SPANS = 8


def limit_of(experiment: Experiment, name: str) -> float | None:
    """Finds the limit that a preset puts on a stage's epochs.

    Args:
      experiment: the experiment.
      name: the name of the stage.

    Returns:
      The most epochs allowed; None if there is no limit, or the user has chosen the stage's length.
    """
    stage = experiment.stages[name]
    if stage.epoch_limit is None or stage.epochs or f"{name}.steps" in experiment.flagged:
        return None
    return stage.epoch_limit.epochs if stage.steps == stage.epoch_limit.if_steps else None


def _steps(stage: Stage, corpus: Corpus, epochs: float) -> int:
    steps = int(epochs * corpus.train.per_epoch * stage.reuse) // stage.batch_size
    return max(steps // stage.rounds, 2) * stage.rounds


def with_steps(stage: Stage, steps: int) -> Json:
    """Builds the changes that give a stage another number of steps.

    Args:
      stage: the stage's settings.
      steps: the new number of steps.

    Returns:
      The changes to the stage's section. An auxiliary's head start is cut to half of the steps if
      it is longer.
    """
    auxiliaries = stage.auxiliaries.items()
    return {"steps": steps} | {
        name: {"head_start": min(settings.head_start, steps // 2)} for name, settings in auxiliaries
    }


def _preset_emas(stage: Stage) -> set[float]:
    recipe = presets.RECIPES.get(stage.method.recipe, lambda preset: shared.stage(preset, ""))
    return {recipe(preset)["ema"] for preset in presets.PRESETS}


def resolved(experiment: Experiment, name: str, corpus: Corpus) -> Experiment:
    """Derives a stage's `steps` from its `epochs`, or from its limit on epochs.

    Args:
      experiment: the experiment.
      name: the name of the stage.
      corpus: the experiment's text.

    Returns:
      The experiment with those steps. If the limit shortens the stage, its head starts are cut to
      fit, and so is its EMA decay unless the user has chosen it.
    """
    stage = experiment.stages[name]
    if stage.epochs:
        return experiment.variant(**{name: {"steps": _steps(stage, corpus, stage.epochs)}})
    limit = limit_of(experiment, name)
    if limit is None or (steps := _steps(stage, corpus, limit)) >= stage.steps:
        return experiment
    changes = with_steps(stage, steps)
    is_chosen = not experiment.is_ours and stage.ema not in _preset_emas(stage)
    if not (is_chosen or f"{name}.ema" in experiment.flagged):
        changes["ema"] = min(stage.ema, max(0.0, 1 - _EMA_SPANS / steps))
    return experiment.variant(**{name: changes})
