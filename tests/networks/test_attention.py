"""Each platform's attention against XLA's. The TPU's kernel is interpreted where there is none."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fixedpoint_flow.core import chips
from fixedpoint_flow.core.chips import Chip
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.networks import attention

ON_TPU = jax.default_backend() == "tpu"
KERNELS = {
    "by_head": (attention.by_head, 300, jnp.float32, 1e-4),
    "splash": (functools.partial(attention.splash, interpret=not ON_TPU), 140, jnp.float32, 1e-4),
    "cudnn": (attention.cudnn, 140, jnp.bfloat16, 0.1),
}


def differentiated(kernel, causal, mesh):
    """As in an update: a gradient through groups that lie on different devices."""

    def total(qkv):
        mixed = jax.vmap(lambda a: kernel(*a, causal))(qkv)
        return jnp.sin(mixed.astype(jnp.float32)).sum(), mixed

    gradient = jax.grad(total, has_aux=True)
    return jax.jit(devices.on_each(gradient, mesh, devices.SPLIT, results=devices.SPLIT))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "name",
    [*(pytest.param(name, marks=pytest.mark.cpu) for name in ("by_head", "splash")), "cudnn"],
)
def test_values_and_gradients(name, causal):
    if name == "cudnn" and chips.current().capability < 8:
        pytest.skip("cuDNN's attention needs an NVIDIA GPU from Ampere on")
    (kernel, length, dtype, tolerance), mesh = KERNELS[name], devices.make_mesh()
    qkv = list(np.random.RandomState(0).normal(size=(3, mesh.size, 1, length, 2, 12)).astype(dtype))
    ours, theirs = (differentiated(f, causal, mesh)(qkv) for f in (kernel, attention.reference))
    chex.assert_trees_all_close(ours, theirs, atol=tolerance)


@pytest.mark.parametrize(
    "chip, dtype, kernel",
    [
        (Chip("cpu"), "float32", attention.by_head),
        (Chip("cuda", 7.5), "float32", attention.reference),
        (Chip("cuda", 8.0), "bfloat16", attention.cudnn),
        (Chip("cuda", 10.0), "bfloat16", attention.cudnn),
        (Chip("rocm"), "bfloat16", attention.reference),
        (Chip("tpu"), "bfloat16", attention.splash),
    ],
)
def test_precision_and_kernel_follow_the_chip(chip, dtype, kernel, monkeypatch):
    with chips.assume(chip):
        assert chips.compute_dtype() == dtype
        assert attention.choose(1036, 64, chips.compute_dtype()) is kernel
        assert attention.choose(32, 32, chips.compute_dtype()) is attention.reference
        monkeypatch.setenv("FIXEDPOINT_FLOW_ATTENTION", "XLA")
        assert attention.choose(1036, 64, chips.compute_dtype()) is attention.reference


def test_bfloat16_on_a_t4_asks_for_no_product_that_the_card_lacks():
    q = jax.ShapeDtypeStruct((1, 128, 2, 8), jnp.bfloat16)
    with chips.assume(Chip("cuda", 7.5)):
        traced = jax.jit(attention.attend).trace(q, q, q)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and not any("bf16" in line for line in products)


@pytest.mark.cpu
def test_a_very_long_row_is_weighed_a_few_queries_at_a_time(monkeypatch):
    monkeypatch.setattr(attention, "_MOST_SCORES", 100, raising=False)
    q, k, v = np.random.RandomState(0).normal(size=(3, 1, 23, 2, 4)).astype(np.float32)

    def gradient(kernel):
        return jax.jit(jax.grad(lambda *qkv: (kernel(*qkv, False) ** 2).sum(), (0, 1, 2)))

    found, expected = (gradient(f)(q, k, v) for f in (attention.by_head, attention.reference))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert "23x23" not in gradient(attention.by_head).lower(q, k, v).as_text()
