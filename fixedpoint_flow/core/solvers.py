"""Fixed-point iteration: one loop, and solvers that only propose its next input."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, NamedTuple, Protocol, runtime_checkable

import chex
import jax
import jax.numpy as jnp

from fixedpoint_flow.core.flow import per_row, row_sum
from fixedpoint_flow.core.gradients import without_gradient
from fixedpoint_flow.core.pinning import where_known
from fixedpoint_flow.core.types import Array, Record, Tree
from fixedpoint_flow.support.options import OneOf, Range, check


@runtime_checkable
class Solver(Protocol):
    """The interface of a rule that proposes the next input of a fixed-point iteration.

    Any object with these two methods is a solver. It must treat each row of the batch on its own.
    """

    def init(self, z: Array) -> Tree:
        """Creates the solver's state before the first call of f.

        Args:
          z: the first input, `[B, ...]`.

        Returns:
          The state, a tree of arrays.
        """

    def update(self, state: Tree, z: Array, fz: Array) -> tuple[Array, Tree]:
        """Proposes the next input after one call of f.

        Args:
          state: the state from `init` or from the previous `update`.
          z: the latest input, `[B, ...]`.
          fz: `f(z)`, with the shape of `z`.

        Returns:
          The next input, with the shape of `z`, and the next state.
        """


class Solution(NamedTuple):
    """The result of `fixed_point`.

    Attributes:
      value: the last output of f, `[B, ...]`.
      residual: `|f(z) - z| / |f(z)|` at the last call, `[B]`.
      num_evals: the calls that each row needed, `[B]`.
      converged: whether each row's residual reached `tol`, `[B]`; False without a `tol`.
      trace: None, or `record` of z0 and of each output, stacked as `[max_evals + 1, ...]`.
    """

    value: Array
    residual: Array
    num_evals: Array
    converged: Array
    trace: Tree


@dataclasses.dataclass(frozen=True)
class _Picard:
    damping: float

    def init(self, z: Array) -> None:
        return None

    def update(self, state: None, z: Array, fz: Array) -> tuple[Array, None]:
        return self.damping * z + (1 - self.damping) * fz, None


@dataclasses.dataclass(frozen=True)
class _Anderson:
    history: int
    mixing: float
    ridge: float

    def init(self, z: Array) -> tuple[Array, Array, Array]:
        empty = jnp.zeros((len(z), self.history, z.size // len(z)), jnp.result_type(z, "float32"))
        return jnp.zeros((), jnp.int32), empty, empty

    def update(self, state: Tree, z: Array, fz: Array) -> tuple[Array, Tree]:
        count, residuals, proposals = state
        slot = count % self.history
        residual = (fz - z).reshape(len(z), -1).astype(residuals.dtype)
        residuals = residuals.at[:, slot].set(residual)
        proposals = proposals.at[:, slot].set(z.reshape(len(z), -1) + self.mixing * residual)

        filled = (jnp.arange(self.history) <= count).astype(residuals.dtype)
        gram = jnp.einsum("bin,bjn->bij", residuals, residuals, precision="highest")
        # The ridge is absolute, so it vanishes beside a large sum of squares. Adding a few units in
        # the last place keeps parallel residuals solvable. If not, only the newest pair is used.
        eye = jnp.eye(self.history, dtype=gram.dtype)
        gram += eye * (self.ridge + 4 * jnp.finfo(gram.dtype).eps * gram + 1 - filled)
        with jax.default_matmul_precision("highest"):
            weights = jax.vmap(jnp.linalg.solve, (0, None))(gram, filled)
        weights /= weights.sum(-1, keepdims=True)
        weights = jnp.where(jnp.isfinite(weights).all(-1, keepdims=True), weights, eye[slot])
        mixed = jnp.sum(weights[..., None] * proposals, axis=1)
        return mixed.reshape(z.shape).astype(z.dtype), (count + 1, residuals, proposals)


def picard(*, damping: float = 0.0) -> Solver:
    """Builds the solver for plain iteration, `z ← damping · z + (1 - damping) f(z)`.

    Args:
      damping: the weight of the previous input. It must be below 1.

    Returns:
      A `Solver` for `fixed_point`.
    """
    if isinstance(damping, int | float):
        check("damping", damping, Annotated[float, Range(high=1, open_high=True)])
    return _Picard(damping)


def anderson(*, history: int = 3, mixing: float = 0.9, ridge: float = 1e-4) -> Solver:
    """Builds the solver for Anderson acceleration over each row's latest pairs `(zᵢ, fᵢ)`.

    With the residuals `fᵢ - zᵢ` as the rows of R, the solver solves `(R Rᵀ + ridge I) α = 1`,
    scales α to sum to 1, and proposes `Σ αᵢ (mixing · fᵢ + (1 - mixing) zᵢ)`.

    Args:
      history: the number of pairs to keep.
      mixing: the weight of the outputs fᵢ against the inputs zᵢ.
      ridge: the regularisation of the linear system.

    Returns:
      A `Solver` for `fixed_point`.

    Raises:
      ValueError: if `history` is below 1.
    """
    if history < 1:
        raise ValueError(f"history must be at least 1, not {history}")
    return _Anderson(history, mixing, ridge)


SOLVERS = {"picard": picard(), "anderson": anderson()}
SolverOrName = Annotated[str, OneOf(tuple(SOLVERS))] | Solver
# The calls made, the next input, the solver's state, and the solution so far.
_Carry = tuple[Array | int, Array, Tree, Solution]


def relative_distance(a: Array, b: Array) -> Array:
    """Computes the relative Euclidean distance `|a - b| / |b|` of each row.

    Args:
      a: an array `[B, ...]`.
      b: the reference, with the shape of `a`.

    Returns:
      The distances, `[B]`. A row in which both arrays are zero has distance 0.
    """
    a, b = (v.astype(jnp.result_type(v, "float32")) for v in (a, b))
    return jnp.sqrt(row_sum((a - b) ** 2)) / jnp.maximum(jnp.sqrt(row_sum(b**2)), 1e-12)


def fixed_point(
    f: Callable[[Array], Array],
    z0: Array,
    *,
    max_evals: int,
    solver: SolverOrName = picard(),
    tol: float | None = None,
    record: Record | None = None,
    known: Array | None = None,
) -> Solution:
    """Iterates towards `z = f(z)` in one `lax.while_loop`. No gradient flows through the result.

    Args:
      f: maps a batch `[B, ...]` to one of the same shape, each row on its own.
      z0: the first input, `[B, ...]`.
      max_evals: the largest number of calls of f. Without `tol`, exactly this many are made.
      solver: proposes each next input. "picard" and "anderson" name those solvers with their
        defaults.
      tol: a row stops changing once its relative residual is at most `tol`. The loop ends when
        every row has stopped.
      record: maps each iterate to what the trace keeps of it. After an early end the trace repeats
        its last entry.
      known: a mask `[B, L]` of the positions that f holds fixed. Residuals leave them out.

    Returns:
      A `Solution`, whose `value` is the last output of f.

    Raises:
      ValueError: if `max_evals` is below 1, or `solver` is neither a solver nor the name of one.

    >>> solution = fixed_point(lambda z: z / 2 + 1, jnp.zeros(1), max_evals=3, record=lambda z: z)
    >>> solution.trace[:, 0].tolist()
    [0.0, 1.0, 1.5, 1.75]
    """
    if max_evals < 1:
        raise ValueError(f"max_evals must be at least 1, not {max_evals}")
    check("solver", solver, SolverOrName)
    rule = SOLVERS[solver] if isinstance(solver, str) else solver
    z0 = jax.lax.stop_gradient(jnp.asarray(z0, jnp.result_type(z0, float)))
    rows = z0.shape[:1]

    def keep(z: Array) -> Tree:
        return None if record is None else jax.lax.stop_gradient(record(z))

    def unfinished(carry: _Carry) -> Array:
        calls, _, _, last = carry
        more = jnp.less(calls, max_evals)
        return more if tol is None else more & ~last.converged.all()

    def iterate(carry: _Carry) -> _Carry:
        calls, z, state, last = carry
        value = without_gradient(f, z).astype(z.dtype)
        chex.assert_equal_shape([value, z])
        z = z if known is None else where_known(known, value, z)
        free = (v if known is None else where_known(known, 0.0, v) for v in (z, value))
        residual, converged = relative_distance(*free), last.converged
        z_next, state = jax.lax.stop_gradient(rule.update(state, z, value))
        if tol is not None:
            frozen = per_row(last.converged, z)
            value, z_next = jnp.where(frozen, last.value, value), jnp.where(frozen, z, z_next)
            residual = jnp.where(last.converged, last.residual, residual)
            converged = residual <= tol
        trace = jax.tree.map(lambda log, new: log.at[calls + 1].set(new), last.trace, keep(value))
        solution = Solution(value, residual, last.num_evals + ~last.converged, converged, trace)
        return calls + 1, z_next.astype(z.dtype), state, solution

    start = Solution(
        value=z0,
        residual=jnp.full(rows, jnp.inf, jnp.result_type(z0, "float32")),
        num_evals=jnp.zeros(rows, jnp.int32),
        converged=jnp.zeros(rows, bool),
        trace=jax.tree.map(lambda a: jnp.broadcast_to(a, (max_evals + 1, *a.shape)), keep(z0)),
    )
    first: _Carry = 0, z0, rule.init(z0), start
    calls, _, _, solution = jax.lax.while_loop(unfinished, iterate, first)
    if tol is None:
        return solution
    reached = jnp.minimum(jnp.arange(max_evals + 1), calls)
    return solution._replace(trace=jax.tree.map(lambda log: log[reached], solution.trace))
