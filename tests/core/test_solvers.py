"""Fixed-point iteration, against closed forms."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fixedpoint_flow as fpf

RATES = jnp.array([0.95, 0.9, -0.5])
ZEROS = jnp.zeros((2, 3))
SOLVERS = [fpf.picard(), fpf.picard(damping=0.3), fpf.anderson()]


def slow(z):
    return RATES * z + 1


class SolverTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_the_counterexample_of_the_slides(self):
        def iterates(z0):
            return fpf.fixed_point(lambda z: 1 + z / 2, z0, max_evals=3, record=lambda z: z).trace

        assert self.variant(iterates)(jnp.zeros(1))[:, 0].tolist() == [0, 1, 1.5, 1.75]

    @chex.variants(with_jit=True, without_jit=True)
    def test_anderson_needs_fewer_calls_on_a_slow_contraction(self):
        @self.variant
        def solve(z0):
            solvers = fpf.anderson(), fpf.picard()
            return [fpf.fixed_point(slow, z0, max_evals=300, solver=s, tol=1e-4) for s in solvers]

        fast, plain = solve(ZEROS)
        assert fast.converged.all() and plain.converged.all()
        assert (fast.num_evals < plain.num_evals).all()
        np.testing.assert_allclose(fast.value[0], 1 / (1 - RATES), rtol=1e-2)


@given(st.integers(0, 9), st.integers(-9, 9), st.integers(1, 12))
def test_damped_picard_follows_its_geometric_series(damping, rate, calls):
    damping, rate = damping / 10, rate / 10
    solver = fpf.picard(damping=damping)
    found = fpf.fixed_point(lambda z: rate * z + 1, jnp.zeros(1), max_evals=calls, solver=solver)
    last_input = (1 - (damping + (1 - damping) * rate) ** (calls - 1)) / (1 - rate)
    assert float(found.value[0]) == pytest.approx(rate * last_input + 1, rel=1e-4)
    assert found.num_evals.tolist() == [calls]


@pytest.mark.parametrize("scale", [0.0, 1.0, 1e4])
def test_anderson_stays_finite_long_past_convergence(scale):
    z0 = jnp.zeros((2, 64, 64))
    found = fpf.fixed_point(lambda z: z / 2 + scale, z0, max_evals=200, solver=fpf.anderson())
    np.testing.assert_allclose(found.value, 2 * scale, rtol=1e-5)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_row_does_not_depend_on_its_neighbours(solver):
    def solve(rates):
        z0 = jnp.zeros((len(rates), 3))
        f = lambda z: rates[:, None] * jnp.sin(z + RATES) + 1  # noqa: E731
        return fpf.fixed_point(f, z0, max_evals=30, solver=solver, tol=1e-3)

    together, alone = solve(jnp.array([0.1, 0.9, jnp.nan])), solve(jnp.array([0.1]))
    chex.assert_trees_all_close(jax.tree.map(lambda a: a[:1], together), alone, atol=1e-6)
    assert together.converged.tolist() == [True, True, False]
    assert together.num_evals[0] < together.num_evals[1] < together.num_evals[2] == 30


def test_without_a_tolerance_it_makes_exactly_the_calls_asked_for():
    calls = []

    def f(z):
        jax.debug.callback(lambda: calls.append(1))
        return z * 0

    jax.block_until_ready(fpf.fixed_point(f, ZEROS, max_evals=5))
    jax.effects_barrier()
    assert len(calls) == 5


def test_an_early_end_repeats_the_last_record():
    found = fpf.fixed_point(jnp.ones_like, ZEROS, max_evals=5, tol=1e-6, record=jnp.sum)
    assert found.num_evals.tolist() == [2, 2]
    assert found.trace.tolist() == [0, 6, 6, 6, 6, 6]


@pytest.mark.parametrize("solver", SOLVERS)
def test_no_gradient_flows_through_a_solve(solver):
    def total(a):
        return fpf.fixed_point(lambda z: a * z + a, ZEROS + a, max_evals=4, solver=solver).value

    assert jax.grad(lambda a: total(a).sum())(0.5) == 0


def test_no_calls_is_refused():
    with pytest.raises(ValueError, match="max_evals"):
        fpf.fixed_point(slow, ZEROS, max_evals=0)


def test_a_solver_can_be_named():
    def solve(solver):
        return fpf.fixed_point(jnp.cos, jnp.zeros((1, 1)), max_evals=4, solver=solver).value

    assert solve("anderson") == solve(fpf.anderson()) != solve("picard")
    for mistake in ("newton", fpf.anderson):
        with pytest.raises(ValueError, match="solver must be one of picard, anderson"):
            solve(mistake)
