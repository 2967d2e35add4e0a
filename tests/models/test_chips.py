"""The models on other chips: precision, the forms of the layers, and XLA's options."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_models import X, random_model

import fixedpoint_flow as fpf
from fixedpoint_flow.core import chips
from fixedpoint_flow.core.chips import Chip
from fixedpoint_flow.core.gradients import without_gradient
from fixedpoint_flow.core.precision import dot_to_float32
from fixedpoint_flow.hardware import xla
from fixedpoint_flow.networks import gpt2, pretrained
from fixedpoint_flow.scores import judge

H100 = Chip("cuda", 9.0)


def test_float32_products_ask_for_all_their_digits():
    tokens, model = jnp.zeros((1, 4), int), random_model()
    scorer = pretrained.abstract(gpt2.GPT2(9, 4, depth=1, width=4, heads=1))

    def work(scorer):
        f = lambda z: model.denoise(X, 0.3, z)  # noqa: E731
        solution = fpf.fixed_point(f, X, max_evals=2, solver=fpf.anderson())
        return solution, judge._read(scorer, (tokens, jnp.array([4])), likelihood=True)

    with chips.assume(H100):
        text = jax.jit(work).trace(scorer).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) > 20
    assert all("HIGHEST" in line or "lhs_precision_type = f32" in line for line in products)


def test_logits_keep_float32s_digits_and_a_bfloat16_gradient():
    x, matrix = np.random.RandomState(0).normal(size=(2, 64, 64)).astype(jnp.bfloat16)
    exact = x.astype(np.float64) @ matrix.astype(np.float64)
    np.testing.assert_allclose(dot_to_float32(x, matrix), exact, atol=1e-4)
    gradient = jax.grad(lambda m: dot_to_float32(x, m).sum())(matrix.astype(np.float32))
    np.testing.assert_allclose(gradient[:, 0], x.astype(np.float32).sum(axis=0), rtol=1e-2)


@pytest.mark.slow
@pytest.mark.cpu
def test_a_gpus_form_of_the_network_gives_a_cpus_values():
    model = random_model(depth=2)

    def values(model):
        loss = lambda m: jnp.sum(m.denoise(X, 0.3, -X) ** 2)  # noqa: E731
        return jax.grad(loss)(model).params, without_gradient(
            lambda z: model.denoise(X, 0.3, z), -X
        )

    with chips.assume(H100):
        found = jax.jit(values)(model)
    chex.assert_trees_all_close(found, jax.jit(values)(model), rtol=1e-3, atol=1e-3)
    chex.assert_trees_all_close(
        found[1], jax.jit(type(model).denoise)(model, X, 0.3, -X), atol=1e-4
    )


def test_a_users_xla_flag_wins(monkeypatch):
    with chips.assume(H100):
        ours = xla.options()
        assert ours.pop("xla_gpu_enable_triton_gemm") is False
        monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=x --xla_gpu_enable_triton_gemm=true")
        assert xla.options() == ours
