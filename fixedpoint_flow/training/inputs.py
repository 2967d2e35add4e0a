"""What training takes from outside its compiled program: the first parameters, and the batches."""

import math
from collections.abc import Callable

import jax
import numpy as np

from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.core.types import Tree
from fixedpoint_flow.data.packing import Rows
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.support import files
from fixedpoint_flow.tasks.corpus import Corpus
from fixedpoint_flow.tasks.masks import Prompter
from fixedpoint_flow.training import building
from fixedpoint_flow.training.step import TrainStep


def vocabulary(stage: Stage, corpus: Corpus) -> np.ndarray:
    """Chooses the vocabulary of a new teacher.

    Args:
      stage: a stage without a parent.
      corpus: its training data.

    Returns:
      Every token of the tokenizer, or only those that occur, as `full_vocabulary` asks: `[V]`.
    """
    if stage.full_vocabulary:
        return np.arange(corpus.store.tokenizer.size, dtype=np.int32)
    return corpus.vocabulary()


def seed_of(experiment: Experiment, stage: Stage, init: Run | None) -> int:
    """Derives the seed of a stage's rows and noise.

    Stages must not replay each other's draws, and nor must a run and its continuation.

    Args:
      experiment: gives the seed of a stage that has none of its own.
      stage: the stage.
      init: the run that it continues, if any.

    Returns:
      A seed below 2³¹.
    """
    seed = experiment.seed if stage.seed is None else stage.seed
    return int(files.fingerprint([seed, stage.kind, init and init.metadata.digest]), 16) % 2**31


def first_params(
    stage: Stage, run: Run, parent: Run | None, init: Run | None, corpus: Corpus
) -> Tree:
    """Gathers the parameters that are initialised from `init`, the parent or the token counts.

    Args:
      stage: the stage's settings.
      run: the run to train.
      parent: the run of the stage's parent, if any.
      init: the run that the stage continues, if any.
      corpus: the experiment's text.

    Returns:
      Some or all of the student's parameters. `TrainStep.start` initialises the rest.
    """
    if init:
        return init.model.params
    if parent is None:
        return run.model.params_from_counts(corpus.train_counts[run.constants["vocabulary"]])
    afresh = building.starts_afresh(stage, parent.model)
    return parent.model.kept_params(run.model) if afresh else parent.model.params


def read(run: Run, rows: Rows, numbers: np.ndarray) -> np.ndarray:
    """Reads rows in the form that an update takes.

    Args:
      run: the run to train, whose vocabulary gives the ids.
      rows: training or validation rows.
      numbers: the rows to read, in any shape.

    Returns:
      Their ids `[*numbers.shape, L]`, marked where a row has its own known positions.
    """
    ids = run.ids(rows.read(numbers))
    has_marks = rows.has_given and run.metadata.prompts
    return Prompter.marked(ids, rows.given(numbers)) if has_marks else ids


def batches(run: Run, corpus: Corpus, seed: int, step: TrainStep) -> Callable[[int], jax.Array]:
    """Makes the loader of a stage's training batches.

    Args:
      run: the run to train, whose vocabulary gives the ids.
      corpus: the experiment's text.
      seed: the seed that chooses the rows.
      step: the update, which gives a batch its shape and its sharding.

    Returns:
      A function from the number of an update to its token ids `[groups, rows, L]`.
    """

    def load(number: int) -> jax.Array:
        chosen = corpus.train.choose(seed, number, math.prod(step.batch_shape))
        return step.batch(chosen, lambda share: read(run, corpus.train, share))

    return load
