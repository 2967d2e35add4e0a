"""ELF for tasks with one right answer: it iterates at t = 0, and guesses when it is stuck."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp

from fixedpoint_flow.core import pinning
from fixedpoint_flow.core.sampling import Sample
from fixedpoint_flow.core.search import PATIENCE, SURE, search
from fixedpoint_flow.core.solvers import SolverOrName
from fixedpoint_flow.core.types import Array, Cond
from fixedpoint_flow.methods.base import Sampler
from fixedpoint_flow.methods.teacher import TEACHER
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.support.options import Range, Whole


def _search(
    key: Array,
    model: Model,
    length: int,
    cond: Cond,
    *,
    num_steps: int = 16,
    sure: Annotated[float, Range(0.5, 1)] = SURE,
    patience: Whole = PATIENCE,
    solver: SolverOrName = "picard",
) -> Sample:
    x = model.flow.noise_scale * jax.random.normal(key, (1, length, model.latent_dim))
    if pinning.known_in(cond) is None:
        cond = pinning.with_prompt(cond, pinning.prompt_of(x, jnp.zeros((1, length), bool)))

    def predict(z: Array, cond: Cond) -> Array:
        return jax.nn.softmax(model.head.classify(model, x, jnp.zeros(1), z, cond).logits())

    table = jnp.asarray(model.table)
    return search(
        predict, table, cond, max_passes=num_steps, sure=sure, patience=patience, solver=solver
    )


SEARCH = dataclasses.replace(
    TEACHER,
    kind="search",
    sampler=Sampler(_search, one_time=True, reads_probabilities=True),
    recipe="search",
)
