"""The CPU's matrix product equals `jnp.dot` under every transformation."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fixedpoint_flow.core import chips
from fixedpoint_flow.core.cpu_product import product

pytestmark = pytest.mark.cpu
X, MATRIX = (np.random.RandomState(0).normal(size=s).astype("f") for s in [(2, 3, 5), (5, 4)])


def loss_of(multiply):
    return lambda x, matrix: jnp.sum(jnp.sin(multiply(x, matrix)))


TRANSFORMS = {
    "value": lambda f: f,
    "gradient": lambda f: jax.grad(loss_of(f), (0, 1)),
    "forward": lambda f: jax.jacfwd(f, (0, 1)),
    "reverse": lambda f: jax.jacrev(f, (0, 1)),
    "second": lambda f: jax.hessian(loss_of(f), (0, 1)),
    "groups": lambda f: jax.grad(loss_of(jax.vmap(f, (1, None))), (0, 1)),
    "each_group": lambda f: jax.vmap(jax.grad(loss_of(f), (0, 1)), (0, None)),
    "recomputed": lambda f: jax.grad(jax.checkpoint(loss_of(f)), (0, 1)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_it_is_dot(name, wrap):
    found, expected = (wrap(TRANSFORMS[name](f))(X, MATRIX) for f in (product, jnp.dot))
    chex.assert_trees_all_close(found, expected, atol=1e-5)


def test_bfloat16_factors_give_an_unrounded_product_and_gradients_of_their_own_dtype():
    x, matrix = (jnp.asarray(a, jnp.bfloat16) for a in (X, MATRIX))
    exact = x.astype("f"), matrix.astype("f")
    np.testing.assert_allclose(product(x, matrix), jnp.dot(*exact), atol=1e-6)
    found = jax.grad(loss_of(product), (0, 1))(x, matrix)
    chex.assert_type(list(found), jnp.bfloat16)
    for ours, expected in zip(found, jax.grad(loss_of(jnp.dot), (0, 1))(*exact), strict=True):
        np.testing.assert_allclose(ours.astype("f"), expected, atol=0.05)


def test_no_product_of_a_gradient_over_groups_has_a_transposed_left_factor():
    program = jax.jit(TRANSFORMS["groups"](product)).lower(X, MATRIX).compile().as_text()
    assert "lhs_contracting_dims={1}" in program and "lhs_contracting_dims={0}" not in program


@pytest.mark.parametrize(
    "has_it, width, dtype",
    [(True, 256, "bfloat16"), (True, 128, "float32"), (False, 768, "float32")],
)
def test_a_cpu_chooses_bfloat16_only_for_a_wide_network(has_it, width, dtype, monkeypatch):
    monkeypatch.setattr(chips, "_cpu_has_bfloat16", lambda: has_it)
    assert chips.compute_dtype("auto", width) == dtype
    assert chips.compute_dtype("float32", width) == "float32"
