"""Flow-map distillation by cross-entropy, for networks that give token logits.

A squared error on the mean row hardly sees rare tokens, and lets their frequencies drift.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fixedpoint_flow.core import pinning
from fixedpoint_flow.core.flow import jump, semigroup_weight
from fixedpoint_flow.core.readout import Readout, mean_row, mixture_cross_entropy
from fixedpoint_flow.core.solvers import SolverOrName, fixed_point, picard
from fixedpoint_flow.core.types import Array, Cond, Quantile
from fixedpoint_flow.objectives import rows
from fixedpoint_flow.objectives.flow_map import draw_jumps

Classify = Callable[[Array, Array, Array, Cond], Readout]


def token_flow_map_loss(
    key: Array,
    classify_jump: Classify,
    teacher: Classify,
    table: Array,
    batch: rows.Batch,
    *,
    noise_scale: float,
    quantile: Quantile,
    guidance: rows.GuidanceRange = None,
    max_evals: int = 8,
    solver: SolverOrName = picard(),
    tol: float | None = None,
    diagonal_share: float = 0.5,
    full_jump_share: float = 1 / 32,
    edge_share: float = 0.0,
    student_start: bool = False,
) -> rows.Loss:
    """`flow_map_loss`, with each mean row of the table replaced by its token probabilities.

    `classify_jump(x, s, t, cond)` and `teacher(x, t, z, cond)` give the logits.
    """
    x1, shares = batch["x1"], (diagonal_share, full_jump_share, edge_share)
    draw, diagonal = draw_jumps(key, batch, noise_scale, quantile, guidance, *shares)
    x, s, cond = draw.start.state(x1), draw.start.t, draw.start.cond
    logits = classify_jump(x, s, draw.t, cond)
    on, off = rows.split_rows((logits.features, x, s, draw.u, draw.t, cond), diagonal)
    metrics = {"diagonal": jnp.zeros(()), "semigroup": jnp.zeros(())}
    if diagonal > 0:
        features, x, s, _, _, cond = on
        own = logits._replace(features=features)
        z = mean_row(own, table) if student_start else jnp.zeros_like(x)
        if max_evals > 1:
            z = fixed_point(
                lambda z: mean_row(teacher(x, s, z, cond), table),
                z,
                max_evals=max_evals - 1,
                solver=solver,
                tol=tol,
                known=pinning.known_in(cond),
            ).value
        target = teacher(x, s, jax.lax.stop_gradient(z), cond)
        surprise = mixture_cross_entropy(own, [(jnp.ones_like(s), target)])
        metrics["diagonal"] = pinning.scored(surprise, cond).mean()
    if diagonal < len(x1):
        features, x, s, u, t, cond = off
        first = classify_jump(x, s, u, cond)
        second = classify_jump(jump(mean_row(first, table), x, s, u), u, t, cond)
        weight, own = semigroup_weight(s, u, t), logits._replace(features=features)
        targets = [(weight, first), (1 - weight, second)]
        metrics["semigroup"] = pinning.scored(mixture_cross_entropy(own, targets), cond).mean()
    return metrics["diagonal"] + metrics["semigroup"], metrics
