"""What training takes from outside its compiled program: the first parameters, and the batches."""

import math
from collections.abc import Callable

import jax

from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.core.types import Tree
from fixedpoint_flow.data.packing import Corpus
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.training import building
from fixedpoint_flow.training.step import TrainStep


def first_params(
    stage: Stage, run: Run, parent: Run | None, init: Run | None, corpus: Corpus
) -> Tree:
    """The parameters that are initialised from `init`, the parent or the token counts."""
    if init:
        return init.model.params
    if parent is None:
        return run.model.params_from_counts(corpus.store.train_counts[run.constants["vocabulary"]])
    afresh = building.starts_afresh(stage, parent.model)
    return parent.model.kept_params(run.model) if afresh else parent.model.params


def batches(run: Run, corpus: Corpus, seed: int, step: TrainStep) -> Callable[[int], jax.Array]:
    """A function from the number of an update to its token ids `[groups, rows, L]`."""

    def load(number: int) -> jax.Array:
        chosen = corpus.train.choose(seed, number, math.prod(step.batch_shape))
        return step.batch(chosen, lambda share: run.ids(corpus.train.read(share)))

    return load
