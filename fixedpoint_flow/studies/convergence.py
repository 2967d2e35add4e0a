"""The paper's Fig. 2a: does the iteration settle, how fast, and is it a contraction?"""

import dataclasses
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.core.flow import per_row, row_sum
from fixedpoint_flow.core.solvers import Solver, anderson, fixed_point, picard, relative_distance
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.reports.findings import Findings, Plot, Result, Table
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.studies import states
from fixedpoint_flow.studies.study import OfModels
from fixedpoint_flow.support.options import Count, Decay, Share
from fixedpoint_flow.training.pipeline import Pipeline

_FLOOR, _SETTLED, _POWER_STEPS = 1e-6, 1e-3, 10
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convergence(OfModels):
    """The settings of the study `convergence`.

    Attributes:
      examples: the most held-out rows to use.
      times: the flow times to noise them to.
      damping: the damping of the reference solver.
      max_evals: the reference solver's calls, which find the fixed point for all the solvers.
      compared_max_evals: the calls of the Picard and Anderson solvers.
    """

    examples: Count
    times: tuple[Share, ...]
    damping: Decay
    max_evals: Count
    compared_max_evals: Count


def contraction(f: Callable[[Array], Array], z: Array) -> dict[str, Array]:
    """Estimates the norm and the spectral radius of a map's Jacobian, by power iteration.

    A norm below 1 makes f a contraction near z. A radius below 1 is enough to converge there.

    Args:
      f: the map, which acts on each row separately.
      z: the point, `[B, L, d]`.

    Returns:
      The norms as `contraction` and the radii as `spectral_radius`, each `[B]`.
    """
    push = jax.linearize(f, z)[1]
    pull = jax.linear_transpose(push, z)

    def growth(apply: Callable[[Array], Array]) -> Array:
        def step(v: Array, _: None) -> tuple[Array, Array]:
            size = jnp.sqrt(row_sum((image := apply(v)) ** 2)) + 1e-30
            return image / per_row(size, v), size

        start = jnp.broadcast_to(jax.random.normal(jax.random.key(0), z.shape[1:]), z.shape)
        return jax.lax.scan(step, start, length=_POWER_STEPS)[1]

    norm = jnp.sqrt(growth(lambda v: pull(push(v))[0])[-1])
    # A complex pair of eigenvalues makes the growth swing, so average the last half of it.
    radius = jnp.exp(jnp.log(growth(push)[_POWER_STEPS // 2 :]).mean(axis=0))
    return {"contraction": norm, "spectral_radius": radius}


def _residuals(solver: Solver, outputs: Array) -> Array:
    """Returns `|f(z) - z| / |f(z)|` at each call, replaying the solver to recover its inputs."""

    def replay(carry: Tree, output: Array) -> tuple[Tree, Array]:
        z, state = carry
        return solver.update(state, z, output), relative_distance(z, output)

    cold = jnp.zeros_like(outputs[0])
    return jax.lax.scan(replay, (cold, solver.init(cold)), outputs)[1]


def _measure(shared: Tree, x: Array, *, solvers: Sequence[tuple[str, Solver, int]]) -> Tree:
    """Returns each solver's curves, and the contraction at the first solver's last iterate."""
    model, t, cond = shared
    f, curves, reference = states.iteration(model, x, t, cond), {}, None
    for name, solver, calls in solvers:
        outputs = fixed_point(
            f, jnp.zeros_like(x), max_evals=calls, solver=solver, tol=_FLOOR, record=lambda z: z
        ).trace[1:]
        reference = outputs[-1] if reference is None else reference
        distance = jax.vmap(relative_distance, (0, None))(outputs, reference)
        curves[name] = {"distance": distance.T, "residual": _residuals(solver, outputs).T}
    assert reference is not None
    return jax.tree.map(lambda a: jnp.maximum(a, _FLOOR), curves), contraction(f, reference)


def _median_calls(residual: np.ndarray) -> float | None:
    settled = residual <= _SETTLED
    median = np.median(np.where(settled.any(axis=1), settled.argmax(axis=1) + 1, np.inf))
    return float(median) if np.isfinite(median) else None


def _examine(
    name: str, run: Run, evaluator: Evaluator, settings: Convergence
) -> tuple[list[Result], list[Result]]:
    solvers = (
        ("damped", picard(damping=settings.damping), settings.max_evals),
        ("picard", picard(), settings.compared_max_evals),
        ("anderson", anderson(), settings.compared_max_evals),
    )
    ids, state = states.held_out(run, evaluator, settings.examples)
    by_time, pooled = [], []
    for t in settings.times:
        _log.info("iterating %s at t = %g", name, t)
        shared = run.model, np.float32(t), run.usual_cond
        curves, factors = devices.map_rows(
            _measure,
            shared,
            state(t),
            devices.rows_at_a_time(ids.shape[1], 128),
            solvers=cast(Hashable, solvers),
        )
        pooled.append(curves)
        by_time.append(
            {"model": name, "t": float(t), "examples": len(ids)}
            | {key: float(np.median(values)) for key, values in factors.items()}
            | {"contracting": float(np.mean(factors["contraction"] < 1))}
            | {"settled": float(np.mean(curves["damped"]["residual"][:, -1] <= _SETTLED))}
            | {f"{key}_calls": _median_calls(curve["residual"]) for key, curve in curves.items()}
        )
    curves = jax.tree.map(lambda *parts: np.concatenate(parts), *pooled)
    by_iteration = [
        {"model": name, "solver": solver, "iteration": j + 1}
        | {key: float(values[:, j].mean()) for key, values in curves[solver].items()}
        | {
            f"median_{key}": float(np.median(values[:, j]))
            for key, values in curves[solver].items()
        }
        for solver, _, calls in solvers
        for j in range(calls)
    ]
    return by_time, by_iteration


def _told(name: str, by_time: list[Result]) -> str:
    settled, contracting = (
        np.mean([row[k] for row in by_time]) for k in ("settled", "contracting")
    )
    return (
        f"Under {name}'s damped iteration {settled:.0%} of the rows reach a residual of "
        f"{_SETTLED}, and {contracting:.0%} end where it is a contraction."
    )


def study(pipeline: Pipeline, evaluator: Evaluator, settings: Convergence) -> Findings:
    """Iterates each model from a cold start at noised held-out rows.

    Args:
      pipeline: the experiment's pipeline.
      evaluator: samples and scores the runs.
      settings: the section `study`.

    Returns:
      The findings: distances and residuals by iteration, and the contraction by flow time.
    """
    runs = {name: pipeline.run(name) for name in settings.models}
    parts = [_examine(name, run, evaluator, settings) for name, run in runs.items()]
    by_time, by_iteration = ([row for part in parts for row in part[i]] for i in (0, 1))
    columns = ["model", "t", "settled", "damped_calls", "picard_calls", "anderson_calls"]
    columns += ["contraction", "contracting", "spectral_radius"]
    titles = {
        "distance": f"Mean relative distance to damped iterate {settings.max_evals}",
        "residual": "Mean relative residual",
        "median_residual": "Median relative residual",
    }
    plots = [
        Plot(key, title, by_iteration, "iteration", key, ("solver",), "model", "xy")
        for key, title in titles.items()
    ]
    title = "Median norm of the Jacobian"
    plots.append(Plot("contraction", title, by_time, "t", "contraction", log=""))
    return Findings(
        "Convergence of the fixed-point iteration",
        [*by_time, *by_iteration],
        [
            Table(
                f"Median calls to a residual of {_SETTLED}, and the Jacobian there",
                by_time,
                columns,
            )
        ],
        plots,
        list(runs.values()),
        summary=[_told(name, rows) for name, (rows, _) in zip(runs, parts, strict=True)],
        note="The damped curve's last distance is zero by construction, so read the residual too. "
        f"Values are floored at {_FLOOR}, near the rounding of float32, where a row stops. "
        "Settled is the share of rows that reach the residual; contracting, of those whose "
        "Jacobian has a norm below 1.",
    )
